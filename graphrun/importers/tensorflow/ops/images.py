"""Cropping and adjusting images, whose channels are last."""

import numpy as np

from graphrun.importers import slicing
from graphrun.importers.slicing import int64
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
