"""What a check runs: a graph with its inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from graphrun.interpreter.visiting import Replay, Visit, Visitor
from graphrun.ir import Graph, Node, Value


@dataclass(frozen=True, eq=False)
class Case:
    """A graph with its inputs: a whole model, a part of one, or a single node."""

    graph: Graph
    feeds: Mapping[str, Value]

    @cached_property
    def replay(self) -> Replay:
        return Replay(self.graph)

    def run(self, visitor: Visitor = Visit.outputs) -> list[Value]:
        return self.replay.run(self.feeds, visitor)


def downstream(graph: Graph, is_source: Callable[[Node], bool]) -> dict[str, Node]:
    """For each value that depends on a source, the source. It may lie inside a subgraph."""
    sources: dict[str, Node] = {}
    for node in graph.nodes:
        inherited = (sources[name] for name in node.reads if name in sources)
        inner = (inner for body in node.subgraphs.values() for inner in body.all_nodes())
        if source := next(inherited, None) or next(filter(is_source, (*inner, node)), None):
            sources |= dict.fromkeys(filter(None, node.outputs), source)
    return sources
