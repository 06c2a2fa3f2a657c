"""Compare only the outputs, on the engine that the model was loaded with."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace

from graphrun.ir import Value, pruned
from graphrun.model import loaded
from graphrun.ops import is_random
from graphrun.validation.case import Case
from graphrun.validation.checks import Check, Context
from graphrun.validation.checks.expected import report_unmatched
from graphrun.validation.compare.changes import GraphDiff
from graphrun.validation.compare.sensitivity import Judge
from graphrun.validation.compare.verdict import (
    Ruling,
    in_fixed_order,
    is_minor,
    like,
    verdict_on,
)
from graphrun.validation.diagnose.changes import changed_branches
from graphrun.validation.diagnose.evidence import describe_difference
from graphrun.validation.diagnose.interface import report_interface
from graphrun.validation.references import Failure, Reference
from graphrun.validation.references.deploy import Deployment
from graphrun.validation.references.expected import Expected, no_value_in
from graphrun.validation.references.second_model import SecondModel
from graphrun.validation.report.results import Finding, Kind
from graphrun.validation.report.words import SIDES_OF_EXPECTED, SIDES_OF_MODELS, amount

_FULL_CHECK = "validate without `--outputs-only`"
_ONLY_SENSITIVITY: Ruling = (
    "unchecked",
    "the model amplifies rounding enough to explain its error, but a bug would look the same. To "
    f"tell them apart, {_FULL_CHECK}",
)


class OutputsCheck(Check):
    """Compares with expected values or a module. The subclasses take the other references."""

    _kind: Kind = "expected"
    _sides = SIDES_OF_EXPECTED

    def __init__(self, reference: Reference, context: Context) -> None:
        super().__init__(reference, context)
        self._copy: Case | None = None
        self._differing: Counter[str] = Counter()
        # By output: the error, the number and the two values of the worst sample that differs.
        self._worst: dict[str, tuple[float, int, Value, Value]] = {}

    def add(self, case: Case) -> None:
        self.context.progress.announce("Comparing the outputs")
        theirs = self.reference.values(case)
        for at, name in enumerate(case.graph.outputs):
            if isinstance(theirs, Failure):
                self.figures.add_unchecked(name, f"{self.reference.name} {theirs}")
            elif name not in theirs:
                self._add_missing(name)
            else:
                ruling = self._ruling(case, at, theirs[name])
                pair = self._in_order_of_sides(case.outputs[at], theirs[name])
                error = self.figures.add(name, case.sample, *pair, ruling)
                if ruling[0] == "differ":
                    self._differing[name] += 1
                    if name not in self._worst or error > self._worst[name][0]:
                        self._worst[name] = error, case.sample, *pair

    def finish(self) -> None:
        super().finish()
        report = self.context.report
        if isinstance(self.reference, Expected):
            report_unmatched(self.reference, report)
        report.findings += map(self._finding, self._worst)

    def _add_missing(self, name: str) -> None:
        self.figures.add_unchecked(name, no_value_in(self.reference.name))

    def _in_order_of_sides(self, ours: Value, theirs: Value) -> tuple[Value, Value]:
        return theirs, ours

    def _ruling(self, case: Case, at: int, theirs: Value) -> Ruling:
        if self.context.tolerance:
            return verdict_on(Judge(case, case.outputs, self.context.tolerance), at, theirs)
        ours, other = (in_fixed_order(case.graph, at, x) for x in (case.outputs[at], theirs))
        if is_minor(ours, like(ours, other)):
            return "agree", ""
        # After one sample has shown a difference, the others need no evidence of their own.
        if self.figures.status(case.graph.outputs[at]) == "differ":
            return "differ", ""
        return self._closer_look(case, at, theirs)

    def _closer_look(self, case: Case, at: int, theirs: Value) -> Ruling:
        """Judge an error that is more than minor. A copy of the case runs on the numpy engine."""
        if not self._copy or self._copy.feeds is not case.feeds:
            self._copy = replace(case)
        return self.context.output_verdict(self._copy, at, theirs)

    def _finding(self, name: str) -> Finding:
        error, sample, first, second = self._worst[name]
        total = len(self.context.report.samples)
        where = f" on {self._differing[name]:,} of {total:,} samples" * (total > 1)
        size = f", by {'up to ' * (total > 1)}{amount(error)}" * math.isfinite(error)
        finding = Finding(self._kind, f"The output {name!r} differs{where}{size}.", [])
        finding.sides, finding.sample = self._sides, sample
        finding.remedy = (
            f"To find the node, {_FULL_CHECK}{' on the worst sample' * (total > 1)}. If the error "
            "is small enough for you, say how small with `--rtol`."
        )
        describe_difference(finding, name, first, like(first, second))
        return finding


class RuntimeOutputsCheck(OutputsCheck):
    """Compares with a runtime, at the setting that one deploys."""

    _kind = "model"

    def __init__(self, deployment: Deployment, context: Context) -> None:
        super().__init__(deployment, context)
        self._sides = "graphrun", deployment.deployer.runtime.name

    def _in_order_of_sides(self, ours: Value, theirs: Value) -> tuple[Value, Value]:
        return ours, theirs

    def _closer_look(self, case: Case, at: int, theirs: Value) -> Ruling:
        """Only the nodes could show that a major error is rounding."""
        ruling = verdict_on(self.context.judge(case), at, theirs)
        return _ONLY_SENSITIVITY if ruling[0] == "agree" else ruling


class SecondModelOutputsCheck(OutputsCheck):
    """Compares with a second model. Both run on one engine, so any major error is a difference."""

    _kind = "accuracy"
    _sides = SIDES_OF_MODELS

    def __init__(self, second: SecondModel, context: Context) -> None:
        super().__init__(second, context)
        self._second = second
        self._first: Case | None = None

    def add(self, case: Case) -> None:
        super().add(case)
        self._first = self._first or case

    def finish(self) -> None:
        report = self.context.report
        super().finish()
        report_interface(self._second, report)
        if self._first and not report.findings and (changed := self._changed_branches(self._first)):
            report.unchecked.append(f"{changed} To see whether a sample takes it, {_FULL_CHECK}.")

    def _changed_branches(self, first: Case) -> str:
        graphs = first.graph, loaded(self._second.model).graph
        if not any(node.subgraphs for graph in graphs for node in graph.nodes):
            return ""
        inputs, outputs = self._second.input_names(first), self._second.outputs.partners
        return changed_branches(GraphDiff(graphs[0], pruned(graphs[1]), inputs, outputs))

    def _add_missing(self, name: str) -> None:
        """A lost output is a finding already."""

    def _in_order_of_sides(self, ours: Value, theirs: Value) -> tuple[Value, Value]:
        return ours, theirs

    def _closer_look(self, case: Case, at: int, theirs: Value) -> Ruling:
        if any(is_random(node, case.graph.constants) for node in case.graph.all_nodes()):
            ruling = verdict_on(self.context.judge(case), at, theirs)
            return ruling if ruling[0] == "unchecked" else ("differ", "")
        return "differ", ""
