"""The types of nodes that have subgraphs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from graphrun.ir import Dim, Graph, Node, SequenceType, TensorType, Type
from graphrun.ops.control_flow import counter_shapes
from graphrun.passes.inference.facts import either, shapeless

Types: TypeAlias = list[Type | None]
# Gives a subgraph with its types, from those of its inputs.
TypeBody: TypeAlias = Callable[[Graph, Sequence[Type | None]], Graph]

# A body is typed up to three times, which nesting multiplies. Deeper ones are typed once.
_DEEPEST_RETRY = 4


def infer(node: Node, inputs: Types, typed: TypeBody, depth: int) -> tuple[Node, Types]:
    """The node with typed subgraphs, and the types of its outputs."""
    subgraphs = node.subgraphs
    if node.full_op == "If" and len(subgraphs) == 2:
        node = node.map_subgraphs(lambda branch: typed(branch, ()))
        return node, list(map(either, *map(_outputs, node.subgraphs.values())))
    rule = _RULES.get(node.full_op)
    if rule is None or "body" not in subgraphs or (node.op == "Scan" and node.opset < 9):
        return node.map_subgraphs(lambda body: typed(body, ())), []
    body, outputs = rule(node, inputs, lambda types: typed(subgraphs["body"], types), depth)
    return replace(node, attributes={**node.attributes, "body": body}), outputs


def _outputs(graph: Graph) -> Types:
    return [graph.types.get(name) for name in graph.outputs]


def _settled(
    run: Callable[[Types], Graph], carried: Types, first_output: int, depth: int
) -> tuple[Graph, Types]:
    """The body, and types that hold for the carried values in every iteration."""
    for _ in range(2 if depth <= _DEEPEST_RETRY else 0):
        body = run(carried)
        widened = list(map(either, carried, _outputs(body)[first_output:]))
        if widened == carried:
            return body, carried
        carried = widened
    carried = list(map(shapeless, carried))
    return run(carried), carried


def _loop(
    node: Node, inputs: Types, typed: Callable[[Types], Graph], depth: int
) -> tuple[Graph, Types]:
    shapes = counter_shapes(node.subgraphs["body"])
    counter, condition = map(TensorType, (np.dtype(np.int64), np.dtype(bool)), shapes)
    body, carried = _settled(lambda now: typed([counter, condition, *now]), inputs[2:], 1, depth)
    return body, carried + [_stacked(x, 0, None) for x in _outputs(body)[1 + len(carried) :]]


def _scan(
    node: Node, inputs: Types, typed: Callable[[Types], Graph], depth: int
) -> tuple[Graph, Types]:
    scanned = node.attributes.get("num_scan_inputs")
    states = len(inputs) - scanned if isinstance(scanned, int) else 0
    split = [_unstacked(x, _axis(node, "input", at)) for at, x in enumerate(inputs[states:])]
    slices, length = [kind for kind, _ in split], split[0][1] if split else None
    body, carried = _settled(lambda now: typed(now + slices), inputs[:states], 0, depth)
    stacked = enumerate(_outputs(body)[states:])
    return body, carried + [_stacked(x, _axis(node, "output", at), length) for at, x in stacked]


def _sequence_map(
    node: Node, inputs: Types, typed: Callable[[Types], Graph], depth: int
) -> tuple[Graph, Types]:
    body = typed([kind.element if isinstance(kind, SequenceType) else kind for kind in inputs])
    return body, [SequenceType(kind) for kind in _outputs(body)]


_RULES = {"Loop": _loop, "Scan": _scan, "SequenceMap": _sequence_map}


def _axis(node: Node, side: str, at: int) -> int:
    axes = node.attributes.get(f"scan_{side}_axes")
    return int(axes[at]) if isinstance(axes, tuple) and at < len(axes) else 0


def _stacked(kind: Type | None, axis: int, length: Dim) -> Type | None:
    if not isinstance(kind, TensorType) or kind.shape is None:
        return kind
    axis %= len(kind.shape) + 1
    return replace(kind, shape=(*kind.shape[:axis], length, *kind.shape[axis:]))


def _unstacked(kind: Type | None, axis: int) -> tuple[Type | None, Dim]:
    if not isinstance(kind, TensorType) or not kind.shape:
        return shapeless(kind), None
    axis %= len(kind.shape)
    return replace(kind, shape=kind.shape[:axis] + kind.shape[axis + 1 :]), kind.shape[axis]
