"""The edits of `graphrun convert`: cut at new inputs, resize, and rename."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from graphrun.errors import GraphrunError, listing, require, suggestion
from graphrun.formats.inputs.dimensions import free_dims, is_batch, tensor_shape
from graphrun.inference import inferred
from graphrun.ir import Dim, Graph, Program, TensorType, Type, pruned
from graphrun.ir.names import Names
from graphrun.passes.inline import inlined
from graphrun.passes.interface import check_names

Shapes = Mapping[str, tuple[Dim, ...]]


def cut_at(program: Program, inputs: Sequence[str]) -> Program:
    """Turn these values into inputs, with inferred types. Other inputs stay if still needed."""
    graph = program.graph
    check_names(graph, inputs)
    found, names = inferred(inlined(program)).types, Names(graph.all_names())
    # A node may have to stay for the sake of another of its outputs.
    unused = {name: names.fresh(name) for name in inputs}
    nodes = (replace(n, outputs=tuple(unused.get(x, x) for x in n.outputs)) for n in graph.nodes)
    constants = {name: value for name, value in graph.constants.items() if name not in unused}
    part = pruned(replace(graph, nodes=tuple(nodes), inputs=(), constants=constants))
    needed = {*part.consumers, *part.outputs}
    if needless := [name for name in inputs if name not in needed]:
        raise GraphrunError(
            f"once the graph is cut, no output depends on {listing(needless)}. "
            "Leave it out of --input."
        )
    kept = (name for name in graph.inputs if name in needed)
    part = replace(part, inputs=tuple(dict.fromkeys((*inputs, *kept))))
    # What is known of an output now may not follow from the new inputs alone.
    edges = {name: found[name] for name in (*inputs, *part.outputs) if name in found}
    types = {name: kind for name, kind in {**edges, **graph.types}.items() if name in part.defined}
    for name in inputs:
        if tensor_shape(types.get(name)) is None:
            types[name] = found.get(name) or TensorType(None)
    return replace(program, graph=replace(part, types=types))


def shapes_with(graph: Graph, dims: Mapping[str, Dim]) -> Shapes:
    """The shapes of the inputs that have one of `dims`: a name, `INPUT:AXIS` or `batch`."""
    shapes, used = {}, set()
    known: list[str] = []
    for name, kind in graph.input_types.items():
        if not isinstance(kind, TensorType) or kind.shape is None:
            continue
        shape, free = list(kind.shape), free_dims(name, kind)
        known += free.values()
        for axis in range(len(shape)):
            is_free_batch = axis in free and is_batch(kind, axis)
            aliases = (f"{name}:{axis}", free.get(axis), "batch" if is_free_batch else None)
            if matching := [alias for alias in aliases if alias is not None and alias in dims]:
                shape[axis] = dims[matching[0]]
                shapes[name] = tuple(shape)
                used.update(matching)
    for dim in sorted(dims.keys() - used):
        hint = suggestion(dim, known) or f" Those that vary: {listing(dict.fromkeys(known))}."
        raise GraphrunError(f"the model's inputs have no dimension {dim!r}.{hint}")
    return shapes


def with_dims(graph: Graph, dims: Mapping[str, Dim]) -> Graph:
    """A copy of the graph, with these symbolic dims replaced in every declared type."""

    def resized(kind: Type) -> Type:
        if not isinstance(kind, TensorType) or kind.shape is None:
            return kind
        return replace(
            kind, shape=tuple(dims.get(d, d) if type(d) is str else d for d in kind.shape)
        )

    return graph.map_graphs(
        lambda part: replace(part, types={name: resized(x) for name, x in part.types.items()})
    )


def with_names(graph: Graph, renames: Mapping[str, str]) -> Graph:
    """Rename values all at once, so that two can swap their names."""
    check_names(graph, renames)
    taken = graph.all_names() - renames.keys()
    for old, new in renames.items():
        require(new not in taken, f"cannot rename {old!r} to {new!r}: another value has that name.")
        taken.add(new)
    return graph.renamed(renames)
