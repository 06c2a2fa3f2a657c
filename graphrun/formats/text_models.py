"""Models that are text: the JSON graph, and ONNX as protobuf JSON, protobuf text or .onnxtxt."""

import re
from pathlib import Path
from typing import Any

import onnx

from graphrun.errors import require
from graphrun.formats.json.lookup import OpLookup
from graphrun.formats.onnx.reader import from_proto
from graphrun.formats.onnx.text import from_protobuf_json, from_protobuf_text, parse_onnx_text
from graphrun.formats.storage.files import decoded, opening_text, refuse_foreign
from graphrun.formats.storage.json_text import parse_json
from graphrun.ir import Program

_PROTOBUF_KEYS = {"graph", "irVersion", "opsetImport", "opset_import"}
_BY_ATHENA = re.compile(r'\{\s*"irVersion": "\d+",\s*"producerName": "Athena"')
_ONNX_TEXT = re.compile(r"(#[^\n]*\n\s*)*<\s*\w+\s*:")
_PROTOBUF_TEXT = re.compile(r"(#[^\n]*\n\s*)*(ir_version|producer_name|graph|opset_import)\s*[:{]")


def read_text(
    data: memoryview, path: Path | None, ops: OpLookup | None, weights: bool
) -> Program | None:
    """The model, or None if `data` is in none of the text formats."""
    refuse_foreign(data)
    opening, suffix = opening_text(data), path.suffix.lower() if path else ""
    if _PROTOBUF_TEXT.match(opening):
        return from_proto(from_protobuf_text(decoded(data)), path, weights)
    if _ONNX_TEXT.match(opening) or suffix in (".onnxtxt", ".onnxtext"):
        return from_proto(parse_onnx_text(decoded(data)), path, weights)
    if opening.startswith(("{", "//", "/*")) or suffix == ".json":
        return read_document(_parsed(decoded(data)), path, ops, weights)
    return None


def _parsed(text: str) -> Any:
    require(
        not (_BY_ATHENA.match(text) and '"opType": "BatchNormalization"' in text),
        "athena's export writes batch normalization as broken JSON, and leaves out its running "
        "mean and variance. Fold it into the layer before it, and export again.",
    )
    return parse_json(text)


def read_document(document: Any, path: Path | None, ops: OpLookup | None, weights: bool) -> Program:
    """Read parsed JSON as a JSON graph, or as ONNX in protobuf's JSON form."""
    require(isinstance(document, dict), 'a graph must be an object with "nodes" and "outputs".')
    if "nodes" not in document and not _PROTOBUF_KEYS.isdisjoint(document):
        model = from_protobuf_json(document, onnx.ModelProto())
        if model.producer_name == "Athena":
            from graphrun.formats.athena import repaired

            model = repaired(model)
        return from_proto(model, path, weights)
    from graphrun.formats.json.reader import read_json_graph

    return read_json_graph(document, path, ops)
