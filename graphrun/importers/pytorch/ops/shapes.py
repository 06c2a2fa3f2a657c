"""Ops that give a tensor another shape, or put its axes in another order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphrun.importers.converter import rank_of
from graphrun.importers.pytorch.calls import AtenCall, leaves
from graphrun.importers.pytorch.ops import common as c
from graphrun.importers.pytorch.ops.table import (
    Axis,
    Converted,
    Size,
    aten,
)
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import DType
from graphrun.ops.portable import swapped


@aten(
    "alias clone contiguous detach lift_fresh positive resolve_conj resolve_neg",
    linear=True,
)
@aten("_conj conj_physical _conj_physical real")
def identity(b: Builder, x: Var) -> Var:
    return x


@aten("to _to_copy type_as torch.sym_float math.trunc")
def to(b: Builder, x: Converted, dtype: DType, other: Any = None, copy: bool = False) -> Var:
    return x


@aten("item _local_scalar_dense")
def item(b: Builder, x: Converted) -> Var:
    return c.reshape(b, x, []) if x.rank else x


@aten("sym_size")
def sym_size(b: Builder, x: Var, dim: int) -> Any:
    return c.size(b, x, c.axis_of(x, dim))


def reshaped(b: Builder, x: Var, sizes: Sequence[Any], call: AtenCall) -> Var:
    """`x` with these sizes. The file's own sizes often allow a constant target in their place."""
    source, result = call.input_metas[0], call.output_metas[0]
    if source is None or result is None or 0 in result.shape:
        return c.reshape(b, x, sizes)
    target = []
    for at, size in enumerate(result.sizes):
        # A size from data may well be 0, and beside a 0, -1 could be anything.
        is_kept = size.example is not None and source.sizes[at : at + 1] == (size,)
        target.append(size.as_int or is_kept - 1)
    if target.count(-1) <= 1:
        return b.Reshape(x, target)
    old, new = ([n for n in meta.sizes if n.as_int != 1] for meta in (source, result))
    if old == new:
        return c.unsqueeze(b, c.squeeze(b, x, _ones(source.shape)), _ones(result.shape))
    return c.reshape(b, x, sizes)


def _ones(shape: Sequence[Any]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size == 1]


@aten("reshape", linear=True)
def reshape(b: Builder, x: Var, shape: list[Size], call: AtenCall) -> Var:
    return reshaped(b, x, shape, call)


@aten("view _unsafe_view", linear=True)
def view(b: Builder, x: Var, size: list[Size], call: AtenCall) -> Var:
    return reshaped(b, x, size, call)


@aten("view_as reshape_as")
def view_as(b: Builder, x: Var, other: Var, call: AtenCall) -> Var:
    return reshaped(b, x, c.shape(b, other), call)


@aten("flatten ravel", linear=True)
def flatten(b: Builder, x: Var, call: AtenCall, start_dim: Axis = 0, end_dim: Axis = -1) -> Var:
    sizes = c.shape(b, x)
    sizes[start_dim : end_dim + 1] = [c.product(sizes[start_dim : end_dim + 1])]
    return reshaped(b, x, sizes, call)


@aten("unflatten", linear=True)
def unflatten(b: Builder, x: Var, dim: Axis, sizes: list[Size], call: AtenCall) -> Var:
    old = c.shape(b, x)
    given = [n for n in sizes if isinstance(n, Var) or n != -1]
    rest = c.quotient(b, old[dim], c.product(given)) if len(given) < len(sizes) else None
    old[dim : dim + 1] = [n if isinstance(n, Var) or n != -1 else rest for n in sizes]
    return reshaped(b, x, old, call)


@aten("squeeze", linear=True)
def squeeze(b: Builder, x: Var, call: AtenCall, dim: list[int] | None = None) -> Var:
    """The export has decided that a free size is not 1."""
    source = call.input_metas[0]
    axes = range(rank_of(x)) if dim is None else [c.axis_of(x, axis) for axis in leaves(dim)]
    return c.squeeze(b, x, [at for at in _ones(source.shape if source else ()) if at in axes])


@aten("unsqueeze", linear=True)
def unsqueeze(b: Builder, x: Var, dim: int) -> Var:
    return b.Unsqueeze(x, [c.axis_of(x, dim, 1)])


def at_least(b: Builder, x: Var, rank: int) -> Var:
    """A vector becomes a row, and the third axis is added last."""
    x = c.unsqueeze(b, x, range(min(rank, 2) - rank_of(x)))
    return b.Unsqueeze(x, [2]) if rank_of(x) < rank else x


def _add_at_least(rank: int) -> None:
    @aten(f"atleast_{rank}d")
    def each_at_least(b: Builder, x: list[Var]) -> list[Var]:
        return [at_least(b, one, rank) for one in leaves(x)]


for _rank in (1, 2, 3):
    _add_at_least(_rank)


@aten("expand broadcast_to", linear=True)
def expand(b: Builder, x: Var, size: list[Size], call: AtenCall) -> Var:
    source, result = call.input_metas[0], call.output_metas[0]
    target = [1 if isinstance(n, int) and n == -1 else n for n in size]
    for at in range(-len(source.sizes), 0) if source and result else ():
        if source and result and source.sizes[at] == result.sizes[at]:
            target[at] = 1
    return b.Expand(x, target)


@aten("expand_as")
def expand_as(b: Builder, x: Var, other: Var) -> Var:
    return c.like(b, x, other)


@aten("broadcast_tensors")
def broadcast_tensors(b: Builder, tensors: list[Var]) -> list[Var]:
    whole = tensors[0]
    for x in tensors[1:]:
        whole = c.like(b, whole, x)
    return [c.like(b, x, whole) for x in tensors]


@aten("meshgrid")
def meshgrid(b: Builder, tensors: list[Var], indexing: str = "ij") -> list[Var]:
    count = len(tensors)
    axes = [1, 0, *range(2, count)] if indexing == "xy" and count > 1 else range(count)
    lines = (c.along(b, c.flat(b, x), axis, count) for x, axis in zip(tensors, axes, strict=True))
    return broadcast_tensors(b, list(lines))


@aten("repeat", linear=True)
def repeat(b: Builder, x: Var, repeats: list[Size]) -> Var:
    return b.Tile(c.unsqueeze(b, x, range(len(repeats) - rank_of(x))), repeats) if repeats else x


@aten("tile", linear=True)
def tile(b: Builder, x: Var, dims: list[Size]) -> Var:
    return repeat(b, x, [1] * (rank_of(x) - len(dims)) + dims)


@aten("permute", linear=True)
def permute(b: Builder, x: Var, dims: list[int]) -> Var:
    return c.permute(b, x, [c.axis_of(x, axis) for axis in dims])


@aten("transpose swapdims", linear=True)
def transpose(b: Builder, x: Var, dim0: Axis, dim1: Axis) -> Var:
    return c.permute(b, x, [{dim0: dim1, dim1: dim0}.get(at, at) for at in range(rank_of(x))])


@aten("swapaxes", linear=True)
def swapaxes(b: Builder, x: Var, axis0: Axis, axis1: Axis) -> Var:
    return transpose(b, x, axis0, axis1)


@aten("t numpy_T", linear=True)
def reverse_axes(b: Builder, x: Var) -> Var:
    return c.permute(b, x, range(rank_of(x))[::-1])


@aten("mT", linear=True)
@aten("mH adjoint matrix_H")
def transpose_matrices(b: Builder, x: Var) -> Var:
    return swapped(b, x) if rank_of(x) > 1 else x


@aten("movedim moveaxis", linear=True)
def movedim(b: Builder, x: Var, source: list[int], destination: list[int]) -> Var:
    return c.moved(b, x, list(leaves(source)), list(leaves(destination)))


def _regrouped(b: Builder, x: Var, parts: list[Any], order: list[int], sizes: list[Any]) -> Var:
    """Split the last three axes into `parts`, put those in `order`, and merge them to `sizes`."""
    front = c.shape(b, x)[:-3]
    order = [*range(len(front)), *(len(front) + at for at in order)]
    return c.reshape(b, c.permute(b, c.reshape(b, x, front + parts), order), front + sizes)


@aten("pixel_shuffle")
def pixel_shuffle(b: Builder, x: Var, upscale_factor: int) -> Var:
    n = upscale_factor
    if x.rank == 4 and c.is_float(x):
        return b.DepthToSpace(x, blocksize=n, mode="CRD")
    channels, height, width = c.shape(b, x)[-3:]
    channels = c.quotient(b, channels, n * n)
    parts = [channels, n, n, height, width]
    return _regrouped(b, x, parts, [0, 3, 1, 4, 2], [channels, height * n, width * n])


@aten("pixel_unshuffle")
def pixel_unshuffle(b: Builder, x: Var, downscale_factor: int) -> Var:
    n, (channels, *sides) = downscale_factor, c.shape(b, x)[-3:]
    height, width = (c.quotient(b, side, n) for side in sides)
    parts = [channels, height, n, width, n]
    return _regrouped(b, x, parts, [0, 2, 4, 1, 3], [channels * (n * n), height, width])


@aten("channel_shuffle native_channel_shuffle")
def channel_shuffle(b: Builder, x: Var, groups: int) -> Var:
    order = np.arange(c.fixed_size(x, 1)).reshape(groups, -1).T.ravel()
    return b.Gather(x, order, axis=1)
