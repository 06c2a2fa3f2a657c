"""The options that commands share: how a model is loaded, and where its inputs come from."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import click

from graphrun.cli.terminal import note
from graphrun.errors import GraphrunError, located, printable
from graphrun.limits import Limits

if TYPE_CHECKING:
    from graphrun.ir import Program, Value
    from graphrun.model import Model

Command = Callable[..., None]


def examples(*commands: str) -> str:
    """An epilog for a command's help. Click does not rewrap a paragraph that starts with \\b."""
    title = "Examples:" if len(commands) > 1 else "Example:"
    return "\n".join(["\b", title, *(f"  {command}" for command in commands)])


def explaining_extra_arguments(advice: str) -> type[click.Command]:
    """A command's class. `advice` tells of the option that a stray file was likely meant for."""

    class Explaining(click.Command):
        allow_extra_args = True

        def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
            rest = super().parse_args(ctx, args)
            if rest and not ctx.resilient_parsing:
                ctx.fail(f"Got the unexpected argument {rest[0]!r}. {advice}")
            return rest

    return Explaining


@dataclass(frozen=True)
class Loader:
    """Loads models as the command line asks."""

    engine: str | None = None
    threads: int | None = None
    plugins: tuple[str, ...] = ()
    max_memory: int | None = None
    timeout: float | None = None
    max_depth: int | None = None
    max_nodes: int | None = None

    @property
    def limits(self) -> Limits:
        chosen = {field.name: getattr(self, field.name) for field in fields(Limits)}
        return Limits(**{name: value for name, value in chosen.items() if value is not None})

    def load(self, path: str) -> Model:
        from graphrun.model import load

        return load(path, engine=self.engine, threads=self.threads, limits=self.limits)

    def read(self, path: str, *, weights: bool = True) -> Program:
        """The file's contents, whether or not we can run its ops."""
        from graphrun.formats import read_program
        from graphrun.ops.plugins import InstalledOps

        with located(path), self.limits.enforced():
            return read_program(path, InstalledOps(strict=False), weights=weights)


@dataclass(frozen=True)
class Inputs:
    """The `[inputs]` of a command."""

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


def _byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d{1,20}(?:\.\d*)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        raise click.BadParameter(f"{text!r} is not a size such as 500MB or 8GiB.")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


def _dimension(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(.+?) *= *(\d{1,18})", text.strip())
    if not match:
        raise click.BadParameter(f"{text!r} is not a name and a size, such as batch=4.")
    return match[1], int(match[2])


def _load_plugins(_context: click.Context, _option: object, paths: tuple[str, ...]) -> Any:
    for path in paths:
        from graphrun.ops.plugins import load_plugin

        load_plugin(path)
    return paths


def _gathered(
    parameter: str, kind: type[Any], *options: Callable[[Command], Command]
) -> Callable[[Command], Command]:
    """A decorator that adds `options` to a command, and hands them to it as one dataclass."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gather(**arguments: Any) -> None:
            own = {f.name: arguments.pop(f.name) for f in fields(kind) if f.name in arguments}
            command(**arguments, **{parameter: kind(**own)})

        decorated: Command = gather
        for option in reversed(options):
            decorated = option(decorated)
        return decorated

    return decorate


_POSITIVE: dict[str, Any] = {"type": click.IntRange(min=1), "metavar": "N"}

plugin_option = click.option(
    "--plugin",
    "plugins",
    metavar="FILE.py",
    multiple=True,
    callback=_load_plugins,
    help="Run this Python file first, for the ops that it adds.",
)
_LIMITS = (
    click.option(
        "--max-memory",
        type=_byte_count,
        metavar="SIZE",
        help="The most that tensors in use may take, such as 2GB. Default: all there is.",
    ),
    click.option(
        "--timeout",
        type=click.FloatRange(min=0, min_open=True),
        metavar="SECONDS",
        help="Stop a load or a run that takes longer.",
    ),
    click.option(
        "--max-depth",
        **_POSITIVE,
        help=f"How deep subgraphs and functions may nest. Default: {Limits.max_depth}.",
    ),
    click.option(
        "--max-nodes",
        **_POSITIVE,
        help=f"How many nodes functions may expand to. Default: {Limits.max_nodes:,}.",
    ),
)

limit_options = _gathered("loader", Loader, plugin_option, *_LIMITS)

engine_options = _gathered(
    "loader",
    Loader,
    click.option(
        "--engine",
        type=click.Choice(["compiled", "numpy"], case_sensitive=False),
        help="Default: $GRAPHRUN_ENGINE, or else compiled.",
    ),
    click.option("--threads", **_POSITIVE, help="Default: one for each CPU that may be used."),
    plugin_option,
    *_LIMITS,
)

dim_option = click.option(
    "--dim",
    "sizes",
    type=_dimension,
    metavar="NAME=N",
    multiple=True,
    help="The size of a dimension that varies. One with no name is called INPUT:AXIS.",
)

input_options = _gathered(
    "inputs",
    Inputs,
    click.option(
        "-i",
        "--input",
        "sources",
        metavar="[NAME=]FILE",
        multiple=True,
        help="All inputs, from .npz, .safetensors, .json or a test_data_set folder; or one, from "
        ".npy, .pb, .json or .csv, or typed as JSON: x=[[1,2],[3,4]].",
    ),
    click.option("--random", is_flag=True, help="Generate the inputs that are not given."),
    click.option("--seed", type=click.IntRange(min=0), metavar="N", default=0, help="Default: 0."),
    dim_option,
)
