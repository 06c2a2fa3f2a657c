"""Convolutions, pools and normalization."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from graphrun.errors import require
from graphrun.importers import arrays, windows
from graphrun.importers.converter import Converter, fixed, rank_of, sizes
from graphrun.importers.layout import channels_first, channels_last
from graphrun.importers.slicing import FAR, checked_count, int64, length_of
from graphrun.importers.source import SourceNode
from graphrun.importers.tensorflow.ops.table import DT_INT64, tf_op
from graphrun.importers.tensorflow.schema import dtype_of
from graphrun.importers.windows import Window
from graphrun.ir.builder import Builder, Var
from graphrun.ops.portable import carried, pad_axes


@dataclass(frozen=True)
class _Layout:
    """Where a node has its channels. Its lists of settings have an entry for every axis."""

    node: SourceNode
    rank: int

    @property
    def is_first(self) -> bool:
        name = self.node.attributes.get("data_format", "NHWC")
        require("VECT" not in name, f"the layout {name!r} is not supported.")
        return name.startswith(("NC", "CHANNELS_FIRST"))

    def to_onnx(self, b: Builder, x: Var) -> Var:
        return x if self.is_first else channels_first(b, x, self.rank)

    def back(self, b: Builder, y: Var) -> Var:
        return y if self.is_first else channels_last(b, y, self.rank)

    def spatial(self, settings: Sequence[Any], neutral: Any = 1) -> list[Any]:
        require(len(settings) == self.rank, f"a setting does not have {self.rank} entries.")
        batch, *rest = settings
        channels = rest.pop(0 if self.is_first else -1)
        require(batch == channels == neutral, "its window moves over the batch or the channels.")
        return rest

    def window(self, kernel: Sequence[int], strides: Sequence[int] = ()) -> Window:
        settings = self.node.attributes
        padding = settings["padding"]
        if padding == "EXPLICIT":
            flat = settings["explicit_paddings"]
            padding = self.spatial(list(zip(flat[::2], flat[1::2], strict=True)), (0, 0))
        require(
            isinstance(padding, list) or padding in ("SAME", "VALID"), "its padding is unknown."
        )
        dilations = settings.get("dilations") or settings.get("rates") or [1] * self.rank
        strides = self.spatial(strides or settings["strides"])
        return Window(kernel, strides, self.spatial(dilations), padding)


def _filter_shape(w: Var) -> list[Any]:
    shape = list(w.shape or [None])
    require(all(isinstance(size, int) for size in shape), "the shape of its filter is unknown.")
    return shape


def _depthwise_filter(b: Builder, w: Var) -> Var:
    """Reshape `[*kernel, in, multiplier]` to the filter of a convolution with `in` groups."""
    return b.Reshape(w, [*_filter_shape(w)[:-2], 1, -1])


@tf_op("Conv", "Conv2D", "Conv3D")
def conv(b: Builder, x: Var, w: Var, bias: Var | None = None, *, node: SourceNode) -> Var:
    *kernel, taken, _ = _filter_shape(w)
    layout = _Layout(node, len(kernel) + 2)
    if x.rank is not None and x.rank > layout.rank:  # Several batch axes.
        dims, inner = sizes(b, x), 1 - layout.rank
        y = conv(b, b.Reshape(x, [-1, *dims[inner:]]), w, bias, node=node)
        return arrays.reshape(b, y, [*dims[:inner], *sizes(b, y)[1:]])
    x = layout.to_onnx(b, x)
    channels = x.shape[1] if x.shape and isinstance(x.shape[1], int) else taken
    y = windows.conv(
        b,
        x,
        windows.filter_from_channels_last(b, w),
        bias,
        layout.window(kernel),
        channels // taken,
    )
    return layout.back(b, y)


@tf_op("DepthwiseConv2dNative")
def depthwise(b: Builder, x: Var, w: Var, bias: Var | None = None, *, node: SourceNode) -> Var:
    *kernel, channels, _ = _filter_shape(w)
    layout, w = _Layout(node, 4), windows.filter_from_channels_last(b, _depthwise_filter(b, w))
    y = windows.conv(b, layout.to_onnx(b, x), w, bias, layout.window(kernel), channels)
    return layout.back(b, y)


@tf_op("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput")
def conv_transpose(b: Builder, shape: Var, w: Var, x: Var, *, node: SourceNode) -> Var:
    *kernel, channels, _ = _filter_shape(w)
    layout, group = _Layout(node, len(kernel) + 2), 1
    if node.op.startswith("Depthwise"):
        w, group = _depthwise_filter(b, w), channels
    # The shape may list only the spatial sizes. Often they are fixed, though the batch is not.
    first = 0 if length_of(shape) == len(kernel) else 1 + layout.is_first
    wanted = [b.Gather(int64(shape), [first + at]) for at in range(len(kernel))]
    wanted = [size if size.constant is None else size.constant.item() for size in wanted]
    x, w = layout.to_onnx(b, x), windows.filter_from_channels_last(b, w)
    return layout.back(
        b, windows.conv_transpose(b, x, w, None, layout.window(kernel), wanted, group)
    )


@tf_op("BiasAdd", "BiasAddV1")
def bias_add(b: Builder, x: Var, bias: Var, *, data_format: str = "NHWC") -> Var:
    if data_format.startswith("NC") and rank_of(x) > 2:
        bias = b.Unsqueeze(bias, list(range(1, rank_of(x) - 1)))
    return x + bias


_FUSED = {
    "_FusedConv2D": "Conv2D",
    "_FusedDepthwiseConv2dNative": "DepthwiseConv2dNative",
    "FusedDepthwiseConv2dNative": "DepthwiseConv2dNative",
    "_FusedMatMul": "MatMul",
}
_OPERAND_COUNTS = {"BiasAdd": 1, "Add": 1, "Prelu": 1, "FusedBatchNorm": 4}
_ACTIVATIONS = ("Elu", "LeakyRelu", "Relu", "Relu6", "Sigmoid", "Tanh")


@tf_op(*_FUSED)
def fused(
    b: Converter,
    x: Var,
    w: Var,
    *operands: Var,
    fused_ops: Sequence[str] = (),
    leakyrelu_alpha: float = 0.2,
    node: SourceNode,
) -> Var:
    """Convert the main op, and then each of `fused_ops` with its share of the operands."""
    settings = {**node.attributes, "alpha": leakyrelu_alpha, "is_training": False}
    y = b.apply(SourceNode(_FUSED[node.op], node.name, attributes=settings), x, w)
    for op in (op for op in fused_ops if op != "NoOp"):
        require(op in _OPERAND_COUNTS or op in _ACTIVATIONS, f"it is fused with {op!r}.")
        count = _OPERAND_COUNTS.get(op, 0)
        y = b.apply(SourceNode(op, node.name, attributes=settings), y, *operands[:count])
        y, operands = y[0] if isinstance(y, tuple) else y, operands[count:]
    return y


@tf_op("MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D", "MaxPoolV2")
def pool(b: Builder, x: Var, *given: Var, ksize: Sequence[int] = (), node: SourceNode) -> Var:
    ksize, strides = [fixed(setting, "window").tolist() for setting in given] or (ksize, ())
    layout = _Layout(node, len(ksize))
    pooled = windows.max_pool if node.op.startswith("Max") else windows.average_pool
    window = layout.window(layout.spatial(ksize), strides)
    return layout.back(b, pooled(b, layout.to_onnx(b, x), window))


def _taps(b: Builder, x: Var, window: Window, fill: float) -> list[Var]:
    """For each place in the kernel, the pixels of the images `x` that it meets."""
    if window.padding == "SAME":
        axes = zip(sizes(b, x, [1, 2]), window.spans, window.strides, strict=True)
        before, after = zip(*(windows.same_pads(b, *axis) for axis in axes), strict=True)
        x = pad_axes(b, x, [*before, *after], fill, [1, 2])
    checked_count(math.prod(window.kernel))
    taps, steps = [], window.dilations or (1, 1)
    for place in itertools.product(*map(range, window.kernel)):
        starts = [at * step for at, step in zip(place, steps, strict=True)]
        ends = [at + 1 - span or FAR for at, span in zip(starts, window.spans, strict=True)]
        taps.append(b.Slice(x, starts, ends, [1, 2], list(window.strides)))
    return taps


@tf_op("ExtractImagePatches")
def patches(b: Builder, x: Var, *, ksizes: Sequence[int], node: SourceNode) -> Var:
    layout = _Layout(node, 4)
    return b.Concat(*_taps(b, x, layout.window(layout.spatial(ksizes)), 0), axis=3)


@tf_op("Dilation2D")
def morphological_dilation(b: Builder, x: Var, w: Var, *, node: SourceNode) -> Var:
    taps = _taps(b, x, _Layout(node, 4).window(_filter_shape(w)[:2]), -math.inf)
    return b.Max(*(tap + b.Gather(b.Flatten(w, axis=2), at) for at, tap in enumerate(taps)))


@tf_op("MaxPoolWithArgmax")
def pool_with_argmax(
    b: Builder,
    x: Var,
    *,
    ksize: Sequence[int],
    include_batch_in_index: bool = False,
    Targmax: int = DT_INT64,
    node: SourceNode,
) -> tuple[Var, Var]:
    """Give the maxima and their flat indices, which count with the channels last."""
    layout, y = _Layout(node, 4), pool(b, x, ksize=ksize, node=node)
    window = layout.window(layout.spatial(ksize))
    places = b.Reshape(b.Range(0, b.Size(x), 1), b.Shape(x))
    if not include_batch_in_index:
        places %= b.ReduceProd(b.Shape(x, start=1))
    none = b.Size(x)
    taps = zip(_taps(b, x, window, 0), _taps(b, places, window, -1), strict=True)
    found = [b.Where(b.Equal(tap, y) & (at >= 0), at, none) for tap, at in taps]
    return y, b.Min(*found).astype(dtype_of(Targmax))


@tf_op("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def batch_norm(
    b: Builder,
    x: Var,
    scale: Var,
    offset: Var,
    mean: Var,
    variance: Var,
    *,
    epsilon: float = 1e-4,
    exponential_avg_factor: float = 1.0,
    is_training: bool = True,
    data_format: str = "NHWC",
    node: SourceNode,
) -> tuple[Var, ...]:
    layout = _Layout(node, len(data_format))
    x, running = layout.to_onnx(b, x), [mean, variance]
    if is_training:
        axes, wide = [0, *range(2, layout.rank)], carried(x)
        squares = (centred := wide - b.ReduceMean(wide, axes)) * centred
        mean, variance = (b.ReduceMean(value, axes, keepdims=0) for value in (wide, squares))
        count = b.CastLike(b.Size(x) / b.Size(scale), mean)
        batch, share = [mean, variance * count / b.Max(count - 1, 1)], exponential_avg_factor
        pairs = zip(running, batch, strict=True)
        running = batch if share == 1 else [old + share * (new - old) for old, new in pairs]
    y = b.BatchNormalization(x, scale, offset, mean, variance, epsilon=epsilon)
    return layout.back(b, y), *running


@tf_op("LRN")
def lrn(
    b: Builder,
    x: Var,
    *,
    depth_radius: int = 5,
    bias: float = 1.0,
    alpha: float = 1.0,
    beta: float = 0.5,
) -> Var:
    return arrays.local_response_norm(b, x, depth_radius, bias, alpha, beta)
