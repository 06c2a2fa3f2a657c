"""Linear models, support vector machines and distances. The models add up in float64."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from graphrun.compiler.lowering.arrays import Array, apply, constant, empty
from graphrun.compiler.lowering.guards import is_fixed, typical
from graphrun.compiler.lowering.launches import FLOAT, launch, needs, target
from graphrun.compiler.lowering.products import even_parts, tasks_wanted
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.compiler.lowering.scores import feature_matrix, final_scores, label_table
from graphrun.ir import Tensor
from graphrun.ir.sizes import maximum, minimum
from graphrun.kernels import formulas, svm
from graphrun.kernels.formulas import Formula, with_options
from graphrun.kernels.language import DOUBLE, INT
from graphrun.kernels.pairwise import (
    AddTerm,
    add_product,
    add_squared_difference,
    pairwise_sums,
    short_pairwise_sums,
)
from graphrun.ops.microsoft.extras import METRICS
from graphrun.ops.ml.scores import label_list
from graphrun.ops.ml.svm import LEAST_PROBABILITY, MOST_ITERATIONS, TOLERANCE

Floats = Sequence[float] | None

# The rows on the right that one task reads again and again stay in the second-level cache.
_CACHE_BYTES = 256 << 10
# With that many rows on the right, and none longer, adding up lanes would take most of the time.
_MANY_ROWS, _SHORT_ROW = 12, 128


@rule("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    x: Array, *, coefficients: Floats, intercepts: Floats, targets: int, post_transform: str
) -> tuple[Array, ...]:
    totals = _products(feature_matrix(x), coefficients, targets)
    return final_scores(totals, targets, post_transform, _intercepts(intercepts, targets))


@rule("ai.onnx.ml.LinearClassifier", outputs=2)
def linear_classifier(
    x: Array,
    *,
    coefficients: Sequence[float],
    intercepts: Floats,
    classlabels_ints: Sequence[int] | None,
    classlabels_strings: Sequence[str] | None,
    multi_class: int,
    post_transform: str,
) -> tuple[Array, ...]:
    labels, rows = label_list(classlabels_ints, classlabels_strings), feature_matrix(x)
    is_margin = len(labels) == 2 and len(coefficients) == rows.shape[1]
    targets = 1 if is_margin else len(labels)
    return final_scores(
        _products(rows, coefficients, targets),
        len(labels),
        post_transform,
        _intercepts(intercepts, targets),
        labels=labels,
        pair_total=0.0 if is_margin else None,
    )


@rule("ai.onnx.ml.SVMRegressor")
def svm_regressor(
    x: Array,
    *,
    coefficients: Floats,
    rho: Floats,
    n_supports: int,
    one_class: int,
    post_transform: str,
    **attributes: Any,
) -> tuple[Array, ...]:
    rows, bases = feature_matrix(x), _intercepts(rho, 1)
    features = _similarities(rows, n_supports, **attributes) if n_supports else rows
    totals = _products(features, coefficients, 1)
    if one_class:
        return final_scores(apply(svm.side, totals, constant(bases, DOUBLE)), 1, post_transform)
    return final_scores(totals, 1, post_transform, bases)


@rule("ai.onnx.ml.SVMClassifier", outputs=2)
def svm_classifier(
    x: Array,
    *,
    classlabels_ints: Sequence[int] | None,
    classlabels_strings: Sequence[str] | None,
    vectors_per_class: Sequence[int] | None,
    coefficients: Floats,
    rho: Floats,
    prob_a: Floats,
    prob_b: Floats,
    post_transform: str,
    **attributes: Any,
) -> tuple[Array, ...]:
    labels, rows = label_list(classlabels_ints, classlabels_strings), feature_matrix(x)
    classes, count = len(labels), rows.shape[0]
    if not vectors_per_class or not any(vectors_per_class):
        totals, bases = _products(rows, coefficients, classes), _intercepts(rho, classes)
        return final_scores(totals, classes, post_transform, bases, labels=labels)
    pairs, has_platt = classes * (classes - 1) // 2, bool(prob_a or prob_b)
    needs(len(vectors_per_class) == classes > 1 and min(vectors_per_class) >= 0)
    needs(len(rho or ()) == pairs and len(prob_a or ()) == len(prob_b or ()) == pairs * has_platt)
    similarities = _similarities(rows, sum(vectors_per_class), **attributes)
    weights = _matrix(coefficients, classes - 1, similarities.shape[1])
    sums = empty((count, classes, classes - 1), DOUBLE)
    for at, (start, stop) in enumerate(pairwise(accumulate(vectors_per_class, initial=0))):
        _pairwise(add_product, similarities[:, start:stop], weights[:, start:stop], sums[:, at])
    columns = classes if has_platt else pairs
    totals, winners = empty((count, columns), DOUBLE), empty((count, 1), INT)
    launch(
        svm.one_against_one,
        [totals, winners, sums.reshape(count, 2 * pairs)],
        label_table(labels),
        classes,
        *(constant(values or (0,), FLOAT) for values in (rho, prob_a, prob_b)),
        block=(32, columns),
        cycles=count * pairs * (300 if has_platt else 15),
        scratch=8 * classes * (classes + 2),
        coupling=(LEAST_PROBABILITY, TOLERANCE, MOST_ITERATIONS) if has_platt else None,
    )
    if columns == 1:
        return winners[:, 0], *final_scores(totals, 2, post_transform, pair_total=0.0)
    return winners[:, 0], *final_scores(totals, columns, post_transform)


@rule("com.microsoft.CDist")
def distances(a: Array, b: Array, *, metric: str = "sqeuclidean") -> Array:
    needs(metric in METRICS and a.ndim == b.ndim == 2 and a.shape[1] == b.shape[1])
    out = _pairwise(add_squared_difference, a, b, empty((a.shape[0], b.shape[0]), a.dtype))
    return apply(formulas.sqrt, out, out=out) if METRICS[metric] else out


def _matrix(values: Floats, rows: int, columns: int) -> Array:
    """An attribute that lists a matrix row by row."""
    needs(rows > 0 and len(values or ()) == rows * columns)
    return constant(np.array(values or (), FLOAT).reshape(rows, -1))


def _intercepts(values: Floats, targets: int) -> Tensor:
    needs(len(values or ()) in (0, 1, targets))
    return np.array(values or (0,), FLOAT)


def _products(rows: Array, coefficients: Floats, targets: int) -> Array:
    weights = _matrix(coefficients, targets, rows.shape[1])
    return _pairwise(add_product, rows, weights, empty((rows.shape[0], targets), DOUBLE))


def _similarities(
    rows: Array, count: int, *, kernel_type: str, kernel_params: Floats, support_vectors: Floats
) -> Array:
    """An SVM's kernel function, of each row and each of the `count` support vectors."""
    needs(len(kernel_params or ()) in (0, 3))
    gamma, coef0, degree = np.array(kernel_params or (0, 0, 0), FLOAT).tolist()
    by_type: dict[str, Formula] = {
        "RBF": svm.radial_basis,
        "SIGMOID": svm.hyperbolic_tangent,
        "POLY": with_options(svm.polynomial, 3, degree=degree),
    }
    needs(kernel_type in (*by_type, "LINEAR"))
    add_term = add_squared_difference if kernel_type == "RBF" else add_product
    vectors = _matrix(support_vectors, count, rows.shape[1])
    out = _pairwise(add_term, rows, vectors, empty((rows.shape[0], count), DOUBLE))
    if formula := by_type.get(kernel_type):
        apply(formula, out, constant(gamma, DOUBLE), constant(coef0, DOUBLE), out=out)
    return out


def _pairwise(add_term: AddTerm, left: Array, right: Array, out: Array) -> Array:
    """Fill `out` with the sum of the terms of each row of `left` and each of `right`."""
    (rows, columns), depth, lanes = out.shape, right.shape[1], target().cpu.lanes
    # Half of the registers hold sums, and a vector of float64 takes two.
    sums = 2 * target().cpu.registers // out.dtype.itemsize
    cycles = depth * out.dtype.itemsize // (4 * lanes) + 1
    if is_fixed(depth) and depth <= _SHORT_ROW and typical(columns) >= _MANY_ROWS:
        kernel, right, height, width = short_pairwise_sums, right.transpose(), min(8, sums), lanes
        if left.dtype != out.dtype:
            left = apply(with_options(formulas.cast, 1, dtype=out.dtype), left, dtype=out.dtype)
    else:
        width = typical(columns) if typical(columns) in (1, 2) else 4
        kernel, height, cycles = pairwise_sums, min(4, sums // width), cycles + 6
    left, right = left.with_dense_rows(), right.with_dense_rows()
    height, cycles = 1 if typical(rows) == 1 else height, rows * columns * cycles
    most = _CACHE_BYTES // maximum(1, depth * right.dtype.itemsize)
    tasks = tasks_wanted(cycles)
    block_rows = even_parts(rows, maximum(16, rows // tasks), height)
    block_columns = minimum(most, columns * maximum(1, rows // block_rows) // tasks)
    launch(
        kernel,
        [out],
        left,
        right,
        (left.strides[0], right.strides[0]),
        depth,
        block=(block_rows, even_parts(columns, block_columns, width)),
        cycles=cycles,
        add_term=add_term,
        tile=(height, width),
    )
    return out
