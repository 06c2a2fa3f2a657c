"""The contents of lookup tables, which TensorFlow fills in when it loads a model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import PureWindowsPath

import numpy as np

from graphrun.errors import GraphrunError, counted, located, require
from graphrun.formats.storage.external import ExternalFiles
from graphrun.formats.storage.files import refuse_placeholder
from graphrun.importers.source import SourceNode
from graphrun.importers.tensorflow.dataflow import Dataflow, node_name
from graphrun.importers.tensorflow.schema import dtype_of
from graphrun.ir import Tensor
from graphrun.ir.dtypes import STRING

TABLES = ("HashTable", "HashTableV2", "MutableHashTableV2")
_FROM_TENSORS = ("InitializeTable", "InitializeTableV2", "LookupTableImport", "LookupTableImportV2")
_FROM_FILE = ("InitializeTableFromTextFile", "InitializeTableFromTextFileV2")
# In place of a column's number.
_WHOLE_LINE, _LINE_NUMBER = -2, -1


def with_filled_tables(nodes: Sequence[SourceNode], files: ExternalFiles) -> list[SourceNode]:
    """Give each table its keys and values as inputs, or an attribute `read` that loads them."""
    flow = Dataflow(nodes)
    fills = {
        node_name(flow.origin(node.inputs[0])): node
        for node in nodes
        if node.op in (*_FROM_TENSORS, *_FROM_FILE) and len(node.inputs) > 1
    }
    for node in nodes:  # It may run when the model loads, so that the stored contents are not all.
        if node.op == "LookupTableInsertV2" and node.inputs:
            fills.pop(node_name(flow.origin(node.inputs[0])), None)

    def filled(table: SourceNode) -> SourceNode:
        fill = fills[table.name]
        if fill.op in _FROM_TENSORS:
            return replace(table, inputs=fill.inputs[1:])
        return replace(table, attributes={"read": partial(_from_file, flow, table, fill, files)})

    return [filled(x) if x.op in TABLES and x.name in fills else x for x in nodes]


def _from_file(
    flow: Dataflow, table: SourceNode, fill: SourceNode, files: ExternalFiles
) -> list[Tensor]:
    """The keys and the values in a vocabulary file, which has one entry on each line."""
    data = files.whole(path := _path(flow, fill.inputs[1]))
    with located(repr(path)):
        refuse_placeholder(data)
        # TensorFlow drops every carriage return, and ends lines only at a line feed.
        text = str(data, "utf-8", "replace").replace("\r", "")
        lines = text.removesuffix("\n").split("\n") if text else []
        if (count := fill.attributes.get("vocab_size", -1)) >= 0:
            require(
                len(lines) >= count, f"it has {counted(len(lines), 'line')}, and not {count:,}."
            )
            lines = lines[:count]
        if "" in lines:
            raise GraphrunError(f"line {lines.index('') + 1:,} is empty.")
        return [_column(lines, part, table, fill) for part in ("key", "value")]


def _path(flow: Dataflow, value: str) -> str:
    """Where the file lies in the model's folder. A frozen graph's must lie right beside it."""
    node = flow.producer(flow.origin(value))
    if node and node.op == "ReadVariableOp":  # TensorFlow 2 keeps the name in a variable.
        variable = flow.origin(node.inputs[0])
        writes = (x for x in flow.nodes.values() if x.op == "AssignVariableOp")
        value = next((x.inputs[1] for x in writes if flow.origin(x.inputs[0]) == variable), value)
    name = flow.constant(value)
    if name is None or name.dtype != STRING or name.size != 1:
        raise GraphrunError("the name of its vocabulary file is known only at run time.")
    path = PureWindowsPath(name.item())  # Reads both kinds of slash.
    return path.as_posix() if path.parts[:1] == ("assets",) else path.name


def _column(lines: list[str], part: str, table: SourceNode, fill: SourceNode) -> Tensor:
    """The table's keys or its values: the lines, their numbers, or one field of each."""
    index = fill.attributes.get(f"{part}_index", 0)
    dtype = dtype_of(table.attributes.get(f"{part}_dtype", 0))
    if index == _LINE_NUMBER:
        return np.arange(len(lines), dtype=dtype) + fill.attributes.get("offset", 0)
    parse = str if dtype == STRING else dtype.type
    delimiter, values = fill.attributes.get("delimiter") or "\t", []
    for number, line in enumerate(lines, 1):
        fields = [line] if index == _WHOLE_LINE else line.split(delimiter)[index:]
        require(fields, f"line {number:,} has no column {index}.")
        try:
            values.append(parse(fields[0]))
        except (ValueError, OverflowError):
            raise GraphrunError(f"{fields[0]!r} on line {number:,} is no {dtype}.") from None
    return np.array(values, dtype)
