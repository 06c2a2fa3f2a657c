"""Ops that run subgraphs."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError, require
from graphrun.ir import Graph, Tensor, TensorType, Value, describe
from graphrun.limits import COUNTED_BYTES, check_deadline, hold, reserve
from graphrun.ops.binding import Body
from graphrun.ops.common import filled, normal_axis, scalar, zero_of
from graphrun.ops.plugins import is_built_in
from graphrun.ops.registry import find_op, op
from graphrun.ops.sequence import ListPrefix
from graphrun.ops.slicing import check_sequence_lengths

_iterations: ContextVar[tuple[int, ...]] = ContextVar("iterations", default=())


def current_iterations() -> tuple[int, ...]:
    """The iteration number of each enclosing loop, from the outermost."""
    return _iterations.get()


def in_iterations(iterations: Sequence[int], function: Callable[..., Any], *inputs: Value) -> Any:
    """Call `function` as if within further loops, which are in these iterations."""
    token = _iterations.set((*_iterations.get(), *iterations))
    try:
        return function(*inputs)
    finally:
        _iterations.reset(token)


def _run_iteration(body: Body, number: int, *inputs: Value) -> list[Value]:
    check_deadline()
    return in_iterations([number], body, *inputs)


class _Stack:
    """Gathers one scan output. It copies each row, so that no larger tensor is kept alive."""

    def __init__(self, body: Body, position: int) -> None:
        self._body, self._position = body, position
        self._name = body.graph.outputs[position]
        self._rows: Tensor | None = None
        self._count = 0

    def append(self, row: Value) -> None:
        if not isinstance(row, np.ndarray):
            raise GraphrunError(f"its scan output {self._name!r} must be a tensor")
        rows = np.empty((0, *row.shape), row.dtype) if self._rows is None else self._rows
        if (row.dtype, row.shape) != (rows.dtype, rows.shape[1:]):
            raise GraphrunError(
                f"its scan output {self._name!r} changes from {describe(rows[0, ...])} to "
                f"{describe(row)}"
            )
        if self._count == len(rows):
            grown = filled((len(rows) * 3 // 2 + 1, *row.shape), zero_of(row.dtype))
            hold(grown, grown.nbytes)
            grown[: self._count] = rows
            self._rows = rows = grown
        rows[self._count, ...] = row
        self._count += 1

    def tensor(self, trial_inputs: Callable[[], Sequence[Value]]) -> Tensor:
        """The stacked rows. With none, the type is as declared, or else from a trial iteration."""
        if self._rows is not None:
            return self._rows[: self._count]
        declared = self._body.graph.types.get(self._name)
        known = declared if isinstance(declared, TensorType) else TensorType(None)
        is_vague = known.dtype is None or known.shape is None
        if is_vague and (row := self._trial(trial_inputs())) is not None:
            return np.empty((0, *row.shape), row.dtype)
        require(known.dtype is not None, f"it runs no iteration, so {self._name!r} needs a type")
        dims = [dim if isinstance(dim, int) else 0 for dim in known.shape or ()]
        return np.empty((0, *dims), known.dtype)

    def _trial(self, inputs: Sequence[Value]) -> Tensor | None:
        if any(node.op == "Loop" for node in self._body.graph.all_nodes()):
            return None  # It might never end.
        try:
            return self._body(*inputs)[self._position]
        except GraphrunError:
            return None


def _stacks(body: Body, carried: int, output_count: int, leading: int = 0) -> list[_Stack]:
    """A stack for each scan output of a body that first gives `leading` and carried values."""
    count = len(body.graph.outputs)
    require(count >= leading + carried, f"its body must give at least {leading + carried} outputs")
    _check_outputs(count - leading, output_count)
    return [_Stack(body, position) for position in range(leading + carried, count)]


def _check_outputs(given: int, output_count: int) -> None:
    if given < output_count:
        raise GraphrunError(f"it has {output_count} outputs, but its subgraph supplies {given}")


def _push(stacks: Sequence[_Stack], values: Sequence[Value]) -> Sequence[Value]:
    """Put an iteration's last outputs on the stacks, and give the others, which are carried."""
    carried = len(values) - len(stacks)
    for stack, row in zip(stacks, values[carried:], strict=True):
        stack.append(row)
    return values[:carried]


@op("If")
def branch(
    condition: Tensor, *, then_branch: Body, else_branch: Body, output_count: int
) -> tuple[Value, ...]:
    count = len(then_branch.graph.outputs)
    require(count == len(else_branch.graph.outputs), "its branches must give as many outputs")
    _check_outputs(count, output_count)
    return tuple(then_branch() if scalar("cond", condition) else else_branch())


@op("Loop")
def loop(
    trip_count: Tensor | None,
    condition: Tensor | None,
    *initial: Value,
    body: Body,
    output_count: int,
) -> tuple[Value, ...]:
    """The body's condition counts even with no condition as an input.

    The standard's text ignores it then, but onnxscript writes `for ... break` in this way.
    """
    most = np.inf if trip_count is None else scalar("trip count", trip_count)
    stacks = _stacks(body, len(initial), output_count, leading=1)
    going = np.array(True) if condition is None else condition
    counter_shape, condition_shape = counter_shapes(body.graph)
    # The outermost loop that carries a list turns it into a prefix, and back.
    is_outermost = ListPrefix not in map(type, initial)
    state: Sequence[Value] = initial
    if list in map(type, initial) and _is_private(body):
        state = [ListPrefix(x.copy()) if isinstance(x, list) else x for x in initial]

    def inputs(number: int) -> tuple[Value, ...]:
        flag = going.reshape(condition_shape) if condition_shape else going
        return np.full(counter_shape, number, np.int64), flag, *state

    number = 0
    while number < most and _is_true(going):
        going, *values = _run_iteration(body, number, *inputs(number))
        state = _push(stacks, values)
        number += 1
    if is_outermost:
        state = [list(x) if isinstance(x, ListPrefix) else x for x in state]
    return (*state, *(stack.tensor(lambda: inputs(0)) for stack in stacks))


def _is_private(body: Body) -> bool:
    """Whether only our own ops see a body's values, and no visitor or plugin."""
    definitions = map(find_op, body.graph.all_nodes())
    return not body.is_watched and all(x is not None and is_built_in(x) for x in definitions)


def counter_shapes(body: Graph) -> list[tuple[int, ...]]:
    """The shapes of a Loop's counter and condition: scalars, unless its body declares vectors."""
    declared = (getattr(body.types.get(name), "shape", None) for name in (*body.inputs, "", "")[:2])
    return [(1,) if len(shape or ()) == 1 else () for shape in declared]


def computes_condition(body: Graph) -> bool:
    """Whether a Loop's body does more with its condition than hand it on."""
    source = body.outputs[0] if body.outputs else ""
    while (copy := body.producers.get(source)) and copy.op == "Identity":
        source = copy.inputs[0]
    return source not in body.inputs[1:2]


def _is_true(condition: Value) -> bool:
    is_bool = isinstance(condition, np.ndarray) and condition.dtype == bool
    require(is_bool, "its body's first output, the condition, must be a bool")
    return scalar("condition", condition)


@op("Scan", since=9)
def scan(
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    output_count: int,
    scan_input_axes: Sequence[int] | None = None,
    scan_input_directions: Sequence[int] | None = None,
    scan_output_axes: Sequence[int] | None = None,
    scan_output_directions: Sequence[int] | None = None,
) -> tuple[Tensor, ...]:
    state, scanned = _state_and_scanned(inputs, num_scan_inputs)
    sources = [
        np.moveaxis(x, normal_axis(axis, x.ndim), 0)[::step]
        for x, axis, step in _layouts(scanned, scan_input_axes, scan_input_directions, "input")
    ]
    require(len(set(map(len, sources))) == 1, "its scan inputs must have the same length")
    stacks = _stacks(body, len(state), output_count)
    for number in range(len(sources[0])):
        state = _push(
            stacks, _run_iteration(body, number, *state, *(x[number, ...] for x in sources))
        )

    def trial_inputs() -> list[Tensor]:
        return [*state, *(filled(x.shape[1:], zero_of(x.dtype)) for x in sources)]

    stacked = [stack.tensor(trial_inputs) for stack in stacks]
    return *state, *(
        np.moveaxis(y[::step], 0, normal_axis(axis, y.ndim))
        for y, axis, step in _layouts(stacked, scan_output_axes, scan_output_directions, "output")
    )


def _state_and_scanned(
    inputs: Sequence[Tensor], count: int
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    require(0 < count <= len(inputs), f"its num_scan_inputs must be from 1 to {len(inputs)}")
    return inputs[:-count], inputs[-count:]


def _layouts(
    tensors: Sequence[Tensor],
    axes: Sequence[int] | None,
    directions: Sequence[int] | None,
    role: str,
) -> list[tuple[Tensor, int, int]]:
    """Each scanned tensor with its axis, and the step of 1 or -1 along it."""
    axes, directions = axes or [0] * len(tensors), directions or [0] * len(tensors)
    matching = len(axes) == len(directions) == len(tensors)
    require(matching, f"it needs one axis and one direction for each scan {role}")
    require(set(directions) <= {0, 1}, "each direction must be 0 or 1")
    return list(zip(tensors, axes, [-1 if back else 1 for back in directions], strict=True))


@op("Scan", since=8)
def scan_in_batches(
    lengths: Tensor | None,
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    directions: Sequence[int] | None,
    output_count: int,
) -> tuple[Tensor, ...]:
    """In opset 8, axis 0 is a batch of separate scans. Short ones are padded with zeros."""
    state, scanned = _state_and_scanned(inputs, num_scan_inputs)
    shapes = {x.shape[:2] for x in scanned}
    require(len(shapes) == 1 and scanned[0].ndim >= 2, "its scan inputs must share two axes")
    batch, longest = shapes.pop()
    require(batch and all(x.shape[:1] == (batch,) for x in state), "its inputs need one batch size")
    if lengths is not None:
        check_sequence_lengths(lengths, batch, longest)

    def scan_sample(at: int) -> tuple[Tensor, ...]:
        check_deadline()
        length = longest if lengths is None else lengths[at]
        return scan(
            *(x[at, ...] for x in state),
            *(x[at, :length] for x in scanned),
            body=body,
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
            output_count=output_count,
        )

    outputs = list(zip(*map(scan_sample, range(batch)), strict=True))
    finals, series = outputs[: len(state)], outputs[len(state) :]
    return *map(np.stack, finals), *(_padded_batch(samples, longest) for samples in series)


def _padded_batch(samples: Sequence[Tensor], length: int) -> Tensor:
    fullest = max(samples, key=len)
    batch = filled((len(samples), length, *fullest.shape[1:]), zero_of(fullest.dtype))
    for target, sample in zip(batch, samples, strict=True):
        if len(sample):
            target[: len(sample)] = sample
    return batch


@op("SequenceMap", since=17)
def sequence_map(sequence: list[Tensor], *others: Value, body: Body) -> tuple[list[Tensor], ...]:
    """A tensor among the other inputs goes whole to every iteration."""
    lengths = {len(x) for x in (sequence, *others) if isinstance(x, Sequence)}
    require(len(lengths) == 1, "its sequences must have the same length")
    results: tuple[list[Tensor], ...] = tuple([] for _ in body.graph.outputs)
    held = 0
    for number, item in enumerate(sequence):
        rest = (x[number] if isinstance(x, Sequence) else x for x in others)
        for result, value in zip(results, _run_iteration(body, number, item, *rest), strict=True):
            require(isinstance(value, np.ndarray), "its body must give tensors")
            result.append(value)
            held += value.nbytes if value.nbytes < COUNTED_BYTES else 0  # Or it counts already.
        reserve([held])
    return results
