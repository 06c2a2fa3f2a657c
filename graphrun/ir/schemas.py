"""ONNX's definitions of its ops."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any


@lru_cache(maxsize=4096)
def schema_of(domain: str, op: str, opset: int) -> Any:
    """The OpSchema in force at `opset`, or None."""
    from onnx import defs  # A warm start needs none.

    try:
        return defs.get_schema(op, opset, domain)
    except (defs.SchemaError, TypeError):
        return None


def is_standard_op(domain: str, op: str) -> bool:
    """Whether any of ONNX's opsets defines the op."""
    return schema_of(domain, op, 1 << 30) is not None


@lru_cache(maxsize=4096)
def attribute_defaults(domain: str, op: str, opset: int) -> Mapping[str, Any]:
    """Each of the op's attributes at `opset`, with its default or None."""
    formals = schema_of(domain, op, opset).attributes
    return {name: attribute_default(formal) for name, formal in formals.items()}


def formal_at(formals: list[Any], at: int) -> Any:
    """One of a schema's inputs or outputs. The last stands for all further ones."""
    return formals[min(at, len(formals) - 1)]


def attribute_default(formal: Any) -> Any:
    """The default of one of a schema's attributes, as a Node would hold it, or None."""
    from onnx import helper

    if not formal.default_value.type:
        return None
    value = helper.get_attribute_value(formal.default_value)
    if isinstance(value, list):
        return tuple(item.decode() if isinstance(item, bytes) else item for item in value)
    return value.decode() if isinstance(value, bytes) else value
