"""The formats that a weight can be stored in, and the rounding to each.

A weight is seen as a matrix with one row for each output channel.
"""

import math
from dataclasses import dataclass

import numpy as np

from graphrun.ir import Tensor
from graphrun.limits import check_deadline
from graphrun.quantizer.activations import Activations

_HALF = np.finfo(np.float16)
LARGEST_HALF, SMALLEST_HALF = float(_HALF.max), float(_HALF.smallest_subnormal)
# A channel that training has switched off must not get so small a scale that its bias, counted in
# units of that scale, overflows int32.
_SMALLEST_SCALE_RATIO = 2.0**-13
# Of a block's range, the shares that are tried. Clipping its extremes refines all the rest.
_RANGE_SHARES = {4: (1.0, 0.96, 0.92, 0.88, 0.84, 0.78), 8: (1.0,)}
_CHUNK_ELEMENTS = 1 << 16  # These stay in the cache while the shares are tried.
_SAMPLED_ELEMENTS = 1 << 15


@dataclass(frozen=True, slots=True)
class Format:
    """Integers have a scale for each row or, given `block`, for each so many of its elements."""

    name: str
    bits: int
    block: int = 0

    def byte_count(self, rows: int, columns: int) -> int:
        if self.block:  # Each block has a float16 scale and a zero point.
            return rows * -(-columns // self.block) * (self.bits * (self.block + 1) + 16) // 8
        return rows * columns * self.bits // 8 + 4 * rows * (self == INT8)


FLOAT32, FLOAT16, INT8 = Format("float32", 32), Format("float16", 16), Format("int8", 8)
BLOCK_FORMATS = (Format("int4", 4, 64), Format("int4", 4, 32), Format("int8", 8, 64))


@dataclass(frozen=True, slots=True)
class Codes:
    """They stand for `(codes - zero_points) * scales`."""

    codes: Tensor
    scales: Tensor
    zero_points: Tensor | None = None


def as_half(values: Tensor) -> Tensor:
    """Nothing finite overflows, and nothing but zero becomes zero, as an epsilon might."""
    sizes = np.abs(values)
    bounded = np.copysign(np.clip(sizes, SMALLEST_HALF, LARGEST_HALF), values)
    return np.where((sizes == 0) | np.isinf(sizes), values, bounded).astype(np.float16)


def by_row(matrix: Tensor, activations: Activations) -> Codes:
    """Symmetric int8, which is what integer kernels take."""
    peaks = np.abs(matrix).max(axis=1, keepdims=True)
    least = max(float(peaks.max()) * _SMALLEST_SCALE_RATIO, 1e-30)
    scales = np.maximum(peaks, least) / np.float32(127)
    ends = np.full_like(scales, 127)
    steps = _balanced(matrix, activations, scales, -ends, ends, matrix.shape[1])
    return Codes(steps.astype(np.int8), scales)


def by_block(matrix: Tensor, activations: Activations, form: Format) -> Codes:
    """Unsigned codes of the shape [rows, blocks, block]. The last block is padded."""
    padding, top = ((0, 0), (0, -matrix.shape[1] % form.block)), 2**form.bits - 1
    importance = np.pad(activations.squares, padding[1]).reshape(-1, form.block)
    step, parts = max(1, _CHUNK_ELEMENTS // matrix.shape[1]), []
    for start in range(0, len(matrix), step):
        check_deadline()
        rows = np.pad(matrix[start : start + step], padding)
        parts.append(_best_grid(rows.reshape(len(rows), *importance.shape), importance, form.bits))
    scales, zeros = map(np.concatenate, zip(*parts, strict=True))
    steps = _balanced(matrix, activations, scales, -zeros, top - zeros, form.block)
    codes = np.pad(steps, padding).reshape(*scales.shape, form.block) + zeros[..., None]
    return Codes(
        codes.astype(np.uint8),
        scales.astype(np.float16)[..., None],
        zeros.astype(np.uint8)[..., None],
    )


def _best_grid(blocks: Tensor, importance: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """For each block, the scale and the zero point that lose the least of what is important."""
    # NumPy is fastest when the long axis comes last.
    values = np.ascontiguousarray(blocks.transpose(2, 0, 1))
    weights = np.broadcast_to(importance.T[:, None], values.shape).copy()
    low, high = np.minimum(values.min(axis=0), 0), np.maximum(values.max(axis=0), 0)
    top, shares = 2**bits - 1, np.array(_RANGE_SHARES[bits], np.float32)[:, None, None]
    scales = as_half(np.maximum((high - low) * shares / top, SMALLEST_HALF)).astype(np.float32)
    zeros = np.clip(np.rint(-low * shares / scales), 0, top)

    def loss(scale: Tensor, zero: Tensor) -> Tensor:
        steps = np.minimum(np.maximum(np.rint(values / scale), -zero), top - zero)
        return np.einsum("krb,krb->rb", np.square(steps * scale - values), weights)

    best = np.argmin(list(map(loss, scales, zeros)), axis=0)[None]
    return np.take_along_axis(scales, best, axis=0)[0], np.take_along_axis(zeros, best, axis=0)[0]


def _balanced(
    matrix: Tensor, activations: Activations, scales: Tensor, low: Tensor, high: Tensor, block: int
) -> Tensor:
    """Whole steps of each block's scale, from `low` to `high`.

    Each column makes up for some of the error so far, so that a row's errors cancel along the
    activations' main directions. It is GPTQ's method, for moments that one input can tell.
    """
    order = np.argsort(-activations.squares)
    directions = activations.directions[order]
    pulls = directions / activations.variances[order, None]
    to_come = np.cumsum((pulls[:, :, None] * directions[:, None])[::-1], axis=0, dtype=float)[::-1]
    shares = np.linalg.solve(np.eye(directions.shape[1]) + to_come, pulls[..., None])[..., 0]
    columns, scales, low, high = (x.T.copy() for x in (matrix, scales, low, high))
    errors = np.zeros((directions.shape[1], len(matrix)), np.float32)
    for at, share, direction in zip(order, shares.astype(np.float32), directions, strict=True):
        column, place = columns[at], at // block
        steps = np.rint((column - share @ errors) / scales[place])
        steps = np.minimum(np.maximum(steps, low[place]), high[place])
        errors += direction[:, None] * (steps * scales[place] - column)
        columns[at] = steps
    return columns.T


def packed(coded: Codes, bits: int) -> Codes:
    """As MatMulNBits takes them. Of two 4-bit codes, the first has the low half of their byte."""

    def as_bytes(codes: Tensor) -> Tensor:
        if bits == 8:
            return codes
        even = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
        return even[..., ::2] | even[..., 1::2] << 4

    assert coded.zero_points is not None
    return Codes(as_bytes(coded.codes), coded.scales[..., 0], as_bytes(coded.zero_points[..., 0]))


def rounding_loss(matrix: Tensor, activations: Activations, form: Format) -> float:
    """The relative error that rounding gives the weight's product, judged on some of its rows."""
    if form == FLOAT32:
        return 0.0
    rows = matrix[:: max(1, min(matrix.size // _SAMPLED_ELEMENTS, len(matrix) // 8))]
    if form == FLOAT16:
        restored = as_half(rows)
    else:
        coded = by_block(rows, activations, form) if form.block else by_row(rows, activations)
        zeros = 0 if coded.zero_points is None else coded.zero_points
        restored = (coded.codes.astype(np.float32) - zeros) * coded.scales
    errors = restored.reshape(len(rows), -1)[:, : rows.shape[1]] - rows
    whole = activations.weighed(rows)
    return math.sqrt(activations.weighed(errors) / whole) if whole else 0.0
