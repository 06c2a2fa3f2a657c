"""Windows that keep channels apart: depthwise convolution, and pooling.

These take a run of output pixels at a time, side by side, since their windows overlap: each input
pixel is loaded once for all of them. So the task's rows count runs. The window that they are given
has one tap for each line of the real window.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from graphrun.kernels import formulas, maths
from graphrun.kernels.elementwise import EpilogueStore
from graphrun.kernels.formulas import Formula
from graphrun.kernels.language import (
    FLOAT,
    Pointer,
    Span,
    Value,
    Variable,
    constant,
    cpu,
    fma,
    larger,
    local_array,
    loop,
    smaller,
    spans,
    when,
)
from graphrun.kernels.reductions import Combine
from graphrun.kernels.task import Task
from graphrun.kernels.windows import Sliding, increment, table_height, unravel, write_addresses

# With wider lines, the weights would not stay in registers.
WIDEST_LINE = 7


class Run(NamedTuple):
    """The shape of a run: `length` pixels, for each of which a line of `width` taps moves on by
    `stride` taps."""

    length: int
    width: int
    stride: int

    @property
    def reach(self) -> int:
        """How many input pixels a run reads on one line."""
        return (self.length - 1) * self.stride + self.width


def depthwise_conv(task: Task, *geometry: Any, run: Run, formula: Formula) -> None:
    """Convolve each channel with its own weights.

    Matrices: the output, the formula's other inputs, the image, and weights by tap.
    """
    *stored, image, weights = task.matrices

    def for_tap(tap: Value, span: Span) -> Combine:
        weight = weights[tap, span]
        return lambda total, x: fma(x, weight, total)

    _slide(task, image.pointer, run, 0.0, for_tap, EpilogueStore(stored, formula), *geometry)


def pool(
    task: Task, *geometry: Any, run: Run, combine: Combine, initial: float, formula: Formula
) -> None:
    """Reduce each window. Matrices: the output, the formula's other inputs, the image."""
    *stored, image = task.matrices
    epilogue = EpilogueStore(stored, formula)
    _slide(task, image.pointer, run, initial, lambda *_: combine, epilogue, *geometry)


def _slide(
    task: Task,
    image: Pointer,
    run: Run,
    initial: float,
    for_tap: Callable[[Value, Span], Combine],
    epilogue: EpilogueStore,
    spacing: Value,
    step: Value,
    *sliding: Any,
) -> None:
    """Fold each window of the task's runs, with the function that `for_tap` gives for each tap.

    A run's pixels lie `spacing` apart, and the pixels that it reads `step` apart.
    """
    window, table, pitch = Sliding(*sliding), task.scratch, table_height(run.reach)
    (*outer, width), lanes, covered = window.outputs, cpu().lanes, run.length * spacing
    results = local_array(FLOAT, run.length * lanes)
    counts = *outer, (width + covered - 1) // covered, smaller(spacing, width)
    indices = [Variable(index) for index in unravel(task.rows.start, counts)]
    with loop(*task.rows):
        *place, left = [*(x.get() for x in indices[:-2]), indices[-2] * covered + indices[-1]]
        write_addresses(table, pitch, image, window, [*place, left], run.reach, step)
        first = place[0]
        for index, size in zip([*place[1:], left], window.outputs[1:], strict=True):
            first = first * size + index
        count = Variable(run.length)
        with when(left + covered > width):
            count.set(smaller(run.length, (larger(width - left, 0) + spacing - 1) // spacing))
        for span in spans(*task.columns):
            totals = [Variable(constant(initial)) for _ in range(run.length)]
            with loop(window.taps) as line:
                combines = [for_tap(line * run.width + tap, span) for tap in range(run.width)]
                for offset in range(run.reach):
                    pixel = Pointer.at(table[line * pitch + offset], image.dtype)
                    x = pixel[span].to(FLOAT)
                    for at, total in enumerate(totals):
                        if 0 <= (tap := offset - at * run.stride) < run.width:
                            total.set(combines[tap](total.get(), x))
            for at, total in enumerate(totals):
                results[Span(at * lanes)] = total
            epilogue.store_rows(
                first, count.get(), span, lambda at: results[Span(at * lanes)], run.length, spacing
            )
        increment(indices, counts)


def magnitude_power(x: Value, *, exponent: float) -> Value:
    return _power(abs(x), exponent)


def response_normalized(
    x: Value, energy: Value, *, scale: float, bias: float, beta: float
) -> Value:
    """Finish LRN, given the sum of the squares of the neighbouring channels."""
    return x / _power(bias + scale * energy, beta)


def _power(x: Value, exponent: float) -> Value:
    if exponent in (0.5, 1, 2, 3, 4):
        return formulas.power(x, x, exponent=exponent)
    if exponent == 0.75:  # LRN's default.
        return x.apply("sqrt") * x.apply("sqrt").apply("sqrt")
    return maths.exp(maths.log(x) * exponent) if exponent else constant(1, x.dtype)
