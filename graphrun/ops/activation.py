"""Activation functions. Most avoid `np.where`, which is slow on data of mixed sign."""

import math

import ml_dtypes
import numpy as np

from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.ops.binary import aligned
from graphrun.ops.common import choose, scalar
from graphrun.ops.error_function import normal_cdf
from graphrun.ops.registry import Trait, op


@op("Relu", Trait.ELEMENTWISE, Trait.EXACT, widen=True)
def relu(x: Tensor) -> Tensor:
    return x.clip(0, np.inf) if x.dtype.kind == "f" else np.maximum(x, 0)


def _negative_part(x: Tensor) -> Tensor:
    return x.clip(-np.inf, 0)


@op("LeakyRelu", Trait.ELEMENTWISE, widen=True)
def leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return prelu(x, np.array(alpha, x.dtype))


@op("PRelu", Trait.ELEMENTWISE, Trait.KEEPS_SHAPE, since=7, widen=True)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    slope = aligned(slope, x)
    if x.dtype.kind == "f" and np.isfinite(slope).all():
        return relu(x) + _negative_part(x) * slope
    return np.where(x < 0, x * slope, x)


@op("PRelu", widen=True)
def prelu_by_channel(x: Tensor, slope: Tensor) -> Tensor:
    """Before opset 7, a vector holds one slope for each channel."""
    by_channel = slope.ndim == 1 and x.shape[1:2] == slope.shape
    return prelu(x, aligned(slope, x, axis=1) if by_channel else slope)


@op("ThresholdedRelu", Trait.ELEMENTWISE, Trait.EXACT, widen=True)  # On trial before opset 10.
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return np.where(x > alpha, x, 0)


@op("Elu", Trait.ELEMENTWISE, widen=True)
def elu(x: Tensor, *, alpha: float) -> Tensor:
    return relu(x) + alpha * np.expm1(_negative_part(x))


@op("Selu", Trait.ELEMENTWISE, widen=True)
def selu(x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return gamma * elu(x, alpha=alpha)


@op("Celu", Trait.ELEMENTWISE, since=12, widen=True)
def celu(x: Tensor, *, alpha: float) -> Tensor:
    require(alpha != 0, "its alpha cannot be 0")
    return relu(x) + alpha * np.expm1(_negative_part(x) / alpha)


@op("Sigmoid", Trait.ELEMENTWISE, widen=True)
def sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + np.exp(-x))


@op("HardSigmoid", Trait.ELEMENTWISE, widen=True)
def hard_sigmoid(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return (alpha * x + beta).clip(0, 1)


@op("HardSwish", Trait.ELEMENTWISE, since=14, widen=True)
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6, beta=0.5)


@op("Swish", Trait.ELEMENTWISE, since=24, widen=True)
def swish(x: Tensor, *, alpha: float) -> Tensor:
    return x / (1 + np.exp(-alpha * x))


@op("Softplus", Trait.ELEMENTWISE, widen=True)
def softplus(x: Tensor) -> Tensor:
    return relu(x) + np.log1p(np.exp(-np.abs(x)))


@op("Softsign", Trait.ELEMENTWISE, widen=True)
def softsign(x: Tensor) -> Tensor:
    return x / (1 + np.abs(x))


@op("Mish", Trait.ELEMENTWISE, since=18, widen=True)
def mish(x: Tensor) -> Tensor:
    return x * np.tanh(softplus(x))


@op("Gelu", Trait.ELEMENTWISE, since=20, widen=True)
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return x * choose("approximate", approximate, {"none": normal_cdf, "tanh": _tanh_cdf})(x)


def _tanh_cdf(x: Tensor) -> Tensor:
    """GELU's (1 + tanh(u)) / 2, as sigmoid(2u), which keeps its digits for negative u."""
    return sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))


@op("SwiGLU", Trait.ELEMENTWISE, since=28, widen=True)
def swiglu(gate: Tensor, value: Tensor, *, alpha: float) -> Tensor:
    return _gated(swish(gate, alpha=alpha), value)


@op("GeGLU", Trait.ELEMENTWISE, since=29, widen=True)
def geglu(gate: Tensor, value: Tensor, *, approximate: str) -> Tensor:
    return _gated(gelu(gate, approximate=approximate), value)


def _gated(gate: Tensor, value: Tensor) -> Tensor:
    require(gate.shape == value.shape, "its inputs must have the same shape")
    return gate * value


@op("Shrink", Trait.ELEMENTWISE, since=9, widen=True)
def shrink(x: Tensor, *, bias: float, lambd: float) -> Tensor:
    if x.dtype.kind == "f":
        return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0))
    bound = math.floor(lambd)
    return np.where(x < -bound, _plus(x, bias), np.where(x > bound, _plus(x, -bias), 0))


def _plus(x: Tensor, amount: float) -> Tensor:
    """Integers plus a float, exactly, and then rounded toward zero."""
    whole = math.floor(amount)
    floored = x + np.array(whole).astype(x.dtype)
    return floored + ((x < -whole) & (whole != amount))


@op("Clip", Trait.ELEMENTWISE, Trait.KEEPS_SHAPE, Trait.EXACT, since=11)
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    """A bound that is left out is the dtype's last finite value, so infinities are clipped."""
    info = np.iinfo(x.dtype) if x.dtype.kind in "iu" else ml_dtypes.finfo(x.dtype)
    lowest = info.min if low is None else scalar("min", low)
    highest = info.max if high is None else scalar("max", high)
    return x.clip(x.dtype.type(lowest), x.dtype.type(highest)).astype(x.dtype, copy=False)


@op("Clip", widen=True)
def clip_by_attributes(x: Tensor, *, min: float = -math.inf, max: float = math.inf) -> Tensor:
    return x.clip(min, max)
