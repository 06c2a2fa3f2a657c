"""Gathering the patches that a window covers, and adding them back."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from graphrun.ir import Tensor
from graphrun.limits import check_deadline, reserve
from graphrun.ops.windows import Sizes, SlidingWindow


def padded(x: Tensor, before: Sizes, after: Sizes, fill: float = 0) -> Tensor:
    """`x` with its last axes padded. Many times quicker than `np.pad` on small tensors."""
    if not any(before) and not any(after):
        return x
    leading, sizes = x.shape[: -len(before)], x.shape[-len(before) :]
    shape = leading + tuple(map(sum, zip(before, sizes, after, strict=True)))
    reserve(shape, x.itemsize)
    result = np.full(shape, fill, x.dtype) if fill else np.zeros(shape, x.dtype)
    _inside(result, before, sizes)[...] = x
    return result


def _inside(x: Tensor, before: Sizes, sizes: Sizes) -> Tensor:
    """A view of `x` without its padding."""
    spans = [slice(start, start + size) for start, size in zip(before, sizes, strict=True)]
    return x[(slice(None),) * (x.ndim - len(spans)) + tuple(spans)]


def patches(x: Tensor, window: SlidingWindow, fill: float = 0) -> Tensor:
    """A read-only view of shape [batch, channels, *kernel, *output]."""
    return _patch_view(padded(x, window.before, window.reach_after, fill), window, writeable=False)


def overlap_add(columns: Tensor, window: SlidingWindow) -> Tensor:
    """The transpose of `patches`: each element is added to the place that it was read from."""
    leading = columns.shape[:2]
    shape = leading + tuple(
        map(sum, zip(window.before, window.input, window.reach_after, strict=True))
    )
    reserve(shape, columns.itemsize)
    total = np.zeros(shape, columns.dtype)
    if columns.size:
        places = _patch_view(total, window, writeable=True)
        # Neither the places of one tap nor those of one window overlap: loop over the fewer.
        rank, whole = window.rank, slice(None)
        by_tap = window.taps <= np.prod(window.output)
        for index in np.ndindex(window.kernel if by_tap else window.output):
            check_deadline()
            key = (whole,) * (2 if by_tap else 2 + rank) + index
            np.add(places[key], columns[key], out=places[key])
    return _inside(total, window.before, window.input)


def _patch_view(x: Tensor, window: SlidingWindow, writeable: bool) -> Tensor:
    counts, steps = window.kernel + window.output, window.dilations + window.strides
    # A step that is never taken may be too large to count in bytes.
    strides = tuple(
        step * stride if count > 1 else 0
        for count, step, stride in zip(counts, steps, x.strides[2:] * 2, strict=True)
    )
    return as_strided(x, x.shape[:2] + counts, x.strides[:2] + strides, writeable=writeable)
