"""Rules: how one is declared, what its function gets to see, and how it declines."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, ValuesView
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias, TypeVar

from graphrun.inference import Scope
from graphrun.ir import Node, Tensor
from graphrun.ir.builder import Builder, Var
from graphrun.rewrite.patterns import Bindings, Op
from graphrun.rewrite.state import GraphState

Made = TypeVar("Made")

# What takes the place of a match's root: a node, which takes over its outputs, or a value or a
# constant for each output, in order or by name. Outputs that nothing reads may be left out.
Replacement: TypeAlias = Node | Var | Tensor | Sequence[Var | Tensor] | Mapping[str, Var]

_reasons: ContextVar[dict[tuple[str, str], str] | None] = ContextVar("reasons", default=None)


class Declined(Exception):
    """A rule's pattern matched, but the rule does not apply, for the reason given."""


def only_if(condition: object, reason: str) -> None:
    """In a rule's function: decline the match, unless the condition holds."""
    if not condition:
        raise Declined(reason)


@contextmanager
def declined_rules() -> Iterator[ValuesView[str]]:
    """Collects a line for each rule that declined a node in the enclosed work, with the reason."""
    reasons: dict[tuple[str, str], str] = {}
    token = _reasons.set(reasons)
    try:
        yield reasons.values()
    finally:
        _reasons.reset(token)


@dataclass(frozen=True)
class Rule:
    """A rewrite rule. `function` gets a builder and a match, and replaces the match's root.

    It declines with `only_if`, or gives None where there is nothing to do. It never changes an
    earlier node: it reads past it, and the driver drops what loses its last reader. A rule that
    `absorbs` the matched nodes applies only if nothing else reads their outputs.
    """

    name: str
    patterns: tuple[Op, ...]
    function: Callable[..., Replacement | None]
    absorbs: bool = False

    def given(self, **settings: Any) -> Rule:
        """The rule, with these keywords passed to its function."""
        return replace(self, function=partial(self.function, **settings))

    def report(self, node: Node, reason: str | None) -> None:
        """Record why the rule does not apply at `node`. With no reason, clear the record."""
        if (reasons := _reasons.get()) is not None:
            if reason is None:
                reasons.pop((self.name, node.label), None)
            else:
                line = f"{self.name} does not apply at {node.label!r}: {reason}"
                reasons[self.name, node.label] = line


def rule(*patterns: Op, absorbs: bool = False) -> Callable[[Callable[..., Any]], Rule]:
    """Declare a rule that matches any of these patterns. It is named after its function."""
    return lambda function: Rule(function.__name__.strip("_"), patterns, function, absorbs)


def node_rule(
    wanted: Callable[[Node], object], function: Callable[[Builder, Node], Replacement | None]
) -> Rule:
    """A rule for each `wanted` node alone, such as one that applies a plan or expands an op."""
    name = getattr(function, "__name__", "rule").strip("_")
    return Rule(name, (Op(where=wanted),), lambda b, m: function(b, m.root))


def changed(node: Node, *inputs: Var | str | None, **attributes: Any) -> Node:
    """Copy a node, with new inputs if any are given, and attributes set or, by None, removed."""
    merged = {**node.attributes, **attributes}
    return replace(
        node,
        inputs=tuple(x.name if isinstance(x, Var) else x or "" for x in inputs) or node.inputs,
        attributes={name: value for name, value in merged.items() if value is not None},
    )


class Match:
    """Where a pattern has matched. `m.x` is the value that it calls x, and `m["n"]` the node n.

    `nodes` are all that matched, with `root` last. Methods that need a fact decline without it.
    """

    __slots__ = ("_builder", "_named", "_state", "made", "nodes", "root")

    def __init__(self, found: Bindings, builder: Builder, state: GraphState) -> None:
        self._named, self.nodes, self.root = found.named, found.nodes, found.nodes[-1]
        self._builder, self._state = builder, state
        # What `once` has made. The driver keeps it if the rule applies.
        self.made: dict[Hashable, Any] = {}

    def __getattr__(self, name: str) -> Var:
        return self._builder.var(self._named[name])

    def __getitem__(self, name: str) -> Node:
        return self._named[name]

    def __contains__(self, name: str) -> bool:
        """Whether the alternative that matched has this name."""
        return name in self._named

    @property
    def output(self) -> Var:
        """The root's first output."""
        return self._builder.var(self.root.outputs[0])

    @property
    def scope(self) -> Scope:
        return self._state.scope

    def shape(self, value: Var | str) -> tuple[Any, ...]:
        """A value's shape, with `Size`s for free sizes. An undecidable comparison declines too."""
        shape = self.scope.shape(_name(value))
        if shape is None:
            raise Declined(f"the rank of {_name(value)!r} is unknown")
        return shape

    def constant(self, value: Var | str) -> Tensor:
        """A constant that the graph holds, of any size."""
        constant = self.scope.stored(_name(value))
        if constant is None:
            raise Declined(f"{_name(value)!r} is not constant")
        return constant

    def is_constant(self, value: Var | str) -> bool:
        return self.scope.stored(_name(value)) is not None

    def operand(self, node: Node, at: int, attribute: str = "") -> list[Any]:
        """A constant input's elements, or the attribute that older opsets have for it.

        Empty if it is left out.
        """
        if not any(node.inputs[at : at + 1]):
            return list(node.attributes.get(attribute, ()))
        return self.constant(node.inputs[at]).ravel().tolist()

    def producer(self, value: Var | str, *ops: str) -> Node | None:
        """The node that makes a value, if it lies in this very graph and has one of these ops."""
        node = self._state.producers.get(_name(value))
        return node if node and (not ops or node.full_op in ops) else None

    def is_read_once(self, value: Var | str) -> bool:
        return self._state.reads(_name(value)) <= 1

    def first(self, key: Hashable, offered: Made) -> Made:
        """What was first offered under this key, in this graph or one around it."""
        return self._state.memo.setdefault(key, offered)

    def once(self, key: Hashable, make: Callable[[], Made]) -> Made:
        """What `make` builds, unless this graph or one around it has that already."""
        if key not in self.made:
            self.made[key] = self._state.memo[key] if key in self._state.memo else make()
        return self.made[key]


def _name(value: Var | str) -> str:
    return value if isinstance(value, str) else value.name
