"""Nodes that do nothing, and pairs that one node can stand for."""

from dataclasses import replace

import numpy as np

from graphrun.ir import Node
from graphrun.ir.dtypes import DType, code_of_dtype
from graphrun.passes.optimize.optimizer import Optimizer, Replacement, Rule
from graphrun.passes.optimize.sizes import VIEWS

# The operand that changes nothing, and the places where it may stand.
_NEUTRAL = {
    "Add": (0, (0, 1)),
    "And": (True, (0, 1)),
    "Div": (1, (1,)),
    "Mul": (1, (0, 1)),
    "Or": (False, (0, 1)),
    "Pow": (1, (1,)),
    "Sub": (0, (1,)),
}
_REDUCTIONS = tuple(f"Reduce{name}" for name in ("L2", "Max", "Mean", "Min", "Prod", "Sum"))
# Or a long chain of Concats would take quadratic time.
_MOST_PARTS = 64


def _if_unchanged(o: Optimizer, node: Node, source: str, other: str = "") -> str | None:
    """`source`, if the node's output has its shape. Broadcasting with `other` may change that."""
    shape = o.shape(source)
    is_same = shape is not None and shape == o.shape(node.outputs[0])
    return source if is_same or (other and o.shape(other) == ()) else None


def _copy(o: Optimizer, node: Node) -> Replacement:
    is_training = node.op == "Dropout" and o.ints(node, 2) not in ([], [False])
    return None if is_training else node.inputs[0]


def _whole_slice(o: Optimizer, node: Node) -> Replacement:
    steps = o.ints(node, 4)
    return (
        _if_unchanged(o, node, node.inputs[0])
        if steps is not None and min(steps, default=1) > 0
        else None
    )


def _no_padding(o: Optimizer, node: Node) -> Replacement:
    pads = o.ints(node, 1, "pads")
    return node.inputs[0] if pads and not any(pads) else None


def _neutral_operand(o: Optimizer, node: Node) -> Replacement:
    neutral, places = _NEUTRAL[node.op]
    for at in places:
        value = o.constant(node.inputs[at])
        if value is not None and np.all(value == neutral):
            return _if_unchanged(o, node, node.inputs[1 - at], node.inputs[at])
    return None


def _where(o: Optimizer, node: Node) -> Replacement:
    condition, yes, no = node.inputs
    if (negation := o.producer(condition, "Not")) and o.is_read_once(condition):
        return replace(node, inputs=(negation.inputs[0], no, yes))
    value = o.constant(condition)
    if value is not None and value.size and value.all() == value.any():
        return _if_unchanged(o, node, yes if value.all() else no)
    return None


def _concat(o: Optimizer, node: Node) -> Replacement:
    """Empty parts go, and a part that is a Concat on the same axis gives its own parts."""
    rank = len(o.shape(node.outputs[0]) or ())
    if len(node.inputs) == 1 or not rank:
        return node.inputs[0] if len(node.inputs) == 1 else None
    axis = node.attributes["axis"] % rank
    parts: list[str] = []
    for name in node.inputs:
        inner = o.producer(name, "Concat") if o.is_read_once(name) else None
        if inner and inner.attributes["axis"] % rank == axis and len(inner.inputs) < _MOST_PARTS:
            parts += inner.inputs
        elif (o.shape(name) or ())[axis : axis + 1] != (0,):
            parts.append(name)
    return replace(node, inputs=tuple(parts)) if parts and tuple(parts) != node.inputs else None


def _cast(o: Optimizer, node: Node) -> Replacement:
    source, target = o.dtype(node.inputs[0]), o.dtype(node.outputs[0])
    if source is None or target is None:
        return None
    if source == target:
        return node.inputs[0]
    if node.op == "CastLike":
        attributes = {**node.attributes, "to": code_of_dtype(target)}
        return replace(node, op="Cast", inputs=node.inputs[:1], attributes=attributes)
    before = o.producer(node.inputs[0], "Cast")
    if before and _loses_nothing(o.dtype(before.inputs[0]), source, target):
        return replace(node, inputs=before.inputs)
    return None


def _loses_nothing(first: DType | None, between: DType, last: DType) -> bool:
    """Whether going by way of `between` gives what a direct Cast does."""
    if first is None or not all(
        x.isbuiltin == 1 and x.kind in "biuf" for x in (first, between, last)
    ):
        return False
    if first.kind in "iu" and between.kind == "f":  # Integers wrap around, and floats do not.
        return first.itemsize < between.itemsize and last.kind in "bf"
    return bool(np.can_cast(first, between))


def _transpose(o: Optimizer, node: Node) -> Replacement:
    def order(node: Node) -> tuple[int, ...]:
        return node.attributes.get("perm") or tuple(range(len(o.shape(node.inputs[0]) or ())))[::-1]

    perm, before = order(node), o.producer(node.inputs[0], "Transpose")
    if perm and perm == tuple(range(len(perm))):
        return node.inputs[0]
    if perm and before and sorted(first := order(before)) == sorted(perm) == list(range(len(perm))):
        return replace(
            node, inputs=before.inputs, attributes={"perm": tuple(first[at] for at in perm)}
        )
    return None


def _slices(o: Optimizer, node: Node) -> Replacement:
    """Two along different axes."""
    before, rank = o.producer(node.inputs[0], "Slice"), len(o.shape(node.inputs[0]) or ())
    if not (
        before and rank and o.is_read_once(node.inputs[0]) and min(node.opset, before.opset) >= 10
    ):
        return None
    columns: list[list[int]] = [[], [], [], []]
    for part in (before, node):
        starts, ends, axes, steps = (o.ints(part, at) for at in range(1, 5))
        if starts is None or ends is None or axes is None or steps is None:
            return None
        given = (
            starts,
            ends,
            [at % rank for at in axes or range(len(starts))],
            steps or [1] * len(starts),
        )
        for column, values in zip(columns, given, strict=True):
            column += values
    if len(set(columns[2])) < len(columns[2]):
        return None
    names = (f"{node.label}/{what}" for what in ("starts", "ends", "axes", "steps"))
    bounds = map(o.add_ints, names, columns)
    return replace(node, inputs=(before.inputs[0], *bounds))


def _unsqueeze(o: Optimizer, node: Node) -> Replacement:
    """After another, or after a reduction that dropped these very axes."""
    before, rank = (
        o.producer(node.inputs[0], "Unsqueeze", *_REDUCTIONS),
        len(o.shape(node.outputs[0]) or ()),
    )
    if not (
        before
        and rank
        and (own := o.ints(node, 1, "axes"))
        and (first := o.ints(before, 1, "axes"))
    ):
        return None
    added = {axis % rank for axis in own}
    if before.op != "Unsqueeze":
        is_undone = not before.attributes.get("keepdims", 1) and added == {
            at % rank for at in first
        }
        if (
            is_undone
            and len(o.shape(before.inputs[0]) or ()) == rank
            and o.is_read_once(node.inputs[0])
        ):
            return replace(before, attributes={**before.attributes, "keepdims": 1})
        return None
    others = [axis for axis in range(rank) if axis not in added]
    if not all(-len(others) <= axis < len(others) for axis in first):
        return None
    axes = sorted(added | {others[axis] for axis in first})
    if len(node.inputs) == 1:
        return replace(node, inputs=before.inputs[:1], attributes={"axes": tuple(axes)})
    return replace(node, inputs=(before.inputs[0], o.add_ints(f"{node.label}/axes", axes)))


def _twice(o: Optimizer, node: Node) -> Replacement:
    before = o.producer(node.inputs[0], node.op)
    return before and (before.inputs[0] if node.op in ("Neg", "Not") else node.inputs[0])


RULES = (
    Rule(("Dropout", "Identity"), _copy),
    Rule(
        ("Expand", "Split", "Tile", *VIEWS), lambda o, node: _if_unchanged(o, node, node.inputs[0])
    ),
    Rule(("Slice",), _whole_slice),
    Rule(("Slice",), _slices),
    Rule(("Unsqueeze",), _unsqueeze),
    Rule(("Pad",), _no_padding),
    Rule(tuple(_NEUTRAL), _neutral_operand),
    Rule(("Where",), _where),
    Rule(("Concat",), _concat),
    Rule(("Cast", "CastLike"), _cast),
    Rule(("Transpose",), _transpose),
    Rule(("Abs", "Neg", "Not", "Relu"), _twice),
)
