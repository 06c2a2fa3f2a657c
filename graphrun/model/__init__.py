"""A loaded model: the graph, and the engine that runs it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphrun.arguments import as_flag, as_instance, as_integer, as_names, as_path, bad_argument
from graphrun.concurrency import cached_property, fork_guard
from graphrun.errors import GraphrunError, listing, located, require
from graphrun.formats import Source, model_suffix, write_program
from graphrun.formats.inputs.feeds import checked_feeds
from graphrun.importers.request import Request
from graphrun.ir import Dim, Program, Type, Value
from graphrun.ir.pickling import PackedProgram
from graphrun.ir.timing import Timing
from graphrun.limits import MOST_THREADS, Limits, call_within, collector_paused
from graphrun.model import cache
from graphrun.model.contents import ModelContents
from graphrun.model.engines import Engines, no_attempt
from graphrun.passes.interface import specialized

if TYPE_CHECKING:
    import onnx
    from numpy.typing import DTypeLike

    from graphrun.interpreter.stepping import Stepper
    from graphrun.model.display import Display

ENGINES = ("compiled", "numpy")


def load(
    source: Source,
    *,
    shapes: Mapping[str, Sequence[Dim]] | None = None,
    dtypes: Mapping[str, DTypeLike] | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    weights: str | os.PathLike[str] | None = None,
    engine: str | None = None,
    threads: int | None = None,
    exact: bool = False,
    limits: Limits | None = None,
) -> Model:
    """Load a model from a path, bytes, a ModelProto, an ExportedProgram, or a JSON graph dict.

    The content tells the format; see docs/formats.md. `shapes` declares or fixes the shapes of
    inputs, where a name leaves a size free. The values in `inputs` and `outputs` become the model's
    inputs and outputs, and the nodes outside them are dropped, even ones that cannot be imported.
    `dtypes` gives those of inputs whose file leaves them open, or float64 for a LightGBM model's.
    `weights` is the separate weights file of a BigDL model.

    `engine` is "compiled" or "numpy"; the variable GRAPHRUN_ENGINE changes the default.
    `threads` is by default the number of CPUs that this process may use. With `exact`, the compiled
    engine rounds as the standard says after every node.
    """
    inputs = None if inputs is None else as_names("inputs", inputs)
    outputs = None if outputs is None else as_names("outputs", outputs)
    weights = None if weights is None else as_path("weights", weights)
    request = Request.of(shapes, outputs, weights, inputs=inputs, dtypes=dtypes)
    return load_requested(source, request, limits, engine=engine, threads=threads, exact=exact)


def load_requested(
    source: Source, request: Request, limits: Limits | None = None, **settings: Any
) -> Model:
    """Load as `load` does, from a request that may also hold a sample of the inputs."""
    origin = as_path("source", source) if isinstance(source, str | os.PathLike) else ""
    limits = _checked_limits(limits)
    with fork_guard(), located(origin), limits.enforced(), collector_paused():
        program = cache.read(source, request)
    return Model(program, limits=limits, origin=origin, **settings)


class Model:
    """A graph that is ready to run. Make one with `graphrun.load`."""

    def __init__(
        self,
        program: Program,
        *,
        engine: str | None = None,
        threads: int | None = None,
        exact: bool = False,
        limits: Limits | None = None,
        origin: str = "",
    ) -> None:
        if not isinstance(engine, str | None):
            raise bad_argument("engine", engine, " or ".join(map(repr, ENGINES)))
        self.engine = engine or os.environ.get("GRAPHRUN_ENGINE") or ENGINES[0]
        require(self.engine in ENGINES, f"the engine {self.engine!r} is not {listing(ENGINES)}.")
        self.threads = None if threads is None else as_integer("threads", threads, 1, MOST_THREADS)
        self.exact = as_flag("exact", exact)
        with fork_guard():
            self._loaded = ModelContents(program, origin, _checked_limits(limits))
        self._graph = self._loaded.graph
        self._engine = Engines(self._loaded, self.engine == "compiled", self.threads, self.exact)

    @property
    def limits(self) -> Limits:
        return self._loaded.limits

    @cached_property
    def inputs(self) -> Mapping[str, Type | None]:
        """The inputs that must be given, with their declared types."""
        return {name: self._graph.types.get(name) for name in self._graph.required_inputs}

    @cached_property
    def outputs(self) -> Mapping[str, Type | None]:
        """The outputs, with their declared types or, where there are none, inferred ones."""
        types = self._graph.types
        if not all(name in types for name in self._graph.outputs):
            types = {**self._loaded.inferred_output_types(), **types}
        return {name: types.get(name) for name in self._graph.outputs}

    def run(
        self, inputs: Mapping[str, Any] | None = None, outputs: Sequence[str] | None = None
    ) -> dict[str, Value]:
        """Run the model, and return its outputs by name. `outputs` can name any of its values."""
        names = self._graph.outputs if outputs is None else as_names("outputs", outputs)
        results = self._engine.attempts.get(names, no_attempt)(inputs)
        if type(results) is not list:
            results = self._finish(inputs, names, results)
        return dict(zip(names, results))  # noqa: B905  The keyword would cost a tenth of a small run.

    def _finish(
        self, inputs: Any, names: tuple[str, ...], rest: Callable[[], list[Value]] | None
    ) -> list[Value]:
        """Do the `rest` of a run that an attempt has begun, or else all of it, under the limits."""
        try:
            return call_within(self._loaded.limits, rest or partial(self._run, inputs, names))
        except GraphrunError:
            # Entered only on failure, as it costs a microsecond.
            with located(self._loaded.origin):
                raise

    def _run(self, inputs: Mapping[str, Any] | None, names: tuple[str, ...]) -> list[Value]:
        feeds = checked_feeds(self._graph, {} if inputs is None else inputs, strided=True)
        return self._engine(names, feeds).run(feeds)

    def steps(
        self, inputs: Mapping[str, Any] | None = None, outputs: Sequence[str] | None = None
    ) -> Stepper:
        """Start a run that goes a node at a time, on the numpy engine. See docs/python.md."""
        from graphrun.interpreter.stepping import Stepper

        names = self._output_names(outputs)
        with self._loaded.in_use():
            feeds = checked_feeds(self._graph, {} if inputs is None else inputs)
            graph = specialized(self._graph, names, feeds)
            return Stepper(graph, feeds, self._loaded.in_use)

    def to_onnx(self, opset: int | None = None, *, optimize: bool = False) -> onnx.ModelProto:
        """Return the model in standard ops, at `opset` or its own. See docs/convert.md."""
        from graphrun.export import exported
        from graphrun.formats.onnx.writer import to_proto

        opset, optimize = _checked_export(opset, optimize)
        with self._loaded.in_use():
            source = self._loaded
            return to_proto(exported(source.exportable, opset, optimize, portable=source.portable))

    def save(
        self, path: str | os.PathLike[str], *, opset: int | None = None, optimize: bool = False
    ) -> None:
        """Write the model as .onnx or .onnxtxt, in standard ops, or as .json, with custom ops kept.

        `optimize` gives standard ops in any format. If saving fails, the file is left as it was.
        """
        save_model(self, path, opset, optimize)

    def __repr__(self) -> str:
        return self._display().text()

    def _repr_html_(self) -> str:
        return self._display().html()

    def _display(self) -> Display:
        from graphrun.model.display import Display

        return Display(self._loaded.origin, self.engine, self._graph, self.inputs, self.outputs)

    def __getstate__(self) -> tuple[PackedProgram, dict[str, Any]]:
        """Pickle the settings and the program with all its weights, but no engine."""
        settings = {"engine": self.engine, "threads": self.threads, "exact": self.exact}
        with self._loaded.in_use():
            packed = PackedProgram.of(self._loaded.program)
        return packed, {**settings, "limits": self.limits, "origin": self._loaded.origin}

    def __setstate__(self, state: tuple[PackedProgram, dict[str, Any]]) -> None:
        packed, settings = state
        Model.__init__(self, packed.unpacked(), **settings)

    def _output_names(self, outputs: Sequence[str] | None) -> tuple[str, ...]:
        if outputs is None:
            return self._graph.outputs
        return as_names("outputs", outputs)


def _checked_limits(limits: Limits | None) -> Limits:
    return Limits() if limits is None else as_instance("limits", limits, Limits, "a Limits")


def _checked_export(opset: int | None, optimize: bool) -> tuple[int | None, bool]:
    return None if opset is None else as_integer("opset", opset), as_flag("optimize", optimize)


def as_model(model: Model | Source, inputs: Mapping[str, Any] | None = None) -> Model:
    """Return a model as it is, or load a source. `inputs` give shapes to a format with none."""
    if isinstance(model, Model):
        return model
    return load_requested(model, Request(sample=lambda _: {} if inputs is None else inputs))


def loaded(model: Model) -> ModelContents:
    """Return a model's contents. It is no attribute of `Model`, since that would be public."""
    return model._loaded


def save_model(
    model: Model, path: str | os.PathLike[str], opset: int | None = None, optimize: bool = False
) -> tuple[Program, list[Path]]:
    """Do what `Model.save` does, and return the program and the files that were written."""
    from graphrun.export import at_opset, exported

    opset, optimize = _checked_export(opset, optimize)
    is_json = model_suffix(as_path("path", path)) == ".json"
    with model._loaded.in_use():
        if optimize or not is_json:
            source, portable = model._loaded.exportable, model._loaded.portable
            program = exported(source, opset, optimize, keep_form=True, portable=portable)
        else:
            program = at_opset(model._loaded.program, opset)
        return program, write_program(program, path)


def profile(
    model: Model, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None
) -> list[Timing]:
    """Run `model`, and time each of its steps."""
    with model._loaded.in_use():
        feeds = checked_feeds(model._graph, inputs, strided=True)
        return model._engine(model._output_names(outputs), feeds).profile(feeds)


def program_listing(
    model: Model, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None
) -> list[str]:
    """Return the lines of the fused graph, and of the program that ran on such inputs."""
    with model._loaded.in_use():
        return model._engine(model._output_names(outputs), inputs).listing()
