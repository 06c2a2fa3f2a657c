"""Saving a model as .onnxtxt."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from graphrun.errors import GraphrunError, require
from graphrun.formats.onnx.reader import from_proto
from graphrun.formats.onnx.text import parse_onnx_text, printed_onnx_text
from graphrun.formats.onnx.text_notes import notes_of_parts
from graphrun.formats.onnx.writer import to_proto
from graphrun.formats.storage.atomic import write_text
from graphrun.ir import Graph, Program


def write_onnx_text(program: Program, path: Path) -> list[Path]:
    """Write the text only if reading it back gives the same model."""
    model = to_proto(program)
    original = from_proto(model)
    try:
        text = printed_onnx_text(model)
        reread = parse_onnx_text(text)
        has_notes = notes_of_parts(reread) == notes_of_parts(model)
        is_faithful = has_notes and list(_meaning(from_proto(reread))) == list(_meaning(original))
    except (GraphrunError, ValueError, RuntimeError):
        is_faithful = False
    require(is_faithful, "ONNX's text format cannot hold this model exactly. Use .json or .onnx.")
    write_text(path, f"{text}\n")
    return [path]


def _graphs(program: Program) -> Iterator[Graph]:
    for top in (program.graph, *(function.body for function in program.functions)):
        yield from top.walk()


def _meaning(program: Program) -> Iterator[object]:
    """What a model computes and carries, whichever way its tensors are stored."""
    yield program.notes
    for graph in _graphs(program):
        yield graph.inputs, graph.outputs, graph.notes.extra
        yield from ((name, _content(value)) for name, value in graph.constants.items())
        yield from ((name, notes.extra) for name, notes in graph.value_notes.items() if notes.extra)
        for node in graph.nodes:
            yield node.full_op, node.inputs, node.outputs, *node.attributes, node.notes.extra
            yield from (
                _content(x) for key, x in node.attributes.items() if key not in node.subgraphs
            )


def _content(value: object) -> object:
    if not isinstance(value, np.ndarray):
        return repr(value)
    return value.dtype, value.shape, value.tolist() if value.dtype == object else value.tobytes()
