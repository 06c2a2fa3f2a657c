"""What a check runs: a graph with its inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from graphrun.interpreter import Interpreter, Visit, Visitor
from graphrun.ir import Graph, Node, Value


@dataclass(frozen=True, eq=False)
class Case:
    """A graph with its inputs: a whole model, a part of one, or a single node."""

    graph: Graph
    feeds: Mapping[str, Value]
    name: str = ""

    @cached_property
    def outputs(self) -> list[Value]:
        return self.run()

    @cached_property
    def _interpreter(self) -> Interpreter:
        return Interpreter(self.graph, hold_weights=False)

    def steps(self, values: dict[str, Value], visitor: Visitor = Visit.outputs) -> Iterator[Node]:
        """Run a node at a time on `values`, which start as the feeds."""
        return self._interpreter.steps(values, visitor)

    def run(self, visitor: Visitor = Visit.outputs) -> list[Value]:
        return self._interpreter.run(self.feeds, visitor)


def downstream(graph: Graph, is_source: Callable[[Node], bool]) -> dict[str, Node]:
    """For each value that depends on a source, the source. It may lie inside a subgraph."""
    sources: dict[str, Node] = {}
    for node in graph.nodes:
        inherited = (sources[name] for name in node.reads if name in sources)
        inner = (inner for body in node.subgraphs.values() for inner in body.all_nodes())
        if source := next(inherited, None) or next(filter(is_source, (*inner, node)), None):
            sources |= dict.fromkeys(filter(None, node.outputs), source)
    return sources
