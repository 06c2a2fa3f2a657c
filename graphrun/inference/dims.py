"""Converts between the sizes that inference computes with and the dims that types show as text."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from graphrun.ir import Dim, MapType, OptionalType, SequenceType, TensorType, Type
from graphrun.ir.sizes import UNKNOWN_MARK, Size, Symbols, at_least

# A longer formula helps no reader, and arithmetic on it could take any time.
_MOST_OPERATIONS, _LONGEST_TEXT = 40, 200


class NamedSymbols(Symbols):
    """Symbols that convert to and from dims. Equal formulas have equal texts. A name that a file
    declares is never taken apart."""

    def __init__(self, is_nominal: bool) -> None:
        super().__init__()
        self.is_nominal = is_nominal
        self._sizes: dict[str, Size] = {}
        self._texts: dict[Size, str | None] = {}

    def declared(self, dim: Dim) -> Any:
        """A size that a file declares. Nothing holds two of one name to be equal, so unless sizes
        are nominal, the second is another symbol, such as `batch.3`."""
        while isinstance(dim, str) and dim in self._sizes and not self.is_nominal:
            dim = f"{dim}.{len(self.atoms)}"
        return self.parsed(dim)

    def parsed(self, dim: Dim) -> Any:
        """The size that `text` gave `dim` for, or else a new symbol of that name."""
        if not isinstance(dim, str) or dim == "?":
            return dim if isinstance(dim, int) else None
        if dim not in self._sizes:
            operand = dim if re.fullmatch(r"[\w.?]+", dim) else f"({dim})"
            size = self._sizes[dim] = self.symbol(operand)
            self._texts[size] = dim
        return self._sizes[dim]

    def text(self, size: Any) -> Dim:
        """A size as a dim: its number or formula, or None if it depends on something unknown."""
        if type(size) is not Size:
            return size
        if size not in self._texts:
            text = repr(size)
            self._texts[size] = None if UNKNOWN_MARK in text or len(text) > _LONGEST_TEXT else text
            self._sizes.setdefault(text, size)
        return self._texts[size]

    def unless_new_unknown(self, size: Any, count: int) -> Any:
        """`size`, or None if it is unknown and has an atom newer than the first `count`."""
        is_new = type(size) is Size and any(at >= count for term in size.terms for at in term)
        return None if is_new and self.text(size) is None else size

    def axis_size(self, size: Any) -> Any:
        """`size` as the length of an axis: a symbol if it is unknown or its formula is too long."""
        if type(size) is not Size:
            return size if type(size) is int and 0 <= size < 1 << 63 else self.unknown()
        return self.unknown(size) if size.weight > _MOST_OPERATIONS else at_least(size, 0)


def map_dims(kind: Type | None, change: Callable[[Any], Any]) -> Type | None:
    """`kind` with each size changed, also in the tensors that a sequence or an optional holds."""
    if isinstance(kind, TensorType):
        if kind.shape is None or all(type(dim) is int and dim >= 0 for dim in kind.shape):
            return kind
        return replace(kind, shape=tuple(map(change, kind.shape)))
    if isinstance(kind, SequenceType | OptionalType):
        return replace(kind, element=map_dims(kind.element, change))
    return replace(kind, value=map_dims(kind.value, change)) if isinstance(kind, MapType) else kind
