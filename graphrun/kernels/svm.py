"""What support vector machines do with their dot products and distances, in float64."""

import operator
from functools import reduce

from graphrun.kernels import maths, powers
from graphrun.kernels.language import (
    DOUBLE,
    INT,
    Pointer,
    Value,
    Variable,
    choice,
    constant,
    fma,
    loop,
    loop_while,
    where,
)
from graphrun.kernels.task import Task

_MOST_FACTORS = 16


def radial_basis(squared_distance: Value, gamma: Value, _: Value) -> Value:
    return maths.exp(-gamma * squared_distance)


def hyperbolic_tangent(product: Value, gamma: Value, coef0: Value) -> Value:
    return maths.tanh(fma(gamma, product, coef0))


def polynomial(product: Value, gamma: Value, coef0: Value, *, degree: float) -> Value:
    base = fma(gamma, product, coef0)
    if degree in range(1, _MOST_FACTORS + 1):
        return reduce(operator.mul, [base] * int(degree))
    return powers.power(base, constant(degree, DOUBLE))


def side(total: Value, rho: Value) -> Value:
    """Return 1 for a row inside a one-class machine's boundary, and else -1."""
    return where(total + rho > 0, constant(1, DOUBLE), -1.0)


def one_against_one(
    task: Task,
    labels: Pointer,
    classes: Value,
    rho: Pointer,
    prob_a: Pointer,
    prob_b: Pointer,
    *,
    coupling: tuple[float, float, int] | None,
) -> None:
    """Let each pair of classes vote. Matrices: the scores, the winning labels, and the sums.

    A row of sums has, for each class, its own vectors' sum against each other class. The scores
    are the pairs' or, with `coupling`, each class's probability. That has the least probability
    of a pair, and the tolerance and the most iterations of `_minimize`.
    """
    out, winners, sums = task.matrices
    votes, slopes = task.scratch.to(INT), task.scratch.to(DOUBLE) + classes
    form = slopes + classes
    with loop(*task.rows) as row:
        with loop(classes) as at:
            votes[at] = 0
            form[at * classes + at] = 0.0
        pair, own = Variable(0), sums.row(row)
        with loop(classes) as i, loop(i + 1, classes) as j:
            score = own[i * (classes - 1) + j - 1] + own[j * (classes - 1) + i]
            score += rho[pair].to(DOUBLE)
            votes[where(score > 0, i, j)] += 1
            if coupling:
                logit = score * prob_a[pair].to(DOUBLE) + prob_b[pair].to(DOUBLE)
                first = maths.clamp(1 / (1 + maths.exp(logit)), coupling[0], 1 - coupling[0])
                form[i * classes + j] = form[j * classes + i] = -first * (1 - first)
                form[i * classes + i] += (1 - first) * (1 - first)
                form[j * classes + j] += first * first
            else:
                out.row(row)[pair] = score
            pair += 1
        winner = Variable(0)
        with loop(classes) as at:
            winner.set(where(votes[at] > votes[winner], at, winner))
        winners.row(row)[0] = labels[winner]
        if coupling:
            _minimize(out.row(row), form, slopes, classes, *coupling[1:])


def _minimize(
    p: Pointer, form: Pointer, slopes: Pointer, classes: Value, tolerance: float, iterations: int
) -> None:
    """Find the probabilities that make p `form` p least, by the steps that libsvm takes."""

    def dot(vector: Pointer) -> Value:
        total = Variable(constant(0, DOUBLE, 1))
        with loop(classes) as at:
            total += vector[at] * p[at]
        return total.get()

    with loop(classes) as at:
        p[at] = 1 / classes.to(DOUBLE)
    left = Variable(iterations)
    with loop_while(lambda: left > 0):
        with loop(classes) as at:
            slopes[at] = dot(form + at * classes)
        level, gap = dot(slopes), Variable(constant(0, DOUBLE, 1))
        with loop(classes) as at:
            gap.set(maths.maximum(gap, abs(slopes[at] - level)))
        with choice(gap < tolerance / classes.to(DOUBLE)) as (is_close, is_far):
            with is_close:
                left.set(0)
            with is_far:
                left += -1
                with loop(classes) as at:
                    step = (dot(slopes) - slopes[at]) / form[at * classes + at]
                    p[at] += step
                    with loop(classes) as other:
                        p[other] /= 1 + step
                        moved = slopes[other] + step * form[at * classes + other]
                        slopes[other] = moved / (1 + step)
