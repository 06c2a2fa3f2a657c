"""A library's inputs and outputs: which they are, and the sizes that it takes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from graphrun.arguments import as_instance, as_integer, bad_argument
from graphrun.errors import require
from graphrun.formats.inputs.dimensions import free_dims
from graphrun.ir import Graph, Node, Tensor, TensorType
from graphrun.ir.dtypes import INTEGERS
from graphrun.ir.sizes import INT32_MAX
from graphrun.ops import find_op
from graphrun.ops.lowering import has_lowering
from graphrun.ops.plugins import is_built_in
from graphrun.passes.editing import shapes_with, with_dims
from graphrun.passes.interface import specialized
from graphrun.passes.seeding import seeded

Dims = Mapping[str, int | tuple[int, int]]


class LibraryInterface(NamedTuple):
    """A graph whose inputs are exactly the library's.

    Its random nodes all have seeds, for the check. Outside that, those that had none draw afresh.
    `ranges` bounds free sizes, by name. `state` has the first value of each input that is state.
    """

    graph: Graph
    ranges: dict[str, tuple[int, int]]
    state: dict[str, Tensor]

    @classmethod
    def of(cls, graph: Graph, dims: Dims) -> "LibraryInterface":
        """Apply `dims`. An optional input becomes a constant, unless it is state: `v`, where there
        is an output `v.next`."""
        state = {
            name: value
            for name in graph.inputs
            if isinstance(value := graph.constants.get(name), np.ndarray)
            and f"{name}.next" in graph.outputs
        }
        types = {name: TensorType(x.dtype, x.shape) for name, x in state.items()}
        inputs = (*graph.required_inputs, *state)
        graph = replace(seeded(specialized(graph, graph.outputs, inputs)), inputs=inputs)
        graph = replace(graph, types={**types, **graph.types})
        bounds = _checked(dims)
        ranges = {dim: bounds[name] for name in bounds for dim in _dims_called(graph, name)}
        graph = _with_sizes(graph, {dim: low for dim, (low, high) in ranges.items() if low == high})
        interface = cls(graph, {dim: x for dim, x in ranges.items() if x[0] != x[1]}, state)
        for name, value in state.items():
            require(
                interface.takes(name, value.shape),
                f"the first value of the state {name!r} has the shape {list(value.shape)}, "
                "which the chosen sizes rule out.",
            )
        return interface

    @property
    def has_bytes(self) -> bool:
        """Whether it may multiply quantized values."""
        values = [value for part in self.graph.walk() for value in part.constants.values()]
        values += [x for node in self.graph.all_nodes() for x in node.attributes.values()]
        dtypes = [getattr(x, "dtype", None) for x in (*values, *self.graph.input_types.values())]
        quantizes = any(node.op.endswith("QuantizeLinear") for node in self.graph.all_nodes())
        return quantizes or any(dtype.itemsize == 1 for dtype in INTEGERS.intersection(dtypes))

    def bounds(self, name: str) -> list[tuple[int, int]]:
        """Return the least and the greatest size of each axis of an input."""
        kind: Any = self.graph.types[name]
        free = free_dims(name, kind)
        return [
            self.ranges.get(free[axis], (0, INT32_MAX)) if axis in free else (size, size)
            for axis, size in enumerate(kind.shape or ())
        ]

    def takes(self, name: str, shape: tuple[int, ...]) -> bool:
        """Whether an input may have this shape."""
        bounds = self.bounds(name)
        pairs = zip(shape, bounds, strict=False)
        return len(shape) == len(bounds) and all(low <= n <= high for n, (low, high) in pairs)


def is_lowered_plugin(node: Node) -> bool:
    """Whether a node is a user's op that has a lowering, which a library holds in its place."""
    definition = find_op(node)
    return definition is not None and not is_built_in(definition) and has_lowering(node)


def _checked(dims: Dims) -> dict[str, tuple[int, int]]:
    bounds = {}
    for name, sizes in as_instance("dims", dims, Mapping, "a dict of sizes by name").items():  # type: ignore[type-abstract]
        pair = tuple(sizes) if isinstance(sizes, tuple | list) else (sizes, sizes)
        if not isinstance(name, str) or len(pair) != 2:
            raise bad_argument("dims", dims, "a dict of sizes, or of (low, high) pairs, by name")
        low = as_integer(f"the size of {name!r}", pair[0], 0, INT32_MAX)
        bounds[name] = low, as_integer(f"the greatest size of {name!r}", pair[1], low, INT32_MAX)
    return bounds


def _dims_called(graph: Graph, name: str) -> list[str]:
    """Return the free dimensions that a user means by a name, `INPUT:AXIS` or `batch`."""
    found = []
    for value, shape in shapes_with(graph, {name: -1}).items():
        free = free_dims(value, graph.types[value])
        for axis in (axis for axis, size in enumerate(shape) if size == -1):
            require(axis in free, f"the model fixes {name!r}. Declare another shape with --shape.")
            found.append(free[axis])
    return found


def _with_sizes(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    """Fix free dimensions, named or not."""
    types = dict(graph.types)
    for name, kind in graph.input_types.items():
        if isinstance(kind, TensorType) and kind.shape:
            free = free_dims(name, kind)
            shape = (sizes.get(free.get(axis, ""), dim) for axis, dim in enumerate(kind.shape))
            types[name] = replace(kind, shape=tuple(shape))
    return with_dims(replace(graph, types=types), sizes)
