"""Ops that reshape, reorder, join and split tensors. Most give views."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from graphrun.errors import GraphrunError, require
from graphrun.ir import Tensor, Value
from graphrun.limits import reserve
from graphrun.ops.common import (
    Ints,
    along,
    choose,
    distinct_axes,
    ints,
    joint_shape,
    normal_axes,
    normal_axis,
    scalar,
    sizes,
)
from graphrun.ops.registry import Trait, op


@op("Identity", Trait.ELEMENTWISE, Trait.MOVES)
def identity(x: Value) -> Value:
    return x


@op("Shape", Trait.SHAPE_ONLY)
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return np.array(x.shape[start:end], np.int64)


@op("Size", Trait.SHAPE_ONLY)
def size_of(x: Tensor) -> Tensor:
    return np.array(x.size, np.int64)


@op("Reshape", Trait.MOVES)
def reshape(x: Tensor, shape: Ints = (), *, allowzero: int = 0) -> Tensor:
    dims = ints(shape)
    if not allowzero and 0 in dims:
        require(0 not in dims[x.ndim :], f"a 0 in the shape {dims} has no dimension to copy")
        dims = [dim or x.shape[axis] for axis, dim in enumerate(dims)]
    if any(dim < -1 for dim in dims) or dims.count(-1) > 1:
        raise GraphrunError(f"in the shape {dims}, only one size may be negative, and only -1")
    try:
        return x.reshape(dims)
    except ValueError:
        raise GraphrunError(f"{x.size} elements cannot take the shape {dims}") from None


@op("Flatten", Trait.MOVES)
def flatten(x: Tensor, *, axis: int) -> Tensor:
    if axis != x.ndim:
        axis = normal_axis(axis, x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Squeeze", Trait.MOVES)
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    chosen = () if axes is None else distinct_axes(ints(axes), x.ndim)
    if not chosen:
        return x.squeeze()
    for axis in chosen:
        if x.shape[axis] != 1:
            raise GraphrunError(f"axis {axis} has length {x.shape[axis]}, not 1")
    return x.squeeze(chosen)


@op("Unsqueeze", Trait.MOVES)
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    new, dims = ints(axes), list(x.shape)
    for axis in sorted(normal_axes(new, x.ndim + len(new))):
        dims.insert(axis, 1)
    return x.reshape(dims)


@op("Transpose", Trait.MOVES)
def transpose(x: Tensor, *, perm: Sequence[int] | None) -> Tensor:
    if perm is not None and sorted(perm) != list(range(x.ndim)):
        raise GraphrunError(f"its perm {list(perm)} must list each of the {x.ndim} axes once")
    return x.transpose(perm)


@op("Expand", Trait.MOVES, since=8)
def expand(x: Tensor, shape: Tensor) -> Tensor:
    dims = joint_shape(x.shape, sizes("shape", shape))
    reserve(dims, x.itemsize)
    return x if dims == x.shape else np.broadcast_to(x, dims)


@op("Tile", Trait.MOVES, since=6)
def tile(x: Tensor, repeats: Ints) -> Tensor:
    counts = sizes("repeats", repeats)
    require(len(counts) == x.ndim, "its repeats must hold one count for each axis")
    dims = [size * count for size, count in zip(x.shape, counts, strict=True)]
    reserve(dims, x.itemsize)
    # NumPy repeats one axis at a time, which can take any memory on the way to an empty result.
    return np.empty(dims, x.dtype) if 0 in dims else np.tile(x, counts)


@op("Tile")
def tile_one_axis(x: Tensor, tiles: Tensor, axis: Tensor) -> Tensor:
    counts = [1] * x.ndim
    counts[normal_axis(int(scalar("axis", axis)), x.ndim)] = int(scalar("tiles", tiles))
    return tile(x, counts)


def joined_parts(parts: Sequence[Tensor], axis: int) -> tuple[Tensor, ...]:
    """An input that adds nothing along `axis` is passed over, whatever its other sizes."""
    rank = parts[0].ndim
    return tuple(part for part in parts if part.ndim != rank or part.shape[axis]) or (parts[0],)


@op("Concat", Trait.MOVES)
def concat(*parts: Tensor, axis: int = 1) -> Tensor:
    axis = normal_axis(axis, parts[0].ndim)
    parts = joined_parts(parts, axis)
    first = parts[0]
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for part in parts:
        if (part.ndim, part.shape[:axis], part.shape[axis + 1 :]) != (first.ndim, before, after):
            raise GraphrunError(
                f"the shapes {list(first.shape)} and {list(part.shape)} may differ only on "
                f"axis {axis}"
            )
    reserve((*before, sum(part.shape[axis] for part in parts), *after), first.itemsize)
    return np.concatenate(parts, axis)


@op("Split", Trait.MOVES, since=18)
def split_maybe_unevenly(
    x: Tensor, lengths: Tensor | None, *, axis: int, num_outputs: int | None, output_count: int
) -> tuple[Tensor, ...]:
    one_way = lengths is None or num_outputs is None
    require(one_way, "it needs either the input split or the attribute num_outputs, not both")
    if num_outputs is None:
        return split_evenly(x, lengths, axis=axis, output_count=output_count)
    require(num_outputs == output_count, f"its num_outputs is not {output_count}, its outputs")
    size = x.shape[normal_axis(axis, x.ndim)]
    most = -(-size // output_count)
    last = size - most * (output_count - 1)
    require(last >= 0, f"{size} elements do not fill {output_count} parts of {most}")
    return tuple(cut(x, [most] * (output_count - 1) + [last], axis))


@op("Split", since=2)
def split_evenly(
    x: Tensor, split: Ints | None = None, *, axis: int, output_count: int
) -> tuple[Tensor, ...]:
    if split is None or not (lengths := sizes("split", split)):
        size = x.shape[normal_axis(axis, x.ndim)]
        require(size % output_count == 0, f"{size} elements make no {output_count} equal parts")
        lengths = [size // output_count] * output_count
    require(len(lengths) == output_count, "its split must hold one length for each output")
    return tuple(cut(x, lengths, axis))


@op("Split")
def split_by_input_or_attribute(
    x: Tensor, lengths: Tensor | None, *, axis: int = 0, split: Ints | None, output_count: int
) -> tuple[Tensor, ...]:
    """In opset 1, the lengths are the attribute `split` or an input of floats."""
    given = split if lengths is None else lengths.astype(np.int64)
    return split_evenly(x, given, axis=axis, output_count=output_count)


def cut(x: Tensor, lengths: Sequence[int], axis: int) -> list[Tensor]:
    """`x` in consecutive pieces of these lengths."""
    axis = normal_axis(axis, x.ndim)
    if sum(lengths) != x.shape[axis]:
        raise GraphrunError(
            f"its split adds up to {sum(lengths)}, but axis {axis} has length {x.shape[axis]}"
        )
    return [x[along(axis, slice(*ends))] for ends in pairwise(accumulate(lengths, initial=0))]


@op("DepthToSpace", Trait.MOVES)
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = _image_shape(x, blocksize)
    depth, rest = divmod(channels, blocksize**2)
    require(not rest, f"its {channels} channels are no multiple of {blocksize}²")
    if _is_depth_last(mode):
        blocks = x.reshape(batch, blocksize, blocksize, depth, height, width)
        blocks = blocks.transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, depth, blocksize, blocksize, height, width)
        blocks = blocks.transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, height * blocksize, width * blocksize)


@op("SpaceToDepth", Trait.MOVES)
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, depth, height, width = _image_shape(x, blocksize)
    fits = height % blocksize == width % blocksize == 0
    require(fits, f"its height and width must be multiples of {blocksize}")
    rows, columns = height // blocksize, width // blocksize
    blocks = x.reshape(batch, depth, rows, blocksize, columns, blocksize)
    order = (0, 3, 5, 1, 2, 4) if _is_depth_last(mode) else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape(batch, depth * blocksize**2, rows, columns)


def _image_shape(x: Tensor, blocksize: int) -> tuple[int, ...]:
    require(x.ndim == 4, "its input must have rank 4")
    require(blocksize > 0, "its blocksize must be positive")
    return x.shape


def _is_depth_last(mode: str) -> bool:
    """Whether depth varies fastest among the channels, or the place within a block does."""
    return choose("mode", mode, {"DCR": True, "CRD": False})
