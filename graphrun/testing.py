"""Assertions for your own tests."""

from typing import Any

from graphrun.formats import Source
from graphrun.model import Model
from graphrun.validation import Report, validate
from graphrun.validation.given import Inputs

__all__ = ["assert_matches_onnxruntime"]


def assert_matches_onnxruntime(
    model: Model | Source,
    inputs: Inputs = None,
    *,
    allow_unchecked: bool = False,
    **options: Any,
) -> Report:
    """Fail, with the report as the message, unless `graphrun.validate` finds that all agrees.

    With `allow_unchecked`, the verdict `incomplete` passes too. `options` are those of `validate`.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line.
    report = validate(model, inputs, **options)
    if report.verdict == "differ":
        raise AssertionError(str(report))
    if report.verdict == "incomplete" and not allow_unchecked:
        raise AssertionError(f"{report}\n\nTo accept what is unchecked, pass allow_unchecked=True.")
    return report
