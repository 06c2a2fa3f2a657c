"""Products of matrices and vectors, and distances between rows."""

from __future__ import annotations

from functools import partial
from string import ascii_letters
from typing import Any

from graphrun.errors import require
from graphrun.importers.converter import rank_of
from graphrun.importers.pytorch.ops import common as c
from graphrun.importers.pytorch.ops.arithmetic import times
from graphrun.importers.pytorch.ops.indexing import roll
from graphrun.importers.pytorch.ops.reductions import cumprod, p_norm
from graphrun.importers.pytorch.ops.table import (
    Axis,
    Number,
    Numeric,
    Precise,
    Size,
    aten,
)
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import DType
from graphrun.ops.portable import plus, swapped


@aten("matmul linalg_matmul vdot")
def matmul(b: Builder, x: Numeric, other: Numeric) -> Var:
    """With a vector, onnxruntime fails on some empty products."""
    y = c.unsqueeze(b, x, [0] * (x.rank == 1)) @ c.unsqueeze(b, other, [1] * (other.rank == 1))
    return c.squeeze(b, y, [-2] * (x.rank == 1) + [-1] * (other.rank == 1))


@aten("mm bmm")
def mm(b: Builder, x: Numeric, mat2: Numeric) -> Var:
    return x @ mat2


@aten("dot")
def dot(b: Builder, x: Numeric, tensor: Numeric) -> Var:
    return matmul(b, x, tensor)


@aten("mv")
def mv(b: Builder, x: Numeric, vec: Numeric) -> Var:
    return matmul(b, x, vec)


@aten("linear")
def linear(b: Builder, x: Numeric, weight: Numeric, bias: Numeric | None = None) -> Var:
    if x.rank == weight.rank == 2 and c.is_float(x):
        return b.Gemm(x, weight, bias, transB=1)
    return plus(x @ (swapped(b, weight) if weight.rank == 2 else weight), bias)


def _blend(b: Builder, x: Var, product: Var, beta: Any, alpha: Any) -> Var:
    """With a `beta` of 0, a NaN in `x` is ignored."""
    product = times(b, product, alpha)
    return product if not isinstance(beta, Var) and beta == 0 else product + times(b, x, beta)


@aten("addmm")
def addmm(
    b: Builder, x: Numeric, mat1: Numeric, mat2: Numeric, beta: Number = 1, alpha: Number = 1
) -> Var:
    if c.is_float(x) and beta == alpha == 1:
        return b.Gemm(mat1, mat2, x)
    return _blend(b, x, mat1 @ mat2, beta, alpha)


@aten("baddbmm")
def baddbmm(
    b: Builder, x: Numeric, batch1: Numeric, batch2: Numeric, beta: Number = 1, alpha: Number = 1
) -> Var:
    return _blend(b, x, batch1 @ batch2, beta, alpha)


@aten("addbmm")
def addbmm(
    b: Builder, x: Precise, batch1: Precise, batch2: Precise, beta: Number = 1, alpha: Number = 1
) -> Var:
    return _blend(b, x, c.total(b, batch1 @ batch2, [0]), beta, alpha)


@aten("addmv")
def addmv(
    b: Builder, x: Numeric, mat: Numeric, vec: Numeric, beta: Number = 1, alpha: Number = 1
) -> Var:
    return _blend(b, x, matmul(b, mat, vec), beta, alpha)


@aten("outer ger")
def outer(b: Builder, x: Numeric, vec2: Numeric) -> Var:
    return b.Unsqueeze(x, [1]) * vec2


@aten("addr")
def addr(
    b: Builder, x: Numeric, vec1: Numeric, vec2: Numeric, beta: Number = 1, alpha: Number = 1
) -> Var:
    return _blend(b, x, outer(b, vec1, vec2), beta, alpha)


@aten("linalg_multi_dot")
def multi_dot(b: Builder, tensors: list[Numeric]) -> Var:
    y = tensors[0]
    for x in tensors[1:]:
        y = matmul(b, y, x)
    return y


@aten("linalg_vecdot")
def vecdot(b: Builder, x: Precise, y: Precise, dim: int = -1) -> Var:
    return c.total(b, x * y, [dim])


@aten("tensordot")
def tensordot(
    b: Builder, x: Numeric, other: Numeric, dims_self: list[int], dims_other: list[int]
) -> Var:
    for first, second in zip(dims_self, dims_other, strict=True):
        # An axis of size 1 is broadcast.
        x = b.Expand(x, [c.size(b, other, second), *[1] * (rank_of(x) - c.axis_of(x, first) - 1)])
        behind = rank_of(other) - c.axis_of(other, second) - 1
        other = b.Expand(other, [c.size(b, x, first), *[1] * behind])
    count = len(dims_self)
    x = c.moved(b, x, dims_self, range(-count, 0))
    other = c.moved(b, other, dims_other, range(count))
    rows, columns = c.shape(b, x)[: rank_of(x) - count], c.shape(b, other)[count:]
    inner = c.product(c.shape(b, other)[:count])
    x, other = c.reshape(b, x, [*rows, inner]), c.reshape(b, other, [inner, c.product(columns)])
    return c.reshape(b, matmul(b, x, other), rows + columns)


@aten("inner")
def inner(b: Builder, x: Numeric, other: Numeric) -> Var:
    return tensordot(b, x, other, [-1], [-1]) if x.rank and other.rank else x * other


@aten("einsum")
def einsum(b: Builder, equation: str, tensors: list[Numeric], path: Any = None) -> Var:
    """Each ellipsis is written out, since runtimes differ on those of unlike ranks."""
    left, arrow, right = "".join(equation.split()).partition("->")
    terms, spare = left.split(","), [x for x in ascii_letters if x not in equation]
    require(len(terms) == len(tensors), "its equation does not fit its operands.")
    counts = [rank_of(x) - len(term) + 3 for x, term in zip(tensors, terms, strict=True)]
    widest = max((n for n, term in zip(counts, terms, strict=True) if "..." in term), default=0)
    once = sorted(x for x in left if x.isalpha() and left.count(x) == 1)
    right = (right if arrow else "..." + "".join(once)).replace("...", "".join(spare[:widest]))
    pairs = zip(terms, counts, strict=True)
    terms = [term.replace("...", "".join(spare[widest - n : widest])) for term, n in pairs]
    return b.Einsum(*tensors, equation=f"{','.join(terms)}->{right}")


@aten("bilinear")
def bilinear(
    b: Builder, x: Precise, input2: Precise, weight: Precise, bias: Precise | None = None
) -> Var:
    return plus(einsum(b, "...i,oij,...j->...o", [x, weight, input2]), bias)


@aten("kron")
def kron(b: Builder, x: Numeric, other: Numeric) -> Var:
    rank = max(rank_of(x), rank_of(other))
    x, other = (c.unsqueeze(b, y, range(rank - rank_of(y))) for y in (x, other))
    sizes = [m * n for m, n in zip(c.shape(b, x), c.shape(b, other), strict=True)]
    y = c.unsqueeze(b, x, range(1, 2 * rank, 2)) * c.unsqueeze(b, other, range(0, 2 * rank, 2))
    return c.reshape(b, y, sizes)


@aten("linalg_cross")
def linalg_cross(b: Builder, x: Precise, other: Precise, dim: Axis = -1) -> Var:
    turned = partial(roll, b, shifts=[-1], dims=[dim])
    return turned(x * turned(other) - turned(x) * other)


@aten("cross")
def cross(b: Builder, x: Precise, other: Precise, dim: Axis | None = None) -> Var:
    require(dim is not None or 3 in (x.shape or ()), "it has no axis of size 3.")
    return linalg_cross(b, x, other, (x.shape or ()).index(3) if dim is None else dim)


@aten("linalg_vander")
def vander(b: Builder, x: Precise, dtype: DType, n: Size = None) -> Var:
    is_first = b.Equal(c.count_to(b, c.size(b, x, -1) if n is None else n), 0)
    return cumprod(b, b.Where(is_first, 1, b.Unsqueeze(x, [-1])), rank_of(x), dtype)


@aten("cdist _cdist_forward")
def cdist(b: Builder, x: Precise, x2: Precise, p: float = 2, compute_mode: Any = None) -> Var:
    return p_norm(b, b.Unsqueeze(x, [-2]) - b.Unsqueeze(x2, [-3]), p, [-1])


@aten("pdist _pdist_forward")
def pdist(b: Builder, x: Precise, p: float = 2) -> Var:
    at = c.count_to(b, c.size(b, x, 0))
    return b.Compress(c.flat(b, cdist(b, x, x, p)), c.flat(b, b.Unsqueeze(at, [1]) < at), axis=0)


@aten("pairwise_distance")
def pairwise_distance(
    b: Builder, x: Precise, x2: Precise, p: float = 2, eps: float = 1e-6, keepdim: bool = False
) -> Var:
    return p_norm(b, x - x2 + eps, p, [-1], keepdim)


@aten("cosine_similarity")
def cosine_similarity(b: Builder, x: Precise, x2: Precise, dim: int = 1, eps: float = 1e-8) -> Var:
    first, second = c.like(b, x, x2), c.like(b, x2, x)
    first, second = (y / b.Max(p_norm(b, y, 2, [dim], keep=True), eps) for y in (first, second))
    return c.total(b, first * second, [dim])
