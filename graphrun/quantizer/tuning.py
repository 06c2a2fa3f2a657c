"""The search: first the smallest formats for the weights, then the cheapest arithmetic on them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from graphrun.errors import located
from graphrun.ir import Graph, Node
from graphrun.quantizer.arithmetic import Arithmetic, BlockArithmetic
from graphrun.quantizer.calibration import Calibration
from graphrun.quantizer.clock import Clock
from graphrun.quantizer.float16 import Float16Arithmetic
from graphrun.quantizer.formats import Format
from graphrun.quantizer.int8 import Int8Arithmetic
from graphrun.quantizer.outputs import ComparedOutput
from graphrun.quantizer.preparing import Prepared
from graphrun.quantizer.ranking import Errors, grouped, probe, probe_plan, site_loads
from graphrun.quantizer.search import Choice, Level, search
from graphrun.quantizer.storage import Stored, stored
from graphrun.quantizer.trials import Trial, Trials
from graphrun.quantizer.weights import Weight, find_weights
from graphrun.validation.case import Case

ARITHMETICS: Mapping[str, Callable[[Stored, Calibration], Arithmetic]] = {
    "float16": Float16Arithmetic,
    "int8": Int8Arithmetic,
    "int4": BlockArithmetic,
}
# The FLOPs that one trial may take, and those of the calibration. Each has a range of samples.
_TRIAL_FLOPS, _TRIAL_SAMPLES = 7e11, (16, 4096)
_CALIBRATION_FLOPS, _CALIBRATION_SAMPLES = 2e11, (8, 1024)
_MOST_CALIBRATION_RUNS = 24
# The errors of int8 arithmetic come in rare spikes, which a search learns to dodge on its own
# samples alone. It saves no space, so it gets only a part of a bound on agreement.
_SHARE_OF_ARITHMETIC = 0.55
# If the weights use more of the bounds than this, too few nodes could be lowered to save time.
_MOST_SPENT = 0.85
# Fewer predictions cannot tell what int8 arithmetic would do to the agreement.
_FEWEST_PREDICTIONS = 30
# For the estimate of the time left: what a stage's ranking and its search usually take, in trials.
_RANKING_TRIALS, _SEARCH_TRIALS = 5, 4
_STAGE_TRIALS = 1 + _RANKING_TRIALS + _SEARCH_TRIALS

Site = TypeVar("Site", Weight, Node)


@dataclass(frozen=True, eq=False)
class Tuned:
    """A choice of formats and of `lowered` nodes. `why_not` is the reason if no node was tried."""

    arithmetic: Arithmetic
    lowered: frozenset[Node] = frozenset()
    why_not: str = ""

    @property
    def formats(self) -> Mapping[Weight, Format]:
        return self.arithmetic.stored.formats

    @property
    def size(self) -> int:
        """The bytes of the weights."""
        return sum(weight.byte_count(form) for weight, form in self.formats.items())

    def graph(self) -> Graph:
        return self.arithmetic.applied(self.lowered)


@dataclass(frozen=True)
class _Option:
    """One precision for a weight or node: its bytes or FLOPs, and its own rounding error."""

    cost: float
    loss: float


@dataclass(frozen=True)
class _Stage(Generic[Site]):
    """A choice among options for each of `sites`, which are weights or nodes. Option 0 is lowest.

    `graph_of` leaves the sites that it is not given as they are in `probed_graph`, which is None if
    probes can tell nothing. About `later_trials` will follow this stage.
    """

    subject: str
    sites: Sequence[Site]
    options_of: Callable[[Site], list[_Option]]
    graph_of: Callable[[Mapping[Site, int]], Graph]
    probed_graph: Graph | None
    later_trials: int = 0


class Tuner:
    """Searches on the tuning samples. `errors` holds what the probes found for each site."""

    def __init__(self, prepared: Prepared, target: str, trials: Trials, clock: Clock) -> None:
        self._graph, self._opset = prepared.program.graph, prepared.program.opsets[""]
        self._target, self._trials, self._clock = target, trials, clock
        self._calibration = Calibration()
        self.calibrated: list[int] = []
        self._calibration_seconds = 0.0
        self.errors: dict[Weight | Node, Errors] = {}
        self.weights = find_weights(self._graph, self._calibration, target, prepared.is_16_bit)

    def start(self, tunable: Sequence[int]) -> None:
        """Calibrate on some of these samples, and run the trials on as many as time allows."""
        self._calibrate(tunable[:1])
        count = _clipped(_CALIBRATION_FLOPS / self._sample_flops, *_CALIBRATION_SAMPLES)
        if len(self._trials.samples.select(tunable[:count])) > _MOST_CALIBRATION_RUNS:
            count = _MOST_CALIBRATION_RUNS
        self._calibrate(tunable[1:count])
        # Rounding fits the samples that it was calibrated on a little better, so those come last.
        ordered = [*tunable[count:], *tunable[:count]]
        count = _clipped(_TRIAL_FLOPS / self._sample_flops, *_TRIAL_SAMPLES)
        self._trials.tune_on(ordered[:count])

    def add(self, numbers: Sequence[int]) -> None:
        """Calibrate and tune on these samples as well."""
        self._calibrate(numbers)
        self._trials.tune_on(numbers)

    @property
    def source_size(self) -> int:
        """The bytes of the weights in the source."""
        return sum(w.byte_count(w.formats(self._target)[-1]) for w in self.weights)

    @property
    def flops(self) -> float:
        """The FLOPs of a run on the first batch."""
        return self._sample_flops * self._trials.samples.batches[0].size

    def uniform(self, precision: str) -> Tuned:
        """Every weight in its smallest format for that precision, and float32 arithmetic."""
        formats = {weight: weight.formats(precision)[0] for weight in self.weights}
        return Tuned(self._arithmetic(formats))

    def tuned(self, share: float) -> Tuned:
        """The best choice that was seen to use at most `share` of each bound."""
        formats, trial = self._tune_weights(share)
        arithmetic = self._arithmetic(formats)
        if self._target == "int8" and self._scores:
            share *= _SHARE_OF_ARITHMETIC
        if why_not := self._why_no_arithmetic(trial, share):
            return Tuned(arithmetic, why_not=why_not)
        return Tuned(arithmetic, self._tune_arithmetic(arithmetic, share, trial))

    def _arithmetic(self, formats: Mapping[Weight, Format]) -> Arithmetic:
        storage = stored(self._graph, self._opset, formats)
        return ARITHMETICS[self._target](storage, self._calibration)

    def _calibrate(self, numbers: Sequence[int]) -> None:
        waiting = sorted(set(numbers) - set(self.calibrated))
        for batch in self._trials.samples.select(waiting):
            if self.calibrated and not self._clock.allows(_SEARCH_TRIALS):
                break
            self._clock.show("Calibrating", 2 * _STAGE_TRIALS)
            start = self._clock.elapsed
            with located(batch.name):
                Case(self._graph, batch.feeds).run(self._calibration)
            self.calibrated += waiting[: batch.size]
            del waiting[: batch.size]
            self._calibration_seconds += self._clock.elapsed - start

    @property
    def _sample_flops(self) -> float:
        return max(sum(self._calibration.flops.values()) / len(self.calibrated), 1)

    def _why_no_arithmetic(self, trial: Trial | None, share: float) -> str:
        if not self._clock.allows(1):
            return "the time budget ran out"
        if self._target != "int8" or trial is None:
            return ""
        comparison = next(iter(trial.comparisons.values()))
        if any(comparison.sample_counts(x)[0].sum() < _FEWEST_PREDICTIONS for x in self._scores):
            return "there are too few samples to tell what int8 does to the predictions"
        return "the weights have used up the bounds" if trial.load > _MOST_SPENT * share else ""

    @property
    def _scores(self) -> list[ComparedOutput]:
        """The outputs whose agreement is estimated from their scores."""
        outputs = self._trials.outputs
        return [x for x in outputs if x.max_changed is not None and x.class_axis is not None]

    def _tune_weights(self, share: float) -> tuple[dict[Weight, Format], Trial | None]:
        ladders = {weight: weight.formats(self._target) for weight in self.weights}

        def formats(choice: Mapping[Weight, int]) -> dict[Weight, Format]:
            return {weight: ladders[weight][at] for weight, at in choice.items()}

        stage = _Stage(
            "the weights",
            list(ladders),
            lambda w: [_Option(w.byte_count(form), w.loss(form)) for form in ladders[w]],
            lambda choice: stored(self._graph, self._opset, formats(choice)).graph,
            probed_graph=self._graph,
            later_trials=_STAGE_TRIALS,
        )
        self._clock.show("Rounding the weights", 2 * _STAGE_TRIALS)
        choice, trial = self._choose(stage, share, None)
        return formats(choice), trial

    def _tune_arithmetic(
        self, arithmetic: Arithmetic, share: float, spent: Trial | None
    ) -> frozenset[Node]:
        def lowered(choice: Mapping[Node, int]) -> frozenset[Node]:
            return frozenset(node for node, at in choice.items() if at == 0)

        if not arithmetic.costs:
            return frozenset()
        stage = _Stage(
            "the nodes",
            list(arithmetic.costs),
            lambda node: [_Option(0, 1), _Option(arithmetic.costs[node], 0)],
            lambda choice: arithmetic.applied(lowered(choice)),
            probed_graph=arithmetic.stored.graph if arithmetic.is_simulated else None,
        )
        self._clock.show(f"Trying arithmetic in {arithmetic.precision}", _STAGE_TRIALS)
        return lowered(self._choose(stage, share, spent)[0])

    def _choose(
        self, stage: _Stage[Site], share: float, spent: Trial | None
    ) -> tuple[dict[Site, int], Trial | None]:
        """The number of an option for each site, and the trial of that choice.

        If the lowest options together are within `share`, nothing needs to be ranked. `spent` is
        the trial of the last options, unless those give the source itself.
        """

        seen: dict[Choice, Trial] = {}

        def by_site(choice: Choice) -> dict[Site, int]:
            return dict(zip(stage.sites, choice, strict=True))

        def load_of(choice: Choice) -> float | None:
            if choice not in seen:
                if not self._clock.allows(1):
                    return None
                left = stage.later_trials + max(_SEARCH_TRIALS - len(seen), 1)
                self._clock.show(f"Choosing the precision of {stage.subject}", left)
                seen[choice] = self._trials.trial(stage.graph_of(by_site(choice)))
            return seen[choice].load

        lowest = (0,) * len(stage.sites)
        seen[lowest] = self._trials.trial(stage.graph_of(by_site(lowest)))
        if seen[lowest].load <= share:
            return by_site(lowest), seen[lowest]
        if not self._clock.allows(1):
            return dict.fromkeys(stage.sites, -1), spent
        levels = self._levels(stage, seen[lowest], spent)
        choice = search(levels, load_of, share, spent.load if spent else 0)
        return by_site(choice), seen.get(choice, spent)

    def _levels(self, stage: _Stage[Site], failed: Trial, spent: Trial | None) -> list[list[Level]]:
        """Each option's cost and expected load, given the `failed` trial of the lowest options."""
        options = {site: stage.options_of(site) for site in stage.sites}
        losses = {site: each[0].loss for site, each in options.items()}
        costs = {site: each[-1].cost for site, each in options.items() if site not in self.errors}
        self._rank(stage, costs, losses, failed)
        before = spent.loads if spent else {}
        added = {
            output: math.sqrt(max(load**2 - before.get(output, 0) ** 2, 0))
            for output, load in failed.loads.items()
        }
        loads = site_loads(losses, {x: self.errors[x] for x in losses if x in self.errors}, added)
        return [
            [Level(x.cost, loads[site] * x.loss / (losses[site] or 1)) for x in each]
            for site, each in options.items()
        ]

    def _rank(
        self,
        stage: _Stage[Site],
        costs: Mapping[Site, float],
        losses: Mapping[Site, float],
        failed: Trial,
    ) -> None:
        """Probe the sites of `costs`, on the samples that the `failed` trial hurt most."""
        clock, trials = self._clock, self._trials
        # A probe runs half of the model on average, and is twice as fast as calibrating.
        run_seconds = self._calibration_seconds / len(self.calibrated) / 4
        most_runs = clock.spare_seconds(2) / 2 / max(run_seconds, 1e-6)
        nodes = len(self._calibration.flops)
        probes, count = probe_plan(len(costs), self._sample_flops, nodes, most_runs)
        if not probes or stage.probed_graph is None:
            return

        def variant(group: Sequence[Site]) -> Graph:
            return stage.graph_of(dict.fromkeys(group, 0))

        def may_go_on(done: float) -> bool:
            left = stage.later_trials + _SEARCH_TRIALS + _RANKING_TRIALS * (1 - done)
            clock.show(f"Ranking {stage.subject}", left)
            return clock.allows(2)

        worst = max(failed.comparisons.values(), key=lambda x: x.worst_error()).worst_samples()
        batches = trials.samples.select(trials.tuning[at] for at in worst[:count])
        groups = grouped(costs, losses, probes)
        found = probe(stage.probed_graph, batches, trials.outputs, groups, variant, may_go_on)
        self.errors.update(found.items())


def _clipped(count: float, low: int, high: int) -> int:
    return int(min(max(count, low), high))
