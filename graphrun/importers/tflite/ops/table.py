"""The table of TFLite's ops, and what several families share.

A function's keywords are the op's options, by the schema's names. `sources` and `results` are its
input and output tensors as the file declares them.
"""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

from flatbuffers import flexbuffers
from tflite import ActivationFunctionType as Activation

from graphrun.errors import GraphrunError, require
from graphrun.importers.complex_values import Complex, on_parts
from graphrun.importers.source import SourceNode
from graphrun.importers.table import OpTable
from graphrun.importers.tflite.tensors import TfliteTensor
from graphrun.ir.builder import Builder, Var

DeclaredTensors: TypeAlias = Sequence[TfliteTensor]

# On complex values, these work on each part alone.
_LINEAR = {
    *("ADD", "BROADCAST_TO", "CONCATENATION", "EXPAND_DIMS", "FILL", "GATHER", "GATHER_ND", "NEG"),
    *(
        "MIRROR_PAD",
        "PACK",
        "PAD",
        "RESHAPE",
        "REVERSE_V2",
        "SELECT",
        "SELECT_V2",
        "SLICE",
        "SPLIT",
    ),
    *("SPLIT_V", "SQUEEZE", "STRIDED_SLICE", "SUB", "SUM", "TILE", "TRANSPOSE", "UNPACK"),
    "ZEROS_LIKE",
}
_TAKES_COMPLEX = re.compile("CAST$|COMPLEX_ABS|IMAG|REAL|Flex")


class _TfliteOpTable(OpTable):
    """Extends the functions, which are written for real tensors, to complex ones."""

    def call(self, b: Builder, node: SourceNode, inputs: Sequence[Any]) -> Any:
        convert = partial(super().call, b, node)
        inputs = [Complex.constant(b, x.constant) if _is_complex_constant(x) else x for x in inputs]
        if not any(isinstance(x, Complex) for x in inputs) or _TAKES_COMPLEX.match(node.op):
            return convert(inputs)
        if node.op in ("RANK", "SHAPE"):
            return convert([inputs[0].real])
        if node.op == "MUL":
            require([type(x) for x in inputs] == [Complex] * 2, "both factors must be complex.")
            return inputs[0] * inputs[1]
        require(node.op in _LINEAR, "it is supported only for real numbers.")
        return on_parts(convert, inputs)


def _is_complex_constant(x: Any) -> bool:
    return isinstance(x, Var) and x.constant is not None and x.constant.dtype.kind == "c"


tflite_op = _TfliteOpTable("TFLite")


class CustomOptions:
    """A custom op's options, where they are a FlexBuffer map."""

    def __init__(self, data: bytes) -> None:
        self._map = flexbuffers.GetRoot(data).AsMap

    def number(self, name: str, default: float | None = None) -> float:
        try:
            return self._map[name].AsFloat
        except KeyError:
            if default is None:
                raise GraphrunError(f"it lacks the option {name!r}.") from None
            return default

    def integers(self, name: str) -> list[int]:
        try:
            return [int(item) for item in self._map[name].Value]
        except (KeyError, TypeError):
            raise GraphrunError(f"it lacks the list of integers {name!r}.") from None


def activated(b: Builder, x: Var, activation: int) -> Var:
    """Apply a fused activation, given by the schema's number."""
    match activation:
        case Activation.NONE:
            return x
        case Activation.RELU:
            return b.Relu(x)
        case Activation.RELU_N1_TO_1:
            return b.Clip(x, -1, 1)
        case Activation.RELU6:
            return b.Clip(x, 0, 6)
        case Activation.TANH:
            return b.Tanh(x)
    raise GraphrunError(f"its fused activation, number {activation}, is not supported.")
