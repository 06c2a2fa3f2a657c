"""Nodes that a program leaves to NumPy."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from graphrun.compiler.memory import detached
from graphrun.compiler.program.blocks import Argument
from graphrun.errors import GraphrunError
from graphrun.interpreter import Interpreter
from graphrun.ir import Graph, Node, Value
from graphrun.ops import BoundOp
from graphrun.ops.control_flow import in_iterations
from graphrun.ops.plugins import is_built_in


class NumpyStep:
    """Runs a node on the numpy engine. Its errors name the nodes that it lies `within`."""

    def __init__(
        self,
        node: Node,
        arguments: Mapping[str, Argument],
        results: Collection[str],
        within: Sequence[str],
    ) -> None:
        self._graph, self._within = Graph((node,), tuple(arguments), tuple(results)), within
        self._op = BoundOp(node)
        self._may_keep_inputs = _may_keep_inputs(self._op)
        # A node with no subgraph is called directly, which is quicker.
        self._interpreter = Interpreter(self._graph) if node.subgraphs else None
        places = {name: at for at, name in enumerate(arguments)}
        self._sources = [places.get(name) for name in node.inputs]
        self._results = [node.outputs.index(name) for name in results]

    def __call__(self, inputs: Sequence[Value]) -> Sequence[Value]:
        try:
            if self._may_keep_inputs:
                inputs = [detached(value) for value in inputs]
            if self._interpreter:
                return self._interpreter.run(dict(zip(self._graph.inputs, inputs, strict=True)))
            with np.errstate(all="ignore"):
                outputs = self._op([None if at is None else inputs[at] for at in self._sources])
            return [outputs[at] for at in self._results]
        except GraphrunError as error:
            if not self._within:
                raise
            raise type(error)(" failed: ".join([*self._within, str(error)])) from error

    def in_iterations(self, passes: Sequence[int], inputs: Sequence[Value]) -> Sequence[Value]:
        """Run as in those iterations of the enclosing loops, on which random draws depend."""
        return in_iterations(passes, self, inputs)


def _may_keep_inputs(op: BoundOp) -> bool:
    """Whether the op could hold on to a view of the arena: in a sequence, or as a plugin."""
    kinds = [kind for output in op.signature.outputs for kind in output.types or ()]
    is_tensors = all(kind.startswith("tensor") for kind in kinds)
    return not (is_tensors and is_built_in(op.op) and not op.node.subgraphs)
