"""Which scale LiteRT's kernel for an op applies to each quantized tensor, if any.

That is not always the tensor's own: many kernels copy integers, whatever scales the file declares.
"""

import re
from dataclasses import replace

import numpy as np

from graphrun.importers.tflite.reader import Operator
from graphrun.importers.tflite.tensors import Quantization, TfliteTensor

# These never look at a scale.
_UNSCALED = {"CAST", "DENSIFY", "RANK", "SHAPE", "WHERE"}
# Nor do these, unless their result is a float.
_ON_INTEGERS = {
    *("BITWISE_XOR", "BROADCAST_TO", "EMBEDDING_LOOKUP", "EXPAND_DIMS", "FLOOR_DIV", "FLOOR_MOD"),
    *("GATHER", "GATHER_ND", "MATRIX_DIAG", "MATRIX_SET_DIAG", "NEG", "ONE_HOT", "PACK", "RESHAPE"),
    *("SCATTER_ND", "SLICE", "SPARSE_TO_DENSE", "SPLIT", "SPLIT_V", "SQUEEZE", "STRIDED_SLICE"),
    *("TILE", "TRANSPOSE", "UNIQUE", "UNPACK"),
}
# These read a scale in 8 bits only.
_ON_INT16 = {"CONCATENATION", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"}
# These take their inputs to have the scale and zero point of their result.
_IN_OUTPUT_SCALE = {
    *("AVERAGE_POOL_2D", "BATCH_TO_SPACE_ND", "DEPTH_TO_SPACE", "DYNAMIC_UPDATE_SLICE", "FILL"),
    *("MAX_POOL_2D", "MAXIMUM", "MINIMUM", "MIRROR_PAD", "PAD", "PADV2", "REDUCE_MAX"),
    *("REDUCE_MIN", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "REVERSE_SEQUENCE", "REVERSE_V2"),
    *("SELECT", "SELECT_V2", "SPACE_TO_BATCH_ND", "SPACE_TO_DEPTH", "TOPK_V2"),
}
# Only for these is a tensor of 32 or 64 bits quantized, as a bias. Others have indices there.
_WITH_BIAS = re.compile("CONV|FULLY_CONNECTED|LSTM|RNN|SVDF|MATMUL")
# The first converter stored their int8 weights as uint8, where the op itself is a float one.
_HYBRID = {"CONV_2D", "EMBEDDING_LOOKUP", "FULLY_CONNECTED"}


def applied_scales(operator: Operator) -> dict[TfliteTensor | None, Quantization]:
    """The quantization of each tensor that the op's function should see as real numbers."""
    op, widest = operator.op, 8 if _WITH_BIAS.search(operator.op) else 2
    declared: dict[TfliteTensor | None, Quantization] = {
        x: x.quantization
        for x in (*operator.inputs, *operator.outputs)
        if x and x.quantization and x.quantization.dtype.itemsize <= widest
    }
    if not declared or not operator.outputs or op in _UNSCALED:
        return {}
    result = operator.outputs[0]
    if result.dtype == np.float32:
        signed = np.dtype(np.int8)
        return {
            x: replace(kind, dtype=signed) if op in _HYBRID and kind.dtype == np.uint8 else kind
            for x, kind in declared.items()
        }
    if op in _ON_INTEGERS or (
        op in _ON_INT16 and all(x.dtype == np.int16 for x in declared.values())
    ):
        return {}
    if op == "CONCATENATION" and len(set(declared.values())) == 1:
        return {}
    if op in _IN_OUTPUT_SCALE:
        alike = [x for x in (*operator.inputs, result) if x and x.dtype == result.dtype]
        return dict.fromkeys(alike, declared[result]) if result in declared else {}
    return declared
