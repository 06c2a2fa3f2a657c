"""Fold constants, merge nodes that compute the same thing, and drop what nothing needs."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError
from graphrun.formats.storage.mapping import release
from graphrun.ir import Graph, Node, Tensor, pruned
from graphrun.limits import check_deadline, memory_narrowed
from graphrun.ops import BoundOp, is_random

# Whether to fold a node, given its constant inputs.
FoldPolicy = Callable[[Node, Sequence[Tensor]], bool]

# Folding may make weights this many times larger, as decoding 4-bit ones does, plus the slack.
_MOST_GROWTH, _SLACK_BYTES = 8, 1 << 20
_MERGED_ELEMENTS = 16


def keeps_size(node: Node, inputs: Sequence[Tensor]) -> bool:
    """Fold all but the nodes that decode weights, which would undo a file's compression."""
    decodes = node.op in ("Cast", "DequantizeLinear", "DequantizePacked", "Unpack")
    return not decodes or (node.op == "Cast" and inputs[0].size <= _MERGED_ELEMENTS)


def simplified(graph: Graph, should_fold: FoldPolicy = keeps_size) -> Graph:
    """`graph`, whose functions have been inlined, with the same inputs and outputs."""
    tensors = [value for part in graph.walk() for value in part.constants.values()]
    tensors += [value for node in graph.all_nodes() for value in node.attributes.values()]
    weight_bytes = sum(value.nbytes for value in tensors if isinstance(value, np.ndarray))
    # Each fold is bounded too, but folds can build on each other.
    with (
        np.errstate(all="ignore"),
        memory_narrowed(_MOST_GROWTH * weight_bytes + 64 * _SLACK_BYTES),
    ):
        return _Simplifier(graph, should_fold, {}).result()


def _function_key(node: Node) -> Hashable:
    """Equal for nodes that apply the same function."""
    attributes = tuple((name, _key(value)) for name, value in node.attributes.items())
    return node.domain, node.op, node.opset, attributes, tuple(map(bool, node.outputs))


def _key(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        is_small = value.size <= _MERGED_ELEMENTS and value.dtype != object
        return (value.dtype, value.shape, value.tobytes()) if is_small else object()
    if isinstance(value, tuple):
        return tuple(map(_key, value)) if len(value) <= _MERGED_ELEMENTS else object()
    # As text, because 0.0 == -0.0.
    return repr(value) if isinstance(value, float) else value


class _Simplifier:
    def __init__(self, graph: Graph, should_fold: FoldPolicy, outer: Mapping[str, Tensor]) -> None:
        self._graph, self._should_fold = pruned(graph), should_fold
        self._outputs = frozenset(graph.outputs)
        # Inside a subgraph, these names mean other values. No renaming may bring them up.
        self._shadowed = {name for part in islice(graph.walk(), 1, None) for name in part.defined}
        self._constants = dict(self._graph.constants)
        self._known = dict(outer)
        self._aliases: dict[str, str] = {}
        self._seen: dict[Hashable, tuple[str, ...]] = {}
        inputs = set(graph.inputs)
        for name, value in self._graph.constants.items():
            if isinstance(value, np.ndarray) and name not in inputs:
                self._define(name, value)

    def result(self) -> Graph:
        nodes = [kept for node in self._graph.nodes if (kept := self._simplify(node))]
        graph = pruned(replace(self._graph, nodes=tuple(nodes), constants=self._constants))
        types = {name: kind for name, kind in graph.types.items() if name in graph.defined}
        return replace(
            graph, types={**types, **{n: graph.types[n] for n in graph.outputs if n in graph.types}}
        )

    def _simplify(self, node: Node) -> Node | None:
        """The node to keep in its place, if any."""
        check_deadline()
        if renames := {name: self._aliases[name] for name in node.reads if name in self._aliases}:
            node = node.renamed(renames)
        if node.subgraphs:
            return node.map_subgraphs(self._subgraph)
        if is_random(node, self._known):
            return node
        is_copy = node.full_op == "Identity" and len(node.reads) == 1 and not node.attributes
        if is_copy and self._merge(node, node.inputs):
            return None
        earlier = self._seen.setdefault((_function_key(node), node.inputs), node.outputs)
        if earlier is not node.outputs and self._merge(node, earlier):
            return None
        return None if self._fold(node) else node

    def _subgraph(self, graph: Graph) -> Graph:
        outer = {name: self._known[name] for name in graph.captures if name in self._known}
        return _Simplifier(graph, self._should_fold, outer).result()

    def _merge(self, node: Node, equals: Sequence[str]) -> bool:
        if len(equals) != len(node.outputs) or not self._outputs.isdisjoint(node.outputs):
            return False
        if not self._shadowed.isdisjoint((*node.outputs, *equals)):
            return False
        for name, equal in zip(node.outputs, equals, strict=True):
            self._aliases[name] = self._aliases.get(equal, equal)
        return True

    def _fold(self, node: Node) -> bool:
        if not all(name in self._known for name in node.reads):
            return False
        if node.full_op == "Constant" and node.attributes.keys() == {"value"} and not node.inputs:
            values: Sequence[Any] = [node.attributes["value"]]  # Thousands in some files.
        else:
            values = self._evaluate(node)
        if len(values) != len(node.outputs) or any(type(v) is not np.ndarray for v in values):
            return False
        for name, value in zip(node.outputs, values, strict=True):
            self._define(name, value)
        return True

    def _evaluate(self, node: Node) -> Sequence[Any]:
        """Nothing if the node fails, since it may lie in a branch that never runs."""
        bound, given = BoundOp(node), [self._known[name] for name in node.reads]
        if not self._should_fold(node, given):
            return ()
        try:
            with memory_narrowed(_MOST_GROWTH * sum(x.nbytes for x in given) + _SLACK_BYTES):
                return bound([self._known.get(name) for name in node.inputs])
        except GraphrunError:
            return ()
        finally:
            for value in given:
                release(value)

    def _define(self, name: str, value: Tensor) -> None:
        if value.flags.writeable:
            value = value.view()
            value.flags.writeable = False
        self._constants[name] = self._known[name] = value
        (first,) = self._seen.setdefault(("constant", _key(value)), (name,))
        if first != name and self._shadowed.isdisjoint((first, name)):
            self._aliases[name] = first
