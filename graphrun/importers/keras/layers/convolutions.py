"""Convolutions and pools."""

import math
import re
from typing import Any, Literal

import numpy as np

from graphrun.errors import require
from graphrun.importers import arrays, windows
from graphrun.importers.converter import Converter, rank_of, sizes
from graphrun.importers.keras.layers.activations import activate
from graphrun.importers.keras.layers.masks import mask_of
from graphrun.importers.keras.layers.table import (
    Count,
    Floats,
    Size,
    Weights,
    cast_like,
    layer,
    shape_of,
)
from graphrun.importers.layout import channels_first, channels_last
from graphrun.importers.source import SourceNode
from graphrun.importers.windows import Window
from graphrun.ir.builder import Builder, Var

Layout = Literal["channels_last", "channels_first"]
Padding = Literal["valid", "same", "causal"]
Sizes = Size | list[Size]


def of_each_rank(*patterns: str) -> list[str]:
    """List the classes for 1, 2 and 3 spatial axes. A pattern has `{}` for that number."""
    return [pattern.format(rank) for pattern in patterns for rank in (1, 2, 3)]


def spatial_rank(node: SourceNode) -> int:
    return int(re.findall(r"(\d)D", node.op)[0])


def per_axis(setting: Any, count: int) -> list[Any]:
    """Give a setting for each spatial axis. One number stands for all."""
    listed = setting if isinstance(setting, list) else [setting] * count
    require(len(listed) == count, f"the setting {setting} does not have {count} entries.")
    return listed


def to_onnx_layout(b: Builder, x: Var, layout: str, count: int) -> Var:
    require(rank_of(x) == count + 2, f"its input must have rank {count + 2}.")
    return x if layout == "channels_first" else channels_first(b, x)


def to_keras_layout(b: Builder, y: Var, layout: str) -> Var:
    return y if layout == "channels_first" else channels_last(b, y)


def window_of(count: int, kernel: Any, strides: Any, dilations: Any, padding: str) -> Window:
    numbers = [per_axis(setting, count) for setting in (kernel, strides, dilations)]
    if padding == "causal":
        pads = [((size - 1) * step, 0) for size, step in zip(numbers[0], numbers[2], strict=True)]
        return Window(numbers[0], numbers[1], numbers[2], pads)
    return Window(numbers[0], numbers[1], numbers[2], "SAME" if padding == "same" else "VALID")


def onnx_filter(b: Builder, kernel: Var, window: Window) -> Var:
    shape = shape_of(kernel, len(window.kernel) + 2)
    require(shape[:-2] == window.kernel, f"its kernel does not have the size {window.kernel}.")
    return windows.filter_from_channels_last(b, kernel)


@layer(*of_each_rank("Conv{}D"), "DepthwiseConv1D", "DepthwiseConv2D")
@layer("SeparableConv1D", "SeparableConv2D")
def convolution(
    b: Converter,
    inputs: Floats,
    *,
    kernel_size: Sizes,
    strides: Sizes,
    padding: Padding,
    data_format: Layout = "channels_last",
    dilation_rate: Sizes = 1,
    groups: Size = 1,
    filters: Any = None,
    depth_multiplier: Any = None,
    use_bias: bool,
    activation: Any,
    weights: Weights,
    version: int,
    node: SourceNode,
) -> Var:
    """The kernel's shape already holds `filters` and `depth_multiplier`."""
    count, kernel, bias = spatial_rank(node), weights["kernel"], weights.get("bias")
    window = window_of(count, kernel_size, strides, dilation_rate, padding)
    x = to_onnx_layout(b, inputs, data_format, count)
    if not node.op.startswith("Conv"):
        *size, groups, _ = shape_of(kernel, count + 2)
        kernel = b.Reshape(kernel, [*size, 1, -1])
    if "pointwise_kernel" in weights:
        x = windows.conv(b, x, onnx_filter(b, kernel, window), None, window, groups)
        kernel, window, groups = weights["pointwise_kernel"], window_of(count, 1, 1, 1, "valid"), 1
    y = windows.conv(b, x, onnx_filter(b, kernel, window), bias, window, groups)
    return activate(b, to_keras_layout(b, y, data_format), activation, version)


@layer(*of_each_rank("Conv{}DTranspose"))
def transposed_convolution(
    b: Converter,
    inputs: Floats,
    *,
    kernel_size: Sizes,
    strides: Sizes,
    padding: Literal["valid", "same"],
    output_padding: Count | list[Count] | None = None,
    data_format: Layout = "channels_last",
    dilation_rate: Sizes = 1,
    groups: Literal[1] = 1,
    filters: int,
    use_bias: bool,
    activation: Any,
    weights: Weights,
    version: int,
    node: SourceNode,
) -> Var:
    count = spatial_rank(node)
    window = window_of(count, kernel_size, strides, dilation_rate, padding)
    x, w = to_onnx_layout(b, inputs, data_format, count), onnx_filter(b, weights["kernel"], window)
    axes = list(zip(window.spans, window.strides, strict=True))
    wanted = None
    if output_padding is not None or (padding == "valid" and any(k < s for k, s in axes)):
        # How far the output reaches past the start of the last window.
        tails = [max(span, stride) for span, stride in axes]
        if output_padding is not None:
            extras = zip(window.spans, per_axis(output_padding, count), strict=True)
            tails = [(span % 2 if padding == "same" else span) + more for span, more in extras]
        given = zip(sizes(b, x)[2:], window.strides, tails, strict=True)
        wanted = [(size - 1) * stride + tail for size, stride, tail in given]
    y = windows.conv_transpose(b, x, w, weights.get("bias"), window, wanted)
    return activate(b, to_keras_layout(b, y, data_format), activation, version)


@layer("LocallyConnected1D", "LocallyConnected2D")
def locally_connected(
    b: Converter,
    inputs: Floats,
    *,
    kernel_size: Sizes,
    strides: Sizes,
    padding: Literal["valid"],
    data_format: Literal["channels_last"] = "channels_last",
    implementation: Literal[1] = 1,
    filters: Size,
    use_bias: bool,
    activation: Any,
    weights: Weights,
    version: int,
    node: SourceNode,
) -> Var:
    """Gather each window's inputs, and multiply them with that window's own kernel."""
    count, dims = spatial_rank(node), _fixed_sizes(b, inputs, range(1, rank_of(inputs)))
    require(len(dims) == count + 1, f"its input must have rank {count + 2}.")
    window = window_of(count, kernel_size, strides, 1, padding)
    require(all(map(int.__le__, window.kernel, dims)), "its kernel is larger than its input.")
    places = np.arange(math.prod(dims)).reshape(dims)
    views = np.lib.stride_tricks.sliding_window_view(places, (*window.kernel, dims[-1]))
    views = views[tuple(slice(None, None, stride) for stride in window.strides)]
    shape = views.shape[:count]
    patches = b.Gather(b.Flatten(inputs), views.reshape(math.prod(shape), -1), axis=1)
    y = b.Reshape(b.Unsqueeze(patches, [2]) @ weights["kernel"], [0, *shape, filters])
    return activate(b, y + weights["bias"] if use_bias else y, activation, version)


def _fixed_sizes(b: Builder, x: Var, axes: range) -> list[int]:
    dims = sizes(b, x, axes)
    require(all(isinstance(n, int) for n in dims), "its input's sizes must be fixed. Give --shape.")
    return dims


@layer(*of_each_rank("MaxPooling{}D", "AveragePooling{}D"))
def pool(
    b: Builder,
    inputs: Var,
    *,
    pool_size: Sizes,
    strides: Sizes | None,
    padding: Literal["valid", "same"],
    data_format: Layout = "channels_last",
    node: SourceNode,
) -> Var:
    count = spatial_rank(node)
    window = window_of(count, pool_size, strides or pool_size, 1, padding)
    pooled = windows.max_pool if node.op.startswith("Max") else windows.average_pool
    y = pooled(b, to_onnx_layout(b, inputs, data_format, count), window)
    return to_keras_layout(b, y, data_format)


@layer(*of_each_rank("AdaptiveMaxPooling{}D", "AdaptiveAveragePooling{}D"))
def adaptive_pool(
    b: Builder, inputs: Var, *, output_size: Sizes, data_format: Layout, node: SourceNode
) -> Var:
    count = spatial_rank(node)
    x = to_onnx_layout(b, inputs, data_format, count)
    axes = list(
        zip(_fixed_sizes(b, x, range(2, count + 2)), per_axis(output_size, count), strict=True)
    )
    require(
        not any(old % new for old, new in axes),
        f"its 'output_size' is {output_size}, which must divide the input's size.",
    )
    kernel = [old // new for old, new in axes]
    pooled = windows.max_pool if "Max" in node.op else windows.average_pool
    return to_keras_layout(b, pooled(b, x, Window(kernel, kernel)), data_format)


@layer(*of_each_rank("GlobalMaxPooling{}D", "GlobalAveragePooling{}D"))
def global_pool(
    b: Builder,
    inputs: Var,
    *,
    data_format: Layout = "channels_last",
    keepdims: bool = False,
    node: SourceNode,
) -> Var:
    count, mask = spatial_rank(node), mask_of(inputs)
    require(rank_of(inputs) == count + 2, f"its input must have rank {count + 2}.")
    first = 2 if data_format == "channels_first" else 1
    axes = b.constant(list(range(first, first + count)))
    if mask is not None and node.op == "GlobalAveragePooling1D":
        mask = b.Unsqueeze(mask, [3 - first])
        total = b.ReduceSum(b.Where(mask, inputs, 0), axes, keepdims=keepdims)
        return total / b.ReduceSum(cast_like(b, mask, inputs), axes, keepdims=keepdims)
    return arrays.reduce(
        b, "ReduceMax" if "Max" in node.op else "ReduceMean", inputs, axes, keepdims
    )
