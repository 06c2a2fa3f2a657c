"""Compute a float16 or bfloat16 model in float32, as onnxruntime does on the CPU.

A node reads and writes float32 twins of its 16-bit values. Casts go in where a 16-bit value is
made or needed, so it is rounded only at the model's own Casts, outputs and subgraphs.
"""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from graphrun.errors import tolerating_failure
from graphrun.ir import Graph, Node, SparseTensor, Type
from graphrun.ir.dtypes import DType, code_of_dtype, dtype_of_code
from graphrun.ir.names import Names
from graphrun.ops import BoundOp, Trait, has_trait
from graphrun.ops.plugins import is_built_in

_CODES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_HALVES = frozenset(map(dtype_of_code, _CODES))
_FLOAT32 = np.dtype(np.float32)
_DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
# What these give depends on their inputs' dtype, and not only on their values.
_BY_DTYPE = ("BitCast", "CastLike", "QuantizeLinear")


def widened(graph: Graph, exact: bool = False) -> Graph:
    """With `exact`, the result of every node is rounded to its own dtype all the same."""
    # Inference would guess an undeclared dtype from a branch that may never run.
    is_declared = all(
        getattr(kind, "dtype", kind) is not None for kind in graph.input_types.values()
    )
    if not (is_declared and any(map(_has_halves, graph.walk()))):
        return graph
    from graphrun.passes.infer import inferred  # Slow to import.

    return _Widener(Names(graph.all_names()), exact, {}, set()).graph(graph, inferred(graph))


def _has_halves(graph: Graph) -> bool:
    values: list[Any] = [*graph.constants.values(), *graph.types.values()]
    for node in graph.nodes:
        if any(
            node.attributes.get(name) in _CODES for name in _DTYPE_ATTRIBUTES if node.is_standard
        ):
            return True
        values += node.attributes.values()
    tensors = (value.values if isinstance(value, SparseTensor) else value for value in values)
    return any(getattr(tensor, "dtype", None) in _HALVES for tensor in tensors)


class _Widener:
    """For one graph. `weights` are constants, and what only moves their elements about."""

    def __init__(
        self, names: Names, exact: bool, types: Mapping[str, Type], weights: set[str]
    ) -> None:
        self._names, self._exact, self._types, self._weights = names, exact, types, set(weights)
        self._nodes: list[Node] = []
        self._twins: dict[str, str] = {}
        self._only_wide: dict[str, Node] = {}  # Each with the node that made it.

    def graph(self, graph: Graph, typed: Graph) -> Graph:
        self._types = ChainMap(dict(typed.types), dict(self._types))
        self._weights |= graph.constants.keys()
        for node, typed_node in zip(graph.nodes, typed.nodes, strict=True):
            bodies = {
                key: _Widener(self._names, self._exact, self._types, self._weights).graph(
                    body, typed_node.subgraphs[key]
                )
                for key, body in node.subgraphs.items()
            }
            self._add(replace(node, attributes={**node.attributes, **bodies}) if bodies else node)
        for name in graph.outputs:
            self._narrow(name)
        return replace(graph, nodes=tuple(self._nodes))

    def _add(self, node: Node) -> None:
        halves = self._halves(node.inputs)
        is_measured = has_trait(node, Trait.SHAPE_ONLY) and self._only_wide.keys().isdisjoint(
            halves
        )
        if has_trait(node, Trait.MOVES) and self._weights.issuperset(halves):
            self._weights.update(node.outputs)
        elif halves and not is_measured and self._can_widen(node):
            self._add_wide(node)
            return
        for name in node.reads:
            self._narrow(name)
        self._nodes.append(node)

    def _add_wide(self, node: Node) -> None:
        wide = {name: self._wide(name, node) for name in self._halves(node.inputs)}
        made = self._halves(node.outputs)
        wide |= {name: self._names.fresh(f"{name}/float32") for name in made}
        self._nodes.append(replace(node.renamed(wide), name=node.label, origin=node.source))
        for name in made:
            self._twins[name], self._only_wide[name] = wide[name], node
            if self._exact and not has_trait(node, Trait.MOVES, Trait.EXACT):
                self._narrow(name)
                del self._twins[name]

    def _can_widen(self, node: Node) -> bool:
        """Whether float32 inputs give the same results, with float32 in place of 16 bits."""
        if node.subgraphs or node.op in _BY_DTYPE:
            return False
        if node.op == "Cast":
            return node.attributes.get("to") == TensorProto.FLOAT and node.inputs[0] in self._twins
        if node.op == "Clip" and self._exact and sum(map(bool, node.inputs)) < 3:
            return False  # A bound that is left out is the dtype's own.
        if any(self._dtype(name) is None for name in (*node.inputs, *node.outputs) if name):
            return False
        with tolerating_failure():  # A faulty node is left for whatever runs it to report.
            bound, dtypes = BoundOp(node), tuple(map(self._dtype, node.inputs))
            bound.check_dtypes(dtypes)
            bound.check_dtypes(tuple(_FLOAT32 if each in _HALVES else each for each in dtypes))
            formals = bound.signature
            groups = {formals.input(at).group for at, each in enumerate(dtypes) if each in _HALVES}
            return is_built_in(bound.op) and all(
                formals.output(at).group in groups - {None}
                for at, name in enumerate(node.outputs)
                if self._dtype(name) in _HALVES
            )
        return False

    def _wide(self, name: str, reader: Node) -> str:
        if name not in self._twins:
            self._twins[name] = self._names.fresh(f"{name}/float32")
            self._cast(name, self._twins[name], _FLOAT32, reader)
        return self._twins[name]

    def _narrow(self, name: str) -> None:
        if maker := self._only_wide.pop(name, None):
            self._cast(self._twins[name], name, self._dtype(name), maker)

    def _cast(self, source: str, target: str, dtype: Any, origin: Node) -> None:
        attributes = {"to": code_of_dtype(dtype)}
        self._nodes.append(Node("Cast", (source,), (target,), attributes, origin=origin.source))

    def _dtype(self, name: str) -> DType | None:
        return getattr(self._types.get(name), "dtype", None)

    def _halves(self, names: tuple[str, ...]) -> list[str]:
        return [name for name in names if self._dtype(name) in _HALVES]
