"""Windows that keep channels apart: depthwise convolution, and pooling.

These take a run of RUN output pixels at a time, side by side, since their windows overlap: each
input pixel is loaded once for all of them. So the task's rows count runs. The window that they are
given has one tap for each of `Run.offsets`, on each line of the real window.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from graphrun.kernels import formulas, maths
from graphrun.kernels.elementwise import EpilogueStore
from graphrun.kernels.formulas import Formula
from graphrun.kernels.language import (
    FLOAT,
    Span,
    Value,
    Variable,
    constant,
    cpu,
    fma,
    local_array,
    loop,
    smaller,
    spans,
)
from graphrun.kernels.reductions import Combine
from graphrun.kernels.task import Task
from graphrun.kernels.windows import Sliding, TapTable

RUN = 8
# With wider lines, the weights would not stay in registers.
WIDEST_LINE = 7


class Run(NamedTuple):
    """The shape of a window's line: `width` adjacent taps, which move by `stride` within a run."""

    width: int
    stride: int

    @property
    def offsets(self) -> list[int]:
        """The input pixels that a run reads on one line."""
        return sorted({at * self.stride + tap for at in range(RUN) for tap in range(self.width)})


def depthwise_conv(task: Task, width: Value, *sliding: Any, run: Run, formula: Formula) -> None:
    """Convolve each channel with its own weights.

    Matrices: the output, the formula's other inputs, the image, and weights by tap.
    """
    *stored, image, weights = task.matrices

    def for_tap(tap: Value, span: Span) -> Combine:
        weight = weights[tap, span]
        return lambda total, x: fma(x, weight, total)

    window = Sliding(*sliding)
    table = TapTable(task, image.pointer, window, FLOAT)
    _slide(task, table, window, width, run, 0.0, for_tap, EpilogueStore(stored, formula))


def pool(
    task: Task,
    width: Value,
    *sliding: Any,
    run: Run,
    combine: Combine,
    initial: float,
    formula: Formula,
) -> None:
    """Reduce each window. Matrices: the output, the formula's other inputs, the image."""
    *stored, image = task.matrices
    window = Sliding(*sliding)
    table = TapTable(task, image.pointer, window, FLOAT)
    _slide(
        task, table, window, width, run, initial, lambda *_: combine, EpilogueStore(stored, formula)
    )


def _slide(
    task: Task,
    table: TapTable,
    window: Sliding,
    width: Value,
    run: Run,
    initial: float,
    for_tap: Callable[[Value, Span], Combine],
    epilogue: EpilogueStore,
) -> None:
    """Fold each window of the task's runs, with the function that `for_tap` gives for each tap."""
    lanes, offsets, runs_across = cpu().lanes, run.offsets, window.outputs[-1]
    results = local_array(FLOAT, RUN * lanes)
    with loop(*task.rows) as number:
        left = number % runs_across * RUN
        first = number // runs_across * width + left
        for span in spans(*task.columns):
            totals = [Variable(constant(initial)) for _ in range(RUN)]
            with loop(window.taps // len(offsets)) as line:
                combines = [for_tap(line * run.width + tap, span) for tap in range(run.width)]
                for place, offset in enumerate(offsets):
                    x = table(line * len(offsets) + place, number - task.rows.start)[span]
                    for at, total in enumerate(totals):
                        if 0 <= (tap := offset - at * run.stride) < run.width:
                            total.set(combines[tap](total.get(), x))
            for at, total in enumerate(totals):
                results[Span(at * lanes)] = total
            store = epilogue.for_columns(span)
            with loop(smaller(RUN, width - left)) as pixel:
                store(first + pixel, results[Span(pixel * lanes)])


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
