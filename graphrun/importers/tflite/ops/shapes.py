"""Reshaping, joining, padding and making tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tflite import MirrorPadMode

from graphrun.errors import require
from graphrun.importers import arrays
from graphrun.importers.converter import fixed, rank_of, sizes
from graphrun.importers.slicing import axis_of, int64, length_of, vector
from graphrun.importers.tflite.ops.table import DeclaredTensors, activated, tflite_op
from graphrun.ir import Dim
from graphrun.ir.builder import Builder, Var
from graphrun.ops.portable import pad_axes


@tflite_op("RESHAPE")
def reshape(
    b: Builder,
    x: Var,
    shape: Var | None = None,
    *,
    new_shape: Sequence[int] = (),
    sources: DeclaredTensors,
) -> Var:
    if shape is None or shape.rank != 1:
        # Old files write a scalar's shape as [0].
        shape = b.constant([] if new_shape == [0] else new_shape, np.int64)
    # A batch of 1 that is written out stays the batch when `shapes` has changed it.
    is_batch = shape.constant is not None and shape.constant[:1].tolist() == [1]
    if is_batch and sources[0].signature[:1] == (1,) and x.shape and x.shape[0] != 1:
        return b.Reshape(x, [0, *fixed(shape, "shape")[1:].tolist()])
    y = arrays.reshape(b, x, shape)
    # As a Squeeze or an Unsqueeze, it lets the transposes around a Conv1D cancel.
    if axes := _extra_ones(x.shape, y.shape):
        return b.Squeeze(x, axes)
    return b.Unsqueeze(x, axes) if (axes := _extra_ones(y.shape, x.shape)) else y


def _extra_ones(longer: Sequence[Dim] | None, shorter: Sequence[Dim] | None) -> list[int]:
    """The axes of size 1 without which `longer` is `shorter`, if there are such."""
    if longer is None or shorter is None:
        return []
    # The two hold as many elements, so if each has one free size, it is the same.
    free = [sum(not isinstance(size, int) for size in shape) for shape in (longer, shorter)]
    if free == [1, 1]:
        longer, shorter = ([n if isinstance(n, int) else "?" for n in s] for s in (longer, shorter))
    rest, extra = list(shorter), []
    for axis, size in enumerate(longer):
        if size is not None and rest[:1] == [size]:
            del rest[0]
        else:
            extra.append(axis)
    return extra if not rest and all(longer[axis] == 1 for axis in extra) else []


@tflite_op("SQUEEZE")
def squeeze(b: Builder, x: Var, *, squeeze_dims: Sequence[int] = ()) -> Var:
    return b.Squeeze(x, sorted({axis % rank_of(x) for axis in squeeze_dims}) or None)


@tflite_op("EXPAND_DIMS")
def expand_dims(b: Builder, x: Var, axis: Var) -> Var:
    return b.Unsqueeze(x, [axis_of(axis)])


@tflite_op("TRANSPOSE")
def transpose(b: Builder, x: Var, perm: Var) -> Var:
    axes = fixed(perm, "permutation").tolist()
    return b.Transpose(x, perm=[axis + len(axes) * (axis < 0) for axis in axes])


@tflite_op("SHAPE")
def shape_(b: Builder, x: Var, *, results: DeclaredTensors) -> Var:
    return b.Shape(x).astype(results[0].dtype)


@tflite_op("RANK")
def rank(b: Builder, x: Var) -> Var:
    return b.constant(rank_of(x), np.int32)


@tflite_op("CONCATENATION")
def concatenation(
    b: Builder, *parts: Var, axis: int = 0, fused_activation_function: int = 0
) -> Var:
    return activated(b, b.Concat(*parts, axis=axis), fused_activation_function)


@tflite_op("PACK")
def pack(b: Builder, *values: Var, axis: int = 0) -> Var:
    return arrays.pack(b, values, axis)


@tflite_op("TILE")
def tile(b: Builder, x: Var, multiples: Var) -> Var:
    return b.Tile(x, int64(multiples))


@tflite_op("BROADCAST_TO")
def broadcast_to(b: Builder, x: Var, shape: Var) -> Var:
    return b.Expand(x, vector(b, shape))


@tflite_op("BROADCAST_ARGS")
def broadcast_args(b: Builder, first: Var, second: Var) -> Var:
    length = max(length_of(first), length_of(second))
    x, y = (b.Pad(shape, [length - length_of(shape), 0], 1) for shape in (first, second))
    return b.Where(b.Equal(x, 1), y, x)


@tflite_op("MIRROR_PAD")
def mirror_pad(b: Builder, x: Var, paddings: Var, *, mode: int = 0) -> Var:
    return arrays.mirror_pad(b, x, paddings, repeats_edge=mode == MirrorPadMode.SYMMETRIC)


@tflite_op("RANGE")
def range_(b: Builder, start: Var, limit: Var, delta: Var) -> Var:
    return b.Range(start, limit, delta)


@tflite_op("ONE_HOT")
def one_hot(b: Builder, indices: Var, depth: Var, on: Var, off: Var, *, axis: int = 0) -> Var:
    return arrays.one_hot(b, indices, depth, on, off, axis)


@tflite_op("MATRIX_DIAG")
def matrix_diag(b: Builder, diagonal: Var) -> Var:
    (size,) = sizes(b, diagonal, [-1])
    zero = b.constant(0, diagonal.dtype)
    return arrays.select(b, _eye(b, size, size), b.Unsqueeze(diagonal, [-1]), zero)


@tflite_op("MATRIX_SET_DIAG")
def matrix_set_diag(b: Builder, x: Var, diagonal: Var) -> Var:
    require(rank_of(x) > 1, "its input must hold matrices.")
    rows, columns = sizes(b, x, [-2, -1])
    by_row = pad_axes(b, diagonal, [0, rows - sizes(b, diagonal, [-1])[0]], None, [-1])
    return arrays.select(b, _eye(b, rows, columns), b.Unsqueeze(by_row, [-1]), x)


def _eye(b: Builder, rows: Any, columns: Any) -> Var:
    return b.EyeLike(b.ConstantOfShape([rows, columns])).astype(bool)


tflite_op("PAD", "PADV2")(arrays.pad)
tflite_op("FILL")(arrays.fill)
