"""Reading and assigning variables. A handle stands for the value, and a write gives the new one."""

from typing import Any

import numpy as np

from graphrun.errors import GraphrunError
from graphrun.importers import slicing
from graphrun.importers.source import SourceNode
from graphrun.importers.tensorflow.ops.indexing import scatter_nd_into
from graphrun.importers.tensorflow.ops.table import tf_op
from graphrun.importers.tensorflow.variables import VARIABLES
from graphrun.ir.builder import Builder, Var

_ROW_UPDATES = ("Update", "Add", "Sub", "Mul", "Div", "Min", "Max")


@tf_op(*VARIABLES)
def variable(b: Builder) -> None:
    raise GraphrunError(
        "the file has no value for this variable. Freeze the graph, or export a SavedModel."
    )


@tf_op("ReadVariableOp")
def read(b: Builder, value: Any) -> Any:
    return value


@tf_op("Assign", "AssignVariableOp")
def assign(b: Builder, old: Var, new: Var) -> Var:
    return new


@tf_op("AssignAdd", "AssignAddVariableOp")
def assign_add(b: Builder, old: Var, x: Var) -> Var:
    return old + x


@tf_op("AssignSub", "AssignSubVariableOp")
def assign_sub(b: Builder, old: Var, x: Var) -> Var:
    return old - x


@tf_op(*(f"{prefix}Scatter{kind}" for prefix in ("", "Resource") for kind in _ROW_UPDATES))
def scatter_rows(b: Builder, old: Var, indices: Var, updates: Var, *, node: SourceNode) -> Var:
    """Update whole rows. One scalar may stand for all the updates."""
    updates = b.Expand(updates, b.Concat(b.Shape(indices), b.Shape(old, start=1), axis=0))
    kind, places = node.op.rpartition("Scatter")[2], b.Unsqueeze(indices, [-1])
    if kind == "Div":
        ones = b.ConstantOfShape(b.Shape(old), value=np.ones(1, old.dtype))
        return old / scatter_nd_into(b, "Mul", ones, places, updates)
    return scatter_nd_into(b, kind, old, places, updates)


@tf_op("StridedSliceAssign", "ResourceStridedSliceAssign", "TensorStridedSliceUpdate")
def assign_slice(
    b: Builder, old: Var, begin: Var, end: Var, strides: Var, new: Var, *, node: SourceNode
) -> Var:
    """Slice the elements' flat positions in the same way, and write `new` to those."""
    masks = {key: value for key, value in node.attributes.items() if key.endswith("_mask")}
    positions = b.Reshape(b.Range(0, b.Size(old), 1), b.Shape(old), allowzero=1)
    chosen = slicing.strided_slice(b, positions, begin, end, strides, **masks)
    flat = (b.Reshape(x, [-1]) for x in (old, chosen, b.Expand(new, b.Shape(chosen))))
    return b.Reshape(b.ScatterElements(*flat), b.Shape(old), allowzero=1)
