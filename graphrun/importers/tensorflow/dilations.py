"""TensorFlow writes a dilated convolution as SpaceToBatchND, a plain one, and BatchToSpaceND."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from graphrun.importers.source import SourceNode
from graphrun.importers.tensorflow.dataflow import AFTER, Dataflow
from graphrun.ir.names import Names

_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")


def with_dilations(nodes: list[SourceNode], names: Names) -> list[SourceNode]:
    """`nodes`, in which each such BatchToSpaceND gives way to one dilated convolution."""
    flow = Dataflow(nodes)
    return [
        made
        for node in nodes
        for made in (node.op == "BatchToSpaceND" and _dilated(flow, node, names)) or [node]
    ]


def _dilated(flow: Dataflow, last: SourceNode, names: Names) -> list[SourceNode] | None:
    chain = [last]
    while len(chain) < 5 and chain[0].op != "SpaceToBatchND" and chain[0].inputs:
        chain.insert(0, flow.producer(chain[0].inputs[0]) or last)
    first, *middle, _ = chain
    if first.op != "SpaceToBatchND" or (dilations := _dilations(flow, first, middle, last)) is None:
        return None
    nodes: list[SourceNode] = []

    def add(like: SourceNode, *inputs: str) -> str:
        nodes.append(replace(like, name=names.fresh(f"{like.name}/dilated"), inputs=inputs))
        return f"{nodes[-1].name}:0"

    # What the crops would cut off is not padded in the first place.
    pads = add(replace(first, op="Sub"), first.inputs[2], last.inputs[2])
    edges = {**first.attributes, "value": lambda: np.array([[1, 1], [0, 0]])}
    pads = add(replace(first, op="Pad"), pads, add(replace(first, op="Const", attributes=edges)))
    value = add(replace(first, op="Pad"), first.inputs[0], pads)
    for node in middle:
        attributes = {**node.attributes, "dilations": dilations}
        value = add(replace(node, attributes=attributes), value, *node.inputs[1:])
    # The old nodes stay, for `--output`. Being waited for, they are no outputs by default.
    after = {AFTER: [*last.attributes[AFTER], middle[-1].name]}
    return [*nodes, replace(last, op="Identity", inputs=[value], attributes=after)]


def _dilations(
    flow: Dataflow, first: SourceNode, middle: Sequence[SourceNode], last: SourceNode
) -> list[int] | None:
    """Those that do the same, if the nodes between are a plain convolution, channels last."""
    block, other = flow.constant(first.inputs[1]), flow.constant(last.inputs[1])
    if block is None or other is None or not np.array_equal(block, other):
        return None
    steps = block.tolist()
    if [node.op for node in middle] == ["ExpandDims", "Conv2D", "Squeeze"]:  # In one dimension.
        added, removed = (
            flow.constant(middle[0].inputs[1]),
            middle[2].attributes.get("squeeze_dims"),
        )
        if added not in (1, -3) or removed not in ([1], [-3]):
            return None
        middle, steps = middle[1:2], [1, *steps]
    if len(middle) != 1 or middle[0].op not in _CONVOLUTIONS:
        return None
    settings, ones = middle[0].attributes, [1] * (len(steps) + 2)
    is_plain = settings.get("strides") == settings.get("dilations", ones) == ones
    is_plain &= settings.get("padding") == "VALID" and settings.get("data_format", "C")[-1] == "C"
    return [1, *steps, 1] if is_plain else None
