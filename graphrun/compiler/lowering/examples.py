"""The example for which a block is made, and how far beyond it the block should hold."""

from typing import Protocol

import numpy as np

from graphrun.compiler.lowering.guards import Unsupported
from graphrun.compiler.memory import view_at
from graphrun.compiler.program.blocks import Placement
from graphrun.compiler.runtime.registers import Registers
from graphrun.ir import Dim
from graphrun.ir.dtypes import DType
from graphrun.ir.sizes import INT32_MAX, LARGEST, Expression, Generality

# A rule that needs a size's very value gets a block for each, but only for so many.
MOST_VALUES = 8
# An axis that is shorter, and has not yet varied, is more likely channels than a length.
_SHORT = 8


class Example(Protocol):
    """The values at a block's start: those of a live run, or made up ahead of time.

    Each symbol comes as its value, and the least and the greatest that the block is to serve.
    """

    @property
    def generality(self) -> Generality: ...

    def placement(self, name: str) -> Placement:
        """Return where the value of that name lies."""

    def axis(self, symbol: str, declared: Dim) -> tuple[int, int, int]:
        """Return the size of an axis. `declared` is what an input's type says of it."""

    def number(self, symbol: str) -> tuple[int, int, int]:
        """Return an integer that an earlier block has left in a register."""

    def element(self, symbol: str, name: str, place: int, dtype: DType) -> tuple[int, int, int]:
        """Return the bits of an element in memory, as a signed integer."""

    def pin(self, what: Expression, value: int, choices: int) -> None:
        """Allow a block for one of so many values of `what`, or raise `Unsupported`."""


class LiveRun:
    """A run that needs another block. `pins` has the values that a program's blocks have met."""

    generality = Generality.TUNED

    def __init__(self, registers: Registers, pins: dict[Expression, set[int]]) -> None:
        self._registers, self._pins = registers, pins

    def placement(self, name: str) -> Placement:
        return self._registers.placement(name)

    def axis(self, symbol: str, declared: Dim) -> tuple[int, int, int]:
        """Sizes 0 and 1 make for other kernels, so each gets its own blocks."""
        size = self._registers[symbol]
        is_fixed = isinstance(declared, int) or (not declared and self._is_steady(symbol, size))
        is_free = not is_fixed and 2 <= size <= INT32_MAX
        return (size, 2, INT32_MAX) if is_free else (size, size, size)

    def number(self, symbol: str) -> tuple[int, int, int]:
        return with_range(self._registers[symbol])

    def element(self, symbol: str, name: str, place: int, dtype: DType) -> tuple[int, int, int]:
        address = self._registers[f"{name}.address"] + place * dtype.itemsize
        value = view_at(address, np.dtype(f"i{dtype.itemsize}"), ()).item()
        if dtype.kind != "i":
            self.pin(symbol, value, 1 << 8 * dtype.itemsize)
        is_fixed = dtype.kind != "i" or self._is_steady(symbol, value)
        return (value, value, value) if is_fixed else with_range(value)

    def pin(self, what: Expression, value: int, choices: int) -> None:
        values = self._pins.setdefault(what, set())
        if len(values) >= MOST_VALUES and value not in values:
            raise Unsupported("it needs a block for each size or value, and has met too many")
        values.add(value)

    def _is_steady(self, symbol: str, value: int) -> bool:
        """Whether a symbol is small, and has had no other value so far."""
        seen = self._pins.setdefault(("seen", symbol, 0), set())
        if len(seen) < 2:
            seen.add(value)
        return abs(value) < _SHORT and seen == {value}


def with_range(number: int) -> tuple[int, int, int]:
    """Return a number, and a range around it in which a block's arithmetic does not overflow."""
    if abs(number) > LARGEST:
        return number, number, number
    if abs(number) <= INT32_MAX:
        return number, -INT32_MAX, INT32_MAX
    return (number, INT32_MAX + 1, LARGEST) if number > 0 else (number, -LARGEST, -INT32_MAX - 1)
