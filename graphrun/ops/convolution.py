"""Convolutions, as matrix products of weights and patches."""

import math
from typing import Any

import numpy as np

from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.limits import check_deadline, reserve
from graphrun.ops.activation import swish
from graphrun.ops.common import Shape, Shaped, choose, ints, sizes
from graphrun.ops.linalg import matmul
from graphrun.ops.operands import check_rank, check_shape, per_channel
from graphrun.ops.patches import overlap_add, padded, patches
from graphrun.ops.registry import Trait, op, shape_function
from graphrun.ops.windows import (
    Sizes,
    SlidingWindow,
    conv_transpose_window,
    conv_window,
    sliding_window,
)

# Patches are copied out a block at a time, so that the product finds them in the cache.
_BLOCK_BYTES = 1 << 19
# But a product with fewer columns than this spends its time on reading the weights.
_FEWEST_COLUMNS = 1024


@op("Conv", Trait.SUMS, widen=True)
def conv(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int = 1, **geometry: Any
) -> Tensor:
    window = conv_window(x.shape, w.shape, group=group, **geometry)
    return with_bias(convolve(x, w, window, group), bias)


@shape_function(conv)
def conv_shape(x: Shaped, w: Shaped, *others: Shaped | None, **attributes: Any) -> Shape:
    return (x.shape[0], w.shape[0], *conv_window(x.shape, w.shape, **attributes).output)


def convolve(x: Tensor, w: Tensor, window: SlidingWindow, group: int) -> Tensor:
    """Conv without its bias, for any dtype that `x` and `w` share."""
    batch, maps, channels = len(x), len(w) // group, w.shape[1]
    shape = (batch, len(w), *window.output)
    reserve(shape, x.itemsize)
    if not w.size or 0 in shape:
        return np.zeros(shape, x.dtype)
    depth, rows, row_length = channels * window.taps, window.output[0], math.prod(window.output[1:])
    reserve((depth, row_length), x.itemsize)
    weights = w.reshape(group, maps, depth)
    columns = patches(x, window).reshape(batch, group, channels, *window.kernel, *window.output)
    y = np.empty((batch, group, maps, rows * row_length), x.dtype)
    every_tap = (slice(None),) * (1 + window.rank)
    for samples, groups, band in _blocks(batch, group, rows, row_length, depth * x.itemsize):
        check_deadline()
        out = y[samples, groups, :, band.start * row_length : band.stop * row_length]
        block = np.ascontiguousarray(columns[(samples, groups, *every_tap, band)])
        np.matmul(weights[groups], block.reshape(*out.shape[:2], depth, -1), out=out)
    return y.reshape(shape)


def _blocks(
    batch: int, groups: int, rows: int, row_length: int, column_bytes: int
) -> list[tuple[slice, slice, slice]]:
    """Samples, groups and output rows, cut into blocks whose patches fit the cache."""
    columns = max(_BLOCK_BYTES // column_bytes, min(_FEWEST_COLUMNS, (1 << 26) // column_bytes))
    row_step = max(1, columns // row_length)
    group_step = max(1, row_step // rows)
    sample_step = max(1, group_step // groups)
    return [
        (slice(n, n + sample_step), slice(g, g + group_step), slice(r, r + row_step))
        for n in range(0, batch, sample_step)
        for g in range(0, groups, group_step)
        for r in range(0, rows, row_step)
    ]


def with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    """Add a bias to each channel of `y`, in place."""
    if bias is not None:
        y += per_channel("bias", bias, y)
    return y


@op("ConvTranspose", Trait.SUMS, widen=True)
def conv_transpose(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int = 1, **geometry: Any
) -> Tensor:
    window = conv_transpose_window(x.shape, w.shape, group=group, **geometry)
    batch, channels, maps = len(x), len(w) // group, w.shape[1]
    shape = (batch, group * maps, *window.kernel, *window.input)
    reserve(shape, x.itemsize)
    weights = w.reshape(group, channels, maps * window.taps).mT
    columns = matmul(weights, x.reshape(batch, group, channels, math.prod(window.input)))
    return with_bias(overlap_add(columns.reshape(shape), window.transposed()), bias)


@shape_function(conv_transpose)
def conv_transpose_shape(
    x: Shaped, w: Shaped, bias: Shaped | None = None, *, group: int = 1, **geometry: Any
) -> Shape:
    window = conv_transpose_window(x.shape, w.shape, group=group, **geometry)
    return (x.shape[0], group * w.shape[1], *window.output)


@op("Col2Im", since=18, widen=True)
def col2im(x: Tensor, image_shape: Tensor, block_shape: Tensor, **geometry: Sizes | None) -> Tensor:
    check_rank("input", x, 3)
    size = tuple(sizes("image_shape", image_shape))
    require(x.dtype.kind != "O", "it cannot add up strings")
    window = sliding_window(size, tuple(ints(block_shape)), **geometry)
    channels = x.shape[1] // window.taps
    check_shape("input", x, (len(x), channels * window.taps, math.prod(window.output)))
    return overlap_add(x.reshape(len(x), channels, *window.kernel, *window.output), window)


@op("CausalConvWithState", since=27, widen=True)
def causal_conv_with_state(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str,
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    check_rank("input", x, 3)
    check_rank("weight", w, 3)
    batch, channels, length = x.shape
    check_shape("weight", w, (channels, 1, w.shape[2]))
    require(w.shape[2] > 0 and dilation > 0, "its kernel size and dilation must be at least 1")
    is_gated = choose("activation", activation, {"none": False, "silu": True, "swish": True})
    history = (w.shape[2] - 1) * dilation
    check_shape("past_state", past, (batch, channels, history))
    samples = padded(x, (history,), (0,)) if past is None else np.concatenate([past, x], axis=2)
    y = conv(samples, w, bias, group=channels, dilations=(dilation,)) if x.size else x
    return swish(y, alpha=1.0) if is_gated else y, samples[:, :, length:].copy()
