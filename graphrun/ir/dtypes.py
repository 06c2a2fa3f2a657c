"""Element types: NumPy's, ml_dtypes' small ones, and their numbers and names in ONNX."""

from functools import cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from graphrun.errors import GraphrunError, suggestion

DType: TypeAlias = np.dtype[Any]

STRING: DType = np.dtype(object)

# In the order of their numbers in ONNX, from 1. Asking onnx would take longer than a warm start.
_NAMES = (
    "float32 uint8 int8 uint16 int16 int32 int64 object bool float16 float64 uint32 uint64 "
    "complex64 complex128 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz uint4 "
    "int4 float4_e2m1fn float8_e8m0fnu uint2 int2 float6_e2m3fn float6_e3m2fn"
)
_BY_CODE: dict[int, DType] = {code: np.dtype(name) for code, name in enumerate(_NAMES.split(), 1)}
_CODES = {dtype: code for code, dtype in _BY_CODE.items()}

DTYPES = tuple(_CODES)
FLOATS = frozenset(dtype for dtype in DTYPES if "float" in dtype.name)
INTEGERS = frozenset(dtype for dtype in DTYPES if "int" in dtype.name)
# Computed in float32 and rounded once.
NARROW_FLOATS = frozenset(dtype for dtype in FLOATS if dtype.itemsize < 4)


def integer_bounds(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer dtype."""
    info = ml_dtypes.iinfo(dtype)
    return int(info.min), int(info.max)


def dtype_name(dtype: DType) -> str:
    return "string" if dtype == STRING else dtype.name


def dtype_named(name: str) -> DType:
    by_name = {dtype_name(dtype): dtype for dtype in DTYPES}
    if name not in by_name:
        raise GraphrunError(f"unknown dtype {name!r}.{suggestion(name, by_name)}")
    return by_name[name]


def dtype_of_code(code: int) -> DType:
    """The dtype that a number in a TensorProto, or in an attribute like Cast's `to`, stands for."""
    if code not in _BY_CODE:
        raise GraphrunError(f"{code} is not the number of an ONNX element type")
    return _BY_CODE[code]


def code_of_dtype(dtype: DType) -> int:
    if dtype not in _CODES:
        raise GraphrunError(f"ONNX has no element type {dtype}")
    return _CODES[dtype]


@cache
def schema_name(dtype: DType) -> str:
    """How ONNX's schemas and onnxruntime spell a dtype: `float`, `double`, `float8e5m2`."""
    from onnx import TensorProto

    return TensorProto.DataType.Name(code_of_dtype(dtype)).lower()


def is_plain(dtype: DType) -> bool:
    """Whether its elements are 1, 2, 4 or 8 bytes that can be moved as they are."""
    return dtype in _CODES and dtype != STRING and dtype.itemsize <= 8
