"""Ops that ONNX tried out before opset 10 and then withdrew. Old files still hold them."""

from collections.abc import Sequence

import numpy as np

from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.ir.builder import Builder, Var
from graphrun.ops.activation import softplus
from graphrun.ops.microsoft.typed import Integers, Real
from graphrun.ops.operands import check_rank, per_channel
from graphrun.ops.portable import END
from graphrun.ops.registry import Trait, op
from graphrun.ops.slicing import slice_tensor


@op("Affine", Trait.ELEMENTWISE, widen=True)
def affine(x: Real, *, alpha: float = 1.0, beta: float = 0.0) -> Real:
    """alpha * x + beta."""
    return x * alpha + beta


@affine.lowering
def _lower_affine(b: Builder, x: Var, *, alpha: float, beta: float) -> Var:
    return x * alpha + beta


@op("Scale", Trait.ELEMENTWISE, widen=True)
def scaled(x: Real, *, scale: float = 1.0) -> Real:
    """scale * x."""
    return x * scale


@scaled.lowering
def _lower_scale(b: Builder, x: Var, *, scale: float) -> Var:
    return x * scale


@op("ScaledTanh", Trait.ELEMENTWISE, widen=True)
def scaled_tanh(x: Real, *, alpha: float, beta: float) -> Real:
    """alpha * tanh(beta * x)."""
    return alpha * np.tanh(beta * x)


@scaled_tanh.lowering
def _lower_scaled_tanh(b: Builder, x: Var, *, alpha: float, beta: float) -> Var:
    return alpha * b.Tanh(beta * x)


@op("ParametricSoftplus", Trait.ELEMENTWISE, widen=True)
def parametric_softplus(x: Real, *, alpha: float, beta: float) -> Real:
    """alpha * softplus(beta * x)."""
    return alpha * softplus(beta * x)


@parametric_softplus.lowering
def _lower_parametric_softplus(b: Builder, x: Var, *, alpha: float, beta: float) -> Var:
    return alpha * b.Softplus(beta * x)


@op("ImageScaler", widen=True)
def image_scaler(x: Real, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Real:
    """scale * x, plus a bias for each channel."""
    check_rank("input", x, 4)
    return x * scale + (per_channel("bias", np.array(bias, x.dtype), x) if bias else 0)


@image_scaler.lowering
def _lower_image_scaler(b: Builder, x: Var, *, scale: float, bias: Sequence[float]) -> Var:
    return x * scale + ([[[value]] for value in bias] or 0)


@op("Crop", Trait.MOVES)
def crop(x: Tensor, *, border: Sequence[int], scale: Sequence[int] = ()) -> Tensor:
    """`border` is left, top, right and bottom. `scale`, if given, is the height and width."""
    check_rank("input", x, 4)
    starts, ends = _crop_bounds(border, scale)
    needed = ends if scale else (border[1] + border[3], border[0] + border[2])
    require(np.less_equal(needed, x.shape[2:]).all(), "it crops more than its input holds")
    return slice_tensor(x, starts, ends, [2, 3])


@crop.lowering
def _lower_crop(b: Builder, x: Var, *, border: Sequence[int], scale: Sequence[int]) -> Var:
    return b.Slice(x, *_crop_bounds(border, scale), [2, 3])


def _crop_bounds(border: Sequence[int], scale: Sequence[int]) -> tuple[list[int], list[int]]:
    require(len(border) == 4 and len(scale) in (0, 2), "it needs 4 borders, and 2 sizes or none")
    require(min(*border, *scale) >= 0, "its border and scale cannot be negative")
    left, top, right, bottom = border
    ends = [top + scale[0], left + scale[1]] if scale else [-bottom or END, -right or END]
    return [top, left], ends


@op("DynamicSlice", Trait.MOVES)
def dynamic_slice(
    x: Tensor, starts: Integers, ends: Integers, axes: Integers | None = None
) -> Tensor:
    """What became Slice at opset 10."""
    return slice_tensor(x, starts, ends, axes)


@dynamic_slice.lowering
def _lower_dynamic_slice(b: Builder, *inputs: Var | None) -> Var:
    return b.Slice(*inputs)
