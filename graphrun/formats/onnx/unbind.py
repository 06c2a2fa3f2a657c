"""Reads PyTorch's export of `unbind` as PyTorch means it.

It is a SplitToSequence with `keepdims=0` and a `split` of 1. By the standard, `keepdims` is then
ignored, but onnxruntime drops the axis. With no `split`, the node drops it everywhere.
"""

from collections.abc import Set
from dataclasses import replace
from typing import Any

import numpy as np

from graphrun.ir import Graph, Node, Program, SequenceType, TensorType, Type

# PyTorch, and onnxruntime's tools, which put their own names on its files.
_PRODUCERS = ("pytorch", "onnx.quantize", "onnxruntime.transformers")


def with_standard_unbinds(program: Program) -> Program:
    """Drop the `split` of such nodes, if the file comes from PyTorch."""
    graphs = [program.graph, *(function.body for function in program.functions)]
    nodes = (node for graph in graphs for node in graph.all_nodes())
    if program.producer_name not in _PRODUCERS or not any(map(_may_unbind, nodes)):
        return program
    functions = (replace(x, body=_repaired(x.body, set(), set())) for x in program.functions)
    return replace(program, graph=_repaired(program.graph, set(), set()), functions=(*functions,))


def _may_unbind(node: Node) -> bool:
    is_split = node.full_op == "SplitToSequence" and len(node.inputs) == 2
    return is_split and _is(node.attributes.get("keepdims"), 0)


def _is(value: Any, number: int) -> bool:
    return isinstance(value, int | np.ndarray) and np.ndim(value) == 0 and bool(value == number)


def _repaired(graph: Graph, outer_ones: Set[str], changed: set[str]) -> Graph:
    """Repair the nodes, and add each value that may now have another shape to `changed`.

    The exporter declares shapes by the standard's reading, so those values lose theirs.
    """
    ones = {*outer_ones, *(name for name, value in graph.constants.items() if _is(value, 1))}
    nodes = []
    for old in graph.nodes:
        if old.full_op == "Constant" and any(_is(x, 1) for x in old.attributes.values()):
            ones.update(old.outputs)
        is_unbind = _may_unbind(old) and old.inputs[1] in ones
        inner = [x for body in old.subgraphs.values() for x in body.all_nodes()]
        if is_unbind or not changed.isdisjoint(old.reads) or any(map(_may_unbind, inner)):
            # A Loop's first two inputs are its counter and its condition.
            changed.update(old.outputs, *(body.inputs[2:] for body in old.subgraphs.values()))
        node = old.map_subgraphs(lambda body: _repaired(body, ones, changed))
        nodes.append(replace(node, inputs=node.inputs[:1]) if is_unbind else node)
    types = {name: _shapeless(x) if name in changed else x for name, x in graph.types.items()}
    return replace(graph, nodes=tuple(nodes), types=types)


def _shapeless(kind: Type) -> Type:
    if isinstance(kind, SequenceType) and kind.element:
        return SequenceType(_shapeless(kind.element))
    return TensorType(kind.dtype) if isinstance(kind, TensorType) else kind
