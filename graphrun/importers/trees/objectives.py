"""Each objective's last step, from the margin to the outputs.

`prediction` is always what the library's `Booster.predict` gives, as [rows, targets].
"""

from typing import TypeAlias

import numpy as np

from graphrun.importers.table import OpTable
from graphrun.ir.builder import Builder, Var

Outputs: TypeAlias = dict[str, Var]

XGBOOST, LIGHTGBM = OpTable("XGBoost"), OpTable("LightGBM")
# XGBoost stores its base score as a prediction, so these two kinds need the inverse of their step.
XGBOOST_LOGISTIC = ("reg:logistic", "binary:logistic")
XGBOOST_EXPONENTIAL = ("count:poisson", "reg:gamma", "reg:tweedie", "survival:cox", "survival:aft")


@XGBOOST("reg:squarederror", "reg:squaredlogerror", "reg:pseudohubererror", "reg:absoluteerror")
@XGBOOST("reg:quantileerror", "binary:logitraw", "rank:pairwise", "rank:ndcg", "rank:map")
@LIGHTGBM("regression", "regression_l1", "huber", "fair", "quantile", "mape")
@LIGHTGBM("lambdarank", "rank_xendcg", "custom")
def regression(b: Builder, margin: Var, *, sqrt: bool = False) -> Outputs:
    return {"prediction": margin * abs(margin) if sqrt else margin}


@XGBOOST(*XGBOOST_EXPONENTIAL)
@LIGHTGBM("poisson", "gamma", "tweedie")
def exponential(b: Builder, margin: Var) -> Outputs:
    return {"prediction": b.Exp(margin)}


@XGBOOST("reg:logistic")
@LIGHTGBM("cross_entropy")
def logistic(b: Builder, margin: Var) -> Outputs:
    return {"prediction": b.Sigmoid(margin)}


@LIGHTGBM("cross_entropy_lambda")
def softplus(b: Builder, margin: Var) -> Outputs:
    return {"prediction": b.Softplus(margin)}


@XGBOOST("binary:logistic")
@LIGHTGBM("binary")
def binary(b: Builder, margin: Var, *, sigmoid: float = 1.0) -> Outputs:
    both = b.Sigmoid(margin * [-sigmoid, sigmoid]) if _has_one_target(margin) else None
    return _yes_or_no(b, margin, b.Sigmoid(margin * sigmoid), both)


@XGBOOST("binary:hinge")
def hinge(b: Builder, margin: Var) -> Outputs:
    yes = (margin > 0).astype(np.float32)
    both = b.Concat(1 - yes, yes, axis=1) if _has_one_target(margin) else None
    return _yes_or_no(b, margin, yes, both)


@XGBOOST("multi:softprob")
@LIGHTGBM("multiclass")
def multiclass(b: Builder, margin: Var) -> Outputs:
    return _one_of_many(b, margin, b.Softmax(margin, axis=1))


@XGBOOST("multi:softmax")
def multiclass_label(b: Builder, margin: Var) -> Outputs:
    outputs = multiclass(b, margin)
    return outputs | {"prediction": b.Unsqueeze(outputs["label"], [1]).astype(np.float32)}


@LIGHTGBM("multiclassova")
def one_against_all(b: Builder, margin: Var, *, sigmoid: float = 1.0) -> Outputs:
    return _one_of_many(b, margin, b.Sigmoid(margin * sigmoid))


def _has_one_target(margin: Var) -> bool:
    return (margin.shape or ())[1:] == (1,)


def _yes_or_no(b: Builder, margin: Var, yes: Var, both: Var | None) -> Outputs:
    """`both` holds the two classes' probabilities. With several targets, each has a label."""
    label = (margin > 0).astype(np.int64)
    if both is None:
        return {"label": label, "probabilities": yes, "prediction": yes}
    return {"label": b.Squeeze(label, [1]), "probabilities": both, "prediction": yes}


def _one_of_many(b: Builder, margin: Var, probabilities: Var) -> Outputs:
    # Margins still differ where their probabilities have both rounded to 1.
    label = b.ArgMax(margin, axis=1, keepdims=0)
    return {"label": label, "probabilities": probabilities, "prediction": probabilities}
