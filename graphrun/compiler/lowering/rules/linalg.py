"""Matrix products."""

import math
import operator

from graphrun.compiler.lowering.arrays import Array, empty
from graphrun.compiler.lowering.epilogues import Epilogue, Finish, no_finish
from graphrun.compiler.lowering.launches import FLOAT, needs, needs_floats
from graphrun.compiler.lowering.products import Panels, multiply, panels_of
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.compiler.lowering.strides import Ints, reshaped_strides
from graphrun.ir.sizes import surely_equal
from graphrun.kernels import formulas
from graphrun.kernels import gemm as kernels
from graphrun.ops.common import joint_shape
from graphrun.ops.linalg import matmul_shape


@rule("MatMul")
def matmul(a: Array, b: Array, *, finish: Finish = no_finish) -> Array:
    needs_floats(a)
    needs(a.size and b.size)
    shape = matmul_shape(a.shape, b.shape)
    right = b if b.ndim > 1 else b[:, None]
    return product(a, panels_of(right), right.shape[-1], shape, finish(shape, FLOAT))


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
    return product(a, panels_of(b), shape[1], shape, epilogue)


def product(a: Array, panels: Panels, columns: int, shape: Ints, epilogue: Epilogue) -> Array:
    """`a` times a packed stack of matrices, as a result of `shape`."""
    a = (a if a.ndim > 1 else a[None]).with_dense_rows()
    right_outer = panels.array.shape[:-3]
    outer = joint_shape(a.shape[:-2], right_outer)
    out = empty(shape, epilogue.dtype)
    stack = (*outer, a.shape[-2], columns)
    stored = [out.reshape(stack), *epilogue.viewed(shape, lambda x: x.reshape(stack)).inputs]
    matrices = [*stored, a.broadcast_to((*outer, *a.shape[-2:]))]
    # One matrix on the right serves the whole stack best if the stack is one tall matrix.
    if outer and surely_equal(math.prod(right_outer), 1):
        tall = [(*(1,) * len(outer), math.prod(x.shape[:-1]), x.shape[-1]) for x in matrices]
        pairs = list(zip(matrices, tall, strict=True))
        if all(reshaped_strides(x.shape, x.strides, dims) for x, dims in pairs):
            matrices = [x.reshape(dims) for x, dims in pairs]
    *stored, left = matrices
    multiply(kernels.matmul, stored, left, panels, epilogue.formula)
    return out
