"""`graphrun run`"""

from dataclasses import replace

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
from graphrun.cli.terminal import note, say
from graphrun.errors import GraphrunError, printable


@click.command(
    cls=explaining_extra_arguments(
        "Each file of inputs goes after -i, and a file for the outputs after -o."
    ),
    epilog=examples(
        "graphrun run model.onnx -i inputs.npz -o outputs.npz",
        "graphrun run pipeline.onnx -i rows.csv -o scores.csv",
        "graphrun run graph.json -i 'x=[[1,2],[3,4]]' --output hidden",
        "graphrun run model.onnx --random --dim batch=4 --profile",
    ),
)
@click.argument("path", metavar="MODEL")
@input_options
@click.option(
    "-o",
    "--out",
    "target",
    metavar="FILE",
    help="Save the outputs in place of printing them: .npz, .safetensors, .json, .csv, "
    ".parquet or FOLDER/; for one output, also .npy or .pb.",
)
@output_option
@click.option(
    "--profile",
    "shows_profile",
    is_flag=True,
    help="Run once more, and show the time by op type and by node.",
)
@click.option(
    "--program",
    "shows_program",
    is_flag=True,
    help="Show the graph after fusion, and the compiled program that ran.",
)
@click.option(
    "--trace", metavar="FILE", help="Save a profile as a JSON trace, which Perfetto opens."
)
@engine_options
def command(
    path: str,
    inputs: Inputs,
    target: str | None,
    shows_profile: bool,
    shows_program: bool,
    trace: str | None,
    loader: Loader,
) -> None:
    """Run a model, and print or save its outputs."""
    from graphrun.cli.profile import show_profile, write_trace
    from graphrun.cli.summary import show_values
    from graphrun.formats.inputs.feeds import size_conflicts
    from graphrun.formats.inputs.output_files import OUTPUT_SUFFIXES, output_kind, write_values
    from graphrun.model import loaded, profile, program_listing

    for name in loader.outputs:
        if name.lower().endswith(OUTPUT_SUFFIXES) and not _defines(loader, path, name):
            raise GraphrunError(f"--output names a value of the graph. To save, use -o {name}.")
    with protecting_model(target, trace):
        model = loader.load(path, inputs.sources)
    graph = loaded(model).graph
    if target is not None:
        output_kind(target, len(set(graph.outputs)))
    feeds = inputs.feeds(model)
    for conflict in size_conflicts(graph, feeds):
        note(f"warning: the dimension {conflict}")
    if not loader.outputs and not feeds and model.inputs:
        wanted = ", ".join(f"{name!r} {kind or ''}".strip() for name, kind in model.inputs.items())
        raise GraphrunError(
            f"{path}: these inputs are missing: {wanted}. Give them with -i, or add --random."
        )
    values = model.run(feeds)
    if target is None:
        show_values(values)
    else:
        write_values(target, values, graph.types)
    for line in program_listing(model, feeds) if shows_program else ():
        say(printable(line))
    if shows_profile or trace:
        # A second run, so that compiling is not part of what is timed.
        timings = profile(model, feeds)
        if shows_profile:
            show_profile(timings, apart=target is None)
        if trace:
            write_trace(trace, timings)


def _defines(loader: Loader, path: str, name: str) -> bool:
    return name in replace(loader, outputs=()).read(path, weights=False).graph.defined
