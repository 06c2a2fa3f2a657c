"""Products and convolutions fused with what follows them, and the kinds of GELU."""

from collections.abc import Callable, Sequence

import numpy as np

from graphrun.errors import listing, require
from graphrun.ir import Tensor
from graphrun.ops import activation as standard
from graphrun.ops.common import choose
from graphrun.ops.convolution import conv
from graphrun.ops.linalg import gemm, matmul
from graphrun.ops.microsoft.typed import Real, microsoft_op
from graphrun.ops.operands import check_broadcasts, check_rank, check_shape
from graphrun.ops.registry import Trait

# Each activation, and the names of its parameters in order.
ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "": (np.asarray, ()),
    "Clip": (standard.clip_by_attributes, ("min", "max")),
    "Elu": (standard.elu, ("alpha",)),
    "HardSigmoid": (standard.hard_sigmoid, ("alpha", "beta")),
    "HardSwish": (standard.hard_swish, ()),
    "LeakyRelu": (standard.leaky_relu, ("alpha",)),
    "Relu": (standard.relu, ()),
    "Selu": (standard.selu, ("alpha", "gamma")),
    "Sigmoid": (standard.sigmoid, ()),
    "Softplus": (standard.softplus, ()),
    "Softsign": (standard.softsign, ()),
    "Tanh": (np.tanh, ()),
    "ThresholdedRelu": (standard.thresholded_relu, ("alpha",)),
}


def conv_activation(activation: str, values: Sequence[float]) -> dict[str, float]:
    """The parameters of FusedConv's activation, by name."""
    _, names = choose("activation", activation, ACTIVATIONS)
    require(len(values) == len(names), f"it needs {len(names)} activation_params")
    return dict(zip(names, values, strict=True))


def gemm_activation(activation: str, **given: float | None) -> dict[str, float]:
    """The parameters of FusedGemm's activation, by name."""
    _, names = choose("activation", activation, ACTIVATIONS)
    parameters = {name: value for name, value in given.items() if value is not None}
    needed = listing(f"activation_{name}" for name in names)
    require(set(parameters) == set(names), f"the attributes for its activation must be {needed}")
    return parameters


@microsoft_op("FusedConv")
def fused_conv(
    x: Real,
    w: Real,
    bias: Real | None = None,
    addend: Real | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Real:
    parameters = conv_activation(activation, activation_params)
    window = {"dilations": dilations, "kernel_shape": kernel_shape, "strides": strides}
    y = conv(x, w, bias, group=group, auto_pad=auto_pad, pads=pads, **window)
    check_shape("Z", addend, y.shape)
    return ACTIVATIONS[activation][0](y if addend is None else y + addend, **parameters)


@microsoft_op("FusedGemm")
def fused_gemm(
    a: Real,
    b: Real,
    c: Real | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Real:
    parameters = gemm_activation(
        activation, alpha=activation_alpha, beta=activation_beta, gamma=activation_gamma
    )
    check_rank("A", a, 2)
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return ACTIVATIONS[activation][0](y, **parameters)


def transposed_axes(rank: int, matrices: int, batch: int) -> list[int]:
    """The order of an input's axes in FusedMatMul. With `batch`, the first holds the rows."""
    require(not batch or rank > 2, "with transBatch, its inputs need rank 3 or more")
    axes = [*range(1, rank - 1), 0, rank - 1] if batch else list(range(rank))
    return axes[:-2] + axes[-2:][::-1] if matrices else axes


@microsoft_op("FusedMatMul")
def fused_matmul(
    a: Real,
    b: Real,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Real:
    a = a.transpose(transposed_axes(a.ndim, transA, transBatchA))
    y = matmul(a, b.transpose(transposed_axes(b.ndim, transB, transBatchB)))
    y *= alpha
    return y


def biased(x: Tensor, bias: Tensor | None) -> Tensor:
    check_broadcasts("bias", bias, x.shape)
    return x if bias is None else x + bias


@microsoft_op("Gelu", Trait.ELEMENTWISE)
def gelu(x: Real) -> Real:
    return standard.gelu(x)


@microsoft_op("BiasGelu", Trait.ELEMENTWISE)
def bias_gelu(x: Real, bias: Real) -> Real:
    return standard.gelu(biased(x, bias))


@microsoft_op("FastGelu", Trait.ELEMENTWISE)
def fast_gelu(x: Real, bias: Real | None = None) -> Real:
    return standard.gelu(biased(x, bias), approximate="tanh")


@microsoft_op("QuickGelu", Trait.ELEMENTWISE)
def quick_gelu(x: Real, *, alpha: float = 1.702) -> Real:
    return standard.swish(x, alpha=alpha)
