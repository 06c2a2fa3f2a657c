"""The bounds that the user asks for, and those that apply when there are none."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import TypeAlias

from graphrun.arguments import bad_argument
from graphrun.errors import GraphrunError, listing, require, suggestion
from graphrun.ir import Value

DEFAULT_ERRORS = {"float16": 0.01, "int8": 0.05, "int4": 0.25}
DEFAULT_AGREEMENTS = {"float16": 0.99, "int8": 0.99, "int4": 0.9}

Metric: TypeAlias = Callable[[Callable[..., dict[str, Value]]], float]


@dataclass(frozen=True)
class Bounds:
    """The target precision and the user's bounds. A bound that was not given is None."""

    target: str
    max_error: float | None = None
    min_agreement: float | None = None
    metric: Metric | None = None
    max_drop: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.target, str) or self.target not in DEFAULT_ERRORS:
            raise GraphrunError(
                f"a model can be quantized to {listing(DEFAULT_ERRORS)}, not to {self.target!r}."
                + suggestion(str(self.target), DEFAULT_ERRORS)
            )
        for name, most, wanted in (
            ("max_error", sys.float_info.max, "a share such as 0.03 for 3%"),
            ("min_agreement", 1, "a share such as 0.99 for 99%"),
            ("max_drop", sys.float_info.max, "0 or more, in the metric's own unit"),
        ):
            value = getattr(self, name)
            is_number = isinstance(value, Real) and not isinstance(value, bool)
            if value is not None and not (is_number and 0 <= float(value) <= most):
                raise bad_argument(name, value, wanted)
        require(
            (self.metric is None) == (self.max_drop is None),
            "metric and max_drop go together: one gives a score, and the other how much of it may "
            "be lost.",
        )
        if not (self.metric is None or callable(self.metric)):
            raise bad_argument("metric", self.metric, "a function from a model's `run` to a score")

    @property
    def are_defaults(self) -> bool:
        """Whether the user gave no bound at all."""
        return self.max_error is None and self.min_agreement is None and self.metric is None


def percent(share: float) -> str:
    """A share as a percentage of three digits, or more if it would otherwise read as 100%."""
    return f"{share * 100:.{6 if 0.999 < share < 1 else 3}g}%" if share < 10 else f"{share:,.0%}"
