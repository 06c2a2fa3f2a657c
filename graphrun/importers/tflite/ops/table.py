"""The table of TFLite's ops, and what several families share.

A function's keywords are the op's options, by the schema's names. `sources` and `results` are its
input and output tensors as the file declares them.
"""

from collections.abc import Sequence
from typing import TypeAlias

from tflite import ActivationFunctionType as Activation

from graphrun.errors import GraphrunError
from graphrun.importers.table import OpTable
from graphrun.importers.tflite.tensors import StoredTensor
from graphrun.ir.builder import Builder, Var

Declared: TypeAlias = Sequence[StoredTensor]

tflite_op = OpTable("TFLite")


def activated(b: Builder, x: Var, activation: int) -> Var:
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
