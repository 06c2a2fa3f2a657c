"""Adapters from one version of an op to the one before."""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from graphrun.errors import require
from graphrun.ir import Node, SequenceType, TensorType
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import FLOATS, INTEGERS, NARROW_FLOATS, STRING, DType
from graphrun.ir.schemas import schema_of
from graphrun.ops.common import ints, normal_axes
from graphrun.ops.portable import pads_for_all_axes, rank_of, size_of
from graphrun.passes.opsets.adapters import (
    GRID_SAMPLE_MODES,
    REDUCTIONS,
    Adapters,
    attribute,
    constant_of,
    first_input,
    input_at,
)
from graphrun.passes.opsets.upgrades import same_saturation
from graphrun.rewrite import changed

DOWNGRADES = Adapters()
at = DOWNGRADES.at

at(v24="Cast CastLike")(same_saturation)

# The attribute that gained values at a version of an op, and those values.
_NEW_MODES = {
    ("Pad", 19): ("mode", {"wrap"}),
    ("Resize", 19): ("coordinate_transformation_mode", {"half_pixel_symmetric"}),
    ("ScatterElements", 18): ("reduction", {"max", "min"}),
    ("ScatterElements", 29): ("reduction", {"mean"}),
    ("ScatterND", 18): ("reduction", {"max", "min"}),
    ("ScatterND", 29): ("reduction", {"mean"}),
}


@at(v18="ScatterElements ScatterND", v19="Pad Resize", v29="ScatterElements")
def _without_new_modes(b: Builder, node: Node) -> Node:
    name, new = _NEW_MODES[node.op, schema_of(node.domain, node.op, node.opset).since_version]
    require(attribute(node, name) not in new, f"its {name} {attribute(node, name)!r} is newer")
    return node


@at(v29="HammingWindow")
def _fixed_coefficients(b: Builder, node: Node) -> Node:
    coefficients = np.float32([attribute(node, "alpha"), attribute(node, "beta")])  # type: ignore[arg-type]
    is_old = np.array_equal(coefficients, np.array([25 / 46, 21 / 46], np.float32))
    require(is_old, "its coefficients are fixed there")
    return changed(node, alpha=None, beta=None)


@at(v29="Gemm")
def _matrices_only(b: Builder, node: Node) -> Node:
    require(rank_of(first_input(b, node)) == 2, "its input A must be a matrix there")
    return node


@at(v29="GatherND")
def _int64_indices(b: Builder, node: Node) -> Node:
    data, indices, *rest = map(b.var, node.inputs)
    return changed(node, data, indices.astype(np.int64), *rest)


@at(v29="ScatterND")
def _older_scatter(b: Builder, node: Node) -> Node | Var | Sequence[Var]:
    _without_new_modes(b, node)
    return _int64_indices(b, node)


@at(v28="Mod")
def _floored_remainder(b: Builder, node: Node) -> Node | Var:
    x, y = map(b.var, node.inputs)
    if x.dtype not in FLOATS or attribute(node, "fmod"):
        return node
    truncated = b.Mod(x, y, fmod=1)
    is_opposite = ((truncated < 0) & (y > 0)) | ((truncated > 0) & (y < 0))
    return b.Where(is_opposite, truncated + y, truncated)


@at(v23="QuantizeLinear")
def _division_in_float32(b: Builder, node: Node) -> Node:
    precision = attribute(node, "precision")
    is_narrow = not precision and b.var(node.inputs[1]).dtype in NARROW_FLOATS
    require(precision in (0, TensorProto.FLOAT) and not is_narrow, "it divides in float32 there")
    return changed(node, precision=None)


@at(v21="QuantizeLinear")
def _dtype_by_zero_point(b: Builder, node: Node) -> Node:
    return changed(node, output_dtype=None) if any(node.inputs[2:]) else node


@at(v20="GridSample")
def _two_spatial_axes(b: Builder, node: Node) -> Node:
    require(rank_of(first_input(b, node)) == 4, "it takes only images there")
    old_names = {new: old for old, new in GRID_SAMPLE_MODES.items()}
    return changed(node, mode=old_names.get(attribute(node, "mode"), attribute(node, "mode")))


@at(v20="DFT")
def _axis_as_attribute(b: Builder, node: Node) -> Node:
    x, length, given = first_input(b, node), input_at(b, node, 1), input_at(b, node, 2)
    axis = -2 if given is None else constant_of(given, "axis").item()
    return changed(node, x, length, axis=axis % x.rank if x.rank else axis)


@at(v19="AveragePool", v18="LpPool")
def _without_idle_dilations(b: Builder, node: Node) -> Node:
    return (
        changed(node, dilations=None) if set(node.attributes.get("dilations", ())) <= {1} else node
    )


@at(v13="ReduceSum", v18=REDUCTIONS)
def _reduced_axes_as_attribute(b: Builder, node: Node) -> Node | Var:
    x, given = first_input(b, node), input_at(b, node, 1)
    axes = () if given is None or given.shape == (0,) else tuple(ints(constant_of(given, "axes")))
    if axes or not attribute(node, "noop_with_empty_axes"):
        return changed(node, x, axes=axes or None, noop_with_empty_axes=None)
    # Each element is reduced alone, which still squares it, for instance.
    return b.emit(node.op, b.Unsqueeze(x, [0]), [0], keepdims=0)


@at(v18="Pad")
def _pad_without_axes(b: Builder, node: Node) -> Node:
    x, pads, value, axes = first_input(b, node), *(input_at(b, node, n) for n in (1, 2, 3))
    if axes is None:
        return node
    spread = pads_for_all_axes(b, pads, ints(constant_of(axes, "axes")), rank_of(x))
    return changed(node, x, spread, value)


@at(v18="Resize")
def _sizes_for_all_axes(b: Builder, node: Node) -> Node:
    if "axes" not in node.attributes:
        return node
    x, roi, scales, sizes = first_input(b, node), *(input_at(b, node, n) for n in (1, 2, 3))
    rank = rank_of(x)
    axes = list(normal_axes(node.attributes["axes"], rank))
    if attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        roi = b.ScatterElements([0] * rank + [1] * rank, axes + [a + rank for a in axes], roi)
    if sizes is not None:
        return changed(node, x, roi, None, b.ScatterElements(b.Shape(x), axes, sizes), axes=None)
    return changed(node, x, roi, b.ScatterElements([1] * rank, axes, scales), axes=None)


@at(v18="Split")
def _stated_lengths(b: Builder, node: Node) -> Node:
    if any(node.inputs[1:]):
        return changed(node, num_outputs=None)
    x, count = first_input(b, node), len(node.outputs)
    size = size_of(b, x, attribute(node, "axis"))
    if size.constant is not None and size.constant % count == 0:
        return changed(node, num_outputs=None)
    most = (size + (count - 1)) / count
    lengths = b.Identity([most] * (count - 1) + [size - most * (count - 1)])
    return changed(node, x, lengths, num_outputs=None)


@at(v18="OptionalHasElement OptionalGetElement")
def _of_a_plain_value(b: Builder, node: Node) -> Node | Var:
    x = input_at(b, node, 0)
    if x is not None and not isinstance(x.type, TensorType | SequenceType):
        return node
    return b.Identity(x) if node.op == "OptionalGetElement" else b.constant(x is not None)


@at(v16="RoiAlign")
def _unshifted_coordinates(b: Builder, node: Node) -> Node:
    mode = attribute(node, "coordinate_transformation_mode")
    require(mode == "output_half_pixel", f"its mode {mode!r} is newer")
    return changed(node, coordinate_transformation_mode=None)


@at(v15="Shape")
def _sliced_shape(b: Builder, node: Node) -> Node | Var:
    start, end = attribute(node, "start"), node.attributes.get("end")
    if not start and end is None:
        return node
    last = np.iinfo(np.int32).max if end is None else end
    return b.Slice(b.Shape(first_input(b, node)), [start], [last])


@at(v14="Reshape")
def _zero_copies_a_size(b: Builder, node: Node) -> Node:
    x, shape = map(b.var, node.inputs)
    if attribute(node, "allowzero") and (shape.constant is None or not shape.constant.all()):
        # Give x a size of 0 wherever the target has one, so that copying it changes nothing.
        leading = b.Slice((abs(shape) > 0).astype(np.int64), [0], [-1])
        x = b.Expand(b.Reshape(x, [-1]), [leading, 1])
    return changed(node, x, shape, allowzero=None)


@at(v14="BatchNormalization")
def _inference_only(b: Builder, node: Node) -> Node:
    require(not attribute(node, "training_mode"), "training has other outputs there")
    return node


@at(v13="Squeeze Unsqueeze Split")
def _input_as_attribute(b: Builder, node: Node) -> Node:
    name, given = "split" if node.op == "Split" else "axes", input_at(b, node, 1)
    if given is None:
        return node
    values = tuple(ints(constant_of(given, name)))
    require(values, f"its {name} cannot be empty there")
    return changed(node, first_input(b, node), **{name: values})


@at(v13="Softmax LogSoftmax Hardmax")
def _along_the_last_axis(b: Builder, node: Node) -> Node | Var:
    x, axis = first_input(b, node), attribute(node, "axis")
    if axis == -1 or axis + 1 == x.rank:
        return changed(node, axis=axis)
    swap = list(range(rank_of(x)))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    return b.Transpose(b.emit(node.op, b.Transpose(x, perm=swap), axis=-1), perm=swap)


@at(v13="Resize")
def _with_empty_inputs(b: Builder, node: Node) -> Node:
    x, roi, scales, sizes = (input_at(b, node, place) for place in range(4))
    filled = (b.constant([], np.float32) if given is None else given for given in (roi, scales))
    return changed(node, x, *filled, sizes)


@at(v12="Dropout")
def _never_training(b: Builder, node: Node) -> Node:
    training = input_at(b, node, 2)
    require(training is None or not constant_of(training, "mode"), "it cannot train there")
    return changed(node, first_input(b, node), seed=None)


@at(v12="Clip Max Min")
def _integers_by_comparing(b: Builder, node: Node) -> Node | Var:
    x, *others = (input_at(b, node, place) for place in range(len(node.inputs)))
    if x is None or x.dtype not in INTEGERS:
        return node
    for place, other in enumerate(others):
        if other is not None:
            takes_larger = node.op == "Max" or (node.op == "Clip" and place == 0)
            x = b.Where(x < other if takes_larger else x > other, other, x)
    return x


@at(v12="Constant")
def _value_as_tensor(b: Builder, node: Node) -> Node | Var:
    dtypes: dict[str, DType] = {
        "float": np.dtype(np.float32),
        "int": np.dtype(np.int64),
        "string": STRING,
    }
    for name, value in node.attributes.items():
        if name.startswith("value_"):
            return b.constant(value, dtypes[name.removeprefix("value_").removesuffix("s")])
    return node
