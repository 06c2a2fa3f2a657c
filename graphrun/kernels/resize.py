"""Resize along one axis: a kernel that makes the table of taps, and two that apply it.

Coordinates are worked out in float64 with the very operations of `ops/resampling.py`, so that ties
fall the same way.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from graphrun.kernels.language import (
    DOUBLE,
    FLOAT,
    INT,
    Number,
    Pointer,
    Span,
    Value,
    Variable,
    constant,
    fma,
    larger,
    loop,
    loop_while,
    smaller,
    spans,
    vector,
    when,
    where,
)
from graphrun.kernels.language.values import DType
from graphrun.kernels.maths import clamp
from graphrun.kernels.task import Access, Matrix, Task

CROP = "tf_crop_and_resize"


class ResizeMode(NamedTuple):
    """A Resize's attributes. The filter's `radius` is 0 for nearest, 1 for linear, 2 for cubic."""

    radius: int
    transform: str
    rounding: str
    cubic_coeff_a: float
    exclude_outside: bool
    antialias: bool
    extrapolation_value: float


class ScaleLimits(NamedTuple):
    """The least scale that an op takes, and the largest denominator of a simple fraction."""

    least_scale: float
    largest_denominator: int


class _Axis(NamedTuple):
    """An axis that goes from `old` elements to `new`. Its scale is `numerator / denominator`."""

    old: Value
    new: Value
    numerator: Value
    denominator: Value
    start: Value
    end: Value

    def source(self, at: Value, transform: str) -> Value:
        """Return the input coordinate of each output index."""
        old, new = self.old, self.new
        match transform:
            case "asymmetric":
                return self._back(at)
            case "half_pixel":
                return self._back(at + 0.5) - 0.5
            case "half_pixel_symmetric":
                return self._back(at - (new - 1) / 2) + (old - 1) / 2
            case "pytorch_half_pixel":
                return where(new > 1, self._back(at + 0.5) - 0.5, at)
            case "tf_half_pixel_for_nn":
                return self._back(at + 0.5)
            case "align_corners":
                return where(new > 1, at * (old - 1) / (new - 1), at)
        first, last = self.start * (old - 1), self.end * (old - 1)
        spaced = where(at.equals(new - 1), last, at * ((last - first) / (new - 1)) + first)
        return where(new > 1, spaced, at + (first + last) / 2)

    def is_unchanged(self, transform: str) -> Value:
        """Whether each output is the input at the same index, as it is if both ends are."""
        first, last = (self.source(at, transform).equals(at) for at in (0 * self.new, self.new - 1))
        return self.new.equals(self.old) & first & last

    def _back(self, at: Value) -> Value:
        return at * self.denominator / self.numerator


_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "round_prefer_floor": lambda at: (at - 0.5).apply("ceil"),
    "round_prefer_ceil": lambda at: (at + 0.5).apply("floor"),
    "floor": lambda at: at.apply("floor"),
    "ceil": lambda at: at.apply("ceil"),
}


def cubic_weight(distance: Value, a: float) -> Value:
    """Evaluate Keys's cubic convolution kernel."""
    d = smaller(2.0, abs(distance))
    return where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * ((d - 2) * (d - 2)))


def scaled_lengths(
    task: Task,
    olds: Pointer,
    scales: Pointer,
    roi: Pointer,
    *,
    mode: ResizeMode,
    limits: ScaleLimits,
) -> None:
    """Work out what scales do to each axis, which is a row. Matrices: its new length and the reach
    of its filter; and its scale, as a numerator and a denominator."""
    (lengths, fractions), is_changed = task.matrices, Variable(0)
    with loop(*task.rows) as axis:
        old, scale = olds[axis], scales[axis].to(DOUBLE)
        with when(~((scale > 0) & (scale < math.inf))):
            task.trap("its scales must be positive and finite, but one is {}", scale)
        with when((scale > 0) & (scale < limits.least_scale)):
            task.trap("its scales must be at least 1. To shrink, use Resize")
        numerator, denominator = _simple_fraction(scale, limits)
        if mode.transform == CROP:
            ends = roi[axis], roi[axis + task.rows.stop]
            _check_roi(task, *ends)
            (a, b), (c, d) = (_simple_fraction(end.to(DOUBLE), limits) for end in ends)
            new = (old.to(DOUBLE) * numerator * abs(c * b - a * d) / (denominator * b * d)).apply(
                "floor"
            )
        else:
            new = (old.to(DOUBLE) * numerator / denominator).apply("floor")
            # A long axis's product is rounded, perhaps up to a whole number. Its halves' are exact.
            high, low = ((old & bits).to(DOUBLE) * numerator for bits in (-1 << 16, 0xFFFF))
            new -= (high - new * denominator + low < 0).to(DOUBLE)
        reach = (mode.radius * denominator / numerator).apply("ceil")
        for at, count in enumerate((new, where(new > 0, reach, 0.0))):
            lengths.row(axis)[at] = smaller(larger(count, 0.0), 2.0**56).to(INT)
        fractions.row(axis)[0], fractions.row(axis)[1] = numerator, denominator
        is_changed += lengths.row(axis)[0].differs(old).to(INT)
    with when(is_changed.equals(0)), loop(*task.rows) as axis:
        fractions.row(axis)[0] = fractions.row(axis)[1] = 1.0


def _check_roi(task: Task, start: Value, end: Value) -> None:
    with when((start - start + (end - end)).is_nan()):
        task.trap("its roi must be finite, but holds {} and {}", start, end)


def _simple_fraction(number: Value, limits: ScaleLimits) -> tuple[Value, Value]:
    """Return the numerator and the denominator of `ops.resampling.simple_fraction`, or those times
    a power of two."""
    tried = Variable(constant(1, DOUBLE, 1))

    def fits() -> Value:
        return ((number * tried).apply("rint") / tried).to(FLOAT).to(DOUBLE).equals(number)

    with loop_while(lambda: ~fits() & (tried < limits.largest_denominator)):
        tried += 1
    is_simple = fits()
    return where(is_simple, (number * tried).apply("rint"), number), where(is_simple, tried, 1.0)


def resize_taps(
    task: Task,
    lengths: tuple[Value, Value],
    scale: Pointer,
    bounds: Pointer,
    used: Pointer,
    *,
    mode: ResizeMode,
) -> None:
    """Fill in the taps of an axis. Matrices, with a row for each tap and a column for each output:
    indices, weights, and whether the output lies outside the input.

    `lengths` are the old and the new, `scale` is a fraction, and `bounds` are the axis's roi.
    `used` gets the number of taps to read, which is 1 if the axis stays as it is.
    """
    indices, weights, outside = task.matrices
    axis = _Axis(*(x.to(DOUBLE) for x in (*lengths, scale[0], scale[1], bounds[0], bounds[1])))
    is_unchanged, last = axis.is_unchanged(mode.transform), axis.old - 1
    if mode.transform == CROP:
        _check_roi(task, bounds[0], bounds[1])
    used[0] = where(is_unchanged, 1, task.rows.stop)
    for span in spans(*task.columns):
        at = axis.source(vector(span.indices()).to(DOUBLE), mode.transform)
        if mode.transform == CROP:
            outside[0, span] = (at < 0) | (at > last)
            at = clamp(at, 0.0, last)
        if mode.radius:
            _filter_taps(task, span, at, axis, mode)
        else:
            indices[0, span] = _index(_ROUNDINGS[mode.rounding](at), last)
        with when(is_unchanged):
            indices[0, span] = vector(span.indices())
            weights[0, span] = constant(1, weights.pointer.dtype)


def _index(at: Value, last: Value) -> Value:
    """Clamp a whole number, even a NaN, to an index."""
    return smaller(larger(at, 0.0), last).to(INT, fits=True)


def _filter_taps(task: Task, span: Span, at: Value, axis: _Axis, mode: ResizeMode) -> None:
    """Write the neighbours of the places `at`, with weights that add up to 1."""
    indices, weights, _ = task.matrices
    zoom = smaller(axis.numerator / axis.denominator, 1.0) if mode.antialias else 1.0
    first = at.apply("floor") + (1 - task.rows.stop // 2).to(DOUBLE)

    def weight(index: Value) -> Value:
        distance = (index - at) * zoom
        if mode.radius == 1:
            found = larger(1 - abs(distance), 0.0)
        else:
            found = cubic_weight(distance, mode.cubic_coeff_a)
        return (
            where((index < 0) | (index >= axis.old), 0.0, found) if mode.exclude_outside else found
        )

    total = Variable(constant(0, DOUBLE))
    with loop(*task.rows) as tap:
        total += weight(first + tap.to(DOUBLE))
    with loop(*task.rows) as tap:
        indices[tap, span] = _index(index := first + tap.to(DOUBLE), axis.old - 1)
        weights[tap, span] = (weight(index) / total).to(weights.pointer.dtype)


class _Taps(NamedTuple):
    """What `resize_taps` has made. A tap's row has `pitch` entries."""

    indices: Pointer
    weights: Pointer
    used: Pointer
    pitch: Value


def resize_rows(task: Task, *table: Pointer | Value, blends: bool) -> None:
    """Make each output row from the input rows that its taps name. Matrices: output, input."""
    (out, x), taps = task.matrices, _Taps(*table)  # type: ignore[arg-type]
    count = taps.used[0]
    with loop(*task.rows) as row:
        for span in spans(*task.columns):

            def term(first: Number, span: Span = span) -> tuple[Value, Value]:
                return x[taps.indices[first + row], span], taps.weights[first + row]

            out[row, span] = _blended(out, taps, count, term) if blends else term(0)[0]


def resize_columns(task: Task, *table: Pointer | Value, blends: bool) -> None:
    """Make each output column from the input columns that its taps name."""
    (out, x), taps = task.matrices, _Taps(*table)  # type: ignore[arg-type]
    count, stride = taps.used[0], 1 if x.access == Access.DENSE else x.column_stride
    for span in spans(*task.columns):
        with loop(*task.rows) as row:

            def term(first: Number, span: Span = span) -> tuple[Value, Value]:
                indices, line = taps.indices + first, x.row(row)
                sources = [line[indices[at] * stride] for at in span.indices()]
                return vector(sources), (taps.weights + first)[span]

            out[row, span] = _blended(out, taps, count, term) if blends else term(0)[0]


def _blended(
    out: Matrix, taps: _Taps, count: Value, term: Callable[[Number], tuple[Value, Value]]
) -> Value:
    """Add up `count` weighted values. `term` takes where a tap's row of the table starts."""
    total = Variable(constant(-0.0, taps.weights.dtype))
    with loop(0, count * taps.pitch, taps.pitch) as first:
        value, weight = term(first)
        total.set(fma(value.to(total.dtype), weight, total))
    return _rounded(total.get(), out.pointer.dtype)


def _rounded(x: Value, dtype: DType) -> Value:
    """Convert to the nearest value of `dtype`, as `ops.resize.rounded_to` does."""
    if dtype.kind == "f":
        return x.to(dtype)
    limits, snap = np.iinfo(dtype), 1.5 * 2**20
    whole = larger((x + snap - snap).apply("rint"), float(limits.min))
    inside = smaller(whole, math.nextafter(float(limits.max + 1), 0)).to(dtype, fits=True)
    return where(whole >= float(limits.max), limits.max, inside)
