"""How far apart two values are, on the one scale that every report uses.

An element's error is its difference divided by its own magnitude or, where that is smaller, by
the tensor's mean magnitude. So 0.1% means what it says, and elements near zero do not dominate.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from graphrun.arguments import as_number
from graphrun.errors import require
from graphrun.ir import Tensor, Value, describe
from graphrun.ir.dtypes import FLOATS, DType

# The error of an opposite sign. NaN against a number counts as no more than this.
WORST = 2.0
# Masks hold a dtype's lowest number, which says nothing about the size of the other elements.
SENTINEL = 1e30
SINGLE_EPSILON = float(np.finfo(np.float32).eps)
# This many elements stay in the CPU's cache over several passes.
BLOCK = 1 << 15


@dataclass(frozen=True, slots=True)
class Distance:
    """The largest error of any element, and their root mean square."""

    largest: float = 0.0
    rms: float = 0.0

    def __or__(self, other: Distance) -> Distance:
        return Distance(max(self.largest, other.largest), max(self.rms, other.rms))


INCOMPARABLE = Distance(math.inf, math.inf)


@dataclass(frozen=True, slots=True)
class Tolerance:
    """The user's own bounds, which replace all measured ones for floats."""

    rtol: float | None = None
    atol: float | None = None

    @classmethod
    def of(cls, rtol: object, atol: object) -> Tolerance:
        """Check the user's bounds."""
        given = {"rtol": rtol, "atol": atol}
        bounds = {name: as_number(name, x) for name, x in given.items() if x is not None}
        for name, bound in bounds.items():
            require(bound < math.inf, f"{name} must be finite.")
        return cls(**bounds)

    def __bool__(self) -> bool:
        return self.rtol is not None or self.atol is not None

    def allowance(self, ours: Tensor) -> Tensor | float:
        """How far each element of `ours` may be off."""
        if not is_continuous(ours):
            return 0.0
        if self.atol is None:
            return (self.rtol or 0.0) * _scales(ours)
        return self.atol + (self.rtol or 0.0) * magnitudes(ours)


def is_continuous(value: Value) -> bool:
    """Whether it is a tensor of floats of over 8 bits. Other types are right or wrong."""
    return isinstance(value, np.ndarray) and value.dtype in FLOATS and value.itemsize > 1


@cache
def epsilon(dtype: DType) -> float:
    """The relative size of the last bit of a float, or 0 for a type that is compared exactly."""
    return float(ml_dtypes.finfo(dtype).eps) if dtype in FLOATS and dtype.itemsize > 1 else 0.0


def is_surprising(error: float, value: Value) -> bool:
    """Whether an error in `value` is more than rounding makes unless a model amplifies it."""
    return error > max(2e-3, 100 * epsilon(flat(value).dtype))


def wide(tensor: Tensor) -> Tensor:
    """Convert 16-bit floats to float32, which NumPy computes with quickly."""
    return tensor.astype(np.float32) if tensor.dtype in FLOATS and tensor.itemsize < 4 else tensor


def converted(value: Value, dtype: DType | None) -> Value:
    """Cast a float tensor to another float type. Any other value stays as it is."""
    fits = is_continuous(value) and dtype is not None and is_continuous(np.empty(0, dtype))
    return value.astype(dtype, copy=False) if fits else value


def magnitudes(tensor: Tensor) -> Tensor:
    """Absolute values, with 0 for NaN and infinity."""
    sizes = np.asarray(np.abs(wide(tensor)))
    if not np.isfinite(sizes.max(initial=0)):
        sizes[~np.isfinite(sizes)] = 0
    return sizes


def mean_magnitude(sizes: Tensor) -> float:
    """The mean of some magnitudes, without those of masks."""
    if sizes.max(initial=0) > SENTINEL:
        sizes = sizes[sizes <= SENTINEL]
    return float(sizes.mean(dtype=np.float64)) if sizes.size else 0.0


def flat(value: Value) -> Tensor:
    """A tensor as it is, and the elements of any other value in a row."""
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, dict):
        items = np.array([value[key] for key in sorted(value)])
        # onnxruntime gives a map's float32 values as Python's floats.
        return items.astype(np.float32) if items.dtype.kind == "f" else items
    return np.concatenate([flat(item).ravel() for item in value]) if value else np.zeros(0)


def form(value: Value, dtypes: bool = True) -> object:
    """The shape and type of a value, which must be equal before elements can be compared."""
    if isinstance(value, np.ndarray):
        return value.shape, dtypes and value.dtype
    if isinstance(value, dict):
        return set(value)
    return None if value is None else [form(item, dtypes) for item in value]


def contrast(ours: Value, theirs: Value) -> tuple[str, str]:
    """Describe how two values differ in type or shape, in a few words for each."""
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        at = next(at for at, item in enumerate(ours) if form(item) != form(theirs[at]))
        first, second = contrast(ours[at], theirs[at])
        return f"{first} at position {at}", f"{second} at position {at}"
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return f"the keys {sorted(ours)[:8]}", f"the keys {sorted(theirs)[:8]}"
    return describe(ours), describe(theirs)


def gaps(ours: Tensor, theirs: Tensor) -> Tensor:
    """Absolute differences. NaN equals NaN, and is infinitely far from any number."""
    if ours.dtype.kind in "OUc":
        return np.asarray(ours != theirs, np.float32)
    if ours.dtype not in FLOATS:
        apart = np.abs(ours.astype(np.float64) - theirs.astype(np.float64))
        return np.asarray(np.maximum(apart, ours != theirs))  # float64 merges large integers.
    ours, theirs = wide(ours), wide(theirs)
    apart = np.asarray(np.abs(ours - theirs))
    if np.isnan(apart.max(initial=0)):
        equal = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        return np.where(equal, 0, np.where(np.isnan(apart), np.inf, apart))
    return apart


def errors(ours: Tensor, theirs: Tensor) -> Tensor:
    """Each element's error. One of a discrete type is 0 if right, and 1 if wrong."""
    apart = gaps(ours, theirs)
    if not is_continuous(ours):
        return np.asarray(apart > 0, np.float32)
    # Runtimes may flush subnormal numbers to zero.
    apart = np.where(apart < np.finfo(apart.dtype).tiny, 0, apart)
    return np.asarray(np.minimum(apart / _scales(ours), WORST))


def distance(ours: Value, theirs: Value) -> Distance:
    """Measure the errors of `theirs`. A float32 and a float64 of the same number are equal."""
    if form(ours, dtypes=False) != form(theirs, dtypes=False):
        return INCOMPARABLE
    ours, theirs = flat(ours), flat(theirs)
    if (ours.dtype.kind in "OU") != (theirs.dtype.kind in "OU"):
        return INCOMPARABLE
    if (ours == theirs).all():
        return Distance()
    if is_continuous(ours) and is_continuous(theirs) and (apart := _finite_distance(ours, theirs)):
        return apart
    each = errors(ours, theirs).ravel()
    return Distance(float(each.max()), math.sqrt(np.square(each).mean()))


def blocks(tensors: Sequence[Tensor], dtype: DType) -> Iterator[Any]:
    """Iterate over float tensors of one shape together, in pieces that stay in the CPU's cache."""
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    dtypes = [dtype] * len(tensors)
    return np.nditer(tensors, flags, op_dtypes=dtypes, casting="unsafe", buffersize=BLOCK)


def _finite_distance(ours: Tensor, theirs: Tensor) -> Distance | None:
    """A faster way to the same result. Gives None if there is a NaN, an infinity or a mask."""
    dtype = np.dtype(f"f{max(ours.itemsize, theirs.itemsize, 4)}")
    total = sum(float(np.abs(x).sum()) for x in blocks([ours], dtype))
    tiny = float(np.finfo(dtype).tiny)
    # Near the subnormal numbers, `errors` must tell which differences count.
    if not (tiny * SENTINEL**0.5 * ours.size < total < SENTINEL):
        return None
    largest = squares = 0.0
    for x, y in blocks([ours, theirs], dtype):
        each, scales = x - y, np.abs(x)
        np.abs(each, out=each)
        each /= np.maximum(scales, total / ours.size, out=scales)
        if not (peak := float(each.max())) <= WORST:
            if math.isnan(peak):
                return None
            np.minimum(each, peak := WORST, out=each)
        largest, squares = max(largest, peak), squares + float(each @ each)
    return Distance(largest, math.sqrt(squares / ours.size))


def _scales(tensor: Tensor) -> Tensor:
    sizes = magnitudes(tensor)
    return np.maximum(sizes, max(mean_magnitude(sizes), float(np.finfo(sizes.dtype).tiny)))
