"""Store weights in smaller formats. All arithmetic stays in float32.

float16 and int8 weights are decoded by Cast and Mul, which onnxruntime folds as it loads the
model. It would run a DequantizeLinear again in each run, and could not pack the weights ahead.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from graphrun.inference import Scope
from graphrun.ir import Graph, Tensor, pruned
from graphrun.ir.builder import Builder
from graphrun.ir.names import Names
from graphrun.quantizer.formats import FLOAT16, FLOAT32, INT8, Format
from graphrun.quantizer.nodes import NodeWriter, replace_nodes
from graphrun.quantizer.weights import Use, Weight
from graphrun.rewrite import Match


@dataclass(frozen=True)
class Stored:
    """A graph with its weights in `formats`. `constants` names each one that is not float32."""

    graph: Graph
    opset: int
    formats: Mapping[Weight, Format]
    constants: Mapping[Weight, str]


def stored(graph: Graph, opset: int, formats: Mapping[Weight, Format]) -> Stored:
    """Store each weight in its format. All weights are constants of the main graph."""
    narrow = {weight: form for weight, form in formats.items() if form != FLOAT32}
    writer = NodeWriter(Builder(Scope(), Names(graph.all_names())), opset)
    waiting, parts = {weight.name: weight for weight in narrow}, {}
    # A weight is decoded just before its first reader, so that a probe can start there.
    for node in graph.nodes:
        for weight in [waiting.pop(name) for name in node.reads if name in waiting]:
            parts[weight] = _store(writer, weight, narrow[weight])
        writer.builder.nodes.append(node)
    replaced = {weight.name for weight in narrow}
    constants = {name: x for name, x in graph.constants.items() if name not in replaced}
    direct = {
        use.node: (weight, use)
        for weight, form in narrow.items()
        for use in weight.uses
        if form.packed or (use.kind == "lookup" and use.axis == weight.axis == 0)
    }

    def read_directly(writer: NodeWriter, m: Match) -> None:
        weight, use = direct[m.root]
        _read_directly(writer, weight, use, narrow[weight], parts[weight])

    # Nothing reads a packed weight's parts yet. As outputs, they last until something does.
    outputs = (*graph.outputs, *(name for names in parts.values() for name in names))
    decoded = replace(
        graph, nodes=tuple(writer.builder.nodes), outputs=outputs, constants=constants
    )
    result = pruned(replace_nodes(decoded, opset, direct, read_directly), graph.outputs)
    return Stored(result, opset, formats, {weight: names[0] for weight, names in parts.items()})


def _store(writer: NodeWriter, weight: Weight, form: Format) -> tuple[str, ...]:
    """Add the weight's constants and, unless it is packed, the nodes that decode it.

    Gives the names of its quantized values, and of any scales and zero points.
    """
    name, stem = weight.name, f"{weight.name}/{form.name}"
    if form == FLOAT16:
        values = writer.constant(stem, weight.as_float16)
        writer.cast(values, np.float32, name)
        return (values,)
    quantized, shape = weight.quantized(form), np.moveaxis(weight.array, weight.axis, 0).shape
    if quantized.zero_points is None:

        def laid_out(rows: Tensor, sizes: tuple[int, ...]) -> Tensor:
            return np.moveaxis(rows.reshape(sizes), 0, weight.axis)

        values = writer.constant(stem, laid_out(quantized.values, shape))
        by_row = laid_out(quantized.scales, (-1, *[1] * (len(shape) - 1)))
        scales = writer.constant(f"{name}/scales", by_row)
        writer.add("Mul", writer.cast(values, np.float32), scales, to_value=name)
        return values, scales
    values = writer.constant(stem, quantized.values)
    scales = writer.cast(writer.constant(f"{name}/scales", quantized.scales), np.float32)
    zeros = writer.constant(f"{name}/zero_points", quantized.zero_points)
    if not form.packed:
        steps = writer.add("Sub", writer.cast(values, np.float32), writer.cast(zeros, np.float32))
        blocks = writer.add("Mul", steps, scales)
        sizes = writer.constant(f"{name}/shape", np.array(shape, np.int64))
        rows = writer.add("Reshape", blocks, sizes, to_value="" if weight.axis else name)
        if weight.axis:
            perm = (*range(1, weight.axis + 1), 0, *range(weight.axis + 1, len(shape)))
            writer.add("Transpose", rows, to_value=name, perm=perm)
    return values, scales, zeros


def _read_directly(
    writer: NodeWriter, weight: Weight, use: Use, form: Format, parts: tuple[str, ...]
) -> None:
    """A lookup decodes only the rows that it picks, and a product decodes block by block."""
    node, (values, *rest) = use.node, parts
    (output,), settings = node.outputs, {"bits": form.bits, "block_size": form.block}
    if use.kind == "product":
        inputs, op = (node.inputs[0], values, *rest), "com.microsoft.MatMulNBits"
        settings |= dict(zip("NK", weight.matrix.shape, strict=True))
        writer.with_bias(
            node, lambda y: writer.add(op, *inputs, to_value=y, name=node.name, **settings)
        )
    elif form.packed:
        table, op = writer.add("Flatten", values), "com.microsoft.GatherBlockQuantized"
        writer.add(op, table, node.inputs[1], *rest, to_value=output, name=node.name, **settings)
    else:
        picked = writer.add("Gather", values, node.inputs[1], name=node.name)
        floats = writer.cast(picked, np.float32, "" if form == INT8 else output)
        if form == INT8:
            writer.add("Mul", floats, writer.add("Gather", *rest, node.inputs[1]), to_value=output)
