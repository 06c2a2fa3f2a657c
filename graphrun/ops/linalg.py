"""Matrix products and determinants."""

import math

import numpy as np

from graphrun.errors import GraphrunError, require
from graphrun.ir import Tensor
from graphrun.ir.sizes import if_decidable
from graphrun.limits import check_deadline, reserve
from graphrun.ops.common import Shape, Shaped, joint_shape
from graphrun.ops.operands import check_broadcasts, check_indices, check_rank, check_shape
from graphrun.ops.registry import Trait, op, shape_function


def matmul_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of the product of tensors of these shapes."""
    require(a and b, "it cannot multiply a scalar")
    depth = b[-2] if len(b) > 1 else b[0]
    with if_decidable:
        if a[-1] != depth:
            raise GraphrunError(
                f"it multiplies rows of length {a[-1]} by columns of length {depth}"
            )
    if len(b) <= 2:
        return a[:-1] + b[1:]
    return joint_shape(a[:-2], b[:-2]) + a[-2:-1] + b[-1:]


@op("MatMul", Trait.SUMS, widen=True)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    shape = matmul_shape(a.shape, b.shape)
    reserve(shape, a.itemsize)
    if 0 in shape:  # NumPy would still visit each matrix of the stack.
        return np.zeros(shape, np.result_type(a, b))
    if a.ndim > 2 and b.ndim == 2:  # One large product is quicker than many small ones.
        return (a.reshape(math.prod(a.shape[:-1]), a.shape[-1]) @ b).reshape(shape)
    return np.asarray(a @ b)


@shape_function(matmul)
def product_shape(a: Shaped, b: Shaped, *zero_points: Shaped | None) -> Shape:
    return matmul_shape(a.shape, b.shape)


@op("Gemm", Trait.SUMS, since=29, widen=True)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    check_rank("B", b, 2)
    y = matmul(a.mT if transA and a.ndim > 1 else a, b.T if transB else b)
    check_broadcasts("C", c, y.shape)
    y = _scaled(y, alpha)
    if c is not None and beta != 0:
        y = y + _scaled(c, beta)
    return y.astype(a.dtype, copy=False)


@op("Gemm", since=7, widen=True)
def gemm_of_matrices(
    a: Tensor, b: Tensor, c: Tensor | None, *, alpha: float, beta: float, transA: int, transB: int
) -> Tensor:
    """Before opset 29, A is a matrix too."""
    check_rank("A", a, 2)
    return gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)


@op("Gemm", since=1, widen=True)
def gemm_broadcasting_on_request(
    a: Tensor,
    b: Tensor,
    c: Tensor,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
    broadcast: int,
) -> Tensor:
    y = gemm_of_matrices(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    require(broadcast or c.shape == y.shape, "its C needs the result's shape, or broadcast=1")
    return y


def _scaled(x: Tensor, factor: float) -> Tensor:
    """`x * factor`. Integers stay exact under a whole factor."""
    if factor == 1:
        return x
    if x.dtype.kind in "iu" and float(factor).is_integer():
        return x * np.array(int(factor) % 2**64, np.uint64).astype(x.dtype)
    return x * factor


@op("GroupedMatMul", since=29, widen=True)
def grouped_matmul(
    x: Tensor, weights: Tensor, groups: Tensor, bias: Tensor | None = None, *, transB: int
) -> Tensor:
    check_rank("weights", weights, 3)
    check_rank("group_indices", groups, 2)
    matrices = weights.mT if transB else weights
    count, depth, width = matrices.shape
    check_shape("input", x, (len(groups), depth))
    check_shape("bias", bias, (count, width))
    check_indices("group_indices", groups, count)
    reserve((*groups.shape, max(width, depth)), x.itemsize)
    y = np.empty((*groups.shape, width), x.dtype)
    for group in np.unique(groups):
        check_deadline()
        rows, slots = np.nonzero(groups == group)
        product = x[rows] @ matrices[group]
        y[rows, slots] = product if bias is None else product + bias[group]
    return y


@op("Det", since=11, widen=True)
def det(x: Tensor) -> Tensor:
    require(x.ndim >= 2 and x.shape[-1] == x.shape[-2], "its input must hold square matrices")
    reserve(x.shape[:-2], x.itemsize)
    return np.linalg.det(x)
