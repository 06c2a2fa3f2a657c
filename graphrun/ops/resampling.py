"""Which input elements each output of a Resize reads, and their weights, from shapes alone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache, partial

import numpy as np

from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.ir.sizes import LARGEST
from graphrun.limits import reserve
from graphrun.ops.common import choose, ints, normal_axes

# Each mode's filter reaches so far to either side.
RADII = {"nearest": 0, "linear": 1, "cubic": 2}
# A scale stands for a fraction only if that has no larger a denominator.
LARGEST_DENOMINATOR = 1000


@dataclass(frozen=True, slots=True, eq=False)
class AxisTaps:
    """Along `axis`, output `o` is the sum over `t` of `weights[o, t] * x[indices[o, t]]`.

    All indices are in range. Nearest-neighbour modes have one tap and no weights. The outputs that
    `outside` marks get the extrapolation value instead.
    """

    axis: int
    indices: Tensor
    weights: Tensor | None = None
    outside: Tensor | None = None

    @property
    def size(self) -> int:
        return len(self.indices)


@dataclass(frozen=True, slots=True)
class _Stretch:
    """One axis, going from `old` elements to `new`. Exact fractions make ties fall as meant."""

    old: int
    new: int
    scale: Fraction
    start: float
    end: float

    def back(self, at: Tensor) -> Tensor:
        return at * float(self.scale.denominator) / float(self.scale.numerator)

    def half_pixel(self, at: Tensor) -> Tensor:
        return self.back(at + 0.5) - 0.5

    def half_pixel_symmetric(self, at: Tensor) -> Tensor:
        return self.back(at - (self.new - 1) / 2) + (self.old - 1) / 2

    def pytorch_half_pixel(self, at: Tensor) -> Tensor:
        return self.half_pixel(at) if self.new > 1 else at

    def tf_half_pixel_for_nn(self, at: Tensor) -> Tensor:
        return self.back(at + 0.5)

    def align_corners(self, at: Tensor) -> Tensor:
        return at * (self.old - 1) / (self.new - 1) if self.new > 1 else at

    def tf_crop_and_resize(self, at: Tensor) -> Tensor:
        first, last = self.start * (self.old - 1), self.end * (self.old - 1)
        return np.linspace(first, last, self.new) if self.new > 1 else at + (first + last) / 2


_TRANSFORMS: dict[str, Callable[[_Stretch, Tensor], Tensor]] = {
    "half_pixel": _Stretch.half_pixel,
    "half_pixel_symmetric": _Stretch.half_pixel_symmetric,
    "pytorch_half_pixel": _Stretch.pytorch_half_pixel,
    "tf_half_pixel_for_nn": _Stretch.tf_half_pixel_for_nn,
    "align_corners": _Stretch.align_corners,
    "asymmetric": _Stretch.back,
    "tf_crop_and_resize": _Stretch.tf_crop_and_resize,
}

_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def linear_weight(distance: Tensor) -> Tensor:
    return np.maximum(1 - np.abs(distance), 0)


def cubic_weight(distance: Tensor, a: float) -> Tensor:
    """Keys's cubic convolution kernel."""
    d = np.minimum(np.abs(distance), 2)
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) ** 2)


def resize_taps(
    shape: tuple[int, ...],
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> list[AxisTaps]:
    """The taps of each axis that Resize changes, from opset 11 on."""
    radius = choose("mode", mode, RADII)
    rounding = choose("nearest_mode", nearest_mode, _ROUNDINGS)
    locate = choose("coordinate_transformation_mode", coordinate_transformation_mode, _TRANSFORMS)
    weight = linear_weight if mode == "linear" else partial(cubic_weight, a=cubic_coeff_a)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    axes = normal_axes(axes or range(len(shape)), len(shape))
    lengths = [shape[axis] for axis in axes]
    stretches = _stretches(lengths, roi if crops else None, scales, sizes, keep_aspect_ratio_policy)
    resized = dict(enumerate(shape)) | {a: s.new for a, s in zip(axes, stretches, strict=True)}
    reserve(resized.values())
    result = []
    for axis, stretch in zip(axes, stretches, strict=True):
        reserve((stretch.new, 4), 8)
        outputs = np.arange(stretch.new, dtype=np.float64)
        at = locate(stretch, outputs) if stretch.new else outputs
        if stretch.new == stretch.old and np.array_equal(at, outputs):
            continue
        outside = (at < 0) | (at > stretch.old - 1) if crops else None
        at = at.clip(0, stretch.old - 1) if crops else at
        if radius and stretch.new:
            zoom = min(stretch.scale, Fraction(1)) if antialias else Fraction(1)
            indices, weights = _filter_taps(at, stretch.old, weight, radius, zoom, exclude_outside)
        else:
            indices, weights = rounding(at)[:, None], None
        indices = indices.clip(0, stretch.old - 1).astype(np.intp)
        result.append(AxisTaps(axis, indices, weights, outside))
    return result


def upsample_taps(shape: tuple[int, ...], scales: Tensor, *, mode: str) -> list[AxisTaps]:
    """The taps of Upsample, and of Resize at opset 10.

    The standard leaves their coordinates open. They are asymmetric in practice, and the nearest
    element is the one below on an axis that grows, and the one above on an axis that shrinks.
    """
    choose("mode", mode, {"nearest": 0, "linear": 1})
    plan = partial(resize_taps, shape, mode=mode, coordinate_transformation_mode="asymmetric")
    below, above = (plan(scales=scales, nearest_mode=rounding) for rounding in ("floor", "ceil"))
    return [up if scales[up.axis] < 1 else down for down, up in zip(below, above, strict=True)]


def _filter_taps(
    at: Tensor,
    length: int,
    weight: Callable[[Tensor], Tensor],
    radius: int,
    zoom: Fraction,
    exclude_outside: int,
) -> tuple[Tensor, Tensor]:
    """The neighbours of each position. A `zoom` below 1 widens the filter against aliasing."""
    reach = math.ceil(radius / zoom)
    reserve((len(at), 2 * reach), 8)
    indices = np.floor(at)[:, None] + np.arange(1 - reach, 1 + reach)
    weights = weight((indices - at[:, None]) * float(zoom))
    if exclude_outside:
        weights[(indices < 0) | (indices >= length)] = 0
    return indices, weights / weights.sum(axis=1, keepdims=True)


def _stretches(
    lengths: list[int], roi: Tensor | None, scales: Tensor | None, sizes: Tensor | None, policy: str
) -> list[_Stretch]:
    rank = len(lengths)
    # Opset 11 cannot leave out `roi` or `scales`, so an empty tensor means the same.
    roi, scales, sizes = (None if t is None or not t.size else t for t in (roi, scales, sizes))
    require((scales is None) != (sizes is None), "it needs either scales or sizes, and not both")
    bounds = [0.0] * rank + [1.0] * rank if roi is None else _entries("roi", roi, 2 * rank)
    starts, ends = bounds[:rank], bounds[rank:]
    if sizes is not None:
        _entries("sizes", sizes, rank)
        factors, counts = _fitted(lengths, ints(sizes), policy)
    elif scales is not None:
        given = _entries("scales", scales, rank)
        require(min(given) > 0, f"its scales {given} must be positive")
        factors = [simple_fraction(scale) for scale in given]
        counts = list(map(scaled_length, lengths, factors))
        if roi is not None:
            counts = list(map(_cropped_length, lengths, factors, starts, ends))
        if counts == lengths:  # Scales too near 1 to change the shape change nothing.
            factors = [Fraction(1)] * rank
    return list(map(_Stretch, lengths, counts, factors, starts, ends))


def scaled_length(length: int, factor: Fraction) -> int:
    return length * factor.numerator // factor.denominator


def _cropped_length(length: int, factor: Fraction, start: float, end: float) -> int:
    """It is worked out in floats, as the kernel must. That is exact for simple fractions."""
    (n, m), (a, b), (c, d) = (
        (float(each), 1.0)
        if each.denominator > LARGEST_DENOMINATOR
        else map(float, each.as_integer_ratio())
        for each in (factor, simple_fraction(start), simple_fraction(end))
    )
    return math.floor(min(length * n * abs(c * b - a * d) / (m * b * d), LARGEST))


def _fitted(lengths: list[int], sizes: list[int], policy: str) -> tuple[list[Fraction], list[int]]:
    """The scales and the output's sizes that `sizes` asks for."""
    policies = {"stretch": None, "not_larger": min, "not_smaller": max}
    pick = choose("keep_aspect_ratio_policy", policy, policies)
    require(min(sizes) >= 0, f"its sizes {sizes} cannot be negative")
    pairs = list(zip(sizes, lengths, strict=True))
    require(all(old or not new for new, old in pairs), "it cannot enlarge an empty axis")
    factors = [Fraction(new, old) if old else Fraction(1) for new, old in pairs]
    if pick is None:
        return factors, sizes
    factor = pick(factors)
    return [factor] * len(sizes), [math.floor(factor * old + Fraction(1, 2)) for old in lengths]


def _entries(name: str, values: Tensor, count: int) -> list[float]:
    require(values.shape == (count,), f"its {name} must be a vector of {count} entries")
    entries = values.astype(np.float64).tolist()
    require(all(map(math.isfinite, entries)), f"its {name} {entries} must be finite")
    return entries


@lru_cache(maxsize=256)
def simple_fraction(number: float) -> Fraction:
    """The simple fraction that a float32 stands for: 10 elements scaled by 0.7 are 7, not 6."""
    denominators = np.arange(1, LARGEST_DENOMINATOR + 1)
    with np.errstate(over="ignore"):
        numerators = np.rint(number * denominators)
        (fits,) = ((numerators / denominators).astype(np.float32) == np.float64(number)).nonzero()
    return Fraction(int(numerators[fits[0]]), int(fits[0]) + 1) if fits.size else Fraction(number)
