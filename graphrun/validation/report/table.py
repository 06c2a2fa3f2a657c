"""The report's table of nodes, filled in as they are checked."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from graphrun.errors import counted
from graphrun.ir import Graph, Node, SparseTensor, Value, describe
from graphrun.validation.case import constant_values
from graphrun.validation.compare.verdict import Status
from graphrun.validation.report.privacy import input_independent, is_setting, size_operands
from graphrun.validation.report.results import Finding, NodeResult, RunResult, severity

_LONGEST_TEXT, _MOST_ITEMS = 80, 8


class Table:
    """A row for each node, in the order in which they finish: a body before its Loop or If.

    A row holds types and settings, but none of the user's inputs, weights or vocabulary.
    """

    def __init__(self, graph: Graph) -> None:
        self.rows: list[NodeResult] = []
        self.ran: set[Node] = set()
        self._positions: dict[Node, int] = {}
        self._shown_inputs: dict[Node, set[str]] = {}
        self._add(graph, ChainMap(), set())

    def _add(self, graph: Graph, outer: ChainMap[str, int], independent: set[str]) -> None:
        independent = input_independent(graph, independent)
        producers = outer.new_child()
        constants = constant_values(graph)
        for node in graph.nodes:
            for body in node.subgraphs.values():
                self._add(body, producers, independent)
            at = self._positions[node] = len(self.rows)
            sources = dict.fromkeys(producers[name] for name in node.reads if name in producers)
            row = NodeResult(node.label, node.full_op, list(sources))
            row.attributes = {
                key: attribute_text(value) if is_setting(node, key) else _type_of(value)
                for key, value in node.attributes.items()
            }
            if shown := independent.intersection(size_operands(node)):
                self._shown_inputs[node] = shown
            row.constant = not constants.isdisjoint(node.outputs)
            self.rows.append(row)
            producers.update(dict.fromkeys(node.outputs, at))
            for body in node.subgraphs.values():
                for inner in body.nodes:
                    self[inner].within = at

    def __getitem__(self, node: Node) -> NodeResult:
        return self.rows[self._positions[node]]

    def items(self) -> Iterator[tuple[Node, NodeResult]]:
        return zip(self._positions, self.rows, strict=True)

    def describe(self, node: Node, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        """Record that the node has run, and the types that it had."""
        self.ran.add(node)
        row, shown = self[node], self._shown_inputs.get(node, ())
        row.inputs = {
            name: _with_elements(x) if name in shown else describe(x)
            for name, x in zip(node.inputs, inputs, strict=True)
            if name
        }
        made = [y for name, y in zip(node.outputs, outputs, strict=True) if name]
        row.output = ", ".join(map(describe, made[:3]))

    def mark(self, node: Node, status: Status, reason: str = "") -> None:
        """Set a node's status. Over several runs of it, the worst is kept."""
        row = self[node]
        if severity(status) > severity(row.status):
            row.status, row.reason = status, reason

    def measure(self, node: Node, own: float, accumulated: float) -> None:
        """Set a node's errors. Over several runs of it, the largest are kept."""
        row = self[node]
        row.own_error = max(own, row.own_error or 0.0)
        row.accumulated_error = max(accumulated, row.accumulated_error or 0.0)

    def attach(self, finding: Finding, nodes: Iterable[Node]) -> None:
        """Make `finding` name these nodes."""
        finding.rows = sorted({self._positions[node] for node in nodes})
        finding.nodes = [self.rows[at].name for at in finding.rows]


def merge_run(runs: dict[str, RunResult], result: RunResult) -> None:
    """Add one sample's result to `runs`, keeping the worst status and the largest errors."""
    known = runs.setdefault(result.name, result)
    if severity(result.status) > severity(known.status):
        known.status, known.reason = result.status, result.reason
    known.error = greatest((known.error, result.error))
    known.error_from_float64 = greatest((known.error_from_float64, result.error_from_float64))


def greatest(errors: Iterable[float | None]) -> float | None:
    """The largest of the errors that are known."""
    return max((error for error in errors if error is not None), default=None)


def attribute_text(attribute: object) -> str:
    """Show an attribute's value in a few words. Of a long list, only the start is shown."""
    if isinstance(attribute, Graph):
        return f"a graph of {counted(len(attribute.nodes), 'node')}"
    if isinstance(attribute, tuple):
        items = [
            *map(attribute_text, attribute[:_MOST_ITEMS]),
            *["..."] * (len(attribute) > _MOST_ITEMS),
        ]
        return f"[{', '.join(items)}]"
    return f"{attribute:.6g}" if isinstance(attribute, float) else str(attribute)[:_LONGEST_TEXT]


def _type_of(attribute: object) -> str:
    """An attribute that holds data, such as `list of 30,522` or `float32[3]`."""
    if isinstance(attribute, tuple):
        return f"list of {len(attribute):,}"
    if isinstance(attribute, SparseTensor):
        return f"sparse {attribute.values.dtype}{list(attribute.shape)}"
    return describe(attribute)


def _with_elements(value: Value) -> str:
    """The type of some sizes or axes, with their values if they are few."""
    if isinstance(value, np.ndarray) and value.size <= _MOST_ITEMS:
        return f"{describe(value)} = {attribute_text(tuple(value.ravel().tolist()))}"
    return describe(value)
