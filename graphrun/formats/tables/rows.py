"""Splitting a CSV file's text into rows of cells, with Python's `csv` module."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, islice
from typing import NamedTuple

from graphrun.errors import GraphrunError
from graphrun.limits import check_deadline

# The delimiter of a table with one column: no text holds it.
NO_DELIMITER = "\x1f"
# Comments, rules and Markdown fences. A spreadsheet's errors, such as #DIV/0!, are no comments.
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]|#+[,;\t]).*|```.*|[|: ]*[-=]{3}[-=,;|:\t ]*")
_CHARACTERS_AT_ONCE = 1 << 16
_SAMPLE_ROWS = 100


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def width(self) -> int:
        """The number of cells, without the empty ones at the end."""
        return next((at for at in range(len(self.cells), 0, -1) if self.cells[at - 1].strip()), 0)

    @property
    def next_line(self) -> int:
        return self.line + 1 + "".join(self.cells).count("\n")

    def is_comment(self, delimiter: str) -> bool:
        return bool(_COMMENT.fullmatch(delimiter.join(self.cells)))


def read_rows(
    text: str, delimiter: str, skips_spaces: bool, first_line: int, count: int, strict: bool = True
) -> Iterator[tuple[Sequence[int], list[list[str]]]]:
    """Yield `count` rows at a time, with the number of the line on which each starts."""
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    lines = islice(lines_of(text), first_line - 1, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=skips_spaces, strict=strict)
    while True:
        line, rows = first_line + reader.line_num, list[list[str]]()
        try:
            rows.extend(islice(reader, count))
        except csv.Error as error:
            raise GraphrunError(
                f"line {_line_numbers(line, rows)[-1]} is not valid CSV: {error}. "
                'Text that holds a quote goes in quotes, with each of its own written twice: "".'
            ) from None
        if not rows:
            return
        end = first_line + reader.line_num
        yield range(line, end) if end - line == len(rows) else _line_numbers(line, rows)[:-1], rows


def sample_rows(text: str, delimiter: str) -> list[Row]:
    """The first rows, without blank lines, from which a table's layout is told."""
    chunks = read_rows(text, delimiter, delimiter != NO_DELIMITER, 1, _SAMPLE_ROWS, strict=False)
    rows = map(Row, *next(chunks, ((), ())))
    return [row for row in rows if not is_blank(row.cells, delimiter)]


def is_blank(cells: list[str], delimiter: str) -> bool:
    """Whether a row is a blank line. In a single column, `""` is not: it is an empty cell."""
    is_empty_cell = cells == [""] and delimiter == NO_DELIMITER
    return len(cells) < 2 and not "".join(cells).strip() and not is_empty_cell


def lines_of(text: str) -> Iterator[str]:
    return chain.from_iterable(_pieces(text))


def _pieces(text: str) -> Iterator[io.StringIO]:
    """Whole lines, a few at a time, as a StringIO takes four bytes for each character."""
    start = 0
    while start < len(text):
        check_deadline()
        stop = text.find("\n", start + _CHARACTERS_AT_ONCE) + 1 or len(text)
        yield io.StringIO(text[start:stop])
        start = stop


def _line_numbers(first: int, rows: list[list[str]]) -> list[int]:
    """The line on which each row starts, and then the next line."""
    return list(accumulate((1 + "".join(cells).count("\n") for cells in rows), initial=first))
