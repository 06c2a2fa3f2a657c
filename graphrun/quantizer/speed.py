"""Time quantized models beside their source."""

from functools import partial

from graphrun.quantizer.clock import Clock
from graphrun.quantizer.report import Seconds
from graphrun.quantizer.runtimes import ONNXRUNTIME, RUNTIME_NAMES
from graphrun.quantizer.trials import Trials
from graphrun.quantizer.tuning import Tuned
from graphrun.validation.benchmark import TimedCall, session_run, take_turns

_SECONDS_TIMED = 0.4


class Timer:
    """Times each model once, on the first batch, and only if the time budget has room."""

    def __init__(self, trials: Trials, clock: Clock) -> None:
        self._trials, self._clock = trials, clock
        self._seconds: dict[Tuned, dict[str, Seconds]] = {}

    def no_slower(self, tuned: Tuned) -> Tuned:
        """`tuned`, but with float32 arithmetic if its own makes it slower than the source."""
        if self._slower_in(tuned):
            del self._seconds[tuned]  # A busy machine can spoil one timing.
            if runtime := self._slower_in(tuned):
                why_not = f"int8 made the model slower in {RUNTIME_NAMES[runtime]}"
                return Tuned(tuned.arithmetic, why_not=why_not)
        return tuned

    def seconds(self, tuned: Tuned, checks_to_come: int = 0) -> dict[str, Seconds]:
        """The time of a run before and after, by runtime. Busy spells are left out."""
        needed = checks_to_come * self._clock.check_seconds + 6 * _SECONDS_TIMED
        if tuned not in self._seconds and self._clock.spare_seconds(0) > needed:
            self._clock.show("Timing")
            self._seconds[tuned] = {
                name: Seconds(*(times.percentile(10) for times in take_turns(pair, _SECONDS_TIMED)))
                for name, pair in self._runs(tuned).items()
            }
        return self._seconds.get(tuned, {})

    def _runs(self, tuned: Tuned) -> dict[str, list[TimedCall]]:
        runtimes, feeds = self._trials.runtimes, self._trials.samples.batches[0].feeds
        models = runtimes.source, runtimes.model(tuned.graph())
        runs: dict[str, list[TimedCall]] = {
            runtimes.engine: [partial(x.run, feeds) for x in models]
        }
        if ONNXRUNTIME in self._trials.checked and runtimes.runs_in_onnxruntime(models[1], feeds):
            runs[ONNXRUNTIME] = [session_run(model, feeds) for model in models]
        return runs

    def _slower_in(self, tuned: Tuned) -> str | None:
        times = self.seconds(tuned, checks_to_come=1).items()
        return next((name for name, x in times if name != "numpy" and x.after > x.before), None)
