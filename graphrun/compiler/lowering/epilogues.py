"""What a kernel does to each result as it stores it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from graphrun.compiler.lowering.arrays import Array, apply
from graphrun.compiler.lowering.strides import Ints
from graphrun.ir.dtypes import DType
from graphrun.kernels.formulas import Formula, Nested, identity


class Epilogue(NamedTuple):
    """`formula(result, *inputs)`, which has `dtype`. The inputs broadcast to the result's shape."""

    dtype: DType
    formula: Formula = identity
    inputs: tuple[Array, ...] = ()

    def after(self, formula: Formula, *inputs: Array) -> Epilogue:
        """A new epilogue that applies `formula(result, *inputs)` first, and then this one."""
        if self.formula is not identity:
            formula = Nested(formula, 1 + len(inputs), self.formula)
        return Epilogue(self.dtype, formula, (*inputs, *self.inputs))

    def viewed(self, shape: Ints, view: Callable[[Array], Array]) -> Epilogue:
        """Adapt the inputs to a kernel that sees a result of `shape` through `view`."""
        inputs = tuple([view(array.broadcast_to(shape)) for array in self.inputs])
        return Epilogue(self.dtype, self.formula, inputs)

    def __call__(self, result: Array, out: Array | None = None) -> Array:
        """Run the epilogue as a separate elementwise pass."""
        if self.formula is identity and out is None:
            return result
        return apply(self.formula, result, *self.inputs, dtype=self.dtype, out=out)


# Gives the epilogue for a result of some shape and dtype. A rule that takes the keyword `finish`
# has the elementwise nodes that follow it fused into it.
Finish: TypeAlias = Callable[[Ints, DType], Epilogue]


def no_finish(shape: Ints, dtype: DType) -> Epilogue:
    return Epilogue(dtype)
