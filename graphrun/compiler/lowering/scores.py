"""What classifiers and regressors share: rows of features in, scores and labels out."""

from typing import Any

import numpy as np

from graphrun.compiler.lowering.arrays import Array, constant, empty
from graphrun.compiler.lowering.launches import FLOAT, launch, needs, target
from graphrun.ir import Tensor
from graphrun.ir.dtypes import STRING, DType
from graphrun.kernels.language import DOUBLE, INT
from graphrun.kernels.scores import finish_scores
from graphrun.ops.ml.scores import TRANSFORMS


def feature_matrix(x: Array) -> Array:
    """`x` as a matrix [rows, features]. A vector is one row."""
    needs(x.ndim in (1, 2))
    return x if x.ndim == 2 else x[None]


def label_table(labels: Tensor) -> Array:
    needs(labels.dtype != STRING, "its labels are strings")
    return constant(labels, INT)


def final_scores(
    totals: Array,
    columns: int,
    transform: str,
    bases: Any = 0.0,
    *,
    labels: Tensor | None = None,
    divisor: int = 1,
    pair_total: float | None = None,
    nan_is_zero: bool = False,
    dtype: DType = FLOAT,
) -> tuple[Array, ...]:
    """The winners among any `labels`, and then the scores. `finish_scores` explains the rest."""
    needs(transform in TRANSFORMS)
    rows, targets = totals.shape[0], columns if pair_total is None else 1
    scores, winners = empty((rows, columns), dtype), empty((rows, 1), INT)
    launch(
        finish_scores,
        [scores, totals] if labels is None else [scores, totals, winners],
        constant(np.broadcast_to(bases, targets).astype(DOUBLE)),
        constant(0, INT) if labels is None else label_table(labels),
        divisor,
        block=(256, columns),
        cycles=rows * columns * (4 if transform == "NONE" else 8),
        scratch=columns * target().cpu.lanes * DOUBLE.itemsize,
        transform=transform,
        pair_total=pair_total,
        nan_is_zero=nan_is_zero,
    )
    return (scores,) if labels is None else (winners[:, 0], scores)
