"""Reading an image at fractional places: GridSample, AffineGrid, RoiAlign and MaxRoiPool.

Coordinates are rounded as `ops/sampling.py` and `ops/detection.py` round them.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import product
from typing import NamedTuple

from graphrun.kernels import maths
from graphrun.kernels.language import (
    DOUBLE,
    INT,
    Pointer,
    Span,
    Value,
    Variable,
    constant,
    cpu,
    fma,
    larger,
    local_array,
    loop,
    smaller,
    spans,
    vector,
    when,
    where,
)
from graphrun.kernels.language.values import DType
from graphrun.kernels.resize import cubic_weight
from graphrun.kernels.task import Task

Values = tuple[Value, ...]
# A region that takes more samples than this would hold up the run for minutes.
_MOST_SAMPLES = 2.0**28


class SampleMode(NamedTuple):
    """GridSample's attributes. With no `align_corners`, coordinates count pixels."""

    mode: str
    padding: str
    align_corners: bool | None


class _Neighbour(NamedTuple):
    """A pixel beside each of a vector of places."""

    offset: Value
    is_inside: Value
    weight: Value

    def joined(self, other: "_Neighbour") -> "_Neighbour":
        """Combine the neighbours along two axes."""
        is_inside = self.is_inside & other.is_inside
        return _Neighbour(self.offset + other.offset, is_inside, self.weight * other.weight)


def _neighbours(at: Value, length: Value, stride: Value, how: SampleMode) -> list[_Neighbour]:
    """Return the pixels along one axis that the coordinates `at` read."""
    size = length.to(at.dtype)
    if how.align_corners is not None:
        at = (at + 1) / 2 * (size - 1) if how.align_corners else ((at + 1) * size - 1) / 2
    if how.padding != "reflection":
        at = maths.clamp(at, -3.0, size + 2)
    below = at.apply("floor")
    if how.mode == "nearest":
        taps = [(at.apply("rint"), constant(1, at.dtype))]
    elif how.mode == "linear":
        taps = [(below, 1 - (at - below)), (below + 1, at - below)]
    else:
        taps = [(below + step, cubic_weight(at - below - step, -0.75)) for step in (-1, 0, 1, 2)]
    result = []
    for place, weight in taps:
        index = _padded(place, size, how)
        is_inside = (index >= 0) & (index < size)
        offset = where(is_inside, index, 0.0).to(INT, fits=True) * stride
        result.append(_Neighbour(offset, is_inside, weight))
    return result


def _padded(index: Value, size: Value, how: SampleMode) -> Value:
    if how.padding == "border":
        return maths.clamp(index, 0.0, size - 1)
    if how.padding == "zeros":
        return index
    period = larger(2 * size - 2, 1.0) if how.align_corners else 2 * size
    index = index - (index / period).apply("floor") * period
    return where(index < size, index, period - index - int(not how.align_corners))


class _Corners:
    """The pixels around a vector of places, in tables with a row for each corner."""

    def __init__(self, axes: Sequence[Sequence[_Neighbour]], is_empty: Value) -> None:
        lanes, corners = cpu().lanes, [reduce(_Neighbour.joined, each) for each in product(*axes)]
        tables = [local_array(field.dtype, len(corners) * lanes) for field in corners[0]]
        for at, corner in enumerate(corners):
            for table, field in zip(tables, corner, strict=True):
                table[Span(at * lanes)] = field
        self.offsets, self.is_inside, self.weights = tables
        self.stop = where(is_empty, 0, len(corners) * lanes)


def sample(
    task: Task, sizes: Values, strides: Values, *, how: SampleMode, along_channels: bool
) -> None:
    """Interpolate an image at some places. The rows are channels, and the columns the places.

    Matrices: the output, the image, each axis's coordinates, and perhaps a factor for each place.
    Vectors run along the places, or `along_channels`, which must then be adjacent.
    """
    out, image, *given = task.matrices
    lanes, is_empty = cpu().lanes, reduce(operator.or_, [size.equals(0) for size in sizes])
    for span in spans(*task.columns):
        places = [matrix[0, span] for matrix in given]
        axes = [_neighbours(*each, how) for each in zip(places, sizes, strides, strict=False)]
        corners, factors = _Corners(axes, is_empty), given[len(sizes) :]
        if not along_channels:
            with loop(*task.rows) as channel:
                total = _start(corners.weights[Span(0)], out.pointer.dtype, how)
                with loop(0, corners.stop, lanes) as at:
                    plane = image.row(channel)
                    pixels = vector([plane[corners.offsets[at + lane]] for lane in range(lanes)])
                    pixels = where(corners.is_inside[Span(at)], pixels, 0)
                    _add(total, pixels, corners.weights[Span(at)], how)
                out[channel, span] = math.prod(places[len(sizes) :], start=total).to(
                    out.pointer.dtype
                )
            continue
        with loop(lanes if span.count is None else span.count) as lane:
            place = span.start + lane
            scales = [each.pointer[place * each.column_stride] for each in factors]
            for channels in spans(*task.rows):
                total = _start(corners.weights[lane].spread(lanes), out.pointer.dtype, how)
                with loop(lane, corners.stop, lanes) as at, when(corners.is_inside[at]):
                    pixels = (image.pointer + corners.offsets[at])[channels]
                    _add(total, pixels, corners.weights[at], how)
                result = math.prod(scales, start=total).to(out.pointer.dtype)
                (out.pointer + place * out.column_stride)[channels] = result


def _start(weight: Value, dtype: DType, how: SampleMode) -> Variable:
    """Return a sum of no pixels, which is NaN if the place is."""
    return Variable(constant(0, dtype) if how.mode == "nearest" else weight - weight)


def _add(total: Variable, pixels: Value, weight: Value, how: SampleMode) -> None:
    total.set(pixels if how.mode == "nearest" else total + pixels.to(total.dtype) * weight)


def affine_grid(task: Task, sizes: Values, *, align_corners: bool) -> None:
    """Fill one plane of a grid. The columns are its last axis, and the rows the others.

    Matrices: the output, and the row of theta that gives this plane.
    """
    out, theta = task.matrices
    *factors, shift = (theta.pointer[at] for at in range(len(sizes) + 1))

    def centre(index: Value, size: Value) -> Value:
        steps = larger(size - 1 if align_corners else size, 1)
        return ((2 * index - (size - 1)).to(DOUBLE) / steps.to(DOUBLE)).to(shift.dtype)

    for span in spans(*task.columns):
        across = fma(centre(vector(span.indices()), sizes[-1]), factors[0], shift)
        with loop(*task.rows) as row:
            total, rest = across, row
            for size, factor in zip(sizes[-2::-1], factors[1:], strict=True):
                total, rest = fma(centre(rest % size, size), factor, total), rest // size
            out[row, span] = total


def deformed_place(
    shift: Value, tap: Value, output: Value, dilation: Value, stride: Value, before: Value
) -> Value:
    """Return where a tap of DeformConv reads, along one axis."""
    return (tap * dilation + output * stride - before).to(shift.dtype) + shift


class _Regions(NamedTuple):
    """The layout of an image [batch, height, width], and the regions to pool into `bins` each.

    For each region, `boxes` has four corners and `images` an index, their `pitches` apart.
    """

    sizes: Values
    strides: Values
    boxes: Pointer
    images: Pointer
    pitches: Values
    bins: Values
    scale: Value

    @contextmanager
    def checked(self, task: Task, roi: Value, name: str) -> Iterator[tuple[Value, list[Value]]]:
        """Give where a region's image is, and its top, left, bottom and right, if all are valid."""
        box, number = self.boxes + roi * self.pitches[0], self.images[roi * self.pitches[1]]
        corners = [box[at] * self.scale.to(box.dtype) for at in (1, 0, 3, 2)]
        is_finite = reduce(operator.and_, [abs(corner) < math.inf for corner in corners])
        is_known = (number >= 0) & (number.to(DOUBLE) < self.sizes[0].to(DOUBLE))
        with when(~is_known):
            task.trap(f"its {name} holds {{}}, outside the range [0, {{}})", number, self.sizes[0])
        with when(~is_finite):
            task.trap("its rois and spatial_scale must be finite")
        with when(is_known & is_finite):
            yield number.to(INT) * self.strides[0], corners


def roi_align(
    task: Task, sampling_ratio: Value, *arguments: Value, is_max: bool, is_half_pixel: bool
) -> None:
    """Pool each bin of each region from interpolated samples.

    Matrices, whose columns are channels: the output, with a row for each line of bins, and the
    image, with rows one element apart.
    """
    (out, x), regions = task.matrices, _Regions(*arguments)  # type: ignore[arg-type]
    dtype, (height, width), shift = out.pointer.dtype, regions.bins, 0.5 * is_half_pixel
    with loop(*task.rows) as row, regions.checked(task, row // height, "batch_indices") as region:
        image, (*starts, bottom, right) = region[0], [corner - shift for corner in region[1]]
        extents = [stop - start for start, stop in zip(starts, (bottom, right), strict=True)]
        steps = [
            (extent if is_half_pixel else larger(extent, 1.0)) / bins.to(dtype)
            for extent, bins in zip(extents, regions.bins, strict=True)
        ]
        grid = [
            where(sampling_ratio > 0, sampling_ratio.to(dtype), larger(step.apply("ceil"), 0.0))
            for step in steps
        ]
        samples = grid[0] * grid[1]
        is_feasible = samples * (height * width).to(dtype) <= _MOST_SAMPLES
        with when(~is_feasible):
            task.trap("its roi {} takes too many samples: {} for each bin", row // height, samples)
        counts = [where(is_feasible & (samples > 0), each, 0.0).to(INT) for each in grid]

        def neighbours(axis: int, bin_at: Value, at: Value) -> list[tuple[Value, Value]]:
            start, step, size = starts[axis], steps[axis], regions.sizes[1 + axis]
            place = start + bin_at.to(dtype) * step + (at.to(dtype) + 0.5) * step / grid[axis]
            is_inside = ((place >= -1) & (place <= size.to(dtype))).to(dtype)
            place = smaller(larger(place, 0.0), (size - 1).to(dtype))
            part, below = place - place.apply("floor"), place.to(INT, fits=True)
            return [
                (smaller(below + side, size - 1) * regions.strides[1 + axis], weight * is_inside)
                for side, weight in enumerate((1 - part, part))
            ]

        with loop(width) as column:
            result = out.row(row) + column * out.column_stride
            for span in spans(*task.columns):
                result[span] = where(samples > 0, constant(-math.inf if is_max else 0, dtype), 0.0)
            with loop(counts[0]) as down, loop(counts[1]) as across:
                pairs = product(neighbours(0, row % height, down), neighbours(1, column, across))
                taps = [(image + (a + b), u * v) for (a, u), (b, v) in pairs]
                for span in spans(*task.columns):
                    terms = [x[pixel, span] * weight for pixel, weight in taps]
                    if is_max:
                        result[span] = reduce(maths.maximum, terms, result[span])
                    else:
                        result[span] = fma(sum(terms[1:], terms[0]), 1 / samples, result[span])


def max_roi_pool(task: Task, *arguments: Value) -> None:
    """Take the maximum of each bin of each region. The matrices are `roi_align`'s."""
    (out, x), regions = task.matrices, _Regions(*arguments)  # type: ignore[arg-type]
    dtype, (height, width) = out.pointer.dtype, regions.bins
    with (
        loop(*task.rows) as row,
        regions.checked(task, row // height, "rois' batch index") as region,
    ):
        halves = [constant(0.5, dtype, 1).apply("copysign", corner) for corner in region[1]]
        corners = [(x + half).apply("trunc") for x, half in zip(region[1], halves, strict=True)]

        def edges(axis: int, bin_at: Value) -> list[Value]:
            first, size = corners[axis], regions.sizes[1 + axis].to(DOUBLE)
            extent = larger(corners[2 + axis] - first + 1, 1.0).to(DOUBLE)
            ends = (
                (extent * at.to(DOUBLE) / regions.bins[axis].to(DOUBLE)).apply(rounding)
                for at, rounding in ((bin_at, "floor"), (bin_at + 1, "ceil"))
            )
            return [smaller(larger(end + first.to(DOUBLE), 0.0), size).to(INT) for end in ends]

        top, bottom = edges(0, row % height)
        with loop(width) as column:
            left, right = edges(1, column)
            for span in spans(*task.columns):
                best = Variable(
                    where((top < bottom) & (left < right), constant(-math.inf, dtype), 0.0)
                )
                with loop(top, bottom) as down, loop(left, right) as across:
                    pixel = region[0] + down * regions.strides[1] + across * regions.strides[2]
                    best.set(maths.maximum(best.get(), x[pixel, span]))
                (out.row(row) + column * out.column_stride)[span] = best.get()
