"""Reshaping, joining, splitting and padding."""

from collections.abc import Sequence

from graphrun.errors import require
from graphrun.importers import arrays, dilations, slicing
from graphrun.importers.converter import fixed, rank_of, sizes
from graphrun.importers.layout import channels_first, channels_last
from graphrun.importers.slicing import axis_of, int64, vector
from graphrun.importers.source import SourceNode
from graphrun.importers.tensorflow.ops.table import tf_op
from graphrun.ir.builder import Builder, Var

tf_op("Reshape")(arrays.reshape)
tf_op("Pad", "PadV2")(arrays.pad)
tf_op("SpaceToBatchND")(dilations.space_to_batch)
tf_op("BatchToSpaceND")(dilations.batch_to_space)
tf_op("Slice")(slicing.slice_)
tf_op("StridedSlice")(slicing.strided_slice)
tf_op("ReverseV2")(slicing.reverse)


@tf_op("ExpandDims")
def expand_dims(b: Builder, x: Var, axis: Var) -> Var:
    return b.Unsqueeze(x, vector(b, axis))


@tf_op("Squeeze")
def squeeze(b: Builder, x: Var, *, squeeze_dims: Sequence[int] = ()) -> Var:
    return b.Squeeze(x, list(squeeze_dims) or None)


@tf_op("Transpose")
def transpose(b: Builder, x: Var, perm: Var) -> Var:
    axes = fixed(perm, "permutation").tolist()
    axes = [axis + len(axes) * (axis < 0) for axis in axes]
    return x if axes == list(range(len(axes))) else b.Transpose(x, perm=axes)


@tf_op("BroadcastTo")
def broadcast_to(b: Builder, x: Var, shape: Var) -> Var:
    return b.Expand(x, int64(shape))


@tf_op("Tile")
def tile(b: Builder, x: Var, multiples: Var) -> Var:
    is_once = multiples.constant is not None and (multiples.constant == 1).all()
    return x if is_once else b.Tile(x, int64(multiples))


@tf_op("ConcatV2")
def concat_v2(b: Builder, *inputs: Var) -> Var:
    return concat(b, inputs[-1], *inputs[:-1])


@tf_op("Concat")
def concat(b: Builder, axis: Var, *values: Var) -> Var:
    return b.Concat(*values, axis=axis_of(axis))


@tf_op("ParallelConcat")
def parallel_concat(b: Builder, *values: Var) -> Var:
    return b.Concat(*values, axis=0)


@tf_op("Pack")
def pack(b: Builder, *values: Var, axis: int = 0) -> Var:
    return arrays.pack(b, values, axis)


@tf_op("Unpack")
def unpack(b: Builder, x: Var, *, num: int, axis: int = 0) -> tuple[Var, ...]:
    return slicing.unpack(b, x, axis, num)


@tf_op("Split")
def split(b: Builder, axis: Var, x: Var, *, num_split: int) -> tuple[Var, ...]:
    return slicing.split(b, x, axis_of(axis), num_split)


@tf_op("SplitV")
def split_v(b: Builder, x: Var, lengths: Var, axis: Var) -> tuple[Var, ...]:
    return slicing.split_sizes(b, x, lengths, axis_of(axis))


@tf_op("MirrorPad")
def mirror_pad(b: Builder, x: Var, paddings: Var, *, mode: str) -> Var:
    return arrays.mirror_pad(b, x, paddings, repeats_edge=mode == "SYMMETRIC")


@tf_op("SpaceToDepth", "DepthToSpace")
def move_blocks(
    b: Builder, x: Var, *, block_size: int, data_format: str = "NHWC", node: SourceNode
) -> Var:
    if data_format == "NCHW":
        return b.emit(node.op, x, blocksize=block_size)
    require(data_format == "NHWC", f"the layout {data_format!r} is not supported.")
    return channels_last(b, b.emit(node.op, channels_first(b, x, 4), blocksize=block_size), 4)


@tf_op("Roll")
def roll(b: Builder, x: Var, shifts: Var, axes: Var) -> Var:
    for at, axis in enumerate(fixed(axes, "axes").ravel().tolist()):
        size = b.Max(sizes(b, x, [axis])[0], [1])
        cut = size - b.Gather(vector(b, shifts), [at]) % size
        x = b.Concat(b.Slice(x, cut, size, [axis]), b.Slice(x, [0], cut, [axis]), axis=axis)
    return x


@tf_op("ReverseSequence")
def reverse_sequence(b: Builder, x: Var, lengths: Var, *, seq_dim: int, batch_dim: int = 0) -> Var:
    """Reverse each sequence, with its two axes moved to the front, where ONNX needs them."""
    rank = rank_of(x)
    front = [batch_dim % rank, seq_dim % rank]
    perm = [*front, *(axis for axis in range(rank) if axis not in front)]
    y = b.ReverseSequence(b.Transpose(x, perm=perm), int64(lengths), batch_axis=0, time_axis=1)
    return b.Transpose(y, perm=[perm.index(axis) for axis in range(rank)])
