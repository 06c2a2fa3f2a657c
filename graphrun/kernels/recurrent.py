"""LSTM and GRU. A task takes some samples in one direction through all time steps.

Matrices, with a row for each sample and a column for each hidden unit: the first step's output;
the first step's input, already multiplied by W and biased; the hidden state, updated in place;
the sample's length; whether time runs backwards. Then come those of the cell.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from graphrun.kernels.attention import row_floats
from graphrun.kernels.language import (
    FLOAT,
    INT,
    Pointer,
    Span,
    Value,
    choice,
    fma,
    loop,
    spans,
    when,
    where,
)
from graphrun.kernels.maths import sigmoid, tanh
from graphrun.kernels.task import Matrix, Task
from graphrun.kernels.tiles import MAX_TILE_ROWS, Panel, Tile, matrix_rows, multiply_into


class _Sweep:
    def __init__(self, task: Task, times: tuple[Value, Value, Value], tile: Tile) -> None:
        self._task, self._tile = task, tile
        self._steps, self._output_step, self._input_step = times
        self._outputs, self._inputs, self.hidden, self._lengths, self._backwards = task.matrices[:5]
        self.size = task.columns.size
        self.stride = row_floats(4 * self.size, tile)

    def scratch(self, number: int) -> Pointer:
        return (
            self._task.scratch.to(FLOAT)
            + (self._task.rows.size + MAX_TILE_ROWS) * self.stride * number
        )

    @contextmanager
    def times(self) -> Iterator[Value]:
        with loop(*self._task.rows) as row:
            length = self._lengths.row(row)[0].to(INT)
            with when((length < 1) | (length > self._steps)):
                self._task.trap()
        with loop(self._steps) as step:
            yield where(self._backwards.pointer[0], self._steps - 1 - step, step)

    def multiply(
        self, target: Pointer, panels: Matrix, gates: int, left: Pointer | None = None
    ) -> None:
        """The hidden state or, if given, rows in scratch space, times the weights of some gates."""
        task = self._task
        if left is None:
            rows = matrix_rows(
                self.hidden.row(task.rows.start), self.hidden.row_stride, task.rows.size
            )
        else:
            rows = matrix_rows(left, self.stride, task.rows.size)
        with loop(0, gates * self.size, self._tile.columns) as column:
            panel = Panel(panels.pointer + column * self.size, self.size)
            multiply_into(target + column, self.stride, self._tile, rows, task.rows.size, panel)

    def input(self, time: Value, row: Value, gate: int) -> Pointer:
        return self._inputs.row(row) + (time * self._input_step + gate * self.size)

    def product(self, scratch: Pointer, row: Value, gate: int) -> Pointer:
        return scratch + ((row - self._task.rows.start) * self.stride + gate * self.size)

    def advance(self, time: Value, cell: Callable[[Value, Span], Value]) -> None:
        """Set each sample's hidden state. Past its length it rests, and its output is 0."""
        with loop(*self._task.rows) as row:
            output = self._outputs.row(row) + time * self._output_step
            with choice(time < self._lengths.row(row)[0].to(INT)) as (running, ended):
                with running:
                    for span in spans(self.size):
                        output[span] = self.hidden.row(row)[span] = cell(row, span)
                with ended:
                    for span in spans(self.size):
                        output[span] = 0


def lstm(task: Task, times: tuple[Value, Value, Value], *, tile: Tile) -> None:
    """The cell's matrices: its state, updated in place, and the panels of R."""
    sweep, (state, panels) = _Sweep(task, times, tile), task.matrices[5:]
    products = sweep.scratch(0)
    with sweep.times() as time:

        def cell(row: Value, span: Span) -> Value:
            admit, emit, keep, news = (
                sweep.input(time, row, gate)[span] + sweep.product(products, row, gate)[span]
                for gate in range(4)
            )
            memory = fma(sigmoid(keep), state.row(row)[span], sigmoid(admit) * tanh(news))
            state.row(row)[span] = memory
            return sigmoid(emit) * tanh(memory)

        sweep.multiply(products, panels, 4)
        sweep.advance(time, cell)


def gru(task: Task, times: tuple[Value, Value, Value], *, tile: Tile, reset_last: bool) -> None:
    """The cell's matrices: the last gate's bias, and R's panels for two gates and the last."""
    sweep, (bias, gate_panels, memory_panels) = _Sweep(task, times, tile), task.matrices[5:]
    gates, memories, was_reset = (sweep.scratch(number) for number in range(3))
    with sweep.times() as time:

        def gate(number: int, row: Value, span: Span) -> Value:
            recurrent = sweep.product(gates, row, number)[span]
            return sigmoid(sweep.input(time, row, number)[span] + recurrent)

        def cell(row: Value, span: Span) -> Value:
            memory = sweep.product(memories, row, 0)[span] + bias.pointer[span]
            memory = gate(1, row, span) * memory if reset_last else memory
            update, news = gate(0, row, span), tanh(sweep.input(time, row, 2)[span] + memory)
            return fma(1 - update, news, update * sweep.hidden.row(row)[span])

        sweep.multiply(gates, gate_panels, 2)
        if not reset_last:
            with loop(*task.rows) as row:
                for span in spans(sweep.size):
                    kept = gate(1, row, span) * sweep.hidden.row(row)[span]
                    sweep.product(was_reset, row, 0)[span] = kept
        sweep.multiply(memories, memory_panels, 1, None if reset_last else was_reset)
        sweep.advance(time, cell)
