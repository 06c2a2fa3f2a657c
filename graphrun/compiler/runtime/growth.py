"""Outputs that come back as inputs to be continued, as a decoder's keys and values do.

Such an array is handed out as the front of a larger one. If it comes back, and nothing has claimed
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


class Front(NamedTuple):
    """The start, along `axis`, of a dense array. All of a decoder's layers share one."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    axis: int
    capacity: int
    rows: tuple[slice, ...]


@lru_cache(16)
def front_of(dtype: DType, shape: tuple[int, ...], axis: int, capacity: int) -> Front:
    whole = (*shape[:axis], capacity, *shape[axis + 1 :])
    strides = tuple(dtype.itemsize * math.prod(whole[at + 1 :]) for at in range(len(whole)))
    return Front(dtype, shape, strides, axis, capacity, (*[slice(None)] * axis, slice(shape[axis])))


# Each whole array, and as much of it as was handed out. By address, since an array may come back
# wrapped anew, as by way of PyTorch. A thread claims the room by taking the entry out.
_rooms: dict[int, tuple["weakref.ref[Tensor]", Front]] = {}


def remember(whole: Tensor, front: Front) -> None:
    address, forget = address_of(whole), _rooms.pop
    _rooms[address] = weakref.ref(whole, lambda _: forget(address, None)), front


def as_front(tensor: Tensor, address: int) -> Front | None:
    """What `tensor` is of an array that was handed out, if it is its front."""
    if (room := _rooms.get(address)) is None or (front := room[1]).dtype != tensor.dtype:
        return None
    shape, strides = tensor.shape, tensor.strides
    if shape == front.shape and strides == front.strides:
        return front
    axis = front.axis
    is_front = (
        len(shape) == len(front.shape)
        and (shape[:axis], shape[axis + 1 :]) == (front.shape[:axis], front.shape[axis + 1 :])
        and all(n == 1 or a == b for n, a, b in zip(shape, strides, front.strides, strict=True))
    )
    return front_of(front.dtype, shape, axis, front.capacity) if is_front else None


def continued(past: Tensor, front: Front) -> tuple[Tensor, int]:
    """An array like `front` that starts with `past`, and its address."""
    address, axis = address_of(past), front.axis
    if room := _rooms.pop(address, None):
        whole, claimed = room[0](), room[1]
        if whole is not None and claimed.shape == past.shape and claimed.capacity == front.capacity:
            _rooms[address] = room[0], front
            return whole[front.rows], address
        _rooms[address] = room
    shape = (*front.shape[:axis], front.capacity, *front.shape[axis + 1 :])
    reserve(shape, past.itemsize)
    whole = np.empty(shape, past.dtype)
    hold(whole, whole.nbytes)
    whole[(*front.rows[:-1], slice(past.shape[axis]))] = past
    remember(whole, front)
    return whole[front.rows], address_of(whole)
