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


class _TimeLoop:
    """What LSTM and GRU share: the loop over time, the recurrent product and the outputs."""

    def __init__(self, task: Task, times: tuple[Value, Value, Value], tile: Tile) -> None:
        self._task, self._tile = task, tile
        self._steps, self._output_step, self._input_step = times
        self._outputs, self._inputs, self.hidden, self._lengths, self._backwards = task.matrices[:5]
        self.size = task.columns.size
        self.stride = row_floats(4 * self.size, tile)

    def scratch(self, number: int) -> Pointer:
        """Return one of the matrices in scratch space, with a row for each sample."""
        return (
            self._task.scratch.to(FLOAT)
            + (self._task.rows.size + MAX_TILE_ROWS) * self.stride * number
        )

    @contextmanager
    def times(self) -> Iterator[Value]:
        """Loop over the time steps in this task's direction. Trap on a length out of range."""
        with loop(*self._task.rows) as row:
            length = self._lengths.row(row)[0].to(INT)
            with when((length < 1) | (length > self._steps)):
                self._task.trap()
        with loop(self._steps) as step:
            yield where(self._backwards.pointer[0], self._steps - 1 - step, step)

    def multiply(
        self, target: Pointer, panels: Matrix, gates: int, left: Pointer | None = None
    ) -> None:
        """Multiply the hidden state, or else `left`, by the weights of some gates."""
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
        """Update each sample's hidden state. Past its length it stays, and the output is 0."""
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
    """Run an LSTM. The cell's matrices: its state, updated in place, and the panels of R."""
    steps, (state, panels) = _TimeLoop(task, times, tile), task.matrices[5:]
    products = steps.scratch(0)
    with steps.times() as time:

        def cell(row: Value, span: Span) -> Value:
            input_gate, output_gate, forget_gate, candidate = (
                steps.input(time, row, gate)[span] + steps.product(products, row, gate)[span]
                for gate in range(4)
            )
            memory = fma(
                sigmoid(forget_gate), state.row(row)[span], sigmoid(input_gate) * tanh(candidate)
            )
            state.row(row)[span] = memory
            return sigmoid(output_gate) * tanh(memory)

        steps.multiply(products, panels, 4)
        steps.advance(time, cell)


def gru(task: Task, times: tuple[Value, Value, Value], *, tile: Tile, reset_last: bool) -> None:
    """Run a GRU.

    The cell's matrices: the last gate's bias, and R's panels for two gates and the last.
    """
    steps, (bias, gate_panels, memory_panels) = _TimeLoop(task, times, tile), task.matrices[5:]
    gates, memories, was_reset = (steps.scratch(number) for number in range(3))
    with steps.times() as time:

        def gate(number: int, row: Value, span: Span) -> Value:
            recurrent = steps.product(gates, row, number)[span]
            return sigmoid(steps.input(time, row, number)[span] + recurrent)

        def cell(row: Value, span: Span) -> Value:
            memory = steps.product(memories, row, 0)[span] + bias.pointer[span]
            memory = gate(1, row, span) * memory if reset_last else memory
            update, candidate = gate(0, row, span), tanh(steps.input(time, row, 2)[span] + memory)
            return fma(1 - update, candidate, update * steps.hidden.row(row)[span])

        steps.multiply(gates, gate_panels, 2)
        if not reset_last:
            with loop(*task.rows) as row:
                for span in spans(steps.size):
                    kept = gate(1, row, span) * steps.hidden.row(row)[span]
                    steps.product(was_reset, row, 0)[span] = kept
        steps.multiply(memories, memory_panels, 1, None if reset_last else was_reset)
        steps.advance(time, cell)
