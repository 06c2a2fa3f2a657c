"""The functions that make constants from weights.

A program on disk names them, so this module imports no LLVM, and no ops until it needs one.
"""

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from graphrun.formats.storage.mapping import release
from graphrun.ir import Tensor, Value
from graphrun.ir.dtypes import DType
from graphrun.kernels.winograd_transforms import transforms
from graphrun.limits import reserve

_PACKED_AT_ONCE, _CHECKED_AT_ONCE = 1 << 20, 1 << 16


def outputs_of(node: bytes, *inputs: Value) -> tuple[Value, ...]:
    """Run a node on constants. `node` is pickled, so that equal nodes make equal recipes."""
    from graphrun.ops import BoundOp

    return BoundOp(pickle.loads(node))(inputs)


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
    whole = columns // width
    source = matrices[..., : whole * width].reshape(*outer, depth, whole, width).swapaxes(-2, -3)
    # In the order of the source, so that each piece's pages are read once.
    axis = -3 if abs(source.strides[-3]) > abs(source.strides[-2]) else -2
    source, filled = (np.moveaxis(a, axis, 0) for a in (source, panels[..., :whole, :, :]))
    for piece in _pieces(source, _PACKED_AT_ONCE):
        filled[piece] = source[piece]
        release(source[piece])
    panels[..., whole:, :, :] = 0
    panels[..., whole:, :, : columns % width] = matrices[..., None, :, whole * width :]
    return panels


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


def subtract_zero_points(quantized: Tensor, zeros: Tensor) -> Tensor:
    return quantized.astype(np.int16) - zeros


def min_and_max(tensor: Tensor) -> tuple[int, int]:
    return int(tensor.min()), int(tensor.max())


def column_sums(quantized: Tensor) -> Tensor:
    return quantized.sum((-3, -2), dtype=np.int32).ravel()


def as_words(quantized: Tensor, group: int) -> Tensor:
    """Pack [..., taps, channels, columns] as [..., rows, columns], `group` channels a word."""
    *outer, taps, channels, columns = quantized.shape
    rows = -(-channels // group)
    words = np.zeros((*outer, taps, rows, columns, group), f"i{4 // group}")
    for place in range(group):
        part = quantized[..., place::group, :]
        words[..., : part.shape[-2], :, place] = part
    return words.view(np.int32).reshape(*outer, taps * rows, columns)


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


def winograd_weights(weights: Tensor, side: int) -> Tensor:
    """Transform 3 x 3 weights into a matrix with a row for each position and input channel."""
    outputs, inputs = weights.shape[:2]
    matrix = np.kron(transforms(side).weights, transforms(side).weights)
    result = np.empty((len(matrix), inputs, outputs), np.float32)
    for channel in range(inputs):  # Small products, for which BLAS starts no threads.
        result[:, channel] = matrix @ weights[:, channel].reshape(outputs, 9).T
    return result.reshape(-1, outputs)


def dtype_and_shape(value: Value) -> tuple[DType, tuple[int, ...]] | None:
    return (value.dtype, value.shape) if isinstance(value, np.ndarray) else None


def resize_plan(attributes: Any, scales: Any, rank: int, *sizes: int) -> list[Any]:
    """Return a Resize's taps. `sizes` are the input's shape, then any that are asked for."""
    from graphrun.ops.resampling import resize_taps

    factors = None if scales is None else np.array(scales, np.float32)
    return resize_taps(
        sizes[:rank], None, factors, np.array(sizes[rank:], np.int64), **dict(attributes)
    )


def resize_tables(*arguments: Any) -> tuple[Tensor, ...]:
    """Return a Resize's indices and weights, for each axis that changes."""
    return tuple(
        np.ascontiguousarray(table, dtype)
        for taps in resize_plan(*arguments)
        for table, dtype in (
            (taps.indices, np.int64),
            (0 if taps.weights is None else taps.weights, np.float32),
        )
    )


def pool_counts(
    kernel: Any, geometry: Any, with_pads: bool, batch: int, *size: int
) -> tuple[Tensor]:
    """Return what AveragePool divides each pixel by."""
    from graphrun.ops.pooling import window_counts
    from graphrun.ops.windows import sliding_window

    window = sliding_window(size, kernel, at_least_one=True, **dict(geometry))
    return (window_counts(window, with_pads).astype(np.float32)[None].repeat(batch, 0),)


def pad_indices(mode: str, before: int, size: int, after: int) -> tuple[Tensor]:
    """Return the index that each element of a padded axis is read from."""
    from graphrun.ops.slicing import pad

    return (pad(np.arange(size, dtype=np.int64), (before, after), mode=mode),)


def zeroed(size: int, *_: Any) -> Tensor:
    """Allocate `size` zero bytes, for kernels to fill when a run first needs them.

    The other arguments only tell buffers apart. A compiled library stores none of the bytes.
    """
    reserve((size,), 1)
    return np.zeros(size, np.uint8)
