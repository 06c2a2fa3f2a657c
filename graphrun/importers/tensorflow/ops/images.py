"""Cropping images, whose channels are last, and choosing among boxes."""

import numpy as np

from graphrun.errors import require
from graphrun.importers import slicing
from graphrun.importers.converter import fixed
from graphrun.importers.slicing import int64, vector
from graphrun.importers.tensorflow.ops.table import tf_op
from graphrun.ir.builder import Builder, Var
from graphrun.ops.portable import carried, size_of


def _float(x: Var) -> Var:
    return x.astype(np.float32)


@tf_op("CropAndResize")
def crop_and_resize(
    b: Builder,
    images: Var,
    boxes: Var,
    owners: Var,
    size: Var,
    *,
    method: str = "bilinear",
    extrapolation_value: float = 0.0,
) -> Var:
    corners = slicing.unpack(b, b.Unsqueeze(boxes, [2, 3]), 1, 4)
    inside, taps = b.constant(True), []
    for axis in (0, 1):
        start, end = corners[axis], corners[axis + 2]
        last, count = _float(size_of(b, images, axis + 1) - 1), _float(b.Gather(size, axis))
        steps = b.Unsqueeze(b.Range(0, count, 1), [1 - axis])
        spread = start * last + steps * ((end - start) * last / (count - 1))
        at = b.Where(count > 1, spread, 0.5 * (start + end) * last)
        inside &= (at >= 0) & (at <= last)
        at = b.Clip(at, 0, last)
        share = b.Unsqueeze(at - b.Floor(at), [3])
        nearest = [(b.Floor(at + 0.5), b.constant(1.0))]
        taps.append(
            nearest if method == "nearest" else [(b.Floor(at), 1 - share), (b.Ceil(at), share)]
        )
    height, width = size_of(b, images, 1), size_of(b, images, 2)
    pixels = b.Flatten(_float(images), axis=3)
    first_rows = b.Unsqueeze(int64(owners), [1, 2]) * height
    crops = b.Sum(
        *(
            b.Gather(pixels, (first_rows + int64(row)) * width + int64(column)) * (down * across)
            for row, down in taps[0]
            for column, across in taps[1]
        )
    )
    return b.Where(b.Unsqueeze(inside, [3]), crops, extrapolation_value)


@tf_op("AdjustContrastv2")
def adjust_contrast(b: Builder, x: Var, factor: Var) -> Var:
    mean = b.ReduceMean(carried(x), [-3, -2])
    return ((carried(x) - mean) * b.CastLike(factor, mean) + mean).astype(x.dtype)


@tf_op("NonMaxSuppression", *(f"NonMaxSuppressionV{version}" for version in (2, 3, 4)))
def suppress(
    b: Builder,
    boxes: Var,
    scores: Var,
    most: Var,
    overlap: Var | None = None,
    least: Var | None = None,
    *,
    iou_threshold: float = 0.5,
    pad_to_max_output_size: bool = False,
) -> tuple[Var, Var]:
    """The boxes that are kept, and their number."""
    overlap = b.constant(iou_threshold, np.float32) if overlap is None else _float(overlap)
    rows = b.NonMaxSuppression(
        b.Unsqueeze(_float(boxes), [0]),
        b.Unsqueeze(_float(scores), [0, 1]),
        vector(b, most),
        b.Reshape(overlap, [1]),
        None if least is None else b.Reshape(_float(least), [1]),
    )
    kept = b.Gather(rows, 2, axis=1).astype(np.int32)
    count = b.Size(kept)
    if pad_to_max_output_size:
        kept = b.Pad(kept, [0, int64(most) - count])
    return kept, count.astype(np.int32)


@tf_op("NonMaxSuppressionV5")
def suppress_with_scores(
    b: Builder,
    boxes: Var,
    scores: Var,
    most: Var,
    overlap: Var,
    least: Var,
    sigma: Var,
    *,
    pad_to_max_output_size: bool = False,
) -> tuple[Var, ...]:
    require(fixed(sigma, "soft_nms_sigma") == 0, "soft suppression is not supported.")
    kept, count = suppress(b, boxes, scores, most, overlap, least)
    results = kept, b.Gather(scores, kept)
    if pad_to_max_output_size:
        return *(b.Pad(x, [0, int64(most - count)]) for x in results), count
    return *results, count
