"""The JSON graph format to our graph. Each mistake is reported with its place in the document."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from msgspec import UNSET

from graphrun.errors import GraphrunError, listing, located, require, suggestion
from graphrun.formats.json.lookup import OpLookup
from graphrun.formats.json.parts import Tensors, as_float32, plain_items, read_notes, read_type
from graphrun.formats.json.spec import (
    ATTRIBUTE_KINDS,
    VERSION,
    AttributeSpec,
    FunctionSpec,
    GraphSpec,
    ModelSpec,
    NodeSpec,
    TensorSpec,
    TypeSpec,
    parsed,
    shown,
)
from graphrun.formats.onnx.reader import check_depth, domain_named
from graphrun.formats.storage.json_text import child
from graphrun.ir import (
    AttributeRef,
    EmptyList,
    Function,
    Graph,
    Node,
    Program,
    SparseTensor,
    TensorType,
    sorted_graph,
)
from graphrun.ir.graph import NO_NOTES
from graphrun.limits import check_deadline


def read_json_graph(document: dict[str, Any], path: Path | None, ops: OpLookup | None) -> Program:
    version = document.get("graphrun")
    if isinstance(version, int | float) and version > VERSION:
        raise GraphrunError(
            f"graphrun: the file is in version {shown(version)} of the JSON graph format, which is "
            f"newer than the version {VERSION} that this graphrun reads. Upgrade graphrun."
        )
    spec = parsed(document, ModelSpec, "")
    program = _JsonReader(spec, path, ops).program()
    try:
        return _sorted(program)
    except GraphrunError:
        # Nodes need no names in this format, so the message had better give their places.
        _sorted(_JsonReader(spec, path, ops, named_by_place=True).program())
        raise


def _sorted(program: Program) -> Program:
    functions = tuple(replace(f, body=sorted_graph(f.body)) for f in program.functions)
    return replace(program, graph=sorted_graph(program.graph), functions=functions)


def _domain_and_name(spec: NodeSpec | FunctionSpec) -> tuple[str, str]:
    domain, _, name = spec.op.rpartition(".") if spec.domain is None else (spec.domain, "", spec.op)
    return domain_named(domain), name


def _opsets(spec: ModelSpec | FunctionSpec) -> dict[str, int]:
    default = {} if spec.opset is None else {"": spec.opset}
    return default | {domain_named(domain): version for domain, version in spec.opsets.items()}


@dataclass(frozen=True)
class _OpsetScope:
    opsets: dict[str, int]
    depth: int = 0
    function: FunctionSpec | None = None


class _JsonReader:
    def __init__(
        self, spec: ModelSpec, path: Path | None, ops: OpLookup | None, named_by_place: bool = False
    ) -> None:
        self._spec, self._ops, self._named_by_place = spec, ops, named_by_place
        self._tensors = Tensors(path, spec.weights)
        self._functions = {(*_domain_and_name(f), f.overload): f for f in spec.functions}
        self._unknown: dict[str, str] = {}
        self._known_kinds: dict[tuple[str, int], Mapping[str, str | None] | None] = {}
        self._checked: set[object] = set()

    def program(self) -> Program:
        spec = self._spec
        require(len(self._functions) == len(spec.functions), "functions: one is defined twice.")
        opsets = _opsets(spec)
        graph = self._graph(spec, _OpsetScope(opsets), "")
        functions = tuple(
            self._function(function, opsets, f"functions[{at}]")
            for at, function in enumerate(spec.functions)
        )
        if self._unknown:
            raise GraphrunError(
                "\n".join(self._unknown.values())
                + "\n`graphrun ops` lists the known ops; --plugin adds your own."
            )
        return Program(
            replace(graph, notes=read_notes(spec.graph_notes, onnx.GraphProto, "graph_notes")),
            opsets,
            functions,
            spec.ir_version,
            spec.producer_name,
            spec.producer_version,
            spec.domain,
            spec.model_version,
            read_notes(spec, onnx.ModelProto, ""),
        )

    def _function(self, spec: FunctionSpec, opsets: dict[str, int], place: str) -> Function:
        require(not spec.constants, f"{place}.constants: in a function, use Constant nodes.")
        scope = _OpsetScope(opsets | _opsets(spec), function=spec)
        body = self._graph(spec, scope, place)
        defaults = {
            key: None if value is None else self._attribute(value, None, scope, f"{place}.{key}")
            for key, value in spec.attributes.items()
        }
        own = _opsets(spec)
        for node in body.all_nodes():
            own.setdefault(node.domain, scope.opsets[node.domain])
        body = replace(body, notes=read_notes(spec, onnx.FunctionProto, place))
        return Function(*_domain_and_name(spec), body, defaults, own, spec.overload)

    def _graph(self, spec: GraphSpec, scope: _OpsetScope, place: str) -> Graph:
        with located(place[:200]):
            check_depth(scope.depth)
        types, notes = {}, {}
        for section in ("types", "outputs", "inputs"):
            entries = getattr(spec, section)
            for name, entry in entries.items() if isinstance(entries, dict) else ():
                where = child(child(place, section), name)
                if declared := read_type(entry, where):
                    types[name] = declared
                if found := read_notes(entry, onnx.ValueInfoProto, where):
                    notes[name] = found
        constants = {
            name: self._tensors.read(entry, child(child(place, "constants"), name))
            for name, entry in spec.constants.items()
        }
        within = child(place, "nodes")
        nodes = (self._node(node, scope, f"{within}[{at}]") for at, node in enumerate(spec.nodes))
        return Graph(
            tuple(nodes),
            tuple(spec.inputs),
            tuple(spec.outputs),
            constants,
            types,
            spec.name,
            read_notes(spec, onnx.GraphProto, place) if type(spec) is GraphSpec else NO_NOTES,
            notes,
        )

    def _node(self, spec: NodeSpec, scope: _OpsetScope, place: str) -> Node:
        check_deadline()
        domain, op = _domain_and_name(spec)
        if domain not in scope.opsets:
            require(domain or spec.opset, f'{place}: ONNX\'s own ops need a top-level "opset".')
            scope.opsets[domain] = spec.opset or 1
        node = Node(
            op,
            tuple([name or "" for name in spec.inputs]),
            tuple([name or "" for name in spec.outputs]),
            {},
            scope.opsets[domain] if spec.opset is None else spec.opset,
            domain,
            spec.name,
            spec.overload,
            read_notes(spec, onnx.NodeProto, place, spec.attribute_docs),
        )
        attributes = {}
        function = self._functions.get((domain, op, spec.overload))
        kinds = dict.fromkeys(function.attributes) if function else self._kinds(node, place)
        # ONNX's floats are float32. An op that is lowered before export can have all the digits.
        lowered = kinds is not None and not function and not node.is_standard
        for key, value in spec.attributes.items():
            where = child(f"{place}.attributes", key)
            if kinds is not None and key not in kinds and self._is_strict:
                hint = suggestion(key, kinds) or f" Its attributes: {listing(kinds)}."
                version = "" if domain else f" at opset {node.opset}"
                raise GraphrunError(f"{where}: {spec.op} has no attribute {key!r}{version}.{hint}")
            kind = (kinds or {}).get(key)
            attributes[key] = self._attribute(value, kind and kind.lower(), scope, where, lowered)
        node = replace(node, attributes=attributes) if attributes else node
        if kinds is not None and not function:
            self._check(node, place)
        return replace(node, name=f"{place}: {node.label}") if self._named_by_place else node

    @property
    def _is_strict(self) -> bool:
        return self._ops is not None and self._ops.strict

    def _kinds(self, node: Node, place: str) -> Mapping[str, str | None] | None:
        if self._ops is None:
            return None
        if (op := (node.full_op, node.opset)) not in self._known_kinds:
            with located(place):
                self._known_kinds[op] = self._ops.attribute_kinds(*op)
        kinds = self._known_kinds[op]
        if kinds is None and self._is_strict and node.full_op not in self._unknown:
            hint = self._ops.hint(node)
            self._unknown[node.full_op] = f"{place}.op: unknown op {node.full_op!r}.{hint}"
        return kinds

    def _check(self, node: Node, place: str) -> None:
        """Have the node's arity and required attributes checked now, while its place is known."""
        form = (
            node.full_op,
            node.opset,
            *map(bool, node.inputs),
            len(node.outputs),
            *node.attributes,
        )
        is_complete = not any(isinstance(v, AttributeRef) for v in node.attributes.values())
        if self._ops and self._is_strict and is_complete and form not in self._checked:
            with located(place):
                self._ops.check(node)
            self._checked.add(form)

    def _attribute(
        self, value: Any, kind: str | None, scope: _OpsetScope, place: str, exact: bool = False
    ) -> Any:
        """Read an attribute. `kind` is the type that the op gives the attribute, if it does."""
        if isinstance(value, dict) and not value.keys().isdisjoint(("type", "ref")):
            spec = parsed(value, AttributeSpec, place)
            kind = spec.type or kind
            if kind is not None and kind not in ATTRIBUTE_KINDS:
                hint = suggestion(kind, ATTRIBUTE_KINDS)
                raise GraphrunError(f"{place}.type: unknown attribute type {kind!r}.{hint}")
            if spec.ref is not None:
                return _reference(spec.ref, kind, scope, place)
            require(
                spec.value is not UNSET or spec.weights, f"{place}: the key 'value' is missing."
            )
            value = self._tensors.stored(spec.weights, place) if spec.weights else spec.value
        if isinstance(value, np.ndarray | np.generic) and kind not in (None, "tensor"):
            value = value.tolist()
        kind = kind or _own_kind(value, place)
        is_list = kind.endswith("s")
        if is_list != isinstance(value, list | tuple):
            wanted = f"a list of {kind}, in brackets" if is_list else f"a single {kind}"
            if kind == "tensor":
                wanted = 'a tensor, such as {"dtype": "float32", "data": [1, 2]}'
            raise GraphrunError(f"{place}: it must be {wanted}, but is {shown(value)}.")
        items = self._items(list(value) if is_list else [value], kind, scope, place)
        if kind.startswith("float") and not exact:
            items = as_float32(items, place)
        return (tuple(items) or EmptyList.of(ATTRIBUTE_KINDS[kind])) if is_list else items[0]

    def _items(self, items: list[Any], kind: str, scope: _OpsetScope, place: str) -> list[Any]:
        single = kind.removesuffix("s")
        if single in ("int", "float", "string"):
            return plain_items(items, single, place)
        places = [place] if single == kind else [child(place, at) for at in range(len(items))]
        return [self._item(item, single, scope, at) for item, at in zip(items, places, strict=True)]

    def _item(self, item: Any, kind: str, scope: _OpsetScope, place: str) -> Any:
        if kind == "graph":
            inner = replace(scope, depth=scope.depth + 1)
            return self._graph(parsed(item, GraphSpec, place), inner, place)
        if kind == "type_proto":
            return read_type(parsed(item, TypeSpec, place), place) or TensorType(None)
        tensor = self._tensors.read(parsed(item, TensorSpec, place), place)
        is_sparse = isinstance(tensor, SparseTensor)
        wanted = "dense" if is_sparse else "sparse, with indices"
        require(is_sparse == (kind == "sparse_tensor"), f"{place}: the tensor must be {wanted}.")
        return tensor


def _reference(name: str, kind: str | None, scope: _OpsetScope, place: str) -> AttributeRef:
    if scope.function is None:
        raise GraphrunError(f"{place}.ref: only a node in a function can refer to an attribute.")
    if name not in scope.function.attributes:
        hint = suggestion(name, scope.function.attributes)
        raise GraphrunError(f"{place}.ref: the function has no attribute {name!r}.{hint}")
    return AttributeRef(name, ATTRIBUTE_KINDS.get(kind or "", 0))


def _own_kind(value: Any, place: str) -> str:
    """The type of an attribute that no schema describes."""
    if isinstance(value, list | tuple):
        kinds = {_own_kind(item, place) for item in value} or {"int"}
        kinds = {"float"} if kinds == {"int", "float"} else kinds
        is_uniform = len(kinds) == 1 and not min(kinds).endswith("s")
        require(is_uniform, f"{place}: a list must be flat, with items of one type.")
        return f"{kinds.pop()}s"
    if isinstance(value, dict):
        if "base64" in value:
            return "string"
        return "graph" if "nodes" in value else "sparse_tensor" if "indices" in value else "tensor"
    kinds_by_type = {int | np.integer: "int", float | np.floating: "float", str: "string"}
    for types, kind in kinds_by_type.items():
        if isinstance(value, types):
            return kind
    raise GraphrunError(f"{place}: an attribute cannot be {shown(value)}. Leave it out instead.")
