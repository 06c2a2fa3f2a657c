"""One graph or subgraph while it is being rewritten: what makes each value, and what reads it."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

from graphrun.inference import Scope
from graphrun.ir import Graph, Node, Tensor


class GraphState:
    """Tracks a graph during a rewrite. `nodes` are those visited and kept so far, in order.

    Reads are counted as nodes come and go, so a rule can tell whether a value is needed elsewhere.
    A node that loses its last reader is dead, but comes back if a later replacement reads it.
    """

    def __init__(self, graph: Graph, scope: Scope, outer: GraphState | None) -> None:
        self.scope, self.outer = scope.enter(graph), outer
        self.outputs = frozenset(graph.outputs)
        self.nodes: list[Node] = []
        self.constants = dict(graph.constants)
        self.producers: dict[str, Node] = {}
        # Values that are gone: each with the equal one that is read in its place, or None.
        self.aliases: dict[str, str | None] = {}
        self.memo: ChainMap[Hashable, Any] = outer.memo.new_child() if outer else ChainMap()
        self._reads = Counter(graph.outputs)
        self._reads.update(name for node in graph.nodes for name in _reads(node))
        self._dead: set[Node] = set()

    def reads(self, name: str) -> int:
        """How often the value is read, here and in the graphs around this one."""
        count = self._reads[name]
        is_own = name in self.producers or name in self.constants
        return count if is_own or not self.outer else max(count, self.outer.reads(name))

    def is_read(self, name: str) -> bool:
        return bool(name and self._reads[name])

    def count_reads(self, nodes: Iterable[Node], change: int) -> None:
        """Add or remove these nodes' reads. That can revive or kill the nodes before them."""
        names = [name for node in nodes for name in _reads(node)]
        while names:
            self._reads[name := names.pop()] += change
            node = self.producers.get(name)
            if node and (node in self._dead) == any(map(self.is_read, node.outputs)):
                self._dead ^= {node}
                names += _reads(node)

    def keep(self, node: Node) -> None:
        self.nodes.append(node)
        for name in node.outputs:
            self.producers[name] = node

    def define(self, name: str, value: Tensor) -> None:
        self.constants[name] = value
        self.scope.define(name, value)

    def alias(self, name: str, equal: str) -> None:
        """Redirect every read of `name` to `equal`."""
        self.aliases[name] = equal
        if count := self._reads.pop(name, 0):
            self._reads[equal] += count - 1
            self.count_reads([Node("Identity", (equal,), (name,))], 1)

    def current(self, name: str) -> str | None:
        """What to read for `name` now, or None if nothing makes it any more."""
        state: GraphState | None = self
        while state:
            if name in state.aliases:
                equal = state.aliases[name]
                return equal and self.current(equal)
            state = state.outer
        return name

    def updated(self, node: Node) -> Node:
        """`node`, with each input that is gone replaced by its alias."""
        gone = self.aliases.keys() & node.reads if self.aliases else ()
        return node.renamed({name: self.current(name) or name for name in gone}) if gone else node

    def unread_constants(self) -> list[Node]:
        """The Constant nodes that a rule made, and that later lost their readers."""
        made = (node for node in self._dead if node.op == "Constant" and node.origin)
        return [node for node in made if set(node.outputs).isdisjoint(node.source.outputs)]

    def graph(self, original: Graph, without: Iterable[Node] = ()) -> Graph:
        dropped = set(without)
        nodes = tuple(node for node in self.nodes if node not in dropped)
        return replace(original, nodes=nodes, constants=self.constants)


def _reads(node: Node) -> Iterable[str]:
    """The values that a node reads, with a repeated input counted each time."""
    return node.reads if node.subgraphs else filter(None, node.inputs)
