"""Numbers as spreadsheets and people write them."""

import math
import re
from collections.abc import Iterable

import numpy as np

from graphrun.errors import GraphrunError
from graphrun.ir import Tensor
from graphrun.ir.dtypes import INTEGERS, DType, dtype_name

_WORDS = {"true": 1, "false": 0, "nan": math.nan} | {
    sign + name: float(sign + name) for sign in ("", "+", "-") for name in ("inf", "infinity")
}
# How R, SQL, Python and spreadsheets write a missing value.
MISSING_WORDS = frozenset(["na", "n/a", "#n/a", "null", "none"])
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,' \xa0\u202f])\d{3}(?:\1\d{3})*(?=$|[.,])")
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_NUMBER_LIKE = re.compile(r"[^a-z]*\d[^a-z]*(e[+-]?\d+)?", re.IGNORECASE)
_LETTER = re.compile(r"[^\W\d_eE]")
_PLAIN = {point: re.compile(rf"[0-9eE +\-{point}]*") for point in ".,"}


def is_value(cell: str) -> bool:
    """Whether a cell is meant as a number, even a missing or mistyped one."""
    word = cell.lower()
    if word in _WORDS or word in MISSING_WORDS or word.startswith(("#", "?")):
        return True
    return bool(_NUMBER_LIKE.fullmatch(cell[:100])) and not _LETTER.search(cell)


def is_whole_type(dtype: DType | None) -> bool:
    return dtype is not None and (dtype in INTEGERS or dtype.kind == "b")


def decimal_mark(cells: Iterable[tuple[int, str]], delimiter: str) -> str:
    """The first cell that shows it decides. Each comes with its line."""
    line, doubtful = 0, ""
    for at, cell in cells:
        if "," in cell or "." in cell:
            last = max(",.", key=cell.rfind)
            if not _AMBIGUOUS.fullmatch(cell.strip()):
                return last if cell.count(last) == 1 else ",."[last == ","]
            if "," in cell and not doubtful:
                line, doubtful = at, cell.strip()
    if doubtful and delimiter != ";":
        raise GraphrunError(
            f"line {line}: {doubtful!r} could be {doubtful.replace(',', '')} or "
            f"{doubtful.replace(',', '.')}. Write numbers with a decimal point, and no grouping."
        )
    return "," if doubtful else "."


def is_exact(floats: Tensor, dtype: DType | None) -> bool:
    """Whether cells that were read as floats need no closer look, one by one."""
    if np.isinf(floats).any():  # It may have overflowed.
        return False
    if dtype is not None and not is_whole_type(dtype):
        return True
    is_whole = bool((floats == np.trunc(floats)).all())
    return not is_whole if dtype is None else is_whole and bool((abs(floats) < 2**53).all())


def plain_numbers(cells: list[str], point: str, dtype: DType | None) -> Tensor | None:
    """All at once, if each is empty or is written as a program would write it."""
    if not _PLAIN[point].fullmatch("".join(cells)):
        return None
    texts = cells if point == "." else (cell.replace(",", ".") for cell in cells)
    try:
        floats = np.array([float(text) if text else math.nan for text in texts])
    except ValueError:
        return None
    return floats if is_exact(floats, dtype) else None


def number(cell: str, point: str, dtype: DType | None) -> int | float:
    value = _parsed(cell, point)
    if value is None:
        raise GraphrunError(
            f"{cell[:40]!r} is not a number like 1{point}5. For no value, leave the cell empty."
        )
    if dtype is not None and is_whole_type(dtype) and value % 1 != 0:
        cause = f"{cell[:40]!r} is not a whole number" if cell else "the cell is empty"
        raise GraphrunError(f"{cause}, and the input is {dtype_name(dtype)}.")
    return value


def _parsed(cell: str, point: str) -> int | float | None:
    text = cell.replace("\u2212", "-").lower()
    if not text or text in MISSING_WORDS:
        return math.nan
    if (grouped := _GROUPED.match(text)) and grouped[1] != point:
        text = grouped[0].replace(grouped[1], "") + text[grouped.end() :]
    if point == ",":
        text = text.translate({ord(","): ".", ord("."): ","})
    if len(text) < 1000 and _NUMBER.fullmatch(text) and math.isfinite(value := float(text)):
        return int(text) if value and text.lstrip("+-").isdecimal() else value
    return _WORDS.get(text)
