"""Ops that pick elements by their positions, and ranges of those."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphrun.compiler.lowering.arrays import (
    Array,
    apply,
    constant,
    empty,
    layout_of,
    stacked,
)
from graphrun.compiler.lowering.guards import is_fixed, typical
from graphrun.compiler.lowering.launches import FEW_ROWS, launch, needs
from graphrun.compiler.lowering.narrow import narrow_table
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.compiler.lowering.strides import Ints, merged
from graphrun.compiler.program.weights import SMALL
from graphrun.ir.sizes import all_surely_equal, maximum, minimum, surely_equal
from graphrun.kernels import formulas, indexing
from graphrun.kernels.formulas import with_options
from graphrun.kernels.indexing import (
    gather_along_axis,
    gather_columns,
    gather_rows,
)
from graphrun.ops.common import along, normal_axis, with_size
from graphrun.ops.constant import range_shape


@rule("Gather")
def gather(x: Array, indices: Array, *, axis: int) -> Array:
    axis = normal_axis(axis, x.ndim)
    needs(x.size and indices.size)
    if indices.is_known and indices.size == 1:
        index = indices.elements.item()
        needs(-x.shape[axis] <= index < x.shape[axis], "its index is out of range")
        taken = x[along(axis, index)]
    else:
        table = narrow_table(x) if axis == 0 else x
        taken = take(table, indices.reshape(-1).contiguous(), axis, may_trap=True)
        if table.dtype != x.dtype:
            widen = with_options(formulas.cast, 1, dtype=x.dtype, half=table.dtype)
            taken = apply(widen, taken.bits, dtype=x.dtype)
    return taken.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


@rule("GatherElements")
def gather_elements(x: Array, indices: Array, *, axis: int) -> Array:
    axis, shape = normal_axis(axis, x.ndim), indices.shape
    needs(x.size and indices.size and indices.ndim == x.ndim)
    needs(all(size <= x.shape[at] or at == axis for at, size in enumerate(shape)))
    out, starts = empty(shape, x.dtype), x.view(shape, with_size(x.strides, axis, 0))
    matrices = [array[None].bits for array in (out, indices, starts)]
    width = minimum(shape[-1], 4096)
    block, arguments = (4096 // width, width), (x.shape[axis], x.strides[axis])
    launch(gather_along_axis, matrices, *arguments, block=block, cycles=3 * out.size, may_trap=True)
    return out


@rule("GatherND")
def gather_slices(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    shape = _shape_of_slices(x, indices, batch_dims)
    if not indices.size:
        return empty(shape, x.dtype)
    return take(*_as_rows(x, indices, batch_dims), 0, may_trap=True).reshape(shape)


@rule("ScatterND")
def scatter_slices(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    needs(reduction == "none", "its kernel has no reduction")
    needs(updates.shape == _shape_of_slices(x, indices, 0))
    if not indices.size:
        return x
    rows, places = _as_rows(x, indices, 0)
    out, (count, width) = empty(rows.shape, x.dtype), rows.shape
    out[...] = rows
    # One task takes all rows, so that of two updates to one place, the later wins.
    launch(
        indexing.scatter_rows,
        [out.bits, updates.reshape(places.size, width).bits],
        places,
        count,
        size=(places.size, width),
        block=(places.size, 1024),
        cycles=updates.size + 4 * places.size,
        may_trap=True,
    )
    return out.reshape(x.shape)


def _shape_of_slices(x: Array, indices: Array, batch_dims: int) -> Ints:
    needs(0 <= batch_dims < min(x.ndim, indices.ndim))
    needs(x.shape[:batch_dims] == indices.shape[:batch_dims])
    needs(0 < (depth := int(indices.shape[-1])) <= x.ndim - batch_dims)
    return indices.shape[:-1] + x.shape[batch_dims + depth :]


def _as_rows(x: Array, indices: Array, batch_dims: int) -> tuple[Array, Array]:
    """`x` with a row for each slice, and the numbers of the rows that `indices` name."""
    needs(x.size, "its input is empty")
    batch, depth = math.prod(x.shape[:batch_dims]), int(indices.shape[-1])
    coordinates, places = indices.reshape(batch, -1, depth), counting(batch)[:, None]
    sizes = x.shape[batch_dims : batch_dims + depth]
    for at, size in enumerate(sizes):
        places = apply(indexing.flat_index, places, coordinates[..., at], constant(size, np.int64))
    return x.reshape(batch * math.prod(sizes), -1), places.reshape(-1).contiguous()


def take(x: Array, indices: Array, axis: int, *, may_trap: bool = False) -> Array:
    kernels, arguments = (gather_rows, gather_columns), (indices, x.shape[axis])
    taken = along_axis(x.bits, axis, indices.size, kernels, *arguments, may_trap=may_trap)
    return taken.bits_as(x.dtype)


def along_axis(
    x: Array,
    axis: int,
    size: int,
    kernels: tuple[Callable[..., None], ...],
    *arguments: Any,
    **options: Any,
) -> Array:
    """Launch the first kernel with `axis` as the rows or, if it is the fastest, the second."""
    order = layout_of(x.shape, [x])
    out = empty(with_size(x.shape, axis, size), x.dtype, order)
    others = [each for each in order or range(x.ndim) if each != axis]
    axes = merged(x.shape, [out.strides, x.strides], others) or [(1, (1, 1))]
    own = size, (out.strides[axis], x.strides[axis])
    by_rows = surely_equal(axes[-1][1][0], 1) and typical(axes[-1][0]) > 1
    matrices = stacked([out, x], [*axes[:-1], own, axes[-1]] if by_rows else [*axes, own])
    # The input's own length along the axis, which tells the kernel whether it has several rows.
    source = matrices[1]
    matrices[1] = source.view(with_size(source.shape, source.ndim - 1 - by_rows, 2), source.strides)
    width = minimum(matrices[0].shape[-1], 8192)
    cycles = out.size // 2 if by_rows else 3 * out.size
    launch(
        kernels[not by_rows],
        matrices,
        *arguments,
        block=(8192 // width, width),
        cycles=cycles,
        **options,
    )
    return out


def counting(count: int) -> Array:
    """0, 1, 2 and so on, as int64."""
    if is_fixed(count) and count <= SMALL:
        return constant(np.arange(count), np.int64)
    out = empty((count,), np.dtype(np.int64))
    launch(indexing.count, [out[None]], block=(1, 8192), cycles=count, only_writes_output=True)
    return out


@rule("Range")
def arange(start: Array, limit: Array, delta: Array, **_: Any) -> Array:
    needs(start.size == limit.size == delta.size == 1)
    needs(start.dtype.kind == "i", "the length of a range of floats depends on their rounding")
    bounds = [each.elements for each in (start, limit, delta)]
    first, step = bounds[0].item(), int(bounds[2].item())
    needs(step)
    places = counting(*range_shape(*bounds))
    if start.dtype == places.dtype and all_surely_equal((first, step), (0, 1)):
        return places
    return apply(
        formulas.range_element, places, start.reshape(()), delta.reshape(()), dtype=start.dtype
    )


@rule("Trilu")
def trilu(x: Array, k: Array | None = None, *, upper: int) -> Array:
    needs(x.ndim >= 2 and (k is None or k.size == 1))
    if not x.size:
        return x
    rows, columns = map(counting, x.shape[-2:])
    diagonal = constant(0, np.int64) if k is None else k.reshape(())
    formula = with_options(formulas.trilu, 4, upper=bool(upper))
    return apply(formula, x.bits, rows[:, None], columns, diagonal).bits_as(x.dtype)


@rule("ReverseSequence")
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int, time_axis: int) -> Array:
    needs({batch_axis, time_axis} == {0, 1} and x.ndim >= 2)
    samples = x.moveaxis(batch_axis, 0)
    needs(lengths.shape == samples.shape[:1])
    times = apply(formulas.reversed_index, counting(samples.shape[1]), lengths[:, None])
    spread = times[(..., *[None] * (x.ndim - 2))].broadcast_to(samples.shape)
    return gather_elements(samples, spread, axis=1).moveaxis(0, batch_axis)


@rule("CumSum")
def cumulative_sum(x: Array, axis: Array, *, exclusive: int, reverse: int) -> Array:
    needs(x.size and axis.size == 1)
    out, last = empty(x.shape, x.dtype), normal_axis(axis.value.item(), x.ndim)
    length = x.shape[last]
    pair = [each.moveaxis(last, 0)[:: -1 if reverse else 1] for each in (out, x)]
    if last < x.ndim - 1 and typical(x.shape[-1]) >= FEW_ROWS:
        kernel, place, block = indexing.cumsum_of_rows, -2, (length, 1024)
    else:
        kernel, place, block = indexing.cumsum, -1, (maximum(1, 4096 // length), length)
    matrices = [each.moveaxis(0, place)[None] for each in pair]
    launch(kernel, matrices, block=block, cycles=4 * x.size, exclusive=bool(exclusive))
    return out
