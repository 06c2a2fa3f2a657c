"""The interpreter under the names that the validator imports."""

from graphrun.interpreter import Interpreter, Visit, Visitor
from graphrun.ir import Graph

__all__ = ["Replay", "Visit", "Visitor"]


class Replay(Interpreter):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph, hold_weights=False)
