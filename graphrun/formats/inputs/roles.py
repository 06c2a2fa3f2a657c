"""What each input stands for, judged from its name and from the nodes that its values reach."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from graphrun.ir import Dim, Graph, Node, Tensor, TensorType
from graphrun.ir.dtypes import FLOATS, DType

Kind = Literal[
    "any", "index", "mask", "length", "choice", "shape", "axes", "count", "positive", "fraction"
]


@dataclass(frozen=True, slots=True)
class Role:
    """How the graph uses an input.

    `number` is the count of valid indices, or the value that a choice is compared with.
    """

    kind: Kind = "any"
    number: int = 0


# Ops whose outputs hold the values of their first input.
_MOVERS = frozenset(
    "Cast CastLike Concat DequantizeLinear Expand Flatten Gather Identity Reshape Slice Split "  # noqa: SIM905
    "Squeeze Tile Transpose Unsqueeze".split()
)
_INDEXERS = frozenset(
    "Gather GatherBlockQuantized GatherElements GatherND Scatter ScatterElements ScatterND "  # noqa: SIM905
    "SoftmaxCrossEntropyLoss NegativeLogLikelihoodLoss".split()
)
# The ops, and the positions among their inputs, that tell each role.
_INTEGER_USES: dict[Kind, str] = {
    "length": "LSTM:4 GRU:4 RNN:4 ReverseSequence:1 Range:1",
    "shape": "Reshape:1",
    "axes": "Squeeze:1 Unsqueeze:1 Slice:3 CumSum:1 ReduceSum:1 ReduceMean:1 ReduceMax:1 "
    "ReduceMin:1 ReduceProd:1 Sum:1",
    "count": "Div:1 Mod:1 Loop:0 TopK:1 Tile:1 ConstantOfShape:0 Resize:3 Slice:4 Range:2 OneHot:1",
}
_FLOAT_USES: dict[Kind, str] = {
    "fraction": "Acos:0 Asin:0 Atanh:0 Bernoulli:0 Dropout:1",
    "positive": "Log:0 Sqrt:0 Pow:0 Reciprocal:0 Div:1 Acosh:0 BatchNormalization:4 Resize:2 "
    "QuantizeLinear:1 DequantizeLinear:1 Range:2",
}


class Roles:
    """Finds how a graph uses its inputs, so that generated values are valid."""

    def __init__(self, graph: Graph) -> None:
        self._readers: dict[str, list[tuple[Node, int]]] = {}
        self._producers: dict[str, Node] = {}
        self._constants: dict[str, Tensor] = {}
        self.shapes: dict[str, tuple[Dim, ...]] = {}
        for part in graph.walk():
            self._learn(part)

    def _learn(self, graph: Graph) -> None:
        values: dict[str, object] = dict(graph.constants)
        for node in graph.nodes:
            for at, name in enumerate(node.inputs):
                self._readers.setdefault(name, []).append((node, at))
            if node.op == "Constant" and node.outputs:
                values[node.outputs[0]] = node.attributes.get("value")
        self._producers |= graph.producers
        self._constants |= {n: v for n, v in values.items() if isinstance(v, np.ndarray)}
        types = graph.types.items()
        self.shapes |= {n: t.shape for n, t in types if isinstance(t, TensorType) and t.shape}
        self.shapes |= {n: v.shape for n, v in values.items() if isinstance(v, np.ndarray)}

    def role(self, name: str, dtype: DType, rank: int) -> Role:
        uses = list(self._uses(name))
        places = {f"{node.op}:{at}" for node, at in uses}
        words = set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
        if dtype not in FLOATS:
            if counts := [self._index_count(node) for node, at in uses if _indexes(node, at)]:
                return Role("index", min(counts))
            if rank <= 1 and words & {"len", "lens", "length", "lengths", "seqlens"}:
                return Role("length")
        if words & {"mask", "masks"}:
            return Role("mask")
        for kind, known in (_FLOAT_USES if dtype in FLOATS else _INTEGER_USES).items():
            if not places.isdisjoint(known.split()):
                return Role(kind)
        if dtype in FLOATS:
            return Role("fraction" if words & {"scale", "scales", "temperature"} else "any")
        choices = (self._compared_with(node, at) for node, at in uses if rank <= 1)
        return next((Role("choice", value) for value in choices if value is not None), Role())

    def needed_size(self, name: str, axis: int, rank: int) -> int | None:
        """The size that a weight demands of an axis: a Conv's channels, or a product's depth."""
        for node, at in self._readers.get(name, ()):
            weight = self._shape(node.inputs[1]) if at == 0 and len(node.inputs) > 1 else ()
            size: object = None
            if len(weight) < 2:
                continue
            if node.op == "Conv" and axis == 1 and _integer(node, "group", 1) == 1:
                size = weight[1]
            elif node.op in ("MatMul", "Gemm") and axis == rank - 1:
                size = weight[-1 if _integer(node, "transB") else -2]
            if isinstance(size, int):
                return size
        return None

    def _uses(self, name: str) -> Iterator[tuple[Node, int]]:
        pending, seen = [name], {name, ""}
        while pending:
            for node, at in self._readers.get(pending.pop(), ()):
                yield node, at
                if node.op in _MOVERS and (at == 0 or node.op == "Concat"):
                    pending += [output for output in node.outputs if output not in seen]
                    seen.update(node.outputs)

    def _shape(self, name: str) -> tuple[Dim, ...]:
        """Find a value's shape. Weights may reach their use through a conversion or two."""
        for _ in range(3):
            node = self._producers.get(name)
            if node and node.inputs and node.op in ("Cast", "Identity", "DequantizeLinear"):
                name = name if name in self.shapes else node.inputs[0]
        return self.shapes.get(name, ())

    def _index_count(self, node: Node) -> int:
        """Count the valid indices of a lookup.

        Where the size is not known, only the index 0 is safe.
        """
        shape = self._shape(node.inputs[0])
        axis = 1 if node.op.endswith("Loss") else _integer(node, "axis")
        if not -len(shape) <= axis < len(shape):
            return 1
        sizes = shape if node.op.endswith("ND") else (shape[axis],)
        return max(1, min(size if isinstance(size, int) else 1 for size in sizes))

    def _compared_with(self, node: Node, at: int) -> int | None:
        other = self._constants.get(node.inputs[at - 1]) if node.op == "Equal" else None
        is_number = other is not None and other.size == 1 and other.dtype.kind in "iu"
        return int(other.item()) if other is not None and is_number else None


def _integer(node: Node, attribute: str, default: int = 0) -> int:
    """Read an integer attribute, with a default.

    Nodes have not been checked yet, so an attribute may be anything.
    """
    value = node.attributes.get(attribute)
    return value if isinstance(value, int) else default


def _indexes(node: Node, at: int) -> bool:
    return at == 1 and node.op in _INDEXERS
