"""The rules that move transposes about, and that do away with them."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from graphrun.ir import Node
from graphrun.ir.builder import OPSET, Builder, Var
from graphrun.ir.sizes import surely_equal
from graphrun.passes.optimize.common import constant_target, int64s
from graphrun.passes.optimize.redundancy import merge_transposes, perm_of
from graphrun.passes.transposes.axes import QUANTIZING, Axes, restricted
from graphrun.passes.transposes.layouts import decodes, identity, inverse
from graphrun.passes.transposes.regions import Plan
from graphrun.rewrite import Match, Op, changed, only_if, rule
from graphrun.rewrite.basic import drop_identity, merge_equal_nodes


@rule(Op(where=lambda node: node.outputs))
def transpose_region(b: Builder, m: Match, plan: Plan) -> list[Var] | None:
    """Run a node of the plan on transposed inputs, and transpose its outputs back."""
    node = m.root
    if node.outputs[0] not in plan:
        return None
    use, perm = plan.pop(node.outputs[0])
    inputs = dict(enumerate(node.inputs))
    for at, axes in use.inputs.items():
        is_short = use.broadcasts and len(axes) < use.rank
        make = _lined_up if is_short else _transposed
        order = perm if is_short else restricted(perm, axes)
        inputs[at] = m.once((inputs[at], order), partial(make, b, m, inputs[at], order))
    attributes: dict[str, Any] = dict(node.attributes)
    for key, value in use.settings(perm).items():
        if isinstance(key, str):
            attributes[key] = tuple(value.tolist()) if value.ndim else int(value)
        else:
            # Slice wants its axes in the type of its starts.
            dtype = m.scope.dtype(inputs.get(key) or inputs[1]) if node.op == "Slice" else None
            inputs[key] = b.Constant(value=value.astype(dtype or np.int64), name="axes").name
    listed = tuple(inputs.get(at, "") for at in range(max(inputs) + 1))
    outputs, kept = node.outputs, restricted(perm, use.output)
    if kept != identity(len(kept)):
        outputs = tuple(b.fresh_name(f"{name}/transposed") for name in outputs)
    b.add(replace(node, inputs=listed, outputs=outputs, attributes=attributes))
    for twin, name in zip(outputs, node.outputs, strict=True):
        if twin != name:
            b.add(Node("Transpose", (twin,), (name,), {"perm": inverse(kept)}))
    return list(map(b.var, node.outputs))


def _transposed(b: Builder, m: Match, name: str, perm: Axes) -> str:
    if perm == identity(len(perm)):
        return name
    outputs = (b.fresh_name(f"{name}/transposed"),)
    return b.add(Node("Transpose", (name,), outputs, {"perm": perm})).name


def _lined_up(b: Builder, m: Match, name: str, perm: Axes) -> str:
    """An operand that has only the last axes, transposed so that it broadcasts with the others."""
    if m.is_constant(_stored_weight(m, name)[0]):
        return _transposed_weight(b, m, name, perm).name
    axes = identity(len(perm))[len(perm) - len(m.shape(name)) :]
    added = int64s(b, "axes", [at for at, axis in enumerate(perm) if axis not in axes])
    inputs = _transposed(b, m, name, restricted(perm, axes)), added.name
    return b.add(Node("Unsqueeze", inputs, (b.fresh_name(f"{name}/transposed"),))).name


def _stored_weight(m: Match, name: str) -> tuple[str, Node | None]:
    """The constant that a weight is made of, and the node that decodes it, if it is compressed."""
    node = m.producer(name)
    if node and decodes(node) and all(map(m.is_constant, node.reads)):
        return node.inputs[0], node
    return name, None


def _transposed_weight(b: Builder, m: Match, name: str, perm: Axes) -> Var:
    """The weight, with axes of size 1 in front up to the rank of `perm`, transposed."""
    stored, decoder = _stored_weight(m, name)
    value = m.constant(stored)
    added = len(perm) - value.ndim
    moved = _constant(b, f"{stored}/transposed", value[(None,) * added + (...,)].transpose(perm))
    if decoder is None:
        return moved
    axis = decoder.attributes.get("axis")
    if decoder.op != "Cast" and m.constant(decoder.inputs[1]).size > 1:
        axis = perm.index(decoder.attributes.get("axis", 1) % value.ndim + added)
    outputs = (b.fresh_name(f"{name}/transposed"),)
    decoder = changed(decoder, moved, *decoder.inputs[1:], axis=axis)
    return b.add(replace(decoder, outputs=outputs, name=""))


@rule(Op("Transpose", "x"))
def transpose_weight(b: Builder, m: Match) -> Var | None:
    """Fold a Transpose into a weight. A compressed one is transposed as it is stored."""
    if not m.is_constant(_stored_weight(m, m.x.name)[0]):
        return None
    perm = perm_of(m, m.root)
    only_if(len(perm) == len(m.shape(m.x)), "its perm is not valid")
    return _transposed_weight(b, m, m.x.name, perm)


@rule(Op("Shape", Op("Transpose", "x", name="transpose")))
def measure_before_transpose(b: Builder, m: Match) -> Var:
    setting = m.root.attributes.get
    chosen = perm_of(m, m["transpose"])[setting("start") : setting("end")]
    return b.Gather(b.Shape(m.x), int64s(b, "axes", chosen))


@rule(Op("Transpose", "x"))
def transpose_as_reshape(b: Builder, m: Match) -> Node | None:
    """Replace a Transpose that only moves axes of size 1, and so no data, with a Reshape."""
    perm, shape = perm_of(m, m.root), m.shape(m.x)
    only_if(len(perm) == len(shape), "its perm is not valid")
    long = [axis for axis in perm if not surely_equal(shape[axis], 1)]
    if long != sorted(long):
        return None
    target = int64s(b, "shape", constant_target(shape, tuple(shape[axis] for axis in perm)))
    return replace(changed(m.root, m.x, target, perm=None), op="Reshape", opset=OPSET)


def _flattened(quantizers: int) -> Op:
    pattern = Op("Flatten Reshape", Op("Transpose", "x"))
    for _ in range(quantizers):
        pattern = Op(" ".join(QUANTIZING), pattern)
    return pattern


@rule(Op("Gemm MatMul", [_flattened(count) for count in range(7)], "w"), absorbs=True)
def reorder_dense_weights(b: Builder, m: Match) -> Node:
    """Drop a Transpose before Flatten and a dense layer, by reordering that layer's weights."""
    transpose, flatten, *quantizers, dense = m.nodes
    perm, sizes = perm_of(m, transpose), m.shape(m.x)[1:]
    only_if(perm[0] == 0 and all(type(n) is int and n for n in sizes), "its features are not fixed")
    features, flat = math.prod(sizes), m.shape(flatten.outputs[0])
    only_if(len(flat) == 2 and flat[1] == features, "it does not flatten each sample")
    only_if(all(m.constant(q.inputs[1]).size == 1 for q in quantizers), "features have own scales")
    axis, (stored, decoder) = int(bool(dense.attributes.get("transB"))), _stored_weight(m, m.w.name)
    weight = m.constant(stored)
    fits = weight.ndim == 2 and weight.shape[axis] == features
    only_if(fits and not dense.attributes.get("transA"), "it is not a dense layer")
    if decoder and decoder.op != "Cast" and m.constant(decoder.inputs[1]).size != 1:
        only_if(decoder.attributes.get("axis", 1) % 2 != axis, "features have own scales")
    only_if(not decoder or m.is_read_once(m.w), "its weights are shared")

    def reordered(node: Node, *inputs: Var | str) -> Var:
        outputs = (b.fresh_name(f"{node.outputs[0]}/reordered"),)
        return b.add(replace(changed(node, *inputs), outputs=outputs))

    x = reordered(Node("Flatten", (), flatten.outputs, name=flatten.name), m.x)
    for quantizer in quantizers:
        x = reordered(quantizer, x, *quantizer.inputs[1:])
    order = np.arange(features).reshape(1, *sizes).transpose(perm).ravel()
    w = _constant(b, stored, np.take(weight, np.argsort(order), axis))
    w = reordered(decoder, w, *decoder.inputs[1:]) if decoder else w
    return changed(dense, x, w, *dense.inputs[2:])


def _constant(b: Builder, stem: str, value: Any) -> Var:
    return b.add(Node("Constant", (), (b.fresh_name(stem),), {"value": value}))


CANCEL = (
    merge_transposes,
    transpose_weight,
    measure_before_transpose,
    drop_identity,
    merge_equal_nodes,
)
RESHAPE = (transpose_as_reshape, reorder_dense_weights)
