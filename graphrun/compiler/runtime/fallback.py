"""Nodes that a program leaves to NumPy."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from graphrun.compiler.memory import detached
from graphrun.compiler.program.blocks import Argument
from graphrun.concurrency import cached_property
from graphrun.errors import GraphrunError
from graphrun.interpreter import Interpreter
from graphrun.ir import Graph, Node, Value
from graphrun.ops import BoundOp
from graphrun.ops.control_flow import in_passes
from graphrun.ops.plugins import is_built_in


class NumpyStep:
    def __init__(
        self,
        nodes: tuple[Node, ...],
        arguments: Mapping[str, Argument],
        results: Iterable[str],
        within: Sequence[str],
    ) -> None:
        self._graph, self._within = Graph(nodes, tuple(arguments), tuple(results)), within

    @cached_property
    def _interpreter(self) -> Interpreter:
        return Interpreter(self._graph)

    @cached_property
    def _only_op(self) -> tuple[BoundOp, list[int | None], list[int]] | None:
        """A plain node needs no interpreter: its op, and the places of its inputs and results."""
        node, *others = self._graph.nodes
        if others or node.subgraphs:
            return None
        places = {name: at for at, name in enumerate(self._graph.inputs)}
        results = [node.outputs.index(name) for name in self._graph.outputs]
        return BoundOp(node), [places.get(name) for name in node.inputs], results

    @cached_property
    def _may_keep_inputs(self) -> bool:
        """A sequence holds on to its tensors, and a plugin may do anything."""
        ops = [BoundOp(node) for node in self._graph.nodes]
        kinds = {
            kind for op in ops for output in op.signature.outputs for kind in output.types or ()
        }
        is_tensors = all(kind.startswith("tensor") for kind in kinds)
        return not (is_tensors and all(is_built_in(op.op) and not op.node.subgraphs for op in ops))

    def __call__(self, inputs: Sequence[Value]) -> Sequence[Value]:
        try:
            if self._may_keep_inputs:
                inputs = [detached(value) for value in inputs]
            if self._only_op is None:
                return self._interpreter.run(dict(zip(self._graph.inputs, inputs, strict=True)))
            op, sources, results = self._only_op
            with np.errstate(all="ignore"):
                outputs = op([None if at is None else inputs[at] for at in sources])
            return [outputs[at] for at in results]
        except GraphrunError as error:
            if not self._within:
                raise
            raise type(error)(" failed: ".join([*self._within, str(error)])) from error

    def in_passes(self, passes: Sequence[int], inputs: Sequence[Value]) -> Sequence[Value]:
        return in_passes(passes, self, inputs)
