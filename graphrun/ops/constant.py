"""Ops that make a tensor from a description."""

import math
from typing import Any

import numpy as np

from graphrun.errors import require
from graphrun.ir import SparseTensor, Tensor
from graphrun.ir.dtypes import FLOATS, NARROW_FLOATS, STRING, dtype_of_code
from graphrun.ir.sizes import ceil_div, larger
from graphrun.limits import reserve
from graphrun.ops.caching import Cache, once
from graphrun.ops.common import Ints, Shape, filled, ints, scalar, sizes, zero_of
from graphrun.ops.registry import Trait, op, shape_function

_LITERAL_DTYPES: dict[str, Any] = {"float": np.float32, "int": np.int64, "string": STRING}


@op("Constant", Trait.MOVES)
def constant(*, cache: Cache | None = None, **attributes: Any) -> Tensor:
    return once(cache, _read_only_value, attributes=attributes)


def _read_only_value(attributes: dict[str, Any]) -> Tensor:
    view = _value_of(attributes).view()
    view.flags.writeable = False  # So that a caller who gets it as an output gets a copy.
    return view


def _value_of(attributes: dict[str, Any]) -> Tensor:
    given = [(name, value) for name, value in attributes.items() if value is not None]
    require(len(given) == 1, "it needs exactly one attribute that holds its value")
    name, value = given[0]
    if isinstance(value, SparseTensor):
        return value.dense()
    if name == "value":
        return value
    return np.array(value, _LITERAL_DTYPES[name.removeprefix("value_").removesuffix("s")])


@op("ConstantOfShape", Trait.MOVES, since=9)
def constant_of_shape(shape: Tensor, *, value: Tensor | None) -> Tensor:
    value = np.zeros((), np.float32) if value is None else value
    scalar("value", value)
    return filled(stated_shape(shape), value)


@shape_function(constant_of_shape)
def stated_shape(shape: Ints, **_: Any) -> Shape:
    return tuple(sizes("shape", shape))


@op("Range", since=11)
def arange(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    bounds = scalar("start", start), scalar("limit", limit), scalar("delta", delta)
    require(bounds[2] != 0, "its delta cannot be 0")
    if start.dtype not in FLOATS:
        places = _counting(*range_shape(start, limit, delta))
        return (bounds[0] + places * bounds[2]).astype(start.dtype, copy=False)
    working = dtype_of_code(stash_type) if start.dtype in NARROW_FLOATS else start.dtype
    require(working in FLOATS, "its stash_type must be a floating-point type")
    first, end, step = np.array(bounds, working)
    count = max(float((end - first) / step), 0)
    require(math.isfinite(count), f"from {first} to {end} by {step} is no finite range")
    return (first + _counting(math.ceil(count)).astype(working) * step).astype(start.dtype)


@shape_function(arange)
def range_shape(start: Ints, limit: Ints, delta: Ints, **_: Any) -> Shape:
    """The shape of an integer Range. The length of one of floats depends on their rounding."""
    (first,), (end,), (step,) = map(ints, (start, limit, delta))
    require(float not in map(type, (first, end, step)), "its bounds are floats")
    return (larger(ceil_div((end - first) * (1 if step > 0 else -1), abs(int(step))), 0),)


def _counting(count: int) -> Tensor:
    reserve([count], np.dtype(np.int64).itemsize)
    return np.arange(max(count, 0), dtype=np.int64)


@op("EyeLike", Trait.MOVES, Trait.SHAPE_ONLY, since=9)
def eye_like(x: Tensor, *, dtype: int | None, k: int) -> Tensor:
    require(x.ndim == 2, "its input must have rank 2")
    result = filled(x.shape, zero_of(x.dtype if dtype is None else dtype_of_code(dtype)))
    require(result.dtype != STRING, "its dtype cannot be string")
    from_diagonal = result[max(-k, 0) :, max(k, 0) :]
    diagonal = np.arange(min(from_diagonal.shape))
    from_diagonal[diagonal, diagonal] = 1
    return result
