"""Ops that pick elements by their positions, and those that build on counting."""

import math
import operator

import numpy as np

from graphrun.compiler.lowering.arrays import (
    Array,
    apply,
    constant,
    empty,
    layout_of,
)
from graphrun.compiler.lowering.guards import is_fixed, speculate, typical
from graphrun.compiler.lowering.indexed import Indexed, check_range
from graphrun.compiler.lowering.launches import FEW_ROWS, FLOAT, launch, needs
from graphrun.compiler.lowering.narrow import narrow_table
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.compiler.program.weights import SMALL
from graphrun.ir.dtypes import dtype_of_code, is_plain
from graphrun.ir.sizes import maximum
from graphrun.kernels import formulas, indexing
from graphrun.kernels.formulas import with_options
from graphrun.kernels.language import BOOL, INT
from graphrun.kernels.language.halves import HALVES
from graphrun.ops import BoundOp
from graphrun.ops.common import along, normal_axis


@rule("Gather")
def gather(x: Array, indices: Array, *, axis: int) -> Array:
    axis = normal_axis(axis, x.ndim)
    length = x.shape[axis]
    index = indices.elements.item() if indices.is_known and indices.size == 1 else None
    if index is not None and speculate(lambda: 0 <= index < length or -length <= index < 0):
        taken = x[along(axis, index)]
    else:
        table = narrow_table(x) if axis == 0 else x
        taken = take(table, indices.reshape(indices.size), axis).astype(x.dtype)
    return taken.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def take(x: Array, indices: Array, axis: int) -> Array:
    """The slices along `axis` that a vector of indices names, in the layout of `x`."""
    chosen = Indexed.slices(x, indices[:, None], axis)
    return chosen.read_into(empty(chosen.shape, x.dtype, layout_of(x.shape, [x])))


@rule("GatherElements")
def gather_elements(x: Array, indices: Array, *, axis: int) -> Array:
    chosen = Indexed.elements(x, indices, normal_axis(axis, x.ndim))
    return chosen.read_into(empty(chosen.shape, x.dtype))


@rule("GatherND")
def gather_slices(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    chosen = named_slices(x, indices, batch_dims)
    taken = chosen.read_into(empty(chosen.shape, x.dtype))
    return taken.reshape(indices.shape[:-1] + chosen.shape[batch_dims + 1 :])


def named_slices(x: Array, indices: Array, batch_dims: int = 0) -> Indexed:
    """The slices that GatherND's or ScatterND's indices name, listed along one axis."""
    needs(0 <= batch_dims < min(x.ndim, indices.ndim))
    needs(x.shape[:batch_dims] == indices.shape[:batch_dims])
    depth = next((n for n in range(1, x.ndim - batch_dims + 1) if indices.shape[-1] == n), 0)
    needs(depth)
    listed = indices.reshape(*x.shape[:batch_dims], math.prod(indices.shape[batch_dims:-1]), depth)
    return Indexed.slices(x, listed, batch_dims)


def computable(x: Array) -> Array:
    """`x`, in float32 if it has 16-bit floats."""
    return x.astype(FLOAT) if x.dtype in HALVES else x


def counting(count: int) -> Array:
    """0, 1, 2 and so on, as int64."""
    if is_fixed(count) and count <= SMALL:
        return constant(np.arange(count), np.int64)
    out = empty((count,), np.dtype(np.int64))
    launch(indexing.count, [out[None]], block=(1, 8192), cycles=count, only_writes_output=True)
    return out


@rule("Trilu")
def trilu(x: Array, k: Array | None = None, *, upper: int) -> Array:
    needs(x.ndim >= 2 and (k is None or k.size == 1))
    if speculate(lambda: not x.size):
        return x
    rows, columns = map(counting, x.shape[-2:])
    diagonal = constant(0, np.int64) if k is None else k.reshape(())
    formula = with_options(formulas.trilu, 4, upper=bool(upper))
    return apply(formula, x.bits, rows[:, None], columns, diagonal).bits_as(x.dtype)


@rule("EyeLike")
def eye_like(x: Array, *, dtype: int | None, k: int) -> Array:
    wanted = x.dtype if dtype is None else dtype_of_code(dtype)
    needs(x.ndim == 2 and is_plain(wanted))
    if speculate(lambda: not x.size):
        return empty(x.shape, wanted)
    rows, columns = map(counting, x.shape)
    ones = apply(indexing.is_on_diagonal, rows[:, None], columns, constant(k, INT), dtype=BOOL)
    return ones.astype(wanted)


@rule("OneHot")
def one_hot(indices: Array, depth: Array, values: Array, *, axis: int) -> Array:
    axis = normal_axis(axis, indices.ndim + 1)
    needs(depth.size == 1 and values.shape == (2,))
    count = depth.elements.item()
    count = count if depth.dtype.kind == "i" else int(count)
    needs(count > 0)
    if speculate(lambda: not indices.size):
        return empty((*indices.shape[:axis], count, *indices.shape[axis:]), values.dtype)
    places = counting(count)[(slice(None), *[None] * (indices.ndim - axis))]
    inputs = computable(indices)[along(axis, None)], places, constant(count, INT)
    off, on = values.bits[0], values.bits[1]
    return apply(indexing.one_hot, *inputs, off, on, dtype=on.dtype).bits_as(values.dtype)


@rule("ReverseSequence")
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int, time_axis: int) -> Array:
    needs({batch_axis, time_axis} == {0, 1} and x.ndim >= 2)
    samples, longest = x.moveaxis(batch_axis, 0), x.shape[time_axis]
    needs(lengths.shape == samples.shape[:1])
    cause = "its sequence_lens holds {}, but must lie between 0 and {}"
    check_range(lengths, 0, longest + 1, longest, cause)
    if speculate(lambda: not x.size):
        return x
    times = apply(formulas.reversed_index, counting(longest), lengths[:, None])
    spread = times[(..., *[None] * (x.ndim - 2))].broadcast_to(samples.shape)
    out = empty(x.shape, x.dtype, layout_of(x.shape, [x]))
    Indexed.elements(samples, spread, 1).read_into(out.moveaxis(batch_axis, 0))
    return out


@rule("CumSum", "CumProd")
def accumulate(x: Array, axis: Array, *, bound: BoundOp, exclusive: int, reverse: int) -> Array:
    needs(axis.size == 1)
    source, last = computable(x), normal_axis(axis.value.item(), x.ndim)
    out, length = empty(x.shape, source.dtype), maximum(1, x.shape[last])
    pair = [each.moveaxis(last, 0)[:: -1 if reverse else 1] for each in (out, source)]
    if last < x.ndim - 1 and typical(x.shape[-1]) >= FEW_ROWS:
        kernel, place, block = indexing.accumulate_rows, -2, (length, 1024)
    else:
        kernel, place, block = indexing.accumulate, -1, (maximum(1, 4096 // length), length)
    combine, initial = (operator.add, 0) if bound.node.op == "CumSum" else (operator.mul, 1)
    launch(
        kernel,
        [each.moveaxis(0, place)[None] for each in pair],
        block=block,
        cycles=4 * x.size,
        combine=combine,
        initial=initial,
        exclusive=bool(exclusive),
    )
    return out.astype(x.dtype)
