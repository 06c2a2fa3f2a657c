"""Numbers as spreadsheets and people write them."""

import math
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal

import msgspec
import numpy as np

from graphrun.errors import GraphrunError, require
from graphrun.ir import Tensor
from graphrun.ir.dtypes import INTEGERS, DType, dtype_name

_WORDS = {
    "true": 1,
    "false": 0,
    **{sign + x: float(sign + x) for sign in ("", "+", "-") for x in ("inf", "infinity", "nan")},
    # How R, SQL, Python and spreadsheets write a missing value.
    **dict.fromkeys(["", "na", "n/a", "#n/a", "null", "none"], math.nan),
}
_SWAP_MARKS = str.maketrans(",.", ".,")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,' \xa0\u202f])\d{3}(?:\1\d{3})*(?=$|[.,])")
_AMBIGUOUS = re.compile(r"[+\u2212-]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,4})?", re.ASCII)
_NUMBER_LIKE = re.compile(r"[\W_]*\d[\W\d_]*(e[+-]?\d+)?")


def is_value(cell: str) -> bool:
    """Whether a cell is meant as a number, even a missing or mistyped one."""
    word = cell.lower()
    is_error = word.startswith(("#", "?"))
    return bool(word) and (word in _WORDS or is_error or bool(_NUMBER_LIKE.fullmatch(word[:100])))


def is_whole_type(dtype: DType | None) -> bool:
    return dtype is not None and (dtype in INTEGERS or dtype.kind == "b")


def decimal_mark(cells: Iterable[tuple[int, str]], assumes_point: bool) -> str:
    """The mark of the first cell that shows it, as 2.5 does and 2.500 does not.

    Each cell comes with its line.
    """
    line, doubtful = 0, ""
    for at, cell in cells:
        if "," in cell or "." in cell:
            last = max(",.", key=cell.rfind)
            if not _AMBIGUOUS.fullmatch(cell.strip()):
                return last if cell.count(last) == 1 else ",."[last == ","]
            if not doubtful and not (assumes_point and last == "."):
                line, doubtful = at, cell.strip()
    require(
        not doubtful,
        f"line {line}: {doubtful!r} could be {re.sub('[.,]', '', doubtful)} or "
        f"{doubtful.replace(',', '.')}. Name the decimal mark: --decimal . or --decimal ,",
    )
    return "."


def plain_numbers(cells: list[str], point: str, dtype: DType | None) -> Tensor | None:
    """Convert many cells in one call. Gives None if one of them needs a closer look."""
    texts = cells if point == "." else [cell.translate(_SWAP_MARKS) for cell in cells]
    floats = _floats(texts) or _floats([_WORDS.get(text.lower(), text) for text in texts])
    if not floats:
        return None
    values = np.fromiter(floats, float, len(floats))
    if dtype is None or np.isinf(values).any():
        return None
    is_exact = not is_whole_type(dtype) or ((values % 1 == 0) & (abs(values) < 2**53)).all()
    return values if is_exact else None


def _floats(items: Sequence[str | float]) -> list[float]:
    try:  # msgspec converts strings several times as fast as `float` does.
        return msgspec.convert(items, list[float], strict=False)
    except (msgspec.ValidationError, UnicodeEncodeError):
        return []


def number(cell: str, point: str, dtype: DType | None) -> int | float:
    """The value of one cell. An integer is exact, however large it is."""
    text = cell.replace("\u2212", "-").lower()
    if (grouped := _GROUPED.match(text)) and grouped[1] != point:
        text = grouped[0].replace(grouped[1], "") + text[grouped.end() :]
    if point == ",":
        text = text.translate(_SWAP_MARKS)
    if len(text) < 1000 and _NUMBER.fullmatch(text) and math.isfinite(value := float(text)):
        if is_whole_type(dtype):
            exact = Decimal(text)
            value = int(exact) if exact == int(exact) else math.nan
        elif dtype is None and text.lstrip("+-").isdecimal():
            value = int(text)
    elif text in _WORDS:
        value = _WORDS[text]
    else:
        raise GraphrunError(
            f"{cell[:40]!r} is not a number like 1{point}5. For no value, leave the cell empty."
        )
    if dtype is not None and is_whole_type(dtype) and not isinstance(value, int):
        cause = f"{cell[:40]!r} is not a whole number" if cell else "the cell is empty"
        raise GraphrunError(f"{cause}, and the input is {dtype_name(dtype)}.")
    return value
