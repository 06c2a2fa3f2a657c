"""Models quantized as pairs of QuantizeLinear and DequantizeLinear round float ops.

A product of two dequantized operands is an exact integer product, times their scales.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from graphrun.compiler.fusion.patterns import Context, Match, Uses, fusion, provided
from graphrun.ir import Graph, Node, pruned

_DEQUANTIZE = "DequantizeLinear"
_PRODUCTS = ("Conv", "Gemm", "MatMul")


@fusion("IntegerProduct", [(op, (_DEQUANTIZE, "x"), (_DEQUANTIZE, "weights")) for op in _PRODUCTS])
def integer_product(match: Match, context: Context) -> dict[str, Any]:
    provided(len(match.nodes) == 3, "it multiplies a value by itself")
    provided(match.values["weights"] in context.constants, "its weights are not constant")
    return {}


def with_own_dequantizers(
    nodes: Sequence[Node], outputs: Sequence[str], context: Context
) -> Sequence[Node]:
    """Each reader gets its own copy of a shared DequantizeLinear, which it can then take in."""
    sources = {node.outputs[0]: node for node in nodes if node.full_op == _DEQUANTIZE}
    if not sources:
        return nodes
    readers, rewritten = Uses(nodes, outputs).readers, list[Node]()
    for node in nodes:
        name = node.inputs[0] if node.full_op in _PRODUCTS else ""
        if name in sources and len(readers[name]) > 1:
            own = context.names.fresh(name)
            rewritten.append(replace(sources[name], outputs=(own,), name=sources[name].label))
            node = replace(node, inputs=(own, *node.inputs[1:]))
        rewritten.append(node)
    return pruned(Graph(tuple(rewritten), (), tuple(outputs))).nodes
