"""Ops that older opsets lack, or that are another op in disguise."""

from graphrun.ir.builder import Builder, Var
from graphrun.ops import linalg, pooling, slicing, unary
from graphrun.ops.portable import carried, rank_of, scaled, size_of, swapped


@slicing.trilu.lowering
def _triangle(b: Builder, x: Var, k: Var | None, *, upper: int) -> Var:
    rows, columns = (b.Range(0, size_of(b, x, axis), 1) for axis in (-2, -1))
    offset = columns - b.Unsqueeze(rows, [1])
    diagonal = 0 if k is None else k
    keep = offset >= diagonal if upper else offset <= diagonal
    return b.Where(keep, carried(x), 0).astype(x.dtype)


@unary.log1p.lowering
def _log1p(b: Builder, given: Var) -> Var:
    """The quotient makes up for the rounding of 1 + x."""
    x = carried(given)
    rounded = x + 1
    corrected = b.Where(b.Equal(rounded, 1), x, b.Log(rounded) * (x / (rounded - 1)))
    return b.Where(abs(x) < 0.5, corrected, b.Log(rounded)).astype(given.dtype)


@unary.expm1.lowering
def _expm1(b: Builder, given: Var) -> Var:
    """The quotient makes up for the rounding of exp(x)."""
    x = carried(given)
    power = b.Exp(x)
    corrected = b.Where(b.Equal(power, 1), x, (power - 1) * (x / b.Log(power)))
    return b.Where(abs(x) < 0.5, corrected, power - 1).astype(given.dtype)


@linalg.gemm.lowering
def _gemm_of_any_rank(
    b: Builder,
    left: Var,
    right: Var,
    bias: Var | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Var:
    left = swapped(b, left) if transA and rank_of(left) > 1 else left
    y = scaled(left @ (b.Transpose(right) if transB else right), alpha)
    return y if bias is None else y + scaled(bias, beta)


@pooling.global_average_pool.lowering
def _global_average_pool(b: Builder, x: Var) -> Var:
    return _over_space(b, "ReduceMean", x)


@pooling.global_max_pool.lowering
def _global_max_pool(b: Builder, x: Var) -> Var:
    return _over_space(b, "ReduceMax", x)


def _over_space(b: Builder, op: str, x: Var) -> Var:
    return b.emit(op, x, list(range(2, rank_of(x))), noop_with_empty_axes=1)
