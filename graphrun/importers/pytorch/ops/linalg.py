"""Determinants, inverses and linear systems. ONNX has no such ops, so they are float64 loops."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from graphrun.errors import require
from graphrun.importers.converter import Converter, rank_of
from graphrun.importers.pytorch.assertions import ASSERTION_PREFIX
from graphrun.importers.pytorch.calls import AtenCall
from graphrun.importers.pytorch.ops import common as c
from graphrun.importers.pytorch.ops.control import checked
from graphrun.importers.pytorch.ops.creation import eye
from graphrun.importers.pytorch.ops.indexing import linalg_diagonal
from graphrun.importers.pytorch.ops.reductions import p_norm
from graphrun.importers.pytorch.ops.table import (
    Axes,
    Precise,
    aten,
)
from graphrun.importers.slicing import int64
from graphrun.importers.source import SourceNode
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import DType
from graphrun.ops.portable import sliced, swapped

_WIDE = np.dtype(np.float64)
# A difference below this share of its terms is float64's rounding, and far below float32's.
_CANCELLED = 1e-12
_INVERTIBLE, _POSITIVE = "the matrix is not singular", "the matrix is positive-definite"


def _outer(b: Builder, column: Var, row: Var) -> Var:
    return b.Unsqueeze(column, [-1]) * b.Unsqueeze(row, [-2])


def _identity_like(b: Builder, x: Var) -> Var:
    return c.like(b, eye(b, c.size(b, x, -1), c.dtype_of(x)), x)


def _first_true(b: Builder, flags: Var) -> Var:
    """LAPACK's `info`: the place of the first fault, counted from 1, or else 0."""
    front = [*c.shape(b, flags)[:-1], 1]
    flags = b.Concat(c.full(b, front, 0, c.FLOAT32), flags.astype(np.float32), axis=-1)
    return b.ArgMax(flags, axis=-1, keepdims=0)


def _first_zero_on_diagonal(b: Builder, x: Var) -> Var:
    return _first_true(b, b.Equal(linalg_diagonal(b, x, 0, -2, -1), 0))


def _or_error(b: Converter, y: Var, info: Var, claim: str = _INVERTIBLE) -> Var:
    """Give `y`, or fail the run if `info` reports a fault."""
    node = SourceNode("graphrun.assert", ASSERTION_PREFIX + claim, [], [], {"is_error_code": True})
    return checked(b, y, b.apply(node, info))


def _reported(
    b: Converter, results: tuple[Var, ...], call: AtenCall, claim: str = _INVERTIBLE
) -> tuple[Var, ...]:
    """`results` end in `info`. An op raises unless it returns that, as `linalg_inv_ex` does."""
    if len(call.output_types) == len(results) and not call.arguments.get("check_errors"):
        return results
    return tuple(_or_error(b, y, results[-1], claim) for y in results)


def _swapped_rows(b: Builder, rows: Var, first: Var, second: Var) -> Var:
    return b.Where(b.Equal(rows, first), second, b.Where(b.Equal(rows, second), first, rows))


def _rows(b: Builder, x: Var, order: Var) -> Var:
    order = b.Unsqueeze(order, [-1])
    return b.GatherElements(c.like(b, x, order), c.like(b, order, x), axis=-2)


@aten("_lu_with_info")
def lu_factor(b: Builder, x: Var, pivot: bool = True) -> tuple[Var, Var, Var]:
    """Gaussian elimination, with LAPACK's choice of pivots."""
    require(pivot, "it is supported only with pivoting.")
    *batch, height, width = c.shape(b, x)
    rows, columns, count = c.count_to(b, height), c.count_to(b, width), c.least(b, height, width)

    def eliminate(k: Var, a: Var, pivots: Var) -> list[Var]:
        best = b.ArgMax(b.Where(rows < k, -1, abs(b.Gather(a, k, axis=-1))), axis=-1)
        a = _rows(b, a, _swapped_rows(b, rows, k, best))
        column = b.Gather(a, k, axis=-1)
        top = b.Gather(column, [k], axis=-1)
        factors = b.Where(rows > k, column / b.Where(b.Equal(top, 0), 1, top), 0)
        rest = a - _outer(b, factors, b.Where(columns > k, b.Gather(a, k, axis=-2), 0))
        # Or the rounding would leave a singular matrix with a tiny pivot.
        a = rest if x.dtype == _WIDE else b.Where(abs(rest) < _CANCELLED * abs(a), 0, rest)
        a = b.Where(b.Unsqueeze(rows > k, [1]) & b.Equal(columns, k), b.Unsqueeze(factors, [-1]), a)
        return [a, b.Where(b.Equal(c.count_to(b, count), k), best + 1, pivots)]

    start = [x.astype(_WIDE), c.full(b, [*batch, count], 0, c.INT64)]
    factored, pivots = c.for_loop(b, count, eliminate, start)
    return factored, pivots, _first_zero_on_diagonal(b, factored)


@aten("linalg_lu_factor linalg_lu_factor_ex")
def linalg_lu_factor(b: Converter, x: Var, call: AtenCall, pivot: bool = True) -> tuple[Var, ...]:
    return _reported(b, lu_factor(b, x, pivot), call)


def _permutation(b: Builder, pivots: Var, height: Any) -> Var:
    """The matrix P, for which A = P L U."""
    rows = c.count_to(b, height)

    def swap(k: Var, order: Var) -> list[Var]:
        other = int64(b.Gather(pivots, [k], axis=-1)) - 1
        return [b.GatherElements(order, _swapped_rows(b, rows, k, other), axis=-1)]

    start = b.Expand(rows, [*c.shape(b, pivots)[:-1], 1])
    (order,) = c.for_loop(b, c.size(b, pivots, -1), swap, [start])
    return b.Equal(b.Unsqueeze(rows, [1]), b.Unsqueeze(order, [-2])).astype(_WIDE)


@aten("lu_unpack")
def lu_unpack(
    b: Builder, x: Var, lu_pivots: Var, unpack_data: bool = True, unpack_pivots: bool = True
) -> tuple[Var, Var, Var]:
    height, width = c.shape(b, x)[-2:]
    count = c.least(b, height, width)
    lower = b.Trilu(sliced(b, x, -1, 0, count), -1, upper=0) + eye(b, height, c.dtype_of(x), count)
    return _permutation(b, lu_pivots, height), lower, b.Trilu(sliced(b, x, -2, 0, count))


@aten("linalg_lu")
def lu(b: Builder, x: Var, pivot: bool = True) -> tuple[Var, Var, Var]:
    return lu_unpack(b, *lu_factor(b, x, pivot)[:2])


@aten("linalg_solve_triangular")
def solve_triangular(
    b: Builder, x: Var, other: Var, upper: bool, left: bool = True, unitriangular: bool = False
) -> Var:
    if not left:
        flipped = swapped(b, x), swapped(b, other)
        return swapped(b, solve_triangular(b, *flipped, not upper, True, unitriangular))
    a, length = x.astype(_WIDE), c.size(b, x, -1)
    rows = c.count_to(b, length)

    def substitute(step: Var, y: Var) -> list[Var]:
        k = length - 1 - step if upper else step
        column, row = b.Gather(a, k, axis=-1), b.Gather(y, k, axis=-2)
        row = row if unitriangular else row / b.Gather(column, [k], axis=-1)
        y = y - _outer(b, b.Where(rows < k if upper else rows > k, column, 0), row)
        return [b.Where(b.Unsqueeze(b.Equal(rows, k), [1]), b.Unsqueeze(row, [-2]), y)]

    start = b.Expand(other.astype(_WIDE), [*c.shape(b, a)[:-1], 1])
    return c.for_loop(b, length, substitute, [start])[0]


@aten("triangular_solve")
def triangular_solve(
    b: Builder,
    x: Var,
    a: Var,
    upper: bool = True,
    transpose: bool = False,
    unitriangular: bool = False,
) -> tuple[Var, Var]:
    matrix = swapped(b, a) if transpose else a
    y = solve_triangular(b, matrix, x, upper != transpose, True, unitriangular)
    return y, b.Expand(a, [*c.shape(b, y)[:-1], 1])


@aten("linalg_lu_solve")
def linalg_lu_solve(
    b: Builder, x: Var, pivots: Var, other: Var, left: bool = True, adjoint: bool = False
) -> Var:
    if not left:
        return swapped(b, linalg_lu_solve(b, x, pivots, swapped(b, other), True, not adjoint))
    order, y = _permutation(b, pivots, c.size(b, x, -1)), other.astype(_WIDE)
    if adjoint:
        y = solve_triangular(b, swapped(b, x), y, upper=False)
        return order @ solve_triangular(b, swapped(b, x), y, upper=True, unitriangular=True)
    y = solve_triangular(b, x, swapped(b, order) @ y, upper=False, unitriangular=True)
    return solve_triangular(b, x, y, upper=True)


@aten("lu_solve")
def lu_solve(b: Builder, x: Var, lu_data: Var, lu_pivots: Var) -> Var:
    return linalg_lu_solve(b, lu_data, lu_pivots, x)


@aten("linalg_solve linalg_solve_ex")
def solve(b: Converter, x: Var, other: Var, call: AtenCall, left: bool = True) -> tuple[Var, ...]:
    first, second = (meta.sizes if meta else () for meta in call.input_metas)
    vector = [-1] * (len(second) == 1 or second == first[:-1])
    factored, pivots, info = lu_factor(b, x)
    y = linalg_lu_solve(b, factored, pivots, c.unsqueeze(b, other, vector), left)
    return _reported(b, (c.squeeze(b, y, vector), info), call)


def _inverse(b: Builder, x: Var) -> tuple[Var, Var]:
    factored, pivots, info = lu_factor(b, x)
    return linalg_lu_solve(b, factored, pivots, _identity_like(b, x)), info


@aten("linalg_inv linalg_inv_ex inverse")
def inverse(b: Converter, x: Var, call: AtenCall) -> tuple[Var, ...]:
    return _reported(b, _inverse(b, x), call)


@aten("linalg_tensorinv")
def tensorinv(b: Converter, x: Var, ind: int = 2) -> Var:
    sizes = c.shape(b, x)
    y = _or_error(b, *_inverse(b, c.reshape(b, x, [c.product(sizes[:ind])] * 2)))
    return c.reshape(b, y, sizes[ind:] + sizes[:ind])


@aten("linalg_tensorsolve")
def tensorsolve(b: Converter, x: Var, other: Var, dims: list[int] | None = None) -> Var:
    x = c.moved(b, x, dims, range(-len(dims), 0)) if dims else x
    sizes = c.shape(b, x)[rank_of(other) :]
    factored, pivots, info = lu_factor(b, c.reshape(b, x, [c.product(sizes)] * 2))
    y = linalg_lu_solve(b, factored, pivots, b.Reshape(other, [-1, 1]))
    return c.reshape(b, _or_error(b, y, info), sizes)


@aten("linalg_slogdet slogdet")
def slogdet(b: Builder, x: Var) -> tuple[Var, Var]:
    factored, pivots, _ = lu_factor(b, x)
    steps = linalg_diagonal(b, factored, 0, -2, -1)
    signs = b.Where(b.Equal(pivots, c.positions(b, pivots, -1) + 1), b.Sign(steps), -b.Sign(steps))
    sign = c.reduce(b, "ReduceProd", signs.astype(np.float32), [-1])
    return sign, c.total(b, b.Log(abs(steps)), [-1])


@aten("linalg_det det")
def det(b: Builder, x: Var) -> Var:
    sign, size = slogdet(b, x)
    return sign.astype(_WIDE) * b.Exp(size)


@aten("logdet")
def logdet(b: Builder, x: Var) -> Var:
    sign, size = slogdet(b, x)
    return b.Where(sign < 0, math.nan, size)


@aten("linalg_cholesky linalg_cholesky_ex cholesky")
def cholesky(b: Converter, x: Var, call: AtenCall, upper: bool = False) -> tuple[Var, ...]:
    rows = c.count_to(b, length := c.size(b, x, -1))

    def eliminate(k: Var, a: Var) -> list[Var]:
        column = b.Gather(a, k, axis=-1)
        column = b.Where(rows < k, 0, column / b.Sqrt(b.Gather(column, [k], axis=-1)))
        rest = b.Where(rows > k, a - _outer(b, column, column), a)
        return [b.Where(b.Equal(rows, k), b.Unsqueeze(column, [-1]), rest)]

    (lower,) = c.for_loop(b, length, eliminate, [(swapped(b, x) if upper else x).astype(_WIDE)])
    info = _first_true(b, ~(linalg_diagonal(b, lower, 0, -2, -1) > 0))
    return _reported(b, (swapped(b, lower) if upper else lower, info), call, _POSITIVE)


@aten("cholesky_solve")
def cholesky_solve(b: Builder, x: Var, input2: Var, upper: bool = False) -> Var:
    lower = swapped(b, input2) if upper else input2
    return solve_triangular(b, swapped(b, lower), solve_triangular(b, lower, x, False), True)


@aten("cholesky_inverse")
def cholesky_inverse(b: Converter, x: Var, upper: bool = False) -> Var:
    info = _first_zero_on_diagonal(b, x.astype(_WIDE))
    return _or_error(b, cholesky_solve(b, _identity_like(b, x), x, upper), info)


@aten("linalg_matrix_power matrix_power")
def matrix_power(b: Converter, x: Precise, n: int) -> Var:
    x = _or_error(b, *_inverse(b, x)) if n < 0 else x
    y = _identity_like(b, x)
    for bit in f"{abs(n):b}":
        y = y @ y @ x if bit == "1" else y @ y
    return y


@aten("linalg_matrix_exp matrix_exp")
def matrix_exp(b: Builder, x: Var) -> Var:
    """Taylor's series of a fraction of `x`, squared back up."""
    x = x.astype(_WIDE)
    norms = c.flat(b, c.total(b, abs(x), [-1]))
    largest = b.ReduceMax(b.Concat(b.Where(norms < math.inf, norms, 1), [1], axis=0), keepdims=0)
    halvings = b.Ceil(b.Log(largest) / math.log(2))
    x, y = x / b.Pow(2.0, halvings), _identity_like(b, x)
    for k in range(16, 0, -1):
        y = _identity_like(b, x) + x @ y / k
    return c.for_loop(b, halvings, lambda _, z: [z @ z], [y])[0]


@aten("linalg_matrix_norm")
def matrix_norm(
    b: Builder,
    x: Precise,
    dtype: DType,
    ord: Any = "fro",
    dim: Axes = (-2, -1),
    keepdim: bool = False,
) -> Var:
    if ord == "fro":
        return p_norm(b, x, 2, dim, keepdim)
    require(ord in (1, -1, math.inf, -math.inf), f"its ord={ord!r} needs singular values.")
    summed, compared = dim if abs(ord) == 1 else dim[::-1]
    y = p_norm(b, p_norm(b, x, 1, [summed], keep=True), ord * math.inf, [compared], keep=True)
    return y if keepdim else c.squeeze(b, y, dim)


@aten("linalg_norm")
def norm(
    b: Builder, x: Precise, dtype: DType, ord: Any = None, dim: Axes = (), keepdim: bool = False
) -> Var:
    if ord is not None and len(dim) == 2:
        return matrix_norm(b, x, dtype, ord, dim, keepdim)
    return p_norm(b, x, 2 if ord is None else ord, dim, keepdim)
