"""The registers of one run at a time, and the values that Python puts in them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from graphrun.compiler.memory import address_of
from graphrun.compiler.program.blocks import InMemory, InPython, Placement
from graphrun.compiler.program.linking import RegisterFile
from graphrun.compiler.runtime import growing_cache
from graphrun.ir import Value
from graphrun.ir.dtypes import DType, is_plain
from graphrun.kernels.python_api import ExpectedInput


class Registers(RegisterFile):
    """A workspace's registers. `objects` are the Python values that the run holds, by owner."""

    def __init__(self) -> None:
        super().__init__()
        self.objects: dict[int, Value] = {}
        self._owners = 0

    def new_owner(self) -> int:
        """Return a key for an object that lasts until the run ends, with no reference count."""
        self._owners -= 1
        return self._owners

    def reader(self, operands: Sequence[int | str]) -> Callable[[Any], Sequence[int]]:
        """Return a function that picks the operands' values from `words`."""
        numbers = [self.number(operand) for operand in operands]
        if all(isinstance(operand, int) for operand in operands):
            return lambda _: operands  # type: ignore[return-value]
        if len(numbers) == 1:
            return itemgetter(slice(numbers[0], numbers[0] + 1))
        return itemgetter(*numbers)


class ValueSlot:
    """The registers of a value that Python provides: an input, or the result of a NumPy op."""

    def __init__(self, registers: Registers, name: str) -> None:
        self._registers, self._name = registers, name
        self._placement, self._address, self.owner = (
            registers.number(f"{name}.{part}") for part in ("placement", "address", "owner")
        )
        self._known: dict[tuple[DType, int, int | None], tuple[int, list[int]]] = {}
        # The key to `_known` of the last value, if the native call can recognize others like it.
        self.kind: tuple[DType, int, int | None] | None = None

    def put(self, value: Value, owner: int, *, may_grow: bool = False) -> None:
        """Fill the registers from a value. With `may_grow`, a growing cache stays in place."""
        words, self.kind = self._registers.words, None
        if type(value) is np.ndarray:
            address, sizes, grows, is_known = address_of(value), value.shape, None, True
            if may_grow and (found := growing_cache.find_buffer(value, address)):
                whole, grows = found
                sizes = *sizes, whole.shape[grows]
                is_known = value is whole or value.base is whole
            elif not ((flags := value.flags).c_contiguous and flags.aligned):
                value = value.copy()
                address = address_of(value)
            key = value.dtype, value.ndim, grows
            words[self._placement], symbols = self._known.get(key) or self._new_placement(*key)
            words[self._address] = address
            for symbol, size in zip(symbols, sizes, strict=False):
                words[symbol] = size
            self.kind = key if is_known and symbols else None
        else:
            words[self._placement] = self._registers.code(InPython())
        words[self.owner] = owner
        self._registers.objects[owner] = value

    def expected(self, shape: Sequence[int | None]) -> ExpectedInput:
        """Describe tensors of its `kind` to the native call, with sizes as in `shape`."""
        assert self.kind
        (dtype, _, grows), (*sizes, room) = self.kind, self._known[self.kind][1]
        axis = -1 if grows is None else grows
        return ExpectedInput(self._name, dtype, shape, self._address, sizes, axis, room)

    def presets(self) -> list[tuple[int, int]]:
        """Return the other registers that such a tensor needs, with their values."""
        assert self.kind
        return [(self._placement, self._known[self.kind][0]), (self.owner, 0)]

    def _new_placement(self, dtype: DType, rank: int, grows: int | None) -> tuple[int, list[int]]:
        """Return the placement's code for such tensors, and the registers of their sizes."""
        shape = tuple(f"{self._name}:{axis}" for axis in range(rank))
        room = f"{self._name}:room"
        placement: Placement = InPython()
        symbols = []
        if is_plain(dtype):
            placement = InMemory.dense(dtype, shape, None if grows is None else (grows, room))
            symbols = [self._registers.number(name) for name in (*shape, room)]
        self._known[dtype, rank, grows] = known = self._registers.code(placement), symbols
        return known
