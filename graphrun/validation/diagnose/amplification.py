"""A note on a model that amplifies rounding, which is no fault."""

from collections.abc import Iterable, Sequence

from graphrun.ir import Value
from graphrun.validation.compare.distance import INCOMPARABLE, Distance, distance, is_surprising
from graphrun.validation.compare.sensitivity import Judge
from graphrun.validation.report.results import NodeResult, Note
from graphrun.validation.report.words import amount

# The accumulated error leaps where it passes this size, and is this many times all before it.
_VISIBLE, _LEAP = 2e-4, 100


class Amplification:
    """Records how far rounding moves each output, for a note if that is far."""

    def __init__(self) -> None:
        self.sensitivity: float | None = None
        # By output: how far simulated rounding moves it, and how far an accepted runtime is off.
        self._amplified: dict[str, tuple[Distance, Distance]] = {}

    def watch(self, judge: Judge, accepted: Sequence[Value], outputs: Iterable[int]) -> None:
        """Record one run's outputs, which were `accepted` as rounding."""
        if judge.tolerance:
            return
        sensitivity = judge.measured_sensitivity()
        for at in outputs:
            name, ours = judge.case.graph.outputs[at], judge.ours[at]
            self.sensitivity = max(self.sensitivity or 0.0, sensitivity[at].largest)
            moved, off = self._amplified.get(name, (Distance(), Distance()))
            moved, off = moved | sensitivity[at], off | distance(ours, accepted[at])
            if is_surprising((moved | off).largest, ours):
                self._amplified[name] = moved, off

    def notes(self, table: Sequence[NodeResult]) -> list[Note]:
        """A note on the output that moves most, if any moves far."""
        if not self._amplified:
            return []
        name = max(self._amplified, key=lambda name: self._amplified[name][1].largest)
        moved, off = self._amplified[name]
        if off == INCOMPARABLE:
            effect = f"it decides the shape of {name!r}, and the runtimes differ on that"
        elif off.largest > _VISIBLE:
            effect = f"the runtimes differ in {name!r} by {_size(off)}"
        else:
            effect = f"on another CPU or runtime, {name!r} may move by {_size(moved)}"
        message = f"The model amplifies rounding: {effect}. That is its sensitivity, not a fault."
        if leap := _first_leap(table):
            message += f" The error first leaps in node {leap.name!r} ({leap.op})."
        return [Note("sensitivity", message, [leap.name] if leap else [])]


def _size(apart: Distance) -> str:
    return f"{amount(apart.rms)} (RMS), and by {amount(apart.largest)} in single elements"


def _first_leap(table: Sequence[NodeResult]) -> NodeResult | None:
    before = _VISIBLE / _LEAP
    for row in table:
        if (row.accumulated_error or 0.0) > _LEAP * before:
            return row if row.status == "agree" else None
        before = max(before, row.accumulated_error or 0.0)
    return None
