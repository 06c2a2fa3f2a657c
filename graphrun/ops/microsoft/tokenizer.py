"""Cutting text into tokens, as converted scikit-learn pipelines do."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.ir.dtypes import STRING
from graphrun.limits import check_deadline
from graphrun.ops.caching import Cache, once
from graphrun.ops.microsoft.typed import Strings, microsoft_op
from graphrun.ops.text import compiled_regex, padded_rows

_START_OF_TEXT, _END_OF_TEXT = "\x02", "\x03"
_WHITESPACE = [character for character in map(chr, range(128)) if character.isspace()]

# Python's own regular expressions are ten times as quick to call as RE2's. They mean the same, and
# take linear time, for these: one character or a run of them from a plain set, or a whole word.
_CHARACTER = r"(?:[\w ,;:!'#@\"/]|\\[^\w\s\x00-\x1f\x7f-\U0010ffff]|\\[wd])"
_SIMPLE_SEPARATOR = re.compile(rf"(?:{_CHARACTER}|\[\^?(?:\w-\w|{_CHARACTER})+\])\+?", re.ASCII)
_SIMPLE_TOKEN = re.compile(rf"{_SIMPLE_SEPARATOR.pattern}|(\\b)?(\\w){{1,3}}\+(\\b)?", re.ASCII)


def _between(separator: Any, texts: Iterable[str]) -> Iterator[str]:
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


def _finder(token: re.Pattern[str]) -> Callable[[str], list[str]]:
    """`token.findall`. For a run of some characters, it is quicker to split at all the others."""
    kept = [character if token.fullmatch(character) else " " for character in map(chr, range(128))]
    is_run = _SIMPLE_SEPARATOR.fullmatch(token.pattern) and token.fullmatch(max(kept) * 2)
    if not is_run or any(map(token.fullmatch, _WHITESPACE)):
        return token.findall
    table = "".join(kept).encode().ljust(256)
    return lambda text: (
        text.encode().translate(table).decode().split() if text.isascii() else token.findall(text)
    )


def _cutter(separators: Sequence[str], tokenexp: str) -> Callable[[str], list[str]]:
    """A function that gives a text's tokens, none of them empty."""
    if tokenexp == "." or tuple(separators) == ("",):
        return list
    with suppress(re.error):
        if _SIMPLE_TOKEN.fullmatch(tokenexp):
            return _finder(re.compile(tokenexp, re.ASCII))
        if separators and all(map(_SIMPLE_SEPARATOR.fullmatch, separators)):
            split = re.compile("|".join(separators), re.ASCII).split
            return lambda text: list(filter(None, split(text)))
    patterns = [compiled_regex(text, longest_match=True) for text in separators or [tokenexp]]

    def tokens(text: str) -> list[str]:
        parts: Iterable[str] = _matches(patterns[0], text) if tokenexp else [text]
        for separator in () if tokenexp else patterns:
            parts = list(_between(separator, parts))
        return list(filter(None, parts))

    return tokens


class TokenTable:
    """Cuts texts into a padded table of tokens, as Tokenizer does.

    With `encode`, which gives the integers for some tokens, the table holds those. That is quicker
    than looking them up later, as each text's tokens are still in the cache.
    """

    def __init__(
        self,
        encode: Callable[[list[str]], list[int]] | None = None,
        *,
        mark: int,
        mincharnum: int,
        pad_value: str,
        separators: Sequence[str] = (),
        tokenexp: str = "",
    ) -> None:
        require(bool(separators) != bool(tokenexp), "it needs either separators or tokenexp")
        require(mincharnum > 0, "its mincharnum must be positive")
        self._cut = _cutter(separators, tokenexp)
        self._encode, self._is_marked, self._shortest = encode, mark, mincharnum
        self._dtype = np.dtype(np.int64) if encode else STRING
        special: list[Any] = [_START_OF_TEXT, _END_OF_TEXT, pad_value]
        marks: Any = encode(special) if encode else special
        self._start, self._end, self._padding = marks

    def __call__(self, x: Tensor) -> Tensor:
        require(x.ndim in (1, 2), f"its input must have rank 1 or 2, not {x.ndim}")
        if not x.size:
            return x.astype(self._dtype)
        tokens: Iterable[list[Any]] = map(self._cut, x.ravel().tolist())
        if self._shortest > 1:
            tokens = ([part for part in row if len(part) >= self._shortest] for row in tokens)
        rows = list(map(self._encode, tokens) if self._encode else tokens)
        if self._is_marked and any(rows):  # With no token at all, the last axis is empty even so.
            rows = [[self._start, *row, self._end] for row in rows]
        return padded_rows(rows, x.shape, self._padding, self._dtype)


@microsoft_op("Tokenizer")
def tokenizer(
    x: Strings,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
    cache: Cache | None = None,
) -> Strings:
    settings = {"separators": separators, "tokenexp": tokenexp, "mincharnum": mincharnum}
    return once(cache, TokenTable, mark=mark, pad_value=pad_value, **settings)(x)
