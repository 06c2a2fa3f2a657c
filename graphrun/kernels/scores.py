"""The last step of a classifier or a regressor: from raw scores to final ones, and to a label."""

import math

from graphrun.kernels import maths
from graphrun.kernels.language import (
    DOUBLE,
    FLOAT,
    Pointer,
    Span,
    Value,
    Variable,
    constant,
    cpu,
    larger,
    loop,
    smaller,
    where,
)
from graphrun.kernels.language.values import DType
from graphrun.kernels.task import Task

# Wichura's rational approximations (algorithm AS 241), lowest power first.
_PROBIT_CENTRE = (
    (3.3871328727963666, 133.14166789178438, 1971.5909503065514, 13731.693765509461,
     45921.953931549871, 67265.770927008701, 33430.575583588128, 2509.0809287301227),
    (1.0, 42.313330701600911, 687.18700749205791, 5394.1960214247511,
     21213.794301586596, 39307.895800092711, 28729.085735721943, 5226.4952788528546),
)  # fmt: skip
_PROBIT_TAIL = (
    (1.4234371107496836, 4.6303378461565453, 5.7694972214606914, 3.6478483247632046,
     1.2704582524523684, 0.24178072517745061, 0.022723844989269185, 7.7454501427834141e-4),
    (1.0, 2.0531916266377588, 1.6763848301838038, 0.68976733498510000,
     0.14810397642748007, 0.015198666563616457, 5.4759380849953449e-4, 1.0507500716444168e-9),
)  # fmt: skip
_PROBIT_FAR_TAIL = (
    (6.6579046435011038, 5.4637849111641144, 1.7848265399172913, 0.29656057182850489,
     0.026532189526576123, 1.2426609473880784e-3, 2.7115555687434876e-5, 2.0103343992922881e-7),
    (1.0, 0.59983220655588794, 0.13692988092273581, 0.014875361290850615,
     7.8686913114561326e-4, 1.8463183175100547e-5, 1.4215117583164459e-7, 2.0442631033899398e-15),
)  # fmt: skip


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
    second of two scores that add up to that.
    """
    out, totals, *labels = task.matrices
    dtype, lanes = out.pointer.dtype, cpu().lanes
    is_softmax = transform.startswith("SOFTMAX")

    def kept(column: Value) -> Pointer:
        return task.scratch.to(DOUBLE) + column * lanes

    def is_left_out(score: Value) -> Value:
        return abs(score) <= (1e-7 if transform == "SOFTMAX_ZERO" else -1.0)

    # There are few columns, so each lane takes a row.
    with loop(*task.rows, lanes) as first:
        rows = Span(first, task.rows.stop - first)

        def store(column: Value, score: Value) -> None:
            (out.pointer + column).scatter(rows, out.row_stride, score)

        # Scores that are equal as float32 tie, and the first wins. So does the first NaN.
        best, winner = Variable(constant(-math.inf)), Variable(classes[0].spread(lanes))
        top = Variable(constant(-math.inf, DOUBLE))
        with loop(*task.columns) as column:
            at = column if pair_total is None else 0
            total = (totals.pointer + at).gather(rows, totals.row_stride)
            total = where(total.is_nan(), 0.0, total) if nan_is_zero else total
            score = total / divisor.to(DOUBLE) + bases[at]
            score = score if pair_total is None else where(column > 0, score, pair_total - score)
            if labels:
                wins = ~(score.to(FLOAT) <= best) & ~best.is_nan()
                winner.set(where(wins, classes[column], winner))
                best.set(where(wins, score.to(FLOAT), best))
            if is_softmax:
                top.set(where(is_left_out(score), top, larger(score, top)))
                kept(column).write(score)
            else:
                store(column, _transformed(score, transform, dtype))
        for matrix in labels:
            matrix.pointer.scatter(rows, matrix.row_stride, winner.get())
        if is_softmax:

            def share(score: Value) -> Value:
                return where(is_left_out(score), 0.0, maths.exp((score - top).to(dtype)))

            whole = Variable(constant(0, DOUBLE))
            with loop(*task.columns) as column:
                whole += share(kept(column).read(lanes)).to(DOUBLE)
            with loop(*task.columns) as column:
                score = kept(column).read(lanes)
                store(column, where(is_left_out(score), 0.0, share(score) / whole.to(dtype)))


def _transformed(score: Value, transform: str, dtype: DType) -> Value:
    if transform == "LOGISTIC":
        return maths.sigmoid(score.to(dtype))
    return (_probit(score) if transform == "PROBIT" else score).to(dtype)


def _probit(p: Value) -> Value:
    """Return the normal distribution's quantile of a probability, in float64."""

    def ratio(x: Value, terms: tuple[tuple[float, ...], ...]) -> Value:
        return maths.polynomial(x, terms[0]) / maths.polynomial(x, terms[1])

    offset, tail = p - 0.5, smaller(1 - p, p)
    root = (-maths.log(tail)).apply("sqrt")
    size = where(root <= 5, ratio(root - 1.6, _PROBIT_TAIL), ratio(root - 5, _PROBIT_FAR_TAIL))
    size = where(tail.equals(0), math.inf, size)
    centre = offset * ratio(0.180625 - offset * offset, _PROBIT_CENTRE)
    return where(abs(offset) <= 0.425, centre, size.apply("copysign", offset))
