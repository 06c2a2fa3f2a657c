"""The forms of `-i`: FILE, NAME=FILE and NAME=JSON."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from graphrun.errors import GraphrunError, located
from graphrun.formats.inputs.feeds import as_input, check_input_name
from graphrun.formats.inputs.tensor_files import (
    SUFFIXES,
    images_in,
    input_from_json,
    is_image,
    read_input,
    read_values,
    refuse_unused_scaling,
    values_from_json,
)
from graphrun.formats.storage.json_text import parse_json
from graphrun.formats.tables.columns import TableInputs
from graphrun.ir import Graph, Value

_JSON_START = re.compile(r'\s*([\[{"]|(-?[\d.][\d.eE+-]*|true|false|null|NaN|-?Infinity)\s*$)')


def read_sources(sources: Iterable[str], graph: Graph) -> dict[str, Value]:
    """The inputs that `sources` give. One given by name overrides the same in a file of many."""
    unnamed: dict[str, Value] = {}
    named: dict[str, Value] = {}
    parts = [_split(source, graph) for source in sources]
    # A table comes last, as it needs no column for what the others give.
    for name, text in sorted(parts, key=lambda part: not part[0] and _is_table(part[1])):
        if name is None:
            values = _read_unnamed(text, graph, [*named, *unnamed])
        else:
            values = _read_named(name, text, graph)
        group = unnamed if name is None else named
        for repeated in values.keys() & group.keys():
            raise GraphrunError(f"the input {repeated!r} is given twice. Leave one out.")
        group |= values
    return unnamed | named


def is_source(text: str) -> bool:
    """Whether `text` has one of the forms of `-i`, as opposed to being a bare name."""
    is_path = os.path.lexists(os.path.expanduser(text)) or text.lower().endswith(SUFFIXES)  # noqa: PTH111
    return "=" in text or is_path or is_image(text) or _is_json(text)


def _split(source: str, graph: Graph) -> tuple[str | None, str]:
    """Split NAME=VALUE, given that names, paths and JSON may all hold an equals sign."""
    for sign in re.finditer("=", source):
        if (name := source[: sign.start()].strip()) in graph.input_types:
            return name, source[sign.end() :]
    name, equals, text = source.partition("=")
    if not equals or os.path.lexists(source) or _is_json(source):
        return None, source
    check_input_name(graph, name)
    return name, text


def _is_table(path: str) -> bool:
    return path.lower().endswith((".csv", ".tsv", ".txt", ".parquet"))


def _is_json(text: str) -> bool:
    is_file = os.path.lexists(text) or text.lower().endswith(SUFFIXES) or is_image(text)
    return not is_file and bool(_JSON_START.match(text))


def _read_unnamed(text: str, graph: Graph, given: list[str]) -> dict[str, Value]:
    if not _is_json(text):
        return read_values(os.path.expanduser(text), graph, given)  # noqa: PTH111
    with located("the text after -i"):
        refuse_unused_scaling(graph)
        return values_from_json(parse_json(text), graph)


def _read_named(name: str, text: str, graph: Graph) -> dict[str, Value]:
    declared = graph.types.get(name)
    path = Path(os.path.expanduser(text))  # noqa: PTH111 - A shell leaves a ~ that follows NAME=.
    with located(f"input {name!r}"):
        if not (is_image(path) or images_in(path)):
            refuse_unused_scaling(graph)
        if _is_json(text):
            value = input_from_json(parse_json(text), declared, TableInputs.one(graph, name))
            return {name: as_input(graph, name, value)}
        if not text or ("," in text and not os.path.lexists(text) and _is_json(f"[{text}]")):
            raise GraphrunError(f"give a file, or JSON in brackets, as in {name}=[1,2,3].")
        return {name: read_input(path, graph, name)}
