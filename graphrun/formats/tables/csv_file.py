"""Reading a CSV file into a tensor for each input."""

import re
import sys
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import compress
from operator import iadd, itemgetter

import numpy as np

from graphrun.concurrency import cached_property
from graphrun.errors import GraphrunError, counted, located, require
from graphrun.formats.storage.files import is_decoded, require_decoded
from graphrun.formats.storage.notes import note
from graphrun.formats.storage.options import read_options
from graphrun.formats.tables import numbers
from graphrun.formats.tables.categories import with_known_spellings
from graphrun.formats.tables.columns import TableInputs
from graphrun.formats.tables.layout import TableLayout, find_layout
from graphrun.formats.tables.rows import NO_DELIMITER, Row, is_blank, read_rows
from graphrun.ir import Tensor
from graphrun.ir.dtypes import STRING, DType
from graphrun.limits import collector_paused

_CELLS_AT_ONCE = 1 << 13
# Among the first cells of rows, each after a newline: one that may start a comment or be blank.
_MAY_BE_NO_DATA = re.compile(r"\n(?:[#`=|:]|--|[^\S\n]+\n)")
_TOTAL = re.compile(r"\s*((grand )?total[es]?|sum(me)?|gesamt|итого|合计|合計|총계):?\s*", re.I)


def read_csv(text: str, wanted: TableInputs) -> dict[str, Tensor]:
    """Each input's values, in the declared shape if they plainly have that, but in any dtype."""
    delimiter = read_options().delimiter
    if stated := re.match(r'"?sep=([^"\n])"?(?=\n)', text):  # Excel's way to state it.
        text, delimiter = text[stated.end() :], delimiter or stated[1]
    layout = find_layout(text, wanted, delimiter)
    with collector_paused():
        tables = _CsvReader(_without_empty_end(text, layout.delimiter), layout, wanted).read()
    for name, table in tables.items():
        if wanted.types[name].dtype == STRING and (graph := wanted.graph()):
            tables[name] = with_known_spellings(graph, name, table)
    return {name: wanted.shaped(name, table, layout.is_by_name) for name, table in tables.items()}


def _without_empty_end(text: str, delimiter: str) -> str:
    """Drop the rows of bare delimiters that spreadsheets leave below the data."""
    end = text.find("\n", len(text.rstrip(f"{delimiter} \t\n"))) + 1 or len(text)
    if count := sum(delimiter in line for line in text[end:].split("\n") if line.strip(" ")):
        note(f"skipped {counted(count, 'row')} of empty cells after the last value.")
    return text[:end]


class _CsvReader:
    def __init__(self, text: str, layout: TableLayout, wanted: TableInputs) -> None:
        self._text, self._layout, self._named = text, layout, wanted.columns
        self._dtypes = {name: wanted.types[name].dtype for name in layout.choice}
        # For each input: the place in its matrix of each categorical column.
        self._categorical = {
            name: {at: x for at, x in enumerate(named.names) if x in named.categories}
            for name, named in wanted.columns.items()
            if len(layout.choice.get(name, ())) == len(named.names)
        }
        self._numeric = [
            at
            for name, dtype in self._dtypes.items()
            if dtype != STRING
            for at in self._plain(name)
        ]

    def _plain(self, name: str) -> list[int]:
        """An input's columns that are not categorical."""
        categorical = self._categorical.get(name, {})
        return [x for at, x in enumerate(self._layout.choice[name]) if at not in categorical]

    def read(self) -> dict[str, Tensor]:
        """A matrix for each input."""
        parts: dict[str, list[Tensor]] = {name: [] for name in self._dtypes}
        plain, choice = {name: self._plain(name) for name in parts}, self._layout.choice
        texts: dict[int, list[str]] = {
            choice[name][at]: [] for name, places in self._categorical.items() for at in places
        }
        last_row = Row(0, [])
        for lines, rows in self._chunks():
            last_row = Row(lines[-1], rows[-1])
            for name, columns in plain.items():
                values = self._values(lines, rows, columns, self._dtypes[name]) if columns else ()
                parts[name].append(np.reshape(values, (len(rows), len(columns))))
            for column, cells in texts.items():
                cells += map(sys.intern, map(itemgetter(column), rows))
        require(all(parts.values()), "it holds no values.")
        tables = {name: np.concatenate(arrays) for name, arrays in parts.items()}
        if self._holds_totals(last_row, tables):
            note(f"skipped line {last_row.line}, which holds the totals of the rows above it.")
            tables = {name: table[:-1] for name, table in tables.items()}
            texts = {column: cells[:-1] for column, cells in texts.items()}
        for name, places in self._categorical.items():
            codes = []
            for at, label in places.items():
                with located(f"column {label!r}"):
                    codes.append(self._named[name].codes(label, texts[choice[name][at]]))
            if codes:
                before = [at - count for count, at in enumerate(places)]
                tables[name] = np.insert(tables[name], before, np.stack(codes, 1), axis=1)
        return tables

    def _holds_totals(self, last_row: Row, tables: dict[str, Tensor]) -> bool:
        """Whether the last row is called a total, and one of its numbers is its column's sum."""
        if not any(map(_TOTAL.fullmatch, last_row.cells)):
            return False
        numeric = (x.astype(float) for name, x in tables.items() if self._dtypes[name] != STRING)
        return any(  # A spreadsheet saves numbers as rounded as it shows them.
            (np.isclose(np.nansum(x[:-1], 0), x[-1], rtol=1e-2, atol=0) & (x[-1] != 0)).any()
            for x in numeric
            if len(x) > 2
        )

    def _chunks(self) -> Iterator[tuple[Sequence[int], list[list[str]]]]:
        """The rows of data and their line numbers. Only an irregular chunk is checked by row."""
        layout, used = self._layout, self._layout.used
        count = 1 + _CELLS_AT_ONCE // used.stop
        chunks = read_rows(
            self._text, layout.delimiter, layout.skips_spaces, layout.first_line, count
        )
        for lines, rows in chunks:
            width, *others = set(map(len, rows))
            margins = (*range(used.start), *range(used.stop, width))
            if (
                others
                or width < used.stop
                or any(any(map(itemgetter(at), rows)) for at in margins)
                or _MAY_BE_NO_DATA.search("\n".join(["", *map(itemgetter(used.start), rows), ""]))
            ):
                rows = [self._checked(Row(*pair)) for pair in zip(lines, rows, strict=True)]
                lines, rows = list(compress(lines, rows)), list(filter(None, rows))
            if rows:
                yield lines, rows

    def _checked(self, row: Row) -> list[str]:
        """A row's cells, or none for a blank line or a comment."""
        layout, used = self._layout, self._layout.used
        if is_blank(row.cells, layout.delimiter):
            meaning = read_options().blank_lines
            require(
                meaning or layout.delimiter != NO_DELIMITER,
                f"line {row.line} is blank, which in a single column could be a missing value. "
                "Add --blank-lines missing or --blank-lines skip.",
            )
            return [""] * used.stop if meaning == "missing" else []
        if not row.width:
            return [""] * used.stop
        is_text = 0 not in self._numeric and row.cells[0][:1] == "#" and len(row.cells) >= used.stop
        if self._numeric and not is_text and row.is_comment(layout.delimiter):
            return []
        is_in_margin = "".join(row.cells[: used.start]).strip()
        if len(row.cells) < used.stop or row.width > used.stop or is_in_margin:
            other = "the header has" if layout.header else "the first rows have"
            hint = " Text that holds the delimiter goes in quotes." * (row.width > used.stop)
            raise GraphrunError(
                f"line {row.line} has {row.width} values, but {other} {len(used)}.{hint}"
            )
        return row.cells

    @cached_property
    def _point(self) -> str:
        """The decimal mark. Commas or spaces between fractions are how programs write them."""
        is_whole = any(map(numbers.is_whole_type, self._dtypes.values()))
        cells = (
            (line, row[at])
            for lines, rows in self._chunks()
            for line, row in zip(lines, rows, strict=True)
            for at in self._numeric
        )
        assumes_point = self._layout.delimiter in ", " and not is_whole
        return read_options().decimal or numbers.decimal_mark(cells, assumes_point)

    def _values(
        self, lines: Sequence[int], rows: list[list[str]], columns: list[int], dtype: DType | None
    ) -> Tensor:
        picked = map(itemgetter(*columns), rows)
        cells = reduce(iadd, picked, []) if len(columns) > 1 else list(picked)
        text = "".join(cells)
        point = self._point if dtype != STRING and ("." in text or "," in text) else "."
        if dtype == STRING and is_decoded(text):
            return np.array(
                list(map(str.strip, cells)) if self._layout.skips_spaces else cells, STRING
            )
        if dtype != STRING and (plain := numbers.plain_numbers(cells, point, dtype)) is not None:
            return plain
        values: list[int | float] = []
        try:
            for cell in cells:
                require_decoded(cell, "it")
                values.append(0 if dtype == STRING else numbers.number(cell.strip(), point, dtype))
        except GraphrunError as error:
            row, at = divmod(len(values), len(columns))
            name = "".join(self._layout.header[columns[at] :][:1])
            is_top = not self._layout.header and lines[row] == self._layout.first_line
            hint = " If this line names the columns, add --header." * is_top
            place = f"line {lines[row]}, column {repr(name) if name else columns[at] + 1}"
            raise GraphrunError(f"{place}: {error}{hint}") from None
        return np.array(values, object if dtype is None or numbers.is_whole_type(dtype) else float)
