"""A SavedModel: one signature of its graph, with the checkpoint's values for its variables."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from graphrun.errors import require
from graphrun.formats.failures import damaged
from graphrun.formats.storage.external import ExternalFiles
from graphrun.formats.storage.files import refuse_placeholder
from graphrun.importers.request import ModelFile, Request, choice_of_signature
from graphrun.importers.source import SourceNode
from graphrun.importers.tensorflow.checkpoint import Checkpoint
from graphrun.importers.tensorflow.dataflow import Dataflow, node_name, port
from graphrun.importers.tensorflow.functions import LazyTensor, flattened, value_name
from graphrun.importers.tensorflow.interface import program
from graphrun.importers.tensorflow.schema import parsed, shape_of
from graphrun.ir import Program
from graphrun.ir.dtypes import STRING
from graphrun.ir.names import Names

_DEFAULT = "serving_default"


def read(file: ModelFile, request: Request) -> Program:
    """Import the graph that is tagged for serving."""
    refuse_placeholder(file.data)
    graphs = parsed("SavedModel", file.data).meta_graphs
    require(graphs, "it holds no graph. Download or export it again.")
    meta = next((graph for graph in graphs if graph.meta_info_def.tags == ["serve"]), graphs[0])
    signature = _signature(meta, request)
    nodes = {node.name: node for node in flattened(meta.graph_def)}
    files = ExternalFiles(file.path)
    _restore(nodes, meta.saver_def.restore_op_name, Checkpoint(files))
    for asset in _assets(meta):
        path = np.array(f"assets/{asset.filename}", STRING)
        _make_constant(nodes, node_name(asset.tensor_info.name), partial(np.asarray, path))
    inputs, outputs = {}, {}
    for key, tensor in sorted(signature.inputs.items()):
        inputs[key] = _value(key, tensor)
        if node := nodes.get(node_name(inputs[key])):
            declared = {"dtype": tensor.dtype, "shape": shape_of(tensor.tensor_shape)}
            nodes[node.name] = replace(node, attributes=declared)
    names = Names(inputs)  # An output may have the key of an input.
    for key, tensor in sorted(signature.outputs.items()):
        outputs[names.fresh(key)] = _value(key, tensor)
    return program([*nodes.values()], inputs, outputs, request, files)


def _make_constant(nodes: dict[str, SourceNode], name: str, load: LazyTensor) -> None:
    """Give a variable or a placeholder its value. It keeps the shape that it declares."""
    if name in nodes:
        attributes = {"value": load, "shape": nodes[name].attributes.get("shape")}
        nodes[name] = SourceNode("Const", name, attributes=attributes)


def _assets(meta: Any) -> list[Any]:
    """The files in the folder `assets`. TensorFlow 1 lists them in a collection."""
    packed = meta.collection_def["saved_model_assets"].any_list.value
    return [*meta.asset_file_def, *(parsed("AssetFileDef", item.value) for item in packed)]


def _signature(meta: Any, request: Request) -> Any:
    """Choose the signature. Several may share their outputs' keys, so values' names count too."""
    keys = [key for key in meta.signature_def if not key.startswith("__")]
    keys.sort(key=lambda key: (key != _DEFAULT, key))
    require(keys, "it has no signature. Save it with tf.saved_model.save(model, folder, function).")
    outputs = {key: meta.signature_def[key].outputs for key in keys}
    values = {key: sorted(value_name(x.name) for x in outputs[key].values()) for key in keys}
    chosen = request.signature({key: [*outputs[key], *values[key]] for key in keys})
    require(
        chosen or keys[0] == _DEFAULT or len(keys) == 1,
        f"it has several signatures and no {_DEFAULT!r}. {choice_of_signature(values)}",
    )
    return meta.signature_def[chosen or keys[0]]


def _value(key: str, tensor: Any) -> str:
    """The `node:index` of an input or an output of a signature."""
    require(tensor.name, f"{key!r} of its signature is sparse or ragged. Export dense tensors.")
    return value_name(tensor.name)


def _restore(nodes: dict[str, SourceNode], restore: str, checkpoint: Checkpoint) -> None:
    """Give variables and mutable tables their values, as the graph's op `restore` would."""
    flow, names = Dataflow([*nodes.values()]), Names(nodes)

    def stored(value: str) -> LazyTensor | None:
        """The loader of `value`, if the graph reads it from the checkpoint."""
        reader = flow.producer(value := flow.origin(value))
        keys = flow.constant(reader.inputs[1]) if reader and reader.op == "RestoreV2" else None
        if keys is not None and port(value) >= keys.size:
            raise damaged("TensorFlow", f"{reader} reads more values than it has keys")
        return None if keys is None else partial(checkpoint.tensor, str(keys.ravel()[port(value)]))

    for node in flow.upstream([node_name(restore)]):
        if node.op in ("Assign", "AssignVariableOp") and (load := stored(node.inputs[1])):
            _make_constant(nodes, node_name(flow.origin(node.inputs[0])), load)
        elif node.op == "LookupTableImportV2" and all(loads := [*map(stored, node.inputs[1:])]):
            parts = [
                SourceNode("Const", names.fresh(node.name), (), (), {"value": x}) for x in loads
            ]
            nodes |= {part.name: part for part in parts}
            nodes[node.name] = replace(
                node, inputs=[*node.inputs[:1], *(f"{x.name}:0" for x in parts)]
            )
