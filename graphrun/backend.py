"""ONNX's Backend API."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from graphrun.arguments import as_instance, as_integer, bad_argument
from graphrun.errors import require
from graphrun.model import Model, load

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class PreparedModel(BackendRep):
    def __init__(self, model: Model, outputs: Sequence[str]) -> None:
        self._model = model
        self._outputs = outputs

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a list in the order of the graph's inputs, a dict by name, or one array."""
        if not isinstance(inputs, Mapping):
            values = _as_list(inputs)
            names = self._model.inputs
            require(len(values) == len(names), f"expected {len(names)} inputs, not {len(values)}.")
            inputs = dict(zip(names, values, strict=True))
        results = self._model.run(inputs)
        return namedtupledict("Outputs", self._outputs)(*(results[name] for name in self._outputs))


class GraphrunBackend(Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return str(device).partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """The keywords `engine`, `threads`, `exact` and `limits` are those of `graphrun.load`.

        Here `exact` is the default: each node is rounded to its own dtype, as the standard has it.
        """
        require(cls.supports_device(device), f"graphrun runs on the CPU, not on {device!r}.")
        as_instance("model", model, onnx.ModelProto, "a ModelProto")
        options = {key: kwargs[key] for key in ("engine", "threads", "limits") if key in kwargs}
        prepared = load(model, exact=kwargs.get("exact", True), **options)
        return PreparedModel(prepared, [info.name for info in model.graph.output])

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        def untyped(names: Sequence[str]) -> list[onnx.ValueInfoProto]:
            return [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names) if name]

        as_instance("node", node, onnx.NodeProto, "a NodeProto")
        graph = onnx.helper.make_graph([node], "node", untyped(node.input), untyped(node.output))
        newest = onnx.defs.C.schema_version_map().get(node.domain, (1, 1))[1]
        version = as_integer("opset_version", kwargs.get("opset_version", newest), 1, 1 << 31)
        opset = onnx.helper.make_opsetid(node.domain, version)
        model = onnx.helper.make_model(graph, opset_imports=[opset])
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(filter(None, node.input), _as_list(inputs), strict=False))
        return cls.prepare(model, device, **kwargs).run(inputs)


def _as_list(inputs: Any) -> list[Any]:
    if not isinstance(inputs, Iterable):
        raise bad_argument("inputs", inputs, "a list, a dict by name or one array")
    return [inputs] if isinstance(inputs, np.ndarray) else list(inputs)


is_compatible = GraphrunBackend.is_compatible
prepare = GraphrunBackend.prepare
run_model = GraphrunBackend.run_model
run_node = GraphrunBackend.run_node
supports_device = GraphrunBackend.supports_device
