"""Find the node where a model diverges from a reference, and why. See docs/validate.md."""

from graphrun.validation.report import Finding, Report
from graphrun.validation.run import validate

__all__ = ["Finding", "Report", "validate"]
