"""Upgrade nodes of old opsets, so that the compiler and the gradients know one meaning of each op.

That is the op's meaning in the builder's opset. A node goes up only as far as the last version
that changed it, so most nodes of most files stay as they are.
"""

from contextlib import suppress

from graphrun.errors import tolerating_failure
from graphrun.ir import Graph, Node
from graphrun.ir.builder import OPSET, Builder
from graphrun.ops import BoundOp
from graphrun.passes.opsets.adapters import Adapted, adapted
from graphrun.passes.opsets.upgrades import UPGRADES, upgrades
from graphrun.rewrite import node_rule, rewrite

# These versions only forbid what the one before allowed, and the engines allow it still.
_ONLY_STRICTER = {("GlobalLpPool", 2), ("LpPool", 2), ("Resize", 13), ("Split", 18)}
_UPGRADED_FROM = {op: at for op, at in sorted(UPGRADES.keys() - _ONLY_STRICTER) if at <= OPSET}


def is_upgraded(node: Node) -> bool:
    """Whether the node means what its op does in the builder's opset."""
    return node.opset >= _UPGRADED_FROM.get(node.full_op, 0)


def upgraded(graph: Graph) -> Graph:
    """Upgrade the nodes of old opsets, where possible. Every value keeps its name."""

    def upgrade(b: Builder, node: Node) -> Adapted | None:
        return None if _may_hide_a_fault(b, node) else upgrade_node(b, node)

    return rewrite(
        graph, [node_rule(lambda node: not is_upgraded(node), upgrade)], keep_values=True
    )


def upgrade_node(b: Builder, node: Node) -> Adapted | None:
    """Upgrade one node. None for a faulty one, which whatever runs it will report."""
    with tolerating_failure(), suppress(LookupError, ValueError):
        BoundOp(node)
        return adapted(b, node, upgrades(node, _UPGRADED_FROM[node.full_op]))
    return None


def _may_hide_a_fault(b: Builder, node: Node) -> bool:
    """Whether the newer op might take inputs that this one must refuse."""
    inputs = [b.var(name) for name in node.inputs if name]
    if node.op == "Upsample":  # Resize takes scales below 1.
        return any(x.constant is None for x in inputs[1:])
    if node.opset >= 7:
        return False
    # Before opset 7, ops took fewer dtypes, and broadcast only if asked to.
    dtypes = tuple(b.var(name).dtype if name else None for name in node.inputs)
    with tolerating_failure():
        BoundOp(node).check_dtypes(dtypes)
        if UPGRADES.get((node.op, 7)) is UPGRADES["Add", 7] and not node.attributes.get(
            "broadcast"
        ):
            first, second = (x.shape for x in inputs)
            return first is None or None in first or first != second
        return False
    return True
