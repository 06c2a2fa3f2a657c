"""One quantization, from the user's model and inputs to the checked result."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from graphrun.errors import GraphrunError, counted, listing, require
from graphrun.model import Model, loaded
from graphrun.quantizer.bounds import Bounds, percent
from graphrun.quantizer.clock import Clock
from graphrun.quantizer.formats import FLOAT16
from graphrun.quantizer.outputs import describe_outputs
from graphrun.quantizer.preparing import prepared, unseeded
from graphrun.quantizer.report import HeldOut, Report, Seconds, held_out_figures, report_of
from graphrun.quantizer.runtimes import NOT_INSTALLED, ONNXRUNTIME, RUNTIME_NAMES, Runtimes
from graphrun.quantizer.samples import Batch, Samples, read_batches, split_into_rows
from graphrun.quantizer.trials import Trial, Trials
from graphrun.quantizer.tuning import Tuned, Tuner
from graphrun.validation.benchmark import Run, session_run, take_turns
from graphrun.validation.given import Inputs

# The search leaves some of each bound unused, since other samples and other CPUs give other errors.
# Each time that the final check fails, it leaves more.
_SHARES = (0.95, 0.85, 0.7, 0.5)
# So many of the samples that failed the check join the search.
_MOST_ADDED = 4
# A result that saves less than this share of what could be saved is the source in all but name.
_LEAST_SAVING = 0.1
# The time of a run with fewer FLOPs is mostly overhead and noise, so it decides nothing.
_FEWEST_TIMED_FLOPS = 1e8
_SECONDS_TIMED = 0.4


@dataclass(frozen=True)
class Quantized:
    model: Model
    report: Report


@dataclass(frozen=True)
class Generation:
    """Whether to generate the inputs that are not given, and how."""

    random: bool = False
    seed: int = 0
    dims: Mapping[str, int] | None = None


def quantized(
    model: Model,
    inputs: Inputs,
    bounds: Bounds,
    generation: Generation,
    clock: Clock,
    *,
    timed: bool = False,
) -> Quantized:
    """The smallest copy of `model` that was found within the bounds. `timed` adds its speed."""
    source = loaded(model)
    with source.in_use():
        clock.show("Reading the samples")
        batches, generated = read_batches(
            source.graph, inputs, generation.random, generation.seed, generation.dims or {}
        )
        result = _Quantization(model, batches, bounds, clock).result(timed)
    if generated:
        result.report.warnings.append(
            f"{listing(generated)} had to be generated. The error on real inputs can be far "
            "larger, so give some."
        )
    return result


class _Quantization:
    def __init__(self, model: Model, batches: list[Batch], bounds: Bounds, clock: Clock) -> None:
        self._bounds, self._clock, self._warnings = bounds, clock, list[str]()
        clock.show("Optimizing the model")
        self._prepared = prepared(loaded(model).exportable, bounds.target, batches[0].feeds)
        self._runtimes = Runtimes(model, self._prepared.program)
        self._trials = self._run_source(batches)
        self._tuner = Tuner(self._prepared, bounds.target, self._trials, clock)
        self._held_out: HeldOut | None = None
        self._seconds: dict[Tuned, dict[str, Seconds]] = {}

    def result(self, timed: bool) -> Quantized:
        tuner, target = self._tuner, self._bounds.target
        require(
            tuner.weights or target == "float16",
            f"it has no float weights that are large enough to gain from {target}. If it is "
            "quantized already, start from the float model.",
        )
        tuner.start(self._trials.samples.tunable())
        tuned, check = self._search()
        if idle := tuner.idle_weights:
            self._warnings.append(
                f"these inputs never reach {counted(len(idle), 'weight')}, such as "
                f"{idle[0].name!r}, so their rounding is not checked. Add inputs that take the "
                "other branches."
            )
        if self._clock.has_cut_short:
            self._warnings.append(
                f"the time budget of {self._clock.budget:g} s cut the search short. The result "
                "meets the bounds, but more time may give a smaller or faster one."
            )
        seconds = self._timed(tuned) if timed and self._can_time(tuned, checks=0) else {}
        report = report_of(
            self._bounds, self._trials, tuned, tuner.errors, check, self._held_out, seconds
        )
        model = self._runtimes.model(unseeded(tuned.graph()))
        return Quantized(model, replace(report, warnings=self._warnings))

    def _run_source(self, batches: list[Batch]) -> Trials:
        """Run the source on all samples, to learn what its outputs are and how long a run takes."""
        runtimes, clock, graph = self._runtimes, self._clock, self._prepared.program.graph
        clock.show("Running the model")
        start = clock.elapsed
        references = runtimes.references(runtimes.engine, batches)
        clock.trial_seconds = clock.elapsed - start
        values = {name: [each[name] for each in references] for name in references[0]}
        outputs = describe_outputs(graph, values, self._bounds)

        def run(batch: Batch) -> list[object]:
            [results] = runtimes.references(runtimes.engine, [batch])
            return [results[name] for name in graph.outputs]

        samples = Samples(split_into_rows(batches, graph, run))
        trials = Trials(runtimes, samples, outputs, self._bounds, clock)
        if all(runtimes.references(ONNXRUNTIME, batches)):
            trials.checked.append(ONNXRUNTIME)
        else:
            fault = str(failure := runtimes.failures.pop(ONNXRUNTIME))
            if failure is not NOT_INSTALLED:
                fault = f"even for the source {fault}. `graphrun validate` tells more"
            self._warnings.append(f"the result is not checked in onnxruntime, which {fault}.")
        clock.check_seconds = 1.2 * (clock.elapsed - start)
        return trials

    def _search(self) -> tuple[Tuned, Trial]:
        """The first candidate that is worth having and meets the bounds on all samples."""
        trials = self._trials
        for tuned in self._candidates():
            if not self._is_worth_having(tuned):
                continue
            self._clock.show("Checking on all samples")
            check = trials.check(tuned.graph())
            held_out = sorted(
                {*range(len(trials.samples))} - {*trials.tuning, *self._tuner.calibrated}
            )
            if held_out and not self._held_out:
                self._held_out = held_out_figures(check, trials.samples, held_out)
            if check.load <= 1:
                return tuned, check
            self._learn_from(check)
        raise self._refusal()

    def _candidates(self) -> Iterator[Tuned]:
        """Ever more careful searches. If time runs out, choices that need no search follow."""
        tuner, clock = self._tuner, self._clock
        for share in _SHARES:
            tuned = self._no_slower(tuner.tuned(share))
            yield tuned
            if not self._is_worth_having(tuned) or not clock.allows(2):
                break
        if tuned.lowered:
            yield Tuned(tuned.arithmetic, why_not="it missed the bounds on some samples")
        if clock.has_cut_short or self._is_worth_having(tuned):
            yield replace(tuner.uniform(FLOAT16.name), why_not="it missed the bounds")

    def _learn_from(self, failed: Trial) -> None:
        """Bring the runtimes and the samples that failed the check into the search."""
        trials = self._trials
        loads = {name: max(x.loads().values()) for name, x in failed.comparisons.items()}
        worst = max(loads, key=loads.__getitem__)
        if loads[worst] > 1 >= max(loads[name] for name in trials.searched):
            trials.searched.append(worst)
        if loads[worst] > 1:
            self._tuner.add(failed.comparisons[worst].worst_samples()[:_MOST_ADDED])

    def _no_slower(self, tuned: Tuned) -> Tuned:
        """int8 arithmetic saves no space, so it stays only if it saves time."""
        is_timed = self._bounds.target == "int8" and self._tuner.flops >= _FEWEST_TIMED_FLOPS
        if (
            tuned.lowered
            and is_timed
            and self._can_time(tuned, checks=1)
            and self._slower_in(tuned)
        ):
            del self._seconds[tuned]  # A busy machine can spoil one timing.
            if runtime := self._slower_in(tuned):
                why_not = f"int8 made the model slower in {RUNTIME_NAMES[runtime]}"
                return Tuned(tuned.arithmetic, why_not=why_not)
        return tuned

    def _can_time(self, tuned: Tuned, checks: int) -> bool:
        """Whether a timing fits in the budget, before so many checks. It costs about one."""
        needed = checks * self._clock.check_seconds + 6 * _SECONDS_TIMED
        return tuned in self._seconds or self._clock.spare_seconds(0) > needed

    def _slower_in(self, tuned: Tuned) -> str | None:
        times = self._timed(tuned).items()
        return next((name for name, x in times if name != "numpy" and x.after > x.before), None)

    def _timed(self, tuned: Tuned) -> dict[str, Seconds]:
        """The time of a run before and after, in each runtime. Busy spells are left out."""
        if tuned not in self._seconds:
            self._clock.show("Timing")
            runtimes, feeds = self._runtimes, self._trials.samples.batches[0].feeds
            models = runtimes.source, runtimes.model(tuned.graph())
            runs: dict[str, list[Run]] = {runtimes.engine: [partial(x.run, feeds) for x in models]}
            if ONNXRUNTIME in self._trials.checked and runtimes.loads_in_onnxruntime(
                models[1], feeds
            ):
                runs[ONNXRUNTIME] = [session_run(model, feeds) for model in models]
            self._seconds[tuned] = {
                name: Seconds(*(times.percentile(10) for times in take_turns(pair, _SECONDS_TIMED)))
                for name, pair in runs.items()
            }
        return self._seconds[tuned]

    def _size(self, tuned: Tuned | None) -> int:
        """The bytes of the weights or, given None, of the source's weights."""
        if tuned is None:
            return sum(w.byte_count(w.formats(FLOAT16.name)[-1]) for w in self._tuner.weights)
        return sum(weight.byte_count(form) for weight, form in tuned.formats.items())

    def _is_worth_having(self, tuned: Tuned) -> bool:
        """Keeping everything as it is meets any bound, but is no result."""
        target, whole = self._bounds.target, self._size(None)
        possible = whole - sum(w.byte_count(w.formats(target)[0]) for w in self._tuner.weights)
        saving = whole - self._size(tuned)
        return saving >= _LEAST_SAVING * possible if possible else bool(tuned.lowered)

    def _refusal(self) -> GraphrunError:
        """The error for bounds that were not met, which says what can be had."""
        target, trials, whole = self._bounds.target, self._trials, self._size(None)
        offers = []
        for precision in dict.fromkeys((target, FLOAT16.name)):
            tuned = self._tuner.uniform(precision)
            if self._size(tuned) < whole:
                figures = _figures(trials.check(tuned.graph()), trials.source_score)
                share = f"{self._size(tuned) / whole:.2f} of their size"
                offers.append(f"With its weights in {precision}, at {share}, {figures}.")
        if not (offers or tuned.arithmetic.costs):
            return GraphrunError(
                f"it has no float32 weights or arithmetic that {target} can hold. If it is "
                "quantized or in float16 already, start from the float32 model."
            )
        failures = self._runtimes.failures.items()
        notes = [f"On a smaller one, {RUNTIME_NAMES[name]} {x}." for name, x in failures]
        wanted, remedies = _bounds_in_words(self._bounds, trials)
        if self._clock.has_cut_short:
            remedies.append("raise --time-budget")
        remedy = ", or ".join(remedies)
        verdict = f"no model in {target} was found within {wanted}."
        return GraphrunError(
            " ".join([verdict, *notes, *offers, f"{remedy[0].upper()}{remedy[1:]}."])
        )


def _figures(check: Trial, source_score: float | None) -> str:
    comparisons = check.comparisons.values()
    figures = [f"the error is {percent(max(x.worst_error() for x in comparisons))}"]
    if outputs := [output for output in check.loads if output.max_changed is not None]:
        changed = max(x.changed_share(output) for x in comparisons for output in outputs)
        figures.append(f"the agreement on these samples {percent(1 - changed)}")
    if source_score is not None and check.score is not None:
        figures.append(f"the metric's drop {source_score - check.score:.3g}")
    return " and ".join(figures)


def _bounds_in_words(bounds: Bounds, trials: Trials) -> tuple[str, list[str]]:
    """The bounds that apply, and how to loosen each."""
    errors = [x.max_error for x in trials.outputs if x.max_error is not None]
    shares = [x.max_changed for x in trials.outputs if x.max_changed is not None]
    words = {}
    if bounds.max_error is not None or errors:
        words["raise --max-error"] = f"an error of {percent(min(errors or shares))}"
    if shares and (bounds.are_defaults or bounds.min_agreement is not None):
        words["lower --min-agreement"] = f"an agreement of {percent(1 - min(shares))}"
    if bounds.max_drop is not None:
        words["raise max_drop"] = f"a drop of {bounds.max_drop:g} in the metric"
    return " and ".join(words.values()), list(words)
