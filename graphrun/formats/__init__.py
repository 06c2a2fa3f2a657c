"""Bytes to the graph and back. Each format's code is imported when a file first needs it."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, Union

from graphrun.errors import GraphrunError, LimitError
from graphrun.formats.json.lookup import OpLookup
from graphrun.formats.storage.files import file_data
from graphrun.ir import Program

if TYPE_CHECKING:
    from onnx import ModelProto

Source: TypeAlias = Union[str, os.PathLike[str], bytes, "ModelProto", dict[str, Any]]

# Nearly every binary model starts with the key of `ir_version`, which no text does.
_BINARY_START = b"\x08"


def read_program(source: Source, ops: OpLookup | None = None, *, weights: bool = True) -> Program:
    """A model from a file, from bytes, from a ModelProto or from parsed JSON.

    The content tells the format. `ops` gives the attribute types of a JSON graph's nodes. Without
    `weights`, large tensors that would take time to read may be stand-in zeros.
    """
    from onnx import ModelProto

    from graphrun.formats.onnx.reader import from_proto

    try:
        if isinstance(source, str | os.PathLike):
            return read_data(file_data(Path(source)), Path(source), ops, weights)
        if isinstance(source, bytes | bytearray | memoryview):
            return read_data(memoryview(bytes(source)), None, ops, weights)
        if isinstance(source, ModelProto):
            return from_proto(source, weights=weights)
        if isinstance(source, dict):
            from graphrun.formats.text_models import read_document

            return read_document(source, None, ops, weights)
    except RecursionError:
        raise LimitError("it nests deeper than Python can follow.") from None
    except MemoryError:
        raise LimitError("there is not enough memory to read it.") from None
    raise GraphrunError(
        "a model is a path, bytes, a ModelProto, an ExportedProgram or a JSON graph as a dict, "
        f"not {type(source).__name__}."
    )


def read_data(data: memoryview, path: Path | None, ops: OpLookup | None, weights: bool) -> Program:
    """Read a model from the contents of a file, as `read_program` does."""
    from graphrun.formats.onnx.reader import read_binary

    if data[:1] != _BINARY_START:
        from graphrun.formats.text_models import read_text

        if program := read_text(data, path, ops, weights):
            return program
    return read_binary(data, path, weights)


def write_program(program: Program, path: str | os.PathLike[str]) -> list[Path]:
    """Save a program in the format of the path's suffix, whole or not at all. Returns its files."""
    match model_suffix(path):
        case ".json":
            from graphrun.formats.json.writer import write_json as write
        case ".onnxtxt":
            from graphrun.formats.onnx.text_writer import write_onnx_text as write
        case _:
            from graphrun.formats.onnx.saving import write_onnx as write
    return write(program, Path(path))


def model_suffix(path: str | os.PathLike[str]) -> str:
    """The suffix of a model that is to be written, if it is one that we can write."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".onnx", ".json", ".onnxtxt"):
        raise GraphrunError(
            f"cannot tell which format to write {os.fspath(path)!r} in. "
            "End its name with .onnx, .json or .onnxtxt."
        )
    return suffix
