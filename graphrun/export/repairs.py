"""Nodes that run here and in onnxruntime, rewritten so that ONNX's checker and others agree."""

from dataclasses import replace

import numpy as np

from graphrun.ir import Graph, Node, TensorType
from graphrun.ir.builder import Builder
from graphrun.ops.common import ints
from graphrun.ops.control_flow import computes_condition, counter_shapes
from graphrun.ops.registry import Trait, has_trait
from graphrun.passes.decompose import decompose
from graphrun.passes.expand import Replacement, Rule, expanded
from graphrun.passes.opsets.adapters import changed, first_input, input_at


def repaired(graph: Graph) -> Graph:
    """`graph` itself, if it needs no repair."""
    repairs = []

    def rule(b: Builder, node: Node) -> Replacement | None:
        if (result := _REPAIRS.get(node.full_op, _with_plain_axes)(b, node)) is not None:
            repairs.append(node)
        return result

    result = expanded(graph, _may_need_repair, rule)
    return result if repairs else graph


def _may_need_repair(node: Node) -> bool:
    return node.full_op in _REPAIRS or has_trait(node, Trait.REDUCES)


def _with_plain_axes(b: Builder, node: Node) -> Node | None:
    """Each axis once. Squeeze takes an empty list as none."""
    x, given = first_input(b, node), input_at(b, node, 1)
    listed = node.attributes.get("axes") if given is None else given.constant
    if listed is None:
        return None
    axes = ints(listed)
    plain = list({axis % x.rank if x.rank else axis: axis for axis in axes}.values())
    if plain == axes and (axes or node.op != "Squeeze"):
        return None
    if given is None:
        return changed(node, axes=tuple(plain) or None)
    return changed(node, x, b.constant(plain)) if plain else changed(node, x)


def _with_stated_count(b: Builder, node: Node) -> Node | None:
    is_stated = node.opset < 18 or any(node.inputs[1:]) or "num_outputs" in node.attributes
    return None if is_stated else changed(node, num_outputs=len(node.outputs))


def _with_stated_condition(b: Builder, node: Node) -> Node | None:
    """By the standard's text, a body can stop only a Loop that has a condition input. And
    onnxruntime needs the shapes of the counter and the condition declared."""
    body = node.attributes["body"]
    shapes = counter_shapes(body)
    undeclared = {
        name: TensorType(np.dtype(dtype), shape)
        for name, dtype, shape in zip(body.inputs, (np.int64, bool), shapes, strict=False)
        if getattr(body.types.get(name), "shape", None) is None
    }
    if not undeclared and (any(node.inputs[1:2]) or not computes_condition(body)):
        return None
    trips, going = input_at(b, node, 0), input_at(b, node, 1)
    if going is None:
        going = b.constant(np.ones(shapes[1], bool))
    elif body.inputs[1] in undeclared and going.rank != 0:
        going = b.Reshape(going, [])
    body = replace(body, types={**body.types, **undeclared})
    return changed(node, trips, going, *map(b.var, node.inputs[2:]), body=body)


def _spelt_out_unless_float32(b: Builder, node: Node) -> Replacement | None:
    """The checker types this op by its function body, whose constants are float32."""
    dtype = first_input(b, node).dtype
    is_plain = dtype is None or dtype == np.float32
    return None if is_plain else decompose(b, node)


_REPAIRS: dict[str, Rule] = {
    "Loop": _with_stated_condition,
    "MeanVarianceNormalization": _spelt_out_unless_float32,
    "Split": _with_stated_count,
    "Squeeze": _with_plain_axes,
}
