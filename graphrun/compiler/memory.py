"""The memory behind a model's packed weights, and views of any address."""

import ctypes
import math
from typing import Any

import numpy as np

from graphrun.ir import Tensor, Value
from graphrun.ir.dtypes import DType
from graphrun.kernels.opcodes import HEADER_BYTES, HUGE_PAGE, BufferKind, Header
from graphrun.limits import reserve

_FIRST_ADDRESS, _END = 64, 1 << 62
_ALL: Any = (ctypes.c_char * (_END - _FIRST_ADDRESS)).from_address(_FIRST_ADDRESS)
_word_at = ctypes.c_int64.from_address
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
    _word_at(owner - HEADER_BYTES + 8 * Header.KIND).value = BufferKind.OBJECT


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
