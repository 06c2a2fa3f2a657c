"""How much rounding a correct implementation of each op may commit.

Bounds are multiples of the dtype's epsilon. An op with no trait or entry here that says more,
such as a custom one, is taken to be a chain of sums and functions.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from graphrun.ir import Node, Tensor, Value
from graphrun.ops import BoundOp, Trait, has_trait
from graphrun.validation.compare.distance import (
    epsilon,
    is_continuous,
    magnitudes,
    mean_magnitude,
    wide,
)


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


_ARITHMETIC = _ops("Add DequantizeLinear Div LeakyRelu Mod Mul PRelu Reciprocal Sqrt Sub")
# Approximations that keep their relative accuracy, and ones that are accurate only next to 1.
_RELATIVE = _ops("Acos Acosh Asin Asinh Atan Atanh Cosh Exp Log Pow Sinh Softsign Tan")
_ABSOLUTE = _ops("""
    Celu Cos Elu Erf Gelu HardSigmoid HardSwish Mish Selu Sigmoid Sin Softplus Swish Tanh
    com.microsoft.BiasGelu com.microsoft.FastGelu com.microsoft.Gelu com.microsoft.QuickGelu
""")
_INTERPOLATING = _ops("DeformConv GridSample Resize RoiAlign Upsample")
_CENTERING = _ops("GroupNormalization InstanceNormalization LayerNormalization")
_TRANSFORMS = _ops("DFT STFT")
_LOGARITHMIC = _ops("LogSoftmax ReduceLogSum ReduceLogSumExp SoftmaxCrossEntropyLoss")
_FLOAT32 = np.dtype(np.float32)

# How many terms go into one element of the result, given the inputs, the result and the attributes.
_TermCounter = Callable[[Sequence[Any], Tensor, Mapping[str, Any]], float]


def _reduced(inputs: Sequence[Any], result: Tensor, _: object) -> float:
    return inputs[0].size / result.size


def _contracted(inputs: Sequence[Any], result: Tensor, _: object) -> float:
    """Estimate the terms of a product: exact for two matrices, and close for batches."""
    return math.sqrt(math.prod(x.size for x in inputs[:2]) / result.size)


# For the ops whose sums are not simply as long as their longest axis.
_TERMS: dict[str, _TermCounter] = {
    "AveragePool": lambda x, y, given: math.prod(given["kernel_shape"]),
    "Conv": lambda x, y, given: math.prod(x[1].shape[1:]),
    "ConvTranspose": lambda x, y, given: x[1].size / y.shape[1],
    "CumSum": lambda x, y, given: y.shape[x[1].item()],
    "Einsum": lambda x, y, given: max(_contracted(x, y, given), _reduced(x, y, given)),
    "Gemm": _contracted,
    "MatMul": lambda x, y, given: x[0].shape[-1],
    "Mean": lambda x, y, given: len(x),
    "Sum": lambda x, y, given: len(x),
    "GroupNormalization": lambda x, y, given: y.size / len(y) / given["num_groups"],
    "InstanceNormalization": lambda x, y, given: math.prod(y.shape[2:]),
    "LayerNormalization": lambda x, y, given: math.prod(x[0].shape[given["axis"] :]),
    "RMSNormalization": lambda x, y, given: math.prod(x[0].shape[given["axis"] :]),
}


@dataclass(frozen=True, slots=True)
class Rounding:
    """An element may be off by `epsilon * (relative * its magnitude + absolute)`."""

    epsilon: float
    relative: float
    absolute: Tensor | float = 0.0
    terms: float = 1

    def allowance(self, result: Tensor) -> Tensor:
        """The most that a correct implementation is off by."""
        limits = ml_dtypes.finfo(result.dtype)
        # Runtimes may flush subnormal float32 to zero. They round float16 from float32.
        floor = limits.smallest_subnormal if result.dtype == np.float16 else limits.tiny
        relative = self.epsilon * self.relative + epsilon(result.dtype)
        return relative * magnitudes(result) + (self.epsilon * self.absolute + float(floor))

    def usual(self, result: Tensor) -> Tensor:
        """The error that a correct implementation commonly has. In a long sum, most cancels."""
        share = self.epsilon / (4 + math.sqrt(self.terms))
        relative = max(share * self.relative, epsilon(result.dtype))
        return relative * magnitudes(result) + share * self.absolute


def is_exact(node: Node) -> bool:
    """Whether it only moves, picks or compares, so that equal inputs must give equal results."""
    return has_trait(node, Trait.MOVES, Trait.EXACT)


def can_flip_at_ties(node: Node) -> bool:
    """Whether the op's integers or labels come from float arithmetic, where a near tie can flip."""
    return has_trait(node, Trait.QUANTIZES, Trait.CLASSIFIES)


def is_sum(node: Node) -> bool:
    """Whether each element of its result is a sum of products."""
    return has_trait(node, Trait.SUMS)


def is_cast(node: Node) -> bool:
    """Whether it changes only the dtype."""
    return has_trait(node, Trait.CONVERTS)


def rounding(op: BoundOp, inputs: Sequence[Value], result: Tensor) -> Rounding:
    """The bound for `result`, a non-empty tensor of floats that `op` gave for `inputs`."""
    name = op.node.full_op
    # Floats of 16 bits are computed in float32 and rounded once.
    working = min(epsilon(result.dtype), epsilon(_FLOAT32))
    if name in _ARITHMETIC or is_cast(op.node):
        return Rounding(working, 1)
    if is_sum(op.node):
        terms = _terms(op, inputs, result)
        # Terms of one sign can all round the same way, so this part grows faster than sqrt(n).
        relative = min(terms / 4, 8 * math.sqrt(terms))
        absolute = (2 + math.sqrt(terms) / 2) * _size_of_terms(op, inputs)
        return Rounding(working, relative, absolute, terms)
    # The other ops have float32 attributes and coefficients, even when they compute in float64.
    working = epsilon(_FLOAT32)
    if name in _RELATIVE | _ABSOLUTE:
        return Rounding(working, 16, 8 * (name in _ABSOLUTE))
    sizes = magnitudes(result)
    if op.attributes.get("accuracy_level") in (2, 3, 4):  # It asks for a product in 8 or 16 bits.
        return Rounding(2**-7, 1, 8 * mean_magnitude(sizes))
    if name in _INTERPOLATING:
        # A coordinate's rounding grows with the image, and shifts weight between neighbours.
        extent = max((*inputs[0].shape[2:], *result.shape[2:]), default=1)
        return Rounding(working, 16, (8 + 2 * extent) * float(sizes.max()), extent**2)
    terms = _terms(op, inputs, result)
    factor = 16 + 4 * math.sqrt(terms)
    scale = float(sizes.max()) if name in _TRANSFORMS else mean_magnitude(sizes)
    growth = _cancellation(op, inputs[0], result, round(terms)) if name in _CENTERING else 1.0
    return Rounding(working, factor, factor * (scale * growth + (name in _LOGARITHMIC)), terms)


def _cancellation(op: BoundOp, x: Tensor, result: Tensor, terms: int) -> Tensor | float:
    """By how much a normalization magnifies its mean's rounding, if that mean is large."""
    if x.shape != result.shape:
        return 1.0
    rows = wide(x).reshape(-1, terms)
    ratios = magnitudes(rows.mean(1) / np.sqrt(rows.var(1) + op.attributes["epsilon"]))
    return np.repeat(1 + ratios / 4, terms).reshape(x.shape)


def _size_of_terms(op: BoundOp, inputs: Sequence[Value]) -> Tensor:
    """The sum of the terms' magnitudes, from running the op on absolute values."""
    sizes = [magnitudes(x) if is_continuous(x) else x for x in inputs]
    if op.node.op == "Gemm" and len(sizes) > 2 and sizes[2] is not None:
        sizes[2] = sizes[2] * math.copysign(1, op.attributes["alpha"] * op.attributes["beta"])
    return magnitudes(wide(op.compute(sizes)[0]))


def _terms(op: BoundOp, inputs: Sequence[Value], result: Tensor) -> float:
    """The length of the longest sum that goes into one element."""
    if op.node.full_op in _TERMS:
        return _TERMS[op.node.full_op](inputs, result, op.attributes)
    if is_sum(op.node) and has_trait(op.node, Trait.REDUCES):
        return _reduced(inputs, result, None)
    tensors = [x for x in inputs if isinstance(x, np.ndarray)]
    axes = (size for x in (*tensors, result) for size in x.shape)
    # A tree ensemble adds one leaf for each tree.
    trees = op.attributes.get("tree_roots") or set(op.attributes.get("nodes_treeids") or ())
    return max(1, len(trees), *axes, *(x.size / result.size for x in tensors[:1]))
