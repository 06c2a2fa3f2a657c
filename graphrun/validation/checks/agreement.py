"""The rule by which a model agrees with expected values.

Some models turn a last bit into an error of 10%, which is as much as a bug makes. So an error that
only the model's sensitivity excuses needs evidence: other implementations run the same model, and
show whether the expected values lie among their results.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import combinations

from graphrun.concurrency import cached_property
from graphrun.ir import Value
from graphrun.validation.case import Case
from graphrun.validation.compare.distance import distance
from graphrun.validation.compare.metrics import relative_error
from graphrun.validation.compare.sensitivity import Judge
from graphrun.validation.compare.verdict import (
    Ruling,
    in_fixed_order,
    is_minor,
    is_plain_rounding,
    is_undetermined,
    like,
    verdict_on,
)
from graphrun.validation.references import Failure
from graphrun.validation.references.deploy import Deployment, type_of
from graphrun.validation.references.process import MissingRuntimeError, Outcome
from graphrun.validation.references.runtimes import Setting
from graphrun.validation.report.words import amount

# Expected values lie apart if they are this many times as far from the nearest implementation as
# any two implementations are from each other.
_APART = 2
_ONLY_SENSITIVITY = (
    "it is {} off. The model amplifies rounding enough to explain that, but a bug would look the "
    "same. To tell them apart, compare node by node: give inner values too, or use `--against` "
    "with the model that made the values. To accept the error, set `--rtol`"
)


@dataclass
class Agreement:
    """Judges expected values for the outputs of one case."""

    judge: Judge
    # Starts the runtime when it is first needed.
    deployment: Callable[[], Deployment]
    # Whether another check will report it if graphrun and the runtime differ.
    is_runtime_checked: bool
    # Whether the case is the whole model, and not a part of it.
    is_whole: bool = True
    # False for values from a system that is known to round in its own way, and so to lie apart.
    rounds_alike: bool = True
    _outcomes: dict[Setting | None, Outcome] = field(default_factory=dict, init=False)

    def verdict(self, at: int, expected: Value) -> Ruling:
        """The status of the output at position `at`. The cheapest evidence is tried first."""
        judge = self.judge
        if judge.tolerance:
            return verdict_on(judge, at, expected)
        ours, ordered = self._ordered(at, judge.ours[at]), self._ordered(at, expected)
        is_small = is_plain_rounding(ours, ordered) or self._is_minor(ours, ordered)
        if is_small and verdict_on(judge, at, expected)[0] == "agree":
            return "agree", ""
        if self.is_reproduced(at, expected):
            return "agree", ""
        ordered = like(ours, ordered)
        needs_no_evidence = (
            is_small or is_undetermined(judge.case.graph, at) or judge.is_out_of_reach(at, ordered)
        )
        if needs_no_evidence and (ruling := verdict_on(judge, at, expected))[0] != "agree":
            return ruling
        results = [ours, *self._results(at, *self.deployment().deployer.runtime.settings, None)]
        is_reproduced = any(self._is_minor(result, ordered) for result in results)
        if not is_reproduced and (evidence := self._evidence_of_bug(at, results, ordered)):
            return "differ", evidence
        if (ruling := verdict_on(judge, at, expected))[0] != "agree" or is_reproduced:
            return ruling
        return "unchecked", _ONLY_SENSITIVITY.format(amount(relative_error(ordered, ours)))

    def is_reproduced(self, at: int, expected: Value) -> bool:
        """Whether the runtime, set up as one deploys it, computes this value from the model."""
        runtime = self.deployment().deployer.runtime
        setting = runtime.deployed_setting
        ordered = self._ordered(at, expected)
        if not any(is_plain_rounding(result, ordered) for result in self._results(at, setting)):
            return False
        # An optimizer may drop a random node, as onnxruntime's does a Dropout that is training.
        if is_undetermined(self.judge.case.graph, at):
            results = self._results(at, *runtime.settings)
            return all(is_plain_rounding(result, ordered) for result in results)
        return self.is_runtime_checked or verdict_on(self.judge, at, expected)[0] != "differ"

    def _evidence_of_bug(self, at: int, results: list[Value], expected: Value) -> str:
        """Describe how the results lie together and the expected value apart, if they do."""
        spread = max((distance(*pair).rms for pair in combinations(results, 2)), default=0.0)
        nearest = min(distance(result, expected).rms for result in results)
        if not (self.rounds_alike and self._runtime_ran() and nearest > _APART * spread):
            return ""
        moved = self.judge.measured_sensitivity()[at].rms
        caveat = f" But the model is sensitive: other hardware could move it by {amount(moved)}."
        return (
            f"graphrun's engines and {self.deployment().deployer.runtime.name} are within "
            f"{amount(spread)} of each other, and the expected value lies apart from them."
            + caveat
            * (_APART * moved > nearest)
        )

    def _runtime_ran(self) -> bool:
        return any(setting and not isinstance(x, Failure) for setting, x in self._outcomes.items())

    def _results(self, at: int, *settings: Setting | None) -> Iterator[Value]:
        """The output at each of the runtime's settings that works. None is the compiled engine."""
        for setting in settings:
            if setting not in self._outcomes:
                self._outcomes[setting] = Failure("is not installed")
                with suppress(MissingRuntimeError):
                    self._outcomes[setting] = self._run(setting)
            if not isinstance(outcome := self._outcomes[setting], Failure):
                yield self._ordered(at, outcome[at])

    def _run(self, setting: Setting | None) -> Outcome:
        if self.is_whole:
            return self.deployment().run(self.judge.case, setting)
        return self.deployment().deployer.run(self._typed_case, setting)

    @cached_property
    def _typed_case(self) -> Case:
        """A runtime needs a type for each inner value that has become an input."""
        case = self.judge.case
        types = {name: kind for name, value in case.feeds.items() if (kind := type_of(value))}
        return replace(case, graph=replace(case.graph, types={**types, **case.graph.types}))

    def _is_minor(self, result: Value, expected: Value) -> bool:
        return is_minor(result, like(result, expected), self.judge.case.epsilon)

    def _ordered(self, at: int, value: Value) -> Value:
        return in_fixed_order(self.judge.case.graph, at, value)
