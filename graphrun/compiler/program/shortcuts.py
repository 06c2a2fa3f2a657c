"""The plain cases of the ops that exporters leave on weights.

Importing the real ops would double the start of a model that has one such node. A shortcut takes
only nodes that are surely valid, and gives the same bits as the op.
"""

from collections.abc import Sequence

import numpy as np

from graphrun.ir import Node, Tensor, Value
from graphrun.limits import reserve

_FLOAT, _BYTES = np.dtype(np.float32), (np.dtype(np.int8), np.dtype(np.uint8))
_FLOAT_CODE = 1


def by_shortcut(node: Node, inputs: Sequence[Value]) -> Tensor | None:
    """Return a node's one output, or None if the op has to compute it."""
    tensors = [x for x in inputs if type(x) is np.ndarray]
    if (
        node.domain
        or node.opset < 13
        or not tensors
        or len(tensors) < len(inputs)
        or not tensors[0].ndim
    ):
        return None
    x, axis = tensors[0], node.attributes.get("axis", int(node.op != "Gather"))
    if node.attributes.keys() - {"axis", "to"}:
        return None
    match node.op, tensors[1:]:
        case "Cast", [] if x.dtype == np.float16 and node.attributes["to"] == _FLOAT_CODE:
            reserve(x.shape, _FLOAT.itemsize)
            return x.astype(_FLOAT)
        case "Gather", [indices] if axis == 0 and indices.dtype == np.int64 and indices.ndim:
            reserve(indices.shape + x.shape[1:], x.itemsize)
            return x[indices] if np.all((indices >= 0) & (indices < len(x))) else None
        case "QuantizeLinear" | "DequantizeLinear", [scale, zero] if _fit(x, scale, zero, axis):
            reserve(x.shape, _FLOAT.itemsize)
            shape = -1, *(1,) * (x.ndim - 1 - axis % x.ndim)
            convert = _quantized if node.op == "QuantizeLinear" else _dequantized
            return convert(x, scale.reshape(shape), zero.reshape(shape))
    return None


def _fit(x: Tensor, scale: Tensor, zero: Tensor, axis: int) -> bool:
    """Whether a scale and a zero point are for bytes, and for all of `x` or one of its axes."""
    shapes = [(), *([x.shape[axis % x.ndim :][:1]] if -x.ndim <= axis < x.ndim else [])]
    return scale.dtype == _FLOAT and zero.dtype in _BYTES and zero.shape == scale.shape in shapes


def _quantized(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor | None:
    if x.dtype != _FLOAT:
        return None
    steps, limits = np.rint(x / scale), np.iinfo(zero.dtype)
    steps += zero
    # Unlike a clip, this takes a NaN to the lowest value.
    np.minimum(np.fmax(steps, limits.min, out=steps), limits.max, out=steps)
    return steps.astype(zero.dtype)


def _dequantized(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor | None:
    return (x.astype(_FLOAT) - zero) * scale if x.dtype == zero.dtype else None
