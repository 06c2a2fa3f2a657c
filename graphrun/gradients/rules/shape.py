"""Ops that rearrange, cut and join tensors."""

from typing import Any

import numpy as np

from graphrun.gradients.registry import Gradients, rule
from graphrun.gradients.tensors import positions, scattered_back, size_vector, unbroadcast
from graphrun.ir.builder import Builder, Var
from graphrun.ops.portable import filled, pad_axes, reshaped, shaped_like


@rule("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(b: Builder, g: Var, y: Var, x: Var, *_: Any, **__: Any) -> Var:
    return shaped_like(b, g, x)


@rule("Transpose")
def transpose(b: Builder, g: Var, y: Var, x: Var, *, perm: tuple[int, ...] = ()) -> Var:
    return b.Transpose(g, perm=np.argsort(perm).tolist() or None)


@rule("Expand")
def expand(b: Builder, g: Var, y: Var, x: Var, shape: Var) -> Var:
    target = y.shape if shape.constant is None else tuple(shape.constant.reshape(-1).tolist())
    return unbroadcast(b, g, x, [target])


@rule("Tile")
def tile(b: Builder, g: Var, y: Var, x: Var, *_: Var) -> Var:
    """Each axis of `g` is split into its copies, which are summed, and the axis of `x`."""
    repeats = b.Shape(y) / b.Max(b.Shape(x), 1)
    pairs = b.Concat(b.Unsqueeze(repeats, [1]), b.Unsqueeze(b.Shape(x), [1]), axis=1)
    copies = b.Range(0, b.Size(pairs), 2)
    return b.ReduceSum(reshaped(b, g, b.Reshape(pairs, [-1])), copies, keepdims=0)


@rule("Concat")
def concat(b: Builder, g: Var, y: Var, *parts: Var, axis: int) -> Gradients:
    return b.Split(g, [size_vector(b, x, axis) for x in parts], axis=axis, outputs=len(parts))


@rule("Split", all_outputs=True)
def split(b: Builder, g: Gradients, y: list[Var], *_: Any, axis: int = 0, **__: Any) -> Var:
    pairs = zip(g, y, strict=True)
    return b.Concat(*(filled(b, x, 0) if part is None else part for part, x in pairs), axis=axis)


@rule("Slice")
def slice_tensor(
    b: Builder,
    g: Var,
    y: Var,
    x: Var,
    starts: Var,
    ends: Var,
    axes: Var | None = None,
    steps: Var | None = None,
) -> Var:
    if steps is not None and (steps.constant is None or (steps.constant != 1).any()):
        return scattered_back(b, g, b.Slice(positions(b, x), starts, ends, axes, steps), x)
    starts = starts.astype(np.int64)
    axes = b.Range(0, b.Size(starts), 1) if axes is None else axes.astype(np.int64)
    sizes, kept = b.Gather(b.Shape(x), axes), b.Gather(b.Shape(y), axes)
    before = b.Min(b.Max(b.Where(starts < 0, starts + sizes, starts), 0), sizes)
    return pad_axes(b, g, b.Concat(before, sizes - before - kept, axis=0), None, axes)


@rule("Pad")
def pad(
    b: Builder,
    g: Var,
    y: Var,
    x: Var,
    pads: Var,
    value: Var | None = None,
    axes: Var | None = None,
    *,
    mode: str,
) -> Gradients:
    if mode == "constant":
        inner = pad_axes(b, g, -pads, None, axes)
        margin = pad_axes(b, filled(b, x, 0), pads, 1, axes)
    else:
        inner = scattered_back(b, g, pad_axes(b, positions(b, x), pads, None, axes, mode=mode), x)
        margin = filled(b, g, 0)
    if value is None:
        return [inner]
    return inner, None, b.Expand(b.ReduceSum(g * margin, keepdims=0), b.Shape(value))


@rule("CenterCropPad")
def center_crop_pad(
    b: Builder, g: Var, y: Var, x: Var, shape: Var, *, axes: tuple[int, ...] = ()
) -> Var:
    sizes = b.Gather(b.Shape(x), axes) if axes else b.Shape(x)
    return b.CenterCropPad(g, sizes, axes=axes or None)


@rule("Trilu")
def triangle(b: Builder, g: Var, y: Var, x: Var, k: Var | None = None, *, upper: int) -> Var:
    return b.Trilu(g, k, upper=upper)


@rule("ReverseSequence")
def reverse_sequence(b: Builder, g: Var, y: Var, x: Var, lengths: Var, **axes: int) -> Var:
    return b.ReverseSequence(g, lengths, **axes)


@rule("SpaceToDepth")
def space_to_depth(b: Builder, g: Var, y: Var, x: Var, **attributes: Any) -> Var:
    return b.DepthToSpace(g, **attributes)


@rule("DepthToSpace")
def depth_to_space(b: Builder, g: Var, y: Var, x: Var, *, blocksize: int, mode: str = "DCR") -> Var:
    """Only from opset 28 has SpaceToDepth the other mode."""
    if mode == "DCR":
        return b.SpaceToDepth(g, blocksize=blocksize)
    rows, columns = size_vector(b, x, 2), size_vector(b, x, 3)
    blocks = reshaped(b, g, [b.Shape(y, end=2), rows, blocksize, columns, blocksize])
    return shaped_like(b, b.Transpose(blocks, perm=[0, 1, 3, 5, 2, 4]), x)
