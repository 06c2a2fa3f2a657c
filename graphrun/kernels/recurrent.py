"""RNN, GRU and LSTM. A task takes some samples in one direction through all time steps.

Matrices, with a row for each sample and a column for each hidden unit: the first step's output;
the first step's input, already multiplied by W and biased; the sample's length; whether time runs
backwards; the states, of which the hidden state is the first. They are updated in place. Then come
the matrices of the cell.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

from graphrun.kernels import formulas, integer_formulas, maths
from graphrun.kernels.attention import row_floats
from graphrun.kernels.formulas import Formula
from graphrun.kernels.language import (
    FLOAT,
    INT,
    INT32,
    Pointer,
    Span,
    Value,
    Variable,
    choice,
    constant,
    fma,
    larger,
    loop,
    smaller,
    spans,
    when,
    where,
)
from graphrun.kernels.language.special import INT16, UINT8
from graphrun.kernels.task import Matrix, Task
from graphrun.kernels.tiles import MAX_TILE_ROWS, Panel, Tile, matrix_rows, multiply_into

# The number of steps, and how far apart their outputs and their inputs lie.
Times: TypeAlias = tuple[Value, Value, Value]
# Gives the hidden state's share of a gate, from a sample, the gate's number and some units.
_Recurrence: TypeAlias = Callable[[Value, int, Span], Value]


class Cell(NamedTuple):
    """What is compiled into a recurrent kernel. `has_lengths` says that the op was given some."""

    tile: Tile
    activations: tuple[Formula, ...]
    has_lengths: bool


class _TimeLoop:
    """What all cells share: the loop over time, the recurrent product and the outputs."""

    def __init__(self, task: Task, times: Times, cell: Cell, states: int) -> None:
        self._task, self._cell = task, cell
        self._steps, self._output_step, self._input_step = times
        self._outputs, self._inputs, self._lengths, self._backwards, *rest = task.matrices
        self.states, self.own = rest[:states], rest[states:]
        self.hidden, self.size = rest[0], task.columns.size
        self._stride = row_floats(4 * self.size, cell.tile)

    def scratch(self, number: int) -> Pointer:
        """Return one of the matrices in scratch space, with a row for each sample."""
        rows = self._task.rows.size + MAX_TILE_ROWS
        return self._task.scratch.to(FLOAT) + rows * self._stride * number

    def length(self, row: Value) -> Value:
        return larger(0, smaller(self._lengths.row(row)[0].to(INT), self._steps))

    @contextmanager
    def steps(self) -> Iterator[Value]:
        """Loop over the steps. A sample that goes backwards starts from its own last input."""
        if self._cell.has_lengths:
            with loop(*self._task.rows) as row:
                self._check_length(row)
        with loop(self._steps) as step:
            yield step

    def _check_length(self, row: Value) -> None:
        given = self._lengths.row(row)[0].to(INT)
        with when(given.differs(self.length(row))):
            cause = "its sequence_lens holds {}, outside the range [0, {})"
            self._task.trap(cause, given, self._steps + 1)
        with when(given.equals(0)):  # A sample of no steps has no last output.
            for span in spans(self.size):
                for state in self.states:
                    state.row(row)[span] = 0

    def multiply(
        self, target: Pointer, panels: Matrix, gates: int, left: Pointer | None = None
    ) -> None:
        """Multiply the hidden state, or else the scratch matrix `left`, by some gates' weights."""
        (first, _), count, tile = self._task.rows, self._task.rows.size, self._cell.tile
        if left is None:
            rows = matrix_rows(self.hidden.row(first), self.hidden.row_stride, count)
        else:
            rows = matrix_rows(left, self._stride, count)
        with loop(0, gates * self.size, tile.columns) as column:
            panel = Panel(panels.row(column), panels.row_stride)
            multiply_into(target + column, self._stride, tile, rows, count, panel)

    def input(self, step: Value, row: Value, gate: int) -> Pointer:
        time = self._time(step, row)
        return self._inputs.row(row) + (time * self._input_step + gate * self.size)

    def _time(self, step: Value, row: Value) -> Value:
        length = self.length(row)
        return where(self._backwards.pointer[0] & (step < length), length - 1 - step, step)

    def row_of(self, scratch: Pointer, row: Value, gate: int = 0) -> Pointer:
        return scratch + ((row - self._task.rows.start) * self._stride + gate * self.size)

    def advance(self, step: Value, gates: int, update: Callable[..., Value]) -> None:
        """Set each hidden state to `update(row, span, *inputs)`, with an input for each gate.

        Past a sample's length its state stays, and its output is 0.
        """
        with loop(*self._task.rows) as row:
            output = self._outputs.row(row) + self._time(step, row) * self._output_step
            inputs = [self.input(step, row, gate) for gate in range(gates)]
            with choice(step < self.length(row)) as (running, ended):
                with running:
                    for span in spans(self.size):
                        hidden = update(row, span, *(each[span] for each in inputs))
                        output[span] = self.hidden.row(row)[span] = hidden
                with ended:
                    for span in spans(self.size):
                        output[span] = 0


def rnn(task: Task, times: Times, *, cell: Cell) -> None:
    """Run a plain RNN. The cell's matrix is the panels of R."""
    layer, (activation,) = _TimeLoop(task, times, cell, 1), cell.activations
    products = layer.scratch(0)
    with layer.steps() as step:
        layer.multiply(products, layer.own[0], 1)
        layer.advance(
            step, 1, lambda row, span, x: activation(x + layer.row_of(products, row)[span])
        )


def gru(task: Task, times: Times, *, cell: Cell, reset_last: bool) -> None:
    """Run a GRU.

    The cell's matrices: the last gate's bias, and R's panels for two gates and the last.
    """
    layer, (gate, squash) = _TimeLoop(task, times, cell, 1), cell.activations
    bias, gate_panels, memory_panels = layer.own
    gates, memories, was_reset = (layer.scratch(number) for number in range(3))

    def update(row: Value, span: Span, keep: Value, reset: Value, candidate: Value) -> Value:
        memory = layer.row_of(memories, row)[span] + bias.pointer[span]
        if reset_last:
            memory *= gate(reset + layer.row_of(gates, row, 1)[span])
        keep = gate(keep + layer.row_of(gates, row)[span])
        return fma(1 - keep, squash(candidate + memory), keep * layer.hidden.row(row)[span])

    with layer.steps() as step:
        layer.multiply(gates, gate_panels, 2)
        if not reset_last:
            with loop(*task.rows) as row:
                x = layer.input(step, row, 1)
                for span in spans(layer.size):
                    reset = gate(x[span] + layer.row_of(gates, row, 1)[span])
                    layer.row_of(was_reset, row)[span] = reset * layer.hidden.row(row)[span]
        layer.multiply(memories, memory_panels, 1, None if reset_last else was_reset)
        layer.advance(step, 3, update)


def lstm(task: Task, times: Times, *, cell: Cell, input_forget: bool) -> None:
    """Run an LSTM. The cell's matrices: the panels of R, and the peepholes if there are any."""
    layer = _TimeLoop(task, times, cell, 2)
    products, (panels, *peepholes) = layer.scratch(0), layer.own

    def recurrence(row: Value, gate: int, span: Span) -> Value:
        return layer.row_of(products, row, gate)[span]

    with layer.steps() as step:
        layer.multiply(products, panels, 4)
        layer.advance(step, 4, _lstm_update(layer, cell, recurrence, peepholes, input_forget))


def quantized_lstm(task: Task, times: Times, *, cell: Cell, input_forget: bool) -> None:
    """Run an LSTM with int8 weights. At each step, all hidden states are quantized together.

    The cell's matrices: the panels of R, and the sum, zero point and scale of each of its columns.
    """
    layer = _TimeLoop(task, times, cell, 2)
    products, left_sums = (layer.scratch(number).to(INT32) for number in range(2))
    left, (panels, *by_column) = (
        layer.scratch(2).to(INT16 if cell.tile.in_pairs else UINT8),
        layer.own,
    )
    with layer.steps() as step:
        scale, zero = _quantize_hidden(task, layer, step, left, left_sums)
        layer.multiply(products, panels, 4, left)

        def recurrence(row: Value, gate: int, span: Span) -> Value:
            sums, zeros, scales = ((x.pointer + gate * layer.size)[span] for x in by_column)
            total, left_sum = (
                layer.row_of(products, row, gate)[span],
                layer.row_of(left_sums, row)[0],
            )
            total = formulas.correct_for_zero_point(total, zero, sums)
            total = integer_formulas.correct_for_weight_zero_point(total, zeros, left_sum)
            return formulas.scale_sums(total, scale, scales)

        layer.advance(step, 4, _lstm_update(layer, cell, recurrence, (), input_forget))


def _quantize_hidden(
    task: Task, layer: _TimeLoop, step: Value, left: Pointer, sums: Pointer
) -> tuple[Value, Value]:
    """Apply DynamicQuantizeLinear to the hidden states, and return the scale and the zero point.

    Each row's sum, less its zero points, goes to `sums`. Samples that ended earlier count as zeros.
    """
    lows, highs = Variable(constant(0)), Variable(constant(0))
    with loop(*task.rows) as row, when(step <= layer.length(row)):
        for span in spans(layer.size):
            lows.set(maths.minimum(lows, layer.hidden.row(row)[span]))
            highs.set(maths.maximum(highs, layer.hidden.row(row)[span]))
    low, high = lows.fold(maths.minimum), highs.fold(maths.maximum)
    scale = formulas.dynamic_scale(low, high).spread(lows.lanes)
    zero = formulas.dynamic_zero_point(low.spread(lows.lanes), scale)
    with loop(*task.rows) as row:
        total = Variable(constant(0, INT32))
        for span in spans(layer.size):
            quantized = formulas.quantize(layer.hidden.row(row)[span], scale, zero, dtype=UINT8)
            layer.row_of(left, row)[Span(span.start)] = quantized.to(left.dtype)
            total += span.padded(quantized.to(INT32) - zero.to(INT32), 0)
        layer.row_of(sums, row)[0] = total.fold(Value.__add__)
    return scale, zero


def _lstm_update(
    layer: _TimeLoop,
    cell: Cell,
    recurrence: _Recurrence,
    peepholes: Sequence[Matrix],
    input_forget: bool,
) -> Callable[..., Value]:
    """Return an LSTM's function for `_TimeLoop.advance`."""
    (activation, admitted, emitted), state = cell.activations, layer.states[1]

    def update(row: Value, span: Span, *inputs: Value) -> Value:
        def gate(number: int, memory: Value) -> Value:
            total = inputs[number] + recurrence(row, number, span)
            for weights in peepholes:
                total = fma((weights.pointer + number * layer.size)[span], memory, total)
            return activation(total)

        before = state.row(row)[span]
        admit, candidate = gate(0, before), admitted(inputs[3] + recurrence(row, 3, span))
        memory = fma(1 - admit if input_forget else gate(2, before), before, admit * candidate)
        state.row(row)[span] = memory
        return gate(1, memory) * emitted(memory)

    return update


def activate(x: Value, *, name: str, parameters: tuple[float, ...], clip: float | None) -> Value:
    """Apply one of a recurrent op's activations, with its alpha and beta."""
    return _ACTIVATIONS[name](x if clip is None else maths.clamp(x, -clip, clip), *parameters)


_ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "Relu": formulas.relu,
    "Tanh": maths.tanh,
    "Sigmoid": maths.sigmoid,
    "Affine": lambda x, alpha, beta: x * alpha + beta,
    "LeakyRelu": lambda x, alpha: formulas.leaky_relu(x, alpha=alpha),
    "ThresholdedRelu": lambda x, alpha: where(x < alpha, 0, x),
    "ScaledTanh": lambda x, alpha, beta: maths.tanh(x * beta) * alpha,
    "HardSigmoid": lambda x, alpha, beta: formulas.hard_sigmoid(x, alpha=alpha, beta=beta),
    "Elu": lambda x, alpha: formulas.elu(x, alpha=alpha),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Softplus": maths.softplus,
}
