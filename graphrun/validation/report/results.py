"""What a validation found, as plain data. docs/validate-reference.md describes each field."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from graphrun.validation.compare.verdict import Status

Verdict: TypeAlias = Literal["agree", "differ", "incomplete"]
Kind: TypeAlias = Literal[
    "node", "optimizer", "model", "engine", "accuracy", "expected", "interface"
]
NoteKind: TypeAlias = Literal[
    "sensitivity", "nan", "infinity", "float16", "opset", "not run", "off the standard", "changes",
    "interface", "unpaired", "unmatched", "layout", "runtime", "precision", "arguments",
    "fast path", "failure", "search",
]  # fmt: skip


def severity(status: Status) -> int:
    """Rank a status, so that the worst of several can be kept."""
    return ("not run", "agree", "unchecked", "differ").index(status)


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
    effect: float | None = None
    constant: bool = False
    inputs: dict[str, str] = field(default_factory=dict)
    attributes: dict[str, str] = field(default_factory=dict)


@dataclass(slots=True)
class RunResult:
    """The whole model in one runtime: the largest errors over all outputs and samples."""

    name: str
    status: Status
    reason: str = ""
    error: float | None = None
    error_from_float64: float | None = None


@dataclass(slots=True)
class OutputResult:
    """One output beside one reference's. `top1` covers all samples, the other figures the worst.

    The `relative_error` of an output that was never compared is NaN.
    """

    name: str
    against: str
    status: Status
    relative_error: float
    cosine: float | None = None
    top1: float | None = None
    worst_sample: int = 0
    reason: str = ""


@dataclass(slots=True)
class SampleResult:
    """One sample against one reference: its worst output, and how many predictions changed."""

    sample: int
    name: str
    against: str
    output: str
    relative_error: float
    changed_labels: int


@dataclass(frozen=True, slots=True)
class Change:
    """One difference between two models. `node` is empty for an input or an output.

    `what` is "op", "attribute", "weight", "nodes", "input" or "output", and `name` says which.
    """

    node: str
    what: str
    name: str
    description: str


@dataclass(frozen=True, slots=True)
class Element:
    """Values are text, which keeps NaN, 64-bit integers and strings exact in JSON."""

    index: list[int]
    expected: str
    actual: str
    float64: str | None = None


@dataclass(slots=True)
class Finding:
    """One difference that was found, with its place, its evidence and what to do."""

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
    remedy_checked: bool = False
    module: str | None = None
    effect: float | None = None
    changes: list[Change] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Note:
    """Something to know that does not change the verdict."""

    kind: NoteKind
    message: str
    nodes: list[str] = field(default_factory=list)


@dataclass(repr=False)
class Results:
    """A report's data."""

    model: str
    against: str = ""
    findings: list[Finding] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    runs: list[RunResult] = field(default_factory=list)
    table: list[NodeResult] = field(default_factory=list)
    samples: list[dict[str, str]] = field(default_factory=list)
    seed: int | None = None
    sensitivity: float | None = None
    outputs: list[OutputResult] = field(default_factory=list)
    sample_names: list[str] = field(default_factory=list)
    worst_samples: list[SampleResult] = field(default_factory=list)
    # What was not checked, other than a node or an output, and how to check it.
    unchecked: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> Verdict:
        if self.findings:
            return "differ"
        statuses = [each.status for part in (self.table, self.runs, self.outputs) for each in part]
        return "incomplete" if self.unchecked or "unchecked" in statuses else "agree"

    @property
    def nodes(self) -> dict[str, int]:
        """How many of the nodes that ran agree, differ and are unchecked."""
        counts: Counter[str] = Counter(row.status for row in self.table)
        return {status: counts[status] for status in ("agree", "differ", "unchecked")}
