"""Shapes that ONNX's inference leaves unknown, as it cannot compute with a name."""

from typing import Any

from graphrun.ir import Dim, TensorType
from graphrun.ir.sizes import LARGEST, ceil_div, maximum, minimum
from graphrun.ops import Trait, has_trait
from graphrun.passes.inference.calls import Call, Rule, Shape, UnknownError, attempted

_INT32_MAX = 2**31 - 1


def sharpened(call: Call, kind: TensorType) -> TensorType:
    """`kind`, which is ONNX's, with more of its sizes."""
    node = call.node
    rule = _RULES.get(node.full_op)
    if rule is None and not node.domain and has_trait(node, Trait.ELEMENTWISE):
        rule = _elementwise
    is_trusted = kind.shape is not None and not _misleads_onnx(call)
    if rule is None or (is_trusted and None not in (kind.shape or ())):
        return kind
    shape = attempted(rule, call)
    if not is_trusted or kind.shape is None:
        return TensorType(kind.dtype, shape)
    if shape is None or len(shape) != len(kind.shape):
        return kind
    pairs = zip(kind.shape, shape, strict=True)
    return TensorType(kind.dtype, tuple(ours if onnx is None else onnx for onnx, ours in pairs))


def _misleads_onnx(call: Call) -> bool:
    """It misreads a Squeeze's axes that are unsorted or none, and an old Slice of a named size."""
    if call.node.op == "Squeeze" or (call.node.op == "Slice" and call.node.opset < 11):
        return True
    return call.setting("coordinate_transformation_mode") == "tf_crop_and_resize"


def _with(shape: Shape, changes: dict[int, Dim]) -> list[Dim]:
    dims = list(shape)
    for axis, dim in changes.items():
        dims[axis] = dim
    return dims


def _elementwise(call: Call) -> Shape:
    if call.node.op in ("CastLike", "Clip", "PRelu") or call.node.opset < 7:
        return call.shape(0)
    return call.broadcast(*(call.shape(at) for at in range(len(call.inputs)) if call.has(at)))


def _matmul(call: Call) -> Shape:
    a, b = call.shape(0), call.shape(1)
    return (*call.broadcast(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:])


def _concat(call: Call) -> list[Dim]:
    axis, shapes = call.setting("axis", 1), [call.shape(at) for at in range(len(call.inputs))]
    parts = [shape for shape in shapes if shape[axis] != 0] or shapes[:1]
    others = (next((d for d in dims if d is not None), None) for dims in zip(*parts, strict=True))
    return _with(tuple(others), {axis: call.dims.sum(shape[axis] for shape in parts)})


def _split(call: Call) -> list[Dim]:
    axis, x, count = call.setting("axis", 0), call.shape(0), len(call.node.outputs)
    if lengths := call.values(1, "split"):
        return _with(x, {axis: lengths[call.at]})

    def part(size: Any) -> Any:
        if call.setting("num_outputs") is None:
            return size // count
        most = ceil_div(size, count)
        return most if call.at == 0 else minimum(most, maximum(size - call.at * most, 0))

    return _with(x, {axis: call.dims.apply(part, x[axis])})


def _reshape(call: Call) -> list[Dim]:
    dims, x = call.values(1, "shape"), call.inputs[0].shape
    for at, dim in enumerate(dims):
        if dim == 0 and not call.setting("allowzero"):
            dims[at] = None if x is None else x[at]
    if dims.count(-1) == 1 and x is not None:
        sizes = call.dims.product(x), call.dims.product(dim for dim in dims if dim != -1)
        dims[dims.index(-1)] = call.dims.apply(lambda whole, rest: whole // rest, *sizes)
    return dims


def _flatten(call: Call) -> Shape:
    axis, x = call.setting("axis", 1), call.shape(0)
    return call.dims.product(x[:axis]), call.dims.product(x[axis:])


def _range(call: Call) -> Shape:
    start, limit, step = (call.values(at)[0] for at in range(3))
    if type(step) is not int or isinstance(start, float) or isinstance(limit, float):
        return (None,)
    sign = 1 if step > 0 else -1

    def count(start: Any, limit: Any) -> Any:
        return maximum(ceil_div((limit - start) * sign, abs(step)), 0)

    return (call.dims.apply(count, start, limit),)


def _slice(call: Call) -> list[Dim]:
    x, starts, ends = call.shape(0), call.values(1, "starts"), call.values(2, "ends")
    axes = call.values(3, "axes") or list(range(len(starts)))
    steps = call.values(4) or [1] * len(starts)
    if not all(type(axis) is int for axis in axes):
        return [None] * len(x)
    bounds = zip(axes, starts, ends, steps, strict=True)
    return _with(x, {at: call.dims.apply(_sliced, x[at], *rest) for at, *rest in bounds})


def _sliced(size: Any, start: Any, end: Any, step: Any) -> Any:
    def is_far(index: Any) -> bool:
        """Exporters write the greatest int32 or int64 for the end."""
        return type(index) is int and (abs(index) >= LARGEST or abs(index) == _INT32_MAX)

    def place(index: Any) -> Any:
        if is_far(index):
            return size if index > 0 else 0
        return maximum(size + index, 0) if index < 0 else minimum(index, size)

    if step > 0:
        return ceil_div(maximum(place(end) - place(start), 0), step)
    is_whole = is_far(end) and end < 0 and (start == -1 or (is_far(start) and start > 0))
    return ceil_div(size, -step) if is_whole else None


def _pad(call: Call) -> list[Dim]:
    x, pads = call.shape(0), call.values(1, "pads")
    axes = call.values(3) or list(range(len(x)))
    added = zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True)
    return _with(x, {axis: call.dims.sum((x[axis], *ends)) for axis, *ends in added})


def _tile(call: Call) -> list[Dim]:
    return list(map(call.dims.product, zip(call.shape(0), call.values(1), strict=True)))


def _resize(call: Call) -> list[Dim]:
    x, first = call.shape(0), 2 if call.node.op == "Resize" and call.node.opset > 10 else 1
    axes = call.setting("axes") or range(len(x))
    if sizes := call.values(3):
        is_exact = call.setting("keep_aspect_ratio_policy", "stretch") == "stretch"
        return _with(x, dict(zip(axes, sizes if is_exact else [None] * len(sizes), strict=True)))

    def scaled(dim: Dim, scale: float | None) -> Dim:
        """Only for a scale that float32 multiplies by without rounding."""
        above, below = (0, 0) if scale is None else scale.as_integer_ratio()
        is_exact = 0 < above <= 1024 and not _misleads_onnx(call)
        return call.dims.apply(lambda size: size * above // below, dim) if is_exact else None

    scales = zip(axes, call.values(first, "scales"), strict=True)
    return _with(x, {axis: scaled(x[axis], scale) for axis, scale in scales})


def _window(call: Call) -> Shape:
    """A convolution or a pool, with the sizes that `ops.windows` gives."""
    x, op = call.shape(0), call.node.op
    weights = () if "Pool" in op else call.shape(3 if op == "QLinearConv" else 1)
    kernel, rank = call.setting("kernel_shape") or weights[2:], len(x) - 2
    strides, dilations = (call.setting(key) or (1,) * rank for key in ("strides", "dilations"))
    mode, spare = (
        call.setting("auto_pad") or "NOTSET",
        call.setting("output_padding") or (0,) * rank,
    )
    pads = (mode == "NOTSET" and call.setting("pads")) or (0,) * 2 * rank

    def count(axis: int, size: Any, taps: Any) -> Any:
        stride, before = strides[axis], pads[axis]
        overhang = (taps - 1) * dilations[axis] + 1 - before - pads[rank + axis]
        if op == "ConvTranspose":
            return size * stride if "SAME" in mode else (size - 1) * stride + overhang + spare[axis]
        if "SAME" in mode:
            return ceil_div(size, stride)
        if call.setting("ceil_mode") and mode == "NOTSET":
            return minimum(ceil_div(size - overhang, stride) + 1, ceil_div(size + before, stride))
        return (size - overhang) // stride + 1

    sizes = (call.dims.apply(count, axis, x[axis + 2], kernel[axis]) for axis in range(rank))
    return (x[0], None, *(call.setting("output_shape", ())[-rank:] or sizes))


def _squeeze(call: Call) -> Shape:
    """Axes that come at run time still tell the rank, by their number."""
    x, axes = call.shape(0), call.values(1, "axes")
    if None in axes:
        return (None,) * (len(x) - len(axes))
    if not axes and not all(type(dim) is int for dim in x):
        raise UnknownError
    dropped = {range(len(x))[axis] for axis in axes}
    return tuple(dim for at, dim in enumerate(x) if (at not in dropped if axes else dim != 1))


def _reduce(call: Call) -> Shape:
    rank = len(call.shape(0))
    if call.setting("keepdims", 1):
        return (None,) * rank
    if not (axes := call.values(1, "axes")):
        raise UnknownError
    return (None,) * (rank - len(axes))


def _attention(call: Call) -> Shape:
    q, k, v = call.shape(0), call.shape(1), call.shape(2)

    def by_head(shape: Shape, attribute: str) -> Shape:
        if len(shape) == 4:
            return shape
        heads = call.setting(attribute)
        return shape[0], heads, shape[1], call.dims.apply(lambda a, b: a // b, shape[2], heads)

    queries, keys = by_head(q, "q_num_heads"), by_head(k, "kv_num_heads")
    width = by_head(v, "kv_num_heads")[3]
    total = call.dims.sum((keys[2], call.shape(4)[2] if call.has(4) else 0))
    y = (*q[:3], width) if len(q) == 4 else (*q[:2], call.dims.product((queries[1], width)))
    return [y, (*keys[:2], total, keys[3]), (*keys[:2], total, width), (*queries[:3], total)][
        call.at
    ]


def _or_rank(rule: Rule) -> Rule:
    """For an op that keeps its input's rank, whatever else is unknown."""
    return lambda call: attempted(rule, call) or (None,) * len(call.shape(0))


def _same_shape(call: Call) -> Shape:
    return call.shape(0)


_POOLS = ("AveragePool", "LpPool", "MaxPool")
_RULES: dict[str, Rule] = {
    "Attention": _attention,
    "Concat": _concat,
    "ConstantOfShape": lambda call: call.values(0),
    "Expand": lambda call: call.broadcast(call.shape(0), tuple(call.values(1))),
    "Flatten": _flatten,
    "Pad": _or_rank(_pad),
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _or_rank(_slice),
    "Split": _or_rank(_split),
    "Squeeze": _squeeze,
    "Tile": _or_rank(_tile),
    "Unsqueeze": lambda call: (None,) * (len(call.shape(0)) + len(call.values(1))),
    **dict.fromkeys(("MatMul", "MatMulInteger"), _matmul),
    **dict.fromkeys(("Resize", "Upsample"), _or_rank(_resize)),
    **dict.fromkeys(("Conv", "ConvInteger", "ConvTranspose", "QLinearConv", *_POOLS), _window),
    **{f"Reduce{name}": _reduce for name in ("Sum", "Mean", "Max", "Min", "Prod")},
    **dict.fromkeys(("GroupNormalization", "MeanVarianceNormalization"), _same_shape),
    **{f"ai.onnx.ml.{name}": _same_shape for name in ("Imputer", "Normalizer", "Scaler")},
}
