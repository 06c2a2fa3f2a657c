"""The checks that `validate` runs, one for each kind of reference."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from graphrun.errors import GraphrunError
from graphrun.ir import Program, Value
from graphrun.validation.case import Case
from graphrun.validation.checks.agreement import Agreement
from graphrun.validation.compare.distance import Tolerance
from graphrun.validation.compare.sensitivity import Judge
from graphrun.validation.compare.verdict import Ruling
from graphrun.validation.progress import Progress
from graphrun.validation.references import Reference
from graphrun.validation.references.deploy import Deployment
from graphrun.validation.report.outputs import OutputFigures
from graphrun.validation.report.results import Results
from graphrun.validation.report.table import Table


@dataclass
class Context:
    """What the checks of one validation share. `deployment` starts the runtime on first use."""

    program: Program
    report: Results
    table: Table
    tolerance: Tolerance
    progress: Progress
    deployment: Callable[[], Deployment]
    is_runtime_checked: bool
    _agreement: Agreement | None = None

    def agreement(self, case: Case) -> Agreement:
        """The judge of expected outputs. It is kept for the sample, as it takes several runs."""
        if not self._agreement or self._agreement.judge.case is not case:
            judge = Judge(case, case.outputs, self.tolerance)
            self._agreement = Agreement(judge, self.deployment, self.is_runtime_checked)
        return self._agreement

    def judge(self, case: Case) -> Judge:
        """The measure of how far rounding moves the sample's outputs."""
        return self.agreement(case).judge

    def output_verdict(self, case: Case, at: int, expected: Value) -> Ruling:
        """Whether the model's output at position `at` agrees with what it should be."""
        return self.agreement(case).verdict(at, expected)


class Check(ABC):
    """Compares the model with one reference, a sample at a time."""

    # Whether the report's title names the reference.
    is_asked_for = True

    def __init__(self, reference: Reference, context: Context) -> None:
        self.reference, self.context = reference, context
        self.figures = OutputFigures()

    @abstractmethod
    def add(self, case: Case) -> None:
        """Compare on one more sample."""

    def explain(self, case: Case, error: GraphrunError) -> bool:
        """Try to make a finding of the model's failure on a sample. Gives whether it did."""
        return False

    def finish(self) -> None:
        """Write into the report what all the samples showed."""
        report, against = self.context.report, self.reference.name
        report.outputs += self.figures.results(against)
        if self.is_asked_for and len(report.samples) > 1:
            report.worst_samples += self.figures.worst_samples(against, report.sample_names)
