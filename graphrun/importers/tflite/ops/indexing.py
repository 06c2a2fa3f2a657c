"""Slicing, gathering and scattering."""

import numpy as np

from graphrun.importers import arrays, slicing
from graphrun.importers.converter import rank_of
from graphrun.importers.slicing import axis_of, int64, vector
from graphrun.importers.source import SourceNode
from graphrun.importers.tflite.ops.table import DeclaredTensors, tflite_op
from graphrun.ir.builder import Builder, Var


@tflite_op("STRIDED_SLICE")
def strided_slice(
    b: Builder,
    x: Var,
    begin: Var,
    end: Var,
    strides: Var,
    *,
    node: SourceNode,
    offset: bool = False,
) -> Var:
    masks = {name: mask for name, mask in node.attributes.items() if name.endswith("_mask")}
    return slicing.strided_slice(b, x, begin, begin + end if offset else end, strides, **masks)


@tflite_op("SPLIT")
def split(b: Builder, axis: Var, x: Var, *, results: DeclaredTensors) -> tuple[Var, ...]:
    return slicing.split(b, x, axis_of(axis), len(results))


@tflite_op("SPLIT_V")
def split_sizes(b: Builder, x: Var, lengths: Var, axis: Var) -> tuple[Var, ...]:
    return slicing.split_sizes(b, x, lengths, axis_of(axis))


@tflite_op("UNPACK")
def unpack(b: Builder, x: Var, *, results: DeclaredTensors, axis: int = 0) -> tuple[Var, ...]:
    return slicing.unpack(b, x, axis, len(results))


@tflite_op("GATHER")
def gather(b: Builder, x: Var, indices: Var, *, axis: int = 0, batch_dims: int = 0) -> Var:
    return slicing.gather(b, x, indices, axis, batch_dims)


@tflite_op("EMBEDDING_LOOKUP")
def embedding_lookup(b: Builder, ids: Var, table: Var) -> Var:
    return b.Gather(table, ids)


@tflite_op("GATHER_ND")
def gather_nd(b: Builder, x: Var, indices: Var) -> Var:
    return b.GatherND(x, int64(indices))


@tflite_op("REVERSE_SEQUENCE")
def reverse_sequence(b: Builder, x: Var, lengths: Var, *, seq_dim: int, batch_dim: int) -> Var:
    """Reverse each sequence. ONNX's op needs the batch and time axes first."""
    perm = [batch_dim, seq_dim, *(a for a in range(rank_of(x)) if a not in (batch_dim, seq_dim))]
    y = b.ReverseSequence(b.Transpose(x, perm=perm), int64(lengths), batch_axis=0, time_axis=1)
    return b.Transpose(y, perm=np.argsort(perm).tolist())


@tflite_op("WHERE")
def where(b: Builder, condition: Var) -> Var:
    return b.Transpose(b.NonZero(condition), perm=[1, 0])


@tflite_op("SPARSE_TO_DENSE")
def sparse_to_dense(b: Builder, indices: Var, shape: Var, values: Var, default: Var) -> Var:
    places = int64(indices) if indices.rank == 2 else b.Reshape(int64(indices), [-1, 1])
    updates = b.Expand(values, b.Shape(places, end=1))
    return b.ScatterND(b.Expand(default, vector(b, shape)), places, updates)


@tflite_op("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(b: Builder, x: Var, update: Var, starts: Var) -> Var:
    """Write `update` into `x`. A start is clamped so that the update fits."""
    spare = b.Shape(x) - b.Shape(update)
    before = b.Min(b.Max(int64(starts), 0), spare)
    pads = b.Concat(before, spare - before, axis=0)
    inside = b.Pad(b.ConstantOfShape(b.Shape(update), value=np.ones(1, bool)), pads)
    return arrays.select(b, inside, b.Pad(update, pads), x)


tflite_op("SLICE")(slicing.slice_)
tflite_op("REVERSE_V2")(slicing.reverse)
tflite_op("SCATTER_ND")(slicing.scatter_nd)
