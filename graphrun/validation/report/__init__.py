"""What a validation found, as plain data. docs/validate.md describes each field."""

from __future__ import annotations

import math
import os
from collections import Counter
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Literal, TypeAlias

Verdict: TypeAlias = Literal["agree", "differ", "incomplete"]
Status: TypeAlias = Literal["agree", "differ", "unchecked", "not run"]
Kind: TypeAlias = Literal["node", "optimizer", "model", "engine", "accuracy"]


@dataclass(slots=True)
class NodeResult:
    """One node, over all its runs. `sources` and `within` are positions in the report's table."""

    name: str
    op: str
    sources: list[int]
    within: int | None = None
    status: Status = "not run"
    reason: str = ""
    output: str = ""
    own_error: float | None = None
    accumulated_error: float | None = None


@dataclass(slots=True)
class RunResult:
    """The whole model in one runtime: the largest errors over all outputs and samples."""

    name: str
    status: Status
    reason: str = ""
    error: float | None = None
    error_from_float64: float | None = None


@dataclass(frozen=True, slots=True)
class Element:
    """Values are text, which keeps NaN, 64-bit integers and strings exact in JSON."""

    index: list[int]
    expected: str
    actual: str
    float64: str | None = None


@dataclass(slots=True)
class Finding:
    kind: Kind
    message: str
    nodes: list[str]
    optimizers: list[str] = field(default_factory=list)
    details: list[str] = field(default_factory=list)
    remedy: str = ""
    further_from_float64: str | None = None
    sides: tuple[str, str] = ("graphrun", "onnxruntime")
    worst_elements: list[Element] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    sample: int = 0
    reproducer: str | None = None


@dataclass(frozen=True, slots=True)
class Note:
    """Something to know that does not change the verdict."""

    kind: str
    message: str
    nodes: list[str] = field(default_factory=list)


@dataclass(repr=False)
class Report:
    """`print` it for the terminal's text. A notebook shows it as a page."""

    model: str
    against: str = ""
    findings: list[Finding] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    runs: list[RunResult] = field(default_factory=list)
    table: list[NodeResult] = field(default_factory=list)
    samples: list[dict[str, str]] = field(default_factory=list)
    seed: int | None = None
    sensitivity: float | None = None

    @property
    def verdict(self) -> Verdict:
        if self.findings:
            return "differ"
        unchecked = self.nodes["unchecked"] or any(run.status == "unchecked" for run in self.runs)
        return "incomplete" if unchecked else "agree"

    @property
    def nodes(self) -> dict[str, int]:
        """How many of the nodes that ran agree, differ and are unchecked."""
        counts: Counter[str] = Counter(row.status for row in self.table)
        return {status: counts[status] for status in ("agree", "differ", "unchecked")}

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints. An error that has no size, as between two shapes, is None."""
        return {"verdict": self.verdict, "nodes": self.nodes, **_plain(self)}

    def to_html(self) -> str:
        """One page that needs no other file."""
        from graphrun.validation.report.page import page

        return page(self)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        from graphrun.formats.storage.atomic import write_text

        write_text(path, self.to_html())

    def __str__(self) -> str:
        from graphrun.validation.report.text import text

        return text(self)

    def __repr__(self) -> str:
        from graphrun.validation.report.text import headline

        return f"<Report {self.verdict}: {headline(self)}>"

    def _repr_html_(self) -> str:
        from graphrun.validation.report.page import framed

        return framed(self)


def _plain(item: Any) -> Any:
    if is_dataclass(item):
        return {each.name: _plain(getattr(item, each.name)) for each in fields(item)}
    if isinstance(item, list | tuple):
        return [_plain(each) for each in item]
    return None if isinstance(item, float) and not math.isfinite(item) else item
