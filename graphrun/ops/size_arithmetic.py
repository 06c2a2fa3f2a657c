"""Ops on the small integer tensors in which exporters compute shapes.

A chain of Shape, Gather, Concat and Mul keeps `2 * batch` as `2 * batch`. Inference and the
compiler both follow sizes this way. Elements are ints, `Size`s, or None if unknown.
A bool is 0 or 1.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from graphrun.ir import Node, Tensor
from graphrun.ir.dtypes import DType, dtype_of_code
from graphrun.ir.sizes import INT32_MAX, Size, if_decidable, maximum, minimum
from graphrun.ops.binding import BoundOp
from graphrun.ops.common import broadcast_shape

# Shapes, axes, pads and scales are no longer than this.
MOST_SIZES = 64
# A formula with more operations is not built.
MOST_OPERATIONS = 300
SIZE_DTYPES = tuple(map(np.dtype, ("?", "i4", "i8")))


class SizeTensor(NamedTuple):
    """A small tensor of sizes. `elements` is an array of objects that stands for `dtype`."""

    elements: Tensor
    dtype: DType

    @classmethod
    def of(cls, elements: Any, dtype: DType) -> "SizeTensor":
        array = np.asarray(elements)
        return cls(array if array.dtype == object else array.astype(np.int64).astype(object), dtype)

    @property
    def constant(self) -> Tensor | None:
        """The tensor itself, if every element is a number."""
        is_known = all(isinstance(element, int) for element in self.elements.ravel())
        return self.elements.astype(self.dtype) if is_known else None


def _quotient(a: Any, b: Any) -> Any:
    """`a / b`, rounded toward 0 as in ONNX."""
    a, b = (-a, -b) if b < 0 else (a, b)
    return a // b if a >= 0 else -(-a // b)


def _is_less(a: Any, b: Any) -> Any:
    """`a < b` as a formula, so that a loop's last iteration needs no block of its own."""
    return minimum(maximum(b - a, 0), 1)


def _where(condition: Any, a: Any, b: Any) -> Any:
    return a if a is b else None if condition is None else a if condition else b


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Abs": abs,
    "Add": operator.add,
    "And": minimum,
    "Div": _quotient,
    "Max": maximum,
    "Min": minimum,
    "Mod": operator.mod,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": lambda a: 1 - a,
    "Or": maximum,
    "Sub": operator.sub,
    "Where": _where,
}
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "Equal": lambda a, b: int(a == b),
    "Greater": lambda a, b: _is_less(b, a),
    "GreaterOrEqual": lambda a, b: 1 - _is_less(a, b),
    "Less": _is_less,
    "LessOrEqual": lambda a, b: 1 - _is_less(b, a),
}
_REDUCTIONS = {
    "ReduceMax": maximum,
    "ReduceMin": minimum,
    "ReduceProd": operator.mul,
    "ReduceSum": operator.add,
}
# These only move the elements of their first input, or of all for Concat.
_MOVES = frozenset(
    "Concat Expand Flatten Gather Identity Reshape Slice Squeeze Transpose Unsqueeze".split()  # noqa: SIM905
)
SIZE_OPS = frozenset({*_ARITHMETIC, *_COMPARISONS, *_REDUCTIONS, *_MOVES, "Cast"})


class _OverflowError(Exception):
    """A number might wrap around, or a formula has grown too long."""


def measured(node: Node, shape: Sequence[Any]) -> SizeTensor:
    """The output of a Shape or Size node, whose input has this shape."""
    part = shape[node.attributes.get("start") : node.attributes.get("end")]
    elements = np.array(math.prod(shape) if node.op == "Size" else part, object)
    return SizeTensor(elements, np.dtype(np.int64))


def on_sizes(bound: BoundOp, inputs: Sequence[SizeTensor | None]) -> SizeTensor | None:
    """The node's output, if it follows from these inputs. None stands for one that is left out."""
    op, given = bound.node.full_op, [x for x in inputs if x is not None]
    if op in _MOVES:
        return _moved(bound, inputs)
    elements, dtype = [x.elements for x in given], given[-1].dtype
    try:
        if op == "Cast" and (dtype := dtype_of_code(bound.attributes["to"])) in SIZE_DTYPES:
            results = _each(lambda a: _is_less(0, abs(a)) if dtype.kind == "b" else a, elements)
        elif op in _REDUCTIONS and elements[0].ndim == 1 and elements[0].size:
            axes, dtype = [x for each in elements[1:] for x in each.ravel()], given[0].dtype
            is_whole = len(axes) == 1 and type(axes[0]) is int and axes[0] in (0, -1)
            if not is_whole and (axes or bound.attributes.get("noop_with_empty_axes")):
                return None
            total = reduce(partial(_applied, _REDUCTIONS[op]), elements[0])
            results = np.array([total] if bound.attributes["keepdims"] else total, object)
        elif op in _COMPARISONS:
            results, dtype = _each(_COMPARISONS[op], elements), np.dtype(bool)
        elif op in _ARITHMETIC and not bound.attributes.get("fmod"):
            with if_decidable:
                if op in ("Div", "Mod") and 0 in elements[1].ravel().tolist():
                    return None
            results = _each(_ARITHMETIC[op], elements)
        else:
            return None
    except _OverflowError:
        return None
    return SizeTensor(results, dtype)


def _moved(bound: BoundOp, inputs: Sequence[Any]) -> SizeTensor | None:
    """Evaluate a data-movement op by running it on indices, which then pick the elements."""
    count = len(inputs) if bound.node.op == "Concat" else 1
    parameters = [x and x.constant for x in inputs[count:]]
    if any(x and value is None for x, value in zip(inputs[count:], parameters, strict=True)):
        return None
    moved = [x.elements for x in inputs[:count]]
    if (elements := np.concatenate([x.ravel() for x in moved])).size > MOST_SIZES:
        return None
    starts = np.cumsum([0, *(x.size for x in moved)])
    places = [np.arange(x.size).reshape(x.shape) + at for x, at in zip(moved, starts, strict=False)]
    (chosen,) = bound.compute([*map(np.asarray, places), *parameters])
    return SizeTensor(elements[chosen.ravel()].reshape(chosen.shape), inputs[0].dtype)


def _each(function: Callable[..., Any], operands: Sequence[Tensor]) -> Tensor:
    shape = broadcast_shape(*operands)
    spread = (np.broadcast_to(x, shape).ravel() for x in operands)
    results = [_applied(function, *items) for items in zip(*spread, strict=True)]
    return np.array(results, object).reshape(shape)


def _applied(function: Callable[..., Any], *operands: Any) -> Any:
    """`function(*operands)`, or None where inference cannot tell the result."""
    if function is not _where and any(operand is None for operand in operands):
        return None
    if function in (operator.add, operator.sub, operator.mul, _quotient, operator.mod):
        _check_range(*operands)
    with if_decidable:
        _check_range(result := function(*operands))
        return result
    return None


def _check_range(*sizes: Any) -> None:
    for size in sizes:
        if type(size) is Size and size.weight >= MOST_OPERATIONS:
            raise _OverflowError
        with if_decidable:
            if size is not None and not -INT32_MAX <= size <= INT32_MAX:
                raise _OverflowError
