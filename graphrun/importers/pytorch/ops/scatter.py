"""Writing elements by index, and writing a view back into the tensor that it was taken of."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError, require
from graphrun.importers import arrays
from graphrun.importers.converter import Converter, rank_of
from graphrun.importers.pytorch.calls import AtenCall, Input
from graphrun.importers.pytorch.ops import common as c
from graphrun.importers.pytorch.ops import indexing
from graphrun.importers.pytorch.ops.arithmetic import times
from graphrun.importers.pytorch.ops.indexing import Selection
from graphrun.importers.pytorch.ops.table import (
    TABLE,
    Axis,
    Converted,
    Number,
    Precise,
    Size,
    aten,
)
from graphrun.importers.slicing import int64
from graphrun.importers.source import SourceNode
from graphrun.ir import TensorType
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import integer_bounds
from graphrun.ops.portable import sliced

_REDUCTIONS = {
    "sum": "add",
    "add": "add",
    "mean": "add",
    "prod": "mul",
    "multiply": "mul",
    "amax": "max",
    "amin": "min",
}


def _fitted(b: Builder, source: Var, index: Var) -> Var:
    """The source may be one number, or larger than the index."""
    if not source.rank:
        return c.like(b, source, index)
    if source.shape == index.shape and None not in (index.shape or ()):
        return source
    return b.Slice(source, [0] * rank_of(index), b.Shape(index))


@aten("scatter")
def scatter(
    b: Builder,
    x: Converted,
    dim: Axis,
    index: Var,
    src: Converted | None = None,
    value: Converted | None = None,
    reduce: str | None = None,
) -> Var:
    source = value if src is None else src
    if source is None:
        raise GraphrunError("it lacks the argument 'src'.")
    if reduce:
        return scatter_reduce(b, c.widened(x), dim, index, c.widened(source), reduce)
    index = index if index.rank else c.flat(b, index)
    if 0 in (index.shape or ()):
        return x
    return b.ScatterElements(x, index, _fitted(b, source, index), axis=dim)


@aten("scatter_reduce")
def scatter_reduce(
    b: Builder,
    x: Precise,
    dim: Axis,
    index: Var,
    src: Precise,
    reduce: str,
    include_self: bool = True,
) -> Var:
    require(reduce in _REDUCTIONS, f"its reduction {reduce!r} is unknown.")
    index, how = index if index.rank else c.flat(b, index), _REDUCTIONS[reduce]
    if 0 in (index.shape or ()):
        return x
    if not include_self:
        ends = (-math.inf, math.inf) if c.is_float(x) else integer_bounds(c.dtype_of(x))
        neutral = {"add": 0, "mul": 1, "max": ends[0], "min": ends[1]}[how]
        x = scatter(b, x, dim, index, c.tensor(b, neutral, x.dtype))
    y = b.ScatterElements(x, index, _fitted(b, src, index), axis=dim, reduction=how)
    if reduce != "mean":
        return y
    counts = c.full(b, b.Shape(x), include_self, x.dtype)
    counts = b.Max(scatter_add(b, counts, dim, index, c.tensor(b, 1, x.dtype)), 1)
    return y / counts if c.is_float(y) else arrays.floor_div(b, y, counts)


@aten("scatter_add")
def scatter_add(b: Builder, x: Precise, dim: Axis, index: Var, src: Precise) -> Var:
    return scatter_reduce(b, x, dim, index, src, "sum")


def _spread(b: Builder, index: Var, dim: int, source: Var) -> tuple[Var, Var]:
    """A vector of indices along `dim` as one index for each element of the source."""
    source = source if source.rank else c.flat(b, source)
    return c.like(b, c.along(b, c.flat(b, index), dim, rank_of(source)), source), source


@aten("index_reduce")
def index_reduce(
    b: Builder,
    x: Precise,
    dim: Axis,
    index: Var,
    source: Precise,
    reduce: str,
    include_self: bool = True,
) -> Var:
    return scatter_reduce(b, x, dim, *_spread(b, index, dim, source), reduce, include_self)


@aten("index_add")
def index_add(
    b: Builder, x: Precise, dim: Axis, index: Var, source: Precise, alpha: Number = 1
) -> Var:
    source = times(b, source, alpha)
    if dim or not source.rank:
        return index_reduce(b, x, dim, index, source, "sum")
    return b.ScatterND(x, b.Unsqueeze(int64(c.flat(b, index)), [1]), source, reduction="add")


@aten("index_copy")
def index_copy(b: Builder, x: Converted, dim: Axis, index: Var, source: Converted) -> Var:
    return scatter(b, x, dim, *_spread(b, index, dim, source))


@aten("index_fill")
def index_fill(b: Builder, x: Converted, dim: Axis, index: Var, value: Converted) -> Var:
    return index_put(b, x, [*[None] * dim, c.flat(b, index)], value)


@aten("index_put _unsafe_index_put")
def index_put(
    b: Builder, x: Converted, indices: list[Var | None], values: Converted, accumulate: bool = False
) -> Var:
    *whole, mask = indices
    is_masked = mask is not None and mask.dtype == np.bool_ and all(at is None for at in whole)
    if mask is not None and is_masked and set(values.shape or ()) <= {1} and not accumulate:
        # One value under a mask needs no sizes from data.
        behind = range(rank_of(mask), rank_of(x) - len(whole))
        return c.where(b, c.unsqueeze(b, mask, behind), c.reshape(b, values, []), x)
    if accumulate:
        x, values = c.widened(x), c.widened(values)
    chosen = Selection.of(b, x, indices)
    x, coordinates = c.permute(b, x, chosen.order), chosen.coordinates(b)
    made, rest = c.shape(b, coordinates)[:-1], c.shape(b, x)[len(chosen.axes) :]
    extra = rank_of(values) - len(made) - len(rest)
    values = c.unsqueeze(b, c.squeeze(b, values, range(extra)), range(-extra))
    values = c.moved(b, values, [chosen.place + at for at in range(len(made))], range(len(made)))
    values = b.Expand(values, made + rest)
    # repeats.py replaces a sum whose indices may repeat.
    y = b.ScatterND(x, coordinates, values, reduction="add" if accumulate else None)
    return c.permute(b, y, c.inverse_order(chosen.order))


@aten("_unsafe_masked_index_put_accumulate")
def masked_index_put(
    b: Builder, x: Converted, mask: Var, indices: list[Var | None], values: Converted
) -> Var:
    return index_put(b, x, indexing.clamped(b, x, indices), c.where(b, mask, values, 0), True)


@aten("put")
def put(b: Builder, x: Converted, index: Var, source: Converted, accumulate: bool = False) -> Var:
    y = index_put(b, c.flat(b, x), [c.flat(b, index)], c.flat(b, source), accumulate)
    return c.reshape(b, y, c.shape(b, x))


@aten("slice_scatter")
def slice_scatter(
    b: Builder,
    x: Converted,
    src: Converted,
    dim: Axis = 0,
    start: Size = None,
    end: Size = None,
    step: Size = 1,
) -> Var:
    if isinstance(step, Var) or step != 1:
        places = indexing.slice_(b, c.count_to(b, c.size(b, x, dim)), 0, start, end, step)
        return index_copy(b, x, dim, places, src)
    return _spliced(b, x, src, dim, 0 if start is None else start)


@aten("select_scatter")
def select_scatter(b: Builder, x: Converted, src: Converted, dim: Axis, index: Size) -> Var:
    return _spliced(b, x, b.Unsqueeze(src, [dim]), dim, index)


def _spliced(b: Builder, x: Var, part: Var, axis: int, start: Any) -> Var:
    before = sliced(b, x, axis, 0, start)
    after = sliced(b, x, axis, c.size(b, before, axis) + c.size(b, part, axis))
    return b.Concat(before, part, after, axis=axis)


def written_through(b: Builder, x: Var, take_view: Callable[[Var], Var], values: Var) -> Var:
    """`x` with `values` in a view of it. The same view of the elements' numbers says where."""
    sizes = c.shape(b, x)
    places = take_view(c.reshape(b, c.count_to(b, c.product(sizes)), sizes))
    return c.reshape(
        b, b.ScatterElements(c.flat(b, x), c.flat(b, places), c.flat(b, values)), sizes
    )


@aten("diagonal_scatter")
def diagonal_scatter(
    b: Builder, x: Converted, src: Converted, offset: int = 0, dim1: Axis = 0, dim2: Axis = 1
) -> Var:
    return written_through(b, x, lambda y: indexing.diagonal(b, y, offset, dim1, dim2), src)


@aten("fill_diagonal")
def fill_diagonal(b: Builder, x: Converted, fill_value: Converted, wrap: bool = False) -> Var:
    require(x.rank == 2 and not wrap, "it is supported only on a matrix, without `wrap`.")
    return c.where(b, b.Equal(c.positions(b, x, 0), c.positions(b, x, 1)), fill_value, x)


@aten("as_strided_scatter")
def as_strided_scatter(
    b: Builder,
    x: Converted,
    src: Converted,
    size: list[Size],
    stride: list[Size],
    call: AtenCall,
    storage_offset: Size = None,
) -> Var:
    view = partial(indexing.as_strided, b, size=size, stride=stride, call=call)
    return written_through(b, x, lambda y: view(y, storage_offset=storage_offset), src)


# These keep the elements in their order.
_RESHAPES = [
    "_unsafe_view",
    "alias",
    "contiguous",
    "detach",
    "dropout",
    "flatten",
    "lift_fresh",
    "reshape",
    "squeeze",
    "to",
    "unflatten",
    "unsqueeze",
    "view",
]


@TABLE("graphrun.write_back")
def write_back(
    b: Converter, values: Var, *inputs: Var, view: SourceNode, input: int, output: int
) -> Var:
    """The new value of a tensor, once `values` have been written to this view of it."""
    base, call, name = inputs[input], view.attributes["call"], view.op.removeprefix("aten.")
    is_real = isinstance(values, Var) and isinstance(base, Var) and values.dtype == base.dtype
    require(is_real, "it writes to a view of a complex tensor, or of another dtype.")
    if name in _RESHAPES:
        return values if base.shape == values.shape else c.reshape(b, values, c.shape(b, base))
    if name in ("slice", "select"):
        op, arguments = f"aten.{name}_scatter", {**call.arguments, "src": Input(len(inputs))}
        call = replace(call, arguments=arguments, output_types=(TensorType(base.dtype),))
        return b.apply(replace(view, op=op, attributes={"call": call}), *inputs, values)[0]

    def take_view(numbers: Var) -> Var:
        kinds = tuple(TensorType(c.INT64) for _ in call.output_types)
        node = replace(view, attributes={"call": replace(call, output_types=kinds)})
        return b.apply(node, *inputs[:input], numbers, *inputs[input + 1 :])[output]

    return written_through(b, base, take_view, values)
