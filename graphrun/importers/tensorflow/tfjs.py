"""A TF.js graph model: a GraphDef in JSON, with its constants in shards beside it."""

import math
from collections.abc import Container, Iterator
from functools import partial
from typing import Any

import msgspec
import numpy as np
from google.protobuf import json_format

from graphrun.errors import GraphrunError, listing, located, printable, require
from graphrun.formats.failures import damaged
from graphrun.formats.storage.external import ExternalFiles
from graphrun.formats.storage.files import decoded, refuse_placeholder
from graphrun.formats.storage.json_text import parse_json
from graphrun.importers.request import ModelFile, Request
from graphrun.importers.tensorflow.frozen import graph_program
from graphrun.importers.tensorflow.functions import flattened, value_name
from graphrun.importers.tensorflow.schema import MESSAGES, raw_tensor
from graphrun.ir import Program, Tensor
from graphrun.ir.dtypes import STRING, dtype_named
from graphrun.limits import check_deadline, reserve


class _WeightEncoding(msgspec.Struct):
    """How a tensor is stored: as `dtype` and, for integers, as steps of `scale` from `min`."""

    dtype: str
    scale: float | None = None
    min: float = 0


class _WeightEntry(msgspec.Struct):
    name: str
    shape: tuple[int, ...]
    dtype: str
    quantization: _WeightEncoding | None = None


class _WeightGroup(msgspec.Struct):
    paths: list[str]
    weights: list[_WeightEntry]


class _TensorInfo(msgspec.Struct):
    name: str = ""


class _ModelSignature(msgspec.Struct):
    outputs: dict[str, _TensorInfo] = {}


class _Metadata(msgspec.Struct):
    signature: _ModelSignature | None = None


class _ModelJson(msgspec.Struct, rename="camel"):
    """model.json. Older converters put the signature among the user's metadata."""

    model_topology: dict[str, Any]
    weights_manifest: list[_WeightGroup] = []
    signature: _ModelSignature | None = None
    user_defined_metadata: _Metadata | None = None


def read(file: ModelFile, request: Request) -> Program:
    """Import a model.json, with the shards that it names."""
    content = parse_json(decoded(file.data))
    try:
        document = msgspec.convert(content, _ModelJson)
    except msgspec.ValidationError as error:
        raise damaged("TF.js", printable(str(error))) from None
    graph, files = _graph_def(document.model_topology), ExternalFiles(file.path)
    weights = {
        name: partial(np.asarray, tensor)
        for group in document.weights_manifest
        for name, tensor in _weights(group, files)
    }
    _check_constants(graph, weights)
    signature = document.signature or (document.user_defined_metadata or _Metadata()).signature
    listed = signature.outputs if signature else {}
    outputs = sorted(value_name(tensor.name or key) for key, tensor in listed.items())
    return graph_program(file, flattened(graph, weights), request, outputs)


def _graph_def(topology: dict[str, Any]) -> Any:
    require(
        "node" in topology,
        "it is a TF.js layers model, which holds Keras layers but no graph. Convert it first: "
        "tensorflowjs_converter --input_format tfjs_layers_model "
        "--output_format keras_saved_model model.json FOLDER",
    )
    try:
        return json_format.ParseDict(topology, MESSAGES["GraphDef"](), ignore_unknown_fields=True)
    except json_format.ParseError as error:
        raise damaged("TF.js", printable(str(error)[:200])) from None


def _check_constants(graph: Any, stored: Container[str]) -> None:
    """Refuse a constant that has no values, here or in a shard. It would read as zeros."""
    in_functions = (node for function in graph.library.function for node in function.node_def)
    for node in (*graph.node, *in_functions):
        if node.op == "Const" and node.name not in stored:
            fields = {field.name for field, _ in node.attr["value"].tensor.ListFields()}
            require(
                fields - {"dtype", "tensor_shape"},
                f"its weightsManifest lacks the constant {node.name!r}. Convert the model again.",
            )


def _weights(group: _WeightGroup, files: ExternalFiles) -> Iterator[tuple[str, Tensor]]:
    """Read a group's tensors, which follow each other across the ends of its shards."""
    shards = [files.whole(path) for path in group.paths]
    reserve([sum(map(len, shards))])
    data, end = memoryview(b"".join(shards)), 0

    def take(count: int) -> memoryview:
        nonlocal end
        check_deadline()
        end += count
        if not 0 <= count <= end <= len(data):
            _refuse_shards(group.paths, shards)
        return data[end - count : end]

    for entry in group.weights:
        shape, packing, dtype = entry.shape, entry.quantization, dtype_named(entry.dtype)
        require(min(shape, default=0) >= 0, f"the weight {entry.name!r} has a negative size.")
        if dtype == STRING:
            lengths = (int.from_bytes(take(4), "little") for _ in range(math.prod(shape)))
            texts = [str(take(length), "utf-8", "replace") for length in lengths]
            yield entry.name, np.array(texts, STRING).reshape(shape)
            continue
        stored = dtype_named(packing.dtype) if packing else dtype
        tensor = raw_tensor(take(math.prod(shape) * stored.itemsize), stored, shape)
        if packing and packing.scale is not None:
            tensor = tensor.astype(np.float64) * packing.scale + packing.min
            tensor = tensor if dtype.kind == "f" else np.round(tensor)
        yield entry.name, np.asarray(tensor, dtype)
    if end != len(data):
        _refuse_shards(group.paths, shards)


def _refuse_shards(paths: list[str], shards: list[memoryview]) -> None:
    for path, shard in zip(paths, shards, strict=True):
        with located(repr(path)):
            refuse_placeholder(shard)
    raise GraphrunError(
        f"its weights in {listing(paths)} are not as long as its weightsManifest says. "
        "A shard is cut short, or belongs to another model."
    )
