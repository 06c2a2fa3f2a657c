"""Which nodes compute in low precision, once the weights' formats are settled."""

from abc import ABC, abstractmethod
from collections.abc import Set
from dataclasses import replace

from graphrun.ir import Graph, Node
from graphrun.quantizer.calibration import Calibration
from graphrun.quantizer.rewriting import Rewriter
from graphrun.quantizer.storage import Stored


class Arithmetic(ABC):
    """`costs` holds the nodes that can be lowered, in order, with the cost of not lowering each.

    `barred` gives the reason for those that one would expect among them.
    """

    precision: str
    # Whether the numpy engine rounds as the lowered nodes allow, so that it can rank them.
    is_simulated = True

    def __init__(self, stored: Stored, calibration: Calibration) -> None:
        self.stored, self.calibration = stored, calibration
        self.costs: dict[Node, int] = {}
        self.barred: dict[Node, str] = {}

    @abstractmethod
    def applied(self, nodes: Set[Node]) -> Graph:
        """The graph with these nodes lowered."""


class BlockArithmetic(Arithmetic):
    """A product with blocks of weights may round its activations to int8, block by block."""

    precision, is_simulated = "int8", False

    def __init__(self, stored: Stored, calibration: Calibration) -> None:
        super().__init__(stored, calibration)
        for node in nodes_in_order(stored.graph):
            if node.full_op == "com.microsoft.MatMulNBits" and node not in calibration.dtypes:
                self.costs[node] = node.attributes["K"] * node.attributes["N"]

    def applied(self, nodes: Set[Node]) -> Graph:
        class Allower(Rewriter):
            def rewrite(self, node: Node) -> None:
                if node in nodes:
                    node = replace(node, attributes={**node.attributes, "accuracy_level": 4})
                self.keep(node)

        return Allower(self.stored.graph, self.stored.opset).result()


def nodes_in_order(graph: Graph) -> list[Node]:
    """Those of a subgraph come just before the node that owns it."""
    nodes = []
    for node in graph.nodes:
        for body in node.subgraphs.values():
            nodes += nodes_in_order(body)
        nodes.append(node)
    return nodes
