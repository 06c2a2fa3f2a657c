"""Support vector machines. The spec says little, so their attributes mean what libsvm's do."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.limits import check_deadline, reserve
from graphrun.ops.caching import Cache, once
from graphrun.ops.common import choose
from graphrun.ops.ml.linear import linear_scores
from graphrun.ops.ml.scores import classified, feature_rows, label_list, logistic, transformed
from graphrun.ops.registry import Trait, op

# libsvm's settings for coupling the pairs' probabilities.
LEAST_PROBABILITY, TOLERANCE, MOST_ITERATIONS = 1e-7, 0.005, 100


@dataclass(frozen=True)
class _SvmParameters:
    """The attributes that are lists of floats, as float64 vectors."""

    coefficients: Tensor
    kernel_params: Tensor
    prob_a: Tensor
    prob_b: Tensor
    rho: Tensor
    support_vectors: Tensor

    def kernel(self, kernel_type: str, rows: Tensor, count: int) -> Tensor:
        """How alike each row is to each of the `count` support vectors."""
        require(len(self.kernel_params) in (0, 3), "it needs 3 kernel_params")
        gamma, coef0, degree = self.kernel_params if len(self.kernel_params) else (0, 0, 0)
        require(
            count > 0 and self.support_vectors.size == count * rows.shape[1],
            f"its support_vectors are not {count} vectors of {rows.shape[1]} features",
        )
        reserve((len(rows), count), 8)
        rows, vectors = rows.astype(np.float64), self.support_vectors.reshape(count, rows.shape[1])
        kernels: dict[str, Any] = {
            "LINEAR": lambda: rows @ vectors.T,
            "POLY": lambda: (gamma * rows @ vectors.T + coef0) ** degree,
            "RBF": lambda: np.exp(-gamma * _squared_distances(rows, vectors)),
            "SIGMOID": lambda: np.tanh(gamma * rows @ vectors.T + coef0),
        }
        return choose("kernel_type", kernel_type, kernels)()


def _machine(**attributes: Any) -> _SvmParameters:
    lists = (attributes.get(name) or () for name in _SvmParameters.__annotations__)
    return _SvmParameters(*(np.array(values, np.float32).astype(np.float64) for values in lists))


def _squared_distances(rows: Tensor, vectors: Tensor) -> Tensor:
    centre = vectors.mean(0)  # Far from the origin, the terms below would cancel.
    rows, vectors = rows - centre, vectors - centre
    distances = -2 * rows @ vectors.T
    distances += np.square(rows).sum(1, keepdims=True)
    distances += np.square(vectors).sum(1)
    distances[np.isinf(rows).any(1) & ~np.isnan(rows).any(1)] = np.inf
    return distances


@op("ai.onnx.ml.SVMRegressor")
def svm_regressor(
    x: Tensor,
    *,
    kernel_type: str,
    n_supports: int,
    one_class: int,
    post_transform: str,
    cache: Cache | None = None,
    **attributes: Any,
) -> Tensor:
    machine, rows = once(cache, _machine, **attributes), feature_rows(x)
    features = machine.kernel(kernel_type, rows, n_supports) if n_supports else rows
    scores = linear_scores(features, machine.coefficients, 1, machine.rho)
    return transformed(np.where(scores > 0, 1.0, -1.0) if one_class else scores, post_transform)


@op("ai.onnx.ml.SVMClassifier", Trait.CLASSIFIES)
def svm_classifier(
    x: Tensor,
    *,
    classlabels_ints: tuple[int, ...] | None,
    classlabels_strings: tuple[str, ...] | None,
    kernel_type: str,
    post_transform: str,
    vectors_per_class: tuple[int, ...] | None,
    cache: Cache | None = None,
    **attributes: Any,
) -> tuple[Tensor, Tensor]:
    """Each pair of classes casts a vote. The scores are the pairs', or each class's probability."""
    machine, rows = once(cache, _machine, **attributes), feature_rows(x)
    labels = label_list(classlabels_ints, classlabels_strings)
    if not vectors_per_class or not any(vectors_per_class):
        scores = linear_scores(rows, machine.coefficients, len(labels), machine.rho)
        return classified(scores, labels, post_transform)
    fits = len(vectors_per_class) == len(labels) > 1 and min(vectors_per_class) >= 0
    require(fits, "it needs two labels or more, and a count in vectors_per_class for each")
    kernel = machine.kernel(kernel_type, rows, sum(vectors_per_class))
    scores = _pair_scores(machine, kernel, vectors_per_class)
    first_wins = scores > 0
    votes = _by_pair(first_wins, ~first_wins, len(labels)).sum(2)
    if len(machine.prob_a) or len(machine.prob_b):
        scores = _probabilities(machine, scores, len(labels))
    elif len(labels) == 2:
        scores = np.hstack([-scores, scores])
    return labels[votes.argmax(1)], transformed(scores, post_transform)


def _pair_scores(machine: _SvmParameters, kernel: Tensor, counts: tuple[int, ...]) -> Tensor:
    """A score for each pair of classes i < j, which is positive for i."""
    classes, vectors = len(counts), sum(counts)
    pairs = classes * (classes - 1) // 2
    require(len(machine.rho) == pairs, f"its rho needs {pairs} items, one for each pair of classes")
    needed = (classes - 1) * vectors
    require(machine.coefficients.size == needed, f"it needs {needed} coefficients")
    reserve((len(kernel), classes, classes), 8)
    coefficients = machine.coefficients.reshape(classes - 1, vectors)
    spans = (slice(*span) for span in pairwise(np.cumsum((0, *counts))))
    # For each class, the sum over its own vectors against each of the other classes.
    sums = np.stack([kernel[:, span] @ coefficients[:, span].T for span in spans], axis=1)
    i, j = np.triu_indices(classes, 1)
    return sums[:, i, j - 1] + sums[:, j, i] + machine.rho


def _by_pair(upper: Tensor, lower: Tensor, classes: int) -> Tensor:
    """For each row, a matrix with the pairs' values above and below a diagonal of zeros."""
    i, j = np.triu_indices(classes, 1)
    matrices = np.zeros((len(upper), classes, classes), upper.dtype)
    matrices[:, i, j], matrices[:, j, i] = upper, lower
    return matrices


def _probabilities(machine: _SvmParameters, scores: Tensor, classes: int) -> Tensor:
    """Platt scaling of each pair's score, then Wu, Lin and Weng's coupling of the pairs."""
    pairs = scores.shape[1]
    require(len(machine.prob_a) == len(machine.prob_b) == pairs, f"it needs {pairs} prob_a, prob_b")
    first = logistic(-(scores * machine.prob_a + machine.prob_b))
    first = first.clip(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)
    beats = _by_pair(first, 1 - first, classes)
    form = -beats * beats.mT
    form[:, range(classes), range(classes)] = np.square(beats).sum(1)
    return _minimum_on_simplex(form)


def _minimum_on_simplex(form: Tensor) -> Tensor:
    """For each matrix Q, the probabilities p that make pQp least.

    Each row stops where libsvm does, well short of the exact answer, so that the numbers are those
    of the trained model.
    """
    classes = form.shape[1]
    result = np.full(form.shape[:2], 1 / classes)
    rows, p = np.arange(len(form)), result
    for _ in range(MOST_ITERATIONS):
        slope = np.einsum("nij,nj->ni", form, p)
        gap = np.abs(slope - np.vecdot(p, slope)[:, None]).max(1)
        going = ~(gap < TOLERANCE / classes)
        if not going.any():
            break
        rows, form, p, slope = rows[going], form[going], p[going], slope[going]
        for at in range(classes):
            check_deadline()
            step = ((np.vecdot(p, slope) - slope[:, at]) / form[:, at, at])[:, None]
            p[:, at] += step[:, 0]
            p, slope = p / (1 + step), (slope + step * form[:, at]) / (1 + step)
        result[rows] = p
    return result
