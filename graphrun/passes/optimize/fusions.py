"""Arithmetic with constants that fits into the weights or the attributes of a product."""

from dataclasses import replace

import numpy as np

from graphrun.ir import Node, Tensor
from graphrun.ir.builder import Builder
from graphrun.ir.sizes import all_surely_equal
from graphrun.ops import BoundOp
from graphrun.ops.slicing import pad_margins
from graphrun.ops.windows import pads_with_margins
from graphrun.passes.optimize.common import Modern, constant_target, int64s
from graphrun.rewrite import Match, changed, only_if, rule

# In a narrower float, rounding the new weights would show in the results.
_EXACT_ENOUGH = (np.dtype(np.float32), np.dtype(np.float64))
_WITH_BIAS = "Conv ConvTranspose Gemm"


@rule(Modern("BatchNormalization", Modern(_WITH_BIAS, "x", "w", name="product")), absorbs=True)
def normalization_into_weights(b: Builder, m: Match) -> Node:
    settings, given = BoundOp(m.root).attributes, list(map(m.constant, m.root.inputs[1:]))
    only_if(not settings.get("training_mode") and not any(m.root.outputs[1:]), "it is training")
    are_vectors = all(x.shape == given[0].shape and x.ndim == 1 for x in given)
    only_if(are_vectors and settings.get("spatial", 1), "it does not normalize by channel")
    scale, shift, mean, variance = (x.astype(np.float64) for x in given)
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + settings["epsilon"])
        return _affine_product(b, m, factor, shift - mean * factor)


@rule(Modern("Add Div Mul Sub", Modern(f"{_WITH_BIAS} MatMul", "x", "w", name="product"), "other"))
def arithmetic_into_weights(b: Builder, m: Match) -> Node | None:
    """Fold arithmetic with a scalar or a per-channel constant into a product's weights."""
    if not (m.is_constant(m.other) and m.is_constant(m.w)):
        return None
    product, value, weight = m["product"], m.constant(m.other), m.constant(m.w)
    only_if(m.is_read_once(product.outputs[0]), f"{product.outputs[0]!r} is needed elsewhere")
    only_if(value.dtype in _EXACT_ENOUGH, "new weights would be rounded too much")
    # The channels are the second axis of a convolution's output, and the last of any other.
    after = weight.ndim - 2
    rank = len(m.shape(product.outputs[0])) if product.op == "MatMul" else weight.ndim
    others = [size for axis, size in enumerate(reversed(value.shape)) if axis != after]
    is_by_channel = value.ndim <= rank and all(size == 1 for size in others)
    only_if(is_by_channel, f"{m.other.name!r} is not one number for each channel")
    only_if(product.op != "MatMul" or not after, "its weights are not a matrix")
    x, one, zero = value.astype(np.float64).ravel(), np.ones(1), np.zeros(1)
    with np.errstate(all="ignore"):
        affine = {"Add": (one, x), "Sub": (one, -x), "Mul": (x, zero), "Div": (1 / x, zero)}
        return _affine_product(b, m, *affine[m.root.op])


def _affine_product(b: Builder, m: Match, factor: Tensor, shift: Tensor) -> Node:
    """The node that gives `product * factor + shift`. Each has one number, or one a channel."""
    product, weight, is_scaled = m["product"], m.constant(m.w), bool(np.any(factor != 1))
    has_bias, setting = any(product.inputs[2:]), product.attributes.get
    bias = m.constant(product.inputs[2]) if has_bias else np.zeros(1)
    only_if(weight.dtype in _EXACT_ENOUGH, "new weights would be rounded too much")
    only_if(not is_scaled or m.is_read_once(m.w), "its weights are shared")
    only_if(product.op != "MatMul" or not shift.any(), "a MatMul has no bias")
    only_if(product.op != "ConvTranspose" or setting("group", 1) == 1, "it has groups")
    axis = 0 if product.op == "Conv" or setting("transB") else 1
    fits = weight.ndim >= 2 and {factor.size, shift.size, bias.size} <= {1, weight.shape[axis]}
    only_if(fits and bias.ndim <= 1, "the sizes of the constants do not fit the channels")
    parameters = {}
    if is_scaled:
        parameters["weight"] = weight * factor.reshape(-1, *[1] * (weight.ndim - axis - 1))
    if has_bias or shift.any():
        total = bias * setting("beta", 1) * factor + shift
        parameters["bias"] = np.broadcast_to(total, weight.shape[axis])
    parameters = {key: value.astype(weight.dtype) for key, value in parameters.items()}
    only_if(all(np.isfinite(x).all() for x in parameters.values()), "a weight would be infinite")
    b.prefix = f"{product.label}/"
    new = (b.Constant(value=value, name=key) for key, value in parameters.items())
    return changed(product, *product.inputs[: 2 - is_scaled], *new, beta=None)


_BIASED = Modern("Add", Modern("MatMul", "x", "w", name="product"), "bias")


@rule(_BIASED, absorbs=True)
def matmul_into_gemm(b: Builder, m: Match) -> Node:
    only_if(m.constant(m.bias).dtype == np.float32, "it is not in float32")
    only_if(len(m.shape(m.x)) == len(m.shape(m.w)) == 2, "its factors are not matrices")
    is_same = all_surely_equal(m.shape(m["product"].outputs[0]), m.shape(m.output))
    only_if(is_same, "the bias may broadcast the product")
    return replace(changed(m["product"], m.x, m.w, m.bias), op="Gemm")


@rule(Modern("Reshape", _BIASED), absorbs=True)
def reshaped_matmul_into_gemm(b: Builder, m: Match) -> Node:
    """Turn a reshaped dense layer into Gemm. Q, K and V share the Reshape that goes before it."""
    weight, bias, opset = m.constant(m.w), m.constant(m.bias), m.root.opset
    only_if(weight.dtype == np.float32, "it is not in float32")
    fits = weight.ndim == 2 and weight.size and bias.shape == weight.shape[1:]
    only_if(fits, "it is not a dense layer")
    target = int64s(b, "shape", constant_target((), m.shape(m.output)))
    rows = b.Reshape(m.x, int64s(b, "rows", [-1, len(weight)]), opset=opset)
    outputs = (b.fresh_name(m["product"].outputs[0]),)
    gemm = b.add(replace(changed(m["product"], rows, m.w, m.bias), op="Gemm", outputs=outputs))
    return changed(m.root, gemm, target, allowzero=None)


@rule(Modern("Conv", Modern("Pad", "x", name="pad")))
def pad_into_conv(b: Builder, m: Match) -> Node:
    pad = m["pad"]
    settings, amounts = BoundOp(pad).attributes, m.operand(pad, 1, "pads")
    is_zeros = not settings.get("value") and m.operand(pad, 2) in ([], [0])
    only_if(settings["mode"] == "constant" and is_zeros, "it does not pad with zeros")
    axes = m.operand(pad, 3) or None
    rank = len(m.shape(m.x)) if axes else len(amounts) // 2
    pads = pads_with_margins(pad_margins(rank, amounts, axes), **BoundOp(m.root).attributes)
    only_if(pads, "the Conv's own pads cannot do the same")
    return changed(m.root, m.x, *m.root.inputs[1:], pads=pads, auto_pad=None)


RULES = (
    normalization_into_weights,
    arithmetic_into_weights,
    matmul_into_gemm,
    reshaped_matmul_into_gemm,
    pad_into_conv,
)
