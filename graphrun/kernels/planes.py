"""Convolution with vectors along the pixels, for when there are too few channels to fill them.

Each channel is a padded plane, seen as one long row. A tap is then the same row, a little later.
"""

from collections.abc import Sequence

from graphrun.kernels.language import (
    Pointer,
    Span,
    Value,
    Variable,
    constant,
    cpu,
    fma,
    loop,
    smaller,
    spans,
)
from graphrun.kernels.task import Task
from graphrun.kernels.windows import dot

MOST_OUTPUTS = 4


def conv_planes(
    task: Task,
    channels: Value,
    channel_stride: Value,
    taps: Value,
    shifts: Pointer,
    strides: tuple[Value, ...],
    *,
    outputs: int,
) -> None:
    """Convolve with vectors of adjacent pixels, for a few output channels at a time.

    Matrices: the output and the weights, with a row for each output channel; the first plane.

    A task has at most `outputs` rows. For each tap, `shifts` holds its steps along `strides`.
    """
    out, weights, image = task.matrices
    offsets, lanes, axes = task.scratch, cpu().lanes, range(len(strides))
    with loop(taps) as tap:
        offsets[tap] = dot([shifts[tap * len(axes) + axis] for axis in axes], strides)
    rows = [smaller(task.rows.start + at, task.rows.stop - 1) for at in range(outputs)]

    def accumulate(pixels: Sequence[Span]) -> None:
        sums = [[Variable(constant(0)) for _ in pixels] for _ in rows]
        with loop(channels) as channel, loop(taps) as tap:
            plane = image.pointer + (channel * channel_stride + offsets[tap])
            vectors = [plane[span] for span in pixels]
            for row, totals in zip(rows, sums, strict=True):
                weight = weights.row(row)[channel * taps + tap]
                for total, vector in zip(totals, vectors, strict=True):
                    total.set(fma(vector, weight, total))
        for row, totals in zip(rows, sums, strict=True):
            for span, total in zip(pixels, totals, strict=True):
                out[row, span] = total.get()

    # As many sums as stay in registers, beside a row of vectors and a weight.
    width = min(8, (cpu().registers - 1) // (outputs + 1)) * lanes
    bulk = task.columns.stop - task.columns.size % width
    with loop(task.columns.start, bulk, width) as column:
        accumulate([Span(column + at) for at in range(0, width, lanes)])
    for span in spans(bulk, task.columns.stop):
        accumulate([span])
