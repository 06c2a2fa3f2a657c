"""The model cache: ONNX files as they were parsed and checked, kept beside their programs.

A model that has run before then starts with no parser, no schemas and no ops: importing those takes
longer than a small model takes to load.
"""

import os
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import xxhash

from graphrun.errors import tolerating_failure
from graphrun.formats import Source
from graphrun.formats.storage.external import ExternalFiles
from graphrun.formats.storage.files import file_data
from graphrun.formats.storage.mapping import MappedFile, mapped_file
from graphrun.importers import is_plain_onnx, read_model
from graphrun.importers.request import Request
from graphrun.ir import Program, Tensor
from graphrun.ir.pickling import dumped, reduced_tensor, tensor_from
from graphrun.kernels import cache as disk
from graphrun.limits import current_limits

_MOST_BYTES = 32 << 20


class CacheEntry:
    """A program's place in the cache. `key` covers its files, and the code that reads them.

    `contents` are the model's file, and then those of its external data.
    """

    def __init__(self, model_key: str, contents: Sequence[memoryview]) -> None:
        self.key, self.is_on_disk = disk.kernel_key(model_key, *map(_checksum, contents[1:])), False
        self.places = {id(x.obj): at for at, x in enumerate(contents) if type(x.obj) is MappedFile}


_entries: WeakKeyDictionary[Program, CacheEntry] = WeakKeyDictionary()
entry_of = _entries.get


def read(source: Source, request: Request) -> Program:
    """Read a model as `importers.read_model` does, but from the cache if it is there."""
    is_whole = replace(request, sample=None) == Request()
    path = Path(source) if is_whole and isinstance(source, str | os.PathLike) else None
    # Path.is_file raises for some bad names.
    if not (path and os.path.isfile(path) and is_plain_onnx(data := file_data(path))):  # noqa: PTH113
        from graphrun.ops.plugins import InstalledOps

        return read_model(source, request, InstalledOps())
    key, files = _key(path, data), ExternalFiles(path)
    # The model's own file decides which others it has, so their names are stored under its key.
    locations = pickle.loads(stored) if (stored := disk.read(key)) else []
    with tolerating_failure():  # The reader says which tensor needs a file that is not there.
        entry = CacheEntry(key, contents := [data, *map(files.whole, locations)])
        if (stored := disk.read(entry.key)) is not None:
            _entries[program := _Unpickler(stored, contents).load()] = entry
            entry.is_on_disk = True
            return program
    from graphrun.formats.onnx.reader import read_binary

    program = read_binary(data, files)
    _entries[program] = CacheEntry(key, [data, *map(files.whole, files.locations)])
    if files.locations != locations:
        disk.write(key, pickle.dumps(files.locations))
    return program


def store(program: Program) -> None:
    """Write a checked program to the cache. It must have no functions, and only built-in ops."""
    if (entry := entry_of(program)) and not entry.is_on_disk:
        entry.is_on_disk = True
        if len(data := dumped(program, partial(_reduced, entry.places))) <= _MOST_BYTES:
            disk.write(entry.key, data)


def _checksum(data: memoryview) -> bytes | None:
    if not isinstance(file := data.obj, MappedFile):
        return xxhash.xxh3_128_digest(data)
    file.check_unchanged()
    return file.checksum


def _key(path: Path, data: memoryview) -> str:
    # The checksum would not stop a forger, so no other file can take this one's place.
    file_identity = os.path.realpath(path), _checksum(data)
    code = disk.source_digest("formats", "ir", "ops"), disk.package_stamp("onnx")
    return disk.kernel_key(file_identity, code, current_limits().max_depth)


def _reduced(places: Mapping[int, int], tensor: Tensor) -> Any:
    """Pickle a weight that lies in a mapped file as its place there."""
    file = mapped_file(tensor)
    if file is None or not tensor.flags.c_contiguous or not tensor.size:
        return reduced_tensor(tensor)
    return _in_file, (places[id(file)], tensor.dtype, tensor.shape, *file.bounds(tensor))


def _in_file(
    contents: Sequence[memoryview], place: int, dtype: Any, shape: Any, start: int, stop: int
) -> Tensor:
    return tensor_from(dtype, shape, contents[place][start:stop])


class _Unpickler(pickle.Unpickler):
    """Reads an entry, and points its weights into the model's files."""

    def __init__(self, stored: bytes, contents: Sequence[memoryview]) -> None:
        super().__init__(BytesIO(stored))
        self._contents = contents

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return partial(found, self._contents) if found is _in_file else found
