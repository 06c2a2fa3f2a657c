"""Finding a CSV file's delimiter, its header, and the columns for each input.

Where a file can be read in two ways, the error names the flag that chooses.
"""

import re
from dataclasses import dataclass
from itertools import islice, pairwise

from graphrun.errors import counted, listing, require
from graphrun.formats.storage.files import is_decoded, require_decoded
from graphrun.formats.storage.notes import note
from graphrun.formats.storage.options import read_options
from graphrun.formats.tables.columns import ColumnsByInput, TableInputs, row_size
from graphrun.formats.tables.numbers import is_value
from graphrun.formats.tables.rows import NO_DELIMITER, Row, lines_of, sample_rows
from graphrun.ir import TensorType
from graphrun.ir.dtypes import STRING

_HEADER_WITHIN_ROWS = 20
# What a column of text may be called: nothing, words that are no sentence, or a question.
_COLUMN_NAME = re.compile(r"|\S*[^\s.,!;]( \S*[^\s.,!;])*|.*[?:]")


@dataclass(frozen=True)
class TableLayout:
    """The data starts on `first_line`, and all cells outside the `used` columns are empty.

    With `skips_spaces`, the spaces around cells only align the columns.
    """

    delimiter: str
    header: list[str]
    first_line: int
    used: range
    choice: ColumnsByInput
    is_by_name: bool
    skips_spaces: bool


def find_layout(text: str, wanted: TableInputs, delimiter: str | None) -> TableLayout:
    """Match the columns to inputs by name, or else give the whole table to the only input."""
    delimiter = delimiter or _delimiter(text, wanted)
    if all(len(row.cells) == 1 for row in sample_rows(text, delimiter)):
        delimiter = NO_DELIMITER
    rows = sample_rows(text, delimiter)
    require(any(row.width for row in rows), "it holds no values.")
    # Old exporters name an input `0`, which is no sign of a header.
    is_numbered = wanted.only and is_value(wanted.only[0]) and not wanted.columns
    if read_options().header is False or is_numbered:
        require(wanted.only, "the model has several inputs, so a header must name its columns.")
    elif layout := _by_name(text, delimiter, [row for row in rows if row.width], wanted):
        return layout
    assert wanted.only
    layout = _whole_table(delimiter, rows, *wanted.only)
    if wanted.columns and read_options().header is not False:
        if layout.header:
            wanted.check_found({}, layout.header)
        note("it has no header, so its columns are taken in the model's order.")
    return layout


def _delimiter(text: str, wanted: TableInputs) -> str:
    """The mark that splits the most rows evenly. For numbers, a comma is the last choice."""
    name, declared = wanted.only or ("", TensorType(None))
    is_text, is_column = declared.dtype == STRING, row_size(declared) == 1
    first_line = next(lines_of(text), "")
    if is_column and first_line == f"{name}\n":
        return NO_DELIMITER
    scores: dict[str, tuple[int, bool]] = {}
    for mark in "\t;|," if is_text else "\t;|, ":
        rows = sample_rows(text, mark) if mark in text[:1_000_000] else []
        widths = [len(x.cells) for x in rows if is_text or not x.is_comment(mark)] or [1]
        score = max(map(widths.count, set(widths) - {1}), default=0)
        if is_text and is_column:  # In a column of sentences, a mark may be punctuation.
            is_plain = f"{mark} " not in first_line and (rows[1:] or mark == ",")
            fits = bool(is_plain) and 2 * score > len(widths)
        else:  # Titles may outnumber the rows, but the last row is data.
            fits = widths[-1] > 1 or 2 * score > len(widths)
        if fits and not (mark == " " and scores):
            scores[mark] = score, is_text and widths[-1] == row_size(declared)
    best = [mark for mark, score in scores.items() if score == max(scores.values())]
    require(not (is_text and best[1:]), f"{listing(best)} each split its rows. Add --delimiter.")
    return best[0] if best else NO_DELIMITER


def _by_name(text: str, mark: str, rows: list[Row], wanted: TableInputs) -> TableLayout | None:
    """The layout by the first row that names the most inputs, if the inputs take their columns."""

    def columns_in(row: Row) -> ColumnsByInput:
        return wanted.found_in([cell if is_decoded(cell) else "" for cell in row.cells])

    def names_in(row: Row) -> int:
        """How many of the inputs' own column names it holds. Numbers may be data."""
        places = (at for name in wanted.columns for at in wanted.places_in(row.cells, name))
        return sum(at is not None and not is_value(row.cells[at]) for at in places)

    tops = rows[:_HEADER_WITHIN_ROWS]
    if wanted.only and wanted.only[1].dtype == STRING:  # Inside a table, a name is only a word.
        tops = [
            tops[0],
            *(y for x, y in pairwise(tops) if x.width < y.width or x.next_line < y.line),
        ]
    elif wanted.only:
        tops = rows[: len(_rows_of_words(rows)) + 1]
    header = max(tops, key=lambda row: (len(columns_in(row)), names_in(row), row.width))
    choice, at = columns_in(header), rows.index(header)
    if any(x not in choice and not (wanted.only and x.isascii()) for x in wanted.needed):
        require_decoded("".join(header.cells), f"line {header.line}")
    if wanted.only and wanted.columns:
        if not (choice or names_in(header)) and any(any(_values(row)) for row in rows):
            return None
    elif wanted.only:
        name, declared = wanted.only
        is_one_vector = (
            declared.shape == (header.width,) and header.width > len(rows[at + 1 :]) == 1
        )
        if is_one_vector or len(choice.get(name, ())) != row_size(declared):
            return None
    wanted.check_found(choice, header.cells)
    _note_titles(rows[:at])
    line = next(islice(lines_of(text), header.line - 1, None))
    # A model that was trained on cells with spaces has them in its inputs' names too.
    was_trained_so = any(name.startswith((" ", "_")) for name in wanted.types)
    is_padded = mark == " " or ((f"{mark} " in line or f" {mark}" in line) and not was_trained_so)
    return TableLayout(
        mark, header.cells, header.next_line, range(header.width), choice, True, is_padded
    )


def _whole_table(mark: str, rows: list[Row], name: str, declared: TensorType) -> TableLayout:
    """The layout in which one input takes all columns but pandas' index and empty margins."""
    is_text = declared.dtype == STRING
    rows = [row for row in rows if is_text or not row.is_comment(mark)]
    filled = [row for row in rows if row.width]
    titles = [] if is_text or read_options().header is False else _rows_of_words(filled)
    body = filled[len(titles) :]
    require(body, "it holds no values.")
    words = [row for row in titles if 2 * row.width > body[0].width and not any(_values(row))]
    header = max(words, key=lambda row: row.width, default=None)
    if not header and _is_header(body, declared):
        titles.append(header := body[0])
    _note_titles([row for row in titles if row is not header])
    table, names = ([header, *body], header.cells) if header else (body, [])
    used = range(len(table[0].cells))
    if header or row_size(declared) != len(used):  # Else an empty column is of missing values.
        kept = [at for at in used if any("".join(x.cells[at : at + 1]).strip() for x in table)]
        used = range(kept[0], kept[-1] + 1)
    has_index = (
        used.start == 0 and len(used) > 1 and names[:1] == [""] and all(names[1 : used.stop])
    )
    # An empty row under a title, or above a table with a margin, is no row of missing values.
    first = titles[-1].next_line if header else (body if titles or used.start else rows)[0].line
    is_padded = not is_text and mark != NO_DELIMITER
    return TableLayout(mark, names, first, used, {name: list(used[has_index:])}, False, is_padded)


def _values(row: Row) -> list[bool]:
    """Whether each cell that is not empty is meant as a number. A dash could be anything."""
    return [is_value(cell) for cell in map(str.strip, row.cells[:1000]) if cell not in ("", "-")]


def _rows_of_words(rows: list[Row]) -> list[Row]:
    """The title, header and units above a table of numbers."""
    width = len(rows[-1].cells) if rows else 0
    for at, row in enumerate(rows):
        # A title may hold a value, as in `Exported,2024-05-01`. It then has another width than
        # the table, or stands above the header.
        values, is_above_words = _values(row), rows[at + 1 :] and not any(_values(rows[at + 1]))
        is_title = values[:1] == [False] and (len(row.cells) != width or is_above_words)
        is_in_column = at and width == 1 and row.line == rows[at - 1].next_line
        if not values or (any(values) and not is_title) or is_in_column:
            return rows[:at]
    return rows


def _is_header(rows: list[Row], declared: TensorType) -> bool:
    """Whether a first row that could be data names the columns. If that is open, the user says."""
    height = (declared.shape or ())[:1]  # An input that takes just so many rows decides it.
    if (stated := read_options().header) is not None or len(rows) in (1, *height):
        return bool(stated)
    names = [cell.strip() for cell in rows[0].cells[: rows[0].width]]
    below = {cell.strip() for row in rows[1:] for cell in row.cells}
    has_index = not names[0] and all(row.cells[0] for row in rows[1:])
    if declared.dtype == STRING:
        is_name = (len(name) < 200 and _COLUMN_NAME.fullmatch(name) for name in names)
        may_be = all(is_name) and not below.issuperset(names)
    else:  # pandas calls columns 0, 1, 2 and so on. Whole numbers above fractions may be years.
        numbers = [int(x) for x in names[has_index:] if x.isdecimal() and len(x) < 9]
        is_rising = len(numbers) == len(names) - has_index and numbers == sorted(set(numbers))
        may_be_years = len(numbers) > 1 and not any(x.lstrip("-").isdecimal() for x in below)
        may_be = is_rising and (numbers[-1] == len(numbers) - 1 or may_be_years)
    require(
        not may_be or (has_index and row_size(declared) != len(names)),
        f"line {rows[0].line} ({listing((name[:40] for name in names), 4)}) could be a header or "
        "the first row of data. Add --header or --no-header.",
    )
    return may_be


def _note_titles(rows: list[Row]) -> None:
    if rows:
        note(f"skipped {counted(len(rows), 'line')} of text above the data.")
