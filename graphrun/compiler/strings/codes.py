"""Rewrites a graph to work on integer codes in place of strings, since kernels hold none.

A string's code is its place in the graph's vocabulary: all strings that its lookups, labels and
constants name. Any other string has the code UNKNOWN, which is all that a lookup needs to know of
it. Plain LabelEncoder nodes convert where real strings meet codes.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from graphrun.concurrency import cached_property
from graphrun.errors import GraphrunError
from graphrun.ir import Graph, Node, Tensor, pruned
from graphrun.ir.dtypes import STRING, code_of_dtype
from graphrun.ir.names import Names

UNKNOWN = -1
ML = "ai.onnx.ml"

# The ops that only move strings, and which of their inputs those are.
MOVERS = {
    "Concat": slice(None),
    "Where": slice(1, None),
    **dict.fromkeys(
        (
            *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand"),
            *("Tile", "Slice", "Split", "Gather", "GatherElements", "GatherND"),
            f"{ML}.ArrayFeatureExtractor",
        ),
        slice(1),
    ),
}
# By op: an attribute with the strings that it looks for, and the one that takes integers instead.
_KEYS = {
    f"{ML}.LabelEncoder": ("keys_strings", "keys_int64s"),
    f"{ML}.OneHotEncoder": ("cats_strings", "cats_int64s"),
    "TfIdfVectorizer": ("pool_strings", "pool_int64s"),
}
# The same for the strings that its first output is made of.
_LABELS = {
    f"{ML}.LabelEncoder": ("values_strings", "values_int64s"),
    f"{ML}.LinearClassifier": ("classlabels_strings", "classlabels_ints"),
    f"{ML}.SVMClassifier": ("classlabels_strings", "classlabels_ints"),
    f"{ML}.TreeEnsembleClassifier": ("classlabels_strings", "classlabels_int64s"),
}
_EQUAL_TAKES_STRINGS = 19


class CodedGraph(NamedTuple):
    """A graph on codes. `encoders` and `decoders` are its nodes that convert to and from them."""

    graph: Graph
    vocabulary: dict[str, int]
    encoders: set[Node]
    decoders: set[Node]


class _CodedNode(NamedTuple):
    """A node that reads codes at some `inputs`, and gives them at its first so many `outputs`."""

    node: Node
    inputs: slice
    outputs: int


def on_codes(graph: Graph) -> CodedGraph:
    """Rewrite the graph, but not its subgraphs. Its inputs and outputs stay."""
    return _Coder(graph).coded()


class _Coder:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._vocabulary = graph, dict[str, int]()
        self._constants = {
            name: self._tensor_codes(value)
            for name, value in graph.constants.items()
            if _is_text(value) and name not in graph.inputs
        }
        # The values that hold no string but the vocabulary's, so that they can be decoded.
        self._known = set(self._constants)
        self._coded: dict[Node, _CodedNode] = {}

    def coded(self) -> CodedGraph:
        graph = self._graph
        for node in graph.nodes:
            if coded := self._lookup(node) or self._of_known(node):
                self._coded[node] = coded
                self._known.update(node.outputs[: coded.outputs])
        if not self._coded:
            return CodedGraph(graph, {}, set(), set())
        # Other strings are encoded as early as can be, so that kernels move their codes.
        wanted = set[str]()
        for node in reversed(graph.nodes):
            if node.full_op in MOVERS and not wanted.isdisjoint(node.outputs):
                self._coded[node] = _CodedNode(node, MOVERS[node.full_op], len(node.outputs))
            if coded := self._coded.get(node):
                wanted.update(node.inputs[coded.inputs])
        return self._rewritten(wanted | self._known)

    def _rewritten(self, with_codes: set[str]) -> CodedGraph:
        graph, names = self._graph, Names(self._graph.all_names())
        codes = {name: names.fresh(f"{name}/codes") for name in sorted(with_codes - {""})}
        strings, numbers = tuple(self._vocabulary), tuple(self._vocabulary.values())
        encoding = {"keys_strings": strings, "values_int64s": numbers, "default_int64": UNKNOWN}
        decoding = {"keys_int64s": numbers, "values_strings": strings}
        nodes, encoders, decoders = list[Node](), set[Node](), set[Node]()

        def encode(values: Iterable[str]) -> None:
            for name in (name for name in values if name in codes and name not in self._constants):
                nodes.append(Node("LabelEncoder", (name,), (codes[name],), encoding, 2, ML))
                encoders.add(nodes[-1])

        encode(dict.fromkeys((*graph.inputs, *graph.constants)))
        for node in graph.nodes:
            if node.full_op in ("Shape", "Size") and codes.keys() & node.inputs:
                self._coded[node] = _CodedNode(node, slice(1), 0)
            if (coded := self._coded.get(node)) is None:
                nodes.append(node)
                encode(node.outputs)
                continue
            inputs, given = list(node.inputs), node.outputs[: coded.outputs]
            inputs[coded.inputs] = [codes.get(name, "") for name in inputs[coded.inputs]]
            outputs = [codes.get(name) or names.fresh("codes") for name in given]
            outputs += node.outputs[len(given) :]
            changes: dict[str, Any] = {"name": node.label, "origin": node.source}
            nodes.append(replace(coded.node, inputs=(*inputs,), outputs=(*outputs,), **changes))
            encode(node.outputs[len(given) :])
            if not self._known.issuperset(given):
                nodes.append(node)  # For whatever needs the real strings.
                continue
            for name in filter(None, given):
                nodes.append(Node("LabelEncoder", (codes[name],), (name,), decoding, 2, ML))
                decoders.add(nodes[-1])
        constants = {**graph.constants, **{codes[n]: x for n, x in self._constants.items()}}
        graph = pruned(replace(graph, nodes=tuple(nodes), constants=constants))
        return CodedGraph(graph, self._vocabulary, encoders, decoders)

    def _of_known(self, node: Node) -> _CodedNode | None:
        """The node on codes, if it is a constant or works on strings of the vocabulary."""
        op, known = node.full_op, self._known
        if op == "Constant" and _is_text(value := node.attributes.get("value")):
            attributes = {**node.attributes, "value": self._tensor_codes(value)}
            return _CodedNode(replace(node, attributes=attributes), slice(0), 1)
        if known.isdisjoint(node.inputs):
            return None
        if op in MOVERS and known.issuperset(node.inputs[MOVERS[op]]):
            return _CodedNode(node, MOVERS[op], len(node.outputs))
        if op == "Cast" and node.attributes.get("to") == code_of_dtype(STRING):
            return _CodedNode(replace(node, op="Identity", attributes={}), slice(1), 1)
        if op == "Equal" and node.opset >= _EQUAL_TAKES_STRINGS:
            return _CodedNode(node, slice(None), 0)
        return None

    def _lookup(self, node: Node) -> _CodedNode | None:
        """The node on codes, if its attributes list strings to look for or to give."""
        if node.domain != ML and node.op != "TfIdfVectorizer":
            return None
        node = self._with_string_lists(node)
        attributes, op = dict(node.attributes), node.full_op
        reads, gives = (
            op in table and self._swap(attributes, *table[op]) for table in (_KEYS, _LABELS)
        )
        if gives and node.op == "LabelEncoder":
            (attributes["default_int64"],) = self._codes(
                [attributes.pop("default_string", "_Unused")]
            )
        if not (reads or gives):
            return None
        return _CodedNode(replace(node, attributes=attributes), slice(int(reads)), int(gives))

    def _swap(self, attributes: dict[str, Any], strings: str, integers: str) -> bool:
        """Turn a list of strings into one of codes, if that is the only list of the two."""
        if not attributes.get(strings) or attributes.get(integers):
            return False
        attributes[integers] = self._codes(attributes.pop(strings))
        return True

    def _with_string_lists(self, node: Node) -> Node:
        """Bring the other ways to write a LabelEncoder of strings into its usual form."""
        attributes = dict(node.attributes)
        if node.op == "LabelEncoder" and node.opset >= 2:
            for side in ("keys", "values"):
                if _is_text(tensor := attributes.get(f"{side}_tensor")):
                    del attributes[f"{side}_tensor"]
                    attributes[f"{side}_strings"] = (
                        *attributes.get(f"{side}_strings", ()),
                        *tensor.ravel(),
                    )
            default = attributes.get("default_tensor")
            if default is not None and attributes.get("values_strings"):
                if not _is_text(default) or default.size != 1:
                    raise GraphrunError("its default_tensor must be a single string")
                attributes["default_string"] = attributes.pop("default_tensor").item()
            return replace(node, attributes=attributes)
        if node.op not in ("LabelEncoder", "CategoryMapper"):
            return node
        # These map either way, by their input's dtype.
        strings = attributes.pop("classes_strings", ()) or attributes.pop("cats_strings", ())
        numbers = attributes.pop("cats_int64s", ())
        numbers = tuple(range(len(strings))) if node.op == "LabelEncoder" else numbers
        dtype = getattr(self._types.get(node.inputs[0]), "dtype", None)
        if dtype is None or dtype not in (STRING, np.int64) or not strings:
            return node
        sides = ("keys", "values") if dtype == STRING else ("values", "keys")
        attributes |= {f"{sides[0]}_strings": strings, f"{sides[1]}_int64s": numbers}
        return replace(node, op="LabelEncoder", attributes=attributes, opset=2)

    @cached_property
    def _types(self) -> Any:
        from graphrun.inference import inferred  # Slow to import.

        return inferred(self._graph).types

    def _codes(self, strings: Sequence[str]) -> tuple[int, ...]:
        return tuple([self._vocabulary.setdefault(x, len(self._vocabulary)) for x in strings])

    def _tensor_codes(self, tensor: Tensor) -> Tensor:
        return np.array(self._codes(tensor.ravel().tolist()), np.int64).reshape(tensor.shape)


def _is_text(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, np.ndarray) and value.dtype == STRING
