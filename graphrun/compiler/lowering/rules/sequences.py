"""Rules for optionals, and for the steps that `packing.py` makes of the ops on sequences."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphrun.compiler.lowering.arrays import Array, Opaque, constant, empty
from graphrun.compiler.lowering.guards import example, is_fixed
from graphrun.compiler.lowering.launches import Buffer, launch
from graphrun.compiler.lowering.rules.registry import InNumpy, own_rule, rule
from graphrun.compiler.lowering.strides import Ints, dense_strides
from graphrun.compiler.program.lists import no_items, unpacked_items
from graphrun.compiler.program.weights import Recipe
from graphrun.errors import GraphrunError, require
from graphrun.ir.dtypes import dtype_name
from graphrun.ir.sizes import ceil_div, maximum, minimum, total
from graphrun.kernels import sequences
from graphrun.kernels.language import INT
from graphrun.kernels.sequences import OFFSET, RANK, SHAPE
from graphrun.ops.common import normal_axis
from graphrun.ops.size_arithmetic import MOST_OPERATIONS

# The shapes that a sequence's items may have: one for each rank, with None for a size that varies.
_Shapes = tuple[tuple[int | None, ...], ...]
_SPARE_ITEMS = 8


class Counts(NamedTuple):
    """What varies about a sequence.

    Its `count` items have the table's rows from `first` on, and it may write to all that table's
    `rows`. It may write to the data from `used` up to `room`. Its items have `held` elements.
    """

    first: int = 0
    count: int = 0  # type: ignore[assignment]
    rows: int = 0
    used: int = 0
    room: int = 0
    held: int = 0


class PackedSequence(NamedTuple):
    """A sequence as the four values that pass from step to step.

    `data` has the items' elements, and `table` says where each lies. Both are only the first
    element of their buffers, so that a block serves any capacity. `numbers` are the `Counts`, and
    `marker` is a constant with the items' `shapes`, which is None for an empty optional.
    """

    data: Array
    table: Array
    numbers: Array
    marker: Opaque

    @classmethod
    def of(
        cls, data: Array, table: Array, counts: Counts, shapes: _Shapes | None
    ) -> "PackedSequence":
        marker = Opaque(Buffer(0, Recipe(tuple, ((shapes,),))))
        numbers = constant(counts, INT)
        # Reading them from memory again cuts short the formulas that many steps build up.
        is_heavy = any(getattr(x, "weight", 0) > MOST_OPERATIONS for x in counts)
        return cls(
            data.view((), ()), table.view((), ()), numbers.copy() if is_heavy else numbers, marker
        )

    @property
    def is_absent(self) -> bool:
        return self._marked is None

    @property
    def shapes(self) -> _Shapes:
        require(not self.is_absent, "its input is an empty optional, and not a sequence")
        return self._marked

    @property
    def _marked(self) -> Any:
        assert self.marker.buffer.recipe
        return self.marker.buffer.recipe.arguments[0][0]

    @property
    def counts(self) -> Counts:
        numbers = self.numbers.elements.tolist() if self.shapes else ()
        return Counts(*(maximum(number, 0) for number in numbers))

    @property
    def width(self) -> int:
        return _width(self.shapes)

    def rows(self, start: int, count: int) -> Array:
        """Some rows of the table."""
        return self.table.view((count, self.width), (self.width, 1), start * self.width)

    def launch(self, kernel: Callable[..., None], *arguments: Any, **options: Any) -> None:
        """Run a kernel once on the table."""
        first, count, *_ = self.counts
        options = {"cycles": count, "may_trap": True, **options}
        launch(
            kernel,
            [self.rows(first, 1)],
            count,
            self.width,
            *arguments,
            size=(1, 1),
            block=(1, 1),
            **options,
        )

    def shape_in(self, row: Array, joined: int | None = None) -> Ints:
        """The shape in a row of the table that an earlier block has written, for one item or for
        all `joined` along an axis."""
        require(self.shapes, "its sequence is empty")
        words, (*others, last) = row.elements, self.shapes
        shape = list(next((each for each in others if words[RANK] == len(each)), last))
        if joined is not None:
            shape[normal_axis(joined, len(shape))] = None
        return tuple(
            [maximum(words[SHAPE + at], 0) if n is None else n for at, n in enumerate(shape)]
        )


def _with_shapes(shapes: _Shapes, *new: Sequence[int | None]) -> _Shapes:
    """Generalize the shapes of a sequence's items, so that they cover some more."""
    by_rank = {len(shape): shape for shape in shapes}
    for shape in new:
        pairs = zip(by_rank.get(len(shape), shape), shape, strict=True)
        by_rank[len(shape)] = tuple([a if is_fixed(a, b) and a == b else None for a, b in pairs])
    return tuple([by_rank[rank] for rank in sorted(by_rank)])


def _width(shapes: _Shapes) -> int:
    return SHAPE + max(map(len, shapes), default=0)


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
    shapes = _with_shapes((), *(item.shape for item in items))
    size = total([item.size for item in items])
    data, rows, offset = empty((size,), items[0].dtype), [], 0
    for item in items:
        _dense_at(data, offset, item.shape)[...] = item
        rows.append(_row(offset, item.shape, _width(shapes)))
        offset += item.size
    counts = Counts(count=len(items), used=size, held=size)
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
        old.rows(first if is_front else first + counts.count, 1)[0] = row
    else:
        table = empty((counts.rows * old.width,), INT)
        old.launch(sequences.insert_item, at, row, table.view((), (), first * old.width))
    used, held = counts.used + item.size, counts.held + item.size
    counts = Counts(first, counts.count + 1, counts.rows, used, counts.room, held)
    return PackedSequence.of(old.data, table, counts, _with_shapes(old.shapes, item.shape))


def _with_room(old: PackedSequence, item: Array, is_front: bool) -> PackedSequence:
    """The sequence if it has room for the item, and else a copy with room for as many again."""
    first, count, rows, used, room, held = old.counts
    free_rows = minimum(first, rows) if is_front else rows - first - count
    if item.ndim in map(len, old.shapes) and minimum(free_rows - 1, room - used - item.size) >= 0:
        return old
    spare, room = count + _SPARE_ITEMS, 2 * (held + item.size)
    shapes = _with_shapes(old.shapes, item.shape)
    counts = Counts(spare, count, count + 2 * spare, held, room, held)
    table = empty((counts.rows * _width(shapes),), INT)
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
    counts, at = old.counts, at or constant(old.counts.count - 1, INT)
    _check_position(at)
    table = empty(((counts.count + 1) * old.width,), INT)
    counts = counts._replace(first=0, count=counts.count - 1, rows=counts.count + 1)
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
    return constant(PackedSequence(*values).counts.count, INT)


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
    row, starts = empty((sequence.width,), INT), empty((sequence.counts.count,), INT)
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
    counts = Counts(count=count, used=x.size, held=x.size)
    piece = (*x.shape[:axis], None if split else 1, *x.shape[axis + 1 :]) if keeps_axis else shape
    sequence = PackedSequence.of(data, table, counts, _with_shapes((), piece))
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
