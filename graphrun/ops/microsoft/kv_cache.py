"""GroupQueryAttention's cache, of the shape [batch, heads, room, features]."""

import numpy as np

from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.limits import reserve
from graphrun.ops.common import choose
from graphrun.ops.microsoft.block_quantized import unpacked
from graphrun.ops.operands import check_rank, check_shape


def appended(past: Tensor | None, new: Tensor, starts: Tensor, total: int) -> Tensor:
    """The past, then the new tokens, then zeros up to the longer of `total` and the past."""
    batch, heads, _, features = new.shape
    past = new[:, :, :0] if past is None else past
    check_rank("past", past, 4)
    check_shape("past", past, (batch, heads, past.shape[2], features))
    require(past.dtype == new.dtype, f"its past must be {new.dtype}, as its new tokens are stored")
    require(total - new.shape[2] <= past.shape[2], f"its past is too short for a total of {total}")
    shape = batch, heads, max(total, past.shape[2]), features
    reserve(shape, new.itemsize)
    present = np.zeros(shape, new.dtype)
    for sample, start in enumerate(starts.tolist()):
        present[sample, :, :start] = past[sample, :, :start]
        present[sample, :, start : start + new.shape[2]] = new[sample]
    return present


def evicted(tokens: Tensor, room: int, window: int) -> Tensor:
    """How many of so many tokens a windowed cache has dropped. It drops all it can when full."""
    step = room - window + 1
    return (np.maximum(tokens - room, 0) + step - 1) // step * step


def window_of(x: Tensor, starts: Tensor, length: int, axis: int) -> Tensor:
    """Each sample's `length` places from its own start on. Any past the end repeat the last."""
    places = np.minimum(starts + np.arange(length), x.shape[axis] - 1)
    return np.take_along_axis(x, np.expand_dims(places, (1, 5 - axis)), axis)


class Codec:
    """Stores keys or values as they are, as int8, or in 4 bits with a zero point of 8."""

    def __init__(self, kind: str, scale: Tensor | None, bits: int, like: Tensor) -> None:
        heads, features = like.shape[1], like.shape[3]
        shapes = {"NONE": (0,), "PER_TENSOR": (1,), "PER_CHANNEL": (heads, 1, features)}
        shape = choose("quant_type", kind, shapes)
        count = 0 if scale is None else scale.size
        require(count == np.prod(shape), f"for {kind}, its cache needs {np.prod(shape)} scales")
        require(bits in (4, 8) or not count, "its kv_cache_bit_width must be 4 or 8")
        self._scale, self._bits = None if scale is None else scale.reshape(shape), bits

    def encoded(self, x: Tensor) -> Tensor:
        if self._scale is None:
            return x
        half = 2 ** (self._bits - 1)
        quantized = np.rint(x / self._scale).clip(-half, half - 1)
        if self._bits == 8:
            return quantized.astype(np.int8)
        return (quantized[..., ::2] + 8 + 16 * (quantized[..., 1::2] + 8)).astype(np.uint8)

    def decoded(self, stored: Tensor) -> Tensor:
        if self._scale is None:
            return stored
        return (stored if self._bits == 8 else unpacked(stored, 4) - 8) * self._scale
