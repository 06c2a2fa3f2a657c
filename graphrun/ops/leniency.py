"""Where a node is off the standard, yet runs: its meaning is plain, and onnxruntime runs it too."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from graphrun.ir import Value
from graphrun.ir.schemas import is_standard_op, schema_of
from graphrun.ops.binding import BoundOp
from graphrun.ops.common import ints
from graphrun.ops.control_flow import computes_condition, counter_shapes
from graphrun.ops.registry import Trait, has_trait
from graphrun.ops.windows import sliding_window

LeniencyCheck = Callable[[BoundOp, Sequence[Any]], Iterator[str]]


def off_standard(op: BoundOp, inputs: Sequence[Value]) -> list[str]:
    """A sentence for each way in which a node that runs on `inputs` departs from the standard."""
    node = op.node
    if node.domain:
        return []
    if not schema_of("", node.op, node.opset):
        is_ours = op.op.function.__module__.startswith("graphrun.ops.")
        where = f"opset {node.opset}" if is_standard_op("", node.op) else "the standard"
        return [f"{node.op} is not in {where}, so other runtimes may refuse it."] * is_ours
    check = _axes if has_trait(node, Trait.REDUCES) else _CHECKS.get(node.op)
    return list(check(op, inputs)) if check else []


def _axes(op: BoundOp, inputs: Sequence[Any]) -> Iterator[str]:
    x, given = inputs[0], inputs[1] if len(inputs) > 1 else op.attributes.get("axes")
    axes = [] if given is None else ints(given)
    if len({axis % x.ndim for axis in axes}) < len(axes):
        yield f"Its axes {axes} name one axis twice, which is taken as once."
    elif op.node.op == "Squeeze" and given is not None and not axes and 1 in x.shape:
        yield "Its list of axes is empty, which is taken as none given: all axes of size 1 go."


def _concat(op: BoundOp, inputs: Sequence[Any]) -> Iterator[str]:
    axis = op.attributes["axis"]
    axis = (1 if axis is None else axis) % max(inputs[0].ndim, 1)
    if len({x.shape[:axis] + x.shape[axis + 1 :] for x in inputs}) > 1:
        yield f"An input of size 0 on axis {axis} differs on another axis too. It is skipped."


def _split(op: BoundOp, inputs: Sequence[Any]) -> Iterator[str]:
    if op.attributes.get("num_outputs", 0) is None and not any(op.node.inputs[1:]):
        yield "It has neither split nor num_outputs, so it makes equal parts."


def _pool(op: BoundOp, inputs: Sequence[Any]) -> Iterator[str]:
    names = ("strides", "dilations", "pads", "auto_pad", "ceil_mode")
    geometry = {name: op.attributes[name] for name in names if name in op.attributes}
    size, kernel = inputs[0].shape[2:], op.attributes["kernel_shape"]
    window = sliding_window(size, kernel, at_least_one=True, **geometry)
    overhangs = any(map(int.__gt__, window.reach_after, window.after)) and 0 not in size
    if overhangs and not geometry.get("ceil_mode"):
        yield "Its kernel is larger than its padded input. It makes one window, cut to the input."


def _loop(op: BoundOp, inputs: Sequence[Any]) -> Iterator[str]:
    body = op.attributes["body"]
    if counter_shapes(body)[0]:
        yield "Its body declares the counter as a vector, and is given it as one."
    if not any(op.node.inputs[1:2]) and computes_condition(body):
        yield "It has no condition input, yet stops when its body says so, as in onnxruntime."


_CHECKS: dict[str, LeniencyCheck] = {
    "AveragePool": _pool,
    "Concat": _concat,
    "Loop": _loop,
    "LpPool": _pool,
    "MaxPool": _pool,
    "Split": _split,
    "Squeeze": _axes,
}
