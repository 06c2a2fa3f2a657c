"""Sizes as integer expressions over symbols, such as `past + 1` or `(height + 1) // 2`.

A `Size` stands in for an `int`. Arithmetic gives a polynomial in a normal form, which is a plain
`int` where the symbols cancel. A comparison that the symbols' ranges do not decide is left to their
`Symbols`: inference raises `Undecided`, and the compiler follows an example and records a guard.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from functools import reduce
from typing import Any, TypeAlias

# No axis is longer.
LARGEST = 1 << 56
# Exporters write it for "to the end". Two sizes up to here can be multiplied without overflow.
INT32_MAX = (1 << 31) - 1
# What the name of a symbol starts with if nothing is known of its value.
UNKNOWN_MARK = "\0"
# A product with more is not multiplied out.
_MOST_TERMS = 64

# A product of atoms, by their places in `Symbols.atoms`. The empty one is the constant term.
_Monomial: TypeAlias = tuple[int, ...]
_Terms: TypeAlias = Mapping[_Monomial, int]
# A size as plain data: a number, a symbol's name, or an operation with its two operands.
Expression: TypeAlias = "int | str | tuple[str, Expression, Expression]"


class Undecided(Exception):
    """The answer depends on the values of symbols."""


# Wraps a check on sizes. A run and the compiler make the check, and inference lets it pass.
if_decidable = suppress(Undecided)


class Generality(IntEnum):
    """How many sizes a compiled block has to serve."""

    TUNED = 0  # It may take any guard that makes it faster.
    GENERAL = 1  # It takes only those that change what an op means.
    STEPWISE = 2  # It is one step, and broadcasts by formulas rather than by guards.


class Size:
    """A symbolic integer from `low` to `high`. `weight` counts the operations in its formula.

    Equal expressions are one object. `example` is its value, if its symbols have examples.
    """

    __slots__ = ("_parts", "example", "high", "low", "symbols", "terms", "weight")

    def __init__(
        self,
        symbols: Symbols,
        terms: _Terms,
        ends: tuple[int, int],
        example: Any,
        weight: int,
        parts: Any = None,
    ) -> None:
        self.symbols, self.terms, (self.low, self.high) = symbols, terms, ends
        self.example, self.weight, self._parts = example, weight, parts

    @property
    def parts(self) -> Any:
        """A symbol's name, or the last operation and its two operands."""
        if self._parts is None:
            *rest, (monomial, factor) = sorted(self.terms.items(), key=self._term_order)
            size = self.symbols.polynomial
            if rest:
                self._parts = "+", size(dict(rest)), size({monomial: factor})
            elif factor != 1:
                self._parts = "*", factor, size({monomial: 1})
            else:
                self._parts = "*", size({monomial[:-1]: 1}), size({monomial[-1:]: 1})
        return self._parts

    @staticmethod
    def _term_order(term: tuple[_Monomial, int]) -> tuple[bool, bool, _Monomial]:
        return not term[0], term[1] < 0, term[0]

    def __add__(self, other: Any) -> Any:
        return self.symbols.apply(_add, self, other)

    def __mul__(self, other: Any) -> Any:
        return self.symbols.apply(_multiply, self, other)

    def __floordiv__(self, other: Any) -> Any:
        return self.symbols.apply(_divide, self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return self.symbols.apply(_divide, other, self)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __abs__(self) -> Any:
        return maximum(self, -self)

    def __lt__(self, other: Any) -> bool:
        return self.symbols.is_positive(other - self)

    def __gt__(self, other: Any) -> bool:
        return self.symbols.is_positive(self - other)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __eq__(self, other: Any) -> bool:
        return hasattr(other, "__index__") and self.symbols.is_zero(self - other)

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        return not self.symbols.is_zero(self)

    def __index__(self) -> int:
        return self.symbols.value(self)

    def __repr__(self) -> str:
        return written(expression(self))


class Symbols:
    """Makes symbols. Only sizes from the same `Symbols` can be combined."""

    # Whether sizes are taken to be ordinary ones, which gives plainer formulas to show to people.
    is_nominal = False
    generality = Generality.TUNED

    def __init__(self) -> None:
        # Symbols, and the operations that a polynomial cannot express.
        self.atoms: list[Size] = []
        self._known: dict[object, Any] = {}
        self._broadcasts: dict[Size, frozenset[Size]] = {}

    def symbol(self, name: str, low: int = 0, high: int = LARGEST, example: Any = None) -> Any:
        return self.atom(name, (low, high), example, 1)

    def unknown(self, key: object = None, low: int = 0) -> Any:
        """A symbol for a size that has no formula. Calls with the same `key` share one."""
        if key is None or ("unknown", key) not in self._known:
            self._known["unknown", key] = self.symbol(f"{UNKNOWN_MARK}{len(self.atoms)}", low)
        return self._known["unknown", key]

    def broadcast(self, a: Any, b: Any) -> Any:
        """What two sizes broadcast to, given that they do: they are equal, or one of them is 1."""
        if a is b or surely_equal(b, 1) or _is_never_one(a):
            return a if type(b) is Size or b == 1 else b
        if surely_equal(a, 1) or _is_never_one(b):
            return b
        for whole, part in ((a, b), (b, a)):
            match part.parts:
                # A table of positions is sliced to the length of the input, unless it is empty.
                case ("min", x, y) if whole is x or whole is y:
                    if self.is_nominal or self.bounds(y if whole is x else x)[0] > 0:
                        return whole
        first, second = (self._broadcasts.get(size, frozenset([size])) for size in (a, b))
        if first >= second or second >= first:
            return a if first >= second else b
        joint = self.unknown(first | second, low=int(min(a.low, b.low) > 0))
        self._broadcasts[joint] = first | second
        return joint

    def first_nonzero(self, size: Size, other: Any) -> Any:
        """`size or other`, where it is not known whether `size` is 0."""
        factors = {place for monomial in size.terms for place in monomial}
        is_product = len(size.terms) == 1 and size.low >= 0
        vanishes_too = all(factors <= set(term) or not n for term, n in _terms(other).items())
        if size is other or (is_product and vanishes_too):
            return size
        return self.unknown((size, other), size.low or int(self.bounds(other)[0] > 0))

    def atom(self, parts: Any, ends: tuple[int, int], example: Any, weight: int) -> Any:
        if ends[0] == ends[1]:
            return ends[0]
        if parts not in self._known:
            terms: _Terms = {(len(self.atoms),): 1}
            self.atoms.append(Size(self, terms, ends, example, weight, parts))
            self._known[parts] = self._known[frozenset(terms.items())] = self.atoms[-1]
        return self._known[parts]

    def polynomial(self, terms: _Terms) -> Any:
        terms = {monomial: factor for monomial, factor in terms.items() if factor}
        if not any(terms):
            return terms.get((), 0)
        key = frozenset(terms.items())
        if key not in self._known:
            low = high = example = weight = 0
            for monomial, factor in terms.items():
                ends, value = (factor, factor), factor
                for atom in (self.atoms[place] for place in monomial):
                    ends = _extremes(operator.mul, ends, (atom.low, atom.high))
                    value, weight = value * (atom.example or 0), weight + atom.weight + 1
                low, high, example = low + ends[0], high + ends[1], example + value
            self._known[key] = Size(self, terms, (low, high), example, weight)
        return self._known[key]

    def apply(self, operation: Callable[..., Any], a: Any, b: Any) -> Any:
        """`operation(a, b)`, cached, since a model's layers repeat the same arithmetic."""
        a, b = _exact(a), _exact(b)
        key = operation, a, b
        if (result := self._known.get(key)) is None:
            result = self._known[key] = operation(self, a, b)
        return result

    def bounds(self, size: Any) -> tuple[int, int]:
        return (size.low, size.high) if type(size) is Size else (size, size)

    def is_positive(self, size: Any) -> bool:
        low, high = self.bounds(size)
        if low <= 0 < high:
            raise Undecided(size)
        return low > 0

    def is_zero(self, size: Any) -> bool:
        low, high = self.bounds(size)
        if low <= 0 <= high and low != high:
            raise Undecided(size)
        return low == high == 0

    def value(self, size: Size) -> int:
        raise Undecided(size)


def minimum(*sizes: Any) -> Any:
    """The least of the sizes. Unlike `min`, it never has to decide which that is."""
    return reduce(lambda a, b: _extreme(_least, min, a, b), sizes)


def maximum(*sizes: Any) -> Any:
    return reduce(lambda a, b: _extreme(_greatest, max, a, b), sizes)


def at_least(size: Any, least: Any) -> Any:
    """`maximum`, for a bound that only degenerate inputs reach. A nominal size ignores it."""
    return size if type(size) is Size and size.symbols.is_nominal else maximum(size, least)


def smaller(a: Any, b: Any) -> Any:
    """The lesser of two sizes. The compiler decides by a guard, which keeps formulas short.

    Inference takes an `a` of INT32_MAX or more for the end of any axis.
    """
    try:
        return min(a, b)
    except Undecided:
        return b if bounds(a)[0] >= INT32_MAX else minimum(a, b)


def larger(a: Any, b: Any) -> Any:
    """The counterpart of `smaller`."""
    try:
        return max(a, b)
    except Undecided:
        return b if bounds(a)[1] <= -INT32_MAX else maximum(a, b)


def is_general(size: Any) -> bool:
    """Whether a longer formula is better for this size than a comparison."""
    return type(size) is Size and size.symbols.generality >= Generality.GENERAL


def is_stepwise(size: Any) -> bool:
    return type(size) is Size and size.symbols.generality == Generality.STEPWISE


def is_not_one(size: Any) -> Any:
    """`int(size != 1)`, as a formula."""
    return minimum(abs(size - 1), 1)


def fits(size: Any, new: Any) -> bool:
    """Whether a size broadcasts to another. It is one question, where `in (new, 1)` is two."""
    return bool(minimum(abs(size - 1), abs(size - new)) == 0)


def total(sizes: Sequence[Any]) -> Any:
    """`sum`, in time that does not grow with the square of the number of symbols."""
    symbols = next((size.symbols for size in sizes if type(size) is Size), None)
    return sum(sizes) if symbols is None else _add(symbols, *sizes)


def running_totals(sizes: Sequence[Any]) -> list[Any]:
    """`itertools.accumulate`. A long sum becomes one atom, or the time would grow with the square
    of the number of symbols."""
    totals: list[Any] = [0]
    for size in sizes:
        if len(_terms(last := totals[-1])) > _MOST_TERMS:
            last = _new_atom(last.symbols, "+", last, 0, last.symbols.bounds(last))
        totals.append(last + size)
    return totals[1:]


def ceil_div(size: Any, divisor: Any) -> Any:
    return (size + divisor - 1) // divisor


def round_up(size: Any, unit: Any) -> Any:
    return ceil_div(size, unit) * unit


def bounds(size: Any) -> tuple[int, int]:
    """The least and the greatest value that a size is known to have."""
    return size.symbols.bounds(size) if type(size) is Size else (size, size)


def surely_equal(a: Any, b: Any) -> bool:
    """Whether two sizes are provably equal, with no guard. For choices that are safe either way."""
    if type(a) is Size or type(b) is Size:
        return a is b or bounds(a - b) == (0, 0)
    return a == b


def all_surely_equal(first: Iterable[Any], second: Iterable[Any]) -> bool:
    first, second = tuple(first), tuple(second)
    return len(first) == len(second) and all(map(surely_equal, first, second))


def expression(size: Any) -> Expression:
    if type(size) is not Size:
        return int(size)
    if isinstance(parts := size.parts, str):
        return parts
    return parts[0], expression(parts[1]), expression(parts[2])


_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "min": minimum,
    "max": maximum,
}


def evaluated(formula: Expression, symbol: Callable[[str], Any]) -> Any:
    """`formula`, with a number or a size for each symbol."""
    if isinstance(formula, tuple):
        return _OPERATIONS[formula[0]](evaluated(formula[1], symbol), evaluated(formula[2], symbol))
    return symbol(formula) if isinstance(formula, str) else formula


def written(formula: Expression, tightness: int = 0) -> str:
    """Format a formula as Python. `tightness` is the precedence of the operator around it."""
    match formula:
        case ("min" | "max" as name, a, b):
            return f"{name}({written(a)}, {written(b)})"
        case ("+", a, int(number)) if number < 0:
            text, own = f"{written(a)} - {-number}", 0
        case ("+", a, ("*", int(factor), b)) if factor < 0:
            text, own = f"{written(a)} - {written(b if factor == -1 else ('*', -factor, b), 1)}", 0
        case ("+", a, b):
            text, own = f"{written(a)} + {written(b)}", 0
        case ("*", -1, b):
            text, own = f"-{written(b, 2)}", 1
        case ("*", a, ("*", b, c)):
            return written(("*", ("*", a, b), c), tightness)
        case (name, a, b):
            text, own = f"{written(a, 1)} {name} {written(b, 2)}", 1
        case _:
            return str(formula)
    return f"({text})" if own < tightness else text


def _is_never_one(size: Any) -> bool:
    return bounds(size)[0] > 1 or math.gcd(*_terms(size).values()) != 1


def _exact(number: Any) -> Any:
    return number if type(number) is Size else operator.index(number)


def _terms(size: Any) -> _Terms:
    return size.terms if type(size) is Size else {(): size}


def _extremes(
    combine: Callable[[int, int], int], a: tuple[int, int], b: tuple[int, int]
) -> tuple[int, int]:
    corners = [combine(x, y) for x in a for y in b]
    return min(corners), max(corners)


def _add(symbols: Symbols, *sizes: Any) -> Any:
    terms: dict[_Monomial, int] = {}
    for size in sizes:
        for monomial, factor in _terms(size).items():
            terms[monomial] = terms.get(monomial, 0) + factor
    return symbols.polynomial(terms)


def _multiply(symbols: Symbols, a: Any, b: Any) -> Any:
    if type(a) is type(b) is Size and len(a.terms) * len(b.terms) > _MOST_TERMS:
        ends = _extremes(operator.mul, symbols.bounds(a), symbols.bounds(b))
        return _new_atom(symbols, "*", a, b, ends)
    product: dict[_Monomial, int] = {}
    for left, x in _terms(a).items():
        for right, y in _terms(b).items():
            monomial = tuple(sorted(left + right))
            product[monomial] = product.get(monomial, 0) + x * y
    return symbols.polynomial(product)


def _divide(symbols: Symbols, a: Any, b: Any) -> Any:
    """Rounds down. Where `b` may be 0, the result holds for its other values."""
    if type(b) is not Size and b == 0:
        raise ZeroDivisionError
    if symbols.is_positive(-b):
        return -a // -b
    if (quotient := _exact_quotient(symbols, a, b)) is not None:
        return quotient
    terms = _terms(a)
    if type(a) is Size and all(factor < 0 for monomial, factor in terms.items() if monomial):
        if type(b) is not Size:
            return -ceil_div(-a, b)
    elif type(b) is not Size:
        whole = {m: factor // b for m, factor in terms.items() if not m or factor % b == 0}
        if any(whole.values()):
            quotient = symbols.polynomial(whole)
            return quotient + (a - quotient * b) // b
        if (common := math.gcd(b, *(factor for m, factor in terms.items() if m))) > 1:
            return symbols.polynomial({m: f // common for m, f in terms.items()}) // (b // common)
        match (a - terms.get((), 0)).parts:
            case ("//", inner, int(first)):
                return (inner + first * terms.get((), 0)) // (first * b)
    low, high = symbols.bounds(b)
    ends = _extremes(operator.floordiv, symbols.bounds(a), (max(low, 1), max(high, 1)))
    return _new_atom(symbols, "//", a, b, ends)


def _exact_quotient(symbols: Symbols, a: Any, b: Any) -> Any:
    """Long division, or None if it leaves a remainder."""

    def leading(size: Any) -> tuple[_Monomial, int]:
        return max(_terms(size).items(), key=lambda term: (len(term[0]), term[0][::-1]))

    quotient, (below, divisor) = 0, leading(b)
    while type(a) is Size or a:
        above, factor = leading(a)
        rest = list(above)
        for place in below:
            if place not in rest:
                return None
            rest.remove(place)
        if factor % divisor:
            return None
        term = symbols.polynomial({tuple(rest): factor // divisor})
        quotient, a = quotient + term, a - term * b
    return quotient


def _extreme(operation: Callable[..., Any], plain: Callable[..., Any], a: Any, b: Any) -> Any:
    size = a if type(a) is Size else b
    return size.symbols.apply(operation, a, b) if type(size) is Size else plain(a, b)


def _least(symbols: Symbols, a: Any, b: Any) -> Any:
    low, high = symbols.bounds(a - b)
    if high <= 0 or low >= 0:
        return a if high <= 0 else b
    return _new_atom(symbols, "min", a, b, _extremes(min, symbols.bounds(a), symbols.bounds(b)))


def _greatest(symbols: Symbols, a: Any, b: Any) -> Any:
    low, high = symbols.bounds(a - b)
    if high <= 0 or low >= 0:
        return b if high <= 0 else a
    return _new_atom(symbols, "max", a, b, _extremes(max, symbols.bounds(a), symbols.bounds(b)))


def _new_atom(symbols: Symbols, name: str, a: Any, b: Any, ends: tuple[int, int]) -> Any:
    x, y = (getattr(size, "example", size) or 0 for size in (a, b))
    example = _OPERATIONS[name](x, y) if y or name != "//" else 0
    weight = 1 + getattr(a, "weight", 0) + getattr(b, "weight", 0)
    return symbols.atom((name, a, b), ends, example, weight)
