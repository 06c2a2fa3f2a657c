"""Activations: by name, as layers, and as ops."""

from collections.abc import Callable
from typing import Any

from graphrun.errors import require
from graphrun.importers.converter import Converter, rank_of
from graphrun.importers.keras.config import EXPORT_INSTEAD
from graphrun.importers.keras.layers.masks import mask_of
from graphrun.importers.keras.layers.table import Axis, Floats, Weights, layer, positive_axes
from graphrun.importers.source import SourceNode
from graphrun.ir.builder import Builder, Var

# What Keras puts in place of a masked score.
MASKED_SCORE = -1e9


def _glu(b: Builder, x: Var) -> Var:
    value, gate = b.Split(x, axis=-1, num_outputs=2, outputs=2)
    return value * b.Sigmoid(gate)


_IN_KERAS_2: dict[str, Callable[[Builder, Var], Var]] = {
    "linear": lambda b, x: x,
    "elu": lambda b, x: b.Elu(x),
    "exponential": lambda b, x: b.Exp(x),
    "gelu": lambda b, x: b.Gelu(x),
    "hard_sigmoid": lambda b, x: b.HardSigmoid(x, alpha=0.2, beta=0.5),
    "leaky_relu": lambda b, x: b.LeakyRelu(x, alpha=0.2),
    "log_softmax": lambda b, x: b.LogSoftmax(x),
    "mish": lambda b, x: b.Mish(x),
    "relu": lambda b, x: b.Relu(x),
    "relu6": lambda b, x: b.Clip(x, 0, 6),
    "selu": lambda b, x: b.Selu(x),
    "sigmoid": lambda b, x: b.Sigmoid(x),
    "silu": lambda b, x: x * b.Sigmoid(x),
    "softmax": lambda b, x: b.Softmax(x),
    "softplus": lambda b, x: b.Softplus(x),
    "softsign": lambda b, x: b.Softsign(x),
    "tanh": lambda b, x: b.Tanh(x),
}
IN_KERAS_3 = _IN_KERAS_2 | {
    "celu": lambda b, x: b.Elu(x),
    "glu": _glu,
    "hard_shrink": lambda b, x: b.Shrink(x, lambd=0.5),
    "hard_sigmoid": lambda b, x: b.HardSigmoid(x, alpha=1 / 6, beta=0.5),
    "hard_silu": lambda b, x: b.HardSwish(x),
    "hard_tanh": lambda b, x: b.Clip(x, -1, 1),
    "log_sigmoid": lambda b, x: -b.Softplus(-x),
    "soft_shrink": lambda b, x: b.Shrink(x, lambd=0.5, bias=0.5),
    "sparse_plus": lambda b, x: b.Where(x < 1, (y := b.Relu(x + 1)) * y / 4, x),
    "sparse_sigmoid": lambda b, x: b.HardSigmoid(x, alpha=0.5, beta=0.5),
    "squareplus": lambda b, x: (x + b.Sqrt(x * x + 4)) / 2,
    "tanh_shrink": lambda b, x: x - b.Tanh(x),
}
_SYNONYMS = {"swish": "silu", "hard_swish": "hard_silu", "None": "linear"}


def activate(b: Converter, x: Var, activation: Any, version: int) -> Var:
    """Apply a layer's `activation`, which is a name or another layer."""
    if isinstance(activation, SourceNode):
        return b.apply(activation, x)
    known = IN_KERAS_3 if version == 3 else _IN_KERAS_2
    name = _SYNONYMS.get(str(activation), str(activation).removesuffix("_v2"))
    require(name in known, f"its activation {activation!r} is not supported. {EXPORT_INSTEAD}")
    return known[name](b, x)


@layer("Activation")
@layer.keeps_mask
def activation_layer(b: Converter, inputs: Var, *, activation: Any, version: int) -> Var:
    return activate(b, inputs, activation, version)


@layer("ReLU")
@layer.keeps_mask
def relu(
    b: Builder,
    inputs: Floats,
    *,
    max_value: float | None,
    negative_slope: float = 0.0,
    threshold: float = 0.0,
) -> Var:
    if negative_slope and max_value is None and not threshold:
        return b.LeakyRelu(inputs, alpha=negative_slope)
    y = b.Where(inputs > threshold, inputs, 0) if threshold else inputs
    if max_value is not None:
        y = b.Clip(y, 0, max_value)
    elif not threshold:
        y = b.Relu(y)
    return y - negative_slope * b.Relu(threshold - inputs) if negative_slope else y


@layer("LeakyReLU")
@layer.keeps_mask
def leaky_relu(
    b: Builder, inputs: Floats, *, alpha: float = 0.3, negative_slope: float | None = None
) -> Var:
    return b.LeakyRelu(inputs, alpha=alpha if negative_slope is None else negative_slope)


@layer("ELU")
@layer.keeps_mask
def elu(b: Builder, inputs: Floats, *, alpha: float = 1.0) -> Var:
    return b.Elu(inputs, alpha=alpha)


@layer("ThresholdedReLU")
@layer.keeps_mask
def thresholded_relu(b: Builder, inputs: Floats, *, theta: float) -> Var:
    return b.ThresholdedRelu(inputs, alpha=theta)


@layer("PReLU")
@layer.keeps_mask
def prelu(b: Builder, inputs: Floats, *, shared_axes: Any = None, weights: Weights) -> Var:
    """The slopes already have size 1 along the `shared_axes`."""
    return b.PRelu(inputs, weights["alpha"])


@layer("Softmax")
@layer.keeps_mask
def softmax_layer(b: Builder, inputs: Floats, *, axis: Axis | list[Axis], version: int) -> Var:
    return softmax(b, inputs, axis, mask_of(inputs), clears=version == 3)


def softmax(
    b: Builder, x: Var, axis: int | list[int], mask: Var | None = None, clears: bool = False
) -> Var:
    """A softmax over one axis or several. If it `clears`, a fully masked row is 0, not uniform."""
    axes = positive_axes(axis, rank_of(x))
    if mask is not None:
        x = b.Where(mask, x, MASKED_SCORE)
    if len(axes) == 1:
        y = b.Softmax(x, axis=axes[0])
    else:
        powers = b.Exp(x - b.ReduceMax(x, axes))
        y = powers / b.ReduceSum(powers, axes)
    return b.Where(mask, y, 0) if mask is not None and clears else y
