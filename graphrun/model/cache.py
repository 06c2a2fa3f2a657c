"""The model cache: ONNX files as they were parsed and checked, kept beside their programs.

A model that has run before then starts with no parser, no schemas and no ops: importing those takes
longer than a small model takes to load.
"""

import os
import pickle
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import xxhash

from graphrun.formats import Source, read_data
from graphrun.formats.storage.files import file_data
from graphrun.formats.storage.mapping import MappedFile, mapped_file
from graphrun.formats.storage.protection import files_read, record_read
from graphrun.importers import is_plain_onnx, read_model
from graphrun.importers.request import Request
from graphrun.ir import Program, Tensor
from graphrun.ir.pickling import dumped, reduced_tensor, tensor_from
from graphrun.kernels import cache as disk
from graphrun.limits import current_limits

_MOST_BYTES = 32 << 20


@dataclass
class CacheEntry:
    """A program's place in the cache. `key` covers its file, and the code that reads it."""

    key: str
    is_on_disk: bool


_entries: WeakKeyDictionary[Program, CacheEntry] = WeakKeyDictionary()
entry_of = _entries.get


def read(source: Source, request: Request) -> Program:
    """Read a model as `importers.read_model` does, but from the cache if it is there."""
    is_whole = not (request.shapes or request.inputs or request.outputs or request.weights)
    path = Path(source) if is_whole and isinstance(source, str | os.PathLike) else None
    # Path.is_file raises for some bad names.
    if not (path and os.path.isfile(path) and is_plain_onnx(data := file_data(path))):  # noqa: PTH113
        from graphrun.ops.plugins import InstalledOps

        return read_model(source, request, InstalledOps())
    key = _key(path, data)
    if (stored := disk.read(key)) is not None:
        program = _Unpickler(stored, data).load()
        _entries[program] = CacheEntry(key, is_on_disk=True)
        return program
    with files_read() as others:
        program = read_data(data, path, None, True)
    for other in others:
        record_read(other)
    if not others:  # The key knows nothing of external data.
        _entries[program] = CacheEntry(key, is_on_disk=False)
    return program


def store(program: Program) -> None:
    """Write a checked program to the cache. It must have no functions, and only built-in ops."""
    if (entry := entry_of(program)) and not entry.is_on_disk:
        entry.is_on_disk = True
        if len(data := dumped(program, _reduced)) <= _MOST_BYTES:
            disk.write(entry.key, data)


def _key(path: Path, data: memoryview) -> str:
    if isinstance(file := data.obj, MappedFile):
        file.check_unchanged()
    checksum = file.checksum if isinstance(file, MappedFile) else xxhash.xxh3_128_digest(data)
    # The checksum would not stop a forger, so no other file can take this one's place.
    file_identity = os.path.realpath(path), checksum
    code = disk.source_digest("formats", "ir", "ops"), disk.package_stamp("onnx")
    return disk.kernel_key(file_identity, code, current_limits().max_depth)


def _reduced(tensor: Tensor) -> Any:
    """Pickle a weight that lies in the model's file as its place there."""
    file = mapped_file(tensor)
    if file is None or not tensor.flags.c_contiguous or not tensor.size:
        return reduced_tensor(tensor)
    return _in_file, (tensor.dtype, tensor.shape, *file.bounds(tensor))


def _in_file(data: memoryview, dtype: Any, shape: Any, start: int, stop: int) -> Tensor:
    return tensor_from(dtype, shape, data[start:stop])


class _Unpickler(pickle.Unpickler):
    """Reads an entry, and points its weights into the model's file."""

    def __init__(self, stored: bytes, data: memoryview) -> None:
        super().__init__(BytesIO(stored))
        self._data = data

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return partial(found, self._data) if found is _in_file else found
