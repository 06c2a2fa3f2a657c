"""`graphrun validate`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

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
from graphrun.cli.terminal import bold, note, progress_bar, say, say_json
from graphrun.errors import require

if TYPE_CHECKING:
    from graphrun.validation import Report

_EXIT_STATUS = {"agree": 0, "differ": 1, "incomplete": 3}
_COLORS = {"agree": "green", "differ": "red", "incomplete": "yellow"}
_BOUND = click.FloatRange(min=0)


@click.command(
    cls=explaining_extra_arguments(
        "Each file of inputs goes after -i, and a second model after --against."
    ),
    epilog=examples(
        "graphrun validate model.onnx -i inputs.npz --html report.html",
        "graphrun validate model.onnx -i inputs.npz --expect outputs.npz",
        "graphrun validate model.onnx --runtime openvino --repro bug/",
        "graphrun validate model.onnx -i samples/ --against model_int8.onnx",
        "graphrun validate v1.onnx -i samples/ --against v2.onnx --outputs-only --json",
    ),
)
@click.argument("path", metavar="MODEL")
@input_options
@click.option(
    "--expect",
    metavar="PATH",
    help="Compare with these expected outputs or inner values, from a file or a folder.",
)
@click.option(
    "--runtime",
    metavar="NAME",
    help="Compare with this runtime: onnxruntime, openvino, litert for a .tflite, or torch for "
    "a .pt2. Default: onnxruntime, but none with --against.",
)
@click.option(
    "--provider",
    "providers",
    metavar="NAME",
    multiple=True,
    help="An execution provider of onnxruntime, such as CUDAExecutionProvider. "
    "Can be repeated. Default: the CPU's.",
)
@click.option("--against", metavar="MODEL", help="Compare with this model, not with a runtime.")
@click.option(
    "--outputs-only",
    is_flag=True,
    help="Compare only the outputs, which is much faster, and list the worst samples.",
)
@click.option(
    "--samples",
    type=click.IntRange(min=1),
    metavar="N",
    help="How many sets of inputs to generate. Default: 3 if their sizes can vary, else 1.",
)
@click.option(
    "--rtol",
    type=_BOUND,
    metavar="X",
    help="Accept this relative error in floats, such as 0.02. Default: only rounding.",
)
@click.option(
    "--atol",
    type=_BOUND,
    metavar="X",
    help="Accept this absolute error in floats, plus --rtol times the expected value.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option("--html", metavar="FILE", help="Also write the report as one HTML page.")
@click.option(
    "--repro",
    metavar="DIR",
    help="For each fault of the runtime, write the smallest graph that shows it, with a script.",
)
@click.option(
    "--patience",
    type=click.FloatRange(min=0, min_open=True),
    metavar="SECONDS",
    help="How long to wait before the runtime counts as hanging. "
    "Default: 120, plus 0.02 for each node.",
)
@output_option
@engine_options
def command(
    path: str,
    inputs: Inputs,
    loader: Loader,
    expect: str | None,
    runtime: str | None,
    providers: tuple[str, ...],
    against: str | None,
    outputs_only: bool,
    samples: int | None,
    rtol: float | None,
    atol: float | None,
    as_json: bool,
    html: str | None,
    repro: str | None,
    patience: float | None,
) -> None:
    """Find where, and why, a model gives other numbers.

    Compares it with a runtime, with expected values or with a second model. -i may name a folder of
    input files, and the outputs in a test_data_set folder are checked too. Inputs that are not
    given are generated. Exit status: 0 if all agrees, 1 if something differs, 3 if nothing
    differs but something could not be checked.
    """
    from graphrun.formats.storage.notes import suppress_notes
    from graphrun.model import loaded
    from graphrun.validation import validate
    from graphrun.validation.given import first_sources, read_samples

    if html:
        require(Path(html).parent.is_dir(), f"cannot write {html!r}: its folder does not exist.")
        require(not Path(html).is_dir(), f"cannot write {html!r}: it is a folder. Name a file.")
    sources = first_sources(inputs.sources)
    with protecting_model(html):
        model = loader.load(path, sources)
        second = replace(loader, weights_file=None).load(against, sources) if against else None
    with model.limits.enforced():
        given = read_samples(inputs.sources, loaded(model).graph)
        with suppress_notes():
            is_all_given = model.inputs.keys() <= given[0].read(loaded(model).graph).keys()
    if not is_all_given:
        note(f"Generating random inputs (seed {inputs.seed}).")
    elif samples and samples > 1 and len(given) == 1:
        note("All inputs are given, so there is one sample.")
    with progress_bar() as progress:
        report = validate(
            model,
            given,
            expect=expect,
            runtime=runtime,
            providers=providers,
            against=second,
            outputs_only=outputs_only,
            samples=samples,
            seed=inputs.seed,
            dims=inputs.dims,
            rtol=rtol,
            atol=atol,
            repro=repro,
            patience=patience,
            progress=progress,
        )
    if as_json:
        say_json(report.to_dict())
    else:
        _print(report)
    if html:
        report.save_html(html)
        note(f"Wrote {html}")
    if repro and not any(finding.reproducer for finding in report.findings):
        note("There is no fault of a runtime to reproduce.")
    raise SystemExit(_EXIT_STATUS[report.verdict])


def _print(report: Report) -> None:
    verdict, rest = str(report).split(":", 1)
    print(bold(verdict, _COLORS[report.verdict]), end="")
    say(f":{rest}")
