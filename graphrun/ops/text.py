"""Ops on strings."""

import math
import sys
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from graphrun.concurrency import fork_guard
from graphrun.errors import GraphrunError, require
from graphrun.ir import Tensor
from graphrun.ir.dtypes import STRING, DType
from graphrun.limits import check_deadline, reserve
from graphrun.ops.caching import Cache, once
from graphrun.ops.common import broadcast_shape, choose
from graphrun.ops.registry import op

# Turkish and Azerbaijani have a dotted and a dotless i in both cases.
_TURKIC_LANGUAGES = ("tr", "az", "turkish")
_TURKIC_LOWER = str.maketrans("I\u0130", "\u0131i")
_TURKIC_UPPER = str.maketrans("\u0131i", "I\u0130")


def compiled_regex(pattern: str, *, longest_match: bool = False) -> Any:
    """An RE2 expression. It matches in linear time, whatever the pattern."""
    try:
        with fork_guard():
            import re2
    except ImportError:
        raise GraphrunError("regular expressions need RE2: pip install google-re2") from None

    options = re2.Options()
    options.log_errors, options.longest_match, options.never_capture = False, longest_match, True
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace").partition(":")[0]
        raise GraphrunError(f"the pattern {pattern[:200]!r} is not valid RE2: {reason}") from None


def padded_rows(
    rows: Sequence[list[Any]], shape: tuple[int, ...], padding: object, dtype: DType = STRING
) -> Tensor:
    """A tensor of `shape` and one more axis, with a list for each element."""
    width = max(map(len, rows), default=0)
    if len(rows) == 1:
        return np.array(rows[0], dtype, ndmin=len(shape) + 1)
    reserve((len(rows), width), dtype.itemsize)
    filler = [padding] * width
    items = chain.from_iterable(row + filler[len(row) :] for row in rows)
    return np.fromiter(items, dtype, len(rows) * width).reshape(*shape, width)


def _characters(x: Tensor) -> int:
    return sum(map(len, x.reshape(-1).tolist()))


@op("StringConcat", since=20)
def string_concat(x: Tensor, y: Tensor) -> Tensor:
    shape = broadcast_shape(x, y)
    reserve(shape, sys.getsizeof(""))
    count = math.prod(shape)
    reserve((sum(_characters(side) * count // max(side.size, 1) for side in (x, y)),))
    return np.add(x, y, out=np.empty(shape, STRING))


@op("StringSplit", since=20)
def string_split(x: Tensor, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Tensor, Tensor]:
    texts = x.reshape(-1).tolist()
    if delimiter:
        rows = [text.split(delimiter, maxsplit) for text in texts]
    else:
        rows = [text.rstrip().split(None, maxsplit) for text in texts]
    counts = np.fromiter(map(len, rows), np.int64, x.size).reshape(x.shape)
    return padded_rows(rows, x.shape, ""), counts


def _case_changes(locale: str) -> dict[str, Callable[[str], str]]:
    if locale.lower().replace("-", "_").partition("_")[0] not in _TURKIC_LANGUAGES:
        return {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}
    return {
        "NONE": str,
        "LOWER": lambda text: text.translate(_TURKIC_LOWER).lower(),
        "UPPER": lambda text: text.translate(_TURKIC_UPPER).upper(),
    }


def _normalizer(
    *,
    case_change_action: str,
    is_case_sensitive: int,
    locale: str | None,
    stopwords: Sequence[str] | None,
) -> Callable[[list[str]], list[str]]:
    changes = _case_changes(locale or "en_US")
    change = choose("case_change_action", case_change_action, changes)
    key = changes["NONE" if is_case_sensitive else "LOWER"]
    if dropped := set(map(key, stopwords or ())):
        return lambda texts: [change(text) for text in texts if key(text) not in dropped]
    return lambda texts: list(map(change, texts))


@op("StringNormalizer", since=10)
def string_normalizer(x: Tensor, *, cache: Cache | None = None, **attributes: Any) -> Tensor:
    require(x.ndim and x.shape[:-1] in ((), (1,)), "its input must have the shape [C] or [1, C]")
    kept = once(cache, _normalizer, **attributes)(x.ravel().tolist())
    return np.array(kept or [""], STRING, ndmin=x.ndim)


@op("RegexFullMatch", since=20)
def regex_full_match(x: Tensor, *, pattern: str | None) -> Tensor:
    if pattern is None:
        raise GraphrunError("it needs the attribute 'pattern'")
    regex = compiled_regex(pattern)

    def matches(text: str) -> bool:
        check_deadline()
        return regex.fullmatch(text.encode()) is not None

    return np.fromiter(map(matches, x.reshape(-1).tolist()), bool, x.size).reshape(x.shape)
