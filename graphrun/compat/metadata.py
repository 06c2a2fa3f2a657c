"""A model's inputs, outputs and metadata, as onnxruntime describes them."""

from dataclasses import dataclass, replace

from graphrun.ir import Dim, MapType, OptionalType, Program, SequenceType, TensorType, Type
from graphrun.ir.dtypes import schema_name


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[Dim]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def metadata_of(program: Program) -> ModelMetadata:
    return ModelMetadata(
        producer_name=program.producer_name,
        graph_name=program.graph.name,
        graph_description=program.graph.notes.doc,
        domain=program.domain,
        description=program.notes.doc,
        version=program.model_version,
        custom_metadata_map=dict(program.notes.metadata),
    )


def merged_type(declared: Type | None, found: Type | None) -> Type | None:
    """Return the inferred type, with the file's own names for the sizes that vary."""
    match declared, found:
        case TensorType(shape=tuple(named)), TensorType(shape=tuple(sizes)):
            if len(named) != len(sizes):
                return declared
            pairs = zip(named, sizes, strict=True)
            shape = tuple(size if isinstance(size, int) else name or size for name, size in pairs)
            return replace(declared, shape=shape)
    return found or declared


def node_arg(name: str, kind: Type | None) -> NodeArg:
    inner = kind.element if isinstance(kind, OptionalType) else kind
    shape = inner.shape if isinstance(inner, TensorType) else None
    return NodeArg(name, type_string(kind), list(shape or ()))


def type_string(kind: Type | None) -> str:
    """Spell a type as onnxruntime does, such as `tensor(float)`."""
    match kind:
        case SequenceType(element):
            return f"seq({type_string(element)})"
        case OptionalType(element):
            return f"optional({type_string(element)})"
        case MapType(key, value):
            return f"map({schema_name(key)},{type_string(value)})"
        case TensorType(dtype, sparse=sparse) if dtype is not None:
            return f"{'sparse_tensor' if sparse else 'tensor'}({schema_name(dtype)})"
    return "tensor(undefined)"
