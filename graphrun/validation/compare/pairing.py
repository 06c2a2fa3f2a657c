"""Which values of two graphs mean the same."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from graphrun.concurrency import cached_property
from graphrun.interpreter import loaded_constant
from graphrun.ir import Graph, Node, Tensor, Type, Value
from graphrun.validation.compare.distance import (
    SENTINEL,
    converted,
    is_continuous,
    magnitudes,
    wide,
)


@dataclass(frozen=True)
class Pair:
    """`partner` is the first graph's name for a value. With a `scale`, the value is quantized."""

    partner: str
    scale: Tensor | None = None
    zero_point: Tensor | None = None

    def decoded(self, value: Value) -> Value:
        """The second graph's value as real numbers."""
        if self.scale is None or self.zero_point is None:
            return value
        return np.asarray((value.astype(np.float32) - self.zero_point) * self.scale)

    def encoded(self, value: Value, like: Value) -> Value:
        """The partner's value, as the second graph would hold it at best."""
        if self.scale is not None and self.zero_point is not None:
            limits = np.iinfo(like.dtype)
            steps = np.rint(value / self.scale) + self.zero_point
            return np.asarray(steps.clip(limits.min, limits.max), like.dtype)
        return converted(value, like.dtype) if isinstance(like, np.ndarray) else value


@dataclass(frozen=True)
class Ports:
    """The inputs, or the outputs, of two models with their types. `what` says which."""

    what: str
    first: Mapping[str, Type | None]
    second: Mapping[str, Type | None]

    @cached_property
    def partners(self) -> dict[str, str]:
        """For each of the second model's names, the first's.

        If as many names are new as are gone, they were renamed, and pair in their order.
        """
        common = {name: name for name in self.second if name in self.first}
        new, gone = ([x for x in names if x not in common] for names in (self.second, self.first))
        return common | (dict(zip(new, gone, strict=True)) if len(new) == len(gone) else {})


def overflows(value: Value, like: Value) -> bool:
    """Whether `value` has a number, other than a mask's, that the dtype of `like` cannot hold."""
    if not (is_continuous(value) and is_continuous(like)) or value.dtype == like.dtype:
        return False
    sizes = magnitudes(value)
    return bool(np.isinf(wide(sizes[sizes <= SENTINEL].astype(like.dtype))).any())


def pairs(first: Graph, second: Graph, inputs: Mapping[str, str]) -> dict[str, Pair]:
    """Pair the computed values by name, by their node's name, or by their place in the graph.

    The result, like `inputs`, is keyed by the second graph's names.
    """
    partners = dict(inputs)
    named = {node.name: node for node in first.nodes if node.name}
    # Exporters number their values, so an equal name means little where most are new.
    shared = second.producers.keys() & first.producers.keys()
    trusts_names = 4 * len(shared) >= min(len(first.producers), len(second.producers))
    if not trusts_names and (found := _by_order(first, second, inputs)):
        return found
    found = {}
    for node in second.nodes:
        if node.op in ("Cast", "QuantizeLinear", "DequantizeLinear") and node.inputs[0] in partners:
            partners[node.outputs[0]] = partners[node.inputs[0]]
        twin = named.get(node.name)
        twin = twin if twin and twin.op == node.op else _same_place(node, first, partners)
        for at, name in enumerate(node.outputs):
            if name in shared and trusts_names:
                found[name] = Pair(name)
            elif quantized := _quantized_pair(name, first, second):
                found[name] = quantized
            elif name and twin and any(twin.outputs[at : at + 1]):
                found[name] = Pair(twin.outputs[at])
            else:
                continue
            partners[name] = found[name].partner
    return found


def _by_order(first: Graph, second: Graph, inputs: Mapping[str, str]) -> dict[str, Pair]:
    """Pair node for node, if the two graphs are wired alike. If they are not, nothing pairs."""
    if len(first.nodes) != len(second.nodes):
        return {}
    partners = dict(inputs)
    for ours, theirs in zip(first.nodes, second.nodes, strict=True):
        reads = [name for name in ours.inputs if name and name not in first.constants]
        others = [partners.get(x) for x in theirs.inputs if x and x not in second.constants]
        if reads != others or len(ours.outputs) != len(theirs.outputs):
            return {}
        partners |= zip(theirs.outputs, ours.outputs, strict=True)
    return {name: Pair(partners[name]) for name in second.producers if partners[name]}


def _same_place(node: Node, first: Graph, partners: dict[str, str]) -> Node | None:
    """The one node of the first graph that applies the same op to the same values."""
    known = {at: partners[name] for at, name in enumerate(node.inputs) if name in partners}
    readers = first.consumers.get(next(iter(known.values()), ""), ())
    twins = [
        other
        for other in readers[:64]
        if other.op == node.op and all(other.inputs[at : at + 1] == (known[at],) for at in known)
    ]
    if len(twins) > 1:  # Such as the products for queries, keys and values.
        weights = first.constants.keys() & node.inputs
        twins = [other for other in twins if weights and weights <= set(other.inputs)]
    return twins[0] if len(twins) == 1 else None


def _quantized_pair(name: str, first: Graph, second: Graph) -> Pair | None:
    """onnxruntime's quantizer turns `x` into `x_quantized`, `x_scale` and `x_zero_point`."""
    stem = name.removesuffix("_quantized")
    parameters = [second.constants.get(f"{stem}_{part}") for part in ("scale", "zero_point")]
    tensors = [loaded_constant(each) for each in parameters if each is not None]
    if stem == name or stem not in first.producers or [x.size for x in tensors] != [1, 1]:
        return None
    if tensors[1].dtype.kind not in "iu":
        return None
    # It drops a Relu or Clip, as the quantized range does that work.
    activated = _only_result(stem, "Relu", first) or _only_result(stem, "Clip", first)
    if activated and f"{activated}_quantized" not in second.producers:
        stem = activated
    return Pair(stem, *(x.astype(np.float32).reshape(()) for x in tensors))


def compared_pairs(found: Mapping[str, Pair], second: Graph) -> dict[str, Pair]:
    """The pairs to compare. What is only quantized and dequantized is compared after that.

    Quantized values mean nothing without their scale, so they are skipped. The value before them
    is compared only if the first graph quantizes it too.
    """
    kept = dict(found)
    for name, pair in found.items():
        quantized = _only_result(name, "QuantizeLinear", second)
        restored = quantized and _only_result(quantized, "DequantizeLinear", second)
        if name in kept and quantized and restored:
            kept[restored] = Pair(kept.get(restored, kept[name]).partner)
            if quantized not in found or kept[restored].partner == pair.partner:
                del kept[name]
            kept.pop(quantized, None)
    return kept


def _only_result(name: str, op: str, graph: Graph) -> str | None:
    readers = graph.consumers.get(name, [])
    is_only = len(readers) == 1 and readers[0].op == op and name not in graph.outputs
    return readers[0].outputs[0] if is_only and readers[0].inputs[0] == name else None
