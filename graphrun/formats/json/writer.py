"""Our graph to the JSON graph format: a line for each node, and large weights alongside."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf import json_format

from graphrun.formats.json.spec import ATTRIBUTE_KINDS, VERSION
from graphrun.formats.storage.atomic import write_bytes, write_with_weights
from graphrun.formats.tensors.json_values import flat_data, string_to_json
from graphrun.formats.tensors.safetensors_file import METADATA, write_safetensors
from graphrun.ir import (
    AttributeRef,
    EmptyList,
    Function,
    Graph,
    MapType,
    Node,
    Notes,
    OptionalType,
    Program,
    SequenceType,
    SparseTensor,
    Tensor,
    TensorType,
    Type,
)
from graphrun.ir.dtypes import STRING, dtype_name
from graphrun.ir.graph import NO_NOTES
from graphrun.ir.names import Names

# A model stays in one file unless a tensor has more elements than the first of these. Once there
# is a weights file, it takes all that have more than the second.
_ONE_FILE_UP_TO, _INLINE_UP_TO = 1024, 32
_KIND_NAMES = {code: name for name, code in ATTRIBUTE_KINDS.items()}
_one_line = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


class _MultilineObject(dict[str, Any]):
    """An object that is written with a line for each key."""


class _Lines(list[Any]):
    """A list that is written with a line for each item."""


class _Text(str):
    """A value that is already JSON."""


def write_json(program: Program, path: Path) -> list[Path]:
    largest = max(_sizes(program), default=0)
    writer = _JsonWriter(_INLINE_UP_TO if largest > _ONE_FILE_UP_TO else _ONE_FILE_UP_TO)
    document = writer.program(program)

    def text(weights: str | None = None) -> bytes:
        head = _MultilineObject(graphrun=VERSION, **_non_empty(weights=weights))
        return f"{_layout(_MultilineObject(head | document))}\n".encode(errors="backslashreplace")

    if writer.weights:
        return write_with_weights(
            path, ".safetensors", lambda f: write_safetensors(f, writer.weights), text
        )
    write_bytes(path, text())
    return [path]


def _sizes(program: Program) -> Iterator[int]:
    for top in (program.graph, *(function.body for function in program.functions)):
        for graph in top.walk():
            attributes = (value for node in graph.nodes for value in node.attributes.values())
            for value in (*graph.constants.values(), *attributes):
                values = value.values if isinstance(value, SparseTensor) else value
                yield len(values) if isinstance(values, tuple) else getattr(values, "size", 1)


def _layout(value: Any, indent: str = "") -> str:
    if isinstance(value, _Text):
        return value
    if not (isinstance(value, _MultilineObject | _Lines) and value):
        return _one_line(value)
    inner = indent + "  "
    if isinstance(value, _MultilineObject):
        lines = (f"{inner}{_one_line(key)}: {_layout(item, inner)}" for key, item in value.items())
    else:
        lines = (inner + _layout(item, inner) for item in value)
    opening, closing = "{}" if isinstance(value, _MultilineObject) else "[]"
    return f"{opening}\n" + ",\n".join(lines) + f"\n{indent}{closing}"


def _non_empty(**entries: Any) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if value}


def _notes(notes: Notes, message: Any) -> dict[str, Any]:
    if not notes:
        return {}
    return _non_empty(
        doc=notes.doc,
        metadata=dict(notes.metadata),
        attribute_docs=dict(notes.attribute_docs),
        onnx=json_format.MessageToDict(message.FromString(notes.extra)),
    )


def _op(domain: str, name: str) -> dict[str, str]:
    if "." in name:
        return {"op": name, "domain": domain}
    return {"op": f"{domain}.{name}" if domain else name}


def _opsets(opsets: Mapping[str, int]) -> dict[str, Any]:
    others = {domain: version for domain, version in opsets.items() if domain}
    return {"opset": opsets.get(""), **_non_empty(opsets=others)}


def type_to_json(kind: Type | None) -> dict[str, Any]:
    match kind:
        case TensorType(dtype, shape, sparse, denotation, dim_denotations):
            return {
                "dtype": None if dtype is None else dtype_name(dtype),
                **({} if shape is None else {"shape": list(shape)}),
                **_non_empty(sparse=sparse, denotation=denotation, dim_denotations=dim_denotations),
            }
        case SequenceType(element):
            return {"sequence": type_to_json(element)}
        case OptionalType(element):
            return {"optional": type_to_json(element)}
        case MapType(key, value):
            return {"map": {"key": dtype_name(key), "value": type_to_json(value)}}
    return {}


def _declarations(graph: Graph, names: Any) -> _MultilineObject:
    return _MultilineObject(
        {
            name: type_to_json(graph.types.get(name))
            | _notes(graph.value_notes.get(name, NO_NOTES), onnx.ValueInfoProto)
            for name in names
        }
    )


class _JsonWriter:
    def __init__(self, inline_up_to: int) -> None:
        self.weights: dict[str, Tensor] = {}
        self._keys = Names([METADATA, ""])
        self._inline_up_to = inline_up_to
        self._opsets: Mapping[str, int] = {}

    def program(self, program: Program) -> dict[str, Any]:
        self._opsets = program.opsets
        graph = self._graph(program.graph, is_main=True)
        functions = _Lines(self._function(f, program.opsets) for f in program.functions)
        return {
            **_opsets(program.opsets),
            **_non_empty(
                ir_version=program.ir_version,
                producer_name=program.producer_name,
                producer_version=program.producer_version,
                domain=program.domain,
                model_version=program.model_version,
                graph_notes=_notes(program.graph.notes, onnx.GraphProto),
            ),
            **_notes(program.notes, onnx.ModelProto),
            **graph,
            **_non_empty(functions=functions),
        }

    def _function(self, function: Function, model_opsets: Mapping[str, int]) -> _MultilineObject:
        self._opsets = {**model_opsets, **function.opsets}
        defaults = {
            key: None if value is None else self._attribute(value, f"{function.name}.{key}")
            for key, value in function.attributes.items()
        }
        return _MultilineObject(
            **_op(function.domain, function.name),
            **_non_empty(
                overload=function.overload, **_opsets(function.opsets), attributes=defaults
            ),
            **_notes(function.body.notes, onnx.FunctionProto),
            **self._graph(function.body),
        )

    def _graph(self, graph: Graph, is_main: bool = False) -> dict[str, Any]:
        inputs = _declarations(graph, graph.inputs)
        others = dict.fromkeys(n for n in (*graph.types, *graph.value_notes) if n not in inputs)
        constants = _MultilineObject(
            {n: self._tensor(value, n) for n, value in graph.constants.items()}
        )
        nodes: Iterator[Any] = map(self._node, graph.nodes)
        if is_main:  # A node's text takes a fraction of the memory of its dict.
            nodes = (x if type(x) is _MultilineObject else _Text(_one_line(x)) for x in nodes)
        return {
            **_non_empty(
                name=graph.name,
                inputs=inputs if any(inputs.values()) else list(inputs),
                constants=constants,
            ),
            "nodes": _Lines(nodes),
            "outputs": graph.outputs,
            **_non_empty(types=_declarations(graph, others)),
        }

    def _node(self, node: Node) -> dict[str, Any]:
        kind = _MultilineObject if node.subgraphs else dict
        attributes = kind(
            (key, self._attribute(value, f"{node.label}.{key}", shorten=node.is_standard))
            for key, value in node.attributes.items()
        )
        return kind(
            **_op(node.domain, node.op),
            inputs=node.inputs,
            outputs=node.outputs,
            **_non_empty(attributes=attributes, name=node.name, overload=node.overload),
            **({} if node.opset == self._opsets.get(node.domain, 1) else {"opset": node.opset}),
            **_notes(node.notes, onnx.NodeProto),
        )

    def _attribute(self, value: Any, key: str, shorten: bool = False) -> Any:
        """The plain value where that shows its type, and otherwise with the type stated."""
        if isinstance(value, AttributeRef):
            return {"ref": value.name, **_non_empty(type=_KIND_NAMES.get(value.kind))}
        if isinstance(value, EmptyList):
            return {"type": _KIND_NAMES[value.kind], "value": []}
        if type(value) is int:
            return value
        is_list = isinstance(value, tuple)
        items = value if is_list else (value,)
        stated = None
        if items and all(isinstance(item, int | float | np.number) for item in items):
            has_floats = any(isinstance(item, float | np.floating) for item in items)
            array = np.array(items, np.float64 if has_floats else np.int64)
            if len(items) > self._inline_up_to:
                kind = "floats" if has_floats else "ints"
                return {"type": kind, "weights": self._store(_as_float32_if_exact(array), key)}
            plain = flat_data(_as_float32_if_exact(array) if shorten else array)
            stated = None if all(map(math.isfinite, items)) else "float"
        elif len(items) > self._inline_up_to and isinstance(items[0], str):
            return {"type": "strings", "weights": self._store(np.array(items, STRING), key)}
        else:
            plain = [self._item(item, key) for item in items]
            stated = "type_proto" if any(isinstance(item, Type) for item in items) else None
        result = plain if is_list else plain[0]
        return {"type": stated + "s" * is_list, "value": result} if stated else result

    def _item(self, item: Any, key: str) -> Any:
        if isinstance(item, str):
            return string_to_json(item)
        if isinstance(item, Graph):
            return _MultilineObject(**_notes(item.notes, onnx.GraphProto), **self._graph(item))
        return type_to_json(item) if isinstance(item, Type) else self._tensor(item, key)

    def _tensor(self, tensor: Tensor | SparseTensor, key: str) -> dict[str, Any]:
        if isinstance(tensor, SparseTensor):
            indices = self._tensor(tensor.indices, f"{key}.indices")
            return self._tensor(tensor.values, key) | {"shape": tensor.shape, "indices": indices}
        head = {"dtype": dtype_name(tensor.dtype), "shape": tensor.shape}
        if tensor.size > self._inline_up_to:
            return head | {"weights": self._store(tensor, key)}
        return head | {"data": flat_data(tensor)}

    def _store(self, array: Tensor, key: str) -> str:
        key = self._keys.fresh(key)
        self.weights[key] = array
        return key


def _as_float32_if_exact(array: Tensor) -> Tensor:
    """Floats as float32, if that is what they are."""
    if array.dtype.kind != "f":
        return array
    with np.errstate(all="ignore"):
        narrow = array.astype(np.float32)
    return narrow if np.array_equal(narrow, array, equal_nan=True) else array
