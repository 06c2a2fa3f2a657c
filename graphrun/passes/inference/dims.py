"""Arithmetic on dimensions. A type holds a symbolic one as text, such as `past + 1`."""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any

from graphrun.ir import Dim
from graphrun.ir.sizes import Size, Symbols, Undecided, bounds

# A longer formula helps no reader, and arithmetic on it could take any time.
_MOST_OPERATIONS, _LONGEST_TEXT = 40, 200


class Dims:
    """Equal formulas have equal texts. A name that a file declares is never taken apart."""

    def __init__(self) -> None:
        self._symbols = Symbols()
        self._sizes: dict[str, Size] = {}
        self._texts: dict[Size, str] = {}
        self._invented = 0

    def apply(self, function: Callable[..., Any], *dims: Dim) -> Dim:
        """`function` of their sizes, or None if it needs to know more than is known."""
        if None in dims or "?" in dims:
            return None
        try:
            return self._dim(function(*map(self._size, dims)))
        except (Undecided, ZeroDivisionError):
            return None

    def sum(self, dims: Iterable[Dim]) -> Dim:
        total: Dim = 0
        for dim in dims:
            total = self.apply(lambda a, b: a + b, total, dim)
        return total

    def product(self, dims: Iterable[Dim]) -> Dim:
        total: Dim = 1
        for dim in dims:
            total = self.apply(lambda a, b: a * b, total, dim)
        return total

    def least(self, dim: int | str) -> int:
        return bounds(self._size(dim))[0]

    def broadcast(self, a: Dim, b: Dim) -> Dim:
        """In a model that runs, one of them is 1 or they are equal."""
        if a == 1 or b == 1 or a == b:
            return b if a == 1 else a
        for dim in sorted((a, b), key=lambda dim: isinstance(dim, str)):
            if dim is not None and _is_never_one(self._size(dim)):
                return dim
        if isinstance(a, str) and isinstance(b, str):
            # A table of positions is sliced to the length of the input, or else is too short.
            for whole, part in ((a, b), (b, a)):
                match self._size(part).parts:
                    case ("min", *limits) if any(x is self._size(whole) for x in limits):
                        return whole
        return None

    def invent(self) -> str:
        """A name for a size that nothing tells."""
        self._invented += 1
        return f"?{self._invented}"

    def _size(self, dim: Any) -> Any:
        if not isinstance(dim, str):
            return dim
        if dim not in self._sizes:
            operand = dim if re.fullmatch(r"[\w.?]+", dim) else f"({dim})"
            size = self._sizes[dim] = self._symbols.symbol(operand)
            self._texts[size] = dim
        return self._sizes[dim]

    def _dim(self, size: Any) -> Dim:
        if type(size) is not Size:
            return size if size is None or -(2**63) <= size < 2**63 else None
        if size not in self._texts:
            if size.weight > _MOST_OPERATIONS or len(text := repr(size)) > _LONGEST_TEXT:
                return None
            self._texts[size] = text
            self._sizes.setdefault(text, size)
        return self._texts[size]


def _is_never_one(size: Any) -> bool:
    return bounds(size)[0] > 1 or math.gcd(*getattr(size, "terms", {(): size}).values()) != 1
