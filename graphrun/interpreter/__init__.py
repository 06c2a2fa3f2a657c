"""The numpy engine: the graph as written, node by node."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from graphrun.formats.storage.mapping import resident
from graphrun.ir import Graph, Node, SparseTensor, Tensor, Value, pruned
from graphrun.ir.order import last_uses
from graphrun.ir.timing import Timing
from graphrun.limits import check_deadline
from graphrun.ops import Body, BoundOp


@dataclass(slots=True)
class Visit:
    """A node that is about to run.

    `scope` holds the live values of its graph, and `finished` those that die once it has run.
    """

    op: BoundOp
    inputs: list[Value]
    bodies: Mapping[str, Body]
    scope: Mapping[str, Value]
    finished: tuple[str, ...]

    @property
    def node(self) -> Node:
        return self.op.node

    def outputs(self) -> Sequence[Value]:
        """Run the node, and return its outputs."""
        return self.op(self.inputs, self.bodies)


# Gives the outputs of each node, so it may time, inspect or replace them.
Visitor = Callable[[Visit], Sequence[Value]]


def loaded_constant(constant: Tensor | SparseTensor) -> Tensor:
    """Return a constant as a dense, read-only array in memory."""
    tensor = constant.dense() if isinstance(constant, SparseTensor) else resident(constant)
    view = tensor.view()
    view.flags.writeable = False
    return view


class Interpreter:
    """Runs a graph whose functions have been inlined.

    Without `hold_weights`, a weight is in memory only while nodes need it, which leaves room for
    another copy of the model, such as onnxruntime's.
    """

    def __init__(self, graph: Graph, *, hold_weights: bool = True) -> None:
        self.graph = graph
        self._ops = [BoundOp(node) for node in graph.nodes]
        nested = partial(Interpreter, hold_weights=hold_weights)
        self._bodies = [
            {key: nested(pruned(body)) for key, body in node.subgraphs.items()}
            for node in graph.nodes
        ]
        self._last_uses = last_uses(graph.nodes, keep=(*graph.outputs, *graph.captures))
        self._held: dict[str, Value] = {}
        self._load(graph.constants if hold_weights else (), self._held)

    def run(self, feeds: Mapping[str, Value], visitor: Visitor = Visit.outputs) -> list[Value]:
        """Return the graph's outputs. `visitor` computes each node's, in subgraphs too."""
        values = self.initial_values(feeds)
        with np.errstate(all="ignore"):
            for _ in self.steps(values, visitor):
                pass
        return [values[name] for name in self.graph.outputs]

    def profile(self, feeds: Mapping[str, Value]) -> list[Timing]:
        """Run the graph, and return the time of each node."""
        timings = []

        def timed(visit: Visit) -> Sequence[Value]:
            start = time.perf_counter()
            outputs = visit.outputs()
            if not visit.bodies:  # Their time is that of the nodes inside them.
                timings.append(Timing((visit.node,), "numpy", start, time.perf_counter() - start))
            return outputs

        self.run(feeds, timed)
        return timings

    def initial_values(self, feeds: Mapping[str, Value]) -> dict[str, Value]:
        """Return the values that exist before the first node: weights and inputs."""
        return {**self._held, **feeds}

    def steps(
        self, values: dict[str, Value], visitor: Visitor = Visit.outputs, start: int = 0
    ) -> Iterator[Node]:
        """Run one node at a time, from `start`. In between, `values` may be read and changed."""
        plan = zip(self._ops, self._bodies, self._last_uses, strict=True)
        for op, nested, finished in islice(plan, start, None):
            check_deadline()
            node = op.node
            self._load(node.reads, values)
            inputs = [values[name] if name else None for name in node.inputs]
            bodies = {key: body._as_body(values, visitor) for key, body in nested.items()}
            outputs = visitor(Visit(op, inputs, bodies, values, finished))
            values.update(zip(node.outputs, outputs, strict=True))
            del inputs, bodies, outputs
            yield node
            for name in finished:
                del values[name]
        self._load(self.graph.outputs, values)

    def _load(self, names: Iterable[str], values: dict[str, Value]) -> None:
        for name in names:
            if name not in values:
                values[name] = loaded_constant(self.graph.constants[name])

    def _as_body(self, outer: Mapping[str, Value], visitor: Visitor) -> Body:
        """Wrap this graph for a control-flow op, with the values that it captures."""
        captured = {name: outer[name] for name in self.graph.captures}
        is_watched = visitor is not Visit.outputs
        return Body(self.graph, partial(self.run, visitor=visitor), captured, is_watched)
