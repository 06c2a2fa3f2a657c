"""What a check runs: a graph with its inputs."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from graphrun.concurrency import cached_property
from graphrun.errors import located
from graphrun.interpreter import Interpreter, Visit, Visitor, loaded_constant
from graphrun.ir import Graph, Node, Value, pruned
from graphrun.ir.dtypes import NARROW_FLOATS, code_of_dtype
from graphrun.ops import is_random

# A model with more weights than this reads them anew for each run, to leave room for a runtime.
MOST_BYTES_HELD = 512 << 20


@dataclass(frozen=True, eq=False)
class Case:
    """A graph with its inputs: a whole model, a part of one, or a single node.

    A whole model's has the number of its `sample`, and the `name` of that sample's file.
    """

    graph: Graph
    feeds: Mapping[str, Value]
    sample: int = 0
    name: str = ""
    # Another case of the same graph, whose prepared ops this one shares.
    template: Case | None = None

    @cached_property
    def outputs(self) -> list[Value]:
        """The outputs from the numpy engine, computed once."""
        with located(self.name):
            return self.run()

    @cached_property
    def _interpreter(self) -> Interpreter:
        if self.template and self.template.graph is self.graph:
            return self.template._interpreter
        return Interpreter(self.graph, hold_weights=False)

    @cached_property
    def epsilon(self) -> float:
        """The epsilon of the 16-bit float that the graph holds, is given or casts to, else 0."""
        values = [*self.feeds.values(), *self.graph.constants.values()]
        held = {x.dtype for x in values if isinstance(x, np.ndarray)}
        casts = {node.attributes.get("to") for node in self.graph.all_nodes() if node.op == "Cast"}
        used = (x for x in NARROW_FLOATS if x in held or code_of_dtype(x) in casts)
        return max((float(ml_dtypes.finfo(x).eps) for x in used if x.itemsize == 2), default=0.0)

    def set_outputs(self, outputs: list[Value]) -> None:
        """Take `outputs` from a run that was made for another purpose, which saves a second."""
        vars(self)["outputs"] = outputs

    def steps(self, values: dict[str, Value], visitor: Visitor = Visit.outputs) -> Iterator[Node]:
        """Run a node at a time on `values`, which start as the feeds."""
        return self._interpreter.steps(values, visitor)

    def run(self, visitor: Visitor = Visit.outputs) -> list[Value]:
        """Run the graph on the numpy engine. `visitor` gives each node's outputs."""
        return self._interpreter.run(self.feeds, visitor)

    def values(self, names: Iterable[str]) -> dict[str, Value]:
        """Compute any values of the graph, in one run."""
        graph = pruned(self.graph, tuple(names))
        return dict(zip(graph.outputs, Case(graph, self.feeds).run(), strict=True))


def weight_bytes(graph: Graph) -> int:
    """The size of all constants and tensor attributes, those of subgraphs included."""
    tensors = (
        *(constant for each in graph.walk() for constant in each.constants.values()),
        *(attribute for node in graph.all_nodes() for attribute in node.attributes.values()),
    )
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, np.ndarray))


def with_weights_in_memory(graph: Graph) -> Graph:
    """Read the weights from their file once for all runs, unless the model is large."""
    if weight_bytes(graph) > MOST_BYTES_HELD:
        return graph
    return replace(graph, constants={k: loaded_constant(x) for k, x in graph.constants.items()})


def constant_values(graph: Graph) -> set[str]:
    """The constants, and the values that are computed from them alone."""
    names = graph.constants.keys() - graph.inputs
    for node in graph.nodes:
        if names.issuperset(node.reads) and not is_random(node):
            names.update(filter(None, node.outputs))
    return names


def upstream(graph: Graph, names: Iterable[str], stop: Container[str] = ()) -> list[Node]:
    """The nodes that compute `names` from the values in `stop`, in the graph's order."""
    needed, nodes = set(names), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            nodes.append(node)
            needed.update(name for name in node.reads if name not in stop)
    return nodes[::-1]


def downstream(graph: Graph, is_source: Callable[[Node], bool]) -> dict[str, Node]:
    """For each value that depends on a source, the source. It may lie inside a subgraph."""
    sources: dict[str, Node] = {}
    for node in graph.nodes:
        inherited = (sources[name] for name in node.reads if name in sources)
        inner = (inner for body in node.subgraphs.values() for inner in body.all_nodes())
        if source := next(inherited, None) or next(filter(is_source, (*inner, node)), None):
            sources |= dict.fromkeys(filter(None, node.outputs), source)
    return sources
