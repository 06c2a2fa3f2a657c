"""The checks that `validate` runs, one for each kind of reference."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from graphrun.errors import GraphrunError
from graphrun.ir import Program
from graphrun.validation.case import Case
from graphrun.validation.compare.distance import Tolerance
from graphrun.validation.compare.sensitivity import Judge
from graphrun.validation.progress import Progress
from graphrun.validation.references import Reference
from graphrun.validation.report.outputs import OutputFigures
from graphrun.validation.report.results import Results
from graphrun.validation.report.table import Table


@dataclass
class Context:
    """What the checks of one validation share."""

    program: Program
    report: Results
    table: Table
    tolerance: Tolerance
    progress: Progress
    _judge: Judge | None = None

    def judge(self, case: Case) -> Judge:
        """One for each sample, as measuring its sensitivity takes several runs."""
        if not self._judge or self._judge.case is not case:
            self._judge = Judge(case, case.outputs, self.tolerance)
        return self._judge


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
        """The model fails on this sample. Gives whether the check has made a finding of that."""
        return False

    def finish(self) -> None:
        """Write into the report what all the samples showed."""
        self.context.report.outputs += self.figures.results(self.reference.name)
