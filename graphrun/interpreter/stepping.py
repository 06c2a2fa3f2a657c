"""Running the numpy engine one node at a time, with a look at the values in between."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np

from graphrun.errors import GraphrunError, located, suggestion
from graphrun.formats.inputs.feeds import as_value
from graphrun.interpreter import Interpreter
from graphrun.ir import Graph, Node, TensorType, Value, describe


@dataclass(frozen=True, repr=False, eq=False)
class NodeRun:
    """A node that has just run, with the values that it read and made, by name."""

    name: str
    op: str
    inputs: Mapping[str, Value]
    outputs: Mapping[str, Value]

    def __repr__(self) -> str:
        made = ", ".join(f"{name!r} {describe(value)}" for name, value in self.outputs.items())
        return f"<{self.op!r} node {self.name!r} -> {made}>"


class Stepper:
    """A run that waits between nodes. Make one with `Model.steps`.

    Iterating runs a node at a time. `stepper[name]` reads or replaces any value made so far.
    """

    def __init__(
        self,
        graph: Graph,
        feeds: Mapping[str, Value],
        in_use: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._graph, self._in_use = graph, in_use
        # With every value an output, the interpreter frees none.
        self._interpreter = Interpreter(replace(graph, outputs=tuple(graph.defined)))
        self._values = self._interpreter.initial_values(feeds)
        self._done = 0
        self._steps: Iterator[Node] | None = None

    def __iter__(self) -> Stepper:
        return self

    def __next__(self) -> NodeRun:
        if self._done == len(self._graph.nodes):
            raise StopIteration
        # An error ends the generator. The next call starts another, at the node that failed.
        steps, self._steps = self._steps, None
        with self._in_use(), np.errstate(all="ignore"):
            steps = steps or self._interpreter.steps(self._values, start=self._done)
            node = next(steps)
        self._steps, self._done = steps, self._done + 1
        inputs = {name: self[name] for name in node.reads}
        outputs = {name: self[name] for name in node.outputs if name}
        return NodeRun(node.label, node.full_op, inputs, outputs)

    def run_to(self, name: str) -> Value:
        """Run until the value `name` exists, and give it."""
        self._check_known(name)
        while name not in self:
            next(self)
        return self[name]

    def finish(self) -> dict[str, Value]:
        """Run the remaining nodes, and give the outputs as `Model.run` does."""
        return {name: deepcopy(self.run_to(name)) for name in self._graph.outputs}

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._values

    def __getitem__(self, name: str) -> Value:
        self._check_known(name)
        if name not in self:
            raise GraphrunError(f"{name!r} has not been computed yet. Call run_to({name!r}).")
        return _read_only(self._values[name])

    def __setitem__(self, name: str, value: Value) -> None:
        """Replace a value for the nodes still to run. A tensor keeps its dtype."""
        old = self[name]
        with located(f"the new value of {name!r}"):
            kind = TensorType(old.dtype) if isinstance(old, np.ndarray) else None
            self._values[name] = as_value(deepcopy(value), kind)

    def __repr__(self) -> str:
        nodes = self._graph.nodes
        upcoming = f"; next is {nodes[self._done]}" if self._done < len(nodes) else ""
        return f"<Stepper: {self._done} of {len(nodes)} nodes have run{upcoming}>"

    def _check_known(self, name: str) -> None:
        if not isinstance(name, str) or name not in self._graph.defined:
            hint = suggestion(str(name), self._graph.defined)
            raise GraphrunError(f"this run has no value {name!r}.{hint}")


def _read_only(value: Value) -> Value:
    """Return a read-only view, since values share memory with each other and with the inputs."""
    if isinstance(value, np.ndarray):
        view = value.view()
        view.flags.writeable = False
        return view
    return [_read_only(item) for item in value] if isinstance(value, list) else deepcopy(value)
