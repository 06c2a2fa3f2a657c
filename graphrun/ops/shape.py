"""Ops that reshape, reorder, join and split tensors. Most give views."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np

from graphrun.errors import GraphrunError, require
from graphrun.ir import Tensor, Value
from graphrun.ir.sizes import (
    Size,
    Symbols,
    Undecided,
    bounds,
    ceil_div,
    if_decidable,
    surely_equal,
    total,
)
from graphrun.limits import reserve
from graphrun.ops.common import (
    Ints,
    Shape,
    Shaped,
    along,
    choose,
    distinct_axes,
    ints,
    joint_shape,
    normal_axes,
    normal_axis,
    scalar,
    sizes,
    with_size,
)
from graphrun.ops.registry import Trait, op, shape_function

Part = TypeVar("Part", bound=Shaped)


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
    return x.reshape(reshaped(x, shape, allowzero=allowzero))


@shape_function(reshape)
def reshaped(x: Shaped, shape: Ints = (), *, allowzero: int = 0) -> Shape:
    target = ints(shape)
    dims: list[Any] = [n if allowzero else _or_copied(x, axis, n) for axis, n in enumerate(target)]
    free, doubtful = [], []
    for axis, dim in enumerate(dims):
        try:
            free += [axis] * (dim is not None and dim < 0)
        except Undecided:
            doubtful += [axis] * (not dim.symbols.is_nominal)
    if not free:  # A size that may turn out to be -1 says nothing.
        dims = [None if axis in doubtful else dim for axis, dim in enumerate(dims)]
    elif len(free) > 1 or dims[free[0]] != -1:
        raise GraphrunError(f"in the shape {target}, only one size may be negative, and only -1")
    else:
        dims[free[0]] = None
    others = [dim for dim in dims if dim is not None]
    with if_decidable:
        if len(others) == len(dims) - len(free):
            count, rest = math.prod(x.shape), math.prod(others)
            if free and not surely_equal(rest, 0):
                dims[free[0]] = count // rest
            if (free and not rest) or math.prod(dims) != count:
                raise GraphrunError(f"{count} elements cannot take the shape {target}")
    return tuple(dims)


def _or_copied(x: Shaped, axis: int, dim: Any) -> Any:
    """Resolve one size of Reshape's target, where 0 stands for the input's size on that axis."""
    with if_decidable:
        if dim != 0:
            return dim
        require(axis < x.ndim, "a 0 in its shape has no dimension to copy")
        return x.shape[axis]
    if type(dim) is Size and dim.symbols.is_nominal:
        return dim
    with if_decidable:
        return dim.symbols.first_nonzero(dim, x.shape[axis]) if axis < x.ndim else dim
    return None


@op("Flatten", Trait.MOVES)
def flatten(x: Tensor, *, axis: int) -> Tensor:
    return x.reshape(flattened(x, axis=axis))


@shape_function(flatten)
def flattened(x: Shaped, *, axis: int) -> Shape:
    if axis != x.ndim:
        axis = normal_axis(axis, x.ndim)
    return math.prod(x.shape[:axis]), math.prod(x.shape[axis:])


@op("Squeeze", Trait.MOVES)
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    return x.reshape(squeezed(x, axes))


@shape_function(squeeze)
def squeezed(x: Shaped, axes: Ints | None = None) -> Any:
    """The output's shape. Axes that come at run time still tell the rank, by their number."""
    listed = [] if axes is None else ints(axes)
    try:
        chosen = distinct_axes(listed, x.ndim)
        if not chosen:
            return tuple([size for size in x.shape if size != 1])
    except Undecided:
        return (None,) * (x.ndim - len(listed)) if listed else None
    with if_decidable:
        for axis in chosen:
            if x.shape[axis] != 1:
                raise GraphrunError(f"axis {axis} has length {x.shape[axis]}, not 1")
    return tuple([size for axis, size in enumerate(x.shape) if axis not in chosen])


@op("Unsqueeze", Trait.MOVES)
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    return x.reshape(unsqueezed(x, axes))


@shape_function(unsqueeze)
def unsqueezed(x: Shaped, axes: Ints) -> Shape:
    new, dims = ints(axes), list(x.shape)
    with if_decidable:
        for axis in sorted(normal_axes(new, x.ndim + len(new))):
            dims.insert(axis, 1)
        return tuple(dims)
    return (None,) * (x.ndim + len(new))


@op("Transpose", Trait.MOVES)
def transpose(x: Tensor, *, perm: Sequence[int] | None) -> Tensor:
    if perm is not None and sorted(perm) != list(range(x.ndim)):
        raise GraphrunError(f"its perm {list(perm)} must list each of the {x.ndim} axes once")
    return x.transpose(perm)


@op("Expand", Trait.MOVES, since=8)
def expand(x: Tensor, shape: Tensor) -> Tensor:
    dims = expanded(x, shape)
    reserve(dims, x.itemsize)
    return x if dims == x.shape else np.broadcast_to(x, dims)


@shape_function(expand)
def expanded(x: Shaped, shape: Ints) -> Shape:
    return joint_shape(x.shape, sizes("shape", shape))


@op("Tile", Trait.MOVES, Trait.KEEPS_RANK, since=6)
def tile(x: Tensor, repeats: Ints) -> Tensor:
    dims = tiled(x, repeats)
    reserve(dims, x.itemsize)
    # NumPy repeats one axis at a time, which can take any memory on the way to an empty result.
    return np.empty(dims, x.dtype) if 0 in dims else np.tile(x, ints(repeats))


@shape_function(tile)
def tiled(x: Shaped, repeats: Ints) -> Shape:
    counts = sizes("repeats", repeats)
    require(len(counts) == x.ndim, "its repeats must hold one count for each axis")
    return tuple([size * count for size, count in zip(x.shape, counts, strict=True)])


@op("Tile")
def tile_one_axis(x: Tensor, tiles: Tensor, axis: Tensor) -> Tensor:
    counts = [1] * x.ndim
    counts[normal_axis(int(scalar("axis", axis)), x.ndim)] = int(scalar("tiles", tiles))
    return tile(x, counts)


def joined_parts(parts: Sequence[Part], axis: int) -> tuple[Part, ...]:
    """The inputs that add something along `axis`. The others are skipped, whatever their sizes."""

    def counts(part: Part) -> bool:
        with if_decidable:
            return part.ndim != parts[0].ndim or bool(part.shape[axis])
        return True

    return tuple(filter(counts, parts)) or (parts[0],)


@op("Concat", Trait.MOVES)
def concat(*parts: Tensor, axis: int = 1) -> Tensor:
    reserve(concatenated(*parts, axis=axis), parts[0].itemsize)
    return np.concatenate(joined_parts(parts, axis), axis)


@shape_function(concat)
def concatenated(*given: Shaped, axis: int = 1) -> Shape:
    axis = normal_axis(axis, given[0].ndim)
    parts = joined_parts(given, axis)
    shapes = [with_size(part.shape, axis, 0) for part in parts]
    shape = shapes[0]
    try:
        for part, other in zip(parts, shapes, strict=True):
            if part.ndim != given[0].ndim or other != shape:
                raise GraphrunError(
                    f"the shapes {list(parts[0].shape)} and {list(part.shape)} may differ only on "
                    f"axis {axis}"
                )
    except Undecided as undecided:
        shape = _common_shape(undecided.args[0].symbols, parts, axis)
    return with_size(shape, axis, total([part.shape[axis] for part in parts]))


def _common_shape(symbols: Symbols, parts: Sequence[Shaped], axis: int) -> Shape:
    """The shape that Concat's inputs share. Only one that cannot be empty decides it."""
    sure = [part for part in parts if symbols.is_nominal or bounds(part.shape[axis])[0] > 0]
    lengths = tuple(part.shape[axis] for part in parts)

    def common(options: Shape) -> Any:
        if sure or all(surely_equal(size, options[0]) for size in options):
            return min(options, key=lambda size: type(size) is Size)
        return symbols.unknown((lengths, options))

    return tuple(map(common, zip(*(part.shape for part in sure or parts), strict=True)))


@op("Split", Trait.MOVES, Trait.KEEPS_RANK, since=2)
def split_tensor(
    x: Tensor,
    split: Ints | None = None,
    *,
    axis: int,
    num_outputs: int | None = None,
    output_count: int,
) -> tuple[Tensor, ...]:
    shapes = split_shapes(x, split, axis=axis, num_outputs=num_outputs, output_count=output_count)
    return tuple(cut(x, [shape[axis] for shape in shapes], axis))


@shape_function(split_tensor)
def split_shapes(
    x: Shaped,
    split: Ints | None = None,
    *,
    axis: int,
    num_outputs: int | None = None,
    output_count: int,
) -> list[Shape]:
    axis, count = normal_axis(axis, x.ndim), output_count
    size, lengths = x.shape[axis], [] if split is None else sizes("split", split)
    if num_outputs is not None:
        require(
            split is None, "it needs either the input split or the attribute num_outputs, not both"
        )
        require(num_outputs == count, f"its num_outputs is not {count}, its outputs")
        most = ceil_div(size, count)
        lengths = [most] * (count - 1) + [size - most * (count - 1)]
        with if_decidable:
            require(lengths[-1] >= 0, f"{size} elements do not fill {count} parts of {most}")
    elif not lengths:
        lengths = [size // count] * count
        with if_decidable:
            require(size % count == 0, f"{size} elements make no {count} equal parts")
    require(len(lengths) == count, "its split must hold one length for each output")
    return [with_size(x.shape, axis, length) for length in lengths]


@op("Split")
def split_by_input_or_attribute(
    x: Tensor, lengths: Tensor | None, *, axis: int = 0, split: Ints | None, output_count: int
) -> tuple[Tensor, ...]:
    """In opset 1, the lengths are the attribute `split` or an input of floats."""
    given = split if lengths is None else lengths.astype(np.int64)
    return split_tensor(x, given, axis=axis, output_count=output_count)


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
