"""The report for a terminal: the verdict first, then each finding in a few lines."""

from __future__ import annotations

import math
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from graphrun.errors import counted, printable
from graphrun.validation.compare.verdict import Status
from graphrun.validation.report.results import Finding, NodeResult, Results, RunResult, severity
from graphrun.validation.report.words import amount, joined

_WIDTH = 100
_ELEMENTS_SHOWN = 3
_MOST_SHOWN, _MOST_FINDINGS = 8, 12


def headline(report: Results) -> str:
    """Count the findings and the nodes or, if only the outputs were compared, those."""
    outputs: Counter[str] = Counter(output.status for output in report.outputs)
    counts, noun = (report.nodes, "node") if report.table else (outputs, "output")
    agree = counts["agree"]
    parts = [f"{counted(agree, noun)} agree{'s' * (agree == 1)}"]
    if differ := counts["differ"]:
        parts.append(f"{differ:,} differ{'s' * (differ == 1)}")
    if unchecked := counts["unchecked"]:
        parts.append(f"{unchecked:,} {'is' if unchecked == 1 else 'are'} unchecked")
    elif report.verdict == "incomplete":
        return f"{parts[0]}, but not everything could be checked"
    if not report.findings:
        return joined(parts)
    alone = " when run alone" * (
        not differ and report.findings[0].kind in ("optimizer", "model", "engine")
    )
    return f"{counted(len(report.findings), 'finding')}; {joined(parts)}{alone}"


def inputs_line(report: Results) -> str:
    """Describe the samples: their number, their origin and the types of the first."""
    shapes = [f"{name!r} {kind}" for name, kind in report.samples[0].items()]
    first, count = joined(shapes, 4) or "no inputs", len(report.samples)
    generated = "" if report.seed is None else f" generated from seed {report.seed}"
    if count == 1:
        return f"{first}{',' * bool(generated)}{generated}"
    return f"{count} samples{generated}, the first {first}"


def sample_name(report: Results, sample: int) -> str:
    """The sample's file, or else its number."""
    return "".join(report.sample_names[sample : sample + 1]) or f"sample {sample + 1}"


def sample_line(report: Results, finding: Finding) -> str:
    """Say which sample showed a finding, if there are several."""
    if len(report.samples) == 1:
        return ""
    shapes = [f"{name!r} {kind}" for name, kind in report.samples[finding.sample].items()]
    return f"Seen on {sample_name(report, finding.sample)}: {joined(shapes)}."


def outputs_table(report: Results) -> list[tuple[Status | None, list[str]]]:
    """The header and a row for each output, the worst first, without the columns that are empty."""
    outputs = sorted(report.outputs, key=lambda x: (-severity(x.status), -_size(x.relative_error)))
    columns = {
        "Output": [x.name for x in outputs],
        "against": [
            x.against for x in outputs if any(y.against != report.against for y in outputs)
        ],
        "relative error": [_error(x.relative_error) for x in outputs],
        "cosine": [_optional(x.cosine, ".6f") for x in outputs],
        "top-1 agreement": [_optional(x.top1, ".1%") for x in outputs],
        "worst on": [sample_name(report, x.worst_sample) for x in outputs if report.samples[1:]],
        "": [run_status(x.status, "") for x in outputs],
    }
    kept = {title: cells for title, cells in columns.items() if set(cells) - {"-"}}
    rows = zip(outputs, *kept.values(), strict=True)
    return [(None, list(kept)), *((x.status, cells) for x, *cells in rows)] if outputs else []


def samples_table(report: Results) -> list[list[str]]:
    """The header and a row for each of the worst samples. It is empty if they need no look."""
    samples = sorted(report.worst_samples, key=lambda each: not each.changed_labels)
    has_labels = any(each.changed_labels for each in samples)
    if not samples or (report.verdict == "agree" and not has_labels):
        return []
    rows = [["Worst samples", "output", "relative error", "changed labels"]] + [
        [sample_name(report, x.sample), x.output, _error(x.relative_error), f"{x.changed_labels:,}"]
        for x in samples
    ]
    return rows if has_labels else [row[:-1] for row in rows]


def _size(error: float) -> float:
    return 0.0 if math.isnan(error) else error


def _error(error: float) -> str:
    if math.isnan(error):
        return "-"
    return amount(error) if math.isfinite(error) else "NaN, inf or shape"


def _optional(number: float | None, form: str) -> str:
    return "-" if number is None else format(number, form)


def unchecked_groups(report: Results) -> list[tuple[str, list[NodeResult]]]:
    """The unchecked nodes, under the first reason for each op."""
    groups: dict[str, list[NodeResult]] = {}
    for row in report.table:
        if row.status == "unchecked":
            groups.setdefault(row.op, []).append(row)
    return [(rows[0].reason, rows) for rows in groups.values()]


def unchecked_lines(report: Results) -> list[str]:
    """Say what is unchecked apart from nodes, and how to check it."""
    outputs: dict[str, list[str]] = {}
    for output in report.outputs:
        if output.status == "unchecked":
            outputs.setdefault(output.reason, []).append(repr(output.name))
    lines = [
        f"The output{'s' * (len(names) > 1)} {joined(names, 3)}: {reason}."
        for reason, names in outputs.items()
    ]
    return lines + report.unchecked


def text(report: Results) -> str:
    """Lay out the whole report for a terminal."""
    sections = [
        [
            f"{report.verdict.upper()}: {headline(report)}.",
            *_wrapped(f"{report.model} against {report.against}, on {inputs_line(report)}.", ""),
        ],
        list(_outputs(report)),
        list(_samples(report)),
        *(
            list(_finding(number, finding, report))
            for number, finding in enumerate(report.findings[:_MOST_FINDINGS], 1)
        ),
        _rest(report.findings, "findings", _MOST_FINDINGS),
        list(_unchecked(report)),
        list(_runs(report)),
        [line for note in report.notes for line in _wrapped(note.message, "Note: ")],
    ]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)


def _outputs(report: Results) -> Iterator[str]:
    rows = [cells for _, cells in outputs_table(report)]
    yield from _columns(rows[: _MOST_SHOWN + 1])
    yield from _rest(report.outputs, "outputs")


def _samples(report: Results) -> Iterator[str]:
    rows = samples_table(report)
    yield from _columns(rows[: _MOST_SHOWN + 1])
    yield from _rest(rows[1:], "samples")


def _finding(number: int, finding: Finding, report: Results) -> Iterator[str]:
    yield from _wrapped(finding.message, f"{number}. ")
    for detail in finding.details:
        yield from _wrapped(detail, "   ")
    yield from _wrapped(sample_line(report, finding), "   ")
    is_minor = finding.effect is not None and number > 1
    if not is_minor and (elements := finding.worst_elements[:_ELEMENTS_SHOWN]):
        has_referee = elements[0].float64 is not None
        rows = [(str(e.index), e.expected, e.actual, e.float64 or "") for e in elements]
        header = ("index", *finding.sides, "float64" * has_referee)
        yield from (f"     {line}" for line in _columns([header, *rows]))
    if finding.remedy_checked:
        yield "   This avoids it (checked):"
        yield f"     {finding.remedy}"
    elif all(other.remedy != finding.remedy for other in report.findings[: number - 1]):
        yield from _wrapped(f"What to do: {finding.remedy}", "   ")
    if finding.reproducer:
        yield f"   Reproducer: python {finding.reproducer}"


def _unchecked(report: Results) -> Iterator[str]:
    lines, groups = unchecked_lines(report), unchecked_groups(report)
    for line in lines[:_MOST_SHOWN]:
        yield from _wrapped(line, "Unchecked: ")
    yield from _rest(lines, "unchecked items")
    for reason, rows in groups[:_MOST_SHOWN]:
        names = joined([repr(row.name) for row in rows], 3)
        yield from _wrapped(f"{names} ({rows[0].op}): {reason}.", "Unchecked: ")
    yield from _rest(groups, "unchecked ops")


def _runs(report: Results) -> Iterator[str]:
    if not (runs := whole_runs(report)):
        return
    header = ("Whole model", "error", "from float64" * has_referee(report), "")
    rows = [
        (
            run.name,
            amount(run.error),
            amount(run.error_from_float64) * has_referee(report),
            run_status(run.status, run.reason),
        )
        for run in runs
    ]
    for line in _columns([header, *rows]):
        yield line if len(line) <= 2 * _WIDTH else f"{line[: 2 * _WIDTH]}..."
    if report.sensitivity:
        yield sensitivity_line(report)


def sensitivity_line(report: Results) -> str:
    return f"Rounding moves the outputs by up to {amount(report.sensitivity)}."


def whole_runs(report: Results) -> list[RunResult]:
    """The runs to show. A second model's are its outputs, which have their own table."""
    is_runtime = any(run.name == "graphrun, numpy" for run in report.runs)
    return report.runs if is_runtime else []


def has_referee(report: Results) -> bool:
    return any(run.error_from_float64 is not None for run in report.runs)


def run_status(status: str, reason: str) -> str:
    """Word a status for a cell of a table."""
    if status == "agree":
        return reason or "agrees"
    return f"{'differs' if status == 'differ' else status}: {reason}".removesuffix(": ")


def _rest(items: Sequence[object], noun: str, shown: int = _MOST_SHOWN) -> list[str]:
    more = len(items) - shown
    return [f"--json and --html show {more:,} more {noun}."] if more > 0 else []


def _columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(cell.ljust(n) for cell, n in zip(row, widths, strict=True) if n).rstrip()
        for row in rows
    ]


def _wrapped(paragraph: str, lead: str) -> list[str]:
    return textwrap.wrap(
        printable(paragraph),
        _WIDTH,
        initial_indent=lead,
        subsequent_indent=" " * min(len(lead), 3),
        break_long_words=False,
        break_on_hyphens=False,
    )
