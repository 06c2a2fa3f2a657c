"""TensorFlow's frozen graphs, SavedModel folders and TF.js graph models."""

import re
from pathlib import Path

from graphrun.errors import require
from graphrun.formats.storage.files import file_data, opening_text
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
_TFJS = re.compile(
    r'\{.*"(modelTopology|weightsManifest|(graph|layers)-model|TensorFlow\.js Converter[^"]*)"',
    re.DOTALL,
)


def recognizes(file: ModelFile) -> bool:
    if file.is_folder:
        return _inside(file.path) is not None
    return _container(file.data) is not None


def read(file: ModelFile, request: Request) -> Program:
    from graphrun.importers.tensorflow import frozen, saved_model, tfjs

    if file.is_folder and (path := _inside(file.path)):
        file = ModelFile(file_data(path), path)
        container = "tfjs" if path.suffix == ".json" else "saved_model"
    else:
        container = _container(file.data) or ""
    require(
        container != "checkpoint",
        "it is part of a TensorFlow checkpoint, which is not a whole model. "
        "Export one with tf.saved_model.save(model, folder), and give that folder.",
    )
    readers = {"saved_model": saved_model.read, "tfjs": tfjs.read, "text": frozen.read_text}
    return readers.get(container, frozen.read)(file, request)


def _inside(folder: Path | None) -> Path | None:
    """The file that holds the graph, if the folder is a model's."""
    for pattern in ("saved_model.pb", "group1-shard1of*"):
        if folder and (found := next(folder.glob(pattern), None)):
            return found if found.suffix == ".pb" else folder / "model.json"
    return None


def _container(data: memoryview) -> str | None:
    start, text = bytes(data[:1024]), opening_text(data)
    signs = {
        "binary": _GRAPH_DEF.match(start),
        "saved_model": _SAVED_MODEL.match(start),
        "checkpoint": _META_GRAPH.match(start) or data[-8:] == INDEX_MAGIC,
        "text": _TEXT_GRAPH_DEF.match(text),
        "tfjs": _TFJS.match(text),
    }
    return next((container for container, sign in signs.items() if sign), None)
