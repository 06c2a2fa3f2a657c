"""Layers that move, repeat, pad or crop elements."""

import math
from typing import Any

import numpy as np

from graphrun.errors import require
from graphrun.importers.converter import rank_of, sizes
from graphrun.importers.keras.layers.convolutions import (
    Layout,
    Sizes,
    of_each_rank,
    per_axis,
    spatial_rank,
    to_keras_layout,
    to_onnx_layout,
)
from graphrun.importers.keras.layers.preprocessing import resized
from graphrun.importers.keras.layers.table import Axis, Count, Size, layer
from graphrun.importers.layout import channels_last
from graphrun.importers.slicing import FAR
from graphrun.importers.source import SourceNode
from graphrun.ir.builder import Builder, Var

_Margins = Count | list[Count | list[Count]]


@layer("Flatten")
def flatten(b: Builder, inputs: Var, *, data_format: Layout = "channels_last") -> Var:
    moves_channels = data_format == "channels_first" and rank_of(inputs) > 2
    return b.Flatten(channels_last(b, inputs) if moves_channels else inputs)


@layer("Reshape")
def reshape(b: Builder, inputs: Var, *, target_shape: list[int]) -> Var:
    require(all(-1 <= size < 1 << 62 for size in target_shape), "its target shape is invalid.")
    dims, known = sizes(b, inputs)[1:], -math.prod(target_shape)
    if known > 0 and all(isinstance(size, int) for size in dims):
        # With the size worked out here, an empty batch can be reshaped too.
        target_shape = [math.prod(dims) // known if size < 0 else size for size in target_shape]
    return b.Reshape(inputs, [0, *target_shape])


@layer("Permute")
def permute(b: Builder, inputs: Var, *, dims: list[Axis]) -> Var:
    require(sorted(dims) == list(range(1, rank_of(inputs))), f"{dims} is not a permutation.")
    return b.Transpose(inputs, perm=[0, *dims])


@layer("RepeatVector")
def repeat_vector(b: Builder, inputs: Var, *, n: Size) -> Var:
    return b.Expand(b.Unsqueeze(inputs, [1]), [1, n, 1])


def _margins(x: Var, setting: Any, layout: str, node: SourceNode) -> list[tuple[int, ...]]:
    """Give the amount before and after every axis."""
    count = spatial_rank(node)
    require(rank_of(x) == count + 2, f"its input must have rank {count + 2}.")
    is_pair = count == 1 and isinstance(setting, list) and len(setting) == 2
    is_pair = is_pair and not any(isinstance(item, list) for item in setting)
    pairs = [
        tuple(per_axis(item, 2)) for item in ([setting] if is_pair else per_axis(setting, count))
    ]
    return [(0, 0), (0, 0), *pairs] if layout == "channels_first" else [(0, 0), *pairs, (0, 0)]


@layer(*of_each_rank("ZeroPadding{}D"))
def zero_padding(
    b: Builder,
    inputs: Var,
    *,
    padding: _Margins,
    data_format: Layout = "channels_last",
    node: SourceNode,
) -> Var:
    before, after = zip(*_margins(inputs, padding, data_format, node), strict=True)
    return b.Pad(inputs, [*before, *after])


@layer(*of_each_rank("Cropping{}D"))
def cropping_layer(
    b: Builder,
    inputs: Var,
    *,
    cropping: _Margins,
    data_format: Layout = "channels_last",
    node: SourceNode,
) -> Var:
    margins = _margins(inputs, cropping, data_format, node)
    parts = [(low, -high or FAR, axis) for axis, (low, high) in enumerate(margins) if low or high]
    return b.Slice(inputs, *map(list, zip(*parts, strict=True))) if parts else inputs


@layer(*of_each_rank("UpSampling{}D"))
def up_sampling(
    b: Builder,
    inputs: Var,
    *,
    size: Sizes,
    interpolation: str = "nearest",
    data_format: Layout = "channels_last",
    node: SourceNode,
) -> Var:
    count = spatial_rank(node)
    x, factors = to_onnx_layout(b, inputs, data_format, count), per_axis(size, count)
    if interpolation in ("nearest", "bilinear"):
        mode = "nearest" if interpolation == "nearest" else "linear"
        y = b.Resize(x, None, np.array([1, 1, *factors], np.float32), mode=mode)
        return to_keras_layout(b, y, data_format)
    require(count == 2, f"its setting 'interpolation' is {interpolation!r}, which needs images.")
    wanted = [old * factor for old, factor in zip(sizes(b, x)[2:], factors, strict=True)]
    return to_keras_layout(b, resized(b, x, wanted, interpolation), data_format)
