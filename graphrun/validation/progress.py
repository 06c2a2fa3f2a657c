"""How far a validation has come."""

from collections.abc import Callable
from typing import TypeAlias

ProgressCallback: TypeAlias = Callable[[str, float], object]

# The share of a sample's time that its nodes take. The rest goes to the whole model.
_NODES_SHARE = 0.7


class Progress:
    """Reports the stage and the fraction done to the user's callback."""

    def __init__(self, callback: ProgressCallback | None, samples: int, nodes: int) -> None:
        self._callback, self._samples, self._nodes = callback, samples, max(1, nodes)
        self._sample = 0
        self._done = 0.0

    def begin(self, sample: int) -> None:
        """Start on a sample."""
        self._sample, self._done = sample, 0.0

    def advance(self) -> None:
        """Count one more node as done."""
        self._done = min(_NODES_SHARE, self._done + _NODES_SHARE / self._nodes)
        self._show("Checking each node")

    def announce(self, stage: str) -> None:
        """Start a stage of unknown length."""
        self._done = max(_NODES_SHARE, self._done + (1 - self._done) / 4)
        self._show(stage)

    def _show(self, stage: str) -> None:
        if self._callback:
            self._callback(stage, (self._sample + self._done) / self._samples)
