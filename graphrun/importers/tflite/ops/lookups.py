"""Hash tables, such as a vocabulary."""

from collections.abc import Sequence
from dataclasses import replace

from graphrun.errors import require
from graphrun.importers import lookups
from graphrun.importers.tflite.ops.table import tflite_op
from graphrun.importers.tflite.reader import Operator, Subgraph
from graphrun.ir import Tensor
from graphrun.ir.builder import Builder, Var


def with_filled_tables(subgraphs: Sequence[Subgraph]) -> list[Subgraph]:
    """Give each table its keys and values as an option. In the file, an op imports them once."""
    operators = [operator for subgraph in subgraphs for operator in subgraph.operators]
    ids = {x.outputs[0]: x.option("table_id") for x in operators if x.op == "HASHTABLE"}
    contents: dict[int, list[Tensor | None]] = {}
    for operator in operators:
        if operator.op == "HASHTABLE_IMPORT" and (handle := operator.inputs[0]) in ids:
            contents.setdefault(ids[handle], [x.value if x else None for x in operator.inputs[1:]])

    def filled(x: Operator) -> Operator:
        if x.op != "HASHTABLE":
            return x
        return replace(x, options={"contents": contents.get(ids[x.outputs[0]], [None])})

    return [replace(each, operators=list(map(filled, each.operators))) for each in subgraphs]


@tflite_op("HASHTABLE")
def hash_table(b: Builder, *, contents: list[Tensor | None]) -> list[Var]:
    require(all(x is not None for x in contents), "its keys and values are not constant.")
    return [b.Constant(value=x) for x in contents]


@tflite_op("HASHTABLE_FIND")
def find(b: Builder, table: list[Var], x: Var, default: Var) -> Var:
    keys, values = table
    return lookups.find(b, keys, values, x, default)


@tflite_op("HASHTABLE_SIZE")
def size(b: Builder, table: list[Var]) -> Var:
    return b.Reshape(lookups.size(b, table[0]), [1])
