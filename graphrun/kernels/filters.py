"""Cosine windows and mel filters, for sizes that are known only at run time."""

import math

from graphrun.kernels import maths
from graphrun.kernels.language import (
    DOUBLE,
    Pointer,
    Value,
    cpu,
    larger,
    loop,
    spans,
    vector,
    when,
    where,
)
from graphrun.kernels.task import Task


def cosine_window(task: Task, period: Value, *, weights: tuple[float, ...]) -> None:
    """Fill a row with a weighted sum of the cosines of whole multiples of one frequency."""
    (out,) = task.matrices
    for span in spans(*task.columns):
        angle = math.tau * vector(span.indices()).to(DOUBLE) / period.to(DOUBLE)
        first, *rest = (weight * maths.cos(order * angle) for order, weight in enumerate(weights))
        out[0, span] = sum(rest, first)


def mel_filters(task: Task, counts: tuple[Value, ...], low: Pointer, high: Pointer) -> None:
    """Fill in MelWeightMatrix, with a row for each bin and a column for each band.

    `counts` are the bands, the DFT's length and the sample rate.
    """
    (out,) = task.matrices
    bands, length, rate, lower, upper = (each.to(DOUBLE) for each in (*counts, low[0], high[0]))
    with when(~((lower >= 0) & (lower <= upper) & (upper <= rate / 2 + rate / length))):
        task.trap("its edges must rise from 0 to at most half of the sample rate")
    growth = maths.log(((700 + upper) / (700 + lower)).spread(cpu().lanes))
    for span in spans(*task.columns):
        ratios = (
            maths.exp(growth * ((vector(span.indices()) + side).to(DOUBLE) / (bands + 2)))
            for side in range(3)
        )
        left, peak, right = (
            ((length + 1) * ((700 + lower) * ratio - 700) / rate).apply("floor") for ratio in ratios
        )
        with loop(*task.rows) as row:
            offset = row.to(DOUBLE) - peak
            width = larger(where(offset < 0, peak - left, right - peak), 1.0)
            out[row, span] = larger(1 - abs(offset) / width, 0.0)
