"""The arena allocator: first fit from a list of free gaps, with a reference count per buffer."""

from graphrun.kernels.language import (
    INT,
    Pointer,
    Value,
    Variable,
    choice,
    loop,
    loop_while,
    when,
    where,
)
from graphrun.kernels.opcodes import BYTES, HEADER_BYTES, IS_OBJECT, REFERENCES, Register


class _Gaps:
    """The sorted list of free ranges. It ends in a sentinel that fits any request."""

    def __init__(self, registers: Pointer) -> None:
        self._registers = registers
        self._first = Pointer.at(registers[Register.GAPS], INT)
        self.count = registers[Register.GAP_COUNT]

    def __getitem__(self, place: Value) -> Pointer:
        """Return a pointer to a gap's start and stop."""
        return self._first + 2 * place

    def remove(self, place: Value) -> None:
        with loop(2 * place, 2 * self.count) as word:
            self._first[word] = self._first[word + 2]
        self._registers[Register.GAP_COUNT] = self.count - 1

    def insert(self, place: Value, start: Value, stop: Value) -> None:
        with loop(2 * (self.count + 1 - place)) as moved:
            word = 2 * self.count + 1 - moved
            self._first[word + 2] = self._first[word]
        self[place][0], self[place][1] = start, stop
        self._registers[Register.GAP_COUNT] = self.count + 1


def allocate(registers: Pointer, size: Value) -> Value:
    """Return a new buffer's address, or 0. It takes the lowest gap, to reuse warm cache lines."""
    gaps, place, address = _Gaps(registers), Variable(0), Variable(0)
    size = (size + 2 * HEADER_BYTES - 1) & -HEADER_BYTES
    with loop_while(lambda: gaps[place][1] - gaps[place][0] < size):
        place += 1
    with when((place < gaps.count) & (size <= registers[Register.ALLOWANCE])):
        registers[Register.ALLOWANCE] -= size
        gap = gaps[place]
        header = Pointer.at(gap[0], INT)
        header[REFERENCES], header[BYTES], header[IS_OBJECT] = 1, size, 0
        address.set(gap[0] + HEADER_BYTES)
        gap[0] += size
        with when(gap[0].equals(gap[1])):
            gaps.remove(place)
    return address.get()


def retain(owner: Value) -> None:
    """Add a reference to a buffer."""
    Pointer.at(owner - HEADER_BYTES, INT)[REFERENCES] += 1


def release(registers: Pointer, owner: Value) -> Value:
    """Drop a reference, and return whether it was the last one to a Python object."""
    start = owner - HEADER_BYTES
    header = Pointer.at(start, INT)
    header[REFERENCES] = references = header[REFERENCES] - 1
    with when(references.equals(0)):
        registers[Register.ALLOWANCE] += header[BYTES]
        _free(_Gaps(registers), start, start + header[BYTES])
    return references.equals(0) & header[IS_OBJECT].differs(0)


def _free(gaps: _Gaps, start: Value, stop: Value) -> None:
    """Give a range back, merging it with the gaps beside it."""
    place = Variable(0)
    with loop_while(lambda: gaps[place][1] < start):
        place += 1
    gap, following = gaps[place], gaps[place + 1]
    with choice(gap[1].equals(start)) as (joins_one_below, stands_apart):
        with joins_one_below:
            closes = following[0].equals(stop)
            gap[1] = where(closes, following[1], stop)
            with when(closes):
                gaps.remove(place + 1)
        with stands_apart, choice(gap[0].equals(stop)) as (joins_one_above, is_new):
            with joins_one_above:
                gap[0] = start
            with is_new:
                gaps.insert(place.get(), start, stop)
