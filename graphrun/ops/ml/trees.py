"""Tree ensembles. Each op is a Forest, which gives raw scores, and a step that finishes them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.ir.dtypes import DType
from graphrun.ops.caching import Cache, once
from graphrun.ops.common import choose
from graphrun.ops.ml.forest import Aggregate, Forest
from graphrun.ops.ml.forest_attributes import Attributes, column, forest_by_ids, forest_by_positions
from graphrun.ops.ml.scores import TRANSFORMS, classified, feature_rows, label_list, transformed
from graphrun.ops.registry import Trait, op


@dataclass(frozen=True, eq=False)
class TreeModel(ABC):
    """All that a tree op's attributes say."""

    forest: Forest
    post_transform: str

    @abstractmethod
    def outputs(self, scores: Tensor, input_dtype: DType) -> tuple[Tensor, ...]:
        """The op's outputs, from the raw scores that `forest.scores` gives."""

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.outputs(self.forest.scores(feature_rows(x)), x.dtype)


@dataclass(frozen=True, eq=False)
class Ensemble(TreeModel):
    def outputs(self, scores: Tensor, input_dtype: DType) -> tuple[Tensor, ...]:
        return (TRANSFORMS[self.post_transform](scores).astype(input_dtype),)


@dataclass(frozen=True, eq=False)
class Regressor(TreeModel):
    base_values: Tensor

    def outputs(self, scores: Tensor, input_dtype: DType) -> tuple[Tensor, ...]:
        return (transformed(scores + self.base_values, self.post_transform),)


@dataclass(frozen=True, eq=False)
class Classifier(TreeModel):
    """With two labels the forest may have a single target, the score of the second label.

    The two labels' scores then add up to `pair_total`: 1 for probabilities, 0 for margins.
    """

    base_values: Tensor
    labels: Tensor
    pair_total: float | None = None

    def outputs(self, scores: Tensor, input_dtype: DType) -> tuple[Tensor, ...]:
        scores = scores + self.base_values
        if self.pair_total is not None:
            scores = np.hstack([self.pair_total - scores, scores])
        return classified(scores, self.labels, self.post_transform)


def ensemble_model(**attributes: Any) -> TreeModel:
    number = attributes["post_transform"]
    require(0 <= number < len(TRANSFORMS), f"its post_transform is {number}, not 0 to 4")
    return Ensemble(forest_by_positions(attributes), list(TRANSFORMS)[number])


def regressor_model(**attributes: Any) -> TreeModel:
    name = attributes["aggregate_function"]
    aggregate = choose("aggregate_function", name, Aggregate.__members__)
    forest = forest_by_ids(attributes, "target", attributes.get("n_targets"), aggregate)
    return Regressor(forest, attributes["post_transform"], _base_values(attributes, forest.targets))


def classifier_model(**attributes: Any) -> TreeModel:
    labels = label_list(attributes.get("classlabels_int64s"), attributes.get("classlabels_strings"))
    forest = forest_by_ids(attributes, "class", len(labels), Aggregate.SUM)
    base_values, transform = _base_values(attributes, len(labels)), attributes["post_transform"]
    if len(labels) != 2 or len(set(attributes.get("class_ids") or ())) != 1:
        return Classifier(forest, transform, base_values, labels)
    # The spec is silent on this form, but converters write binary classifiers in it.
    forest = replace(forest, leaf_values=forest.leaf_values.sum(1, keepdims=True))
    is_probability = transform in ("NONE", "PROBIT") and (forest.leaf_values >= 0).all()
    return Classifier(forest, transform, base_values[-1:], labels, float(is_probability))


def _base_values(attributes: Attributes, targets: int) -> Tensor:
    values = column(attributes, "base_values", np.float64)
    require(len(values) in (0, 1, targets), f"it has {len(values)} base_values, not {targets}")
    return values if len(values) else np.zeros(1)


# For each op, what makes its model from a bound node's attributes.
TREE_MODELS: dict[str, Callable[..., TreeModel]] = {
    "ai.onnx.ml.TreeEnsemble": ensemble_model,
    "ai.onnx.ml.TreeEnsembleRegressor": regressor_model,
    "ai.onnx.ml.TreeEnsembleClassifier": classifier_model,
}


@op("ai.onnx.ml.TreeEnsemble", since=5)
def tree_ensemble(
    x: Tensor, *, cache: Cache | None = None, **attributes: Any
) -> tuple[Tensor, ...]:
    return once(cache, ensemble_model, **attributes)(x)


@op("ai.onnx.ml.TreeEnsembleRegressor")
def tree_ensemble_regressor(
    x: Tensor, *, cache: Cache | None = None, **attributes: Any
) -> tuple[Tensor, ...]:
    return once(cache, regressor_model, **attributes)(x)


@op("ai.onnx.ml.TreeEnsembleClassifier", Trait.CLASSIFIES)
def tree_ensemble_classifier(
    x: Tensor, *, cache: Cache | None = None, **attributes: Any
) -> tuple[Tensor, ...]:
    return once(cache, classifier_model, **attributes)(x)
