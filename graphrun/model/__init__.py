"""A loaded model: the graph, and the engine that runs it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import onnx

from graphrun.errors import GraphrunError, listing, located, require
from graphrun.formats import Source, model_suffix, write_program
from graphrun.formats.inputs.feeds import checked_feeds
from graphrun.importers import read_model
from graphrun.importers.request import Request
from graphrun.interpreter import Interpreter, Timing
from graphrun.interpreter.stepping import Stepper
from graphrun.ir import Dim, Graph, Program, Type, Value
from graphrun.ir.pickling import PackedProgram
from graphrun.limits import Limits, hold
from graphrun.model.contents import Loaded
from graphrun.model.display import Display
from graphrun.ops.plugins import InstalledOps
from graphrun.passes.interface import specialized

ENGINES = ("compiled", "numpy")
# Each choice of inputs and outputs has an engine of its own, with its own copy of the weights.
_MOST_ENGINES = 16


class _Engine(Protocol):
    def run(self, feeds: Mapping[str, Value]) -> list[Value]: ...

    def profile(self, feeds: Mapping[str, Value]) -> list[Timing]: ...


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
    with located(origin), limits.enforced():
        program = read_model(source, request, InstalledOps())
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
        self._engines: dict[tuple[tuple[str, ...], frozenset[str]], _Engine] = {}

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
            from graphrun.passes.infer import inferred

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
                feeds = checked_feeds(self._graph, {} if inputs is None else inputs)
                values = self._engine(names, feeds).run(feeds)
                taken = _owners(feeds.values())
                return {name: _owned(x, taken) for name, x in zip(names, values, strict=True)}
        except GraphrunError:
            # Entered only on failure, as it costs a microsecond.
            with located(self._loaded.origin):
                raise

    def steps(
        self, inputs: Mapping[str, Any] | None = None, outputs: Sequence[str] | None = None
    ) -> Stepper:
        """Like `run`, but a node at a time, on the numpy engine. See docs/python.md."""
        names = self._output_names(outputs)
        with self._loaded.in_use():
            feeds = checked_feeds(self._graph, inputs or {})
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

    def _engine(self, outputs: tuple[str, ...], feeds: Mapping[str, Value]) -> _Engine:
        key = outputs, frozenset(feeds)
        if (engine := self._engines.get(key)) is None:
            self._loaded.check_weights()
            engine = self._new_engine(specialized(self._graph, *key))
            self._engines = dict([*self._engines.items(), (key, engine)][-_MOST_ENGINES:])
        return engine

    def _new_engine(self, graph: Graph) -> _Engine:
        if self.engine == "numpy":
            return Interpreter(graph)
        from graphrun.compiler import compiled_engine  # Loads LLVM.

        return compiled_engine(graph, self.threads, self.exact)


def as_model(model: Model | Source, inputs: Mapping[str, Any] | None = None) -> Model:
    """`inputs` give their shapes to a format that stores none."""
    if isinstance(model, Model):
        return model
    return load_requested(model, Request(sample=lambda _: inputs or {}))


def loaded(model: Model) -> Loaded:
    """The way in for the rest of graphrun. As an attribute, it would be public for good."""
    return model._loaded


def profile(
    model: Model, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None
) -> list[Timing]:
    """Run `model`, and time each of its steps."""
    with model._loaded.in_use():
        feeds = checked_feeds(model._graph, inputs)
        return model._engine(model._output_names(outputs), feeds).profile(feeds)


def _owned(value: Value, taken: set[int]) -> Value:
    """`value` for the caller to keep and change: no view of a weight, an input or an output.

    `taken` holds the ids of the objects whose memory the caller already has.
    """
    if isinstance(value, np.ndarray):
        owner, flags = _owner(value), value.flags
        if owner in taken or not (flags.writeable and flags.c_contiguous):
            copy = value.copy()
            hold(copy, copy.nbytes)
            return copy
        taken.add(owner)
    elif isinstance(value, list):
        return [_owned(item, taken) for item in value]
    return value


def _owners(values: Iterable[Value]) -> set[int]:
    owners = set()
    for value in values:
        if isinstance(value, list):
            owners |= _owners(value)
        else:
            owners.add(_owner(value))
    return owners


def _owner(array: Any) -> int:
    while (base := getattr(array, "base", None)) is not None:
        array = base
    return id(array)
