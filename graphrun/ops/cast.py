"""Conversions between dtypes."""

from typing import Any

import ml_dtypes
import numpy as np

from graphrun.errors import GraphrunError, require
from graphrun.ir import Tensor
from graphrun.ir.dtypes import (
    FLOATS,
    INTEGERS,
    NARROW_FLOATS,
    STRING,
    DType,
    dtype_name,
    dtype_of_code,
)
from graphrun.limits import check_deadline, reserve
from graphrun.ops import half
from graphrun.ops.common import choose
from graphrun.ops.registry import Trait, op

_BYTES_PER_STRING = 64
_POWERS_OF_TWO = np.dtype(ml_dtypes.float8_e8m0fnu)
_SATURATING = frozenset(dtype for dtype in FLOATS if dtype.name.startswith("float8"))
_WITHOUT_SIGNED_ZERO = frozenset(dtype for dtype in FLOATS if dtype.name.endswith("fnuz"))
_NARROW_INTEGERS = frozenset(dtype for dtype in INTEGERS if dtype.kind not in "iu")


@op("Cast", Trait.ELEMENTWISE, Trait.CONVERTS, since=24)
def cast(x: Tensor, *, to: int, saturate: int, round_mode: str) -> Tensor:
    return cast_to(x, dtype_of_code(to), saturate=saturate, round_mode=round_mode)


@op("CastLike", Trait.CONVERTS, Trait.KEEPS_SHAPE, since=24)
def cast_like(x: Tensor, like: Tensor, *, saturate: int, round_mode: str) -> Tensor:
    return cast_to(x, like.dtype, saturate=saturate, round_mode=round_mode)


@op("Cast", since=6)
def cast_before_24(x: Tensor, *, to: int, saturate: int = 1) -> Tensor:
    return _cast_before_24(x, dtype_of_code(to), saturate)


@op("CastLike", since=15)
def cast_like_before_24(x: Tensor, like: Tensor, *, saturate: int = 1) -> Tensor:
    return _cast_before_24(x, like.dtype, saturate)


def _cast_before_24(x: Tensor, dtype: DType, saturate: int) -> Tensor:
    """Cast as before opset 24, when infinity became NaN in the FNUZ types."""
    if dtype in _WITHOUT_SIGNED_ZERO:
        x = cast_to(x, np.dtype(np.float64))
        x = np.where(np.isinf(x), np.nan, x)
    return cast_to(x, dtype, saturate=saturate)


@op("Cast")
def cast_by_name(x: Tensor, *, to: str) -> Tensor:
    from onnx import TensorProto

    return cast_to(x, dtype_of_code(choose("to", to, dict(TensorProto.DataType.items()))))


@op("BitCast", Trait.ELEMENTWISE, Trait.EXACT, since=26)
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = dtype_of_code(to)
    same_width = dtype != STRING and _bits(dtype) == _bits(x.dtype)
    require(same_width, f"{dtype_name(dtype)} is not as wide as {dtype_name(x.dtype)}")
    return x.view(np.uint8) != 0 if dtype.kind == "b" else x.view(dtype)


def _bits(dtype: DType) -> int:
    if dtype in INTEGERS:
        return ml_dtypes.iinfo(dtype).bits
    return ml_dtypes.finfo(dtype).bits if dtype in FLOATS else 8 * dtype.itemsize


def cast_to(x: Tensor, dtype: DType, *, saturate: int = True, round_mode: str = "up") -> Tensor:
    """`x` converted as by Cast. Floats are rounded once; integers truncate and wrap.

    `saturate` concerns only the 8-bit floats, and `round_mode` only float8_e8m0fnu.
    """
    rounds_up_from = choose("round_mode", round_mode, _ROUNDS_UP_FROM)
    if x.dtype == dtype and dtype not in _SATURATING:
        return x
    require(dtype.kind != "c", "it cannot cast to a complex type")
    if dtype.itemsize > x.itemsize:
        reserve(x.shape, dtype.itemsize)
    if dtype == STRING:
        return _formatted(x)
    x = _parsed(x, dtype) if x.dtype == STRING else _native(x)
    if dtype == _POWERS_OF_TWO:
        return _power_of_two(x, saturate, rounds_up_from)
    if dtype in _NARROW_INTEGERS:
        return x.astype(np.int64).astype(dtype)
    if dtype == np.float16 and x.dtype == np.float32 and x.size >= half.PIECE:
        return half.to_float16(x)
    if dtype in NARROW_FLOATS and dtype != np.float16:
        x = _float32_for_rounding(x)
    if saturate and dtype in _SATURATING:
        largest = float(ml_dtypes.finfo(dtype).max)
        x = np.asarray(x.clip(-largest, largest))
    return x.astype(dtype, copy=False)


def _native(x: Tensor) -> Tensor:
    """The same values in one of NumPy's own dtypes, which convert to every other."""
    if x.dtype in _NARROW_INTEGERS:
        return x.astype(np.int8)
    return x.astype(np.float32) if x.dtype in NARROW_FLOATS else x


def _float32_for_rounding(x: Tensor) -> Tensor:
    """Round to odd in float32, so that ml_dtypes' second rounding is as good as a single one."""
    if np.can_cast(x.dtype, np.float32):
        return x.astype(np.float32, copy=False)
    near = x.astype(np.float32)
    bits = near.view(np.uint32)
    bits -= np.abs(near) > np.abs(x.astype(np.float64))
    bits |= (near != x) & ~np.isnan(near)
    return near


# The least fraction, of `frexp`'s from 0.5 to 1, that goes to the next power of two.
_ROUNDS_UP_FROM = {"up": float(np.nextafter(0.5, 1)), "nearest": 0.75, "down": 1.0}


def _power_of_two(x: Tensor, saturate: int, rounds_up_from: float) -> Tensor:
    size = np.abs(x.astype(np.float64))
    bounded = size.clip(2.0**-127, 2.0**127)
    fraction, exponent = np.frexp(bounded)
    biased = exponent + 126 + (fraction >= rounds_up_from)
    invalid = np.isnan(size) if saturate else size != bounded
    return np.where(invalid, 255, biased).astype(np.uint8).view(_POWERS_OF_TWO)


def _formatted(x: Tensor) -> Tensor:
    """Format numbers as strings: no exponent, and the fewest digits that read back the same."""
    reserve(x.shape, _BYTES_PER_STRING)
    return np.array([_text(number) for number in _native(x).ravel()], STRING).reshape(x.shape)


def _text(number: Any) -> str:
    check_deadline()
    if not isinstance(number, np.floating):
        return str(int(number))
    text = np.format_float_positional(number, trim="-")
    return {"nan": "NaN", "inf": "INF", "-inf": "-INF"}.get(text, text)


def _parsed(texts: Tensor, dtype: DType) -> Tensor:
    parse, wide = (_wrapped_integer, np.uint64) if dtype in INTEGERS else (float, np.float64)
    numbers = []
    for text in texts.ravel():
        check_deadline()
        try:
            numbers.append(parse(text))
        except (ValueError, OverflowError):
            raise GraphrunError(f"the string {text[:60]!r} is no {dtype_name(dtype)}") from None
    return np.array(numbers, wide).reshape(texts.shape)


def _wrapped_integer(text: str) -> int:
    try:
        return int(text) % 2**64
    except ValueError:
        return int(float(text)) % 2**64
