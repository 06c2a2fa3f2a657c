"""ONNX's protobuf messages to our graph."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto

from graphrun.errors import GraphrunError, LimitError, located, require
from graphrun.formats.onnx.unbind import with_standard_unbinds
from graphrun.formats.onnx.wire import parse_without_weights
from graphrun.formats.storage.external import ExternalFiles
from graphrun.formats.storage.files import MAP_FILES_FROM, refuse_foreign
from graphrun.formats.tensors.arrays import bytes_as_text
from graphrun.formats.tensors.protos import TensorReader
from graphrun.ir import (
    AttributeRef,
    Dim,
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
    sorted_graph,
)
from graphrun.ir.dtypes import dtype_of_code
from graphrun.ir.graph import NO_NOTES
from graphrun.limits import current_limits

# The oldest files, and some writers, leave an attribute's type to be told from the field it uses.
_KINDS_BY_FIELD = {
    "f": AttributeProto.FLOAT,
    "i": AttributeProto.INT,
    "s": AttributeProto.STRING,
    "t": AttributeProto.TENSOR,
    "g": AttributeProto.GRAPH,
    "floats": AttributeProto.FLOATS,
    "ints": AttributeProto.INTS,
    "strings": AttributeProto.STRINGS,
}


def read_binary(
    data: memoryview, path: Path | ExternalFiles | None, weights: bool = True
) -> Program:
    raw_data: Sequence[memoryview | None] = ()
    try:
        if len(data) < MAP_FILES_FROM:
            proto = onnx.ModelProto.FromString(data)  # type: ignore[arg-type]
        else:
            proto, raw_data = parse_without_weights(data)
    except (DecodeError, UnicodeDecodeError) as error:
        refuse_foreign(data)
        if "depth" in str(error).lower():
            raise LimitError("it nests deeper than protobuf allows, about 30 graphs.") from None
        raise GraphrunError("it is cut short or damaged, or is not an ONNX model.") from None
    if not proto.HasField("graph"):
        refuse_foreign(data)
    return from_proto(proto, path, weights, raw_data)


def from_proto(
    model: onnx.ModelProto,
    path: Path | ExternalFiles | None = None,
    weights: bool = True,
    raw_data: Sequence[memoryview | None] = (),
) -> Program:
    """Convert a ModelProto to a program.

    External data lies beside `path`, or comes from those files. `raw_data` is what
    `parse_without_weights` cut out.
    """
    require(model.HasField("graph"), "it holds no graph: it is cut short, or not an ONNX model.")
    opsets = _opsets(model.opset_import)
    if not opsets and model.ir_version in (1, 2):  # From before there were opsets.
        opsets = {"": 1}
    reader = _OnnxReader(TensorReader(path, weights))
    program = Program(
        graph=sorted_graph(reader.graph(model.graph, opsets, raw_data)),
        opsets=opsets,
        functions=tuple(reader.function(function, opsets) for function in model.functions),
        ir_version=model.ir_version,
        producer_name=_text(model.producer_name),
        producer_version=_text(model.producer_version),
        domain=_text(model.domain),
        model_version=model.model_version,
        notes=_notes(model, _preserved_fields(model, "training_info", "configuration")),
    )
    return with_standard_unbinds(program)


def check_depth(depth: int) -> None:
    if depth > (most := current_limits().max_depth):
        raise LimitError(f"it nests over {most} deep. If that is intended, raise --max-depth.")


def read_type(proto: onnx.TypeProto) -> Type | None:
    match kind := proto.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type":
            tensor = getattr(proto, kind)
            dims = tensor.shape.dim
            denotations = _texts([dim.denotation for dim in dims])
            return TensorType(
                dtype_of_code(tensor.elem_type) if tensor.elem_type else None,
                tuple(map(_dim, dims)) if tensor.HasField("shape") else None,
                kind == "sparse_tensor_type",
                _text(proto.denotation),
                denotations if any(denotations) else (),
            )
        case "sequence_type":
            return SequenceType(read_type(proto.sequence_type.elem_type))
        case "optional_type":
            return OptionalType(read_type(proto.optional_type.elem_type))
        case "map_type":
            key = dtype_of_code(proto.map_type.key_type)
            return MapType(key, read_type(proto.map_type.value_type))
    return None


def domain_named(name: str) -> str:
    """Normalize a domain: `ai.onnx` is another name of the default one."""
    return "" if name == "ai.onnx" else name


def _text(field: str | bytes) -> str:
    """Decode a name. Protobuf gives bytes for one that is not UTF-8, and those are escaped."""
    return field if isinstance(field, str) else field.decode(errors="backslashreplace")


def _texts(fields: Iterable[str | bytes]) -> tuple[str, ...]:
    """Decode names, and intern them, as one node's output is the next one's input."""
    return tuple([sys.intern(_text(field)) for field in fields])


def _dim(proto: onnx.TensorShapeProto.Dimension) -> Dim:
    # Some exporters write -1 for a size that varies.
    fixed = proto.HasField("dim_value") and proto.dim_value >= 0
    return proto.dim_value if fixed else _text(proto.dim_param) or None


def _opsets(imports: Sequence[onnx.OperatorSetIdProto]) -> dict[str, int]:
    for entry in imports:
        require(0 <= entry.version < 1 << 31, f"{entry.version} is not the version of an opset.")
    return {domain_named(_text(entry.domain)): entry.version for entry in imports}


def _preserved_fields(proto: Any, *fields: str) -> bytes:
    """The repeated `fields` of a message, which we have no use for but must not lose."""
    present = {name: getattr(proto, name) for name in fields if getattr(proto, name)}
    return type(proto)(**present).SerializeToString() if present else b""


def _notes(proto: Any, extra: bytes = b"", docs: Mapping[str, str] | None = None) -> Notes:
    if not (proto.doc_string or proto.metadata_props or extra or docs):
        return NO_NOTES
    metadata = {_text(entry.key): _text(entry.value) for entry in proto.metadata_props}
    return Notes(_text(proto.doc_string), metadata, docs or {}, extra)


def _declared(infos: Sequence[onnx.ValueInfoProto]) -> tuple[dict[str, Type], dict[str, Notes]]:
    types, all_notes = {}, {}
    for info in infos:
        extra = b""
        if declared := read_type(info.type):
            types[_text(info.name)] = declared
        elif info.type.HasField("opaque_type"):
            extra = onnx.ValueInfoProto(type=info.type).SerializeToString()
        if notes := _notes(info, extra):
            all_notes[_text(info.name)] = notes
    return types, all_notes


class _OnnxReader:
    def __init__(self, tensors: TensorReader) -> None:
        self._tensors = tensors
        self._depth = 0

    def graph(
        self,
        proto: onnx.GraphProto,
        opsets: Mapping[str, int],
        raw_data: Sequence[memoryview | None] = (),
    ) -> Graph:
        check_depth(self._depth)
        self._depth += 1
        nodes = tuple([self.node(node, opsets) for node in proto.node])
        self._depth -= 1
        constants: dict[str, Tensor | SparseTensor] = {
            _text(tensor.name): self._tensors.dense(tensor, raw_data[at] if raw_data else None)
            for at, tensor in enumerate(proto.initializer)
        }
        for sparse in proto.sparse_initializer:
            constants[_text(sparse.values.name)] = self._tensors.sparse(sparse)
        types, value_notes = _declared((*proto.value_info, *proto.output, *proto.input))
        constant_notes = {_text(t.name): notes for t in proto.initializer if (notes := _notes(t))}
        return Graph(
            nodes=nodes,
            inputs=_texts(info.name for info in proto.input),
            outputs=_texts(info.name for info in proto.output),
            constants=constants,
            types=types,
            name=_text(proto.name),
            notes=_notes(proto, _preserved_fields(proto, "quantization_annotation")),
            value_notes=constant_notes | value_notes,
        )

    def function(self, proto: onnx.FunctionProto, model_opsets: Mapping[str, int]) -> Function:
        own_opsets = _opsets(proto.opset_import)
        opsets = {**model_opsets, **own_opsets}
        with located(f"function {proto.name!r}"):
            types, value_notes = _declared(proto.value_info)
            body = Graph(
                nodes=tuple(self.node(node, opsets) for node in proto.node),
                inputs=_texts(proto.input),
                outputs=_texts(proto.output),
                types=types,
                notes=_notes(proto),
                value_notes=value_notes,
            )
            defaults = {_text(a.name): self.attribute(a, opsets) for a in proto.attribute_proto}
            return Function(
                domain_named(_text(proto.domain)),
                _text(proto.name),
                sorted_graph(body),
                dict.fromkeys(_texts(proto.attribute)) | defaults,
                own_opsets,
                _text(proto.overload),
            )

    def node(self, proto: onnx.NodeProto, opsets: Mapping[str, int]) -> Node:
        domain = domain_named(_text(proto.domain))
        require(domain or domain in opsets, "it names no opset. The file may be cut short.")
        attributes, docs = {}, {}
        for attribute in proto.attribute:
            name = _text(attribute.name)
            attributes[name] = self.attribute(attribute, opsets)
            if attribute.doc_string:
                docs[name] = _text(attribute.doc_string)
        extra = (
            _preserved_fields(proto, "device_configurations")
            if proto.device_configurations
            else b""
        )
        return Node(
            sys.intern(_text(proto.op_type)),
            _texts(proto.input),
            _texts(proto.output),
            attributes,
            opsets.get(domain, 1),
            domain,
            _text(proto.name),
            _text(proto.overload),
            _notes(proto, extra, docs),
        )

    def attribute(self, proto: AttributeProto, opsets: Mapping[str, int]) -> Any:
        if proto.ref_attr_name:
            return AttributeRef(_text(proto.ref_attr_name), proto.type)
        kind = proto.type or _kind_by_field(proto)
        value = self._attribute_value(proto, kind, opsets)
        return EmptyList.of(kind) if type(value) is tuple and not value else value

    def _attribute_value(self, proto: AttributeProto, kind: int, opsets: Mapping[str, int]) -> Any:
        match kind:
            case AttributeProto.TENSOR:
                return self._tensors.dense(proto.t)
            case AttributeProto.INT:
                return proto.i
            case AttributeProto.INTS:
                return tuple(proto.ints)
            case AttributeProto.FLOAT:
                return proto.f
            case AttributeProto.FLOATS:
                return tuple(proto.floats)
            case AttributeProto.STRING:
                return bytes_as_text(proto.s)
            case AttributeProto.STRINGS:
                return tuple(map(bytes_as_text, proto.strings))
            case AttributeProto.TENSORS:
                return tuple(map(self._tensors.dense, proto.tensors))
            case AttributeProto.GRAPH:
                return self.graph(proto.g, opsets)
            case AttributeProto.GRAPHS:
                return tuple(self.graph(graph, opsets) for graph in proto.graphs)
            case AttributeProto.SPARSE_TENSOR:
                return self._tensors.sparse(proto.sparse_tensor)
            case AttributeProto.SPARSE_TENSORS:
                return tuple(map(self._tensors.sparse, proto.sparse_tensors))
            case AttributeProto.TYPE_PROTO:
                return _attribute_type(proto.tp)
            case AttributeProto.TYPE_PROTOS:
                return tuple(map(_attribute_type, proto.type_protos))
        raise GraphrunError(f"the attribute {proto.name!r} has no type.")


def _kind_by_field(proto: AttributeProto) -> int:
    used = (field.name for field, _ in proto.ListFields())
    return next((_KINDS_BY_FIELD[name] for name in used if name in _KINDS_BY_FIELD), 0)


def _attribute_type(proto: onnx.TypeProto) -> Type:
    return read_type(proto) or TensorType(None)
