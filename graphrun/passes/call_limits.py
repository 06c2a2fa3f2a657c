"""Measures what inlining would make, since a few nested calls can stand for billions of nodes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from graphrun.errors import LimitError, require
from graphrun.ir import AttributeRef, Function, Graph, Node, Program
from graphrun.limits import byte_size, current_limits

Key = tuple[str, str, str]
_BYTES_PER_NAME = 64


def call_key(node: Node) -> Key:
    return node.domain, node.op, node.overload


def functions_by_key(program: Program) -> dict[Key, Function]:
    return {(f.domain, f.name, f.overload): f for f in program.functions}


def check_expansion(program: Program) -> None:
    """Refuse functions that call themselves, or expand beyond the limits."""
    extent, limits = _InliningEstimator(program).graph(program.graph, (), 0), current_limits()
    _check_depth(extent.depth)
    if extent.nodes > limits.max_nodes:
        raise LimitError(
            f"its functions expand to {extent.nodes:,} nodes, over the limit of "
            f"{limits.max_nodes:,}. If that is intended, raise --max-nodes."
        )
    if (size := extent.letters + _BYTES_PER_NAME * extent.names) > limits.max_memory:
        raise LimitError(
            f"its functions expand to {byte_size(size)} of names, over the memory limit of "
            f"{byte_size(limits.max_memory)}. If that is intended, raise --max-memory."
        )


def _check_depth(depth: int) -> None:
    if depth > (most := current_limits().max_depth):
        raise LimitError(
            f"its functions and subgraphs nest over {most} deep. "
            "If that is intended, raise --max-depth."
        )


class _InlinedSize(NamedTuple):
    """Bounds on an inlined graph's size. `slots` counts the attributes that the caller fills, maybe
    with a subgraph."""

    nodes: int = 0
    names: int = 0
    letters: int = 0
    slots: int = 0
    depth: int = 0

    def times(self, count: int) -> _InlinedSize:
        return _InlinedSize._make([*(count * amount for amount in self[:-1]), self.depth])


def _summed(extents: Iterable[_InlinedSize]) -> _InlinedSize:
    *amounts, depths = zip(_InlinedSize(), *extents, strict=True)
    return _InlinedSize._make([*map(sum, amounts), max(depths)])


def _of_names(names: Iterable[str]) -> _InlinedSize:
    lengths = list(map(len, names))
    return _InlinedSize(names=len(lengths), letters=sum(lengths))


class _InliningEstimator:
    """Measures graphs as if inlined, wherever they stand. `callers` and `depth` trace the walk."""

    def __init__(self, program: Program) -> None:
        self._functions = functions_by_key(program)
        self._measured: dict[Key, tuple[_InlinedSize, _InlinedSize]] = {}

    def graph(self, graph: Graph, callers: tuple[Key, ...], depth: int) -> _InlinedSize:
        _check_depth(depth)
        nodes = [self._node(node, callers, depth) for node in graph.nodes]
        return _summed([_of_names((*graph.inputs, *graph.constants)), *nodes])

    def _node(self, node: Node, callers: tuple[Key, ...], depth: int) -> _InlinedSize:
        own = _of_names((node.label, *node.inputs, *node.outputs))
        given = self._subgraphs(node.attributes.values(), callers, depth)
        if call_key(node) not in self._functions:
            return _summed([own._replace(nodes=1), given])
        body, defaults = self._function(call_key(node), callers, depth)
        copies = _summed([given, defaults]).times(body.slots)
        total = _summed([own, body._replace(nodes=max(1, body.nodes), slots=0), copies])
        # Each name inside a call begins with the call's own.
        letters = total.letters + total.names * len(node.label)
        return total._replace(letters=letters, depth=1 + body.depth + copies.depth)

    def _function(
        self, key: Key, callers: tuple[Key, ...], depth: int
    ) -> tuple[_InlinedSize, _InlinedSize]:
        """The extents of its body, and of the subgraphs among its default attributes."""
        if key not in self._measured:
            require(key not in callers, f"the function {key[1]!r} calls itself.")
            function, inside = self._functions[key], (*callers, key)
            self._measured[key] = (
                self.graph(function.body, inside, depth + 1),
                self._subgraphs(function.attributes.values(), inside, depth),
            )
        return self._measured[key]

    def _subgraphs(
        self, values: Iterable[Any], callers: tuple[Key, ...], depth: int
    ) -> _InlinedSize:
        extents = []
        for value in values:
            if isinstance(value, Graph):
                inner = self.graph(value, callers, depth + 1)
                extents.append(inner._replace(depth=inner.depth + 1))
            elif isinstance(value, AttributeRef):
                extents.append(_InlinedSize(slots=1))
        return _summed(extents)
