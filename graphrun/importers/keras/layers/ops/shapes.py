"""Ops that reshape, join, split, pad, index or resize."""

from itertools import pairwise
from typing import Any, Literal

import numpy as np

from graphrun.errors import require
from graphrun.importers import arrays, slicing
from graphrun.importers.converter import rank_of, sizes
from graphrun.importers.keras.config import dtype_named
from graphrun.importers.keras.layers.convolutions import Layout, to_keras_layout, to_onnx_layout
from graphrun.importers.keras.layers.ops.common import (
    Axes,
    as_floats,
    axes_of,
    keras_op,
    op_name,
    same_dtype,
)
from graphrun.importers.keras.layers.preprocessing import resized, rounded_like
from graphrun.importers.keras.layers.table import Axis, Count, Size, as_tensor, layer, positive_axes
from graphrun.importers.source import SourceNode
from graphrun.ir.builder import Builder, Var
from graphrun.ops.portable import size_of


def _sizes(b: Builder, shape: Any) -> Var:
    """Make an int64 vector of a size, or of a list of sizes that may be tensors."""
    return slicing.vector(b, as_tensor(b, shape))


@keras_op("Reshape")
def reshape(b: Builder, x: Var, newshape: Any) -> Var:
    return arrays.reshape(b, x, _sizes(b, newshape))


@layer("tf.shape")
def shape(b: Builder, x: Var, *, out_type: str = "int32") -> Var:
    return b.Shape(x).astype(dtype_named(out_type))


@keras_op("Transpose")
def transpose(b: Builder, x: Var, axes: list[Axis] | None = None) -> Var:
    return b.Transpose(x, perm=axes_of(x, axes)[:: -1 if axes is None else 1])


@keras_op("Swapaxes")
def swap_axes(b: Builder, x: Var, *, axis1: Axis, axis2: Axis) -> Var:
    order, (first, second) = axes_of(x, None), axes_of(x, [axis1, axis2])
    order[first], order[second] = second, first
    return b.Transpose(x, perm=order)


@keras_op("Moveaxis")
def move_axis(b: Builder, x: Var, *, source: Axes, destination: Axes) -> Var:
    moved, places = axes_of(x, source), axes_of(x, destination)
    order = [axis for axis in axes_of(x, None) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=False)):
        order.insert(place, axis)
    return b.Transpose(x, perm=order)


@keras_op("ExpandDims")
def expand_dims(b: Builder, x: Var, axis: Axis | list[Axis]) -> Var:
    return b.Unsqueeze(x, [axis] if isinstance(axis, int) else axis)


@keras_op("Squeeze")
def squeeze(b: Builder, x: Var, axis: Axes = None) -> Var:
    ones = [at for at, size in enumerate(x.shape or ()) if size == 1]
    axes = ones if axis is None else axes_of(x, axis)
    return b.Squeeze(x, axes) if axes else x


@keras_op("Concatenate")
def concatenate(b: Builder, xs: Any, axis: Axis = 0) -> Var:
    return b.Concat(*same_dtype(b, *(xs if isinstance(xs, list) else [xs])), axis=axis)


@keras_op("Stack")
def stack(b: Builder, x: Any, axis: Axis = 0) -> Var:
    return arrays.pack(b, same_dtype(b, *(x if isinstance(x, list) else [x])), axis)


@keras_op("Unstack")
def unstack(b: Builder, x: Var, num: Count | None = None, axis: Axis = 0) -> tuple[Var, ...]:
    count = num or sizes(b, x, axes_of(x, axis))[0]
    require(isinstance(count, int), "the number of its parts is unknown. Give --shape.")
    return slicing.unpack(b, x, axis, count)


@keras_op("Split")
def split(
    b: Builder, x: Var, indices_or_sections: Size | list[int], axis: Axis = 0, *, version: int
) -> tuple[Var, ...]:
    """A list holds the parts' boundaries in Keras 3, and their sizes in TensorFlow."""
    if isinstance(indices_or_sections, int):
        return slicing.split(b, x, axis, indices_or_sections)
    if version == 2:
        return slicing.split_sizes(b, x, b.constant(indices_or_sections), axis)
    bounds = pairwise([0, *indices_or_sections, slicing.FAR])
    return tuple(b.Slice(x, [start], [end], [axis]) for start, end in bounds)


@keras_op("Flip")
def flip(b: Builder, x: Var, axis: Axes = None) -> Var:
    return slicing.reverse(b, x, b.constant(axes_of(x, axis), np.int64))


@keras_op("Tile")
def tile(b: Builder, x: Var, repeats: Any) -> Var:
    counts = _sizes(b, repeats)
    missing = rank_of(x) - slicing.length_of(counts)
    if missing < 0:
        x = b.Unsqueeze(x, list(range(-missing)))
    return b.Tile(x, b.Concat([1] * missing, counts, axis=0) if missing > 0 else counts)


@keras_op("Repeat")
def repeat(b: Builder, x: Var, repeats: Size, axis: Axis | None = None) -> Var:
    x = b.Reshape(x, [-1]) if axis is None else x
    places = b.Range(0, size_of(b, x, axis or 0) * repeats, 1) / repeats
    return b.Gather(x, places, axis=axis or 0)


@keras_op("BroadcastTo")
def broadcast_to(b: Builder, x: Var, shape: Any) -> Var:
    if isinstance(shape, list):  # Keras's own masks leave a free size as None.
        shape = [1 if size is None else size for size in shape]
    return b.Expand(x, _sizes(b, shape))


@keras_op("Pad")
def pad(
    b: Builder, x: Var, constant_values: Any = None, *, pad_width: Var, mode: str = "constant"
) -> Var:
    pads = b.Expand(pad_width, [rank_of(x), 2])
    if mode.lower() == "constant":
        return arrays.pad(
            b, x, pads, same_dtype(b, x, 0 if constant_values is None else constant_values)[1]
        )
    require(mode.lower() in ("reflect", "symmetric"), f"its mode {mode!r} is not supported.")
    return arrays.mirror_pad(b, x, pads, repeats_edge=mode.lower() == "symmetric")


@keras_op("Take")
def take(
    b: Builder,
    x: Var,
    indices: Var,
    axis: Axis | None = None,
    *,
    batch_dims: Axis = 0,
    version: int,
) -> Var:
    if axis is None and version == 3:
        x = b.Reshape(x, [-1])
    return slicing.gather(b, x, indices, batch_dims if axis is None else axis, batch_dims)


@keras_op("OneHot")
def one_hot(
    b: Builder, x: Var, num_classes: Size, *, axis: Axis = -1, dtype: str | None = None
) -> Var:
    on, off = b.constant(1, np.float32), b.constant(0, np.float32)
    place = -1 if axis == -1 else positive_axes(axis, rank_of(x) + 1)[0]
    y = arrays.one_hot(b, x, b.constant(num_classes), on, off, place)
    return y.astype(dtype_named(dtype or "float32"))


@keras_op("GetItem")
def get_item(b: Builder, x: Var, key: Any) -> Var:
    """Index with integers, slices, None and an ellipsis."""
    columns: tuple[list[Any], ...] = ([], [], [])
    masks = dict.fromkeys(("begin", "end", "ellipsis", "new_axis", "shrink_axis"), 0)
    for at, item in enumerate(key if isinstance(key, list) else [key]):
        if isinstance(item, dict):
            start, stop, step = (item.get(part) for part in ("start", "stop", "step"))
            kinds = ["begin"] * (start is None) + ["end"] * (stop is None)
        elif item is None or item is ...:
            start = stop = step = None
            kinds = ["new_axis" if item is None else "ellipsis"]
        else:
            start, stop, step, kinds = item, None, None, ["shrink_axis"]
        for bounds, value, default in zip(columns, (start, stop, step), (0, 0, 1), strict=True):
            is_index = type(value) is int or (isinstance(value, Var) and value.rank == 0)
            require(value is None or is_index, "it indexes with an array, which is not supported.")
            bounds.append(default if value is None else value)
        for kind in kinds:
            masks[kind] |= 1 << at
    begin, end, strides = (_sizes(b, bounds) for bounds in columns)
    flags = {f"{kind}_mask": bits for kind, bits in masks.items()}
    return slicing.strided_slice(b, x, begin, end, strides, **flags)


@keras_op("Resize")
def resize(
    b: Builder,
    images: Var,
    size: Any,
    *,
    interpolation: str = "bilinear",
    antialias: bool = False,
    fill_mode: Any = None,
    fill_value: Any = None,
    data_format: Layout = "channels_last",
    version: int,
) -> Var:
    """The fill settings matter only to `pad_to_aspect_ratio`, which is refused."""
    x = to_onnx_layout(b, as_floats(images), data_format, 2)
    y = to_keras_layout(b, resized(b, x, _sizes(b, size), interpolation, antialias), data_format)
    return rounded_like(b, y, images) if version == 3 or interpolation == "nearest" else y


@keras_op("DepthToSpace", "SpaceToDepth")
def move_blocks(
    b: Builder,
    x: Var,
    block_size: Size,
    *,
    data_format: Literal["channels_last", "NHWC"] = "NHWC",
    node: SourceNode,
) -> Var:
    y = b.emit(op_name(node), to_onnx_layout(b, x, "channels_last", 2), blocksize=block_size)
    return to_keras_layout(b, y, "channels_last")
