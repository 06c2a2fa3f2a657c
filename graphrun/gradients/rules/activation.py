"""Activations and softmax. Those not here get their gradient from ONNX's function body."""

import math

from graphrun.gradients.registry import Gradients, rule
from graphrun.ir.builder import Builder, Var


@rule("Relu")
def relu(b: Builder, g: Var, y: Var, x: Var) -> Var:
    """It reads `y`, so that an engine that fuses Relu with the op before need not keep `x`."""
    return b.Where(y > 0, g, 0)


@rule("LeakyRelu")
def leaky_relu(b: Builder, g: Var, y: Var, x: Var, *, alpha: float) -> Var:
    return b.Where(x > 0, g, g * alpha)


@rule("PRelu", broadcasts=True)
def prelu(b: Builder, g: Var, y: Var, x: Var, slope: Var) -> Gradients:
    return b.Where(x > 0, g, g * slope), b.Where(x > 0, 0, g * x)


@rule("ThresholdedRelu")
def thresholded_relu(b: Builder, g: Var, y: Var, x: Var, *, alpha: float) -> Var:
    return b.Where(x > alpha, g, 0)


@rule("Elu", "Selu")
def elu(b: Builder, g: Var, y: Var, x: Var, *, alpha: float, gamma: float = 1) -> Var:
    return g * b.Where(x > 0, gamma, y + gamma * alpha)


@rule("Celu")
def celu(b: Builder, g: Var, y: Var, x: Var, *, alpha: float) -> Var:
    return b.Where(x > 0, g, g * (y / alpha + 1))


@rule("Sigmoid")
def sigmoid(b: Builder, g: Var, y: Var, x: Var) -> Var:
    return g * y * (1 - y)


@rule("HardSigmoid")
def hard_sigmoid(b: Builder, g: Var, y: Var, x: Var, *, alpha: float, beta: float) -> Var:
    return b.Where((y > 0) & (y < 1), g * alpha, 0)


@rule("Softplus")
def softplus(b: Builder, g: Var, y: Var, x: Var) -> Var:
    return g * b.Sigmoid(x)


@rule("Softsign")
def softsign(b: Builder, g: Var, y: Var, x: Var) -> Var:
    return g / (1 + abs(x)) ** 2


@rule("Shrink")
def shrink(b: Builder, g: Var, y: Var, x: Var, *, bias: float, lambd: float) -> Var:
    return b.Where(abs(x) > lambd, g, 0)


@rule("Clip", broadcasts=True)
def clip(b: Builder, g: Var, y: Var, x: Var, low: Var | None, high: Var | None) -> Gradients:
    """At a bound, `x` gets the gradient. Where the bounds cross, `high` wins."""
    passed = b.Equal(y, x)
    rest, capped = b.Where(passed, 0, g), b.Equal(y, math.inf if high is None else high)
    return b.Where(passed, g, 0), b.Where(capped, 0, rest), b.Where(capped, rest, 0)


@rule("Softmax")
def softmax(b: Builder, g: Var, y: Var, x: Var, *, axis: int) -> Var:
    """A row that is wholly masked out is NaN, which attention then replaces by zeros."""
    y = b.Where(b.IsNaN(y), 0, y)
    return y * (g - b.ReduceSum(g * y, [axis]))


@rule("LogSoftmax")
def log_softmax(b: Builder, g: Var, y: Var, x: Var, *, axis: int) -> Var:
    return g - b.Exp(y) * b.ReduceSum(g, [axis])
