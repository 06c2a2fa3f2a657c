"""Complex tensors. ONNX computes with none, so each is held as two real ones while importing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphrun.ir import Tensor
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import DType
from graphrun.ops.portable import filled


@dataclass(frozen=True, eq=False)
class Complex:
    """A complex tensor. Its two parts have the same shape and dtype."""

    real: Var
    imag: Var

    @classmethod
    def of(cls, b: Builder, real: Var) -> Complex:
        """`real` with an imaginary part of 0."""
        return cls(real, filled(b, real, 0))

    @classmethod
    def constant(cls, b: Builder, value: Tensor) -> Complex:
        return cls(*(b.Constant(value=np.array(part)) for part in (value.real, value.imag)))

    @classmethod
    def from_pairs(cls, b: Builder, pairs: Var) -> Complex:
        """From a real tensor whose last axis holds the two parts, as ONNX's DFT has them."""
        return cls(b.Gather(pairs, 0, axis=-1), b.Gather(pairs, 1, axis=-1))

    def pairs(self, b: Builder) -> Var:
        """One real tensor, with the two parts on a new last axis."""
        return b.Concat(b.Unsqueeze(self.real, [-1]), b.Unsqueeze(self.imag, [-1]), axis=-1)

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def magnitude(self, b: Builder) -> Var:
        return b.Sqrt(self.real * self.real + self.imag * self.imag)

    def __mul__(self, other: Complex) -> Complex:
        return product(lambda x, y: x * y, self, other)

    def __truediv__(self, other: Complex) -> Complex:
        # Scaled first, so that the squares neither overflow nor vanish.
        size = abs(other.real) + abs(other.imag)
        unit = Complex(other.real / size, other.imag / size)
        top, bottom = self * unit.conjugate(), unit.real * other.real + unit.imag * other.imag
        return Complex(top.real / bottom, top.imag / bottom)


def part_dtype(dtype: DType) -> DType:
    """The float dtype of a complex dtype's parts."""
    return np.finfo(dtype).dtype


def product(multiply: Callable[[Var, Var], Var], x: Complex, y: Complex) -> Complex:
    """Extend a product of real tensors, such as MatMul, to complex ones."""
    return Complex(
        multiply(x.real, y.real) - multiply(x.imag, y.imag),
        multiply(x.real, y.imag) + multiply(x.imag, y.real),
    )


def on_parts(convert: Callable[[Sequence[Any]], Any], inputs: Sequence[Any]) -> Any:
    """Convert an op that moves or adds elements, once for the real parts and once for the others.

    Inputs that are not complex, such as indices, go to both.
    """
    real = convert([x.real if isinstance(x, Complex) else x for x in inputs])
    imag = convert([x.imag if isinstance(x, Complex) else x for x in inputs])
    return tuple(map(Complex, real, imag)) if isinstance(real, tuple) else Complex(real, imag)
