"""Values, and the types that a graph declares for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from graphrun.ir.dtypes import DType, dtype_name

# NumPy's limit.
MAX_RANK = 64

# Strings are arrays of dtype object that hold `str`. A scalar is an array of rank 0.
Tensor: TypeAlias = np.ndarray[tuple[Any, ...], np.dtype[Any]]
# A tensor, a sequence (list), a map (dict) or an empty optional (None).
Value: TypeAlias = Any
# A fixed size, a symbolic name, or unknown.
Dim: TypeAlias = int | str | None


@dataclass(frozen=True, slots=True)
class TensorType:
    """A tensor's dtype and shape. `None` stands for an unknown dtype, or an unknown rank."""

    dtype: DType | None
    shape: tuple[Dim, ...] | None = None
    sparse: bool = False
    # What the tensor and its axes stand for, such as IMAGE and DATA_BATCH.
    denotation: str = field(default="", compare=False, repr=False)
    dim_denotations: tuple[str, ...] = field(default=(), compare=False, repr=False)

    def __str__(self) -> str:
        name = "tensor" if self.dtype is None else dtype_name(self.dtype)
        if self.shape is None:
            return f"{name}[...]"
        return f"{name}[{', '.join('?' if dim is None else str(dim) for dim in self.shape)}]"


@dataclass(frozen=True, slots=True)
class SequenceType:
    element: Type | None

    def __str__(self) -> str:
        return f"sequence<{self.element or '?'}>"


@dataclass(frozen=True, slots=True)
class MapType:
    key: DType
    value: Type | None

    def __str__(self) -> str:
        return f"map<{dtype_name(self.key)}, {self.value or '?'}>"


@dataclass(frozen=True, slots=True)
class OptionalType:
    element: Type | None

    def __str__(self) -> str:
        return f"optional<{self.element or '?'}>"


Type: TypeAlias = TensorType | SequenceType | MapType | OptionalType


def describe(value: Value) -> str:
    """A value's dtype and shape in a few words, such as `float32[2, 3]`."""
    if isinstance(value, np.ndarray):
        return str(TensorType(value.dtype, value.shape))
    if isinstance(value, Sequence):
        return f"sequence of {len(value)}"
    if isinstance(value, dict):
        return f"map of {len(value)}"
    return "none" if value is None else type(value).__name__
