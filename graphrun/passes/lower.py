"""Replace each op outside the standard with the standard ops that it stands for."""

from collections.abc import Callable

from graphrun.ir import Graph, Node
from graphrun.ops.lowering import has_lowering
from graphrun.passes.decompose import decomposed


def lowered(graph: Graph, wanted: Callable[[Node], bool] = has_lowering) -> Graph:
    return decomposed(graph, wanted, strict=True)
