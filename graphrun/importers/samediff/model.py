"""What a saved graph leaves unsaid: its outputs, its free sizes and the order of its writes."""

from collections.abc import Iterable
from dataclasses import replace

from graphrun.importers.assertions import FIRST_TOKEN, assertion_node, converted_with_assertions
from graphrun.importers.request import ModelFile, Request
from graphrun.importers.samediff.ops import TABLE
from graphrun.importers.samediff.ops.lists import READS, WRITES
from graphrun.importers.samediff.ops.recurrent import TIME_AXES
from graphrun.importers.samediff.reader import graph_of
from graphrun.importers.source import SourceGraph, SourceNode
from graphrun.ir import Program, TensorType

_NO_RESULT = ("noop", "Assert", *WRITES)


def imported(file: ModelFile, request: Request) -> Program:
    graph, labels = graph_of(file.data)
    # With its cycle opened, a loop is listed among the ops that are not supported.
    nodes = (replace(n, inputs=()) if n.op == "next_iteration" else n for n in graph.nodes)
    graph = _with_free_time(replace(graph, nodes=list(_reads_after_writes(nodes))))
    losses = [node for node in graph.nodes if "loss" in node.op]
    labels += [name for node in losses for name in node.inputs[2:] if name in graph.inputs]
    training = _training_nodes(graph, losses, labels)
    outputs = (not request.outputs and graph.outputs) or _predictions(graph, training)
    wanted = request.outputs or outputs
    read = {*wanted, *(name for node in graph.needed(wanted) for name in node.inputs)}
    inputs = {n: kind for n, kind in graph.inputs.items() if n in read or n not in labels}
    checks = [_check(x) for x in graph.nodes if x.op == "Assert" and x.inputs and x not in training]
    graph = replace(graph, nodes=[*graph.nodes, *checks], inputs=inputs, outputs=outputs)
    return converted_with_assertions(graph, [x.outputs[0] for x in checks], TABLE, request)


def _check(node: SourceNode) -> SourceNode:
    return assertion_node(node.name, node.inputs[0], FIRST_TOKEN, node.name + FIRST_TOKEN)


def _readers(nodes: Iterable[SourceNode]) -> dict[str, list[SourceNode]]:
    readers: dict[str, list[SourceNode]] = {}
    for node in nodes:
        for name in node.inputs:
            readers.setdefault(name, []).append(node)
    return readers


def _training_nodes(
    graph: SourceGraph, losses: list[SourceNode], labels: list[str]
) -> set[SourceNode]:
    """The losses, and all that depends on one of them or on a label."""
    readers = _readers(graph.nodes)
    training = set(losses)
    reached = [*labels, *(name for node in losses for name in node.outputs)]
    while reached:
        for node in set(readers.get(reached.pop(), ())) - training:
            training.add(node)
            reached += node.outputs
    return training


def _predictions(graph: SourceGraph, training: set[SourceNode]) -> list[str]:
    """The results of the last nodes, once the `training` nodes are gone."""
    readers = _readers(graph.nodes)
    last = (
        node
        for node in graph.nodes
        if node not in training and node.op not in _NO_RESULT and node.inputs
        if all(training.issuperset(readers.get(name, ())) for name in node.outputs)
    )
    return [name for node in last for name in node.outputs]


def _with_free_time(graph: SourceGraph) -> SourceGraph:
    """Free the time axis of an LSTM's input, as SameDiff ignores the declared length."""
    inputs = dict(graph.inputs)
    for node in graph.nodes:
        kind = inputs.get(node.inputs[0]) if node.op == "lstmLayer" else None
        if isinstance(kind, TensorType) and kind.shape:
            axis = TIME_AXES[node.attributes["ints"][0]]
            shape = tuple("time" if at == axis else size for at, size in enumerate(kind.shape))
            inputs[node.inputs[0]] = replace(kind, shape=shape)
    return replace(graph, inputs=inputs)


def _reads_after_writes(nodes: Iterable[SourceNode]) -> Iterable[SourceNode]:
    """Make each read of a tensor array depend on the writes before it.

    TensorFlow's reads name the last write. Java's own merely come after it.
    """
    writes: dict[str, list[str]] = {}
    for node in nodes:
        if node.op in WRITES:
            writes.setdefault(node.inputs[0], []).extend(node.outputs)
        is_unordered = len(node.inputs) == READS.get(node.op)
        earlier = writes.get(node.inputs[0], []) if is_unordered else []
        yield replace(node, inputs=[*node.inputs, *earlier])
