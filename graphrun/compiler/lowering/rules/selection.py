"""Ops that rank or select elements by their values. Most have sizes that come from data."""

import math
import operator
from typing import Any

from graphrun.compiler.lowering.arrays import Array, constant, empty
from graphrun.compiler.lowering.checks import refuse_any
from graphrun.compiler.lowering.launches import FLOAT, builder, launch, needs, needs_floats
from graphrun.compiler.lowering.rules.indexing import computable, take
from graphrun.compiler.lowering.rules.registry import Goto, fill_rule, rule
from graphrun.ir.sizes import ceil_div, maximum, minimum
from graphrun.kernels import indexing, selection, sorting
from graphrun.kernels.language import INT
from graphrun.kernels.selection import BOX_FIELDS, CHUNK
from graphrun.kernels.sorting import sort_words
from graphrun.ops.common import normal_axis


@rule("TopK", outputs=2)
def top_k(x: Array, k: Array, *, axis: int, largest: int = 1, sorted: int = 1) -> tuple[Array, ...]:
    axis = normal_axis(axis, x.ndim)
    needs(k.size == 1)
    count, source = k.elements.item(), computable(x).moveaxis(axis, -1)
    *others, length = source.shape
    needs(0 <= count <= length)
    rows = math.prod(others)
    values, indices = empty((rows, count), source.dtype), empty((rows, count), INT)
    # Each task has its own memory to sort in, so they are few.
    each = maximum(1, ceil_div(rows, 4 * builder().threads))
    launch(
        sorting.top_k,
        [values, indices, source.reshape(rows, length).with_dense_rows()],
        empty((ceil_div(rows, each), length * sort_words(1, source.dtype)), INT),
        length,
        each,
        block=(each, maximum(1, count)),
        cycles=rows * (length + 40 * count),
        largest=bool(largest),
    )
    return tuple(
        y.reshape(*others, count).moveaxis(-1, axis) for y in (values.astype(x.dtype), indices)
    )


@rule("NonZero")
def non_zero(x: Array) -> Goto:
    return Goto(outputs=(x, *_count_nonzero(x)))


@fill_rule("NonZero", passed=4)
def list_non_zero(x: Array, flat: Array, offsets: Array, total: Array) -> Array:
    out = empty((x.ndim, size_in(total)), INT)
    if x.ndim:
        arguments = offsets, out, out.shape[1], x.shape
        cycles = x.size // 8 + 4 * out.size
        launch(selection.list_nonzero, [flat[None]], *arguments, block=(1, CHUNK), cycles=cycles)
    return out


@rule("Compress")
def compress(x: Array, condition: Array, *, axis: int | None) -> Goto:
    needs(condition.ndim == 1 and (axis is None or -x.ndim <= axis < x.ndim))
    return Goto(outputs=(x, *_count_nonzero(condition)))


@fill_rule("Compress", passed=4)
def take_chosen(x: Array, flat: Array, offsets: Array, total: Array, *, axis: int | None) -> Array:
    indices = list_non_zero(flat, flat, offsets, total)[0]
    if axis is None:
        return take(x.reshape(x.size), indices, 0)
    return take(x, indices, normal_axis(axis, x.ndim))


def _count_nonzero(x: Array) -> tuple[Array, Array, Array]:
    """`x` as a dense vector, the place of each chunk's first result, and the number of results."""
    flat = computable(x).reshape(x.size).contiguous()
    counts = empty((ceil_div(x.size, CHUNK) + 1,), INT)
    launch(selection.count_nonzero, [flat[None]], counts, block=(1, CHUNK), cycles=x.size // 8)
    return flat, *_as_offsets(counts)


def _as_offsets(counts: Array) -> tuple[Array, Array]:
    """Replace each count by the sum of those before it. The last place, which is spare, gets the
    total, and is given by itself too."""
    launch(
        indexing.accumulate,
        [counts[None], counts[None]],
        block=(1, counts.size),
        cycles=counts.size,
        combine=operator.add,
        initial=0,
        exclusive=True,
    )
    return counts, counts.view((), (), counts.size - 1)


def size_in(total: Array) -> int:
    """The size that a kernel of an earlier step has counted."""
    return maximum(total.elements.item(), 0)


@rule("NonMaxSuppression")
def non_max_suppression(
    boxes: Array,
    scores: Array,
    most_per_class: Array | None = None,
    overlap: Array | None = None,
    lowest: Array | None = None,
    *,
    center_point_box: int,
) -> Goto:
    needs_floats(boxes, scores, overlap, lowest)
    needs(scores.ndim == 3 and center_point_box in (0, 1))
    images, classes, length = scores.shape
    needs(boxes.shape == (images, length, 4))
    needs(all(x is None or x.size == 1 for x in (most_per_class, overlap, lowest)))
    most = minimum(maximum(most_per_class.elements.item(), 0), length) if most_per_class else 0
    overlap = overlap or constant(0, FLOAT)
    refuse_any(selection.is_no_fraction, "its iou_threshold {} must be between 0 and 1", overlap)
    chosen, counts = empty((images, classes, most), INT), empty((images * classes + 1,), INT)
    launch(
        selection.suppress_boxes,
        [
            chosen,
            counts.view((images, classes, 1), (classes, 1, 1)),
            scores.with_dense_rows(),
            boxes,
        ],
        length,
        most,
        *filter(None, (overlap, lowest)),
        size=(classes, 1),
        block=(1, 1),
        cycles=scores.size + 100 * chosen.size,
        scratch=8 * sort_words(length, FLOAT) + BOX_FIELDS * FLOAT.itemsize * most,
        is_centered=bool(center_point_box),
    )
    return Goto(outputs=(chosen, *_as_offsets(counts)))


@fill_rule("NonMaxSuppression", passed=3)
def list_boxes(chosen: Array, offsets: Array, total: Array, **_: Any) -> Array:
    images, classes, most = chosen.shape
    out, rows = empty((size_in(total), 3), INT), images * classes
    launch(
        selection.list_boxes,
        [chosen.view((rows, 1), (most, 1))],
        offsets,
        out,
        classes,
        block=(256, 1),
        cycles=out.size,
    )
    return out


@rule("Unique", outputs=4)
def unique(x: Array, *, axis: int | None, sorted: int) -> Goto:
    x = x.reshape(x.size) if axis is None else x
    slices = computable(x).moveaxis(normal_axis(axis or 0, x.ndim), 0)
    length, width = slices.shape[0], math.prod(slices.shape[1:])
    results, total = [empty((length,), INT) for _ in range(3)], empty((), INT)
    launch(
        sorting.unique_rows,
        [*(y[None] for y in results), slices.reshape(length, width)],
        empty((sort_words(length, slices.dtype),), INT),
        length,
        width * minimum(length, 1),  # Nothing bounds the width of no rows.
        total,
        size=(1, 1),
        block=(1, 1),
        cycles=40 * x.size,
        is_sorted=bool(sorted),
    )
    return Goto(outputs=(x, *results, total))


@fill_rule("Unique", passed=5)
def list_unique(
    x: Array,
    firsts: Array,
    inverse: Array,
    counts: Array,
    total: Array,
    *,
    axis: int | None,
    **_: Any,
) -> tuple[Array, ...]:
    firsts, counts = (y.view((size_in(total),), (1,)) for y in (firsts, counts))
    return take(x, firsts, normal_axis(axis or 0, x.ndim)), firsts, inverse, counts
