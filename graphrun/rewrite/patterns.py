"""Patterns of nodes, and the search for the ways in which one matches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from graphrun.ir import Node

# A name stands for any value, and for the same one wherever it is repeated. A list holds
# alternatives, which are tried in order.
Pattern: TypeAlias = "str | Op | list[Pattern]"
Producers: TypeAlias = Callable[[str], Node | None]

_COMMUTATIVE = frozenset(("Add", "And", "Mul", "Or"))


class Op:
    """A node of any of these `ops`, given as in "Add Mul". With none, a node of any op.

    `inputs` are patterns for its leading inputs, which Add, And, Mul and Or match in either order.
    A match has the node under `name`. `where` is a further test of the node alone.
    """

    __slots__ = ("inputs", "name", "ops", "where")

    def __init__(
        self,
        ops: str = "",
        *inputs: Pattern,
        name: str = "",
        where: Callable[[Node], object] | None = None,
    ) -> None:
        self.ops, self.inputs, self.name, self.where = frozenset(ops.split()), inputs, name, where

    def accepts(self, node: Node) -> bool:
        """Whether the node itself fits, whatever makes its inputs."""
        is_listed = not self.ops or node.full_op in self.ops
        return is_listed and (self.where is None or bool(self.where(node)))


class Bindings(NamedTuple):
    """The value or the node that each name stands for, and all nodes in an order that can run."""

    named: Mapping[str, Any]
    nodes: tuple[Node, ...]


NO_BINDINGS = Bindings({}, ())


def match_node(pattern: Op, node: Node, producer: Producers, found: Bindings) -> Iterator[Bindings]:
    """Each way in which `pattern` matches at `node` and agrees with what has been `found`."""
    if not pattern.accepts(node):
        return
    swaps = pattern.inputs and len(node.inputs) == 2 and node.full_op in _COMMUTATIVE
    for inputs in (node.inputs, node.inputs[::-1]) if swaps else (node.inputs,):
        for named, nodes in _match_all(pattern.inputs, inputs, producer, found):
            yield Bindings(
                {**named, pattern.name: node} if pattern.name else named,
                nodes if node in nodes else (*nodes, node),
            )


def _match(
    pattern: Pattern, value: str, producer: Producers, found: Bindings
) -> Iterator[Bindings]:
    if isinstance(pattern, str):
        if found.named.get(pattern, value) == value:
            yield Bindings({**found.named, pattern: value}, found.nodes)
    elif isinstance(pattern, list):
        for alternative in pattern:
            yield from _match(alternative, value, producer, found)
    elif (node := producer(value)) and node.outputs[0] == value:
        yield from match_node(pattern, node, producer, found)


def _match_all(
    patterns: Sequence[Pattern], values: Sequence[str], producer: Producers, found: Bindings
) -> Iterator[Bindings]:
    if not patterns:
        yield found
    elif values and values[0]:
        for more in _match(patterns[0], values[0], producer, found):
            yield from _match_all(patterns[1:], values[1:], producer, more)
