"""The report's figures for each output and each sample."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from graphrun.ir import Value
from graphrun.validation.compare.distance import flat, is_continuous, wide
from graphrun.validation.compare.metrics import are_scores, error_and_cosine, top1_hits
from graphrun.validation.compare.verdict import Ruling, Status
from graphrun.validation.report.results import OutputResult, SampleResult, severity

_WORST_SAMPLES = 5
_NO_NUMBERS = (
    "all of it is NaN or infinite on both sides, so no bug could show. Give inputs on which the "
    "model computes numbers, with `-i`"
)


class OutputFigures:
    """Gathers the comparisons of the outputs with one reference, over all samples."""

    def __init__(self) -> None:
        self._results: dict[str, OutputResult] = {}
        self._samples: dict[int, SampleResult] = {}
        self._rows: Counter[str] = Counter()
        self._same_rows: Counter[str] = Counter()
        self._has_numbers: set[str] = set()

    def add(self, name: str, sample: int, expected: Value, actual: Value, verdict: Ruling) -> float:
        """Record one output on one sample. Gives its relative error."""
        status, reason = verdict
        error, cosine = error_and_cosine(expected, actual)
        new = OutputResult(name, "", status, error, cosine, None, sample, reason)
        known = self._results.setdefault(name, new)
        worst = self._results[name] = max(known, new, key=_badness)
        cosines = [each.cosine for each in (known, new) if each.cosine is not None]
        worst.cosine = min(cosines, default=None)
        if name not in self._has_numbers and _has_numbers(expected):
            self._has_numbers.add(name)
        changed = 0
        if are_scores(name, expected):
            hits = top1_hits(expected, actual)
            changed = hits.size - int(np.count_nonzero(hits))
            self._rows[name] += hits.size
            self._same_rows[name] += hits.size - changed
        elif not is_continuous(flat(expected)):
            changed = round(min(error, 1) * flat(expected).size)
        self._add_sample(SampleResult(sample, "", "", name, error, changed))
        return error

    def add_unchecked(self, name: str, reason: str) -> None:
        """Record that an output could not be compared on a sample."""
        self._results.setdefault(name, OutputResult(name, "", "not run", math.nan))
        self.mark(name, ("unchecked", reason))

    def mark(self, name: str, verdict: Ruling) -> None:
        """Worsen the status of an output, after a closer look. Its figures stay."""
        result = self._results[name]
        if severity(verdict[0]) > severity(result.status):
            result.status, result.reason = verdict

    def status(self, name: str) -> Status:
        """The output's worst status so far."""
        return self._results[name].status if name in self._results else "not run"

    def results(self, against: str) -> list[OutputResult]:
        """The figures for each output. One that never held a number is unchecked."""
        for name, result in self._results.items():
            result.against = against
            if rows := self._rows[name]:
                result.top1 = self._same_rows[name] / rows
            if name not in self._has_numbers:
                self.mark(name, ("unchecked", _NO_NUMBERS))
        return list(self._results.values())

    def worst_samples(self, against: str, names: Sequence[str]) -> list[SampleResult]:
        """The samples with the largest errors, and all whose labels changed, the worst first."""
        ranked = sorted(self._samples.values(), key=lambda each: -each.relative_error)
        return [
            replace(each, name=names[each.sample], against=against)
            for rank, each in enumerate(ranked)
            if each.changed_labels or (rank < _WORST_SAMPLES and each.relative_error)
        ]

    def _add_sample(self, new: SampleResult) -> None:
        known = self._samples.setdefault(new.sample, new)
        worst = self._samples[new.sample] = max(known, new, key=lambda each: each.relative_error)
        # A classifier gives each label twice: by itself, and as its best score.
        worst.changed_labels = max(known.changed_labels, new.changed_labels)


def _has_numbers(value: Value) -> bool:
    tensor = flat(value)
    return not (is_continuous(tensor) and tensor.size) or bool(np.isfinite(wide(tensor)).any())


def _badness(result: OutputResult) -> tuple[int, float]:
    return severity(result.status), result.relative_error
