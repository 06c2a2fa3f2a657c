"""Finding a CSV file's delimiter, its header, and the columns for each input."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from graphrun.errors import GraphrunError, listing, require
from graphrun.formats.storage.notes import note
from graphrun.formats.storage.options import read_options
from graphrun.formats.tables.columns import Choice, Wanted, row_size
from graphrun.formats.tables.numbers import is_value
from graphrun.formats.tables.rows import (
    DECORATION,
    DELIMITERS,
    NO_DELIMITER,
    Row,
    Sheet,
    used_width,
)
from graphrun.ir import TensorType
from graphrun.ir.dtypes import STRING

# How much is looked at to tell a header from data.
_SAMPLE_ROWS, _SAMPLE_CELLS = 100, 100_000
_LABEL = re.compile(r"[^\W\d][\w.-]{0,30}( [\w.()-]+)?")


@dataclass(frozen=True)
class Layout:
    """`first` is the first row of data. Each row has `width` cells, or more that are empty."""

    sheet: Sheet
    first: Row
    width: int
    choice: Choice
    header: list[str]
    is_by_name: bool


def find_layout(text: str, wanted: Wanted) -> Layout:
    stated = re.match(r'"?sep=(.)"?(?=\n)', text)  # Excel's way to state the delimiter.
    text, delimiter = (text[stated.end() :], stated[1]) if stated else (text, None)
    # Old exporters name an input `0`, which is no sign of a header.
    if read_options().header is False or (wanted.only and is_value(wanted.only[0])):
        require(wanted.only, "the model has several inputs, so a header must name its columns.")
    elif layout := _by_name(text, delimiter, wanted):
        return layout
    assert wanted.only
    name, declared = wanted.only
    of_strings = declared.dtype == STRING
    delimiter = delimiter or (_text_delimiter(text, declared) if of_strings else _delimiter(text))
    sheet = Sheet(text, delimiter, has_text=of_strings)
    header, first = _text_start(sheet) if of_strings else _number_start(sheet)
    columns = _used_columns(sheet, header, first, declared)
    return Layout(sheet, first, columns.stop, {name: list(columns)}, header, is_by_name=False)


def _by_name(text: str, stated: str | None, wanted: Wanted) -> Layout | None:
    """The header is the first row that names the most inputs, with whichever delimiter."""
    best: tuple[Choice, Sheet, Row] | None = None
    best_rank = 0, False, 0
    marks = [stated] if stated else [*(m for m in DELIMITERS[::-1] if m in text[:100_000]), " "]
    for mark in marks:
        # Spaces part no words where a sentence might hold the one input's name.
        sheet = Sheet(text, NO_DELIMITER if mark == " " and wanted.only else mark, has_text=False)
        for row in _possible_headers(sheet, wanted):
            choice = wanted.found_in(row.cells)
            rank = len(choice), mark != " ", len(row.cells)
            if best is None or rank > best_rank:
                best, best_rank = (choice, sheet, row), rank
            if len(choice) == len(wanted.types):
                break
    if best is None or (wanted.only and not best[0]):
        require(wanted.only, "it holds no values.")
        return None
    choice, sheet, header = best
    wanted.check_found(choice, header.cells)
    if wanted.only and not _is_column(choice, sheet, header, wanted.only[1]):
        return None
    _note_passed_over([row for row in _leading(sheet) if row.line < header.line])
    is_text = wanted.only and wanted.only[1].dtype == STRING
    if is_text and len(header.cells) == 1 and read_options().header is None:
        _note_reading(header, is_header=True)
    sheet = replace(sheet, has_text=True, is_padded=_is_padded(sheet, header, wanted))
    first, width = _first_after(sheet, header), used_width(header.cells)
    return Layout(sheet, first, width, choice, header.cells, is_by_name=True)


def _possible_headers(sheet: Sheet, wanted: Wanted) -> Iterator[Row]:
    """Where a lone input's name stands further down in a column of text, it is only a word."""
    with suppress(GraphrunError):  # Another delimiter may do.
        for at, row in enumerate(islice((r for r in sheet.rows() if not r.is_empty), 20)):
            is_table_top = at == 0 or used_width(row.cells) > 1
            if not wanted.only or (is_table_top and not all(_are_values(row))):
                yield row
            if wanted.only and used_width(row.cells) > 1 and not sheet.is_decoration(row):
                return


def _is_column(choice: Choice, sheet: Sheet, header: Row, declared: TensorType) -> bool:
    """Whether the model's one input takes the columns of its name, and not the whole table."""
    (columns,) = choice.values()
    body = [row for row in _leading(sheet) if row.line > header.line]
    is_row_vector = len(declared.shape or ()) == 1 and len(body) == 1 and len(header.cells) > 1
    is_fit = row_size(declared) == len(columns)
    return is_fit and (declared.dtype == STRING or not is_row_vector)


def _is_padded(sheet: Sheet, header: Row, wanted: Wanted) -> bool:
    """Whether spaces around cells are only layout. They are not if the model was trained on them,
    which its inputs' names then show."""
    line = next(sheet.lines(header.start))
    is_spaced = f"{sheet.delimiter} " in line or f" {sheet.delimiter}" in line
    was_trained_so = any(name.startswith((" ", "_")) for name in wanted.types)
    return sheet.delimiter == " " or (is_spaced and not was_trained_so)


def _delimiter(text: str) -> str:
    """Of a table of numbers. The last lines tell, as the first ones may be a title."""
    lines = (re.sub(r'"[^"]*"', "x", line) for line in reversed(text[-100_000:].split("\n")))
    last = next((x for x in lines if x.strip() and not DECORATION.fullmatch(x)), "")
    return next((mark for mark in DELIMITERS if mark in last), " ")


def _text_delimiter(text: str, declared: TensorType) -> str:
    """For an input of one column, a mark that has a space after it is punctuation."""
    lines = re.sub(r'"[^"]*"', "x", text).strip("\n ")
    first, last = lines.partition("\n")[0], lines.rpartition("\n")[2]
    if row_size(declared) != 1:
        return next((mark for mark in DELIMITERS if mark in last), ",")
    above, below = (set(re.findall(r"\t|[;|,](?! )", line)) for line in (first, last))
    if not above & below and (marks := above | below):
        note(f"each line was read as one string, though some hold {listing(sorted(marks))}.")
    return next((mark for mark in DELIMITERS if mark in above & below), NO_DELIMITER)


def _leading(sheet: Sheet) -> list[Row]:
    return _sample(row for row in _without_decoration(sheet) if not row.is_empty)


def _without_decoration(sheet: Sheet, first: Row | None = None) -> Iterator[Row]:
    return (row for row in sheet.rows(first) if sheet.has_text or not sheet.is_decoration(row))


def _sample(rows: Iterable[Row]) -> list[Row]:
    sample: list[Row] = []
    for row in islice(rows, _SAMPLE_ROWS):
        sample.append(row)
        if len(sample) > 1 and len(sample) * len(row.cells) > _SAMPLE_CELLS:
            break
    return sample


def _first_after(sheet: Sheet, header: Row) -> Row:
    rows = islice(_without_decoration(sheet, header), 1, None)
    first = next((row for row in rows if not row.is_empty or row.cells == [""]), None)
    if first is None:
        raise GraphrunError("it holds no values.")
    return first


def _text_start(sheet: Sheet) -> tuple[list[str], Row]:
    """The header, if any, and the first row of data."""
    rows = _leading(sheet)
    require(rows, "it holds no values.")
    first, says_header = rows[0], read_options().header
    if says_header:
        return first.cells, _first_after(sheet, first)
    is_new = all(set(first.cells).isdisjoint(row.cells) for row in rows[1:])
    if says_header is None and rows[1:] and is_new and all(map(_LABEL.fullmatch, first.cells)):
        _note_reading(first, is_header=False)
    return [], first


def _number_start(sheet: Sheet) -> tuple[list[str], Row]:
    """As `_text_start`. Words above the numbers are a header, and perhaps a title or units."""
    rows, says_header = _leading(sheet), read_options().header
    require(rows, "it holds no values.")
    start = 0 if says_header is False else _first_numbers(rows)
    require(start < len(rows), "it holds no values.")
    wide = (row for row in rows[:start] if len(row.cells) == len(rows[start].cells))
    header = next((row for row in wide if not any(_are_values(row))), None)
    passed_over = [row for row in rows[:start] if row is not header]
    if header is None and says_header is None:
        says_header = _is_numbered_header(rows[start:])
    if header is None and says_header:
        header, start = rows[start], start + 1
    _note_passed_over(passed_over)
    first = _first_after(sheet, rows[start - 1]) if start else rows[0]
    return header.cells if header else [], first


def _first_numbers(rows: list[Row]) -> int:
    """A title may hold a value, as in `Exported, 2024-05-01`. It then starts with a word, and has
    another width than the table, or a header below it."""
    for at, row in enumerate(rows):
        values = _are_values(row)
        is_odd = used_width(row.cells) != used_width(rows[-1].cells)
        is_above_words = any(not any(_are_values(below)) for below in rows[at + 1 : at + 2])
        is_title = values[:1] == [False] and (is_odd or is_above_words)
        if not values or (any(values) and not is_title):
            return at
    return len(rows)


def _are_values(row: Row) -> list[bool]:
    """A dash may stand for a missing number, or for no unit in a row of units."""
    return [is_value(cell) for cell in map(str.strip, row.cells[:1000]) if cell not in ("", "-")]


def _is_numbered_header(rows: list[Row]) -> bool:
    """pandas calls unnamed columns 0, 1, 2 and so on. Above rows of floats, that is no data."""
    names = [cell.strip() for cell in rows[0].cells]
    is_indexed = not names[0]
    names = names[is_indexed:]
    if len(rows) < 2 or not all(name.isdecimal() and len(name) < 9 for name in names):
        return False
    origin = int(names[0])
    if names != [str(origin + at) for at in range(len(names))]:
        return False
    cells = [cell for row in rows[1:] for cell in row.cells if cell]
    has_floats = len(names) > 1 and all("." in cell for cell in cells)
    is_header = origin == 0 and (is_indexed or has_floats)
    if (origin == 0 and not is_indexed) or (origin and has_floats):
        _note_reading(rows[0], is_header)
    return is_header


def _used_columns(sheet: Sheet, header: list[str], first: Row, declared: TensorType) -> range:
    """Without the index that pandas writes in front, and the empty columns on either side."""

    def is_margin(at: int) -> bool:
        rows = _without_decoration(sheet, first)
        cells = (cell for row in rows for cell in row.cells[at : at + 1])
        return not "".join(header[at : at + 1]).strip() and not any(map(str.strip, cells))

    is_indexed = len(header) > 1 and not header[0] and all(header[1:])
    start, stop = int(is_indexed), max(len(first.cells), used_width(header))
    if row_size(declared) == stop and not header:  # Then an empty column is one of missing values.
        return range(stop)
    while stop - start > 1 and is_margin(stop - 1):
        stop -= 1
    while stop - start > 1 and is_margin(start):
        start += 1
    return range(start, stop)


def _note_reading(row: Row, is_header: bool) -> None:
    read, other, flag = ("a header", "data", "no-") if is_header else ("data", "a header", "")
    cells = listing((cell[:40] for cell in row.cells), most=4)
    note(f"line {row.line} ({cells}) was read as {read}. If it is {other}, add --{flag}header.")


def _note_passed_over(rows: list[Row]) -> None:
    if rows:
        lines = ", ".join(str(row.line) for row in rows)
        note(f"passed over the text above the data, on line{'s' * (len(rows) > 1)} {lines}.")
