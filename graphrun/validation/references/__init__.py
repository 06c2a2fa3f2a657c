"""What a model is compared with: a runtime, expected values, a PyTorch module or another model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from graphrun.ir import Value
from graphrun.validation.case import Case


@dataclass(frozen=True, slots=True)
class Failure:
    """Why there are no outputs. `fatal` tells a crash or a hang from an orderly refusal."""

    what: str
    cause: str = ""
    fatal: bool = False

    def __str__(self) -> str:
        return f"{self.what}: {self.cause}" if self.cause else self.what


class Reference(Protocol):
    """Anything that gives values to compare the model with."""

    @property
    def name(self) -> str:
        """What a report calls it."""

    def values(self, case: Case) -> Mapping[str, Value] | Failure:
        """What it computes from the case's inputs, by the names of the case's graph."""
