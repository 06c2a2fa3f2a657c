"""Loss functions. A `reduction` is 0 for none, 1 for the mean and 2 for the sum."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from graphrun.importers.converter import rank_of
from graphrun.importers.pytorch.ops import common as c
from graphrun.importers.pytorch.ops.activations import log_sigmoid
from graphrun.importers.pytorch.ops.arithmetic import xlogy
from graphrun.importers.pytorch.ops.matrices import pairwise_distance
from graphrun.importers.pytorch.ops.table import (
    Precise,
    aten,
)
from graphrun.importers.slicing import int64
from graphrun.ir.builder import Builder, Var


def _reduced(b: Builder, losses: Var, reduction: int, weight: Var | None = None) -> Var:
    losses = losses if weight is None else losses * weight
    axes = range(rank_of(losses) * bool(reduction))
    return c.mean(b, losses, axes) if reduction == 1 else c.total(b, losses, axes)


@aten("l1_loss")
def l1_loss(b: Builder, x: Precise, target: Precise, reduction: int = 1) -> Var:
    return _reduced(b, abs(x - target), reduction)


@aten("mse_loss")
def mse_loss(b: Builder, x: Precise, target: Precise, reduction: int = 1) -> Var:
    return _reduced(b, (x - target) ** 2, reduction)


@aten("smooth_l1_loss")
def smooth_l1_loss(
    b: Builder, x: Precise, target: Precise, reduction: int = 1, beta: float = 1.0
) -> Var:
    gap = abs(x - target)
    return _reduced(b, b.Where(gap < beta, 0.5 * gap * gap / beta, gap - beta / 2), reduction)


@aten("huber_loss")
def huber_loss(
    b: Builder, x: Precise, target: Precise, reduction: int = 1, delta: float = 1.0
) -> Var:
    return smooth_l1_loss(b, x, target, reduction, delta) * delta


@aten("soft_margin_loss")
def soft_margin_loss(b: Builder, x: Precise, target: Precise, reduction: int = 1) -> Var:
    return _reduced(b, b.Softplus(-x * target), reduction)


@aten("binary_cross_entropy")
def binary_cross_entropy(
    b: Builder, x: Precise, target: Precise, weight: Precise | None = None, reduction: int = 1
) -> Var:
    losses = (target - 1) * b.Max(b.Log(1 - x), -100) - target * b.Max(b.Log(x), -100)
    return _reduced(b, losses, reduction, weight)


@aten("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    b: Builder,
    x: Precise,
    target: Precise,
    weight: Precise | None = None,
    pos_weight: Precise | None = None,
    reduction: int = 1,
) -> Var:
    logs = log_sigmoid(b, x)
    logs = logs if pos_weight is None else logs * ((pos_weight - 1) * target + 1)
    return _reduced(b, (1 - target) * x - logs, reduction, weight)


@aten("kl_div")
def kl_div(
    b: Builder, x: Precise, target: Precise, reduction: int = 1, log_target: bool = False
) -> Var:
    losses = b.Exp(target) * (target - x) if log_target else xlogy(b, target, target) - target * x
    return _reduced(b, losses, reduction)


@aten("poisson_nll_loss")
def poisson_nll_loss(
    b: Builder, x: Precise, target: Precise, log_input: bool, full: bool, eps: float, reduction: int
) -> Var:
    losses = b.Exp(x) - target * x if log_input else x - target * b.Log(x + eps)
    stirling = target * b.Log(target) - target + 0.5 * b.Log(2 * math.pi * target)
    return _reduced(b, losses + b.Where(target <= 1, 0, stirling) if full else losses, reduction)


@aten("hinge_embedding_loss")
def hinge_embedding_loss(
    b: Builder, x: Precise, target: Precise, margin: float = 1.0, reduction: int = 1
) -> Var:
    apart = b.Where(b.Equal(target, 1), 0, b.Relu(margin - x))
    return _reduced(b, apart + b.Where(b.Equal(target, -1), 0, x), reduction)


@aten("margin_ranking_loss")
def margin_ranking_loss(
    b: Builder,
    x: Precise,
    input2: Precise,
    target: Precise,
    margin: float = 0.0,
    reduction: int = 1,
) -> Var:
    return _reduced(b, b.Relu(margin - target * (x - input2)), reduction)


@aten("cosine_embedding_loss")
def cosine_embedding_loss(
    b: Builder,
    x: Precise,
    input2: Precise,
    target: Precise,
    margin: float = 0.0,
    reduction: int = 1,
) -> Var:
    first, second = (c.total(b, y * y, [-1]) + 1e-12 for y in (x, input2))
    cosine = c.total(b, x * input2, [-1]) / b.Sqrt(first * second)
    apart = b.Where(b.Equal(target, -1), b.Relu(cosine - margin), 0)
    return _reduced(b, b.Where(b.Equal(target, 1), 1 - cosine, apart), reduction)


@aten("triplet_margin_loss")
def triplet_margin_loss(
    b: Builder,
    anchor: Precise,
    positive: Precise,
    negative: Precise,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: int = 1,
) -> Var:
    distance = partial(pairwise_distance, b, p=p, eps=eps)
    far = distance(anchor, negative)
    far = b.Min(far, distance(positive, negative)) if swap else far
    return _reduced(b, b.Relu(margin + distance(anchor, positive) - far), reduction)


@aten("multi_margin_loss")
def multi_margin_loss(
    b: Builder,
    x: Precise,
    target: Var,
    p: float = 1,
    margin: float = 1,
    weight: Precise | None = None,
    reduction: int = 1,
) -> Var:
    x, labels = c.unsqueeze(b, x, range(2 - rank_of(x))), b.Reshape(target, [-1, 1])
    gaps = b.Relu(margin - b.GatherElements(x, labels, axis=1) + x) ** p
    losses = c.mean(b, b.Where(b.Equal(c.positions(b, x, 1), labels), 0, gaps), [1])
    weights = None if weight is None else b.Gather(c.flat(b, weight), c.flat(b, target))
    return _reduced(b, losses, reduction, weights)


def _class_losses(
    b: Builder, logs: Var, target: Var, weight: Var | None, ignore_index: Any
) -> tuple[Var, Var, Var]:
    """Each sample's weighted loss, its weight, and whether it counts."""
    axis, counts = min(1, rank_of(logs) - 1), ~b.Equal(int64(target), ignore_index)
    labels = b.Where(counts, int64(target), 0)
    labels = labels if axis else c.reshape(b, labels, [])
    picked = b.Squeeze(b.GatherElements(logs, b.Unsqueeze(labels, [axis]), axis=axis), [axis])
    weights = counts.astype(c.dtype_of(logs))
    weights = weights if weight is None else weights * b.Gather(weight, labels)
    return b.Where(counts, -picked * weights, 0), weights, counts


def _weighted(b: Builder, losses: Var, weights: Var, reduction: int) -> Var:
    total = _reduced(b, losses, reduction and 2)
    return total / _reduced(b, weights, 2) if reduction == 1 else total


@aten("nll_loss nll_loss2d nll_loss_nd")
def nll_loss(
    b: Builder,
    x: Precise,
    target: Var,
    weight: Precise | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
) -> Var:
    return _weighted(b, *_class_losses(b, x, target, weight, ignore_index)[:2], reduction)


@aten("cross_entropy_loss")
def cross_entropy_loss(
    b: Builder,
    x: Precise,
    target: Var,
    weight: Precise | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Var:
    axis = min(1, rank_of(x) - 1)
    logs = b.LogSoftmax(x, axis=axis)
    weighted = logs if weight is None else logs * c.along(b, weight, axis, rank_of(x))
    if c.is_float(target):
        losses = -c.total(b, weighted * target.astype(c.dtype_of(x)), [axis])
    else:
        losses, weights, counts = _class_losses(b, logs, target, weight, ignore_index)
    if label_smoothing:
        even = -c.mean(b, weighted, [axis])
        even = even if c.is_float(target) else b.Where(counts, even, 0)
        losses = losses * (1 - label_smoothing) + even * label_smoothing
    if c.is_float(target):
        return _reduced(b, losses, reduction)
    return _weighted(b, losses, weights, reduction)
