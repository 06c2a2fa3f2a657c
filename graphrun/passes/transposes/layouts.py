"""A graph's values: their shapes, which are weights, and what transposing one costs."""

from dataclasses import dataclass

import numpy as np

from graphrun.concurrency import cached_property
from graphrun.ir import Dim, Graph, Node
from graphrun.passes.transposes.rules import Axes, Constants

# Fewer transposes always win. Among as many, those of a lower rank do, and then those of a narrower
# dtype, which keeps a quantized op next to its QuantizeLinear and DequantizeLinear.
_COST_OF_A_COPY, _COST_OF_AN_AXIS = 10_000, 100


@dataclass(frozen=True)
class Layouts:
    """A rewrite adds its new values to `shapes` and `itemsizes`."""

    graph: Graph
    shapes: dict[str, tuple[Dim, ...]]
    itemsizes: dict[str, int]

    @cached_property
    def constants(self) -> Constants:
        inputs = set(self.graph.inputs)
        pairs = self.graph.constants.items()
        return {n: x for n, x in pairs if isinstance(x, np.ndarray) and n not in inputs}

    def perm(self, node: Node | None) -> Axes | None:
        """If the node is a valid Transpose, of a value whose rank is known."""
        if node is None or node.full_op != "Transpose" or len(node.inputs) != 1:
            return None
        if len(node.outputs) != 1 or not {*node.inputs, *node.outputs} <= self.shapes.keys():
            return None
        every = range(len(self.shapes[node.inputs[0]]))
        perm = tuple(node.attributes.get("perm", reversed(every)))
        return perm if sorted(perm) == list(every) else None

    def decoder(self, name: str) -> Node | None:
        """The node that makes `name` from a constant in a smaller type, element by element."""
        node = self.graph.producers.get(name)
        if node is None or node.full_op not in ("Cast", "DequantizeLinear"):
            return None
        is_constant = node.inputs and all(name in self.constants for name in node.reads)
        return node if is_constant and not node.attributes.get("block_size") else None

    def is_weight(self, name: str) -> bool:
        return name in self.constants or self.decoder(name) is not None

    def cost(self, name: str, have: Axes, want: Axes) -> int:
        """Of getting one transposition of `name` from another."""
        if have == want or self.is_weight(name):
            return 0
        copying = _COST_OF_A_COPY + _COST_OF_AN_AXIS * len(have)
        return copying * self.moves_data(name, have, want) + self.itemsizes.get(name, 4)

    def moves_data(self, name: str, have: Axes, want: Axes) -> bool:
        shape = self.shapes[name]
        return [a for a in have if shape[a] != 1] != [a for a in want if shape[a] != 1]

    @cached_property
    def total_cost(self) -> int:
        perms = ((node, self.perm(node)) for node in self.graph.nodes)
        return sum(self.cost(n.inputs[0], identity(len(p)), p) for n, p in perms if p)


def identity(rank: int) -> Axes:
    return tuple(range(rank))


def inverse(perm: Axes) -> Axes:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))
