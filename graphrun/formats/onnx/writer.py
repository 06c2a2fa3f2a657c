"""Our graph to ONNX's protobuf messages."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import AttributeProto, helper

from graphrun.errors import GraphrunError
from graphrun.formats.tensors.raw import raw_chunks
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
from graphrun.ir.dtypes import STRING, code_of_dtype
from graphrun.ir.schemas import schema_of

# Gets each tensor's message, with its name, dtype and shape, and the array. If it returns True it
# has put the data elsewhere, and the array is not read.
Store: TypeAlias = Callable[[onnx.TensorProto, Tensor], bool]

_KINDS: dict[Any, str] = {
    int | np.integer: "INT",
    int | float | np.number: "FLOAT",
    str: "STRING",
    np.ndarray: "TENSOR",
    SparseTensor: "SPARSE_TENSOR",
    Graph: "GRAPH",
    Type: "TYPE_PROTO",
}
_SINGLE_FIELDS = {
    "INT": "i",
    "FLOAT": "f",
    "STRING": "s",
    "TENSOR": "t",
    "SPARSE_TENSOR": "sparse_tensor",
    "GRAPH": "g",
    "TYPE_PROTO": "tp",
}


def to_proto(program: Program, store: Store | None = None) -> onnx.ModelProto:
    """Convert a program to a ModelProto. Nothing is lowered, converted or checked."""
    model = onnx.ModelProto()
    _write_opsets(model, program.opsets, program.graph)
    model.ir_version = program.ir_version or least_ir_version(program)
    for field in ("producer_name", "producer_version", "domain", "model_version"):
        if value := getattr(program, field):
            setattr(model, field, value)
    _write_notes(model, program.notes)
    writer = _OnnxWriter(store)
    writer.graph(model.graph, program.graph)
    for function in program.functions:
        writer.function(model.functions.add(), function)
    return model


def least_ir_version(program: Program) -> int:
    """The oldest version of the file format that has the program's opsets and features."""
    imports = [helper.make_opsetid(*entry) for entry in program.opsets.items()]
    for_opsets = helper.find_min_ir_version_for(imports, ignore_unknown=True)
    # From 4, constants need not be inputs. 10 completed functions.
    return max(for_opsets, 10 if program.functions else 4)


def node_proto(node: Node) -> onnx.NodeProto:
    proto = onnx.NodeProto()
    _OnnxWriter(None).node(proto, node)
    return proto


def tensor_proto(array: Tensor, name: str = "") -> onnx.TensorProto:
    proto = onnx.TensorProto()
    _OnnxWriter(None).tensor(proto, array, name)
    return proto


def type_proto(kind: Type | None) -> onnx.TypeProto:
    proto = onnx.TypeProto()
    _write_type(proto, kind)
    return proto


def raw_data(array: Tensor) -> bytes:
    """The bytes that ONNX stores for a tensor of numbers."""
    return b"".join(raw_chunks(array))


def _write_type(proto: onnx.TypeProto, kind: Type | None) -> None:
    match kind:
        case TensorType(dtype, shape, sparse):
            tensor = proto.sparse_tensor_type if sparse else proto.tensor_type
            tensor.elem_type = 0 if dtype is None else code_of_dtype(dtype)
            if shape is not None:
                tensor.shape.SetInParent()
            if kind.denotation:
                proto.denotation = kind.denotation
            for dim in shape or ():
                tensor.shape.dim.add(**{"dim_param" if isinstance(dim, str) else "dim_value": dim})
            for written, meaning in zip(tensor.shape.dim, kind.dim_denotations, strict=False):
                if meaning:
                    written.denotation = meaning
        case SequenceType(element):
            proto.sequence_type.SetInParent()
            _write_type(proto.sequence_type.elem_type, element)
        case OptionalType(element):
            proto.optional_type.SetInParent()
            _write_type(proto.optional_type.elem_type, element)
        case MapType(key, value):
            proto.map_type.key_type = code_of_dtype(key)
            _write_type(proto.map_type.value_type, value)


def _write_notes(proto: Any, notes: Notes | None) -> None:
    if notes:
        if notes.doc:
            proto.doc_string = notes.doc
        for key, value in notes.metadata.items():
            proto.metadata_props.add(key=key, value=value)
        proto.MergeFromString(notes.extra)


def _write_opsets(proto: Any, declared: Mapping[str, int], graph: Graph) -> None:
    opsets = dict(declared)
    for node in graph.all_nodes():
        opsets.setdefault(node.domain, node.opset)
    for domain, version in opsets.items():
        proto.opset_import.add(domain=domain, version=version)


def _write_infos(infos: Any, graph: Graph, names: Any) -> None:
    for name in names:
        info = infos.add(name=name)
        _write_type(info.type, graph.types.get(name))
        _write_notes(info, graph.value_notes.get(name))


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _attribute_kind(name: str, items: tuple[Any, ...], declared: str) -> str:
    """The kind of an attribute's items: the declared one if they fit it, or else their own."""
    found = set(map(type, items))  # A forest's lists are long.
    fitting = [kind for types, kind in _KINDS.items() if all(issubclass(x, types) for x in found)]
    if not fitting:
        raise GraphrunError(f"ONNX cannot hold the attribute {name!r}: {repr(items)[:60]}.")
    return declared if declared in fitting else fitting[0]


class _OnnxWriter:
    """Fills messages in place, as building and then copying them would hold weights twice."""

    def __init__(self, store: Store | None) -> None:
        self._store = store

    def graph(self, proto: onnx.GraphProto, graph: Graph) -> None:
        proto.name = graph.name or "graph"  # ONNX requires a name.
        _write_notes(proto, graph.notes)
        for node in graph.nodes:
            self.node(proto.node.add(), node)
        edge = {*graph.inputs, *graph.outputs}
        noted = (name for name in graph.value_notes if name not in graph.constants)
        inner = dict.fromkeys(name for name in (*graph.types, *noted) if name not in edge)
        _write_infos(proto.input, graph, graph.inputs)
        _write_infos(proto.output, graph, graph.outputs)
        _write_infos(proto.value_info, graph, inner)
        for name, constant in graph.constants.items():
            if isinstance(constant, SparseTensor):
                self.sparse(proto.sparse_initializer.add(), constant, name)
                continue
            self.tensor(proto.initializer.add(), constant, name)
            if name not in edge and name not in inner:
                _write_notes(proto.initializer[-1], graph.value_notes.get(name))

    def function(self, proto: onnx.FunctionProto, function: Function) -> None:
        body = function.body
        proto.name, proto.domain = function.name, function.domain
        if function.overload:
            proto.overload = function.overload
        proto.input.extend(body.inputs)
        proto.output.extend(body.outputs)
        _write_opsets(proto, function.opsets, body)
        _write_notes(proto, body.notes)
        _write_infos(proto.value_info, body, body.types)
        for name, default in function.attributes.items():
            if default is None:
                proto.attribute.append(name)
            else:
                self.attribute(proto.attribute_proto.add(), name, default)
        for name, constant in body.constants.items():  # A function has no initializers.
            key = "sparse_value" if isinstance(constant, SparseTensor) else "value"
            self.node(proto.node.add(), Node("Constant", (), (name,), {key: constant}))
        for node in body.nodes:
            self.node(proto.node.add(), node)

    def node(self, proto: onnx.NodeProto, node: Node) -> None:
        proto.op_type = node.op
        proto.input.extend(node.inputs)
        proto.output.extend(node.outputs)
        for field in ("name", "domain", "overload"):
            if text := getattr(node, field):
                setattr(proto, field, text)
        _write_notes(proto, node.notes)
        schema = schema_of(node.domain, node.op, node.opset) if node.attributes else None
        formals = schema.attributes if schema else {}
        for name, value in node.attributes.items():
            declared = formals[name].type.name.removesuffix("S") if name in formals else ""
            self.attribute(proto.attribute.add(), name, value, declared)
            if name in node.notes.attribute_docs:
                proto.attribute[-1].doc_string = node.notes.attribute_docs[name]

    def attribute(self, proto: AttributeProto, name: str, value: Any, declared: str = "") -> None:
        proto.name = name
        if isinstance(value, AttributeRef):
            proto.ref_attr_name, proto.type = value.name, value.kind  # type: ignore[assignment]
            return
        if isinstance(value, EmptyList):
            proto.type = value.kind  # type: ignore[assignment]
            return
        is_list = isinstance(value, tuple)
        items = value if is_list else (value,)
        kind = _attribute_kind(name, items, declared)
        proto.type = getattr(AttributeProto, f"{kind}S" if is_list else kind)
        field = f"{kind.lower()}s" if is_list else _SINGLE_FIELDS[kind]
        plain: Any = {"INT": int, "FLOAT": float, "STRING": _bytes}.get(kind)
        if plain and is_list:
            getattr(proto, field).extend(map(plain, items))
        elif plain:
            setattr(proto, field, plain(value))
        else:
            writers = {"TENSOR": self.tensor, "SPARSE_TENSOR": self.sparse, "GRAPH": self.graph}
            write: Any = writers.get(kind, _write_type)
            for item in items:
                write(getattr(proto, field).add() if is_list else getattr(proto, field), item)

    def sparse(self, proto: onnx.SparseTensorProto, sparse: SparseTensor, name: str = "") -> None:
        self.tensor(proto.values, sparse.values, name)
        self.tensor(proto.indices, sparse.indices)
        proto.dims.extend(sparse.shape)

    def tensor(self, proto: onnx.TensorProto, array: Tensor, name: str = "") -> None:
        if name:
            proto.name = name
        proto.data_type = code_of_dtype(array.dtype)
        proto.dims.extend(array.shape)
        if array.dtype == STRING:
            proto.string_data.extend(x if type(x) is bytes else _bytes(x) for x in array.ravel())
        elif not (self._store and self._store(proto, array)):
            proto.raw_data = raw_data(array)
