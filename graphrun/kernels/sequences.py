"""Kernels on a sequence's table, and those that join and split its items.

The table has a row for each item: its offset in the data, its size, its rank and then its shape.
All but `copy_items` are one task, whose matrix is the table.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from graphrun.kernels.language import (
    INT,
    Pointer,
    Value,
    Variable,
    choice,
    constant,
    larger,
    loop,
    smaller,
    spans,
    when,
    where,
)
from graphrun.kernels.task import Task

OFFSET, SIZE, RANK, SHAPE = range(4)
OUT_OF_RANGE = "position {} is out of range for a sequence of {}"


def _copy(target: Pointer, source: Pointer, count: Value) -> None:
    for span in spans(count):
        target[span] = source[span]


@contextmanager
def _unless(task: Task, is_bad: Value, cause: str, *numbers: Value) -> Iterator[None]:
    """Emit the enclosed code for where `is_bad` does not hold, and a trap for where it does."""
    with choice(is_bad) as (bad, good):
        with bad:
            task.trap(cause, *numbers)
        with good:
            yield


@contextmanager
def _index_of(task: Task, position: Pointer, count: Value, last: Value) -> Iterator[Value]:
    given = position[0].to(INT)
    with _unless(task, (given < -count) | (given > last), OUT_OF_RANGE, given, count):
        yield where(given < 0, given + count, given)


def find_item(task: Task, count: Value, width: Value, position: Pointer, out: Pointer) -> None:
    """Copy the row at a position."""
    table = task.matrices[0].pointer
    with _index_of(task, position, count, count - 1) as index:
        _copy(out, table + index * width, width)


def insert_item(
    task: Task, count: Value, width: Value, position: Pointer, row: Pointer, out: Pointer
) -> None:
    """Copy the table, with one more row at a position."""
    table = task.matrices[0].pointer
    with _index_of(task, position, count, count) as index:
        _copy(out, table, index * width)
        _copy(out + index * width, row, width)
        _copy(out + (index + 1) * width, table + index * width, (count - index) * width)


def erase_item(
    task: Task, count: Value, width: Value, position: Pointer, held: Pointer, out: Pointer
) -> None:
    """Copy the table without the row at a position, and take that item's size off `held`."""
    table = task.matrices[0].pointer
    with _index_of(task, position, count, count - 1) as index:
        _copy(out, table, index * width)
        _copy(out + index * width, table + (index + 1) * width, (count - index - 1) * width)
        held[0] -= table[index * width + SIZE]


def compact_items(
    task: Task,
    count: Value,
    width: Value,
    data: Pointer,
    new_width: Value,
    new_table: Pointer,
    new_data: Pointer,
) -> None:
    """Copy a sequence, and leave out the elements of the items that were erased."""
    offset = Variable(0)
    with loop(count) as item:
        old, new = task.matrices[0].pointer + item * width, new_table + item * new_width
        _copy(new, old, width)
        _copy(new_data + offset, data + old[OFFSET], old[SIZE])
        new[OFFSET] = offset.get()
        offset += old[SIZE]


def measure_joined(
    task: Task,
    count: Value,
    width: Value,
    axis: Value,
    out: Pointer,
    starts: Pointer,
    *,
    stacks: bool,
) -> None:
    """Check that the items can be joined, and write a row for the result without any new axis.

    `starts` gets the sum of the sizes before each item.
    """
    table = task.matrices[0].pointer
    with _unless(task, count < 1, "its sequence is empty"):
        rank = table[RANK]
        axes = rank + int(stacks)
        is_outside = (axis < -axes) | (axis >= axes)
        with _unless(task, is_outside, "axis {} is out of range for rank {}", axis, axes):
            joined = constant(-1, INT, 1) if stacks else where(axis < 0, axis + rank, axis)
            _copy(out, table, width)
            total, length = Variable(0), Variable(0)
            with loop(count) as item:
                row = table + item * width
                starts[item] = total.get()
                total += row[SIZE]
                _join(task, item, row, out, joined, length, stacks)
            if not stacks:
                out[SHAPE + joined] = length.get()


def _join(
    task: Task, item: Value, row: Pointer, out: Pointer, axis: Value, length: Variable, stacks: bool
) -> None:
    """Compare an item's shape with the result's. One that adds nothing along `axis` is skipped."""
    cause = "item {} has rank {}, but the first has rank {}"
    with _unless(task, row[RANK].differs(out[RANK]), cause, item, row[RANK], out[RANK]):
        own = constant(1, INT, 1) if stacks else row[SHAPE + axis]
        with when(own > 0), loop(row[RANK]) as at:
            size, wanted = row[SHAPE + at], out[SHAPE + at]
            with when((length > 0) & at.differs(axis) & size.differs(wanted)):
                cause = "on axis {}, item {} has size {}, but those before it have {}"
                task.trap(cause, at, item, size, wanted)
            out[SHAPE + at] = size
        length += own


def list_pieces(
    task: Task,
    count: Value,
    width: Value,
    row: Pointer,
    length: Value,
    others: Value,
    split: Pointer | Value,
    *,
    axis: int,
    keeps_axis: bool,
) -> None:
    """Fill the table for the pieces of a tensor with `length` times `others` elements.

    `split` has each piece's length along the axis, or is the one that all but the last have.
    """
    start = Variable(0)
    with loop(count) as item:
        own = task.matrices[0].pointer + item * width
        size = split[item].to(INT) if isinstance(split, Pointer) else smaller(split, length - start)
        with when(size < 0):
            task.trap("its split cannot hold a negative number, but holds {}", size)
        _copy(own, row, width)
        own[OFFSET], own[SIZE] = start * others, size * others
        if keeps_axis:
            own[SHAPE + axis] = size
        start += smaller(larger(size, 0), 1 << 40)  # So that the sum cannot wrap around.
    with when(start.differs(length)):
        task.trap(f"its split adds up to {{}}, but axis {axis} has length {{}}", start, length)


def copy_items(
    task: Task, data: Pointer, whole: Pointer, shape: tuple[Value, ...], *, joins: bool
) -> None:
    """Copy items into the dense tensor that joins them, or else out of it.

    Its `shape` is the product of the axes before the joined one, which are the task's columns, and
    that of the rest. Matrices, with a row for each item: the table, and the sum of earlier sizes.
    """
    (table, starts), (outer, inner) = task.matrices, shape
    with loop(*task.rows) as item:
        row = table.pointer + item * table.row_stride
        run, start = row[SIZE] // outer, starts.pointer[item * starts.row_stride] // outer
        with loop(*task.columns) as at:
            own, joined = data + row[OFFSET] + at * run, whole + at * inner + start
            _copy(*((joined, own) if joins else (own, joined)), run)
