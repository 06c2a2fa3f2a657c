"""float32 to float16 by whole-array steps, faster than NumPy's own conversion."""

import numpy as np

from graphrun.ir import Tensor

# Pieces of this size stay in the cache through all the steps.
PIECE = 1 << 15

_SMALLEST_NORMAL_BITS, _DROPPED_BITS = 113 << 23, 13


def to_float16(x: Tensor) -> Tensor:
    result = np.empty(x.shape, np.float16)
    source, target = x.reshape(-1), result.reshape(-1)
    for start in range(0, x.size, PIECE):
        piece = source[start : start + PIECE]
        size = np.abs(piece)
        if size.max() < 2**16:
            target.view(np.uint16)[start : start + PIECE] = _bits(piece, size)
        else:
            target[start : start + PIECE] = piece
    return result


def _bits(x: Tensor, size: Tensor) -> Tensor:
    """The float16 bits of `x`. Adding a power of two 2**13 times larger rounds `size`, and leaves
    it in the low bits."""
    exponent = np.maximum(size.view(np.int32) & 0x7F800000, _SMALLEST_NORMAL_BITS)
    adder = exponent + (_DROPPED_BITS << 23)
    size += adder.view(np.float32)
    bits = size.view(np.int32)
    bits -= adder
    bits += (exponent - _SMALLEST_NORMAL_BITS) >> _DROPPED_BITS
    bits |= x.view(np.int32) >> 16 & 0x8000
    return bits
