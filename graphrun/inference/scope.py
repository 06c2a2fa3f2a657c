"""The dtype and shape of every value, as far as they can be known before running.

Inference never fails: what it cannot work out stays unknown, and a faulty node is left for
whatever runs or exports it to report.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from graphrun.errors import GraphrunError, tolerating_failure
from graphrun.inference import control_flow
from graphrun.inference.dims import NamedSymbols, map_dims
from graphrun.inference.facts import UNKNOWN, Fact, completed, constant_fact, shapeless
from graphrun.inference.folding import FoldPolicy, fold, keeps_size, stated_value
from graphrun.inference.outputs import output_shapes, output_sizes
from graphrun.ir import Graph, Node, SparseTensor, Tensor, TensorType, Type
from graphrun.ir.builder import Builder
from graphrun.ir.dtypes import DType
from graphrun.ir.names import Names
from graphrun.limits import check_deadline
from graphrun.ops import find_op
from graphrun.ops.lowering import apply_lowering, has_lowering
from graphrun.ops.plugins import is_built_in
from graphrun.ops.size_arithmetic import SizeTensor


def inferred(graph: Graph) -> Graph:
    """`graph`, whose functions have been inlined, with `types` filled in, in subgraphs too.

    The types are nominal, for people to read and files to declare. Do not rewrite by them.
    """
    return Scope(nominal=True).typed(graph)


def builder_for(graph: Graph, prefix: str = "") -> Builder:
    """A builder of further nodes for `graph`. Its `var(name)` gives any of the graph's values."""
    return Builder(Scope().learn(graph), Names(graph.all_names()), prefix)


@dataclass
class _Shared:
    """What the scopes of a graph and of its subgraphs have in common."""

    symbols: NamedSymbols
    trusts_declared: bool
    fold_policy: FoldPolicy | None
    answers: dict[Hashable, list[Type | None]] = field(default_factory=dict)


class Scope:
    """What is known about the values of one graph, and of the graphs around it.

    Nothing is worked out until it is asked for. What a scope says holds in every run that succeeds,
    whatever the sizes. With `nominal`, it instead takes sizes of one name to be equal, and ignores
    what only happens to empty or tiny tensors.

    Unless it `trusts_declared`, it takes only dtypes from the types that a file declares for inner
    values, as those can be out of date. With a `fold_policy`, it also works out large constants.
    """

    def __init__(
        self,
        outer: Scope | None = None,
        *,
        nominal: bool = False,
        trusts_declared: bool = True,
        fold_policy: FoldPolicy | None = None,
    ) -> None:
        self._outer = outer
        self._depth: int = outer._depth + 1 if outer else 1
        self._shared: _Shared = (
            outer._shared if outer else _Shared(NamedSymbols(nominal), trusts_declared, fold_policy)
        )
        self._declared: Mapping[str, Type] = {}
        self._facts: dict[str, Fact] = {}
        self._constants: dict[str, Tensor | SparseTensor] = {}
        # For each value that has not been asked about: its node or, for an input, a function that
        # gives the type of what it is passed.
        self._pending: dict[str, Node | Callable[[], Type | None]] = {}
        self._defaults: dict[str, Tensor | SparseTensor] = {}
        self._control_flow: dict[Node, control_flow.NodeTypes] = {}

    def type(self, name: str) -> Type | None:
        """A value's type, with each free size as a name or a formula, or else None."""
        return map_dims(self._fact(name).type, self._shared.symbols.text)

    def dtype(self, name: str) -> DType | None:
        return getattr(self._fact(name).type, "dtype", None)

    def shape(self, name: str) -> tuple[Any, ...] | None:
        """A value's shape, with each free size as a `Size`."""
        return self._fact(name).shape

    def constant(self, name: str) -> Tensor | None:
        """The value itself, if it is the same in every run and is small or has been folded."""
        fact = self._fact(name)
        return fact.value if self._shared.fold_policy else fact.small_value

    def sizes(self, name: str) -> SizeTensor | None:
        """The elements of a small tensor that holds free sizes."""
        return self._fact(name).sizes

    def stored(self, name: str) -> Tensor | None:
        """A constant that the graph holds, of any size. Nothing is inferred for this."""
        value = self._owner(name)._constants.get(name)
        return None if isinstance(value, SparseTensor) else value

    def enter(self, graph: Graph) -> Scope:
        """Learn the inputs and constants of `graph`, but none of its nodes."""
        self._declared = graph.types
        self._constants |= graph.constants
        for name in graph.inputs:
            if name in self._constants:  # A constant that is also an input is only a default.
                self._defaults[name] = self._constants.pop(name)
            if name not in self._facts:
                self._pending.setdefault(name, lambda: None)
            if not self._outer:  # The first input to declare a size's name keeps it.
                self._fact(name)
        return self

    def learn(self, graph: Graph) -> Scope:
        self.enter(graph)
        for node in graph.nodes:
            self.add(node)
        return self

    def define(self, name: str, value: Tensor) -> None:
        """Learn one more constant."""
        self._constants[name] = value
        self._facts.pop(name, None)
        self._pending.pop(name, None)

    def add(self, node: Node) -> None:
        """Learn one more node. What is already known of its outputs is kept."""
        for name in node.outputs:
            if name and name not in self._facts:
                self._pending[name] = node

    def nested(self, inputs: Mapping[str, Type | None]) -> Scope:
        """A scope for a subgraph that is being built, whose input types this scope gave."""
        scope = Scope(self)
        for name, kind in inputs.items():
            scope._pending[name] = partial(map_dims, kind, self._shared.symbols.parsed)
        return scope

    def inside(self, node: Node, body: Graph) -> Scope:
        """A scope for a subgraph of `node`. The caller must still `enter` or `learn` that."""

        def input_type(at: int) -> Type | None:
            types = self._node_types(node).body_inputs
            return types[at] if at < len(types) else None

        scope = Scope(self)
        scope._pending = {name: partial(input_type, at) for at, name in enumerate(body.inputs)}
        return scope

    def typed(self, graph: Graph) -> Graph:
        """Learn all of `graph`, and give it back with its types."""
        self.learn(graph)
        names = [*graph.inputs, *graph.constants]
        names += (name for node in graph.nodes for name in node.outputs if name)
        shown: dict[Type, Type] = {}
        types = {
            name: shown.setdefault(kind, kind) if name not in graph.inputs else kind
            for name in (*names, *graph.outputs)
            if (kind := self.type(name))
        }
        nodes = (self._with_typed_bodies(node) for node in graph.nodes)
        return replace(graph, nodes=tuple(nodes), types=types)

    def _with_typed_bodies(self, node: Node) -> Node:
        return node.map_subgraphs(lambda body: self.inside(node, body).typed(body))

    def _owner(self, name: str) -> Scope:
        """The innermost scope that has the name, or else the outermost."""
        scope = self
        while scope._outer and not (
            name in scope._facts or name in scope._pending or name in scope._constants
        ):
            scope = scope._outer
        return scope

    def _fact(self, name: str) -> Fact:
        if fact := self._facts.get(name):
            return fact
        owner = self._owner(name)
        if name in owner._constants:
            owner._facts[name] = constant_fact(owner._constants[name])
        elif name in owner._pending:
            owner._work_out(name)
        return owner._facts.get(name, UNKNOWN)

    def _work_out(self, wanted: str) -> None:
        """Infer a pending value and all that it depends on. Graphs are too deep for recursion."""
        stack: list[tuple[str, Node | None]] = [(wanted, None)]
        while stack:
            name, node = stack.pop()
            if node:
                self._infer(node)
            elif isinstance(source := self._pending.pop(name, None), Node):
                stack.append((name, source))
                stack += [(read, None) for read in source.reads if read in self._pending]
            elif source:
                self._facts[name] = Fact(self._complete(self._input_type(name, source())))

    def _infer(self, node: Node) -> None:
        check_deadline()
        if node.subgraphs:
            facts = [Fact(self._complete(kind)) for kind in self._node_types(node).outputs]
        else:
            facts = self._outputs(node, [self._fact(name) for name in node.inputs])
        for at, name in enumerate(node.outputs):
            if name and name not in self._facts and self._pending.get(name, node) is node:
                self._pending.pop(name, None)
                fact = facts[at] if at < len(facts) else UNKNOWN
                if fact.shape is None or getattr(fact.type, "dtype", None) is None:
                    fact = Fact(self._complete(self._or_declared(fact.type, name)))
                self._facts[name] = fact

    def _input_type(self, name: str, passed: Type | None) -> Type | None:
        """An input's type. A run enforces the declared types of the main graph's inputs."""
        kind = self._or_declared(passed, name, is_binding=not self._outer)
        if kind is None and name in self._defaults:
            return constant_fact(self._defaults[name]).type
        return kind

    def _or_declared(self, known: Type | None, name: str, is_binding: bool = False) -> Type | None:
        if (declared := self._declared.get(name)) is None:
            return known
        if not (is_binding or self._shared.trusts_declared):
            return completed(known, shapeless(declared))
        if known and getattr(known, "shape", ()) is not None:
            return completed(known, declared)
        return completed(known, map_dims(declared, self._shared.symbols.declared))

    def _complete(self, kind: Type | None) -> Type | None:
        """`kind`, with a symbol for each unknown size. The tensors in a sequence may differ, so
        unless sizes are nominal, those keep only their fixed sizes."""
        symbols = self._shared.symbols
        if isinstance(kind, TensorType):
            return map_dims(kind, symbols.axis_size)
        if symbols.is_nominal or not self._shared.trusts_declared:
            return kind if symbols.is_nominal else shapeless(kind)
        return map_dims(kind, lambda size: size if isinstance(size, int) else None)

    def _node_types(self, node: Node) -> control_flow.NodeTypes:
        def typed(body: Graph, inputs: control_flow.Types) -> control_flow.Types:
            scope = Scope(self)
            for at, name in enumerate(body.inputs[: len(inputs)]):
                scope._pending[name] = partial(inputs.__getitem__, at)
            scope.learn(body)
            return [scope._fact(name).type for name in body.outputs]

        if node not in self._control_flow:
            inputs = [self._fact(name).type for name in node.inputs]
            self._control_flow[node] = control_flow.infer(
                node, inputs, typed, self._depth, self._shared.symbols.is_nominal
            )
        return self._control_flow[node]

    def _outputs(self, node: Node, inputs: list[Fact]) -> list[Fact]:
        if (value := stated_value(node)) is not None:
            return [constant_fact(value)]
        if (policy := self._shared.fold_policy) and (facts := _folded(node, inputs, policy)):
            return facts
        facts = [Fact(self._complete(kind)) for kind in self._output_types(node, inputs)]
        if len(facts) != 1 or not facts[0].is_small:
            return facts
        are_small = all(x.is_small or x.value is None for x in inputs)
        if are_small and (known := _folded(node, inputs, _may_fold)):
            return known
        sizes = output_sizes(node, inputs)
        if sizes is None or sizes.elements.shape != facts[0].shape:
            return facts
        value = sizes.constant
        return [Fact(facts[0].type, value, sizes if value is None else None)]

    def _output_types(self, node: Node, inputs: list[Fact]) -> list[Type | None]:
        """A node's output types, cached, since a long graph repeats a few kinds of node."""
        key = (
            (node.full_op, node.opset, len(node.inputs), *node.attributes.items()),
            tuple(map(bool, (*node.inputs, *node.outputs))),
            tuple([x.key for x in inputs]),
        )
        try:
            answer = self._shared.answers.get(key)
        except TypeError:  # An attribute is a tensor.
            return self._new_answer(node, inputs)
        if answer is None:
            answer = self._shared.answers[key] = self._new_answer(node, inputs)
        return answer

    def _new_answer(self, node: Node, inputs: list[Fact]) -> list[Type | None]:
        """Infer output types: shapes by the op's shape function if any, the rest by ONNX."""
        from graphrun.inference.schemas import output_types  # Slow to import.

        if has_lowering(node):
            return self._through_lowering(node)
        has_shapes = any(x.shape is not None for x in inputs)
        if has_shapes and (shapes := output_shapes(node, inputs, self._shared.symbols)):
            kinds = self._output_types(node, [Fact(shapeless(x.type)) for x in inputs])
            return [
                TensorType(kind.dtype if kind else None, shape)
                if isinstance(kind, TensorType | None)
                else kind
                for kind, shape in zip(kinds, shapes, strict=False)
            ]
        return output_types(node, inputs)

    def _through_lowering(self, node: Node) -> list[Type | None]:
        symbols = self._shared.symbols
        scope, count = Scope(self), len(symbols.atoms)
        try:
            results = apply_lowering(Builder(scope, Names(node.inputs), f"{scope._depth}/"), node)
        except GraphrunError:
            return []
        types = (scope._fact(results[name].name).type if name else None for name in node.outputs)
        return [map_dims(x, partial(symbols.unless_new_unknown, count=count)) for x in types]


def _may_fold(node: Node, inputs: Sequence[Tensor]) -> bool:
    """Whether inference may fold the node. It runs no plugin's code, and decodes no weight."""
    definition = find_op(node)
    return definition is not None and is_built_in(definition) and keeps_size(node, inputs)


def _folded(node: Node, inputs: Sequence[Fact], policy: FoldPolicy) -> list[Fact] | None:
    constants = {name: fact.value for name, fact in zip(node.inputs, inputs, strict=True) if name}
    if all(value is not None for value in constants.values()):
        with tolerating_failure():
            return list(map(constant_fact, fold(node, constants, policy) or ()))
    return None
