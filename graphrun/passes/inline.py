"""Replace each call of a model's own function with that function's nodes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from graphrun.errors import GraphrunError, suggestion
from graphrun.ir import AttributeRef, Function, Graph, Node, Program
from graphrun.ir.names import Names
from graphrun.limits import check_deadline
from graphrun.passes.call_limits import call_key, check_expansion, functions_by_key


def inlined(program: Program) -> Graph:
    """The program's graph, free of calls. A node from a function is named `call/node`."""
    if not program.functions:
        return program.graph
    check_expansion(program)
    return _Inliner(program).graph(program.graph)


def spare_attributes(program: Program) -> list[tuple[Node, str]]:
    """Each attribute of a call that its function does not declare, and that so has no effect."""
    functions = functions_by_key(program)
    graphs = (program.graph, *(function.body for function in program.functions))
    return [
        (node, name)
        for graph in graphs
        for node in graph.all_nodes()
        if (function := functions.get(call_key(node)))
        for name in node.attributes
        if name not in function.attributes
    ]


class _Inliner:
    def __init__(self, program: Program) -> None:
        self._functions = functions_by_key(program)
        self._names = Names(program.graph.all_names())

    def graph(self, graph: Graph) -> Graph:
        return replace(graph, nodes=tuple(new for node in graph.nodes for new in self._node(node)))

    def _node(self, node: Node) -> Iterator[Node]:
        check_deadline()
        function = self._functions.get(call_key(node))
        if function is None:
            yield node.map_subgraphs(self.graph)
        else:
            for inner in self._body(node, function):
                yield from self._node(inner)

    def _body(self, call: Node, function: Function) -> Iterator[Node]:
        body = function.body
        _check_call(call, function)
        names = {
            name: self._names.fresh(f"{call.label}/{name}") for name in sorted(body.all_names())
        }
        names |= dict.fromkeys(body.inputs, "") | dict(zip(body.inputs, call.inputs, strict=False))
        results = [pair for pair in zip(body.outputs, call.outputs, strict=False) if pair[1]]
        names |= {inner: outer for inner, outer in results if inner in body.producers}
        arguments = {key: call.attributes.get(key, x) for key, x in function.attributes.items()}
        for node in body.nodes:
            named = replace(node.renamed(names), name=f"{call.label}/{node.label}")
            yield _with_arguments(named, arguments)
        for inner, outer in results:
            if names[inner] != outer:
                yield Node("Identity", (names[inner],), (outer,))


def _check_call(call: Node, function: Function) -> None:
    body = function.body
    if len(call.inputs) > len(body.inputs) or len(call.outputs) > len(body.outputs):
        raise GraphrunError(
            f"{call} has {len(call.inputs)} inputs and {len(call.outputs)} outputs, but its "
            f"function has {len(body.inputs)} and {len(body.outputs)}."
        )
    # A spare attribute has no effect. One that looks like a slip of the pen is refused.
    for name in call.attributes.keys() - function.attributes.keys():
        if hint := suggestion(name, function.attributes.keys() - call.attributes.keys()):
            raise GraphrunError(f"{call}: its function has no attribute {name!r}.{hint}")


def _with_arguments(node: Node, arguments: Mapping[str, Any]) -> Node:
    """Resolve attribute references. One that the caller left out leaves the attribute out."""

    def in_graph(graph: Graph) -> Graph:
        return replace(graph, nodes=tuple(_with_arguments(n, arguments) for n in graph.nodes))

    resolved = {
        key: arguments.get(value.name) if isinstance(value, AttributeRef) else value
        for key, value in node.map_subgraphs(in_graph).attributes.items()
    }
    return replace(node, attributes={k: v for k, v in resolved.items() if v is not None})
