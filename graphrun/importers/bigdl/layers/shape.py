"""Layers that reshape, cut, pad, repeat or reduce a tensor."""

import math

from graphrun.errors import require
from graphrun.importers.bigdl.network import Network, axis_of, element_count, layer
from graphrun.importers.converter import rank_of, sizes
from graphrun.importers.source import SourceNode
from graphrun.ir.builder import Var

END = 2**63 - 1
_NO_BATCH, _BATCH = 1, 2


@layer("Reshape")
def reshape(b: Network, x: Var, *, size: list[int], batchMode: int) -> Var:
    """Reshape. Unless told, the first axis is a batch if elements are left over, or it is 1."""
    is_sample = element_count(x.shape) == math.prod(size) and (x.shape or ())[:1] != (1,)
    has_batch = batchMode == _BATCH or (batchMode != _NO_BATCH and not is_sample)
    return b.Reshape(x, [0, *size] if has_batch else size)


@layer("View")
def view(b: Network, x: Var, *, node: SourceNode) -> Var:
    """Reshape, making a batch of the elements left over. A free batch stays even if it is 1."""
    size = node.attributes["sizes"]
    if -1 in size or element_count(x.shape) == math.prod(size):
        return b.Reshape(x, size)
    keeps_batch = element_count((x.shape or ())[1:]) == math.prod(size)
    return b.Reshape(x, [0 if keeps_batch else -1, *size])


@layer("InferReshape")
def infer_reshape(b: Network, x: Var, *, size: list[int], batchMode: bool) -> Var:
    shape = sizes(b, x)
    copied = [wanted or shape[at] for at, wanted in enumerate(size)]
    return b.Reshape(x, [0, *copied] if batchMode else copied)


@layer("Squeeze")
def squeeze(b: Network, x: Var, *, dims: list[int] | None, batchMode: bool) -> Var:
    """Remove axes of size 1. Each of `dims` is counted once those before it are gone."""
    ones = [at for at, size in enumerate(x.shape or ()) if size == 1 and at >= batchMode]
    if not dims:
        return b.Squeeze(x, ones) if ones else x
    for dimension in dims:
        axis = axis_of(x, dimension + batchMode)
        size = (x.shape or ())[axis]
        require(isinstance(size, int) or not axis, "the size to squeeze must be fixed by --shape")
        x = b.Squeeze(x, [axis]) if size == 1 and rank_of(x) > 1 else x
    return x


@layer("Unsqueeze")
def unsqueeze(b: Network, x: Var, *, pos: list[int] | int, numInputDims: int) -> Var:
    rank = rank_of(x)
    batch_axes = rank - numInputDims if numInputDims >= 0 else 0
    places = [at if at > 0 else rank + at + 1 for at in ([pos] if isinstance(pos, int) else pos)]
    # Each place is before that axis of the input.
    return b.Unsqueeze(x, [at - 1 + batch_axes + i for i, at in enumerate(sorted(places))])


@layer("Transpose")
def transpose(b: Network, x: Var, *, node: SourceNode, size: int) -> Var:
    order = list(range(rank_of(x)))
    for at in range(size):
        first, second = (axis_of(x, dim) for dim in node.attributes[f"permutation_{at}"])
        order[first], order[second] = order[second], order[first]
    return b.Transpose(x, perm=order)


@layer("Select")
def select(b: Network, x: Var, *, dimension: int, index: int) -> Var:
    require(index, "its index is 0, but counts from 1")
    return b.Gather(x, index - (index > 0), axis=axis_of(x, dimension))


@layer("Narrow")
def narrow(b: Network, x: Var, *, dimension: int, offset: int, length: int) -> Var:
    axis = axis_of(x, dimension)
    end = offset - 1 + length if length >= 0 else length + 1 or END
    size = (x.shape or ())[axis]
    require(not isinstance(size, int) or length < 0 or end <= size, "it reaches beyond its input")
    return b.Slice(x, [offset - 1], [end], [axis])


@layer("Reverse")
def reverse(b: Network, x: Var, *, dim: int) -> Var:
    return b.Slice(x, [-1], [-END], [axis_of(x, dim)], [-1])


@layer("Cropping2D", "Cropping3D")
def crop(b: Network, x: Var, *, node: SourceNode, dataFormat: str) -> Var:
    names = ("heightCrop", "widthCrop", "dim1Crop", "dim2Crop", "dim3Crop")
    crops = [node.attributes[name] for name in names if name in node.attributes]
    first = 1 if dataFormat in ("NHWC", "channel_last") else 2
    starts, ends = [low for low, _ in crops], [-high or END for _, high in crops]
    return b.Slice(x, starts, ends, list(range(first, first + len(crops))))


@layer("SpatialZeroPadding")
def zero_padding(
    b: Network, x: Var, *, padLeft: int, padRight: int, padTop: int, padBottom: int
) -> Var:
    none = [0] * (rank_of(x) - 2)
    return b.Pad(x, [*none, padTop, padLeft, *none, padBottom, padRight])


@layer("Padding")
def padding(
    b: Network, x: Var, *, dim: int, pad: int, nInputDim: int, value: float, nIndex: int
) -> Var:
    """Insert `pad` values, `nIndex` places from the end or, if `pad` is negative, the start."""
    axis = axis_of(x, dim + (rank_of(x) != nInputDim))
    widths = [0] * (2 * rank_of(x))
    widths[axis + rank_of(x) * (pad > 0)] = abs(pad)
    if nIndex == 1:
        return b.Pad(x, widths, value)
    cut = 1 - nIndex if pad > 0 else nIndex - 1
    head, tail = b.Slice(x, [0], [cut], [axis]), b.Slice(x, [cut], [END], [axis])
    parts = (b.Pad(head, widths, value), tail) if pad > 0 else (head, b.Pad(tail, widths, value))
    return b.Concat(*parts, axis=axis)


@layer("Replicate")
def replicate(b: Network, x: Var, *, nFeatures: int, dim: int, nDim: int) -> Var:
    axis = dim - 1 + (rank_of(x) > nDim)
    return tile(b, b.Unsqueeze(x, [axis]), dim=axis + 1, copies=nFeatures)


@layer("Tile")
def tile(b: Network, x: Var, *, dim: int, copies: int) -> Var:
    return b.Tile(x, [copies if at == axis_of(x, dim) else 1 for at in range(rank_of(x))])


@layer("ExpandSize", "InternalExpand")
def expand(b: Network, x: Var, *, node: SourceNode) -> Var:
    wanted = node.attributes.get("targetSizes") or node.attributes["tgtSizes"]
    return b.Expand(x, [max(size, 1) for size in wanted])


@layer("Sum", "Mean")
def total(
    b: Network,
    x: Var,
    *,
    dimension: int,
    nInputDims: int,
    squeeze: bool = True,
    sizeAverage: bool = True,
) -> Var:
    # Unlike in other layers, a negative dimension too moves for a batch.
    axis = axis_of(x, axis_of(x, dimension) + 1, nInputDims)
    y = b.emit("ReduceMean" if sizeAverage else "ReduceSum", x, [axis], keepdims=not squeeze)
    return b.Squeeze(y) if squeeze and y.rank and element_count(y.shape) == 1 else y


@layer("Max", "Min", "InternalMax")
def extreme(
    b: Network, x: Var, *, node: SourceNode, dim: int, numInputDims: int, returnValue: bool = True
) -> Var:
    axis, keeps = axis_of(x, dim, numInputDims), rank_of(x) == 1
    if not returnValue:
        return (b.ArgMax(x, axis=axis, keepdims=keeps) + 1).astype(x.dtype)
    return b.emit("ReduceMin" if node.op == "Min" else "ReduceMax", x, [axis], keepdims=keeps)
