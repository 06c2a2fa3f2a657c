"""The report of `graphrun quantize` as text."""

from collections.abc import Iterator, Sequence

from graphrun.cli.terminal import say, table
from graphrun.errors import counted, listing, printable
from graphrun.limits import byte_size
from graphrun.quantizer.bounds import percent
from graphrun.quantizer.report import (
    CONFIDENCE,
    Figures,
    HeldOut,
    Kept,
    OutputBounds,
    QuantizationReport,
)
from graphrun.quantizer.runtimes import ONNXRUNTIME, RUNTIME_NAMES

_MOST_KEPT, _MOST_CHANGED = 10, 8


def show_report(
    report: QuantizationReport, target: str, bytes_before: int, bytes_after: int
) -> None:
    """Print what kept more precision, the size and speed, and what was measured."""
    _show_kept(report.kept)
    for title, counts in (("Weights", report.weights), ("Arithmetic", report.nodes)):
        if counts.keys() - {"float32"}:
            say(f"{title}: {', '.join(f'{n:,} in {name}' for name, n in counts.items())}")
    say()
    sizes = byte_size(bytes_before), byte_size(bytes_after), _ratio(bytes_before, bytes_after)
    rows = [("size", *sizes)]
    for runtime, x in report.seconds.items():
        before, after = (f"{seconds * 1000:,.2f} ms" for seconds in (x.before, x.after))
        rows.append((f"time in {RUNTIME_NAMES[runtime]}", before, after, _ratio(x.before, x.after)))
    table(("", "before", "after", ""), rows, right=(1, 2))
    say()
    _show_figures(report)
    say()
    for line in _conclusions(report):
        say(line)
    places = "graphrun and onnxruntime" if ONNXRUNTIME in report.errors else "graphrun"
    count = counted(report.all_samples.samples, "sample")
    say(f"Wrote {printable(target)}. On {count}, in {places}, it meets these bounds:")
    by_bounds: dict[str, list[str]] = {}
    for name, bounds in report.bounds.items():
        by_bounds.setdefault(_in_words(bounds), []).append(name)
    for words, names in by_bounds.items():
        say(f"  {listing(names, 4)}: {words}")


def _show_kept(kept: Sequence[Kept]) -> None:
    if not kept:
        return
    rows = [
        (x.node, x.op, "weight" if x.weight else "arithmetic", x.precision, x.reason)
        for x in kept[:_MOST_KEPT]
    ]
    table(("kept", "op", "its", "in", "because"), rows)
    if more := len(kept[_MOST_KEPT:]):
        say(f"... and {more:,} more, which --json lists")
    say()


def _show_figures(report: QuantizationReport) -> None:
    columns: dict[str, Figures] = {"all": report.all_samples}
    if report.held_out:
        title = "held out" if report.held_out.met_the_bounds else "held out, first try"
        columns = {title: report.held_out, **columns}
    rows = [["samples", *(f"{x.samples:,}" for x in columns.values())]]
    for field in ("agreement", "median_error", "worst_error"):
        shares = [getattr(x, field) for x in columns.values()]
        if None not in shares:
            rows.append([field.replace("_", " "), *map(percent, shares)])
    table(("", *columns), rows, right=(1, 2))


def _conclusions(report: QuantizationReport) -> Iterator[str]:
    """The samples that changed, and what the held-out samples say about new ones."""
    whole, held_out = report.all_samples, report.held_out
    if whole.changed:
        count = counted(len(whole.changed), "sample")
        yield f"Predictions changed in {count}: {listing(whole.changed, _MOST_CHANGED)}."
    if whole.worst_sample and whole.samples > 1:
        yield f"The worst error is in {whole.worst_sample!r}."
    if not held_out:
        yield "It tuned on its only sample, so these figures say nothing about others. Give more."
    elif not held_out.met_the_bounds:
        yield (
            "The first try missed the bounds, so the search went on with what the check had shown. "
            "No sample is new to the final model: test it on others with `graphrun validate "
            "--against`."
        )
    else:
        yield from _forecast(held_out)


def _forecast(held_out: HeldOut) -> Iterator[str]:
    count = counted(held_out.samples, "held-out sample")
    if held_out.least_agreement is not None:
        yield (
            f"From {count}, the agreement on new ones is at least "
            f"{percent(held_out.least_agreement)}, with {CONFIDENCE:.0%} confidence."
        )
    elif held_out.worst_error is not None:
        yield (
            f"From {count}, expect 1 new sample in {held_out.samples + 1:,} to have an error above "
            f"{percent(held_out.worst_error)}."
        )


def _in_words(bounds: OutputBounds) -> str:
    words = []
    if bounds.min_agreement is not None:
        words.append(f"an agreement of at least {percent(bounds.min_agreement)}")
    if bounds.max_error is not None:
        words.append(f"an error of at most {percent(bounds.max_error)} over {bounds.error_over}")
    return ", and ".join(words)


def _ratio(before: float, after: float) -> str:
    return f"x {after / before:.2f}" if before else ""
