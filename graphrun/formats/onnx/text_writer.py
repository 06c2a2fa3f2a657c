"""Saving a model as .onnxtxt. What that syntax has no place for is written as comments."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from graphrun.errors import GraphrunError, counted, require
from graphrun.formats.onnx.reader import from_proto
from graphrun.formats.onnx.text import parse_onnx_text, printed_onnx_text
from graphrun.formats.onnx.writer import to_proto
from graphrun.formats.storage.atomic import write_text
from graphrun.formats.storage.notes import note
from graphrun.ir import Graph, Notes, Program, TensorType


def write_onnx_text(program: Program, path: Path) -> list[Path]:
    """Write the text only if reading it back gives the same model."""
    model = to_proto(program)
    original = from_proto(model)
    try:
        text = printed_onnx_text(model)
        reread = from_proto(parse_onnx_text(text))
        is_faithful = list(_meaning(reread)) == list(_meaning(original))
    except (GraphrunError, ValueError, RuntimeError):
        is_faithful = False
    require(is_faithful, "ONNX's text format cannot hold this model exactly. Use .json or .onnx.")
    kept = set(_annotations(reread))
    lost = [line for line in _annotations(original) if line not in kept]
    write_text(path, "".join([text, "\n", *(f"# {line}\n" for line in lost)]))
    if lost:
        note(
            f"{path} ends with {counted(len(lost), 'comment')} for the doc strings and metadata "
            "that ONNX's text format has no place for. Loading it skips them; .json keeps them."
        )
    return [path]


def _graphs(program: Program) -> Iterator[Graph]:
    for top in (program.graph, *(function.body for function in program.functions)):
        yield from top.walk()


def _meaning(program: Program) -> Iterator[object]:
    """What a model computes and carries, whichever way its tensors are stored."""
    yield program.notes.extra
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


def _annotations(program: Program) -> Iterator[str]:
    """A line for each doc string, metadata entry and denotation."""
    yield from _lines("the model", program.notes)
    for graph in _graphs(program):
        yield from _lines(f"graph {graph.name!r}", graph.notes)
        for node in graph.nodes:
            yield from _lines(str(node), node.notes)
        for name, notes in graph.value_notes.items():
            yield from _lines(f"value {name!r}", notes)
        for name, kind in graph.types.items():
            if isinstance(kind, TensorType) and (kind.denotation or kind.dim_denotations):
                yield f"value {name!r}, denotations: {[kind.denotation, *kind.dim_denotations]}"


def _lines(owner: str, notes: Notes) -> Iterator[str]:
    texts = {"doc": notes.doc} if notes.doc else {}
    texts |= {f"metadata {key!r}": text for key, text in notes.metadata.items()}
    texts |= {f"doc of {key!r}": text for key, text in notes.attribute_docs.items()}
    return (f"{owner}, {key}: {json.dumps(x, ensure_ascii=False)}" for key, x in texts.items())
