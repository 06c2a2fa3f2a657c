"""Nodes whose inputs are known while compiling: constants, and the arithmetic of shapes."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphrun.compiler.lowering.arrays import Array, Opaque, constant, made_by
from graphrun.compiler.lowering.boundary import HEAVIEST, INT32_MAX, MOST_ELEMENTS
from graphrun.compiler.lowering.launches import builder
from graphrun.compiler.program import recipes
from graphrun.compiler.program.weights import SMALL, Recipe
from graphrun.ir import Node, Value
from graphrun.ir.dtypes import dtype_of_code, is_plain
from graphrun.ir.pickling import dumped
from graphrun.ir.sizes import maximum, minimum
from graphrun.ops import BoundOp


def folded(bound: BoundOp, inputs: Sequence[Array | Opaque | None]) -> list[Array | Opaque | None]:
    """The outputs of a node whose inputs are all constants. Large ones are recipes."""
    node, weights = bound.node, builder().weights
    sources = [x.recipe if isinstance(x, Array) else x and x.buffer.recipe for x in inputs]
    recipe = Recipe(recipes.outputs_of, (dumped(_anonymous(node)), *sources))
    outputs = [Recipe(recipes.output, (recipe, at)) for at in range(len(node.outputs))]
    if any(isinstance(x, Array) and x.size > SMALL for x in inputs):
        return [
            made_by(each) if name else None
            for name, each in zip(node.outputs, outputs, strict=True)
        ]
    values = bound([source and weights.value(source) for source in sources])
    return [
        constant(value) if _is_small(value) else made_by(each)
        for value, each in zip(values, outputs, strict=True)
    ]


def _anonymous(node: Node) -> Node:
    inputs, outputs = (
        tuple("x" * bool(name) for name in names) for names in (node.inputs, node.outputs)
    )
    return Node(node.op, inputs, outputs, node.attributes, node.opset, node.domain)


def _is_small(value: Value) -> bool:
    return type(value) is np.ndarray and value.size <= SMALL and is_plain(value.dtype)


def _quotient(a: Any, b: Any) -> Any:
    """ONNX rounds toward 0."""
    a, b = (-a, -b) if b < 0 else (a, b)
    return a // b if a >= 0 else -(-a // b)


def _is_less(a: Any, b: Any) -> Any:
    """As a number, so that a loop's last pass needs no block of its own."""
    return minimum(maximum(b - a, 0), 1)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Abs": abs,
    "Add": operator.add,
    "And": minimum,
    "Div": _quotient,
    "Equal": lambda a, b: int(a == b),
    "Greater": lambda a, b: _is_less(b, a),
    "GreaterOrEqual": lambda a, b: 1 - _is_less(a, b),
    "Less": _is_less,
    "LessOrEqual": lambda a, b: 1 - _is_less(b, a),
    "Max": maximum,
    "Min": minimum,
    "Mod": operator.mod,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": lambda a: 1 - a,
    "Or": maximum,
    "Sub": operator.sub,
    "Where": lambda condition, a, b: a if condition else b,
}
_TESTS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_REDUCTIONS = {
    "ReduceMax": maximum,
    "ReduceMin": minimum,
    "ReduceProd": operator.mul,
    "ReduceSum": operator.add,
}
_SIZE_DTYPES = tuple(map(np.dtype, ("?", "i4", "i8")))


def of_sizes(bound: BoundOp, inputs: Sequence[Array]) -> Array | None:
    """The output of a node whose inputs follow from symbols, if it does too."""
    op, attributes, dtype = bound.node.full_op, bound.attributes, inputs[-1].dtype
    if any(x.dtype not in _SIZE_DTYPES or x.size > MOST_ELEMENTS for x in inputs):
        return None
    given = [
        x.elements.astype(np.int64 if x.is_constant else object).astype(object) for x in inputs
    ]
    if op == "Concat" and sum(x.size for x in inputs) <= MOST_ELEMENTS:
        return constant(bound.compute(given)[0], dtype)
    if op == "Gather" and inputs[1].is_constant:
        places = np.arange(given[0].size).reshape(given[0].shape)
        (chosen,) = bound.compute([places, inputs[1].value])
        return constant(given[0].ravel()[chosen.ravel()].reshape(chosen.shape), inputs[0].dtype)
    if op == "Cast" and (dtype := dtype_of_code(attributes["to"])) in _SIZE_DTYPES:
        results = _each(lambda a: _is_less(0, abs(a)) if dtype.kind == "b" else a, given)
    elif op in _REDUCTIONS and len(inputs) == 1 == inputs[0].ndim and given[0].size in range(1, 9):
        if attributes.get("noop_with_empty_axes"):
            return None
        total = given[0][0]
        for element in given[0][1:]:
            if not _fits_int32(total := _REDUCTIONS[op](total, element)):
                return None
        results = np.array([total] if attributes["keepdims"] else total, object)
    elif op in _ARITHMETIC and not attributes.get("fmod"):
        if op in ("Div", "Mod") and not all(given[1].flat):
            return None
        if op not in ("Min", "Max", "Where", *_TESTS) and not all(
            _fits_int32(n) for x in given for n in x.flat
        ):
            return None
        results, dtype = _each(_ARITHMETIC[op], given), np.dtype(bool) if op in _TESTS else dtype
    else:
        return None
    return constant(results, dtype) if all(map(_fits_int32, results.flat)) else None


def _each(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    spread = np.broadcast_arrays(*operands)
    results = [function(*items) for items in zip(*(each.flat for each in spread), strict=True)]
    return np.array(results, object).reshape(spread[0].shape)


def _fits_int32(size: Any) -> bool:
    """Larger numbers might wrap around, which is left to kernels."""
    return -INT32_MAX <= size <= INT32_MAX and getattr(size, "weight", 0) < HEAVIEST
