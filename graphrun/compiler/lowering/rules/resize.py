"""Resize, one axis at a time."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graphrun.compiler.lowering.arrays import Array, apply, constant, empty, layout_of
from graphrun.compiler.lowering.guards import is_fixed, typical
from graphrun.compiler.lowering.launches import FLOAT, NATIVE, launch, needs
from graphrun.compiler.lowering.lines import axis_as_rows
from graphrun.compiler.lowering.rules.copies import JoinedVector
from graphrun.compiler.lowering.rules.registry import Goto, fill_rule, rule
from graphrun.compiler.lowering.strides import Ints, axis_order
from graphrun.ir.dtypes import DType
from graphrun.ir.sizes import INT32_MAX, all_surely_equal, ceil_div, maximum, minimum, surely_equal
from graphrun.kernels import resize as kernels
from graphrun.kernels.language import BOOL, DOUBLE, INT, where
from graphrun.kernels.resize import CROP, ResizeMode, ScaleLimits
from graphrun.limits import reserve
from graphrun.ops.common import ints, normal_axes, with_size
from graphrun.ops.resampling import (
    LARGEST_DENOMINATOR,
    RADII,
    resize_taps,
    scaled_length,
    simple_fraction,
)
from graphrun.ops.resize import rounded_to

# With these, an output element's source does not depend on how long the axis is.
_LOCAL_MODES = ("asymmetric", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
# With these, a scale of 1 leaves an axis as it is.
_KEEPING = (*_LOCAL_MODES, "align_corners")
_UPSAMPLING: dict[str, Any] = {
    "coordinate_transformation_mode": "asymmetric",
    "nearest_mode": "floor",
}
_ELEMENTS_IN_A_BLOCK = 8192


class _ResizedAxis(NamedTuple):
    """An axis that goes from `old` elements to `new`.

    `scale` is a numerator and a denominator, as sizes or in an array. The filter reads `reach`
    elements to either side. `bounds` are the axis's start and end in the roi, if it is cropped.
    """

    axis: int
    old: int
    new: int
    scale: Ints | Array
    reach: int
    bounds: Array | None = None


@rule("Resize")
def resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    dims: Array | None = None,
    *,
    axes: Ints | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    least_scale: float = 0.0,
    **attributes: Any,
) -> Array | Goto:
    mode, chosen = _mode(**attributes), normal_axes(axes or range(x.ndim), x.ndim)
    roi = roi if mode.transform == CROP else None
    roi, scales, dims = (each if each and each.size else None for each in (roi, scales, dims))
    given = scales or dims
    needs(given and not (scales and dims) and given.shape == (len(chosen),))
    needs(roi is None or roi.shape == (2 * len(chosen),))
    needs(
        x.bits.dtype in NATIVE and (x.dtype in NATIVE - {BOOL} or not mode.radius),
        "it has no kernel for this dtype",
    )
    olds = [x.shape[axis] for axis in chosen]
    if dims:
        news, fractions = _fitted(olds, ints(dims.elements), keep_aspect_ratio_policy)
    elif scales and scales.is_constant and roi is None:
        needs(scales.value.min() >= least_scale)
        news, fractions = _scaled(olds, scales.value.tolist())
    elif scales:
        return _measured(x, chosen, scales, roi, mode, least_scale)
    reaches = [_reach(mode, *fraction) for fraction in fractions]
    plan = zip(chosen, olds, news, fractions, reaches, _bounds(roi, len(olds)), strict=True)
    return _resized(x, [_ResizedAxis(*each) for each in plan], mode)


def _measured(
    x: Array, axes: Ints, scales: Array, roi: Array | None, mode: ResizeMode, least_scale: float
) -> Goto:
    """Have a kernel work out the new lengths, for `resize_by_data`."""
    count = len(axes)
    lengths, fractions = empty((count, 2), INT), empty((count, 2), DOUBLE)
    roi = roi or constant([0] * count + [1] * count, FLOAT)
    launch(
        kernels.scaled_lengths,
        [lengths, fractions],
        constant([x.shape[axis] for axis in axes], INT),
        scales.contiguous(),
        roi.contiguous(),
        block=(count, 2),
        cycles=1000,
        may_trap=True,
        mode=mode,
        limits=ScaleLimits(least_scale, LARGEST_DENOMINATOR),
    )
    # Exporters put constant ones, for the batch and the channels, before the scales they compute.
    head = scales.buffer.head if isinstance(scales.buffer, JoinedVector) else ()
    is_plain = (
        all_surely_equal((scales.offset, *scales.strides), (0, 1)) and mode.transform in _KEEPING
    )
    rest = [at for at in range(count) if not (is_plain and head[at : at + 1] == (1,))]
    return Goto(outputs=(x, constant(rest, INT), lengths, fractions, roi))


@fill_rule("Resize", passed=5)
def resize_by_data(
    x: Array,
    changing: Array,
    lengths: Array,
    fractions: Array,
    roi: Array,
    *,
    axes: Ints | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    **attributes: Any,
) -> Array:
    mode, chosen = _mode(**attributes), normal_axes(axes or range(x.ndim), x.ndim)
    plan, bounds = [], _bounds(roi, len(chosen))
    for at in ints(changing.value):
        new = maximum(lengths[at, 0].elements.item(), 0)
        reach = maximum(lengths[at, 1].elements.item() if mode.antialias else 0, mode.radius)
        plan.append(
            _ResizedAxis(chosen[at], x.shape[chosen[at]], new, fractions[at], reach, bounds[at])
        )
    return _resized(x, plan, mode)


@rule("Upsample", since=9)
def upsample(x: Array, scales: Array, *, mode: str) -> Array | Goto:
    """Only one whose scales are not constant has not become a Resize."""
    needs(mode in ("nearest", "linear"))
    return resize(x, None, scales, least_scale=1.0, mode=mode, **_UPSAMPLING)


@fill_rule("Upsample", passed=5)
def upsample_by_data(*measured: Array, mode: str) -> Array:
    return resize_by_data(*measured, mode=mode, **_UPSAMPLING)


def _mode(
    *,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str,
    cubic_coeff_a: float = 0.0,
    exclude_outside: int = 0,
    antialias: int = 0,
    extrapolation_value: float = 0.0,
) -> ResizeMode:
    transform = coordinate_transformation_mode
    names: dict[str, Any] = {"mode": mode, "nearest_mode": nearest_mode}
    # This refuses an unknown name.
    resize_taps((1,), scales=np.ones(1), coordinate_transformation_mode=transform, **names)
    radius = RADII[mode]
    flags = bool(exclude_outside), bool(antialias and radius)
    return ResizeMode(radius, transform, nearest_mode, cubic_coeff_a, *flags, extrapolation_value)


def _bounds(roi: Array | None, count: int) -> list[Array | None]:
    """Each axis's start and end, or None where it is taken whole."""
    if roi is None:
        return [None] * count
    pairs = [roi[at::count].contiguous() for at in range(count)]
    return [None if x.is_constant and x.value.tolist() == [0, 1] else x for x in pairs]


def _scaled(olds: Sequence[int], scales: Sequence[float]) -> tuple[Sequence[int], Sequence[Ints]]:
    """The new lengths that constant scales give, and the scales as fractions."""
    needs(all(2**-32 < scale <= INT32_MAX for scale in scales), "its scales are out of range")
    factors = [simple_fraction(scale) for scale in scales]
    news = [scaled_length(old, factor) for old, factor in zip(olds, factors, strict=True)]
    # Scales too near 1 to change the shape change nothing.
    changes = minimum(1, sum(abs(new - old) for new, old in zip(news, olds, strict=True)))
    return news, [tuple(1 + changes * (n - 1) for n in f.as_integer_ratio()) for f in factors]


def _fitted(
    olds: Sequence[int], wanted: Sequence[int], policy: str
) -> tuple[Sequence[int], Sequence[Ints]]:
    """The new lengths and the scales that sizes ask for."""
    needs(policy in ("stretch", "not_larger", "not_smaller"))
    pairs = list(zip(wanted, olds, strict=True))
    needs(all(new is old or (new >= 0 and minimum(new, 1) <= old) for new, old in pairs))
    if policy == "stretch":
        return wanted, pairs
    # An empty axis has the scale 1.
    (numerator, denominator), *rest = (
        (new + 1 - minimum(old, 1), maximum(old, 1)) for new, old in pairs
    )
    for new, old in rest:
        excess = (numerator * old - new * denominator) * (1 if policy == "not_larger" else -1)
        is_better = minimum(maximum(excess, 0), 1)
        # As atoms with bounds, these do not multiply out from one axis to the next.
        numerator = maximum(numerator + is_better * (new - numerator), 0)
        denominator = maximum(denominator + is_better * (old - denominator), 1)
    news = [(2 * numerator * old + denominator) // (2 * denominator) for old in olds]
    return news, [(numerator, denominator)] * len(olds)


def _reach(mode: ResizeMode, numerator: int, denominator: int) -> int:
    """How far the filter reads. Against aliasing, it is wider on an axis that shrinks."""
    if not mode.antialias:
        return mode.radius
    return maximum(mode.radius, ceil_div(mode.radius * denominator, maximum(numerator, 1)))


def _resized(x: Array, plan: Sequence[_ResizedAxis], mode: ResizeMode) -> Array:
    lengths = {each.axis: each.new for each in plan}
    shape = tuple(lengths.get(axis, size) for axis, size in enumerate(x.shape))
    reserve(shape, x.dtype.itemsize)
    if surely_equal(math.prod(shape), 0):
        return empty(shape, x.dtype)
    counts = {each.axis: _repeats(each, mode) for each in plan}
    if not (plan := [each for each in plan if counts[each.axis] != 1]):
        return x
    # Along the fastest axis, to repeat would scatter the stores.
    if all(counts.values()) and not any(surely_equal(x.strides[each.axis], 1) for each in plan):
        return _repeated(x, counts)
    y, flags = x if mode.radius else x.bits, []
    final, real = y.dtype, FLOAT if x.dtype == FLOAT or not mode.radius else DOUBLE
    for at, each in enumerate(sorted(plan, key=lambda each: _pass_order(each, x)), 1):
        *table, is_outside = _taps(each, mode, real)
        y = _resized_axis(y, each, table, real if mode.radius and at < len(plan) else final, mode)
        flags += [is_outside[(..., *[None] * (x.ndim - 1 - each.axis))]] if each.bounds else []
    for is_outside in flags:
        filler = constant(rounded_to(np.array(mode.extrapolation_value), np.empty(0, x.dtype))).bits
        y = apply(where, is_outside, filler, y, dtype=y.dtype)
    return y.bits_as(x.dtype)


def _repeats(each: _ResizedAxis, mode: ResizeMode) -> int:
    """How often each element is repeated, if for all sizes the axis has only that done. Else 0."""
    count = typical(each.new) // max(typical(each.old), 1)
    if each.bounds or isinstance(each.scale, Array) or not surely_equal(each.new, count * each.old):
        return 0
    if not surely_equal(each.scale[0], count * each.scale[1]):
        return 0
    if count == 1:
        return int(mode.transform != "tf_half_pixel_for_nn")
    if mode.radius or not count or not (mode.transform in _LOCAL_MODES or is_fixed(each.old)):
        return 0
    length = 3 if mode.transform in _LOCAL_MODES else each.old
    names: dict[str, Any] = {
        "coordinate_transformation_mode": mode.transform,
        "nearest_mode": mode.rounding,
    }
    (taps,) = resize_taps((length,), sizes=np.array([length * count]), **names)
    return count * np.array_equal(taps.indices[:, 0], np.arange(length).repeat(count))


def _repeated(x: Array, counts: dict[int, int]) -> Array:
    pairs = tuple(n for axis, size in enumerate(x.shape) for n in (size, counts.get(axis, 1)))
    shape = tuple(size * counts.get(axis, 1) for axis, size in enumerate(x.shape))
    out = empty(shape, x.dtype, axis_order(x.strides))
    steps = (n for at, step in enumerate(out.strides) for n in (step * counts.get(at, 1), step))
    out.view(pairs, tuple(steps))[...] = x[(slice(None), None) * x.ndim]
    return out


def _pass_order(each: _ResizedAxis, x: Array) -> tuple[bool, int]:
    """Along the fastest axis it is slowest, so that is done while the array is smallest."""
    # A batch or channels that come from data most likely stay as they are.
    may_grow = each.axis >= min(2, x.ndim - 2) or is_fixed(each.new)
    grows = may_grow and typical(each.new) >= typical(each.old)
    stride = abs(typical(x.strides[each.axis]))
    return grows, stride if grows else -stride


def _taps(each: _ResizedAxis, mode: ResizeMode, real: DType) -> list[Array]:
    """Launch `resize_taps`. Gives the indices, the weights, how many taps to read, and whether
    each output lies outside the input."""
    shape = maximum(2 * each.reach, 1), each.new
    indices, weights, used = empty(shape, INT), empty(shape, real), empty((1,), INT)
    is_outside = empty((each.new,), BOOL)
    launch(
        kernels.resize_taps,
        [indices, weights, is_outside[None]],
        (each.old, each.new),
        each.scale if isinstance(each.scale, Array) else constant(each.scale, INT),
        each.bounds or constant([0, 1], FLOAT),
        used,
        block=(shape[0], 4096),
        cycles=4 * indices.size,
        may_trap=mode.transform == CROP,
        mode=mode,
    )
    return [indices, weights, used, is_outside]


def _resized_axis(
    x: Array, each: _ResizedAxis, table: Sequence[Array], dtype: DType, mode: ResizeMode
) -> Array:
    order = layout_of(x.shape, [x]) or tuple(range(x.ndim))
    out = empty(with_size(x.shape, each.axis, each.new), dtype, order)
    matrices = axis_as_rows(each.axis, out, x)
    by_rows = surely_equal(matrices[0].strides[-1], 1) and typical(matrices[0].shape[-1]) > 1
    matrices = matrices if by_rows else [m.moveaxis(-2, -1) for m in matrices]
    width = maximum(minimum(matrices[0].shape[-1], _ELEMENTS_IN_A_BLOCK), 1)
    taps = table[0].shape[0]
    launch(
        kernels.resize_rows if by_rows else kernels.resize_columns,
        matrices,
        *table,
        each.new,
        block=(_ELEMENTS_IN_A_BLOCK // width, width),
        cycles=out.size * taps // (4 if by_rows else 1),
        blends=bool(mode.radius),
    )
    return out
