"""TensorFlow 2's tensor lists, and TensorFlow 1's tensor arrays, whose `flow` stands for the list.

In general a list is an ONNX sequence. One that is still blank, or that is the rows of a tensor, is
kept as that for as long as it can be, so that a recurrent layer needs no sequence at all.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from graphrun.importers.control import COUNTER, FLAG
from graphrun.importers.slicing import int64, vector
from graphrun.importers.tensorflow.ops.table import tf_op
from graphrun.importers.tensorflow.schema import dtype_of
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import DType
from graphrun.ops.portable import size_of, zeros


@dataclass(frozen=True)
class Blank:
    """`length` items of zeros. `shape` is theirs, with -1 for a size that the first item tells."""

    length: Var
    shape: Var
    dtype: DType


@dataclass(frozen=True)
class Rows:
    tensor: Var


TensorList: TypeAlias = Blank | Rows | Var


def as_var(b: Builder, value: Any) -> Any:
    """A list as a sequence, which a loop can carry and a branch can give. Any other as it is."""
    if isinstance(value, Blank | Rows):
        return b.SplitToSequence(_stacked(b, value), keepdims=0)
    return value


def filled(b: Builder, rows: Var, length: Var) -> Rows:
    """`rows`, and then zeros up to `length`."""
    missing = b.Max(length - size_of(b, rows, 0), 0)
    return Rows(b.Concat(rows, zeros(b, [missing, b.Shape(rows, start=1)], rows.dtype), axis=0))


def _stacked(b: Builder, items: TensorList) -> Var:
    if isinstance(items, Blank):
        return zeros(b, [items.length, b.Max(vector(b, items.shape), 0)], items.dtype)
    if isinstance(items, Rows):
        return items.tensor
    return b.ConcatFromSequence(items, axis=0, new_axis=1)


def shaped(b: Builder, x: Var, shape: Var | None, leading: int = 0) -> Var:
    """Tell inference the sizes that the graph declares, which a sequence may have lost."""
    if shape is None or shape.constant is None or shape.rank != 1:
        return x
    dims = [-1] * leading + shape.constant.tolist()
    known = zip(dims, x.shape or (), strict=False)
    if x.rank is not None and all(size < 0 or size == found for size, found in known):
        return x
    return b.Reshape(x, np.maximum(np.array(dims, np.int64), 0))


@tf_op("TensorListReserve")
def reserve(b: Builder, shape: Var, length: Var, *, element_dtype: int) -> Blank:
    return Blank(int64(length), shape, dtype_of(element_dtype))


@tf_op("EmptyTensorList")
def empty(b: Builder, shape: Var, most: Var, *, element_dtype: int) -> Blank:
    return Blank(b.constant(0), shape, dtype_of(element_dtype))


@tf_op("TensorListFromTensor")
def from_tensor(b: Builder, x: Var, shape: Var) -> Rows:
    return Rows(x)


@tf_op("TensorListLength")
def length(b: Builder, items: TensorList) -> Var:
    if isinstance(items, Var):
        return b.SequenceLength(items).astype(np.int32)
    count = items.length if isinstance(items, Blank) else size_of(b, items.tensor, 0)
    return count.astype(np.int32)


@tf_op("TensorListGetItem")
def get_item(b: Builder, items: TensorList, index: Var, shape: Var | None = None) -> Var:
    if isinstance(items, Var):
        return shaped(b, b.SequenceAt(items, index), shape)
    return b.Gather(_stacked(b, items), index)


@tf_op("TensorListSetItem")
def set_item(
    b: Builder,
    items: TensorList,
    index: Var,
    item: Var,
    *,
    resize_if_index_out_of_bounds: bool = False,
) -> Var:
    if isinstance(items, Blank):
        items = Blank(items.length, b.Shape(item), items.dtype)
    sequence = as_var(b, items)
    if resize_if_index_out_of_bounds:
        blank = zeros(b, b.Shape(item), item.dtype)
        body = b.subgraph(
            lambda _, go, grown: [go, b.SequenceInsert(grown, blank)], COUNTER, FLAG, sequence.type
        )
        missing = b.Max(int64(index) + 1 - b.SequenceLength(sequence), 0)
        sequence = b.Loop(missing, True, sequence, body=body)
    # In this order, since onnxruntime cannot insert at the end by its index.
    return b.SequenceErase(b.SequenceInsert(sequence, item, index), index + 1)


@tf_op("TensorListPushBack")
def push_back(b: Builder, items: TensorList, item: Var) -> Var:
    return b.SequenceInsert(as_var(b, items), item)


@tf_op("TensorListPopBack")
def pop_back(b: Builder, items: TensorList, shape: Var) -> tuple[Var, Var]:
    return b.SequenceErase(as_var(b, items)), get_item(b, items, b.constant(-1), shape)


@tf_op("TensorListStack")
def stack(b: Builder, items: TensorList, shape: Var | None = None) -> Var:
    return shaped(b, _stacked(b, items), shape, leading=1)


@tf_op("TensorListGather")
def gather(b: Builder, items: TensorList, indices: Var, shape: Var | None = None) -> Var:
    return b.Gather(stack(b, items, shape), indices)


@tf_op("TensorListConcat", "TensorListConcatV2")
def concat(b: Builder, items: TensorList, *_: Var) -> Var:
    return b.ConcatFromSequence(as_var(b, items), axis=0)


@tf_op("TensorListSplit")
def split(b: Builder, x: Var, shape: Var | None, lengths: Var) -> Var:
    return b.SplitToSequence(x, lengths)


@tf_op("TensorListScatterIntoExistingList")
def scatter(b: Builder, items: TensorList, x: Var, indices: Var) -> Rows:
    """The list grows to hold the last index."""
    places = int64(indices)
    needed = b.ReduceMax(b.Concat(places, [-1], axis=0), keepdims=0) + 1
    if isinstance(items, Blank):
        start = zeros(b, [b.Max(items.length, needed), b.Shape(x, start=1)], items.dtype)
    else:
        start = filled(b, _stacked(b, items), needed).tensor
    return Rows(b.ScatterND(start, b.Unsqueeze(places, [1]), x))


@dataclass(frozen=True)
class Handle:
    """What a tensor array was declared with."""

    shape: Var
    grows: bool


@tf_op("TensorArrayV3")
def array(
    b: Builder,
    size: Var,
    *,
    dtype: int,
    element_shape: tuple[int | None, ...] | None = None,
    dynamic_size: bool = False,
) -> tuple[Handle, Blank]:
    dims = -1 if element_shape is None else [-1 if n is None else n for n in element_shape]
    shape = b.constant(dims, np.int64)
    return Handle(shape, dynamic_size), Blank(int64(size), shape, dtype_of(dtype))


@tf_op("TensorArrayWriteV3")
def write(b: Builder, handle: Handle, index: Var, item: Var, flow: TensorList) -> Var:
    return set_item(b, flow, index, item, resize_if_index_out_of_bounds=handle.grows)


tf_op("TensorArrayReadV3")(lambda b, handle, at, flow: get_item(b, flow, at, handle.shape))
tf_op("TensorArrayGatherV3")(lambda b, handle, at, flow: gather(b, flow, at, handle.shape))
tf_op("TensorArrayScatterV3")(lambda b, handle, at, x, flow: scatter(b, flow, x, at))
tf_op("TensorArraySplitV3")(lambda b, handle, x, lengths, flow: split(b, x, None, lengths))
tf_op("TensorArrayConcatV3")(lambda b, handle, flow: concat(b, flow))
tf_op("TensorArraySizeV3")(lambda b, handle, flow: length(b, flow))
