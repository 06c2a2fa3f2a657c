"""ONNX as text: protobuf's JSON and text forms, and .onnxtxt."""

import re
from typing import Any

import onnx

from graphrun.errors import GraphrunError, LimitError
from graphrun.formats.onnx.text_notes import notes_of_parts, restore_notes

# More than protobuf would accept in the result.
_DEEPEST_TEXT = 200
_BRACKETS = re.compile(r'"(?:[^"\\]++|\\.)*+"?|#[^\n]*|=>|[{(<>)}]', re.DOTALL)


def from_protobuf_json(document: Any, message: Any) -> Any:
    """Fill `message` from protobuf's JSON form, in either key casing."""
    from google.protobuf import json_format

    try:
        return json_format.ParseDict(document, message)
    except (json_format.Error, ValueError, TypeError, AttributeError, OverflowError) as error:
        raise GraphrunError(f"it is not valid ONNX JSON: {_innermost(error)}") from None


def _innermost(error: Exception) -> str:
    """Shorten a protobuf error to its cause.

    Protobuf wraps its message once for each level, and ends it with a list of all fields.
    """
    cause = re.sub(r"Failed to parse \w+ field: (?=Failed)", "", str(error))
    return " ".join(cause.split())[:600].rstrip(".") + "."


def from_protobuf_text(text: str) -> onnx.ModelProto:
    from google.protobuf import text_format

    try:
        return text_format.Parse(text, onnx.ModelProto())
    except (text_format.Error, ValueError) as error:
        raise GraphrunError(f"it is not valid protobuf text: {str(error)[:600]}") from None


def parse_onnx_text(text: str) -> onnx.ModelProto:
    from google.protobuf.message import DecodeError

    # onnx's parser is native code that recurses, and would run out of stack.
    depth = 0
    for token in _BRACKETS.findall(text):
        depth = max(0, depth + (token in "{(<") - (token in ">)}"))
        if depth > _DEEPEST_TEXT:
            raise LimitError("its brackets nest too deep.")
    try:
        model = onnx.parser.parse_model(text)
    except (onnx.parser.ParseError, DecodeError, ValueError, IndexError, RuntimeError) as error:
        cause = error.args[0] if error.args else ""
        cause = cause.decode(errors="replace") if isinstance(cause, bytes) else str(cause)
        raise GraphrunError(f"it is not valid ONNX text: {cause[:600]}") from None
    restore_notes(model)
    return model


def printed_onnx_text(model: onnx.ModelProto) -> str:
    count = len(model.metadata_props)
    for key, value in notes_of_parts(model).items():
        model.metadata_props.add(key=key, value=value)
    text = onnx.printer.to_text(model)
    del model.metadata_props[count:]
    return text
