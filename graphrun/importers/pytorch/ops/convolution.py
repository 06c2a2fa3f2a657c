"""Convolutions, and an image's patches as columns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from graphrun.errors import require
from graphrun.importers import windows
from graphrun.importers.converter import rank_of
from graphrun.importers.pytorch.ops import common as c
from graphrun.importers.pytorch.ops.table import (
    Converted,
    Precise,
    Size,
    aten,
)
from graphrun.importers.slicing import FAR
from graphrun.ir.builder import Builder, Var


@aten("convolution _convolution")
def convolution(
    b: Builder,
    x: Converted,
    weight: Converted,
    bias: Converted | None,
    stride: Sequence[int],
    padding: Sequence[int] | str,
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Var:
    require(c.is_float(x), "it is supported only on floats.")
    count = rank_of(weight) - 2
    kernel = [c.fixed_size(weight, axis) for axis in range(2, 2 + count)]
    window = windows.Window(kernel, c.per_axis(stride, count), c.per_axis(dilation, count))
    if padding == "same":
        sides = [windows.same_pads(b, 1, span, 1) for span in window.spans]
    else:
        sides = [(n, n) for n in c.per_axis(0 if padding == "valid" else padding, count)]
    settings = {"pads": [pair[at] for at in (0, 1) for pair in sides], **window.attributes}
    settings |= {"group": groups, "opset": c.opset_for(x)}
    if not transposed:
        return c.batched(b, count + 2, lambda y: b.Conv(y, weight, bias, **settings), x)
    extras = c.per_axis(output_padding, count)

    def spread(y: Var) -> Var:
        if all(extra < step for extra, step in zip(extras, window.strides, strict=True)):
            return b.ConvTranspose(y, weight, bias, output_padding=extras, **settings)
        # With a dilation, PyTorch allows more output padding than onnxruntime does.
        y = b.ConvTranspose(y, weight, **settings | {"pads": None})
        y = b.Pad(y, [0] * (count + 4) + extras)
        ends = [-high or FAR for _, high in sides]
        y = b.Slice(y, [low for low, _ in sides], ends, list(range(2, 2 + count)))
        return y if bias is None else y + c.along(b, bias, 1, count + 2)

    return c.batched(b, count + 2, spread, x)


@aten("conv1d conv2d conv3d")
def conv(
    b: Builder,
    x: Converted,
    weight: Converted,
    bias: Converted | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] | str = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Var:
    return convolution(b, x, weight, bias, stride, padding, dilation, False, [0], groups)


@aten("conv_transpose1d conv_transpose2d conv_transpose3d")
def conv_transpose(
    b: Builder,
    x: Converted,
    weight: Converted,
    bias: Converted | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    output_padding: Sequence[int] = (0,),
    groups: int = 1,
    dilation: Sequence[int] = (1,),
) -> Var:
    return convolution(b, x, weight, bias, stride, padding, dilation, True, output_padding, groups)


@aten("im2col")
def im2col(
    b: Builder,
    x: Var,
    kernel_size: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> Var:
    kernel, gaps, pads, steps = (c.per_axis(n, 2) for n in (kernel_size, dilation, padding, stride))
    window, front = windows.Window(kernel, steps, gaps), [0] * (rank_of(x) - 2)
    y = b.Pad(c.widened(x), [*front, *pads] * 2)
    for at in (0, 1):
        starts = b.Range(0, c.size(b, y, at - 2) - (window.spans[at] - 1), steps[at])
        y = b.Gather(
            y, b.Unsqueeze(c.count_to(b, kernel[at]) * gaps[at], [1]) + starts, axis=at - 2
        )
    *batch, channels, _, rows, _, columns = c.shape(b, y)
    sizes = [*batch, channels * math.prod(kernel), rows * columns]
    return c.reshape(b, c.moved(b, y, [-2], [-3]), sizes)


@aten("col2im")
def col2im(
    b: Builder,
    x: Precise,
    output_size: list[Size],
    kernel_size: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> Var:
    kernel, gaps, pads, steps = (c.per_axis(n, 2) for n in (kernel_size, dilation, padding, stride))
    fold = partial(b.Col2Im, dilations=gaps, pads=pads * 2, strides=steps)
    return c.batched(b, 3, lambda y: fold(y, c.per_axis(output_size, 2), kernel), x)
