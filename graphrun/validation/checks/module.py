"""Compare an export with the PyTorch module that it was made from.

The outputs are compared first, so a right export raises no alarm however it was optimized. The
inside is searched if they differ, or if only the model's sensitivity excuses their error.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from graphrun.errors import GraphrunError
from graphrun.ir import Value
from graphrun.ops import is_random
from graphrun.validation.case import Case, upstream
from graphrun.validation.checks import Check, Context
from graphrun.validation.compare.metrics import relative_error
from graphrun.validation.compare.verdict import (
    Ruling,
    Status,
    is_minor,
    is_plain_rounding,
    verdict_on,
)
from graphrun.validation.diagnose.exports.alignment import are_paired
from graphrun.validation.diagnose.exports.diagnosis import ExportDiagnosis
from graphrun.validation.references.expected import no_value_in
from graphrun.validation.report.results import Note, NoteKind
from graphrun.validation.report.words import amount

if TYPE_CHECKING:
    from graphrun.validation.references.pytorch.module import TorchModule

_UNDECIDED = (
    "the model amplifies rounding enough to explain its error, but a bug would look the same. "
    "Export its submodules one by one and validate each, or accept the error with `rtol`"
)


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
            else:
                self.figures.add_unchecked(name, no_value_in(self._module.name))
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

    def _verdicts(self, case: Case, theirs: Mapping[str, Value]) -> dict[str, Ruling]:
        outputs = {name: at for at, name in enumerate(case.graph.outputs) if name in theirs}
        verdicts = {
            name: self.context.output_verdict(case, at, theirs[name])
            for name, at in outputs.items()
        }
        if any(is_random(node, case.graph.constants) for node in case.graph.all_nodes()):
            if not self._module.is_random:  # Then the random node is itself the fault.
                verdicts |= dict.fromkeys(_with_status(verdicts, "unchecked"), ("differ", ""))
            return verdicts
        judge = self.context.judge(case)
        doubtful = [
            name
            for name, at in outputs.items()
            if not (judge.tolerance or are_paired(theirs[name], judge.ours[at]))
            and verdict_on(judge, at, theirs[name])[0] == "agree"
        ]
        return verdicts | self._step_by_step(case, doubtful, verdicts) if doubtful else verdicts

    def _step_by_step(
        self, case: Case, names: Sequence[str], verdicts: Mapping[str, Ruling]
    ) -> dict[str, Ruling]:
        """Judge errors that only the model's sensitivity excuses, from inside the module."""
        if status := self._diagnosis.step_by_step(case, names):
            return dict.fromkeys(names, (status, ""))
        undecided = (name for name in names if verdicts[name][0] == "unchecked")
        return dict.fromkeys(undecided, ("unchecked", _UNDECIDED))

    def _diagnose(self, case: Case, wrong: Sequence[str]) -> None:
        by_position = self._module.values_by_position(case)
        ours = dict(zip(case.graph.outputs, case.outputs, strict=True))
        if all(name in by_position and is_minor(by_position[name], ours[name]) for name in wrong):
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

    def _note(self, kind: NoteKind, message: str) -> None:
        self._notes.setdefault(kind, Note(kind, message))


def _with_status(verdicts: Mapping[str, Ruling], status: Status) -> list[str]:
    return [name for name, verdict in verdicts.items() if verdict[0] == status]
