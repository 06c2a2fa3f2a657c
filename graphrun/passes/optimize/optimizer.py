"""One walk over a graph that offers each node to the rules, with all that is known by then."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from graphrun.formats.storage.mapping import release
from graphrun.ir import Dim, Graph, Node, Tensor, TensorType, Type
from graphrun.ir.dtypes import DType
from graphrun.ir.names import Names
from graphrun.passes.infer import Scope
from graphrun.passes.inference.facts import shapeless

# What takes the place of a node's one output: another value, a constant, or another node's output.
# A rule never changes an earlier node. It reads past it, and leaves it to be dropped.
Replacement: TypeAlias = str | Tensor | Node | None

# Before it, broadcasting was an attribute.
_OLDEST_OPSET = 7
_SAMPLED_ELEMENTS = 256


@dataclass(frozen=True)
class Rule:
    """For nodes of these `ops` or, if it lists none, for every node."""

    ops: tuple[str, ...]
    apply: Callable[[Optimizer, Node], Replacement]


class _ProvenScope(Scope):
    """It takes no declared shape on trust but an input's, and has a name for every unknown size.

    So two sizes are equal if their texts are.
    """

    def add(self, node: Node, declared: Mapping[str, Type] | None = None) -> Node:
        own = {name: shapeless((declared or {}).get(name)) for name in node.outputs}
        return super().add(node, {name: kind for name, kind in own.items() if kind})

    def _taken(self, kind: Type | None) -> Type | None:
        if not isinstance(kind, TensorType) or kind.shape is None:
            return shapeless(kind)  # The tensors in a sequence may differ.
        dims = (self.dims.invent() if dim in (None, "?") else dim for dim in kind.shape)
        return TensorType(kind.dtype, tuple(dims))


class Optimizer:
    """For a graph whose names are unique across its subgraphs."""

    def __init__(self, graph: Graph, rules: Sequence[Rule]) -> None:
        self._graph, self._rules = graph, rules
        self._names = Names(graph.all_names())
        self._reads = Counter(name for node in graph.all_nodes() for name in node.inputs)
        self._reads.update(name for part in graph.walk() for name in part.outputs)
        self._aliases: dict[str, str] = {}
        self._constants: dict[str, Tensor] = {}
        # These three belong to the graph or subgraph that is being walked.
        self.scope: Scope = _ProvenScope()
        self._first: ChainMap[Hashable, str] = ChainMap()
        self._own = _Draft(graph)
        self.has_changed = False

    def result(self) -> Graph:
        return self._walked(self._graph, self.scope)

    def shape(self, name: str) -> tuple[Dim, ...] | None:
        return getattr(self.scope.type(name), "shape", None)

    def dtype(self, name: str) -> DType | None:
        return getattr(self.scope.type(name), "dtype", None)

    def constant(self, name: str) -> Tensor | None:
        return self._constants.get(name)

    def ints(self, node: Node, at: int, attribute: str = "") -> list[int] | None:
        """A constant input, or the attribute that older opsets have for it. Empty if left out."""
        if not any(node.inputs[at : at + 1]):
            return list(node.attributes.get(attribute, ()))
        value = self.constant(node.inputs[at])
        return None if value is None else value.reshape(-1).tolist()

    def is_read_once(self, name: str) -> bool:
        return self._reads[name] <= 1

    def producer(self, name: str, *ops: str) -> Node | None:
        """The node that makes the value, if it has one of these ops and lies in this very graph."""
        node = self._own.producers.get(name)
        return node if node and node.full_op in ops and node.opset >= _OLDEST_OPSET else None

    def first_with(self, key: Hashable, name: str) -> str:
        """The earliest value within reach that was offered under this key."""
        return self._first.setdefault(key, name)

    def add_constant(self, stem: str, value: Tensor) -> str:
        name = self._names.fresh(stem)
        self._define(name, value)
        return name

    def add_ints(self, stem: str, values: Sequence[int]) -> str:
        return self.add_constant(stem, np.array(values, np.int64))

    def add_node(self, node: Node) -> str:
        """One that a replacement needs before it. Its output's name is only a stem."""
        node = replace(node, outputs=(self._names.fresh(node.outputs[0]),))
        self._keep(self.scope.add(node))
        return node.outputs[0]

    def _walked(self, graph: Graph, scope: Scope) -> Graph:
        outer = self.scope, self._first, self._own
        self.scope, self._first, self._own = scope, self._first.new_child(), _Draft(graph)
        scope.enter(graph)
        self._walk(graph)
        result = replace(graph, nodes=tuple(self._own.nodes), constants=self._own.constants)
        self.scope, self._first, self._own = outer
        return result

    def _walk(self, graph: Graph) -> None:
        self._own.constants.update(graph.constants)
        for name, value in graph.constants.items():
            if isinstance(value, np.ndarray) and name not in graph.inputs:
                self._define(name, value)
                self._share(name, value)
        for node in graph.nodes:
            self._visit(node, graph.types)

    def _share(self, name: str, value: Tensor) -> None:
        """Exporters store a tied weight once for each use."""
        if value.dtype == object or name in self._own.outputs:
            return
        sample = value.flat[:: max(1, value.size // _SAMPLED_ELEMENTS)].tobytes()
        first = self.first_with((value.dtype, value.shape, sample), name)
        if first != name and self._constants[first].tobytes() == value.tobytes():
            self._alias(name, first)
        for read in {name: value, first: self._constants[first]}.values():
            release(read)  # Even a sample brings in most of a mapped weight's pages.

    def _alias(self, name: str, equal: str) -> None:
        self._aliases[name] = equal
        self._reads[equal] += self._reads[name]
        self.has_changed = True

    def _visit(self, node: Node, declared: Mapping[str, Type]) -> None:
        if renames := {name: self._aliases[name] for name in node.reads if name in self._aliases}:
            node = node.renamed(renames)
        if branch := self._chosen_branch(node):
            self.has_changed = True
            self._walk(branch)
            for inner, outer in zip(branch.outputs, node.outputs, strict=True):
                self._visit(Node("Identity", (inner,), (outer,), opset=node.opset), declared)
            return
        typed = self.scope.add(node, declared)
        if node.subgraphs:
            bodies = {
                key: self._walked(body, self.scope.nested(typed.subgraphs[key].input_types))
                for key, body in node.subgraphs.items()
            }
            self._keep(replace(node, attributes={**node.attributes, **bodies}))
        elif node.domain or node.opset < _OLDEST_OPSET:
            self._keep(node)
        else:
            self._settle(node)

    def _chosen_branch(self, node: Node) -> Graph | None:
        condition = self.scope.constant(node.inputs[0]) if node.full_op == "If" else None
        if condition is None or condition.size != 1:
            return None
        branch = node.subgraphs["then_branch" if condition.item() else "else_branch"]
        return branch if len(branch.outputs) == len(node.outputs) and all(node.outputs) else None

    def _settle(self, node: Node) -> None:
        while (found := self._replacement(node)) is not None:
            name = node.outputs[0]
            if isinstance(found, str) and name in self._own.outputs and node.op == "Identity":
                break
            self.has_changed = True
            if isinstance(found, np.ndarray):
                return self._define(name, found)
            if isinstance(found, Node):
                node = replace(found, outputs=(name,))
            elif name in self._own.outputs:
                node = Node("Identity", (found,), (name,), opset=node.opset)
            else:
                self._reads[found] -= found in node.inputs
                return self._alias(name, found)
        return self._keep(node)

    def _replacement(self, node: Node) -> Replacement:
        if not node.outputs or not node.outputs[0]:
            return None
        if not all(self._reads[name] == 0 for name in node.outputs[1:] if name):
            return None
        rules = (rule for rule in self._rules if not rule.ops or node.full_op in rule.ops)
        return next((x for rule in rules if (x := rule.apply(self, node)) is not None), None)

    def _keep(self, node: Node) -> None:
        self._own.nodes.append(node)
        self._own.producers.update(dict.fromkeys(node.outputs, node))

    def _define(self, name: str, value: Tensor) -> None:
        self._own.constants[name] = self._constants[name] = value
        self.scope.define(name, value)


class _Draft:
    def __init__(self, graph: Graph) -> None:
        self.outputs = frozenset(graph.outputs)
        self.nodes: list[Node] = []
        self.constants = dict(graph.constants)
        self.producers: dict[str, Node] = {}
