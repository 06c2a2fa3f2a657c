"""A loaded model: the graph, and the engine that runs it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from graphrun.concurrency import cached_property
from graphrun.errors import GraphrunError, listing, located, require
from graphrun.formats import Source, model_suffix, write_program
from graphrun.formats.inputs.feeds import checked_feeds
from graphrun.importers.request import Request
from graphrun.ir import Dim, Program, Type, Value
from graphrun.ir.pickling import PackedProgram
from graphrun.ir.timing import Timing
from graphrun.limits import Limits, collector_paused
from graphrun.model import cache
from graphrun.model.contents import Loaded
from graphrun.model.engines import Engines
from graphrun.passes.interface import specialized

if TYPE_CHECKING:
    import onnx

    from graphrun.interpreter.stepping import Stepper
    from graphrun.model.display import Display

ENGINES = ("compiled", "numpy")


def load(
    source: Source,
    *,
    shapes: Mapping[str, Sequence[Dim]] | None = None,
    outputs: Sequence[str] | None = None,
    weights: str | os.PathLike[str] | None = None,
    engine: str | None = None,
    threads: int | None = None,
    exact: bool = False,
    limits: Limits | None = None,
) -> Model:
    """Load a model from a path, bytes, a ModelProto, or a JSON graph as a dict.

    The content tells the format; see docs/formats.md. `shapes` declares or fixes the shapes of
    inputs, where a name leaves a size free. `outputs` become the model's outputs, and what they do
    not need is dropped. `weights` is the separate weights file of a BigDL model.

    `engine` is "compiled" or "numpy"; the variable GRAPHRUN_ENGINE changes the default.
    `threads` is by default the number of CPUs that this process may use. With `exact`, the compiled
    engine rounds as the standard says after every node.
    """
    request = Request.of(shapes, outputs, weights)
    return load_requested(source, request, limits, engine=engine, threads=threads, exact=exact)


def load_requested(
    source: Source, request: Request, limits: Limits | None = None, **settings: Any
) -> Model:
    """`load` for the rest of graphrun, whose request may hold a sample of the inputs."""
    origin = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
    limits = limits or Limits()
    with located(origin), limits.enforced(), collector_paused():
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
        self.engine = engine or os.environ.get("GRAPHRUN_ENGINE") or ENGINES[0]
        require(self.engine in ENGINES, f"the engine {self.engine!r} is not {listing(ENGINES)}.")
        require(threads is None or threads > 0, f"threads must be at least 1, not {threads}.")
        self.threads, self.exact = threads, exact
        self._loaded = Loaded(program, origin, limits or Limits())
        self._graph = self._loaded.graph
        self._engine = Engines(self._loaded, self.engine == "compiled", threads, exact)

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
            from graphrun.inference import inferred

            with self._loaded.in_use():
                types = {**inferred(self._graph).types, **types}
        return {name: types.get(name) for name in self._graph.outputs}

    def run(
        self, inputs: Mapping[str, Any] | None = None, outputs: Sequence[str] | None = None
    ) -> dict[str, Value]:
        """The graph's outputs by name or, given `outputs`, those values from anywhere in it."""
        names = self._output_names(outputs)
        try:
            with self._loaded.limits.enforced():
                feeds = checked_feeds(self._graph, {} if inputs is None else inputs, strided=True)
                return dict(zip(names, self._engine(names, feeds).run(feeds), strict=True))
        except GraphrunError:
            # Entered only on failure, as it costs a microsecond.
            with located(self._loaded.origin):
                raise

    def steps(
        self, inputs: Mapping[str, Any] | None = None, outputs: Sequence[str] | None = None
    ) -> Stepper:
        """Like `run`, but a node at a time, on the numpy engine. See docs/python.md."""
        from graphrun.interpreter.stepping import Stepper

        names = self._output_names(outputs)
        with self._loaded.in_use():
            feeds = checked_feeds(self._graph, {} if inputs is None else inputs)
            graph = specialized(self._graph, names, feeds)
            return Stepper(graph, feeds, self._loaded.in_use)

    def to_onnx(self, opset: int | None = None, *, optimize: bool = False) -> onnx.ModelProto:
        """The model in standard ops only, at `opset`, by default its own. See docs/convert.md."""
        from graphrun.export import exported
        from graphrun.formats.onnx.writer import to_proto

        with self._loaded.in_use():
            source = self._loaded
            return to_proto(exported(source.exportable, opset, optimize, portable=source.portable))

    def save(
        self, path: str | os.PathLike[str], *, opset: int | None = None, optimize: bool = False
    ) -> None:
        """Write the model as .onnx or .onnxtxt, in standard ops, or as .json, with custom ops kept.

        `optimize` gives standard ops in any format. If saving fails, the file is left as it was.
        """
        from graphrun.export import at_opset, exported

        is_json = model_suffix(path) == ".json"
        with self._loaded.in_use():
            if optimize or not is_json:
                source, portable = self._loaded.exportable, self._loaded.portable
                program = exported(source, opset, optimize, keep_form=True, portable=portable)
            else:
                program = at_opset(self._loaded.program, opset)
            write_program(program, path)

    def __repr__(self) -> str:
        return self._display().text()

    def _repr_html_(self) -> str:
        return self._display().html()

    def _display(self) -> Display:
        from graphrun.model.display import Display

        return Display(self._loaded.origin, self.engine, self._graph, self.inputs, self.outputs)

    def __getstate__(self) -> tuple[PackedProgram, dict[str, Any]]:
        """The weights go along, wherever they lie. Engines are made anew."""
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
        return (outputs,) if isinstance(outputs, str) else tuple(outputs)


def as_model(model: Model | Source, inputs: Mapping[str, Any] | None = None) -> Model:
    """`inputs` give their shapes to a format that stores none."""
    if isinstance(model, Model):
        return model
    return load_requested(model, Request(sample=lambda _: {} if inputs is None else inputs))


def loaded(model: Model) -> Loaded:
    """The way in for the rest of graphrun. As an attribute, it would be public for good."""
    return model._loaded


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
    """The lines of the fused graph, and of the program that has run on such inputs."""
    with model._loaded.in_use():
        return list(model._engine(model._output_names(outputs), inputs).listing())
