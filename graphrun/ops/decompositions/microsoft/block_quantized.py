"""Weights of a few bits. They stay packed in the file, and runtimes unpack them as they load it."""

import numpy as np

from graphrun.errors import require
from graphrun.ir.builder import Builder, Var
from graphrun.ops.common import normal_axis
from graphrun.ops.decompositions.microsoft.common import lowering
from graphrun.ops.microsoft import block_quantized as ops
from graphrun.ops.portable import cast_like, filled, flat, plus, rank_of, reshaped, size_of, sliced


def unpacked(b: Builder, packed: Var, bits: int, like: Var) -> Var:
    """The values in each byte, low bits first, along a new last axis, in the dtype of `like`."""
    require(bits in (2, 4, 8), f"its bits is {bits}, but must be 2, 4 or 8")
    quantized = b.Unsqueeze(packed, [-1])
    if bits < 8:
        quantized = b.BitShift(quantized, list(range(0, 8, bits)), direction="RIGHT") % 2**bits
    return cast_like(b, quantized, like)


@lowering(ops.matmul_n_bits)
def _matmul_n_bits(
    b: Builder,
    x: Var,
    packed: Var,
    scales: Var,
    zero_points: Var | None,
    groups: Var | None,
    bias: Var | None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int,
    bits: int,
) -> Var:
    if not K or 0 in (packed.shape or ()):
        return plus(filled(b, x, 0, [b.Shape(x, end=-1), N]), bias)
    blocks = -(-K // block_size)

    def first(rows: Var, count: int) -> Var:
        rows = b.Reshape(rows, [N, -1])
        return rows if rows.shape == (N, count) else sliced(b, rows, 1, 0, count)

    def spread(values: Var) -> Var:
        values = first(values, blocks)
        if groups is None:
            return b.Unsqueeze(values, [2])
        return b.Gather(values, sliced(b, groups, 0, 0, K), axis=1)

    quantized = unpacked(b, packed, bits, scales)
    quantized = (
        b.Reshape(quantized, [N, blocks, block_size]) if groups is None else first(quantized, K)
    )
    if zero_points is not None and _is_packed(zero_points):
        zero_points = unpacked(b, zero_points, bits, scales)
    zero = 2 ** (bits - 1) if zero_points is None else spread(zero_points)
    return plus(x @ b.Transpose(first((quantized - zero) * spread(scales), K)), bias)


def _is_packed(x: Var) -> bool:
    require(x.dtype is not None, f"the dtype of {x.name!r} is not known. Declare it")
    return x.dtype == np.uint8


@lowering(ops.matmul_bnb4)
def _matmul_bnb4(
    b: Builder,
    x: Var,
    packed: Var,
    absmax: Var,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int,
) -> Var:
    values = cast_like(b, b.Gather(ops.bnb_values(quant_type), packed.astype(np.int32)), absmax)
    scales = b.Expand(b.Reshape(absmax, [-1, 1]), [block_size])
    values, scales = (sliced(b, flat(b, each), 0, 0, N * K) for each in (values, scales))
    return x @ b.Transpose(b.Reshape(values * scales, [N, K]))


@lowering(ops.gather_block_quantized)
def _gather_block_quantized(
    b: Builder,
    data: Var,
    indices: Var,
    scales: Var,
    zero_points: Var | None,
    *,
    bits: int,
    block_size: int,
    gather_axis: int,
    quantize_axis: int,
) -> Var:
    rank, is_packed = rank_of(data), _is_packed(data)
    gathered, blocked = normal_axis(gather_axis, rank), normal_axis(quantize_axis, rank)
    require(gathered != blocked, "its gather_axis cannot be its quantize_axis")
    count, listed = size_of(b, data, gathered), flat(b, indices.astype(np.int64))
    in_range = (listed >= -count) & (listed < count)
    chosen = b.Where(in_range, listed, 0)

    def gathered_rows(table: Var) -> Var:
        # Gather takes no integers of 4 bits.
        rows = b.Gather(table if is_packed else table.astype(np.int8), chosen, axis=gathered)
        if not is_packed:
            return cast_like(b, rows, scales)
        length = size_of(b, table, -1) * (8 // bits)
        return b.Reshape(unpacked(b, rows, bits, scales), [*[0] * (rank - 1), length])

    y = gathered_rows(data)
    block_of = b.Range(0, size_of(b, y, blocked), 1) / block_size
    if zero_points is not None:
        y -= b.Gather(gathered_rows(zero_points), block_of, axis=blocked)
    elif is_packed:
        y -= 2 ** (bits - 1)
    y *= b.Gather(b.Gather(scales, chosen, axis=gathered), block_of, axis=blocked)
    y = b.Where(b.Reshape(in_range, [-1] + [1] * (rank - gathered - 1)), y, 0)
    return reshaped(
        b, y, [b.Shape(y, end=gathered), b.Shape(indices), b.Shape(y, start=gathered + 1)]
    )
