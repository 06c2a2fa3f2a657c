"""The dtype and shape of every value, as far as they can be known before running.

Inference never fails: what it cannot work out stays unknown, and a faulty node is left for
whatever runs or exports it to report.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from graphrun.errors import GraphrunError
from graphrun.ir import Graph, Node, SparseTensor, Tensor, TensorType, Type
from graphrun.ir.builder import Builder
from graphrun.ir.names import Names
from graphrun.limits import check_deadline
from graphrun.ops.lowering import apply_lowering, has_lowering
from graphrun.passes.inference import control_flow
from graphrun.passes.inference.calls import Call
from graphrun.passes.inference.contents import output_content
from graphrun.passes.inference.dims import Dims
from graphrun.passes.inference.facts import UNKNOWN, Fact, completed, constant_fact
from graphrun.passes.inference.schemas import output_types
from graphrun.passes.inference.shapes import sharpened


def inferred(graph: Graph) -> Graph:
    """`graph`, whose functions have been inlined, with `types` filled in, in subgraphs too."""
    return Scope().graph(graph)


def builder_for(graph: Graph, prefix: str = "") -> Builder:
    """A builder of further nodes for `graph`. Its `var(name)` gives any of the graph's values."""
    scope = Scope()
    scope.graph(graph)
    return Builder(scope, Names(graph.all_names()), prefix)


class Scope:
    """What is known about the values of one graph, and of the graphs around it."""

    def __init__(self, outer: Scope | None = None) -> None:
        self._own: dict[str, Fact] = {}
        self._facts: ChainMap[str, Fact] = (
            outer._facts.new_child(self._own) if outer else ChainMap(self._own)
        )
        self._answers: dict[object, list[Type | None]] = outer._answers if outer else {}
        self.dims: Dims = outer.dims if outer else Dims()

    def type(self, name: str) -> Type | None:
        return self._fact(name).type

    def constant(self, name: str) -> Tensor | None:
        """The value itself, if it is small and the same in every run."""
        return self._fact(name).constant

    def content(self, name: str) -> Tensor | None:
        """Like `constant`, but an array of objects holds a formula or None for what varies."""
        return self._fact(name).content

    def nested(self, inputs: Mapping[str, Type | None]) -> Scope:
        scope = type(self)(self)
        scope._own.update({name: Fact(kind) for name, kind in inputs.items()})
        return scope

    def graph(self, graph: Graph) -> Graph:
        """Learn all of `graph`, and give it back with its types."""
        self.enter(graph)
        nodes = tuple(self.add(node, graph.types) for node in graph.nodes)
        types = {name: kind for name in (*self._own, *graph.outputs) if (kind := self.type(name))}
        return replace(graph, nodes=nodes, types=types)

    def enter(self, graph: Graph) -> None:
        """Learn the inputs and constants of `graph`."""
        for name in graph.inputs:
            kind = completed(self._own.get(name, UNKNOWN).type, graph.types.get(name))
            self._own[name] = Fact(self._taken(kind))
        for name, value in graph.constants.items():
            fact = constant_fact(value)
            # A constant that is also an input is only a default.
            self._own[name] = Fact(self._own[name].type or fact.type) if name in self._own else fact

    def define(self, name: str, value: Tensor) -> None:
        """Learn one more constant."""
        self._own[name] = constant_fact(value)

    def add(self, node: Node, declared: Mapping[str, Type] | None = None) -> Node:
        """Learn the node's outputs. Gives the node back, with its subgraphs typed."""
        check_deadline()
        inputs = [self._fact(name) for name in node.inputs]
        if node.subgraphs:
            depth = len(self._facts.maps)
            node, types = control_flow.infer(node, [x.type for x in inputs], self._body, depth)
            facts = [Fact(kind) for kind in types]
        else:
            facts = self._outputs(node, inputs)
        for at, name in enumerate(node.outputs):
            fact = facts[at] if at < len(facts) else UNKNOWN
            if declared and name in declared:
                fact = Fact(completed(fact.type, declared[name]), fact.content)
            if name:
                self._own[name] = Fact(self._taken(fact.type), fact.content)
        return node

    def _taken(self, kind: Type | None) -> Type | None:
        """The type that a value is known by from here on."""
        return kind

    def _fact(self, name: str) -> Fact:
        return self._own.get(name) or self._facts.get(name, UNKNOWN)

    def _body(self, body: Graph, inputs: Sequence[Type | None]) -> Graph:
        return self.nested(dict(zip(body.inputs, inputs, strict=False))).graph(body)

    def _outputs(self, node: Node, inputs: list[Fact]) -> list[Fact]:
        if node.full_op == "Constant":
            for value in node.attributes.values():
                if hasattr(value, "dtype") or isinstance(value, SparseTensor):
                    return [constant_fact(value)]
        if has_lowering(node):
            return [Fact(kind) for kind in self._remembered(self._through_lowering, node, inputs)]
        calls = [Call(node, inputs, self.dims, at) for at in range(len(node.outputs))]
        types = [
            sharpened(call, kind) if isinstance(kind, TensorType) else kind
            for call, kind in zip(calls, self._remembered(output_types, node, inputs), strict=False)
        ]
        if len(types) == 1 and isinstance(types[0], TensorType):
            return [Fact(types[0], output_content(calls[0], types[0]))]
        return [Fact(kind) for kind in types]

    def _through_lowering(self, node: Node, inputs: list[Fact]) -> list[Type | None]:
        scope = Scope(self)
        prefix = f"{len(scope._facts.maps)}/"
        try:
            results = apply_lowering(Builder(scope, Names(node.inputs), prefix), node)
        except GraphrunError:
            return []
        return [results[name].type if name else None for name in node.outputs]

    def _remembered(
        self, ask: Callable[[Node, list[Fact]], list[Type | None]], node: Node, inputs: list[Fact]
    ) -> list[Type | None]:
        """A long graph repeats a few kinds of node."""
        key = (
            (node.full_op, node.opset, len(node.inputs), *node.attributes.items()),
            tuple(map(bool, (*node.inputs, *node.outputs))),
            tuple((x.type, x.content_key) for x in inputs),
        )
        try:
            answer = self._answers.get(key)
        except TypeError:  # An attribute is a tensor.
            return ask(node, inputs)
        if answer is None:
            answer = self._answers[key] = ask(node, inputs)
        return answer
