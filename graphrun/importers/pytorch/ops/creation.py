"""New tensors: constants, ranges, windows and noise."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from graphrun.errors import require
from graphrun.importers.converter import rank_of
from graphrun.importers.pytorch.ops import common as c
from graphrun.importers.pytorch.ops.table import (
    Converted,
    Number,
    Size,
    aten,
)
from graphrun.importers.slicing import int64
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import FLOATS, DType


@aten("full")
def full(b: Builder, size: list[Size], fill_value: Number, dtype: DType) -> Var:
    return c.full(b, size, fill_value, dtype)


@aten("new_full")
def new_full(b: Builder, x: Any, size: list[Size], fill_value: Number, dtype: DType) -> Var:
    return c.full(b, size, fill_value, dtype)


@aten("full_like")
def full_like(b: Builder, x: Var, fill_value: Number, dtype: DType) -> Var:
    return c.full(b, b.Shape(x), fill_value, dtype)


@aten("fill")
def fill(b: Builder, x: Var, value: Number, dtype: DType) -> Var:
    return c.full(b, b.Shape(x), value, dtype)


@aten("scalar_tensor")
def scalar_tensor(b: Builder, x: Converted, dtype: DType) -> Var:
    return x


@aten("copy")
def copy(b: Builder, x: Var, src: Converted) -> Var:
    return c.like(b, c.squeeze(b, src, range(rank_of(src) - rank_of(x))), x)


def _add_source(name: str, make: Callable[[Builder, Var, DType], Var], others: str = "") -> None:
    """`make(b, shape, dtype)` serves the op and its form that takes a tensor's shape."""

    @aten(name)
    def sized(b: Builder, size: list[Size], dtype: DType) -> Var:
        return make(b, b.Identity(size), dtype)

    @aten(f"{name}_like {others}")
    def shaped_like(b: Builder, x: Var, dtype: DType) -> Var:
        return make(b, b.Shape(x), dtype)

    @aten(f"new_{name}" * (not name.startswith("rand")))
    def new(b: Builder, x: Any, size: list[Size], dtype: DType) -> Var:
        return sized(b, size, dtype)


def _noise(op: str, b: Builder, sizes: Var, dtype: DType) -> Var:
    return b.emit(op, c.full(b, sizes, 0, c.precise(dtype)))


_add_source("ones", lambda b, sizes, dtype: c.full(b, sizes, 1, dtype))
_add_source("zeros", lambda b, sizes, dtype: c.full(b, sizes, 0, dtype), "zero")
_add_source("empty", lambda b, sizes, dtype: c.full(b, sizes, 0, dtype))
_add_source("rand", partial(_noise, "RandomUniformLike"))
_add_source("randn", partial(_noise, "RandomNormalLike"))


@aten("empty_strided empty_permuted")
def empty_strided(
    b: Builder, size: list[Size], dtype: DType, stride: Any = None, physical_layout: Any = None
) -> Var:
    return c.full(b, size, 0, dtype)


@aten("arange")
def arange(b: Builder, end: Number, dtype: DType, start: Number = 0, step: Number = 1) -> Var:
    """PyTorch counts the elements in float64, and multiplies rather than adds."""
    bounds = (start, end, step)
    if c.promoted(*bounds) not in FLOATS or dtype == np.int64:
        return b.Range(*(c.tensor(b, x, c.INT64) for x in bounds))
    start, end, step = (c.tensor(b, x, np.dtype(np.float64)) for x in bounds)
    return start + c.count_to(b, int64(b.Ceil((end - start) / step))).astype(np.float64) * step


@aten("linspace")
def linspace(b: Builder, start: Any, end: Any, steps: int, dtype: DType) -> Var:
    """The second half is counted back from the end."""
    work = c.precise(dtype) if dtype in FLOATS else np.dtype(np.float64)
    first, last = (c.tensor(b, x, work, dtype) for x in (start, end))
    at = c.count_to(b, steps).astype(work)
    step = (last - first) / max(steps - 1, 1)
    # As a fused multiply-add, which rounds once.
    first, last, step, at = (x.astype(np.float64) for x in (first, last, step, at))
    return b.Where(at < max(steps // 2, 1), first + step * at, last - step * (steps - 1 - at))


@aten("logspace")
def logspace(b: Builder, start: Any, end: Any, steps: int, dtype: DType, base: float = 10.0) -> Var:
    require(dtype in FLOATS, "its dtype must be a float.")
    return float(base) ** linspace(b, start, end, steps, np.dtype(np.float64))


@aten("eye")
def eye(b: Builder, n: Size, dtype: DType, m: Size = None) -> Var:
    columns = c.count_to(b, n if m is None else m)
    return b.Equal(b.Unsqueeze(c.count_to(b, n), [1]), columns).astype(dtype)


def _add_triangle(name: str) -> None:
    @aten(name)
    def triangle(b: Builder, x: Var, diagonal: Size = 0) -> Var:
        y = x if x.dtype == np.bool_ or c.is_float(x) else int64(x)
        return b.Trilu(y, diagonal, upper=name == "triu")

    @aten(f"{name}_indices")
    def indices(b: Builder, row: int, col: int, dtype: DType, offset: int = 0) -> Var:
        return b.NonZero(triangle(b, c.full(b, [row, col], True, None), offset))


_add_triangle("triu")
_add_triangle("tril")


def _add_window(name: str, formula: Callable[[Builder, Var], Var]) -> None:
    @aten(f"{name}_window")
    def window(b: Builder, window_length: int, dtype: DType, periodic: bool = True) -> Var:
        if window_length == 1:
            return b.constant([1.0])
        at = c.count_to(b, window_length).astype(np.float64)
        return formula(b, at * (2 * math.pi / (window_length - 1 + periodic or 1)))


_add_window("hann", lambda b, x: 0.5 - 0.5 * b.Cos(x))
_add_window("hamming", lambda b, x: 0.54 - 0.46 * b.Cos(x))
_add_window("blackman", lambda b, x: 0.42 - 0.5 * b.Cos(x) + 0.08 * b.Cos(2 * x))
_add_window("bartlett", lambda b, x: 1 - abs(x / math.pi - 1))


@aten("one_hot")
def one_hot(b: Builder, x: Var, num_classes: Size = -1) -> Var:
    if isinstance(num_classes, int) and num_classes < 0:
        num_classes = b.ReduceMax(x, keepdims=0) + 1
    return b.Equal(b.Unsqueeze(x, [-1]), c.count_to(b, num_classes))
