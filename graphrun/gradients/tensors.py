"""What rules of several families build. All of it holds for sizes known only at run time."""

from collections.abc import Iterable, Sequence

from graphrun.ir import Dim
from graphrun.ir.builder import Builder, Var
from graphrun.ops.portable import cast_like, filled, flat, shaped_like, widened

Shape = tuple[Dim, ...] | None


def fixed_size(x: Var, axis: int) -> int | None:
    size = None if x.shape is None else x.shape[axis]
    return size if isinstance(size, int) else None


def size_vector(b: Builder, x: Var, axis: int) -> Var:
    """The size of one axis of `x`, as a vector of one element."""
    return b.Shape(x, start=axis, end=axis + 1 or None)


def positions(b: Builder, x: Var) -> Var:
    """Each element's index in the flattened `x`."""
    return shaped_like(b, b.Range(0, b.Size(x), 1), x)


def nonzero(b: Builder, x: Var) -> Var:
    """`x` with 1 for 0, to divide by where the quotient is then discarded or multiplied by 0."""
    return b.Where(b.Equal(x, 0), 1, x)


def scatter_sum(b: Builder, g: Var, indices: Var, shape: object, axis: int = 0) -> Var:
    """Zeros of `shape` with `g` added at `indices`. Narrow floats are summed in float32."""
    wide = widened(g)
    sums = b.ScatterElements(filled(b, wide, 0, shape), indices, wide, axis=axis, reduction="add")
    return sums if wide is g else cast_like(b, sums, g)


def scattered_back(b: Builder, g: Var, sources: Var, x: Var) -> Var:
    """The gradient of an op that copies elements of `x`, from the `positions` in `sources`."""
    return shaped_like(b, scatter_sum(b, flat(b, g), flat(b, sources), [b.Size(x)]), x)


def unbroadcast(b: Builder, g: Var, x: Var, others: Sequence[Shape]) -> Var:
    """`g` summed to the shape of `x`, which was broadcast with tensors of the `others` shapes."""
    if all(shape == () for shape in others):
        return g
    known = [shape for shape in others if shape is not None]
    if x.shape is None or len(known) < len(others):
        return _unbroadcast_at_run_time(b, g, x)
    added = max(0, max(map(len, known)) - len(x.shape))
    stretched = [axis for axis in range(-len(x.shape), 0) if _may_stretch(x.shape, known, axis)]
    if any(x.shape[axis] != 1 for axis in stretched):
        return _unbroadcast_at_run_time(b, g, x)
    if added:
        g = b.ReduceSum(g, list(range(added)), keepdims=0)
    return b.ReduceSum(g, [axis % len(x.shape) for axis in stretched]) if stretched else g


def _may_stretch(shape: tuple[Dim, ...], others: Iterable[tuple[Dim, ...]], axis: int) -> bool:
    """Whether the axis may broadcast. A symbolic size may be 1, even beside its namesake."""
    may_be_one = shape[axis] == 1 or not isinstance(shape[axis], int)
    return may_be_one and any(len(other) >= -axis and other[axis] != 1 for other in others)


def _unbroadcast_at_run_time(b: Builder, g: Var, x: Var) -> Var:
    shape, full = b.Shape(x), b.Shape(g)
    if x.rank is None or x.rank != g.rank:
        shape = b.Concat(b.Expand([1], b.Shape(full) - b.Shape(shape)), shape, axis=0)
    axes = flat(b, b.NonZero(full - shape))
    return shaped_like(b, b.ReduceSum(g, axes, noop_with_empty_axes=1), x)
