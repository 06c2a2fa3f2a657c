"""The one walk that applies rules to a graph. It owns subgraphs, names and origins."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from graphrun.errors import require
from graphrun.inference import Scope
from graphrun.inference.folding import read_only, stated_value
from graphrun.ir import Graph, Node, Tensor, pruned
from graphrun.ir.builder import OPSET, Builder, Var
from graphrun.ir.names import Names
from graphrun.ir.sizes import Undecided
from graphrun.limits import check_deadline
from graphrun.rewrite.patterns import NO_BINDINGS, Op, match_node
from graphrun.rewrite.rules import Declined, Match, Replacement, Rule, only_if
from graphrun.rewrite.state import GraphState

# How often a replacement may itself be replaced.
_DEEPEST = 32


def rewrite(
    graph: Graph,
    rules: Sequence[Rule],
    *,
    keep_values: bool = False,
    subgraphs: bool = True,
    scope: Scope | None = None,
    names: Names | None = None,
) -> Graph:
    """Apply `rules` to a graph whose functions are inlined. Its inputs and outputs stay.

    Each node in turn is offered to the rules, in their order, and so is each that a rule makes.
    A new node's `origin` is the model's own node that it stands for. A node that is not touched
    stays the same object, and so does the graph if nothing changes.

    Constant nodes become the graph's constants, and what nothing reads is dropped. With
    `keep_values`, neither happens, and every value stays under its name.

    `scope` says what rules may assume, and by default trusts no declared shape but an input's.
    `names` holds those that are taken, if `graph` does not show them all.
    """
    driver = _Driver(graph, rules, keep_values, subgraphs, names)
    if keep_values and not any(map(driver.has_rule_for, graph.all_nodes())):
        return graph
    return driver.rewritten(graph, scope or Scope(trusts_declared=False), None)


def by_output(node: Node, values: Any) -> Mapping[str, Any]:
    """A rule's values, under the names of the outputs that they stand for."""
    if isinstance(values, Mapping):
        return values
    listed = [values] if isinstance(values, Var | np.ndarray) else values
    return {name: value for name, value in zip(node.outputs, listed, strict=False) if name}


class _Driver:
    def __init__(
        self,
        graph: Graph,
        rules: Sequence[Rule],
        keep_values: bool,
        subgraphs: bool,
        names: Names | None,
    ) -> None:
        self._keeps_values, self._enters_subgraphs = keep_values, subgraphs
        self._names = names or Names(graph.all_names())
        self._shadowed = set(_shadowed(graph, frozenset()))
        self._finished: set[Graph] = set()
        pairs = [(rule, pattern) for rule in rules for pattern in rule.patterns]
        self._for_constants = [pair for pair in pairs if "Constant" in pair[1].ops]
        self._for_op = cache(lambda op: [p for p in pairs if op in p[1].ops or not p[1].ops])

    def has_rule_for(self, node: Node) -> bool:
        return any(pattern.accepts(node) for _, pattern in self._for_op(node.full_op))

    def rewritten(self, graph: Graph, scope: Scope, outer: GraphState | None) -> Graph:
        start = graph if self._keeps_values else pruned(graph)
        state = GraphState(start, scope, outer)
        if self._for_constants and not self._keeps_values:
            inputs = set(start.inputs)
            for name, value in start.constants.items():
                if isinstance(value, np.ndarray) and name not in inputs:
                    self._visit(state, _constant_node(name, value))
        for node in start.nodes:
            self._visit(state, node)
        if self._keeps_values:
            result = state.graph(start, without=state.unread_constants())
        else:
            result = pruned(state.graph(start))
        if result.nodes == graph.nodes and result.constants.keys() == graph.constants.keys():
            result = graph
        elif not self._keeps_values and result.types:
            kept = {*result.inputs, *result.constants, *result.outputs}
            kept.update(name for node in result.nodes for name in node.outputs)
            result = replace(result, types={n: t for n, t in result.types.items() if n in kept})
        self._finished.add(result)
        return result

    def _visit(self, state: GraphState, node: Node, depth: int = 0) -> None:
        check_deadline()
        node = state.updated(node)
        state.scope.add(node)
        if node.subgraphs and self._enters_subgraphs:
            node = self._with_rewritten_bodies(state, node)
        value = None if self._keeps_values else stated_value(node)
        for rule, pattern in self._for_op(node.full_op) if value is None else self._for_constants:
            if found := self._attempt(state, rule, pattern, node):
                require(depth < _DEEPEST, f"{node} is built from itself, without end.")
                return self._splice(state, node, *found, depth + 1)
        if value is None:
            return state.keep(node)
        return state.define(node.outputs[0], read_only(value))

    def _with_rewritten_bodies(self, state: GraphState, node: Node) -> Node:
        bodies = {
            key: self.rewritten(body, state.scope.inside(node, body), state)
            for key, body in node.subgraphs.items()
            if body not in self._finished
        }
        if all(body is node.subgraphs[key] for key, body in bodies.items()):
            return node
        new = replace(node, attributes={**node.attributes, **bodies})
        state.count_reads([new], 1)
        state.count_reads([node], -1)
        return new

    def _attempt(
        self, state: GraphState, rule: Rule, pattern: Op, node: Node
    ) -> tuple[list[Node], dict[str, str]] | None:
        """Try a rule. If it applies, give the new nodes and the aliases for other outputs."""
        reason = None
        for found in match_node(pattern, node, state.producers.get, NO_BINDINGS):
            b = Builder(state.scope, self._names, f"{node.label}/")
            match = Match(found, b, state)
            try:
                if rule.absorbs:
                    _check_private(state, found.nodes)
                if (result := rule.function(b, match)) is None:
                    continue
                if (replacement := self._resolved(state, b, node, result)) is None:
                    continue
            except Declined as declined:
                reason = reason or str(declined)
            except Undecided:
                reason = reason or "it depends on sizes that are free"
            else:
                state.memo.update(match.made)
                rule.report(node, None)
                return replacement
        if reason:
            rule.report(node, reason)
        return None

    def _resolved(
        self, state: GraphState, b: Builder, root: Node, result: Replacement
    ) -> tuple[list[Node], dict[str, str]] | None:
        """The builder's nodes, made to write the root's outputs. None if that changes nothing."""
        if isinstance(result, Node):
            if result.outputs[:1] != root.outputs[:1]:
                result = replace(result, outputs=root.outputs[: len(result.outputs)])
            _check_covered(state, root, result.outputs)
            return [*b.nodes, result], {}
        results = by_output(root, result)
        _check_covered(state, root, results)
        made = {name for node in b.nodes for name in node.outputs}
        renames: dict[str, str] = {}
        aliases: dict[str, str] = {}
        for output, value in results.items():
            if isinstance(value, np.ndarray):
                b.nodes.append(_constant_node(output, value))
            elif value.name in made and value.name not in renames:
                renames[value.name] = output
            elif (equal := renames.get(value.name) or state.current(value.name)) is None:
                return None
            elif self._can_alias(state, output, equal) and value.name not in made:
                aliases[output] = equal
            elif stated_value(root) is not None or (root.op == "Identity" and not b.nodes):
                return None
            else:
                opset = OPSET if root.domain else root.opset
                b.nodes.append(Node("Identity", (equal,), (output,), opset=opset))
        nodes = [node.renamed(renames) for node in b.nodes] if renames else b.nodes
        if self._keeps_values:
            nodes = list(pruned(Graph(tuple(nodes), (), tuple(results))).nodes)
        is_named = any(node.name == root.label for node in nodes)
        if nodes and not is_named and not results.keys().isdisjoint(nodes[-1].outputs):
            nodes[-1] = replace(nodes[-1], name=root.name, notes=root.notes)
        state.aliases |= {old: new for old, new in renames.items() if old != new}
        return nodes, aliases

    def _can_alias(self, state: GraphState, name: str, equal: str) -> bool:
        is_inner = not self._keeps_values and name not in state.outputs
        return is_inner and self._shadowed.isdisjoint((name, equal))

    def _splice(
        self, state: GraphState, root: Node, nodes: list[Node], aliases: dict[str, str], depth: int
    ) -> None:
        nodes = [replace(state.updated(node), origin=root.source) for node in nodes]
        state.count_reads(nodes, 1)
        written = {name for node in nodes for name in node.outputs}
        for name in filter(None, root.outputs):
            if name in aliases:
                state.alias(name, aliases[name])
            elif name not in written:
                state.aliases[name] = None
        state.count_reads([root], -1)
        for node in nodes:
            self._visit(state, node, depth)


def _constant_node(name: str, value: Tensor) -> Node:
    return Node("Constant", (), (name,), {"value": value})


def _check_private(state: GraphState, nodes: Sequence[Node]) -> None:
    inside = Counter(name for node in nodes for name in node.inputs)
    for name in (name for node in nodes[:-1] for name in node.outputs if name):
        only_if(state.reads(name) <= inside[name], f"{name!r} is needed elsewhere")


def _check_covered(state: GraphState, root: Node, outputs: Any) -> None:
    for name in root.outputs:
        if name not in outputs and state.is_read(name):
            raise Declined(f"its output {name!r} is needed")


def _shadowed(graph: Graph, outer: frozenset[str]) -> Iterator[str]:
    """The names that a subgraph defines although a graph around it does too."""
    bodies = [body for node in graph.nodes for body in node.subgraphs.values()]
    yield from outer & graph.defined if outer else ()
    visible = outer | graph.defined if bodies else outer
    for body in bodies:
        yield from _shadowed(body, visible)
