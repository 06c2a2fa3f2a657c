"""Ops that make, move or cut tensors."""

from graphrun.errors import require
from graphrun.importers import arrays, slicing
from graphrun.importers.converter import rank_of
from graphrun.importers.samediff.ops.arguments import int_list, samediff_op, with_defaults
from graphrun.importers.samediff.reader import dtype_of
from graphrun.importers.source import SourceNode
from graphrun.ir.builder import Builder, Var

_C_ORDER, _FORTRAN_ORDER = -ord("c"), -ord("f")
_CONSTANT, _SYMMETRIC = 0, 2


def _operand(b: Builder, given: Var | None, ints: list[int]) -> Var:
    return b.constant(ints, "int64") if given is None else slicing.vector(b, given)


@samediff_op("reshape")
def reshape(b: Builder, x: Var, shape: Var | None = None, *, ints: list[int]) -> Var:
    (order,) = with_defaults(ints, 0)
    wanted = _operand(b, shape, ints[1:] if order in (_C_ORDER, _FORTRAN_ORDER) else ints)
    if order != _FORTRAN_ORDER:
        return arrays.reshape(b, x, wanted)
    return b.Transpose(arrays.reshape(b, b.Transpose(x), slicing.reverse(b, wanted, b.constant(0))))


@samediff_op("flatten_2d")
def flatten(b: Builder, x: Var, *, ints: list[int]) -> Var:
    return b.Flatten(x, axis=ints[0])


@samediff_op("expand_dims")
def expand_dims(b: Builder, x: Var, axis: Var | None = None, *, ints: list[int]) -> Var:
    return b.Unsqueeze(x, ints[:1] or int_list(axis, ()))


@samediff_op("squeeze")
def squeeze(b: Builder, x: Var, axes: Var | None = None, *, ints: list[int]) -> Var:
    """Remove axes of size 1. Any other stays, as does a free one unless it is named."""
    shape, named = x.shape or (None,) * rank_of(x), ints or int_list(axes, ())
    gone = [at for at in named if shape[at] == 1 or not isinstance(shape[at], int)]
    gone = gone if named else [at for at, size in enumerate(shape) if size == 1]
    return b.Squeeze(x, gone) if gone else x


@samediff_op("permute", "transpose")
def transpose(b: Builder, x: Var, order: Var | None = None, *, ints: list[int]) -> Var:
    axes = int_list(order, ints)
    return b.Transpose(x, perm=[axis % len(axes) for axis in axes] or None)


@samediff_op("concat")
def concat(b: Builder, *inputs: Var, ints: list[int], bools: list[bool]) -> Var:
    parts, axis = (inputs[:-1], inputs[-1]) if any(bools[:1]) else (inputs, None)
    filled = [x for x in parts if 0 not in (x.shape or ())] or parts
    vectors = (b.Unsqueeze(x, [0]) if x.rank == 0 else x for x in filled)
    return b.Concat(*vectors, axis=int_list(axis, ints)[0])


@samediff_op("stack", "parallel_stack")
def stack(b: Builder, *inputs: Var, ints: list[int]) -> Var:
    return arrays.pack(b, inputs, with_defaults(ints, 0)[0])


@samediff_op("unstack")
def unstack(b: Builder, x: Var, *, node: SourceNode, ints: list[int]) -> tuple[Var, ...]:
    return slicing.unpack(b, x, ints[0], len(node.outputs))


@samediff_op("split")
def split(b: Builder, x: Var, axis: Var | None = None, *, ints: list[int]) -> tuple[Var, ...]:
    if axis is not None and x.rank == 0:
        x, axis = axis, x
    return slicing.split(b, x, (ints[1:] or int_list(axis, [0]))[0], ints[0])


@samediff_op("split_v")
def split_sizes(
    b: Builder, x: Var, lengths: Var, axis: Var | None = None, *, ints: list[int]
) -> tuple[Var, ...]:
    return slicing.split_sizes(b, x, lengths, (ints or int_list(axis, [0]))[0])


@samediff_op("slice")
def slice_of(b: Builder, x: Var, *bounds: Var, ints: list[int]) -> Var:
    begin, size = bounds or _in_parts(b, ints, 2)
    return slicing.slice_(b, x, begin, size)


@samediff_op("strided_slice", "stridedslice")
def strided_slice(b: Builder, x: Var, *bounds: Var, ints: list[int]) -> Var:
    begin, end, *strides = _in_parts(b, ints[5:], 3) if ints[5:] else bounds
    steps = strides[0] if strides else b.constant([1] * slicing.length_of(begin))
    names = ("begin_mask", "ellipsis_mask", "end_mask", "new_axis_mask", "shrink_axis_mask")
    return slicing.strided_slice(b, x, begin, end, steps, **dict(zip(names, ints, strict=False)))


def _in_parts(b: Builder, ints: list[int], count: int) -> tuple[Var, ...]:
    size = len(ints) // count
    return tuple(b.constant(ints[at * size : (at + 1) * size], "int64") for at in range(count))


@samediff_op("gather")
def gather(
    b: Builder, x: Var, indices: Var | None = None, axis: Var | None = None, *, ints: list[int]
) -> Var:
    if indices is None:
        indices = b.constant(ints[1] if len(ints) == 2 else ints[1:], "int64")
    return slicing.gather(b, x, indices, int_list(axis, ints or [0])[0])


@samediff_op("embedding_lookup")
def embedding_lookup(b: Builder, *inputs: Var) -> Var:
    require(len(inputs) == 2, "only its form with one table is supported")
    return slicing.gather(b, inputs[0], inputs[1])


@samediff_op("gather_nd")
def gather_nd(b: Builder, x: Var, indices: Var) -> Var:
    return b.GatherND(x, slicing.int64(indices))


@samediff_op("scatter_nd_update")
def scatter_nd_update(b: Builder, x: Var, indices: Var, updates: Var) -> Var:
    return b.ScatterND(x, slicing.int64(indices), updates)


@samediff_op("reverse", "reverse_v2")
def reverse(b: Builder, x: Var, axes: Var | None = None, *, ints: list[int]) -> Var:
    return slicing.reverse(b, x, _operand(b, axes, ints))


@samediff_op("tile")
def tile(b: Builder, x: Var, copies: Var | None = None, *, ints: list[int]) -> Var:
    return b.Tile(x, _operand(b, None if len(ints) == x.rank else copies, ints))


@samediff_op("broadcast_to")
def broadcast_to(b: Builder, x: Var, shape: Var) -> Var:
    return b.Expand(x, slicing.vector(b, shape))


@samediff_op("assign")
def assign(b: Builder, target: Var, value: Var) -> Var:
    """Give `value` in the shape and dtype of `target`. No variable changes."""
    return b.Expand(b.CastLike(value, target), b.Shape(target))


@samediff_op("pad")
def pad(
    b: Builder,
    x: Var,
    widths: Var,
    value: Var | None = None,
    *,
    ints: list[int],
    floats: list[float],
) -> Var:
    if ints[0] != _CONSTANT:
        return arrays.mirror_pad(b, x, widths, repeats_edge=ints[0] == _SYMMETRIC)
    fill = b.constant(with_defaults(floats, 0.0)[0]) if value is None else b.Squeeze(value)
    return arrays.pad(b, x, widths, b.CastLike(fill, x))


@samediff_op("mirror_pad")
def mirror_pad(b: Builder, x: Var, widths: Var, *, ints: list[int]) -> Var:
    return arrays.mirror_pad(b, x, b.Reshape(widths, [-1, 2]), repeats_edge=bool(ints[0]))


@samediff_op("shape_of", "shape")
def shape_of(b: Builder, x: Var, *, types: list[int]) -> Var:
    return b.Shape(x).astype(dtype_of(types[0]))


@samediff_op("size")
def size(b: Builder, x: Var, *, types: list[int]) -> Var:
    return b.Size(x).astype(dtype_of(types[0]))


@samediff_op("size_at")
def size_at(b: Builder, x: Var, *, ints: list[int]) -> Var:
    return b.Gather(b.Shape(x), ints[0])


@samediff_op("rank")
def rank(b: Builder, x: Var) -> Var:
    return b.Size(b.Shape(x)).astype("int32")


@samediff_op("zeroslike", "zeros_like", "zeros_as", "ones_as")
def filled_like(b: Builder, x: Var, *, node: SourceNode, types: list[int]) -> Var:
    return arrays.fill(b, b.Shape(x), b.constant(int(node.op == "ones_as"), dtype_of(types[0])))


@samediff_op("fill")
def fill(
    b: Builder,
    shape: Var,
    value: Var | None = None,
    *,
    ints: list[int],
    floats: list[float],
    types: list[int],
) -> Var:
    if value is None:
        value = b.constant((floats or ints)[0], dtype_of(types[0]))
    return arrays.fill(b, shape, value)


@samediff_op("range")
def range_of(
    b: Builder, *inputs: Var, ints: list[int], floats: list[float], types: list[int]
) -> Var:
    dtype = dtype_of(types[0])
    given = [b.Squeeze(x).astype(dtype) for x in inputs] or [
        b.constant(number, dtype) for number in ints or floats
    ]
    return b.Range(*([0, *given, 1] if len(given) == 1 else with_defaults(given, 0, 0, 1)))


@samediff_op("onehot")
def one_hot(
    b: Builder, ids: Var, *inputs: Var, ints: list[int], floats: list[float], types: list[int]
) -> Var:
    depth = b.constant(ints[1]) if ints[1:] else inputs[0]
    values = with_defaults(inputs[1:] or floats, 1.0, 0.0)
    on, off = (b.Identity(value).astype(dtype_of(types[0])) for value in values)
    axis = with_defaults(ints, -1)[0]
    return arrays.one_hot(b, ids, depth, on, off, axis if axis == -1 else axis % (rank_of(ids) + 1))
