"""Random numbers, as `ops/random.py` draws them. Each follows from a key and its own index."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphrun.kernels import maths
from graphrun.kernels.formulas import Formula, cast
from graphrun.kernels.language import (
    DOUBLE,
    INT,
    UINT,
    Value,
    Variable,
    constant,
    loop,
    loop_while,
    smaller,
    spans,
    where,
)
from graphrun.kernels.language.memory import lane_numbers
from graphrun.kernels.task import Task

_GOLDEN = 0x9E3779B97F4A7C15


def _mixed(word: Value) -> Value:
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9
    word = (word ^ word >> 27) * 0x94D049BB133111EB
    return word ^ word >> 31


def _key(words: Sequence[Value]) -> Value:
    key = constant(0, UINT, 1)
    for word in words:
        key = _mixed(key + _GOLDEN ^ word.bits_as(UINT))
    return key


def _bits(key: Value, index: Value) -> Value:
    return _mixed(index.bits_as(UINT) * _GOLDEN + key)


def _fraction(bits: Value) -> Value:
    """Return a float64 from 0 up to 1."""
    return (bits >> 12 | 1023 << 52).bits_as(DOUBLE) - 1


def draw(task: Task, words: Sequence[Value], *, formula: Formula) -> None:
    """Store `formula(random bits, *inputs)` along one row. Matrices: the output, the inputs."""
    (out, *inputs), key = task.matrices, _key(words)
    for span in spans(*task.columns):
        bits = _bits(key, lane_numbers(INT) + span.start)
        out[0, span] = formula(bits, *(matrix[0, span] for matrix in inputs))


def normal(bits: Value, mean: Value, scale: Value, *, dtype: np.dtype[Any]) -> Value:
    """Draw from a normal distribution, by Box and Muller's transform."""
    radius = (-2 * maths.log(1 - _fraction(bits))).apply("sqrt")
    angle = 2 * math.pi * _fraction(_mixed(bits + _GOLDEN))
    return cast(mean + scale * (radius * maths.cos(angle)), dtype=dtype)


def uniform(bits: Value, low: Value, width: Value, top: Value, *, dtype: np.dtype[Any]) -> Value:
    return cast(smaller(low + width * _fraction(bits), top), dtype=dtype)


def bernoulli(bits: Value, chance: Value, *, dtype: np.dtype[Any]) -> Value:
    return cast(_fraction(bits) < chance.to(DOUBLE), dtype=dtype)


def is_kept(bits: Value, ratio: Value) -> Value:
    return _fraction(bits) >= ratio.to(DOUBLE)


def dropped_out(x: Value, kept: Value, ratio: Value) -> Value:
    return x * kept.to(x.dtype) / (1 - ratio.to(DOUBLE)).to(x.dtype)


def is_no_probability(chance: Value) -> Value:
    return ~((chance >= 0) & (chance <= 1))


def is_no_ratio(ratio: Value) -> Value:
    return ~((ratio >= 0) & (ratio < 1))


def is_not_finite(x: Value) -> Value:
    return ~(abs(x) < math.inf)


def multinomial(task: Task, words: Sequence[Value], classes: Value) -> None:
    """Draw whole rows of classes, each by a binary search.

    Matrices: the output, and the classes' float64 weights, which are overwritten with their sums.
    """
    (out, weights), key = task.matrices, _key(words)
    with loop(*task.rows) as row:
        bounds, total = weights.row(row), Variable(constant(0, DOUBLE, 1))
        with loop(classes) as at:
            total += bounds[at]
            bounds[at] = total.get()
        with loop(*task.columns) as column:
            share = _fraction(_bits(key, row * task.columns.stop + column))
            low, high = Variable(0), Variable(classes - 1)
            with loop_while(lambda: low < high):
                middle = (low + high) // 2
                is_beyond = bounds[middle] / total <= share
                low.set(where(is_beyond, middle + 1, low))
                high.set(where(is_beyond, high, middle))
            out.row(row)[column] = low.to(out.pointer.dtype)
