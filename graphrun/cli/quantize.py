"""`graphrun quantize`: write the smallest model that keeps a model's answers."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import click

from graphrun.cli.explain import explain_option
from graphrun.cli.guard import protecting_model
from graphrun.cli.inputs import Inputs, input_options
from graphrun.cli.options import (
    Loader,
    engine_options,
    examples,
    explaining_extra_arguments,
    output_option,
)
from graphrun.cli.terminal import note, progress_bar, say_json
from graphrun.errors import require

_SECONDS_BETWEEN_LINES = 5


def _share(text: str) -> float:
    """A share written as 0.03 or 3%."""
    try:
        number = float(text.strip().removesuffix("%"))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise click.BadParameter(f"{text!r} is not a share such as 0.03 or 3%.")
    return number / 100 if "%" in text else number


def _error(text: str) -> float:
    if (share := _share(text)) >= 1 and "%" not in text:
        raise click.BadParameter(
            f"{share:g} could mean {share:g}% or {share:.0%}. Write it with a % sign."
        )
    return share


def _agreement(text: str) -> float:
    if (share := _share(text)) > 1:
        raise click.BadParameter(f"{text!r} is more than 100%. Write it as 0.99 or 99%.")
    return share


@click.command(
    cls=explaining_extra_arguments("Each file of inputs goes after -i."),
    epilog=examples(
        "graphrun quantize model.onnx small.onnx --to int8 -i samples/ --min-agreement 99%",
        "graphrun quantize model.onnx small.onnx --to int8 -i photos/ --normalize imagenet",
        "graphrun quantize model.onnx half.onnx --to float16 -i inputs.npz --max-error 0.5%",
    ),
)
@click.argument("source")
@click.argument("target")
@click.option(
    "--to",
    required=True,
    type=click.Choice(["float16", "int8", "int4"], case_sensitive=False),
    help="The lowest precision to use.",
)
@input_options
@click.option(
    "--min-agreement",
    type=_agreement,
    metavar="X",
    help="The share of predictions that must stay the same, such as 0.99 or 99%. "
    "If no bound is given, a classifier gets 99% for float16, 99% for int8, 90% for int4.",
)
@click.option(
    "--max-error",
    type=_error,
    metavar="X",
    help="The largest relative error of any output, such as 0.03 or 3%: the root mean square of "
    "the error, over that of the output. Default: 1% for float16, 5% for int8, 25% for int4, but "
    "none for the labels and scores that --min-agreement covers.",
)
@click.option(
    "--time-budget",
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help="When the time is up, write the best model so far that meets the bounds. "
    "Default: no limit.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@explain_option
@output_option
@engine_options
def command(
    source: str,
    target: str,
    to: str,
    inputs: Inputs,
    min_agreement: float | None,
    max_error: float | None,
    time_budget: float | None,
    as_json: bool,
    loader: Loader,
) -> None:
    """Write a smaller model that keeps the predictions.

    What matters most to the outputs keeps a higher precision. The result is checked on all samples,
    in graphrun and in onnxruntime. If the bounds cannot be met, nothing is written. Give about 100
    real samples with -i, as a folder of files or as one file with a batch.
    """
    from graphrun.cli.changes import Summary
    from graphrun.cli.quantize_text import show_report
    from graphrun.formats import model_suffix
    from graphrun.model import loaded
    from graphrun.quantizer.bounds import Bounds
    from graphrun.quantizer.clock import Clock
    from graphrun.quantizer.run import Generation, quantized
    from graphrun.validation.given import first_sources, read_samples

    model_suffix(target)
    require(Path(target).parent.is_dir(), f"cannot write {target!r}: its folder does not exist.")
    bounds = Bounds(to, max_error, min_agreement)
    with progress_bar() as bar:
        clock = Clock(time_budget, bar if sys.stderr.isatty() else _logger())
        with protecting_model(target) as files:
            model = loader.load(source, first_sources(inputs.sources))
        before = Summary.of(loaded(model).program, files).size
        with model.limits.enforced():
            samples = read_samples(inputs.sources, loaded(model).graph)
        generation = Generation(inputs.random, inputs.seed, inputs.dims)
        result = quantized(model, samples, bounds, generation, clock, timed=True)
    result.model.save(target)
    after, report = Summary.of_file(target, loader.limits).size, result.report
    for warning in report.warnings:
        note(f"warning: {warning}")
    if as_json:
        size, error = {"before": before, "after": after}, max(report.errors.values())
        say_json({"target": target, "error": error, "size": size, **asdict(report)})
    else:
        show_report(report, target, before, after)


def _logger() -> Callable[[str, float], None]:
    """Where there is no terminal for a bar, a long search writes a line now and then."""
    last = time.monotonic()

    def log(stage: str, done: float) -> None:
        nonlocal last
        if time.monotonic() - last > _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            note(f"{done:4.0%} {stage}")

    return log
