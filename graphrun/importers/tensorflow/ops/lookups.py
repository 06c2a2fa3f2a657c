"""Lookup tables, such as the vocabulary of a Keras layer."""

from collections.abc import Sequence
from dataclasses import replace

from graphrun.errors import GraphrunError
from graphrun.importers import lookups
from graphrun.importers.source import SourceNode
from graphrun.importers.tensorflow.dataflow import Dataflow, node_name
from graphrun.importers.tensorflow.ops.table import tf_op
from graphrun.ir.builder import Builder, Var

_TABLES = ("HashTable", "HashTableV2")
_FILLS = ("InitializeTable", "InitializeTableV2", "LookupTableImport", "LookupTableImportV2")


def with_filled_tables(nodes: Sequence[SourceNode]) -> list[SourceNode]:
    """Each table reads its keys and values. In the file, an op that runs at load time does."""
    flow = Dataflow(nodes)
    contents = {node_name(flow.origin(x.inputs[0])): x.inputs[1:] for x in nodes if x.op in _FILLS}
    return [replace(x, inputs=contents.get(x.name, ())) if x.op in _TABLES else x for x in nodes]


@tf_op(*_TABLES)
def hash_table(b: Builder, *contents: Var) -> list[Var]:
    if not contents:
        raise GraphrunError(
            "the graph does not hold this table's contents. Export a SavedModel, "
            "with the vocabulary given as a list and not as a file."
        )
    return list(contents)


@tf_op("LookupTableFind", "LookupTableFindV2")
def find(b: Builder, table: list[Var], x: Var, default: Var) -> Var:
    keys, values = table
    return lookups.find(b, keys, values, x, default)


@tf_op("LookupTableSize", "LookupTableSizeV2")
def size(b: Builder, table: list[Var]) -> Var:
    return lookups.size(b, table[0])
