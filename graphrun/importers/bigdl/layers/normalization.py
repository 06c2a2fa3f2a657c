"""Normalization over the batch, the channels or a neighbourhood."""

import sys

import numpy as np

from graphrun.errors import require
from graphrun.importers.bigdl.layers.elementwise import component_mul
from graphrun.importers.bigdl.layers.images import on_images
from graphrun.importers.bigdl.network import Activity, Network, layer, table_layer
from graphrun.importers.converter import rank_of, sizes
from graphrun.importers.source import SourceNode
from graphrun.ir import Tensor
from graphrun.ir.builder import Var


@layer("BatchNormalization", "SpatialBatchNormalization")
def batch_normalization(
    b: Network,
    x: Var,
    *,
    parameters: list[Tensor],
    runningMean: Tensor,
    runningVar: Tensor,
    eps: float,
    affine: bool,
    dataFormat: str = "NCHW",
) -> Var:
    scale, shift = parameters if affine else (np.ones_like(runningVar), np.zeros_like(runningVar))

    def normalized(x: Var) -> Var:
        return b.BatchNormalization(x, scale, shift, runningMean, runningVar, epsilon=eps)

    return on_images(b, x, normalized, dataFormat, axes=0 if rank_of(x) <= 2 else 2)


@layer("LayerNormalization", "InternalLayerNorm")
def layer_normalization(b: Network, x: Var, *, parameters: list[Tensor], eps: float = 1e-6) -> Var:
    return b.LayerNormalization(x, *(weight.ravel() for weight in parameters), epsilon=eps)


@layer("SpatialCrossMapLRN")
def across_channels(
    b: Network, x: Var, *, size: int, alpha: float, beta: float, k: float, format: str = "NCHW"
) -> Var:
    return on_images(b, x, lambda x: b.LRN(x, size=size, alpha=alpha, beta=beta, bias=k), format)


@layer("SpatialWithinChannelLRN")
def within_channel(b: Network, x: Var, *, size: int, alpha: float, beta: float) -> Var:
    def mean(x: Var) -> Var:
        return b.AveragePool(x, kernel_shape=[size] * 2, pads=[size // 2] * 4, count_include_pad=1)

    return x * (on_images(b, x * x, mean) * alpha + 1) ** -beta


@layer("Normalize")
def normalize(b: Network, x: Var, *, p: float, eps: float) -> Var:
    axes = [min(1, rank_of(x) - 1)]
    if p == sys.float_info.max:
        return x / (b.ReduceMax(abs(x), axes) + eps)
    return x / (b.ReduceSum(abs(x) ** p, axes) + eps) ** (1 / p)


@layer("NormalizeScale")
def normalize_scale(b: Network, x: Var, *, parameters: list[Tensor], p: float, eps: float) -> Var:
    return component_mul(b, normalize(b, x, p=p, eps=eps), parameters=parameters)


@layer("SpatialSubtractiveNormalization")
def subtractive(b: Network, x: Var, *, meanestimator: SourceNode) -> Var:
    return x - _local_statistic(b, x, meanestimator, meanestimator)


@layer("SpatialDivisiveNormalization")
def divisive(
    b: Network,
    x: Var,
    *,
    meanestimator: SourceNode,
    stdestimator: SourceNode,
    thresholder: SourceNode,
) -> Var:
    return x / b.forward(thresholder, _local_statistic(b, x, stdestimator, meanestimator))


@layer("SpatialContrastiveNormalization")
def contrastive(b: Network, x: Var, *, normalizer: SourceNode) -> Var:
    return b.forward(normalizer, x)


def _local_statistic(b: Network, x: Var, estimator: SourceNode, mean: SourceNode) -> Var:
    """A statistic of each neighbourhood, over the share of it that lies inside the image."""
    image = sizes(b, x)[-3:]
    share = b.forward(mean, b.Expand(b.constant(1, x.dtype), image))
    return b.Reshape(b.forward(estimator, x), sizes(b, x)) / b.Reshape(share, image)


@table_layer("tf.FusedBatchNorm")
def fused_batch_norm(
    b: Network, x: Var, *operands: Var, epsilon: float, isTraining: bool, dataFormat: str
) -> Activity:
    require(not isTraining, "it is set to take the batch's own statistics, as in training")
    return [
        on_images(b, x, lambda x: b.BatchNormalization(x, *operands, epsilon=epsilon), dataFormat)
    ]
