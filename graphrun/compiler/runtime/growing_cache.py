"""Outputs that come back as inputs and are appended to, as a decoder's keys and values are.

Such an output is a read-only view of the start of a larger buffer. When it comes back, and no other
run has claimed the rows after it, the new rows are written there. Rows that were handed out are
never written again, so appending to one array twice copies it the second time.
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
    """The layout of the first rows, along `axis`, of a dense buffer with `capacity` rows."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    axis: int
    capacity: int
    rows: tuple[slice, ...]


@lru_cache(16)
def prefix_view(dtype: DType, shape: tuple[int, ...], axis: int, capacity: int) -> PrefixView:
    """Work out a layout. It is cached, since all layers of a decoder have the same one."""
    whole = (*shape[:axis], capacity, *shape[axis + 1 :])
    strides = tuple(dtype.itemsize * math.prod(whole[at + 1 :]) for at in range(len(whole)))
    rows = (*[slice(None)] * axis, slice(shape[axis]))
    return PrefixView(dtype, shape, strides, axis, capacity, rows)


# Each buffer, and the part of it that was handed out. The key is its address, since an array may
# come back wrapped anew, as by way of PyTorch. A thread claims a buffer by taking its entry out.
_buffers: dict[int, tuple["weakref.ref[Tensor]", PrefixView]] = {}


def register_first(result: Tensor, axis: int) -> None:
    """Note a dense result that continues an input, to recognize it if it comes back."""
    if result.size:
        _register(result, prefix_view(result.dtype, result.shape, axis, result.shape[axis]))


def _register(buffer: Tensor, view: PrefixView) -> None:
    address, forget = address_of(buffer), _buffers.pop
    _buffers[address] = weakref.ref(buffer, lambda _: forget(address, None)), view


def find_prefix_view(tensor: Tensor, address: int) -> PrefixView | None:
    """Return the layout of `tensor`, if it is the first rows of a registered buffer."""
    if (entry := _buffers.get(address)) is None or (view := entry[1]).dtype != tensor.dtype:
        return None
    shape, strides = tensor.shape, tensor.strides
    if shape == view.shape and strides == view.strides:
        return view
    axis = view.axis
    is_prefix = (
        len(shape) == len(view.shape)
        and (shape[:axis], shape[axis + 1 :]) == (view.shape[:axis], view.shape[axis + 1 :])
        and all(n == 1 or a == b for n, a, b in zip(shape, strides, view.strides, strict=True))
    )
    return prefix_view(view.dtype, shape, axis, view.capacity) if is_prefix else None


def is_shared(tensor: Tensor) -> bool:
    """Whether `tensor` is a result whose rows other results may share."""
    return not tensor.flags.writeable and address_of(tensor) in _buffers


def extended(past: Tensor, view: PrefixView) -> tuple[Tensor, int]:
    """Return a read-only array laid out as `view` that starts with `past`, and its address.

    Kernels then fill in the remaining rows through the address.
    """
    address, axis = address_of(past), view.axis
    if entry := _buffers.pop(address, None):
        buffer, claimed = entry[0](), entry[1]
        is_next = claimed.shape == past.shape and claimed.capacity == view.capacity
        # A writable buffer is a first result, which is the caller's alone.
        if is_next and buffer is not None and not buffer.flags.writeable:
            _buffers[address] = entry[0], view
            return buffer[view.rows], address
        _buffers[address] = entry
    shape = (*view.shape[:axis], view.capacity, *view.shape[axis + 1 :])
    reserve(shape, past.itemsize)
    buffer = np.empty(shape, past.dtype)
    hold(buffer, buffer.nbytes)
    buffer[(*view.rows[:-1], slice(past.shape[axis]))] = past
    buffer.flags.writeable = False
    _register(buffer, view)
    return buffer[view.rows], address_of(buffer)
