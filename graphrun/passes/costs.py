"""How many parameters each node uses, and how much arithmetic it does."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from graphrun.ir import Graph, Node, SparseTensor, Tensor, TensorType, Type
from graphrun.ops import Trait, has_trait

# Beside those that only move or convert values, these do no arithmetic.
_FREE = frozenset(("Dropout", "NonZero", "Range", "ScatterElements", "ScatterND", "ZipMap"))
# Operations for each element of the output, where that is not one.
_PER_ELEMENT = {
    "BatchNormalization": 2,
    "GroupNormalization": 7,
    "InstanceNormalization": 7,
    "LayerNormalization": 7,
    "LogSoftmax": 5,
    "RMSNormalization": 4,
    "Softmax": 5,
}
# Ops whose work does not follow from their shapes.
_UNCOUNTED = frozenset(
    ("If", "Loop", "Scan", "SequenceMap", "NonMaxSuppression", "DFT", "STFT", "Det")
)


def stored_tensors(graph: Graph) -> dict[str, Tensor]:
    """A graph's own weights by name: its constants, and those that Constant nodes hold."""
    values = dict(graph.constants)
    for node in graph.nodes:
        if node.full_op == "Constant":
            values.update(zip(node.outputs, node.attributes.values(), strict=False))
    dense = {n: v.values if isinstance(v, SparseTensor) else v for n, v in values.items()}
    return {name: value for name, value in dense.items() if isinstance(value, np.ndarray)}


class _UnknownError(Exception):
    """A size that the count needs is not known."""


@dataclass(frozen=True)
class _NodeShapes:
    node: Node
    types: Mapping[str, Type]

    def of(self, name: str) -> tuple[int, ...]:
        kind = self.types.get(name)
        if not isinstance(kind, TensorType) or kind.shape is None:
            raise _UnknownError
        shape = tuple(dim for dim in kind.shape if isinstance(dim, int))
        if len(shape) < len(kind.shape):
            raise _UnknownError
        return shape

    def input(self, at: int) -> tuple[int, ...]:
        return self.of(self.node.inputs[at])

    @property
    def output_size(self) -> int:
        return math.prod(self.of(self.node.outputs[0]))


def flops(node: Node, types: Mapping[str, Type]) -> int | None:
    """An estimate in which a multiply-add counts as two, or None if it cannot be known."""
    is_free = node.op in _FREE or has_trait(node, Trait.MOVES, Trait.CONVERTS, Trait.SHAPE_ONLY)
    if is_free and node.is_standard:
        return 0
    shapes = _NodeShapes(node, types)
    try:
        if node.op in _COUNTS and (node.is_standard or node.domain == "com.microsoft"):
            return int(_COUNTS[node.op](shapes))
        if node.op in _UNCOUNTED or node.domain in ("ai.onnx.ml", "com.microsoft"):
            return None
        if node.op.startswith(("Reduce", "Global", "Arg")):
            return math.prod(shapes.input(0))
        return shapes.output_size * _PER_ELEMENT.get(node.op, 1)
    except (_UnknownError, LookupError, TypeError, ValueError):  # The node may be malformed.
        return None


def _product(shapes: _NodeShapes) -> int:
    transposed = shapes.node.attributes.get("transA")
    return 2 * shapes.output_size * shapes.input(0)[-2 if transposed else -1]


def _convolution(shapes: _NodeShapes) -> int:
    weight = shapes.input(3 if shapes.node.op == "QLinearConv" else 1)
    return 2 * shapes.output_size * math.prod(weight[1:])


def _transposed_convolution(shapes: _NodeShapes) -> int:
    return 2 * math.prod(shapes.input(0)) * math.prod(shapes.input(1)[1:])


def _pooling(shapes: _NodeShapes) -> int:
    return shapes.output_size * math.prod(map(int, shapes.node.attributes["kernel_shape"]))


def _recurrence(shapes: _NodeShapes) -> int:
    steps = math.prod(shapes.input(0)[:2])
    return 2 * steps * (math.prod(shapes.input(1)) + math.prod(shapes.input(2)))


def _attention(shapes: _NodeShapes) -> int:
    if shapes.node.domain:
        raise _UnknownError
    has_past = len(shapes.node.inputs) > 4 and shapes.node.inputs[4]
    keys = shapes.input(1)[-2] + (shapes.input(4)[-2] if has_past else 0)
    return 2 * keys * (math.prod(shapes.input(0)) + shapes.output_size)


def _einsum(shapes: _NodeShapes) -> int:
    terms = str(shapes.node.attributes["equation"]).replace(" ", "").split("->")[0].split(",")
    sizes: dict[str, int] = {}
    for at, term in enumerate(terms):
        sizes.update(zip(term, shapes.input(at), strict=True))
    if "." in sizes:
        raise _UnknownError
    return len(terms) * math.prod(sizes.values())


_COUNTS: dict[str, Callable[[_NodeShapes], int]] = {
    **dict.fromkeys(("MatMul", "Gemm", "MatMulInteger", "QLinearMatMul", "MatMulNBits"), _product),
    **dict.fromkeys(("Conv", "ConvInteger", "QLinearConv", "DeformConv"), _convolution),
    **dict.fromkeys(("MaxPool", "AveragePool", "LpPool"), _pooling),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), _recurrence),
    "ConvTranspose": _transposed_convolution,
    "Attention": _attention,
    "Einsum": _einsum,
}
