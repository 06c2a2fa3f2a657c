"""Restore the dilated convolutions that the converter leaves in three ops when a size is free.

SPACE_TO_BATCH_ND, a convolution and BATCH_TO_SPACE_ND are a padding, a dilated convolution and a
crop. In one dimension, an axis is added before the convolution and dropped after it. The values
between are others than the file's, so they have other names, and the old ops stay for `--output`.
"""

from dataclasses import replace
from typing import Any

from tflite import Padding

from graphrun.importers.tflite.reader import Operator, Subgraph
from graphrun.importers.tflite.tensors import StoredTensor

_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")
_PLAIN = {"padding": Padding.VALID, "stride_h": 1, "stride_w": 1}
_PLAIN |= {"dilation_h_factor": 1, "dilation_w_factor": 1}


def with_dilations(subgraph: Subgraph) -> Subgraph:
    readers: dict[StoredTensor | None, list[Operator | None]] = {
        x: [None] for x in subgraph.outputs
    }
    for operator in subgraph.operators:
        for x in operator.inputs:
            readers.setdefault(x, []).append(operator)
    replacements: dict[Operator, list[Operator]] = {}
    for first in subgraph.operators:
        if first.op != "SPACE_TO_BATCH_ND":
            continue
        chain = [first]
        while len(chain) < 5 and chain[-1].op != "BATCH_TO_SPACE_ND":
            match readers.get(chain[-1].outputs[0]):
                case [Operator() as reader] if reader.inputs[0] is chain[-1].outputs[0]:
                    chain.append(reader)
                case _:
                    break
        if made := _dilated(chain):
            replacements[chain[-1]] = _linked(made)
    operators = [made for op in subgraph.operators for made in replacements.get(op, [op])]
    added = [op.outputs[0] for made in replacements.values() for op in made[:-1]]
    return replace(subgraph, operators=operators, tensors=[*subgraph.tensors, *added])


def _linked(chain: list[Operator]) -> list[Operator]:
    """With new tensors between the operators."""
    between = [replace(op.outputs[0], name=f"{op.outputs[0].name}/dilated") for op in chain[:-1]]
    reads, writes = [chain[0].inputs[0], *between], [*between, chain[-1].outputs[0]]
    return [
        replace(op, inputs=[x, *op.inputs[1:]], outputs=[y])
        for op, x, y in zip(chain, reads, writes, strict=True)
    ]


def _dilated(chain: list[Operator]) -> list[Operator]:
    """An operator for each of `chain`, or none if that is no dilated convolution."""
    first, conv, last = chain[0], chain[len(chain) // 2], chain[-1]
    if last.op != "BATCH_TO_SPACE_ND" or conv.op not in _CONVOLUTIONS:
        return []
    blocks = _operand(first)
    if not _PLAIN.items() <= conv.options.items() or not blocks or blocks != _operand(last):
        return []
    match chain[1:-1], blocks:
        case [_], [height, width]:
            middle = [_with(conv, dilation_h_factor=height, dilation_w_factor=width)]
        case [expand, _, drop], [width] if _is_one_row(expand, drop):
            squeeze = Operator("SQUEEZE", drop.inputs[:1], drop.outputs, {"squeeze_dims": [1]})
            middle = [expand, _with(conv, dilation_w_factor=width), squeeze]
        case _:
            return []
    return [_with(first, dilated=True), *middle, _with(last, dilated=True)]


def _is_one_row(expand: Operator, drop: Operator) -> bool:
    adds_row = expand.op == "EXPAND_DIMS" and _operand(expand) in ([1], [-3])
    before = drop.inputs[0].signature if drop.inputs[0] else ()
    drops_row = before[1:2] == (1,) and drop.outputs[0].signature == before[:1] + before[2:]
    return adds_row and drops_row and drop.op in ("RESHAPE", "SQUEEZE")


def _operand(operator: Operator) -> list[int] | None:
    second = operator.inputs[1]
    return None if second is None or second.value is None else second.value.ravel().tolist()


def _with(operator: Operator, **options: Any) -> Operator:
    return replace(operator, options={**operator.options, **options})
