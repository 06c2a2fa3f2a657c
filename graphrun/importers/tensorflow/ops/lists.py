"""TensorFlow 2's tensor lists, and TensorFlow 1's tensor arrays, whose `flow` stands for the list.

In general a list is an ONNX sequence, with one more item at its end: a template, which has the
shape of the items even when there are none. An item that was never set is zeros or, if its shape
was not known at the time, a marker with no elements.

A list that is still blank, or that is the rows of a tensor, is kept as that for as long as it can
be, so that a recurrent layer needs no sequence at all.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from graphrun.importers import arrays
from graphrun.importers.control import COUNTER, FLAG, branch
from graphrun.importers.slicing import int64, vector
from graphrun.importers.tensorflow.ops.table import tf_op
from graphrun.importers.tensorflow.schema import dtype_of
from graphrun.ir import Dim
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import STRING, DType
from graphrun.ops.portable import size_of

# The marker's shape. Its rank tells it from an item that was set to an empty tensor.
_UNSET = [0] * 8


@dataclass(frozen=True)
class Blank:
    """A list of `length` items, none of which is set.

    `shape` is the items', with -1 for a size that the first item that is set will tell.
    """

    length: Var
    shape: Var
    dtype: DType


@dataclass(frozen=True)
class Rows:
    tensor: Var


TensorList: TypeAlias = Blank | Rows | Var


def _zeros(b: Builder, shape: Any, dtype: DType | None) -> Var:
    return arrays.fill(b, b.Identity(shape), b.constant("" if dtype == STRING else 0, dtype))


def as_var(b: Builder, value: Any) -> Any:
    """Turn a list into a sequence, which a loop can carry and a branch can give."""
    if not isinstance(value, Blank | Rows):
        return value
    rows = _stacked(b, value)
    template = _zeros(b, b.Shape(rows, start=1), rows.dtype)
    if isinstance(value, Blank) and _needs_markers(value):
        markers = _zeros(b, [value.length, *_UNSET], value.dtype)
        return b.SequenceInsert(b.SplitToSequence(markers, keepdims=0), template)
    return b.SplitToSequence(b.Concat(rows, b.Unsqueeze(template, [0]), axis=0), keepdims=0)


def _needs_markers(blank: Blank) -> bool:
    shape = blank.shape.constant
    return shape is not None and bool((shape < 0).any()) and blank.length.constant != 0


def _filled(b: Builder, rows: Var, length: Var) -> Rows:
    """`rows`, and then zeros up to `length`."""
    missing = b.Max(length - size_of(b, rows, 0), 0)
    return Rows(b.Concat(rows, _zeros(b, [missing, b.Shape(rows, start=1)], rows.dtype), axis=0))


def scanned(b: Builder, rows: Var, blank: Blank) -> Rows:
    """The list `blank`, after a loop that may have stopped early has written its first `rows`."""
    if blank.shape.constant is None:  # After no turn at all, `rows` may have lost its sizes.
        dims = _item_shape(b, b.Shape(rows, start=1), blank.shape)
        rows = b.Reshape(rows, [size_of(b, rows, 0), dims], allowzero=1)
    return _filled(b, _shaped(b, rows, blank.shape, 1), blank.length)


def _item_shape(b: Builder, found: Var, declared: Var | None) -> Var:
    """The sizes that the graph declares for a list's items, and those `found` where it has -1."""
    if declared is None or declared.rank != 1:
        return found
    declared = int64(declared)
    if declared.constant is not None and (declared.constant >= 0).all():
        return declared
    return b.Where(declared < 0, b.Pad(found, [0, b.Size(declared) - b.Size(found)]), declared)


def _stacked(b: Builder, items: TensorList, shape: Var | None = None) -> Var:
    if isinstance(items, Blank):
        dims = _item_shape(b, b.Max(vector(b, items.shape), 0), shape)
        return _zeros(b, [items.length, dims], items.dtype)
    if isinstance(items, Rows):
        return items.tensor
    if _is_uniform(items):
        return b.Slice(b.ConcatFromSequence(items, axis=0, new_axis=1), [0], [-1], [0])
    dims = _item_shape(b, b.Shape(b.SequenceAt(items, -1)), shape)

    def row(at: Var, going: Var) -> list[Var]:
        # Rows have one shape, so an empty item among others is unset, marker or not.
        item = b.SequenceAt(items, at)
        return [going, _zeros_if(b, b.Equal(b.Size(item), 0), item, dims)]

    rows = b.Loop(b.SequenceLength(items), True, body=b.subgraph(row, COUNTER, FLAG))
    return b.Slice(rows, [0], [-1], [0])


def _element_shape(sequence: Var) -> tuple[Dim, ...] | None:
    return getattr(getattr(sequence.type, "element", None), "shape", None)


def _is_uniform(sequence: Var) -> bool:
    """Whether inference shows that all items have one shape, and that it is not empty."""
    shape = _element_shape(sequence)
    return shape is not None and all(shape)


def _may_hold_markers(sequence: Var) -> bool:
    shape = _element_shape(sequence)
    return shape is None or len(shape) == len(_UNSET)


def _zeros_if(b: Builder, condition: Var, item: Var, dims: Var) -> Var:
    return branch(b, condition, lambda: [_zeros(b, dims, item.dtype)], lambda: [item])[0]


def _item(b: Builder, sequence: Var, index: Var, shape: Var | None = None) -> Var:
    """The item at `index`. One that was never set is zeros, in the shape of the others."""
    item = b.SequenceAt(sequence, index)
    if not _may_hold_markers(sequence):
        return item
    is_unset = b.Equal(b.Size(b.Shape(item)), len(_UNSET)) & b.Equal(b.Size(item), 0)
    return _zeros_if(b, is_unset, item, _item_shape(b, b.Shape(b.SequenceAt(sequence, -1)), shape))


def _with_template(b: Builder, sequence: Var, item: Var) -> Var:
    return b.SequenceInsert(b.SequenceErase(sequence), item)


def _shaped(b: Builder, x: Var, shape: Var | None, leading: int = 0) -> Var:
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
        return (b.SequenceLength(items) - 1).astype(np.int32)
    count = items.length if isinstance(items, Blank) else size_of(b, items.tensor, 0)
    return count.astype(np.int32)


@tf_op("TensorListGetItem")
def get_item(b: Builder, items: TensorList, index: Var, shape: Var | None = None) -> Var:
    if not isinstance(items, Var):
        return b.Gather(_stacked(b, items, shape), index)
    return _shaped(b, _item(b, items, index, shape), shape)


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
        sequence = _grown(b, sequence, int64(index) + 1, _zeros(b, b.Shape(item), item.dtype))
    changed = b.SequenceErase(b.SequenceInsert(sequence, item, index), index + 1)
    return _with_template(b, changed, item)


def _grown(b: Builder, sequence: Var, length: Var, blank: Var) -> Var:
    """The list with copies of `blank` up to `length`, and as its template."""
    sequence = _with_template(b, sequence, blank)
    body = b.subgraph(
        lambda _, go, grown: [go, b.SequenceInsert(grown, blank)], COUNTER, FLAG, sequence.type
    )
    return b.Loop(b.Max(length + 1 - b.SequenceLength(sequence), 0), True, sequence, body=body)


@tf_op("TensorListResize")
def resize(b: Builder, items: TensorList, size: Var) -> Rows:
    rows = b.Slice(_stacked(b, items), [0], vector(b, size), [0])
    return _filled(b, rows, int64(size))


@tf_op("TensorListPushBack")
def push_back(b: Builder, items: TensorList, item: Var) -> Var:
    return b.SequenceInsert(_with_template(b, as_var(b, items), item), item)


@tf_op("TensorListPopBack")
def pop_back(b: Builder, items: TensorList, shape: Var) -> tuple[Var, Var]:
    sequence = as_var(b, items)
    return b.SequenceErase(sequence, -2), get_item(b, sequence, b.constant(-2), shape)


@tf_op("TensorListStack")
def stack(b: Builder, items: TensorList, shape: Var | None = None) -> Var:
    return _shaped(b, _stacked(b, items, shape), shape, leading=1)


@tf_op("TensorListGather")
def gather(b: Builder, items: TensorList, indices: Var, shape: Var | None = None) -> Var:
    return b.Gather(stack(b, items, shape), indices)


@tf_op("TensorListConcat", "TensorListConcatV2")
def concat(b: Builder, items: TensorList, *_: Var) -> Var:
    sequence = as_var(b, items)
    no_rows = b.Slice(b.SequenceAt(sequence, -1), [0], [0], [0])
    if not _may_hold_markers(sequence):
        return b.ConcatFromSequence(_with_template(b, sequence, no_rows), axis=0)

    def append(at: Var, going: Var, parts: Var) -> list[Var]:
        return [going, b.SequenceInsert(parts, _item(b, sequence, at))]

    body, count = b.subgraph(append, COUNTER, FLAG, sequence.type), b.SequenceLength(sequence) - 1
    return b.ConcatFromSequence(
        b.Loop(count, True, b.SequenceConstruct(no_rows), body=body), axis=0
    )


@tf_op("TensorListSplit")
def split(b: Builder, x: Var, shape: Var | None, lengths: Var) -> Var:
    return b.SplitToSequence(x, b.Concat(int64(lengths), [0], axis=0))


@tf_op("TensorListScatterIntoExistingList")
def scatter(b: Builder, items: TensorList, x: Var, indices: Var) -> Rows:
    """Write the rows of `x` at `indices`. The list grows to hold the last index."""
    places = int64(indices)
    needed = b.ReduceMax(b.Concat(places, [-1], axis=0), keepdims=0) + 1
    if isinstance(items, Blank):
        start = _zeros(b, [b.Max(items.length, needed), b.Shape(x, start=1)], items.dtype)
    else:
        start = _filled(b, _stacked(b, items), needed).tensor
    return Rows(b.ScatterND(start, b.Unsqueeze(places, [1]), x))


@tf_op("TensorListScatter", "TensorListScatterV2")
def scatter_into_new(
    b: Builder, x: Var, indices: Var, shape: Var, length: Var | None = None, *, element_dtype: int
) -> Rows:
    count = b.constant(0) if length is None else int64(length)
    return scatter(b, Blank(count, shape, dtype_of(element_dtype)), x, indices)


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
