"""Adapters from one version of an op to the next."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from graphrun.errors import GraphrunError, require
from graphrun.ir import Node
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import NARROW_FLOATS, dtype_of_code
from graphrun.ir.schemas import schema_of
from graphrun.ops.common import normal_axis
from graphrun.ops.portable import cast_like, fitting, rank_of, shapes_agree
from graphrun.passes.opsets.adapters import (
    GRID_SAMPLE_MODES,
    REDUCTIONS,
    Adapter,
    Adapters,
    attribute,
    first_input,
    input_at,
)
from graphrun.rewrite import changed

UPGRADES = Adapters()
at = UPGRADES.at

# For each op and version, the attributes that became its further inputs, in their order.
_BECAME_INPUTS = {
    ("Reshape", 5): ("shape",),
    ("Slice", 10): ("starts", "ends", "axes"),
    ("Split", 13): ("split",),
    ("Squeeze", 13): ("axes",),
    ("Unsqueeze", 13): ("axes",),
    ("ReduceSum", 13): ("axes",),
    **{(op, 18): ("axes",) for op in REDUCTIONS.split()},
}


def upgrades(node: Node, target: int) -> Iterator[tuple[int, Adapter | None]]:
    """Each opset at which the op changes on the way to `target`, and the adapter for that."""
    for version in range(node.opset + 1, target + 1):
        schema = schema_of(node.domain, node.op, version)
        if schema and schema.since_version == version:
            yield version, UPGRADES.get((node.full_op, version))


def _as_inputs(b: Builder, node: Node) -> Node:
    names = next(names for (op, _), names in _BECAME_INPUTS.items() if op == node.op)
    values = (node.attributes.get(name) for name in names)
    needed = node.op in ("Reshape", "Unsqueeze")
    inputs = (b.constant(value or (), np.int64) if value or needed else None for value in values)
    return changed(node, first_input(b, node), *inputs, **dict.fromkeys(names))


UPGRADES.update(dict.fromkeys(_BECAME_INPUTS, _as_inputs))


@at(v7="Add Sub Mul Div Pow And Or Xor Equal Greater Less")
def _broadcast_from_axis(b: Builder, node: Node) -> Node:
    x, y = map(b.var, node.inputs)
    if not attribute(node, "broadcast"):
        shapes_agree("its second input", y.shape, x.shape)
        return changed(node, axis=None, broadcast=None)
    if "axis" in node.attributes and (y.shape is None or set(y.shape) - {1}):
        y = _aligned(b, y, x, node.attributes["axis"])
    return changed(node, x, fitting("its second input", y, x), axis=None, broadcast=None)


def _aligned(b: Builder, y: Var, x: Var, axis: int) -> Var:
    """`y` with trailing axes of size 1, so that its first lines up with `axis` of `x`."""
    missing = rank_of(x) - normal_axis(axis, rank_of(x)) - rank_of(y)
    require(missing >= 0, f"its second input has too many axes to start at axis {axis}")
    return b.Unsqueeze(y, list(range(rank_of(y), rank_of(y) + missing))) if missing else y


@at(v7="PRelu")
def _slope_by_channel(b: Builder, node: Node) -> Node:
    x, slope = map(b.var, node.inputs)
    if rank_of(slope) != 1 or rank_of(x) < 3:
        return node
    assert x.shape and slope.shape
    known = isinstance(x.shape[1], int) and isinstance(slope.shape[0], int)
    by_channel = not known or x.shape[1] == slope.shape[0]
    return changed(node, x, _aligned(b, slope, x, 1)) if by_channel else node


@at(v7="Gemm")
def _broadcast_unasked(b: Builder, node: Node) -> Node:
    if not attribute(node, "broadcast"):
        shapes_agree("its C", b.var(node.inputs[2]).shape, b.var(node.outputs[0]).shape)
    return changed(node, broadcast=None)


@at(v7="BatchNormalization RNN GRU LSTM")
def _without_hints(b: Builder, node: Node) -> Node:
    return changed(node, is_test=None, output_sequence=None)


@at(v7="Dropout")
def _training_by_input(b: Builder, node: Node) -> Node | tuple[Var, Var]:
    if attribute(node, "is_test"):
        return changed(node, is_test=None)
    y, mask = b.Dropout(first_input(b, node), attribute(node, "ratio"), True, outputs=2)
    return y, cast_like(b, mask, y)


@at(v2="Split")
def _whole_lengths(b: Builder, node: Node) -> Node | tuple[Var, ...]:
    x, lengths, axis = first_input(b, node), input_at(b, node, 1), node.attributes.get("axis", 0)
    if lengths is None:
        return changed(node, axis=axis)
    return b.Split(x, lengths.astype(np.int64), axis=axis, outputs=len(node.outputs))


@at(v6="Clip")
def _open_bounds(b: Builder, node: Node) -> Node:
    return replace(node, attributes={"min": -np.inf, "max": np.inf, **node.attributes})


@at(v7="Upsample")
def _scales_for_all_axes(b: Builder, node: Node) -> Var:
    scales = 1.0, 1.0, float(attribute(node, "height_scale")), float(attribute(node, "width_scale"))
    mode = attribute(node, "mode").removeprefix("bi")
    return b.Upsample(first_input(b, node), scales=scales, mode=mode, opset=7)


@at(v4="Concat")
def _required_axis(b: Builder, node: Node) -> Node:
    return changed(node, axis=node.attributes.get("axis", 1))


@at(v6="Cast")
def _numbered_dtype(b: Builder, node: Node) -> Node:
    name = str(node.attributes["to"]).upper()
    require(name in TensorProto.DataType.keys(), f"{name!r} is no dtype")  # noqa: SIM118
    return changed(node, to=TensorProto.DataType.Value(name))


@at(v2="GlobalLpPool LpPool")
def _whole_power(b: Builder, node: Node) -> Node:
    power = attribute(node, "p")
    require(float(power).is_integer(), "its p must then be a whole number")
    return changed(node, p=int(power))


@at(v2="Pad")
def _renamed_pads(b: Builder, node: Node) -> Node:
    return changed(node, pads=node.attributes["paddings"], paddings=None)


@at(v11="Pad")
def _pads_as_inputs(b: Builder, node: Node) -> Var:
    pads, value = list(node.attributes["pads"]), attribute(node, "value") or None
    return b.Pad(first_input(b, node), pads, value, mode=attribute(node, "mode"), opset=11)


@at(v11="Clip")
def _bounds_as_inputs(b: Builder, node: Node) -> Var:
    return b.Clip(first_input(b, node), attribute(node, "min"), attribute(node, "max"), opset=11)


@at(v10="TopK")
def _count_as_input(b: Builder, node: Node) -> Node:
    return changed(node, first_input(b, node), b.constant([node.attributes["k"]]), k=None)


@at(v10="Dropout")
def _mask_as_bool(b: Builder, node: Node) -> Node | tuple[Var, Var]:
    if not any(node.outputs[1:]):
        return node
    y, mask = b.Dropout(first_input(b, node), outputs=2, opset=10)
    return y, cast_like(b, mask, y)


@at(v12="Dropout")
def _ratio_as_input(b: Builder, node: Node) -> Node:
    ratio = b.constant(attribute(node, "ratio"), np.float32)
    return changed(node, first_input(b, node), ratio, ratio=None)


@at(v9="Upsample")
def _scales_as_input(b: Builder, node: Node) -> Node:
    scales = b.constant(node.attributes["scales"], np.float32)
    return changed(node, first_input(b, node), scales, scales=None)


@at(v10="Upsample")
def _upsample_as_resize(b: Builder, node: Node) -> Var:
    scales = b.var(node.inputs[1]).constant
    require(scales is None or (scales >= 1).all(), "its scales must be at least 1")
    return _asymmetric_resize(b, node, "floor")


@at(v11="Resize")
def _resize_with_stated_rounding(b: Builder, node: Node) -> Var:
    """Make opset 10's rounding explicit: down on an axis that grows, up on one that shrinks."""
    x, scales = map(b.var, node.inputs)
    only_grows = scales.constant is not None and (scales.constant >= 1).all()
    if only_grows or attribute(node, "mode") != "nearest":
        return _asymmetric_resize(b, node, "floor")
    shrunk = _asymmetric_resize(b, changed(node, x, b.Min(scales, 1)), "ceil")
    return _asymmetric_resize(b, changed(node, shrunk, b.Max(scales, 1)), "floor")


def _asymmetric_resize(b: Builder, node: Node, rounding: str) -> Var:
    x, scales = map(b.var, node.inputs)
    how = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
    return b.Resize(x, None, scales, mode=attribute(node, "mode"), **how)


@at(v13="Resize")
def _without_empty_inputs(b: Builder, node: Node) -> Node:
    mode = attribute(node, "coordinate_transformation_mode")
    require(mode != "tf_half_pixel_for_nn", f"opset 13 dropped the mode {mode}")
    x, roi, scales, sizes = (input_at(b, node, place) for place in range(4))
    roi = roi if mode == "tf_crop_and_resize" else None
    by_sizes = sizes is not None and sizes.shape != (0,)
    return changed(node, x, roi, None, sizes) if by_sizes else changed(node, x, roi, scales)


@at(v11="Scatter")
def _scatter_as_elements(b: Builder, node: Node) -> Var:
    return b.ScatterElements(*map(b.var, node.inputs), **node.attributes)


@at(v11="OneHot")
def _negative_index_out_of_range(b: Builder, node: Node) -> Node:
    indices, *rest = map(b.var, node.inputs)
    indices = indices.astype(np.int64)
    return changed(node, b.Where(indices < 0, np.iinfo(np.int32).max, indices), *rest)


@at(v13="Softmax LogSoftmax Hardmax")
def _over_flattened_axes(b: Builder, node: Node) -> Node | Var:
    x, axis = first_input(b, node), attribute(node, "axis")
    if axis == -1 or axis + 1 == x.rank:
        return changed(node, axis=axis)
    if x.rank is not None:
        normal_axis(axis, x.rank)
    rows = b.emit(node.op, b.Flatten(x, axis=axis), axis=1)
    return b.Reshape(rows, b.Shape(x), allowzero=1)


@at(v14="BatchNormalization")
def _training_by_attribute(b: Builder, node: Node) -> Node:
    require(not any(node.outputs[3:]), "opset 14 dropped its saved statistics")
    return changed(node, training_mode=1) if any(node.outputs[1:]) else node


@at(v16="RoiAlign")
def _unshifted_coordinates(b: Builder, node: Node) -> Node:
    return changed(node, coordinate_transformation_mode="output_half_pixel")


@at(v18="Split")
def _counted_outputs(b: Builder, node: Node) -> Node:
    return node if any(node.inputs[1:]) else changed(node, num_outputs=len(node.outputs))


@at(v20="DFT")
def _axis_as_input(b: Builder, node: Node) -> Node:
    axis = b.constant(attribute(node, "axis"))
    return changed(node, first_input(b, node), input_at(b, node, 1), axis, axis=None)


@at(v20="GridSample")
def _renamed_modes(b: Builder, node: Node) -> Node:
    mode = attribute(node, "mode")
    return changed(node, mode=GRID_SAMPLE_MODES.get(mode, mode))


@at(v21="GroupNormalization")
def _parameters_by_channel(b: Builder, node: Node) -> Node:
    x, *by_group = map(b.var, node.inputs)
    groups = node.attributes["num_groups"]
    for name, parameter in zip(("its scale", "its bias"), by_group, strict=True):
        shapes_agree(name, parameter.shape, (groups,))
    group_size = b.Gather(b.Shape(x), 1) / groups
    spread = (b.Expand(b.Reshape(p, [groups, 1]), [1, group_size]) for p in by_group)
    return changed(node, x, *(b.Reshape(p, [-1]) for p in spread))


@at(v23="QuantizeLinear")
def _division_in_float32(b: Builder, node: Node) -> Node:
    is_narrow = b.var(node.inputs[1]).dtype in NARROW_FLOATS
    return changed(node, precision=TensorProto.FLOAT) if is_narrow else node


@at(v24="Cast CastLike")
def same_saturation(b: Builder, node: Node) -> Node:
    to = dtype_of_code(node.attributes["to"]) if node.op == "Cast" else b.var(node.inputs[1]).dtype
    differs = to is not None and to.name.endswith("fnuz") and attribute(node, "saturate")
    require(not differs, f"opset 24 changed what infinity becomes in {to}")
    return node


@at(v29="HammingWindow")
def _exact_coefficients(b: Builder, node: Node) -> Node:
    return changed(node, alpha=25 / 46, beta=21 / 46)


@at(v6="Tile")
def _repeats_by_axis(b: Builder, node: Node) -> Node:
    x, tiles, axis = map(b.var, node.inputs)
    place, count = (b.Reshape(each.astype(np.int64), [1]) for each in (axis, tiles))
    return changed(node, x, b.ScatterElements([1] * rank_of(x), place, count))


@at(v9="MeanVarianceNormalization")
def _stated_axes(b: Builder, node: Node) -> Var:
    x = first_input(b, node)
    axes = [0, 1, 2, 3] if node.attributes.get("across_channels") else [0, 2, 3]
    if node.attributes.get("normalize_variance", 1):
        return b.MeanVarianceNormalization(x, axes=axes)
    return x - b.ReduceMean(x, axes)


@at(v9="Scan")
def _batched_scan(b: Builder, node: Node) -> Node:
    raise GraphrunError("opset 9 dropped its batch axis")
