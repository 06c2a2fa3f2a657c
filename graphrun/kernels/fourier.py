"""The fast Fourier transform, of any length, in the dtype of its tables.

A task transforms up to one vector's worth of signals, which lie interleaved in scratch space. Each
of Stockham's passes then runs along whole vectors, and so do all but the first few for a single
long signal. A real signal of even length is transformed as a complex one of half that. A length
with a large prime factor becomes a convolution of a suitable length, by Bluestein's method.

No multiply-add is fused, so the rounding is the same on every CPU.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from graphrun.kernels import maths
from graphrun.kernels.language import (
    DOUBLE,
    INT,
    Number,
    Pointer,
    Span,
    Value,
    Variable,
    cases,
    constant,
    cpu,
    loop,
    loop_while,
    smaller,
    spans,
    vector,
    when,
    where,
)
from graphrun.kernels.task import Matrix, Task
from graphrun.kernels.windows import Count

# In the order in which they are taken. Bluestein's lengths need all of them.
RADICES = 4, 2, 3, 5, 7
# The tables that `fourier_tables` makes, each of real parts and then imaginary ones.
TABLES = _ROOTS, _TURNS, _CHIRP, _FILTER = range(4)


class Transform(NamedTuple):
    """Which transform a kernel is for. Only one that `may_convolve` takes any length."""

    is_real: bool
    is_inverse: bool
    may_convolve: bool


class _Complex(NamedTuple):
    real: Value
    imag: Value

    def plus(self, other: _Complex) -> _Complex:
        return _Complex(self.real + other.real, self.imag + other.imag)

    def minus(self, other: _Complex) -> _Complex:
        return _Complex(self.real - other.real, self.imag - other.imag)

    def times(self, other: _Complex) -> _Complex:
        (a, b), (c, d) = self, other
        return _Complex(a * c - b * d, a * d + b * c)

    def scaled(self, factor: Number) -> _Complex:
        return _Complex(self.real * factor, self.imag * factor)

    def conjugate(self) -> _Complex:
        return _Complex(self.real, -self.imag)

    def turned(self) -> _Complex:
        """Multiply by -i."""
        return _Complex(self.imag, -self.real)


class _Numbers:
    """Complex numbers in memory. The imaginary parts lie `pitch` after the real ones."""

    def __init__(self, start: Pointer, pitch: Value) -> None:
        self.start, self.pitch = start, pitch

    def __add__(self, offset: Number) -> _Numbers:
        return _Numbers(self.start + offset, self.pitch)

    def __getitem__(self, index: Number | Span) -> _Complex:
        return _Complex(self.start[index], (self.start + self.pitch)[index])

    def __setitem__(self, index: Number | Span, number: _Complex) -> None:
        self.start[index], (self.start + self.pitch)[index] = number


class _Plan:
    """A transform of `length` is a complex one of `points`, done by FFTs of `size`."""

    def __init__(self, length: Value, tables: Pointer, pitch: Value, kind: Transform) -> None:
        self.dtype, self.length, self._tables = tables.dtype, length, _Numbers(tables, pitch)
        self.halved = 1 - (length & 1) if kind.is_real else 0 * length
        self.size = self.points = length >> self.halved
        if kind.may_convolve:
            rest, unit, least = Variable(self.points), Variable(1), 2 * self.points - 1
            for radix in RADICES:
                with loop_while(lambda radix=radix: (rest % radix).equals(0)):  # type: ignore[misc]
                    rest.set(rest // radix)
            with loop_while(lambda: 7 * unit < least):
                unit += unit
            self.size = where(rest > 1, (least + unit - 1) // unit * unit, self.points)
        self.convolves = self.size > self.points

    def table(self, number: Number) -> _Numbers:
        return self._tables + 2 * self._tables.pitch * number


class _Signals:
    """`width` interleaved signals in scratch space, and as much room for a pass to write to."""

    def __init__(self, task: Task, plan: _Plan, width: Value) -> None:
        self._size, self.width, self._scratch = plan.size, width, task.scratch.to(plan.dtype)
        self._pitch = plane_size(plan.size * width)
        self._start = Variable(0)
        with loop(0, 2 * self._pitch, cpu().lanes) as at:
            self._scratch[Span(at)] = constant(0, plan.dtype)

    def row(self, position: Number) -> _Numbers:
        """Return where the signals' values at a position are."""
        return _Numbers(self._scratch + (self._start + self.width * position), self._pitch)

    def multiply(self, table: _Numbers, count: Value, *, conjugated: bool) -> None:
        """Multiply the first `count` positions, or their conjugates, by a table."""
        for span in spans(self.width):
            with loop(count) as at:
                value = self.row(at)[span]
                self.row(at)[span] = (value.conjugate() if conjugated else value).times(table[at])

    def transform(self, roots: _Numbers) -> None:
        """Replace each signal by its spectrum."""
        rest, done = Variable(self._size), Variable(1)
        with loop_while(lambda: rest > 1):
            source = self.row(0)
            self._start.set(2 * self._pitch - self._start)
            target, run, chosen = self.row(0), done * self.width, 0 * rest
            for radix in reversed(RADICES):
                chosen = where((rest % radix).equals(0), radix, chosen)
            for radix in cases(chosen, RADICES):
                rest.set(rest // radix)
                with loop(rest) as group:
                    twiddles = [roots[at * group * done] for at in range(1, radix)]
                    inputs = [source + (group + at * rest) * run for at in range(radix)]
                    outputs = [target + (group * radix + at) * run for at in range(radix)]
                    for span in spans(run):
                        outputs[0][span], *others = _butterfly([each[span] for each in inputs])
                        for output, value, twiddle in zip(
                            outputs[1:], others, twiddles, strict=True
                        ):
                            output[span] = value.times(twiddle)
                done.set(done * radix)


def plane_size(count: Count) -> Count:
    """Round a number of floats up so that planes which follow each other spread over the cache."""
    return (count + 511) // 512 * 512 + 80


def _butterfly(x: Sequence[_Complex]) -> list[_Complex]:
    """Return the DFT of 2, 4 or an odd number of values."""
    radix = len(x)
    if radix == 2:
        return [x[0].plus(x[1]), x[0].minus(x[1])]
    if radix == 4:
        (a, b), (c, d) = _butterfly(x[::2]), _butterfly(x[1::2])
        return [a.plus(c), b.plus(d.turned()), a.minus(c), b.minus(d.turned())]
    pairs = [_butterfly((x[at], x[-at])) for at in range(1, radix // 2 + 1)]
    y = [x[0]] * radix
    for bin_at, (own, _) in enumerate(pairs, 1):
        even, odd = x[0], pairs[0][1].scaled(math.sin(math.tau * bin_at / radix))
        for at, (total, difference) in enumerate(pairs, 1):
            angle = math.tau * (bin_at * at % radix) / radix
            even = even.plus(total.scaled(math.cos(angle)))
            odd = odd.plus(difference.scaled(math.sin(angle))) if at > 1 else odd
        y[0], y[bin_at], y[-bin_at] = (
            y[0].plus(own),
            even.plus(odd.turned()),
            even.minus(odd.turned()),
        )
    return y


def fourier_tables(task: Task, length: Value, *, kind: Transform) -> None:
    """Make the tables for transforms of one length, in the rows of the matrix."""
    (out,), lanes = task.matrices, cpu().lanes
    plan = _Plan(length, out.pointer, out.row_stride, kind)
    with loop(_FILTER) as number:
        is_roots, is_chirp = number.equals(_ROOTS), number.equals(_CHIRP)
        period = where(is_roots, plan.size, where(is_chirp, 2 * plan.points, length))
        others = where(is_chirp, plan.points * plan.convolves.to(INT), length * plan.halved)
        with loop(0, where(is_roots, plan.size, others), lanes) as first:
            steps = Variable(vector(Span(first).indices()))
            with when(is_chirp):
                steps.set(steps * steps % period)
            angle = steps.to(DOUBLE) / period.to(DOUBLE) * -math.tau
            parts = (function(angle).to(plan.dtype) for function in (maths.cos, maths.sin))
            plan.table(number)[Span(first)] = _Complex(*parts)
    if not kind.may_convolve:
        return
    with when(plan.convolves):
        signal = _Signals(task, plan, constant(1, INT, 1))
        with loop(plan.points) as at:
            value = plan.table(_CHIRP)[at].scaled(1 / plan.size.to(plan.dtype))
            signal.row(at)[0] = signal.row(where(at > 0, plan.size - at, 0))[0] = value
        signal.transform(plan.table(_ROOTS))
        for span in spans(plan.size):
            plan.table(_FILTER)[span] = signal.row(0)[span]


def fourier_transform(
    task: Task,
    length: Value,
    samples: Value,
    tables: Pointer,
    pitch: Value,
    *window: Pointer,
    kind: Transform,
    outputs: int,
    tilt: tuple[float, int] | None,
) -> None:
    """Transform each column, whose `samples` are cut off or filled up with zeros to `length`.

    Matrices: so many `outputs`, and then the input, each as real parts and any imaginary ones. If
    only real parts are asked for, the input is one side of a symmetric spectrum. `tilt` has the
    angle for `_with_phase`, and the longest transform that gets it.
    """
    plan = _Plan(length, tables, pitch, kind)
    signals = _Signals(task, plan, task.columns.size)
    for span in spans(*task.columns):
        _load(signals, plan, task.matrices[outputs:], span, samples, window, kind, outputs == 1)
    if kind.may_convolve:
        with when(plan.convolves):
            signals.multiply(plan.table(_CHIRP), plan.points, conjugated=False)
        with loop(1 + plan.convolves.to(INT)) as turn:
            signals.transform(plan.table(_ROOTS))
            with when(plan.convolves):
                count = where(turn > 0, plan.points, plan.size)
                signals.multiply(plan.table(_FILTER - turn), count, conjugated=True)
    else:
        signals.transform(plan.table(_ROOTS))
    for span in spans(*task.columns):
        own = Span(0, span.count)
        level = signals.row(0)[own]
        with loop(*task.rows) as at:
            value = _real_bin(signals, plan, at, own) if kind.is_real else signals.row(at)[own]
            if kind.is_inverse:
                value = value.conjugate().scaled(1 / length.to(plan.dtype))
            elif tilt:
                is_short = (length <= tilt[1]) & length.equals(samples)
                value = _with_phase(value, level, tilt[0], is_short)
            for matrix, part in zip(task.matrices[:outputs], value, strict=False):
                matrix[at, span] = part.to(matrix.pointer.dtype)


def _load(
    signals: _Signals,
    plan: _Plan,
    parts: Sequence[Matrix],
    span: Span,
    samples: Value,
    window: Sequence[Pointer],
    kind: Transform,
    is_symmetric: bool,
) -> None:
    """Copy the input to scratch space. An inverse is a forward transform of the conjugates."""
    own, length = Span(0, span.count), plan.length
    with loop(smaller(samples, length // 2 + 1 if is_symmetric else length)) as at:
        factors = [each[at].to(plan.dtype) for each in window]
        values = [math.prod(factors, start=part[at, span].to(plan.dtype)) for part in parts]
        if kind.is_real:
            row = signals.row(at >> plan.halved)
            (row.start + (at & plan.halved) * row.pitch)[own] = values[0]
        else:
            value = _Complex(*values)
            if is_symmetric:
                has_twin = (at > 0) & (2 * at < length)
                value = _Complex(value.real, where(has_twin, value.imag, 0.0))
                signals.row(where(has_twin, length - at, at))[own] = value
            signals.row(at)[own] = value.conjugate() if kind.is_inverse else value


def _real_bin(signals: _Signals, plan: _Plan, at: Value, span: Span) -> _Complex:
    """Return a bin of real signals. If those were halved, even samples stood as real parts."""
    place = where(at < plan.points, at, at - plan.points)
    value = [Variable(part) for part in signals.row(place)[span]]
    with when(plan.halved > 0):
        mirrored = signals.row(where(place > 0, plan.points - place, 0))[span].conjugate()
        even, odd = _butterfly((_Complex(*value), mirrored))
        whole = even.plus(odd.turned().times(plan.table(_TURNS)[at])).scaled(0.5)
        for variable, part in zip(value, whole, strict=True):
            variable.set(part)
    real, imag = value
    return _Complex(
        real.get(), where(at.equals(0) | (2 * at).equals(plan.length), real - real, imag)
    )


def _with_phase(value: _Complex, level: _Complex, angle: float, is_short: Value) -> _Complex:
    """Keep a short transform's bins off 0 and off the negative axis, as `ops/signal.py` does, by
    far less than float32 resolves. `level` is about the size of the first bin."""
    is_zero = value.real.equals(0) & value.imag.equals(0)
    real = where(is_zero, (abs(level.real) + abs(level.imag)) * 2.0**-60, value.real)
    tilted = real, value.imag - real * angle
    return _Complex(*(where(is_short, a, b) for a, b in zip(tilted, value, strict=True)))
