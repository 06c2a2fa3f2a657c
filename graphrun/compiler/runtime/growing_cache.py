"""Outputs that come back as inputs to be continued, as a decoder's keys and values do.

Such an array is handed out as the view of a larger one. If it comes back, and nothing has claimed
the room after it, its continuation is written there. Elements that were handed out are never
written again, so continuing one array twice copies it once.
"""

import math
import weakref
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from graphrun.compiler.memory import address_of
from graphrun.ir import Tensor
from graphrun.ir.dtypes import DType
from graphrun.limits import hold, reserve


class PrefixView(NamedTuple):
    """The start, along `axis`, of a dense array. All of a decoder's layers share one."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    axis: int
    capacity: int
    rows: tuple[slice, ...]


@lru_cache(16)
def prefix_view(dtype: DType, shape: tuple[int, ...], axis: int, capacity: int) -> PrefixView:
    whole = (*shape[:axis], capacity, *shape[axis + 1 :])
    strides = tuple(dtype.itemsize * math.prod(whole[at + 1 :]) for at in range(len(whole)))
    return PrefixView(
        dtype, shape, strides, axis, capacity, (*[slice(None)] * axis, slice(shape[axis]))
    )


# Each whole array, and as much of it as was handed out. By address, since an array may come back
# wrapped anew, as by way of PyTorch. A thread claims the room by taking the entry out.
_rooms: dict[int, tuple["weakref.ref[Tensor]", PrefixView]] = {}


def remember(whole: Tensor, view: PrefixView) -> None:
    address, forget = address_of(whole), _rooms.pop
    _rooms[address] = weakref.ref(whole, lambda _: forget(address, None)), view


def find_prefix_view(tensor: Tensor, address: int) -> PrefixView | None:
    """What `tensor` is of an array that was handed out, if it is its view."""
    if (room := _rooms.get(address)) is None or (view := room[1]).dtype != tensor.dtype:
        return None
    shape, strides = tensor.shape, tensor.strides
    if shape == view.shape and strides == view.strides:
        return view
    axis = view.axis
    is_front = (
        len(shape) == len(view.shape)
        and (shape[:axis], shape[axis + 1 :]) == (view.shape[:axis], view.shape[axis + 1 :])
        and all(n == 1 or a == b for n, a, b in zip(shape, strides, view.strides, strict=True))
    )
    return prefix_view(view.dtype, shape, axis, view.capacity) if is_front else None


def continued(past: Tensor, view: PrefixView) -> tuple[Tensor, int]:
    """An array like `view` that starts with `past`, and its address."""
    address, axis = address_of(past), view.axis
    if room := _rooms.pop(address, None):
        whole, claimed = room[0](), room[1]
        if whole is not None and claimed.shape == past.shape and claimed.capacity == view.capacity:
            _rooms[address] = room[0], view
            return whole[view.rows], address
        _rooms[address] = room
    shape = (*view.shape[:axis], view.capacity, *view.shape[axis + 1 :])
    reserve(shape, past.itemsize)
    whole = np.empty(shape, past.dtype)
    hold(whole, whole.nbytes)
    whole[(*view.rows[:-1], slice(past.shape[axis]))] = past
    remember(whole, view)
    return whole[view.rows], address_of(whole)
