"""Reading elements by index: slices, gathers, diagonals and windows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError, require
from graphrun.importers import arrays
from graphrun.importers.converter import rank_of
from graphrun.importers.pytorch.calls import AtenCall
from graphrun.importers.pytorch.ops import common as c
from graphrun.importers.pytorch.ops.joining import constant_pad
from graphrun.importers.pytorch.ops.logic import nonzero_numpy
from graphrun.importers.pytorch.ops.shapes import broadcast_tensors, transpose
from graphrun.importers.pytorch.ops.table import (
    Axes,
    Axis,
    Number,
    Precise,
    Size,
    aten,
)
from graphrun.importers.slicing import FAR, int64
from graphrun.ir.builder import Builder, Var
from graphrun.ops.portable import sliced


@aten("slice", linear=True)
def slice_(
    b: Builder, x: Var, dim: Axis = 0, start: Size = None, end: Size = None, step: Size = 1
) -> Var:
    start, end = 0 if start is None else start, FAR if end is None else end
    if all(isinstance(n, int) for n in (start, end, step)) and (start, end, step) == (0, FAR, 1):
        return x
    return b.Slice(x, [start], [end], [dim], [step])


@aten("narrow", linear=True)
def narrow(b: Builder, x: Var, dim: Axis, start: Size, length: Size) -> Var:
    if isinstance(start, Var):
        start = b.Where(int64(start) < 0, int64(start) + c.size(b, x, dim), int64(start))
    elif start < 0:
        start = start + c.size(b, x, dim)
    return slice_(b, x, dim, start, start + length)


@aten("select", linear=True)
def select(b: Builder, x: Var, dim: Axis, index: Size) -> Var:
    return b.Gather(x, index, axis=dim)


@aten("index_select", linear=True)
def index_select(b: Builder, x: Var, dim: Axis, index: Var) -> Var:
    return b.Gather(x, c.flat(b, index), axis=dim)


@aten("embedding")
def embedding(b: Builder, weight: Var, indices: Var, padding_idx: int = -1) -> Var:
    return b.Gather(weight, indices)


@aten("take")
def take(b: Builder, x: Var, index: Var) -> Var:
    return b.Gather(c.flat(b, x), index)


@aten("gather")
def gather(b: Builder, x: Var, dim: Axis, index: Var) -> Var:
    return b.GatherElements(x, index if index.rank else c.flat(b, index), axis=dim)


@aten("take_along_dim")
def take_along_dim(b: Builder, x: Var, indices: Var, dim: Axis | None = None) -> Var:
    if dim is None:
        return take(b, x, c.flat(b, indices))
    own, other = c.shape(b, x), c.shape(b, indices)
    own[dim] = other[dim] = 1
    return gather(b, b.Expand(x, other), dim, b.Expand(indices, own))


@dataclass(frozen=True)
class Selection:
    """NumPy's advanced indexing: one tensor of integers for each of `axes`."""

    axes: Sequence[int]
    indices: list[Var]
    # All axes, with the indexed ones first.
    order: Sequence[int]

    @classmethod
    def of(cls, b: Builder, x: Var, given: Sequence[Var | None]) -> Selection:
        listed: list[Var | None] = []
        for index in given:
            if index is not None and index.dtype in (np.bool_, np.uint8):
                require(index.rank, "it is indexed by a mask that has no axes.")
                listed += nonzero_numpy(b, index)
            else:
                listed.append(index if index is None else int64(index))
        axes = [axis for axis, index in enumerate(listed) if index is not None]
        require(axes and axes[-1] < rank_of(x), "its indices do not fit its input.")
        others = [axis for axis in range(rank_of(x)) if axis not in axes]
        return cls(axes, [index for index in listed if index is not None], axes + others)

    @property
    def place(self) -> int:
        """Where the indices' axes go in the result: in front, unless they are side by side."""
        return self.axes[0] if self.axes[-1] - self.axes[0] < len(self.axes) else 0

    def coordinates(self, b: Builder) -> Var:
        """As GatherND and ScatterND take them."""
        return arrays.pack(b, broadcast_tensors(b, self.indices), -1)


@aten("index _unsafe_index", linear=True)
def index_(b: Builder, x: Var, indices: list[Var | None]) -> Var:
    chosen = Selection.of(b, x, indices)
    if len(chosen.axes) == 1:
        return b.Gather(x, chosen.indices[0], axis=chosen.axes[0])
    y = b.GatherND(c.permute(b, x, chosen.order), coordinates := chosen.coordinates(b))
    made = range(rank_of(coordinates) - 1)
    return c.moved(b, y, made, [chosen.place + at for at in made])


def clamped(b: Builder, x: Var, indices: Sequence[Var | None]) -> list[Var | None]:
    """Indices that a mask excuses may lie outside `x`."""
    lengths = c.shape(b, x)
    pairs = zip(indices, lengths, strict=False)
    return [at if at is None else b.Max(b.Min(int64(at), n - 1), -n) for at, n in pairs]


@aten("_unsafe_masked_index")
def masked_index(b: Builder, x: Var, mask: Var, indices: list[Var | None], fill: Number) -> Var:
    return c.where(b, mask, index_(b, x, clamped(b, x, indices)), fill)


@aten("flip", linear=True)
def flip(b: Builder, x: Var, dims: Sequence[int]) -> Var:
    axes = [c.axis_of(x, axis) for axis in dims if x.rank]
    return b.Slice(x, [-1] * len(axes), [-FAR] * len(axes), axes, [-1] * len(axes)) if axes else x


@aten("fliplr")
def fliplr(b: Builder, x: Var) -> Var:
    return flip(b, x, [1])


@aten("flipud")
def flipud(b: Builder, x: Var) -> Var:
    return flip(b, x, [0])


@aten("rot90")
def rot90(b: Builder, x: Var, k: int = 1, dims: Axes = (0, 1)) -> Var:
    y = flip(b, x, [[], dims[1:], dims, dims[:1]][k % 4])
    return transpose(b, y, *dims) if k % 2 else y


@aten("roll", linear=True)
def roll(b: Builder, x: Var, shifts: list[Size], dims: Sequence[int] = ()) -> Var:
    if not dims:
        return c.reshape(b, roll(b, c.flat(b, x), shifts, [0]), c.shape(b, x))
    for shift, dim in zip(shifts, dims if x.rank else (), strict=False):
        axis = c.axis_of(x, dim)
        cut = -shift % c.most(b, c.size(b, x, axis), 1)
        x = b.Concat(sliced(b, x, axis, cut), sliced(b, x, axis, 0, cut), axis=axis)
    return x


@aten("fft_fftshift", linear=True)
def fftshift(b: Builder, x: Var, dim: Axes = ()) -> Var:
    return roll(b, x, [c.quotient(b, c.size(b, x, axis), 2) for axis in dim], dim)


@aten("fft_ifftshift", linear=True)
def ifftshift(b: Builder, x: Var, dim: Axes = ()) -> Var:
    return roll(b, x, [-c.quotient(b, c.size(b, x, axis), 2) for axis in dim], dim)


def repeated_positions(b: Builder, repeats: Var) -> Var:
    """0 as often as the first count says, then 1, and so on."""
    ends = b.CumSum(int64(repeats), 0)
    length = b.ReduceSum(int64(repeats), keepdims=0)
    marks = c.full(b, [length + 1], 0, c.INT64)
    marks = b.ScatterElements(marks, ends, c.full(b, b.Shape(ends), 1, c.INT64), reduction="add")
    return sliced(b, b.CumSum(marks, 0), 0, 0, -1)


@aten("repeat_interleave")
def repeat_interleave(
    b: Builder, repeats: Any, x: Var | None = None, dim: int | None = None, output_size: Size = None
) -> Var:
    if x is None:
        return repeated_positions(b, repeats)
    x, axis = (c.flat(b, x), 0) if dim is None else (x, c.axis_of(x, dim))
    sizes = c.shape(b, x)
    if isinstance(repeats, Var) and repeats.rank:
        return b.Gather(x, repeated_positions(b, b.Expand(repeats, [sizes[axis]])), axis=axis)
    repeats = int64(repeats) if isinstance(repeats, Var) else repeats
    copies = b.Expand(b.Unsqueeze(x, [axis + 1]), [repeats, *[1] * (len(sizes) - axis - 1)])
    sizes[axis] = sizes[axis] * repeats
    return c.reshape(b, copies, sizes)


@aten("diagonal")
def diagonal(b: Builder, x: Var, offset: int = 0, dim1: Axis = 0, dim2: Axis = 1) -> Var:
    x = c.moved(b, x, [dim1, dim2], [-2, -1])
    *front, rows, columns = c.shape(b, x)
    top, left = max(-offset, 0), max(offset, 0)
    at = c.count_to(b, c.least(b, rows - top, columns - left))
    places = (at + top) * columns + (at + left)
    return b.Gather(c.reshape(b, x, [*front, rows * columns]), places, axis=-1)


@aten("linalg_diagonal")
def linalg_diagonal(b: Builder, x: Var, offset: int = 0, dim1: Axis = -2, dim2: Axis = -1) -> Var:
    return diagonal(b, x, offset, dim1, dim2)


@aten("diag_embed")
def diag_embed(b: Builder, x: Var, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Var:
    at = c.count_to(b, c.size(b, x, -1) + abs(offset))
    # Each column holds its one element, or else a 0.
    row = b.Unsqueeze(constant_pad(b, x, [max(offset, 0), max(-offset, 0)]), [-2])
    y = c.where(b, b.Equal(b.Unsqueeze(at, [1]) + offset, at), row, 0)
    return c.moved(b, y, [-2, -1], [dim1, dim2])


@aten("diag")
def diag(b: Builder, x: Var, diagonal: int = 0) -> Var:
    return (diag_embed if x.rank == 1 else linalg_diagonal)(b, x, diagonal, -2, -1)


@aten("diagflat")
def diagflat(b: Builder, x: Var, offset: int = 0) -> Var:
    return diag_embed(b, c.flat(b, x), offset)


@aten("trace")
def trace(b: Builder, x: Precise) -> Var:
    return c.total(b, diagonal(b, x), [0])


@aten("unfold")
def unfold(b: Builder, x: Var, dimension: Axis, size: int, step: int) -> Var:
    require(step > 0, "its step must be positive.")
    starts = b.Range(0, c.size(b, x, dimension) - (size - 1), step)
    y = b.Gather(x, b.Unsqueeze(starts, [1]) + c.count_to(b, size), axis=dimension)
    return c.moved(b, y, [dimension + 1], [-1])


@aten("as_strided")
def as_strided(
    b: Builder,
    x: Var,
    size: list[Size],
    stride: list[Size],
    call: AtenCall,
    storage_offset: Size = None,
) -> Var:
    """It reads the memory behind `x`, which is known only as far as `x` fills it."""
    meta = call.input_metas[0]
    start = meta and meta.storage_offset.as_int
    if meta is None or start is None:
        raise GraphrunError("where its input starts in memory is unknown.")
    order = sorted(range(len(meta.sizes)), key=lambda axis: -(meta.strides[axis].example or 0))
    require(meta.permuted(order).is_contiguous, "its input has gaps in memory.")
    places = c.tensor(b, 0 if storage_offset is None else storage_offset - start, c.INT64)
    require(places.constant is None or places.constant >= 0, "it reads memory before its input.")
    for length, step in zip(size, stride, strict=True):
        places = b.Unsqueeze(places, [-1]) + c.count_to(b, length) * step
    memory = c.flat(b, c.permute(b, x, order))
    if places.constant is not None and isinstance(length := c.size(b, memory, 0), int):
        require((places.constant < length).all(), "it reads memory past its input.")
    return b.Gather(memory, places)
