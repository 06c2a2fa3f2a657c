"""The figures by which people decide to ship a model, each over a whole output."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from graphrun.ir import Tensor, Value
from graphrun.validation.compare.distance import (
    INCOMPARABLE,
    SENTINEL,
    blocks,
    distance,
    flat,
    form,
    gaps,
    is_continuous,
    wide,
)

_WORDS_FOR_SCORES = ("logit", "prob", "score")


def relative_error(expected: Value, actual: Value) -> float:
    """The root mean square of the error, over that of `expected`.

    Another shape, and a NaN or infinity on one side only, are infinitely far. For a discrete type
    it is the share of elements that differ.
    """
    return error_and_cosine(expected, actual)[0]


def error_and_cosine(expected: Value, actual: Value) -> tuple[float, float | None]:
    """The `relative_error`, and the cosine of the angle between the two as vectors.

    There is no cosine for a discrete type, another shape, NaN or only zeros.
    """
    are_floats = is_continuous(flat(expected)) and is_continuous(flat(actual))
    if not are_floats or form(expected, dtypes=False) != form(actual, dtypes=False):
        apart = distance(expected, actual)
        return math.inf if apart == INCOMPARABLE else apart.rms**2, None
    first, second = flat(expected), flat(actual)
    with np.errstate(all="ignore"):
        size, other_size, error = _norms(first, second)
        if not size < SENTINEL:
            size, other_size, error = _norms(*_without_shared_extremes(first, second))
    error = math.inf if math.isnan(error) else error
    relative = error / size if size and math.isfinite(size) else math.inf if error else 0.0
    if not 0 < size * other_size < math.inf:
        return relative, None
    cosine = (size / other_size + other_size / size - error / size * error / other_size) / 2
    return relative, min(1.0, max(-1.0, cosine))


def output_error(expected: Sequence[Value], actual: Sequence[Value]) -> float:
    """The largest relative error of any float output or, if there is none, of any other."""
    pairs = list(zip(expected, actual, strict=True))
    floats = [pair for pair in pairs if is_continuous(flat(pair[0]))]
    return max((relative_error(*pair) for pair in floats or pairs), default=0.0)


def top1_hits(expected: Tensor, actual: Value) -> Tensor:
    """For each row of scores, whether its greatest is in the same place."""
    best = _rows(expected).argmax(-1).ravel()
    if form(expected, dtypes=False) != form(actual, dtypes=False):
        return np.zeros(best.shape, bool)
    return np.asarray(best == _rows(actual).argmax(-1).ravel())


def are_scores(name: str, value: Value) -> bool:
    """Whether an output looks like a score for each class: a matrix, or called or summing so."""
    if not (is_continuous(value) and value.size and value.ndim and _rows(value).shape[-1] > 1):
        return False
    rows = _rows(value)
    is_named = any(word in name.lower() for word in _WORDS_FOR_SCORES)
    return rows.ndim == 2 or is_named or bool(np.allclose(rows.sum(-1), 1, atol=0.01))


def _rows(scores: Tensor) -> Tensor:
    """A convolutional classifier leaves axes of size 1 behind the classes."""
    while scores.ndim > 2 and scores.shape[-1] == 1:
        scores = scores[..., 0]
    return wide(scores)


def _norms(first: Tensor, second: Tensor) -> list[float]:
    """The Euclidean norms of two tensors and of their difference, summed in float64."""
    squares = np.zeros(3)
    for x, y in blocks([first, second], np.dtype(np.float64)):
        gap = x - y
        squares += x @ x, y @ y, gap @ gap
    return [math.sqrt(each) for each in squares]


def _without_shared_extremes(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Drop the masks, NaNs and infinities that both have in the same places."""
    first, second = first.astype(np.float64), second.astype(np.float64)
    shared = ~(np.abs(first) < SENTINEL) & (gaps(first, second) == 0)
    return first[~shared], second[~shared]
