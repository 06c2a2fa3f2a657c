"""`graphrun bench`"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import click

from graphrun.cli.inputs import Inputs, input_options
from graphrun.cli.options import Loader, engine_options, examples, output_option
from graphrun.cli.terminal import say, say_json, table
from graphrun.errors import counted, listing, require

if TYPE_CHECKING:
    from graphrun.validation.benchmark import Baseline, Benchmark, Times

_PERCENTILES = {"median": 50, "p10": 10, "p90": 90}
_SECONDS = 2.0


@click.command(
    epilog=examples(
        "graphrun bench model.onnx -i inputs.npz",
        "graphrun bench model.onnx --dim batch=8 --threads 1 --seconds 10",
        "graphrun bench new.onnx --against old.onnx --json",
    )
)
@click.argument("path", metavar="MODEL")
@input_options
@click.option(
    "--seconds",
    type=click.FloatRange(min=0),
    metavar="X",
    default=_SECONDS,
    help=f"How long to time each of the two. Default: {_SECONDS:g}.",
)
@click.option(
    "--against",
    metavar="MODEL",
    help="Time this second model, also in graphrun, in place of onnxruntime.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@output_option
@engine_options
def command(
    path: str, inputs: Inputs, seconds: float, against: str | None, as_json: bool, loader: Loader
) -> None:
    """Time a model beside onnxruntime, or beside a second model.

    Both get the same inputs and as many threads, and onnxruntime has all its optimizations on.
    Inputs that are not given are generated.
    """
    from graphrun.validation.benchmark import benchmark

    require(math.isfinite(seconds), f"--seconds must be a finite number, not {seconds}.")
    model, second = loader.load(path, inputs.sources), None
    if against is not None:
        second = replace(loader, weights_file=None).load(against, inputs.sources)
    result = benchmark(model, inputs.feeds(model, generate=True), seconds, second)
    if as_json:
        say_json(_document(result, path, against))
    else:
        _print(result, path, against)


def _print(result: Benchmark, path: str, against: str | None) -> None:
    from graphrun.validation.references import Failure

    baseline = result.baseline
    rows = [_row(path if against else result.runtime, result.times)]
    if not isinstance(baseline, Failure):
        rows.append(_row(against or baseline.runtime, baseline.times))
    header = (f"On {counted(result.threads, 'thread')}", "median", "10%", "90%", "runs")
    table(header, rows, right=range(1, len(header)))
    say()
    if isinstance(baseline, Failure):
        say(f"There is nothing to compare with, as onnxruntime {baseline}.")
        return
    ratio, least, most = result.times.ratio_to(baseline.times)
    ours, theirs = (
        (path, f"the time of {against}") if against else ("graphrun", "onnxruntime's time")
    )
    say(f"{ours} takes {ratio:.2f} times {theirs} ({least:.2f} to {most:.2f} by round).")
    say(_agreement(baseline, result.is_random, "validate --against" if against else "validate"))


def _document(result: Benchmark, path: str, against: str | None) -> dict[str, object]:
    """What --json prints. It has the same keys whether or not there is a baseline."""
    from graphrun.validation.references import Failure

    baseline = result.baseline
    document: dict[str, object] = {
        "threads": result.threads,
        "model": _timing(path, result.runtime, result.times),
        **dict.fromkeys(("against", "ratio", "ratio_range", "error", "differing", "failure")),
    }
    if isinstance(baseline, Failure):
        return document | {"failure": f"onnxruntime {baseline}"}
    ratio, *by_round = result.times.ratio_to(baseline.times)
    return document | {
        "against": _timing(against or path, baseline.runtime, baseline.times),
        "ratio": ratio,
        "ratio_range": by_round,
        "error": baseline.error if math.isfinite(baseline.error) else None,
        "differing": baseline.differing,
    }


def _timing(path: str, runtime: str, times: Times) -> dict[str, object]:
    seconds = {f"{key}_seconds": times.percentile(at) for key, at in _PERCENTILES.items()}
    return {"path": path, "runtime": runtime, **seconds, "runs": times.count}


def _row(name: str, times: Times) -> list[str]:
    durations = (_duration(times.percentile(percent)) for percent in _PERCENTILES.values())
    return [name, *durations, f"{times.count:,}"]


def _duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} us"


def _agreement(baseline: Baseline, is_random: bool, command: str) -> str:
    from graphrun.validation.report.words import amount

    if not baseline.error:
        return "The outputs agree exactly."
    if not baseline.differing:
        return f"The outputs agree, to within {amount(baseline.error)}."
    how = (
        f"by up to {amount(baseline.error)}"
        if math.isfinite(baseline.error)
        else "in name, shape or type"
    )
    advice = f"`graphrun {command}` tells a fault from rounding, and names the node."
    cause = "The model draws random numbers. " if is_random else ""
    return f"The outputs differ {how}: {listing(baseline.differing)}.\n{cause}{advice}"
