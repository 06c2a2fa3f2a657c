"""Compute a float16 or bfloat16 model in float32, as onnxruntime does on the CPU.

A node reads and writes float32 twins of its 16-bit values. Casts go in where a 16-bit value is
made or needed, so it is rounded only at the model's own Casts, outputs and subgraphs.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto

from graphrun.errors import tolerating_failure
from graphrun.inference import Scope
from graphrun.ir import Graph, Node, SparseTensor
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import DType, code_of_dtype, dtype_of_code
from graphrun.ops import BoundOp, Trait, has_trait
from graphrun.ops.plugins import is_built_in
from graphrun.rewrite import Match, Op, rewrite, rule

_CODES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_HALVES = frozenset(map(dtype_of_code, _CODES))
_FLOAT32 = np.dtype(np.float32)
_DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
# What these give depends on their inputs' dtype, and not only on their values.
_BY_DTYPE = ("BitCast", "CastLike", "QuantizeLinear")


def widened(graph: Graph, exact: bool = False) -> Graph:
    """Make 16-bit nodes compute in float32. With `exact`, each result is still rounded back."""
    # Inference would guess an undeclared dtype from a branch that may never run.
    is_declared = all(
        getattr(kind, "dtype", kind) is not None for kind in graph.input_types.values()
    )
    if not (is_declared and any(map(_has_halves, graph.walk()))):
        return graph
    widen = compute_in_float32.given(exact=exact, twins=set(), weights=set())
    return rewrite(graph, [widen], scope=Scope())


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


@rule(Op(where=lambda node: not node.subgraphs and node.op not in _BY_DTYPE))
def compute_in_float32(
    b: Builder, m: Match, exact: bool, twins: set[str], weights: set[str]
) -> list[Var] | None:
    """Run one node on float32 inputs, and cast its outputs back. `twins` collects the float32
    values that may be read in place of their roundings, and `weights` what only moves the elements
    of constants about."""
    node, dtype_of = m.root, m.scope.dtype
    halves = [name for name in node.inputs if dtype_of(name) in _HALVES]
    if has_trait(node, Trait.MOVES) and all(x in weights or m.is_constant(x) for x in halves):
        weights.update(node.outputs)
        return None
    casts = {name: m.producer(name, "Cast") for name in halves}
    wide = {
        name: cast.inputs[0] for name, cast in casts.items() if cast and cast.inputs[0] in twins
    }
    needs_twin = node.op == "Cast" or has_trait(node, Trait.SHAPE_ONLY)
    if not (wide if needs_twin else halves) or not _can_widen(dtype_of, node, exact):
        return None
    for name in halves:
        if name not in wide:
            wide[name] = m.once(("float32", name), partial(_widening_cast, b, name))
    made = {name: dtype for name in node.outputs if (dtype := dtype_of(name)) in _HALVES}
    wide |= {name: b.fresh_name(f"{name}/float32") for name in made}
    b.add(replace(node.renamed(wide), name=node.label))
    for name, dtype in made.items():
        b.add(Node("Cast", (wide[name],), (name,), {"to": code_of_dtype(np.dtype(dtype))}))
        if not exact or has_trait(node, Trait.MOVES, Trait.EXACT):
            twins.add(wide[name])
    return list(map(b.var, node.outputs))


def _widening_cast(b: Builder, name: str) -> str:
    outputs = (b.fresh_name(f"{name}/float32"),)
    return b.add(Node("Cast", (name,), outputs, {"to": TensorProto.FLOAT})).name


def _can_widen(dtype_of: Callable[[str], DType | None], node: Node, exact: bool) -> bool:
    """Whether float32 inputs give the same results, with float32 in place of 16 bits."""
    if node.op == "Cast":
        return node.attributes.get("to") == TensorProto.FLOAT
    if node.op == "Clip" and exact and sum(map(bool, node.inputs)) < 3:
        return False  # A bound that is left out is the dtype's own.
    if any(dtype_of(name) is None for name in (*node.inputs, *node.outputs) if name):
        return False
    with tolerating_failure():  # A faulty node is left for whatever runs it to report.
        bound, dtypes = BoundOp(node), tuple(dtype_of(name) for name in node.inputs)
        bound.check_dtypes(dtypes)
        bound.check_dtypes(tuple(_FLOAT32 if each in _HALVES else each for each in dtypes))
        formals = bound.signature
        groups = {formals.input(at).group for at, each in enumerate(dtypes) if each in _HALVES}
        return is_built_in(bound.op) and all(
            formals.output(at).group in groups - {None}
            for at, name in enumerate(node.outputs)
            if dtype_of(name) in _HALVES
        )
    return False
