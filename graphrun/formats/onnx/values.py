"""Values as the protobuf messages in ONNX's .pb files and test_data_set folders."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message

from graphrun.errors import GraphrunError, require
from graphrun.formats.onnx.writer import tensor_proto
from graphrun.formats.tensors.arrays import as_array, bytes_as_text
from graphrun.formats.tensors.protos import TensorReader
from graphrun.ir import MapType, OptionalType, SequenceType, Type, Value
from graphrun.ir.dtypes import STRING, code_of_dtype

_MESSAGES: dict[type, Any] = {
    SequenceType: onnx.SequenceProto,
    MapType: onnx.MapProto,
    OptionalType: onnx.OptionalProto,
}
# What sequences and optionals call the kind of their items.
_KINDS = {
    onnx.TensorProto: "tensor",
    onnx.SequenceProto: "sequence",
    onnx.MapProto: "map",
    onnx.OptionalProto: "optional",
}


def read_value_proto(data: memoryview, declared: Type | None, path: Path) -> Value:
    """Read a .pb file. The file does not say which message it holds, so the declared type must."""
    message = _MESSAGES.get(type(declared), onnx.TensorProto)
    try:
        proto = message.FromString(data)
    except DecodeError:
        proto = None
    if proto is None or (message is onnx.TensorProto and not proto.data_type):
        raise GraphrunError(f"it is cut short or damaged, or is not an ONNX {message.__name__}.")
    return _value(proto, TensorReader(path))


def stored_name(data: memoryview) -> str:
    """The name in a file that holds a TensorProto, if it does."""
    try:
        return str(onnx.TensorProto.FromString(data).name)  # type: ignore[arg-type]
    except DecodeError:
        return ""


def _value(proto: Any, tensors: TensorReader) -> Value:
    if isinstance(proto, onnx.TensorProto):
        return tensors.dense(proto)
    if isinstance(proto, onnx.SparseTensorProto):
        return tensors.sparse(proto).dense()
    if isinstance(proto, onnx.MapProto):
        keys = [*proto.keys, *map(bytes_as_text, proto.string_keys)]
        items = _value(proto.values, tensors)
        require(len(keys) == len(items), f"its map has {len(keys)} keys for {len(items)} values.")
        return dict(zip(keys, items, strict=True))
    held = [content for field, content in proto.ListFields() if field.message_type]
    if isinstance(proto, onnx.OptionalProto):
        return _value(held[0], tensors) if held else None
    return [_value(item, tensors) for items in held for item in items]


def value_proto(value: Value, name: str = "", declared: Type | None = None) -> Message:
    """A TensorProto, SequenceProto, MapProto or OptionalProto."""
    inner = getattr(declared, "element", None)
    if value is None or isinstance(declared, OptionalType):
        optional = onnx.OptionalProto(name=name)
        if value is not None:
            item = value_proto(value, declared=inner)
            getattr(optional, f"{_set_kind(optional, item)}_value").CopyFrom(item)
        return optional
    if isinstance(value, list):
        return _sequence_proto([value_proto(item, declared=inner) for item in value], name)
    if isinstance(value, dict):
        keys = as_array(list(value), declared.key if isinstance(declared, MapType) else None)
        items = _sequence_proto([value_proto(item) for item in value.values()], "")
        proto = onnx.MapProto(name=name, key_type=code_of_dtype(keys.dtype), values=items)
        if keys.dtype == STRING:
            proto.string_keys.extend(key.encode(errors="surrogateescape") for key in keys)
        else:
            proto.keys.extend(keys.tolist())
        return proto
    # Python's floats come only from maps, whose values are float32.
    return tensor_proto(as_array(value, np.dtype("f4") if type(value) is float else None), name)


def _sequence_proto(items: list[Message], name: str) -> onnx.SequenceProto:
    sequence = onnx.SequenceProto(name=name, elem_type=onnx.SequenceProto.TENSOR)
    for item in items:
        getattr(sequence, f"{_set_kind(sequence, item)}_values").append(item)
    return sequence


def _set_kind(container: Any, item: Any) -> str:
    kind = _KINDS[type(item)]
    container.elem_type = getattr(container, kind.upper())
    return kind
