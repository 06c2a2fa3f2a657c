"""Compare an export with the PyTorch module that it was made from.

The outputs decide whether something is wrong, so a right export raises no alarm however it was
optimized. Only then is the inside searched.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from graphrun.errors import GraphrunError, listing
from graphrun.ir import Value
from graphrun.ops import is_random
from graphrun.validation.case import Case, upstream
from graphrun.validation.checks import Check, Context
from graphrun.validation.compare.metrics import relative_error
from graphrun.validation.compare.verdict import Status, is_plain_rounding, verdict_on
from graphrun.validation.diagnose.exports.diagnosis import ExportDiagnosis
from graphrun.validation.report.results import Note
from graphrun.validation.report.words import amount

if TYPE_CHECKING:
    from graphrun.validation.references.pytorch.module import TorchModule


class ModuleCheck(Check):
    """Compares the outputs on each sample, and diagnoses the first sample that differs."""

    def __init__(self, module: TorchModule, context: Context) -> None:
        super().__init__(module, context)
        self._module = module
        self._diagnosis = ExportDiagnosis(
            module, context.table, context.tolerance, context.progress
        )
        self._notes: dict[str, Note] = {}

    def add(self, case: Case) -> None:
        self.context.progress.announce("Running the module")
        theirs = self._module.values(case)
        verdicts = self._verdicts(case, theirs)
        wrong = _with_status(verdicts, "differ")
        if wrong and not self._diagnosis.has_findings:
            self._diagnose(case, wrong)
        for node in upstream(case.graph, _with_status(verdicts, "agree")):
            self.context.table.mark(node, "agree")
        for name, ours in zip(case.graph.outputs, case.outputs, strict=True):
            if name in theirs:
                self.figures.add(name, case.sample, theirs[name], ours, verdicts[name])
        if missing := [name for name in case.graph.outputs if name not in theirs]:
            self._note("unmatched", f"The module gives nothing for the output {listing(missing)}.")
        self._note_fast_path(case, theirs)

    def explain(self, case: Case, error: GraphrunError) -> bool:
        if not self._diagnosis.has_findings:
            self._diagnosis.explain(case, [])
        self._note("failure", f"The export fails where the module runs: {error}")
        return True

    def finish(self) -> None:
        super().finish()
        if self._module.is_guessed:
            self._note(
                "arguments",
                f"The module was called as {self._module.binding}, which comes nearest to the "
                "export. To leave no doubt, name the export's inputs after the arguments.",
            )
        self.context.report.findings += self._diagnosis.findings()
        self.context.report.notes += [*self._notes.values(), *self._diagnosis.notes]

    def _verdicts(self, case: Case, theirs: Mapping[str, Value]) -> dict[str, tuple[Status, str]]:
        graph, verdicts = case.graph, {}
        only_export_is_random = not self._module.is_random and any(
            is_random(node, graph.constants) for node in graph.all_nodes()
        )
        for at, name in enumerate(graph.outputs):
            if name in theirs:
                verdicts[name] = verdict_on(self.context.judge(case), at, theirs[name])
                if verdicts[name][0] == "unchecked" and only_export_is_random:
                    verdicts[name] = "differ", ""
        return verdicts

    def _diagnose(self, case: Case, wrong: Sequence[str]) -> None:
        by_position = self._verdicts(case, self._module.values_by_position(case))
        if set(wrong) <= set(_with_status(by_position, "agree")):
            self._diagnosis.add_misnamed_inputs(case)
        else:
            self._diagnosis.explain(case, wrong)

    def _note_fast_path(self, case: Case, theirs: Mapping[str, Value]) -> None:
        if "fast path" in self._notes:
            return
        for name, fast in self._module.values_on_fast_path(case).items():
            if not is_plain_rounding(theirs[name], fast):
                error = amount(relative_error(theirs[name], fast))
                self._note(
                    "fast path",
                    "Under `torch.no_grad()`, nn.TransformerEncoder writes zeros at padded "
                    f"positions, which moves {name!r} by {error}. No export does that, so the "
                    "module was run without it. Ignore or mask those positions.",
                )

    def _note(self, kind: str, message: str) -> None:
        self._notes.setdefault(kind, Note(kind, message))


def _with_status(verdicts: Mapping[str, tuple[Status, str]], status: Status) -> list[str]:
    return [name for name, verdict in verdicts.items() if verdict[0] == status]
