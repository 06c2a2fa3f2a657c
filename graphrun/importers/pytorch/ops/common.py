"""What the ops' functions share: dtypes, sizes that may be free, and a few idioms."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from graphrun.errors import GraphrunError, require
from graphrun.importers import arrays
from graphrun.importers.control import COUNTER, FLAG
from graphrun.importers.converter import rank_of
from graphrun.importers.slicing import checked_count
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import FLOATS, NARROW_FLOATS, DType, dtype_named
from graphrun.ops.portable import size_of

BFLOAT16 = dtype_named("bfloat16")
FLOAT32, INT64 = np.dtype(np.float32), np.dtype(np.int64)
IN_TRAINING = (
    "it is random, as the module was in training mode. Call model.eval() before exporting."
)


def numeric(dtype: DType) -> DType:
    """A dtype that holds all values of `dtype`, and that every arithmetic op of ONNX takes."""
    if dtype in FLOATS:
        return dtype if dtype.itemsize > 1 else FLOAT32
    return np.dtype(np.int32) if dtype.itemsize < 4 or dtype == np.int32 else INT64


def precise(dtype: DType) -> DType:
    """The dtype in which PyTorch works out an op that gives `dtype`."""
    return FLOAT32 if dtype in NARROW_FLOATS else numeric(dtype)


def largest(dtype: DType) -> float:
    """The largest finite number of a float dtype."""
    return float(ml_dtypes.finfo(dtype).max)


def dtype_of(x: Var) -> DType:
    if x.dtype is None:
        raise GraphrunError("the dtype of its input is unknown.")
    return x.dtype


def is_float(x: Var) -> bool:
    return x.dtype in FLOATS


def widened(x: Var) -> Var:
    return x.astype(precise(dtype_of(x)))


def tensor(b: Builder, value: Any, dtype: DType | None = None, via: DType | None = None) -> Var:
    """A tensor or a Python number as a tensor of `dtype`.

    On its way to a wider dtype, an integer first takes the range of `via`.
    """
    via = None if dtype is None or via in FLOATS else via
    if isinstance(value, Var):
        value = value if via is None else value.astype(via)
        return value if dtype is None else value.astype(dtype)
    require(isinstance(value, int | float), "it is given what is no tensor or real number.")
    with np.errstate(all="ignore"):
        array = np.array(value) if via is None else np.array(value).astype(via)
        return b.constant(array if dtype is None else array.astype(dtype))


def promoted(*values: Any) -> DType:
    """`torch.result_type`. Within a kind, tensors outrank scalar tensors, and those numbers."""

    def kind(dtype: DType) -> int:
        return 2 if dtype in FLOATS else int(dtype != np.bool_)

    ranked = [
        (dtype_of(x), 1 + (x.rank != 0))
        if isinstance(x, Var)
        else (FLOAT32 if isinstance(x, float) else np.array(x).dtype, 0)
        for x in values
    ]
    best = max((kind(dtype), weight) for dtype, weight in ranked)
    dtypes = {dtype for dtype, weight in ranked if (kind(dtype), weight) == best}
    if len(dtypes) > 1:
        dtypes = {FLOAT32 if dtype == BFLOAT16 else dtype for dtype in dtypes}
    return np.result_type(*dtypes)


def opset_for(x: Var) -> int | None:
    """Many ops take bfloat16 only from opset 22 on."""
    return 22 if x.dtype == BFLOAT16 else None


def axis_of(x: Var, dim: int, added: int = 0) -> int:
    """An axis of `x`, or of `x` with `added` more axes, counted from 0."""
    rank = max(rank_of(x) + added, 1)
    require(type(dim) is int and -rank <= dim < rank, f"it has no axis {dim}.")
    return dim % rank


def size(b: Builder, x: Var, axis: int) -> Any:
    """An int or, for a free size, an int64 scalar."""
    known = x.shape and x.shape[axis]
    return known if isinstance(known, int) else size_of(b, x, axis % rank_of(x))


def shape(b: Builder, x: Var) -> list[Any]:
    return [size(b, x, axis) for axis in range(rank_of(x))]


def fixed_size(x: Var, axis: int) -> int:
    """A size that decides how many nodes to make."""
    known = x.shape and x.shape[axis]
    if not isinstance(known, int):
        raise GraphrunError(f"the size of its input's axis {axis} must be fixed. Give --shape.")
    return checked_count(known)


def product(sizes: Iterable[Any]) -> Any:
    listed = list(sizes)
    total = math.prod(x for x in listed if isinstance(x, int))
    for free in (x for x in listed if not isinstance(x, int)):
        total = free if isinstance(total, int) and total == 1 else total * free
    return total


def quotient(b: Builder, x: Any, y: Any) -> Any:
    """Of sizes, which are not negative."""
    require(not isinstance(y, int) or y > 0, "it divides a size by 0.")
    return x // y if isinstance(x, int) and isinstance(y, int) else b.Div(x, y)


def least(b: Builder, x: Any, y: Any) -> Any:
    return b.Min(x, y) if isinstance(x, Var) or isinstance(y, Var) else min(x, y)


def most(b: Builder, x: Any, y: Any) -> Any:
    return b.Max(x, y) if isinstance(x, Var) or isinstance(y, Var) else max(x, y)


def reshape(b: Builder, x: Var, sizes: Sequence[Any]) -> Var:
    return arrays.reshape(b, x, list(sizes))


def flat(b: Builder, x: Var) -> Var:
    return x if x.rank == 1 else b.Reshape(x, [-1])


def like(b: Builder, x: Var, other: Var) -> Var:
    """`x` broadcast against `other`."""
    return b.Expand(x, b.Shape(other))


def full(b: Builder, sizes: Any, value: Any, dtype: DType | None) -> Var:
    """`sizes` is a list or a shape tensor, and `value` a number or a scalar tensor."""
    return arrays.fill(b, b.Identity(sizes), tensor(b, value, dtype))


def unsqueeze(b: Builder, x: Var, axes: Iterable[int]) -> Var:
    return b.Unsqueeze(x, listed) if (listed := list(axes)) else x


def squeeze(b: Builder, x: Var, axes: Iterable[int]) -> Var:
    return b.Squeeze(x, listed) if (listed := list(axes)) else x


def along(b: Builder, vector: Var, axis: int, rank: int) -> Var:
    """A vector that broadcasts along one axis of a tensor of this rank."""
    return unsqueeze(b, vector, range(1, rank - axis))


def count_to(b: Builder, end: Any) -> Var:
    return b.Range(0, end, 1)


def positions(b: Builder, x: Var, axis: int) -> Var:
    """Each element's index along an axis, in a shape that broadcasts with `x`."""
    return along(b, count_to(b, size(b, x, axis)), axis % rank_of(x), rank_of(x))


def permute(b: Builder, x: Var, order: Sequence[int]) -> Var:
    return x if list(order) == list(range(len(order))) else b.Transpose(x, perm=list(order))


def inverse_order(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def moved(b: Builder, x: Var, sources: Sequence[int], targets: Sequence[int]) -> Var:
    """`torch.movedim`."""
    sources, targets = ([axis_of(x, axis) for axis in axes] for axes in (sources, targets))
    order = [axis for axis in range(rank_of(x)) if axis not in sources]
    for target, source in sorted(zip(targets, sources, strict=True)):
        order.insert(target, source)
    return permute(b, x, order) if x.rank else x


def where(b: Builder, condition: Var, x: Any, y: Any) -> Var:
    """Of `x` and `y`, one may be a Python number."""
    dtype = dtype_of(x if isinstance(x, Var) else y)
    x, y = tensor(b, x, dtype), tensor(b, y, dtype)
    if dtype == np.bool_:
        return (condition & x) | (~condition & y)
    return b.Where(condition, x, y) if dtype in FLOATS else arrays.select(b, condition, x, y)


def truth(x: Var) -> Var:
    return x.astype(bool)


def total(b: Builder, x: Var, axes: Sequence[int], keep: bool = False) -> Var:
    return reduce(b, "ReduceSum", x, axes, keep)


def mean(b: Builder, x: Var, axes: Sequence[int], keep: bool = False) -> Var:
    return reduce(b, "ReduceMean", x, axes, keep)


def reduce(b: Builder, op: str, x: Var, axes: Sequence[int], keep: bool = False) -> Var:
    """No axes is no reduction. Runtimes disagree on the mean of nothing, which is NaN."""
    if op == "ReduceMean" and x.shape and any(x.shape[axis] == 0 for axis in axes):
        return reduce(b, "ReduceSum", x, axes, keep) * math.nan
    return arrays.reduce(b, op, x, b.constant(list(axes), INT64), keep)


def batched(b: Builder, rank: int, function: Callable[[Var], Any], x: Var) -> Any:
    """Apply a layer that needs this rank to an input that may lack its batch axis."""
    if rank_of(x) == rank:
        return function(x)
    require(x.rank == rank - 1, f"its input must have rank {rank - 1} or {rank}.")
    y = function(b.Unsqueeze(x, [0]))
    return tuple(b.Squeeze(z, [0]) for z in y) if isinstance(y, tuple) else b.Squeeze(y, [0])


def per_axis(values: Any, count: int) -> list[Any]:
    """A setting with one number for each spatial axis, or one for all."""
    listed = values if isinstance(values, list | tuple) else [values]
    require(len(listed) in (1, count), f"it needs 1 or {count} numbers, not {len(listed)}.")
    return list(listed) * (count // len(listed))


def for_loop(
    b: Builder, count: Any, body: Callable[..., Sequence[Var]], initial: Sequence[Var]
) -> tuple[Var, ...]:
    """Run `body(index, *values)` `count` times. The values keep their types."""
    kinds = (x.type for x in initial)
    graph = b.subgraph(lambda at, going, *xs: [going, *body(at, *xs)], COUNTER, FLAG, *kinds)
    return b.Loop(tensor(b, count, INT64), True, *initial, body=graph, outputs=len(initial))
