"""The report's figures for each output, gathered over the samples."""

from collections import defaultdict

import numpy as np

from graphrun.ir import Tensor, Value
from graphrun.validation.compare.metrics import (
    are_scores,
    cosine_similarity,
    relative_error,
    top1_hits,
)
from graphrun.validation.compare.verdict import Status
from graphrun.validation.report.results import OutputResult, severity


class OutputFigures:
    def __init__(self) -> None:
        self._results: dict[str, OutputResult] = {}
        self._top1: dict[str, list[Tensor]] = defaultdict(list)

    def add(
        self,
        name: str,
        sample: int,
        expected: Value,
        actual: Value,
        verdict: tuple[Status, str],
    ) -> None:
        status, reason = verdict
        error, cosine = relative_error(expected, actual), cosine_similarity(expected, actual)
        new = OutputResult(name, "", status, error, cosine, None, sample, reason)
        known = self._results.setdefault(name, new)
        worst = self._results[name] = max(known, new, key=_badness)
        cosines = [each.cosine for each in (known, new) if each.cosine is not None]
        worst.cosine = min(cosines, default=None)
        if are_scores(name, expected):
            self._top1[name].append(top1_hits(expected, actual))

    def status(self, name: str) -> Status:
        return self._results[name].status if name in self._results else "not run"

    def results(self, against: str) -> list[OutputResult]:
        for name, result in self._results.items():
            result.against = against
            if rows := self._top1.get(name):
                result.top1 = float(np.concatenate(rows).mean())
        return list(self._results.values())


def _badness(result: OutputResult) -> tuple[int, float]:
    return severity(result.status), result.relative_error
