"""A table of numbers or strings, as spreadsheets and scripts save it.

NumPy's parser reads a file that is plain throughout. Any other is read by the `csv` module, which
is slower, but tells each row's line.
"""

from collections.abc import Iterator, Mapping
from itertools import islice

import numpy as np

from graphrun.errors import GraphrunError, counted, require
from graphrun.formats.storage.notes import note
from graphrun.formats.tables import numbers
from graphrun.formats.tables.columns import Wanted, shaped_rows, shaped_table
from graphrun.formats.tables.layout import Layout, find_layout
from graphrun.formats.tables.plain import read_plain
from graphrun.formats.tables.rows import Row, used_width
from graphrun.ir import Tensor
from graphrun.ir.dtypes import STRING, DType

_CELLS_AT_ONCE = 1 << 15


def read_csv(text: str, wanted: Wanted) -> dict[str, Tensor]:
    """Each input's values, in the declared shape if they plainly have that, but in any dtype."""
    layout = find_layout(text, wanted)
    dtypes = {name: wanted.types[name].dtype for name in layout.choice}
    tables = read_plain(layout, dtypes) or _RowReader(layout, dtypes).read()
    shaped = shaped_rows if layout.is_by_name else shaped_table
    return {name: shaped(table, wanted.types[name]) for name, table in tables.items()}


class _RowReader:
    def __init__(self, layout: Layout, dtypes: Mapping[str, DType | None]) -> None:
        self._layout, self._sheet, self._dtypes = layout, layout.sheet, dtypes
        choice = layout.choice.items()
        self._numeric = {at for name, columns in choice if dtypes[name] != STRING for at in columns}
        # What notes will tell of: the lines of empty rows, and the first word for a missing value.
        self._gaps: list[int] = []
        self._edges: list[int] = []
        self._missing_word = ""

    def read(self) -> dict[str, Tensor]:
        cells = ((row.line, row.cells[at]) for row in self._rows() for at in self._numeric)
        point = numbers.decimal_mark(cells if self._numeric else (), self._sheet.delimiter)
        parts: dict[str, list[Tensor]] = {name: [] for name in self._dtypes}
        rows, count = self._rows(), 1 + _CELLS_AT_ONCE // self._layout.width
        while some := list(islice(rows, count)):
            for name, columns in self._layout.choice.items():
                values = self._values(some, columns, point, self._dtypes[name])
                parts[name].append(values.reshape(len(some), -1))
        require(all(parts.values()), "it holds no values.")
        self._tell()
        return {name: np.concatenate(arrays) for name, arrays in parts.items()}

    def _rows(self) -> Iterator[Row]:
        """An empty row counts only between others."""
        width, self._gaps, self._edges = self._layout.width, [], []
        empty: list[Row] = []
        has_begun = False
        for row in self._sheet.rows(self._layout.first):
            if row.is_empty:
                empty.append(row)
            elif not self._is_decoration(row):
                if len(row.cells) != width:
                    self._check_width(row)
                if empty:
                    (self._gaps if has_begun else self._edges).extend(gap.line for gap in empty)
                    yield from (gap._replace(cells=[""] * width) for gap in empty if has_begun)
                    empty = []
                has_begun = True
                yield row
        self._edges += [gap.line for gap in empty]

    def _is_decoration(self, row: Row) -> bool:
        """Text may start with `#` too. So it is no comment if it has the cells of a row."""
        if self._sheet.text[row.start] not in "#`-=|:" or not self._numeric:
            return False
        is_short = len(row.cells) < self._layout.width
        could_be_text = self._sheet.has_text and 0 not in self._numeric and not is_short
        return self._sheet.is_decoration(row) and not (could_be_text and row.cells[0][:1] == "#")

    def _check_width(self, row: Row) -> None:
        width, used = self._layout.width, used_width(row.cells)
        if len(row.cells) < width or used > width:
            first = self._layout.first
            by_header = self._layout.is_by_name or row.line == first.line
            other = "the header" if by_header else f"line {first.line}"
            is_split = self._sheet.has_text and used > width
            hint = " Text that holds the delimiter goes in quotes." if is_split else ""
            raise GraphrunError(
                f"line {row.line} has {used} values, but {other} has {width}.{hint}"
            )

    def _values(
        self, rows: list[Row], columns: list[int], point: str, dtype: DType | None
    ) -> Tensor:
        cells = [row.cells[at] for row in rows for at in columns]
        if dtype == STRING:
            return np.array(list(map(str.strip, cells)) if self._sheet.is_padded else cells, STRING)
        if (floats := numbers.plain_numbers(cells, point, dtype)) is not None:
            return floats
        values = [self._number(row, at, point, dtype) for row in rows for at in columns]
        return np.array(values, object if dtype is None or numbers.is_whole_type(dtype) else float)

    def _number(self, row: Row, at: int, point: str, dtype: DType | None) -> int | float:
        cell, header = row.cells[at].strip(), self._layout.header
        if not self._missing_word and cell.lower() in numbers.MISSING_WORDS:
            self._missing_word = f"{cell!r}, first on line {row.line},"
        try:
            return numbers.number(cell, point, dtype)
        except GraphrunError as error:
            column = repr(header[at]) if any(header[at : at + 1]) else at + 1
            is_top = not header and row.line == self._layout.first.line
            hint = " If this line names the columns, add --header." * is_top
            raise GraphrunError(f"line {row.line}, column {column}: {error}{hint}") from None

    def _tell(self) -> None:
        if self._gaps:
            rows = counted(len(self._gaps), "empty row")
            note(f"read {rows} as missing values, first on line {self._gaps[0]}.")
        if self._edges and self._layout.width == 1:  # pandas writes a lone missing value so.
            rows = counted(len(self._edges), "empty row")
            note(f"passed over {rows} before or after the data, first on line {self._edges[0]}.")
        if self._missing_word:
            note(f"read {self._missing_word} as a missing value.")
