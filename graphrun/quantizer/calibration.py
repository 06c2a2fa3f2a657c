"""What the model's values are like on the user's inputs."""

import math
from collections.abc import Sequence

import numpy as np

from graphrun.interpreter import Visit
from graphrun.ir import Node, Tensor, TensorType, Value
from graphrun.ir.dtypes import DType
from graphrun.passes.costs import flops

_MOST_ROWS = 256


class Calibration:
    """A visitor of runs. It learns only of nodes that run, in subgraphs too."""

    def __init__(self) -> None:
        # The least and the greatest finite element of each float32 value, and zero between them.
        self.ranges: dict[str, tuple[float, float]] = {}
        self.dtypes: dict[Node, dict[str, DType]] = {}
        self.flops: dict[Node, int] = {}
        # For each product and convolution, three rows: for each channel of its first input, the
        # number of elements, their sum, and the sum of their squares.
        self.sums: dict[Node, Tensor] = {}
        # For each product, some rows of that input.
        self.rows: dict[Node, Tensor] = {}

    def __call__(self, visit: Visit) -> Sequence[Value]:
        node, outputs = visit.node, visit.outputs()
        named = zip((*node.inputs, *node.outputs), (*visit.inputs, *outputs), strict=True)
        tensors = {name: value for name, value in named if isinstance(value, np.ndarray)}
        self.dtypes[node] = {name: value.dtype for name, value in tensors.items()}
        types = {name: TensorType(value.dtype, value.shape) for name, value in tensors.items()}
        self.flops[node] = self.flops.get(node, 0) + (flops(node, types) or 0)
        for name, value in tensors.items():
            if value.dtype == np.float32:
                self._widen(name, value)
        if node.full_op in ("MatMul", "Gemm", "Conv") and self.is_float32(node, node.inputs[0]):
            self._add_sums(node, visit.inputs[0])
        return outputs

    def is_float32(self, node: Node, name: str) -> bool:
        return self.dtypes[node].get(name) == np.float32

    def peak(self, name: str) -> float:
        low, high = self.ranges.get(name, (0, 0))
        return max(-low, high)

    def _widen(self, name: str, value: Tensor) -> None:
        low, high = self.ranges.get(name, (0.0, 0.0))
        bounds = value.min(initial=low), value.max(initial=high)
        if not np.isfinite(bounds).all():
            return self._widen(name, value[np.isfinite(value)])
        self.ranges[name] = float(bounds[0]), float(bounds[1])

    def _add_sums(self, node: Node, x: Tensor) -> None:
        channels = np.moveaxis(x, 1 if node.op == "Conv" else -1, 0)
        rest = tuple(range(1, x.ndim))
        counts = np.full(len(channels), math.prod(channels.shape[1:]))
        squares = np.square(channels, dtype=np.float64).sum(axis=rest)
        sums = np.stack([counts, channels.sum(axis=rest, dtype=np.float64), squares])
        earlier = self.sums.get(node)
        is_alike = earlier is not None and earlier.shape == sums.shape
        self.sums[node] = earlier + sums if is_alike else sums
        rows = (
            np.zeros((0, len(channels)), x.dtype)
            if node.op == "Conv" or not x.size
            else x.reshape(-1, len(channels))
        )
        rows = np.concatenate([self.rows[node], _thinned(rows)] if is_alike else [rows])
        self.rows[node] = _thinned(rows).copy()


def _thinned(rows: Tensor) -> Tensor:
    return rows[:: max(1, -(-len(rows) // _MOST_ROWS))]
