"""Elementwise nodes joined into chains, and chains into the kernels before or after them."""

from collections.abc import Container, Sequence

import numpy as np

from graphrun.compiler.fusion.nodes import DOMAIN, FusionContext, fused_node, parts
from graphrun.compiler.fusion.pointwise import pointwise
from graphrun.ir import Graph, Node
from graphrun.ops import is_random
from graphrun.passes.upgrade import is_upgraded

_LONGEST_CHAIN = 32
_MANY_WEIGHTS = 1 << 14
# A reduction's kernel holds its formula several times.
_LONGEST_REDUCED_CHAIN = 8
# The reductions that read their input once, and so can compute it as they do.
FUSING_REDUCTIONS = frozenset(
    f"Reduce{kind}" for kind in ("Sum", "Mean", "Prod", "Max", "Min", "SumSquare", "L1", "L2")
)
# From a few sizes, these make tensors that may be large.
_SPREADING = ("ConstantOfShape", "Expand", "Range", "Tile")


def planned_chains(graph: Graph, context: FusionContext) -> dict[Node, Node]:
    """The fused node that takes the place of each chain's last one.

    From the end, an elementwise node joins the chain that all its readers are in. A kernel that
    takes an epilogue joins likewise, one to a chain. A chain with no such kernel joins the
    reduction that reads it.
    """
    nodes, outputs, readers = graph.nodes, set(graph.outputs), graph.consumers
    early = _known_early(nodes, context.constants)
    last_of: dict[Node, Node] = {}
    chains: dict[Node, list[Node]] = {}
    anchors: dict[Node, Node] = {}
    for node in reversed(nodes):
        # Narrow weights are best widened in the chain that reads them, and not stored twice.
        if node in early and not _widens_weights(node, context):
            continue
        used = [name for name in node.outputs if name in readers or name in outputs]
        is_inner = used == [*node.outputs[:1]] and outputs.isdisjoint(used)
        lasts = {last_of.get(reader) for name in used if is_inner for reader in readers[name]}
        last = lasts.pop() if len(lasts) == 1 else None
        is_link = node.domain != DOMAIN and pointwise(context.bound[node], context.constants)
        # A chain's second kernel does better to store bytes than floats.
        last = None if last in anchors and node.full_op == "QuantizeLinear" else last
        if is_link and last and len(chains[last]) < _LONGEST_CHAIN:
            last_of[node] = last
            chains[last].append(node)
        elif (
            last and last not in anchors and len(node.outputs) == 1 and context.takes_epilogue(node)
        ):
            anchors[last] = node
        elif is_link and node not in early:
            last_of[node], chains[node] = node, [node]
    joined = (last for last, links in chains.items() if len(links) > 1 or last in anchors)
    plan = {last: _chain(chains[last][::-1], anchors.get(last)) for last in joined}
    for last, links in chains.items():
        reader, *others = readers.get(result := last.outputs[0]) or [last]
        is_alone = not others and result not in outputs and last not in anchors
        if is_alone and len(links) <= _LONGEST_REDUCED_CHAIN and _reduces(reader, result):
            plan[reader] = fused_node("ReducedElementwise", (plan.pop(last, last), reader))
    return plan


def _reduces(node: Node, name: str) -> bool:
    is_reduction = node.full_op in FUSING_REDUCTIONS and is_upgraded(node)
    return is_reduction and node.inputs[0] == name and name not in node.inputs[1:]


def _widens_weights(node: Node, context: FusionContext) -> bool:
    weights = context.constants.get(node.inputs[0]) if node.inputs else None
    is_large = isinstance(weights, np.ndarray) and weights.size > _MANY_WEIGHTS
    return is_large and node.full_op in ("Cast", "DequantizeLinear")


def _known_early(nodes: Sequence[Node], constants: Container[str]) -> set[Node]:
    """The nodes that depend only on shapes and constants, and so need no kernel."""
    known, fixed, found = set[str](), set[str](), set[Node]()
    for node in nodes:
        is_pure = not (parts(node) or node.subgraphs or is_random(node))
        if is_pure and all(name in fixed or name in constants for name in node.reads):
            fixed.update(node.outputs)
        elif node.full_op not in ("Shape", "Size") and not (
            is_pure
            and node.full_op not in _SPREADING
            and all(name in known or name in constants for name in node.reads)
        ):
            continue
        known.update(node.outputs)
        found.add(node)
    return found


def _chain(links: Sequence[Node], anchor: Node | None) -> Node:
    chain = fused_node("Elementwise", links) if len(links) > 1 else links[0]
    return chain if anchor is None else fused_node("WithEpilogue", (anchor, chain))
