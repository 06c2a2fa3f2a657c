"""Measure a quantized graph against the bounds, on the tuning samples or on all of them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from graphrun.errors import require
from graphrun.ir import Graph
from graphrun.quantizer.bounds import Bounds
from graphrun.quantizer.clock import Clock
from graphrun.quantizer.comparison import OutputComparison, load_of
from graphrun.quantizer.outputs import ComparedOutput
from graphrun.quantizer.runtimes import EXACT, Runtimes, score
from graphrun.quantizer.samples import SampleBatch, Samples


@dataclass(frozen=True)
class Trial:
    """A graph's comparison in each runtime, and the load of each output in the worst runtime.

    The metric's load counts for every output. `score` is the metric's, if there is one.
    """

    comparisons: Mapping[str, OutputComparison]
    loads: Mapping[ComparedOutput, float]
    score: float | None

    @property
    def load(self) -> float:
        return max(self.loads.values())


class Trials:
    """The search runs the samples numbered in `tuning`, in the runtimes of `searched`.

    The final check runs all samples in the runtimes of `checked`.
    """

    def __init__(
        self,
        runtimes: Runtimes,
        samples: Samples,
        outputs: Sequence[ComparedOutput],
        bounds: Bounds,
        clock: Clock,
    ) -> None:
        self.runtimes, self.samples, self.outputs = runtimes, samples, outputs
        self._bounds, self._clock = bounds, clock
        # Hardware for float16 rounds after every node, which runtimes on a CPU do not.
        needs_exact = bounds.target == "float16" and runtimes.engine == "compiled"
        self.searched = [EXACT if needs_exact else runtimes.engine]
        self.checked = list(dict.fromkeys((runtimes.engine, *self.searched)))
        self.tuning: list[int] = []
        self._batches: list[SampleBatch] = []
        self.source_score = score(bounds.metric, runtimes.source) if bounds.metric else None
        require(
            self.source_score is None or math.isfinite(self.source_score),
            "the metric must give the source model a finite score.",
        )

    def tune_on(self, numbers: Sequence[int]) -> None:
        """Add these samples to those of the search."""
        self.tuning = sorted({*self.tuning, *numbers})
        self._batches = self.samples.select(self.tuning)

    def trial(self, graph: Graph) -> Trial:
        """Measure on the tuning samples, with an eye to new ones."""
        start = self._clock.elapsed
        result = self._measure(graph, self.searched, self._batches, len(self.samples))
        self._clock.trial_seconds = self._clock.elapsed - start
        return result

    def check(self, graph: Graph) -> Trial:
        """Measure on all samples, in the batches that they were given in."""
        return self._measure(graph, self.checked, self.samples.batches, None)

    def _measure(
        self,
        graph: Graph,
        names: Sequence[str],
        batches: Sequence[SampleBatch],
        part_of: int | None,
    ) -> Trial:
        outputs = [output for output in self.outputs if part_of or not output.is_internal]
        models = {name: self.runtimes.model(graph, name) for name in names}
        comparisons = {x: self.runtimes.compare(models[x], x, batches, outputs) for x in names}
        own_score, metric_load = None, 0.0
        if self._bounds.metric and self.source_score is not None:
            own_score = score(self._bounds.metric, models[names[0]])
            # A score such as 0.95 - 0.94 is a hair above 0.01.
            drop = max(self.source_score - own_score, 0) * (1 - 1e-9)
            metric_load = load_of(drop, self._bounds.max_drop or 0)
        each = [comparison.loads(part_of) for comparison in comparisons.values()]
        loads = {x: max(metric_load, *(own.get(x, 0) for own in each)) for x in outputs}
        return Trial(comparisons, loads, own_score)
