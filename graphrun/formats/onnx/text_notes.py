"""Doc strings, metadata and denotations in .onnxtxt, whose syntax has them only for the model.

Those of its parts travel in the model's metadata, under keys such as
`graphrun.graph.node['y'].doc_string`. Parts go by name, so that the text can be edited.
"""

from collections.abc import Iterator
from typing import Any

import onnx
from google.protobuf.message import Message

_ROOT, _METADATA = "graphrun", ".metadata:"
_TEXT_FIELDS = ("doc_string", "denotation")


def notes_of_parts(model: onnx.ModelProto) -> dict[str, str]:
    """The entries that the model's metadata needs so that `restore_notes` can put all back."""
    notes: dict[str, str] = {}
    for place, part in _parts(model, _ROOT):
        notes |= {f"{place}.{x}": text for x in _TEXT_FIELDS if (text := getattr(part, x, ""))}
        notes |= {place + _METADATA + x.key: x.value for x in getattr(part, "metadata_props", ())}
    return notes


def restore_notes(model: onnx.ModelProto) -> None:
    """Move each such entry to its part. One whose part is gone stays in the model's metadata."""
    if not any(entry.key.startswith(f"{_ROOT}.") for entry in model.metadata_props):
        return
    parts, others = dict(_parts(model, _ROOT)), []
    for entry in model.metadata_props:
        owner, is_metadata, key = entry.key.partition(_METADATA)
        place, _, field = entry.key.rpartition(".")
        if is_metadata and hasattr(parts.get(owner), "metadata_props"):
            parts[owner].metadata_props.add(key=key, value=entry.value)
        elif field in _TEXT_FIELDS and hasattr(parts.get(place), field):
            setattr(parts[place], field, entry.value)
        else:
            others.append(onnx.StringStringEntryProto(key=entry.key, value=entry.value))
    del model.metadata_props[:]
    model.metadata_props.extend(others)


def _parts(message: Any, place: str) -> Iterator[tuple[str, Any]]:
    """Each message inside `message`, at any depth, with the path to it."""
    for field, value in message.ListFields():
        if field.message_type is None or field.name == "metadata_props":
            continue
        if isinstance(value, Message):
            items = [("", value)]
        else:
            items = [(f"[{_name(item) or at!r}]", item) for at, item in enumerate(value)]
        for index, item in items:
            yield (path := f"{place}.{field.name}{index}"), item
            yield from _parts(item, path)


def _name(part: Any) -> str:
    if isinstance(part, onnx.NodeProto):  # Only its outputs are sure to be unique.
        return next(filter(None, part.output), "")
    if isinstance(part, onnx.FunctionProto):
        return f"{part.domain}:{part.name}:{part.overload}"
    return getattr(part, "name", "")
