"""`graphrun quantize`: write the smallest model within an error bound."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from graphrun.cli.guard import protecting_model
from graphrun.cli.inputs import Inputs, input_options
from graphrun.cli.options import (
    Loader,
    engine_options,
    examples,
    explaining_extra_arguments,
    output_option,
)
from graphrun.cli.terminal import note, progress_bar, say, say_json, table
from graphrun.errors import counted, printable, require

if TYPE_CHECKING:
    from graphrun.model import Model
    from graphrun.quantizer.run import Quantized

Facts = dict[str, Any]

_MOST_KEPT_SHOWN = 15
_SECONDS_TIMED, _SECONDS_BETWEEN_LINES = 0.5, 5


def _share(text: str) -> float:
    try:
        share = float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
    except ValueError:
        share = math.nan
    if not 0 <= share < math.inf:
        raise click.BadParameter(f"{text!r} is not a share such as 0.03 or 3%.")
    return share


@click.command(
    cls=explaining_extra_arguments("Each file of inputs goes after -i."),
    epilog=examples(
        "graphrun quantize model.onnx half.onnx --to float16 -i inputs.npz",
        "graphrun quantize model.onnx small.onnx --to int8 -i samples/ --max-error 3%",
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
    "--max-error",
    type=_share,
    metavar="X",
    help="The most that any output's RMS error may be, over its RMS: 0.03 or 3%. "
    "Default: 1% for float16, 5% for int8, 25% for int4.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@output_option
@engine_options
def command(
    source: str,
    target: str,
    to: str,
    inputs: Inputs,
    max_error: float | None,
    as_json: bool,
    loader: Loader,
) -> None:
    """Write the smallest model whose error stays within a bound.

    What matters most to the outputs keeps a higher precision. The result is checked on the numpy
    engine and in onnxruntime. If the bound cannot be met, nothing is written.
    """
    from graphrun.cli.changes import Summary
    from graphrun.formats import model_suffix
    from graphrun.model import loaded
    from graphrun.quantizer.run import quantized
    from graphrun.validation.given import first_sources, read_samples

    model_suffix(target)
    require(Path(target).parent.is_dir(), f"cannot write {target!r}: its folder does not exist.")
    if max_error and max_error >= 1:
        note(f"warning: --max-error allows {max_error:.0%} error. Did you mean {max_error:g}%?")
    with protecting_model(target) as files:
        model = loader.load(source, first_sources(inputs.sources))
    before = Summary.of(loaded(model).program, files)
    with model.limits.enforced():
        samples = read_samples(inputs.sources, loaded(model).graph)
    with progress_bar() as bar:
        progress = bar if sys.stderr.isatty() else _logger()
        result = quantized(model, samples, to, max_error, inputs.seed, inputs.dims, progress)
    result.model.save(target)
    after = Summary.of_file(target, loader.limits)
    facts = {
        "target": target,
        "error": max(result.report.errors.values()),
        "size": {"before": before.size, "after": after.size},
        "seconds": _seconds(model, result),
        **asdict(result.report),
    }
    for warning in result.report.warnings:
        note(f"warning: {warning}")
    (say_json if as_json else _show)(facts)


def _logger() -> Callable[[str, float], None]:
    """Where there is no terminal for a bar, a long search writes a line now and then."""
    last = time.monotonic()

    def log(stage: str, done: float) -> None:
        nonlocal last
        if time.monotonic() - last > _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            note(f"{done:4.0%} {stage}")

    return log


def _seconds(model: Model, result: Quantized) -> Facts | None:
    """The time of a run in onnxruntime, if that can run the models. Busy spells are left out."""
    from graphrun.validation.benchmark import session_run, take_turns

    if "onnxruntime" not in result.report.errors:
        return None
    runs = [session_run(each, result.feeds) for each in (model, result.model)]
    before, after = (times.percentile(10) for times in take_turns(runs, _SECONDS_TIMED))
    return {"before": before, "after": after}


def _show(facts: Facts) -> None:
    from graphrun.limits import byte_size
    from graphrun.quantizer.judge import RUNTIMES
    from graphrun.quantizer.report import percent

    if kept := facts["kept"]:
        rows = [
            (
                x["node"],
                x["op"],
                "weight" if x["weight"] else "arithmetic",
                x["precision"],
                x["reason"],
            )
            for x in kept[:_MOST_KEPT_SHOWN]
        ]
        table(("kept", "op", "its", "in", "because"), rows)
        if more := len(kept[_MOST_KEPT_SHOWN:]):
            say(f"... and {more:,} more, which --json lists")
        say()
    size, seconds, errors = facts["size"], facts["seconds"], facts["errors"]
    figures = [("size", byte_size(size["before"]), byte_size(size["after"]), _ratio(size))]
    figures += [(f"error in {RUNTIMES[name]}", "", percent(x), "") for name, x in errors.items()]
    if seconds:
        times = (f"{seconds[when] * 1000:,.2f} ms" for when in ("before", "after"))
        figures.append(("time in onnxruntime", next(times), next(times), _ratio(seconds)))
    table(("", "before", "after", ""), figures, right=(1, 2))
    say()
    for title, key in (("Weights", "weights"), ("Arithmetic", "nodes")):
        if counts := facts[key]:
            say(f"{title}: {', '.join(f'{n:,} in {name}' for name, n in counts.items())}")
    if held_out := facts["held_out"]:
        sequel = "" if held_out["met_the_bound"] else " So it tuned on the worst of them too."
        untuned, error = counted(held_out["inputs"], "input"), percent(held_out["error"])
        say(f"On {untuned} that it had not tuned on, the error was {error}.{sequel}")
    else:
        say("That is the error on the one input it tuned on. For a fairer one, give -i a folder.")
    bound, inputs = percent(facts["max_error"]), counted(facts["inputs"], "input")
    say(f"Wrote {printable(facts['target'])}, which is within {bound} on {inputs}.")


def _ratio(pair: Facts) -> str:
    return f"x {pair['after'] / pair['before']:.2f}" if pair["before"] else ""
