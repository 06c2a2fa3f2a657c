"""Building, padding and reducing tensors, as TensorFlow and TFLite both mean it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphrun.importers.converter import fixed, rank_of, sizes
from graphrun.importers.layout import channels_first, channels_last
from graphrun.importers.slicing import int64, vector
from graphrun.ir import Tensor
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import INTEGERS, STRING
from graphrun.ops.portable import carried, pad_axes


def reshape(b: Builder, x: Var, shape: Any) -> Var:
    """Reshape to a Var or a list of sizes, in which 0 is a size like any other."""
    shape = vector(b, shape) if isinstance(shape, Var) else b.Identity(shape)
    may_be_empty = shape.constant is None or not shape.constant.all()
    y = b.Reshape(x, shape, allowzero=1 if may_be_empty else None)
    dims = [dim if isinstance(dim, int) else -1 for dim in y.shape or ()]
    if shape.constant is None and dims and dims.count(-1) <= 1 and all(dims):
        # A constant does without the nodes that compute the shape.
        plain = b.Reshape(x, dims)
        return plain if plain.shape == y.shape else y
    return y


def pack(b: Builder, values: Sequence[Var], axis: int) -> Var:
    """Stack tensors along a new axis."""
    parts = [b.Unsqueeze(x, [axis]) for x in values]
    return b.Concat(*parts, axis=axis) if len(parts) > 1 else parts[0]


def fill(b: Builder, shape: Var, value: Var) -> Var:
    """Make a tensor of that `shape` in which each element is the scalar `value`."""
    if value.constant is None or value.dtype == STRING:
        return b.Expand(value, vector(b, shape))
    return b.ConstantOfShape(vector(b, shape), value=value.constant.reshape(1))


def select(b: Builder, condition: Var, x: Var, y: Var) -> Var:
    """Choose elements as Where does, also for the dtypes that onnxruntime's Where lacks."""
    if x.dtype is None or x.dtype in (np.float16, STRING):
        return b.Where(condition, x, y)
    return b.Where(condition, carried(x), carried(y)).astype(x.dtype)


def select_rows(b: Builder, condition: Var, x: Var, y: Var) -> Var:
    """Choose as the older Select does, whose condition may be a vector that picks whole rows."""
    if rank_of(condition) == 1 and rank_of(x) > 1:
        condition = b.Unsqueeze(condition, list(range(1, rank_of(x))))
    return select(b, condition, x, y)


def one_hot(b: Builder, indices: Var, depth: Var, on: Var, off: Var, axis: int) -> Var:
    """Encode indices as one-hot rows. Unlike in ONNX, a negative index gives a row of `off`."""
    classes = b.Range(0, int64(depth), 1)
    if axis != -1 and (behind := rank_of(indices) - axis):
        classes = b.Unsqueeze(classes, list(range(1, behind + 1)))
    return select(b, b.Equal(b.Unsqueeze(int64(indices), [axis]), classes), on, off)


def pad(b: Builder, x: Var, paddings: Var, value: Var | None = None) -> Var:
    """Pad with a constant. `paddings` has a row for each axis: before, and after."""
    if paddings.constant is not None and not paddings.constant.any():
        return x
    return b.Pad(x, _flat_pads(b, paddings), value)


def mirror_pad(b: Builder, x: Var, paddings: Var, *, repeats_edge: bool) -> Var:
    """Pad with a mirror image. `repeats_edge` is the mode SYMMETRIC, and its opposite REFLECT."""
    if not repeats_edge:
        return b.Pad(x, _flat_pads(b, paddings), mode="reflect")
    for axis in range(rank_of(x)):
        amounts = b.Gather(int64(paddings), axis)
        if amounts.constant is None or amounts.constant.any():
            size = b.Gather(b.Shape(x), axis)
            at = b.Range(-b.Gather(amounts, 0), size + b.Gather(amounts, 1), 1)
            x = b.Gather(x, b.Min(b.Max(at, -1 - at), 2 * size - 1 - at), axis=axis)
    return x


def _flat_pads(b: Builder, paddings: Var) -> Var:
    return b.Reshape(b.Transpose(int64(paddings), perm=[1, 0]), [-1])


def reduce(b: Builder, op: str, x: Var, axes: Var, keep: bool) -> Var:
    """Reduce by an op such as `ReduceSum`. No axes is no reduction, and an axis may repeat."""
    if x.dtype == np.bool_:
        return reduce(b, op, carried(x), axes, keep) > 0
    if x.dtype in INTEGERS and (wide := carried(x)) is not x:
        return reduce(b, op, wide, axes, keep).astype(x.dtype)
    axes = vector(b, axes)
    if axes.constant is None:
        return b.emit(op, x, axes, keepdims=keep, noop_with_empty_axes=1)
    listed = sorted({axis % x.rank if x.rank else axis for axis in axes.constant.tolist()})
    return b.emit(op, x, listed, keepdims=keep) if listed and x.rank != 0 else x


def floor_div(b: Builder, x: Var, y: Var) -> Var:
    """The quotient, rounded down. ONNX rounds that of integers towards 0."""
    quotient = x / y
    if x.dtype not in INTEGERS:
        return b.Floor(quotient)
    was_rounded_up = ~b.Equal(x - quotient * y, x % y)
    return quotient - was_rounded_up.astype(x.dtype)


def floor_mod(b: Builder, x: Var, y: Var) -> Var:
    """The remainder, with the sign of `y`."""
    if x.dtype in INTEGERS:
        return x % y
    rest = b.Mod(x, y, fmod=1)
    return b.Where(b.Sign(rest) * b.Sign(y) < 0, rest + y, rest)


def batch_matmul(b: Builder, x: Var, y: Var, flip_x: bool, flip_y: bool) -> Var:
    """Multiply matrices, each of which may first be transposed."""
    return (flipped(b, x) if flip_x else x) @ (flipped(b, y) if flip_y else y)


def flipped(b: Builder, x: Var) -> Var:
    """Swap the last two axes."""
    rank = rank_of(x)
    return b.Transpose(x, perm=[*range(rank - 2), rank - 1, rank - 2])


def space_to_batch(b: Builder, x: Var, block_shape: Var, paddings: Var) -> Var:
    """Pad the spatial axes, and move each position within a block to a batch of its own."""
    blocks = fixed(block_shape, "block shape").tolist()
    count = len(blocks)
    x = pad_axes(b, x, _flat_pads(b, paddings), None, list(range(1, count + 1)))
    dims = sizes(b, x)
    rest = dims[count + 1 :]
    outer = [_quotient(size, block) for size, block in zip(dims[1:], blocks, strict=False)]
    pairs = [size for pair in zip(outer, blocks, strict=True) for size in pair]
    x = reshape(b, x, [dims[0], *pairs, *rest])
    end = 2 * count + 1
    perm = [*range(2, end, 2), 0, *range(1, end, 2), *range(end, end + len(rest))]
    return reshape(b, b.Transpose(x, perm=perm), [dims[0] * math.prod(blocks), *outer, *rest])


def batch_to_space(b: Builder, x: Var, block_shape: Var, crops: Var) -> Var:
    """Undo `space_to_batch`, and crop the spatial axes."""
    blocks = fixed(block_shape, "block shape").tolist()
    count, dims = len(blocks), sizes(b, x)
    batch, rest = _quotient(dims[0], math.prod(blocks)), dims[count + 1 :]
    x = reshape(b, x, [*blocks, batch, *dims[1:]])
    pairs = [axis for at in range(count) for axis in (count + 1 + at, at)]
    x = b.Transpose(x, perm=[count, *pairs, *range(2 * count + 1, count + len(dims))])
    whole = [size * block for size, block in zip(dims[1:], blocks, strict=False)]
    x = reshape(b, x, [batch, *whole, *rest])
    starts, cut = (b.Gather(int64(crops), side, axis=1) for side in (0, 1))
    return b.Slice(x, starts, b.Sub(whole, cut), list(range(1, count + 1)))


def _quotient(size: int | Var, divisor: int) -> int | Var:
    return size // divisor if isinstance(size, int) else size / divisor


def resize(b: Builder, x: Var, size: Var, mode: str, align_corners: bool, half_pixel: bool) -> Var:
    """Resize images whose channels are last. `mode` is `nearest` or `linear`."""
    grid = "half_pixel" if half_pixel else "align_corners" if align_corners else "asymmetric"
    rounding = "floor" if grid == "asymmetric" else "round_prefer_ceil"
    x = channels_first(b, x, 4)
    scales = _exact_scales(x, size)
    # Without `axes`, on which onnxruntime's optimizer fails.
    y = b.Resize(
        x,
        None,
        scales,
        [*sizes(b, x, [0, 1]), vector(b, size)] if scales is None else None,
        mode=mode,
        coordinate_transformation_mode=grid,
        nearest_mode=rounding if mode == "nearest" else None,
    )
    return channels_last(b, y, 4)


def _exact_scales(x: Var, size: Var) -> Tensor | None:
    """The scales of a resize, if float32 holds them. Unlike sizes, they need no fixed batch."""
    old = (x.shape or ())[2:]
    if size.constant is None or not all(isinstance(n, int) and n > 0 for n in old or [None]):
        return None
    scales = np.array([1, 1, *(size.constant / old)])
    return scales.astype(np.float32) if (scales.astype(np.float32) == scales).all() else None


def local_response_norm(
    b: Builder, x: Var, radius: int, bias: float, alpha: float, beta: float
) -> Var:
    """Normalize over the last axis of four. ONNX divides its `alpha` by the window's size."""
    size = 2 * radius + 1
    y = b.LRN(channels_first(b, x, 4), size=size, bias=bias, alpha=alpha * size, beta=beta)
    return channels_last(b, y, 4)
