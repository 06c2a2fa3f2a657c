"""The last step of a classifier or a regressor: from raw scores to final ones, and to a label."""

import math

from graphrun.kernels import maths
from graphrun.kernels.language import (
    DOUBLE,
    FLOAT,
    Pointer,
    Value,
    Variable,
    constant,
    larger,
    loop,
    smaller,
    where,
)
from graphrun.kernels.task import Task

# Wichura's rational approximations (algorithm AS 241), lowest power first.
_PROBIT_CENTRE = (
    (3.3871327179, 50.434271938, 159.29113202, 59.109374720),
    (1.0, 17.895169469, 78.757757664, 67.187563600),
)
_PROBIT_TAIL = (
    (1.4234372777, 2.7568153900, 1.3067284816, 0.17023821103),
    (1.0, 0.73700164250, 0.12021132975),
)
_PROBIT_FAR_TAIL = (
    (6.6579051150, 3.0812263860, 0.42868294337, 0.017337203997),
    (1.0, 0.24197894225, 0.012258202635),
)


def finish_scores(
    task: Task,
    bases: Pointer,
    classes: Pointer,
    divisor: Value,
    *,
    transform: str,
    pair_total: float | None,
    nan_is_zero: bool,
) -> None:
    """Matrices: the scores, the totals in float64 and, for a classifier, the labels.

    A raw score is its total over `divisor`, plus its base. With `pair_total`, the one total is the
    second of two scores that add up to that. A float64 matrix comes as integers of that size.
    """
    out, totals, *labels = task.matrices
    dtype = FLOAT if out.pointer.dtype == FLOAT else DOUBLE
    with loop(*task.rows) as row:
        scores = out.row(row).to(dtype)

        def raw(column: Value) -> Value:
            at = column if pair_total is None else 0
            total = totals.row(row).to(DOUBLE)[at]
            total = where(total.is_nan(), 0.0, total) if nan_is_zero else total
            score = total / divisor.to(DOUBLE) + bases.to(DOUBLE)[at]
            return score if pair_total is None else where(column > 0, score, pair_total - score)

        def is_left_out(score: Value) -> Value:
            return abs(score) <= (1e-7 if transform == "SOFTMAX_ZERO" else -1.0)

        # Scores that are equal as float32 tie, and the first wins. So does the first NaN.
        best, winner = Variable(-math.inf), Variable(0)
        top = Variable(constant(-math.inf, DOUBLE, 1))
        with loop(*task.columns) as column:
            score = raw(column)
            wins = ~(score.to(FLOAT) <= best) & ~best.is_nan()
            winner.set(where(wins, column, winner))
            best.set(where(wins, score.to(FLOAT), best))
            top.set(where(is_left_out(score), top, larger(score, top)))
            if not transform.startswith("SOFTMAX"):
                scores[column] = _transformed(score, transform).to(dtype)
        for matrix in labels:
            matrix.row(row)[0] = classes[winner]
        if transform.startswith("SOFTMAX"):
            total = Variable(constant(0, DOUBLE, 1))
            with loop(*task.columns) as column:
                score = raw(column)
                share = where(is_left_out(score), 0.0, maths.exp((score - top).to(FLOAT)))
                scores[column] = share
                total += share.to(DOUBLE)
            with loop(*task.columns) as column:
                scores[column] = where(
                    is_left_out(raw(column)), 0.0, scores[column] / total.to(FLOAT)
                )


def _transformed(score: Value, transform: str) -> Value:
    if transform == "LOGISTIC":
        return maths.sigmoid(score.to(FLOAT))
    return _probit(score) if transform == "PROBIT" else score


def _probit(p: Value) -> Value:
    """The normal distribution's quantile, in float32, of a probability in float64."""

    def ratio(x: Value, terms: tuple[tuple[float, ...], ...]) -> Value:
        return maths.polynomial(x, terms[0]) / maths.polynomial(x, terms[1])

    offset, tail = (p - 0.5).to(FLOAT), smaller(1 - p, p).to(FLOAT)
    root = (-maths.log(tail)).apply("sqrt")
    size = where(root <= 5, ratio(root - 1.6, _PROBIT_TAIL), ratio(root - 5, _PROBIT_FAR_TAIL))
    size = where(tail.equals(0), math.inf, size)
    centre = offset * ratio(0.180625 - offset * offset, _PROBIT_CENTRE)
    return where(abs(offset) <= 0.425, centre, size.apply("copysign", offset))
