"""The kinds of non-maximum suppression that ONNX has no op for, as a loop that picks one box."""

from collections.abc import Callable

import numpy as np

from graphrun.importers import slicing
from graphrun.importers.control import while_loop
from graphrun.ir.builder import Builder, Var


def soft_suppression(
    b: Builder,
    boxes: Var,
    scores: Var,
    most: Var,
    least: Var,
    sigma: Var,
    overlap: Var | None = None,
) -> tuple[Var, Var]:
    """The indices and final scores of the boxes that Soft-NMS keeps, best first.

    Each box that is picked lowers the scores of those that it overlaps, by a Gaussian of their
    intersection over union. If `overlap` is given, those that reach it are dropped at once.
    """
    corners = slicing.split(b, boxes, 1, 2)
    low, high = b.Min(*corners), b.Max(*corners)
    areas = b.ReduceProd(high - low, [1], keepdims=0)

    def lowered(current: Var, best: Var) -> Var:
        sides = b.Min(high, b.Gather(high, best)) - b.Max(low, b.Gather(low, best))
        shared = b.ReduceProd(b.Relu(sides), [1], keepdims=0)
        iou = b.Where(shared > 0, shared / (areas + b.Gather(areas, best) - shared), 0)
        # A score of -inf marks a box that is gone, and must not meet a factor of 0.
        decayed = b.Where(current > -np.inf, current * b.Exp(-0.5 / sigma * iou * iou), current)
        return decayed if overlap is None else b.Where(iou < overlap, decayed, -np.inf)

    return pick_in_turn(b, scores, most, least, lowered)


def pick_in_turn(
    b: Builder, scores: Var, most: Var, least: Var, lowered: Callable[[Var, Var], Var]
) -> tuple[Var, Var]:
    """Pick the best box, up to `most` times and while its score is above `least`.

    `lowered(scores, index)` gives all boxes' scores once the box of that index is picked.
    """
    numbers = b.Range(0, b.Size(scores), 1)

    def ranked(current: Var) -> Var:
        # A negative score rises as it decays, but keeps its place. The -inf is for no boxes at all.
        return b.Concat(b.Min(current, scores), [-np.inf], axis=0)

    def goes_on(current: Var, picked: Var, _: Var) -> Var:
        has_room = b.Size(picked) < slicing.int64(most)
        return has_room & (b.ReduceMax(ranked(current), keepdims=0) > least)

    def pick(current: Var, picked: Var, kept: Var) -> list[Var]:
        best = b.ArgMax(ranked(current), keepdims=1)
        rest = b.Where(b.Equal(numbers, best), -np.inf, lowered(current, best))
        score = b.Gather(current, best)
        return [rest, b.Concat(picked, best, axis=0), b.Concat(kept, score, axis=0)]

    empty = (b.constant(np.zeros(0, dtype)) for dtype in (np.int64, scores.dtype))
    _, picked, kept = while_loop(b, goes_on, pick, [scores, *empty])
    return picked, kept
