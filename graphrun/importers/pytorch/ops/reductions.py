"""Sums, extremes, moments and norms over axes, and their running forms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphrun.importers import control
from graphrun.importers.converter import rank_of
from graphrun.importers.pytorch.calls import leaves
from graphrun.importers.pytorch.ops import arithmetic
from graphrun.importers.pytorch.ops import common as c
from graphrun.importers.pytorch.ops.logic import isnan
from graphrun.importers.pytorch.ops.table import (
    Axes,
    Axis,
    Number,
    Numeric,
    Precise,
    Size,
    aten,
)
from graphrun.importers.slicing import checked_count, int64
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import DType
from graphrun.ops.portable import sliced


@aten("sum")
def sum_(b: Builder, x: Precise, dtype: DType, dim: Axes = (), keepdim: bool = False) -> Var:
    return c.total(b, x, dim, keepdim)


@aten("mean")
def mean(b: Builder, x: Precise, dtype: DType, dim: Axes = (), keepdim: bool = False) -> Var:
    return c.mean(b, x, dim, keepdim)


@aten("prod")
def prod(b: Builder, x: Precise, dtype: DType, dim: Axes = (), keepdim: bool = False) -> Var:
    return c.reduce(b, "ReduceProd", x, dim, keepdim)


@aten("nansum")
def nansum(b: Builder, x: Var, dtype: DType, dim: Axes = (), keepdim: bool = False) -> Var:
    return c.total(b, c.where(b, isnan(b, x), 0, x).astype(c.precise(dtype)), dim, keepdim)


@aten("nanmean")
def nanmean(b: Builder, x: Precise, dtype: DType, dim: Axes = (), keepdim: bool = False) -> Var:
    count = c.total(b, (~b.IsNaN(x)).astype(c.dtype_of(x)), dim, keepdim)
    return nansum(b, x, dtype, dim, keepdim) / count


@aten("sum_to_size")
def sum_to_size(b: Builder, x: Precise, size: list[Size]) -> Var:
    extra = rank_of(x) - len(size)
    ones = [extra + at for at, n in enumerate(size) if isinstance(n, int) and n == 1]
    return c.total(b, c.total(b, x, ones, keep=True), range(extra))


@aten("count_nonzero")
def count_nonzero(b: Builder, x: Var, dim: Axes = ()) -> Var:
    return c.total(b, int64(c.truth(x)), dim)


def _count(b: Builder, flags: Var, dim: Any, keepdim: bool) -> Var:
    """For `any` and `all`, an empty list is no axes."""
    axes = range(rank_of(flags)) if dim is None else list(leaves(dim))
    return c.total(b, flags.astype(np.int32), axes if flags.rank else [], keepdim)


@aten("any _is_any_true")
def any_(b: Builder, x: Var, dim: list[int] | None = None, keepdim: bool = False) -> Var:
    return _count(b, c.truth(x), dim, keepdim) > 0


@aten("all _is_all_true")
def all_(b: Builder, x: Var, dim: list[int] | None = None, keepdim: bool = False) -> Var:
    return b.Equal(_count(b, ~c.truth(x), dim, keepdim), 0)


def _with_nan(b: Builder, op: str, x: Var, axes: Sequence[int], keep: bool) -> Var:
    """onnxruntime's extremes skip some NaNs. The sum of magnitudes skips none, and is larger."""
    y = c.reduce(b, op, x, axes, keep)
    return b.Min(y, c.reduce(b, "ReduceL1", x, axes, keep)) if c.is_float(x) else y


@aten("amax")
def amax(b: Builder, x: Numeric, dim: Axes = (), keepdim: bool = False) -> Var:
    return _with_nan(b, "ReduceMax", x, dim, keepdim)


@aten("amin")
def amin(b: Builder, x: Numeric, dim: Axes = (), keepdim: bool = False) -> Var:
    return _with_nan(b, "ReduceMin", x, dim, keepdim)


@aten("aminmax")
def aminmax(b: Builder, x: Numeric, dim: Axes = (), keepdim: bool = False) -> tuple[Var, Var]:
    return amin(b, x, dim, keepdim), amax(b, x, dim, keepdim)


def extreme_index(b: Builder, op: str, x: Var, axis: int, keep: bool) -> Var:
    """ArgMax or ArgMin, where the first NaN wins, even over an infinity. onnxruntime skips it."""
    if c.is_float(x):
        marks = b.Where(b.IsNaN(x), c.tensor(b, 1 if op == "ArgMax" else -1, x.dtype), 0)
        x = b.Where(c.truth(c.total(b, marks, [axis], keep=True)), marks, x)
    return b.emit(op, x, axis=axis, keepdims=keep)


def _add_extreme(name: str, op: str) -> None:
    @aten(f"arg{name}")
    def place(b: Builder, x: Var, dim: Axis | None = None, keepdim: bool = False) -> Var:
        x = c.widened(x) if dim is not None else c.flat(b, c.widened(x))
        return extreme_index(b, f"Arg{op}", x, dim or 0, keepdim)

    @aten(name)
    def extreme(
        b: Builder,
        x: Numeric,
        other: Numeric | None = None,
        dim: int | None = None,
        keepdim: bool = False,
    ) -> Any:
        if other is not None:
            return b.emit(op, x, other)
        if dim is None:
            return _with_nan(b, f"Reduce{op}", x, range(rank_of(x)), False)
        x, axis = x if x.rank else c.flat(b, x), c.axis_of(x, dim)
        return _with_nan(b, f"Reduce{op}", x, [axis], keepdim), place(b, x, axis, keepdim)

    @aten(f"cum{name}")
    def running(b: Builder, x: Precise, dim: Axis) -> tuple[Var, Var]:
        def combine(early: Sequence[Var], late: Sequence[Var]) -> list[Var]:
            wins = late[0] >= early[0] if name == "max" else late[0] <= early[0]
            wins = wins | isnan(b, late[0])
            return [b.Where(wins, *pair) for pair in zip(late, early, strict=True)]

        values, places = scan(b, [x, c.like(b, c.positions(b, x, dim), x)], dim, combine)
        return values, places


_add_extreme("max", "Max")
_add_extreme("min", "Min")


def scan(
    b: Builder,
    values: Sequence[Var],
    axis: int,
    combine: Callable[[Sequence[Var], Sequence[Var]], Sequence[Var]],
) -> Sequence[Var]:
    """Running results of an associative `combine(earlier, later)`, in log2(length) rounds."""
    length = c.size(b, values[0], axis)

    def one_round(gap: Any, *current: Var) -> list[Any]:
        early = [sliced(b, x, axis, 0, -gap) for x in current]
        late = combine(early, [sliced(b, x, axis, gap) for x in current])
        parts = zip(current, late, strict=True)
        return [2 * gap, *(b.Concat(sliced(b, x, axis, 0, gap), y, axis=axis) for x, y in parts)]

    if isinstance(length, Var):
        start = [b.constant(1), *values]
        return control.while_loop(b, lambda gap, *_: gap < length, one_round, start)[1:]
    gap = 1
    while gap < length:
        gap, *values = one_round(gap, *values)
    return values


@aten("cumsum")
def cumsum(b: Builder, x: Precise, dim: Axis, dtype: DType) -> Var:
    return b.CumSum(x, dim)


@aten("cumprod")
def cumprod(b: Builder, x: Precise, dim: Axis, dtype: DType) -> Var:
    return scan(b, [x], dim, lambda early, late: [early[0] * late[0]])[0]


@aten("logcumsumexp")
def logcumsumexp(b: Builder, x: Precise, dim: Axis) -> Var:
    return scan(b, [x], dim, lambda early, late: [arithmetic.logaddexp(b, *early, *late)])[0]


@aten("logsumexp special_logsumexp")
def logsumexp(b: Builder, x: Precise, dim: Axes, keepdim: bool = False) -> Var:
    top = c.reduce(b, "ReduceMax", x, dim, keep=True)
    top = b.Where(b.IsInf(top), 0, top)
    y = b.Log(c.total(b, b.Exp(x - top), dim, keep=True)) + top
    return y if keepdim else c.squeeze(b, y, dim)


def moments(
    b: Builder, x: Var, axes: Sequence[int], keep: bool = True, correction: float = 0
) -> tuple[Var, Var]:
    """The variance and the mean."""
    middle = c.mean(b, x, axes, keep=True)
    squares = (centered := x - middle) * centered
    middle = middle if keep else c.squeeze(b, middle, axes)
    if not correction:
        return c.mean(b, squares, axes, keep), middle
    count = c.tensor(b, c.product(c.size(b, x, axis) for axis in axes), x.dtype)
    return c.total(b, squares, axes, keep) / b.Max(count - correction, 0), middle


def _add_spread(names: str, is_root: bool) -> None:
    @aten(names)
    def spread(
        b: Builder,
        x: Precise,
        dim: Axes = (),
        unbiased: bool = True,
        correction: float | None = None,
        keepdim: bool = False,
    ) -> tuple[Var, Var]:
        variance, middle = moments(
            b, x, dim, keepdim, unbiased if correction is None else correction
        )
        return b.Sqrt(variance) if is_root else variance, middle


_add_spread("var var_mean", is_root=False)
_add_spread("std std_mean", is_root=True)


def p_norm(b: Builder, x: Var, p: float, axes: Sequence[int], keep: bool = False) -> Var:
    if p == 2 and x.rank:
        return c.reduce(b, "ReduceL2", x, axes, keep)
    if p == math.inf:  # The largest of nothing is 0 here.
        return b.Relu(_with_nan(b, "ReduceMax", abs(x), axes, keep))
    if p == -math.inf:
        return _with_nan(b, "ReduceMin", abs(x), axes, keep)
    if p in (0, 1):
        return c.total(b, abs(x) if p else c.truth(x).astype(c.dtype_of(x)), axes, keep)
    return c.total(b, abs(x) ** p, axes, keep) ** (1 / p)


@aten("linalg_vector_norm")
def vector_norm(
    b: Builder, x: Precise, dtype: DType, ord: float = 2, dim: Axes = (), keepdim: bool = False
) -> Var:
    return p_norm(b, x, ord, dim, keepdim)


@aten("norm frobenius_norm")
def norm(
    b: Builder, x: Precise, dtype: DType, p: float | None = 2, dim: Axes = (), keepdim: bool = False
) -> Var:
    return p_norm(b, x, 2 if p is None else p, dim, keepdim)


@aten("dist")
def dist(b: Builder, x: Precise, other: Precise, p: float = 2) -> Var:
    return p_norm(b, c.flat(b, x - other), p, [0])


@aten("renorm")
def renorm(b: Builder, x: Precise, p: float, dim: Axis, maxnorm: float) -> Var:
    norms = p_norm(b, x, p, [axis for axis in range(rank_of(x)) if axis != dim], keep=True)
    return x * b.Where(norms > maxnorm, maxnorm / (norms + 1e-7), 1)


@aten("diff")
def diff(
    b: Builder,
    x: Numeric,
    dtype: DType,
    n: int = 1,
    dim: Axis = -1,
    prepend: Numeric | None = None,
    append: Numeric | None = None,
) -> Var:
    if n:
        x = b.Concat(*(part for part in (prepend, x, append) if part is not None), axis=dim)
    for _ in range(checked_count(n)):
        x = sliced(b, x, dim, 1) - sliced(b, x, dim, 0, -1)
        x = abs(x) if dtype == np.bool_ else x
    return x


def _trapezoids(b: Builder, y: Var, x: Var | None, dx: Any, dim: int) -> tuple[Var, int]:
    axis, rank = c.axis_of(y, dim), rank_of(y)
    heights = (sliced(b, y, axis, 1) + sliced(b, y, axis, 0, -1)) / 2
    if x is None:
        return arithmetic.times(b, heights, dx), axis
    x = c.along(b, x, axis, rank) if x.rank == 1 else x
    x = c.unsqueeze(b, x, range(rank - rank_of(x)))
    return heights * (sliced(b, x, axis, 1) - sliced(b, x, axis, 0, -1)), axis


@aten("trapezoid trapz")
def trapezoid(
    b: Builder, y: Precise, x: Precise | None = None, dx: Number = 1, dim: int = -1
) -> Var:
    areas, axis = _trapezoids(b, y, x, dx, dim)
    return c.total(b, areas, [axis])


@aten("cumulative_trapezoid")
def cumulative_trapezoid(
    b: Builder, y: Precise, x: Precise | None = None, dx: Number = 1, dim: int = -1
) -> Var:
    return b.CumSum(*_trapezoids(b, y, x, dx, dim))
