"""A table of numbers or strings, as spreadsheets and scripts save it."""

import csv
import io
import math
import re
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError, require
from graphrun.ir import Tensor, TensorType
from graphrun.ir.dtypes import STRING

# A line's number, and its cells.
_Row = tuple[int, list[str]]

_WORDS = {"true": 1, "false": 0, "nan": math.nan} | {
    sign + name: float(sign + name) for sign in ("", "+", "-") for name in ("inf", "infinity")
}
_MISSING = {"na", "n/a", "null", "none", "?"}
# Comments, rules and Markdown fences. A spreadsheet's errors, such as #DIV/0!, are no comments.
_DECORATION = re.compile(r"^(#(?!N/A|[A-Z/0]+[!?]|#+[,;\t]).*|```.*|[-=]{3}[-=,;|\t ]*)$", re.M)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,' \xa0\u202f])\d{3}(?:\1\d{3})*(?=$|[.,])")
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_NUMBER_LIKE = re.compile(r"[^a-z]*\d[^a-z]*(e[+-]?\d+)?", re.IGNORECASE)


def read_csv(text: str, declared: TensorType) -> Tensor:
    """The table as Python objects, in the declared shape if it plainly has that."""
    of_strings = declared.dtype == STRING
    delimiter, rows = _split(text, of_strings)
    header, rows = ([], rows) if of_strings else _header_and_body(rows)
    require(rows, "it holds no values.")
    rows = _trimmed(header, rows)
    values = [cells for _, cells in rows] if of_strings else _numbers(rows, delimiter)
    return _shaped(np.array(values, object), declared)


def _split(text: str, of_strings: bool) -> tuple[str, list[_Row]]:
    stated = re.match(r'"?sep=(.)"?(?=\n)', text)  # Excel's way to state the delimiter.
    text = text[stated.end() :] if stated else text
    if not of_strings:
        text = _DECORATION.sub("", text)
    delimiter = stated[1] if stated else _delimiter(text, "," if of_strings else " ")
    try:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=not of_strings)
        rows = [(reader.line_num, cells) for cells in reader]
    except (csv.Error, ValueError) as error:
        raise GraphrunError(f"it is not valid CSV: {error}.") from None
    if not of_strings:
        rows = [(line, [cell.strip() for cell in cells]) for line, cells in rows]
    return delimiter, [(line, cells) for line, cells in rows if any(cells)]


def _delimiter(text: str, otherwise: str) -> str:
    """Judged by the last line, as the first ones may be a title."""
    last = re.sub(r'"[^"]*"', "x", text).strip().rpartition("\n")[2]
    return next((mark for mark in "\t;|," if mark in last), otherwise)


def _trimmed(header: list[str], rows: list[_Row]) -> list[_Row]:
    """Without the empty columns on either side, and the index that pandas writes in front."""
    first = rows[0][1]
    header = header if len(header) == len(first) else []
    width = max(_used_width(header), _used_width(first))
    for line, cells in rows:
        if len(cells) < width or _used_width(cells) > width:
            raise GraphrunError(
                f"line {line} has {_used_width(cells)} values, but line {rows[0][0]} has {width}."
            )
    lines = (header, *(cells for _, cells in rows))
    margin = min(len(cells) - _used_width(cells[::-1]) for cells in lines if cells)
    indexed = len(header) > 1 and not header[0] and all(header[1:])
    return [(line, cells[max(margin, indexed) : width]) for line, cells in rows]


def _used_width(cells: list[str]) -> int:
    return max((at + 1 for at, cell in enumerate(cells) if cell), default=0)


def _is_value(cell: str) -> bool:
    """Whether a cell is meant as a number, even a missing or mistyped one."""
    word = cell.lower()
    is_missing = word in _MISSING or word.startswith("#")
    return word in _WORDS or is_missing or bool(_NUMBER_LIKE.fullmatch(cell[:100]))


def _header_and_body(rows: list[_Row]) -> tuple[list[str], list[_Row]]:
    """Any title above the header is dropped."""
    start = 0
    for at, (_, cells) in enumerate(rows):
        # A dash may stand for a missing number, or for no unit in a row of units.
        values = [_is_value(cell) for cell in cells if cell not in ("", "-")]
        if all(values):
            break
        if not any(values) or (at == start and _is_title(cells, rows[-1][1])):
            start = at + 1
    if start == 0 and _is_numbered_header(rows):
        start = 1
    return rows[start - 1][1] if start else [], rows[start:]


def _is_title(cells: list[str], last: list[str]) -> bool:
    """Such as `Exported, 2024-05-01`: it starts with a word, and is not as wide as the table."""
    return not _is_value(cells[0]) and _used_width(cells) != _used_width(last)


def _is_numbered_header(rows: list[_Row]) -> bool:
    """pandas calls unnamed columns 0, 1, 2 and so on. Above rows of floats, that is no data."""
    first = rows[0][1] if len(rows) > 1 else []
    indexed = first[:1] == [""]
    numbers = first[indexed:]
    if numbers != [str(at) for at in range(len(numbers))] or len(first) < 2:
        return False
    return indexed or all("." in cell for _, cells in rows[1:] for cell in cells)


def _numbers(rows: list[_Row], delimiter: str) -> list[list[Any]]:
    point = _decimal_mark(rows, delimiter)
    return [
        [_number(cell, point, line, at) for at, cell in enumerate(cells)] for line, cells in rows
    ]


def _decimal_mark(rows: list[_Row], delimiter: str) -> str:
    marked = [(line, cell) for line, cells in rows for cell in cells if "," in cell or "." in cell]
    for _, cell in marked:
        last = max(",.", key=cell.rfind)
        if not _AMBIGUOUS.fullmatch(cell):
            return last if cell.count(last) == 1 else ",."[last == ","]
    line, cell = next(((line, cell) for line, cell in marked if "," in cell), (0, ""))
    if cell and delimiter != ";":
        raise GraphrunError(
            f"line {line}: {cell!r} could be {cell.replace(',', '')} or {cell.replace(',', '.')}. "
            "Write numbers with a decimal point, and without grouping."
        )
    return "," if cell else "."


def _number(cell: str, point: str, line: int, column: int) -> int | float:
    text = cell.replace("\u2212", "-")
    if (grouped := _GROUPED.match(text)) and grouped[1] != point:
        text = grouped[0].replace(grouped[1], "") + text[grouped.end() :]
    if point == ",":
        text = text.translate({ord(","): ".", ord("."): ","})
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if len(text) < 1000 and _NUMBER.fullmatch(text) and math.isfinite(number := float(text)):
        return int(text) if number and text.lstrip("+-").isdecimal() else number
    cause = f"{cell[:40]!r} is not a number like 1{point}5" if cell else "the cell is empty"
    raise GraphrunError(f"line {line}, column {column + 1}: {cause}. For no value, write NaN.")


def _shaped(table: Tensor, declared: TensorType) -> Tensor:
    """A table has two axes. One row or column serves for a vector, and a row for a whole sample."""
    shape = declared.shape
    if shape is None:
        return table
    is_line = 1 in table.shape
    if len(shape) < 2:
        return table.reshape(-1) if is_line else table
    sample = [size for size in shape[1:] if isinstance(size, int)]
    if len(sample) < len(shape) - 1:
        return table.reshape((1,) * (len(shape) - 2) + table.shape)
    size = math.prod(sample)
    whole = size and table.size % size == 0
    if table.shape[1] == size or (whole and len(shape) > 2 and table.shape[1] == sample[-1]):
        return table.reshape(-1, *sample)
    all_values = size * shape[0] if isinstance(shape[0], int) else size
    return table.reshape(-1, *sample) if is_line and table.size == all_values else table


def csv_text(array: Tensor) -> str:
    """One row for each index of the first axis."""
    from graphrun.formats.tensors.json_values import flat_data

    require(array.dtype.kind != "c", "a .csv file cannot hold complex numbers. Use .npy.")
    values, width = flat_data(array), max(1, math.prod(array.shape[1:]))
    stream = io.StringIO()
    quoting: Any = csv.QUOTE_ALL if array.dtype == STRING else csv.QUOTE_MINIMAL
    writer = csv.writer(stream, lineterminator="\n", quoting=quoting)
    writer.writerows(map(_inert, values[at : at + width]) for at in range(0, len(values), width))
    return stream.getvalue()


def _inert(value: Any) -> Any:
    """A spreadsheet would run a string that starts like a formula."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula and value != "-Infinity" else value
