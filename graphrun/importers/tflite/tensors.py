"""A subgraph's tensors: their types, their quantization and their stored values."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import tflite

from graphrun.errors import GraphrunError, located, require
from graphrun.formats.failures import damaged
from graphrun.formats.tensors.raw import checked_shape, from_raw
from graphrun.ir import Tensor, TensorType
from graphrun.ir.dtypes import INTEGERS, STRING, DType, dtype_named
from graphrun.limits import check_deadline, reserve

# By the schema's numbers. A resource is a variable's handle, and a variant a list of tensors.
_TYPES = (
    *("float32", "float16", "int32", "uint8", "int64", "string", "bool", "int16", "complex64"),
    *("int8", "float64", "complex128", "uint64", "resource", "variant", "uint32", "uint16"),
    *("int4", "bfloat16", "int2", "uint4", "float8_e4m3fn", "float8_e5m2"),
)
# Where a Tensor lists this field in its vtable. The `tflite` package does not know it yet.
_EXTERNAL_BUFFER = 24
_INDEX_VECTORS = {1: tflite.Int32Vector, 2: tflite.Uint16Vector, 3: tflite.Uint8Vector}


@dataclass(frozen=True)
class Quantization:
    """How an integer `q` maps to `(q - zero_point) * scale`. Several scales run along `axis`."""

    dtype: DType
    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int


@dataclass(frozen=True, eq=False)
class TfliteTensor:
    """A tensor as the file declares it. `signature` is its `shape` with None for a free size."""

    name: str
    dtype: DType | None
    shape: tuple[int, ...]
    signature: tuple[int | None, ...]
    quantization: Quantization | None
    value: Tensor | None
    is_handle: bool
    is_state: bool

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.signature)


def read_tensor(table: Any, name: str, model: Any, data: memoryview) -> TfliteTensor:
    with located(f"tensor {name!r}"):
        require(0 <= table.Type() < len(_TYPES), f"its type, number {table.Type()}, is unknown.")
        kind = _TYPES[table.Type()]
        dtype = None if kind in ("resource", "variant") else dtype_named(kind)
        listed = numbers(table, "Shape")
        shape = checked_shape([1 if size == -1 else size for size in listed])
        signature = tuple(n if n >= 0 else None for n in numbers(table, "ShapeSignature") or listed)
        require(len(signature) == len(shape), "its two shapes differ in rank.")
        require(
            not table._tab.Offset(_EXTERNAL_BUFFER),
            "its data is in a separate file, which graphrun cannot read. "
            "Convert the model with its weights inside.",
        )
        raw, value = buffer_data(model, table.Buffer(), data), None
        if dtype is not None and not table.IsVariable() and (raw or table.Sparsity()):
            value = _value(raw, dtype, shape, table.Sparsity())
        if kind == "int2":  # ONNX has two bits only from opset 25 on.
            require(value is not None, "it is int2, which graphrun imports only for weights.")
            assert value is not None
            value = value.astype(np.int8).astype(dtype := dtype_named("int4"))
        quantization = _quantization(table.Quantization(), dtype, shape)
        if table.IsVariable() and quantization:  # A recurrent layer is computed in float32.
            dtype, quantization = np.dtype(np.float32), None
        flags = kind == "resource", table.IsVariable()
        return TfliteTensor(name, dtype, shape, signature, quantization, value, *flags)


def numbers(table: Any, field: str) -> list[Any]:
    """A vector of numbers, which is empty if the file leaves it out."""
    vector = getattr(table, f"{field}AsNumpy")()
    return vector.tolist() if isinstance(vector, np.ndarray) else []


def item(table: Any, field: str, index: int) -> Any:
    """Give one table of a vector, checking the index, which FlatBuffers does not."""
    if not 0 <= index < getattr(table, f"{field}Length")():
        raise damaged("TFLite", f"its {field} have no item {index}")
    return getattr(table, field)(index)


def union(kind: Any, table: Any) -> Any:
    member = kind()
    member.Init(table.Bytes, table.Pos)
    return member


def text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def buffer_data(model: Any, index: int, data: memoryview) -> memoryview:
    buffer = item(model, "Buffers", index) if index else None
    if buffer and buffer.Offset() > 1:  # Large models keep their weights after the FlatBuffer.
        end = buffer.Offset() + buffer.Size()
        require(end <= len(data), "its data lies past the end of the file, which is cut short.")
        return data[buffer.Offset() : end]
    return memoryview(buffer.DataAsNumpy() if buffer and buffer.DataLength() else b"")


def _value(raw: memoryview, dtype: DType, shape: tuple[int, ...], sparsity: Any) -> Tensor:
    if sparsity:
        return _dense(from_raw(raw, dtype, (len(raw) // dtype.itemsize,)), shape, sparsity)
    if dtype != STRING:
        return from_raw(raw, dtype, shape)
    require(len(raw) >= 4 * (math.prod(shape) + 2), "it has fewer strings than its shape says.")
    offsets = np.frombuffer(raw, "<i4", math.prod(shape) + 1, offset=4).tolist()
    require(offsets == sorted(offsets), "its strings overlap.")
    try:
        texts = [str(raw[start:end], "utf-8") for start, end in pairwise(offsets)]
    except UnicodeDecodeError:
        raise GraphrunError("its strings are not UTF-8, as ONNX's must be.") from None
    return np.array(texts, object).reshape(shape)


def _dense(values: Tensor, shape: tuple[int, ...], sparsity: Any) -> Tensor:
    """Expand a sparse tensor. Its levels come in traversal order: the axes, then a block's.

    Each level is dense, or lists the indices under each entry of the level before, as CSR does.
    """
    order, blocked = numbers(sparsity, "TraversalOrder"), numbers(sparsity, "BlockMap")
    levels = [item(sparsity, "DimMetadata", at) for at in range(len(order))]
    require(sorted(order) == list(range(len(shape) + len(blocked))), "its sparse axes are wrong.")
    require(all(0 <= axis < len(shape) for axis in blocked), "its sparse blocks are wrong.")
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    steps += [steps[axis] for axis in blocked]
    for inner, axis in enumerate(blocked, len(shape)):
        steps[axis] *= levels[order.index(inner)].DenseSize()
    reserve(shape, values.itemsize)
    places = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        check_deadline()
        if level.Format() == tflite.DimensionType.DENSE:
            count = level.DenseSize()
            require(0 < count * places.size <= math.prod(shape), "its sparse sizes are wrong.")
            reserve([count, places.size], 8)
            places = (places[:, None] + np.arange(count) * steps[axis]).ravel()
        else:
            segments = _indices(level.ArraySegmentsType(), level.ArraySegments())
            indices = _indices(level.ArrayIndicesType(), level.ArrayIndices())
            is_whole = segments.size == places.size + 1 and segments[-1] == indices.size
            require(is_whole and segments[0] == 0, "its segments are wrong.")
            require((np.diff(segments) >= 0).all(), "its segments are out of order.")
            places = np.repeat(places, np.diff(segments)) + indices * steps[axis]
    require(places.size == values.size, f"it has {values.size} values for {places.size} places.")
    require(((places >= 0) & (places < math.prod(shape))).all(), "its sparse indices are wrong.")
    dense = np.zeros(shape, values.dtype)
    np.put(dense, places, values)
    return dense


def _indices(kind: int, table: Any) -> Tensor:
    require(kind in _INDEX_VECTORS and table, "its sparse indices are missing.")
    return np.array(numbers(union(_INDEX_VECTORS[kind], table), "Values"), np.int64)


def _quantization(table: Any, dtype: DType | None, shape: tuple[int, ...]) -> Quantization | None:
    if table is None or dtype is None or dtype not in INTEGERS:
        return None
    if table.DetailsType():
        raise GraphrunError(
            "it is quantized by blocks or in a custom way, which graphrun cannot import. "
            "Convert the model with a scale for each tensor or channel."
        )
    scales, zero_points = numbers(table, "Scale"), numbers(table, "ZeroPoint") or [0]
    if not any(scales):
        return None
    # Older converters give a depthwise convolution's bias the axis of its weights.
    axis = table.QuantizedDimension() if len(shape) > 1 and len(scales) > 1 else 0
    fits = len(scales) == 1 or (axis >= 0 and shape[axis : axis + 1] == (len(scales),))
    require(fits and len(zero_points) in (1, len(scales)), "its scales do not fit its shape.")
    zero_points *= len(scales) // len(zero_points)
    return Quantization(dtype, tuple(scales), tuple(zero_points), axis)
