"""Ops on the boxes of object detectors."""

from collections.abc import Iterator
from functools import reduce
from itertools import starmap
from typing import Any

import numpy as np

from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.limits import check_deadline, reserve
from graphrun.ops.common import choose, scalar
from graphrun.ops.operands import check_indices, check_rank, check_shape
from graphrun.ops.registry import Trait, op

# How many values RoiAlign gathers at a time, and how many boxes are compared at a time.
_VALUES_AT_ONCE = 1 << 18
_BOXES_AT_ONCE = 128
# Places along one axis, and their weights.
_Taps = tuple[Tensor, Tensor]


@op("RoiAlign", since=10, widen=True)
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",  # The only way before opset 16.
) -> Tensor:
    modes = {"avg": (_weighted_sum, np.add), "max": (_weighted_max, np.maximum)}
    pool, combine = choose("mode", mode, modes)
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0.0}
    shift = choose("coordinate_transformation_mode", coordinate_transformation_mode, shifts)
    require(sampling_ratio >= 0, f"its sampling_ratio {sampling_ratio} cannot be negative")
    bins = (output_height, output_width)
    pixels, y = _roi_buffers(x, rois, bins, columns=4)
    check_shape("batch_indices", batch_indices, (len(rois),))
    check_indices("batch_indices", batch_indices, len(x))
    corners = _scaled(rois[:, [1, 0, 3, 2]], spatial_scale) - shift
    starts, spans = corners[:, :2], corners[:, 2:] - corners[:, :2]
    steps = (spans if shift else np.maximum(spans, 1)) / np.array(bins, x.dtype)
    grids = np.full(steps.shape, sampling_ratio) if sampling_ratio else np.ceil(steps)
    # Regions with the same number of samples in a bin are done together.
    for grid in np.unique(grids[(grids > 0).all(axis=1)], axis=0):
        reserve((*bins, *grid, 4), max(x.shape[1] * x.itemsize, 8))
        alike = np.flatnonzero((grids == grid).all(axis=1))
        at_once = max(1, _VALUES_AT_ONCE // max(1, 4 * int(grid.prod()) * y[0].size))
        for some in np.split(alike, range(at_once, len(alike), at_once)):
            rows, columns = (
                _bin_taps(starts[some, a], steps[some, a], bins[a], int(grid[a]), x.shape[2 + a])
                for a in (0, 1)
            )
            parts = starmap(pool, _gathered(pixels, batch_indices[some], rows, columns))
            y[some] = reduce(combine, parts) / (int(grid.prod()) if mode == "avg" else 1)
    return np.ascontiguousarray(y.transpose(0, 3, 1, 2))


def _gathered(
    pixels: Tensor, images: Tensor, rows: _Taps, columns: _Taps
) -> Iterator[tuple[Tensor, Tensor]]:
    """The pixels that each bin samples and their weights, in parts if a region has very many."""
    per_tap = len(images) * rows[0].shape[1] * columns[0].shape[1] * max(pixels.shape[-1], 1)
    width = max(1, _VALUES_AT_ONCE // per_tap)
    height = max(1, width // columns[0].shape[2])
    images = images.reshape(-1, 1, 1, 1, 1)
    for top in range(0, rows[0].shape[2], height):
        down, row_weights = (each[:, :, None, top : top + height, None] for each in rows)
        for left in range(0, columns[0].shape[2], width):
            check_deadline()
            across, weights = (each[:, None, :, None, left : left + width] for each in columns)
            weights = row_weights * weights
            weights = weights.reshape(*weights.shape[:3], -1)
            yield pixels[images, down, across].reshape(*weights.shape, pixels.shape[-1]), weights


def _bin_taps(starts: Tensor, steps: Tensor, bins: int, samples: int, size: int) -> _Taps:
    """Along one axis, the two neighbours of each sample and their weights: [roi, bin, tap]."""
    start, step = starts[:, None, None], steps[:, None, None]
    bin_at, sample_at = np.indices((bins, samples), starts.dtype, sparse=True)
    at = start + bin_at * step + (sample_at + 0.5) * step / samples
    inside = (at >= -1) & (at <= size)
    at = at.clip(0, size - 1)
    below = np.floor(at)
    indices = np.concatenate([below, np.minimum(below + 1, size - 1)], axis=2).astype(np.intp)
    return indices, np.concatenate([(1 - (at - below)) * inside, (at - below) * inside], axis=2)


def _weighted_sum(values: Tensor, weights: Tensor) -> Tensor:
    return (weights[..., None, :] @ values)[..., 0, :]


def _weighted_max(values: Tensor, weights: Tensor) -> Tensor:
    """The largest weighted neighbour, as in ONNX's test, not the largest interpolated sample."""
    return (values * weights[..., None]).max(axis=-2)


@op("MaxRoiPool", Trait.EXACT, widen=True)
def max_roi_pool(
    x: Tensor, rois: Tensor, *, pooled_shape: tuple[int, ...], spatial_scale: float
) -> Tensor:
    pixels, y = _roi_buffers(x, rois, pooled_shape, columns=5)
    check_indices("rois' batch index", rois[:, 0], len(x))
    scaled = _scaled(rois[:, 1:], spatial_scale)
    left, top, right, bottom = np.trunc(scaled + np.copysign(0.5, scaled)).T
    rows = _bin_edges(top, bottom, pooled_shape[0], x.shape[2])
    columns = _bin_edges(left, right, pooled_shape[1], x.shape[3])
    for roi, image in enumerate(rois[:, 0].astype(np.intp)):
        check_deadline()
        first, stop = columns[roi, 0, 0], columns[roi, -1, 1]
        if first < stop:
            bands = _bin_maxima(pixels[image, :, first:stop], rows[roi])
            y[roi] = _bin_maxima(bands.swapaxes(0, 1), columns[roi] - first).swapaxes(0, 1)
    return np.ascontiguousarray(y.transpose(0, 3, 1, 2))


def _bin_edges(first: Tensor, last: Tensor, bins: int, size: int) -> Tensor:
    """Along one axis, where each bin starts and stops: [roi, bin, 2]."""
    edges = np.maximum(last - first + 1, 1)[:, None].astype(np.float64) * np.arange(bins + 1) / bins
    bounds = np.stack([np.floor(edges[:, :-1]), np.ceil(edges[:, 1:])], axis=-1)
    return (bounds + first[:, None, None]).clip(0, size).astype(np.intp)


def _bin_maxima(x: Tensor, edges: Tensor) -> Tensor:
    """The maximum of each range of the first axis; 0 for an empty one."""
    starts, stops = edges[:, :1], edges[:, 1:]
    longest = max(int((stops - starts).max()), 1)
    reserve((len(edges), longest, *x.shape[1:]), x.itemsize)
    maxima = x[np.minimum(starts + np.arange(longest), stops - 1)].max(axis=1)
    maxima[edges[:, 0] >= edges[:, 1]] = 0
    return maxima


def _scaled(corners: Tensor, spatial_scale: float) -> Tensor:
    scaled = corners * spatial_scale
    require(np.isfinite(scaled).all(), "its rois and spatial_scale must be finite")
    return scaled


def _roi_buffers(
    x: Tensor, rois: Tensor, bins: tuple[int, ...], columns: int
) -> tuple[Tensor, Tensor]:
    """The image and a zeroed result, both with channels last, so that a pixel is read at once."""
    check_rank("input", x, 4)
    check_shape("rois", rois, (*rois.shape[:1], columns))
    require(len(bins) == 2 and min(bins) > 0, "its output needs a positive height and width")
    require(min(x.shape[2:]) > 0, "its input needs a positive height and width")
    shape = (len(rois), *bins, x.shape[1])
    reserve([max(size, 1) for size in shape], x.itemsize)
    return np.ascontiguousarray(x.transpose(0, 2, 3, 1)), np.zeros(shape, x.dtype)


@op("NonMaxSuppression", Trait.CLASSIFIES, since=10)
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: Tensor | None,
    iou_threshold: Tensor | None,
    score_threshold: Tensor | None,
    *,
    center_point_box: int,
) -> Tensor:
    check_rank("scores", scores, 3)
    check_shape("boxes", boxes, (len(scores), scores.shape[2], 4))
    require(center_point_box in (0, 1), "its center_point_box must be 0 or 1")
    most = _scalar_or("max_output_boxes_per_class", max_output_boxes_per_class, 0)
    overlap = _scalar_or("iou_threshold", iou_threshold, 0.0)
    require(0 <= overlap <= 1, f"its iou_threshold {overlap} must be between 0 and 1")
    lowest = _scalar_or("score_threshold", score_threshold, None)
    eligible = np.ones(scores.shape, bool) if lowest is None else scores > lowest
    first, second = np.split(boxes.mT, 2, axis=1)
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    corners = np.concatenate([np.minimum(first, second), np.maximum(first, second)], axis=1)
    corners = np.ascontiguousarray(corners)
    selected = [np.empty((0, 3), np.int64)]
    for image, kind in np.argwhere(eligible.any(axis=2)) if eligible.size else ():
        check_deadline()
        candidates = np.flatnonzero(eligible[image, kind])
        ranked = candidates[np.argsort(-scores[image, kind, candidates], kind="stable")]
        kept = _unsuppressed(corners[image], ranked, most, overlap)
        rows = np.full((len(kept), 3), (image, kind, 0), np.int64)
        rows[:, 2] = kept
        selected.append(rows)
    return np.concatenate(selected)


def _scalar_or(name: str, value: Tensor | None, default: float | None) -> Any:
    return default if value is None else scalar(name, value)


def _unsuppressed(corners: Tensor, ranked: Tensor, most: int, overlap: float) -> Tensor:
    """The best boxes that no better surviving box overlaps too much."""
    kept = ranked[:0]
    while len(ranked) and len(kept) < most:
        check_deadline()
        at_once = min(_BOXES_AT_ONCE, most - len(kept) + 16)
        block, ranked = ranked[:at_once], ranked[at_once:]
        if len(kept):
            block = block[~(_iou(corners, kept, block) > overlap).any(axis=0)]
        suppresses = np.triu(_iou(corners, block, block) > overlap, 1)
        suppressed = np.zeros(len(block), bool)
        for box in np.flatnonzero(suppresses.any(axis=1)):
            if not suppressed[box]:
                suppressed |= suppresses[box]
        kept = np.concatenate([kept, block[~suppressed]])[:most]
    return kept


def _iou(corners: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Intersection over union of all pairs. `corners` has the low ones, then the high ones."""
    a, b = corners.take(first, axis=1)[:, :, None], corners.take(second, axis=1)[:, None, :]
    height, width = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0)
    shared = height * width
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)
