"""Protobuf message classes, built at run time from the few fields that an importer reads."""

import re
from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
)

_FIELD = re.compile(r"(repeated )?(?:map<(\w+), *(\w+)>|(\w+)) (\w+) = (\d+)")


def message_classes(package: str, **kinds: str | Mapping[str, int]) -> dict[str, Any]:
    """A class for each message. A string lists a message's fields, and a mapping is an enum.

    Fields are written as in a .proto file: `repeated Node node = 1; map<string, Attr> attr = 5`.
    `HasField` works on each that is not repeated. Those that are not listed are skipped.
    """
    file = FileDescriptorProto(name=f"{package}.proto", package=package, syntax="proto3")
    for name, members in kinds.items():
        if isinstance(members, str):
            message = file.message_type.add(name=name)
            for declaration in filter(str.strip, members.split(";")):
                _add_declared(message, " ".join(declaration.split()))
        else:
            enum = file.enum_type.add(name=name)
            for label, number in members.items():
                enum.value.add(name=label, number=number)
    descriptor = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    messages = descriptor.message_types_by_name
    return {name: message_factory.GetMessageClass(messages[name]) for name in messages}


def _add_declared(message: DescriptorProto, declaration: str) -> None:
    match = _FIELD.fullmatch(declaration)
    assert match, declaration
    repeated, key, value, kind, name, number = match.groups()
    if key:
        kind = "".join(word[0].upper() + word[1:] for word in name.split("_")) + "Entry"
        entry = message.nested_type.add(name=kind, options={"map_entry": True})
        _add_field(entry, key, "key", 1)
        _add_field(entry, value, "value", 2)
    field = _add_field(message, kind, name, int(number))
    if key or repeated:
        field.label = field.LABEL_REPEATED
    else:
        field.proto3_optional, field.oneof_index = True, len(message.oneof_decl)
        message.oneof_decl.add(name=f"_{name}")


def _add_field(message: DescriptorProto, kind: str, name: str, number: int) -> FieldDescriptorProto:
    field = message.field.add(name=name, number=number, label="LABEL_OPTIONAL")
    if kind.islower():
        field.type = FieldDescriptorProto.Type.Value(f"TYPE_{kind.upper()}")
    else:
        field.type_name = kind
    return field
