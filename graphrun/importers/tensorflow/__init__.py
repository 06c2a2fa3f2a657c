"""TensorFlow's frozen graphs, SavedModel folders and TF.js graph models."""

import os
import re

from graphrun.errors import GraphrunError
from graphrun.formats.storage.files import decoded, file_data, opening_text
from graphrun.importers.request import ModelFile, Request
from graphrun.ir import Program

# Protobuf has no magic number. A GraphDef starts with a node, and that with its name and its op.
_GRAPH_DEF = re.compile(
    rb"\n[\x80-\xff]{0,4}[\x01-\x7f]\n[\x80-\xff]?[\x01-\x7f][\w./>-]+\x12[\x01-\x7f][\w>]"
)
_SAVED_MODEL = re.compile(rb"\x08\x01\x12[\x80-\xff]{0,4}[\x01-\x7f][\n\x12]")
_META_GRAPH = re.compile(rb"\n[\x80-\xff]{0,4}[\x01-\x7f]\x12[\x80-\xff]{0,4}[\x01-\x7f]\n")
INDEX_MAGIC = 0xDB4775248B80FB57.to_bytes(8, "little")
_TEXT_GRAPH_DEF = re.compile(r"(#[^\n]*\n\s*)*node\s*\{\s*name\s*:")
_TFJS = re.compile(r'"modelTopology"\s*:\s*\{')


def recognizes(file: ModelFile) -> bool:
    """Whether `file` is one of TensorFlow's kinds of file, or a folder that holds one."""
    return _container(_graph_file(file)) is not None


def read(file: ModelFile, request: Request) -> Program:
    """Import `file` with the reader for its kind."""
    from graphrun.importers.tensorflow import frozen, saved_model, tfjs

    file = _graph_file(file)
    match _container(file):
        case "saved_model":
            return saved_model.read(file, request)
        case "tfjs":
            return tfjs.read(file, request)
        case "text":
            return frozen.read_text(file, request)
        case "binary":
            return frozen.read(file, request)
    raise GraphrunError(
        "it is part of a TensorFlow checkpoint, which is not a whole model. "
        "Export one with tf.saved_model.save(model, folder), and give that folder."
    )


def _graph_file(file: ModelFile) -> ModelFile:
    """For a model's folder, the file in it that holds the graph."""
    if file.is_folder and file.path:
        for path in (file.path / "saved_model.pb", file.path / "model.json"):
            if os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises for some bad names.
                return ModelFile(file_data(path), path)
    return file


def _container(file: ModelFile) -> str | None:
    start, text = bytes(file.data[:1024]), opening_text(file.data)
    signs = {
        "binary": _GRAPH_DEF.match(start),
        "saved_model": _SAVED_MODEL.match(start)
        or getattr(file.path, "name", "") == "saved_model.pb",
        "checkpoint": _META_GRAPH.match(start) or file.data[-8:] == INDEX_MAGIC,
        "text": _TEXT_GRAPH_DEF.match(text),
        "tfjs": text.startswith("{") and _TFJS.search(decoded(file.data)),
    }
    return next((container for container, sign in signs.items() if sign), None)
