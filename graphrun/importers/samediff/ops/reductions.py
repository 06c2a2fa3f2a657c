"""Reductions and normalization."""

import math
from collections.abc import Callable

from graphrun.errors import require
from graphrun.importers import arrays
from graphrun.importers.converter import rank_of, sizes
from graphrun.importers.samediff.ops.arguments import int_list, samediff_op, with_defaults
from graphrun.importers.samediff.reader import dtype_of
from graphrun.importers.source import SourceNode
from graphrun.ir.builder import Builder, Var

_ALL_AXES = 2**31 - 1
# What is done to each element first, and the reduction that follows.
_REDUCTIONS: dict[str, tuple[Callable[[Builder, Var], Var] | None, str]] = {
    "reduce_sum": (None, "ReduceSum"),
    "reduce_mean": (None, "ReduceMean"),
    "reduce_max": (None, "ReduceMax"),
    "reduce_min": (None, "ReduceMin"),
    "reduce_prod": (None, "ReduceProd"),
    "reduce_norm1": (None, "ReduceL1"),
    "reduce_norm2": (None, "ReduceL2"),
    "reduce_sqnorm": (None, "ReduceSumSquare"),
    "asum": (None, "ReduceL1"),
    "amin": (lambda b, x: abs(x), "ReduceMin"),
    **dict.fromkeys(("amax", "reduce_normmax"), (lambda b, x: abs(x), "ReduceMax")),
    "all": (lambda b, x: x.astype(bool), "ReduceMin"),
    "any": (lambda b, x: x.astype(bool), "ReduceMax"),
    "countNonZero": (lambda b, x: x.astype(bool).astype("int64"), "ReduceSum"),
    "countZero": (lambda b, x: (~x.astype(bool)).astype("int64"), "ReduceSum"),
}


def _axes(node: SourceNode, operand: Var | None) -> list[int] | None:
    """Read the axes to reduce, or None for all. For a Java op, an empty input means none."""
    given = node.attributes
    axes = int_list(operand, given["ints"] if given["is_custom"] else given["dimensions"])
    if axes == [_ALL_AXES] or not (axes or (operand is not None and not given["is_custom"])):
        return None
    return axes


def _reduced(b: Builder, op: str, x: Var, axes: list[int] | None, keep: bool) -> Var:
    every = list(range(rank_of(x))) if axes is None else axes
    return arrays.reduce(b, op, x, b.constant(every, "int64"), keep)


def _flags(node: SourceNode) -> list[bool]:
    """Read keepDims and biasCorrected: from bools, from floats or, for Java's ops, by name."""
    if node.op in ("var", "std"):
        named = node.attributes["flags"]
        return [named.get("keepDims", False), named.get("biasCorrected", True)]
    flags = node.attributes["bools"] or node.attributes["floats"]
    return [bool(flag) for flag in with_defaults(flags, False, False)]


@samediff_op(*_REDUCTIONS)
def reduction(b: Builder, x: Var, axes: Var | None = None, *, node: SourceNode) -> Var:
    prepare, op = _REDUCTIONS[node.op]
    return _reduced(b, op, prepare(b, x) if prepare else x, _axes(node, axes), _flags(node)[0])


@samediff_op("reduce_logsumexp")
def log_sum_exp(b: Builder, x: Var, axes: Var | None = None, *, node: SourceNode) -> Var:
    return _reduced(b, "ReduceLogSumExp", x, _axes(node, axes), _flags(node)[0])


def _variance(b: Builder, x: Var, axes: list[int] | None, keep: bool) -> Var:
    centred = x - _reduced(b, "ReduceMean", x, axes, True)
    return _reduced(b, "ReduceMean", centred * centred, axes, keep)


@samediff_op("reduce_variance", "reduce_stdev", "var", "std")
def variance(b: Builder, x: Var, axes: Var | None = None, *, node: SourceNode) -> Var:
    over, (keep, is_corrected) = _axes(node, axes), _flags(node)
    y = _variance(b, x, over, keep)
    if is_corrected:
        count = b.CastLike(b.Squeeze(b.Identity([math.prod(sizes(b, x, over))])), x)
        y *= count / (count - 1)
    return b.Sqrt(y) if node.op in ("reduce_stdev", "std") else y


@samediff_op("moments")
def moments(b: Builder, x: Var, axes: Var | None = None, *, node: SourceNode) -> tuple[Var, Var]:
    over, keep = _axes(node, axes), _flags(node)[0]
    return _reduced(b, "ReduceMean", x, over, keep), _variance(b, x, over, keep)


@samediff_op("argmax", "argmin")
def arg_extreme(
    b: Builder, x: Var, axes: Var | None = None, *, node: SourceNode, types: list[int]
) -> Var:
    over, op = _axes(node, axes), "ArgMax" if node.op == "argmax" else "ArgMin"
    if over is None or len(over) == x.rank:
        x, over = b.Reshape(x, [-1]), [0]
    require(len(over) == 1, "it takes one axis, or all")
    return b.emit(op, x, axis=over[0], keepdims=0).astype(dtype_of(types[0]))


@samediff_op("cumsum")
def cumulative_sum(b: Builder, x: Var, axes: Var | None = None, *, ints: list[int]) -> Var:
    over = int_list(axes, ints[2:])
    require(len(over) <= 1, "it takes one axis, or none")
    flags = {"exclusive": ints[0] == 1, "reverse": ints[1] == 1}
    if over:
        return b.CumSum(x, over[0], **flags)
    return b.Reshape(b.CumSum(b.Reshape(x, [-1]), 0, **flags), b.Shape(x))


@samediff_op("top_k")
def top_k(
    b: Builder,
    x: Var,
    k: Var | None = None,
    *,
    ints: list[int],
    bools: list[bool],
    types: list[int],
) -> tuple[Var, Var]:
    require(bools != [False], "only its sorted form is supported")
    values, places = b.TopK(x, int_list(k, ints)[:1] or [1])
    return values, places.astype(dtype_of(types[1]))


@samediff_op("standardize")
def standardize(b: Builder, x: Var, axes: Var | None = None, *, ints: list[int]) -> Var:
    """Scale to mean 0 and variance 1, with no epsilon. Where all are equal, it gives 0."""
    over = int_list(axes, ints) or None
    y = (x - _reduced(b, "ReduceMean", x, over, True)) / b.Sqrt(_variance(b, x, over, True))
    return b.Where(b.IsNaN(y), 0, y)


def _along(b: Builder, vector: Var, x: Var, axis: int) -> Var:
    """Reshape `vector` to run along that axis of `x`."""
    behind = 0 if axis == -1 else rank_of(x) - 1 - axis % rank_of(x)
    return vector if vector.rank == 1 and not behind else b.Reshape(vector, [-1] + [1] * behind)


@samediff_op("layer_norm")
def layer_norm(
    b: Builder, x: Var, gain: Var, bias: Var | None = None, *, ints: list[int], bools: list[bool]
) -> Var:
    axis = 1 if with_defaults(bools, True)[0] else -1
    y = standardize(b, x, ints=ints) * _along(b, gain, x, axis)
    return y if bias is None else y + _along(b, bias, x, axis)


@samediff_op("biasadd")
def bias_add(b: Builder, x: Var, bias: Var, *, bools: list[bool]) -> Var:
    return x + _along(b, bias, x, 1 if any(bools[:1]) else -1)


@samediff_op("batchnorm")
def batch_norm(b: Builder, x: Var, *operands: Var, ints: list[int], floats: list[float]) -> Var:
    has_scale, has_shift, *axes = ints
    if len(axes) <= 1:
        operands = tuple(_along(b, vector, x, with_defaults(axes, -1)[0]) for vector in operands)
    mean, spread, *affine = operands
    scale = (affine[0] if has_scale else 1) / b.Sqrt(spread + floats[0])
    y = (x - mean) * scale
    return y + affine[-1] if has_shift else y


@samediff_op("lrn")
def local_response_norm(b: Builder, x: Var, *, ints: list[int], floats: list[float]) -> Var:
    bias, alpha, beta = floats
    return arrays.local_response_norm(b, x, ints[0], bias, alpha, beta)
