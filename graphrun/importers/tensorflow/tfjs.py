"""A TF.js graph model: a GraphDef in JSON, with its constants in shards beside it."""

import math
from collections.abc import Container, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from google.protobuf import json_format

from graphrun.errors import GraphrunError, listing, located, require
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


def read(file: ModelFile, request: Request) -> Program:
    document = parse_json(decoded(file.data))
    topology = document.get("modelTopology") or {}
    require(
        "node" in topology,
        "it is a TF.js layers model, which holds Keras layers but no graph. Convert it first: "
        "tensorflowjs_converter --input_format tfjs_layers_model "
        "--output_format keras_saved_model model.json FOLDER",
    )
    graph = json_format.ParseDict(topology, MESSAGES["GraphDef"](), ignore_unknown_fields=True)
    files = ExternalFiles(file.path)
    weights = {
        name: partial(np.asarray, tensor)
        for group in document.get("weightsManifest", ())
        for name, tensor in _weights(group, files)
    }
    _check_constants(graph, weights)
    holder = document if "signature" in document else document.get("userDefinedMetadata", {})
    listed = (holder.get("signature") or {}).get("outputs", {})
    outputs = sorted(value_name(tensor.get("name", key)) for key, tensor in listed.items())
    return graph_program(file, flattened(graph, weights), request, outputs)


def _check_constants(graph: Any, stored: Container[str]) -> None:
    """A constant with no values, here or in a shard, would read as zeros."""
    in_functions = (node for function in graph.library.function for node in function.node_def)
    for node in (*graph.node, *in_functions):
        if node.op == "Const" and node.name not in stored:
            fields = {field.name for field, _ in node.attr["value"].tensor.ListFields()}
            require(
                fields - {"dtype", "tensor_shape"},
                f"its weightsManifest lacks the constant {node.name!r}. Convert the model again.",
            )


def _weights(group: Mapping[str, Any], files: ExternalFiles) -> Iterator[tuple[str, Tensor]]:
    """A group's tensors follow each other, across the ends of its shards."""
    shards = [files.whole(path) for path in group["paths"]]
    reserve([sum(map(len, shards))])
    data, end = memoryview(b"".join(shards)), 0

    def take(count: int) -> memoryview:
        nonlocal end
        check_deadline()
        end += count
        if not 0 <= count <= end <= len(data):
            _refuse_shards(group["paths"], shards)
        return data[end - count : end]

    for entry in group["weights"]:
        shape, packing = tuple(entry["shape"]), entry.get("quantization", {})
        dtype = dtype_named(entry["dtype"])
        if dtype == STRING:
            lengths = (int.from_bytes(take(4), "little") for _ in range(math.prod(shape)))
            texts = [str(take(length), "utf-8", "replace") for length in lengths]
            yield entry["name"], np.array(texts, STRING).reshape(shape)
            continue
        stored = dtype_named(packing.get("dtype", entry["dtype"]))
        tensor = raw_tensor(take(math.prod(shape) * stored.itemsize), stored, shape)
        if "scale" in packing:
            tensor = tensor.astype(np.float64) * packing["scale"] + packing["min"]
            tensor = tensor if dtype.kind == "f" else np.round(tensor)
        yield entry["name"], np.asarray(tensor, dtype)
    if end != len(data):
        _refuse_shards(group["paths"], shards)


def _refuse_shards(paths: list[str], shards: list[memoryview]) -> None:
    for path, shard in zip(paths, shards, strict=True):
        with located(repr(path)):
            refuse_placeholder(shard)
    raise GraphrunError(
        f"its weights in {listing(paths)} are not as long as its weightsManifest says. "
        "A shard is cut short, or belongs to another model."
    )
