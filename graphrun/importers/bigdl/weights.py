"""A model's tensors. Each is a view of a storage, which lies in the model's file or beside it."""

import hashlib
import struct
from pathlib import Path
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError, located, require
from graphrun.formats.failures import damaged
from graphrun.formats.storage.files import file_data
from graphrun.importers.bigdl import WEIGHTS_START
from graphrun.importers.request import ModelFile
from graphrun.ir import Tensor
from graphrun.limits import reserve

# By DataType in bigdl.proto: a storage's field, and its dtype.
_FIELDS = {
    0: ("ints", "<i4"),
    1: ("longs", "<i8"),
    2: ("floats", "<f4"),
    3: ("doubles", "<f8"),
    5: ("bools", "?"),
}
# A weights file numbers the types in another way.
_DTYPES_APART = {0: ">f4", 1: ">f8", 3: "?", 5: ">i4", 7: ">i8"}
_DIGEST_BYTES = 16


class Weights:
    def __init__(self, root: Any, file: ModelFile, apart: Path | None) -> None:
        self._storages: dict[int, Tensor] = {}
        self._source = apart
        if "global_storage" in root.attr:
            require(apart is None, "it holds its own weights. Leave out --weights.")
            # The keys are ids of tensors, and a tied tensor has none. So go by the storage's id.
            held = (value.tensor for value in root.attr["global_storage"].named.attr.values())
            self._storages = {x.storage.id: _inline(x) for x in held if x.datatype in _FIELDS}
            return
        beside = file.path and file.path.with_suffix(".bin")
        if not apart and beside and beside != file.path and beside.exists():
            self._source = beside
        if self._source:
            with located(str(self._source)):
                self._storages = _read_apart(file_data(self._source))

    def tensor(self, view: Any) -> Tensor | None:
        """Read a tensor, or give None if it is empty or of a kind that no supported layer has."""
        is_empty = not view.HasField("storage") or not (view.isScalar or view.size)
        if is_empty or view.tensorType or view.datatype not in _FIELDS:
            return None
        storage = self._storages.get(view.storage.id)
        if storage is None:
            raise GraphrunError(
                f"its weights are not those in {str(self._source)!r}. Name the file that was saved "
                "with it, with --weights."
                if self._source
                else "it lacks weights: it is cut short, or they were saved apart. "
                "Name their file with --weights."
            )
        shape, steps, start = list(view.size), list(view.stride), view.offset - 1
        reserve(shape, storage.itemsize)
        last = start + sum((size - 1) * step for size, step in zip(shape, steps, strict=False))
        if len(shape) != len(steps) or min(start, *shape, *steps, 0) < 0 or last >= storage.size:
            raise damaged("BigDL", "a tensor reaches outside its storage")
        strides = [step * storage.itemsize for step in steps]
        return np.ndarray(shape, storage.dtype, storage, start * storage.itemsize, strides)


def _inline(tensor: Any) -> Tensor:
    field, dtype = _FIELDS[tensor.datatype]
    values = getattr(tensor.storage, field)
    return np.frombuffer(values, dtype) if isinstance(values, bytes) else np.array(values, dtype)


def _read_apart(data: memoryview) -> dict[int, Tensor]:
    require(data[:4] == WEIGHTS_START, "it is not a file of BigDL's weights.")
    body, digest = data[: -4 - _DIGEST_BYTES], data[-_DIGEST_BYTES:]
    is_whole = hashlib.md5(body, usedforsecurity=False).digest() == digest
    require(is_whole, "its checksum is wrong: it is cut short or damaged. Save or copy it again.")
    storages, at = {}, 8
    while at < len(body):
        key, kind, length = struct.unpack_from(">iiI", body, at)
        require(kind in _DTYPES_APART, "it holds text or quantized weights, which are not read.")
        values = np.frombuffer(body, _DTYPES_APART[kind], length, at + 12)
        storages[key] = values.astype(values.dtype.newbyteorder("="))
        at += 12 + values.nbytes
    return storages
