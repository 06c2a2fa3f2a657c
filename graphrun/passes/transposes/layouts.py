"""A graph's values: their shapes, which are weights, and what transposing one costs."""

from dataclasses import dataclass

import numpy as np

from graphrun.concurrency import cached_property
from graphrun.inference import Scope
from graphrun.ir import Graph, Node
from graphrun.passes.transposes.axes import Axes, Constants, Shapes

# Fewer transposes always win. Among as many, those of a lower rank do, and then those of a narrower
# dtype, which keeps a quantized op next to its QuantizeLinear and DequantizeLinear.
_COST_OF_A_COPY, _COST_OF_AN_AXIS = 10_000, 100


@dataclass(frozen=True)
class Layouts:
    """The shapes and transposition costs of a graph's values. `scope` has learnt the graph."""

    graph: Graph
    scope: Scope

    @cached_property
    def shapes(self) -> Shapes:
        names = (*self.graph.defined, *self.graph.captures)
        known = ((name, shape) for name in names if (shape := self.scope.shape(name)) is not None)
        return {name: tuple(n if type(n) is int else None for n in shape) for name, shape in known}

    @cached_property
    def constants(self) -> Constants:
        inputs = set(self.graph.inputs)
        pairs = self.graph.constants.items()
        return {n: x for n, x in pairs if isinstance(x, np.ndarray) and n not in inputs}

    def perm(self, node: Node | None) -> Axes | None:
        """The node's perm, if it is a valid Transpose of a value whose rank is known."""
        if node is None or node.full_op != "Transpose" or len(node.inputs) != 1:
            return None
        if len(node.outputs) != 1 or not {*node.inputs, *node.outputs} <= self.shapes.keys():
            return None
        every = range(len(self.shapes[node.inputs[0]]))
        perm = tuple(node.attributes.get("perm", reversed(every)))
        return perm if sorted(perm) == list(every) else None

    def is_weight(self, name: str) -> bool:
        node = self.graph.producers.get(name)
        is_decoded = node and decodes(node) and all(x in self.constants for x in node.reads)
        return name in self.constants or bool(is_decoded)

    def cost(self, name: str, have: Axes, want: Axes) -> int:
        """The cost of getting the transposition `want` of `name` from `have`."""
        if have == want or self.is_weight(name):
            return 0
        copying = _COST_OF_A_COPY + _COST_OF_AN_AXIS * len(have)
        itemsize = getattr(self.scope.dtype(name), "itemsize", 4)
        return copying * self.moves_data(name, have, want) + itemsize

    def moves_data(self, name: str, have: Axes, want: Axes) -> bool:
        shape = self.shapes[name]
        return [a for a in have if shape[a] != 1] != [a for a in want if shape[a] != 1]

    @cached_property
    def total_cost(self) -> int:
        perms = ((node, self.perm(node)) for node in self.graph.nodes)
        return sum(self.cost(n.inputs[0], identity(len(p)), p) for n, p in perms if p)


def decodes(node: Node) -> bool:
    """Whether the node widens its first input element by element, as for a compressed weight."""
    is_plain = node.inputs and not node.attributes.get("block_size")
    return node.full_op in ("Cast", "DequantizeLinear") and bool(is_plain)


def identity(rank: int) -> Axes:
    return tuple(range(rank))


def inverse(perm: Axes) -> Axes:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))
