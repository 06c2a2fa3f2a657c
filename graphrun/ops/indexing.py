"""Ops that read or write the elements that a tensor of indices names."""

import math
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError, require
from graphrun.ir import Tensor
from graphrun.limits import reserve
from graphrun.ops.common import choose, filled, normal_axis, scalar, subscript
from graphrun.ops.registry import Trait, op

# One array of coordinates for each of a tensor's leading axes.
Places = tuple[Tensor, ...]


def check_signed_indices(indices: Tensor, size: int) -> None:
    """Refuse indices that are out of range. Negative ones count from the end."""
    extremes = indices.ravel().tolist() if indices.size < 16 else (indices.min(), indices.max())
    for index in extremes:
        if not -size <= index < size:
            raise GraphrunError(f"the index {index} is out of range for an axis of length {size}")


@op("Gather", Trait.MOVES)
def gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis = normal_axis(axis, x.ndim)
    check_signed_indices(indices, x.shape[axis])
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if indices.size > x.shape[axis]:
        reserve(shape, x.itemsize)
    # Asked for too many axes, `take` crashes the process, while `reshape` raises.
    return x.take(indices.ravel(), axis).reshape(shape)


@op("GatherElements", Trait.MOVES, since=11)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return x[_element_places(x, indices, axis)]


@op("GatherND", Trait.MOVES, since=11)
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    places = _slice_places(x, indices, batch_dims)
    reserve((*indices.shape[:-1], *x.shape[len(places) :]), x.itemsize)
    return x[subscript(places)]


def _element_places(x: Tensor, indices: Tensor, axis: int) -> Places:
    """The coordinates of the indexed elements: each index's own, except on `axis`."""
    axis = normal_axis(axis, x.ndim)
    require(indices.ndim == x.ndim, "its data and indices must have the same rank")
    for at, (used, size) in enumerate(zip(indices.shape, x.shape, strict=True)):
        require(at == axis or used <= size, f"on axis {at}, its indices outnumber its data")
    check_signed_indices(indices, x.shape[axis])
    own = _coordinates(indices.shape)
    return (*own[:axis], indices, *own[axis + 1 :])


def _slice_places(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Places:
    """The coordinates of the indexed slices: the batch's, then the last axis of `indices`."""
    require(0 <= batch_dims < min(x.ndim, indices.ndim), "its inputs' ranks must exceed batch_dims")
    same_batch = x.shape[:batch_dims] == indices.shape[:batch_dims]
    require(same_batch, "its data and indices must agree in their batch dimensions")
    depth, most = indices.shape[-1], x.ndim - batch_dims
    require(1 <= depth <= most, f"each index must have 1 to {most} coordinates, not {depth}")
    columns = [indices[..., at] for at in range(depth)]
    for column, size in zip(columns, x.shape[batch_dims:], strict=False):
        check_signed_indices(column, size)
    return (*_coordinates(indices.shape[:-1])[:batch_dims], *columns)


def _coordinates(shape: tuple[int, ...]) -> Places:
    if 0 in shape:  # The other axes may be of any length.
        return (np.empty(shape, np.intp),) * len(shape)
    return np.indices(shape, sparse=True)


@op("Scatter", Trait.MOVES, since=9, widen=True)
@op("ScatterElements", since=11, widen=True)
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str = "none"
) -> Tensor:
    require(updates.shape == indices.shape, "its indices and updates must have the same shape")
    return _scattered(x, _element_places(x, indices, axis), updates, reduction)


@op("ScatterND", since=11, widen=True)
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    places = _slice_places(x, indices)
    shape = (*indices.shape[:-1], *x.shape[len(places) :])
    require(updates.shape == shape, f"its updates must have the shape {list(shape)}")
    return _scattered(x, places, updates, reduction)


_REDUCTIONS: dict[str, Any] = {
    "none": None,
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "mean": np.add,
}


def _scattered(x: Tensor, places: Places, updates: Tensor, reduction: str) -> Tensor:
    combine = choose("reduction", reduction, _REDUCTIONS)
    result = x.copy()
    if updates.size == 0:
        return result
    if combine is None:
        result[subscript(places)] = updates
        return result
    # `ufunc.at` is fast only on flat arrays.
    run = math.prod(x.shape[len(places) :])
    starts = np.ravel_multi_index(places, x.shape[: len(places)], mode="wrap") * run
    targets = np.add.outer(starts, np.arange(run)).reshape(-1)
    if reduction == "mean":
        return _averaged(x.reshape(-1), targets, updates.reshape(-1)).reshape(x.shape)
    combine.at(result.reshape(-1), targets, updates.reshape(-1))
    return result


def _averaged(x: Tensor, targets: Tensor, updates: Tensor) -> Tensor:
    """Each element's mean with its updates. Integers are rounded down."""
    require(x.dtype.kind in "iuf", "only integers and floats have a mean")
    wide = np.dtype(f"{x.dtype.kind}8")
    counts = (np.bincount(targets, minlength=x.size) + 1).astype(wide)
    if x.dtype.kind == "f":
        totals = x.astype(wide)
        np.add.at(totals, targets, updates.astype(wide))
        return (totals / counts).astype(x.dtype)
    quotients, remainders = np.divmod(x, counts)  # Dividing first, so that no sum overflows.
    np.add.at(quotients, targets, updates // counts[targets])
    np.add.at(remainders, targets, updates % counts[targets])
    return (quotients + remainders // counts).astype(x.dtype)


@op("TensorScatter", Trait.MOVES, since=24)
def tensor_scatter(
    past: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int, mode: str
) -> Tensor:
    circular = choose("mode", mode, {"linear": False, "circular": True})
    axis = normal_axis(axis, past.ndim)
    require(axis, "its axis cannot be 0, which is the batch")
    batch, room = len(past), past.shape[axis]
    count = update.shape[axis] if update.ndim == past.ndim else 0
    fits = count <= room and update.shape == (*past.shape[:axis], count, *past.shape[axis + 1 :])
    require(fits, f"its update must have the shape of its cache, or be shorter on axis {axis}")
    require(starts is None or starts.shape == (batch,), f"it needs {batch} write_indices")
    if update.size == 0:
        return past
    starts = np.zeros(batch, np.int64) if starts is None else starts
    in_range = circular or (starts.min() >= 0 and starts.max() <= room - count)
    require(in_range, f"its write_indices must lie between 0 and {room - count}")
    result = past.copy()
    positions = (starts[:, None] % room + np.arange(count)) % room
    result.swapaxes(1, axis)[np.arange(batch)[:, None], positions] = update.swapaxes(1, axis)
    return result


@op("OneHot", Trait.MOVES, since=11)
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int) -> Tensor:
    classes = _as_classes(indices)
    classes = np.where(classes < 0, classes + int(scalar("depth", depth)), classes)
    return one_hot_of_naturals(classes, depth, values, axis=axis)


@op("OneHot", since=9)
def one_hot_of_naturals(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int) -> Tensor:
    """Before opset 11, a negative index does not count from the end: it is out of range."""
    axis, count = normal_axis(axis, indices.ndim + 1), int(scalar("depth", depth))
    require(count > 0, f"its depth must be positive, not {count}")
    require(values.shape == (2,), "its values must be the pair [off, on]")
    result = filled((*indices.shape[:axis], count, *indices.shape[axis:]), values[:1])
    classes = _as_classes(indices)[None]
    places = np.nonzero((classes >= 0) & (classes < count))
    np.moveaxis(result, axis, -1)[None][(*places, classes[places])] = values[1:]
    return result


def _as_classes(indices: Tensor) -> Tensor:
    """The indices as int64. What that cannot hold, NaN included, stays out of range."""
    if indices.dtype.kind == "i":
        return indices.astype(np.int64, copy=False)
    fits = np.abs(indices.astype(np.float64)) < 2.0**62
    return np.where(fits, indices.astype(np.int64), 2**62)


@op("Compress", Trait.MOVES, since=9)
def compress(x: Tensor, condition: Tensor, *, axis: int | None) -> Tensor:
    require(condition.ndim == 1, "its condition must have rank 1")
    if axis is None:
        x, axis = x.reshape(-1), 0
    return gather(x, np.flatnonzero(condition), axis=axis)


@op("NonZero", since=9, widen=True)
def non_zero(x: Tensor) -> Tensor:
    found = x.astype(bool, copy=False)
    shape = x.ndim, int(np.count_nonzero(found))
    reserve(shape, np.dtype(np.int64).itemsize)
    return np.array(np.nonzero(found), np.int64) if x.ndim else np.empty(shape, np.int64)
