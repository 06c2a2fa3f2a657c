"""The leaves of a JSON graph as ours: types, tensors, notes and plain attribute values."""

import struct
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import UNSET

from graphrun.concurrency import cached_property
from graphrun.errors import GraphrunError, located, require, suggestion
from graphrun.formats.json.spec import Noted, TensorSpec, TypeSpec, shown
from graphrun.formats.onnx.reader import check_depth
from graphrun.formats.onnx.text import from_protobuf_json
from graphrun.formats.storage.external import ExternalFiles
from graphrun.formats.storage.files import refuse_placeholder
from graphrun.formats.tensors.json_values import tensor_from_json
from graphrun.formats.tensors.raw import checked_shape
from graphrun.formats.tensors.safetensors_file import read_safetensors
from graphrun.ir import (
    MapType,
    Notes,
    OptionalType,
    SequenceType,
    SparseTensor,
    Tensor,
    TensorType,
    Type,
    describe,
)
from graphrun.ir.dtypes import DTYPES, STRING, DType, code_of_dtype, dtype_name, dtype_named
from graphrun.ir.graph import NO_NOTES
from graphrun.limits import reserve

_CODES_BY_NAME = {dtype_name(dtype): code_of_dtype(dtype) for dtype in DTYPES}
_PLAIN_TYPES: dict[str, tuple[DType, type]] = {
    "int": (np.dtype(np.int64), int),
    "float": (np.dtype(np.float64), float),
    "string": (STRING, str),
}


def read_notes(
    spec: Noted | None, message: Any, place: str, attribute_docs: dict[str, str] | None = None
) -> Notes:
    """Read a doc string and metadata.

    `message` is the class of the ONNX message that the notes belong to.
    """
    if spec is None or not (spec.doc or spec.metadata or spec.onnx or attribute_docs):
        return NO_NOTES
    with located(f"{place}.onnx".lstrip(".")):
        carried = from_protobuf_json(spec.onnx, message())
        for field, _ in carried.ListFields():
            require(_is_only_carried(carried, field.name), f"{field.name!r} does not go here.")
    return Notes(spec.doc, spec.metadata, attribute_docs or {}, carried.SerializeToString())


def _is_only_carried(message: Any, field: str) -> bool:
    """Whether a message has only the fields that graphrun keeps without using them.

    Any other field could make the exported model differ from the one that ran.
    """
    if field == "type":
        return bool(message.type.HasField("opaque_type"))
    carried = ("training_info", "configuration", "quantization_annotation", "device_configurations")
    return field in carried


def read_type(spec: TypeSpec | None, place: str, depth: int = 0) -> Type | None:
    if spec is None:
        return None
    check_depth(depth)
    is_tensor = spec.dtype is not UNSET or spec.shape is not None
    kinds = [is_tensor, *(part is not None for part in (spec.sequence, spec.optional, spec.map))]
    require(sum(kinds) <= 1, f"{place}: give only one of dtype, sequence, optional and map.")
    if spec.sequence is not None:
        return SequenceType(read_type(spec.sequence, f"{place}.sequence", depth + 1))
    if spec.optional is not None:
        return OptionalType(read_type(spec.optional, f"{place}.optional", depth + 1))
    if spec.map is not None:
        key = _dtype(spec.map.key, f"{place}.map.key")
        return MapType(key, read_type(spec.map.value, f"{place}.map.value", depth + 1))
    if not is_tensor:
        return None
    dtype = _dtype(spec.dtype, f"{place}.dtype") if isinstance(spec.dtype, str) else None
    shape = spec.shape and [None if dim in (-1, "") else dim for dim in spec.shape]
    denotations = tuple(spec.dim_denotations)
    require(len(denotations) in (0, len(shape or ())), f"{place}: give one denotation per axis.")
    dims = None if shape is None else tuple(shape)
    return TensorType(dtype, dims, spec.sparse, spec.denotation, denotations)


def _dtype(name: str, place: str) -> DType:
    with located(place):
        return dtype_named(name)


def plain_items(items: Any, kind: str, place: str) -> list[Any]:
    """The items of an attribute of ints, floats or strings."""
    dtype, python_type = _PLAIN_TYPES[kind]
    if all(type(item) is python_type for item in items) and (
        kind != "int" or max(map(abs, items), default=0) < 1 << 63
    ):
        return items
    with located(place):
        for item in items[:1]:
            if kind == "int" and isinstance(item, str) and item in _CODES_BY_NAME:
                code = _CODES_BY_NAME[item]
                raise GraphrunError(f"it must be an int. ONNX's number for {item} is {code}.")
        array = tensor_from_json(items, dtype)
        require(array.ndim == 1, f"it must hold single {kind}s, not {shown(items[:1])[1:-1]}.")
    return array.tolist()


def as_float32(numbers: list[float], place: str) -> list[float]:
    layout = f"<{len(numbers)}f"
    try:
        return list(struct.unpack(layout, struct.pack(layout, *numbers)))
    except OverflowError:
        raise GraphrunError(f"{place}: it would overflow float32.") from None


class Tensors:
    """Reads tensors, from their data or from the file `weights` beside the model at `path`."""

    def __init__(self, path: Path | None, weights: str | None) -> None:
        self._files = ExternalFiles(path)
        self._weights = weights
        self._used: set[str] = set()
        self._reused = 0

    def read(self, spec: TensorSpec, place: str) -> Tensor | SparseTensor:
        if spec.indices is None:
            return self._dense(spec, spec.shape, place)
        values = self._dense(spec, None, place)
        indices = self._dense(spec.indices, spec.indices.shape, f"{place}.indices")
        with located(place):
            return SparseTensor(values, indices, tuple(spec.shape or ()))

    def _dense(self, spec: TensorSpec, shape: list[int] | None, place: str) -> Tensor:
        dtype = _dtype(spec.dtype, f"{place}.dtype")
        has_one = (spec.data is UNSET) != (spec.weights is None)
        require(has_one, f'{place}: give its values in either "data" or "weights".')
        if spec.weights is not None:
            array = self.stored(spec.weights, place)
            if array.dtype != dtype or (shape is not None and array.shape != tuple(shape)):
                raise GraphrunError(
                    f"{place}: it is declared as {spec.dtype}{shape or ''}, "
                    f"but {self._weights!r} holds {describe(array)}."
                )
            return array
        with located(f"{place}.data"):
            checked_shape(shape or ())
            array = tensor_from_json(spec.data, dtype, shape).copy()
        array.flags.writeable = False
        return array

    def stored(self, key: str, place: str) -> Tensor:
        if key not in self._stored:
            hint = suggestion(key, self._stored)
            raise GraphrunError(f"{place}.weights: {self._weights!r} has no tensor {key!r}.{hint}")
        array = self._stored[key]
        array.flags.writeable = False
        # Each further use of the same tensor may become a copy.
        self._reused += array.nbytes * (key in self._used)
        self._used.add(key)
        with located(place):
            reserve([self._reused])
        return array

    @cached_property
    def _stored(self) -> dict[str, Tensor]:
        if self._weights is None:
            raise GraphrunError('name the .safetensors file in the top-level key "weights".')
        with located("weights"):
            data = self._files.whole(self._weights)
            with located(repr(self._weights)):
                refuse_placeholder(data)
                return read_safetensors(data)
