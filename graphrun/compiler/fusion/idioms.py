"""Recognises and fuses the layers that exporters write as several nodes."""

from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial

import numpy as np
from onnx import TensorProto

from graphrun.compiler.fusion.nodes import (
    DOMAIN,
    FusionContext,
    fused_node,
    leaves,
    without_epilogue,
)
from graphrun.compiler.fusion.spectrograms import fuse_fourier_conv
from graphrun.compiler.program.weights import SMALL
from graphrun.ir import Graph, Node
from graphrun.ir.builder import Builder
from graphrun.kernels.attention import Zeroed
from graphrun.passes.upgrade import is_upgraded
from graphrun.rewrite import Match, Op, Pattern, changed, only_if, rule

# A pattern for nodes that mean what they do in the newest opset.
_Op = partial(Op, where=is_upgraded)
# The input of GroupQueryAttention that has each sample's last position.
_LAST_POSITIONS = 5
# The ops between a file's weights and the floats that a node reads, or the bytes.
_DECODE_WEIGHTS = ("Cast", "DequantizeLinear", "Transpose")
_MAKE_WEIGHTS = ("Cast", "QuantizeLinear", "Reshape", "Slice", "Split", "Transpose")


def _divided_by_root_mean_square(x: Pattern) -> list[Op]:
    square: Pattern = [_Op("Pow", x, "two"), _Op("Mul", x, x)]
    root = _Op("Sqrt", _Op("Add", _Op("ReduceMean", square), "epsilon"))
    return [_Op("Div", x, root), _Op("Mul", x, [_Op("Reciprocal", root), _Op("Div", "one", root)])]


_LAYER_NORM = _divided_by_root_mean_square(_Op("Sub", "x", _Op("ReduceMean", "x")))
_RMS_NORM = _divided_by_root_mean_square("x")


@rule(*_LAYER_NORM, *_RMS_NORM, absorbs=True)
def fuse_normalization(b: Builder, m: Match, context: FusionContext) -> Node:
    """Fuse LayerNorm or RMSNorm. The scale and the bias join later, as an epilogue."""
    wanted = {key: value for key, value in (("one", 1), ("two", 2), ("epsilon", None)) if key in m}
    numbers = {key: m.constant(getattr(m, key)) for key in wanted}
    for key, number in numbers.items():
        name = getattr(m, key).name
        only_if(number.size == 1, f"{name!r} is not one number")
        takes_integers = key == "two" and any(n.op == "Pow" and n.opset >= 12 for n in m.nodes)
        is_float = number.dtype == np.float32 or (takes_integers and number.dtype == np.int64)
        only_if(is_float, f"{name!r} is not float32")
        only_if(wanted[key] in (None, number.item()), f"{name!r} is not {wanted[key]}")
    return fused_node(
        "Normalization",
        m.nodes,
        x=m.x.name,
        axes=[_kept_axes(m, node, context) for node in m.nodes if node.op == "ReduceMean"],
        epsilon=numbers["epsilon"].item(),
        least_rank=max(number.ndim for number in numbers.values()),
    )


def _kept_axes(m: Match, mean: Node, context: FusionContext) -> list[int]:
    axes = m.operand(mean, 1)
    only_if(axes and m.constant(mean.inputs[1]).dtype == np.int64, "its mean lists no axes")
    only_if(context.bound[mean].attributes["keepdims"], "its mean drops an axis")
    return axes


@rule(_Op("Conv", _Op("Pad", "x", name="pad")), absorbs=True)
def fuse_padding(b: Builder, m: Match, context: FusionContext) -> Node:
    """Fuse Pad into Conv. The pads may depend on free sizes, so lowering adds them up."""
    only_if(context.bound[m["pad"]].attributes["mode"] == "constant", "it pads with no constant")
    only_if(context.takes_epilogue(m.root), "the Conv has no kernel")
    return fused_node("PaddedConv", m.nodes)


@rule(
    _Op(
        "Conv Gemm MatMul",
        _Op("DequantizeLinear", name="x"),
        _Op("DequantizeLinear", "weights", name="w"),
    )
)
def fuse_integer_product(b: Builder, m: Match, context: FusionContext) -> Node:
    """Fuse a product of dequantized operands into an exact integer product and a scaling."""
    x, w, product = m["x"], m["w"], m.root
    only_if(x is not w, "it multiplies a value by itself")
    source, _ = _source(m.weights.name, m.producer, _MAKE_WEIGHTS)
    only_if(m.is_constant(source), "its weights are not constant")
    only_if(m.is_read_once(w.outputs[0]), "its weights are shared")
    if not m.is_read_once(x.outputs[0]):  # The product takes in a copy of its own.
        x = replace(x, outputs=(b.fresh_name(x.outputs[0]),), name=x.label)
        product = changed(product, *x.outputs, *product.inputs[1:])
    return fused_node("IntegerProduct", (x, w, product))


@rule(Op("com.microsoft.GroupQueryAttention"))
def add_extreme_lengths(b: Builder, m: Match, context: FusionContext) -> Node:
    """Give GroupQueryAttention its shortest and longest length, computed once for all layers. If no
    sample is shorter than the cache, that can grow in place."""
    source = context.bound[m.root].node.inputs[_LAST_POSITIONS]

    def reductions() -> list[str]:
        ends = {
            op: b.fresh_name(f"{source}/{op[-3:].lower()}") for op in ("ReduceMin", "ReduceMax")
        }
        return [b.add(Node(op, (source,), (name,))).name for op, name in ends.items()]

    extremes = m.once(("extremes", source), reductions)
    node = fused_node("WithExtremes", [m.root], extremes=extremes)
    return changed(node, *node.inputs, *extremes)


def _source(
    name: str, producer: Callable[[str], Node | None], through: Container[str] = _DECODE_WEIGHTS
) -> tuple[str, set[str]]:
    """Trace a value back through the first inputs of some ops. Gives the ops met too."""
    ops = set[str]()
    while (node := producer(name)) and node.full_op in through:
        name = node.inputs[0]
        ops.add(node.op)
    return name, ops


def right_matrices(graph: Graph) -> set[str]:
    """The values that MatMul or Gemm nodes take their right matrices from."""
    products = (node for node in graph.nodes if node.full_op in ("Gemm", "MatMul"))
    return {_source(name, graph.producers.get)[0] for node in products for name in node.inputs[1:2]}


@rule(_Op("Gather", "table", "indices"))
def gather_from_packed(
    b: Builder, m: Match, context: FusionContext, matrices: set[str]
) -> Node | None:
    """Read embeddings from packed weights, if they are quantized or tied to one of `matrices`. They
    are then stored only once, and no wider than in the file."""
    source, ops = _source(m.table.name, m.producer)
    if not (m.is_constant(source) and (source in matrices or "DequantizeLinear" in ops)):
        return None
    only_if(m.constant(source).size > SMALL, "its table is small")
    only_if(context.bound[m.root].attributes["axis"] == 0, "it gathers no rows")
    return fused_node("PackedGather", [m.root], is_tied=source in matrices)


LAYERS = (
    fuse_normalization,
    fuse_fourier_conv,
    fuse_padding,
    fuse_integer_product,
    add_extreme_lengths,
)


def _with_any_epilogue(op: str, *inputs: Pattern) -> Op:
    """A pattern for `op`, with or without an epilogue. Either way the first input is the op's."""

    def fits(node: Node) -> bool:
        head = without_epilogue(node)[0]
        return head.full_op == op and is_upgraded(head)

    return Op(f"{op} {DOMAIN}.WithEpilogue", *inputs, where=fits)


_SCORES = _with_any_epilogue("MatMul")


@rule(_with_any_epilogue("MatMul", _with_any_epilogue("Softmax", _SCORES)), absorbs=True)
def fuse_attention(b: Builder, m: Match, context: FusionContext) -> Node:
    """Fuse MatMul, Softmax and MatMul, once the scale and the mask have become an epilogue."""
    softmax, on_weights = without_epilogue(m.nodes[1])
    zeroed = _zeroed(softmax.outputs[0], leaves(on_weights) if on_weights else (), context)
    axis = context.bound[softmax].attributes["axis"]
    return fused_node("Attention", m.nodes, axis=axis, zeroed=zeroed)


def _zeroed(weights: str, chain: tuple[Node, ...], context: FusionContext) -> Zeroed:
    """What the chain does to float32 weights, if it is nothing or only to turn NaN into 0, as
    PyTorch does for a row that is all masked."""
    same, flags, zeroed = {weights}, set[str](), set[str]()
    for node in chain:
        first, zero = node.inputs[0], context.constants.get(node.inputs[:2][-1])
        is_zero = isinstance(zero, np.ndarray) and zero.shape in ((), (1,)) and zero.dtype == "f4"
        if node.op == "Cast" and node.attributes["to"] == TensorProto.FLOAT and first in same:
            same.update(node.outputs)
        elif node.op == "IsNaN" and first in same:
            flags.update(node.outputs)
        elif node.op == "Where" and first in flags and is_zero and node.inputs[2] in same:
            only_if(not zero, f"{node} puts another number than 0 for NaN")
            zeroed.update(node.outputs)
        else:
            only_if(False, f"{node} changes the weights")
    output = chain[-1].outputs[0] if chain else weights
    only_if(output in zeroed | same, "the weights are replaced")
    return Zeroed.ALL_NAN_ROWS if output in zeroed else Zeroed.NOTHING
