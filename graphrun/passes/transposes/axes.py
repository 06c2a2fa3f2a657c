"""The ops that can work on their tensors' axes in any order, and how each is told the order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from graphrun.ir import Node, Tensor

Axes: TypeAlias = tuple[int, ...]
# A free size is None.
Shapes: TypeAlias = Mapping[str, tuple[int | None, ...]]
Constants: TypeAlias = Mapping[str, Tensor]

_BROADCASTING = {"Add", "And", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Div", "Equal"}
_BROADCASTING |= {"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Mean", "Min", "Mod"}
_BROADCASTING |= {"Mul", "Or", "Pow", "PRelu", "Sub", "Sum", "Where", "Xor"}
_UNARY = {"Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "BitwiseNot", "Cast", "Ceil"}
_UNARY |= {"CastLike", "Celu", "Clip", "Cos", "Cosh", "Elu", "Erf", "Exp", "Floor", "Gelu"}
_UNARY |= {"HardSigmoid", "HardSwish", "Identity", "IsInf", "IsNaN", "LeakyRelu", "Log", "Mish"}
_UNARY |= {"Neg", "Not", "Reciprocal", "Relu", "Round", "Selu", "Shrink", "Sigmoid", "Sign", "Sin"}
_UNARY |= {"Sinh", "Softplus", "Softsign", "Sqrt", "Swish", "Tan", "Tanh", "ThresholdedRelu"}
_REDUCING = {"L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"}
# Each op's default axis, and the opset from which it works along that axis alone.
_ALONG_AN_AXIS = {
    "Concat": (None, 4),
    "Split": (0, 2),
    "Softmax": (-1, 13),
    "LogSoftmax": (-1, 13),
    "LpNormalization": (-1, 1),
}
QUANTIZING = ("QuantizeLinear", "DequantizeLinear")


@dataclass(frozen=True)
class AxisUse:
    """How one node depends on the order of `rank` axes.

    `inputs` has, for the position of each input that has any of these axes, which ones. All the
    outputs have the axes `output`. The rest is keyed by an attribute's name or an input's position:
    `axes` are those that name axes, and `by_axis` those with numbers for each axis in turn.
    """

    rank: int
    inputs: Mapping[int, Axes]
    output: Axes
    axes: Mapping[str | int, Any] = field(default_factory=dict)
    by_axis: Mapping[str | int, Sequence[int]] = field(default_factory=dict)
    broadcasts: bool = False

    def settings(self, perm: Axes) -> dict[str | int, Tensor]:
        """The attributes and constant inputs of the node when its tensors are transposed."""
        places = np.argsort(perm)
        named = {key: np.asarray(places[np.array(x, np.int64)]) for key, x in self.axes.items()}
        rows = {key: np.reshape(x, (-1, self.rank)) for key, x in self.by_axis.items()}
        return named | {key: x[:, list(perm)].ravel() for key, x in rows.items()}


def axis_use(node: Node, shapes: Shapes, constants: Constants) -> AxisUse | None:
    make = _BY_OP.get(node.full_op)
    if make is None or not all(name in shapes for name in (*node.reads, *node.outputs)):
        return None
    try:
        use = make(node, shapes, constants)
    except (IndexError, KeyError):  # An operand is missing, or is not constant.
        return None
    if use is None or use.rank < 2:
        return None
    named = [axis for axes in use.axes.values() for axis in np.ravel(axes)]
    is_valid = all(-use.rank <= axis < use.rank for axis in named)
    is_valid &= all(len(numbers) % use.rank == 0 for numbers in use.by_axis.values())
    is_valid &= all(len(shapes[name]) == len(axes) for name, axes in ports(node, use))
    return use if is_valid else None


def ports(node: Node, use: AxisUse) -> list[tuple[str, Axes]]:
    """The node's tensors that have any of those axes, and which."""
    inputs = [(node.inputs[at], axes) for at, axes in use.inputs.items()]
    return inputs + [(name, use.output) for name in node.outputs]


def restricted(perm: Axes, axes: Axes) -> Axes:
    """What `perm` does to a tensor that has only some of its axes."""
    return tuple(axes.index(axis) for axis in perm if axis in axes)


def _on_first(node: Node, shapes: Shapes, dropped: Any = (), **settings: Any) -> AxisUse:
    every = tuple(range(len(shapes[node.inputs[0]])))
    kept = tuple(axis for axis in every if axis not in dropped and axis - len(every) not in dropped)
    return AxisUse(len(every), {0: every}, kept, **settings)


def _listed(node: Node, constants: Constants, name: str, at: int) -> tuple[str | int, list[int]]:
    """A list of numbers that older opsets have as an attribute, and newer ones as an input."""
    if name in node.attributes:
        return name, list(node.attributes[name])
    return at, constants[node.inputs[at]].ravel().tolist()


def _unary(node: Node, shapes: Shapes, _: Constants) -> AxisUse:
    return _on_first(node, shapes)


def _broadcasting(node: Node, shapes: Shapes, _: Constants) -> AxisUse | None:
    every = tuple(range(len(shapes[node.outputs[0]])))
    inputs = {
        at: every[len(every) - len(shapes[name]) :]
        for at, name in enumerate(node.inputs)
        if len(shapes[name]) == len(every) or any(size != 1 for size in shapes[name])
    }
    return AxisUse(len(every), inputs, every, broadcasts=True) if node.opset >= 7 else None


def _along_an_axis(node: Node, shapes: Shapes, _: Constants) -> AxisUse | None:
    default, since = _ALONG_AN_AXIS[node.op]
    axis, every = node.attributes.get("axis", default), tuple(range(len(shapes[node.inputs[0]])))
    inputs = dict.fromkeys(range(len(node.inputs) if node.op == "Concat" else 1), every)
    is_known = axis is not None and node.opset >= since
    return AxisUse(len(every), inputs, every, {"axis": axis}) if is_known else None


def _quantizing(node: Node, shapes: Shapes, _: Constants) -> AxisUse | None:
    if node.attributes.get("block_size"):
        return None
    by_channel = any(size != 1 for size in shapes[node.inputs[1]])
    axes = {"axis": node.attributes.get("axis", 1)} if by_channel else {}
    return _on_first(node, shapes, axes=axes)


def _reducing(node: Node, shapes: Shapes, constants: Constants) -> AxisUse | None:
    key, axes = _listed(node, constants, "axes", 1)
    keeps = node.op != "Squeeze" and node.attributes.get("keepdims", 1)
    return _on_first(node, shapes, () if keeps else axes, axes={key: axes}) if axes else None


def _arg_extreme(node: Node, shapes: Shapes, _: Constants) -> AxisUse:
    axis = node.attributes.get("axis", 0)
    dropped = () if node.attributes.get("keepdims", 1) else (axis,)
    return _on_first(node, shapes, dropped, axes={"axis": axis})


def _unsqueeze(node: Node, shapes: Shapes, constants: Constants) -> AxisUse:
    key, axes = _listed(node, constants, "axes", 1)
    every = tuple(range(len(shapes[node.outputs[0]])))
    kept = tuple(axis for axis in every if axis not in axes and axis - len(every) not in axes)
    return AxisUse(len(every), {0: kept}, every, {key: axes})


def _slice(node: Node, shapes: Shapes, constants: Constants) -> AxisUse:
    if "axes" in node.attributes or any(node.inputs[3:4]):
        key, axes = _listed(node, constants, "axes", 3)
    else:
        key, axes = 3, list(range(constants[node.inputs[1]].size))
    return _on_first(node, shapes, axes={key: axes})


def _pad(node: Node, shapes: Shapes, constants: Constants) -> AxisUse:
    if any(node.inputs[3:]):
        return _on_first(node, shapes, axes=dict([_listed(node, constants, "axes", 3)]))
    if node.opset >= 18 and node.inputs[1] not in constants:
        return _on_first(node, shapes, axes={3: range(len(shapes[node.inputs[0]]))})
    return _on_first(node, shapes, by_axis=dict([_listed(node, constants, "pads", 1)]))


def _tile(node: Node, shapes: Shapes, constants: Constants) -> AxisUse:
    return _on_first(node, shapes, by_axis=dict([_listed(node, constants, "repeats", 1)]))


def _gather(node: Node, shapes: Shapes, _: Constants) -> AxisUse | None:
    axis, index_rank = node.attributes.get("axis", 0), len(shapes[node.inputs[1]])
    dropped = () if index_rank else (axis,)
    return _on_first(node, shapes, dropped, axes={"axis": axis}) if index_rank < 2 else None


_BY_OP: dict[str, Callable[[Node, Shapes, Constants], AxisUse | None]] = {
    **dict.fromkeys(_UNARY, _unary),
    **dict.fromkeys(_BROADCASTING, _broadcasting),
    **dict.fromkeys(_ALONG_AN_AXIS, _along_an_axis),
    **dict.fromkeys(QUANTIZING, _quantizing),
    **dict.fromkeys(("Squeeze", *(f"Reduce{name}" for name in _REDUCING)), _reducing),
    **dict.fromkeys(("ArgMax", "ArgMin"), _arg_extreme),
    "Gather": _gather,
    "Pad": _pad,
    "Slice": _slice,
    "Tile": _tile,
    "Unsqueeze": _unsqueeze,
}
