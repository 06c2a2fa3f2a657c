"""Assertions, which have no result for an output to need.

ONNX has no such op, and runtimes drop a node that no output needs. So an assertion takes a token:
a constant True that it passes on, or else fails. The outputs are passed through the last token.
"""

import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError, counted, listing, require
from graphrun.importers.converter import NodeError, converted
from graphrun.importers.request import Request
from graphrun.importers.source import SourceGraph, SourceNode, with_nested
from graphrun.importers.table import OpTable
from graphrun.ir import Graph, Notes, Program, SequenceType
from graphrun.ir.builder import Builder, Var
from graphrun.ir.names import Names
from graphrun.ops.binding import ASSERTS_KEY
from graphrun.ops.portable import guarded

# The attribute of a node that passes on a token. It has the assertion's name in the file.
ASSERTION = "^assertion"
# In the name of the node that fails, which any runtime's error gives.
MUST_HOLD = "condition must hold"
# The name of the first token, in a format whose assertions all share one.
FIRST_TOKEN = "^token"


def assertion(b: Builder, condition: Var, x: Var) -> Var:
    """The op Assert. It passes `x` on, which is a token or an output of the model."""
    is_tensor = isinstance(x, Var) and not isinstance(x.type, SequenceType)
    return stopping_if(b, ~condition.astype(bool), x, "Gather") if is_tensor else x


def stopping_if(b: Builder, flags: Var, x: Var, rule: str) -> Var:
    """`x`, unless one of `flags` is true. Then the run stops at a node named `rule`."""
    counts = flags.astype(np.int64)
    return guarded(b, x, counts if flags.rank == 0 else b.ReduceSum(counts, keepdims=0), rule)


def assertion_node(name: str, condition: str, token: str, next_token: str) -> SourceNode:
    """The node that checks the file's assertion `name`."""
    return SourceNode(
        "Assert", f"{name}/{MUST_HOLD}", [condition, token], [next_token], {ASSERTION: name}
    )


def converted_with_assertions(
    graph: SourceGraph, tokens: Sequence[str], table: OpTable, request: Request
) -> Program:
    """Convert and cut a graph whose assertions pass `FIRST_TOKEN` on as `tokens`.

    One that `request.inputs` names is left out, and so is one that needs what a cut removes.
    """
    if not tokens:
        return request.cut(converted(graph, table, request))
    graph = replace(graph, constants={**graph.constants, FIRST_TOKEN: np.array(True)})
    removed = _assertions_in(graph, tokens).intersection(request.inputs)
    request = replace(request, inputs=tuple(x for x in request.inputs if x not in removed))
    graph, outputs = without_assertions(graph, removed), request.outputs or graph.outputs
    part = graph.cut_at(dict.fromkeys(request.inputs))
    gone: set[str] = set()
    if request.inputs or request.outputs:
        gone = {*graph.inputs, *_needed_values(graph, graph.outputs)} - _needed_values(
            part, outputs
        )
    nodes, last = list(graph.nodes), FIRST_TOKEN
    for token in tokens:
        if _assertions_in(part, [token]) and not gone & _needed_values(part, [token]):
            nodes.append(SourceNode("Assert", token, [token, last], [f"{token}^passed"]))
            last = nodes[-1].outputs[0]
    checked = [name for name in outputs if name not in request.inputs]
    graph = replace(graph, nodes=with_checked_outputs(nodes, last, checked))
    whole = replace(graph.cut_at(dict.fromkeys(request.inputs)), outputs=outputs)
    table = _with_assert(table)
    refuse_unknown_ops_of_assertions(whole, table)
    return request.cut(converted_with_checks(graph, whole, table, request))


def _assertions_in(graph: SourceGraph, tokens: Sequence[str]) -> set[str]:
    nodes = with_nested(graph.needed(tokens))
    return {node.attributes[ASSERTION] for node in nodes if ASSERTION in node.attributes}


def _needed_values(graph: SourceGraph, outputs: Sequence[str]) -> set[str]:
    """`outputs`, and all that the nodes behind them read or make, but for constants."""
    values = {x for node in graph.needed(outputs) for x in (*node.inputs, *node.outputs) if x}
    return {x for x in values.union(outputs) if x in graph.inputs or x not in graph.constants}


def _with_assert(table: OpTable) -> OpTable:
    extended = type(table)(table.system)
    extended.functions = table.functions | {"Assert": assertion, "Identity": lambda b, x: x}
    return extended


def converted_with_checks(
    graph: SourceGraph, whole: SourceGraph, table: OpTable, request: Request
) -> Program:
    """Convert a graph whose outputs are checked. `whole` is that graph as the request cuts it."""
    try:
        result = converted(graph, table, request)
    except NodeError as error:
        failed = error.node_name
        if blamed := _assertions_to_blame(whole, lambda node: node.name == failed):
            raise GraphrunError(f"{error} {_way_out(blamed)}") from error
        raise
    return replace(result, graph=result.graph.map_graphs(_with_worded_failures))


def refuse_unknown_ops_of_assertions(graph: SourceGraph, table: OpTable) -> None:
    """Refuse ops that cannot be imported, if only assertions need them."""
    needed = with_nested(graph.needed(graph.outputs))
    if unknown := {node.op for node in needed} - table.functions.keys():
        blamed = _assertions_to_blame(graph, lambda node: node.op in unknown)
        require(
            not blamed,
            f"it uses {counted(len(unknown), f'{table.system} op')} that graphrun cannot import: "
            f"{listing(sorted(unknown))}. {_way_out(blamed)}",
        )


def _way_out(assertions: Sequence[str]) -> str:
    flags = shlex.join(part for name in assertions for part in ("--input", name))
    return f"Only assertions need that. To import the model without them, cut them off: {flags!r}."


def with_checked_outputs(
    nodes: Sequence[SourceNode], token: str, outputs: Iterable[str]
) -> list[SourceNode]:
    """Make each of `outputs` that a node computes depend on the `token`."""
    names = Names(made := {name for node in nodes for name in node.outputs})
    early = {name: names.fresh(f"{name}/unchecked") for name in outputs if name in made}

    def renamed(node: SourceNode) -> SourceNode:
        inputs, results = ([early.get(x, x) for x in side] for side in (node.inputs, node.outputs))
        return replace(node, inputs=inputs, outputs=results)

    return [
        *map(renamed, nodes),
        *(SourceNode("Assert", f"{x}/checked", [token, value], [x]) for x, value in early.items()),
    ]


def without_assertions(graph: SourceGraph, names: Collection[str]) -> SourceGraph:
    """Let the assertions of these names, in bodies too, pass on their token unchecked."""

    def in_attribute(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(in_attribute, value))
        return in_graph(value) if isinstance(value, SourceGraph) else value

    def in_node(node: SourceNode) -> SourceNode:
        if node.attributes.get(ASSERTION) in names:
            return SourceNode("Identity", node.name, node.inputs[1:], node.outputs)
        return replace(node, attributes={k: in_attribute(x) for k, x in node.attributes.items()})

    @cache
    def in_graph(part: SourceGraph) -> SourceGraph:
        return replace(part, nodes=[*map(in_node, part.nodes)])

    return in_graph(graph) if names else graph


def _assertions_to_blame(graph: SourceGraph, is_faulty: Callable[[SourceNode], bool]) -> list[str]:
    """The assertions that need a faulty node. There are none if the outputs need one as well."""

    def has_fault(part: SourceGraph, outputs: Sequence[str]) -> bool:
        return any(map(is_faulty, with_nested(part.needed(outputs))))

    @cache
    def blamed(part: SourceGraph) -> list[str]:
        names = []
        for node in part.needed(part.outputs):
            if ASSERTION in node.attributes and has_fault(part, node.inputs[:1]):
                names.append(node.attributes[ASSERTION])
            names += (name for body in bodies_of(node) for name in blamed(body))
        return list(dict.fromkeys(names))

    names = blamed(graph)
    return [] if has_fault(without_assertions(graph, names), graph.outputs) else names


def bodies_of(node: SourceNode) -> Iterator[SourceGraph]:
    """A node's branches, or its loop's condition and body."""
    attributes = node.attributes
    values = [*attributes.values(), *attributes.get("branches", ()), *attributes.get("bodies", ())]
    return (value for value in values if isinstance(value, SourceGraph))


def _with_worded_failures(graph: Graph) -> Graph:
    """Mark each node that fails for an assertion, so that its error can say so."""
    nodes = (
        replace(node, notes=Notes(metadata={ASSERTS_KEY: name}))
        if node.op == "Gather" and (name := node.label.rpartition(f"/{MUST_HOLD}")[0])
        else node
        for node in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))
