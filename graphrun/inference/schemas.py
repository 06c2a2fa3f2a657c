"""The output types of one node, from the inference that ONNX's schema has for its op."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from onnx import shape_inference

from graphrun.formats.onnx.reader import read_type
from graphrun.formats.onnx.writer import node_proto, tensor_proto, type_proto
from graphrun.inference.dims import map_dims
from graphrun.inference.facts import Fact, completed, shapeless
from graphrun.ir import Dim, Node, TensorType, Type
from graphrun.ir.dtypes import DTYPES, schema_name
from graphrun.ir.schemas import formal_at, schema_of
from graphrun.ir.sizes import Size
from graphrun.ops import Trait, has_trait

_TENSOR_TYPES = {f"tensor({schema_name(dtype)})": TensorType(dtype) for dtype in DTYPES}


def output_types(node: Node, inputs: Sequence[Fact]) -> list[Type | None]:
    """Infer output types with ONNX, which passes a named size on but cannot compute with it."""
    schema = schema_of(node.domain, node.op, node.opset)
    if schema is None or not schema.outputs:
        return []
    given = {name: fact for name, fact in zip(node.inputs, inputs, strict=True) if name}
    found = _ask_onnx(schema, node, given) if all(map(_has_dtype, given.values())) else {}
    types = [
        found.get(name) or _by_constraint(schema, at, inputs)
        for at, name in enumerate(node.outputs)
    ]
    if has_trait(node, Trait.KEEPS_RANK) and inputs and (shape := inputs[0].shape) is not None:
        return [completed(kind, TensorType(None, (None,) * len(shape))) for kind in types]
    return types


def _has_dtype(fact: Fact) -> bool:
    return fact.type is not None and getattr(fact.type, "dtype", True) is not None


def _ask_onnx(schema: Any, node: Node, inputs: dict[str, Fact]) -> dict[str, Type | None]:
    sizes: dict[Any, Size] = {}

    def to_onnx(size: Any) -> Dim:
        if type(size) is not Size:
            return size
        sizes[str(id(size))] = size
        return str(id(size))

    def from_onnx(dim: Dim) -> Any:
        return dim if isinstance(dim, int) and dim >= 0 else sizes.get(dim)

    try:
        types = {name: type_proto(map_dims(x.type, to_onnx)) for name, x in inputs.items()}
        values = {name: x.small_value for name, x in inputs.items()}
        data = {name: tensor_proto(value) for name, value in values.items() if value is not None}
        proto = node_proto(replace(node, name=""))
        outputs = shape_inference.infer_node_outputs(schema, proto, types, data)
        return {name: map_dims(read_type(kind), from_onnx) for name, kind in outputs.items()}
    except Exception:  # Its C++ errors come as many classes.
        return {}


def _by_constraint(schema: Any, at: int, inputs: Sequence[Fact]) -> Type | None:
    """Infer only an output's dtype: the one allowed, or that of an input that must share it."""
    formal = formal_at(schema.outputs, at)
    if len(formal.types) == 1:
        return _TENSOR_TYPES.get(next(iter(formal.types)))
    for place, fact in enumerate(inputs if schema.inputs else ()):
        if fact.type and formal_at(schema.inputs, place).type_str == formal.type_str:
            return shapeless(fact.type)
    return None
