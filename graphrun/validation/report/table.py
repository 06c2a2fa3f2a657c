"""The report's table of nodes, filled in as they are checked."""

from collections import ChainMap
from collections.abc import Iterable

from graphrun.ir import Graph, Node
from graphrun.validation.report.results import Finding, NodeResult, RunResult, Status

_SEVERITY: tuple[Status, ...] = ("not run", "agree", "unchecked", "differ")


class Table:
    """Rows are in the order in which nodes finish, so a body's come before its Loop's or If's."""

    def __init__(self, graph: Graph) -> None:
        self.rows: list[NodeResult] = []
        self._positions: dict[Node, int] = {}
        self._add(graph, ChainMap())

    def _add(self, graph: Graph, outer: ChainMap[str, int]) -> None:
        producers = outer.new_child()
        for node in graph.nodes:
            for body in node.subgraphs.values():
                self._add(body, producers)
            at = self._positions[node] = len(self.rows)
            sources = dict.fromkeys(producers[name] for name in node.reads if name in producers)
            self.rows.append(NodeResult(node.label, node.full_op, list(sources)))
            producers.update(dict.fromkeys(node.outputs, at))
            for body in node.subgraphs.values():
                for inner in body.nodes:
                    self[inner].within = at

    def __getitem__(self, node: Node) -> NodeResult:
        return self.rows[self._positions[node]]

    def mark(self, node: Node, status: Status, reason: str = "") -> None:
        """Over several runs of a node, the worst status stands."""
        row = self[node]
        if _is_worse(status, row.status):
            row.status, row.reason = status, reason

    def measure(self, node: Node, own: float, accumulated: float) -> None:
        row = self[node]
        row.own_error = max(own, row.own_error or 0.0)
        row.accumulated_error = max(accumulated, row.accumulated_error or 0.0)

    def attach(self, finding: Finding, nodes: Iterable[Node]) -> None:
        """Make `finding` name these nodes."""
        finding.rows = sorted({self._positions[node] for node in nodes})
        finding.nodes = [self.rows[at].name for at in finding.rows]


def merge_run(runs: dict[str, RunResult], result: RunResult) -> None:
    """Over several samples, the worst status and the largest errors stand."""
    known = runs.setdefault(result.name, result)
    if _is_worse(result.status, known.status):
        known.status, known.reason = result.status, result.reason
    known.error = greatest((known.error, result.error))
    known.error_from_float64 = greatest((known.error_from_float64, result.error_from_float64))


def greatest(errors: Iterable[float | None]) -> float | None:
    return max((error for error in errors if error is not None), default=None)


def _is_worse(status: Status, than: Status) -> bool:
    return _SEVERITY.index(status) > _SEVERITY.index(than)
