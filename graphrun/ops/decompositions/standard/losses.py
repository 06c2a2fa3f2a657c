"""Classification losses, from simpler ops."""

from typing import Any

import numpy as np

from graphrun.ir.builder import Builder, Var
from graphrun.ops import losses
from graphrun.ops.portable import filled


@losses.negative_log_likelihood_loss.lowering
def negative_log_likelihood_loss(
    b: Builder,
    x: Var,
    target: Var,
    weight: Var | None = None,
    *,
    reduction: str,
    ignore_index: int | None = None,
) -> Var:
    def counted(values: Var) -> Var:
        if ignore_index is None:
            return values
        return b.Where(b.Equal(target.astype(np.int64), ignore_index), 0, values)

    classes = counted(target)
    picked = b.Squeeze(b.GatherElements(x, b.Unsqueeze(classes, [1]), axis=1), [1])
    weights = counted(filled(b, picked, 1) if weight is None else b.Gather(weight, classes))
    each = -counted(picked) * weights
    if reduction == "none":
        return each
    total = b.ReduceSum(each, keepdims=0)
    return total if reduction == "sum" else total / b.ReduceSum(weights, keepdims=0)


@losses.softmax_cross_entropy_loss.lowering
def softmax_cross_entropy_loss(b: Builder, x: Var, *rest: Any, **attributes: Any) -> list[Var]:
    log_probabilities = b.LogSoftmax(x, axis=1)
    loss = negative_log_likelihood_loss(b, log_probabilities, *rest, **attributes)
    return [loss, log_probabilities]
