"""What is known about one value, and how two pieces of knowledge combine."""

from dataclasses import dataclass, replace

import numpy as np

from graphrun.ir import (
    Dim,
    OptionalType,
    SequenceType,
    SparseTensor,
    Tensor,
    TensorType,
    Type,
)
from graphrun.ir.dtypes import STRING

# Shapes, axes, pads and scales are no longer than this. Larger tensors are never read.
MOST_ELEMENTS = 64


@dataclass(frozen=True, slots=True, eq=False)
class Fact:
    """`content` holds a small tensor's elements. If only some are known, its items are `Dim`s."""

    type: Type | None
    content: Tensor | None = None

    @property
    def shape(self) -> tuple[Dim, ...] | None:
        return self.type.shape if isinstance(self.type, TensorType) else None

    @property
    def constant(self) -> Tensor | None:
        return None if self.content is None or self.content.dtype == object else self.content

    @property
    def content_key(self) -> object:
        """Equal for equal contents."""
        if self.content is None:
            return None
        return tuple(self.content.flat) if self.constant is None else self.content.tobytes()


UNKNOWN = Fact(None)


def constant_fact(value: Tensor | SparseTensor) -> Fact:
    if isinstance(value, SparseTensor):
        return Fact(TensorType(value.values.dtype, value.shape))
    is_small = value.size <= MOST_ELEMENTS and value.dtype != STRING
    return Fact(TensorType(value.dtype, value.shape), np.array(value) if is_small else None)


def completed(known: Type | None, declared: Type | None) -> Type | None:
    """`known`, with a missing dtype or rank taken from `declared`, which may be out of date."""
    if isinstance(known, TensorType) and isinstance(declared, TensorType):
        return TensorType(
            declared.dtype if known.dtype is None else known.dtype,
            declared.shape if known.shape is None else known.shape,
        )
    return known or declared


def either(first: Type | None, second: Type | None) -> Type | None:
    """What holds for a value that has one type or the other."""
    match first, second:
        case TensorType(dtype, one), TensorType(other_dtype, other):
            known = {dtype, other_dtype} - {None}
            dtype = known.pop() if len(known) == 1 else None
            if one is None or other is None or len(one) != len(other):
                return TensorType(dtype)
            pairs = zip(one, other, strict=True)
            return TensorType(dtype, tuple(a if a == b else None for a, b in pairs))
        case SequenceType(element), SequenceType(other_element):
            return SequenceType(either(element, other_element))
        case OptionalType(element), OptionalType(other_element):
            return OptionalType(either(element, other_element))
    return shapeless(first or second)


def shapeless(kind: Type | None) -> Type | None:
    if isinstance(kind, SequenceType | OptionalType):
        return replace(kind, element=shapeless(kind.element))
    return replace(kind, shape=None) if isinstance(kind, TensorType) else kind
