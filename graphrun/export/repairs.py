"""Nodes that run here and in onnxruntime, rewritten so that ONNX's checker and others agree."""

from dataclasses import replace

import numpy as np

from graphrun.inference import Scope
from graphrun.ir import Graph, Node, TensorType
from graphrun.ir.builder import Builder
from graphrun.ops.common import ints
from graphrun.ops.control_flow import computes_condition, counter_shapes
from graphrun.ops.registry import Trait, has_trait
from graphrun.passes.decompose import decompose
from graphrun.passes.opsets.adapters import first_input, input_at
from graphrun.rewrite import Match, Op, Replacement, changed, rewrite, rule


def repaired(graph: Graph) -> Graph:
    """Apply the repairs. Gives `graph` itself if it needs none."""
    return rewrite(graph, RULES, keep_values=True, scope=Scope())


@rule(Op("Squeeze"), Op(where=lambda node: has_trait(node, Trait.REDUCES)))
def list_each_axis_once(b: Builder, m: Match) -> Node | None:
    """Remove repeated axes, and drop Squeeze's empty list, which it takes as none."""
    node = m.root
    x, given = first_input(b, node), input_at(b, node, 1)
    listed = node.attributes.get("axes") if given is None else given.constant
    if listed is None:
        return None
    axes = ints(listed)
    rank = x.rank if min(axes, default=0) < 0 <= max(axes) else None
    plain = list({axis % rank if rank else axis: axis for axis in axes}.values())
    if plain == axes and (axes or node.op != "Squeeze"):
        return None
    if given is None:
        return changed(node, axes=tuple(plain) or None)
    return changed(node, x, b.constant(plain)) if plain else changed(node, x)


@rule(Op("Split"))
def state_split_count(b: Builder, m: Match) -> Node | None:
    node = m.root
    is_stated = node.opset < 18 or any(node.inputs[1:]) or "num_outputs" in node.attributes
    return None if is_stated else changed(node, num_outputs=len(node.outputs))


@rule(Op("Loop"))
def state_loop_condition(b: Builder, m: Match) -> Node | None:
    """Give a Loop a condition input, and declare its body's first two inputs. By the standard's
    text, a body can stop only a Loop that has a condition input. And onnxruntime needs the shapes
    of the counter and the condition declared."""
    node, body = m.root, m.root.attributes["body"]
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


@rule(Op("MeanVarianceNormalization", "x"))
def state_normalization(b: Builder, m: Match) -> Replacement | None:
    """State MeanVarianceNormalization's axes, or decompose it. The checker types this op by its
    function body, whose constants are float32, and fails on its default axes."""
    if m.x.dtype is not None and m.x.dtype != np.float32:
        return decompose(b, m.root)
    return None if "axes" in m.root.attributes else changed(m.root, axes=(0, 2, 3))


RULES = (list_each_axis_once, state_split_count, state_loop_condition, state_normalization)
