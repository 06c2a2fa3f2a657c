"""ONNX's Gradient op, which stands for the nodes that compute a gradient."""

from collections.abc import Sequence
from dataclasses import replace

from graphrun.errors import GraphrunError, located, require
from graphrun.gradients.backward import backward, or_zeros, run_again
from graphrun.gradients.transform import (
    cautious_builder,
    check_differentiable,
    finished,
    with_dropout_masks,
)
from graphrun.ir import Graph, Node, pruned, sorted_graph
from graphrun.ops import BoundOp
from graphrun.ops.gradient import GRADIENT
from graphrun.ops.portable import filled
from graphrun.passes.interface import check_names
from graphrun.passes.upgrade import upgraded


def without_gradient_ops(graph: Graph) -> Graph:
    """`graph`, whose functions have been inlined, with each Gradient node spelt out."""
    nodes = tuple(node.map_subgraphs(without_gradient_ops) for node in graph.nodes)
    graph = with_dropout_masks(upgraded(replace(graph, nodes=nodes)))
    while waiting := _gradient_nodes(graph):
        # One may be the gradient of another's output.
        ready = (node for node in waiting if not _gradient_nodes(_function(graph, node)))
        if (node := next(ready, None)) is None:
            raise GraphrunError(f"{waiting[0]}: its y is computed from its own outputs.")
        with located(str(node)):
            nodes = (*(other for other in graph.nodes if other is not node), *_nodes(graph, node))
        graph = _reordered(replace(graph, nodes=nodes))
    return graph


def _gradient_nodes(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.full_op == GRADIENT]


def _names(node: Node) -> tuple[str, Sequence[str], Sequence[str]]:
    """The target, the variables, and those together with the values that are held fixed."""
    given = BoundOp(node).attributes
    return given["y"], given["xs"], (*given["xs"], *(given["zs"] or ()))


def _function(graph: Graph, node: Node) -> Graph:
    """The nodes that compute `y` from `xs` and `zs`."""
    y, _, arguments = _names(node)

    def cut(other: Node) -> Node:
        if set(arguments).isdisjoint(other.outputs):
            return other
        return replace(other, outputs=tuple("" if x in arguments else x for x in other.outputs))

    return pruned(Graph(tuple(map(cut, graph.nodes)), (), (y,)))


def _nodes(graph: Graph, node: Node) -> list[Node]:
    y, xs, arguments = _names(node)
    check_names(graph, [y, *arguments])
    require(
        len(node.inputs) == len(arguments) and len(node.outputs) <= len(xs),
        f"it needs an input for each of xs and zs ({len(arguments)}), and at most an output for "
        f"each of xs ({len(xs)}), but has {len(node.inputs)} and {len(node.outputs)}.",
    )
    b = cautious_builder(graph, f"{node.label}/")
    function = _function(graph, node)
    wrt = {output: x for output, x in zip(node.outputs, xs, strict=False) if output}
    check_differentiable(b, y, list(wrt.values()))
    forward: Sequence[Node] = function.nodes
    if node.inputs != tuple(arguments):  # The gradient at another point than the graph's own.
        point = {x: b.Identity(b.var(at)) for x, at in zip(arguments, node.inputs, strict=True)}
        y = run_again(b, function, point)[0].name
        forward, wrt = list(b.nodes), {output: point[x].name for output, x in wrt.items()}
    gradients = backward(b, forward, [(y, filled(b, b.var(y), 1))], wrt.values())
    nodes = finished(b, dict(zip(wrt, or_zeros(b, gradients, wrt.values()), strict=True)))
    return list(pruned(Graph(tuple(nodes), (), tuple(wrt))).nodes)


def _reordered(graph: Graph) -> Graph:
    """Sort the nodes of a graph that, as a subgraph, may read values that it does not define."""
    closed = replace(graph, inputs=(*graph.inputs, *graph.captures))
    return replace(graph, nodes=sorted_graph(closed).nodes)
