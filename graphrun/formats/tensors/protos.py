"""ONNX's tensor messages to arrays."""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphrun.errors import GraphrunError, located, require
from graphrun.formats.storage.external import ExternalFiles
from graphrun.formats.tensors.arrays import bytes_as_text
from graphrun.formats.tensors.raw import PACKED_BITS, checked_shape, from_raw, raw_size
from graphrun.ir import SparseTensor, Tensor
from graphrun.ir.dtypes import STRING, DType, dtype_of_code

# Shape inference reads small tensors, so those are loaded even when weights are not.
_SMALL_ELEMENTS = 1024


class TensorReader:
    """Converts tensor messages to arrays.

    `path` is the file being read, or its external data. Without `weights`, large tensors may be
    stand-in zeros.
    """

    def __init__(self, path: Path | ExternalFiles | None, weights: bool = True) -> None:
        self._files = path if isinstance(path, ExternalFiles) else ExternalFiles(path)
        self._weights = weights

    def dense(self, proto: onnx.TensorProto, raw: memoryview | None = None) -> Tensor:
        """Read a TensorProto.

        `raw` is the tensor's `raw_data`, if that was cut out before parsing.
        """
        try:
            array = self._array(proto, raw)
        except GraphrunError as error:
            raise type(error)(f"the tensor {proto.name!r}: {error}") from None
        array.flags.writeable = False
        return array

    def sparse(self, proto: onnx.SparseTensorProto) -> SparseTensor:
        values = self.dense(proto.values)
        indices = self.dense(proto.indices) if proto.HasField("indices") else np.zeros(0, np.int64)
        with located(f"the sparse tensor {proto.values.name!r}"):
            return SparseTensor(values, indices, tuple(proto.dims))

    def _array(self, proto: onnx.TensorProto, raw: bytes | memoryview | None) -> Tensor:
        dtype, shape = dtype_of_code(proto.data_type), checked_shape(proto.dims)
        skip = not self._weights and math.prod(shape) > _SMALL_ELEMENTS
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            place = _external_place(proto, raw_size(dtype, shape))
            if skip:
                self._files.check(*place)
                return _placeholder(dtype, shape)
            raw = self._files.part(*place)
        elif raw is None and proto.HasField("raw_data"):
            raw = proto.raw_data
        if not raw:
            return _from_typed_field(proto, dtype, shape)
        if skip and dtype in PACKED_BITS and len(raw) == raw_size(dtype, shape):
            return _placeholder(dtype, shape)
        return from_raw(raw, dtype, shape)


def _placeholder(dtype: DType, shape: tuple[int, ...]) -> Tensor:
    return np.broadcast_to(np.zeros((), dtype), shape)


def _external_place(proto: onnx.TensorProto, size: int) -> tuple[str, int, int]:
    fields = {entry.key: str(entry.value) for entry in proto.external_data}
    numbers = {"offset": fields.get("offset") or "0", "length": fields.get("length") or "0"}
    for key, text in numbers.items():
        valid = text.isdecimal() and len(text) < 20
        require(valid, f"the {key} of its external data, {text[:40]!r}, is not a count of bytes.")
    length = int(numbers["length"]) or size
    require(
        length == size, f"its external data has length {length:,}, but it takes {size:,} bytes."
    )
    return fields.get("location", ""), int(numbers["offset"]), size


def _from_typed_field(proto: onnx.TensorProto, dtype: DType, shape: tuple[int, ...]) -> Tensor:
    count, needed = (
        len(getattr(proto, helper.tensor_dtype_to_field(proto.data_type))),
        math.prod(shape),
    )
    if not needed and not count:
        return np.zeros(shape, dtype)
    if PACKED_BITS.get(dtype) in (2, 4):
        needed = raw_size(dtype, shape)
    needed *= 2 if dtype.kind == "c" else 1
    require(count == needed, f"its shape {list(shape)} needs {needed:,} values, not {count:,}.")
    if dtype == STRING:
        return np.array([bytes_as_text(item) for item in proto.string_data], STRING).reshape(shape)
    try:
        return numpy_helper.to_array(proto)
    except (ValueError, TypeError, OverflowError) as error:
        raise GraphrunError(f"it is damaged: {error}") from None
