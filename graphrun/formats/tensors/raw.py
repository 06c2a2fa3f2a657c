"""Tensors as the little-endian bytes that ONNX and safetensors files hold."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from graphrun.errors import GraphrunError, require
from graphrun.formats.storage.mapping import mapped_file, release
from graphrun.ir import Tensor, TensorType
from graphrun.ir.dtypes import DTYPES, STRING, DType, code_of_dtype
from graphrun.ir.types import MAX_RANK
from graphrun.limits import reserve

# Elements of under a byte, which ONNX packs, and how many bits each has.
PACKED_BITS = {
    dtype: bits
    for dtype in DTYPES
    for stem, bits in (("int2", 2), ("int4", 4), ("float4", 4), ("float6_", 6))
    if stem in dtype.name
}
_ELEMENTS_PER_CHUNK = 1 << 20


def checked_shape(dims: Sequence[int]) -> tuple[int, ...]:
    """Check that NumPy can make an array of a shape that comes from a file."""
    shape = tuple(dims)
    require(len(shape) <= MAX_RANK, f"it has {len(shape)} dimensions; the most is {MAX_RANK}.")
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >> 58:
        raise GraphrunError(f"its shape {list(shape)} is impossible.")
    return shape


def raw_size(dtype: DType, shape: Sequence[int]) -> int:
    return (math.prod(shape) * PACKED_BITS.get(dtype, 8 * dtype.itemsize) + 7) // 8


def from_raw(raw: bytes | memoryview, dtype: DType, shape: tuple[int, ...]) -> Tensor:
    """Read bytes as a tensor. It is a view of `raw`, unless its elements are packed."""
    require(dtype != STRING, "strings cannot be stored as raw bytes.")
    if len(raw) != (size := raw_size(dtype, shape)):
        raise GraphrunError(
            f"{TensorType(dtype, shape)} takes {size:,} bytes, but it has {len(raw):,}."
        )
    if dtype in PACKED_BITS:
        reserve(shape)
        code = code_of_dtype(dtype)
        return numpy_helper.to_array(
            onnx.TensorProto(data_type=code, dims=shape, raw_data=bytes(raw))
        )
    array = np.frombuffer(raw, dtype).reshape(shape)
    if dtype.kind == "b" and array.view(np.uint8).max(initial=0) > 1:
        return np.asarray(array.view(np.uint8) != 0)  # Machine code counts on 0 and 1.
    return array


def raw_chunks(array: Tensor) -> Iterator[bytes]:
    """The bytes of `array` in pieces, so that a large one is never in memory twice."""
    if file := mapped_file(array):
        file.check_unchanged()
    if not array.flags.c_contiguous and array.ndim > 1 and array.dtype not in PACKED_BITS:
        # By whole rows, which is many times faster than by elements for a transposed weight.
        step = max(1, _ELEMENTS_PER_CHUNK * len(array) // array.size)
        yield from (array[at : at + step].tobytes() for at in range(0, len(array), step))
        release(array)
        return
    flat = array.reshape(-1) if array.flags.c_contiguous else array.squeeze().flat
    for start in range(0, array.size, _ELEMENTS_PER_CHUNK):
        chunk = flat[start : start + _ELEMENTS_PER_CHUNK]
        packed = array.dtype in PACKED_BITS
        yield numpy_helper.from_array(chunk).raw_data if packed else chunk.tobytes()
        release(chunk)
