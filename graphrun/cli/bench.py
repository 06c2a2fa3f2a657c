"""`graphrun bench`"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import click

from graphrun.cli.inputs import Inputs, input_options
from graphrun.cli.options import Loader, engine_options, examples
from graphrun.cli.terminal import say, table
from graphrun.errors import counted, listing, require

if TYPE_CHECKING:
    from graphrun.validation.benchmark import Baseline, Times


@click.command(
    epilog=examples(
        "graphrun bench model.onnx -i inputs.npz",
        "graphrun bench model.onnx --dim batch=8 --threads 1 --seconds 10",
    )
)
@click.argument("path", metavar="MODEL")
@input_options
@click.option(
    "--seconds",
    type=click.FloatRange(min=0),
    metavar="X",
    default=2.0,
    help="How long to time each runtime. Default: 2.",
)
@engine_options
def command(path: str, inputs: Inputs, seconds: float, loader: Loader) -> None:
    """Time a model beside onnxruntime.

    Both get the same inputs and as many threads, and onnxruntime has all its optimizations on.
    Inputs that are not given are generated.
    """
    from graphrun.validation.benchmark import Baseline, benchmark

    require(math.isfinite(seconds), f"--seconds must be a finite number, not {seconds}.")
    model = loader.load(path, inputs.sources)
    result = benchmark(model, inputs.feeds(model, generate=True), seconds)
    baseline = result.baseline
    rows = [_row(f"graphrun, {model.engine}", result.times)]
    if isinstance(baseline, Baseline):
        rows.append(_row(f"onnxruntime {baseline.version}", baseline.times))
    header = (f"On {counted(result.threads, 'thread')}", "median", "10%", "90%", "runs")
    table(header, rows, right=range(1, len(header)))
    say()
    if not isinstance(baseline, Baseline):
        say(f"There is nothing to compare with, as onnxruntime {baseline}.")
        return
    ratio, least, most = result.times.ratio_to(baseline.times)
    say(
        f"graphrun takes {ratio:.2f} times onnxruntime's time ({least:.2f} to {most:.2f} by round)."
    )
    say(_agreement(baseline, result.is_random))


def _row(name: str, times: Times) -> list[str]:
    durations = (_duration(times.percentile(percent)) for percent in (50, 10, 90))
    return [name, *durations, f"{times.count:,}"]


def _duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} us"


def _agreement(baseline: Baseline, is_random: bool) -> str:
    from graphrun.validation.report.words import amount

    if not baseline.error:
        return "The outputs agree exactly."
    if not baseline.differing:
        return f"The outputs agree, to within {amount(baseline.error)}."
    how = (
        f"by up to {amount(baseline.error)}"
        if math.isfinite(baseline.error)
        else "in shape or type"
    )
    advice = "`graphrun validate` tells a fault from rounding, and names the node."
    cause = "The model draws random numbers. " if is_random else ""
    return f"The outputs differ {how}: {listing(baseline.differing)}.\n{cause}{advice}"
