"""What there is to say about each op: the data behind `graphrun ops` and docs/ops.md."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from onnx import defs

from graphrun.errors import GraphrunError, listing, suggestion
from graphrun.ir import Node
from graphrun.ir.schemas import schema_of
from graphrun.ops import OpDefinition, registered_ops
from graphrun.ops.lowering import has_lowering
from graphrun.ops.plugins import load_installed
from graphrun.ops.signature import MANY, Attribute, Parameter, signature

COLUMNS = ("Op", "Versions", "Lowering", "Kernel")


@dataclass(frozen=True)
class CatalogEntry:
    """One op in the catalog.

    `definition` is the op's newest definition. A standard op needs no lowering.
    """

    name: str
    versions: tuple[int, ...]
    definition: OpDefinition[..., Any]
    is_standard: bool
    has_kernel: bool

    @property
    def _has_lowering(self) -> bool:
        domain, _, name = self.name.rpartition(".")
        return has_lowering(Node(name, (), (), opset=self.versions[-1], domain=domain))

    @property
    def row(self) -> tuple[str, str, str, str]:
        lowering = "standard" if self.is_standard else "yes" if self._has_lowering else "no"
        versions = ", ".join(map(str, self.versions))
        return self.name, versions, lowering, "yes" if self.has_kernel else "no"


def entries() -> list[CatalogEntry]:
    """Every op, those of installed plugins too, with ONNX's own first."""
    from graphrun.compiler import kernel_ops

    load_installed()
    kernels, standard = kernel_ops(), _standard_versions()
    found = []
    for name, definitions in registered_ops().items():
        versions = [
            version for version in standard.get(name, definitions) if version >= min(definitions)
        ]
        newest = definitions[max(definitions)]
        versions = sorted(versions or definitions)
        found.append(CatalogEntry(name, tuple(versions), newest, name in standard, name in kernels))
    return sorted(found, key=lambda entry: (entry.name.rpartition(".")[0], entry.name.lower()))


@cache
def _standard_versions() -> dict[str, list[int]]:
    versions = defaultdict(list)
    for schema in defs.get_all_schemas_with_history():
        versions[f"{schema.domain}.{schema.name}".lstrip(".")].append(schema.since_version)
    return dict(versions)


def entry_named(name: str) -> CatalogEntry:
    """The op of that name. Its domain and its case may be left out, if only one op then fits."""
    known = {entry.name: entry for entry in entries()}
    name = name if name in known else name.removeprefix("ai.onnx.")
    if name in known:
        return known[name]
    same = [full for full in known if full.lower() == name.lower()]
    fitting = same or [full for full in known if full.lower().endswith(f".{name.lower()}")]
    if len({known[full].definition.function for full in fitting}) == 1:
        return known[fitting[0]]
    hint = f" Did you mean one of {listing(fitting)}?" if fitting else suggestion(name, known)
    raise GraphrunError(f"there is no op {name!r}.{hint or ' `graphrun ops` lists them all.'}")


def explanation(entry: CatalogEntry) -> Iterator[str]:
    """Lines about the newest version of an op."""
    domain, _, short = entry.name.rpartition(".")
    schema = schema_of(domain, short, entry.versions[-1])
    accepted = signature(entry.definition, entry.versions[-1])
    yield from (f"{title + ':':<10}{cell}" for title, cell in zip(COLUMNS, entry.row, strict=True))
    yield ""
    doc = schema.doc if schema else inspect.getdoc(entry.definition.function)
    yield inspect.cleandoc(doc or "It has no description.")
    sections = {
        "Inputs": _parameter_lines(accepted.inputs, accepted.input_counts),
        "Attributes": [_attribute_line(*item) for item in sorted(accepted.attributes.items())],
        "Outputs": _parameter_lines(accepted.outputs, accepted.output_counts) if schema else [],
    }
    for title, lines in sections.items():
        if lines:
            yield from ("", f"{title}:", *(f"  {line}" for line in lines))


def _parameter_lines(parameters: tuple[Parameter, ...], counts: range) -> list[str]:
    lines = []
    for parameter in parameters:
        repeats = parameter is parameters[-1] and counts[-1] >= min(MANY - 1, 1 << 30)
        kind = " (any number)" if repeats else " (optional)" if parameter.optional else ""
        types = sorted(t[7:-1] if t.startswith("tensor(") else t for t in parameter.types or ())
        shown = ", ".join(types) if len(types) <= 16 else f"{len(types)} types"
        lines.append(parameter.name + kind + (f": {shown}" if shown else ""))
    return lines


def _attribute_line(name: str, attribute: Attribute) -> str:
    default = attribute.default
    shown = f"{default:.7g}" if isinstance(default, float) else repr(default)
    need = (
        "required" if attribute.required else "optional" if default is None else f"default {shown}"
    )
    return f"{name}: {(attribute.kind or 'any').lower()}, {need}"
