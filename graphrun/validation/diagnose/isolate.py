"""Turn a fault of a whole model into a finding that names the few nodes behind it."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from graphrun.concurrency import cached_property
from graphrun.errors import counted, tolerating_failure
from graphrun.ir import Node, Value
from graphrun.validation.case import Case
from graphrun.validation.compare.distance import Tolerance, distance, is_surprising
from graphrun.validation.compare.sensitivity import Judge
from graphrun.validation.diagnose import optimizers
from graphrun.validation.diagnose.comparison import Comparison
from graphrun.validation.diagnose.evidence import ANOTHER_RESULT, Fault, runtime_remedy
from graphrun.validation.diagnose.shrink import shrunk
from graphrun.validation.references import Failure
from graphrun.validation.references.deploy import Deployer
from graphrun.validation.references.process import Outcome
from graphrun.validation.references.runtimes import OPTIMIZED, Setting
from graphrun.validation.report.results import Finding
from graphrun.validation.report.words import joined, named

_SECONDS_TO_SHRINK = 90
_FEW_NODES = 24


@dataclass
class Isolator:
    """Finds the fewest nodes and optimizers with which a fault still shows."""

    deployer: Deployer
    tolerance: Tolerance

    @cached_property
    def _optimizer_names(self) -> list[str]:
        return optimizers.optimizer_names(self.deployer)

    def faults(
        self, finding: Finding, comparison: Comparison, setting: Setting | None, is_whole: bool
    ) -> list[Fault]:
        """For a comparison, of the whole model or of a window, in which `setting` went wrong.

        There are none if the difference turns out to be rounding after all.
        """
        judge, theirs = comparison.judge, comparison.outcome(setting)
        wrong = [] if isinstance(theirs, Failure) else comparison.wrong(theirs)
        wrong.sort(key=comparison.faulty_sources.__contains__)
        whole = Fault(finding, [], judge.case, list(judge.ours), theirs, wrong, setting)
        whole.opset = self.deployer.older_opset
        if finding.kind == "optimizer":
            faults = self._optimizer_faults(whole, comparison)
        else:
            faults = [self._other_fault(whole)]
        if self._is_rounding(whole, faults):
            return []
        outputs = [repr(judge.case.graph.outputs[at]) for at in wrong]
        for fault in faults:
            if len(fault.nodes) > _FEW_NODES:
                count = counted(len(fault.nodes), "node")
                fault.finding.details.append(f"No part smaller than {count} was found to show it.")
            if is_whole and outputs and fault.case.graph.outputs != judge.case.graph.outputs:
                fault.finding.details.append(f"It reaches the model's output {joined(outputs)}.")
        return faults

    def _is_rounding(self, whole: Fault, faults: list[Fault]) -> bool:
        """Whether a small difference comes down to a few nodes that stay within their bounds."""
        if isinstance(whole.theirs, Failure) or any(
            is_surprising(distance(whole.ours[at], whole.theirs[at]).largest, whole.ours[at])
            for at in whole.wrong
        ):
            return False
        return all(
            len(fault.nodes) <= _FEW_NODES
            and not isinstance(fault.theirs, Failure)
            and not Judge(fault.case, fault.ours, self.tolerance, worst=True).wrong(fault.theirs)
            for fault in faults
        )

    def _optimizer_faults(self, whole: Fault, comparison: Comparison) -> list[Fault]:
        def is_right(setting: Setting) -> bool:
            return comparison.is_like_unoptimized(comparison.run(setting))

        workaround = optimizers.workaround(self._optimizer_names, is_right)
        saturates = not isinstance(whole.theirs, Failure) and is_right(optimizers.EXACT_PRODUCTS)
        faults = list(self._separate_faults(replace(whole, workaround=workaround)))
        for fault in faults:
            finding = fault.finding
            finding.message = f"With {_culprits(finding.optimizers)}, the model {_effect(fault)}."
            finding.details.append(f"It goes wrong on {named(fault.nodes, 10)}.")
            finding.remedy = optimizers.session_code(
                optimizers.EXACT_PRODUCTS if saturates else workaround
            )
            finding.remedy_checked = True
            fault.explain()
            if saturates:
                finding.details.append(f"Cause: {optimizers.SATURATION}")
        return faults

    def _separate_faults(self, whole: Fault) -> Iterator[Fault]:
        """Split a fault by optimizer, running each with the other faulty ones off."""
        assert whole.workaround
        culprits = whole.workaround.disabled
        groups: list[tuple[list[str], Fault]] = []
        for culprit in culprits if len(culprits) > 1 else ():
            others = Setting(OPTIMIZED.level, tuple(name for name in culprits if name != culprit))
            fault = self._smallest(replace(whole, setting=others))
            group = next((g for g in groups if set(g[1].nodes) & set(fault.nodes)), None)
            if group:
                group[0].append(culprit)
            else:
                groups.append(([culprit], fault))
        if len(groups) < 2:
            groups = [(list(culprits), self._smallest(whole))]
        for names, fault in groups:
            fault.finding = replace(whole.finding, optimizers=names, details=[])
            yield fault

    def _other_fault(self, whole: Fault) -> Fault:
        """Describe a fault of the compiled engine, or of a runtime without optimization."""
        fault = self._smallest(whole)
        finding = fault.finding
        runtime = self.deployer.runtime.name
        who = runtime if fault.setting else "graphrun's compiled engine"
        finding.message = f"{who} {_effect(fault)} in {named(fault.nodes, 4) or 'the model'}."
        if fault.setting:
            finding.sides, finding.remedy = ("graphrun", who), runtime_remedy(who, "these nodes")
        else:
            finding.remedy_checked = True
            finding.sides = ("the numpy engine", "the compiled engine")
            finding.remedy = "graphrun.load(path, engine='numpy')"
        fault.explain()
        if fault.setting and (node := _overflowing(fault)):
            finding.message = f"The model overflows float16 in {node}, which {who} hides."
            finding.details.append(
                f"{who} keeps float32 between these nodes here. Hardware that rounds after each "
                "one, as the standard says, gives infinity."
            )
            finding.remedy = (
                "Keep these nodes in float32. `graphrun quantize MODEL SMALL.onnx --to float16 -i "
                "INPUTS` makes a copy of the float32 model that is safe."
            )
        elif fault.setting:
            finding.details.append("It does not show when each node runs alone.")
        return fault

    def _smallest(self, whole: Fault) -> Fault:
        smallest = whole

        def shows(case: Case) -> bool:
            nonlocal smallest
            fault = self._attempt(whole, case)
            smallest = fault or smallest
            return fault is not None

        shrunk(whole.case, shows, time.monotonic() + _SECONDS_TO_SHRINK)
        return replace(smallest, nodes=list(smallest.case.graph.nodes))

    def _attempt(self, whole: Fault, case: Case) -> Fault | None:
        """The same fault in another case: the same failure, or else a wrong result."""
        theirs = self.deployer.run(case, whole.setting)
        if _failure(theirs) != _failure(whole.theirs):
            return None
        avoided = [self.deployer.run(case, whole.workaround)] if whole.workaround else []
        also_right = [outcome for outcome in avoided if not isinstance(outcome, Failure)]
        if len(also_right) < len(avoided):
            return None
        ours = None
        with tolerating_failure():
            ours = case.run()
        if ours is None:
            return None
        if isinstance(theirs, Failure):
            return replace(whole, case=case, ours=ours, theirs=theirs)
        wrong = Judge(case, ours, self.tolerance).wrong(theirs, *also_right)
        return replace(whole, case=case, ours=ours, theirs=theirs, wrong=wrong) if wrong else None


def _overflowing(fault: Fault) -> Node | None:
    """The first node that makes an infinite float16, if the runtime's outputs are all finite."""
    if isinstance(fault.theirs, Failure) or any(map(_is_infinite_half, fault.theirs)):
        return None
    values = dict(fault.case.feeds)
    for node in fault.case.steps(values):
        reads, made = ([values[n] for n in names if n] for names in (node.reads, node.outputs))
        if any(map(_is_infinite_half, made)) and not any(map(_is_infinite_half, reads)):
            return node
    return None


def _is_infinite_half(value: Value) -> bool:
    return getattr(value, "dtype", None) == np.float16 and bool(np.isinf(value).any())


def _culprits(names: list[str]) -> str:
    if not names:
        return "onnxruntime's optimizations on"
    return f"onnxruntime's optimizer{'s' * (len(names) > 1)} {joined(names)}"


def _effect(fault: Fault) -> str:
    return _failure(fault.theirs) or ANOTHER_RESULT


def _failure(outcome: Outcome) -> str | None:
    return outcome.what if isinstance(outcome, Failure) else None
