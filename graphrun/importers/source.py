"""Another system's graph as a neutral list of nodes, before any of them is converted."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from graphrun.errors import GraphrunError, suggestion
from graphrun.ir import Tensor, Type
from graphrun.limits import check_deadline


@dataclass(frozen=True, eq=False)
class SourceNode:
    """An op in the source's own terms. An empty name marks an input that is left out.

    An attribute is any Python value. Bodies and child layers are attributes too: a SourceGraph, a
    SourceNode, or a list or tuple of them.
    """

    op: str
    name: str
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"node {self.name!r} ({repr(self.op)[1:-1]})"


@dataclass(frozen=True, eq=False)
class SourceGraph:
    """A graph of SourceNodes, in any order. A constant that is also an input is its default.

    `declared` gives the type that the file states for a value, which may become an input.
    """

    nodes: Sequence[SourceNode]
    inputs: Mapping[str, Type | None]
    outputs: Sequence[str]
    constants: Mapping[str, Tensor] = field(default_factory=dict)
    declared: Callable[[str], Type | None] = lambda name: None

    def cut_at(self, types: Mapping[str, Type | None]) -> SourceGraph:
        """Make these values inputs. A node may have to stay for another of its outputs."""
        nodes = [
            replace(node, outputs=["" if name in types else name for name in node.outputs])
            for node in self.nodes
        ]
        constants = {name: x for name, x in self.constants.items() if name not in types}
        return replace(self, nodes=nodes, inputs={**self.inputs, **types}, constants=constants)

    def needed(self, outputs: Iterable[str]) -> list[SourceNode]:
        """The nodes that `outputs` depend on, in an order in which they can run."""
        producers = {name: node for node in self.nodes for name in node.outputs}
        is_done: dict[SourceNode, bool] = {}
        order = []
        # By hand, as a deep graph would overflow Python's stack.
        stack: list[tuple[SourceNode | None, Iterator[str]]] = [(None, iter(outputs))]
        while stack:
            check_deadline()
            reader, reads = stack[-1]
            name = next(reads, None)
            if name is None:
                stack.pop()
                if reader:
                    is_done[reader] = True
                    order.append(reader)
            elif (name or not reader) and name not in self.inputs and name not in self.constants:
                node = producers.get(name)
                if node is None:
                    raise self._undefined(name, reader, producers)
                if node not in is_done:
                    is_done[node] = False
                    stack.append((node, iter(node.inputs)))
                elif not is_done[node]:
                    raise GraphrunError(f"{node} depends on its own result.")
        return order

    def _undefined(self, name: str, reader: SourceNode | None, made: Iterable[str]) -> Exception:
        if reader:
            return GraphrunError(f"{reader} reads the value {name!r}, which nothing defines.")
        hint = suggestion(str(name), (*made, *self.inputs, *self.constants))
        return GraphrunError(f"there is no value {name!r}.{hint}")


def with_nested(nodes: Iterable[SourceNode]) -> Iterator[SourceNode]:
    """`nodes`, and those that their bodies and child layers need at any depth, each once."""
    seen: set[SourceNode | SourceGraph] = set()
    stack: list[Any] = [*nodes][::-1]
    while stack:
        item = stack.pop()
        if isinstance(item, list | tuple):
            stack += reversed(item)
        elif isinstance(item, SourceNode | SourceGraph) and item not in seen:
            seen.add(item)
            if isinstance(item, SourceGraph):
                stack.append(item.needed(item.outputs))
            else:
                yield item
                stack.append(list(item.attributes.values()))
