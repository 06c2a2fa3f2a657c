"""Lookup tables, such as the vocabulary of a Keras layer. A table is its keys and its values."""

from collections.abc import Callable

from graphrun.errors import require
from graphrun.importers import lookups
from graphrun.importers.tensorflow.ops.table import tf_op
from graphrun.importers.tensorflow.tables import TABLES
from graphrun.ir import Tensor
from graphrun.ir.builder import Builder, Var


@tf_op(*TABLES)
def hash_table(
    b: Builder, *contents: Var, read: Callable[[], list[Tensor]] | None = None
) -> list[Var]:
    if read:
        return [b.Constant(value=column) for column in read()]
    require(
        len(contents) == 2,
        "the graph does not hold this table's contents, or it changes them. Export a SavedModel "
        "with a static table, or keep the table's initializer when you freeze the graph.",
    )
    return list(contents)


@tf_op("LookupTableFind", "LookupTableFindV2")
def find(b: Builder, table: list[Var], x: Var, default: Var) -> Var:
    keys, values = table
    return lookups.find(b, keys, values, x, default)


@tf_op("LookupTableSize", "LookupTableSizeV2")
def size(b: Builder, table: list[Var]) -> Var:
    return lookups.size(b, table[0])
