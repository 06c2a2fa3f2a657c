"""Arithmetic with constants that fits into the weights or the attributes of a product."""

from dataclasses import replace

import numpy as np

from graphrun.ir import Node, Tensor
from graphrun.ops import BoundOp
from graphrun.passes.optimize.optimizer import Optimizer, Replacement, Rule
from graphrun.passes.optimize.sizes import constant_target

# In a narrower float, rounding the new weights would show in the results.
_EXACT_ENOUGH = (np.dtype(np.float32), np.dtype(np.float64))
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def _normalization(o: Optimizer, node: Node) -> Replacement:
    if (
        node.attributes.get("training_mode")
        or not node.attributes.get("spatial", 1)
        or any(node.outputs[1:])
    ):
        return None
    given = [value for name in node.inputs[1:] if (value := o.constant(name)) is not None]
    if len(given) != 4 or any(x.shape != given[0].shape or x.ndim != 1 for x in given):
        return None
    scale, shift, mean, variance = (x.astype(np.float64) for x in given)
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + BoundOp(node).attributes["epsilon"])
        product = o.producer(node.inputs[0], "Conv", "ConvTranspose", "Gemm")
        return product and _absorbing(o, product, factor, shift - mean * factor)


def _arithmetic(o: Optimizer, node: Node) -> Replacement:
    """With one number, or one for each channel."""
    for at in (0, 1) if node.op in ("Add", "Mul") else (0,):
        product, value = o.producer(node.inputs[at], *_PRODUCTS), o.constant(node.inputs[1 - at])
        weight = o.constant(product.inputs[1]) if product else None
        if product is None or value is None or weight is None or weight.dtype not in _EXACT_ENOUGH:
            continue
        # The channels are the second axis of a convolution's output, and the last of any other.
        after = weight.ndim - 2
        rank = len(o.shape(node.inputs[at]) or ()) if product.op == "MatMul" else weight.ndim
        others = [size for axis, size in enumerate(reversed(value.shape)) if axis != after]
        if (
            value.ndim > rank
            or any(size != 1 for size in others)
            or (product.op == "MatMul" and after)
        ):
            continue
        x, one, zero = value.astype(np.float64).ravel(), np.ones(1), np.zeros(1)
        with np.errstate(all="ignore"):
            affine = {"Add": (one, x), "Sub": (one, -x), "Mul": (x, zero), "Div": (1 / x, zero)}
            return _absorbing(o, product, *affine[node.op])
    return None


def _absorbing(o: Optimizer, product: Node, factor: Tensor, shift: Tensor) -> Node | None:
    """The node that gives `product * factor + shift`. Each has one number, or one a channel."""
    weight_name, bias_name = product.inputs[1], "".join(product.inputs[2:])
    weight, bias = o.constant(weight_name), o.constant(bias_name) if bias_name else np.zeros(1)
    is_scaled, setting = bool(np.any(factor != 1)), product.attributes.get
    if weight is None or bias is None or weight.dtype not in _EXACT_ENOUGH or weight.ndim < 2:
        return None
    if not o.is_read_once(product.outputs[0]) or (is_scaled and not o.is_read_once(weight_name)):
        return None
    if (product.op == "MatMul" and shift.any()) or (
        product.op == "ConvTranspose" and setting("group", 1) != 1
    ):
        return None
    axis = 0 if product.op == "Conv" or setting("transB") else 1
    channels = weight.shape[axis]
    if not {factor.size, shift.size, bias.size} <= {1, channels} or bias.ndim > 1:
        return None
    parameters = {}
    if is_scaled:
        parameters["weight"] = weight * factor.reshape(-1, *[1] * (weight.ndim - axis - 1))
    if bias_name or shift.any():
        parameters["bias"] = np.broadcast_to(bias * setting("beta", 1) * factor + shift, channels)
    parameters = {key: value.astype(weight.dtype) for key, value in parameters.items()}
    if not all(np.isfinite(value).all() for value in parameters.values()):
        return None
    names = [o.add_constant(f"{product.label}/{key}", value) for key, value in parameters.items()]
    inputs = (*product.inputs[: 2 - is_scaled], *names)
    attributes = {key: value for key, value in product.attributes.items() if key != "beta"}
    return replace(product, inputs=inputs, attributes=attributes)


def _gemm(o: Optimizer, node: Node) -> Replacement:
    """A product of two matrices, and a bias."""
    for name, bias in (node.inputs, node.inputs[::-1]):
        product, value = o.producer(name, "MatMul"), o.constant(bias)
        if (
            product is None
            or value is None
            or value.dtype != np.float32
            or not o.is_read_once(name)
        ):
            continue
        ranks = [len(o.shape(each) or ()) for each in product.inputs]
        if ranks == [2, 2] and o.shape(name) == o.shape(node.outputs[0]):
            return replace(product, op="Gemm", inputs=(*product.inputs, bias))
    return None


def _gemm_of_rows(o: Optimizer, node: Node) -> Replacement:
    """A product of higher rank with a bias, if it is reshaped anyway.

    Its input needs a Reshape, which an attention's queries, keys and values share.
    """
    add = o.producer(node.inputs[0], "Add")
    target = constant_target(o, None, o.shape(node.outputs[0]))
    if add is None or target is None or not o.is_read_once(node.inputs[0]):
        return None
    for name, bias in (add.inputs, add.inputs[::-1]):
        product, value = o.producer(name, "MatMul"), o.constant(bias)
        weight = o.constant(product.inputs[1]) if product and o.is_read_once(name) else None
        if product is None or weight is None or value is None or weight.dtype != np.float32:
            continue
        if weight.ndim == 2 and weight.size and value.shape == weight.shape[1:]:
            x, shape = product.inputs[0], o.add_ints(f"{product.label}/shape", [-1, len(weight)])
            rows = o.add_node(Node("Reshape", (x, shape), (f"{x}/rows",), opset=node.opset))
            gemm = replace(product, op="Gemm", inputs=(rows, product.inputs[1], bias))
            inputs = o.add_node(gemm), o.add_ints(f"{node.label}/shape", target)
            return replace(node, inputs=inputs, attributes={})
    return None


def _padded_convolution(o: Optimizer, node: Node) -> Replacement:
    pad = o.producer(node.inputs[0], "Pad")
    if pad is None or node.attributes.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return None
    pads, fill = o.ints(pad, 1, "pads"), o.ints(pad, 2)
    is_zeros = pad.attributes.get("mode", "constant") == "constant" and not pad.attributes.get(
        "value"
    )
    if not (is_zeros and pads and fill in ([], [0]) and min(pads) >= 0) or any(pad.inputs[3:]):
        return None
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    added = (*before[2:], *after[2:])
    own = node.attributes.get("pads") or (0,) * len(added)
    if any(before[:2] + after[:2]) or len(own) != len(added):
        return None
    attributes = {key: value for key, value in node.attributes.items() if key != "auto_pad"}
    attributes["pads"] = tuple(a + b for a, b in zip(own, added, strict=True))
    return replace(node, inputs=(pad.inputs[0], *node.inputs[1:]), attributes=attributes)


RULES = (
    Rule(("BatchNormalization",), _normalization),
    Rule(("Add", "Div", "Mul", "Sub"), _arithmetic),
    Rule(("Add",), _gemm),
    Rule(("Reshape",), _gemm_of_rows),
    Rule(("Conv",), _padded_convolution),
)
