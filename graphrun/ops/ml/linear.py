"""Linear classifiers and regressors."""

from collections.abc import Sequence

import numpy as np

from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.limits import reserve
from graphrun.ops.caching import Cache, once
from graphrun.ops.ml.scores import classified, feature_rows, label_list, transformed
from graphrun.ops.registry import Trait, op


def _vector(values: Sequence[float] | None) -> Tensor:
    return np.array(values or (), np.float32).astype(np.float64)


def linear_scores(rows: Tensor, coefficients: Tensor, targets: int, intercepts: Tensor) -> Tensor:
    """The rows' scores for each target. `coefficients` lists one target's after another's."""
    require(
        targets > 0 and coefficients.size == targets * rows.shape[1],
        f"it has {coefficients.size} coefficients, not {targets} for each of "
        f"{rows.shape[1]} features",
    )
    require(len(intercepts) in (0, 1, targets), f"it needs {targets} intercepts")
    reserve((len(rows), targets), 8)
    scores = rows.astype(np.float64) @ coefficients.reshape(targets, rows.shape[1]).T
    return scores + intercepts if len(intercepts) else scores


@op("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float] | None,
    intercepts: Sequence[float] | None,
    targets: int,
    post_transform: str,
    cache: Cache | None = None,
) -> Tensor:
    weights = once(cache, _vector, values=coefficients)
    scores = linear_scores(feature_rows(x), weights, targets, _vector(intercepts))
    return transformed(scores, post_transform)


@op("ai.onnx.ml.LinearClassifier", Trait.CLASSIFIES)
def linear_classifier(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] | None,
    classlabels_ints: Sequence[int] | None,
    classlabels_strings: Sequence[str] | None,
    multi_class: int,
    post_transform: str,
    cache: Cache | None = None,
) -> tuple[Tensor, Tensor]:
    """`multi_class` only records how the model was trained."""
    labels, rows = label_list(classlabels_ints, classlabels_strings), feature_rows(x)
    weights = once(cache, _vector, values=coefficients)
    is_margin = len(labels) == 2 and len(weights) == rows.shape[1]
    scores = linear_scores(rows, weights, 1 if is_margin else len(labels), _vector(intercepts))
    return classified(np.hstack([-scores, scores]) if is_margin else scores, labels, post_transform)
