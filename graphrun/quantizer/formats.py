"""The formats that a weight can be stored in, and the rounding to each.

A weight is seen as a matrix with one row for each output channel.
"""

import math
from dataclasses import dataclass

import numpy as np

from graphrun.ir import Tensor
from graphrun.limits import check_deadline
from graphrun.quantizer.activations import Activations

_FLOAT16 = np.finfo(np.float16)
FLOAT16_MAX, FLOAT16_TINY = float(_FLOAT16.max), float(_FLOAT16.smallest_subnormal)
# Below this, float16 loses digits, and some hardware rounds to zero.
LARGEST_FLOOR = 1e-4
# A channel that training has switched off must not get so small a scale that its bias, counted in
# units of that scale, overflows int32.
_SMALLEST_SCALE_RATIO = 2.0**-13
# Of a block's range, the shares that are tried. Clipping its extremes refines all the rest.
_RANGE_SHARES = {4: (1.0, 0.96, 0.92, 0.88, 0.84, 0.78), 8: (1.0,)}
_CHUNK_ELEMENTS = 1 << 16  # These stay in the cache while the shares are tried.
_SAMPLED_ELEMENTS = 1 << 15
_COLUMNS_AT_ONCE = 32


@dataclass(frozen=True, slots=True)
class Format:
    """Integers have a scale for each row or, given `block`, for each so many of its elements.

    onnxruntime's own ops read blocks that are `packed`. Standard ops decode the others at load.
    """

    name: str
    bits: int
    block: int = 0
    packed: bool = False

    def byte_count(self, rows: int, columns: int) -> int:
        if self.block:  # Each block has a float16 scale and a zero point.
            return rows * -(-columns // self.block) * (self.bits * (self.block + 1) + 16) // 8
        return rows * columns * self.bits // 8 + 4 * rows * (self == INT8)


FLOAT32, FLOAT16, INT8 = Format("float32", 32), Format("float16", 16), Format("int8", 8)
# About twice as precise as INT8 and 5% larger, but no integer kernel takes it.
INT8_BLOCKS = Format("int8", 8, 64)
PACKED_FORMATS = (
    Format("int4", 4, 64, True),
    Format("int4", 4, 32, True),
    Format("int8", 8, 64, True),
)


@dataclass(frozen=True, slots=True)
class QuantizedWeight:
    """They stand for `(values - zero_points) * scales`."""

    values: Tensor
    scales: Tensor
    zero_points: Tensor | None = None


def to_float16(values: Tensor) -> Tensor:
    """Nothing finite overflows, and nothing but zero becomes zero, as an epsilon might."""
    sizes = np.abs(values)
    bounded = np.copysign(np.clip(sizes, FLOAT16_TINY, FLOAT16_MAX), values)
    return np.where((sizes == 0) | np.isinf(sizes), values, bounded).astype(np.float16)


def quantize_rows(matrix: Tensor, activations: Activations | None) -> QuantizedWeight:
    """Symmetric int8, which is what integer kernels take."""
    peaks = np.abs(matrix).max(axis=1, keepdims=True)
    least = max(float(peaks.max()) * _SMALLEST_SCALE_RATIO, 1e-30)
    scales = np.maximum(peaks, least) / np.float32(127)
    ends = np.full_like(scales, 127)
    steps = _rounded(matrix, activations, scales, -ends, ends, matrix.shape[1])
    return QuantizedWeight(steps.astype(np.int8), scales)


def quantize_blocks(
    matrix: Tensor, activations: Activations | None, form: Format
) -> QuantizedWeight:
    """Unsigned values of the shape [rows, blocks, block]. The last block is padded."""
    padding, top = ((0, 0), (0, -matrix.shape[1] % form.block)), 2**form.bits - 1
    importance = np.pad(_importance(activations, matrix.shape[1]), padding[1]).reshape(
        -1, form.block
    )
    step, parts = max(1, _CHUNK_ELEMENTS // matrix.shape[1]), []
    for start in range(0, len(matrix), step):
        check_deadline()
        rows = np.pad(matrix[start : start + step], padding)
        parts.append(
            _best_scales(rows.reshape(len(rows), *importance.shape), importance, form.bits)
        )
    scales, zeros = map(np.concatenate, zip(*parts, strict=True))
    steps = _rounded(matrix, activations, scales, -zeros, top - zeros, form.block)
    values = np.pad(steps, padding).reshape(*scales.shape, form.block) + zeros[..., None]
    return QuantizedWeight(
        values.astype(np.uint8),
        scales.astype(np.float16)[..., None],
        zeros.astype(np.uint8)[..., None],
    )


def _best_scales(blocks: Tensor, importance: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """For each block, the scale and the zero point that lose the least of what is important."""
    # NumPy is fastest when the long axis comes last.
    values = np.ascontiguousarray(blocks.transpose(2, 0, 1))
    weights = np.broadcast_to(importance.T[:, None], values.shape).copy()
    low, high = np.minimum(values.min(axis=0), 0), np.maximum(values.max(axis=0), 0)
    top, shares = 2**bits - 1, np.array(_RANGE_SHARES[bits], np.float32)[:, None, None]
    scales = to_float16(np.maximum((high - low) * shares / top, FLOAT16_TINY)).astype(np.float32)
    zeros = np.clip(np.rint(-low * shares / scales), 0, top)

    def loss(scale: Tensor, zero: Tensor) -> Tensor:
        steps = np.minimum(np.maximum(np.rint(values / scale), -zero), top - zero)
        return np.einsum("krb,krb->rb", np.square(steps * scale - values), weights)

    best = np.argmin(list(map(loss, scales, zeros)), axis=0)[None]
    return np.take_along_axis(scales, best, axis=0)[0], np.take_along_axis(zeros, best, axis=0)[0]


def _rounded(
    matrix: Tensor,
    activations: Activations | None,
    scales: Tensor,
    low: Tensor,
    high: Tensor,
    block: int,
) -> Tensor:
    """The matrix in whole steps of each block's scale, from `low` to `high`.

    As in GPTQ, columns are rounded in turn, and later ones are adjusted to cancel the error that
    the earlier ones give the product.
    """
    if activations is None:
        if scales.shape[1] > 1:
            scales, low, high = (
                x.repeat(block, 1)[:, : matrix.shape[1]] for x in (scales, low, high)
            )
        return np.asarray(np.clip(np.rint(matrix / scales), low, high))
    columns, scales, low, high = (x.T.copy() for x in (matrix, scales, low, high))
    for span, moments in activations.spans():
        check_deadline()
        order = np.argsort(-moments.diagonal())
        # The moments are U @ D @ U.T. Row j of `feedback` is column j of U, which is unit upper.
        factor = np.linalg.cholesky(moments[np.ix_(order[::-1], order[::-1])])[::-1, ::-1]
        feedback = np.ascontiguousarray((factor / factor.diagonal()).T, np.float32)
        order += span.start
        errors = np.zeros((len(order), len(matrix)), np.float32)
        for start in range(0, len(order), _COLUMNS_AT_ONCE):
            stop = start + _COLUMNS_AT_ONCE
            targets = columns[order[start:stop]] + feedback[start:stop, :start] @ errors[:start]
            for turn, (at, target) in enumerate(
                zip(order[start:stop], targets, strict=True), start
            ):
                place = at // block
                target += feedback[turn, start:turn] @ errors[start:turn]
                steps = np.minimum(
                    np.maximum(np.rint(target / scales[place]), low[place]), high[place]
                )
                errors[turn] = columns[at] - steps * scales[place]
                columns[at] = steps
    return columns.T


def _importance(activations: Activations | None, columns: int) -> Tensor:
    """The mean square of what each column is multiplied by."""
    if activations is None:
        return np.ones(columns, np.float32)
    return np.concatenate([x.diagonal() for _, x in activations.spans()], dtype=np.float32)


def _product_size(rows: Tensor, activations: Activations | None) -> float:
    """The summed mean squares of these rows' products with the activations."""
    rows = rows.astype(np.float64)
    if activations is None:
        return float(np.square(rows).sum())
    return sum(float((rows[:, span] @ x * rows[:, span]).sum()) for span, x in activations.spans())


def packed(quantized: QuantizedWeight, bits: int) -> QuantizedWeight:
    """As MatMulNBits takes them. Of two 4-bit values, the first has the low half of their byte."""

    def as_bytes(values: Tensor) -> Tensor:
        if bits == 8:
            return values
        even = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, values.shape[-1] % 2)])
        return even[..., ::2] | even[..., 1::2] << 4

    assert quantized.zero_points is not None
    return QuantizedWeight(
        as_bytes(quantized.values),
        quantized.scales[..., 0],
        as_bytes(quantized.zero_points[..., 0]),
    )


def rounding_loss(matrix: Tensor, activations: Activations | None, form: Format) -> float:
    """The relative error that rounding gives the weight's product, judged on some of its rows."""
    if form == FLOAT32:
        return 0.0
    rows = matrix[:: max(1, min(matrix.size // _SAMPLED_ELEMENTS, len(matrix) // 8))]
    if form == FLOAT16:
        restored = to_float16(rows)
    else:
        quantized = (
            quantize_blocks(rows, activations, form)
            if form.block
            else quantize_rows(rows, activations)
        )
        zeros = 0 if quantized.zero_points is None else quantized.zero_points
        restored = (quantized.values.astype(np.float32) - zeros) * quantized.scales
    errors = restored.reshape(len(rows), -1)[:, : rows.shape[1]] - rows
    whole = _product_size(rows, activations)
    return math.sqrt(_product_size(errors, activations) / whole) if whole else 0.0
