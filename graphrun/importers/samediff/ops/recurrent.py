"""Recurrent ops. lstmLayer is a Scan, as ONNX's LSTM clips and runs backward in other ways."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from graphrun.errors import require
from graphrun.importers import arrays, slicing
from graphrun.importers.converter import sizes
from graphrun.importers.samediff.ops.arguments import samediff_op
from graphrun.ir import TensorType
from graphrun.ir.builder import Builder, Var
from graphrun.ops.portable import zeros

# By data format: the input's time axis, and the order that gives [time, batch, features].
TIME_AXES = (0, 1, 2, 0)
_TO_TIME_FIRST = ((0, 1, 2), (1, 0, 2), (2, 0, 1), (0, 1, 2))
_FORWARD, _BACKWARD, _SUMMED, _JOINED, _STACKED = range(5)

_Activation = Callable[[Var], Var]


@dataclass(frozen=True)
class _LstmCell:
    gate: _Activation
    candidate: _Activation
    output: _Activation
    clip: float


def _activation(b: Builder, code: int, floats: Iterator[float]) -> _Activation:
    """Make the activation of that code. It takes as many of `floats` as it has settings."""
    alpha = next(floats) if code in (3, 4, 5, 6, 8) else None
    beta = next(floats) if code in (3, 6) else None
    if code == 3:
        return lambda x: x * alpha + beta
    if code == 6:
        return lambda x: b.Tanh(x * beta) * alpha
    plain = {0: "Tanh", 1: "Relu", 2: "Sigmoid", 7: "HardSigmoid", 9: "Softsign", 10: "Softplus"}
    op = (plain | {4: "LeakyRelu", 5: "ThresholdedRelu", 8: "Elu"})[code]
    return lambda x: b.emit(op, x, alpha=alpha)


@samediff_op("gru")
def gru(b: Builder, x: Var, start: Var, weight: Var, recurrence: Var, bias: Var) -> Var:
    def update_first(gates: Var) -> Var:
        reset, update, candidate = slicing.split(b, b.Transpose(gates), 0, 3)
        return b.Unsqueeze(b.Concat(update, reset, candidate, axis=0), [0])

    biases = b.Concat(update_first(bias), zeros(b, [1, b.Shape(bias)], bias.dtype), axis=1)
    operands = update_first(weight), update_first(recurrence), biases, None, b.Unsqueeze(start, [0])
    (width,) = sizes(b, recurrence, [0])
    return b.Squeeze(b.GRU(x, *operands, hidden_size=width, linear_before_reset=1), [1])


@samediff_op("lstmLayer")
def lstm(
    b: Builder, x: Var, *given: Var, ints: list[int], floats: list[float], bools: list[bool]
) -> tuple[Var, ...]:
    layout, direction, *codes = ints
    settings, optional = iter(floats[1:]), iter(given[2:])
    require(len(given) == 2 + sum(bools[:5]), "its inputs are not those that its flags announce")
    gate, candidate, output = (_activation(b, code, settings) for code in codes)
    cell = _LstmCell(gate, candidate, output, floats[0])
    bias, lengths, *rest = (next(optional) if has else None for has in bools[:5])
    operands, order = [*given[:2], bias, *rest], _TO_TIME_FIRST[layout]
    x = b.Transpose(x, perm=order)

    if direction in (_FORWARD, _BACKWARD):
        is_backward = direction == _BACKWARD
        live = _live_steps(b, x, lengths, at_end=is_backward)
        steps, *last = _run_direction(b, cell, x, operands, live, is_backward)
    else:
        live = _live_steps(b, x, lengths, at_end=False)
        halves = ([None if v is None else b.Gather(v, side) for v in operands] for side in (0, 1))
        runs = [
            _run_direction(b, cell, x, half, live, bool(side)) for side, half in enumerate(halves)
        ]
        both, *states = zip(*runs, strict=True)
        last = [arrays.pack(b, pair, 0) for pair in states]
        if direction == _STACKED:
            steps = arrays.pack(b, both, 1)
        else:
            steps = both[0] + both[1] if direction == _SUMMED else b.Concat(*both, axis=2)
    if direction != _STACKED:
        steps = b.Transpose(steps, perm=[order.index(axis) for axis in range(3)])
    return tuple(y for y, is_wanted in zip((steps, *last), bools[5:], strict=True) if is_wanted)


def _live_steps(b: Builder, x: Var, lengths: Var | None, at_end: bool) -> Var | None:
    """Make a mask [time, batch, 1] of the steps that are within their sequence's length."""
    if lengths is None:
        return None
    count = b.Gather(b.Shape(x), 0)
    times = b.Range(count - 1, -1, -1) if at_end else b.Range(0, count, 1)
    return b.Unsqueeze(times, [1, 2]) < b.Unsqueeze(slicing.int64(lengths), [1])


def _run_direction(
    b: Builder,
    cell: _LstmCell,
    x: Var,
    operands: Sequence[Var | None],
    live: Var | None,
    is_backward: bool,
) -> tuple[Var, ...]:
    """Run one direction, and give the output of each step, the last one and the last state."""
    weight, recurrence, bias, *given, peepholes = operands
    assert recurrence is not None
    blank = zeros(b, [*sizes(b, x, [1]), *sizes(b, recurrence, [0])], x.dtype)
    start = [blank if state is None else state for state in given]
    sums = x @ weight if bias is None else x @ weight + bias
    peephole = None if peepholes is None else slicing.split(b, peepholes, 0, 3)

    def step(h: Var, c: Var, summed: Var, is_live: Var | None = None) -> list[Var]:
        i, f, g, o = slicing.split(b, summed + h @ recurrence, 1, 4)
        if peephole:
            i, f = i + c * peephole[0], f + c * peephole[1]
        new_c = cell.gate(f) * c + cell.gate(i) * cell.candidate(g)
        new_c = b.Clip(new_c, -cell.clip, cell.clip) if cell.clip else new_c
        new_h = cell.gate(o + new_c * peephole[2] if peephole else o) * cell.output(new_c)
        if is_live is None:
            return [new_h, new_c, new_h]
        return [b.Where(is_live, *pair) for pair in ((new_h, h), (new_c, c), (new_h, 0))]

    scanned = [sums] if live is None else [sums, live]
    rows = (TensorType(v.dtype, v.shape and v.shape[1:]) for v in scanned)
    *last, steps = b.Scan(
        *start,
        *scanned,
        body=b.subgraph(step, *(state.type for state in start), *rows),
        num_scan_inputs=len(scanned),
        scan_input_directions=[is_backward] * len(scanned),
        scan_output_directions=[is_backward],
        outputs=3,
    )
    if live is not None:  # An empty sequence gives zeros, not its initial state.
        has_steps = b.ReduceMax(live.astype("int32"), [0], keepdims=0) > 0
        last = [b.Where(has_steps, state, 0) for state in last]
    return steps, *last
