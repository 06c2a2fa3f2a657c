"""Compare a model with a second one, and say where and how that differs.

The outputs are compared on every sample. The worst is then compared node by node, from equal
inputs, where rounding has not yet grown. Last, a change that no sample has shown is unchecked.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from graphrun.errors import counted, located
from graphrun.interpreter import Visit
from graphrun.ir import Node, Value
from graphrun.validation.case import Case
from graphrun.validation.checks import Check, Context
from graphrun.validation.checks.lockstep import measure_losses
from graphrun.validation.compare.changes import Difference, GraphDiff, with_inner
from graphrun.validation.compare.distance import converted, distance
from graphrun.validation.compare.metrics import output_error
from graphrun.validation.compare.verdict import Ruling, is_minor, is_plain_rounding, verdict_on
from graphrun.validation.diagnose.changes import changed_branches, summary
from graphrun.validation.diagnose.interface import report_interface
from graphrun.validation.diagnose.loss_findings import LossFindings
from graphrun.validation.diagnose.losses import Losses
from graphrun.validation.diagnose.ranges import RangeMonitor
from graphrun.validation.references import Failure
from graphrun.validation.references.second_model import SecondModel
from graphrun.validation.report.results import Note, RunResult
from graphrun.validation.report.words import amount

_ONLY_SENSITIVITY = (
    "it is {} off. The model amplifies rounding enough to explain that, but a bug would look the "
    "same, and too few values of the two models pair up to tell. Keep the names of the values in "
    "the second model. To accept the error, set `--rtol`"
)


@dataclass
class _PairedSample:
    """One sample in both models.

    `suspects` holds the second model's outputs that are further off than the tolerance or, if there
    is none, than the last bits. `major` names those among them whose error could hide a bug.
    """

    first: Case
    second: Case
    suspects: dict[str, Value]
    major: list[str]
    error: float


class SecondModelCheck(Check):
    """`cases` gives the samples once more, for the few that need a second look."""

    def __init__(
        self, second: SecondModel, context: Context, cases: Callable[[], Iterable[Case]]
    ) -> None:
        super().__init__(second, context)
        self._second, self._cases = second, cases
        self._ranges = RangeMonitor("In the second model, the first")
        self._ran: set[Node] = set()
        self._largest: dict[str, float] = {}  # By output, the largest error of any element.
        self._major: dict[int, list[str]] = {}  # By sample, as in `_PairedSample`.
        self._worst: _PairedSample | None = None

    def add(self, case: Case) -> None:
        self.context.progress.announce("Comparing the outputs")
        if (sample := self._compare_outputs(case)) is None:
            return
        if sample.major:
            self._major[case.sample] = sample.major
        self._worst = max(self._worst or sample, sample, key=lambda x: (bool(x.major), x.error))

    def finish(self) -> None:
        report = self.context.report
        if self._worst:
            for sample in self._to_inspect(self._worst):
                diff, losses = self._compare_nodes(sample)
                if wrong := self._judge(sample, losses):
                    report.findings += LossFindings(losses).findings(wrong, sample.error)
                    self._mark_other_samples(sample)
                    break
            self._report_unseen_changes(diff, losses)
            report.notes += [*self._ranges.first_notes(), *self._unpaired_note(sample.first)]
        report_interface(self._second, report)
        super().finish()
        for own_name, name in self._second.outputs.partners.items():
            status, error = self.figures.status(name), self._largest.get(name)
            report.runs.append(RunResult(own_name, status, error=error))

    def _compare_outputs(self, case: Case, is_repeat: bool = False) -> _PairedSample | None:
        if isinstance(second := self._second.case(case), Failure):
            for name in self._second.outputs.partners.values():
                self.figures.add_unchecked(name, f"the second model {second}")
            return None
        with located(self._second.name):
            outputs = dict(zip(second.graph.outputs, second.run(self._visit), strict=True))
        ours = dict(zip(case.graph.outputs, case.outputs, strict=True))
        suspects, major = {}, []
        for name, theirs in self._second.renamed(outputs).items():
            value = converted(theirs, getattr(ours[name], "dtype", None))
            ruling: Ruling = "agree", ""
            if self.context.tolerance:
                ruling = self._whole_ruling(case, name, value)
                if ruling[0] == "differ":
                    suspects[name] = value
                    major.append(name)
            elif not is_plain_rounding(ours[name], value):
                suspects[name] = value
                major += [name] * (not is_minor(ours[name], value, case.epsilon))
            if not is_repeat:
                self.figures.add(name, case.sample, ours[name], theirs, ruling)
                largest = distance(ours[name], theirs).largest
                self._largest[name] = max(largest, self._largest.get(name, 0.0))
        error = output_error([ours[name] for name in suspects], [*suspects.values()])
        return _PairedSample(case, second, suspects, major, error)

    def _visit(self, visit: Visit) -> Sequence[Value]:
        outputs = visit.outputs()
        self._ran.add(visit.node)
        self._ranges.watch(visit.node, visit.inputs, outputs)
        return outputs

    def _to_inspect(self, worst: _PairedSample) -> Iterator[_PairedSample]:
        """The worst sample, then each other whose error is more than minor."""
        yield worst
        if others := self._major.keys() - {worst.first.sample}:
            cases = (case for case in self._cases() if case.sample in others)
            yield from filter(None, (self._compare_outputs(case, True) for case in cases))

    def _compare_nodes(self, sample: _PairedSample) -> tuple[GraphDiff, Losses]:
        first, second = sample.first, sample.second
        inputs, outputs = self._second.input_names(first), self._second.outputs.partners
        diff = GraphDiff(first.graph, second.graph, inputs, outputs)
        with located(self._second.name):
            return diff, measure_losses(first, second, diff, self.context)

    def _judge(self, sample: _PairedSample, losses: Losses) -> dict[str, Value]:
        """Decide the status of the sample's suspect outputs. Gives those that differ."""
        if self.context.tolerance or not sample.suspects:
            return sample.suspects
        self.context.progress.announce("Measuring each loss's effect on the outputs")
        by_nodes = losses.status([*sample.suspects], sample.error)
        wrong: dict[str, Value] = {}
        for name, value in sample.suspects.items():
            is_major = name in sample.major
            # A minor error in one output need not come from the loss that ruins another.
            if by_nodes == "differ" and (is_major or not sample.major):
                ruling: Ruling = "differ", ""
            else:
                ruling = self._whole_ruling(sample.first, name, value)
            if ruling[0] == "agree" and is_major and by_nodes != "agree":
                ruling = "unchecked", _ONLY_SENSITIVITY.format(amount(sample.error))
            self.figures.mark(name, ruling)
            wrong |= {name: value} if ruling[0] == "differ" else {}
        if sample.major and all(self.figures.status(name) == "agree" for name in sample.major):
            self._note_sensitivity(sample)
        return wrong

    def _whole_ruling(self, case: Case, name: str, value: Value) -> Ruling:
        return verdict_on(self.context.judge(case), case.graph.outputs.index(name), value)

    def _mark_other_samples(self, shown: _PairedSample) -> None:
        """Count a major error in any other sample as a difference, now that one is proven."""
        for sample in self._major.keys() - {shown.first.sample}:
            for name in self._major[sample]:
                self.figures.mark(name, ("differ", ""))

    def _note_sensitivity(self, sample: _PairedSample) -> None:
        notes = self.context.report.notes
        message = (
            f"The outputs are up to {amount(sample.error)} apart, yet from equal inputs each node "
            "gives the same result but for rounding. The model amplifies that rounding."
        )
        notes += [Note("sensitivity", message)] * all(x.kind != "sensitivity" for x in notes)

    def _report_unseen_changes(self, diff: GraphDiff, losses: Losses) -> None:
        """Report the changes that are in no finding.

        Other data that leaves its node's result as it was, such as a row of an embedding that no
        sample looks up, is unchecked. So is another result that moves no bit of any output.
        """
        report, table = self.context.report, self.context.table
        if changed := changed_branches(diff, table.ran | self._ran):
            report.unchecked.append(f"{changed} No sample took it. Give inputs that do, with `-i`.")
        are_identical = not any(self._largest.values())
        unseen: list[Difference] = []
        others: list[Difference] = []
        for outer in diff.first.nodes:
            for node in with_inner([outer]):
                found = diff.differences.get(node, [])
                if node not in table.ran or table[node].status == "differ" or not found:
                    continue
                if node not in diff.aligned:  # An optimizer rewires many nodes, to no effect.
                    found = [each for each in found if each.is_data]
                if outer in losses.nodes:
                    is_unseen = are_identical and node in diff.aligned
                else:
                    is_unseen = all(each.is_data for each in found)
                (unseen if is_unseen else others).extend(losses.edits(found))
        if unseen:
            report.unchecked.append(
                f"The second model has changes that no sample shows: {summary(unseen)}. Give "
                "inputs on which they matter, with `-i`."
            )
        if others:
            message = f"The second model has changes that are in no finding: {summary(others)}."
            labels = dict.fromkeys(each.node.label for each in others)
            report.notes.append(Note("changes", message, [*labels]))

    def _unpaired_note(self, case: Case) -> Iterator[Note]:
        rows = (self.context.table[node] for node in case.graph.nodes)
        if unpaired := [row.name for row in rows if row.status == "not run" and not row.constant]:
            message = (
                f"The second model has no counterpart for {counted(len(unpaired), 'node')}. "
                "What is lost there counts for the next node that has one."
            )
            yield Note("unpaired", message, unpaired)
