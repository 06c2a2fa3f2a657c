"""What is known about one value, and how two pieces of knowledge combine."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphrun.ir import OptionalType, SequenceType, SparseTensor, Tensor, TensorType, Type
from graphrun.ir.dtypes import STRING
from graphrun.ir.sizes import Size
from graphrun.ops.size_arithmetic import MOST_SIZES, SIZE_DTYPES, SizeTensor


@dataclass(frozen=True, slots=True, eq=False)
class Fact:
    """What is known about a value. The shape in `type` holds ints and `Size`s. `value` is the
    tensor, if constant. `sizes` has the elements of a small tensor of which only some are
    numbers."""

    type: Type | None
    value: Tensor | None = None
    sizes: SizeTensor | None = None

    @property
    def shape(self) -> tuple[Any, ...] | None:
        return self.type.shape if isinstance(self.type, TensorType) else None

    @property
    def is_small(self) -> bool:
        """Whether it is a tensor of few enough elements to be a shape, axes, pads or scales."""
        if (shape := self.shape) is None or Size in map(type, shape):
            return False
        return math.prod(shape) <= MOST_SIZES and getattr(self.type, "dtype", None) != STRING

    @property
    def small_value(self) -> Tensor | None:
        return self.value if self.value is not None and self.is_small else None

    @property
    def size_tensor(self) -> SizeTensor | None:
        """Its elements as far as they are known, if it is a small tensor of integers."""
        dtype = getattr(self.type, "dtype", None)
        if self.sizes or dtype is None or dtype not in SIZE_DTYPES or not self.is_small:
            return self.sizes
        return SizeTensor.of(
            np.full(self.shape or (), None) if self.value is None else self.value, dtype
        )

    @property
    def key(self) -> Hashable:
        """A cache key, equal for facts from which the same types follow."""
        if self.sizes:
            return self.type, tuple(self.sizes.elements.ravel())
        return self.type, None if (value := self.small_value) is None else value.tobytes()


UNKNOWN = Fact(None)


def constant_fact(value: Tensor | SparseTensor) -> Fact:
    if isinstance(value, SparseTensor):
        return Fact(TensorType(value.values.dtype, value.shape))
    return Fact(TensorType(value.dtype, value.shape), value)


def completed(known: Type | None, declared: Type | None) -> Type | None:
    """`known`, with a missing dtype or rank taken from `declared`, which may be out of date."""
    if isinstance(known, TensorType) and isinstance(declared, TensorType):
        return TensorType(
            declared.dtype if known.dtype is None else known.dtype,
            declared.shape if known.shape is None else known.shape,
        )
    return known or declared


def either(first: Type | None, second: Type | None) -> Type | None:
    """The most specific type that covers both, as for the two branches of an If."""
    match first, second:
        case TensorType(dtype, one), TensorType(other_dtype, other):
            known = {dtype, other_dtype} - {None}
            dtype = known.pop() if len(known) == 1 else None
            if one is None or other is None or len(one) != len(other):
                return TensorType(dtype)
            pairs = zip(one, other, strict=True)
            return TensorType(dtype, tuple(a if _is_same(a, b) else None for a, b in pairs))
        case SequenceType(element), SequenceType(other_element):
            return SequenceType(either(element, other_element))
        case OptionalType(element), OptionalType(other_element):
            return OptionalType(either(element, other_element))
    return shapeless(first or second)


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (Size not in (type(a), type(b)) and a == b)


def shapeless(kind: Type | None) -> Type | None:
    if isinstance(kind, SequenceType | OptionalType):
        return replace(kind, element=shapeless(kind.element))
    return replace(kind, shape=None) if isinstance(kind, TensorType) else kind
