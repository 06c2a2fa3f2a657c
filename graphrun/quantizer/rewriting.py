"""The frame of the quantizer's rewrites, which the search applies hundreds of times.

So it infers no types, and a node that does not change stays the same object: that is how
`effects` knows where a variant begins to differ.
"""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from graphrun.ir import Graph, Node, Tensor, pruned
from graphrun.ir.dtypes import code_of_dtype
from graphrun.ir.names import Names

Made = TypeVar("Made")


class Rewriter(ABC):
    """For a graph whose constants all lie in the main graph, and whose names are all different."""

    def __init__(self, graph: Graph, opset: int) -> None:
        self.graph, self.constants = graph, dict(graph.constants)
        self.names = Names(graph.all_names())
        self.nodes: list[Node] = []
        self.opset = opset
        self._made: ChainMap[Hashable, Any] = ChainMap()

    @abstractmethod
    def rewrite(self, node: Node) -> None:
        """Add the nodes that take this one's place."""

    def result(self) -> Graph:
        """Without the nodes and constants that are no longer needed."""
        graph = self._rewritten(self.graph)
        return pruned(replace(graph, constants=self.constants))

    def keep(self, node: Node) -> None:
        bodies = {key: self._rewritten(body) for key, body in node.subgraphs.items()}
        if any(body.nodes != node.subgraphs[key].nodes for key, body in bodies.items()):
            bodies = {key: pruned(body) for key, body in bodies.items()}
            node = replace(node, attributes={**node.attributes, **bodies})
        self.nodes.append(node)

    def add(
        self, op: str, *inputs: str, to_value: str = "", name: str = "", **attributes: Any
    ) -> str:
        """Gives the new node's output, which is `to_value` or else named after its first input."""
        domain, _, op = op.rpartition(".")
        output = to_value or self.names.fresh(f"{inputs[0]}/{op}")
        opset = 1 if domain else self.opset
        self.nodes.append(Node(op, inputs, (output,), attributes, opset, domain, name))
        return output

    def cast(self, value: str, dtype: DTypeLike, to_value: str = "") -> str:
        return self.add("Cast", value, to_value=to_value, to=code_of_dtype(np.dtype(dtype)))

    def constant(self, stem: str, array: Tensor) -> str:
        name = self.names.fresh(stem)
        self.constants[name] = array
        return name

    def once(self, key: Hashable, make: Callable[[], Made]) -> Made:
        """What `make` adds, unless this graph or one around it has it already."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def with_bias(self, product: Node, make: Callable[[str], str]) -> None:
        """For a MatMul or a Gemm. `make` adds the bare product, under the name that it is given."""
        (output,), bias = product.outputs, "".join(product.inputs[2:])
        bare = make(self.names.fresh(f"{output}/product") if bias else output)
        if bias:
            self.add("Add", bare, bias, to_value=output)

    def _rewritten(self, graph: Graph) -> Graph:
        outer = self.nodes, self._made
        self.nodes, self._made = [], self._made.new_child()
        for node in graph.nodes:
            self.rewrite(node)
        result = replace(graph, nodes=tuple(self.nodes))
        self.nodes, self._made = outer
        return result
