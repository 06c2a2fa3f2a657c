"""The formulas of attention: what is done to scores, and rotary embeddings."""

import math

from graphrun.kernels import maths
from graphrun.kernels.language import DOUBLE, FLOAT, INT, INT32, Value, fma, smaller, where


def default_scale(features: Value) -> Value:
    """Return what scores are multiplied by, if the op gives no scale."""
    return (1 / features.to(DOUBLE).apply("sqrt")).to(FLOAT)


def masked(score: Value, mask: Value) -> Value:
    """Apply an attention mask, which is added or, if it is boolean, turns False into -inf."""
    return score + (where(mask, 0.0, -math.inf) if mask.dtype == bool else mask)


def penalized(score: Value, is_seen: Value, penalty: Value) -> Value:
    """Add `penalty` to the score of a key that is masked out."""
    return score + where(is_seen > 0, 0.0, penalty)


def soft_cap(score: Value, cap: Value) -> Value:
    """Squash a score into the range from `-cap` to `cap`."""
    return cap * maths.tanh(score / cap)


def between(key: Value, first: Value, last: Value) -> Value:
    return (key >= first) & (key <= last)


def in_window(score: Value, key: Value, first: Value, last: Value, *, adds: bool) -> Value:
    """Mask the keys outside `first` to `last`. With `adds`, -inf is added, which keeps a NaN."""
    is_seen = between(key, first, last)
    return masked(score, is_seen) if adds else where(is_seen, score, -math.inf)


def key_bound(query: Value, start: Value, reach: Value, length: Value) -> Value:
    """Return the key that lies `reach` from a query's position, at most the last one."""
    return smaller(query + start.to(INT) + reach, length.to(INT) - 1).to(INT32)


def in_bounds(key: Value, start: Value, end: Value) -> Value:
    """Return 1 for a key from `start` up to `end`, and else 0."""
    return between(key, start.to(INT), end.to(INT) - 1).to(INT32)


def add_indices(a: Value, b: Value) -> Value:
    """Add two integers of any dtype, as int64."""
    return a.to(INT) + b.to(INT)


def zero_from(x: Value, place: Value, start: Value) -> Value:
    """Return `x` before position `start`, and 0 from there on."""
    return where(place < start, x, 0)


def rotary_embedding(x: Value, partner: Value, cos: Value, sin: Value, sign: Value) -> Value:
    """Rotate a feature with its `partner`. `sign` is -1 for the first of a pair."""
    return fma(partner, sin * sign, x * cos)
