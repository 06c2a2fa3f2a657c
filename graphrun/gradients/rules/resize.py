"""Resize.

It is linear, and works on one axis at a time. So resizing an identity matrix in the same way
gives the weights along an axis, in every mode, and for sizes that are known only at run time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from graphrun.gradients.registry import rule
from graphrun.gradients.rules.indexing import summed_along
from graphrun.gradients.tensors import fixed_size, size_vector
from graphrun.ir.builder import Builder, Var
from graphrun.ops.common import normal_axes
from graphrun.ops.portable import cast_like, flat, rank_of, size_of, sliced

# Resizes the last axis of a tensor of rank 4, as the node does one axis of its input.
Probe = Callable[[Var], Var]


@rule("Resize")
def resize(
    b: Builder,
    g: Var,
    y: Var,
    x: Var,
    roi: Var | None = None,
    scales: Var | None = None,
    sizes: Var | None = None,
    *,
    axes: tuple[int, ...] = (),
    extrapolation_value: float,
    keep_aspect_ratio_policy: str = "stretch",
    **manner: Any,
) -> Var:
    axes = normal_axes(axes or range(rank_of(x)), rank_of(x))
    transform = manner["coordinate_transformation_mode"]
    roi = _given(roi) if transform == "tf_crop_and_resize" else None
    scales, sizes = _given(scales), _given(sizes)
    if shifts := transform == "tf_half_pixel_for_nn":  # Opset 13 dropped it.
        manner["opset"] = 11
    if sizes is not None and keep_aspect_ratio_policy != "stretch":
        manner["keep_aspect_ratio_policy"] = keep_aspect_ratio_policy
        return _with_one_scale(b, g, x, roi, sizes, axes, manner)

    def probe(at: int, line: Var) -> Var:
        region: Any = np.zeros(0, np.float32) if "opset" in manner else None
        if roi is not None:
            start, end = b.Gather(roi, [at]), b.Gather(roi, [at + len(axes)])
            region = b.Concat([0, 0, 0], start, [1, 1, 1], end, axis=0)
        if sizes is None:
            return b.Resize(line, region, _probe_scales(b, x, y, scales, at), **manner)
        shape = [b.Shape(line, end=3), b.Gather(sizes, [at])]
        return b.Resize(line, region, region if "opset" in manner else None, shape, **manner)

    copies = manner["mode"] == "nearest" and roi is None
    for at, axis in enumerate(axes):
        if shifts:
            g = _along(
                b, g, x, axis, partial(_probe_with_repeated_rows, b, partial(probe, at)), copies
            )
        elif roi is not None or not _keeps(x, y, axis, scales if sizes is None else None, at):
            g = _along(b, g, x, axis, partial(probe, at), copies)
    return g


def _probe_with_repeated_rows(b: Builder, probe: Probe, lines: Var) -> Var:
    """Probe a resize that shifts every axis by half a step. Amid its copies, a row stays put."""
    rows = b.Range(0, 4 * size_of(b, lines, 1), 1) / 4
    return sliced(b, probe(b.Gather(lines, rows, axis=1)), 1, 1, step=4)


def _given(x: Var | None) -> Var | None:
    """`x`, or None if it is empty: opset 11 has no other way to leave out `roi` or `scales`."""
    return None if x is None or x.shape == (0,) else x


def _probe_scales(b: Builder, x: Var, y: Var, scales: Var | None, at: int) -> Var:
    """The probe's scales. Resize ignores scales that leave the whole shape as it is.

    So the probe's third axis doubles just when the node changes the shape.
    """
    changes = b.Min(b.ReduceSum(abs(b.Shape(y) - b.Shape(x))), 1)
    return b.Concat([1, 1], (changes + 1).astype(np.float32), b.Gather(scales, [at]), axis=0)


def _keeps(x: Var, y: Var, axis: int, scales: Var | None, at: int) -> bool:
    """Whether it is known that the node leaves the axis as it is."""
    if scales is not None:
        return scales.constant is not None and scales.constant[at] == 1
    return fixed_size(x, axis) is not None and fixed_size(x, axis) == fixed_size(y, axis)


def _along(b: Builder, g: Var, x: Var, axis: int, probe: Probe, copies: bool) -> Var:
    length = size_vector(b, x, axis)
    if not copies:
        weights = probe(b.Unsqueeze(_identity(b, length, g), [0, 2]))
        return _weighted(b, g, b.Squeeze(b.Gather(weights, 0, axis=2), [0]), axis, rank_of(x))
    # Where each output copies one element, resizing their numbers says which.
    numbers = b.Range(0, b.Squeeze(length), 1).astype(np.int32)
    sources = flat(b, b.Gather(probe(b.Unsqueeze(numbers, [0, 1, 2])), 0, axis=2))
    return summed_along(b, g, sources, x, axis)


def _with_one_scale(
    b: Builder,
    g: Var,
    x: Var,
    roi: Var | None,
    sizes: Var,
    axes: tuple[int, ...],
    manner: dict[str, Any],
) -> Var:
    """The gradient under a fixed aspect ratio. The probe has all axes that decide the scale."""
    lengths = b.Gather(b.Shape(x), list(axes))
    inner = range(2, 2 + len(axes))
    for at, axis in enumerate(axes):
        others = [place for place in inner if place != at + 2]
        identity = b.Unsqueeze(_identity(b, size_vector(b, x, axis), g), [0, *others])
        block = b.Expand(identity, [1, 1, lengths])
        is_own = [place == at for place in range(len(axes))] * 2
        region = None if roi is None else b.Where(is_own, roi, [0] * len(axes) + [1] * len(axes))
        resized = b.Resize(block, region, None, sizes, axes=inner, **manner)
        weights = b.ReduceMean(resized, [0, *others], keepdims=0)
        g = _weighted(b, g, weights, axis, rank_of(x))
    return g


def _identity(b: Builder, length: Var, like: Var) -> Var:
    numbers = b.Range(0, b.Squeeze(length), 1)
    return cast_like(b, b.Equal(b.Unsqueeze(numbers, [1]), numbers), like)


def _weighted(b: Builder, g: Var, weights: Var, axis: int, rank: int) -> Var:
    """Apply `weights` along an axis, where `weights[i, o]` is input `i`'s share in output `o`."""
    if axis == rank - 1:
        return g @ b.Transpose(weights)
    if axis == rank - 2:
        return weights @ g
    order = [*range(axis), *range(axis + 1, rank - 1), axis, rank - 1]
    return b.Transpose(weights @ b.Transpose(g, perm=order), perm=np.argsort(order).tolist())
