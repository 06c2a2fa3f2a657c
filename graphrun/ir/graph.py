"""Nodes, graphs and whole programs. All are frozen: a rewrite makes new ones with `replace`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np

from graphrun.concurrency import cached_property
from graphrun.errors import require
from graphrun.ir.types import MAX_RANK, Tensor, Type
from graphrun.limits import reserve


@dataclass(frozen=True, slots=True)
class Notes:
    """Doc strings and metadata, which have no effect on a graph's results.

    `extra` is a serialized ONNX message of the owner's kind, with the fields that we only carry.
    """

    doc: str = ""
    metadata: Mapping[str, str] = field(default_factory=dict)
    attribute_docs: Mapping[str, str] = field(default_factory=dict)
    extra: bytes = b""

    def __bool__(self) -> bool:
        return bool(self.doc or self.metadata or self.attribute_docs or self.extra)


NO_NOTES = Notes()


@dataclass(frozen=True, slots=True, eq=False)
class SparseTensor:
    """A sparse tensor. `indices` has a flat index, or a row of coordinates, for each value."""

    values: Tensor
    indices: Tensor
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        count, rank = self.values.size, len(self.shape)
        require(1 <= rank <= MAX_RANK and min(self.shape) >= 0, "its shape is not valid.")
        require(self.values.ndim == 1, "its values must be a vector.")
        require(
            self.indices.dtype.kind == "i" and self.indices.shape in ((count,), (count, rank)),
            f"it needs an integer index, or a row of {rank}, for each of its {count} values.",
        )
        ends = self.shape if self.indices.ndim == 2 else math.prod(self.shape)
        inside = np.all((self.indices >= 0) & (self.indices < ends))
        require(inside, f"an index lies outside its shape {list(self.shape)}.")

    def dense(self) -> Tensor:
        reserve([max(size, 1) for size in self.shape], self.values.itemsize)
        dense = np.zeros(self.shape, self.values.dtype)
        if dense.dtype == object:
            dense[...] = ""
        if self.indices.ndim == 1:
            dense.reshape(-1)[self.indices] = self.values
        else:
            dense[tuple(self.indices.T)] = self.values
        return dense


@dataclass(frozen=True, slots=True)
class AttributeRef:
    """In a function's body: the caller's attribute `name`, whose ONNX attribute type is `kind`."""

    name: str
    kind: int


class EmptyList(tuple[Any, ...]):
    """A list attribute with no item to tell its ONNX attribute type by, which is `kind`."""

    kind: int

    @classmethod
    def of(cls, kind: int) -> EmptyList:
        empty = cls()
        empty.kind = kind
        return empty


_NO_SUBGRAPHS: Mapping[str, Graph] = {}


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class Node:
    """One op applied to named values. An empty name marks an input or output that is left out.

    Each node carries the version of its own domain, so nodes of different opsets can share a
    graph. An attribute is an int, float, str, Tensor, SparseTensor, Type, Graph or AttributeRef,
    or a tuple of one of those.
    """

    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    opset: int = 21
    domain: str = ""
    name: str = ""
    overload: str = ""
    notes: Notes = NO_NOTES
    origin: Node | None = field(default=None, repr=False)
    subgraphs: Mapping[str, Graph] = field(init=False, repr=False)
    # Every value that must exist first, once each: the inputs, and what subgraphs capture.
    reads: tuple[str, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        """Derive `subgraphs` and `reads`. Most nodes share both objects, to save memory."""
        bodies = {key: value for key, value in self.attributes.items() if type(value) is Graph}
        reads = self.inputs
        if bodies or "" in reads or len(set(reads)) < len(reads):
            captured = (name for body in bodies.values() for name in body.captures)
            reads = tuple(filter(None, dict.fromkeys((*reads, *captured))))
        object.__setattr__(self, "subgraphs", bodies or _NO_SUBGRAPHS)
        object.__setattr__(self, "reads", reads)

    @property
    def source(self) -> Node:
        """The model's own node that a pass made this one for, or else itself."""
        return self.origin or self

    @property
    def full_op(self) -> str:
        return f"{self.domain}.{self.op}" if self.domain else self.op

    @property
    def is_standard(self) -> bool:
        """Whether its domain is one of ONNX's own."""
        return not self.domain or self.domain.startswith("ai.onnx.")

    @property
    def label(self) -> str:
        """What to call the node: its name or, as many have none, its first output's."""
        return self.name or next(filter(None, self.outputs), self.op)

    def __str__(self) -> str:
        return f"node {self.label!r} ({repr(self.full_op)[1:-1]})"

    def map_subgraphs(self, rewrite: Callable[[Graph], Graph]) -> Node:
        rewritten = {key: rewrite(graph) for key, graph in self.subgraphs.items()}
        return replace(self, attributes={**self.attributes, **rewritten}) if rewritten else self

    def renamed(self, names: Mapping[str, str]) -> Node:
        """A copy with values renamed wherever they are read or written, in subgraphs too."""
        return replace(
            self.map_subgraphs(lambda graph: graph.renamed(names)),
            inputs=tuple(names.get(name, name) for name in self.inputs),
            outputs=tuple(names.get(name, name) for name in self.outputs),
        )


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in an order in which they can run; see `sorted_graph`.

    An input that is also a constant may be left out, and then takes the constant's value.
    Constants are read-only arrays. `types` holds what the file declares, for any value.
    """

    nodes: tuple[Node, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: Mapping[str, Tensor | SparseTensor] = field(default_factory=dict)
    types: Mapping[str, Type] = field(default_factory=dict)
    name: str = ""
    notes: Notes = NO_NOTES
    value_notes: Mapping[str, Notes] = field(default_factory=dict)

    @property
    def required_inputs(self) -> tuple[str, ...]:
        return tuple(name for name in self.inputs if name not in self.constants)

    @cached_property
    def input_types(self) -> Mapping[str, Type | None]:
        return {name: self.types.get(name) for name in self.inputs}

    @cached_property
    def producers(self) -> Mapping[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @cached_property
    def consumers(self) -> Mapping[str, list[Node]]:
        """The nodes that read each value. A value that no node reads is absent."""
        readers: dict[str, list[Node]] = {}
        for node in self.nodes:
            for name in node.reads:
                readers.setdefault(name, []).append(node)
        return readers

    @cached_property
    def defined(self) -> frozenset[str]:
        return frozenset(self._definitions())

    @cached_property
    def captures(self) -> tuple[str, ...]:
        """The values that this graph reads from the graphs around it."""
        read = (*(name for node in self.nodes for name in node.reads), *self.outputs)
        return tuple(name for name in dict.fromkeys(read) if name not in self.defined)

    def _definitions(self) -> Iterator[str]:
        made = (name for node in self.nodes for name in node.outputs if name)
        return chain(self.inputs, self.constants, made)

    def walk(self) -> Iterator[Graph]:
        """This graph, then its subgraphs at every depth."""
        yield self
        for node in self.nodes:
            for subgraph in node.subgraphs.values():
                yield from subgraph.walk()

    def with_metadata(self, name: str, key: str, text: str) -> Graph:
        """A copy with one more entry in the metadata of the value `name`."""
        notes = self.value_notes.get(name, NO_NOTES)
        notes = replace(notes, metadata={**notes.metadata, key: text})
        return replace(self, value_notes={**self.value_notes, name: notes})

    def map_graphs(self, change: Callable[[Graph], Graph]) -> Graph:
        """`change` applied to the subgraphs at every depth, innermost first, and then to this."""
        if not any(node.subgraphs for node in self.nodes):
            return change(self)
        nodes = (node.map_subgraphs(lambda body: body.map_graphs(change)) for node in self.nodes)
        return change(replace(self, nodes=tuple(nodes)))

    def all_nodes(self) -> Iterator[Node]:
        return (node for graph in self.walk() for node in graph.nodes)

    def all_names(self) -> set[str]:
        names = {name for graph in self.walk() for name in graph._definitions()}
        return names.union(self.outputs, (name for node in self.nodes for name in node.reads))

    def renamed(self, names: Mapping[str, str]) -> Graph:
        def rekeyed(table: Mapping[str, Any]) -> dict[str, Any]:
            return {names.get(name, name): value for name, value in table.items()}

        return replace(
            self,
            nodes=tuple(node.renamed(names) for node in self.nodes),
            inputs=tuple(names.get(name, name) for name in self.inputs),
            outputs=tuple(names.get(name, name) for name in self.outputs),
            constants=rekeyed(self.constants),
            types=rekeyed(self.types),
            value_notes=rekeyed(self.value_notes),
        )


@dataclass(frozen=True, eq=False)
class Function:
    """An op that a model defines by a graph. An attribute with no default maps to None."""

    domain: str
    name: str
    body: Graph
    attributes: Mapping[str, Any] = field(default_factory=dict)
    opsets: Mapping[str, int] = field(default_factory=dict)
    overload: str = ""


@dataclass(frozen=True, eq=False)
class Program:
    """All that a model file holds."""

    graph: Graph
    opsets: Mapping[str, int]
    functions: tuple[Function, ...] = ()
    ir_version: int | None = None
    producer_name: str = ""
    producer_version: str = ""
    domain: str = ""
    model_version: int = 0
    notes: Notes = NO_NOTES
