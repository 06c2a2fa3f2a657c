"""The keys of the JSON graph format. Both its checking and its JSON Schema come from these.

`python -m graphrun.formats.json.spec` prints the schema.
"""

import json
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, UnsetType, inspect
from onnx import AttributeProto

from graphrun.errors import GraphrunError, listing, suggestion
from graphrun.formats.storage.json_text import child
from graphrun.ir.dtypes import DTYPES, dtype_name

VERSION = 1
DEFAULT_OPSET = 21
ATTRIBUTE_KINDS = {
    name.lower(): code for name, code in AttributeProto.AttributeType.items() if code
}

_INT64_MAX = (1 << 63) - 1
Size = Annotated[int, Meta(ge=0, le=_INT64_MAX)]
Dim = Annotated[int, Meta(ge=-1, le=_INT64_MAX)] | str | None
Opset = Annotated[int, Meta(ge=0, lt=1 << 31)]
DTypeName = Annotated[str, Meta(extra_json_schema={"enum": sorted(map(dtype_name, DTYPES))})]
KindName = Annotated[str, Meta(extra_json_schema={"enum": sorted(ATTRIBUTE_KINDS)})]


class Spec(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class Noted(Spec, kw_only=True):
    """`onnx` holds, as protobuf JSON, the fields of ONNX that graphrun only carries."""

    doc: str = ""
    metadata: dict[str, str] = {}
    onnx: dict[str, Any] = {}


class MapSpec(Spec, kw_only=True):
    key: DTypeName
    value: "TypeSpec"


class TypeSpec(Noted, kw_only=True):
    """A tensor's dtype and shape, or one of sequence, optional and map. {} is an unknown type."""

    dtype: DTypeName | UnsetType | None = UNSET
    shape: list[Dim] | None = None
    sparse: bool = False
    denotation: str = ""
    dim_denotations: list[str] = []
    sequence: "TypeSpec | None" = None
    optional: "TypeSpec | None" = None
    map: MapSpec | None = None


class TensorSpec(Spec, kw_only=True):
    """Its values are `data`, flat or nested, or the entry `weights` of the weights file.

    With `indices`, it is sparse: the values go to those places, and the rest is zero.
    """

    dtype: DTypeName
    shape: list[Size] | None = None
    data: Any = UNSET
    weights: str | None = None
    indices: "TensorSpec | None" = None


class AttributeSpec(Spec, kw_only=True):
    """An attribute that states its type. `ref` names an attribute of the enclosing function."""

    type: KindName | None = None
    value: Any = UNSET
    weights: str | None = None
    ref: str | None = None


class NodeSpec(Noted, kw_only=True):
    """`op` is domain.Name, or a bare name for ONNX's own. "" is an input or output left out."""

    op: Annotated[str, Meta(min_length=1)]
    inputs: list[str | None] = []
    outputs: list[str | None]
    attributes: dict[str, Any] = {}
    name: str = ""
    domain: str | None = None
    opset: Opset | None = None
    overload: str = ""
    attribute_docs: dict[str, str] = {}


class GraphSpec(Noted, kw_only=True):
    """Nodes come in any order. `types` declares values other than the inputs."""

    name: str = ""
    inputs: dict[str, TypeSpec | None] | list[str] = {}
    constants: dict[str, TensorSpec] = {}
    nodes: list[NodeSpec]
    outputs: list[str] | dict[str, TypeSpec | None]
    types: dict[str, TypeSpec] = {}


class FunctionSpec(GraphSpec, kw_only=True):
    """An op that is defined by a graph. An attribute with no default is null."""

    op: Annotated[str, Meta(min_length=1)]
    domain: str | None = None
    overload: str = ""
    attributes: dict[str, Any] = {}
    opset: Opset | None = None
    opsets: dict[str, Opset] = {}


class ModelSpec(GraphSpec, kw_only=True):
    """A graphrun JSON graph, version 1."""

    schema: str = msgspec.field(default="", name="$schema")
    graphrun: Annotated[int, Meta(ge=1, le=VERSION)] = 1
    opset: Opset | None = DEFAULT_OPSET
    opsets: dict[str, Opset] = {}
    weights: str | None = None
    functions: list[FunctionSpec] = []
    ir_version: Size | None = None
    producer_name: str = ""
    producer_version: str = ""
    domain: str = ""
    model_version: Annotated[int, Meta(ge=-_INT64_MAX - 1, le=_INT64_MAX)] = 0
    graph_notes: Noted | None = None


def json_schema() -> str:
    schema = msgspec.json.schema(ModelSpec)
    schema["$defs"]["TensorSpec"]["properties"]["data"] = {}
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(header | schema, indent=2)


def parsed(value: Any, spec: Any, place: str) -> Any:
    """`value` as an instance of `spec`, or an error that gives the place of the mistake."""
    try:
        # Not strict, as some languages write every number as 3.0.
        return msgspec.convert(value, spec, strict=False)
    except msgspec.ValidationError as error:
        # msgspec's own message leaves out the keys of dicts, and offers no near key.
        mistake = _find_error(value, inspect.type_info(spec), place)
        raise GraphrunError(mistake or f"{place or 'the graph'}: {error}.") from None


_FORMS: dict[type, tuple[Any, str]] = {
    inspect.StructType: (dict, "an object"),
    inspect.DictType: (dict, "an object"),
    inspect.ListType: (list | tuple, "a list"),
    inspect.StrType: (str, "a string"),
    inspect.BoolType: (bool, "true or false"),
    inspect.IntType: (int, "a whole number"),
    inspect.NoneType: (type(None), "null"),
    inspect.AnyType: (object, "anything"),
}
# Other formats' words for our keys.
_SYNONYMS = {
    "op_type": "op",
    "opType": "op",
    "type": "op",
    "attrs": "attributes",
    "params": "attributes",
    "initializers": "constants",
    "dims": "shape",
    "value": "data",
    "values": "data",
    "version": "graphrun",
}


def _find_error(value: Any, info: Any, place: str) -> str | None:
    options = [getattr(option, "type", option) for option in getattr(info, "types", [info])]
    if any(isinstance(option, inspect.IntType) for option in options):
        with suppress(msgspec.ValidationError):
            value = msgspec.convert(value, int, strict=False)
    form = next((o for o in options if isinstance(value, _FORMS[type(o)][0])), None)
    if form is None or (isinstance(form, inspect.IntType) and isinstance(value, bool)):
        wanted = " or ".join(_FORMS[type(option)][1] for option in options)
        return f"{place}: it must be {wanted}, but is {shown(value)}."
    if isinstance(form, inspect.IntType) and not form.ge <= value <= (form.le or form.lt or 0):
        return f"{place}: {shown(value)} is out of range."
    children: Any = ()
    if isinstance(form, inspect.StructType):
        fields = {field.encode_name: field for field in form.fields}
        if mistake := _find_key_error(value, fields, place):
            return mistake
        children = ((key, item, fields[key].type) for key, item in value.items())
    elif isinstance(form, inspect.DictType):
        children = ((key, item, form.value_type) for key, item in value.items())
    elif isinstance(form, inspect.ListType):
        children = ((at, item, form.item_type) for at, item in enumerate(value))
    mistakes = (_find_error(item, inner, child(place, key)) for key, item, inner in children)
    return next(filter(None, mistakes), None)


def _find_key_error(
    value: dict[str, Any], fields: dict[str, inspect.Field], place: str
) -> str | None:
    for key in value:
        if key not in fields:
            word = _SYNONYMS[key] if _SYNONYMS.get(key) in fields else str(key)
            hint = suggestion(word, fields) or f" The keys here: {listing(fields, 24)}."
            if "op" in fields and "nodes" not in fields and hint.startswith(" The"):
                hint = f' If it is an attribute, put it in "attributes".{hint}'
            return f"{child(place, key)}: unknown key {key!r}.{hint}"
    for key, field in fields.items():
        if field.required and key not in value:
            return f"{place or 'the graph'}: the key {key!r} is missing."
    return None


def shown(value: Any) -> str:
    """A value as it stands in the file, for a message."""
    if isinstance(value, int) and value.bit_length() > 128:
        return "a huge number"
    text = json.dumps(value, default=repr, skipkeys=True)
    return text if len(text) <= 60 else f"{text[:57]}..."


if __name__ == "__main__":
    print(json_schema())
