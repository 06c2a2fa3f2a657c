"""Element types: NumPy's, ml_dtypes' small ones, and their numbers and names in ONNX.

ml_dtypes takes a tenth of a warm start to import. So that waits until one of its dtypes is needed,
or one of the sets that hold them.
"""

from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from graphrun.concurrency import fork_guard
from graphrun.errors import GraphrunError, suggestion

DType: TypeAlias = np.dtype[Any]

STRING: DType = np.dtype(object)

# In the order of their numbers in ONNX, from 1. Asking onnx would take longer than a warm start.
_NAMES = (
    "float32 uint8 int8 uint16 int16 int32 int64 object bool float16 float64 uint32 uint64 "
    "complex64 complex128 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz uint4 "
    "int4 float4_e2m1fn float8_e8m0fnu uint2 int2 float6_e2m3fn float6_e3m2fn"
)
_NAMES_BY_CODE = dict(enumerate(_NAMES.split(), 1))
_SCHEMA_NAMES = {
    "float32": "float",
    "float64": "double",
    "object": "string",
    "float4_e2m1fn": "float4e2m1",
    "float6_e2m3fn": "float6e2m3",
    "float6_e3m2fn": "float6e3m2",
    "float8_e8m0fnu": "float8e8m0",
}
NUMPY_DTYPES: dict[int, DType] = {code: np.dtype(_NAMES_BY_CODE[code]) for code in range(1, 16)}
_NUMPY_CODES = {dtype: code for code, dtype in NUMPY_DTYPES.items()}

DTYPES: tuple[DType, ...]
FLOATS: frozenset[DType]
INTEGERS: frozenset[DType]
NARROW_FLOATS: frozenset[DType]  # Computed in float32 and rounded once.


def _ml_dtypes() -> Any:
    with fork_guard():
        import ml_dtypes

        return ml_dtypes


@cache
def _all_codes() -> dict[DType, int]:
    return {dtype_of_code(code): code for code in _NAMES_BY_CODE}


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Make the four sets of dtypes on first use."""
        if name not in ("DTYPES", "FLOATS", "INTEGERS", "NARROW_FLOATS"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        floats = frozenset(dtype for dtype in _all_codes() if "float" in dtype.name)
        globals().update(
            DTYPES=tuple(_all_codes()),
            FLOATS=floats,
            INTEGERS=frozenset(dtype for dtype in _all_codes() if "int" in dtype.name),
            NARROW_FLOATS=frozenset(dtype for dtype in floats if dtype.itemsize < 4),
        )
        return globals()[name]


def is_onnx_dtype(dtype: DType) -> bool:
    """Whether ONNX has this element type."""
    return dtype in _NUMPY_CODES or dtype in _all_codes()


def integer_bounds(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer dtype."""
    info = _ml_dtypes().iinfo(dtype)
    return int(info.min), int(info.max)


def float_info(dtype: DType) -> Any:
    """What `np.finfo` gives, for any float dtype."""
    return _ml_dtypes().finfo(dtype)


def dtype_name(dtype: DType) -> str:
    return "string" if dtype == STRING else dtype.name


def dtype_named(name: str) -> DType:
    by_name = {dtype_name(dtype): dtype for dtype in _all_codes()}
    if name not in by_name:
        raise GraphrunError(f"unknown dtype {name!r}.{suggestion(name, by_name)}")
    return by_name[name]


def dtype_of_code(code: int) -> DType:
    """The dtype that a number in a TensorProto, or in an attribute like Cast's `to`, stands for."""
    if code not in _NAMES_BY_CODE:
        raise GraphrunError(f"{code} is not the number of an ONNX element type")
    if code in NUMPY_DTYPES:
        return NUMPY_DTYPES[code]
    return np.dtype(getattr(_ml_dtypes(), _NAMES_BY_CODE[code]))


def code_of_dtype(dtype: DType) -> int:
    if not is_onnx_dtype(dtype):
        raise GraphrunError(f"ONNX has no element type {dtype}")
    return _NUMPY_CODES.get(dtype) or _all_codes()[dtype]


def schema_name(dtype: DType) -> str:
    """How ONNX's schemas and onnxruntime spell a dtype: `float`, `double`, `float8e5m2`."""
    name = _NAMES_BY_CODE[code_of_dtype(dtype)]
    return _SCHEMA_NAMES.get(name) or name.replace("_", "")


def is_plain(dtype: DType) -> bool:
    """Whether its elements are 1, 2, 4 or 8 bytes that can be moved as they are."""
    return is_onnx_dtype(dtype) and dtype != STRING and dtype.itemsize <= 8
