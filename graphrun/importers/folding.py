"""Work out constants as nodes are added, so that an op's function can read its operands."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError
from graphrun.ir import Graph, Node, Tensor, Type
from graphrun.ir.builder import Scope
from graphrun.limits import memory_narrowed
from graphrun.ops import BoundOp, is_random

# A fold may grow its operands this many times, plus the slack. A larger one is left for the run.
_MOST_GROWTH, _SLACK_BYTES = 8, 1 << 20


class FoldingScope:
    """A scope that knows constants of any size. Names are unique, so nested scopes share them."""

    def __init__(self, types: Scope, constants: dict[str, Tensor]) -> None:
        self._types, self._constants = types, constants

    def type(self, name: str) -> Type | None:
        return self._types.type(name)

    def constant(self, name: str) -> Tensor | None:
        return self._constants.get(name)

    def nested(self, inputs: Mapping[str, Type | None]) -> FoldingScope:
        return FoldingScope(self._types.nested(inputs), self._constants)

    def add(self, node: Node) -> Node:
        values = self._evaluated(node)
        if len(values) == len(node.outputs) and all(type(x) is np.ndarray for x in values):
            for name, value in zip(node.outputs, values, strict=True):
                self._constants[name] = value
                self._types.add(_constant_node(name, value))
            return node
        node = self._types.add(node)
        for name in node.outputs:  # Such as the Shape of a value whose sizes are fixed.
            if (value := self._types.constant(name)) is not None:
                self._constants[name] = value
        return node

    def folded(self, graph: Graph) -> Graph:
        """`graph` with a Constant in place of each node whose results are known."""
        nodes = []
        for node in graph.nodes:
            if all(name in self._constants for name in node.outputs):
                nodes += [_constant_node(name, self._constants[name]) for name in node.outputs]
            else:
                nodes.append(node.map_subgraphs(self.folded))
        return replace(graph, nodes=tuple(nodes))

    def _evaluated(self, node: Node) -> Sequence[Any]:
        if node.full_op == "Constant" and "value" in node.attributes:
            return [node.attributes["value"]]
        known = self._constants
        # Quantized weights stay so, for the runtimes that fuse them.
        if node.subgraphs or node.op == "DequantizeLinear" or is_random(node, known):
            return ()
        if not all(name in known for name in node.reads):
            return ()
        room = _MOST_GROWTH * sum(known[name].nbytes for name in node.reads) + _SLACK_BYTES
        try:
            with np.errstate(all="ignore"), memory_narrowed(room):
                return BoundOp(node)([known.get(name) for name in node.inputs])
        except GraphrunError:  # It may lie in a branch that never runs.
            return ()


def _constant_node(name: str, value: Tensor) -> Node:
    return Node("Constant", (), (name,), {"value": value})
