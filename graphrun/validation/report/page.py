"""The report as one HTML page. Its script draws the plot and the table from the report's data."""

from __future__ import annotations

import html
import math

import graphrun.validation.report.text as text
from graphrun.validation.report.neighbourhood import BOX_HEIGHT, BOX_WIDTH, neighbourhood
from graphrun.validation.report.results import Results
from graphrun.validation.report.templating import rendered
from graphrun.validation.report.words import amount, joined

# JSON has no infinity. The script reads this as "the shapes differ".
_NO_SIZE = -1


def page(report: Results) -> str:
    findings = {row: at for at, finding in enumerate(report.findings, 1) for row in finding.rows}
    rows = [
        [
            *(row.name, row.op, row.output, row.status, row.reason),
            *(_number(row.own_error), _number(row.accumulated_error)),
            findings.get(at, 0),
            "" if row.within is None else report.table[row.within].name,
        ]
        for at, row in enumerate(report.table)
    ]
    return rendered(
        "report.html.jinja",
        report=report,
        rows=rows,
        drawings=[neighbourhood(finding, report.table) for finding in report.findings],
        box_size=(BOX_WIDTH, BOX_HEIGHT),
        text=text,
        amount=amount,
        joined=joined,
    )


def framed(report: Results) -> str:
    """For a notebook, whose own styles and scripts must not mix with the page's."""
    return (
        f'<iframe title="Validation report" sandbox="allow-scripts" '
        f'style="width: 100%; height: 720px; border: 0" srcdoc="{html.escape(page(report))}">'
        "</iframe>"
    )


def _number(error: float | None) -> float | None:
    if error is None:
        return None
    return float(f"{error:.3g}") if math.isfinite(error) else _NO_SIZE
