"""Layers that exporters spell out as several nodes, recognised again."""

from typing import Any

import numpy as np
from onnx import TensorProto

from graphrun.compiler.fusion.patterns import (
    Context,
    Match,
    Pattern,
    fusion,
    leaves,
    provided,
    without_epilogue,
)
from graphrun.ir import Node
from graphrun.kernels.attention import Zeroed
from graphrun.ops.common import ints


def _divided_by_root_mean_square(x: Pattern) -> list[Pattern]:
    square: Pattern = [("Pow", x, "2"), ("Mul", x, x)]
    root = ("Sqrt", ("Add", ("ReduceMean", square), "epsilon"))
    return [("Div", x, root), ("Mul", x, [("Reciprocal", root), ("Div", "1", root)])]


_LAYER_NORM = _divided_by_root_mean_square(("Sub", "x", ("ReduceMean", "x")))
_RMS_NORM = _divided_by_root_mean_square("x")


@fusion("Normalization", [*_LAYER_NORM, *_RMS_NORM])
def normalization(match: Match, context: Context) -> dict[str, Any]:
    """LayerNorm and RMSNorm, up to their scale and bias, which join as an epilogue."""
    numbers = {key: context.constants.get(name) for key, name in match.values.items() if key != "x"}
    for key, number in numbers.items():
        is_one_number = isinstance(number, np.ndarray) and number.size == 1
        provided(is_one_number, f"{match.values[key]!r} is not one constant number")
        assert number is not None
        takes_integers = key == "2" and any(n.op == "Pow" and n.opset >= 12 for n in match.nodes)
        is_float = number.dtype == np.float32 or (takes_integers and number.dtype == np.int64)
        provided(is_float, f"{match.values[key]!r} is not float32")
        provided(key == "epsilon" or number.item() == int(key), f"{number.item()} is not {key}")
    return {
        "x": match.values["x"],
        "axes": [_kept_axes(node, context) for node in match.nodes if node.op == "ReduceMean"],
        "epsilon": np.asarray(numbers["epsilon"]).item(),
        "least_rank": max(np.ndim(number) for number in numbers.values()),  # type: ignore[arg-type]
    }


def _kept_axes(mean: Node, context: Context) -> list[int]:
    axes: Any = context.constants.get(mean.inputs[1]) if len(mean.inputs) > 1 else None
    is_known = isinstance(axes, np.ndarray) and axes.dtype == np.int64 and axes.size
    provided(is_known, "the axes of its mean are not constant")
    provided(context.bound[mean].attributes["keepdims"], "its mean drops an axis")
    return ints(axes)


@fusion("PaddedConv", ("Conv", ("Pad", "x")))
def padded_conv(match: Match, context: Context) -> dict[str, Any]:
    """A Pad of zeros before a Conv, which can pad for nothing."""
    pad, conv = (context.bound[node].attributes for node in match.nodes)
    provided(pad["mode"] == "constant", "it pads with no constant")
    provided(conv["auto_pad"] == "NOTSET", "the Conv has an auto_pad")
    provided(context.takes_epilogue(match.nodes[1]), "the Conv has no kernel")
    return {}


@fusion("Attention", ("MatMul+", ("Softmax+", ("MatMul+", "queries", "keys")), "values"))
def attention(match: Match, context: Context) -> dict[str, Any]:
    """It comes after the chains, which have made the scale and the mask an epilogue."""
    softmax, on_weights = without_epilogue(match.nodes[1])
    zeroed = _zeroed(softmax.outputs[0], leaves(on_weights) if on_weights else (), context)
    return {"axis": context.bound[softmax].attributes["axis"], "zeroed": zeroed}


def _zeroed(weights: str, chain: tuple[Node, ...], context: Context) -> Zeroed:
    """What the chain does to float32 weights, if it is nothing or only to turn NaN into 0, as
    PyTorch does for a row that is all masked."""
    same, flags, zeroed = {weights}, set[str](), set[str]()
    for node in chain:
        first, zero = node.inputs[0], context.constants.get(node.inputs[:2][-1])
        is_zero = isinstance(zero, np.ndarray) and zero.shape in ((), (1,)) and zero.dtype == "f4"
        if node.op == "Cast" and node.attributes["to"] == TensorProto.FLOAT and first in same:
            same.update(node.outputs)
        elif node.op == "IsNaN" and first in same:
            flags.update(node.outputs)
        elif node.op == "Where" and first in flags and is_zero and node.inputs[2] in same:
            provided(not zero, f"{node} puts another number than 0 for NaN")
            zeroed.update(node.outputs)
        else:
            provided(False, f"{node} changes the weights")
    output = chain[-1].outputs[0] if chain else weights
    provided(output in zeroed | same, "the weights are replaced")
    return Zeroed.ALL_NAN_ROWS if output in zeroed else Zeroed.NOTHING
