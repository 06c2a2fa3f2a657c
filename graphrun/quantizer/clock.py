"""The time budget, and progress reports with the time that is left."""

import math
import time
from collections.abc import Callable

from graphrun.arguments import as_number, bad_argument

ProgressCallback = Callable[[str, float], object]


class Clock:
    """Counts from its creation.

    `trial_seconds` is what the latest trial took, and `check_seconds` what the final check is
    expected to take. The search leaves that much of the budget unused.
    """

    def __init__(
        self, budget: float | None = None, progress: ProgressCallback | None = None
    ) -> None:
        if not (progress is None or callable(progress)):
            raise bad_argument("progress", progress, "a function")
        self.budget = math.inf if budget is None else as_number("time_budget", budget)
        self.trial_seconds = self.check_seconds = 0.0
        self.has_cut_short = False
        self._start, self._progress, self._done = time.monotonic(), progress, 0.0

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def spare_seconds(self, trials: float) -> float:
        """The time that would remain after so many more trials and the final check."""
        return self.budget - self.elapsed - self.check_seconds - trials * self.trial_seconds

    def allows(self, trials: float) -> bool:
        """Whether so many more trials fit in the budget. It remembers if they did not."""
        fits = self.spare_seconds(trials) > 0
        self.has_cut_short |= not fits
        return fits

    def show(self, stage: str, trials_left: float = 0) -> None:
        """Report the stage, with the time that so many more trials and the check will take."""
        if self._progress is None:
            return
        if self.trial_seconds:
            search = min(trials_left * self.trial_seconds, max(self.spare_seconds(0), 0))
            left = search + self.check_seconds
            self._done = max(self._done, self.elapsed / (self.elapsed + left))
            amount = f"{math.ceil(left)} s" if left < 100 else f"{round(left / 60)} min"
            stage = f"{stage}, about {amount} left"
        self._progress(stage, self._done)
