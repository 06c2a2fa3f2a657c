"""Replace single nodes with what a rule builds for them, knowing the types of their inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeAlias

from graphrun.errors import require
from graphrun.ir import Graph, Node, Tensor, Type, pruned
from graphrun.ir.builder import Builder, Var
from graphrun.ir.names import Names

if TYPE_CHECKING:
    from graphrun.passes.infer import Scope

# A node that writes the same outputs, or the values that stand for them: by name, or in order.
Replacement: TypeAlias = Node | Var | Sequence[Var] | Mapping[str, Var]
# It gives None to leave the node as it is.
Rule: TypeAlias = Callable[[Builder, Node], Replacement | None]

_MOST_ROUNDS = 32


def expanded(
    graph: Graph,
    wanted: Callable[[Node], bool],
    rule: Rule,
    *,
    infer: bool = True,
    trust_declared: bool = True,
) -> Graph:
    """`graph` with `rule` applied to each `wanted` node, in subgraphs and in what it builds too.

    Without `infer`, the rule knows no types, which is far quicker. Without `trust_declared`, it
    knows those that follow from the inputs', as what files declare for others can be out of date.
    """
    if not any(map(wanted, graph.all_nodes())):
        return graph
    expander = _Expander(Names(graph.all_names()), wanted, rule, trust_declared)
    if not infer:
        return expander.graph(graph, _Untyped())
    from graphrun.passes.infer import Scope  # Slow to import.

    return expander.graph(graph, Scope())


def by_output(node: Node, values: Var | Sequence[Var] | Mapping[str, Var]) -> Mapping[str, Var]:
    if isinstance(values, Mapping):
        return values
    listed = [values] if isinstance(values, Var) else values
    return {name: value for name, value in zip(node.outputs, listed, strict=False) if name}


class _Untyped:
    """A scope in which nothing is known."""

    def type(self, name: str) -> Type | None:
        return None

    def constant(self, name: str) -> Tensor | None:
        return None

    def enter(self, graph: Graph) -> None:
        pass

    def add(self, node: Node, declared: object = None) -> Node:
        return node

    def nested(self, inputs: Mapping[str, Type | None]) -> _Untyped:
        return self


@dataclass
class _Expander:
    names: Names
    wanted: Callable[[Node], bool]
    rule: Rule
    trust_declared: bool

    def graph(self, graph: Graph, scope: Scope | _Untyped) -> Graph:
        scope.enter(graph)
        nodes: list[Node] = []
        for node in graph.nodes:
            typed = scope.add(node, graph.types if self.trust_declared else None)
            nodes += self._node(self._with_bodies(node, typed, scope), scope)
        # A later round can turn a new constant into an attribute. onnxruntime warns of the unused.
        read = {*graph.outputs, *(name for node in nodes for name in node.reads)}
        live = (n for n in nodes if not _is_new_constant(n) or n.outputs[0] in read)
        return replace(graph, nodes=tuple(live))

    def _with_bodies(self, node: Node, typed: Node, scope: Scope | _Untyped) -> Node:
        bodies = {}
        for key, body in node.subgraphs.items():
            types = typed.subgraphs[key].types
            inner = scope.nested({name: types.get(name) for name in body.inputs})
            bodies[key] = self.graph(body, inner)
        return replace(node, attributes={**node.attributes, **bodies}) if bodies else node

    def _node(self, node: Node, scope: Scope | _Untyped, rounds: int = 0) -> Iterator[Node]:
        b = Builder(scope, self.names, prefix=f"{node.label}/") if self.wanted(node) else None
        if b is None or (result := self.rule(b, node)) is None:
            yield node
            return
        require(rounds < _MOST_ROUNDS, f"{node} is built from itself, without end.")
        if isinstance(result, Node):
            nodes = [*b.nodes, result]
        else:
            nodes = _writing(node, b, by_output(node, result))
        for new in nodes:
            if new.subgraphs and new is not result:
                new = self._with_bodies(new, scope.nested({}).add(new), scope)
            yield from self._node(replace(new, origin=node.source), scope, rounds + 1)


def _is_new_constant(node: Node) -> bool:
    return (
        node.op == "Constant"
        and set(node.outputs).isdisjoint(node.source.outputs)
        and bool(node.origin)
    )


def _writing(node: Node, b: Builder, results: Mapping[str, Var]) -> list[Node]:
    """Those of the builder's nodes that `results` need, made to write the outputs of `node`."""
    made = {name for new in b.nodes for name in new.outputs}
    names: dict[str, str] = {}
    for output, result in results.items():
        is_free = result.name in made and result.name not in names
        names[(result if is_free else b.Identity(result)).name] = output
    nodes = [new.renamed(names) for new in pruned(Graph(tuple(b.nodes), (), tuple(names))).nodes]
    if nodes:
        nodes[-1] = replace(nodes[-1], name=node.name, notes=node.notes)
    return nodes
