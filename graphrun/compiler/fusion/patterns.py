"""Fused nodes, and the patterns that find them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from graphrun.ir import Node
from graphrun.ir.names import Names
from graphrun.limits import check_deadline
from graphrun.ops import BoundOp
from graphrun.passes.settle import is_settled

DOMAIN = "graphrun"

# A name stands for any value, and for the same one wherever it is repeated. A tuple is an op and
# the patterns of its leading inputs; "MatMul+" is a MatMul with or without an epilogue. A list
# holds alternatives.
Pattern: TypeAlias = "str | tuple[str | Pattern, ...] | list[Pattern]"

_COMMUTATIVE = ("Add", "Mul")


class BoundOps(dict[Node, BoundOp]):
    def __missing__(self, node: Node) -> BoundOp:
        bound = self[node] = BoundOp(node)
        return bound


@dataclass
class Context:
    """`near_misses` tells why a fusion did not apply where its pattern matched."""

    constants: dict[str, Any]
    names: Names
    takes_epilogue: Callable[[Node], bool]
    bound: BoundOps = field(default_factory=BoundOps)
    near_misses: list[str] = field(default_factory=list)


class Match(NamedTuple):
    """The value that each name stands for, and the nodes in an order in which they can run."""

    values: Mapping[str, str]
    nodes: tuple[Node, ...]


class Declined(Exception):
    """The pattern matched, but something else about the nodes does not fit."""


def provided(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


class Fusion(NamedTuple):
    op: str
    pattern: Pattern
    attributes: Callable[[Match, Context], dict[str, Any]]


def fusion(op: str, pattern: Pattern) -> Callable[[Callable[..., dict[str, Any]]], Fusion]:
    """Declare a fusion. The function checks a match, and gives the fused node's attributes."""
    return lambda attributes: Fusion(op, pattern, attributes)


def fused_node(op: str, nodes: Sequence[Node], **attributes: Any) -> Node:
    inside = {name for node in nodes for name in node.outputs}
    reads = dict.fromkeys(name for node in nodes for name in node.reads if name not in inside)
    attributes["parts"] = tuple(nodes)
    return Node(op, tuple(reads), nodes[-1].outputs, attributes, domain=DOMAIN)


def parts(node: Node) -> tuple[Node, ...]:
    return node.attributes.get("parts", ()) if node.domain == DOMAIN else ()


def leaves(node: Node) -> tuple[Node, ...]:
    """The graph's own nodes that a node stands for."""
    if node.domain != DOMAIN:
        return (node,)
    return tuple(leaf for part in parts(node) for leaf in leaves(part))


def without_epilogue(node: Node) -> tuple[Node, Node | None]:
    """The node whose kernel it is, and the elementwise nodes that were added to that, if any."""
    return parts(node) if node.full_op == f"{DOMAIN}.WithEpilogue" else (node, None)  # type: ignore[return-value]


class Uses:
    """Which node gives each value, and which read it. None stands for the graph's outputs."""

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[str]) -> None:
        self.producers = {name: node for node in nodes for name in node.outputs}
        self.readers: dict[str, set[Node | None]] = {name: {None} for name in outputs}
        for node in nodes:
            for name in node.reads:
                self.readers.setdefault(name, set()).add(node)

    def matches(self, pattern: Pattern, value: str, so_far: Match) -> Iterator[Match]:
        if isinstance(pattern, str):
            if so_far.values.get(pattern, value) == value:
                yield Match({**so_far.values, pattern: value}, so_far.nodes)
        elif isinstance(pattern, list):
            for alternative in pattern:
                yield from self.matches(alternative, value, so_far)
        elif node := self.producers.get(value):
            op = str(pattern[0]).removesuffix("+")
            head = node if op == pattern[0] else without_epilogue(node)[0]
            if head.full_op == op and is_settled(head):
                for inputs in [head.inputs, head.inputs[::-1]][: 1 + (op in _COMMUTATIVE)]:
                    for values, nodes in self._all_match(pattern[1:], inputs, so_far):
                        yield Match(values, nodes if node in nodes else (*nodes, node))

    def _all_match(
        self, patterns: Sequence[Pattern], values: Sequence[str], so_far: Match
    ) -> Iterator[Match]:
        if not patterns:
            yield so_far
        elif values:
            for match in self.matches(patterns[0], values[0], so_far):
                yield from self._all_match(patterns[1:], values[1:], match)


def rewritten(
    nodes: Sequence[Node], outputs: Sequence[str], fusion: Fusion, context: Context
) -> list[Node]:
    """Try each node, from the last, as the end of a match. A fused node takes that one's place."""
    uses, kept, taken = Uses(nodes, outputs), list[Node](), set[Node]()
    for node in reversed(nodes):
        if node not in taken:
            check_deadline()
            found = node.outputs and _fused_at(node, fusion, uses, taken, context)
            kept.append(found or node)
    return kept[::-1]


def _fused_at(
    last: Node, fusion: Fusion, uses: Uses, taken: set[Node], context: Context
) -> Node | None:
    reason = None
    for match in uses.matches(fusion.pattern, last.outputs[0], Match({}, ())):
        try:
            provided(taken.isdisjoint(match.nodes), "one of its nodes is fused with others")
            for name in (name for node in match.nodes[:-1] for name in node.outputs):
                is_private = uses.readers.get(name, set()) <= set(match.nodes)
                provided(is_private, f"{name!r} is needed elsewhere")
            attributes = fusion.attributes(match, context)
        except Declined as declined:
            reason = reason or str(declined)
        else:
            taken.update(match.nodes)
            return fused_node(fusion.op, match.nodes, **attributes)
    if reason:
        context.near_misses.append(f"no {fusion.op} at {leaves(last)[-1].label!r}: {reason}")
    return None
