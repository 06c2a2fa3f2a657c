"""The types of nodes that have subgraphs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from graphrun.inference.facts import either, shapeless
from graphrun.ir import Graph, Node, SequenceType, TensorType, Type
from graphrun.ir.sizes import bounds, if_decidable
from graphrun.ops.control_flow import counter_shapes

Types: TypeAlias = list[Type | None]
# Gives the types of a body's outputs, from those of its inputs.
BodyTyper: TypeAlias = Callable[[Types], Types]

# A body is typed up to three times, which nesting multiplies. Deeper ones are typed once.
_DEEPEST_RETRY = 4


class NodeTypes(NamedTuple):
    body_inputs: Sequence[Type | None]
    outputs: Types


class _BodyCall(NamedTuple):
    node: Node
    inputs: Types
    typed: BodyTyper
    depth: int
    is_nominal: bool


def infer(
    node: Node, inputs: Types, typed: Callable[[Graph, Types], Types], depth: int, is_nominal: bool
) -> NodeTypes:
    subgraphs = node.subgraphs
    if node.full_op == "If" and len(subgraphs) == 2:
        return NodeTypes((), list(map(either, *(typed(body, []) for body in subgraphs.values()))))
    rule = _BY_OP.get(node.full_op)
    if rule is None or "body" not in subgraphs or (node.op == "Scan" and node.opset < 9):
        return NodeTypes((), [])
    return rule(_BodyCall(node, inputs, partial(typed, subgraphs["body"]), depth, is_nominal))


def _fixed_point(run: BodyTyper, carried: Types, depth: int) -> tuple[Types, Types]:
    """Types that hold for the carried values in every iteration, and those of the scan outputs."""
    for _ in range(2 if depth <= _DEEPEST_RETRY else 0):
        outputs = run(carried)
        widened = list(map(either, carried, outputs))
        with if_decidable:
            if widened == carried:
                return carried, outputs[len(carried) :]
        carried = widened
    carried = list(map(shapeless, carried))
    return carried, run(carried)[len(carried) :]


def _loop(call: _BodyCall) -> NodeTypes:
    shapes = counter_shapes(call.node.subgraphs["body"])
    control: Types = list(map(TensorType, (np.dtype(np.int64), np.dtype(bool)), shapes))
    carried, rows = _fixed_point(
        lambda now: call.typed(control + now)[1:], call.inputs[2:], call.depth
    )
    return NodeTypes(control + carried, carried + _stacks(call, rows, None))


def _scan(call: _BodyCall) -> NodeTypes:
    node, inputs = call.node, call.inputs
    scanned = node.attributes.get("num_scan_inputs")
    states = len(inputs) - scanned if isinstance(scanned, int) else 0
    split = [_unstacked(x, _axis(node, "input", at)) for at, x in enumerate(inputs[states:])]
    slices, length = [kind for kind, _ in split], split[0][1] if split else None
    carried, rows = _fixed_point(lambda now: call.typed(now + slices), inputs[:states], call.depth)
    return NodeTypes(carried + slices, carried + _stacks(call, rows, length))


def _sequence_map(call: _BodyCall) -> NodeTypes:
    items = [kind.element if isinstance(kind, SequenceType) else kind for kind in call.inputs]
    return NodeTypes(items, [SequenceType(kind) for kind in call.typed(items)])


_BY_OP = {"Loop": _loop, "Scan": _scan, "SequenceMap": _sequence_map}


def _axis(node: Node, side: str, at: int) -> int:
    axes = node.attributes.get(f"scan_{side}_axes")
    return int(axes[at]) if isinstance(axes, tuple) and at < len(axes) else 0


def _stacks(call: _BodyCall, rows: Types, length: Any) -> Types:
    """The types of the scan outputs. After no iteration, a size that is declared free is 0."""
    body, stacks = call.node.subgraphs["body"], list[Type | None]()
    has_rows = call.is_nominal or (length is not None and bounds(length)[0] > 0)
    names = body.outputs[len(body.outputs) - len(rows) :]
    for at, (name, kind) in enumerate(zip(names, rows, strict=True)):
        if isinstance(kind, TensorType) and (shape := kind.shape) is not None:
            declared = None if has_rows else getattr(body.types.get(name), "shape", None)
            if declared is not None and len(declared) == len(shape):
                pairs = zip(shape, declared, strict=True)
                shape = tuple(size if isinstance(dim, int) else None for size, dim in pairs)
            axis = _axis(call.node, "output", at) % (len(shape) + 1)
            kind = replace(kind, shape=(*shape[:axis], length, *shape[axis:]))
        stacks.append(kind)
    return stacks


def _unstacked(kind: Type | None, axis: int) -> tuple[Type | None, Any]:
    if not isinstance(kind, TensorType) or not kind.shape:
        return shapeless(kind), None
    axis %= len(kind.shape)
    return replace(kind, shape=kind.shape[:axis] + kind.shape[axis + 1 :]), kind.shape[axis]
