"""Follow sizes through the small tensors that exporters compute them in.

A chain of Shape, Gather, Concat and Reshape keeps `batch` as `batch`, where ONNX's inference of one
node at a time would lose even the rank.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from graphrun.ir import Dim, Tensor, TensorType
from graphrun.ir.sizes import maximum, minimum
from graphrun.ops import BoundOp
from graphrun.passes.inference.calls import Call
from graphrun.passes.inference.facts import MOST_ELEMENTS, Fact

# These only move elements, so their own functions serve for sizes that are names.
_MOVES = {"Concat", "Expand", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Transpose"}
_MOVES |= {"Flatten", "Unsqueeze"}
_ARITHMETIC = {"Abs", "Add", "And", "Cast", "Ceil", "Constant", "ConstantOfShape", "Div", "Equal"}
_ARITHMETIC |= {"Floor", "Greater", "Less", "Max", "Min", "Mod", "Mul", "Neg", "Not", "Or", "Range"}
_ARITHMETIC |= {"ReduceProd", "ReduceSum", "Sub", "Where", "GreaterOrEqual", "LessOrEqual"}


def output_content(call: Call, kind: TensorType) -> Tensor | None:
    """The elements of the node's one output, whose type is `kind`, if it is small."""
    if kind.dtype is None or kind.shape is None or not _all_fixed(kind.shape):
        return None
    if math.prod(kind.shape) > MOST_ELEMENTS:  # type: ignore[arg-type]
        return None
    try:
        with np.errstate(all="ignore"):
            content = _content(call)
        if content is None or content.shape != kind.shape or kind.dtype == object:
            return None
        is_known = content.dtype != object or _all_fixed(content.flat)
        return content.astype(kind.dtype) if is_known else content
    except Exception:  # The node is faulty, and running it will say how.
        return None


def _all_fixed(dims: Any) -> bool:
    return all(isinstance(dim, int) for dim in dims)


def _content(call: Call) -> Tensor | None:
    node, inputs, op = call.node, call.inputs, call.node.full_op
    if op in ("Shape", "Size") and (shape := inputs[0].shape) is not None:
        part = shape[node.attributes.get("start") : node.attributes.get("end")]
        return np.array(part if op == "Shape" else call.dims.product(shape), object)
    if op not in _MOVES and op not in _ARITHMETIC:
        return None
    given = [fact for name, fact in zip(node.inputs, inputs, strict=True) if name]
    if all(fact.constant is not None for fact in given):
        return BoundOp(node)([fact.constant for fact in inputs])[0]
    if all(fact.content is None for fact in given):
        return None
    if op in _MOVES:
        moved = len(inputs) if op == "Concat" else 1
        rest = [fact.constant for fact in inputs[moved:]]
        if all(fact.constant is not None for fact in given[moved:]):
            return BoundOp(node).compute([*map(_as_dims, inputs[:moved]), *rest])[0]
    elif op == "Cast" and node.attributes["to"] in _SIZE_TYPES:
        return _as_dims(inputs[0])
    elif op == "ReduceProd" and len(call.shape(0)) == 1 and not call.has(1):
        product = np.array(call.dims.product(_as_dims(inputs[0])), object)
        return product[None] if call.setting("keepdims", 1) else product
    elif op == "Where" or op in _ON_SIZES:
        function = _where if op == "Where" else partial(call.dims.apply, _ON_SIZES[op])
        return np.array(np.frompyfunc(function, len(inputs), 1)(*map(_as_dims, inputs)), object)
    return None


def _as_dims(fact: Fact) -> Tensor:
    if fact.content is None:
        return np.full(fact.shape, None, object)  # type: ignore[arg-type]
    if fact.content.dtype.kind not in "Oib":
        return np.full(fact.content.shape, None, object)
    return fact.content.astype(object)


def _where(condition: bool | None, a: Dim, b: Dim) -> Dim:
    return a if condition or a == b else None if condition is None else b


def _truncated_quotient(a: Any, b: Any) -> Any:
    return a // b if (a < 0) == (b < 0) else -(-a // b)


_SIZE_TYPES = (6, 7)  # ONNX's numbers for int32 and int64.
_ON_SIZES: dict[str, Callable[..., Any]] = {
    "Abs": abs,
    "Add": operator.add,
    "Div": _truncated_quotient,
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Max": maximum,
    "Min": minimum,
    "Mod": lambda a, b: a % b if a >= 0 and b >= 0 else None,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
}
