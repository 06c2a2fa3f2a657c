"""Layers that merge several inputs. Keras 2 and 3 differ in what they do with masks."""

import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np

from graphrun.errors import require
from graphrun.importers import arrays
from graphrun.importers.converter import rank_of
from graphrun.importers.keras.layers.masks import mask_of, spread, with_mask
from graphrun.importers.keras.layers.normalization import unit_length
from graphrun.importers.keras.layers.table import Axis, Floats, layer, positive_axes
from graphrun.importers.source import SourceNode
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import FLOATS

_OPS = {"Add": "Add", "Average": "Add", "Subtract": "Sub", "Multiply": "Mul"}
_OPS |= {"Maximum": "Max", "Minimum": "Min"}


def promoted(values: Sequence[Var]) -> list[Var]:
    """Cast tensors to their common dtype. Any float wins over any integer."""
    dtypes = [x.dtype for x in values if x.dtype is not None]
    floats = [dtype for dtype in dtypes if dtype in FLOATS]
    common = max(floats, key=lambda dtype: dtype.itemsize) if floats else np.result_type(*dtypes)
    return [with_mask(x.astype(common), mask_of(x)) for x in values]


@layer(*_OPS)
def merge(b: Builder, inputs: list[Var], *, version: int, node: SourceNode) -> Var:
    require(node.op != "Subtract" or len(inputs) == 2, "it takes two inputs.")
    rank, masks = max(map(rank_of, inputs)), [mask_of(x) for x in inputs]
    # An input of lower rank gets its new axes behind the batch.
    values = [
        b.Unsqueeze(x, list(range(1, 1 + rank - rank_of(x)))) if rank_of(x) < rank else x
        for x in promoted(inputs)
    ]
    op, given = _OPS[node.op], [mask for mask in masks if mask is not None]
    if version == 3 and given and op in ("Mul", "Max", "Min"):
        y = _merged_where_unmasked(b, op, values, masks)
    else:
        y = reduce(lambda left, right: b.emit(op, left, right), values)
    if node.op == "Average":
        y = (y if y.dtype in FLOATS else y.astype(np.float32)) / len(values)
    if version == 2:
        return with_mask(y, reduce(operator.and_, given) if given else None)
    return with_mask(y, reduce(operator.or_, given) if len(given) == len(masks) else None)


def _merged_where_unmasked(b: Builder, op: str, values: list[Var], masks: list[Var | None]) -> Var:
    """Leave masked steps out. Where all are masked, a product is 0 and others keep the first."""
    y = values[0]
    seen, *others = (b.constant(True) if mask is None else spread(b, mask, y) for mask in masks)
    for x, mask in zip(values[1:], others, strict=True):
        y = b.Where(mask, b.Where(seen, b.emit(op, y, x), x), y)
        seen |= mask
    return b.Where(seen, y, 0) if op == "Mul" else y


@layer("Concatenate")
def concatenate(b: Builder, inputs: list[Var], *, axis: Axis, version: int) -> Var:
    y, masks = b.Concat(*promoted(inputs), axis=axis), [mask_of(x) for x in inputs]
    if all(mask is None for mask in masks):
        return y
    parts = [
        b.Expand(b.constant(True) if mask is None else spread(b, mask, x), b.Shape(x))
        for x, mask in zip(inputs, masks, strict=True)
    ]
    op = "ReduceMax" if version == 3 else "ReduceMin"
    return with_mask(y, arrays.reduce(b, op, b.Concat(*parts, axis=axis), b.constant([-1]), False))


@layer("Dot")
def dot(
    b: Builder, inputs: list[Floats], *, axes: Axis | list[Axis], normalize: bool, version: int
) -> Var:
    """Contract one axis of each input, for each item of the batch."""
    listed = [axes] * 2 if isinstance(axes, int) else axes
    require(len(inputs) == len(listed) == 2, "it takes two inputs, and an axis of each.")
    operands, terms = [], []
    for x, given, letters in zip(inputs, listed, ("cdefghij", "klmnopqr"), strict=True):
        (axis,) = positive_axes(given, rank_of(x))
        require(axis and rank_of(x) <= len(letters), f"it cannot contract axis {given}.")
        least = 1e-14 if version == 3 else 1e-12
        operands.append(unit_length(b, x, axis, least) if normalize else x)
        terms.append("b" + letters[1:axis] + "z" + letters[axis + 1 : rank_of(x)])
    kept = "".join(term[1:].replace("z", "") for term in terms)
    if not kept:
        return b.ReduceSum(operands[0] * operands[1], [1])
    return b.Einsum(*operands, equation=f"{terms[0]},{terms[1]}->b{kept}")
