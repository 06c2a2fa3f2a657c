"""Views for kernels that work along one axis of an array."""

from graphrun.compiler.lowering.arrays import Array, stacked
from graphrun.compiler.lowering.strides import axis_order, merged
from graphrun.ops.common import with_size


def narrowed(x: Array, axis: int, start: int, count: int) -> Array:
    """View `count` elements from `start` along an axis. Unlike a slice, it compares no sizes, so
    the caller must know that they exist."""
    return x.view(with_size(x.shape, axis, count), x.strides, start * x.strides[axis])


def axis_as_rows(axis: int, *arrays: Array) -> list[Array]:
    """View arrays that differ only along `axis` as stacks of matrices, with that axis as the rows.

    The columns are the fastest of the first array's other axes.
    """
    first = arrays[0]
    others = [each for each in axis_order(first.strides) if each != axis]
    axes = merged(first.shape, [x.strides for x in arrays], others) or [(1, (1,) * len(arrays))]
    return [
        rest.view(
            (*rest.shape[:-1], x.shape[axis], rest.shape[-1]),
            (*rest.strides[:-1], x.strides[axis], rest.strides[-1]),
        )
        for x, rest in zip(arrays, stacked(arrays, axes), strict=True)
    ]


def flattened(x: Array, start: int, stop: int) -> Array:
    """Join some axes into one, by a copy if need be. Unlike `reshape`, it compares no sizes."""
    if len(runs := merged(x.shape, [x.strides], range(start, stop))) > 1:
        return flattened(x.copy(), start, stop)
    ((size, (step,)),) = runs or [(1, (1,))]
    return x.view(
        (*x.shape[:start], size, *x.shape[stop:]), (*x.strides[:start], step, *x.strides[stop:])
    )
