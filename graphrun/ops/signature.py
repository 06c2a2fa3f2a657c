"""What an op accepts: from ONNX's schema or, for an op with none, from its Python function."""

from __future__ import annotations

import inspect
import sys
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, Optional, get_args, get_origin

import numpy as np
from numpy.typing import NDArray

from graphrun.errors import GraphrunError
from graphrun.ir import Tensor
from graphrun.ir.schemas import attribute_default, schema_of
from graphrun.ops.registry import OpDefinition

MANY = sys.maxsize
OUTPUT_COUNT = "output_count"
CACHE = "cache"

_KINDS_BY_CLASS_NAME = {
    "int": "INT",
    "bool": "INT",
    "float": "FLOAT",
    "str": "STRING",
    "ndarray": "TENSOR",
    "NDArray": "TENSOR",
    "Body": "GRAPH",
}
# For annotations whose names a plugin imports only while types are checked.
_USUAL_NAMES = dict(np=np, NDArray=NDArray, Tensor=Tensor, Sequence=Sequence, Optional=Optional)  # noqa: C408


@dataclass(frozen=True, slots=True)
class Constraint:
    """The dtypes that an input allows, by a schema's names: `Constraint("uint8 int8", "T")`, inside
    `Annotated[Tensor, ...]`."""

    dtypes: str
    group: str | None = None


@dataclass(frozen=True, slots=True)
class Parameter:
    """An input or output. Those with the same `group` must have the same type."""

    name: str
    optional: bool = False
    group: str | None = None
    types: frozenset[str] | None = None


@dataclass(frozen=True, slots=True)
class Attribute:
    """An op's attribute. `kind` names an ONNX attribute type, such as `INTS`, or is None for
    any."""

    kind: str | None
    required: bool = False
    default: Any = None


@dataclass(frozen=True, slots=True, eq=False)
class Signature:
    """What an op accepts. The last of `inputs` or `outputs` stands for all further ones."""

    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    input_counts: range
    output_counts: range
    attributes: Mapping[str, Attribute]

    def input(self, at: int) -> Parameter:
        return self.inputs[min(at, len(self.inputs) - 1)]

    def output(self, at: int) -> Parameter:
        return self.outputs[min(at, len(self.outputs) - 1)]


def find_schema(full_op: str, opset: int) -> Any:
    domain, _, name = full_op.rpartition(".")
    return schema_of(domain, name, opset)


def check_opset(domain: str, opset: int) -> None:
    newest = _newest_opsets().get(domain, MANY)
    if opset > newest:
        import onnx

        raise GraphrunError(
            f"it uses opset {opset} of {domain or 'ONNX'}, but the installed onnx "
            f"{onnx.__version__} ends at opset {newest}. Upgrade onnx and graphrun, or export the "
            "model at an older opset."
        )


@cache
def _newest_opsets() -> dict[str, int]:
    from onnx import defs

    return {domain: last for domain, (_, last) in defs.C.schema_version_map().items()}


@cache
def signature(definition: OpDefinition[..., Any], opset: int) -> Signature:
    schema = find_schema(definition.name, opset)
    return _from_function(definition.function) if schema is None else _from_schema(schema)


@lru_cache(maxsize=4096)
def python_parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def _from_schema(schema: Any) -> Signature:
    def parameter(formal: Any) -> Parameter:
        optional = formal.option.name == "Optional"
        group = formal.type_str if formal.is_homogeneous else None
        return Parameter(formal.name, optional, group, frozenset(formal.types))

    return Signature(
        tuple(map(parameter, schema.inputs)),
        tuple(map(parameter, schema.outputs)),
        range(schema.min_input, schema.max_input + 1),
        range(schema.min_output, schema.max_output + 1),
        {
            name: Attribute(formal.type.name, formal.required, attribute_default(formal))
            for name, formal in schema.attributes.items()
        },
    )


def _from_function(function: Callable[..., Any]) -> Signature:
    inputs, attributes = [], {}
    fewest = most = 0
    for name, formal in python_parameters(function).items():
        required = formal.default is formal.empty
        annotation = _evaluated(formal.annotation, function)
        if formal.kind == formal.KEYWORD_ONLY:
            if name not in (OUTPUT_COUNT, CACHE):
                kind = _kind(type(formal.default) if annotation is formal.empty else annotation)
                attributes[name] = Attribute(kind, required, None if required else formal.default)
        elif formal.kind == formal.VAR_POSITIONAL:
            inputs.append(_parameter(name, annotation))
            fewest, most = max(fewest, 1), MANY
        elif formal.kind != formal.VAR_KEYWORD:
            takes_none = type(None) in _parts(annotation)
            inputs.append(_parameter(name, annotation, optional=not required or takes_none))
            fewest, most = fewest + required, most + 1
    returned = _evaluated(inspect.signature(function).return_annotation, function)
    results = get_args(returned) if get_origin(returned) is tuple else ()
    outputs = tuple(_parameter("output", result) for result in results or [returned])
    return Signature(tuple(inputs), outputs, range(fewest, most + 1), range(1, MANY), attributes)


def _evaluated(annotation: Any, function: Callable[..., Any]) -> Any:
    """Evaluate an annotation that is a string. One that cannot be evaluated allows anything."""
    if not isinstance(annotation, str):
        return annotation
    names = ChainMap(getattr(inspect.unwrap(function), "__globals__", {}), _USUAL_NAMES)
    try:
        return eval(annotation, {}, names)
    except Exception:
        return object | None


def _parts(annotation: Any) -> Iterator[Any]:
    """The classes and constraints in an annotation, from the outside in."""
    yield get_origin(annotation) or annotation
    for argument in get_args(annotation):
        yield from _parts(argument)


def _parameter(name: str, annotation: Any, optional: bool = False) -> Parameter:
    for part in _parts(annotation):
        if isinstance(part, Constraint):
            types = frozenset(f"tensor({dtype})" for dtype in part.dtypes.split())
            return Parameter(name, optional, part.group, types)
    return Parameter(name, optional)


def _kind(annotation: Any) -> str | None:
    """The attribute type that an annotation stands for."""
    names = [getattr(part, "__name__", "") for part in _parts(annotation)]
    kind = next(filter(None, map(_KINDS_BY_CLASS_NAME.get, names)), None)
    is_list = kind != "TENSOR" and not {"tuple", "list", "Sequence"}.isdisjoint(names)
    return f"{kind}S" if kind and is_list else kind
