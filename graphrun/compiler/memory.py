"""Where a plan's values live: in constants, in arrays of their own, or in a shared arena."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Hashable, Mapping
from heapq import heappop, heappush
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from graphrun.formats.storage.mapping import mapped_file, resident
from graphrun.ir import Tensor

ALIGNMENT = 64
# The size of a constant such as a shape or a scale, whose contents a rule may well depend on.
TINY_BYTES = 128
_HUGE_PAGE = 2 << 20
_SLAB_BYTES = 64 << 20


class Derived(NamedTuple):
    """Something made from a weight, the buffers that it refers to, and all else about it."""

    value: Any
    buffers: list[Buffer]
    outline: list[Any]


class Buffer:
    """Memory that a plan refers to. Unless it is a constant, each run finds it a place anew.

    A weight is a constant that outlives the plan, so that what is derived from it is worth keeping.
    """

    __slots__ = ("_address", "_constant", "derived", "is_constant", "is_weight", "size")

    def __init__(self, size: int, constant: Tensor | None = None, is_weight: bool = False) -> None:
        self.size, self._constant, self.is_weight = size, constant, is_weight
        self.is_constant = constant is not None
        self.derived: dict[Hashable, Derived] = {}
        self._address: int | None = None

    def contents(self) -> Tensor:
        """A constant's elements, which may still lie in a mapped file."""
        assert self._constant is not None
        if file := mapped_file(self._constant):
            file.check_unchanged()
        return self._constant

    def pin(self) -> int:
        """Move a constant into memory of our own, and give its address."""
        if self._address is None:
            self._constant = resident(self.contents())
            self._address = self._constant.ctypes.data
        return self._address


def allocate(size: int) -> Tensor:
    """Bytes for a value that outlives a stretch of launches."""
    return np.empty(size, np.uint8)


def aligned_bytes(size: int, alignment: int = ALIGNMENT) -> Tensor:
    room = np.empty(size + alignment, np.uint8)
    return room[-room.ctypes.data % alignment :][:size]


class Slabs:
    """Room for packed weights. NumPy asks for huge pages for arrays as large as a slab, so that
    reading weights misses the TLB less. Pages that are never touched cost nothing."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)
        self._taken = 0

    def take(self, size: int) -> Tensor:
        self._taken += size
        if self._taken < _HUGE_PAGE // 4:
            return aligned_bytes(size)
        if size > len(self._free):
            self._free = aligned_bytes(max(size, _SLAB_BYTES), _HUGE_PAGE)
        taken, self._free = self._free[:size], self._free[rounded(size) :]
        return taken


def rounded(size: int) -> int:
    return size + -size % ALIGNMENT


def arena_offsets(
    lifetimes: Mapping[Buffer, tuple[int, int]], start: int
) -> tuple[dict[Buffer, int], int]:
    """An offset for each buffer, and the arena's size. A lifetime is a first and a last launch."""
    arena = _Arena(start)
    offsets: dict[Buffer, int] = {}
    ending: list[tuple[int, int, int]] = []
    for buffer, (first, last) in sorted(lifetimes.items(), key=itemgetter(1)):
        while ending and ending[0][0] < first:
            arena.free(*heappop(ending)[1:])
        size = rounded(buffer.size)
        offset = offsets[buffer] = arena.take(size)
        heappush(ending, (last, offset, offset + size))
    return offsets, arena.size


class _Arena:
    def __init__(self, start: int) -> None:
        self.size = start
        self._gaps: list[tuple[int, int]] = []

    def take(self, size: int) -> int:
        """The lowest gap that fits, so that the same few cache lines are used over and over."""
        for at, (start, stop) in enumerate(self._gaps):
            if stop - start >= size or stop == self.size:
                self._gaps[at : at + 1] = [(start + size, stop)] if start + size < stop else []
                break
        else:
            start = self.size
        self.size = max(self.size, start + size)
        return start

    def free(self, start: int, stop: int) -> None:
        first = last = bisect(self._gaps, (start, stop))
        if first and self._gaps[first - 1][1] == start:
            first -= 1
            start = self._gaps[first][0]
        if last < len(self._gaps) and self._gaps[last][0] == stop:
            stop = self._gaps[last][1]
            last += 1
        self._gaps[first:last] = [(start, stop)]
