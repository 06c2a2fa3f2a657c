"""The arithmetic of shapes and strides. Strides count elements, not bytes.

Here, as in the rules, an `int` may be a symbolic `Size`.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import TypeAlias

from graphrun.compiler.lowering.guards import example, speculate, typical
from graphrun.ir.sizes import all_surely_equal, fits, is_not_one, is_stepwise, maximum, surely_equal

Ints: TypeAlias = tuple[int, ...]
# An axis that several arrays share: its size, and each array's stride.
Axis: TypeAlias = tuple[int, Ints]


@lru_cache(maxsize=1024)
def dense_strides(shape: Ints, order: Ints | None = None) -> Ints:
    """Strides with no gaps. `order` lists the axes from the slowest to the fastest."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


def axis_order(strides: Ints) -> Ints:
    """The axes, sorted from the largest stride to the smallest."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -abs(typical(strides[axis]))))


def merged(shape: Sequence[int], strides: Sequence[Ints], order: Sequence[int]) -> list[Axis]:
    """The axes in `order`, without those of size 1, and joined wherever all arrays allow it."""
    axes: list[Axis] = []
    for axis in order:
        if not surely_equal(size := shape[axis], 1):
            steps = tuple([each[axis] for each in strides])
            if axes and all_surely_equal(axes[-1][1], [step * size for step in steps]):
                size *= axes.pop()[0]
            axes.append((size, steps))
    return axes


@lru_cache(maxsize=1024)
def reshaped_strides(shape: Ints, strides: Ints, new_shape: Ints) -> Ints | None:
    """The strides that show the same elements in a new shape, if there are any."""
    if any(surely_equal(size, 0) for size in shape):
        return dense_strides(new_shape)
    runs = merged(shape, [strides], range(len(shape)))
    if len(runs) == 1:
        return tuple([stride * runs[0][1][0] for stride in dense_strides(new_shape)])
    result, left, step = [], 1, 1
    for size in reversed(new_shape):
        while runs and not surely_equal(left % size, 0) and _is_one(left):
            left, (step,) = runs.pop()
        divisor = size if surely_equal(left % size, 0) else maximum(size, 1)
        if not _divides(divisor, left):
            return None
        result.append(step)
        left, step = left // divisor, step * size
    return tuple(reversed(result))


def _is_one(size: int) -> bool:
    return speculate(lambda: size == 1)


def _divides(size: int, whole: int) -> bool:
    """A no leads to a copy, which is always right, so a general block needs no guard for it."""
    rest = whole % size
    return speculate(lambda: rest == 0) if example(rest) else rest == 0


def broadcast_strides(shape: Ints, strides: Ints, new_shape: Ints) -> Ints | None:
    """The strides that repeat the elements to fill a new shape, if they fit it."""
    if (added := len(new_shape) - len(shape)) < 0:
        return None
    steps = [0] * added
    for size, step, new in zip(shape, strides, new_shape[added:], strict=True):
        if is_stepwise(size) and not surely_equal(size, new):
            if not fits(size, new):
                return None
            steps.append(step * is_not_one(size))
            continue
        is_kept = not surely_equal(size, 1) and size == new
        if not (is_kept or size == 1):
            return None
        steps.append(step if is_kept else 0)
    return tuple(steps)
