"""MediaPipe's custom ops. Their options are the bytes of one of LiteRT's C structs."""

import itertools
import struct

import numpy as np

from graphrun.errors import require
from graphrun.importers import windows
from graphrun.importers.converter import sizes
from graphrun.importers.layout import channels_first, channels_last
from graphrun.importers.tflite.ops.layers import weight_shape
from graphrun.importers.tflite.ops.table import activated, tflite_op
from graphrun.importers.windows import Window
from graphrun.ir.builder import Builder, Var

_SAME, _VALID = 1, 2
# MediaPipe adds this to each index, so that a GPU's rounding cannot lower it.
_INDEX_OFFSET = 0.1
_LARGEST_WINDOW = 1024


def _integers(options: bytes, count: int) -> tuple[int, ...]:
    require(len(options) >= 4 * count, "its options are too short.")
    return struct.unpack_from(f"<{count}i", options)


def _window(kernel: list[int], strides: list[int], padding: int) -> Window:
    require(padding in (_SAME, _VALID), "its padding is unknown.")
    return Window(kernel, strides, None, "SAME" if padding == _SAME else "VALID")


def _pool_window(options: bytes) -> tuple[Window, int]:
    """Read a pool's window and its fused activation."""
    padding, stride_w, stride_h, width, height, activation = _integers(options, 6)
    require(height * width <= _LARGEST_WINDOW, "its window is too large.")
    return _window([height, width], [stride_h, stride_w], padding), activation


@tflite_op("Convolution2DTransposeBias")
def transpose_conv(b: Builder, x: Var, w: Var, bias: Var, *, custom_options: bytes) -> Var:
    padding, stride_w, stride_h = _integers(custom_options, 3)
    _, *kernel, _ = weight_shape(w, 4)
    window = _window(kernel, [stride_h, stride_w], padding)
    x, w = channels_first(b, x, 4), b.Transpose(w, perm=[3, 0, 1, 2])
    return channels_last(b, windows.conv_transpose(b, x, w, bias, window), 4)


@tflite_op("MaxPoolingWithArgmax2D")
def max_pool_with_argmax(b: Builder, x: Var, *, custom_options: bytes) -> tuple[Var, Var]:
    """Give each window's maximum, and its index within the window, row by row, as a float."""
    window, activation = _pool_window(custom_options)
    x = channels_first(b, x, 4)
    best = windows.max_pool(b, x, window)
    if window.padding == "SAME":
        axes = zip(sizes(b, x, [2, 3]), window.kernel, window.strides, strict=True)
        (top, bottom), (left, right) = (windows.same_pads(b, *axis) for axis in axes)
        x = b.Pad(x, [0, 0, top, left, 0, 0, bottom, right], -np.inf)
    candidates = []
    for starts in itertools.product(*map(range, window.kernel)):
        ends = [at + 1 - size or 1 << 62 for at, size in zip(starts, window.kernel, strict=True)]
        candidates.append(b.Unsqueeze(b.Slice(x, list(starts), ends, [2, 3], window.strides), [4]))
    indices = b.ArgMax(b.Concat(*candidates, axis=4), axis=4, keepdims=0).astype(np.float32)
    best, indices = activated(b, best, activation), indices + _INDEX_OFFSET
    return channels_last(b, best, 4), channels_last(b, indices, 4)


@tflite_op("MaxUnpooling2D")
def max_unpool(b: Builder, x: Var, indices: Var, *, custom_options: bytes) -> Var:
    """Put each value at the place in its window that its index names, among zeros."""
    window, _ = _pool_window(custom_options)
    require(window.kernel == window.strides, "its strides must equal its window.")
    require(indices.dtype == np.float32, "its indices must be MediaPipe's, which are floats.")
    x, indices = (channels_first(b, value, 4) for value in (x, indices))
    batch, channels, height, width = sizes(b, x)
    rows, columns = window.kernel
    places = np.arange(rows * columns, dtype=np.float32).reshape(rows, 1, columns)
    is_chosen = b.Equal(b.Unsqueeze(b.Floor(indices), [3, 5]), places)
    spread = b.Where(is_chosen, b.Unsqueeze(x, [3, 5]), 0)
    return channels_last(b, b.Reshape(spread, [batch, channels, height * rows, width * columns]), 4)
