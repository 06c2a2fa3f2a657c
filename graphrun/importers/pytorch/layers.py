"""Layers that a model or Core ATen spells out as several ops, put together again."""

from dataclasses import replace

import numpy as np

from graphrun.importers.pytorch.ops import common as c
from graphrun.importers.pytorch.repeats import sum_at_repeated_indices
from graphrun.ir import Node
from graphrun.ir.builder import Builder, Var
from graphrun.ir.sizes import all_surely_equal
from graphrun.ops.portable import swapped
from graphrun.rewrite import Match, Op, changed, only_if, rule

_MEAN_SQUARE = Op("ReduceMean", [Op("Pow", "x", "two"), Op("Mul", "x", "x")], name="mean")
_SUM_OF_SQUARES = Op("Add", Op("Mul", "x", "x"), Op("Mul", "y", "y"), name="sum")
_ROOT = Op("Sqrt", Op("Add", _MEAN_SQUARE, "epsilon"))
_PRODUCT = Op("MatMul", [Op("Mul", "q", "q_scale"), "q"], [Op("Mul", "k", "k_scale"), "k"])
_IS_ANY_SEEN = Op(
    "Greater",
    Op("ReduceSum", Op("Cast", Op("Not", Op("Equal", "scores", "lowest"))), name="count"),
    "zero",
)
_SOFTMAX = Op("Softmax", [Op("Add", _PRODUCT, "mask"), _PRODUCT], name="softmax")


@rule(Op("Mul", "x", Op("Reciprocal", _ROOT)), Op("Div", "x", _ROOT), absorbs=True)
def spelled_out_rms_norm(b: Builder, m: Match) -> Node:
    """Most language models write this layer themselves."""
    shape, epsilon = m.shape(m.x), m.constant(m.epsilon)
    is_last = m.operand(m["mean"], 1) == [len(shape) - 1] and m["mean"].attributes["keepdims"]
    only_if(is_last and type(shape[-1]) is int, "its mean is not over a last axis of fixed size")
    only_if("two" not in m or m.constant(m.two).tolist() == 2, "it does not square")
    only_if(epsilon.shape == () and epsilon.dtype == np.float32, "its epsilon is no float32")
    ones = b.constant(np.ones(shape[-1], np.float32))
    node = changed(m.root, m.x, ones, epsilon=epsilon.item())
    return replace(node, op="RMSNormalization", opset=23)


@rule(Op("Mul", Op("RMSNormalization", "x", "ones", name="norm"), "scale"), absorbs=True)
def scale_into_rms_norm(b: Builder, m: Match) -> Node:
    ones = m.constant(m.ones)
    only_if((ones == 1).all() and m.constant(m.scale).shape == ones.shape, "it is not its scale")
    return changed(m["norm"], m.x, m.scale)


@rule(Op("Pow", Op("Sqrt", _SUM_OF_SQUARES), "two"))
def squared_magnitude(b: Builder, m: Match) -> Var:
    """A power spectrum is written as `abs(z) ** 2`."""
    only_if(m.constant(m.two).tolist() == 2, "it does not square")
    split = m.producer(m.x, "Split")
    if split and split.outputs == (m.x.name, m.y.name) and len(split.inputs) == 1:
        both = b.var(split.inputs[0])  # One product squares both parts.
        real, imag = b.Split(both * both, **split.attributes, outputs=2, opset=split.opset)
        return real + imag
    return b.var(m["sum"].outputs[0])


@rule(Op("Reshape", Op("Gemm MatMul", Op("Reshape", "x", name="rows"), "w", name="product")))
def unflatten_linear(b: Builder, m: Match) -> Node | None:
    """Core ATen multiplies only matrices, so a linear layer flattens its input."""
    product, source, result = m["product"], m.shape(m.x), m.shape(m.output)
    is_plain = not product.attributes and len(m.shape(m.w)) == len(m.shape(product.inputs[0])) == 2
    only_if(is_plain and m.is_read_once(product.outputs[0]), "it is no plain product")
    sizes = (*source[:-1], m.shape(m.w)[1]), (m.shape(m.w)[0],)
    fits = all(map(all_surely_equal, sizes, (result, source[-1:])))
    only_if(fits and all(len(m.shape(x)) < 2 for x in product.inputs[2:]), "its sizes change")
    y = replace(changed(product, m.x, m.w), op="MatMul")
    if not product.inputs[2:]:
        return y
    sums = b.add(replace(y, outputs=(b.fresh_name(y.outputs[0]),)))
    return Node("Add", (sums.name, product.inputs[2]), m.root.outputs, name=m.root.name)


@rule(Op("Reshape", Op("MatMul", Op("Reshape", "x"), Op("Reshape", "y"), name="product")))
def unflatten_batches(b: Builder, m: Match) -> Node:
    """Core ATen's batched product has only one batch axis."""
    x, y, product = m.shape(m.x), m.shape(m.y), m["product"]
    first, second = map(m.shape, product.inputs)
    pairs = [(x[-2:], first[1:]), (y[-2:], second[1:]), (x[:-2], y[:-2])]
    pairs.append(((*x[:-1], *y[-1:]), m.shape(m.output)))
    only_if(len(x) > 2 and all(all_surely_equal(*pair) for pair in pairs), "its sizes change")
    return changed(product, m.x, m.y)


@rule(
    Op("MatMul", Op("Where", _IS_ANY_SEEN, _SOFTMAX, Op("ConstantOfShape", name="blank")), "v"),
    Op("MatMul", Op("Where", _IS_ANY_SEEN, _SOFTMAX, "zeros"), "v"),
)
def spelled_out_attention(b: Builder, m: Match) -> Node:
    """As Core ATen has it, with a softmax that gives zeros for a row that is all masked."""
    blank = m["blank"].attributes["value"] if "blank" in m else m.constant(m.zeros)
    settings = (
        m["softmax"].attributes["axis"],
        m.operand(m["count"], 1),
        m["count"].attributes["keepdims"],
    )
    constants = m.constant(m.lowest).tolist(), m.constant(m.zero).tolist(), blank.any()
    is_safe = settings == (3, [3], 1) and constants == (-np.inf, 0, False)
    only_if(is_safe and m["softmax"].inputs[0] == m.scores.name, "its softmax is another")
    q, k, v = map(m.shape, (m.q, m.k, m.v))
    is_alike = len(q) == len(k) == len(v) == 4 and all_surely_equal(q[:2] * 2, k[:2] + v[:2])
    only_if(is_alike, "it broadcasts")
    factors = [m.constant(getattr(m, name)) for name in ("q_scale", "k_scale") if name in m]
    only_if(all(x.shape == () and x > 0 for x in factors), "its scale is no positive number")
    mask = b.Expand(m.mask, [c.size(b, m.q, 2), c.size(b, m.k, 3)]) if "mask" in m else None
    inputs = (m.q, swapped(b, m.k), m.v, *[mask] * ("mask" in m))
    node = changed(m.root, *inputs, scale=float(np.prod(factors, dtype=float)))
    return replace(node, op="Attention", opset=23)


# These need the nodes as they were converted, and the next as the optimizer leaves them.
BEFORE_OPTIMIZING = (
    spelled_out_rms_norm,
    scale_into_rms_norm,
    squared_magnitude,
    unflatten_linear,
    unflatten_batches,
    sum_at_repeated_indices,
)
AFTER_OPTIMIZING = (spelled_out_attention,)
