"""Lists and arrays to arrays of a given dtype. Floats may be rounded; nothing else may change."""

import math
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError, require
from graphrun.ir import Tensor, dtypes
from graphrun.ir.dtypes import STRING, DType, dtype_name, float_info, integer_bounds, is_onnx_dtype
from graphrun.limits import reserve

# JSON has no such numbers, so it carries them as strings.
_NAMED_NUMBERS = {
    sign + name: float(sign + name)
    for sign in ("", "+", "-")
    for name in ("nan", "inf", "infinity")
}
_ONLY_STR = frozenset({str})


def bytes_as_text(data: bytes) -> str:
    """Decode an ONNX string, which may hold any bytes.

    Those that are not UTF-8 become surrogates.
    """
    return data.decode(errors="surrogateescape")


def as_array(value: Any, dtype: DType | None) -> Tensor:
    """`value` as an aligned array in C order. With no `dtype`, it keeps its own."""
    array = _unconverted(value)
    reserve(array.shape, max(array.itemsize, dtype.itemsize if dtype else 1))
    if dtype == STRING and (strings := plain_strings(array)) is not None:
        return strings
    if array.dtype.kind in "OSUT":
        items = array.reshape(-1).tolist()
        if dtype == STRING or (dtype is None and items and isinstance(items[0], str | bytes)):
            return np.array([_string(item) for item in items], STRING).reshape(array.shape)
        array = _numbers(items, dtype).reshape(array.shape)
    elif (
        dtype is not None and array.dtype == f"V{dtype.itemsize}" and not is_onnx_dtype(array.dtype)
    ):
        array = array.view(dtype)  # How NumPy's own files hold bfloat16 and the like.
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    known = is_onnx_dtype(array.dtype) or (dtype is not None and array.dtype.kind in "fc")
    if not known:
        raise GraphrunError(f"ONNX has no element type {array.dtype}.")
    if dtype is not None and array.dtype != dtype:
        array = _cast(array, dtype)
    return np.asarray(array, order="C") if array.flags.aligned else np.array(array, order="C")


def plain_strings(array: Tensor) -> Tensor | None:
    """The array as strings in C order, or None if it holds anything to decode or refuse."""
    kind = array.dtype.kind
    is_plain = kind == "U" or (kind == "O" and _ONLY_STR.issuperset(map(type, array.ravel())))
    return np.asarray(array, STRING, order="C") if is_plain else None


def widened(array: Tensor) -> Tensor:
    """The same numbers in one of NumPy's own dtypes, if they were in one from ml_dtypes."""
    if array.dtype.type.__module__ != "ml_dtypes":
        return array
    return array.astype(np.float32 if array.dtype in dtypes.FLOATS else np.int8)


def _unconverted(value: Any) -> Tensor:
    """Make an array without converting its values.

    Python's own values stay objects, as NumPy would blur big integers and mixed kinds.
    """
    masked = isinstance(value, np.ndarray) and hasattr(value, "mask") and np.any(value.mask)
    require(not masked, "some of its values are masked. Fill them first.")
    try:
        plain = isinstance(value, list | tuple | int | float | str | bytes)
        return np.array(value, object) if plain else np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise GraphrunError(f"it is not an array: {error}") from None


def _string(item: Any) -> str:
    if isinstance(item, bytes):
        return bytes_as_text(item)
    if not isinstance(item, str):
        raise _type_error(item, "a string")
    return str(item)


def _number(item: Any) -> int | float | complex:
    if isinstance(item, np.generic | np.ndarray) and not item.ndim:
        item = item.item()
    if isinstance(item, str):
        item = _NAMED_NUMBERS.get(item.lower(), item)
    if not isinstance(item, int | float | complex):
        raise _type_error(item, "a number")
    return item


def _type_error(item: Any, wanted: str) -> GraphrunError:
    if isinstance(item, list | tuple | np.ndarray):
        return GraphrunError("its rows are not all of the same length.")
    shown = "null" if item is None else repr(item)[:60]
    return GraphrunError(f"it holds {shown}, which is not {wanted}.")


def _numbers(items: list[Any], dtype: DType | None) -> Tensor:
    """Python's numbers in a dtype that holds them as exactly as `dtype` needs."""
    if not set(map(type, items)) <= {bool, int, float}:
        items = [_number(item) for item in items]
    kinds = set(map(type, items))
    if dtype is not None and dtype in dtypes.INTEGERS and complex not in kinds:
        least, greatest = integer_bounds(dtype)
        for item in items:
            if not (least <= item <= greatest and item == int(item)):
                raise _range_error(item, dtype)
        return np.array([int(item) for item in items], np.int64 if least else np.uint64)
    widest = next((kind for kind in (complex, float, int, bool) if kind in kinds), float)
    try:
        return np.array(items, float if widest is int and dtype is not None else widest)
    except OverflowError:
        raise GraphrunError("it holds a number that is too large.") from None


def _cast(array: Tensor, dtype: DType) -> Tensor:
    given = array.dtype
    if dtype == STRING or (given.kind == "c" and dtype.kind != "c"):
        require(not array.size, f"it is {dtype_name(given)}, but must be {dtype_name(dtype)}.")
        return np.empty(array.shape, dtype)
    array = widened(array)  # Not every pair of the small types has a cast.
    keeps = _keeps_size if dtype in dtypes.FLOATS or dtype.kind == "c" else _keeps_value
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        if dtype == np.float32 and not np.isinf(result).any():  # It can overflow in no other way.
            return result
        kept = keeps(array, result)
    if not kept.all():
        lead = f"it is {dtype_name(given)}, and must be {dtype_name(dtype)}: "
        raise _range_error(array[~kept].ravel()[0].item(), dtype, lead)
    return result


def _keeps_value(source: Tensor, result: Tensor) -> Tensor:
    if result.dtype.kind == "b":
        return (source == 0) | (source == 1)
    least, greatest = integer_bounds(result.dtype)
    if source.dtype.kind == "f":  # Both bounds are powers of two, and so exact.
        wide = source.astype(np.float64)
        return (wide >= float(least)) & (wide < float(greatest + 1)) & (wide % 1 == 0)
    whole = source.view(np.uint8) if source.dtype.kind == "b" else source
    return (whole >= least) & (whole <= greatest)


def _keeps_size(source: Tensor, result: Tensor) -> Tensor:
    """Mark the elements that a cast did not overflow.

    Where rounding did no more than round. Some small floats saturate, or have no infinity.
    """
    same_kind = (np.isfinite(source) == np.isfinite(result)) & (
        np.isnan(source) == np.isnan(result)
    )
    if result.dtype.itemsize > 1:
        return same_kind
    info = float_info(result.dtype)
    too_large = np.abs(source.astype(np.float64)) > float(info.max) * (1 + float(info.eps) / 2)
    return same_kind & ~(too_large & np.isfinite(source))


def _range_error(number: Any, dtype: DType, lead: str = "") -> GraphrunError:
    name = dtype_name(dtype)
    shown = "a number" if isinstance(number, int) and number.bit_length() > 128 else number
    if dtype.kind == "b":
        return GraphrunError(f"{lead}{shown} is neither 0 nor 1, so it cannot be a bool.")
    if (
        dtype in dtypes.INTEGERS
        and isinstance(number, float)
        and math.isfinite(number)
        and number % 1
    ):
        return GraphrunError(f"{lead}{shown} is not a whole number, and {name} would cut it short.")
    return GraphrunError(f"{lead}{shown} is outside the range of {name}, and would overflow.")
