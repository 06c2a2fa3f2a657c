"""Sorting, order statistics, searching and counting."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from graphrun.importers import control
from graphrun.importers.converter import rank_of
from graphrun.importers.pytorch.ops import common as c
from graphrun.importers.pytorch.ops.logic import comparable, isnan
from graphrun.importers.pytorch.ops.table import (
    Axis,
    Converted,
    Precise,
    Size,
    aten,
)
from graphrun.importers.slicing import int64
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import DType
from graphrun.ops.portable import sliced


def order_of(b: Builder, x: Var, axis: int, descending: bool = False, count: Any = None) -> Var:
    """The indices that sort `x`. Equal elements keep their order, and NaN is the largest."""
    length = [c.size(b, x, axis)]
    wanted = length if count is None else [count]
    x = c.widened(x)
    if not c.is_float(x):
        return b.TopK(x, wanted, axis=axis, largest=descending)[1]
    # Runtimes do not agree on NaN. It is sorted as an infinity, and then moved past the others.
    is_nan = b.IsNaN(x)
    first = b.TopK(b.Where(is_nan, math.inf, x), length, axis=axis, largest=descending)[1]
    flags = b.GatherElements(is_nan.astype(np.int32), first, axis=axis)
    return b.GatherElements(
        first, b.TopK(flags, wanted, axis=axis, largest=descending)[1], axis=axis
    )


@aten("sort")
def sort(
    b: Builder, x: Var, stable: bool | None = False, dim: Axis = -1, descending: bool = False
) -> tuple[Var, Var]:
    order = order_of(b, x, dim, descending)
    return b.GatherElements(x, order, axis=dim), order


@aten("msort")
def msort(b: Builder, x: Var) -> Var:
    return sort(b, x, dim=0)[0] if x.rank else x


@aten("argsort")
def argsort(
    b: Builder, x: Var, stable: bool = False, dim: Axis = -1, descending: bool = False
) -> Var:
    return order_of(b, x, dim, descending)


@aten("topk")
def topk(
    b: Builder, x: Precise, k: Size, dim: Axis = -1, largest: bool = True, sorted: bool = True
) -> tuple[Var, Var]:
    return b.TopK(x, [k], axis=dim, largest=largest)


def _picked(b: Builder, x: Var, places: Var, axis: int, keep: bool) -> tuple[Var, Var]:
    """The values at indices that have a size of 1 on `axis`, and those indices."""
    values, axes = b.GatherElements(x, places, axis=axis), [] if keep else [axis]
    return c.squeeze(b, values, axes), c.squeeze(b, places, axes)


@aten("kthvalue")
def kthvalue(b: Builder, x: Var, k: Size, dim: Axis = -1, keepdim: bool = False) -> tuple[Var, Var]:
    return _picked(b, x, sliced(b, order_of(b, x, dim, count=k), dim, -1), dim, keepdim)


def _add_median(name: str, skips_nan: bool) -> None:
    @aten(name)
    def median(b: Builder, x: Var, dim: Axis | None = None, keepdim: bool = False) -> Any:
        x, axis = (c.flat(b, x), 0) if dim is None else (x, dim)
        length = c.size(b, x, axis)
        if isinstance(length, int) and not length:
            return math.nan
        numbers = c.total(b, int64(~isnan(b, x)), [axis], keep=True)
        middle = b.Max(numbers - 1, 0) / 2
        rank = middle if skips_nan else b.Where(numbers < length, numbers, middle)
        return _picked(b, x, b.GatherElements(order_of(b, x, axis), rank, axis=axis), axis, keepdim)


_add_median("median", skips_nan=False)
_add_median("nanmedian", skips_nan=True)


def _add_quantile(name: str, skips_nan: bool) -> None:
    @aten(name)
    def quantile(
        b: Builder,
        x: Converted,
        q: Converted,
        dim: Axis | None = None,
        keepdim: bool = False,
        interpolation: str = "linear",
    ) -> Var:
        axes = range(rank_of(x)) if dim is None else [dim]
        rows = c.flat(b, x) if dim is None else c.moved(b, x, [dim], [-1])
        rows, length = sort(b, rows, dim=-1)[0], c.size(b, rows, -1)
        numbers = c.total(b, int64(~b.IsNaN(rows)), [-1], keep=True)
        rank = c.flat(b, q) * b.Max(numbers - 1, 0).astype(c.dtype_of(x))
        rank = rank if skips_nan else b.Where(numbers < length, numbers.astype(c.dtype_of(x)), rank)
        rounding = {"lower": "Floor", "higher": "Ceil", "nearest": "Round"}.get(interpolation)
        y = b.GatherElements(rows, int64(b.emit(rounding or "Floor", rank)), axis=-1)
        if not rounding:
            gap = b.GatherElements(rows, int64(b.Ceil(rank)), axis=-1) - y
            y = y + gap * (rank - b.Floor(rank) if interpolation == "linear" else 0.5)
        y = c.unsqueeze(b, c.moved(b, y, [-1], [0]), [1 + axis for axis in axes if keepdim])
        return y if q.rank else b.Squeeze(y, [0])


_add_quantile("quantile", skips_nan=False)
_add_quantile("nanquantile", skips_nan=True)


@aten("searchsorted")
def searchsorted(
    b: Builder,
    sorted_sequence: Var,
    x: Any,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Var | None = None,
) -> Var:
    """A binary search, with all values in step."""
    bounds, x = map(c.widened, comparable(b, sorted_sequence, x))
    bounds = bounds if sorter is None else b.GatherElements(bounds, sorter, axis=-1)
    length, lookup = c.size(b, bounds, -1), b.Gather if bounds.rank == 1 else b.GatherElements

    def halve(step: Var, found: Var) -> list[Var]:
        trial = found + step
        bound = lookup(bounds, b.Min(trial, length) - 1, axis=-1)
        is_past = ~(bound > x if right or side == "right" else bound >= x)
        return [step / 2, b.Where(is_past & (trial <= length), trial, found)]

    found = c.full(b, b.Shape(x), 0, c.INT64)
    if isinstance(length, Var):
        top = int64(b.Pow(2.0, b.Ceil(b.Log(length.astype(np.float32) + 1) / math.log(2))))
        return control.while_loop(
            b, lambda step, _: step > 0, halve, [b.Min(length, 1) * top, found]
        )[1]
    for bit in reversed(range(length.bit_length())):
        _, found = halve(b.constant(1 << bit), found)
    return found


@aten("bucketize")
def bucketize(
    b: Builder, x: Any, boundaries: Var, out_int32: bool = False, right: bool = False
) -> Var:
    return searchsorted(b, boundaries, x, right=right)


@aten("bincount")
def bincount(
    b: Builder, x: Var, dtype: DType, weights: Converted | None = None, minlength: Size = 0
) -> Var:
    places = b.Concat(int64(x), [-1], axis=0)
    length = b.Max(b.ReduceMax(places, keepdims=0) + 1, minlength)
    weights = c.full(b, b.Shape(x), 1, dtype) if weights is None else weights
    return b.ScatterElements(c.full(b, [length], 0, dtype), int64(x), weights, reduction="add")


@aten("histc")
def histc(b: Builder, x: Precise, bins: int = 100, min: float = 0, max: float = 0) -> Var:
    x = c.flat(b, x)
    low, high = (c.tensor(b, bound, x.dtype) for bound in (min, max))
    if min == max:
        low, high = b.ReduceMin(x), b.ReduceMax(x)
        margin = b.Equal(low, high).astype(c.dtype_of(x))
        low, high = low - margin, high + margin
    is_inside = (x >= low) & (x <= high)
    places = b.Min(int64(b.Where(is_inside, (x - low) * bins / (high - low), 0)), bins - 1)
    counts = c.full(b, [bins], 0, x.dtype)
    return b.ScatterElements(counts, places, is_inside.astype(c.dtype_of(x)), reduction="add")


@aten("_unique _unique2")
def unique(
    b: Builder,
    x: Var,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
) -> tuple[Var, Var, Var]:
    values, _, inverse, counts = b.Unique(c.widened(x), sorted=1, outputs=4)
    inverse = c.reshape(b, inverse, c.shape(b, x))
    nothing = b.constant([], np.int64)
    return values, inverse if return_inverse else nothing, counts if return_counts else nothing


@aten("unique_dim")
def unique_dim(
    b: Builder,
    x: Var,
    dim: Axis,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
) -> tuple[Var, Var, Var]:
    values, _, inverse, counts = b.Unique(c.widened(x), axis=dim, sorted=1, outputs=4)
    return values, inverse, counts


@aten("unique_consecutive")
def unique_consecutive(
    b: Builder,
    x: Var,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> tuple[Var, Any, Any]:
    rows, axis = (c.flat(b, x), 0) if dim is None else (x, c.axis_of(x, dim))
    length, wide = c.size(b, rows, axis), c.widened(rows)
    differs = int64(~b.Equal(sliced(b, wide, axis, 1), sliced(b, wide, axis, 0, -1)))
    differs = c.total(b, differs, [at for at in range(rank_of(rows)) if at != axis]) > 0
    is_first = sliced(b, b.Concat(np.ones(1, bool), differs, axis=0), 0, 0, length)
    starts, inverse = b.Gather(b.NonZero(is_first), 0), b.CumSum(int64(is_first), 0) - 1
    counts = sliced(b, b.Concat(starts, [length], axis=0), 0, 1) - starts
    inverse = c.reshape(b, inverse, c.shape(b, x)) if dim is None else inverse
    values = b.Gather(rows, starts, axis=axis)
    return values, inverse if return_inverse else None, counts if return_counts else None
