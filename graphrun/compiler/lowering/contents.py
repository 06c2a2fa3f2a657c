"""Evaluates nodes at compile time: constant folding, and arithmetic on shapes."""

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from graphrun.compiler.lowering.arrays import Array, Opaque, constant, made_by
from graphrun.compiler.lowering.launches import builder
from graphrun.compiler.program import recipes
from graphrun.compiler.program.weights import SMALL, Recipe
from graphrun.inference.folding import fold
from graphrun.ir import Node, Tensor, Value
from graphrun.ir.dtypes import is_plain
from graphrun.ir.pickling import dumped
from graphrun.ops import BoundOp
from graphrun.ops.size_arithmetic import MOST_SIZES, SIZE_DTYPES, SizeTensor, on_sizes

# A recipe that runs a node imports the ops at each start, which a bias is not worth.
_LONGEST_VECTOR = 16 * SMALL


def folded(bound: BoundOp, inputs: Sequence[Array | Opaque | None]) -> list[Array | Opaque | None]:
    """The outputs of a node whose inputs are all constants. Large ones are recipes."""
    node, weights = bound.node, builder().weights
    sources = [x.recipe if isinstance(x, Array) else x and x.buffer.recipe for x in inputs]
    recipe = Recipe(recipes.outputs_of, (dumped(_anonymous(node)), *sources))
    outputs = [Recipe(recipes.output, (recipe, at)) for at in range(len(node.outputs))]
    values: Sequence[Tensor | None] | None = None
    if all(x is None or (isinstance(x, Array) and _is_short(x)) for x in inputs):
        pairs = zip(node.inputs, sources, strict=True)
        values = fold(node, {name: weights.value(x) for name, x in pairs if x}, lambda *_: True)
    return [
        (constant(value) if _is_small(value) else made_by(each)) if name else None
        for name, value, each in zip_longest(node.outputs, values or (), outputs)
    ]


def _anonymous(node: Node) -> Node:
    inputs, outputs = (
        tuple("x" * bool(name) for name in names) for names in (node.inputs, node.outputs)
    )
    return Node(node.op, inputs, outputs, node.attributes, node.opset, node.domain)


def _is_small(value: Value) -> bool:
    return type(value) is np.ndarray and _is_short(value) and is_plain(value.dtype)


def _is_short(x: Array | Tensor) -> bool:
    return x.size <= (_LONGEST_VECTOR if x.ndim == 1 else SMALL)


def of_sizes(bound: BoundOp, inputs: Sequence[Array]) -> Array | None:
    """Evaluate a node on symbolic sizes. None if its output is not made of sizes."""
    if any(x.dtype not in SIZE_DTYPES or x.size > MOST_SIZES for x in inputs):
        return None
    result = on_sizes(bound, [SizeTensor.of(x.elements, x.dtype) for x in inputs])
    return result and constant(*result)
