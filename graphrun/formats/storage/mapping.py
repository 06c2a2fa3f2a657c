"""Files mapped into memory, so that weights cost nothing until they are read."""

import mmap
import os
import weakref
from pathlib import Path

import numpy as np

from graphrun.errors import GraphrunError
from graphrun.ir import Tensor
from graphrun.limits import reserve


class MappedFile(mmap.mmap):
    """A read-only map that can tell whether its file was since written over."""

    path: Path
    _descriptor: int
    _stamp: tuple[int, int]

    @classmethod
    def open(cls, path: Path) -> "MappedFile":
        with path.open("rb") as file:
            mapped = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
            mapped._descriptor = os.dup(file.fileno())
        weakref.finalize(mapped, os.close, mapped._descriptor)
        mapped.path, mapped._stamp = path, mapped._current_stamp()
        return mapped

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def check_unchanged(self) -> None:
        """Reading a map whose file has changed would give other weights, or crash."""
        if self._current_stamp() != self._stamp:
            raise GraphrunError(
                f"{str(self.path)!r} was written over while the model still needed its weights. "
                "Load the model again."
            )


def mapped_file(array: Tensor) -> MappedFile | None:
    """The file whose memory `array` is a view of, if any."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, MappedFile) else None


def release(array: Tensor) -> None:
    """Hand back the pages under a mapped array. They are read again if they are needed."""
    file = mapped_file(array)
    if file is None or not array.size or not hasattr(mmap, "MADV_DONTNEED"):
        return
    origin = np.frombuffer(file, np.uint8).ctypes.data
    low, high = (bound - origin for bound in np.lib.array_utils.byte_bounds(array))
    # The system maps whole blocks around each page that is touched.
    block = 2 << 20
    low -= low % block
    file.madvise(mmap.MADV_DONTNEED, low, min(high + -high % block, len(file)) - low)


def resident(array: Tensor) -> Tensor:
    """`array` in aligned memory of our own, moved in pieces so that it is never held twice."""
    if array.flags.aligned and mapped_file(array) is None:
        return array
    reserve(array.shape, array.itemsize)
    copy = np.empty(array.shape, array.dtype)
    flat = array.flags.c_contiguous
    source, target = (array.reshape(-1), copy.reshape(-1)) if flat else (array, copy)
    step = max(1, len(source) * (4 << 20) // max(1, source.nbytes))
    for start in range(0, len(source), step):
        target[start : start + step] = source[start : start + step]
        release(source[start : start + step])
    copy.flags.writeable = False
    return copy
