"""Store weights in smaller formats. All arithmetic stays in float32.

float16 and int8 weights are decoded by Cast and Mul, which onnxruntime folds as it loads the
model. It would run a DequantizeLinear again in each run, and could not pack the weights ahead.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from graphrun.ir import Graph, Node
from graphrun.quantizer.codes import FLOAT16, FLOAT32, INT8, Format
from graphrun.quantizer.rewriting import Rewriter
from graphrun.quantizer.weights import Use, Weight


@dataclass(frozen=True)
class Stored:
    """`codes` names the constant that holds each weight that is no longer float32."""

    graph: Graph
    opset: int
    formats: Mapping[Weight, Format]
    codes: Mapping[Weight, str]


def stored(graph: Graph, opset: int, formats: Mapping[Weight, Format]) -> Stored:
    rewriter = _Storer(graph, opset, formats)
    result = rewriter.result()
    return Stored(result, opset, formats, {w: parts[0] for w, parts in rewriter.parts.items()})


class _Storer(Rewriter):
    def __init__(self, graph: Graph, opset: int, formats: Mapping[Weight, Format]) -> None:
        super().__init__(graph, opset)
        self._formats = {weight: form for weight, form in formats.items() if form != FLOAT32}
        self._waiting = {weight.name: weight for weight in self._formats}
        self._direct = {
            use.node: (weight, use)
            for weight, form in self._formats.items()
            for use in weight.uses
            if form.block or (use.kind == "lookup" and use.axis == weight.axis == 0)
        }
        # The codes, and then any scales and zero points.
        self.parts: dict[Weight, tuple[str, ...]] = {}

    def rewrite(self, node: Node) -> None:
        for name in node.reads:
            if weight := self._waiting.pop(name, None):
                del self.constants[name]
                self.parts[weight] = self._store(weight, self._formats[weight])
        if node in self._direct:
            self._read_directly(*self._direct[node])
        else:
            self.keep(node)

    def _store(self, weight: Weight, form: Format) -> tuple[str, ...]:
        name, stem = weight.name, f"{weight.name}/{form.name}"
        if form == FLOAT16:
            half = self.constant(stem, weight.half)
            self.cast(half, np.float32, name)
            return (half,)
        coded = weight.codes(form)
        if coded.zero_points is None:
            shape = np.moveaxis(weight.array, weight.axis, 0).shape
            arrays = coded.codes.reshape(shape), coded.scales.reshape(-1, *[1] * (len(shape) - 1))
            codes, scales = (np.moveaxis(x, 0, weight.axis) for x in arrays)
            parts = self.constant(stem, codes), self.constant(f"{name}/scales", scales)
            self.add("Mul", self.cast(parts[0], np.float32), parts[1], to_value=name)
            return parts
        return (
            self.constant(stem, coded.codes),
            self.cast(self.constant(f"{name}/scales", coded.scales), np.float32),
            self.constant(f"{name}/zero_points", coded.zero_points),
        )

    def _read_directly(self, weight: Weight, use: Use) -> None:
        """A lookup decodes only the rows that it picks, and a product decodes block by block."""
        node, form = use.node, self._formats[weight]
        codes, *rest = self.parts[weight]
        (output,), settings = node.outputs, {"bits": form.bits, "block_size": form.block}
        rows, columns = weight.matrix.shape
        if use.kind == "product":
            inputs, op = (node.inputs[0], codes, *rest), "com.microsoft.MatMulNBits"
            settings |= {"K": columns, "N": rows}
            self.with_bias(
                node, lambda y: self.add(op, *inputs, to_value=y, name=node.name, **settings)
            )
        elif form.block:
            table = self.add("Flatten", codes)
            op = "com.microsoft.GatherBlockQuantized"
            self.add(op, table, node.inputs[1], *rest, to_value=output, name=node.name, **settings)
        elif form == INT8:
            picked = self.cast(
                self.add("Gather", codes, node.inputs[1], name=node.name), np.float32
            )
            self.add("Mul", picked, self.add("Gather", *rest, node.inputs[1]), to_value=output)
        else:
            self.cast(self.add("Gather", codes, node.inputs[1], name=node.name), np.float32, output)
