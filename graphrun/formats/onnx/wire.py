"""Parse and write a large ONNX file without copying its weights.

Protobuf would copy each weight into the message, and again on the way out. So the weights' bytes
are cut from the message before it is parsed, and stay where they are in the mapped file.
"""

from collections.abc import Callable, Iterator

import onnx
from google.protobuf.message import DecodeError

MODEL_GRAPH, GRAPH_INITIALIZER, TENSOR_RAW_DATA = 7, 5, 9
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def parse_without_weights(data: memoryview) -> tuple[onnx.ModelProto, list[memoryview | None]]:
    """The model, and the `raw_data` cut from each initializer of its main graph."""
    weights: list[memoryview | None] = []

    def cut(raw_data: memoryview) -> bytes:
        weights[-1] = raw_data
        return b""

    def tensor(message: memoryview) -> bytes:
        weights.append(None)
        return _rewrite(message, TENSOR_RAW_DATA, cut)

    def graph(message: memoryview) -> bytes:
        return _rewrite(message, GRAPH_INITIALIZER, tensor)

    return onnx.ModelProto.FromString(_rewrite(data, MODEL_GRAPH, graph)), weights


def field_start(number: int, size: int) -> bytes:
    """What goes before the `size` bytes of a field's content."""
    return _encode(number << 3 | _DELIMITED) + _encode(size)


def _rewrite(message: memoryview, number: int, change: Callable[[memoryview], bytes]) -> bytes:
    """`message`, with `change` applied to the content of each field of that number."""
    key = number << 3 | _DELIMITED
    parts: list[bytes | memoryview] = []
    copied = 0
    for tag, start, content, end in _fields(message):
        if tag == key:
            changed = change(message[content:end])
            parts += [message[copied:start], field_start(number, len(changed)), changed]
            copied = end
    return b"".join([*parts, message[copied:]])


def _fields(message: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Each field's tag, and where the field starts, its content starts, and it ends."""
    start = 0
    while start < len(message):
        tag, content = _decode(message, start)
        if tag & 7 == _DELIMITED:
            size, content = _decode(message, content)
            end = content + size
        elif tag & 7 == _VARINT:
            end = _decode(message, content)[1]
        else:
            end = content + _FIXED_SIZES.get(tag & 7, len(message))
        if tag < 8 or end > len(message):
            raise DecodeError("a field is malformed or cut short")
        yield tag, start, content, end
        start = end


def _decode(message: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise DecodeError("a number is malformed or cut short")


def _encode(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encode(value >> 7)
