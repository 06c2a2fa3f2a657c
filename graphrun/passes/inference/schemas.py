"""The output types of one node, from the inference that ONNX's schema has for its op."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from onnx import shape_inference

from graphrun.formats.onnx.reader import read_type
from graphrun.formats.onnx.writer import node_proto, tensor_proto, type_proto
from graphrun.ir import Node, TensorType, Type
from graphrun.ir.dtypes import DTYPES, schema_name
from graphrun.ir.schemas import formal_at, schema_of
from graphrun.passes.inference.facts import Fact, shapeless

_TENSOR_TYPES = {f"tensor({schema_name(dtype)})": TensorType(dtype) for dtype in DTYPES}
_FIRST_OPSET_OF_EXACT_POOLS = 22


def _schema_to_ask(node: Node) -> Any:
    """In ceil mode, older pools count a last window that would start in the padding."""
    is_ceil_mode = not node.domain and node.attributes.get("ceil_mode")
    opset = max(node.opset, _FIRST_OPSET_OF_EXACT_POOLS) if is_ceil_mode else node.opset
    return schema_of(node.domain, node.op, opset)


def output_types(node: Node, inputs: Sequence[Fact]) -> list[Type | None]:
    schema = _schema_to_ask(node)
    if schema is None or not schema.outputs:
        return []
    given = {name: fact for name, fact in zip(node.inputs, inputs, strict=True) if name}
    found = _ask_onnx(schema, node, given) if all(map(_has_dtype, given.values())) else {}
    if node.full_op == "Attention":  # ONNX computes with 0 for a size that it does not know.
        found = {name: shapeless(kind) for name, kind in found.items()}
    return [
        found.get(name) or _by_constraint(schema, at, inputs)
        for at, name in enumerate(node.outputs)
    ]


def _has_dtype(fact: Fact) -> bool:
    return fact.type is not None and getattr(fact.type, "dtype", True) is not None


def _ask_onnx(schema: Any, node: Node, inputs: dict[str, Fact]) -> dict[str, Type | None]:
    try:
        types = {name: type_proto(fact.type) for name, fact in inputs.items()}
        data = {n: tensor_proto(x.constant) for n, x in inputs.items() if x.constant is not None}
        proto = node_proto(replace(node, name=""))
        outputs = shape_inference.infer_node_outputs(schema, proto, types, data)
        return {name: read_type(kind) for name, kind in outputs.items()}
    except Exception:  # Its C++ errors come as many classes.
        return {}


def _by_constraint(schema: Any, at: int, inputs: Sequence[Fact]) -> Type | None:
    """The dtype alone: the only one allowed, or that of an input that must share it."""
    formal = formal_at(schema.outputs, at)
    if len(formal.types) == 1:
        return _TENSOR_TYPES.get(next(iter(formal.types)))
    for place, fact in enumerate(inputs if schema.inputs else ()):
        if fact.type and formal_at(schema.inputs, place).type_str == formal.type_str:
            return shapeless(fact.type)
    return None
