"""Weights of a few bits, with a scale for each block of them."""

from functools import cache

import numpy as np

from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.ir.dtypes import dtype_name
from graphrun.limits import check_deadline, reserve
from graphrun.ops.common import normal_axis
from graphrun.ops.linalg import matmul
from graphrun.ops.microsoft.fused import biased
from graphrun.ops.microsoft.typed import Bytes, Integers, Real, microsoft_op, refuse
from graphrun.ops.operands import check_indices, check_shape
from graphrun.ops.registry import Trait

# Weights are unpacked about this many at a time, so that they never exist whole as floats.
_WEIGHTS_PER_BATCH = 1 << 18


@cache
def _unpacking_table(bits: int) -> Tensor:
    require(bits in (2, 4, 8), f"its bits is {bits}, but must be 2, 4 or 8")
    return (np.arange(256)[:, None] >> np.arange(0, 8, bits) & 2**bits - 1).astype(np.float32)


def unpacked(packed: Tensor, bits: int) -> Tensor:
    """The values packed in the bytes along the last axis, low bits first, as float32."""
    quantized = _unpacking_table(bits).take(packed, axis=0, mode="clip")
    return quantized.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)


def _as_rows(name: str, values: Tensor, rows: int, length: int) -> Tensor:
    """Reshape to a matrix, since files hold these as matrices or flat."""
    require(values.size == rows * length, f"its {name} must hold {rows} rows of {length}")
    return values.reshape(rows, length)


def _zero_points(given: Tensor | None, rows: int, blocks: int, bits: int) -> Tensor:
    if given is None:
        return np.full((rows, 1), 2 ** (bits - 1), np.float32)
    if given.dtype == np.uint8:
        packed = _as_rows("zero_points", given, rows, -(-blocks * bits // 8))
        return unpacked(packed, bits)[:, :blocks]
    require(given.dtype.kind == "f", "its zero_points must be uint8, or of the type of A")
    return _as_rows("zero_points", given, rows, blocks)


@microsoft_op("MatMulNBits", Trait.SPECIALIZED)
def matmul_n_bits(
    a: Real,
    b: Bytes,
    scales: Real,
    zero_points: Tensor | None = None,
    g_idx: Integers | None = None,
    bias: Real | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Real:
    """`accuracy_level` allows less precision, and never demands it. An empty B stands for zeros."""
    refuse(weight_prepacked=weight_prepacked)
    per_byte = _unpacking_table(bits).shape[1]
    require(block_size >= 16 and block_size.bit_count() == 1, "its block_size must be 16, 32, ...")
    require(a.shape[-1:] == (K,) and N >= 0, f"its A must have K = {K} columns, and N be positive")
    reserve((*a.shape[:-1], N), a.itemsize)
    if not b.size or not K:
        return biased(np.zeros((*a.shape[:-1], N), a.dtype), bias)
    blocks = -(-K // block_size)
    packed = _as_rows("B", b, N, blocks * block_size // per_byte)
    scales, zeros = (
        _as_rows("scales", scales, N, blocks),
        _zero_points(zero_points, N, blocks, bits),
    )
    if g_idx is not None:
        require(g_idx.shape in ((K,), (blocks * block_size,)), f"its g_idx must have {K} items")
        check_indices("g_idx", g_idx, blocks)
        zeros = np.broadcast_to(zeros, scales.shape)

    def weights(rows: slice) -> Tensor:
        quantized = unpacked(packed[rows], bits)
        if g_idx is not None:
            return (quantized[:, :K] - zeros[rows, g_idx[:K]]) * scales[rows, g_idx[:K]]
        by_block = quantized.reshape(len(quantized), blocks, block_size)
        by_block -= zeros[rows, :, None]
        by_block *= scales[rows, :, None]
        return quantized[:, :K]

    left, step = a.reshape(-1, K), max(_WEIGHTS_PER_BATCH // K, 1)
    y = np.empty((len(left), N), a.dtype)
    for start in range(0, N, step):
        check_deadline()
        np.matmul(left, weights(slice(start, start + step)).T, out=y[:, start : start + step])
    return biased(y.reshape(*a.shape[:-1], N), bias)


# What bitsandbytes' 4-bit values stand for: in FP4, and in NF4, which has normal quantiles.
_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
# fmt: off
_NF4 = (
    -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
)
# fmt: on


def bnb_values(quant_type: int) -> Tensor:
    """The two numbers that each byte holds, high bits first."""
    require(quant_type in (0, 1), "its quant_type must be 0 (FP4) or 1 (NF4)")
    values = np.array(_NF4 if quant_type else [*_FP4, *-_FP4], np.float32)
    return np.stack([values.repeat(16), np.tile(values, 16)], axis=1)


@microsoft_op("MatMulBnb4", Trait.SPECIALIZED)
def matmul_bnb4(
    a: Real,
    b: Bytes,
    absmax: Real,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Real:
    """B holds an N by K matrix, cut into blocks as one flat run. Training changes no result."""
    refuse(transB=not transB)
    require(min(K, N, block_size) > 0, "its K, N and block_size must be positive")
    packed = _as_rows("B", b, 1, (N * K + 1) // 2)[0]
    scales = _as_rows("absmax", absmax, 1, -(-N * K // block_size))[0]
    reserve((N, K, 2), a.itemsize)
    weights = bnb_values(quant_type)[packed].reshape(-1)[: N * K]
    weights = (weights * scales.repeat(min(block_size, N * K))[: N * K]).reshape(N, K)
    return matmul(a, weights.T)


@microsoft_op("GatherBlockQuantized", Trait.SPECIALIZED)
def gather_block_quantized(
    data: Tensor,
    indices: Integers,
    scales: Real,
    zero_points: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Real:
    """An index out of range gives zeros. uint8 data is packed along its last axis."""
    kind, is_packed = dtype_name(data.dtype), data.dtype == np.uint8
    require(kind in ("int4", "uint4", "uint8"), f"graphrun does not support data of {kind}")
    require(
        zero_points is None or zero_points.dtype == data.dtype, f"its zero_points must be {kind}"
    )
    gathered, blocked = normal_axis(gather_axis, data.ndim), normal_axis(quantize_axis, data.ndim)
    require(
        gathered != blocked, "graphrun does not support a gather_axis that is the quantize_axis"
    )
    require(not is_packed or blocked == data.ndim - 1, "its quantize_axis must be the last")
    require(block_size > 0, "its block_size must be positive")
    length = data.shape[blocked] * (_unpacking_table(bits).shape[1] if is_packed else 1)
    blocks, count = -(-length // block_size), data.shape[gathered]
    check_shape("scales", scales, (*data.shape[:blocked], blocks, *data.shape[blocked + 1 :]))
    reserve((indices.size, data.size // max(count, 1)), 4 * 8 // bits if is_packed else 4)
    flat = indices.reshape(-1)
    in_range = (flat >= -count) & (flat < count)

    def rows(table: Tensor) -> Tensor:
        chosen = table.take(np.where(in_range, flat, 0), gathered)
        return unpacked(chosen, bits) if table.dtype == np.uint8 else chosen.astype(np.float32)

    block_of = np.arange(length) // block_size
    y = rows(data)
    if zero_points is not None:
        stored = (*scales.shape[:-1], -(-blocks * bits // 8)) if is_packed else scales.shape
        check_shape("zero_points", zero_points, stored)
        y -= rows(zero_points).take(block_of, blocked)
    elif is_packed:
        y -= 2 ** (bits - 1)
    y *= rows(scales).take(block_of, blocked)
    y.swapaxes(0, gathered)[~in_range] = 0
    return y.reshape(*y.shape[:gathered], *indices.shape, *y.shape[gathered + 1 :])
