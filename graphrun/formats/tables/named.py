"""The names of an input's columns, and their categories. They are kept in the input's metadata."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from graphrun.concurrency import cached_property
from graphrun.errors import GraphrunError, listing, require, suggestion
from graphrun.formats.storage.notes import note
from graphrun.formats.tables.categories import as_it_looks
from graphrun.ir import Graph, Notes, Tensor

# None stands for a category whose name is not known.
Category: TypeAlias = str | int | float | bool | None

METADATA_KEY = "graphrun.columns"


@dataclass(frozen=True)
class Columns:
    """`categories` lists each categorical column's values, in the order of their codes.

    The list is empty if the model knows only the codes.
    """

    names: list[str]
    categories: dict[str, list[Category]] = field(default_factory=dict)
    # Whether a category that is not listed counts as a missing value, and not as an error.
    unknown_is_missing: bool = False

    def codes(self, name: str, cells: Sequence[Any]) -> Tensor:
        """A categorical column's cells as codes. A cell may be the text of a number."""
        table, found = self._tables[name], {}
        try:
            distinct = dict.fromkeys(cells)
        except TypeError:
            raise GraphrunError("each of its cells must be one number or text.") from None
        for cell in distinct:
            value = cell if cell in table else _plain(cell)
            found[cell] = table.get(value, math.nan if value is None else None)
            distinct[cell] = value
        unknown = [distinct[cell] for cell, code in found.items() if code is None]
        is_all_numbers = not any(isinstance(value, str) for value in distinct.values())
        if unknown and is_all_numbers and all(isinstance(key, str) for key in table):
            # No category is a number, so these are the codes themselves.
            found = {cell: math.nan if x is None else x for cell, x in distinct.items()}
        elif unknown:
            self._report_unknown(name, unknown)
        return np.array([found[cell] for cell in cells], float)

    def _report_unknown(self, name: str, unknown: list[Any]) -> None:
        texts = [str(value)[:40] for value in sorted(unknown, key=lambda x: type(x) is not str)]
        require(
            self.categories[name],
            f"it holds {texts[0]!r}, but the model's file has only the codes of this column's "
            "categories. Give the codes that it was trained with.",
        )
        known = [str(value) for value in self.categories[name] if value is not None]
        require(
            self.unknown_is_missing,
            f"{texts[0]!r} is not one of its categories, {listing(known)}."
            f"{suggestion(texts[0], known)} Leave the cell empty to count it as missing.",
        )
        note(f"column {name!r} has no category {listing(texts, 5)}, which counts as missing.")

    @cached_property
    def known_codes(self) -> list[dict[Any, int]]:
        """For each column in order, the code of each category that it is known to have."""
        return [self._tables.get(name, {}) for name in self.names]

    @cached_property
    def _tables(self) -> dict[str, dict[Any, int]]:
        """Each category's code. A category such as "3" is found by the number 3 too."""
        tables = {}
        for name, values in self.categories.items():
            pairs = [(value, code) for code, value in enumerate(values) if value is not None]
            plain = {_plain(value): code for value, code in pairs}
            tables[name] = {k: v for k, v in plain.items() if k is not None} | dict(pairs)
        return tables


def is_missing(item: Any) -> bool:
    """Whether a cell is None, NaN or pandas' NA."""
    is_nan = isinstance(item, float | np.floating) and item != item
    return item is None or is_nan or type(item).__name__ == "NAType"


def _plain(cell: Any) -> float | str | None:
    """A cell as a number if it is one, as None if it is missing, and else as bare text."""
    from graphrun.formats.tables.numbers import number

    if isinstance(cell, int | float | np.number | np.bool_) or is_missing(cell):
        return None if is_missing(cell) else cell
    text = as_it_looks(cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell))
    for point in ".,":
        with suppress(GraphrunError):
            return _plain(number(text, point, None))
    return text


_COLUMNS: WeakKeyDictionary[Graph, dict[str, Columns]] = WeakKeyDictionary()


def columns_of(graph: Graph) -> Mapping[str, Columns]:
    """The columns of each input that has names for them."""
    if (found := _COLUMNS.get(graph)) is None:
        notes = {name: graph.value_notes.get(name, Notes()).metadata for name in graph.inputs}
        found = _COLUMNS[graph] = {
            name: _parsed(name, metadata[METADATA_KEY])
            for name, metadata in notes.items()
            if METADATA_KEY in metadata
        }
    return found


def _parsed(name: str, text: str) -> Columns:
    import msgspec

    try:
        columns = msgspec.json.decode(text, type=Columns)
        flaw = "" if 0 < len(set(columns.names)) == len(columns.names) else "no names, or one twice"
    except (msgspec.DecodeError, UnicodeError) as error:
        flaw = str(error)
    require(
        not flaw,
        f"the metadata {METADATA_KEY!r} of the input {name!r} is not valid ({flaw}). "
        "Convert the model from its source again.",
    )
    return columns


def with_columns(graph: Graph, name: str, columns: Columns) -> Graph:
    """Put the columns in the metadata of the input `name`."""
    text = json.dumps({key: value for key, value in asdict(columns).items() if value})
    return graph.with_metadata(name, METADATA_KEY, text)
