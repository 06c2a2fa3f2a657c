"""Tensors, sequences and maps as JSON, with every bit of each number kept."""

import base64
import binascii
import math
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError, located, require, suggestion
from graphrun.formats.tensors.arrays import as_array, widened
from graphrun.formats.tensors.raw import checked_shape
from graphrun.ir import MapType, OptionalType, SequenceType, Tensor, TensorType, Type, Value
from graphrun.ir.dtypes import FLOATS, STRING, DType, dtype_name, dtype_named

_TENSOR_KEYS = ("dtype", "shape", "data")
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def tensor_from_json(data: Any, dtype: DType | None, shape: list[int] | None = None) -> Tensor:
    """Convert JSON data to a tensor.

    `data` is nested, or flat if there is a `shape`. Complex numbers are [real, imaginary].
    """
    if dtype is not None and dtype.kind == "c" and not isinstance(data, np.ndarray):
        parts = as_array(data, np.finfo(dtype).dtype)
        paired = not parts.size or parts.shape[-1:] == (2,)
        require(paired, "write each complex number as [real, imaginary].")
        array = parts.view(dtype)[..., 0] if parts.size else np.zeros(0, dtype)
    else:
        array = as_array(_with_bytes(data) if dtype == STRING else data, dtype)
    if shape is None or array.shape == tuple(shape):
        return array
    needed = math.prod(checked_shape(shape))
    if array.ndim > 1:
        raise GraphrunError(f"it is nested as {list(array.shape)}, but the shape is {shape}.")
    require(
        array.size == needed,
        f"it has {array.size:,} values, but the shape {shape} needs {needed:,}.",
    )
    return array.reshape(shape)


def is_tensor_object(value: Any) -> bool:
    return isinstance(value, dict) and "data" in value and ("dtype" in value or "shape" in value)


def value_from_json(value: Any, declared: Type | None) -> Value:
    """Convert parsed JSON to what `as_value` needs for a value of the declared type."""
    match declared:
        case OptionalType(element):
            return None if value is None else value_from_json(value, element)
        case SequenceType(element) if isinstance(value, list):
            return [value_from_json(item, element) for item in value]
        case MapType(key, element) if isinstance(value, dict):
            return {_key(name, key): value_from_json(item, element) for name, item in value.items()}
    dtype = declared.dtype if isinstance(declared, TensorType) else None
    if is_tensor_object(value):
        return _from_object(value, dtype)
    return value if dtype is None else tensor_from_json(value, dtype)


def _from_object(value: dict[str, Any], declared: DType | None) -> Tensor:
    for key in value.keys() - set(_TENSOR_KEYS):
        raise GraphrunError(f"a tensor has no key {key!r}.{suggestion(key, _TENSOR_KEYS)}")
    shape = value.get("shape")
    if shape is not None:
        with located("shape"):
            shape = as_array(shape, np.dtype(np.int64)).reshape(-1).tolist()
    dtype = dtype_named(str(value["dtype"])) if "dtype" in value else declared
    with located("data"):
        return tensor_from_json(value["data"], dtype, shape)


def _key(name: str, dtype: DType) -> str | int:
    try:
        return name if dtype == STRING else int(name)
    except ValueError:
        raise GraphrunError(f"the key {name[:60]!r} is not a whole number.") from None


def _with_bytes(data: Any) -> Any:
    if isinstance(data, list):
        return [_with_bytes(item) for item in data]
    if not (isinstance(data, dict) and data.keys() == {"base64"}):
        return data
    try:
        return base64.b64decode(data["base64"], validate=True)
    except (binascii.Error, TypeError, ValueError):
        raise GraphrunError("its base64 is not valid.") from None


def string_to_json(text: str) -> str | dict[str, str]:
    """A string as it is, or in base64 if it stands for bytes that are not UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return {"base64": base64.b64encode(text.encode(errors="surrogateescape")).decode()}
    return text


def flat_data(array: Tensor) -> list[Any]:
    """The elements in C order. Floats have the fewest digits that read back the same."""
    flat = widened(array).reshape(-1)
    if flat.dtype == STRING:
        return [string_to_json(item) for item in flat]
    if flat.dtype.kind == "c":
        return [list(pair) for pair in zip(flat_data(flat.real), flat_data(flat.imag), strict=True)]
    if flat.dtype not in FLOATS:
        return flat.tolist()
    if flat.itemsize < 8:
        with np.errstate(all="ignore"):
            short = flat.astype(str).astype(np.float64)
            flat = np.where(short.astype(flat.dtype) == flat, short, flat)
    return [x if math.isfinite(x) else _NOT_FINITE[str(x)] for x in flat.tolist()]


def value_to_json(value: Value) -> Any:
    """Convert a value to JSON.

    A tensor is a nested list, or an object if it is empty and a list cannot show its shape.
    """
    if isinstance(value, list):
        return [value_to_json(item) for item in value]
    if isinstance(value, dict):
        return {str(key): value_to_json(item) for key, item in value.items()}
    if not isinstance(value, np.ndarray | np.generic | float):
        return value
    array = np.asarray(value)
    if not array.size and array.ndim > 1:
        return {"dtype": dtype_name(array.dtype), "shape": list(array.shape), "data": []}
    nested = flat_data(array)
    for size in reversed(array.shape[1:]):
        nested = [nested[at : at + size] for at in range(0, len(nested), size)]
    return nested if array.ndim else nested[0]
