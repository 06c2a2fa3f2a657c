"""Find the int8 products that onnxruntime gets wrong on x86 without VNNI, whatever CPU this is.

There it adds two products of a uint8 and an int8 in 16 bits.
"""

from collections.abc import Iterator

import numpy as np

from graphrun.errors import counted
from graphrun.ir import Graph, Node
from graphrun.validation.diagnose.optimizers import EXACT_PRODUCTS
from graphrun.validation.report.results import Note

# Two such weights, each times 255, still fit.
_SAFE_WEIGHT = 64
# onnxruntime fuses these into integer products if both operands are dequantized.
_FLOAT_PRODUCTS = ("Conv", "Gemm", "MatMul")
_PLACE_OF_WEIGHT = {
    **dict.fromkeys(_FLOAT_PRODUCTS, 1),
    **dict.fromkeys(("MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"), 1),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QGemm"), 3),
}


def saturation_notes(graph: Graph) -> Iterator[Note]:
    """A note on the products that can saturate, if there are any."""
    if nodes := [node.label for node in _saturating_products(graph)]:
        message = (
            f"On x86 CPUs without VNNI, {counted(len(nodes), 'int8 product')} can saturate in "
            "onnxruntime, which makes the errors far larger. To deploy there, set its session "
            f"config entry {EXACT_PRODUCTS.switch} to 1."
        )
        yield Note("precision", message, nodes)


def _saturating_products(graph: Graph) -> Iterator[Node]:
    producers = {name: node for node in graph.all_nodes() for name in node.outputs}
    constants = {name: x for part in graph.walk() for name, x in part.constants.items()}

    def made_by(name: str, *ops: str) -> bool:
        return name in producers and producers[name].op in ops

    for node in graph.all_nodes():
        if (place := _PLACE_OF_WEIGHT.get(node.op)) is None:
            continue
        name = node.inputs[place]
        if node.op in _FLOAT_PRODUCTS and not made_by(node.inputs[0], "DequantizeLinear"):
            continue
        while name not in constants and made_by(name, "DequantizeLinear", "Transpose"):
            name = producers[name].inputs[0]
        if _is_large_int8(constants.get(name)):
            yield node


def _is_large_int8(weight: object) -> bool:
    if not isinstance(weight, np.ndarray) or weight.dtype != np.int8:
        return False
    return bool(weight.max(initial=0) > _SAFE_WEIGHT or weight.min(initial=0) < -_SAFE_WEIGHT)
