"""The safetensors format: a JSON header, then each tensor's bytes.

Its own library copies what it reads, and has no small floats for NumPy. Here tensors are views of
the file. A dtype that the format lacks is stored as bytes, with its name and shape in the metadata.
The bytes of strings are a JSON list.
"""

import json
from collections.abc import Mapping
from typing import Any, BinaryIO

import msgspec
import numpy as np

from graphrun.errors import GraphrunError, located, require
from graphrun.formats.storage.files import decoded
from graphrun.formats.storage.json_text import parse_json
from graphrun.formats.tensors.json_values import flat_data, tensor_from_json
from graphrun.formats.tensors.raw import checked_shape, from_raw, raw_chunks, raw_size
from graphrun.ir import Tensor
from graphrun.ir.dtypes import STRING, dtype_name, dtype_named

METADATA = "__metadata__"
_AS_BYTES = "graphrun.as_bytes"
_LARGEST_HEADER = 100_000_000
_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
# Only newer versions of the library know the last two, so we read them but do not write them.
_NAMES = {code: name for name, code in _CODES.items()} | {
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


def read_safetensors(data: memoryview) -> dict[str, Tensor]:
    size = int.from_bytes(data[:8], "little")
    require(
        bytes(data[8:9]) == b"{" and size <= min(len(data) - 8, _LARGEST_HEADER),
        "it is cut short, or is not a safetensors file.",
    )
    with located("its header"):
        header = parse_json(str(data[8 : 8 + size], "utf-8", "replace"))
    body, tensors = data[8 + size :], {}
    metadata = _converted(header.pop(METADATA, None), dict[str, Any] | None) or {}
    as_bytes = parse_json(_converted(metadata.get(_AS_BYTES, "{}"), str))
    as_bytes = _converted(as_bytes, dict[str, tuple[str, list[int]]])
    entries = _converted(header, dict[str, _HeaderEntry])
    total = sum(max(0, end - start) for start, end in (x.data_offsets for x in entries.values()))
    require(total <= len(body), "it is cut short, or its tensors overlap.")
    for name, entry in entries.items():
        with located(f"the tensor {name!r}"):
            tensors[name] = _tensor(body, entry, as_bytes.get(name))
    return tensors


def _converted(part: Any, kind: Any) -> Any:
    """Check that a part of the header is of that type."""
    try:
        return msgspec.convert(part, kind)
    except msgspec.ValidationError as error:
        raise GraphrunError(f"its header is damaged: {error}.") from None


def _tensor(
    body: memoryview, entry: _HeaderEntry, as_bytes: tuple[str, list[int]] | None
) -> Tensor:
    name, shape = as_bytes or (_NAMES.get(entry.dtype, entry.dtype), entry.shape)
    start, end = entry.data_offsets
    require(0 <= start <= end <= len(body), "its data lies past the end. The file is cut short.")
    if name == dtype_name(STRING):
        return tensor_from_json(parse_json(decoded(body[start:end], "utf-8")), STRING, shape)
    return from_raw(body[start:end], dtype_named(name), checked_shape(shape))


def write_safetensors(file: BinaryIO, tensors: Mapping[str, Tensor]) -> None:
    require(METADATA not in tensors, f"safetensors cannot hold a tensor named {METADATA!r}.")
    header: dict[str, Any] = {}
    as_bytes, end = {}, 0
    stored = {name: _storable(array) for name, array in tensors.items()}
    # The format allows no gaps. With the widest elements first, all are aligned without any.
    names = sorted(tensors, key=lambda name: -stored[name].itemsize)
    for name in names:
        array = tensors[name]
        dtype, size = dtype_name(array.dtype), raw_size(stored[name].dtype, stored[name].shape)
        code, shape = (_CODES[dtype], array.shape) if dtype in _CODES else ("U8", (size,))
        if dtype not in _CODES:
            as_bytes[name] = dtype, array.shape
        header[name] = {"dtype": code, "shape": shape, "data_offsets": (end, end + size)}
        end += size
    header = {name: header[name] for name in tensors}
    if as_bytes:
        header[METADATA] = {_AS_BYTES: json.dumps(as_bytes)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in names:
        file.writelines(raw_chunks(stored[name]))


def _storable(array: Tensor) -> Tensor:
    if array.dtype != STRING:
        return array
    return np.frombuffer(json.dumps(flat_data(array)).encode(), np.uint8)
