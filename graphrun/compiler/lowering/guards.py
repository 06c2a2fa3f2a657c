"""Symbols that have examples: the sizes of the run for which a block is being made.

A question about sizes is answered as the example answers it, and a guard holds later runs to that.
"""

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from graphrun.ir.sizes import (
    Expression,
    Generality,
    Size,
    Symbols,
    Undecided,
    evaluated,
    expression,
    maximum,
    minimum,
)
from graphrun.kernels.opcodes import Opcode

_FAR = (1 << 63) - 1
# What a size is taken to be in choices that only affect speed.
_TYPICAL = 128

_is_speculating = ContextVar("is_speculating", default=False)


class Unsupported(Exception):
    """No kernel fits these inputs. The compiler tries the next best way, and at last NumPy."""


class Guards(Symbols):
    """Decides questions about sizes by their examples, and emits a guard for each.

    `emit` takes a guard's opcode, size and numbers. `pin` may refuse to fix a size at one value.
    """

    def __init__(
        self,
        emit: Callable[..., None],
        pin: Callable[[Expression, int, int], None],
        generality: Generality = Generality.TUNED,
    ) -> None:
        super().__init__()
        self._emit, self._pin, self.generality = emit, pin, generality
        self._ranges: dict[Size, tuple[int, int]] = {}
        self._excluded: set[tuple[Size, int]] = set()
        # Atoms that a guard has shown to equal something simpler, by their places.
        self._equals: dict[int, Any] = {}
        self._normal_forms: dict[Size, tuple[Any, int, int]] = {}
        self._typical: dict[Size, int] = {}

    def bounds(self, size: Any) -> tuple[int, int]:
        if type(size) is not Size:
            return size, size
        base, factor, offset = self._normal_form(size)
        low, high = self._range(base)
        low, high = (low, high) if factor > 0 else (high, low)
        return max(size.low, factor * low + offset), min(size.high, factor * high + offset)

    def is_positive(self, size: Any) -> bool:
        low, high = self.bounds(size)
        if not low <= 0 < high:
            return low > 0
        base, factor, offset = self._normal_form(size)
        is_positive: bool = size.example > 0
        # The last value of `base` on the lower side of the line.
        last = -offset // factor if factor > 0 else (offset - 1) // -factor
        self._narrow(base, *((last + 1, _FAR) if base.example > last else (-_FAR, last)))
        return is_positive

    def is_zero(self, size: Any) -> bool:
        low, high = self.bounds(size)
        if not low <= 0 <= high or low == high:
            return low == high == 0
        base, factor, offset = self._normal_form(size)
        value, remainder = divmod(-offset, factor)
        if remainder or (base, value) in self._excluded:
            return False
        if base.example == value:
            self._narrow(base, value, value)
            return True
        low, high = self._range(base)
        if value in (low, high):
            self._narrow(base, low + (value == low), high - (value == high))
        else:
            self._guard(Opcode.UNLIKE, base, value)
            self._excluded.add((base, value))
        return False

    def value(self, size: Size) -> int:
        low, high = self.bounds(size)
        if low != high:
            self._pin(expression(size), size.example, high - low + 1)
            self.is_zero(size - size.example)
        return int(size.example)

    def typical(self, size: Any) -> int:
        """A size's value for speed heuristics. It ignores the examples, so that a program does not
        depend on which shapes came first."""
        if type(size) is not Size:
            return int(size)
        if size not in self._typical:
            low, high = self.bounds(size)
            if isinstance(parts := size.parts, str):
                value = _TYPICAL
            else:
                a, b = self.typical(parts[1]), self.typical(parts[2])
                value = evaluated((parts[0], a, max(b, 1) if parts[0] == "//" else b), str)
            self._typical[size] = minimum(maximum(value, low), high)
        return self._typical[size]

    def _range(self, base: Any) -> tuple[int, int]:
        if type(base) is not Size:
            return base, base
        return self._ranges.get(base) or (base.low, base.high)

    def _guard(self, opcode: Opcode, base: Size, *numbers: int) -> None:
        if self.generality >= Generality.GENERAL and _is_speculating.get():
            raise Undecided(base)
        self._emit(opcode, base, *numbers)

    def _narrow(self, base: Size, low: int, high: int) -> None:
        self._guard(Opcode.WITHIN, base, max(low, -_FAR), min(high, _FAR))
        known = self._range(base)
        low, high = self._ranges[base] = max(low, known[0]), min(high, known[1])
        if low != high:
            return
        for monomial, factor in sorted(base.terms.items(), reverse=True):
            is_alone = sum(monomial[0] in other for other in base.terms) == len(monomial) == 1
            if is_alone and abs(factor) == 1:
                self._equals[monomial[0]] = self.atoms[monomial[0]] - (base - low) * factor
                self._normal_forms.clear()
                self._typical.clear()
                return

    def _normal_form(self, size: Size) -> tuple[Any, int, int]:
        """Split `size` into `factor * base + offset`. Known ranges are stored by base."""
        if size not in self._normal_forms:
            simpler = self.simplest(size)
            if type(simpler) is Size:
                terms = {monomial: factor for monomial, factor in simpler.terms.items() if monomial}
                common = math.gcd(*terms.values()) * (1 if terms[max(terms)] > 0 else -1)
                base = self.polynomial({monomial: f // common for monomial, f in terms.items()})
                self._normal_forms[size] = base, common, simpler.terms.get((), 0)
            else:
                self._normal_forms[size] = 0, 1, simpler
        return self._normal_forms[size]

    def simplest(self, size: Any) -> Any:
        """`size`, without the atoms that are known to equal something else."""
        equals = self._equals
        if type(size) is not Size or all(equals.keys().isdisjoint(m) for m in size.terms):
            return size
        return sum(
            math.prod(
                (self.simplest(equals.get(at, self.atoms[at])) for at in monomial), start=factor
            )
            for monomial, factor in size.terms.items()
        )


def speculate(condition: Callable[[], object]) -> bool:
    """Ask about sizes, where a yes only picks a faster way.

    A general block takes no guard for it, and so says no unless the answer is known.
    """
    token = _is_speculating.set(True)
    try:
        return bool(condition())
    except Undecided:
        return False
    finally:
        _is_speculating.reset(token)


def typical(size: Any) -> int:
    """A value to go by in choices that only affect speed. It takes no guard."""
    return size.symbols.typical(size) if type(size) is Size else size  # type: ignore[attr-defined]


def example(size: Any) -> int:
    """A size's value in the current run. Conclusions must hold for all values, or be guarded."""
    return size.example if type(size) is Size else size


def is_fixed(*sizes: Any) -> bool:
    return Size not in map(type, sizes)
