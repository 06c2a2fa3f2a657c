"""Matrix products."""

import operator

from graphrun.compiler.lowering.arrays import Array
from graphrun.compiler.lowering.epilogues import Epilogue, Finish, no_finish
from graphrun.compiler.lowering.guards import typical
from graphrun.compiler.lowering.launches import FLOAT, needs, needs_floats
from graphrun.compiler.lowering.narrow import float_product
from graphrun.compiler.lowering.rules.reductions import SUM, reduced
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.compiler.lowering.strides import Ints
from graphrun.ir.sizes import surely_equal
from graphrun.kernels import formulas
from graphrun.ops.linalg import matmul_shape

_DOT = SUM._replace(each=operator.mul)
# A shorter dot product spends more on adding up its lanes than a tile wastes on empty ones.
_LONG_DOT = 32


@rule("MatMul")
def matmul(a: Array, b: Array, *, finish: Finish = no_finish) -> Array:
    needs_floats(a)
    needs(a.size and b.size)
    shape = matmul_shape(a.shape, b.shape)
    right = b if b.ndim > 1 else b[:, None]
    return _product(a, right, shape, finish(shape, FLOAT))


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
    finish: Finish = no_finish,
) -> Array:
    needs_floats(a)
    needs(a.size and b.size and a.ndim == b.ndim == 2)
    a, b = a.transpose() if transA else a, b.transpose() if transB else b
    shape = matmul_shape(a.shape, b.shape)
    epilogue = finish(shape, FLOAT)
    addends = () if c is None else (c.broadcast_to(shape),)
    needs(beta or c is None)
    if alpha != 1 or beta != 1:
        formula = formulas.with_options(
            formulas.scaled_sum, 1 + len(addends), alpha=alpha, beta=beta
        )
        epilogue = epilogue.after(formula, *addends)
    elif addends:
        epilogue = epilogue.after(operator.add, *addends)
    return _product(a, b, shape, epilogue)


def _product(a: Array, b: Array, shape: Ints, epilogue: Epilogue) -> Array:
    is_column = b.ndim == 2 and b.dtype == FLOAT and surely_equal(b.shape[1], 1)
    if is_column and typical(b.shape[0]) >= _LONG_DOT:
        return epilogue(reduced(_DOT, [a.ndim - 1], a, b[:, 0]).reshape(shape))
    return float_product(a, b, shape, epilogue)
