"""The report as one HTML page. Its script draws the plot and the table from the report's data."""

from __future__ import annotations

import html
import math

import graphrun.validation.report.text as text
from graphrun.validation.report.neighbourhood import BOX_HEIGHT, BOX_WIDTH, neighbourhood
from graphrun.validation.report.privacy import without_quoted_error
from graphrun.validation.report.results import NodeResult, Results
from graphrun.validation.report.templating import rendered
from graphrun.validation.report.words import amount, joined

# JSON has no infinity. The script reads this as "the shapes differ".
_NO_SIZE = -1


def page(report: Results) -> str:
    """The page's text. Of the user's values, it holds only the worst elements of each finding."""
    findings = {row: at for at, finding in enumerate(report.findings, 1) for row in finding.rows}
    rows = [_row(row, findings.get(at, 0)) for at, row in enumerate(report.table)]
    return rendered(
        "report.html.jinja",
        report=report,
        rows=rows,
        has_effects=any(row.effect is not None for row in report.table),
        charted_run=_charted_run(report),
        without_quoted_error=without_quoted_error,
        drawings=[neighbourhood(finding, report.table) for finding in report.findings],
        box_size=(BOX_WIDTH, BOX_HEIGHT),
        text=text,
        amount=amount,
        joined=joined,
    )


def framed(report: Results) -> str:
    """The page in an iframe, so that a notebook's styles and scripts do not mix with its own."""
    return (
        f'<iframe title="Validation report" sandbox="allow-scripts" '
        f'style="width: 100%; height: 720px; border: 0" srcdoc="{html.escape(page(report))}">'
        "</iframe>"
    )


def _charted_run(report: Results) -> str:
    """The run whose errors are charted, if the first finding shows only in the whole model."""
    kind = report.findings[0].kind if report.findings else None
    if kind not in ("optimizer", "model", "engine"):
        return ""
    names = [run.name for run in report.runs if run.status == "differ"]
    ours = [name for name in names if name.startswith("graphrun")]
    return next(iter(ours if kind == "engine" else names), "the whole model")


def _row(row: NodeResult, finding: int) -> dict[str, object]:
    """What the page's script knows of a node."""
    return {
        "name": row.name,
        "op": row.op,
        "output": row.output,
        "status": "not compared" if row.status == "not run" and row.output else row.status,
        "reason": without_quoted_error(row.reason),
        "own": _number(row.own_error),
        "accumulated": _number(row.accumulated_error),
        "effect": _number(row.effect),
        "finding": finding,
        "within": row.within,
        "constant": row.constant,
        "sources": row.sources,
        "inputs": list(row.inputs.items()),
        "attributes": list(row.attributes.items()),
    }


def _number(error: float | None) -> float | None:
    if error is None:
        return None
    return float(f"{error:.3g}") if math.isfinite(error) else _NO_SIZE
