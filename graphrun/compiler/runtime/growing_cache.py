"""Outputs that come back as inputs and are appended to, as a decoder's keys and values are.

Such an output is a read-only view of the start of a larger buffer. When it comes back, and no other
run has claimed the rows after it, the machine's EXTEND writes the new rows there. Rows that were
handed out are never written again, so appending to one array twice copies it the second time.

The native call knows such a view by its base. This module knows it by its address, since it may
come back wrapped anew, as by way of PyTorch.
"""

import weakref

from graphrun.compiler.memory import address_of
from graphrun.ir import Tensor

# By its address, the array that is all of a buffer, and the axis along which that grows.
_buffers: dict[int, tuple["weakref.ref[Tensor]", int]] = {}


def register(whole: Tensor, axis: int) -> None:
    """Note a buffer of the machine's that goes to the caller, to recognize it if it comes back."""
    if whole.size and axis < whole.ndim:
        address, forget = address_of(whole), _buffers.pop
        _buffers[address] = weakref.ref(whole, lambda _: forget(address, None)), axis


def find_buffer(tensor: Tensor, address: int) -> tuple[Tensor, int] | None:
    """If `tensor` is the first rows of a registered buffer, return all of that, and its axis."""
    if (entry := _buffers.get(address)) is None or (whole := entry[0]()) is None:
        return None
    axis, shape, full = entry[1], tensor.shape, whole.shape
    is_prefix = (
        tensor.dtype == whole.dtype
        and whole.flags.c_contiguous
        and axis < len(shape) == len(full)
        and shape[axis] <= full[axis]
        and (shape[:axis], shape[axis + 1 :]) == (full[:axis], full[axis + 1 :])
        and (
            tensor.strides == whole.strides
            or all(n == 1 or tensor.strides[at] == whole.strides[at] for at, n in enumerate(shape))
        )
    )
    return (whole, axis) if is_prefix else None


def is_shared(tensor: Tensor) -> bool:
    """Whether `tensor` is a result whose rows other results may share."""
    return not tensor.flags.writeable and address_of(tensor) in _buffers
