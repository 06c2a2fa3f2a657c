"""What a validation found, and the forms in which it is shown."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from graphrun.formats.storage.atomic import write_text
from graphrun.validation.report.page import framed, page
from graphrun.validation.report.results import (
    Finding,
    NodeResult,
    Note,
    OutputResult,
    Results,
    RunResult,
)
from graphrun.validation.report.text import headline, text

__all__ = ["Finding", "NodeResult", "Note", "OutputResult", "Report", "RunResult"]


@dataclass(repr=False)
class Report(Results):
    """`print` it for the terminal's text. A notebook shows it as a page."""

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints. An error that has no size, as between two shapes, is None."""
        return {"verdict": self.verdict, "nodes": self.nodes, **_plain(self)}

    def to_html(self) -> str:
        """One page that needs no other file."""
        return page(self)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the page to a file."""
        write_text(path, self.to_html())

    def __str__(self) -> str:
        return text(self)

    def __repr__(self) -> str:
        return f"<Report {self.verdict}: {headline(self)}>"

    def _repr_html_(self) -> str:
        return framed(self)


def _plain(item: Any) -> Any:
    if is_dataclass(item):
        return {each.name: _plain(getattr(item, each.name)) for each in fields(item)}
    if isinstance(item, list | tuple):
        return [_plain(each) for each in item]
    return None if isinstance(item, float) and not math.isfinite(item) else item
