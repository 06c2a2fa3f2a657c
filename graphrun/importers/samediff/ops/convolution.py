"""Convolution, pooling and resizing."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from graphrun.errors import require
from graphrun.importers import arrays, windows
from graphrun.importers.converter import sizes
from graphrun.importers.layout import channels_first, channels_last
from graphrun.importers.samediff.ops.arguments import int_list, samediff_op, with_defaults
from graphrun.importers.source import SourceNode
from graphrun.importers.windows import Window
from graphrun.ir.builder import Builder, Var

_AXES = {"conv1d": 1, "conv3dnew": 3, "deconv3d": 3, "maxpool3dnew": 3, "avgpool3dnew": 3}
_CAUSAL = 2


def _window(node: SourceNode) -> tuple[Window, list[int]]:
    """Read the kernel, strides, pads, dilations and mode, and give the two arguments after."""
    count, ints = _AXES.get(node.op, 2), node.attributes["ints"]
    kernel, strides, pads, dilations = (ints[at * count :][:count] for at in range(4))
    mode, *rest = with_defaults(ints[4 * count :], 0, 0, 0)
    # A kernel that is not given is as large as the weight.
    window = Window([max(size, 1) for size in kernel], strides, dilations, [(n, n) for n in pads])
    if mode == _CAUSAL and count == 1:
        require(kernel[0] > 0, "a causal convolution must state its kernel's size")
        return replace(window, padding=[(window.spans[0] - 1, 0)]), rest
    skips = any(step > span + 1 for step, span in zip(strides, window.spans, strict=True))
    require(not (mode and skips), "with SAME padding and such strides, libnd4j shifts its windows")
    return replace(window, padding="SAME") if mode else window, rest


def _weight(b: Builder, weight: Var, window: Window, layout: int) -> tuple[Var, Window]:
    """Lay out a weight as [out, in, *kernel].

    The layouts 0 to 2 are [*kernel, in, out], [out, in, *kernel] and [out, *kernel, in].
    """
    rank = len(window.kernel) + 2
    if layout == 0:
        weight = b.Transpose(weight, perm=[rank - 1, rank - 2, *range(rank - 2)])
    weight = channels_first(b, weight, rank) if layout == 2 else weight
    return weight, replace(window, kernel=sizes(b, weight)[2:])


def _in_layout(b: Builder, x: Var, is_last: int, rank: int, apply: Callable[[Var], Var]) -> Var:
    return channels_last(b, apply(channels_first(b, x, rank)), rank) if is_last else apply(x)


def _vector(b: Builder, bias: Var | None) -> Var | None:
    return bias if bias is None or bias.rank == 1 else b.Reshape(bias, [-1])


@samediff_op("conv1d", "conv2d", "conv3dnew", "deconv2d", "deconv3d")
def convolution(
    b: Builder, x: Var, weight: Var, bias: Var | None = None, *, node: SourceNode
) -> Var:
    given, (is_last, layout) = _window(node)
    weight, window = _weight(b, weight, given, layout)
    convolve = windows.conv_transpose if node.op.startswith("de") else windows.conv
    rank = len(window.kernel) + 2
    return _in_layout(
        b, x, is_last, rank, lambda x: convolve(b, x, weight, _vector(b, bias), window)
    )


@samediff_op("depthwise_conv2d", "sconv2d")
def separable(b: Builder, x: Var, depth: Var, *others: Var, node: SourceNode) -> Var:
    """Convolve each channel alone. A pointwise weight and a bias may follow."""
    given, (is_last, layout) = _window(node)
    point = others[0] if others and others[0].rank == 4 else None
    bias = _vector(b, next((other for other in others if other is not point), None))
    depth, window = _weight(b, depth, given, layout)
    (groups,) = sizes(b, depth, [1])
    depth = b.Reshape(b.Transpose(depth, perm=[1, 0, 2, 3]), [-1, 1, *window.kernel])

    def convolved(x: Var) -> Var:
        if point is None:
            return windows.conv(b, x, depth, bias, window, groups)
        spread = windows.conv(b, x, depth, None, window, groups)
        return b.Conv(spread, _weight(b, point, given, layout)[0], bias)

    return _in_layout(b, x, is_last, 4, convolved)


@samediff_op("maxpool2d", "maxpool3dnew", "avgpool2d", "avgpool3dnew")
def pooling(b: Builder, x: Var, *, node: SourceNode) -> Var:
    window, (counts_padding, is_last) = _window(node)

    def pooled(x: Var) -> Var:
        if node.op.startswith("max"):
            return windows.max_pool(b, x, window)
        return windows.average_pool(b, x, window, counts_padding=bool(counts_padding))

    return _in_layout(b, x, is_last, len(window.kernel) + 2, pooled)


@samediff_op("upsampling2d")
def upsample(b: Builder, x: Var, *, ints: list[int]) -> Var:
    *factors, is_first = with_defaults(ints, 1, 1, 0)
    scales = np.array([1, 1, *factors], np.float32)
    nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return _in_layout(b, x, not is_first, 4, lambda x: b.Resize(x, None, scales, **nearest))


@samediff_op("resize_bilinear", "resize_nearest_neighbor")
def resize(
    b: Builder,
    x: Var,
    size: Var | None = None,
    *,
    node: SourceNode,
    ints: list[int],
    bools: list[bool],
) -> Var:
    require(x.rank != 3, "it takes a batch of images")
    mode = "linear" if node.op == "resize_bilinear" else "nearest"
    align_corners, half_pixel = with_defaults(bools, False, False)
    return arrays.resize(
        b, x, b.constant(int_list(size, ints[:2])), mode, align_corners, half_pixel
    )


@samediff_op("space_to_depth", "depth_to_space")
def move_blocks(b: Builder, x: Var, *, node: SourceNode, ints: list[int]) -> Var:
    op = "SpaceToDepth" if node.op == "space_to_depth" else "DepthToSpace"
    return _in_layout(b, x, ints[1] == 1, 4, lambda x: b.emit(op, x, blocksize=ints[0]))
