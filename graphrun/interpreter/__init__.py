"""The numpy engine: the graph as written, node by node."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from graphrun.formats.storage.mapping import resident
from graphrun.ir import Graph, Node, SparseTensor, Tensor, Value, pruned
from graphrun.ir.order import last_uses
from graphrun.limits import check_deadline
from graphrun.ops import Body, BoundOp


@dataclass(frozen=True, slots=True)
class Step:
    """A node that has just run. `within` holds the control-flow nodes around it."""

    node: Node
    inputs: list[Value]
    outputs: tuple[Value, ...]
    within: tuple[Node, ...]
    seconds: float


@dataclass(frozen=True, slots=True)
class Timing:
    """One piece of a profiled run. `runner` is "numpy" or the name of a kernel."""

    nodes: tuple[Node, ...]
    runner: str
    start: float
    seconds: float


Observer = Callable[[Step], None]


def loaded_constant(constant: Tensor | SparseTensor) -> Tensor:
    """A constant, ready to compute with."""
    tensor = constant.dense() if isinstance(constant, SparseTensor) else resident(constant)
    view = tensor.view()
    view.flags.writeable = False
    return view


class Interpreter:
    """Runs a graph whose functions have been inlined."""

    def __init__(self, graph: Graph, within: tuple[Node, ...] = ()) -> None:
        self.graph = graph
        self._within = within
        self._ops = [BoundOp(node) for node in graph.nodes]
        self._bodies = [
            {key: Interpreter(pruned(g), (*within, node)) for key, g in node.subgraphs.items()}
            for node in graph.nodes
        ]
        self._last_uses = last_uses(graph.nodes, keep=graph.outputs)
        self._constants = {name: loaded_constant(value) for name, value in graph.constants.items()}

    def run(self, feeds: Mapping[str, Value], observer: Observer | None = None) -> list[Value]:
        """The graph's outputs. `observer` sees each node as it runs, in subgraphs too."""
        values = self.initial_values(feeds)
        with np.errstate(all="ignore"):
            for _ in self.steps(values, observer):
                pass
        return [values[name] for name in self.graph.outputs]

    def profile(self, feeds: Mapping[str, Value]) -> list[Timing]:
        timings = []

        def record(step: Step) -> None:
            if not step.node.subgraphs:  # Their time is that of the nodes inside them.
                start = time.perf_counter() - step.seconds
                timings.append(Timing((step.node,), "numpy", start, step.seconds))

        self.run(feeds, record)
        return timings

    def initial_values(self, feeds: Mapping[str, Value]) -> dict[str, Value]:
        return {**self._constants, **feeds}

    def steps(self, values: dict[str, Value], observer: Observer | None = None) -> Iterator[Step]:
        """Run one node at a time on `values`, which the caller may read and change in between."""
        for bound, bodies, finished in zip(self._ops, self._bodies, self._last_uses, strict=True):
            check_deadline()
            node = bound.node
            inputs = [values[name] if name else None for name in node.inputs]
            callables = {key: body._as_body(values, observer) for key, body in bodies.items()}
            began = time.perf_counter()
            outputs = bound(inputs, callables)
            step = Step(node, inputs, outputs, self._within, time.perf_counter() - began)
            values.update(zip(node.outputs, outputs, strict=True))
            if observer:
                observer(step)
            yield step
            del inputs, outputs, step
            for name in finished:
                del values[name]

    def _as_body(self, outer: Mapping[str, Value], observer: Observer | None) -> Body:
        captured = {name: outer[name] for name in self.graph.captures}
        return Body(self.graph, partial(self.run, observer=observer), captured)
