"""Rules for optionals, and for the steps that `packing/` makes of the ops on sequences."""

import math
from typing import Any

import numpy as np

from graphrun.compiler.lowering.arrays import Array, Opaque, constant, empty
from graphrun.compiler.lowering.guards import example
from graphrun.compiler.lowering.launches import launch
from graphrun.compiler.lowering.packed_sequence import (
    Counts,
    PackedSequence,
    table_width,
    with_shapes,
)
from graphrun.compiler.lowering.rules.registry import InNumpy, own_rule, rule
from graphrun.compiler.lowering.strides import Ints, dense_strides
from graphrun.compiler.program.lists import no_items, unpacked_items
from graphrun.errors import GraphrunError, require
from graphrun.ir.dtypes import dtype_name
from graphrun.ir.sizes import ceil_div, maximum, minimum, total
from graphrun.kernels import sequences
from graphrun.kernels.language import INT
from graphrun.kernels.sequences import OFFSET, SHAPE
from graphrun.ops.common import normal_axis

_SPARE_ITEMS = 8


def _row(offset: int, shape: Ints, width: int) -> list[int]:
    return [offset, math.prod(shape), len(shape), *shape, *[0] * (width - SHAPE - len(shape))]


def _dense_at(data: Array, offset: int, shape: Ints) -> Array:
    return data.view(shape, dense_strides(shape), offset)


def _check_position(position: Array) -> None:
    if position.size != 1:
        shape = list(map(example, position.shape))
        raise GraphrunError(f"its position must be one value, but has shape {shape}")


@own_rule("SequenceEmpty")
def sequence_empty(*, is_absent: bool = False, **_: Any) -> PackedSequence:
    nothing = constant(0, np.float32)
    return PackedSequence.of(nothing, constant(0, INT), Counts(), None if is_absent else ())


@own_rule("SequenceConstruct")
def sequence_construct(*items: Array) -> PackedSequence:
    shapes = with_shapes((), *(item.shape for item in items))
    size = total([item.size for item in items])
    data, rows, offset = empty((size,), items[0].dtype), [], 0
    for item in items:
        _dense_at(data, offset, item.shape)[...] = item
        rows.append(_row(offset, item.shape, table_width(shapes)))
        offset += item.size
    counts = Counts(length=len(items), used=size, held=size)
    return PackedSequence.of(data, constant(rows, INT).copy(), counts, shapes)


@own_rule("SequenceInsert")
def sequence_insert(
    data: Array, table: Array, numbers: Array, marker: Opaque, item: Array, at: Array | None = None
) -> PackedSequence:
    """Add an item after the data's end. Only one in the middle needs a new table."""
    old = PackedSequence(data, table, numbers, marker)
    if old.shapes and data.dtype != item.dtype:
        kind, new = dtype_name(data.dtype), dtype_name(item.dtype)
        raise GraphrunError(f"a sequence of {kind} cannot hold {new}")
    if at:
        _check_position(at)
    is_front = at is not None and at.is_constant and at.value.item() == 0
    old = _with_room(old, item, is_front)
    counts, row = old.counts, constant(_row(old.counts.used, item.shape, old.width), INT)
    _dense_at(old.data, counts.used, item.shape)[...] = item
    first, table = counts.first - is_front, old.table
    if at is None or is_front:
        old.rows(first if is_front else first + counts.length, 1)[0] = row
    else:
        table = empty((counts.rows * old.width,), INT)
        old.launch(sequences.insert_item, at, row, table.view((), (), first * old.width))
    used, held = counts.used + item.size, counts.held + item.size
    counts = Counts(first, counts.length + 1, counts.rows, used, counts.room, held)
    return PackedSequence.of(old.data, table, counts, with_shapes(old.shapes, item.shape))


def _with_room(old: PackedSequence, item: Array, is_front: bool) -> PackedSequence:
    """The sequence if it has room for the item, and else a copy with room for as many again."""
    first, count, rows, used, room, held = old.counts
    free_rows = minimum(first, rows) if is_front else rows - first - count
    if item.ndim in map(len, old.shapes) and minimum(free_rows - 1, room - used - item.size) >= 0:
        return old
    spare, room = count + _SPARE_ITEMS, 2 * (held + item.size)
    shapes = with_shapes(old.shapes, item.shape)
    counts = Counts(spare, count, count + 2 * spare, held, room, held)
    table = empty((counts.rows * table_width(shapes),), INT)
    new = PackedSequence.of(empty((room,), item.dtype), table, counts, shapes)
    if old.shapes:
        copies = new.width, new.rows(spare, 1), new.data.bits
        old.launch(sequences.compact_items, old.data.bits, *copies, cycles=held, may_trap=False)
    return new


@own_rule("SequenceErase")
def sequence_erase(
    data: Array, table: Array, numbers: Array, marker: Opaque, at: Array | None = None
) -> PackedSequence:
    old = PackedSequence(data, table, numbers, marker)
    counts, at = old.counts, at or constant(old.counts.length - 1, INT)
    _check_position(at)
    table = empty(((counts.length + 1) * old.width,), INT)
    counts = counts._replace(first=0, length=counts.length - 1, rows=counts.length + 1)
    numbers = constant(counts, INT).copy()
    old.launch(sequences.erase_item, at, numbers[Counts._fields.index("held")], table)
    return PackedSequence(data, table.view((), ()), numbers, marker)


@own_rule("SequenceShared")
def sequence_shared(*values: Any) -> PackedSequence:
    """The sequence with no room, so that each of several inserts into it makes its own copy."""
    old = PackedSequence(*values)
    if old.is_absent:
        return old
    return old._replace(numbers=constant(old.counts._replace(rows=0, room=0), INT))


@own_rule("SequenceLength")
def sequence_length(*values: Any) -> Array:
    return constant(PackedSequence(*values).counts.length, INT)


@own_rule("SequenceAt")
def find_item(data: Array, table: Array, numbers: Array, marker: Opaque, at: Array) -> Array:
    """The item's row of the table."""
    sequence = PackedSequence(data, table, numbers, marker)
    _check_position(at)
    row = empty((sequence.width,), INT)
    sequence.launch(sequences.find_item, at, row)
    return row


@own_rule("FillSequenceAt")
def view_item(row: Array, *values: Any) -> Array:
    sequence, offset = PackedSequence(*values), maximum(row.elements[OFFSET], 0)
    return _dense_at(sequence.data, offset, sequence.shape_in(row))


@own_rule("ConcatFromSequence")
def measure_joined(*values: Any, axis: int, new_axis: int) -> tuple[Array, Array]:
    """A row of the table for the result, and the sum of the sizes before each item."""
    sequence = PackedSequence(*values)
    row, starts = empty((sequence.width,), INT), empty((sequence.counts.length,), INT)
    sequence.launch(sequences.measure_joined, axis, row, starts, stacks=bool(new_axis))
    return row, starts


@own_rule("FillConcatFromSequence")
def join_items(row: Array, starts: Array, *values: Any, axis: int, new_axis: int) -> Array:
    sequence = PackedSequence(*values)
    (first, count, *_), shape = sequence.counts, sequence.shape_in(row, None if new_axis else axis)
    axis = normal_axis(axis, len(shape) + bool(new_axis))
    out = empty((*shape[:axis], count, *shape[axis:]) if new_axis else shape, sequence.data.dtype)
    _copy_items(sequence.data, sequence.rows(first, count), starts, out, axis, joins=True)
    return out


@own_rule("SplitToSequence")
def split_to_sequence(
    x: Array, split: Array | None = None, *, axis: int, keepdims: int
) -> PackedSequence:
    axis = normal_axis(axis, x.ndim)
    length, others = x.shape[axis], x.shape[:axis] + x.shape[axis + 1 :]
    if split and split.ndim:
        require(split.ndim == 1, f"its split must have rank 0 or 1, not {split.ndim}")
        lengths: Any = split.contiguous()
        count = split.size
    else:
        lengths = split.elements.item() if split else 1
        require(lengths > 0, "its split must be positive")
        count = ceil_div(length, lengths)
    keeps_axis = bool(split or keepdims)
    shape = x.shape if keeps_axis else others
    width, whole = SHAPE + len(shape), x.contiguous()
    # The pieces of the first axis lie in order already. A small constant may be kept in registers.
    is_view = axis == 0 and whole.buffer.recipe is None and whole.buffer.elements is None
    data, table = whole if is_view else empty((x.size,), x.dtype), empty((count, width), INT)
    counts = Counts(length=count, used=x.size, held=x.size)
    piece = (*x.shape[:axis], None if split else 1, *x.shape[axis + 1 :]) if keeps_axis else shape
    sequence = PackedSequence.of(data, table, counts, with_shapes((), piece))
    row = constant(_row(0, shape, width), INT)
    arguments = row, length, math.prod(others), lengths
    sequence.launch(sequences.list_pieces, *arguments, axis=axis, keeps_axis=keeps_axis)
    if not is_view:
        _copy_items(data, table, table[:, OFFSET], whole, axis, joins=False)
    return sequence


def _copy_items(
    data: Array, table: Array, starts: Array, whole: Array, axis: int, *, joins: bool
) -> None:
    """Copy between a sequence's items and the dense tensor that joins them along `axis`."""
    count, outer = table.shape[0], math.prod(whole.shape[:axis])
    launch(
        sequences.copy_items,
        [table, starts[:, None]],
        data.bits,
        whole.bits,
        (outer, math.prod(whole.shape[axis:])),
        size=(count, outer),
        block=(maximum(1, ceil_div(count, 8)), maximum(64, ceil_div(outer, 8))),
        cycles=whole.size // 4 + 10 * count * outer,
        joins=joins,
    )


@own_rule("SequenceAsList")
def sequence_as_list(*values: Any) -> InNumpy:
    """The list of arrays that a model's caller gets."""
    sequence = PackedSequence(*values)
    reason = "a sequence that the model gives is a Python list"
    if sequence.is_absent:
        return InNumpy(no_items, (), reason)
    first, count, _, used, *_ = sequence.counts
    data = sequence.data.view((used,), (1,))
    return InNumpy(unpacked_items, (data, sequence.rows(first, count)), reason)


@own_rule("SequencesLength")
def common_length(first: Array, *others: Array) -> Array:
    """The number of iterations of a SequenceMap."""
    is_same = all(each.elements.item() == first.elements.item() for each in others)
    require(is_same, "its sequences must have the same length")
    return first


@own_rule("OptionalGetElement")
def get_sequence(*values: Any) -> PackedSequence:
    sequence = PackedSequence(*values)
    require(not sequence.is_absent, "its optional is empty")
    return sequence


@own_rule("OptionalHasElement")
def has_sequence(*values: Any) -> Array:
    return constant(not PackedSequence(*values).is_absent)


@rule("Optional", "OptionalGetElement")
def optional_tensor(x: Array, **_: Any) -> Array:
    """An optional that holds a tensor is that tensor. An empty one is a constant, and is folded."""
    return x


@rule("OptionalHasElement")
def has_tensor(_: Array) -> Array:
    return constant(True)
