"""Files mapped into memory, so that weights take no room until they are used.

A map shows what its file holds now. So whoever reads one calls `check_unchanged` before, as a
file that was cut short would kill the process, and `release` after, which checks again.
"""

import mmap
import os
import sys
import weakref
from pathlib import Path

import numpy as np

from graphrun.errors import GraphrunError
from graphrun.ir import Graph, SparseTensor, Tensor
from graphrun.limits import check_deadline, reserve

_PIECE_BYTES = 4 << 20
# Small enough to stay in the CPU's cache between being read and being summed.
_CHECKSUM_PIECE_BYTES = 256 << 10


class MappedFile(mmap.mmap):
    """A read-only map that can tell whether its file was since written over.

    `status` is the file's when it was mapped. `checksum` is taken by the first `check_unchanged`,
    so that a file that is only inspected is never read through.
    """

    path: Path
    status: os.stat_result
    checksum: bytes | None
    _descriptor: int
    # The last stamp that was seen, and whether the contents were then still the first ones.
    _verdict: tuple[tuple[int, int, int], bool]

    @classmethod
    def open(cls, path: Path) -> "MappedFile":
        with open(path, "rb", opener=_open_renamable) as file:
            status = os.fstat(file.fileno())
            mapped = cls(file.fileno(), status.st_size, access=mmap.ACCESS_READ)
            mapped._descriptor = os.dup(file.fileno())
        weakref.finalize(mapped, os.close, mapped._descriptor)
        mapped.path, mapped.status, mapped.checksum = path, status, None
        mapped._verdict = _stamp(status), True
        return mapped

    def check_unchanged(self) -> None:
        """Raise an error if the file was written over.

        Costs one `fstat`, unless the file's stamp is new.

        `touch`, `chmod` and a rename change the stamp as a write does. Only the contents tell.
        """
        stamp = _stamp(os.fstat(self._descriptor))
        known, is_intact = self._verdict
        if stamp != known:
            is_intact = stamp[0] == len(self) and self._checksum_of_file() == self.checksum
            self._verdict = stamp, is_intact
        elif is_intact and self.checksum is None:
            checksum = self._checksum_of_file()
            is_intact = _stamp(os.fstat(self._descriptor)) == stamp
            self.checksum = checksum if is_intact else None
        if not is_intact:
            raise self._overwritten_error()

    def read_into(self, target: Tensor, offset: int) -> None:
        """Fill a vector of bytes. Unlike the map, this survives a file that is cut short."""
        if not hasattr(os, "preadv"):  # Windows, which lets nobody shorten a mapped file.
            target[:] = np.frombuffer(self, np.uint8, len(target), offset)
        elif os.preadv(self._descriptor, [target.data], offset) < len(target):
            raise self._overwritten_error()

    def bounds(self, array: Tensor) -> tuple[int, int]:
        """Where in the file a view of it starts and ends."""
        origin = np.frombuffer(self, np.uint8).ctypes.data
        low, high = np.lib.array_utils.byte_bounds(array)
        return low - origin, high - origin

    def _checksum_of_file(self) -> bytes:
        import xxhash

        checksum, room = xxhash.xxh3_128(), np.empty(_CHECKSUM_PIECE_BYTES, np.uint8)
        for offset in range(0, len(self), len(room)):
            check_deadline()
            self.read_into(piece := room[: len(self) - offset], offset)
            checksum.update(piece.data)
        return checksum.digest()

    def _overwritten_error(self) -> GraphrunError:
        return GraphrunError(
            f"{str(self.path)!r} was written over while the model still needed its weights. "
            "Load the model again."
        )


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    """The metadata that changes when a file is written.

    `cp -p` restores the time of modification, but nothing restores the time of change.
    """
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _open_renamable(path: str, flags: int) -> int:
    """Open a file so that it can still be renamed.

    Windows lets an open file be renamed only if all who have it open agree.
    """
    if sys.platform != "win32":
        return os.open(path, flags)
    import _winapi
    import msvcrt

    share_read_write_delete = 7
    handle = _winapi.CreateFile(
        path, _winapi.GENERIC_READ, share_read_write_delete, 0, _winapi.OPEN_EXISTING, 0, 0
    )
    return msvcrt.open_osfhandle(handle, flags)


def mapped_file(array: Tensor) -> MappedFile | None:
    """The file whose memory `array` is a view of, if any."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, MappedFile) else None


def mapped_files(graph: Graph) -> list[MappedFile]:
    """The files that a graph's weights lie in."""
    values = [value for part in graph.walk() for value in part.constants.values()]
    values += [value for node in graph.all_nodes() for value in node.attributes.values()]
    values += [x for v in values if isinstance(v, SparseTensor) for x in (v.values, v.indices)]
    files = (mapped_file(value) for value in values if isinstance(value, np.ndarray))
    return list({id(file): file for file in files if file is not None}.values())


def release(array: Tensor) -> None:
    """After reading a mapped array, check that its file is unchanged, and free its pages."""
    file = mapped_file(array)
    if file is None or not array.size:
        return
    file.check_unchanged()
    if hasattr(mmap, "MADV_DONTNEED"):
        low, high = file.bounds(array)
        # The system maps whole blocks around each page that is touched.
        block = 2 << 20
        low -= low % block
        file.madvise(mmap.MADV_DONTNEED, low, min(high + -high % block, len(file)) - low)


def resident(array: Tensor) -> Tensor:
    """Copy a mapped array to aligned memory, in pieces so that it is never held twice."""
    file = mapped_file(array)
    if file is None and array.flags.aligned:
        return array
    reserve(array.shape, array.itemsize)
    copy = np.empty(array.shape, array.dtype)
    if file is None:
        copy[...] = array
    elif array.flags.c_contiguous:
        start, target = file.bounds(array)[0], copy.reshape(-1).view(np.uint8)
        for at in range(0, len(target), _PIECE_BYTES):
            file.read_into(target[at : at + _PIECE_BYTES], start + at)
        file.check_unchanged()
    else:
        file.check_unchanged()
        step = max(1, len(array) * _PIECE_BYTES // array.nbytes)
        for at in range(0, len(array), step):
            copy[at : at + step] = array[at : at + step]
            release(array[at : at + step])
    copy.flags.writeable = False
    return copy
