"""JSON as people write it: comments and trailing commas pass, and mistakes get their line."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from graphrun.errors import GraphrunError, LimitError

_STRING = r'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"?'
_COMMENT = re.compile(rf"{_STRING}|((?://|#|```)[^\n]*|/\*.*?(?:\*/|\Z)|[\xa0\u200b]+)", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"{_STRING}|[\[{{,]\s*+,|(,)(?=\s*+[\]}}])")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_HINTS = {
    "'": "JSON needs double quotes.",
    "\u201c": "Use straight quotes, not curly ones.",
    "\u201d": "Use straight quotes, not curly ones.",
    "True": "Write true.",
    "False": "Write false.",
    "None": "Write null.",
    "nan": "Write NaN.",
    "inf": "Write Infinity.",
    ".": "Write a digit on each side of a decimal point.",
}


class _Repeated(dict[str, Any]):
    """An object in which `key` came twice."""

    key: str


def parse_json(text: str) -> Any:
    """Parse JSON that may have comments and trailing commas. A repeated key is an error."""
    try:
        try:
            return _parse(text)
        except json.JSONDecodeError:
            return _parse(_blank_out(_TRAILING_COMMA, _blank_out(_COMMENT, text)))
    except json.JSONDecodeError as error:
        raise GraphrunError(_syntax_message(error)) from None
    except RecursionError:
        raise LimitError("its brackets nest too deep.") from None
    except UnicodeEncodeError:
        raise GraphrunError("a string holds half of a \\u surrogate pair.") from None
    except ValueError:
        raise GraphrunError("a number has too many digits.") from None


def has_comments(text: str) -> bool:
    """Whether JSON or ONNX text has a comment outside its strings."""
    return any((found[1] or "").startswith(("#", "/")) for found in _COMMENT.finditer(text))


def child(place: str, key: str | int) -> str:
    """The place of an item, as in `nodes[3].attributes.lower`."""
    if isinstance(key, str) and key.isidentifier():
        return f"{place}.{key}" if place else key
    return f"{place}[{key!r}]"


def _parse(text: str) -> Any:
    repeated = []

    def make_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        made = dict(pairs)
        if len(made) < len(pairs):
            made = _Repeated(made)
            made.key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            repeated.append(made)
        return made

    def make_float(digits: str) -> float:
        if math.isinf(number := float(digits)):
            message = f"The number {digits[:30]} would overflow"
            raise json.JSONDecodeError(message, text, text.find(digits))
        return number

    document = json.loads(text, object_pairs_hook=make_object, parse_float=make_float)
    if repeated:
        place = next(_repeats(document, ""))
        raise GraphrunError(f"{place}: this key is repeated. Remove or rename one of the two.")
    if _SURROGATE.search(text):
        json.dumps(document, ensure_ascii=False).encode()
    return document


def _repeats(value: Any, place: str) -> Iterator[str]:
    if isinstance(value, _Repeated):
        yield child(place, value.key)
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _repeats(item, child(place, key))


def _blank_out(pattern: re.Pattern[str], text: str) -> str:
    """`text` with spaces for the pattern's group, so that lines and columns stay as they were."""
    return pattern.sub(lambda found: re.sub(".", " ", found[0]) if found[1] else found[0], text)


def _syntax_message(error: json.JSONDecodeError) -> str:
    rest = error.doc[error.pos :].lstrip()
    hint = next((hint for start, hint in _HINTS.items() if rest.startswith(start)), "")
    if not rest:
        hint = "The text ends early: it is cut short, or a bracket is not closed."
    elif not hint and "delimiter" in error.msg:
        hint = "A comma, a colon or a closing bracket is missing before this."
    elif error.msg == "Extra data":
        hint = "There must be one JSON value, with nothing after it."
    near = f" near {rest.splitlines()[0][:30]!r}" if rest else ""
    cause = error.msg.removesuffix(" at").removesuffix(" starting")
    place = f"line {error.lineno}, column {error.colno}"
    return f"{place}: not valid JSON{near}. {cause}. {hint}".rstrip()
