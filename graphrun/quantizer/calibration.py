"""Record the ranges, dtypes and costs of a model's values as it runs on the user's inputs."""

from collections.abc import Sequence

import numpy as np

from graphrun.interpreter import Visit
from graphrun.ir import Node, Tensor, TensorType, Value
from graphrun.ir.dtypes import DType
from graphrun.passes.costs import flops
from graphrun.quantizer.activations import Activations, multiplied_rows


class Calibration:
    """A visitor of runs. It learns only of nodes that run, in subgraphs too."""

    def __init__(self) -> None:
        # The least and the greatest finite element of each float32 value, and zero between them.
        self.ranges: dict[str, tuple[float, float]] = {}
        self.dtypes: dict[Node, dict[str, DType]] = {}
        self.flops: dict[Node, int] = {}
        # The name of the weight that each of these products and convolutions reads.
        self.watched: dict[Node, str] = {}
        self.activations: dict[str, Activations] = {}

    def __call__(self, visit: Visit) -> Sequence[Value]:
        node, outputs = visit.node, visit.outputs()
        named = zip((*node.inputs, *node.outputs), (*visit.inputs, *outputs), strict=True)
        tensors = {name: value for name, value in named if isinstance(value, np.ndarray)}
        self.dtypes[node] = {name: value.dtype for name, value in tensors.items()}
        types = {name: TensorType(value.dtype, value.shape) for name, value in tensors.items()}
        self.flops[node] = self.flops.get(node, 0) + (flops(node, types) or 0)
        weight = self.watched.get(node)
        for name, value in tensors.items():
            if value.dtype == np.float32 and not (name == weight and name in self.ranges):
                self._extend_range(name, value)
        if weight and visit.inputs[0].size:
            new = Activations.of(multiplied_rows(node, *visit.inputs[:2]))
            if new.is_usable:
                old = self.activations.get(weight)
                self.activations[weight] = old + new if old else new
        return outputs

    def is_float32(self, node: Node, name: str) -> bool:
        return self.dtypes[node].get(name) == np.float32

    def peak(self, name: str) -> float:
        """The largest finite magnitude that a value has had."""
        low, high = self.ranges.get(name, (0, 0))
        return max(-low, high)

    def _extend_range(self, name: str, value: Tensor) -> None:
        low, high = self.ranges.get(name, (0.0, 0.0))
        bounds = value.min(initial=low), value.max(initial=high)
        if not np.isfinite(bounds).all():
            return self._extend_range(name, value[np.isfinite(value)])
        self.ranges[name] = float(bounds[0]), float(bounds[1])
