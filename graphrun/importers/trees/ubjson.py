"""Universal Binary JSON, draft 12, as XGBoost's .ubj files hold it."""

from typing import Any

import numpy as np

from graphrun.formats.failures import damaged

_NUMBERS = {
    marker: np.dtype(code)
    for marker, code in zip("iUIlLdD", ("i1", "u1", ">i2", ">i4", ">i8", ">f4", ">f8"), strict=True)
}
_CONSTANTS = {"Z": None, "T": True, "F": False}


def parse_ubjson(data: memoryview) -> Any:
    """The document as dicts, lists, strings and numbers."""
    parser = _Parser(data)
    return parser.value(parser.marker())


class _Parser:
    def __init__(self, data: memoryview) -> None:
        self._data, self._at = data, 0

    def marker(self) -> str:
        return chr(self._take(1)[0])

    def value(self, marker: str) -> Any:
        if marker in _NUMBERS:
            return self._numbers(marker, 1)[0]
        if marker in _CONSTANTS:
            return _CONSTANTS[marker]
        if marker == "S":
            return self._string()
        if marker not in "[{":
            raise damaged("XGBoost", f"byte {self._at - 1} starts no value")
        return self._container(is_object=marker == "{")

    def _container(self, is_object: bool) -> Any:
        """It may state its items' type and their count. With no count, a bracket ends it."""
        kind = self.marker() if self._skips("$") else None
        count = self._length() if self._skips("#") else None
        if kind in _NUMBERS and count is not None and not is_object:
            return self._numbers(kind, count)
        items: list[Any] = []
        while len(items) != count and not (count is None and self._skips("]}"[is_object])):
            key = self._string() if is_object else None
            item = self.value(kind or self.marker())
            items.append((key, item) if is_object else item)
        return dict(items) if is_object else items

    def _numbers(self, marker: str, count: int) -> list[Any]:
        dtype = _NUMBERS[marker]
        return np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist()

    def _string(self) -> str:
        return str(self._take(self._length()), "utf-8", "replace")

    def _length(self) -> int:
        length = self.value(self.marker())
        if type(length) is not int or not 0 <= length <= len(self._data):
            raise damaged("XGBoost", f"the length before byte {self._at} is not possible")
        return length

    def _skips(self, marker: str) -> bool:
        is_next = self._data[self._at : self._at + 1] == marker.encode()
        self._at += is_next
        return is_next

    def _take(self, count: int) -> memoryview:
        if self._at + count > len(self._data):
            raise damaged("XGBoost", "it ends inside a value")
        self._at += count
        return self._data[self._at - count : self._at]
