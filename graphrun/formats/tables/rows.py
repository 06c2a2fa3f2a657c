"""A text's lines as rows of cells."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from graphrun.errors import GraphrunError
from graphrun.limits import check_deadline

# As the delimiter of a table that has one column: no text holds it.
NO_DELIMITER = "\x1f"
DELIMITERS = "\t;|,"
# Comments, rules and Markdown fences. A spreadsheet's errors, such as #DIV/0!, are no comments.
DECORATION = re.compile(r"#(?!N/A|[A-Z/0]+[!?]|#+[,;\t]).*|```.*|[|: ]*[-=]{3}[-=,;|:\t ]*")
_PIECE = 1 << 20


class Row(NamedTuple):
    """`line` is the number of its first line, and `start` is where in the text that begins."""

    line: int
    start: int
    cells: list[str]

    @property
    def is_empty(self) -> bool:
        return not any(map(str.strip, self.cells))


@dataclass(frozen=True)
class Sheet:
    """With `has_text`, spaces are kept, and a stray quote is an error, as it would swallow rows."""

    text: str
    delimiter: str
    has_text: bool
    is_padded: bool = False

    def lines(
        self, start: int, end: int | None = None, edit: Callable[[str], str] = str
    ) -> Iterator[str]:
        """In pieces, as a StringIO takes four bytes for each character. `edit` changes each."""
        end = len(self.text) if end is None else end
        while start < end:
            check_deadline()
            stop = self.text.find("\n", start + _PIECE, end) + 1 or end
            yield from io.StringIO(edit(self.text[start:stop]))
            start = stop

    def rows(self, first: Row | None = None) -> Iterator[Row]:
        """From `first` on, without blank lines. A line that is `""` is a row with an empty cell."""
        first_line, end = (first.line, first.start) if first else (1, 0)
        line, start, last = first_line, end, ""

        def counted() -> Iterator[str]:
            nonlocal end, last
            for last in self.lines(end):
                end += len(last)
                yield last

        csv.field_size_limit(max(csv.field_size_limit(), min(len(self.text), 2**31 - 1)))
        reader = csv.reader(
            counted(),
            delimiter=self.delimiter,
            skipinitialspace=self.is_padded or not self.has_text,
            strict=self.has_text,
        )
        try:
            for cells in reader:
                if last.strip() or self.delimiter in last.strip(" ") or end - start > len(last):
                    yield Row(line, start, cells)
                line, start = first_line + reader.line_num, end
        except (csv.Error, ValueError) as error:
            raise GraphrunError(
                f"line {line} is not valid CSV: {error}. "
                'Text that holds a quote goes in quotes, with each of its own written twice: "".'
            ) from None

    def is_decoration(self, row: Row) -> bool:
        end = self.text.find("\n", row.start)
        return bool(DECORATION.fullmatch(self.text, row.start, len(self.text) if end < 0 else end))


def used_width(cells: list[str]) -> int:
    return next((at for at in range(len(cells), 0, -1) if cells[at - 1].strip()), 0)
