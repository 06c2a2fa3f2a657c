"""Formulas over a program's symbols, evaluated on many samples at once or on ranges."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from graphrun.kernels.opcodes import Opcode

# The least and the greatest value, of which the machine's integers hold any.
Interval: TypeAlias = tuple[int, int]
FAR = (1 << 63) - 1
ANY: Interval = -FAR, FAR

OPERATIONS: dict[Opcode, Any] = {
    Opcode.ADD: np.add,
    Opcode.MULTIPLY: np.multiply,
    Opcode.DIVIDE: lambda a, b: a // np.maximum(b, 1),
    Opcode.LEAST: np.minimum,
    Opcode.GREATEST: np.maximum,
}
_ON_ENDS: dict[Opcode, Any] = {
    Opcode.ADD: operator.add,
    Opcode.MULTIPLY: operator.mul,
    Opcode.DIVIDE: lambda a, b: a // max(b, 1),
    Opcode.LEAST: min,
    Opcode.GREATEST: max,
}


class CompoundTerm:
    """An arithmetic instruction on two terms. Make it with `combined`, so equal ones are one."""

    __slots__ = ("__weakref__", "a", "b", "opcode", "symbols")

    def __init__(self, opcode: Opcode, a: Term, b: Term) -> None:
        self.opcode, self.a, self.b = opcode, a, b
        self.symbols: frozenset[str] = symbols_of(a) | symbols_of(b)


# A number, a symbol's name, or an operation.
Term: TypeAlias = int | str | CompoundTerm

_operations: WeakValueDictionary[object, CompoundTerm] = WeakValueDictionary()


def combined(opcode: Opcode, a: Term, b: Term) -> Term:
    """Return the term for an instruction's result."""
    if opcode == Opcode.ADD and b == 0:
        return a
    if isinstance(a, int) and isinstance(b, int):
        return int(_ON_ENDS[opcode](a, b))
    return _operations.setdefault((opcode, a, b), CompoundTerm(opcode, a, b))


def difference(a: Term, b: Term) -> Term:
    return combined(Opcode.ADD, a, combined(Opcode.MULTIPLY, -1, b))


def symbols_of(term: Term) -> frozenset[str]:
    if isinstance(term, CompoundTerm):
        return term.symbols
    return frozenset([term] if isinstance(term, str) else [])


class TermValues(dict[Term, Any]):
    """The values of terms, given those of their symbols: numbers, or arrays of them."""

    def __init__(self, symbols: Mapping[str, Any]) -> None:
        super().__init__(symbols.items())
        self._masks: dict[tuple[Term, Interval], Any] = {}

    def within(self, term: Term, interval: Interval) -> Any:
        """Return whether each value of a term lies in a range. Many blocks ask the same."""
        if (mask := self._masks.get((term, interval))) is None:
            values = np.asarray(self[term])
            mask = self._masks[term, interval] = (values >= interval[0]) & (values <= interval[1])
        return mask

    def __missing__(self, term: Term) -> Any:
        if not isinstance(term, CompoundTerm):
            assert isinstance(term, int), term
            return term
        self[term] = value = OPERATIONS[term.opcode](self[term.a], self[term.b])
        return value


class Intervals(dict[Term, Interval]):
    """The ranges of terms, as far as they follow from those that are `known`."""

    def __init__(self, known: Mapping[Term, Interval]) -> None:
        self._known = known

    def __missing__(self, term: Term) -> Interval:
        if isinstance(term, int):
            return term, term
        found = ANY
        if isinstance(term, CompoundTerm):
            ends = [_ON_ENDS[term.opcode](a, b) for a in self[term.a] for b in self[term.b]]
            found = overlap(ANY, (min(ends), max(ends)))
        self[term] = found = overlap(found, self._known.get(term, ANY))
        return found


def overlap(first: Interval, second: Interval) -> Interval:
    return max(first[0], second[0]), min(first[1], second[1])
