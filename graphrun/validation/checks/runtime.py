"""Check a model in a runtime: each node alone, and then the whole as it is deployed."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from graphrun.validation.case import Case
from graphrun.validation.checks import Check, Context
from graphrun.validation.checks.nodes import NodeChecker
from graphrun.validation.checks.whole import WholeChecker
from graphrun.validation.compare.metrics import output_error, relative_error
from graphrun.validation.compare.verdict import is_minor, verdict_on
from graphrun.validation.diagnose.error_growth import measure_error_growth
from graphrun.validation.diagnose.reproducer import write_reproducers
from graphrun.validation.references import Failure
from graphrun.validation.references.deploy import Deployment
from graphrun.validation.references.process import MissingRuntimeError
from graphrun.validation.references.runtimes import OPTIMIZED
from graphrun.validation.references.single_node import NodeRunner
from graphrun.validation.report.results import Note
from graphrun.validation.report.words import amount, named

# A runtime's default precision is worth a note if it costs this much.
_LOWER_PRECISION = 1e-4


class RuntimeCheck(Check):
    """Compares with a runtime. Unless it `is_asked_for`, only wrong outputs get a closer look."""

    def __init__(
        self, deployment: Deployment, context: Context, repro: Path | None, is_asked_for: bool
    ) -> None:
        super().__init__(deployment, context)
        self._deployment, self._deployer = deployment, deployment.deployer
        self._repro, self.is_asked_for = repro, is_asked_for
        self._nodes = NodeChecker(context, NodeRunner(deployment.graph, self._deployer))
        self._whole = WholeChecker(context, deployment, self.figures)
        self._notes: list[Note] = []
        self._faulty_case: Case | None = None

    def add(self, case: Case) -> None:
        if not self.is_asked_for and self._needs_no_closer_look(case):
            return
        self.is_asked_for = True
        with self._deployment.running_aside(case):
            trace = self._nodes.check(case)
            # Otherwise the compiled engine computes these in float32, and is right to differ.
            self._deployer.exact |= trace.has_narrow_floats
            self.context.progress.announce("Running graphrun, compiled")
            self._deployment.run(case, None)
        if self._nodes.older_opsets:
            self._deployment.fall_back_to(min(self._nodes.older_opsets.values()))
        self._whole.check(case, trace)
        if self._whole.faults:
            self._faulty_case = self._faulty_case or case
        if not case.sample and OPTIMIZED not in self._deployer.runtime.settings:
            self._note_default_precision(case)

    def finish(self) -> None:
        super().finish()
        if not self.is_asked_for:
            self.context.report.notes += self._notes[:1]
            return
        report, table = self.context.report, self.context.table
        faults = self._nodes.faults() + self._whole.faults
        for fault in faults:
            table.attach(fault.finding, fault.nodes)
        if self._repro is not None:
            self.context.progress.announce("Writing reproducers")
            write_reproducers(faults, self._deployer, self.context.tolerance, self._repro)
        report.findings += [fault.finding for fault in faults]
        report.runs += self._whole.runs.values()
        report.sensitivity = self._whole.amplification.sensitivity
        report.notes += self._whole.amplification.notes(table.rows)
        report.notes += [*self._notes, *self._version_notes()]
        if self._faulty_case and report.findings[0] is self._whole.faults[0].finding:
            measure_error_growth(self._faulty_case, self._whole.faults[0], self._deployer, table)

    def _needs_no_closer_look(self, case: Case) -> bool:
        runtime = self._deployer.runtime.name
        self.context.progress.announce(f"Running {runtime}")
        try:
            theirs = self.reference.values(case)
        except MissingRuntimeError:
            theirs = Failure("is not installed")
        if isinstance(theirs, Failure):
            message = f"The model was not checked in {runtime}, which {theirs}."
            self._notes += [Note("runtime", message)] * (not theirs.fatal)
            return not theirs.fatal
        judge = self.context.judge(case)
        outputs = enumerate(case.graph.outputs)
        verdicts = {name: verdict_on(judge, at, theirs[name]) for at, name in outputs}
        if any(status == "differ" for status, _ in verdicts.values()):
            return False
        for name, ours in zip(case.graph.outputs, case.outputs, strict=True):
            if verdicts[name][0] != "agree":
                continue
            if judge.tolerance or is_minor(ours, theirs[name], case.epsilon):
                self.figures.add(name, case.sample, ours, theirs[name], verdicts[name])
            else:
                error = amount(relative_error(ours, theirs[name]))
                message = (
                    f"{runtime} and graphrun are {error} apart in {name!r}, which the model's "
                    "sensitivity to rounding can explain. `--runtime` checks that node by node."
                )
                self._notes.append(Note("sensitivity", message))
        return True

    def _note_default_precision(self, case: Case) -> None:
        full, default = self.reference.values(case), self._deployment.run(case, OPTIMIZED)
        if isinstance(full, Failure) or isinstance(default, Failure):
            return
        error = output_error([full[name] for name in case.graph.outputs], default)
        if error > _LOWER_PRECISION:
            message = (
                f"{self._deployer.runtime.name} was checked in full precision. By default it takes "
                f"a lower one on this CPU, which moves the outputs by {amount(error)}. To deploy "
                "what was checked, compile with {'INFERENCE_PRECISION_HINT': 'f32'}."
            )
            self._notes.append(Note("precision", message))

    def _version_notes(self) -> Iterator[Note]:
        deployer, older = self._deployer, self._nodes.older_opsets
        runtime, newest = deployer.runtime.name, deployer.newest_opset
        if deployer.is_too_new(self.context.program):
            yield Note(
                "opset",
                f"The file is too new for {runtime}, which ends at opset {newest} and IR version "
                f"{deployer.newest_ir_version}, so it was checked after conversion. To deploy it, "
                f"use `graphrun convert --opset {deployer.older_opset or newest}`.",
            )
        if nodes := [node for node, opset in older.items() if opset < min(node.opset, newest)]:
            opset = min(older.values())
            message = (
                f"{runtime} runs {named(nodes)} only at an older opset, where the meaning is the "
                f"same. To deploy what was checked, use `graphrun convert --opset {opset}`."
            )
            yield Note("opset", message, [node.label for node in nodes])
