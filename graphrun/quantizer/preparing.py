"""The float32 model that the search starts from."""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np

from graphrun.export import exported
from graphrun.interpreter import loaded_constant
from graphrun.ir import Graph, Node, Program, Tensor
from graphrun.passes.optimize import folds_into_a_file, optimized
from graphrun.passes.scopes import with_hoisted_constants

# The first with scales by channel.
_OPSET_FOR_INT8 = 13
# An input with a larger default is a weight that the exporter listed.
_LARGEST_DEFAULT = 1024


def prepared(program: Program, target: str, given: Container[str]) -> Program:
    """Optimized, with the weights in memory and in the main graph, and no stale types."""
    graph = program.graph
    sizes = {name: np.prod(value.shape) for name, value in graph.constants.items()}
    inputs = (x for x in graph.inputs if x in given or sizes.get(x, 0) < _LARGEST_DEFAULT)
    program = replace(program, graph=replace(graph, inputs=tuple(inputs)))
    program = _optimized(exported(program, portable=False))
    if target == "int8" and program.opsets[""] < _OPSET_FOR_INT8:
        program = _optimized(exported(program, _OPSET_FOR_INT8, portable=False))
    graph = _with_types_of_edges(with_hoisted_constants(program.graph))
    constants = {name: loaded_constant(value) for name, value in graph.constants.items()}
    return replace(program, graph=replace(graph, constants=constants))


def _optimized(program: Program) -> Program:
    """A table that the embedding and the last product share is not copied, as folding would."""
    graph = program.graph
    readers = Counter(name for node in graph.all_nodes() for name in node.inputs)

    def should_fold(node: Node, inputs: Sequence[Tensor]) -> bool:
        is_shared = node.op == "Transpose" and readers[node.inputs[0]] > 1
        return not is_shared and folds_into_a_file(node, inputs)

    return replace(program, graph=optimized(graph, should_fold))


def _with_types_of_edges(graph: Graph) -> Graph:
    types = {x: graph.types[x] for x in (*graph.inputs, *graph.outputs) if x in graph.types}
    nodes = tuple(node.map_subgraphs(_with_types_of_edges) for node in graph.nodes)
    return replace(graph, nodes=nodes, types=types)
