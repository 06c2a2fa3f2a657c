"""Outputs that come back as inputs to be continued, as a decoder's keys and values do.

Such an array is handed out as the front of a larger one. If it comes back, and nothing has claimed
the room after it, its continuation is written there. Elements that were handed out are never
written again, so continuing one array twice copies it once.
"""

import threading
import weakref
from dataclasses import dataclass

import numpy as np

from graphrun.compiler.memory import address_of
from graphrun.ir import Tensor
from graphrun.limits import hold, reserve


@dataclass(slots=True)
class _Room:
    whole: "weakref.ref[Tensor]"
    axis: int
    claimed: int
    lock: threading.Lock


# By address, since an array may come back wrapped anew, as by way of PyTorch.
rooms: dict[int, _Room] = {}


def remember(whole: Tensor, axis: int, claimed: int) -> None:
    address, forget = address_of(whole), rooms.pop
    reference = weakref.ref(whole, lambda _: forget(address, None))
    rooms[address] = _Room(reference, axis, claimed, threading.Lock())


def room_of(tensor: Tensor, address: int) -> tuple[int, int] | None:
    """The axis and the capacity of the array whose front `tensor` is, if any."""
    room = rooms.get(address)
    if room is None or (whole := room.whole()) is None or tensor.dtype != whole.dtype:
        return None
    axis, shape, most = room.axis, tensor.shape, whole.shape
    is_front = (
        len(shape) == len(most)
        and shape[:axis] == most[:axis]
        and shape[axis + 1 :] == most[axis + 1 :]
        and all(
            n == 1 or a == b for n, a, b in zip(shape, tensor.strides, whole.strides, strict=True)
        )
    )
    return (axis, most[axis]) if is_front else None


def continued(past: Tensor, axis: int, length: int, capacity: int) -> Tensor:
    """An array of that length that starts with `past`, and is the front of one of that capacity."""
    room, whole, count = rooms.get(address_of(past)), None, past.shape[axis]
    if room is not None and room.lock.acquire(blocking=False):
        whole = room.whole()
        if whole is not None and room.claimed == count and whole.shape[axis] == capacity:
            room.claimed = length
        else:
            whole = None
        room.lock.release()
    leading = [slice(None)] * axis
    if whole is None:
        shape = (*past.shape[:axis], capacity, *past.shape[axis + 1 :])
        reserve(shape, past.itemsize)
        whole = np.empty(shape, past.dtype)
        hold(whole, whole.nbytes)
        whole[(*leading, slice(count))] = past
        remember(whole, axis, length)
    return whole[(*leading, slice(length))]
