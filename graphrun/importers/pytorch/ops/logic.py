"""Comparisons, logic and bits, and choosing by a mask."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphrun.importers import arrays
from graphrun.importers.converter import rank_of
from graphrun.importers.pytorch.ops import common as c
from graphrun.importers.pytorch.ops.table import (
    Converted,
    Size,
    aten,
)
from graphrun.importers.pytorch.ops.unary import is_negative
from graphrun.importers.slicing import int64
from graphrun.ir.builder import Builder, Var
from graphrun.ops.portable import sliced

_COMPARISONS = {
    "Equal": "eq operator.eq",
    "Greater": "gt greater operator.gt",
    "GreaterOrEqual": "ge greater_equal operator.ge",
    "Less": "lt less operator.lt",
    "LessOrEqual": "le less_equal operator.le",
}
_BITWISE = {
    "And": "bitwise_and __and__ operator.and_",
    "Or": "bitwise_or __or__ operator.or_",
    "Xor": "bitwise_xor __xor__",
}


def comparable(b: Builder, *values: Any) -> list[Var]:
    """Tensors and numbers in the dtype in which PyTorch compares them."""
    dtype = c.promoted(*values)
    return [c.tensor(b, x, dtype).astype(c.numeric(dtype)) for x in values]


def _add_comparison(op: str, names: str) -> None:
    @aten(names)
    def compare(b: Builder, x: Any, other: Any) -> Var:
        return b.emit(op, *comparable(b, x, other))


def _add_logic(op: str, names: str) -> None:
    @aten(f"logical_{op.lower()}")
    def logical(b: Builder, x: Var, other: Var) -> Var:
        return b.emit(op, c.truth(x), c.truth(other))

    @aten(names)
    def bitwise(b: Builder, x: Converted, other: Converted) -> Var:
        return b.emit(op if x.dtype == np.bool_ else f"Bitwise{op}", x, other)


for _item in _COMPARISONS.items():
    _add_comparison(*_item)
for _item in _BITWISE.items():
    _add_logic(*_item)


@aten("ne not_equal operator.ne")
def ne(b: Builder, x: Any, other: Any) -> Var:
    return ~b.Equal(*comparable(b, x, other))


@aten("logical_not torch.sym_not")
def logical_not(b: Builder, x: Var) -> Var:
    return ~c.truth(x)


@aten("bitwise_not")
def bitwise_not(b: Builder, x: Converted) -> Var:
    return ~x if x.dtype == np.bool_ else b.BitwiseNot(x)


def _power_of_two(b: Builder, exponent: Var, highest: int) -> Var:
    """From a table, since Pow goes through floats. A shift that is out of range counts as 64."""
    powers = np.array([1 << min(n, highest) for n in range(65)], object) % (1 << 64)
    places = b.Where(exponent < 0, 64, b.Min(exponent, 64))
    return b.Gather(powers.astype(np.uint64).astype(np.int64), places)


@aten("bitwise_left_shift __lshift__ operator.lshift")
def left_shift(b: Builder, x: Converted, other: Converted) -> Var:
    return int64(x) * _power_of_two(b, int64(other), 64)


@aten("bitwise_right_shift __rshift__ operator.rshift")
def right_shift(b: Builder, x: Converted, other: Converted) -> Var:
    x, other = int64(x), int64(other)
    shifted = arrays.floor_div(b, x, _power_of_two(b, other, 62))
    return b.Where((other < 0) | (other > 62), -int64(x < 0), shifted)


@aten("isnan")
def isnan(b: Builder, x: Var) -> Var:
    return b.IsNaN(x) if c.is_float(x) else c.full(b, b.Shape(x), False, None)


@aten("isinf")
def isinf(b: Builder, x: Var) -> Var:
    return b.IsInf(x) if c.is_float(x) else isnan(b, x)


@aten("isposinf")
def isposinf(b: Builder, x: Var) -> Var:
    return b.IsInf(x, detect_negative=0) if c.is_float(x) else isnan(b, x)


@aten("isneginf")
def isneginf(b: Builder, x: Var) -> Var:
    return b.IsInf(x, detect_positive=0) if c.is_float(x) else isnan(b, x)


@aten("isfinite")
def isfinite(b: Builder, x: Var) -> Var:
    return ~(isnan(b, x) | isinf(b, x))


@aten("isreal")
def isreal(b: Builder, x: Var) -> Var:
    return c.full(b, b.Shape(x), True, None)


@aten("signbit")
def signbit(b: Builder, x: Var) -> Var:
    return is_negative(b, c.widened(x))


@aten("isclose")
def isclose(
    b: Builder, x: Var, other: Var, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Var:
    same = b.Equal(*comparable(b, x, other))
    x, other = (c.widened(y if c.is_float(y) else y.astype(np.float32)) for y in (x, other))
    gap = abs(x - other)
    close = same | (~b.IsInf(gap) & (gap <= atol + abs(rtol * other)))
    return close | (b.IsNaN(x) & b.IsNaN(other)) if equal_nan else close


@aten("isin")
def isin(
    b: Builder,
    x: Any,
    test_elements: Any = None,
    test_element: Any = None,
    assume_unique: bool = False,
    invert: bool = False,
) -> Var:
    x, tests = comparable(b, x, test_element if test_elements is None else test_elements)
    hits = int64(b.Equal(b.Unsqueeze(x, [-1]), c.flat(b, tests)))
    found = c.total(b, hits, [-1]) > 0
    return ~found if invert else found


@aten("where")
def where(
    b: Builder, condition: Var, x: Converted | None = None, other: Converted | None = None
) -> Any:
    if x is None or other is None:
        return nonzero_numpy(b, condition)
    return c.where(b, c.truth(condition), x, other)


@aten("torch.sym_ite")
def sym_ite(b: Builder, other: Var, t: Converted, f: Converted) -> Var:
    return c.where(b, other, t, f)


@aten("masked_fill")
def masked_fill(b: Builder, x: Converted, mask: Var, value: Converted) -> Var:
    return c.where(b, c.truth(mask), value, x)


def true_places(b: Builder, x: Var) -> Var:
    """The indices of the elements that are not 0, with a row for each axis."""
    if rank_of(x):
        return b.NonZero(c.truth(x))
    return sliced(b, b.NonZero(c.flat(b, c.truth(x))), 0, 0, 0)


@aten("nonzero argwhere")
def nonzero(b: Builder, x: Var) -> Var:
    return b.Transpose(true_places(b, x), perm=[1, 0])


@aten("nonzero_numpy")
def nonzero_numpy(b: Builder, x: Var) -> list[Var]:
    places = true_places(b, x if x.rank else c.flat(b, x))
    return [b.Gather(places, axis) for axis in range(rank_of(x) or 1)]


@aten("nonzero_static")
def nonzero_static(b: Builder, x: Var, size: Size, fill_value: int = -1) -> Var:
    filler = c.full(b, [size, rank_of(x)], fill_value, c.INT64)
    return sliced(b, b.Concat(nonzero(b, x), filler, axis=0), 0, 0, size)


@aten("masked_select")
def masked_select(b: Builder, x: Var, mask: Var) -> Var:
    return b.Compress(c.flat(b, c.like(b, x, mask)), c.flat(b, c.like(b, mask, x)), axis=0)


@aten("masked_scatter")
def masked_scatter(b: Builder, x: Converted, mask: Var, source: Converted) -> Var:
    x = c.like(b, x, mask)
    places = b.Gather(b.NonZero(c.flat(b, c.like(b, mask, x))), 0)
    values = sliced(b, c.flat(b, source), 0, 0, c.size(b, places, 0))
    return c.reshape(b, b.ScatterElements(c.flat(b, x), places, values), c.shape(b, x))
