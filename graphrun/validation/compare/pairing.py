"""Which values of two graphs mean the same."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphrun.errors import listing, require
from graphrun.interpreter import loaded_constant
from graphrun.ir import Graph, Node, Tensor, Value
from graphrun.validation.compare.distance import (
    SENTINEL,
    converted,
    is_continuous,
    magnitudes,
    wide,
)


@dataclass(frozen=True)
class Pair:
    """`partner` is the first graph's name for a value. With a `scale`, that holds its codes."""

    partner: str
    scale: Tensor | None = None
    zero_point: Tensor | None = None

    def decoded(self, value: Value) -> Value:
        if self.scale is None or self.zero_point is None:
            return value
        return np.asarray((value.astype(np.float32) - self.zero_point) * self.scale)

    def encoded(self, value: Value, like: Value) -> Value:
        """The partner's value, as the second graph would hold it at best."""
        if self.scale is not None and self.zero_point is not None:
            limits = np.iinfo(like.dtype)
            codes = np.rint(value / self.scale) + self.zero_point
            return np.asarray(codes.clip(limits.min, limits.max), like.dtype)
        return converted(value, like.dtype) if isinstance(like, np.ndarray) else value


def overflows(value: Value, like: Value) -> bool:
    """Whether `value` has a number, other than a mask's, that the dtype of `like` cannot hold."""
    if not (is_continuous(value) and is_continuous(like)) or value.dtype == like.dtype:
        return False
    sizes = magnitudes(value)
    return bool(np.isinf(wide(sizes[sizes <= SENTINEL].astype(like.dtype))).any())


def matched(what: str, first: tuple[str, ...], second: tuple[str, ...]) -> dict[str, str]:
    """For each of the second graph's inputs or outputs, the first's: by name, else by position."""
    common = {name: name for name in second if name in first}
    rest = [[name for name in names if name not in common] for names in (second, first)]
    if len(rest[0]) == len(rest[1]):
        return common | dict(zip(*rest, strict=True))
    require(
        common and (what == "outputs" or not rest[0]),
        f"the {what} of the two models cannot be paired: {listing(first)} and {listing(second)}.",
    )
    return common


def pairs(first: Graph, second: Graph, inputs: dict[str, str]) -> dict[str, Pair]:
    """By the second graph's names. Values pair by name, by their node's name, or by position."""
    partners = dict(inputs)
    named = {node.name: node for node in first.nodes if node.name}
    # Exporters number their values, so an equal name means little where most are new.
    shared = second.producers.keys() & first.producers.keys()
    trusts_names = 4 * len(shared) >= min(len(first.producers), len(second.producers))
    found: dict[str, Pair] = {}
    for node in second.nodes:
        if node.op in ("Cast", "QuantizeLinear", "DequantizeLinear") and node.inputs[0] in partners:
            partners[node.outputs[0]] = partners[node.inputs[0]]
        twin = named.get(node.name)
        twin = twin if twin and twin.op == node.op else _same_place(node, first, partners)
        for at, name in enumerate(node.outputs):
            if name in shared and trusts_names:
                found[name] = Pair(name)
            elif coded := _coded(name, first, second):
                found[name] = coded
            elif name and twin and any(twin.outputs[at : at + 1]):
                found[name] = Pair(twin.outputs[at])
            else:
                continue
            partners[name] = found[name].partner
    return _after_quantization(found, second)


def _same_place(node: Node, first: Graph, partners: dict[str, str]) -> Node | None:
    """The one node of the first graph that applies the same op to the same values."""
    known = {at: partners[name] for at, name in enumerate(node.inputs) if name in partners}
    readers = first.consumers.get(next(iter(known.values()), ""), ())
    twins = [
        other
        for other in readers[:64]
        if other.op == node.op and all(other.inputs[at : at + 1] == (known[at],) for at in known)
    ]
    return twins[0] if len(twins) == 1 else None


def _coded(name: str, first: Graph, second: Graph) -> Pair | None:
    """onnxruntime's quantizer turns `x` into `x_quantized`, `x_scale` and `x_zero_point`."""
    stem = name.removesuffix("_quantized")
    parameters = [second.constants.get(f"{stem}_{part}") for part in ("scale", "zero_point")]
    tensors = [loaded_constant(each) for each in parameters if each is not None]
    if stem == name or stem not in first.producers or [x.size for x in tensors] != [1, 1]:
        return None
    if tensors[1].dtype.kind not in "iu":
        return None
    # It drops a Relu or Clip, as the range of the codes does that work.
    activated = _only_result(stem, "Relu", first) or _only_result(stem, "Clip", first)
    if activated and f"{activated}_quantized" not in second.producers:
        stem = activated
    return Pair(stem, *(x.astype(np.float32).reshape(()) for x in tensors))


def _after_quantization(found: dict[str, Pair], graph: Graph) -> dict[str, Pair]:
    """A value that is only quantized and dequantized is compared after that, as it is used."""
    for name, pair in list(found.items()):
        codes = _only_result(name, "QuantizeLinear", graph)
        if name in found and codes and (restored := _only_result(codes, "DequantizeLinear", graph)):
            found[restored] = Pair(found.get(restored, pair).partner)
            del found[name]
            found.pop(codes, None)
    return found


def _only_result(name: str, op: str, graph: Graph) -> str | None:
    readers = graph.consumers.get(name, [])
    is_only = len(readers) == 1 and readers[0].op == op and name not in graph.outputs
    return readers[0].outputs[0] if is_only and readers[0].inputs[0] == name else None
