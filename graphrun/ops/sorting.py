"""Ops that order elements. NaN counts as larger than any number."""

import numpy as np

from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.ops.common import filled, normal_axis, scalar
from graphrun.ops.registry import Trait, op

_LONG_ROW = 64  # From here on, it pays to pick the winners first and sort only them.


@op("TopK", Trait.EXACT, Trait.OPEN_ORDER, widen=True)
def top_k(
    x: Tensor, k: Tensor | int, *, axis: int, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    """The results are sorted whether or not that is asked for."""
    axis = normal_axis(axis, x.ndim)
    count, length = scalar("K", np.asarray(k)), x.shape[axis]
    require(0 <= count <= length, f"K is {count}, but the axis has {length} elements")
    rows = x.swapaxes(axis, -1)
    if length >= _LONG_ROW and 0 < count < length // 2 and not np.isnan(rows).any():
        winners = _winners(rows, count, largest)
        order = _ranking(np.take_along_axis(rows, winners, -1), largest)
        indices = np.take_along_axis(winners, order, -1)
    else:
        indices = _ranking(rows, largest)[..., :count]
    indices = indices.swapaxes(axis, -1)
    return np.take_along_axis(x, indices, axis), indices


def _ranking(rows: Tensor, descending: int) -> Tensor:
    """The order of each row. Of equal values, the first comes first."""
    if descending:
        return rows.shape[-1] - 1 - np.argsort(rows[..., ::-1], stable=True)[..., ::-1]
    return np.argsort(rows, stable=True)


def _winners(rows: Tensor, count: int, largest: int) -> Tensor:
    """The indices of each row's top `count` values, in rising order of index."""
    last_place = -count if largest else count - 1
    bar = np.partition(rows, last_place)[..., last_place, None]
    chosen = rows >= bar if largest else rows <= bar
    if np.count_nonzero(chosen) > bar.size * count:
        tied = rows == bar
        surplus = chosen.sum(-1, keepdims=True) - count
        chosen &= ~tied | (tied[..., ::-1].cumsum(-1)[..., ::-1] > surplus)
    return (np.flatnonzero(chosen) % rows.shape[-1]).reshape(*rows.shape[:-1], count)


@op("Unique", Trait.EXACT, since=11, widen=True)
def unique(x: Tensor, *, axis: int | None, sorted: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if axis is None:
        keys = x = x.reshape(-1)
        axis = 0
    else:
        axis = normal_axis(axis, x.ndim)
        keys = _ranks_of_slices(x, axis)
    _, first, inverse, counts = np.unique(keys, True, True, True)
    if not sorted:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return x.take(first, axis), first, inverse, counts


def _ranks_of_slices(x: Tensor, axis: int) -> Tensor:
    """Numbers that compare as the slices do. NumPy cannot itself compare slices of strings."""
    if not x.size:  # Its other axes may be too long to walk along.
        return filled((x.shape[axis],), np.zeros((), np.int64))
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.unique(ranks, return_inverse=True, axis=axis)[1].reshape(-1)
