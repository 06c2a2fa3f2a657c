"""From scores to results: choosing among overlapping boxes, and CTC's greedy decoder."""

import numpy as np

from graphrun.errors import require
from graphrun.importers import arrays, slicing
from graphrun.importers.control import branch
from graphrun.importers.slicing import int64, vector
from graphrun.importers.suppression import pick_in_turn, soft_suppression
from graphrun.importers.tensorflow.ops.table import tf_op
from graphrun.ir.builder import Builder, Var
from graphrun.ops.portable import size_of


def _float(x: Var) -> Var:
    return x.astype(np.float32)


def _selected(
    b: Builder, boxes: Var, scores: Var, most: Var, overlap: Var, least: Var | None
) -> Var:
    """ONNX's suppression, which gives a row of image, class and box for each that it keeps."""
    limits = (None if x is None else b.Reshape(_float(x), [1]) for x in (overlap, least))
    return b.NonMaxSuppression(_float(boxes), _float(scores), vector(b, most), *limits)


def _kept(b: Builder, boxes: Var, scores: Var, most: Var, overlap: Var, least: Var | None) -> Var:
    """The indices of the boxes that are kept, for one image and one class."""
    rows = _selected(b, b.Unsqueeze(boxes, [0]), b.Unsqueeze(scores, [0, 1]), most, overlap, least)
    return b.Gather(rows, 2, axis=1)


def _padded(b: Builder, x: Var, length: Var) -> Var:
    return b.Pad(x, [0, int64(length) - b.Size(x)])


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
    """Run non-maximum suppression. Gives the indices of the boxes kept, and their count."""
    overlap = b.constant(iou_threshold, np.float32) if overlap is None else overlap
    kept = _kept(b, boxes, scores, most, overlap, least).astype(np.int32)
    return _padded(b, kept, most) if pad_to_max_output_size else kept, b.Size(kept).astype(np.int32)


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
    """Also give the scores. With a `sigma` above 0 it is Soft-NMS, which ignores `overlap`."""

    def hard() -> tuple[Var, Var]:
        kept = _kept(b, boxes, scores, most, overlap, least)
        return kept, b.Gather(scores, kept)

    def soft() -> tuple[Var, Var]:
        return soft_suppression(b, boxes, scores, most, least, sigma)

    kept, final = branch(b, sigma > 0, soft, hard)
    count = b.Size(kept).astype(np.int32)
    if pad_to_max_output_size:
        kept, final = _padded(b, kept, most), _padded(b, final, most)
    return kept.astype(np.int32), final, count


@tf_op("NonMaxSuppressionWithOverlaps")
def suppress_by_overlaps(
    b: Builder, overlaps: Var, scores: Var, most: Var, overlap: Var, least: Var
) -> Var:
    def lowered(current: Var, best: Var) -> Var:
        column = b.Squeeze(b.Gather(overlaps, best, axis=1), [1])
        return b.Where(column > overlap, -np.inf, current)

    return pick_in_turn(b, scores, most, least, lowered)[0].astype(np.int32)


@tf_op("CombinedNonMaxSuppression")
def suppress_combined(
    b: Builder,
    boxes: Var,
    scores: Var,
    per_class: Var,
    total: Var,
    overlap: Var,
    least: Var,
    *,
    pad_per_class: bool = False,
    clip_boxes: bool = True,
) -> tuple[Var, ...]:
    """Suppress within each class, and keep each image's best, filled up with zeros.

    `boxes` is [images, boxes, classes or 1, 4], and `scores` is [images, boxes, classes].
    """
    images, count, classes = (size_of(b, scores, axis) for axis in range(3))
    # ONNX has one set of boxes for all classes, so each set here counts as an image of its own.
    sets, flat = size_of(b, boxes, 2), b.Transpose(boxes, perm=[0, 2, 1, 3])
    grouped = arrays.reshape(
        b, b.Transpose(scores, perm=[0, 2, 1]), [images * sets, classes / sets, count]
    )
    by_set = arrays.reshape(b, flat, [images * sets, count, 4])
    rows = _selected(b, by_set, grouped, per_class, overlap, least)
    none = b.Expand(b.constant(-np.inf, np.float32), b.Shape(grouped))
    kept = b.ScatterND(none, rows, b.GatherND(grouped, rows))
    length = b.Min(int64(total), int64(per_class) * classes) if pad_per_class else int64(total)
    candidates = arrays.reshape(b, kept, [images, classes * count])
    best, places = b.TopK(b.Pad(candidates, [0, 0, 0, length], -np.inf), [length])
    is_kept = best > -np.inf
    # With a box of zeros at the end, for the places that stay empty.
    listed = b.Pad(arrays.reshape(b, flat, [images, sets * count, 4]), [0, 0, 0, 0, 1, 0])
    at = b.Where(is_kept, places % b.Max(sets * count, 1), sets * count)
    chosen = slicing.gather(b, listed, at, 1, 1)
    return (
        b.Clip(chosen, 0, 1) if clip_boxes else chosen,
        b.Where(is_kept, best, 0),
        _float(b.Where(is_kept, places / b.Max(count, 1), 0)),
        b.ReduceSum(is_kept.astype(np.int32), [1], keepdims=0),
    )


@tf_op("CTCGreedyDecoder")
def ctc_greedy_decoder(
    b: Builder, logits: Var, lengths: Var, *, merge_repeated: bool = False, blank_index: int = -1
) -> tuple[Var, ...]:
    """The best label at each step, less the blanks, as a sparse tensor's indices, values and shape.

    The last output is the negated sum of those labels' logits. `logits` is [steps, batch, labels].
    """
    require(logits.rank in (3, None), "its input must have rank 3.")
    logits = b.Transpose(logits, perm=[1, 0, 2])
    labels = b.ArgMax(logits, axis=2, keepdims=0)
    is_within = b.Range(0, size_of(b, logits, 1), 1) < b.Unsqueeze(int64(lengths), [1])
    is_kept = is_within & ~b.Equal(labels, blank_index % size_of(b, logits, 2))
    if merge_repeated:
        before = b.Slice(b.Pad(labels, [0, 1, 0, 0], -1), [0], [-1], [1])
        is_kept &= ~b.Equal(labels, before)
    steps = b.Transpose(b.NonZero(is_kept), perm=[1, 0])
    columns = b.GatherND(b.CumSum(int64(is_kept), 1, exclusive=1), steps)
    indices = arrays.pack(b, [b.Gather(steps, 0, axis=1), columns], 1)
    longest = b.ReduceMax(b.Concat(columns + 1, [0], axis=0))
    highest = b.Where(is_within, b.ReduceMax(logits, [2], keepdims=0), 0)
    shape = b.Concat(b.Shape(logits, end=1), longest, axis=0)
    return indices, b.GatherND(labels, steps), shape, -b.ReduceSum(highest, [1])
