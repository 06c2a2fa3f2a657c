"""Check the whole model as it is deployed, in a runtime and in our compiled engine."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from graphrun.ir import Value
from graphrun.validation.case import Case, downstream, weight_bytes
from graphrun.validation.checks import Context
from graphrun.validation.checks.nodes import Trace
from graphrun.validation.compare.distance import Tolerance, distance, flat, is_continuous
from graphrun.validation.compare.sensitivity import Judge, in_float64
from graphrun.validation.compare.verdict import Ruling, Status, is_minor
from graphrun.validation.diagnose.amplification import Amplification
from graphrun.validation.diagnose.comparison import Comparison
from graphrun.validation.diagnose.evidence import ANOTHER_RESULT, Fault
from graphrun.validation.diagnose.isolate import Isolator
from graphrun.validation.diagnose.shrink import windows
from graphrun.validation.references import Failure
from graphrun.validation.references.deploy import Deployment, type_of
from graphrun.validation.references.runtimes import OPTIMIZED, UNOPTIMIZED, Setting
from graphrun.validation.report.outputs import OutputFigures
from graphrun.validation.report.results import Finding, Kind, RunResult
from graphrun.validation.report.table import greatest, merge_run

_QUICK_BYTES = 32 << 20
_SECONDS_FOR_WINDOWS, _SECONDS_FOR_SHORT_WINDOWS = 60, 10
_OUT_OF_TIME = (
    "only the model's sensitivity excuses this, and there was no time to check all its parts. Try "
    "smaller inputs, or set `--rtol`"
)


class WholeChecker:
    """Runs the whole model at each setting, and isolates the faults that it finds."""

    def __init__(self, context: Context, deployment: Deployment, figures: OutputFigures) -> None:
        self.faults: list[Fault] = []
        self.runs: dict[str, RunResult] = {}
        self.amplification = Amplification()
        self._table, self._tolerance = context.table, context.tolerance
        self._deployment, self._deployer, self._figures = deployment, deployment.deployer, figures
        runtime = self._deployer.runtime
        self._names: dict[Setting | None, str] = {
            **{setting: f"{runtime.name}, {words}" for setting, words in runtime.settings.items()},
            None: "graphrun, compiled",
        }
        self._isolator = Isolator(self._deployer, context.tolerance)
        self._announce = context.progress.announce
        self._faulted: set[Setting | None] = set()
        self._searched: set[Setting | None] = {UNOPTIMIZED}
        self._sample = 0

    def check(self, case: Case, trace: Trace) -> None:
        """Compare the runs of one sample, after its nodes were checked."""
        self._sample = case.sample
        comparison = self._comparison(case, trace)
        precise = self._in_float64(comparison, trace)
        for setting, name in self._names.items():
            self._announce(f"Running {name}")
            result, outcome = self._result(comparison, setting), comparison.outcome(setting)
            if not isinstance(outcome, Failure):
                result.error = _largest(trace.ours, outcome, comparison.judged)
                result.error_from_float64 = _from_float64(precise, outcome, comparison.judged)
                if result.status == "agree":
                    result.status, result.reason = self._check_windows(comparison, setting, outcome)
                if result.status == "agree":
                    self.amplification.watch(comparison.judge, outcome, comparison.judged)
                if setting == self._deployer.runtime.deployed_setting:
                    self._add_figures(comparison, outcome, result)
            merge_run(self.runs, result)
        ours = RunResult("graphrun, numpy", "agree", "the reference")
        ours.error_from_float64 = _from_float64(precise, trace.ours, comparison.judged)
        merge_run(self.runs, ours)

    def _in_float64(self, comparison: Comparison, trace: Trace) -> list[Value] | None:
        """The outputs in float64, if that run is quick or the runtimes are far enough apart."""
        judge = comparison.judge
        is_quick = trace.computed_bytes + weight_bytes(judge.case.graph) <= _QUICK_BYTES
        outcomes = [x for x in map(comparison.outcome, self._names) if not isinstance(x, Failure)]
        pairs = ((judge.ours[at], x[at]) for x in outcomes for at in comparison.judged)
        if not is_quick and all(is_minor(*pair) for pair in pairs):
            return None
        self._announce("Computing in float64")
        return in_float64(judge.case)

    def _add_figures(self, comparison: Comparison, theirs: list[Value], run: RunResult) -> None:
        judge = comparison.judge
        wrong = comparison.wrong(theirs) if run.status == "differ" else []
        # A fault that hides under amplified rounding is in no output that can be named.
        for at in comparison.judged:
            differs = run.status == "differ" and (at in wrong or not wrong)
            status: Status = "differ" if differs else "agree"
            name = judge.case.graph.outputs[at]
            self._figures.add(name, self._sample, judge.ours[at], theirs[at], (status, ""))

    def _comparison(self, case: Case, trace: Trace) -> Comparison:
        pinned = _pinned(case, trace) if trace.random_nodes else case
        comparison = Comparison(
            Judge(pinned, trace.ours, self._tolerance),
            partial(self._deployment.run, case),
            trace.chained,
            lambda node: self._table[node].status == "differ",
        )
        if not comparison.faulty_sources:
            comparison.judge.calibrate(trace.chained)
        if not trace.random_nodes:
            return comparison
        # Noise may be scaled by zero. If it is not, every runtime is given our random numbers.
        unjudged = downstream(pinned.graph, trace.random_nodes.__contains__)
        outcomes = map(comparison.outcome, self._names)
        if unjudged or any(isinstance(x, Failure) or comparison.wrong(x) for x in outcomes):
            return replace(comparison, run=partial(self._deployer.run, pinned), unjudged=unjudged)
        return comparison

    def _result(self, comparison: Comparison, setting: Setting | None) -> RunResult:
        name, outcome = self._names[setting], comparison.outcome(setting)
        wrong = [] if isinstance(outcome, Failure) else comparison.wrong(outcome)
        if not wrong and not isinstance(outcome, Failure):
            return _passed(name, comparison)
        what = outcome.what if isinstance(outcome, Failure) else ANOTHER_RESULT
        sources, unoptimized = comparison.faulty_sources, comparison.outcome(UNOPTIMIZED)
        if setting == OPTIMIZED and not isinstance(unoptimized, Failure):
            if not comparison.is_like_unoptimized(outcome):
                found = self._isolate("optimizer", comparison, setting)
                return RunResult(name, "differ", what) if found else _passed(name, comparison)
            if not (self._tolerance or comparison.wrong(unoptimized)):
                return _passed(name, comparison)
        if sources and all(at in sources for at in wrong):
            source = sources[wrong[0]] if wrong else next(iter(sources.values()))
            return RunResult(name, "differ", f"follows from {source}")
        if setting and isinstance(outcome, Failure) and not outcome.fatal:
            return RunResult(name, "unchecked", str(outcome))
        is_known = setting == OPTIMIZED and UNOPTIMIZED in self._faulted
        found = is_known or self._isolate("model" if setting else "engine", comparison, setting)
        return RunResult(name, "differ", what) if found else _passed(name, comparison)

    def _check_windows(
        self, comparison: Comparison, setting: Setting | None, outputs: Sequence[Value]
    ) -> Ruling:
        """Check short parts of the graph, where rounding cannot grow enough to hide a fault."""
        if setting in self._searched or self._tolerance or not comparison.is_far(outputs):
            return "agree", ""
        self._searched.add(setting)
        self._announce(f"Looking closer at {self._names[setting]}")
        start = time.thread_time()
        deadline = start + _SECONDS_FOR_WINDOWS
        for case in windows(comparison.judge.case, deadline, start + _SECONDS_FOR_SHORT_WINDOWS):
            if any(self._table[node].status != "agree" for node in case.graph.all_nodes()):
                continue
            near = Comparison(
                Judge(case, case.run(), Tolerance()), partial(self._deployer.run, case)
            )
            outcome = near.outcome(setting)
            if isinstance(outcome, Failure) or not near.wrong(outcome):
                continue
            kind: Kind = "optimizer" if setting else "engine"
            if not near.is_like_unoptimized(outcome) and self._isolate(kind, near, setting, False):
                return "differ", ANOTHER_RESULT
        return ("unchecked", _OUT_OF_TIME) if time.thread_time() > deadline else ("agree", "")

    def _isolate(
        self, kind: Kind, comparison: Comparison, setting: Setting | None, is_whole: bool = True
    ) -> bool:
        """Make findings of a wrong run, and give whether it has a fault. One sample's suffice."""
        if setting not in self._faulted:
            self._announce(f"Isolating a fault of {self._names[setting]}")
            finding = Finding(kind, "", [], sample=self._sample)
            if faults := self._isolator.faults(finding, comparison, setting, is_whole):
                self.faults += faults
                self._faulted.add(setting)
        return setting in self._faulted


def _passed(name: str, comparison: Comparison) -> RunResult:
    for output in comparison.judge.case.graph.outputs:
        if source := comparison.unjudged.get(output):
            return RunResult(name, "unchecked", f"{output!r} depends on the random {source}")
    return RunResult(name, "agree")


def _pinned(case: Case, trace: Trace) -> Case:
    """The case with its random nodes' results as inputs. Those inside subgraphs stay."""
    graph = case.graph
    pinned = {node for node in graph.nodes if node in trace.random_nodes and not node.subgraphs}
    draws = {name: trace.draws[name] for node in pinned for name in node.outputs if name}
    types = {name: kind for name, value in draws.items() if (kind := type_of(value))}
    graph = replace(
        graph,
        nodes=tuple(node for node in graph.nodes if node not in pinned),
        inputs=(*graph.inputs, *draws),
        types={**graph.types, **types},
    )
    return Case(graph, {**case.feeds, **draws})


def _largest(ours: Sequence[Value], theirs: Sequence[Value], at: Iterable[int]) -> float | None:
    return greatest(distance(ours[each], theirs[each]).largest for each in at)


def _from_float64(
    precise: Sequence[Value] | None, theirs: Sequence[Value], judged: Iterable[int]
) -> float | None:
    floats = (at for at in judged if is_continuous(flat(theirs[at])))
    return None if precise is None else _largest(precise, theirs, floats)
