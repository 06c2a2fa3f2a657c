"""The figures by which people decide to ship a model, each over a whole output."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from graphrun.ir import Tensor, Value
from graphrun.validation.compare.distance import (
    INCOMPARABLE,
    SENTINEL,
    distance,
    flat,
    form,
    gaps,
    is_continuous,
)

_WORDS_FOR_SCORES = ("logit", "prob", "score")


def relative_error(expected: Value, actual: Value) -> float:
    """The root mean square of the error, over that of `expected`.

    Another shape, and a NaN or infinity on one side only, are infinitely far. For a discrete type
    it is the share of elements that differ.
    """
    if (pair := _numbers(expected, actual)) is None:
        apart = distance(expected, actual)
        return math.inf if apart == INCOMPARABLE else apart.rms**2
    error, size = np.linalg.norm(gaps(*pair)), np.linalg.norm(pair[0])
    return float(error / size) if size and math.isfinite(size) else math.inf if error else 0.0


def output_error(expected: Sequence[Value], actual: Sequence[Value]) -> float:
    """The largest relative error of any float output or, if there is none, of any other."""
    pairs = list(zip(expected, actual, strict=True))
    floats = [pair for pair in pairs if is_continuous(flat(pair[0]))]
    return max((relative_error(*pair) for pair in floats or pairs), default=0.0)


def cosine_similarity(expected: Value, actual: Value) -> float | None:
    """None where it has no meaning: for a discrete type, another shape, NaN or only zeros."""
    if (pair := _numbers(expected, actual)) is None:
        return None
    lengths = np.linalg.norm(pair[0]) * np.linalg.norm(pair[1])
    return min(1.0, float(np.dot(*pair) / lengths)) if 0 < lengths < math.inf else None


def top1_hits(expected: Tensor, actual: Value) -> Tensor:
    """For each row of scores, whether its greatest is in the same place."""
    best = _rows(expected).argmax(-1).ravel()
    if form(expected, dtypes=False) != form(actual, dtypes=False):
        return np.zeros(best.shape, bool)
    return np.asarray(best == _rows(actual).argmax(-1).ravel())


def top1_agreement(expected: Tensor, actual: Value) -> float:
    return float(top1_hits(expected, actual).mean())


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
    return scores.astype(np.float64)


def _numbers(expected: Value, actual: Value) -> tuple[Tensor, Tensor] | None:
    """Both as vectors of float64, without the masks, NaNs and infinities that they share."""
    if form(expected, dtypes=False) != form(actual, dtypes=False):
        return None
    if not (is_continuous(flat(expected)) and is_continuous(flat(actual))):
        return None
    first, second = (flat(value).astype(np.float64).ravel() for value in (expected, actual))
    if np.abs(first).max(initial=0) < SENTINEL:
        return first, second
    with np.errstate(all="ignore"):
        shared = ~(np.abs(first) < SENTINEL) & (gaps(first, second) == 0)
    return first[~shared], second[~shared]
