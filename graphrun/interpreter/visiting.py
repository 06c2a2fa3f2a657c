"""Run a graph on the NumPy ops, with a visitor that may inspect or replace each node's results.

Unlike the numpy engine, this holds a weight only while nodes need it, as another copy of the
model, such as onnxruntime's, has to fit in memory too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from graphrun.interpreter import loaded_constant
from graphrun.ir import Graph, Node, Value
from graphrun.ir.order import last_uses
from graphrun.limits import check_deadline
from graphrun.ops import Body, BoundOp


@dataclass(slots=True)
class Visit:
    """A node that is about to run. `scope` holds the live values of the graph that it is in."""

    op: BoundOp
    inputs: list[Value]
    bodies: Mapping[str, Body]
    scope: Mapping[str, Value]
    finished: tuple[str, ...]

    @property
    def node(self) -> Node:
        return self.op.node

    def outputs(self) -> Sequence[Value]:
        return self.op(self.inputs, self.bodies)


Visitor = Callable[[Visit], Sequence[Value]]


class Replay:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._ops = [BoundOp(node) for node in graph.nodes]
        self._bodies = [
            {key: Replay(body) for key, body in node.subgraphs.items()} for node in graph.nodes
        ]
        self._finished = last_uses(graph.nodes, keep=(*graph.outputs, *graph.captures))

    def run(self, feeds: Mapping[str, Value], visitor: Visitor = Visit.outputs) -> list[Value]:
        """The graph's outputs. `visitor` gives each node's, in subgraphs too."""
        values = dict(feeds)
        with np.errstate(all="ignore"):
            for _ in self.steps(values, visitor):
                pass
        return [values[name] for name in self.graph.outputs]

    def steps(self, values: dict[str, Value], visitor: Visitor = Visit.outputs) -> Iterator[Node]:
        """Run one node at a time on `values`, which the caller may read and change in between."""
        for op, replays, finished in zip(self._ops, self._bodies, self._finished, strict=True):
            check_deadline()
            node = op.node
            self._load(node.reads, values)
            inputs = [values[name] if name else None for name in node.inputs]
            bodies = {key: replay._body(values, visitor) for key, replay in replays.items()}
            outputs = visitor(Visit(op, inputs, bodies, values, finished))
            values.update(zip(node.outputs, outputs, strict=True))
            del inputs, bodies, outputs
            yield node
            for name in finished:
                del values[name]
        self._load(self.graph.outputs, values)

    def _load(self, names: Sequence[str], values: dict[str, Value]) -> None:
        for name in names:
            if name not in values:
                values[name] = loaded_constant(self.graph.constants[name])

    def _body(self, outer: Mapping[str, Value], visitor: Visitor) -> Body:
        captured = {name: outer[name] for name in self.graph.captures}
        return Body(self.graph, partial(self.run, visitor=visitor), captured)
