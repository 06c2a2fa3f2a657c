"""Which nodes compute in low precision, once the weights' formats are chosen."""

from abc import ABC, abstractmethod
from collections.abc import Set

from graphrun.ir import Graph, Node
from graphrun.quantizer.calibration import Calibration
from graphrun.quantizer.storage import Stored
from graphrun.rewrite import changed, node_rule, rewrite


class Arithmetic(ABC):
    """Lowers chosen nodes of a stored graph to `precision`.

    `costs` holds the nodes that can be lowered, in order, with the cost of not lowering each.
    `excluded` gives the reason for those that one would expect among them.
    """

    precision: str
    # Whether the numpy engine rounds as the lowered nodes allow, so that it can rank them.
    is_simulated = True

    def __init__(self, stored: Stored, calibration: Calibration) -> None:
        self.stored, self.calibration = stored, calibration
        self.costs: dict[Node, int] = {}
        self.excluded: dict[Node, str] = {}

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
        allow = node_rule(nodes.__contains__, lambda _, node: changed(node, accuracy_level=4))
        return rewrite(self.stored.graph, [allow])


def nodes_in_order(graph: Graph) -> list[Node]:
    """All nodes in the order in which they run. Those of a subgraph come before its owner."""
    nodes = []
    for node in graph.nodes:
        for body in node.subgraphs.values():
            nodes += nodes_in_order(body)
        nodes.append(node)
    return nodes
