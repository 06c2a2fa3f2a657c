"""Matrix products and Einsum."""

import math
import operator
from collections.abc import Mapping

from graphrun.compiler.lowering.arrays import Array, joint
from graphrun.compiler.lowering.epilogues import Epilogue, Finish, no_finish
from graphrun.compiler.lowering.guards import typical
from graphrun.compiler.lowering.launches import FLOAT, NATIVE, needs
from graphrun.compiler.lowering.narrow import float_product
from graphrun.compiler.lowering.rules.reductions import SUM, reduced
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.compiler.lowering.strides import Ints
from graphrun.compiler.lowering.tiled_sums import tiled_sums
from graphrun.ir.dtypes import dtype_name
from graphrun.ir.sizes import surely_equal
from graphrun.kernels import formulas
from graphrun.ops import BoundOp
from graphrun.ops.common import joint_shape
from graphrun.ops.einsum import Subscripts, contracted
from graphrun.ops.linalg import matmul_shape

_DOT = SUM._replace(each=operator.mul)
# A shorter dot product spends more on adding up its lanes than a tile wastes on empty ones.
_LONG_DOT = 32
# The opset from which Gemm's A need not be a matrix.
_ANY_RANK_SINCE = 29


@rule("MatMul")
def matmul(a: Array, b: Array, *, finish: Finish = no_finish) -> Array:
    shape = matmul_shape(a.shape, b.shape)
    return _product(a, b if b.ndim > 1 else b[:, None], shape, finish(shape, a.dtype))


@rule("Gemm")
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
    bound: BoundOp,
    finish: Finish = no_finish,
) -> Array:
    needs(b.ndim == 2 and (a.ndim == 2 or bound.node.opset >= _ANY_RANK_SINCE))
    a, b = a.moveaxis(-1, -2) if transA and a.ndim > 1 else a, b.transpose() if transB else b
    shape = matmul_shape(a.shape, b.shape)
    epilogue = finish(shape, a.dtype)
    addends = () if c is None else (c.broadcast_to(shape),)
    addends = addends if beta else ()
    if alpha != 1 or (addends and beta != 1):
        formula = formulas.with_options(
            formulas.scaled_sum, 1 + len(addends), alpha=alpha, beta=beta
        )
        epilogue = epilogue.after(formula, *addends)
    elif addends:
        epilogue = epilogue.after(operator.add, *addends)
    return _product(a, b, shape, epilogue)


@rule("Einsum")
def einsum(*operands: Array, equation: str) -> Array:
    return contracted(operands, equation, matmul, _arranged)


def _arranged(x: Array, term: Subscripts, wanted: Subscripts, sizes: Mapping[str, int]) -> Array:
    """One operand with its diagonals taken, the unwanted axes summed and the rest in order."""
    labels = [*wanted, *(label for label in dict.fromkeys(term) if label not in wanted)]
    strides = [
        sum(stride for name, stride in zip(term, x.strides, strict=True) if name == label)
        for label in labels
    ]
    x = x.view(tuple(sizes[label] for label in labels), tuple(strides))
    summed = range(len(wanted), len(labels))
    return reduced(SUM, summed, x).squeeze(summed) if summed else x


def _product(a: Array, b: Array, shape: Ints, epilogue: Epilogue) -> Array:
    """`a` times a stack of matrices, as a result of `shape`."""
    needs(a.dtype == b.dtype and a.dtype in NATIVE, f"it has no kernel for {dtype_name(a.dtype)}")
    left = a if a.ndim > 1 else a[None]
    depth, columns = b.shape[-2:]
    if surely_equal(columns, 1) and (
        a.dtype != FLOAT
        or surely_equal(left.shape[-2], 1)
        or (b.ndim == 2 and typical(depth) >= _LONG_DOT)
    ):
        row = b.moveaxis(-1, -2)
        dots = reduced(
            _DOT, [max(left.ndim, b.ndim) - 1], left.broadcast_to(joint([left, row])), row
        )
        return epilogue(dots.reshape(shape))
    if a.dtype == FLOAT and not surely_equal(depth, 1):
        return float_product(a, b, shape, epilogue)
    if b.ndim == 2:  # One tall matrix fills the tiles better than many short ones.
        left = left.reshape(math.prod(left.shape[:-1]), depth)
    stack = (*joint_shape(left.shape[:-2], b.shape[:-2]), left.shape[-2], columns)
    epilogue = epilogue.viewed(shape, lambda x: x.reshape(stack))
    if surely_equal(depth, 1):
        return epilogue.after(operator.mul, b)(left.broadcast_to(stack)).reshape(shape)
    return tiled_sums(operator.mul, [left, b], 1, stack, epilogue).reshape(shape)
