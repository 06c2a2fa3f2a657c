"""One quantization, from the user's model and inputs to the checked result."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from graphrun.errors import counted, listing, require
from graphrun.model import Model, loaded
from graphrun.passes.seeding import unseeded
from graphrun.quantizer.bounds import Bounds
from graphrun.quantizer.clock import Clock
from graphrun.quantizer.formats import FLOAT16
from graphrun.quantizer.outputs import describe_outputs
from graphrun.quantizer.preparing import prepared
from graphrun.quantizer.refusal import refusal
from graphrun.quantizer.report import HeldOut, QuantizationReport, held_out_figures, report_of
from graphrun.quantizer.runtimes import NOT_INSTALLED, ONNXRUNTIME, Runtimes
from graphrun.quantizer.samples import SampleBatch, Samples, read_batches, split_into_rows
from graphrun.quantizer.speed import Timer
from graphrun.quantizer.trials import Trial, Trials
from graphrun.quantizer.tuning import Tuned, Tuner
from graphrun.validation.diagnose.saturation import saturation_notes
from graphrun.validation.given import Inputs

# The search leaves some of each bound unused, since other samples and other CPUs give other errors.
# Each time that the final check fails, it leaves more.
_SHARES = (0.95, 0.85, 0.7, 0.5)
# So many of the samples that failed the check join the search.
_MOST_ADDED = 4
# A result that saves less than this share of what could be saved is the source in all but name.
_LEAST_SAVING = 0.1
# The time of a run with fewer FLOPs is mostly overhead and noise, so it decides nothing.
_TIMED_FLOPS = 1e8


@dataclass(frozen=True)
class Quantized:
    """A quantized model, and the report on it."""

    model: Model
    report: QuantizationReport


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
        result = _QuantizationRun(model, batches, bounds, clock).result(timed)
    if generated:
        result.report.warnings.append(
            f"{listing(generated)} had to be generated. The error on real inputs can be far "
            "larger, so give some."
        )
    return result


class _QuantizationRun:
    """Runs the source, searches, checks, and searches again while the check fails."""

    def __init__(
        self, model: Model, batches: list[SampleBatch], bounds: Bounds, clock: Clock
    ) -> None:
        self._bounds, self._clock, self._warnings = bounds, clock, list[str]()
        clock.show("Optimizing the model")
        self._prepared = prepared(loaded(model).exportable, bounds.target, batches[0].feeds)
        self._runtimes = Runtimes(model, self._prepared.program)
        self._trials = self._run_source(batches)
        self._tuner = Tuner(self._prepared, bounds.target, self._trials, clock)
        self._held_out: HeldOut | None = None
        self._timer = Timer(self._trials, clock)

    def result(self, timed: bool) -> Quantized:
        tuner, target = self._tuner, self._bounds.target
        require(
            tuner.weights or target == "float16",
            f"it has no float weights that are large enough to gain from {target}. If it is "
            "quantized already, start from the float model.",
        )
        tuner.start(self._trials.samples.tunable())
        tuned, check = self._search()
        if target != "float16" and (idle := [x for x in tuner.weights if x.is_idle]):
            self._warnings.append(
                f"the samples used for calibration never reach {counted(len(idle), 'weight')}, "
                f"such as {idle[0].name!r}, so those stay floats. For a smaller model, add "
                "samples that take the other branches."
            )
        if self._clock.has_cut_short:
            self._warnings.append(
                f"the time budget of {self._clock.budget:g} s cut the search short. The result "
                "meets the bounds, but more time may give a smaller or faster one."
            )
        self._warnings += (note.message for note in saturation_notes(tuned.graph()))
        seconds = self._timer.seconds(tuned) if timed else {}
        report = report_of(
            self._bounds, self._trials, tuned, tuner.errors, check, self._held_out, seconds
        )
        model = self._runtimes.model(unseeded(tuned.graph()))
        return Quantized(model, replace(report, warnings=self._warnings))

    def _run_source(self, batches: list[SampleBatch]) -> Trials:
        """Run the source on all samples, to learn what its outputs are and how long a run takes."""
        runtimes, clock, graph = self._runtimes, self._clock, self._prepared.program.graph
        clock.show("Running the model")
        start = clock.elapsed
        references = runtimes.references(runtimes.engine, batches)
        clock.trial_seconds = clock.elapsed - start
        values = {name: [each[name] for each in references] for name in references[0]}
        outputs = describe_outputs(graph, values, self._bounds)

        def run(batch: SampleBatch) -> list[object]:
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
        raise refusal(self._bounds, self._tuner, trials, self._clock.has_cut_short)

    def _candidates(self) -> Iterator[Tuned]:
        """Ever more careful searches. If time runs out, choices that need no search follow."""
        tuner, clock = self._tuner, self._clock
        for share in _SHARES:
            tuned = tuner.tuned(share)
            # int8 arithmetic saves no space, so it stays only if it saves time.
            if tuned.lowered and self._bounds.target == "int8" and tuner.flops >= _TIMED_FLOPS:
                tuned = self._timer.no_slower(tuned)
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

    def _is_worth_having(self, tuned: Tuned) -> bool:
        """Keeping everything as it is meets any bound, but is no result."""
        target, whole = self._bounds.target, self._tuner.source_size
        possible = whole - sum(w.byte_count(w.formats(target)[0]) for w in self._tuner.weights)
        return whole - tuned.size >= _LEAST_SAVING * possible if possible else bool(tuned.lowered)
