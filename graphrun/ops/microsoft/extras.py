"""Ops that converters wrote before the standard had them, or that it still lacks."""

import struct
from contextlib import suppress
from typing import Annotated, TypeAlias

import numpy as np

from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.limits import check_deadline, reserve
from graphrun.ops import constant, indexing, sampling, shape, slicing, sorting
from graphrun.ops.common import choose
from graphrun.ops.microsoft.fused import fused_matmul
from graphrun.ops.microsoft.typed import Integers, Real, microsoft_op
from graphrun.ops.operands import check_rank, check_shape
from graphrun.ops.registry import Trait, op
from graphrun.ops.signature import Constraint

RangeBound: TypeAlias = Annotated[Tensor, Constraint("float double int16 int32 int64", "T")]
Hashable: TypeAlias = Annotated[Tensor, Constraint("int32 uint32 int64 uint64 float double string")]

# Whether each metric takes the root of the sum of squares.
METRICS = {"sqeuclidean": False, "euclidean": True}


@microsoft_op("GridSample")
def grid_sample(
    x: Real,
    grid: Real,
    *,
    align_corners: int = 0,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
) -> Real:
    return sampling.grid_sample_image(
        x, grid, align_corners=align_corners, mode=mode, padding_mode=padding_mode
    )


@op("com.microsoft.Trilu", Trait.MOVES)
def trilu(x: Tensor, k: Integers | None = None, *, upper: int = 1) -> Tensor:
    return slicing.trilu(x, k, upper=upper)


@op("com.microsoft.GatherND", Trait.MOVES)
def gather_nd(x: Tensor, indices: Integers) -> Tensor:
    return indexing.gather_nd(x, indices)


@op("com.microsoft.ExpandDims", Trait.MOVES)
def expand_dims(x: Tensor, axis: Integers) -> Tensor:
    require(axis.size == 1, "its axis must be one value")
    return shape.unsqueeze(x, axis)


@microsoft_op("Pad", Trait.MOVES)
def pad(x: Real, pads: Integers, value: Real | None = None, *, mode: str = "constant") -> Real:
    return slicing.pad(x, pads, value, mode=mode)


@microsoft_op("Range")
def arange(start: RangeBound, limit: RangeBound, delta: RangeBound | None = None) -> RangeBound:
    return constant.arange(start, limit, np.ones((), start.dtype) if delta is None else delta)


@microsoft_op("Unique", Trait.SPECIALIZED, Trait.EXACT)
def unique(x: Real) -> tuple[Real, Tensor, Tensor]:
    """The values in the order in which they first occur, each element's index, and the counts."""
    check_rank("input", x, 1)
    values, _, indices, counts = sorting.unique(x, axis=None, sorted=0)
    return values, indices, counts


@microsoft_op("TransposeMatMul")
def transpose_matmul(
    a: Real, b: Real, *, alpha: float = 1.0, transA: int = 0, transB: int = 0
) -> Real:
    return fused_matmul(a, b, alpha=alpha, transA=transA, transB=transB)


@microsoft_op("CDist", Trait.SPECIALIZED)
def distances(a: Real, b: Real, *, metric: str = "sqeuclidean") -> Real:
    """From each row of A to each of B. float64 keeps near points' distances from cancelling."""
    takes_root = choose("metric", metric, METRICS)
    check_rank("A", a, 2)
    check_shape("B", b, (len(b), a.shape[1]))
    reserve((len(a), len(b)), 8)
    first, second = a.astype(np.float64), b.astype(np.float64)
    squares = np.square(first).sum(1)[:, None] + np.square(second).sum(1) - 2 * first @ second.T
    squares = np.maximum(squares, 0)
    return (np.sqrt(squares) if takes_root else squares).astype(a.dtype)


@microsoft_op("Inverse")
def inverse(x: Real) -> Real:
    """The inverse of each matrix. That of a singular one is all NaN."""
    require(x.ndim >= 2 and x.shape[-1] == x.shape[-2], "its input must hold square matrices")
    with suppress(np.linalg.LinAlgError):
        return np.linalg.inv(x)
    result, is_regular = np.full_like(x, np.nan), np.linalg.slogdet(x).sign != 0
    result[is_regular] = np.linalg.inv(x[is_regular])
    return result


@microsoft_op("MurmurHash3")
def murmur_hash(x: Hashable, *, positive: int = 1, seed: int = 0) -> Tensor:
    """MurmurHash3_x86_32 of each element's bytes. Strings are taken as UTF-8."""
    keys = (item.encode() if isinstance(item, str) else item.tobytes() for item in x.ravel())
    hashes = np.fromiter((_murmur(key, seed % 2**32) for key in keys), np.uint32, x.size)
    return hashes.reshape(x.shape).view(np.uint32 if positive else np.int32)


def _murmur(key: bytes, state: int) -> int:
    def rotated(word: int, bits: int) -> int:
        return (word << bits | word >> 32 - bits) % 2**32

    def scrambled(word: int) -> int:
        return rotated(word * 0xCC9E2D51 % 2**32, 15) * 0x1B873593 % 2**32

    check_deadline()
    whole = len(key) // 4 * 4
    for (word,) in struct.iter_unpack("<I", key[:whole]):
        state = (rotated(state ^ scrambled(word), 13) * 5 + 0xE6546B64) % 2**32
    state ^= scrambled(int.from_bytes(key[whole:], "little")) ^ len(key)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * factor % 2**32
    return state
