"""What was added to onnxruntime's own options, which have no way to read it back.

So onnxruntime is given a model with no nodes, whose inputs are the real model's and whose
initializers are empty. What it changes in that model is what the options hold.
"""

from functools import cache
from typing import Any

import numpy as np
from onnx import TensorProto, helper
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, SessionOptions

from graphrun.compat.options import NO_ADAPTERS, Overrides
from graphrun.errors import GraphrunError, cause_of
from graphrun.ir import Dim, Graph, TensorType

# For the time of the probe, so that no file is written.
_QUIET = {"optimized_model_filepath": "", "enable_profiling": False}


def overrides_in(options: Any, graph: Graph) -> Overrides:
    """Find the initializers and the sizes that were added to onnxruntime's `options`."""
    dims = _free_dims(graph)
    weights: dict[str, int] = {
        name: helper.np_dtype_to_tensor_dtype(value.dtype)
        for name, value in graph.constants.items()
        if isinstance(value, np.ndarray)
        and value.dtype.kind in "biuf"
        and value.dtype.isbuiltin == 1
    }
    settings = {name: getattr(options, name) for name in _QUIET}
    try:
        for name, value in _QUIET.items():
            setattr(options, name, value)
        probe = InferenceSession(_probe(dims, weights), options, ["CPUExecutionProvider"])
        sizes = [given.shape[0] for given in probe.get_inputs()]
        values = probe._sess.run(list(weights), {}, None) if weights else []
    except Exception as error:  # onnxruntime's errors have no common base.
        raise GraphrunError(
            "what was added to onnxruntime's SessionOptions cannot be read. Use graphrun's, "
            f"or call graphrun.patch_onnxruntime() first. ({cause_of(error)})"
        ) from None
    finally:
        for name, value in settings.items():
            setattr(options, name, value)
    found = Overrides(initializers={n: v for n, v in zip(weights, values, strict=True) if v.size})
    for (dim, denotation), size in zip(dims, sizes, strict=True):
        if isinstance(size, int) and isinstance(dim, str):
            found.sizes_by_name[dim] = size
        elif isinstance(size, int):
            found.sizes_by_denotation[denotation.lower()] = size
    return found


def refuse_adapters(run_options: Any) -> None:
    """Raise an error if onnxruntime's `RunOptions` holds an adapter, whose weights are inputs."""
    try:
        _session_without_weights().run(None, {"\t0": np.zeros(1, np.float32)}, run_options)
    except InvalidArgument:
        raise GraphrunError(NO_ADAPTERS) from None


@cache
def _session_without_weights() -> Any:
    options = SessionOptions()
    options.intra_op_num_threads = 1  # It starts no threads.
    return InferenceSession(_probe([(None, "")], {}), options, ["CPUExecutionProvider"])


def _free_dims(graph: Graph) -> list[tuple[Dim, str]]:
    """List each name and each denotation by itself, to tell by which one a size was set."""
    dims: dict[tuple[Dim, str], None] = {(None, ""): None}  # A model needs an output.
    for kind in graph.input_types.values():
        if isinstance(kind, TensorType):
            dims |= {(dim, ""): None for dim in kind.shape or () if isinstance(dim, str)}
            dims |= {(None, denotation): None for denotation in kind.dim_denotations if denotation}
    return list(dims)


def _probe(dims: list[tuple[Dim, str]], weights: dict[str, int]) -> bytes:
    """Build the model with no nodes that onnxruntime applies the options to."""
    inputs = [
        helper.make_tensor_value_info(f"\t{at}", TensorProto.FLOAT, [dim], "", [denotation])
        for at, (dim, denotation) in enumerate(dims)
    ]
    empties = [helper.make_tensor(name, code, [0], []) for name, code in weights.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in weights]
    graph = helper.make_graph([], "probe", inputs, inputs + outputs, empties)
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, ir_version=9, opset_imports=opsets).SerializeToString()
