"""The rules that most users of the rewriter start from: fold constants and merge what is equal."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from graphrun.formats.storage.mapping import release
from graphrun.inference.folding import FoldPolicy, fold, keeps_size, stated_value
from graphrun.ir import Node, Tensor
from graphrun.ir.builder import Builder, Var
from graphrun.ops import is_random
from graphrun.rewrite.patterns import Op
from graphrun.rewrite.rules import Match, Rule, rule

# Larger tensors and lists are not compared, unless as weights.
_MOST_COMPARED = 16
_SAMPLED_ELEMENTS = 256


def _is_copy(node: Node) -> bool:
    return len(node.inputs) == len(node.outputs) == 1 and not node.attributes


@rule(Op("Identity", "x", where=_is_copy))
def drop_identity(b: Builder, m: Match) -> Var:
    return m.x


@rule(Op(where=lambda node: not node.subgraphs))
def merge_equal_nodes(b: Builder, m: Match) -> dict[str, Var] | None:
    node = m.root
    attributes = tuple([(name, _key(value)) for name, value in node.attributes.items()])
    function = node.domain, node.op, node.opset, attributes, tuple(map(bool, node.outputs))
    earlier = m.first((m.first(function, function), node.inputs), node.outputs)
    if earlier == node.outputs or is_random(node, _constant_inputs(m)):
        return None
    return {name: b.var(equal) for name, equal in zip(node.outputs, earlier, strict=True) if name}


def _key(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        is_small = value.size <= _MOST_COMPARED and value.dtype != object
        return (value.dtype, value.shape, value.tobytes()) if is_small else object()
    if isinstance(value, tuple):
        return tuple(map(_key, value)) if len(value) <= _MOST_COMPARED else object()
    # As text, because 0.0 == -0.0.
    return repr(value) if isinstance(value, float) else value


@rule(Op("Constant", where=lambda node: stated_value(node) is not None))
def merge_equal_constants(b: Builder, m: Match, weights_too: bool = False) -> Var | None:
    """Merge constants with the same bytes. Exporters store a tied weight once for each use."""
    value, name = m.root.attributes["value"], m.root.outputs[0]
    if value.dtype == object or (value.size > _MOST_COMPARED and not weights_too):
        return None
    sample = value.squeeze().flat[:: max(1, value.size // _SAMPLED_ELEMENTS)].tobytes()
    first, earlier = m.first((value.dtype, value.shape, sample), (name, value))
    is_equal = first != name and earlier.tobytes() == value.tobytes()
    for read in {name: value, first: earlier}.values():
        release(read)  # Even a sample brings in most of a mapped weight's pages.
    return b.var(first) if is_equal else None


@rule(Op())
def fold_constants(b: Builder, m: Match, policy: FoldPolicy) -> Sequence[Tensor] | None:
    if not all(map(m.is_constant, m.root.reads)):
        return None
    return fold(m.root, _constant_inputs(m), policy)


@rule(Op(where=lambda node: node.op != "Constant" and not node.subgraphs))
def use_known_constants(b: Builder, m: Match) -> list[Any] | None:
    """Replace a node whose outputs inference knows, such as the Shape of a fixed shape."""
    values = [m.scope.constant(name) for name in m.root.outputs]
    return values if values and all(value is not None for value in values) else None


def _constant_inputs(m: Match) -> dict[str, Tensor]:
    return {name: m.constant(name) for name in m.root.reads if m.is_constant(name)}


def fold_rules(policy: FoldPolicy = keeps_size, merge_weights: bool = False) -> list[Rule]:
    return [
        drop_identity,
        merge_equal_nodes,
        merge_equal_constants.given(weights_too=merge_weights),
        fold_constants.given(policy=policy),
    ]
