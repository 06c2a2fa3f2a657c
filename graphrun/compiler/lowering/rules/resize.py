"""Resize, one axis at a time."""

from typing import Any

import numpy as np

from graphrun.compiler.lowering.arrays import Array, ArraySpec, empty, tables
from graphrun.compiler.lowering.guards import example, is_fixed, typical
from graphrun.compiler.lowering.launches import FLOAT, needs
from graphrun.compiler.lowering.rules.indexing import along_axis, take
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.compiler.lowering.strides import Ints, axis_order
from graphrun.compiler.program import recipes
from graphrun.kernels.indexing import (
    interpolate_columns,
    interpolate_rows,
)
from graphrun.ops.common import ints, normal_axes
from graphrun.ops.resampling import AxisTaps
from graphrun.ops.resize import resized_shape

# With these, an output element's source does not depend on how long the axis is.
_LOCAL_MODES = ("asymmetric", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")


@rule("Resize")
def resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    dims: Array | None = None,
    *,
    extrapolation_value: float = 0.0,
    **attributes: Any,
) -> Array:
    mode = attributes["coordinate_transformation_mode"]
    needs(x.size and mode != "tf_crop_and_resize", "it crops")
    factors = tuple(scales.value.ravel().tolist()) if scales and scales.size else None
    wanted = tuple(ints(dims.elements)) if dims and dims.size else ()
    needs(all(each is None or each.ndim == 1 for each in (scales, dims)))
    is_regular = attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if not is_regular or attributes.get("antialias") or mode == "tf_half_pixel_for_nn":
        x, wanted = x.view(tuple(map(int, x.shape)), x.strides), tuple(map(int, wanted))
    settings, given = (tuple(attributes.items()), factors, x.ndim), (*x.shape, *wanted)
    plan = recipes.resize_plan(*settings, *map(example, given))
    lengths = {taps.axis: taps.size for taps in plan}
    if not is_fixed(*given):
        lengths = _lengths(x, attributes.get("axes"), factors, wanted)
        needs(lengths.keys() == {taps.axis for taps in plan})
    needs(all(lengths.values()))
    is_local = mode in _LOCAL_MODES or is_fixed(*given)
    if (
        plan
        and is_local
        and all(
            _only_repeats(taps, x.shape[taps.axis], lengths[taps.axis], factors) for taps in plan
        )
    ):
        return _repeated(x, {taps.axis: taps.size // example(x.shape[taps.axis]) for taps in plan})
    specs = [
        ArraySpec(dtype, (lengths[taps.axis], taps.indices.shape[1]))
        for taps in plan
        for dtype in (np.dtype(np.int64), FLOAT)
    ]
    looked_up = tables(recipes.resize_tables, settings, given, *specs) if plan else []
    passes = zip(plan, looked_up[::2], looked_up[1::2], strict=True)
    # Along the fastest axis it is slowest, so that is done while the array is smallest.
    for taps, indices, weights in sorted(passes, key=lambda each: _resize_order(each[0], x)):
        if taps.weights is None:
            x = take(x, indices, taps.axis)
        else:
            needs(x.dtype == FLOAT, "it blends only float32")
            arguments = indices, weights, indices.shape[1]
            x = along_axis(
                x, taps.axis, indices.shape[0], (interpolate_rows, interpolate_columns), *arguments
            )
    return x


def _lengths(x: Array, axes: Ints | None, factors: Any, wanted: Ints) -> dict[int, int]:
    """The new length of each axis that changes."""
    shape = resized_shape(x, scales=factors, sizes=wanted, axes=axes)
    lengths = {axis: length for axis, length in enumerate(shape) if length != x.shape[axis]}
    for axis, factor in zip(
        normal_axes(axes or range(x.ndim), x.ndim), factors or (), strict=False
    ):
        needs(axis in lengths or factor == 1, "its scale leaves an axis as long as it was")
    return lengths


def _resize_order(taps: AxisTaps, x: Array) -> tuple[bool, int]:
    grows, stride = taps.size > example(x.shape[taps.axis]), abs(typical(x.strides[taps.axis]))
    return grows, stride if grows else -stride


def _only_repeats(taps: AxisTaps, old: int, new: int, factors: Any) -> bool:
    count = taps.size // example(old)
    if taps.weights is not None or not count or new != count * old:
        return False
    is_exact = is_fixed(old) or all(factor == int(factor) for factor in factors or ())
    return is_exact and np.array_equal(taps.indices[:, 0], np.arange(example(old)).repeat(count))


def _repeated(x: Array, counts: dict[int, int]) -> Array:
    pairs = tuple(n for axis, size in enumerate(x.shape) for n in (size, counts.get(axis, 1)))
    shape = tuple(size * counts.get(axis, 1) for axis, size in enumerate(x.shape))
    out = empty(shape, x.dtype, axis_order(x.strides))
    out.reshape(pairs)[...] = x[(slice(None), None) * x.ndim]
    return out
