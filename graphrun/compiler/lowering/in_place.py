"""Finds the values that a scatter may change in place.

Almost any result may be a view of another value, but a scatter's is always new memory. So if that
goes to another scatter and nowhere else, no copy is needed.
"""

from collections.abc import Mapping

from graphrun.ir import Graph, Node
from graphrun.ops import Trait, has_trait

_SCATTERS = ("ScatterElements", "ScatterND")
_MOST_SUBSCRIPTS = 8


def scattered_again(graph: Graph) -> set[str]:
    """The results of scatters that only another scatter reads, as its data."""
    results = (node.outputs[0] for node in graph.nodes if node.full_op in _SCATTERS)
    return {name for name in results if _goes_only_to(graph, name)}


def scattered_each_pass(body: Graph, carried: Mapping[str, str]) -> set[str]:
    """The same from one iteration to the next. `carried` maps a body's inputs to its outputs."""

    def becomes(name: str, result: str) -> bool:
        while name != result and _goes_only_to(body, name, (*_SCATTERS, "Identity")):
            name = _readers(body, name)[0].outputs[0]
        return name == result and not _readers(body, name) and body.outputs.count(name) == 1

    return {old for old, new in carried.items() if _goes_only_to(body, old) and becomes(old, new)}


def _goes_only_to(graph: Graph, name: str, ops: tuple[str, ...] = _SCATTERS) -> bool:
    """Whether a value is nothing but the first input of one node of these ops."""
    readers = _readers(graph, name)
    if len(readers) != 1 or name in graph.outputs:
        return False
    return readers[0].full_op in ops and name not in readers[0].inputs[1:]


def _readers(graph: Graph, name: str, depth: int = _MOST_SUBSCRIPTS) -> list[Node]:
    """The nodes that need a value's elements."""

    def is_only_measured(node: Node) -> bool:
        """PyTorch writes `x[i] = y` with the Shape of `x[i]`."""
        if not depth or node.full_op not in ("Gather", "Slice") or name in node.inputs[1:]:
            return False
        part = node.outputs[0]
        return part not in graph.outputs and not _readers(graph, part, depth - 1)

    readers = graph.consumers.get(name, ())
    return [x for x in readers if not (has_trait(x, Trait.SHAPE_ONLY) or is_only_measured(x))]
