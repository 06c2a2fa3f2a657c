"""Sizes for the dimensions that a model's inputs leave open."""

import re
from collections.abc import Mapping

import numpy as np

from graphrun.errors import GraphrunError, listing, suggestion
from graphrun.formats.inputs.feeds import symbolic_sizes
from graphrun.formats.inputs.roles import Roles
from graphrun.formats.inputs.size_guards import example_sizes
from graphrun.ir import Dim, Graph, OptionalType, SequenceType, TensorType, Type, Value

# For a dimension that nothing decides. It suits most models, as it can be halved five times.
USUAL_SIZE = 32
# As the name of a size, it stands for every dimension that looks like a batch.
_BATCH = "batch"


def tensor_shape(declared: Type | None) -> tuple[Dim, ...] | None:
    """The shape of a tensor, or of the tensors in a sequence or an optional."""
    while isinstance(declared, SequenceType | OptionalType):
        declared = declared.element
    return declared.shape if isinstance(declared, TensorType) else None


def free_dims(name: str, declared: Type | None) -> dict[int, str]:
    """For each axis with no fixed size, its symbolic name, or else `input:axis`."""
    return {
        axis: dim if isinstance(dim, str) and dim != "?" else f"{name}:{axis}"
        for axis, dim in enumerate(tensor_shape(declared) or ())
        if not isinstance(dim, int)
    }


def is_batch(declared: Type | None, axis: int) -> bool:
    """Whether an axis looks like a batch, by its name or its position."""
    shape = tensor_shape(declared) or ()
    name = str(shape[axis] or "").lower()
    if _BATCH in name or re.search("seq|len|time|frame|token", name):
        return _BATCH in name
    # A recurrent state is [layers, batch, size].
    is_state = not name and [isinstance(size, int) for size in shape] == [True, False, True]
    return (is_state and shape[0] != 1) or (axis == 0 and len(shape) > 1)


def decided_sizes(
    graph: Graph, roles: Roles, chosen: Mapping[str, int], given: Mapping[str, Value]
) -> dict[str, int | None]:
    """Each free dimension's size, as inputs, the user or the graph tell it, or else None."""
    sizes: dict[str, int | None] = {}
    batches, batch = set(), chosen.get(_BATCH, 1)
    for name, declared in graph.input_types.items():
        rank, value = len(tensor_shape(declared) or ()), given.get(name)
        for axis, dim in free_dims(name, declared).items():
            sizes.setdefault(dim)
            if (needed := roles.needed_size(name, axis, rank)) is not None:
                sizes[dim] = needed
            elif is_batch(declared, axis):
                batches.add(dim)
                is_given = isinstance(value, np.ndarray) and value.ndim == rank
                batch = np.shape(given[name])[axis] if is_given else batch
            elif "past" in dim.lower() and "+" not in dim:  # A cache starts empty.
                sizes[dim] = 0
    for dim in chosen.keys() - sizes.keys() - ({_BATCH} if batches else set()):
        hint = suggestion(dim, sizes) or f" Those that vary: {listing(sizes)}."
        raise GraphrunError(f"the model's inputs have no dimension {dim!r}.{hint}")
    sizes |= dict.fromkeys(batches, batch)
    for (name, axis), size in example_sizes(graph).items():  # They meet the model's guards.
        dim = free_dims(name, graph.types.get(name)).get(axis, "")
        if dim in sizes and not (dim in batches and _BATCH in chosen):
            sizes[dim] = size
    sizes |= {dim: size for dim, size in chosen.items() if dim in sizes}
    for name, value in given.items():
        sizes |= symbolic_sizes(graph.types.get(name), value)
    return sizes
