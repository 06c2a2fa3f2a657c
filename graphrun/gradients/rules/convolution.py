"""Conv and ConvTranspose. Each is the other's gradient."""

from typing import Any

from graphrun.gradients.registry import Gradients, rule
from graphrun.gradients.sliding import ConvGeometry, sliding
from graphrun.ir.builder import Builder, Var
from graphrun.ops.portable import rank_of


@rule("Conv")
def conv(b: Builder, g: Var, y: Var, x: Var, w: Var, *_: Var | None, **geometry: Any) -> Gradients:
    slide = _sliding(b, x, y, w, **geometry)
    return slide.to_wide(g, w), slide.to_kernel(x, g), _to_bias(b, g, slide)


@rule("ConvTranspose")
def conv_transpose(
    b: Builder, g: Var, y: Var, x: Var, w: Var, *_: Var | None, **geometry: Any
) -> Gradients:
    slide = _sliding(b, y, x, w, **geometry)
    return slide.to_narrow(g, w), slide.to_kernel(g, x), _to_bias(b, g, slide)


def _sliding(
    b: Builder, wide: Var, narrow: Var, w: Var, kernel_shape: object = None, **geometry: Any
) -> ConvGeometry:
    rank = len(geometry["strides"] or ()) or rank_of(wide if w.rank is None else w) - 2
    return sliding(b, wide, narrow, b.Shape(w, start=2), rank, **geometry)


def _to_bias(b: Builder, g: Var, slide: ConvGeometry) -> Var:
    return b.ReduceSum(g, [0, *slide.space], keepdims=0)
