"""Rules for `If`, `Loop` and `Scan`, and for the steps that `schedule.py` expands them to.

A condition is a guard like any other: each way that it can go has a block of its own.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphrun.compiler.lowering.arrays import Array, Opaque, constant, empty
from graphrun.compiler.lowering.boundary import Varying
from graphrun.compiler.lowering.empty_stacks import empty_stacks
from graphrun.compiler.lowering.guards import example, is_fixed
from graphrun.compiler.lowering.launches import needs
from graphrun.compiler.lowering.rules.registry import Goto, Values, own_rule, rule
from graphrun.compiler.lowering.strides import Ints
from graphrun.errors import GraphrunError, require
from graphrun.ir import Graph, TensorType
from graphrun.ir.sizes import is_stepwise, maximum, minimum
from graphrun.ops.common import normal_axis
from graphrun.ops.control_flow import counter_shapes

# A stack with no rows has no dtype yet either.
_NO_ROWS = np.zeros(0, np.float32)
_FIRST_CAPACITY = 16


def _check_single(name: str, x: Any, kind: str) -> None:
    if x is not None:
        is_typed = isinstance(x, Array) and x.dtype.kind == kind
        require(is_typed, f"its {name} must be {'a bool' if kind == 'b' else 'an integer'}")
        if x.size != 1:
            raise GraphrunError(f"its {name} must be one value, but has shape {_sizes(x.shape)}")


@rule("If", outputs=None)
def branch(condition: Array, **_: Any) -> Goto:
    _check_single("cond", condition, "b")
    return Goto(otherwise=not condition.elements.item())


@rule("Loop", outputs=None, takes_objects=True)
def loop(
    trips: Array | None, condition: Array | None, *initial: Any, body: Graph, captured: Values
) -> Goto | tuple[Any, ...]:
    _check_single("trip count", trips, "i")
    _check_single("condition", condition, "b")
    needs(all(value is not None for value in initial), "a value that it carries is left out")
    # Only scan outputs need more than the usual way out of a loop that runs no iteration.
    if not (names := body.outputs[1 + len(initial) :]):
        return Goto()
    if (not trips or trips.elements.item() > 0) and (not condition or condition.elements.item()):
        return Goto()
    counter_shape, condition_shape = counter_shapes(body)
    going = condition or constant(True)
    inputs = [
        constant(np.zeros(counter_shape, np.int64)),
        going.reshape(condition_shape or going.shape),
        *initial,
    ]
    return *initial, *empty_stacks(body, names, inputs, captured)


@rule("Scan", outputs=None)
def scan(
    *inputs: Array,
    body: Graph,
    captured: Values,
    num_scan_inputs: int,
    scan_input_axes: Ints | None,
    scan_output_axes: Ints | None,
    **_: Any,
) -> Goto | tuple[Array, ...]:
    state, axes = inputs[:-num_scan_inputs], scan_input_axes or [0] * num_scan_inputs
    pairs = zip(inputs[-num_scan_inputs:], axes, strict=True)
    first, *others = sources = [x.moveaxis(normal_axis(axis, x.ndim), 0) for x, axis in pairs]
    needs(all(x.shape[0] == first.shape[0] for x in others), "its scan inputs differ in length")
    names = body.outputs[len(state) :]
    if not names or first.shape[0]:
        return Goto()
    slices = [empty(x.shape[1:], x.dtype) for x in sources]
    stacks = empty_stacks(body, names, [*state, *slices], captured)
    pairs = zip(stacks, scan_output_axes or [0] * len(names), strict=True)
    return *state, *(y.moveaxis(0, normal_axis(axis, y.ndim)) for y, axis in pairs)


@own_rule("Move")
def move(*values: Any) -> tuple[Any, ...]:
    return values


@own_rule("Scanned")
def scanned(*inputs: Array, layouts: Sequence[tuple[int, int]]) -> tuple[Array, ...]:
    """The number of iterations, and each input with a row for each."""
    sources = [x.moveaxis(axis, 0)[::step] for x, (axis, step) in zip(inputs, layouts, strict=True)]
    return constant(sources[0].shape[0], np.int64), *sources


@own_rule("Rows")
def rows(counter: Array, *sources: Array) -> tuple[Array, ...]:
    return tuple(_row(x, counter.elements.item()) for x in sources)


def _row(x: Array, place: int) -> Array:
    """Return `x[place]` for a place that is known to exist. Indexing would take guards for that."""
    return x.view(x.shape[1:], x.strides[1:], place * x.strides[0])


def _first_rows(x: Array, count: int) -> Array:
    return x.view((count, *x.shape[1:]), x.strides)


@own_rule("Enter")
def enter(
    condition: Array | None, *initial: Any, stacks: int, copied: Sequence[bool]
) -> tuple[Any, ...]:
    """The state of the first iteration, and the shapes that the carried values start with.

    The values that the body changes in place are `copied`.
    """
    pairs = zip(initial, copied, strict=True)
    values = [x.copy() if is_copied and isinstance(x, Array) else x for x, is_copied in pairs]
    state = constant(0, np.int64), condition or constant(True), *values
    shapes = [constant(getattr(x, "shape", ()), np.int64) for x in initial]
    return *(_carried(x, ()) for x in state), *[constant(_NO_ROWS)] * stacks, *shapes


@own_rule("While")
def test(counter: Array, trips: Array | None, going: Any, *, shapes: Sequence[Ints]) -> Goto:
    """Leave the loop, or give the next iteration's number, this one's, and the condition."""
    number = counter.elements.item()
    if trips is not None and number >= trips.elements.item():
        return Goto(otherwise=True)
    is_bool = isinstance(going, Array) and going.dtype == bool
    require(is_bool, "its body's first output, the condition, must be a bool")
    if going.size != 1:
        raise GraphrunError(f"its condition must be one value, but has shape {_sizes(going.shape)}")
    if not going.elements.item():
        return Goto(otherwise=True)
    flag = constant(True).broadcast_to(shapes[1] or (1,) * going.ndim)
    return Goto(
        outputs=(
            constant(number + 1, np.int64),
            constant(number, np.int64).reshape(shapes[0]),
            flag,
        )
    )


@own_rule("Continue")
def continue_with(counter: Array, condition: Any, *values: Any, stacks: int) -> tuple[Any, ...]:
    """The state of the next iteration. An axis whose size has changed gets a symbol."""
    count = (len(values) - stacks) // 2
    state = [_carried(counter, ()), _carried(condition or constant(True), ())]
    for x, start in zip(values[:count], values[count + stacks :], strict=True):
        first = start.elements.tolist()
        if isinstance(x, Array) and len(first) == x.ndim and not any(map(is_stepwise, x.shape)):
            axes = tuple(axis for axis, size in enumerate(x.shape) if size != first[axis])
            shape = tuple((x.shape if axis in axes else first)[axis] for axis in range(x.ndim))
            state.append(_carried(x.view(shape, x.strides), axes))
        else:
            state.append(_carried(x, tuple(range(getattr(x, "ndim", 0)))))
    for stack in values[count : count + stacks]:
        axes = tuple(
            axis
            for axis, size in enumerate(getattr(stack, "shape", ()))
            if not (axis and is_fixed(size))
        )
        state.append(_carried(stack, axes))
    return tuple(state)


def _carried(value: Array | Opaque, axes: tuple[int, ...]) -> Varying | Opaque:
    return Varying(value, axes) if isinstance(value, Array) else value


@own_rule("Append")
def append(stack: Array, row: Any, counter: Array, trips: Array | None, *, name: str) -> Array:
    """Add a row to a scan output. Only this step holds the stack, so it writes in place."""
    require(isinstance(row, Array), f"its scan output {name!r} must be a tensor")
    count, grown = counter.elements.item(), stack
    if not stack.is_constant and (
        (stack.dtype, stack.ndim) != (row.dtype, row.ndim + 1) or stack.shape[1:] != row.shape
    ):
        old, new = (TensorType(x.dtype, tuple(_sizes(x.shape))) for x in (stack[0], row))
        raise GraphrunError(f"its scan output {name!r} changes from {old} to {new}")
    if stack.is_constant or count >= stack.shape[0]:
        capacity = maximum(4 * count, _FIRST_CAPACITY if example(row.size) < 1 << 16 else 1)
        capacity = capacity if trips is None else minimum(capacity, trips.elements.item())
        grown = empty((capacity, *row.shape), row.dtype)
        if not stack.is_constant:
            _first_rows(grown, count)[...] = _first_rows(stack, count)
    _row(grown, count)[...] = row
    return grown


@own_rule("Stacked")
def stacked(stack: Array, counter: Array, *, layout: tuple[int, int]) -> Array:
    axis, step = layout
    count, stride = counter.elements.item(), stack.strides[0]
    first = 0 if step > 0 else (count - 1) * stride
    rows = stack.view((count, *stack.shape[1:]), (step * stride, *stack.strides[1:]), first)
    return rows.moveaxis(0, normal_axis(axis, stack.ndim))


def _sizes(shape: Ints) -> list[int]:
    return list(map(example, shape))
