"""Convolutions, pools, products and resizing. Their tensors have channels last."""

from collections.abc import Sequence

from tflite import Padding

from graphrun.errors import GraphrunError, require
from graphrun.importers import arrays, dilations, windows
from graphrun.importers.converter import rank_of, sizes
from graphrun.importers.layout import channels_first, channels_last
from graphrun.importers.slicing import int64
from graphrun.importers.source import SourceNode
from graphrun.importers.tflite.ops.quantization import nudge_ties
from graphrun.importers.tflite.ops.table import DeclaredTensors, activated, tflite_op
from graphrun.importers.windows import Window
from graphrun.ir.builder import Builder, Var

# An image made up to 16 times as wide and high has weights that are whole 1,024ths.
_BILINEAR_TERMS = 1024


def _window(node: SourceNode, kernel: Sequence[int]) -> Window:
    options, axes = node.attributes, "dhw"[-len(kernel) :]
    has_strides = all(f"stride_{axis}" in options for axis in axes)
    require(has_strides and "padding" in options, "it lacks its strides or its padding.")
    require(options["padding"] in (Padding.SAME, Padding.VALID), "its padding is unknown.")
    return Window(
        kernel,
        [options[f"stride_{axis}"] for axis in axes],
        [options.get(f"dilation_{axis}_factor", 1) for axis in axes],
        "SAME" if options["padding"] == Padding.SAME else "VALID",
    )


def _activated_channels_last(b: Builder, y: Var, node: SourceNode, rank: int = 4) -> Var:
    activation = node.attributes.get("fused_activation_function", 0)
    return channels_last(b, activated(b, y, activation), rank)


def weight_shape(w: Var, rank: int) -> tuple[int, ...]:
    shape = tuple(size for size in w.shape or () if isinstance(size, int) and size)
    require(len(shape) == w.rank == rank, f"its weights must have {rank} fixed sizes.")
    return shape


def _channels(x: Var, unless_known: int) -> int:
    return x.shape[-1] if x.shape and isinstance(x.shape[-1], int) else unless_known


@tflite_op("CONV_2D")
def conv_2d(
    b: Builder,
    x: Var,
    w: Var,
    bias: Var | None = None,
    *,
    node: SourceNode,
    sources: DeclaredTensors,
) -> Var:
    """Convolve. The groups follow from the channels: as inferred, or else as the file says."""
    _, *kernel, per_group = weight_shape(w, 4)
    group = _channels(x, max((per_group, *sources[0].shape[3:]))) // per_group
    x, w = channels_first(b, x, 4), channels_first(b, w)
    return _activated_channels_last(
        b, windows.conv(b, x, w, bias, _window(node, kernel), group), node
    )


@tflite_op("DEPTHWISE_CONV_2D")
def depthwise_conv_2d(
    b: Builder, x: Var, w: Var, bias: Var | None = None, *, node: SourceNode, depth_multiplier: int
) -> Var:
    _, *kernel, outputs = weight_shape(w, 4)
    group = _channels(x, outputs // max(depth_multiplier, 1))
    x, w = channels_first(b, x, 4), b.Transpose(w, perm=[3, 0, 1, 2])
    return _activated_channels_last(
        b, windows.conv(b, x, w, bias, _window(node, kernel), group), node
    )


@tflite_op("CONV_3D")
def conv_3d(b: Builder, x: Var, w: Var, bias: Var | None = None, *, node: SourceNode) -> Var:
    window = _window(node, weight_shape(w, 5)[:3])
    x, w = channels_first(b, x, 5), b.Transpose(w, perm=[4, 3, 0, 1, 2])
    return _activated_channels_last(b, windows.conv(b, x, w, bias, window), node, 5)


@tflite_op("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
def transpose_conv(
    b: Builder, shape: Var, w: Var, x: Var, bias: Var | None = None, *, node: SourceNode
) -> Var:
    perm = [3, 0, 1, 2] if node.op == "TRANSPOSE_CONV" else [4, 3, 0, 1, 2]
    w, rank = b.Transpose(w, perm=perm), len(perm)
    wanted = [b.Gather(int64(shape), [axis]) for axis in range(1, rank - 1)]
    known = [size if size.constant is None else int(size.constant.item()) for size in wanted]
    window = _window(node, weight_shape(w, rank)[2:])
    y = windows.conv_transpose(b, channels_first(b, x, rank), w, bias, window, known)
    return _activated_channels_last(b, y, node, rank)


@tflite_op("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D")
def pool(
    b: Builder,
    x: Var,
    *,
    node: SourceNode,
    results: DeclaredTensors,
    filter_height: int,
    filter_width: int,
) -> Var:
    x, window = channels_first(b, x, 4), _window(node, [filter_height, filter_width])
    if node.op == "MAX_POOL_2D":
        return _activated_channels_last(b, windows.max_pool(b, x, window), node)
    if node.op == "L2_POOL_2D":
        return _activated_channels_last(b, b.Sqrt(windows.average_pool(b, x * x, window)), node)
    mean, terms = windows.average_pool(b, x, window), filter_height * filter_width
    return _activated_channels_last(b, nudge_ties(b, mean, results[0].quantization, terms), node)


@tflite_op("FULLY_CONNECTED")
def fully_connected(
    b: Builder,
    x: Var,
    w: Var,
    bias: Var | None = None,
    *,
    fused_activation_function: int = 0,
    keep_num_dims: bool = False,
    weights_format: int = 0,
) -> Var:
    require(not weights_format, "its weights are shuffled for one kind of CPU.")
    require(w.rank == 2, "its weights must be a matrix.")
    if keep_num_dims and rank_of(x) != 2:
        y = x @ b.Transpose(w, perm=[1, 0])
        return activated(b, y if bias is None else y + bias, fused_activation_function)
    (features,) = sizes(b, w, [1])
    if x.rank != 2 or _channels(x, features) != features:
        x = b.Reshape(x, [-1, features])
    return activated(b, b.Gemm(x, w, bias, transB=1), fused_activation_function)


@tflite_op("BATCH_MATMUL")
def batch_matmul(b: Builder, x: Var, y: Var, *, adj_x: bool = False, adj_y: bool = False) -> Var:
    return arrays.batch_matmul(b, x, y, adj_x, adj_y)


@tflite_op("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def resize(
    b: Builder,
    x: Var,
    size: Var,
    *,
    node: SourceNode,
    results: DeclaredTensors,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Var:
    if align_corners and half_pixel_centers:
        raise GraphrunError("it has both align_corners and half_pixel_centers.")
    mode = "linear" if node.op == "RESIZE_BILINEAR" else "nearest"
    y = arrays.resize(b, x, size, mode, align_corners, half_pixel_centers)
    if mode == "nearest":
        return y
    return nudge_ties(b, y, results[0].quantization, _BILINEAR_TERMS)


@tflite_op("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def move_blocks(b: Builder, x: Var, *, node: SourceNode, block_size: int) -> Var:
    op = "DepthToSpace" if node.op == "DEPTH_TO_SPACE" else "SpaceToDepth"
    return channels_last(b, b.emit(op, channels_first(b, x, 4), blocksize=block_size), 4)


tflite_op("SPACE_TO_BATCH_ND")(dilations.space_to_batch)
tflite_op("BATCH_TO_SPACE_ND")(dilations.batch_to_space)


@tflite_op("LOCAL_RESPONSE_NORMALIZATION")
def local_response_norm(
    b: Builder, x: Var, *, radius: int, bias: float, alpha: float, beta: float
) -> Var:
    return arrays.local_response_norm(b, x, radius, bias, alpha, beta)


@tflite_op("L2_NORMALIZATION")
def l2_normalization(b: Builder, x: Var) -> Var:
    return x / b.Max(b.ReduceL2(x, [-1]), 1e-6)
