"""Finds the nodes where a tiny rounding error in place of 0 can change a result by much."""

from collections.abc import Sequence

from graphrun.compiler.fusion.nodes import DOMAIN, parts
from graphrun.compiler.lowering.schedule import Step
from graphrun.ir import Node
from graphrun.ir.dtypes import FLOATS, code_of_dtype
from graphrun.ops import Trait, has_trait

# Besides the stepwise ops: the input at which each is steep near 0, or tells 0 from the rest.
_STEEP_INPUTS = {"Div": 1, "Log": 0, "Mod": 0, "NonZero": 0, "Pow": 0, "Reciprocal": 0, "Sqrt": 0}
_PASSING = Trait.ELEMENTWISE, Trait.MOVES, Trait.EXACT, Trait.REDUCES


def sensitive_nodes(steps: Sequence[Step]) -> set[Node]:
    """The nodes that feed a comparison, a rounding or a divisor, with no product between."""
    values, nodes = set[str](), list[Node]()
    skip_to = 0
    for at, step in enumerate(steps):
        if step.node.full_op == f"{DOMAIN}.Normalization":  # Its divisor has an epsilon.
            skip_to = step.following
        if at >= skip_to and not parts(step.node) and not step.node.subgraphs:
            nodes.append(step.node)
    has_loop = any(step.starts_block for step in steps)
    for node in nodes[::-1] * (1 + has_loop):
        if _is_stepwise(node):
            values.update(node.inputs)
        elif node.full_op in _STEEP_INPUTS:
            values.update(node.inputs[_STEEP_INPUTS[node.full_op] :][:1])
        if not values.isdisjoint(node.outputs) and _passes_on(node):
            values.update(node.inputs)
        values.discard("")
    return {node for node in nodes if not values.isdisjoint(node.outputs)}


def _is_stepwise(node: Node) -> bool:
    if node.domain == DOMAIN or has_trait(node, Trait.SHAPE_ONLY):
        return False
    if node.full_op == "Cast":
        return node.attributes.get("to") not in _FLOAT_CODES
    return has_trait(node, Trait.STEPWISE, Trait.QUANTIZES) or node.full_op in _COMPARISONS


def _passes_on(node: Node) -> bool:
    return node.domain == DOMAIN or node.full_op == "AveragePool" or has_trait(node, *_PASSING)


_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_FLOAT_CODES = frozenset(map(code_of_dtype, FLOATS))
