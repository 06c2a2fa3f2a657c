"""What commands share, and the options that say how a model is loaded."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import click

from graphrun.errors import located
from graphrun.limits import Limits

if TYPE_CHECKING:
    from graphrun.importers.request import Request
    from graphrun.ir import Dim, Program
    from graphrun.model import Model

Command = Callable[..., None]


def examples(*commands: str) -> str:
    """An epilog for a command's help. Click does not rewrap a paragraph that starts with \\b."""
    title = "Examples:" if len(commands) > 1 else "Example:"
    return "\n".join(["\b", title, *(f"  {command}" for command in commands)])


def explaining_extra_arguments(advice: str) -> type[click.Command]:
    """Make a command class that answers a stray argument with `advice` on the option to use."""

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

    shapes: tuple[tuple[str, tuple[Dim, ...]], ...] = ()
    dtypes: tuple[tuple[str, str], ...] = ()
    outputs: tuple[str, ...] = ()
    cuts: tuple[str, ...] = ()
    weights_file: str | None = None
    engine: str | None = None
    threads: int | None = None
    exact: bool = False
    plugins: tuple[str, ...] = ()
    max_memory: int | None = None
    timeout: float | None = None
    max_depth: int | None = None
    max_nodes: int | None = None

    @property
    def limits(self) -> Limits:
        chosen = {field.name: getattr(self, field.name) for field in fields(Limits)}
        return Limits(**{name: value for name, value in chosen.items() if value is not None})

    def load(self, path: str, sources: Sequence[str] | None = None) -> Model:
        """Load a model to run it.

        `sources` are those of -i. They give their shapes to a format that stores none.
        """
        from graphrun.model import load_requested

        settings = {"engine": self.engine, "threads": self.threads, "exact": self.exact}
        return load_requested(path, self._request(sources), self.limits, **settings)

    def read(self, path: str, *, weights: bool = True) -> Program:
        """Read a model's file, whether or not its ops can be run."""
        from graphrun.importers import read_model
        from graphrun.ops.plugins import InstalledOps

        with located(path), self.limits.enforced():
            return read_model(path, self._request(), InstalledOps(strict=False), weights=weights)

    def _request(self, sources: Sequence[str] | None = None) -> Request:
        from graphrun.formats.inputs.sources import read_sources
        from graphrun.importers.request import Request

        sample = None if sources is None else functools.partial(read_sources, sources)
        shapes, dtypes, outputs = dict(self.shapes), dict(self.dtypes), self.outputs or None
        return Request.of(shapes, outputs, self.weights_file, sample, self.cuts, dtypes)


def _named_shape(text: str) -> tuple[str, tuple[Dim, ...]]:
    """Parse NAME=1,3,224,224, also with brackets, spaces or an x between the numbers."""
    name, _, listed = text.rpartition("=")
    listed = listed.strip().strip("[]()").rstrip(", ")
    is_product = re.fullmatch(r"\d+(x\d+)+", listed)
    words = [word.strip(" '\"") for word in listed.split("x" if is_product else ",") if listed]
    if not name.strip() or not all(re.fullmatch(r"\d{1,18}|-1|\?|[^\W\d]\w*", w) for w in words):
        raise click.BadParameter(
            f"{text!r} is not a name and sizes, such as image=batch,3,224,224."
        )
    free = ("-1", "?", "None")
    return name.strip(), tuple(int(w) if w.isdecimal() else None if w in free else w for w in words)


def _named_dtype(text: str) -> tuple[str, str]:
    name, _, dtype = (part.strip() for part in text.rpartition("="))
    if not name or not dtype:
        raise click.BadParameter(f"{text!r} is not a name and a dtype, such as ids=int64.")
    return name, dtype


def _each_input_once(_context: click.Context, _option: object, pairs: Any) -> Any:
    names = [name for name, _ in pairs]
    for name in names:
        if names.count(name) > 1:
            raise click.BadParameter(f"{name!r} is given twice. Leave one out.")
    return pairs


def _byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d{1,20}(?:\.\d*)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        raise click.BadParameter(f"{text!r} is not a size such as 500MB or 8GiB.")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


def _load_plugins(_context: click.Context, _option: object, paths: tuple[str, ...]) -> Any:
    for path in paths:
        from graphrun.batch.plugin_files import load_watched
        from graphrun.formats.storage.protection import record_read

        for file in load_watched(path):
            record_read(file)
    return paths


def gathered(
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
    help="Run this Python file first, for the ops that it adds. Can be repeated.",
)
# Above `limit_options` or `engine_options`, it fills the loader's `outputs`.
output_option = click.option(
    "--output",
    "outputs",
    metavar="NAME",
    multiple=True,
    help="Use this value, from anywhere in the graph, in place of the model's outputs. "
    "Can be repeated.",
)
# Likewise for `cuts`. A command that has -i gets its --input from `input_options`.
cut_option = click.option(
    "--input",
    "cuts",
    metavar="NAME",
    multiple=True,
    help="Make this value an input, and drop the nodes that computed it. Can be repeated.",
)
exact_option = click.option(
    "--exact",
    is_flag=True,
    help="Round each node's result to its dtype, as the standard says, and take no shortcut that "
    "changes the rounding. It can be slower.",
)
_READING = (
    click.option(
        "--shape",
        "shapes",
        type=_named_shape,
        metavar="NAME=SIZES",
        multiple=True,
        callback=_each_input_once,
        help="Declare or fix an input's shape, such as image=1,3,224,224. "
        "A name in place of a number leaves that size free. Can be repeated.",
    ),
    click.option(
        "--dtype",
        "dtypes",
        type=_named_dtype,
        metavar="NAME=DTYPE",
        multiple=True,
        callback=_each_input_once,
        help="Give an input's dtype where the file leaves it open, such as ids=int64. "
        "A LightGBM model also takes input=float64. Can be repeated.",
    ),
    click.option(
        "--weights",
        "weights_file",
        metavar="FILE",
        help="The separate weights file of a BigDL model. Default: the .bin of the same name.",
    ),
)
_LIMITS = (
    click.option(
        "--max-memory",
        type=_byte_count,
        metavar="SIZE",
        help="The most memory that a run's tensors may take at once, such as 2GB. "
        "Default: all that the machine or the container allows.",
    ),
    click.option(
        "--timeout",
        type=click.FloatRange(min=0, min_open=True),
        metavar="SECONDS",
        help="Stop a load, run, conversion or validation that takes longer. Default: no limit.",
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

limit_options = gathered("loader", Loader, *_READING, plugin_option, *_LIMITS)

engine_options = gathered(
    "loader",
    Loader,
    *_READING,
    click.option(
        "--engine",
        type=click.Choice(["compiled", "numpy"], case_sensitive=False),
        help="Run the model as machine code, or node by node in NumPy. "
        "Default: $GRAPHRUN_ENGINE, or else compiled.",
    ),
    click.option(
        "--threads",
        **_POSITIVE,
        help="How many threads the compiled engine uses. Default: one for each usable CPU.",
    ),
    exact_option,
    plugin_option,
    *_LIMITS,
)
