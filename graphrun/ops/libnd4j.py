"""Ops of libnd4j, the C++ core of Deeplearning4j."""

import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np

from graphrun.errors import require
from graphrun.ir import Dim, Tensor
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import FLOATS, NARROW_FLOATS, DType
from graphrun.limits import reserve
from graphrun.ops.portable import (
    carried,
    check_least_rank,
    guarded,
    shape_faults,
    shapes_agree,
    shared_dtype,
    size_of,
    zeros,
)
from graphrun.ops.registry import op


@op("libnd4j.mergemax")
def mergemax(*inputs: Tensor) -> Tensor:
    """The elementwise maximum of inputs of one shape. NaN is skipped unless all have it."""
    _check_merge(inputs)
    return _first_maximum(inputs)[0]


@mergemax.lowering
def _lower_mergemax(b: Builder, *inputs: Var) -> Var:
    return _lower_first_maximum(b, _merged(b, inputs))[0].astype(shared_dtype(*inputs))


op("libnd4j.MergeMax")(mergemax).lowering(_lower_mergemax)


@op("libnd4j.mergemaxindex")
def mergemaxindex(*inputs: Tensor) -> Tensor:
    """The int32 index, from 0, of the first input that holds the maximum."""
    _check_merge(inputs)
    return _first_maximum(inputs)[1]


@mergemaxindex.lowering
def _lower_mergemaxindex(b: Builder, *inputs: Var) -> Var:
    return _lower_first_maximum(b, _merged(b, inputs))[1]


@op("libnd4j.mergemax_bp")
def mergemax_bp(*inputs: Tensor, output_count: int) -> tuple[Tensor, ...]:
    """The gradient of mergemax. The last input goes to the first that holds the maximum."""
    _check_gradient(inputs, output_count)
    *candidates, grad = inputs
    winner, zero = mergemaxindex(*candidates), np.zeros((), grad.dtype)
    return tuple(np.where(winner == at, grad, zero) for at in range(len(candidates)))


@mergemax_bp.lowering
def _lower_mergemax_bp(b: Builder, *inputs: Var, output_count: int) -> list[Var]:
    dtype = _check_gradient(inputs, output_count)
    *candidates, grad = _same_shapes(b, inputs)
    winner, grad = _lower_first_maximum(b, candidates)[1], carried(grad)
    return [b.Where(b.Equal(winner, at), grad, 0).astype(dtype) for at in range(len(candidates))]


@op("libnd4j.mergeadd")
def mergeadd(*inputs: Tensor) -> Tensor:
    """The elementwise sum of inputs of one shape. Integers wrap around."""
    dtype = _check_merge(inputs)
    return _total(inputs).astype(dtype, copy=False)


@mergeadd.lowering
def _lower_mergeadd(b: Builder, *inputs: Var) -> Var:
    return reduce(operator.add, map(carried, _merged(b, inputs))).astype(shared_dtype(*inputs))


@op("libnd4j.mergeavg")
def mergeavg(*inputs: Tensor) -> Tensor:
    """The elementwise mean of float inputs of one shape."""
    dtype = _float_dtype(_check_merge(inputs))
    return (_total(inputs) / len(inputs)).astype(dtype, copy=False)


@mergeavg.lowering
def _lower_mergeavg(b: Builder, *inputs: Var) -> Var:
    total = reduce(operator.add, map(carried, _merged(b, inputs)))
    return (total / len(inputs)).astype(_float_dtype(shared_dtype(*inputs)))


@op("libnd4j.matrix_band_part")
def matrix_band_part(x: Tensor, *, lower: int, upper: int) -> Tensor:
    """Keeps `lower` diagonals below the main one and `upper` above; a negative count keeps all."""
    dtype = _check_matrices(x, 2)
    if not x.size:
        return x
    rows, columns = np.ogrid[: x.shape[-2], : x.shape[-1]]
    below = lower < 0 or rows - min(lower, x.shape[-2]) <= columns
    above = upper < 0 or columns - min(upper, x.shape[-1]) <= rows
    return np.where(below & above, x, np.zeros((), dtype))


@matrix_band_part.lowering
def _lower_matrix_band_part(b: Builder, x: Var, *, lower: int, upper: int) -> Var:
    dtype = _check_matrices(x, 2)
    rows, columns = _grid(b, size_of(b, x, -2), size_of(b, x, -1))
    offset, far = columns - rows, np.iinfo(np.int64).max
    keep = (offset >= (-far if lower < 0 else -lower)) & (offset <= (far if upper < 0 else upper))
    return b.Where(keep, carried(x), 0).astype(dtype)


@op("libnd4j.matrix_diag")
def matrix_diag(v: Tensor) -> Tensor:
    """Square matrices of zeros, with the last axis of `v` on their diagonals."""
    dtype = _check_matrices(v, 1)
    shape = (*v.shape, v.shape[-1])
    reserve(shape, v.itemsize)
    return _write_diagonal(np.zeros(shape, dtype), v)


@matrix_diag.lowering
def _lower_matrix_diag(b: Builder, v: Var) -> Var:
    dtype, size = _check_matrices(v, 1), size_of(b, v, -1)
    on_diagonal = b.Equal(*_grid(b, size, size))
    return b.Where(on_diagonal, b.Unsqueeze(carried(v), [-1]), 0).astype(dtype)


@op("libnd4j.matrix_diag_part")
def matrix_diag_part(x: Tensor) -> Tensor:
    """The main diagonal of the last two axes."""
    _check_matrices(x, 2)
    return x.diagonal(axis1=-2, axis2=-1).copy()


@matrix_diag_part.lowering
def _lower_matrix_diag_part(b: Builder, x: Var) -> Var:
    _check_matrices(x, 2)
    length = _diagonal_length(b, x)
    square = b.Slice(x, [0, 0], [length, length], [-2, -1])
    columns = b.Expand(b.Unsqueeze(b.Range(0, length, 1), [1]), [b.Shape(x, end=-2), length, 1])
    return b.Squeeze(b.GatherElements(square, columns, axis=-1), [-1])


@op("libnd4j.matrix_set_diag")
def matrix_set_diag(x: Tensor, v: Tensor) -> Tensor:
    """`x`, with `v` on the main diagonal of its last two axes."""
    _check_matrices(x, 2, v)
    shapes_agree("the diagonal", v.shape, _diagonal_shape(x))
    return _write_diagonal(x.copy(), v)


@matrix_set_diag.lowering
def _lower_matrix_set_diag(b: Builder, x: Var, v: Var) -> Var:
    dtype, v = _check_matrices(x, 2, v), carried(v)
    batch, length, width = b.Shape(x, end=-2), _diagonal_length(b, x), size_of(b, x, -1)
    if not shapes_agree("the diagonal", v.shape, _diagonal_shape(x)):
        faults = shape_faults(b, b.Shape(v), b.Identity([batch, length]))
        v = guarded(b, v, faults, "the diagonal must fit the matrix")
    row = b.Concat(v, zeros(b, [batch, width - length], v.dtype), axis=-1)
    on_diagonal = b.Equal(*_grid(b, size_of(b, x, -2), width))
    return b.Where(on_diagonal, b.Unsqueeze(row, [-2]), carried(x)).astype(dtype)


def _check_merge(inputs: Sequence[Tensor | Var]) -> DType:
    _check_shapes(inputs)
    return shared_dtype(*inputs)


def _check_shapes(inputs: Sequence[Tensor | Var]) -> list[bool]:
    first, *others = inputs
    return [shapes_agree(f"input {at}", x.shape, first.shape) for at, x in enumerate(others, 2)]


def _check_gradient(inputs: Sequence[Tensor | Var], output_count: int) -> DType:
    count = len(inputs) - 1
    require(count, "it needs at least one input before the gradient")
    require(output_count == count, f"it has {output_count} outputs, but gives {count}")
    _check_shapes(inputs)
    shared_dtype(*inputs[:-1])
    return shared_dtype(inputs[-1])


def _float_dtype(dtype: DType) -> DType:
    require(dtype in FLOATS, f"it takes floats, not {dtype}. Cast its inputs first")
    return dtype


def _merged(b: Builder, inputs: Sequence[Var]) -> list[Var]:
    shared_dtype(*inputs)
    return _same_shapes(b, inputs)


def _same_shapes(b: Builder, inputs: Sequence[Var]) -> list[Var]:
    """The inputs, made to stop a run in which standard ops would broadcast them."""
    first, *others = inputs
    unsure = [x for x, sure in zip(others, _check_shapes(inputs), strict=True) if not sure]
    if unsure:
        shape = b.Shape(first)
        faults = reduce(operator.add, (shape_faults(b, b.Shape(x), shape) for x in unsure))
        first = guarded(b, first, faults, "shapes must be equal")
    return [first, *others]


def _total(inputs: Sequence[Tensor]) -> Tensor:
    return reduce(np.add, (x.astype(np.float32) if x.dtype in NARROW_FLOATS else x for x in inputs))


def _first_maximum(inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    best, winner = inputs[0], np.zeros(inputs[0].shape, np.int32)
    for at, x in enumerate(inputs[1:], 1):
        better = (x > best) | (np.isnan(best) & ~np.isnan(x))
        best, winner = np.where(better, x, best), np.where(better, at, winner)
    return best, winner


def _lower_first_maximum(b: Builder, inputs: Sequence[Var]) -> tuple[Var, Var]:
    """The maximum and its index, by Where and not Max, so a tie's gradient goes to the first."""
    best, winner = carried(inputs[0]), zeros(b, b.Shape(inputs[0]), np.int32)
    for at, given in enumerate(inputs[1:], 1):
        x = carried(given)
        better = given > best.astype(np.uint64) if given.dtype == np.uint64 else x > best
        if x.dtype in FLOATS:
            better |= b.IsNaN(best) & ~b.IsNaN(x)
        best, winner = b.Where(better, x, best), b.Where(better, at, winner)
    return best, winner


def _check_matrices(x: Tensor | Var, least_rank: int, *others: Tensor | Var) -> DType:
    check_least_rank(x, least_rank)
    return shared_dtype(x, *others, bools=True)


def _grid(b: Builder, rows: Var, columns: Var) -> tuple[Var, Var]:
    """Row and column numbers, which broadcast to a matrix."""
    return b.Unsqueeze(b.Range(0, rows, 1), [1]), b.Range(0, columns, 1)


def _diagonal_length(b: Builder, x: Var) -> Var:
    return b.Min(size_of(b, x, -2), size_of(b, x, -1))


def _diagonal_shape(x: Tensor | Var) -> tuple[Dim, ...] | None:
    if x.shape is None:
        return None
    *batch, rows, columns = x.shape
    is_fixed = isinstance(rows, int) and isinstance(columns, int)
    return (*batch, min(rows, columns) if is_fixed else None)  # type: ignore[type-var]


def _write_diagonal(matrices: Tensor, v: Tensor) -> Tensor:
    places = np.arange(v.shape[-1] if v.size else 0)
    matrices[..., places, places] = v[..., places]
    return matrices
