"""Runs a node that has no kernel in NumPy, on stand-ins for its inputs, to learn what it does."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from graphrun.compiler.ahead.samples import Sample
from graphrun.compiler.lowering.arrays import Array, Opaque, constant, empty
from graphrun.compiler.lowering.guards import example, is_fixed
from graphrun.compiler.lowering.launches import Buffer, builder
from graphrun.errors import GraphrunError
from graphrun.inference import Scope
from graphrun.interpreter import Interpreter
from graphrun.ir import Graph, Node, TensorType, Type, Value
from graphrun.ir.dtypes import is_plain
from graphrun.ir.sizes import bounds, evaluated, expression
from graphrun.limits import reserve
from graphrun.ops import Trait, has_trait, is_random
from graphrun.ops.plugins import is_built_in
from graphrun.ops.size_arithmetic import MOST_SIZES


def outputs_like(
    node: Node, values: Mapping[str, Any], sample: Sample, graph: Graph
) -> dict[str, Array | Opaque]:
    """Return values of the types that a node of `graph` would give, or raise the op's own error.

    Strings and sequences have no stand-ins, so what follows from them is inferred.
    """
    if any(isinstance(x, Opaque) and not x.buffer.recipe for x in values.values()):
        scope = Scope().learn(graph)
        specs = {name: (scope.dtype(name), scope.shape(name)) for name in node.outputs if name}
    else:
        results = _dry_run(node, values, sample).items()
        specs = {
            name: (x.dtype, x.shape) if _is_numeric(x) else (None, None) for name, x in results
        }
    return {
        name: empty(tuple(size if is_fixed(size) else 1 for size in shape), dtype)
        if dtype is not None and is_plain(dtype) and shape is not None
        else Opaque(Buffer(0))
        for name, (dtype, shape) in specs.items()
    }


def lacks_only_shapes(values: Mapping[str, Any], graph: Graph) -> bool:
    """Whether the inputs that kernels cannot hold are all numbers, of a rank that is not known."""
    unknown = [name for name, x in values.items() if isinstance(x, Opaque)]
    dtypes = list(map(Scope().learn(graph).dtype, unknown)) if unknown else []
    return bool(dtypes) and all(dtype is not None and is_plain(dtype) for dtype in dtypes)


def _dry_run(node: Node, values: Mapping[str, Any], sample: Sample) -> dict[str, Value]:
    """Return the node's outputs for inputs of the sample's shapes, or raise the op's own error."""
    feeds = {name: _stand_in(value, sample) for name, value in values.items()}
    names = tuple(filter(None, node.outputs))
    results = Interpreter(Graph((node,), tuple(feeds), names)).run(feeds)
    return dict(zip(names, results, strict=True))


def _is_numeric(value: Value) -> bool:
    return type(value) is np.ndarray and is_plain(value.dtype)


def _stand_in(value: Array | Opaque, sample: Sample) -> Value:
    """Return a value with the sample's shape. Elements that are not known are 0."""
    if isinstance(value, Opaque):
        assert value.buffer.recipe
        return builder().weights.value(value.buffer.recipe)
    if value.is_constant:
        return value.elements
    if value.is_known:
        elements = [example(each) for each in value.elements.ravel()]
        return np.array(elements, value.dtype).reshape(value.shape)
    shape = tuple(map(example, value.shape))
    if min(shape, default=0) < 0:
        raise GraphrunError("a size is negative")
    reserve(filter(None, shape), value.dtype.itemsize)  # NumPy bounds an empty array too.
    zeros = np.zeros(shape, value.dtype)
    for place in range(min(zeros.size, MOST_SIZES)):
        zeros.reshape(-1)[place] = sample.get(f"{value.buffer.name}[{place}]", 0)
    return zeros


def on_empty_inputs(node: Node, values: Mapping[str, Any], sample: Sample) -> list[Any] | None:
    """Return the outputs of a node with an empty input, if they need no kernel.

    That is so if they are empty too, if they are sums of no terms, or if no input is left on which
    they could depend.
    """
    arrays = list(values.values())
    if Opaque in map(type, arrays) or all(example(x.size) for x in arrays):
        return None
    if not is_built_in(builder().context.bound[node].op):
        return None
    results = _dry_run(node, values, sample)
    if not all(map(_is_numeric, results.values())):
        return None
    if all(x.is_constant or _is_surely_empty(x) for x in arrays) and not is_random(node):
        return [constant(results[name]) if name else None for name in node.outputs]
    shapes, outputs = _shapes(node, values), {}
    is_sum = node.full_op == "MatMul" or has_trait(node, Trait.REDUCES)
    for name, result in results.items():
        if (shape := shapes.get(name)) is None or tuple(map(example, shape)) != result.shape:
            return None
        # These comparisons take the guards under which the same holds for other sizes.
        if not all(size >= 0 for size in shape):
            return None
        if math.prod(shape) == 0:
            outputs[name] = empty(shape, result.dtype)
        elif is_sum and any(values[x].size == 0 for x in node.inputs[: 1 + (node.op == "MatMul")]):
            outputs[name] = constant(result.ravel()[0], result.dtype).broadcast_to(shape)
        else:
            return None
    return [outputs.get(name) for name in node.outputs]


def _is_surely_empty(array: Array) -> bool:
    ranges = [bounds(size) for size in array.shape]
    return (0, 0) in ranges and all(low == high for low, high in ranges)


def _shapes(node: Node, values: Mapping[str, Array]) -> dict[str, tuple[Any, ...]]:
    """Infer the shapes of a node's outputs in the block's own symbols, as far as is possible."""
    constants = {name: x.elements for name, x in values.items() if x.is_constant and x.is_known}
    names: dict[Any, str] = {}
    types: dict[str, Type] = {}
    for name in (name for name in values if name not in constants):
        dims = [
            x if is_fixed(x) else names.setdefault(x, f"s{len(names)}") for x in values[name].shape
        ]
        types[name] = TensorType(values[name].dtype, tuple(dims))
    scope = Scope(nominal=True).learn(Graph((node,), tuple(types), (), constants, types))
    sizes, shapes = {name: size for size, name in names.items()}, {}
    for name in filter(None, node.outputs):
        with suppress(KeyError):  # A size is unknown.
            if (inferred := scope.shape(name)) is not None:
                shapes[name] = tuple(evaluated(expression(x), sizes.__getitem__) for x in inferred)
    return shapes
