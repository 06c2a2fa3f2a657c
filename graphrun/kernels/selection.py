"""NonZero and NonMaxSuppression. One kernel counts the results, and a later one writes them."""

from graphrun.kernels import maths
from graphrun.kernels.language import (
    BOOL,
    FLOAT,
    Pointer,
    Span,
    Value,
    Variable,
    constant,
    cpu,
    larger,
    loop,
    loop_while,
    smaller,
    spans,
    when,
)
from graphrun.kernels.language.masks import count_true, true_lanes
from graphrun.kernels.sorting import Sorter, sort_key, sort_words
from graphrun.kernels.task import Matrix, Task

# The elements that one task of NonZero takes.
CHUNK = 16384
# A box is kept as its low corner, its high corner and its area.
BOX_FIELDS = 5


def count_nonzero(task: Task, counts: Pointer) -> None:
    """Count the elements that are not 0, in each chunk of one dense row."""
    (x,) = task.matrices
    count = Variable(0)
    for span in spans(*task.columns):
        count += count_true(x.pointer[span].to(BOOL))
    counts[task.columns.start // CHUNK] = count.get()


def list_nonzero(
    task: Task, offsets: Pointer, out: Pointer, total: Value, shape: tuple[Value, ...]
) -> None:
    """Write the coordinates in `shape` of a row's elements that are not 0, a row for each axis."""
    (x,) = task.matrices
    place = Variable(offsets[task.columns.start // CHUNK])
    # Division is slow, so the leading coordinates are kept until their row ends.
    leading, row_end = [Variable(0) for _ in shape[:-1]], Variable(0)
    for span in spans(*task.columns):
        with true_lanes(x.pointer[span].to(BOOL)) as lane:
            index = span.start + lane
            with when(index >= row_end):
                rest = index // shape[-1]
                row_end.set((rest + 1) * shape[-1])
                for coordinate, size in zip(leading[::-1], shape[-2::-1], strict=True):
                    coordinate.set(rest % size)
                    rest //= size
            for axis, value in enumerate([*leading, index - row_end + shape[-1]]):
                out[axis * total + place] = value
            place += 1


def is_no_fraction(x: Value) -> Value:
    """Return whether `x` is NaN or lies outside [0, 1]."""
    return ~((x >= 0) & (x <= 1))


def suppress_boxes(
    task: Task,
    length: Value,
    most: Value,
    overlap: Pointer,
    lowest: Pointer | None = None,
    *,
    is_centered: bool,
) -> None:
    """Keep the best boxes of each class that no better one overlaps too much.

    Matrices: the kept boxes' indices, their count, and the dense scores, each with a row for a
    class, and then the boxes.
    """
    chosen, counts, scores, boxes = task.matrices
    sorter = Sorter(task.scratch, length, FLOAT)
    kept = (sorter.indices + length * sort_words(1, FLOAT)).to(FLOAT)
    fields = [kept + at * most for at in range(BOX_FIELDS)]
    with loop(*task.rows) as row:
        eligible = length if lowest is None else _count_above(scores.row(row), length, lowest[0])
        count, seen, ranked = Variable(0), Variable(0), Variable(0)
        with loop_while(lambda: (count < most) & (seen < eligible)):
            # Most often a few of the best suffice, so more are ranked only once those are used up.
            with when(seen.equals(ranked)):
                ranked.set(smaller(eligible, 8 * ranked + 2 * most + 32))
                sorter.select(lambda span: sort_key(-scores.row(row)[span]), length, ranked.get())
            index = sorter.indices[seen]
            box = _box(boxes, index, is_centered)
            with when(~_overlaps_any(box, fields, count.get(), overlap[0])):
                for field, value in zip(fields, box, strict=True):
                    field[count] = value
                chosen.row(row)[count] = index
                count += 1
            seen += 1
        counts.row(row)[0] = count.get()


def _count_above(scores: Pointer, length: Value, lowest: Value) -> Value:
    count = Variable(0)
    for span in spans(length):
        count += count_true(span.padded(scores[span] > lowest, False))
    return count.get()


def _box(boxes: Matrix, index: Value, is_centered: bool) -> list[Value]:
    """Load a box as its BOX_FIELDS."""
    given = [boxes.row(index)[at * boxes.column_stride] for at in range(4)]
    pairs = [(given[axis], given[axis + 2]) for axis in (0, 1)]
    if is_centered:
        pairs = [(center - size / 2, center + size / 2) for center, size in pairs]
    low, high = ([extreme(*pair) for pair in pairs] for extreme in (maths.minimum, maths.maximum))
    return [*low, *high, (high[0] - low[0]) * (high[1] - low[1])]


def _overlaps_any(box: list[Value], fields: list[Pointer], count: Value, overlap: Value) -> Value:
    """Return whether the intersection over union with any kept box exceeds `overlap`."""
    start, found = Variable(0), Variable(constant(False, BOOL, 1))
    with loop_while(lambda: (start < count) & ~found):
        span = Span(start.get(), smaller(count - start, cpu().lanes))
        kept = [field[span] for field in fields]
        height, width = (
            larger(0, smaller(kept[at + 2], box[at + 2]) - larger(kept[at], box[at]))
            for at in (0, 1)
        )
        shared = height * width
        is_over = shared / (kept[4] + box[4] - shared) > overlap
        found.set(count_true(is_over & span.mask) > 0)
        start += cpu().lanes
    return found.get()


def list_boxes(task: Task, offsets: Pointer, out: Pointer, classes: Value) -> None:
    """Write the image, class and index of each kept box. The matrix has a row for each class."""
    (chosen,) = task.matrices
    with loop(*task.rows) as row:
        start, image, kind = offsets[row], row // classes, row % classes
        with loop(offsets[row + 1] - start) as at:
            for column, value in enumerate(
                (image, kind, chosen.pointer[row * chosen.row_stride + at])
            ):
                out[3 * (start + at) + column] = value
