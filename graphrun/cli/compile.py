"""`graphrun compile`: write a model as a shared library that needs no Python."""

import re
from dataclasses import replace

import click

from graphrun.cli.guard import protecting_model
from graphrun.cli.inputs import reading_options
from graphrun.cli.options import (
    Loader,
    cut_option,
    exact_option,
    examples,
    limit_options,
    output_option,
)
from graphrun.cli.terminal import note, progress_bar, say, table
from graphrun.errors import counted


def _ranges(_: click.Context, __: object, texts: tuple[str, ...]) -> dict[str, tuple[int, int]]:
    ranges: dict[str, tuple[int, int]] = {}
    for text in texts:
        if not (
            match := re.fullmatch(r"(.+?) *= *(\d{1,18})(?: *\.\. *(\d{1,18}))?", text.strip())
        ):
            raise click.BadParameter(f"{text!r} is not like batch=1 or length=1..512.")
        bounds = int(match[2]), int(match[3] or match[2])
        if ranges.setdefault(match[1], bounds) != bounds:
            raise click.BadParameter(f"{match[1]!r} is given twice. Leave one out.")
    return ranges


@click.command(
    epilog=examples(
        "graphrun compile models/digits/model.json dist/digits",
        "graphrun compile model.onnx dist/encoder --dim batch=1 --dim length=1..512",
        "graphrun compile model.onnx dist/encoder --target aarch64-linux",
    )
)
@click.argument("source", metavar="MODEL")
@click.argument("folder")
@click.option(
    "--dim",
    "dims",
    metavar="NAME=N|NAME=LOW..HIGH",
    multiple=True,
    callback=_ranges,
    help="Fix or bound a free size. One with no name is called INPUT:AXIS.",
)
@click.option(
    "--cpu",
    metavar="LEVEL",
    multiple=True,
    help="Compile for this level: sse, avx2, avx2-vnni, avx512 or avx512-vnni; on AArch64 neon, "
    "dotprod or i8mm. Default: all that suit the model, but sse.",
)
@click.option(
    "--target",
    metavar="TRIPLE",
    help="Compile for another system, such as aarch64-linux, x86_64-windows or aarch64-macos.",
)
@click.option(
    "-i",
    "sources",
    metavar="[NAME=]FILE",
    multiple=True,
    help="Check the library on these inputs too, and not only on generated ones.",
)
@reading_options
@exact_option
@cut_option
@output_option
@limit_options
def command(
    source: str,
    folder: str,
    dims: dict[str, tuple[int, int]],
    cpu: tuple[str, ...],
    target: str | None,
    sources: tuple[str, ...],
    loader: Loader,
) -> None:
    """Write a model as a shared library that needs no Python.

    It comes with a C header, and with a Python module that needs only NumPy. The library is checked
    against the numpy engine before FOLDER is put in place. If anything fails, FOLDER is left as it
    was.
    """
    from graphrun.library import build_library
    from graphrun.model import loaded
    from graphrun.validation.given import first_sources, read_samples

    with protecting_model():
        model = replace(loader, engine="numpy").load(source, first_sources(sources) or None)
    with model.limits.enforced():
        samples = read_samples(sources, loaded(model).graph) if sources else None
    with progress_bar() as bar:
        built = build_library(model, folder, dims, cpu, target, samples, bar)
    say(f"Wrote {folder}, for {built.platform} with {' or '.join(built.levels)}.")
    sizes = ((path.name, f"{path.stat().st_size:,}") for path in sorted(built.files))
    table(("File", "Bytes"), sizes, right=[1])
    say(
        f"On {counted(built.check.samples, 'sample')}, the code for "
        f"{' and '.join(built.checked_levels)} agrees with the numpy engine"
        f"{', except as the warnings say' * bool(built.check.gaps)}."
    )
    if built.check.sizes:
        rows = ((dim, ", ".join(map(str, values))) for dim, values in built.check.sizes.items())
        table(("Free size", "Checked at"), rows)
    for gap in built.gaps:
        note(f"warning: {gap}")
