"""Names and constants across subgraphs."""

from dataclasses import replace
from itertools import islice

from graphrun.ir import Graph, SparseTensor, Tensor
from graphrun.ir.names import Names


def with_unique_names(graph: Graph) -> Graph:
    """Rename values so that no two graphs define one name, and nodes can move between them."""
    names, seen = Names(graph.all_names()), set(graph.defined)

    def unique(body: Graph) -> Graph:
        if repeated := sorted(body.defined & seen):
            body = body.renamed({name: names.fresh(name) for name in repeated})
        seen.update(body.defined)
        return within(body)

    def within(part: Graph) -> Graph:
        return replace(part, nodes=tuple(node.map_subgraphs(unique) for node in part.nodes))

    return within(graph)


def with_hoisted_constants(graph: Graph) -> Graph:
    """Move subgraphs' constants to the main graph, unless they are inputs or outputs."""
    hoisted: dict[str, Tensor | SparseTensor] = {}

    def emptied(body: Graph) -> Graph:
        edges = {*body.inputs, *body.outputs}
        hoisted.update({n: value for n, value in body.constants.items() if n not in edges})
        constants = {n: value for n, value in body.constants.items() if n in edges}
        nodes = tuple(node.map_subgraphs(emptied) for node in body.nodes)
        return replace(body, nodes=nodes, constants=constants)

    graph = emptied(with_unique_names(graph))
    return replace(graph, constants={**graph.constants, **hoisted})


def without_final_copies(graph: Graph) -> Graph:
    """Drop each Identity that makes an output, and let the node before it write that."""
    renames: dict[str, str] = {}
    hidden = {name for body in islice(graph.walk(), 1, None) for name in body.defined}
    for name in graph.outputs:
        node = graph.producers.get(name)
        source = node.inputs[0] if node and node.full_op == "Identity" else ""
        is_inner = source in graph.producers and source not in graph.outputs
        if is_inner and hidden.isdisjoint((source, name)):
            renames.setdefault(source, name)
    copies = {graph.producers[name] for name in renames.values()}
    nodes = (node.map_subgraphs(without_final_copies) for node in graph.nodes if node not in copies)
    return replace(graph, nodes=tuple(node.renamed(renames) if renames else node for node in nodes))
