"""Flex ops: those that the converter took over from TensorFlow, for want of a builtin."""

from dataclasses import replace
from typing import Any

from flatbuffers import flexbuffers

from graphrun.importers.source import SourceNode
from graphrun.importers.table import OpTable
from graphrun.importers.tensorflow.functions import flattened
from graphrun.importers.tensorflow.ops import TABLE as TENSORFLOW
from graphrun.importers.tensorflow.ops.lists import as_var
from graphrun.importers.tensorflow.schema import MESSAGES, parsed
from graphrun.ir.builder import Builder


def with_flex_ops(builtins: OpTable) -> OpTable:
    table = type(builtins)(builtins.system)
    table.functions = {f"Flex{op}": _flex for op in TENSORFLOW.functions} | builtins.functions
    return table


def _flex(b: Builder, *inputs: Any, node: SourceNode, custom_options: bytes) -> tuple[Any, ...]:
    """Its options are the op's name and its NodeDef, in a FlexBuffer."""
    node_def = parsed(
        "NodeDef", bytes(flexbuffers.GetRoot(custom_options).AsVector[1].AsStringBytes)
    )
    (original,) = flattened(MESSAGES["GraphDef"](node=[node_def]))
    node = replace(node, op=node.op.removeprefix("Flex"), attributes=original.attributes)
    result = TENSORFLOW.call(b, node, inputs)
    return tuple(as_var(b, x) for x in (result if isinstance(result, tuple) else [result]))
