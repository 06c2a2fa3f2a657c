"""Ops on sequences, which are lists, and on optionals, which are a value or None."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError, require
from graphrun.ir import Tensor, Type, Value
from graphrun.ir.dtypes import dtype_name, dtype_of_code
from graphrun.limits import current_limits, reserve
from graphrun.ops.common import normal_axis, scalar, sizes
from graphrun.ops.registry import Trait, op
from graphrun.ops.shape import concat, cut, unsqueeze

_BYTES_PER_ITEM = 128  # What an array takes besides its elements.


class ListPrefix(Sequence[Tensor]):
    """The first items of a list, as a sequence that never changes. A Loop carries these, so that
    appending need not copy."""

    __slots__ = ("_items", "_length")

    def __init__(self, items: list[Tensor]) -> None:
        self._items, self._length = items, len(items)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Tensor]:
        return islice(self._items, self._length)

    def __getitem__(self, index: Any) -> Any:
        return self._items[range(self._length)[index]]

    def inserted(self, index: int, item: Tensor) -> "ListPrefix":
        """A sequence with one more item. It shares the list if it is the first to extend that."""
        items = self._items if index == self._length == len(self._items) else list(self)
        items.insert(index, item)
        return ListPrefix(items)


@op("SequenceEmpty", Trait.MOVES, since=11)
def sequence_empty(*, dtype: int = 1) -> list[Tensor]:
    dtype_of_code(dtype)
    return []


@op("SequenceConstruct", Trait.MOVES, since=11)
def sequence_construct(*items: Tensor) -> list[Tensor]:
    return list(items)


@op("SequenceLength", since=11)
def sequence_length(sequence: Sequence[Tensor]) -> Tensor:
    return np.array(len(sequence), np.int64)


@op("SequenceAt", Trait.MOVES, since=11)
def sequence_at(sequence: Sequence[Tensor], position: Tensor) -> Tensor:
    return sequence[_index(position, sequence, last=len(sequence) - 1)]


@op("SequenceInsert", Trait.MOVES, since=11)
def sequence_insert(
    sequence: Sequence[Tensor], item: Tensor, position: Tensor | None = None
) -> Sequence[Tensor]:
    if sequence and sequence[0].dtype != item.dtype:
        held, new = dtype_name(sequence[0].dtype), dtype_name(item.dtype)
        raise GraphrunError(f"a sequence of {held} cannot hold {new}")
    index = _index(position, sequence, last=len(sequence))
    if isinstance(sequence, ListPrefix):
        result: Sequence[Tensor] = sequence.inserted(index, item)
    else:
        result = [*sequence[:index], item, *sequence[index:]]
    # A loop can grow a sequence without end. Adding up its bytes is slow, so guess first.
    if len(result) * (item.nbytes + _BYTES_PER_ITEM) > current_limits().max_memory:
        reserve([sum(tensor.nbytes + _BYTES_PER_ITEM for tensor in result)])
    return result


@op("SequenceErase", Trait.MOVES, since=11)
def sequence_erase(sequence: Sequence[Tensor], position: Tensor | None = None) -> list[Tensor]:
    result = list(sequence)
    del result[_index(position, sequence, last=len(sequence) - 1)]
    return result


def _index(position: Tensor | None, sequence: Sequence[Tensor], last: int) -> int:
    index = last if position is None else scalar("position", position)
    if not -len(sequence) <= index <= last:
        raise GraphrunError(f"position {index} is out of range for a sequence of {len(sequence)}")
    return index


@op("ConcatFromSequence", Trait.MOVES, since=11)
def concat_from_sequence(sequence: Sequence[Tensor], *, axis: int, new_axis: int) -> Tensor:
    require(sequence, "its sequence is empty")
    parts = [unsqueeze(item, [axis]) for item in sequence] if new_axis else sequence
    return concat(*parts, axis=axis)


@op("SplitToSequence", Trait.MOVES, since=11)
def split_to_sequence(
    x: Tensor, split: Tensor | None = None, *, axis: int, keepdims: int
) -> list[Tensor]:
    if split is not None and split.ndim:
        return cut(x, sizes("split", split), axis)
    length = 1 if split is None else split.item()
    require(length > 0, f"its split must be positive, not {length}")
    count, rest = divmod(x.shape[normal_axis(axis, x.ndim)], length)
    reserve([count], _BYTES_PER_ITEM)
    parts = cut(x, [length] * count + [rest] * (rest > 0), axis)
    return [part.squeeze(axis) for part in parts] if split is None and not keepdims else parts


@op("Optional", Trait.MOVES, since=15)
def optional(value: Value = None, *, type: Type | None) -> Value:
    require(value is not None or type is not None, "it needs an input or the attribute type")
    return value


@op("OptionalHasElement", since=15)
def optional_has_element(value: Value = None) -> Tensor:
    return np.array(value is not None)


@op("OptionalGetElement", Trait.MOVES, since=15)
def optional_get_element(value: Value) -> Value:
    require(value is not None, "its optional is empty")
    return value
