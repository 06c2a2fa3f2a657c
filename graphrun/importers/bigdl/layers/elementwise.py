"""Activations, and other layers that keep their input's shape."""

from collections.abc import Callable

from graphrun.errors import require
from graphrun.importers.bigdl.network import TABLE, Activity, Network, element_count, layer
from graphrun.importers.converter import rank_of
from graphrun.importers.source import SourceNode
from graphrun.ir import Tensor
from graphrun.ir.builder import Var

_RENAMED = {
    **{name: name for name in ("Abs", "Exp", "Log", "Sqrt", "Tanh", "Sigmoid", "HardSigmoid")},
    **{f"ops.{name}": name for name in ("Ceil", "Floor", "Sign", "Exp", "Erf")},
    "ReLU": "Relu",
    "Negative": "Neg",
    "SoftSign": "Softsign",
    "InternalERF": "Erf",
    "ops.Rint": "Round",
    "ops.Inv": "Reciprocal",
    "ops.IsNan": "IsNaN",
    "ops.IsInf": "IsInf",
    "ops.LogicalNot": "Not",
}
_FORMULAS: dict[str, Callable[[Network, Var], Var]] = {
    "Square": lambda b, x: x * x,
    "ReLU6": lambda b, x: b.Clip(x, 0, 6),
    "TanhShrink": lambda b, x: x - b.Tanh(x),
    "LogSigmoid": lambda b, x: -b.Softplus(-x),
    "ops.Round": lambda b, x: b.Floor(x + 0.5),
    "ops.Expm1": lambda b, x: b.Exp(x) - 1,
    "ops.Erfc": lambda b, x: 1 - b.Erf(x),
    "ops.IsFinite": lambda b, x: ~b.IsInf(x),  # To BigDL, NaN is finite.
    "tf.Log1p": lambda b, x: b.Log(x + 1),
}


@layer(*_RENAMED)
def renamed(b: Network, x: Var, *, node: SourceNode) -> Var:
    return b.emit(_RENAMED[node.op], x)


@layer(*_FORMULAS)
def formula(b: Network, x: Var, *, node: SourceNode) -> Var:
    return _FORMULAS[node.op](b, x)


@TABLE(
    *("Identity", "Input", "Contiguous", "Echo", "GradientReversal", "GaussianDropout"),
    *("GaussianNoise", "L1Penalty", "ActivityRegularization", "NegativeEntropyPenalty"),
)
def identity(b: Network, x: Activity) -> Activity:
    return x


@layer("Dropout")
def dropout(b: Network, x: Var, *, initP: float, scale: bool) -> Var:
    return x if scale else x * (1 - initP)


@layer("SpatialDropout1D", "SpatialDropout2D", "SpatialDropout3D")
def spatial_dropout(b: Network, x: Var, *, initP: float) -> Var:
    return x * (1 - initP)


@layer("ELU")
def elu(b: Network, x: Var, *, alpha: float) -> Var:
    return b.Elu(x, alpha=alpha)


@layer("LeakyReLU")
def leaky_relu(b: Network, x: Var, *, negval: float) -> Var:
    return b.LeakyRelu(x, alpha=negval)


@layer("RReLU")
def randomized_relu(b: Network, x: Var, *, lower: float, upper: float) -> Var:
    return b.LeakyRelu(x, alpha=(lower + upper) / 2)


@layer("PReLU")
def parametric_relu(b: Network, x: Var, *, parameters: list[Tensor]) -> Var:
    return b.PRelu(x, parameters[0].reshape((-1, 1, 1) if rank_of(x) > 2 else -1))


@layer("SReLU")
def s_shaped_relu(b: Network, x: Var, *, parameters: list[Tensor]) -> Var:
    left, left_slope, right, right_slope = parameters
    right = abs(right) + left
    inside = b.Where(x <= left, (x - left) * left_slope + left, x)
    return b.Where(x >= right, (x - right) * right_slope + right, inside)


@layer("SoftPlus")
def softplus(b: Network, x: Var, *, beta: float) -> Var:
    return b.Softplus(x) if beta == 1 else b.Softplus(x * beta) / beta


@layer("HardShrink", "SoftShrink")
def shrink(b: Network, x: Var, *, node: SourceNode) -> Var:
    bound = node.attributes["lambda"]
    return b.Shrink(x, lambd=bound, bias=bound if node.op == "SoftShrink" else 0.0)


@layer("HardTanh")
def hard_tanh(b: Network, x: Var, *, minValue: float, maxValue: float) -> Var:
    return b.Clip(x, minValue, maxValue)


@layer("Clamp")
def clamp(b: Network, x: Var, *, minV: int, maxV: int) -> Var:
    return b.Clip(x, minV, maxV)


@layer("Threshold")
def threshold(b: Network, x: Var, *, th: float, v: float) -> Var:
    return b.Where(x <= th, v, x)


@layer("BinaryThreshold")
def binary_threshold(b: Network, x: Var, *, th: float) -> Var:
    return b.CastLike(x > th, x)


@layer("Power")
def power(b: Network, x: Var, *, power: float, scale: float, shift: float) -> Var:
    x = x if scale == 1 else x * scale
    x = x + shift if shift else x
    return x if power == 1 else x**power


@layer("AddConstant")
def add_constant(b: Network, x: Var, *, constant_scalar: float) -> Var:
    return x + constant_scalar


@layer("MulConstant")
def mul_constant(b: Network, x: Var, *, constant: float) -> Var:
    return x * constant


@layer("Mul")
def mul(b: Network, x: Var, *, parameters: list[Tensor]) -> Var:
    return x * parameters[0].reshape(())


@layer("Add")
def add(b: Network, x: Var, *, parameters: list[Tensor]) -> Var:
    return x + (parameters[0] if rank_of(x) < 3 else b.Reshape(parameters[0], b.Shape(x, start=1)))


@layer("CMul")
def component_mul(b: Network, x: Var, *, parameters: list[Tensor]) -> Var:
    return x * _aligned(parameters[0], x, skips_batch=True)


@layer("CAdd")
def component_add(b: Network, x: Var, *, parameters: list[Tensor]) -> Var:
    bias = parameters[0]
    is_along_later_axis = 1 < bias.size in bias.shape[1:]
    return x + _aligned(bias, x, skips_batch=not is_along_later_axis)


@layer("Scale")
def scale(b: Network, x: Var, *, parameters: list[Tensor]) -> Var:
    scaled = component_mul(b, x, parameters=parameters[:1])
    return component_add(b, scaled, parameters=parameters[1:])


def _aligned(weight: Tensor, x: Var, skips_batch: bool) -> Tensor:
    """Reshape a weight to line up with the input's first axes, as in BigDL, not its last."""
    rank, shape = rank_of(x), x.shape or ()
    if element_count(shape) == weight.size:
        return weight.reshape([size for size in shape if isinstance(size, int)])
    if weight.ndim > rank:
        require(weight.size in shape, f"its weight of shape {list(weight.shape)} fits no axis")
        return weight.reshape(-1, *(1,) * (rank - 1 - shape.index(weight.size)))
    leading = weight[None] if skips_batch and weight.ndim < rank else weight
    return leading.reshape(leading.shape + (1,) * (rank - leading.ndim))


@layer("Masking")
def masking(b: Network, x: Var, *, maskValue: float) -> Var:
    differs = b.ReduceMax(abs(x - maskValue), list(range(2, rank_of(x))), noop_with_empty_axes=1)
    return b.Where(b.Equal(differs, 0), 0, x)


@layer("SoftMax")
def softmax(b: Network, x: Var, *, isOld: bool, pos: int = 1) -> Var:
    return b.Softmax(x, axis=_channel_axis(x, pos) if isOld else -1)


@layer("SoftMin")
def softmin(b: Network, x: Var) -> Var:
    return b.Softmax(-x, axis=_channel_axis(x, 1))


def _channel_axis(x: Var, first: int) -> int:
    """Find the channel axis. An even number of axes from `first` on starts with a batch."""
    return first - 1 + (rank_of(x) - first) % 2


@layer("LogSoftMax")
def log_softmax(b: Network, x: Var) -> Var:
    return b.LogSoftmax(x, axis=-1)
