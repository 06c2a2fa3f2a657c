"""Saving ONNX files. Weights stream to the disk, as protobuf would hold them twice more."""

from pathlib import Path
from typing import BinaryIO

import onnx

from graphrun.errors import require
from graphrun.formats.onnx.wire import GRAPH_INITIALIZER, MODEL_GRAPH, TENSOR_RAW_DATA, field_start
from graphrun.formats.onnx.writer import to_proto
from graphrun.formats.storage.atomic import replacing, write_with_weights
from graphrun.formats.tensors.raw import raw_chunks, raw_size
from graphrun.ir import Program, Tensor

# Protobuf reads no message of 2 GiB, and fails on some that come close.
LARGEST_FILE = (2 << 30) - (1 << 20)
# Shape inference needs the values of small tensors, so those stay in the model.
_LARGE_FROM = 1024
# Runtimes can map external data only from offsets that are multiples of this.
_ALIGNMENT = 1 << 16

_DeferredTensors = list[tuple[onnx.TensorProto, Tensor]]


def write_onnx(program: Program, path: Path) -> list[Path]:
    weights: _DeferredTensors = []

    def defer(proto: onnx.TensorProto, array: Tensor) -> bool:
        if is_large := array.nbytes >= _LARGE_FROM:
            weights.append((proto, array))
        return is_large

    model = to_proto(program, defer)
    rest = model.ByteSize()
    require(rest < LARGEST_FILE, "without its weights, the model is still over ONNX's 2 GB.")
    if rest + sum(_size(array) + 16 for _, array in weights) < LARGEST_FILE:
        with replacing(path) as file:
            _write_inline(file, model, weights)
        return [path]
    return _write_external(path, model, weights)


def _size(array: Tensor) -> int:
    return raw_size(array.dtype, array.shape)


def _write_inline(file: BinaryIO, model: onnx.ModelProto, weights: _DeferredTensors) -> None:
    """Write a model with its weights inside.

    The main graph's initializers are written by hand, after the rest of that graph.
    """
    pending = {id(proto): array for proto, array in weights}
    initializers = [
        (proto.SerializeToString(), pending.pop(id(proto), None))
        for proto in model.graph.initializer
    ]
    for proto, array in weights:
        if id(proto) in pending:  # In an attribute or a subgraph.
            proto.raw_data = b"".join(raw_chunks(array))
    model.graph.ClearField("initializer")
    parts: list[tuple[bytes, Tensor | None]] = [(model.graph.SerializeToString(), None)]
    for head, data in initializers:
        size = 0 if data is None else _size(data)
        head += field_start(TENSOR_RAW_DATA, size) if size else b""
        parts.append((field_start(GRAPH_INITIALIZER, len(head) + size) + head, data))
    total = sum(len(head) + (0 if data is None else _size(data)) for head, data in parts)
    model.ClearField("graph")
    file.write(model.SerializeToString() + field_start(MODEL_GRAPH, total))
    for head, data in parts:
        file.write(head)
        file.writelines(() if data is None else raw_chunks(data))


def _write_external(path: Path, model: onnx.ModelProto, weights: _DeferredTensors) -> list[Path]:
    offsets, end = [], 0
    for _, array in weights:
        offsets.append(end + -end % (_ALIGNMENT if array.nbytes >= 1 << 20 else 64))
        end = offsets[-1] + _size(array)

    def write_weights(file: BinaryIO) -> None:
        for offset, (_, array) in zip(offsets, weights, strict=True):
            file.write(bytes(offset - file.tell()))
            file.writelines(raw_chunks(array))

    def model_naming(location: str) -> bytes:
        for offset, (proto, array) in zip(offsets, weights, strict=True):
            proto.data_location = onnx.TensorProto.EXTERNAL
            proto.ClearField("external_data")
            for key, value in (
                ("location", location),
                ("offset", offset),
                ("length", _size(array)),
            ):
                proto.external_data.add(key=key, value=str(value))
        return model.SerializeToString()

    return write_with_weights(path, ".onnx.data", write_weights, model_naming)
