"""Windows that are walked one at a time, over only the taps that lie inside the input."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from graphrun.kernels.elementwise import EpilogueStore
from graphrun.kernels.formulas import Formula
from graphrun.kernels.language import (
    DOUBLE,
    INT,
    Number,
    Span,
    Value,
    Variable,
    choice,
    constant,
    cpu,
    larger,
    loop,
    smaller,
    spans,
    vector,
    when,
    where,
)
from graphrun.kernels.reductions import Combine
from graphrun.kernels.task import Access, Task
from graphrun.kernels.windows import dot, unravel

Values = tuple[Value, ...]


class WindowAxis(NamedTuple):
    """One axis of a window. Tap `k` of output `o` is at `o * stride + k * dilation - before`, and
    counts if that is from 0 to `size`."""

    size: Value
    outputs: Value
    kernel: Value
    stride: Value
    dilation: Value
    before: Value

    def start(self, output: Value) -> Value:
        return output * self.stride - self.before

    def inside(self, start: Value, step: Value, count: Value) -> tuple[Value, Value]:
        """Return the range of the `count` places `start + i * step` that lie inside."""
        first, stop = (Variable(larger(end - start, 0)) for end in (0, self.size))
        with when(step > 1):  # A division is slow.
            for end in (first, stop):
                end.set((end + step - 1) // step)
        return first.get(), smaller(stop, count)


def _axes(flat: Values) -> list[WindowAxis]:
    width = len(WindowAxis._fields)
    return [WindowAxis(*flat[at : at + width]) for at in range(0, len(flat), width)]


@contextmanager
def _nested(ranges: Sequence[tuple[Number, Number]]) -> Iterator[list[Value]]:
    """Emit a loop over each range, the last innermost."""
    with ExitStack() as stack:
        yield [stack.enter_context(loop(*ends)) for ends in ranges]


def count_taps(task: Task, window: Values) -> None:
    """Count each window's taps that lie inside. The columns are the last axis, and the rows the
    others. The first axis is the batch."""
    (out,), (*outer, last) = task.matrices, _axes(window)
    for span in spans(*task.columns):
        # Vectors of integers have no division.
        start, step = last.start(vector(span.indices())).to(DOUBLE), last.dilation.to(DOUBLE)
        first, stop = (((end - start) / step).apply("ceil") for end in (0, last.size.to(DOUBLE)))
        across = larger(smaller(stop, last.kernel.to(DOUBLE)) - larger(first, 0.0), 0.0)
        with loop(*task.rows) as row:
            count = across
            for first, stop in _taps_inside(outer, row)[1]:
                count *= larger(stop - first, 0).to(DOUBLE)
            out[row, span] = count.to(out.pointer.dtype)


def pool_lines(
    task: Task,
    window: Values,
    strides: Values,
    *,
    step: int,
    combine: Combine,
    initial: float,
    formula: Formula,
) -> None:
    """Reduce each window of one plane, with vectors along its last axis, whose stride is `step`.

    Matrices: the output, the formula's other inputs, and the plane. For each row, the lines that
    its windows read are first reduced to one, in scratch space.
    """
    (*stored, plane), (*outer, last) = task.matrices, _axes(window)
    epilogue, start = EpilogueStore(stored, formula), constant(initial, plane.pointer.dtype)
    left, reach = last.start(task.columns.start), (last.kernel - 1) * last.dilation + 1
    pitch, lanes = (task.columns.size * step + reach + 15) // 16 * 16, cpu().lanes
    lines = task.scratch.to(start.dtype) + -(task.rows.start * pitch)
    with loop(task.rows.start * pitch, task.rows.stop * pitch, lanes) as at:
        lines[Span(at)] = start
    first = larger(left, 0)
    stop = larger(smaller(last.start(task.columns.stop - 1) + reach, last.size), first)
    with loop(*task.rows) as row:
        starts, ranges = _taps_inside(outer, row)
        for span in spans(first, stop):
            total = Variable(start)
            with _nested(ranges) as taps:
                source = plane.pointer + dot(_places(outer, starts, taps), strides)
                total.set(combine(total.get(), source[span]))
            (lines + (row * pitch - left))[span] = total.get()
    for span in spans(*task.columns):
        store, windows = (
            epilogue.for_columns(span),
            lines + (span.start - task.columns.start) * step,
        )
        with loop(*task.rows) as row:
            total = Variable(start)
            with loop(row * pitch, row * pitch + reach, last.dilation) as tap:
                wide = (windows + tap).read(step * lanes)
                total.set(combine(total.get(), wide.pick(range(0, step * lanes, step))))
            store(row, total.get())


def _taps_inside(
    axes: Sequence[WindowAxis], row: Value
) -> tuple[list[Value], list[tuple[Value, Value]]]:
    """Return where a window starts along each axis, and which of its taps are inside."""
    pixel = unravel(row, tuple(axis.outputs for axis in axes))
    starts = [axis.start(at) for axis, at in zip(axes, pixel, strict=True)]
    return starts, [a.inside(at, a.dilation, a.kernel) for a, at in zip(axes, starts, strict=True)]


def _places(axes: Sequence[WindowAxis], starts: list[Value], taps: list[Value]) -> list[Value]:
    return [at + tap * axis.dilation for axis, at, tap in zip(axes, starts, taps, strict=True)]


def pool_pixels(
    task: Task,
    window: Values,
    strides: Values,
    numbering: Values,
    *,
    combine: Combine,
    initial: float,
) -> None:
    """Reduce each window, for any dtype. The rows are the output's pixels, the columns channels.

    Matrices: the output, perhaps the index of each maximum, and the input with rows one element
    apart. `numbering` has the step of that index along each axis, and last along the channels.
    """
    (out, *indices, x), axes = task.matrices, _axes(window)
    with loop(*task.rows) as row:
        starts, ranges = _taps_inside(axes, row)
        for span in spans(*task.columns):
            total, found = Variable(constant(initial, x.pointer.dtype)), Variable(constant(-1, INT))
            with _nested(ranges) as taps:
                place = _places(axes, starts, taps)
                value = x[dot(place, strides), span]
                if indices:
                    is_first = (found < 0) | (value > total) | (value.is_nan() & ~total.is_nan())
                    found.set(where(is_first, dot(place, numbering[:-1]), found))
                total.set(combine(total.get(), value))
            out[row, span] = total.get()
            for matrix in indices:
                channels = vector(span.indices()) * numbering[-1]
                matrix[row, span] = where(found < 0, found, found + channels)


def col2im(task: Task, window: Values, strides: Values, steps: Values) -> None:
    """Add the windows of each row to that row of the output, which is an image with `strides`.

    In the input, `steps` lead from tap to tap along each axis, and then from window to window.
    """
    (out, x), axes = task.matrices, _axes(window)
    last = axes[-1]
    with loop(*task.rows) as row, _nested([(0, axis.kernel) for axis in axes]) as taps:
        starts = [k * axis.dilation - axis.before for axis, k in zip(axes, taps, strict=True)]
        *outer, (first, stop) = (
            axis.inside(at, axis.stride, axis.outputs)
            for axis, at in zip(axes, starts, strict=True)
        )
        with when(first < stop), _nested(outer) as lines:
            pixel = [*lines, first]
            place = [at + n * a.stride for a, at, n in zip(axes, starts, pixel, strict=True)]
            target, source = (
                out.row(row) + dot(place, strides),
                x.row(row) + dot(taps + pixel, steps),
            )
            with choice(last.stride.equals(1)) as (then, otherwise):
                with then:
                    for span in spans(stop - first):
                        is_dense = x.access in (Access.DENSE, Access.PER_COLUMN)
                        target[span] += source[span] if is_dense else source.gather(span, steps[-1])
                with otherwise, loop(stop - first) as at:
                    target[at * last.stride] += source[at * steps[-1]]
