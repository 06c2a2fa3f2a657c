"""Taking tensors apart by index, as TensorFlow and TFLite both mean it. Sizes may be free."""

from typing import Any

import numpy as np

from graphrun.errors import GraphrunError, require
from graphrun.importers.converter import fixed, rank_of, sizes
from graphrun.ir.builder import Builder, Var
from graphrun.ops.portable import size_of

# As the end of a Slice, it takes all that is left.
FAR = np.iinfo(np.int64).max


def int64(x: Var) -> Var:
    """Cast indices or sizes to the dtype that ONNX wants."""
    return x.astype(np.int64)


def vector(b: Builder, x: Var) -> Var:
    """A size or several, as an int64 vector."""
    return int64(x) if x.rank == 1 else b.Reshape(int64(x), [-1])


def axis_of(axis: Var) -> int:
    """Read an axis, which must be a constant."""
    return int(fixed(axis, "axis").item())


def length_of(x: Var) -> int:
    """How many entries a list of sizes or indices has along its first axis."""
    if not x.shape or not isinstance(x.shape[0], int):
        raise GraphrunError("the length of a list of sizes is unknown. Give --shape.")
    return checked_count(x.shape[0])


def checked_count(count: int) -> int:
    """Refuse an absurd number of nodes or outputs that a file asks for."""
    require(0 <= count <= 1 << 16, f"it cannot have {count:,} parts.")
    return count


def strided_slice(
    b: Builder,
    x: Var,
    begin: Var,
    end: Var,
    strides: Var,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Var:
    """Index as NumPy's `x[...]` does. Bit i of a mask tells the kind of the i-th index."""
    steps = fixed(strides, "strides").tolist()
    require(all(steps), "a stride is 0.")
    split_at = ellipsis_mask.bit_length() - 1 if ellipsis_mask else len(steps)
    new = [at for at in range(len(steps)) if new_axis_mask >> at & 1 and at != split_at]
    read = [at for at in range(len(steps)) if at not in new and at != split_at]
    dropped = [at for at in read if shrink_axis_mask >> at & 1]

    def axis(at: int, among: list[int]) -> int:
        """The axis of an index. Behind an ellipsis it is negative, so no rank is needed."""
        return among.index(at) - len(among) * (at > split_at)

    def bound(given: Var, at: int) -> Any:
        return b.Gather(int64(given), at) if given.constant is None else int(given.constant[at])

    parts = []
    for at in (at for at in read if at not in dropped):
        first, last = (0, FAR) if steps[at] > 0 else (-1, -FAR)
        start = first if begin_mask >> at & 1 else bound(begin, at)
        stop = last if end_mask >> at & 1 else bound(end, at)
        if steps[at] < 0 and not begin_mask >> at & 1:
            stop = _stop_going_back(b, x, axis(at, read), start, stop)
        if (start, stop, steps[at]) != (0, FAR, 1):
            parts.append((start, stop, axis(at, read), steps[at]))
    if parts:
        x = b.Slice(x, *map(list, zip(*parts, strict=True)))
    # From the inside out, so that the axes that are still to go keep their numbers.
    for place, at in sorted(((axis(at, read), at) for at in dropped), key=lambda p: -abs(p[0])):
        x = b.Gather(x, bound(begin, at), axis=place)
    kept = sorted({*new, *read} - {*dropped})
    return b.Unsqueeze(x, [axis(at, kept) for at in new]) if new else x


def _stop_going_back(b: Builder, x: Var, axis: int, start: Any, stop: Any) -> Any:
    """The stop of a reversed slice.

    A reversed slice that starts before the array is empty. ONNX would take the first element.
    """
    if isinstance(start, int) and start >= 0:
        return stop
    stop = b.Where(size_of(b, x, axis) + start < 0, 0, stop)
    return stop if stop.constant is None else int(stop.constant)


def slice_(b: Builder, x: Var, begin: Var, size: Var) -> Var:
    """Take `size` elements from `begin` on each axis. A size of -1 takes the rest."""
    begin, size = int64(begin), int64(size)
    return b.Slice(x, begin, b.Where(size < 0, FAR, begin + size), list(range(length_of(begin))))


def reverse(b: Builder, x: Var, axes: Var) -> Var:
    """Reverse the order of the elements along `axes`."""
    count = length_of(axes := vector(b, axes))
    return b.Slice(x, [-1] * count, [-FAR] * count, axes, [-1] * count) if count else x


def split(b: Builder, x: Var, axis: int, count: int) -> tuple[Var, ...]:
    """Split `x` into `count` equal parts."""
    require(checked_count(count), "it cannot make 0 parts.")
    return b.Split(x, axis=axis, num_outputs=count, outputs=count) if count > 1 else (x,)


def split_sizes(b: Builder, x: Var, lengths: Var, axis: int) -> tuple[Var, ...]:
    """Split `x` into parts of these lengths. A length of -1 takes the rest."""
    lengths = int64(lengths)
    if lengths.constant is None or (lengths.constant < 0).any():
        rest = sizes(b, x, [axis])[0] - (b.ReduceSum(lengths) + 1)
        lengths = b.Where(lengths < 0, rest, lengths)
    return b.Split(x, lengths, axis=axis, outputs=length_of(lengths))


def unpack(b: Builder, x: Var, axis: int, count: int) -> tuple[Var, ...]:
    """Split `x` into its `count` slices along `axis`, and drop that axis."""
    # Gather, as inference follows a shape's sizes through it.
    return tuple(b.Gather(x, at, axis=axis) for at in range(checked_count(count)))


def gather(b: Builder, x: Var, indices: Var, axis: int = 0, batch_dims: int = 0) -> Var:
    """Take the slices at `indices`. The first `batch_dims` axes of both are paired."""
    if not batch_dims:
        return b.Gather(x, indices if indices.dtype == np.int32 else int64(indices), axis=axis)
    rank, index_rank = rank_of(x), rank_of(indices)
    axis, batch_dims = axis % rank, batch_dims + index_rank * (batch_dims < 0)
    batch, between = list(range(batch_dims)), axis - batch_dims
    if between:
        x = b.Transpose(x, perm=[*batch, axis, *range(batch_dims, axis), *range(axis + 1, rank)])
    y = b.GatherND(x, b.Unsqueeze(int64(indices), [-1]), batch_dims=batch_dims)
    if not between:
        return y
    rest = range(index_rank + between, index_rank + rank - batch_dims - 1)
    moved = range(index_rank, index_rank + between)
    return b.Transpose(y, perm=[*batch, *moved, *range(batch_dims, index_rank), *rest])


def scatter_nd(b: Builder, indices: Var, updates: Var, shape: Var) -> Var:
    """Add `updates` into zeros of that `shape`. Those for the same place add up."""
    empty = b.ConstantOfShape(int64(shape), value=np.zeros(1, updates.dtype))
    return scatter_into(b, empty, indices, updates, "add")


def scatter_into(b: Builder, x: Var, indices: Var, updates: Var, reduction: str | None) -> Var:
    """Do what ScatterND does.

    With a reduction it uses ScatterElements, since onnxruntime's ScatterND loses updates when two
    of its threads meet at an index.
    """
    indices = int64(indices)
    if reduction is None:
        return b.ScatterND(x, indices, updates)
    shape, depth = b.Shape(x), b.Shape(indices, start=-1)
    indexed = b.Slice(shape, [0], depth)
    count, width = b.ReduceProd(indexed), b.ReduceProd(b.Slice(shape, depth, [FAR]))
    if indices.shape and indices.shape[-1] == 1:
        places = indices
    else:
        numbers = b.Reshape(b.Range(0, b.Squeeze(count), 1), indexed, allowzero=1)
        places = b.GatherND(numbers, indices)
    places = b.Reshape(places, [-1, 1])
    rows = b.Reshape(x, [count, width], allowzero=1)
    updates = b.Reshape(updates, [b.Shape(places, end=1), width], allowzero=1)
    y = b.ScatterElements(rows, b.Expand(places, b.Shape(updates)), updates, reduction=reduction)
    return b.Reshape(y, shape, allowzero=1)
