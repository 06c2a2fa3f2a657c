"""What classifiers and regressors share: rows of features in, scores and labels out."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from graphrun.concurrency import fork_guard
from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.ir.dtypes import STRING
from graphrun.ops.common import choose

Transform: TypeAlias = Callable[[Tensor], Tensor]


def feature_rows(x: Tensor) -> Tensor:
    """`x` as a matrix [rows, features]. A vector is one row."""
    require(x.ndim in (1, 2), f"its input must have rank 1 or 2, not {x.ndim}")
    return np.atleast_2d(x)


def label_list(integers: Sequence[int] | None, strings: Sequence[str] | None) -> Tensor:
    """The labels of an op that has one attribute for integer labels and one for strings."""
    require(bool(integers) != bool(strings), "it must list either integers or strings")
    return np.array(strings, STRING) if strings else np.array(integers, np.int64)


def logistic(scores: Tensor) -> Tensor:
    return 1 / (1 + np.exp(-scores))


def _softmax(scores: Tensor) -> Tensor:
    exp = np.exp(scores - scores.max(1, keepdims=True, initial=-np.inf))
    return exp / exp.sum(1, keepdims=True)


def _softmax_zero(scores: Tensor) -> Tensor:
    """A softmax in which a score of zero stays zero."""
    is_zero = np.abs(scores) <= 1e-7
    return np.where(is_zero, 0, _softmax(np.where(is_zero, -np.inf, scores)))


def _probit(scores: Tensor) -> Tensor:
    with fork_guard():
        from scipy.special import ndtri

    return ndtri(scores)


# In the order of the numbers that TreeEnsemble has for them.
TRANSFORMS: dict[str, Transform] = {
    "NONE": np.asarray,
    "SOFTMAX": _softmax,
    "LOGISTIC": logistic,
    "SOFTMAX_ZERO": _softmax_zero,
    "PROBIT": _probit,
}


def transformed(scores: Tensor, post_transform: str) -> Tensor:
    """The matrix `scores` after an op's post transform, as float32."""
    return choose("post_transform", post_transform, TRANSFORMS)(scores).astype(np.float32)


def classified(scores: Tensor, labels: Tensor, post_transform: str) -> tuple[Tensor, Tensor]:
    """A classifier's outputs. Scores that are equal as float32 tie, and the first label wins."""
    return labels[scores.astype(np.float32).argmax(1)], transformed(scores, post_transform)
