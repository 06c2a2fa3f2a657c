"""Linear models, support vector machines and distances. The models add up in float64."""

import operator
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from graphrun.compiler.lowering.arrays import Array, apply, constant, empty
from graphrun.compiler.lowering.epilogues import Epilogue
from graphrun.compiler.lowering.guards import speculate, typical
from graphrun.compiler.lowering.launches import FLOAT, launch, needs, target
from graphrun.compiler.lowering.products import even_parts, tasks_wanted
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.compiler.lowering.scores import feature_matrix, final_scores, label_table
from graphrun.compiler.lowering.tiled_sums import tiled_sums
from graphrun.ir import Tensor
from graphrun.ir.sizes import maximum, minimum
from graphrun.kernels import formulas, svm
from graphrun.kernels.formulas import Formula, with_options
from graphrun.kernels.language import DOUBLE, INT
from graphrun.kernels.pairwise import pairwise_sums, squared_difference
from graphrun.ops.microsoft.extras import METRICS
from graphrun.ops.ml.scores import label_list
from graphrun.ops.ml.svm import LEAST_PROBABILITY, MOST_ITERATIONS, TOLERANCE

Floats = Sequence[float] | None

# The rows on the right that one task reads again and again stay in the second-level cache.
_CACHE_BYTES = 256 << 10
# With this many rows on both sides, a tiled kernel repays the copies that it needs.
_MANY_ROWS = 24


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
        own = similarities[:, start:stop], weights[:, start:stop]
        sums[:, at] = _pairwise(operator.mul, *own, Epilogue(DOUBLE))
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
    root = formulas.sqrt if METRICS[metric] else formulas.identity
    return _pairwise(squared_difference, a, b, Epilogue(a.dtype, root))


def _matrix(values: Floats, rows: int, columns: int) -> Array:
    """An attribute that lists a matrix row by row."""
    needs(rows > 0 and len(values or ()) == rows * columns)
    return constant(np.array(values or (), FLOAT).reshape(rows, -1))


def _intercepts(values: Floats, targets: int) -> Tensor:
    needs(len(values or ()) in (0, 1, targets))
    return np.array(values or (0,), FLOAT)


def _products(rows: Array, coefficients: Floats, targets: int) -> Array:
    weights = _matrix(coefficients, targets, rows.shape[1])
    return _pairwise(operator.mul, rows, weights, Epilogue(DOUBLE))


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
    term = squared_difference if kernel_type == "RBF" else operator.mul
    epilogue = Epilogue(DOUBLE)
    if formula := by_type.get(kernel_type):
        epilogue = epilogue.after(formula, constant(gamma, DOUBLE), constant(coef0, DOUBLE))
    return _pairwise(term, rows, _matrix(support_vectors, count, rows.shape[1]), epilogue)


def _pairwise(term: Formula, left: Array, right: Array, epilogue: Epilogue) -> Array:
    """Sum the terms of each row of `left` with each of `right`, in the epilogue's dtype."""
    rows, (columns, depth), dtype = left.shape[0], right.shape, epilogue.dtype
    enough = min(_MANY_ROWS, 2 + typical(depth) // 8)  # Short rows are cheap to copy.
    if typical(columns) >= _MANY_ROWS and speculate(lambda: rows >= enough):
        # The right side is widened in each run, as it would otherwise double the weights.
        cast = with_options(formulas.cast, 1, dtype=dtype)
        wide = [
            left if left.dtype == dtype else apply(cast, left, dtype=dtype),
            apply(cast, right.transpose(), out=empty((depth, columns), dtype)),
        ]
        return tiled_sums(term, wide, 1, (rows, columns), epilogue)
    left, right, out = (
        left.with_dense_rows(),
        right.with_dense_rows(),
        empty((rows, columns), dtype),
    )
    # Half of the registers hold sums, and a vector of float64 takes two.
    width, cpu = typical(columns) if typical(columns) in (1, 2) else 4, target().cpu
    height = 1 if typical(rows) == 1 else min(4, 2 * cpu.registers // dtype.itemsize // width)
    cycles = rows * columns * (depth * dtype.itemsize // (4 * cpu.lanes) + 7)
    most = _CACHE_BYTES // maximum(1, depth * right.dtype.itemsize)
    tasks = tasks_wanted(cycles)
    block_rows = even_parts(rows, maximum(16, rows // tasks), height)
    block_columns = minimum(most, columns * maximum(1, rows // block_rows) // tasks)
    launch(
        pairwise_sums,
        [out],
        left,
        right,
        (left.strides[0], right.strides[0]),
        depth,
        block=(block_rows, even_parts(columns, block_columns, width)),
        cycles=cycles,
        term=term,
        tile=(height, width),
    )
    return epilogue(out)
