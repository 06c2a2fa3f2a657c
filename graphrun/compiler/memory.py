"""The memory behind a run's arena and a model's packed weights, and views of any address."""

import ctypes
import math
from array import array
from typing import Any

import numpy as np

from graphrun.ir import Tensor, Value
from graphrun.ir.dtypes import DType
from graphrun.kernels.opcodes import HEADER_BYTES, IS_OBJECT
from graphrun.limits import reserve

_FIRST_ADDRESS, _END = 64, 1 << 62
_ALL: Any = (ctypes.c_char * (_END - _FIRST_ADDRESS)).from_address(_FIRST_ADDRESS)
_word_at = ctypes.c_int64.from_address
# Pages that are never touched cost nothing, so a chunk is generous.
_FIRST_CHUNK, _LATER_CHUNK = 1 << 20, 64 << 20
# NumPy asks for such pages for an array as large as two.
HUGE_PAGE = 2 << 20
_LARGEST_SLAB = 64 << 20
# In NumPy's C interface, an array's address comes first after the header of all objects.
_DATA_FIELD = object.__basicsize__


def address_of(tensor: Tensor) -> int:
    """Return `tensor.ctypes.data` without its microsecond, as a decoder has 120 tensors."""
    return _word_at(id(tensor) + _DATA_FIELD).value


def view_at(address: int, dtype: DType, shape: Any, strides: Any = None) -> Tensor:
    """Return an array that views the memory at an address, and does not keep it alive."""
    return np.ndarray(shape, dtype, _ALL, max(address - _FIRST_ADDRESS, 0), strides)


def detached(value: Value) -> Value:
    """Return a copy of a value that comes from `view_at`, and any other as it is."""
    owner = value
    while (base := getattr(owner, "base", None)) is not None:
        owner = base
    return value.copy() if owner is _ALL else value


def mark_as_object(owner: int) -> None:
    """Have the machine ask Python to drop an object when its owner's last reference goes."""
    _word_at(owner - HEADER_BYTES + 8 * IS_OBJECT).value = 1


def aligned_bytes(size: int, alignment: int = HEADER_BYTES) -> Tensor:
    """Allocate uninitialized bytes at a multiple of `alignment`."""
    room = np.empty(size + alignment, np.uint8)
    return room[-address_of(room) % alignment :][:size]


class Slabs:
    """Allocates one model's packed weights, of about `total` bytes in all, from large arrays.

    Those get huge pages, so reading the weights misses the TLB less. Untouched pages cost nothing.
    """

    def __init__(self, total: int) -> None:
        self._total, self._free = total, np.empty(0, np.uint8)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        reserve(shape, dtype.itemsize)
        size = math.prod(shape) * dtype.itemsize
        if self._total < HUGE_PAGE // 4:
            return aligned_bytes(size).view(dtype).reshape(shape)
        if size > len(free := self._free):
            free = aligned_bytes(max(size, min(self._total + HUGE_PAGE, _LARGEST_SLAB)), HUGE_PAGE)
        self._free = free[size + -size % HEADER_BYTES :]
        return free[:size].view(dtype).reshape(shape)


class Arena:
    """Owns chunks of memory, and the list of free gaps in them that `kernels/arena.py` works on."""

    def __init__(self) -> None:
        self.gaps = array("q", [_END, 2 * _END - 1])
        self._chunks: list[Tensor] = []
        self._empty = self.gaps[:]

    def make_room(self, count: int) -> None:
        """Extend the list to hold so many more gaps."""
        self.gaps.extend([0] * 2 * count)

    def grow(self, size: int, most: int, count: int) -> None:
        """Add a chunk for a buffer of `size`, as one more gap than the `count` that there are."""
        held = sum(map(len, self._chunks))
        ample = min(most, max(4 * size, 2 * held, _LATER_CHUNK if held else _FIRST_CHUNK))
        chunk = aligned_bytes(max(ample, size + 2 * HEADER_BYTES) & -HEADER_BYTES)
        self._chunks.append(chunk)
        start = address_of(chunk)
        place = 2 * sum(self.gaps[2 * at] < start for at in range(count))
        gap = array("q", [start, start + len(chunk)])
        self.gaps[place:place] = gap
        self._empty = gap + array("q", [_END, 2 * _END - 1])

    def clear(self) -> int:
        """Free all buffers and all but the newest chunk, and return the number of gaps."""
        if len(self._chunks) > 1:
            del self._chunks[:-1]
        self.gaps[: len(self._empty)] = self._empty
        return len(self._chunks)
