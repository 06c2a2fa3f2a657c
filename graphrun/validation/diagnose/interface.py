"""Report the inputs and outputs that a second model has lost, added or changed."""

from __future__ import annotations

from collections.abc import Iterator

from graphrun.errors import counted
from graphrun.ir import MapType, OptionalType, SequenceType, TensorType, Type
from graphrun.validation.compare.pairing import Ports
from graphrun.validation.references.second_model import SecondModel
from graphrun.validation.report.results import Change, Finding, Note, Results
from graphrun.validation.report.words import SIDES_OF_MODELS, joined

_MOST_LISTED = 4
_REMEDY = "Callers of the first model would break. Undo the change, or update them."


def report_interface(second: SecondModel, report: Results) -> None:
    """Add a finding for each kind of change, and a note for one that breaks no caller by name."""
    for ports in (second.inputs, second.outputs):
        groups: dict[str, dict[str, str]] = {}
        for verb, name, description in _changes(ports):
            groups.setdefault(verb, {})[name] = description
        report.findings += (_finding(ports.what, *group) for group in groups.items())
        report.notes += (Note("interface", message) for message in _harmless_changes(ports))


def _changes(ports: Ports) -> Iterator[tuple[str, str, str]]:
    """For each change: what was done, the name and a description."""
    for name, old in ports.first.items():
        if name not in ports.partners.values():
            yield "lost", name, f"{name!r} {old or ''}".strip()
    for name, new in ports.second.items():
        if (partner := ports.partners.get(name)) is None:
            yield "added", name, f"{name!r} {new or ''}".strip()
            continue
        old = ports.first[partner]
        if partner != name:
            yield "renamed", partner, f"{partner!r} is now {name!r}"
        if verb := _type_change(old, new, ports.what):
            yield verb, partner, f"{partner!r} is {new} instead of {old}"


def _type_change(old: Type | None, new: Type | None, what: str) -> str:
    """Gives "retyped", "resized" or nothing. What a model does not declare has not changed."""
    match old, new:
        case (None, _) | (_, None):
            return ""
        case (SequenceType(one), SequenceType(other)) | (OptionalType(one), OptionalType(other)):
            return _type_change(one, other, what)
        case MapType(key, one), MapType(other_key, other) if key == other_key:
            return _type_change(one, other, what)
        case TensorType(dtype), TensorType(other_dtype) if len({dtype, other_dtype} - {None}) < 2:
            # Tools fill in and drop the sizes of outputs freely, so only fixed ones count there.
            return "resized" * _is_narrower(new, old, both_fixed=what == "output")
    return "retyped"


def _harmless_changes(ports: Ports) -> Iterator[str]:
    order = [ports.partners[name] for name in ports.second if name in ports.partners]
    if order != [name for name in ports.first if name in order]:
        yield f"The second model has its {ports.what}s in another order."
    types = {x: (ports.first[partner], ports.second[x]) for x, partner in ports.partners.items()}
    freed = [
        repr(name)
        for name, (old, new) in types.items()
        if _is_narrower(old, new) and not _is_narrower(new, old)
    ]
    if freed and ports.what == "input":
        yield f"The second model takes more sizes of {joined(freed, _MOST_LISTED)} than the first."


def _finding(what: str, verb: str, descriptions: dict[str, str]) -> Finding:
    count = len(descriptions)
    listed = [*descriptions.values()][:_MOST_LISTED]
    listed += [f"and {count - _MOST_LISTED:,} more"] * (count > _MOST_LISTED)
    subject = counted(count, what) if count > 1 else f"an {what}"
    message = f"The second model has {verb} {subject}: {'; '.join(listed)}."
    changes = [Change("", what, name, f"{verb}: {text}") for name, text in descriptions.items()]
    return Finding("interface", message, [], remedy=_REMEDY, sides=SIDES_OF_MODELS, changes=changes)


def _is_narrower(one: Type | None, other: Type | None, both_fixed: bool = False) -> bool:
    """Whether `other` allows a shape that `one` does not. `both_fixed` ignores the free sizes."""
    shape, wider = (getattr(kind, "shape", None) for kind in (one, other))
    if shape is None or wider is None:
        return False
    return len(shape) != len(wider) or any(
        isinstance(size, int) and size != allowed and (isinstance(allowed, int) or not both_fixed)
        for size, allowed in zip(shape, wider, strict=True)
    )
