"""Choose which values are a graph's inputs and outputs."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from graphrun.errors import GraphrunError, suggestion
from graphrun.ir import Graph, Program, pruned


def check_names(graph: Graph, names: Iterable[str]) -> None:
    for name in names:
        if name not in graph.defined:
            hint = suggestion(str(name), graph.defined) or " `graphrun inspect` lists the names."
            raise GraphrunError(f"there is no value {name!r}.{hint}")


def specialized(graph: Graph, outputs: tuple[str, ...], given: Collection[str]) -> Graph:
    """The part of `graph` that computes `outputs`, with exactly `given` as its inputs."""
    check_names(graph, outputs)
    constants = {name: value for name, value in graph.constants.items() if name not in given}
    inputs = tuple(name for name in graph.inputs if name in given)
    part = pruned(replace(graph, inputs=inputs, constants=constants), outputs)
    if part.captures:
        missing = (f"{name!r} {graph.types.get(name, '')}".strip() for name in part.captures)
        raise GraphrunError(f"these inputs are missing: {', '.join(missing)}.")
    return part


def without_listed_constants(graph: Graph, program: Program) -> Graph:
    """Drop constants from the inputs before IR version 4, which had to list them all there."""
    if (program.ir_version or 4) >= 4:
        return graph
    nodes = (
        n.map_subgraphs(lambda body: without_listed_constants(body, program)) for n in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes), inputs=graph.required_inputs)
