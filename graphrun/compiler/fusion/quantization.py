"""Moves QuantizeLinear and DequantizeLinear, so that what passes between kernels is uint8."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from graphrun.ir import Graph, Node
from graphrun.ir.builder import Builder, Var
from graphrun.passes.upgrade import is_upgraded
from graphrun.rewrite import Match, Op, Rule, changed, only_if, rule

_Op = partial(Op, where=is_upgraded)
# These only move or pick elements, so they work as well on values that are all 128 more.
_MOVERS = "Flatten Identity MaxPool Reshape Slice Split Squeeze Transpose Unsqueeze"


def _is_per_tensor(m: Match, node: Node) -> bool:
    """Whether a node that quantizes or dequantizes has one positive float32 scale, for bytes."""
    if len(node.inputs) < 3 or not all(map(m.is_constant, node.inputs[1:])):
        return False
    scale, zero = map(m.constant, node.inputs[1:])
    is_plain = scale.shape == zero.shape == () and not node.attributes.keys() - {"axis", "saturate"}
    is_for_bytes = scale.dtype == np.float32 and zero.dtype in (np.int8, np.uint8)
    return is_plain and is_for_bytes and 0 < scale.item() < np.inf


@rule(_Op("MaxPool Split", _Op("DequantizeLinear", name="dequantize")))
def dequantize_later(b: Builder, m: Match) -> list[Var] | None:
    """Pool or split the bytes, and dequantize the results."""
    dequantize, node = m["dequantize"], m.root
    if not _is_per_tensor(m, dequantize) or (node.op == "MaxPool" and len(node.outputs) > 1):
        return None
    # A window that holds only padding gives the dtype's lowest value.
    pads, kernel = (node.attributes.get(name, ()) for name in ("pads", "kernel_shape"))
    is_dilated = max(node.attributes.get("dilations") or (1,)) > 1
    is_overpadded = max(pads, default=0) >= min(kernel, default=1)
    only_if(not (is_dilated or is_overpadded), "a window may be empty")
    inputs = dequantize.inputs[0], *node.inputs[1:]
    names = tuple(b.fresh_name(f"{name}/quantized") for name in node.outputs)
    b.add(replace(node, inputs=inputs, outputs=names, name=node.label))
    return [_copy(b, dequantize, name) for name in names]


@rule(_Op("QuantizeLinear", _Op("Concat", name="concat")))
def quantize_earlier(b: Builder, m: Match) -> Node | None:
    """Quantize each part of a Concat, in the kernel that makes it."""
    concat = m["concat"]
    if not (_is_per_tensor(m, m.root) and m.is_read_once(concat.outputs[0])):
        return None
    parts = tuple(_copy(b, m.root, name).name for name in concat.inputs)
    return replace(concat, inputs=parts, outputs=m.root.outputs, name=concat.label)


@rule(_Op("Transpose", _Op("DequantizeLinear", "weights", "scale", name="dequantize")))
def transpose_before_dequantizing(b: Builder, m: Match) -> Node | None:
    """Transpose a quantized matrix of weights, so that its product can be one of integers."""
    dequantize = m["dequantize"]
    source = node.inputs[0] if (node := m.producer(m.weights, "QuantizeLinear")) else m.weights
    is_matrix = m.is_constant(source) and m.constant(source).ndim == 2
    axis = dequantize.attributes.get("axis", 1)
    is_swap = m.root.attributes.get("perm", (1, 0)) == (1, 0)
    if not (is_matrix and is_swap and -2 <= axis < 2 and m.is_read_once(dequantize.outputs[0])):
        return None
    only_if(not dequantize.attributes.get("block_size"), "it is quantized by blocks")
    inputs = b.Transpose(m.weights), *dequantize.inputs[1:]
    swapped = changed(dequantize, *inputs, axis=(axis + 1) % 2)
    return replace(swapped, outputs=m.root.outputs, name=dequantize.label)


def _copy(b: Builder, node: Node, source: str) -> Var:
    """Add a copy of a node that reads another first input."""
    outputs = (b.fresh_name(node.outputs[0]),)
    return b.add(replace(node, inputs=(source, *node.inputs[1:]), outputs=outputs, name=node.label))


RULES = (dequantize_later, quantize_earlier, transpose_before_dequantizing)


def unsigned_activations(graph: Graph) -> Rule:
    """Return a rule that turns int8 into uint8 from a QuantizeLinear to its DequantizeLinear nodes.

    A product's kernel takes unsigned activations, and would otherwise convert them in a pass.
    """
    planned = set[Node]()
    for node in graph.nodes:
        is_activation = node.full_op == "QuantizeLinear" and node.inputs[0] not in graph.constants
        if is_activation and _has_int8_zero(node, graph):
            ends = list(_last_readers(node.outputs[0], graph))
            if all(end and _has_int8_zero(end, graph) for end in ends):
                planned.update(filter(None, ends), [node])

    def raise_zero_point(b: Builder, m: Match) -> Node:
        zero = m.constant(m.root.inputs[2]).view(np.uint8) ^ np.uint8(128)
        # Equal ones share a name, by which a round trip is recognised.
        name = m.once((zero.shape, zero.tobytes()), lambda: b.constant(zero).name)
        return changed(m.root, *m.root.inputs[:2], name)

    return rule(Op(where=planned.__contains__))(raise_zero_point)


def _has_int8_zero(node: Node, graph: Graph) -> bool:
    zero = graph.constants.get((*node.inputs, "")[2])
    is_int8 = isinstance(zero, np.ndarray) and zero.dtype == np.int8
    return is_int8 and not node.attributes.get("output_dtype")


def _last_readers(name: str, graph: Graph) -> Iterator[Node | None]:
    """Yield the DequantizeLinear nodes that a value is moved to, and None for any other use."""
    pending = [name]
    while pending:
        if (name := pending.pop()) in graph.outputs:
            yield None
        for node in graph.consumers.get(name, ()):
            is_data = node.inputs[:1] == (name,) and name not in node.inputs[1:]
            if is_data and node.full_op in _MOVERS.split():
                pending += filter(None, node.outputs[: None if node.op == "Split" else 1])
            else:
                yield node if is_data and node.full_op == "DequantizeLinear" else None
