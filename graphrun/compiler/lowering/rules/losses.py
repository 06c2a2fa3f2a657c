"""Classification losses."""

import operator

from graphrun.compiler.lowering.arrays import Array, apply, constant
from graphrun.compiler.lowering.indexed import check_range
from graphrun.compiler.lowering.launches import needs
from graphrun.compiler.lowering.rules.indexing import gather, gather_elements
from graphrun.compiler.lowering.rules.normalization import softmax_along
from graphrun.compiler.lowering.rules.reductions import SUM, reduced
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.kernels import formulas
from graphrun.kernels.language import BOOL, INT, where


@rule("NegativeLogLikelihoodLoss")
def negative_log_likelihood_loss(
    x: Array,
    target: Array,
    weight: Array | None = None,
    *,
    reduction: str,
    ignore_index: int | None,
) -> Array:
    needs(x.ndim >= 2 and target.shape == x.shape[:1] + x.shape[2:])
    needs((weight is None or weight.shape == x.shape[1:2]) and reduction in ("none", "sum", "mean"))
    classes, ignored, zero = target.astype(INT), constant(False), constant(0, x.dtype)
    if ignore_index is not None:
        ignored = apply(formulas.equal, classes, constant(ignore_index, INT), dtype=BOOL)
        classes = apply(where, ignored, constant(0, INT), classes, dtype=INT)
    cause = "its target holds {}, outside the range [0, {})"
    check_range(classes, 0, x.shape[1], x.shape[1], cause)
    chosen = gather_elements(x, classes[:, None], axis=1)[:, 0]
    weights = constant(1, x.dtype) if weight is None else gather(weight, classes, axis=0)
    losses = apply(formulas.weighted_loss, chosen, weights, ignored)
    if reduction == "none":
        return losses
    total = reduced(SUM, range(losses.ndim), losses).reshape(())
    if reduction == "sum":
        return total
    counted = SUM._replace(each=where, dtype=x.dtype)
    count = reduced(counted, range(losses.ndim), ignored.broadcast_to(losses.shape), zero, weights)
    return apply(operator.truediv, total, count.reshape(()))


@rule("SoftmaxCrossEntropyLoss", outputs=2)
def softmax_cross_entropy_loss(
    x: Array,
    labels: Array,
    weights: Array | None = None,
    *,
    reduction: str,
    ignore_index: int | None,
) -> tuple[Array, Array]:
    logs = softmax_along(x, 1, is_log=True)
    loss = negative_log_likelihood_loss(
        logs, labels, weights, reduction=reduction, ignore_index=ignore_index
    )
    return loss, logs
