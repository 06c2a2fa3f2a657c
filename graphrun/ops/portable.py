"""What decompositions and gradient rules share. It holds for every dtype, shape and runtime."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError, require
from graphrun.ir import Dim, Tensor, TensorType
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import NARROW_FLOATS, DType, dtype_name, dtype_named
from graphrun.ops.common import ints, normal_axes

END = np.iinfo(np.int64).max

# onnxruntime lacks Where or ReduceSum for most dtypes, so each is carried by one that it has.
# uint64 keeps its bits in int64.
_CARRIERS = {
    dtype_named(name): np.dtype(carrier)
    for carrier, names in {
        "float32": ("float16", "bfloat16", "float32"),
        "float64": ("float64",),
        "int32": ("bool", "int8", "uint8", "int16", "uint16", "int32"),
        "int64": ("uint32", "int64", "uint64"),
    }.items()
    for name in names
}


def shared_dtype(*tensors: Tensor | Var, bools: bool = False) -> DType:
    """The one dtype of `tensors`: an integer of 8 to 64 bits or a float of 16 to 64."""
    dtype = tensors[0].dtype
    if dtype is None:
        raise GraphrunError("the dtype of its input is not known. Declare it")
    if dtype not in _CARRIERS or (dtype == np.bool_ and not bools):
        raise GraphrunError(f"it does not take {dtype_name(dtype)}. Cast its input first")
    for other in (x.dtype for x in tensors):
        if other is not None and other != dtype:
            raise GraphrunError(
                f"it mixes {dtype_name(dtype)} with {dtype_name(other)}. Cast one to the other"
            )
    return dtype


def carried(x: Var) -> Var:
    """`x` in a dtype that holds it exactly, and that every runtime can compute with."""
    return x.astype(_CARRIERS[shared_dtype(x, bools=True)])


def check_least_rank(x: Tensor | Var, least: int) -> None:
    rank = least if x.shape is None else len(x.shape)
    require(rank >= least, f"its input has rank {rank}, but needs at least {least}")


def shapes_agree(what: str, shape: Sequence[Dim] | None, wanted: Sequence[Dim] | None) -> bool:
    """Refuse shapes that differ. Gives whether they are sure to be equal in every run."""
    if shape is None or wanted is None:
        return False
    pairs = zip(shape, wanted, strict=False)
    fixed = [a == b for a, b in pairs if isinstance(a, int) and isinstance(b, int)]
    if len(shape) != len(wanted) or not all(fixed):
        found, needed = (
            str(TensorType(None, tuple(s))).removeprefix("tensor") for s in (shape, wanted)
        )
        raise GraphrunError(f"{what} has shape {found}, not {needed}; nothing broadcasts")
    return len(fixed) == len(shape)


def fitting(what: str, small: Var, large: Var) -> Var:
    """`small`, unless it is known that broadcasting it would make `large` grow."""
    sizes = zip(reversed(small.shape or ()), reversed(large.shape or ()), strict=False)
    grows = any(isinstance(own, int) and own != 1 and other == 1 for own, other in sizes)
    grows = grows or (large.rank is not None and (small.rank or 0) > large.rank)
    require(not grows, f"{what} must broadcast to the shape of its first input")
    return small


def size_of(b: Builder, x: Var, axis: int) -> Var:
    """The size of one axis, as a scalar. An axis that `x` lacks stops the run."""
    if x.shape is not None and isinstance(x.shape[axis], int):
        return b.constant(x.shape[axis])
    return b.Gather(b.Shape(x), axis)


def guarded(b: Builder, x: Var, faults: Var, rule: str) -> Var:
    """`x`, unless the scalar `faults` is above 0: then the run stops, at a node named `rule`.

    ONNX has no assertion, but an index out of range is an error in every runtime.
    """
    if faults.constant is not None and faults.constant == 0:
        return x
    return b.Gather(b.Unsqueeze(x, [0]), faults, name=rule)


def shape_faults(b: Builder, shape: Var, wanted: Var) -> Var:
    """0 if two shape vectors are equal. The -1 keeps one of length 1 from broadcasting."""
    first, second = (b.Concat(vector, [-1], axis=0) for vector in (shape, wanted))
    return b.ReduceSum(abs(first - second), keepdims=0)


def zeros(b: Builder, shape: Any, dtype: Any) -> Var:
    return b.ConstantOfShape(shape, value=np.zeros(1, dtype))


def rank_of(x: Var) -> int:
    if x.rank is None:
        raise GraphrunError(
            f"the rank of {x.name!r} is not known before running. Declare that value's shape, or "
            "those of the model's inputs; the sizes may be symbolic."
        )
    return x.rank


def cast_like(b: Builder, x: Var, like: Var) -> Var:
    return b.CastLike(x, like) if like.dtype is None else x.astype(like.dtype)


def filled(b: Builder, like: Var, value: float, shape: object = None) -> Var:
    """`value` in the dtype of `like`, and in its shape unless another is given."""
    scalar = cast_like(b, b.constant(value, like.dtype), like)
    return b.Expand(scalar, b.Shape(like) if shape is None else shape)


def reshaped(b: Builder, x: Var, shape: object) -> Var:
    """Reshape with `allowzero`, so that a size of 0 means 0."""
    return b.Reshape(x, shape, allowzero=1)


def shaped_like(b: Builder, x: Var, like: Var) -> Var:
    return reshaped(b, x, b.Shape(like))


def flat(b: Builder, x: Var) -> Var:
    return b.Reshape(x, [-1])


def scaled(x: Var, factor: float) -> Var:
    return x if factor == 1 else x * factor


def widened(x: Var) -> Var:
    """Floats of 16 bits or fewer as float32."""
    return x.astype(np.float32) if x.dtype in NARROW_FLOATS else x


def plus(x: Var, bias: Var | None) -> Var:
    return x if bias is None else x + bias


def swapped(b: Builder, x: Var) -> Var:
    """`x` with its last two axes exchanged."""
    *batch, rows, columns = range(rank_of(x))
    return b.Transpose(x, perm=[*batch, columns, rows])


def sliced(
    b: Builder, x: Var, axis: int, start: Var | int, end: Var | int = END, step: int = 1
) -> Var:
    return b.Slice(x, [start], [end], [axis], None if step == 1 else [step])


def pad_axes(b: Builder, x: Var, pads: Any, value: Any, axes: Any, **attributes: Any) -> Var:
    """Pad, with `pads` for every axis if it can. onnxruntime fails on `axes` after a Transpose."""
    known = axes.constant if isinstance(axes, Var) else axes
    if known is not None and x.rank is not None:
        pads, axes = pads_for_all_axes(b, pads, ints(np.asarray(known)), x.rank), None
    return b.Pad(x, pads, value, axes, **attributes)


def pads_for_all_axes(b: Builder, pads: Any, axes: Sequence[int], rank: int) -> Var:
    places = np.array(normal_axes(axes, rank), np.int64)
    sources = np.zeros(2 * rank, np.int64)
    sources[[*places, *(places + rank)]] = np.arange(1, 2 * len(places) + 1)
    return b.Gather(b.Concat(b.constant([0]), pads, axis=0), sources)
