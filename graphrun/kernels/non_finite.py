"""A transposed convolution's weights that are infinite or NaN, which must not meet padding."""

import functools
import math
import operator

from graphrun.kernels.language import Pointer, Value, loop, when, where
from graphrun.kernels.task import Task
from graphrun.kernels.windows import dot, unravel

Values = tuple[Value, ...]


def as_finite(weight: Value) -> Value:
    """Replace a weight that is not finite with 1 or -1, which keeps an infinite product's sign."""
    return where(abs(weight) < math.inf, weight, where(weight < 0, -1.0, 1.0))


def add_transposed_taps(
    task: Task,
    group_size: Value,
    taps: Value,
    shifts: Pointer,
    steps: Values,
    before: Values,
    image: Pointer,
    image_shape: Values,
    image_strides: Values,
    out: Pointer,
    out_shape: Values,
    out_strides: Values,
) -> None:
    """Add the products of each weight that is not finite to `out`.

    The one matrix has a row of weights for each output channel. The images have their channels
    last, and their shapes leave those out.
    """
    (weights,), axes = task.matrices, range(len(steps))
    pixels = functools.reduce(operator.mul, image_shape)
    with loop(*task.rows) as row, loop(*task.columns) as column:
        weight = weights.row(row)[column]
        with when(~(abs(weight) < math.inf)), loop(pixels) as pixel:
            channel = (row // group_size * task.columns.size + column) // taps
            shift, source = shifts + column % taps * len(axes), unravel(pixel, image_shape)
            target = [source[at] * steps[at] + shift[at] - before[at] for at in axes]
            inside = ((target[at] >= 0) & (target[at] < out_shape[at]) for at in axes)
            with when(functools.reduce(operator.and_, inside)):
                x = image[dot([*source, channel], image_strides)]
                out[dot([*target, row], out_strides)] += x * weight
