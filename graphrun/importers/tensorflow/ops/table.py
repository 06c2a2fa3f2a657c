"""The tables that the families fill."""

from collections.abc import Sequence
from typing import Any

from graphrun.errors import require
from graphrun.importers.complex_values import Complex
from graphrun.importers.source import SourceNode
from graphrun.importers.table import OpTable
from graphrun.ir.builder import Builder

# The numbers of the DataTypes that are some attribute's default.
DT_FLOAT, DT_INT32, DT_INT64 = 1, 3, 9
COMPLEX_TYPES = (8, 18)


class _TensorFlowOpTable(OpTable):
    """Hands a node that works on complex values to the function in `complex_op`."""

    def call(self, b: Builder, node: SourceNode, inputs: Sequence[Any]) -> Any:
        is_complex = node.attributes.get("element_dtype") in COMPLEX_TYPES
        if not is_complex and not any(isinstance(x, Complex) for x in inputs):
            return super().call(b, node, inputs)
        require(node.op in complex_op.functions, "it is supported only for real numbers.")
        return complex_op.call(b, node, inputs)


tf_op, complex_op = _TensorFlowOpTable("TensorFlow"), OpTable("TensorFlow")


def as_it_is(b: Builder, *inputs: Any, node: SourceNode) -> Any:
    """Call the op's function in `tf_op`, whatever its inputs are."""
    return OpTable.call(tf_op, b, node, inputs)
