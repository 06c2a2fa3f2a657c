"""The functions that make constants from weights.

A program on disk names them, so this module imports no LLVM, and no ops until it needs one.
"""

import math
import pickle
from collections.abc import Callable

import numpy as np

from graphrun.compiler.program.shortcuts import by_shortcut
from graphrun.formats.storage.mapping import release
from graphrun.ir import Tensor, Value
from graphrun.ir.dtypes import DType
from graphrun.limits import reserve

_PACKED_AT_ONCE, _CHECKED_AT_ONCE = 1 << 20, 1 << 16


def outputs_of(node: bytes, *inputs: Value) -> tuple[Value, ...]:
    """Run a node on constants. `node` is pickled, so that equal nodes make equal recipes."""
    loaded = pickle.loads(node)
    if (result := by_shortcut(loaded, inputs)) is not None:
        return (result,)
    from graphrun.ops import BoundOp

    return BoundOp(loaded)(inputs)


def output(outputs: tuple[Value, ...], place: int) -> Value:
    return outputs[place]


def dense(tensor: Tensor) -> Tensor:
    reserve(tensor.shape, tensor.itemsize)
    return np.asarray(tensor, order="C")


def as_floats(tensor: Tensor) -> Tensor:
    return tensor.astype(np.float32)


def normalizing_factor(scale: Tensor, variance: Tensor, epsilon: float) -> Tensor:
    """Fold a batch normalization's scale and variance into one factor."""
    return (scale / np.sqrt(variance.astype(float) + epsilon)).astype(np.float32)


def _pieces(tensor: Tensor, elements: int) -> list[slice]:
    """Cut the first axis into slices, so that a mapped weight is never in memory whole."""
    step = max(1, len(tensor) * elements // max(1, tensor.size))
    return [slice(start, start + step) for start in range(0, len(tensor), step)]


def packed(matrices: Tensor, width: int, dtype: DType, empty: Callable[..., Tensor]) -> Tensor:
    """Pack a stack of matrices as [..., panel, row, `width` columns], into memory from `empty`.

    Zeros fill up the last panel.
    """
    *outer, depth, columns = matrices.shape
    panels = empty((*outer, -(-columns // width), depth, width), dtype)
    filled, source = _whole_panels(panels, matrices)
    # In the order of the source, so that each piece's pages are read once.
    axis = -3 if abs(source.strides[-3]) > abs(source.strides[-2]) else -2
    source, filled = (np.moveaxis(a, axis, 0) for a in (source, filled))
    for piece in _pieces(source, _PACKED_AT_ONCE):
        filled[piece] = source[piece]
        release(source[piece])
    return panels


def packed_filters(
    weights: Tensor, part: int, width: int, dtype: DType, empty: Callable[..., Tensor]
) -> Tensor:
    """Pack a convolution's weights [groups, outputs, inputs, taps], as `packed` does.

    The rows run through all taps of the first `part` inputs, then all taps of the next, and so on.
    """
    groups, outputs, inputs, taps = weights.shape
    panels = empty((groups, -(-outputs // width), inputs * taps, width), dtype)
    for start in range(0, inputs, part):
        rows = panels[:, :, start * taps : (start + part) * taps]
        by_tap = rows.reshape(*rows.shape[:2], taps, -1, width).swapaxes(1, 2)
        filled, source = _whole_panels(by_tap, weights[:, :, start : start + part].swapaxes(1, 3))
        filled[...] = source
    return panels


def _whole_panels(panels: Tensor, matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Fill the last panel if it is partial. Return the other panels, and what belongs in them."""
    width = panels.shape[-1]
    whole, rest = divmod(matrices.shape[-1], width)
    panels[..., whole:, :, :] = 0
    panels[..., whole:, :, :rest] = matrices[..., None, :, whole * width :]
    source = matrices[..., : whole * width].reshape(*matrices.shape[:-1], whole, width)
    return panels[..., :whole, :, :], source.swapaxes(-2, -3)


def zeroed(size: int, origin: tuple[object, int], empty: Callable[..., Tensor]) -> Tensor:
    """Allocate `size` zero bytes, for kernels to fill when a run first needs them.

    `origin` has the recipe that they fill it from, and a number for the way in which they do. A
    compiled library stores none of the bytes.
    """
    memory = empty((size,), np.dtype(np.uint8))
    memory.fill(0)
    return memory


def is_exact_in(weights: Tensor, dtype: DType) -> bool:
    """Whether rounding float32 weights to `dtype` changes no bit."""
    reserve(weights.shape, dtype.itemsize)
    rows = weights.squeeze()
    rows = np.moveaxis(rows, int(np.argmax(np.abs(rows.strides))), 0)
    for piece in _pieces(rows, _CHECKED_AT_ONCE):
        part = rows[piece]
        is_exact = np.array_equal(part.astype(dtype).astype(part.dtype).view("u4"), part.view("u4"))
        release(part)
        if not is_exact:
            return False
    return True


def centred_range(quantized: Tensor, zeros: Tensor) -> tuple[int, int]:
    """Return the least and the greatest of `quantized - zeros`."""
    reserve(quantized.shape, 2)
    centred = quantized.astype(np.int16) - zeros
    return int(centred.min(initial=0)), int(centred.max(initial=0))


def centred(quantized: Tensor, zeros: Tensor, dtype: DType) -> Tensor:
    """Return `quantized - zeros`, which must fit in `dtype`."""
    if quantized.dtype == dtype and not zeros.any():
        return quantized
    return np.subtract(quantized, zeros, dtype=dtype, casting="unsafe")


def column_sums(quantized: Tensor, zeros: Tensor) -> Tensor:
    """Add up each column of `quantized - zeros` [..., taps, channels, columns]."""
    sums = quantized.sum((-3, -2), dtype=np.int32, keepdims=True)
    sums -= zeros.astype(np.int32) * math.prod(quantized.shape[-3:-1])
    return sums[..., 0, 0, :]


def packed_bytes(
    quantized: Tensor, zeros: Tensor, width: int, empty: Callable[..., Tensor]
) -> Tensor:
    """Pack `quantized - zeros` [..., taps, channels, columns] as `packed` does, in words that hold
    four channels as int8."""
    *outer, taps, channels, columns = quantized.shape
    signed, rows = centred(quantized, zeros, np.dtype(np.int8)), -(-channels // 4)
    # Bytes move fastest along the axis on which they are closest.
    if abs(signed.strides[-2]) < abs(signed.strides[-1]):
        by_column = np.zeros((*outer, columns, taps, 4 * rows), np.int8)
        for tap in range(taps):
            by_column[..., tap, :channels] = signed[..., tap, :, :].mT
        words = by_column.view(np.int32).reshape(*outer, columns, taps * rows).mT
    else:
        by_row = np.zeros((*outer, taps, rows, columns, 4), np.int8)
        for place in range(4):
            part = signed[..., place::4, :]
            by_row[..., : part.shape[-2], :, place] = part
        words = by_row.view(np.int32).reshape(*outer, taps * rows, columns)
    return packed(words, width, words.dtype, empty)


def pack_bits(quantized: Tensor, bits: int) -> Tensor:
    """Pack each column of a quantized matrix into 32-bit words, low bits first."""
    per_word, unsigned = 32 // bits, as_unsigned(quantized, bits)
    words = np.zeros((-(-len(quantized) // per_word), quantized.shape[1]), np.uint32)
    for place in range(per_word):
        part = unsigned[place::per_word]
        words[: len(part)] |= part.astype(np.uint32) << place * bits
    return words.view(np.int32)


def as_unsigned(quantized: Tensor, bits: int) -> Tensor:
    """Return quantized values as unsigned: signed ones are raised by half their range."""
    is_signed = not quantized.dtype.name.startswith("u")
    return (quantized.view(np.uint8) ^ (is_signed << bits - 1)) & (1 << bits) - 1


def unpack_bits(rows: Tensor, bits: int) -> Tensor:
    """Unpack the values in each row's bytes, low bits first."""
    quantized = [rows >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(quantized, -1).reshape(len(rows), -1)


def is_finite(tensor: Tensor) -> bool:
    return bool(np.isfinite(tensor).all())


def has_integer_channel(weights: Tensor) -> bool:
    """Whether any one output channel's weights are all whole numbers, and not all 0."""
    rows = weights.reshape(len(weights), -1)
    firsts = rows[:, :16]
    candidates = rows[(firsts == np.rint(firsts)).all(1)]
    return bool(((candidates == np.rint(candidates)).all(1) & candidates.any(1)).any())


def dtype_and_shape(value: Value) -> tuple[DType, tuple[int, ...]] | None:
    return (value.dtype, value.shape) if isinstance(value, np.ndarray) else None


# These take the allocator of a model's weights as their last argument.
ALLOCATING = (packed, packed_filters, packed_bytes, zeroed)
