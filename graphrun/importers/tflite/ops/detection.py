"""Choosing among overlapping boxes. The results are padded with zeros to a fixed length."""

from typing import Any

import numpy as np

from graphrun.errors import require
from graphrun.importers.converter import fixed, rank_of
from graphrun.importers.slicing import vector
from graphrun.importers.suppression import soft_suppression
from graphrun.importers.tflite.ops.table import CustomOptions, tflite_op
from graphrun.ir.builder import Builder, Var
from graphrun.ops.portable import pad_axes

_JUST_BELOW_ONE = 1 - 2**-24


@tflite_op("NON_MAX_SUPPRESSION_V4")
def suppression(b: Builder, boxes: Var, scores: Var, most: Var, overlap: Var, least: Var) -> Any:
    indices, _, count = scored_suppression(b, boxes, scores, most, overlap, least, b.constant(0.0))
    return indices, count


@tflite_op("NON_MAX_SUPPRESSION_V5")
def scored_suppression(
    b: Builder, boxes: Var, scores: Var, most: Var, overlap: Var, least: Var, sigma: Var
) -> tuple[Var, ...]:
    """Give the indices, scores and count of the kept boxes. A `sigma` above 0 is Soft-NMS."""
    if fixed(sigma, "sigma").any():
        chosen, kept = soft_suppression(b, boxes, scores, most, least, sigma, overlap)
    else:
        rows = b.Unsqueeze(boxes, [0]), b.Unsqueeze(scores, [0, 1])
        # LiteRT drops a box whose overlap equals the threshold, and ONNX only one above it.
        limits = (b.Reshape(x, [1]) for x in (overlap * _JUST_BELOW_ONE, least))
        chosen = b.Gather(b.NonMaxSuppression(*rows, vector(b, most), *limits), 2, axis=1)
        kept = b.Gather(scores, chosen)
    indices, kept = (_zero_padded(b, x, vector(b, most)) for x in (chosen, kept))
    return indices.astype(np.int32), kept, b.Size(chosen).astype(np.int32)


@tflite_op("TFLite_Detection_PostProcess")
def detections(
    b: Builder, encodings: Var, scores: Var, anchors: Var, *, custom_options: bytes
) -> tuple[Var, ...]:
    """Decode an SSD's results for one image into boxes, classes, scores and their count."""
    option = CustomOptions(custom_options).number
    scales = [option(f"{part}_scale") for part in "yxhw"]
    boxes = _decoded(b, b.Slice(b.Squeeze(encodings, [0]), [0], [4], [1]) / scales, anchors)
    # A first column, if there is one more, is the background.
    by_class = b.Slice(b.Squeeze(scores, [0]), [-int(option("num_classes"))], [1 << 62], [1])
    most, is_regular = int(option("max_detections")), option("use_regular_nms", 0)
    candidates = by_class if is_regular else b.ReduceMax(by_class, [1])
    selected = b.NonMaxSuppression(
        b.Unsqueeze(boxes, [0]),
        b.Unsqueeze(b.Transpose(candidates), [0]),
        [int(option("detections_per_class", 100)) if is_regular else most],
        [option("nms_iou_threshold")],
        # ONNX wants a score above the threshold, where here it may be equal.
        np.nextafter(np.array([option("nms_score_threshold")], np.float32), -np.inf),
    )
    found = b.GatherND(candidates, b.Gather(selected, [2, 1], axis=1))
    count = b.Min(b.Shape(found), most)
    best, order = b.TopK(found, count)
    classes, chosen = (b.Gather(b.Gather(selected, order), column, axis=1) for column in (1, 2))
    per_box = int(option("max_classes_per_detection"))
    require(per_box > 0, "its max_classes_per_detection must be positive.")
    results = [b.Gather(boxes, chosen), classes.astype(np.float32), best]
    if not is_regular:  # Each box is listed once for each of its best classes.
        listed = min(per_box, int(option("num_classes")))
        best, classes = b.TopK(b.Gather(by_class, chosen), [listed], axis=1)
        repeated = b.Tile(b.Unsqueeze(results[0], [1]), [1, listed, 1])
        rows = (pad_axes(b, x, [0, per_box - listed], None, [1]) for x in (repeated, classes, best))
        shapes = [-1, 4], [-1], [-1]
        results = [b.Reshape(x.astype(np.float32), s) for x, s in zip(rows, shapes, strict=True)]
    filled = (b.Unsqueeze(_zero_padded(b, x, most * per_box), [0]) for x in results)
    return *filled, count.astype(np.float32)


def _decoded(b: Builder, encodings: Var, anchors: Var) -> Var:
    """Turn a centre and a size, relative to the anchor's, into two corners."""
    (shift, growth), (centre, size) = (
        b.Split(x, axis=1, num_outputs=2, outputs=2) for x in (encodings, anchors)
    )
    middle, half = shift * size + centre, b.Exp(growth) * size * 0.5
    return b.Concat(middle - half, middle + half, axis=1)


def _zero_padded(b: Builder, x: Var, length: int | Var) -> Var:
    padded = pad_axes(b, x, [0, length - b.Shape(x, end=1)], None, [0])
    # The Reshape changes nothing, but makes the length known before the run.
    return b.Reshape(padded, [length, *[0] * (rank_of(x) - 1)])
