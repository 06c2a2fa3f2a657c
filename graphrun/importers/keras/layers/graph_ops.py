"""The ops of TensorFlow 2.0 to 2.3, which saved each as a node of a graph."""

from dataclasses import replace
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError, require
from graphrun.importers.keras.layers.table import as_tensor, cast_like, layer
from graphrun.ir.builder import Builder, Var


@layer("tf.TensorFlowOpLayer")
def graph_op(
    b: Builder, inputs: list[Var], *, node_def: Any, constants: Any = None, dtype: Any = None
) -> Any:
    """`constants` holds the operands that are not `inputs`, by their place."""
    from google.protobuf import json_format

    from graphrun.importers.tensorflow.functions import flattened
    from graphrun.importers.tensorflow.ops import TABLE
    from graphrun.importers.tensorflow.schema import MESSAGES

    try:
        graph = json_format.ParseDict({"node": [node_def]}, MESSAGES["GraphDef"](), True)
    except json_format.ParseError as error:
        raise GraphrunError("its 'node_def' is malformed.") from error
    (node,) = flattened(graph)
    require(node.op in TABLE.functions, f"TensorFlow's op {node.op!r} is not supported.")
    is_sound = isinstance(constants or {}, dict) and all(map(str.isdecimal, constants or {}))
    require(is_sound, "its 'constants' are malformed.")
    operands = list(inputs)
    for place in sorted(constants or {}, key=int):
        x = as_tensor(b, constants[place])
        # JSON has lost the dtypes. Numbers that are not indices have that of the inputs.
        is_real = x.dtype == np.float32 and inputs[0].dtype == np.float64
        operands.insert(int(place), cast_like(b, x, inputs[0]) if is_real else x)
    return TABLE.call(b, replace(node, inputs=()), operands)
