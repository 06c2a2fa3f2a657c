"""Cutting text into tokens, as converted scikit-learn pipelines do."""

from collections.abc import Iterator, Sequence
from typing import Any

from graphrun.errors import require
from graphrun.limits import check_deadline
from graphrun.ops.microsoft.typed import Strings, microsoft_op
from graphrun.ops.text import compiled_regex, padded_rows

_START_OF_TEXT, _END_OF_TEXT = "\x02", "\x03"


def _between(separator: Any, texts: list[str]) -> Iterator[str]:
    for text in texts:
        start = 0
        for match in separator.finditer(text):
            check_deadline()
            yield text[start : match.start()]
            start = match.end()
        yield text[start:]


def _matches(token: Any, text: str) -> Iterator[str]:
    for match in token.finditer(text.encode()):  # On bytes, RE2's wrapper is far quicker.
        check_deadline()
        yield match.group().decode()


@microsoft_op("Tokenizer")
def tokenizer(
    x: Strings,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> Strings:
    require(x.ndim in (1, 2), f"its input must have rank 1 or 2, not {x.ndim}")
    require(bool(separators) != bool(tokenexp), "it needs either separators or tokenexp")
    require(mincharnum > 0, "its mincharnum must be positive")
    if not x.size:
        return x
    by_character = tokenexp == "." or tuple(separators) == ("",)
    patterns = [compiled_regex(text, longest_match=True) for text in separators or [tokenexp]]

    def tokens(text: str) -> list[str]:
        if by_character:
            parts = list(text)
        elif tokenexp:
            parts = list(_matches(patterns[0], text))
        else:
            parts = [text]
            for separator in patterns:
                parts = list(_between(separator, parts))
        return [part for part in parts if len(part) >= mincharnum]

    rows = [tokens(text) for text in x.reshape(-1).tolist()]
    if mark and any(rows):  # With no token at all, the last axis is empty even so.
        rows = [[_START_OF_TEXT, *row, _END_OF_TEXT] for row in rows]
    return padded_rows(rows, x.shape, pad_value)
