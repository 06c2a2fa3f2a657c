"""The options that say where a run's inputs come from."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from graphrun.cli.options import Command, gathered
from graphrun.cli.terminal import note
from graphrun.errors import GraphrunError, printable

if TYPE_CHECKING:
    from graphrun.ir import Value
    from graphrun.model import Model


@dataclass(frozen=True)
class Inputs:
    """The values of -i, --random, --seed and --dim."""

    sources: tuple[str, ...] = ()
    random: bool = False
    seed: int = 0
    sizes: tuple[tuple[str, int], ...] = ()

    @property
    def dims(self) -> Mapping[str, int]:
        return dict(self.sizes)

    def given(self, model: Model) -> dict[str, Value]:
        """The inputs that -i names, read and checked."""
        from graphrun.formats.inputs.sources import read_sources
        from graphrun.model import loaded

        with model.limits.enforced():
            return read_sources(self.sources, loaded(model).graph)

    def feeds(self, model: Model, *, generate: bool = False) -> dict[str, Value]:
        """The inputs for a run. With `generate`, missing ones are made up even without --random."""
        from graphrun.formats.inputs.random_feeds import random_feeds
        from graphrun.ir import describe
        from graphrun.model import loaded

        given = self.given(model)
        if not (self.random or generate):
            if self.sizes:
                raise GraphrunError("--dim sets the size of generated inputs. Add --random.")
            return given
        graph = loaded(model).graph
        with loaded(model).in_use():
            feeds = random_feeds(graph, given, seed=self.seed, dims=self.dims, trial=model.run)
        made = [f"{printable(name)} {describe(feeds[name])}" for name in feeds if name not in given]
        if made:
            note(f"Generated random inputs (seed {self.seed}): {', '.join(made)}")
        return feeds


def _dimension(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(.+?) *= *(\d{1,18})", text.strip())
    if not match:
        raise click.BadParameter(f"{text!r} is not a name and a size, such as batch=4.")
    return match[1], int(match[2])


dim_option = click.option(
    "--dim",
    "sizes",
    type=_dimension,
    metavar="NAME=N",
    multiple=True,
    help="Use this size for a free dimension. One with no name is called INPUT:AXIS, and `batch` "
    "stands for any batch axis. Can be repeated.",
)


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise click.BadParameter(f"{name!r} is no encoding, such as cp1252 or gbk.") from None
    return name


def _delimiter(text: str) -> str:
    mark = "\t" if text in ("tab", "\\t") else text
    if len(mark) != 1 or mark in '"\r\n':
        raise click.BadParameter(f"{text!r} is not one character, such as ';', or the word tab.")
    return mark


def reading_options(command: Command) -> Command:
    """Adds the options that say how to read files. They hold for all that the command reads."""

    @click.option(
        "--encoding",
        type=_encoding,
        metavar="NAME",
        help="The encoding of CSV and JSON inputs, such as cp1251 or gbk. "
        "Default: UTF-8, UTF-16 or UTF-32.",
    )
    @click.option(
        "--header/--no-header",
        default=None,
        help="Whether a CSV file's first row names its columns. Default: detected.",
    )
    @click.option(
        "--delimiter",
        type=_delimiter,
        metavar="MARK",
        help="The character between a CSV file's cells, or the word tab. Default: detected.",
    )
    @click.option(
        "--decimal",
        type=click.Choice([".", ","]),
        help="A CSV file's decimal mark. Default: detected.",
    )
    @click.option(
        "--blank-lines",
        type=click.Choice(["skip", "missing"]),
        help="Whether a CSV file's blank lines are skipped, or are rows of missing values. "
        "A file of one column needs this if it has any.",
    )
    @click.option(
        "--normalize",
        metavar="0..1|-1..1|0..255|imagenet",
        help="How the model expects the pixels of images to be scaled. A float input needs "
        "this, or --mean and --std.",
    )
    @click.option(
        "--mean",
        metavar="R,G,B",
        help="Subtract this from each pixel, whose range is 0..1 unless --normalize gives another.",
    )
    @click.option("--std", metavar="R,G,B", help="After --mean, divide each pixel by this.")
    @functools.wraps(command)
    def with_options(**arguments: Any) -> None:
        from graphrun.formats.storage.options import PixelScaling, ReadOptions

        names = ("encoding", "header", "delimiter", "decimal", "blank_lines")
        text = {name: arguments.pop(name) for name in names}
        scaling = PixelScaling.of(*(arguments.pop(name) for name in ("normalize", "mean", "std")))
        with ReadOptions(**text, scaling=scaling).applied():
            command(**arguments)

    return with_options


def _cut_or_source_option(command: Command) -> Command:
    """Add the --input option.

    --input names a value to cut the model at. Given data, it is the same as -i.
    """

    @click.option(
        "--input",
        "cuts",
        metavar="NAME",
        multiple=True,
        help="Make this value an input, and drop the nodes that computed it. "
        "Given a file or NAME=FILE, it is the same as -i. Can be repeated.",
    )
    @functools.wraps(command)
    def with_option(cuts: tuple[str, ...], sources: tuple[str, ...], **arguments: Any) -> None:
        from graphrun.formats.inputs.sources import is_source

        names = tuple(text for text in cuts if not is_source(text))
        command(**arguments, cuts=names, sources=(*sources, *filter(is_source, cuts)))

    return with_option


_source_options = gathered(
    "inputs",
    Inputs,
    click.option(
        "-i",
        "sources",
        metavar="[NAME=]FILE",
        multiple=True,
        help="Read inputs from a .npz, .safetensors, .json, .csv or .parquet file, or a folder. "
        "One input can also be a .npy, .pb, .raw or image file, a folder of images, "
        "or JSON, as in x=[[1,2],[3,4]]. Can be repeated.",
    ),
    click.option(
        "--random",
        is_flag=True,
        help="Generate the inputs that are not given. `validate` and `bench` always do.",
    ),
    click.option(
        "--seed",
        type=click.IntRange(min=0),
        metavar="N",
        default=Inputs.seed,
        help=f"The seed of generated inputs. Default: {Inputs.seed}.",
    ),
    dim_option,
    reading_options,
)


def input_options(command: Command) -> Command:
    """Add -i, --input and the options that go with them. Put it above `engine_options`."""
    return _cut_or_source_option(_source_options(command))
