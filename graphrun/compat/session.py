"""onnxruntime's `InferenceSession`, so that a program can change one import and go on."""

import itertools
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import copy_context
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np

from graphrun.arguments import as_names
from graphrun.compat import errors
from graphrun.compat.binding import IOBinding
from graphrun.compat.errors import wrong_type
from graphrun.compat.loading import configured_model
from graphrun.compat.metadata import ModelMetadata, NodeArg, merged_type, metadata_of, node_arg
from graphrun.compat.options import RunOptions, SessionOptions
from graphrun.compat.runtime import CPU, process_stream
from graphrun.compat.values import OrtValue, binding_error, plain_value
from graphrun.concurrency import cached_property, fork_guard
from graphrun.errors import GraphrunError, cause_of, require
from graphrun.formats import Source
from graphrun.ir import OptionalType, Type, Value
from graphrun.ir.dtypes import STRING
from graphrun.limits import stopped_when
from graphrun.model import Model, loaded
from graphrun.model.engines import no_attempt
from graphrun.passes.interface import without_listed_constants
from graphrun.seeds import SeedStream, SessionRun, session_run

_Providers: TypeAlias = Sequence[str | tuple[str, Any]] | None
_ROWS = list, tuple, np.ndarray
_ONLY_ARRAYS = frozenset([np.ndarray])


class InferenceSession:
    """Stands in for `onnxruntime.InferenceSession`. See docs/in-place-of-onnxruntime.md.

    `sess_options` may be graphrun's or onnxruntime's own. Other keywords have no effect.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: Any = None,
        providers: _Providers = None,
        provider_options: Any = None,
        **kwargs: Any,
    ) -> None:
        self.set_providers(providers)
        options = SessionOptions() if sess_options is None else sess_options
        with fork_guard():
            self._adopt(configured_model(path_or_bytes, options), options)
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None

    def _adopt(self, model: Model, options: Any) -> None:
        """Set all the attributes that follow from a model and its options."""
        self._model, self._graph = model, loaded(model).graph
        self._empty_optionals = dict.fromkeys(
            name for name, kind in model.inputs.items() if isinstance(kind, OptionalType)
        )
        self._text_inputs = [
            name
            for name, kind in self._graph.input_types.items()
            if getattr(getattr(kind, "element", kind), "dtype", None) == STRING
        ]
        stream = process_stream()
        self._run_numbers, self._seed_stream = itertools.count(), stream and SeedStream(stream.seed)
        # These are private in onnxruntime too, but its clients read them.
        self._model_path, self._model_bytes = loaded(model).origin or None, None
        self._sess_options, self._providers = options, [CPU]
        self._provider_options: dict[str, dict[str, str]] = {CPU: {}}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Value]:
        """Return the values that `output_names` lists or, if it lists none, all the outputs."""
        names = self._graph.outputs if output_names is None else self._names(output_names)
        number, outcome = next(self._run_numbers), None
        if run_options is None:
            outcome = self._model._engine.attempts.get(names, no_attempt)(input_feed)
            if type(outcome) is list:
                return outcome
        feeds = self._feeds(input_feed) if isinstance(input_feed, Mapping) else input_feed
        try:
            finish = partial(self._model._finish, feeds, names, outcome)
            return copy_context().run(self._run, finish, number, run_options)
        except GraphrunError as error:
            is_short = isinstance(feeds, Mapping) and not feeds.keys() >= self._model.inputs.keys()
            kinds = errors.MISSING_INPUT if is_short else errors.FAILED_RUN
            raise errors.catchable(error, kinds) from error.__cause__

    def _names(self, given: Sequence[str]) -> tuple[str, ...]:
        try:
            return as_names("output_names", given) or self._graph.outputs
        except GraphrunError as error:
            raise errors.catchable(error, errors.FAILED_RUN) from None

    def _run(
        self, finish: Callable[[], list[Value]], number: int, options: RunOptions | None
    ) -> list[Value]:
        """Finish a run. Call it in a copy of the context, since it leaves its seeds set."""
        session_run.set(SessionRun(number, process_stream(), self._seed_stream))
        if options is None:
            return finish()
        if not hasattr(options, "terminate"):
            raise wrong_type("run_options", options, "a RunOptions")
        require(not options.terminate, "no run starts while `terminate` is set.")
        has_defaults = len(self._graph.inputs) > len(self._graph.required_inputs)
        if has_defaults and type(options).__module__.startswith("onnxruntime."):
            with fork_guard():
                from graphrun.compat.foreign_options import refuse_adapters

                refuse_adapters(options)
        with stopped_when(lambda: options.terminate):
            return finish()

    def _feeds(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Unwrap OrtValues, turn objects into text, and fill in optionals that were left out."""
        if not _ONLY_ARRAYS.issuperset(map(type, given.values())):
            given = {name: plain_value(value) for name, value in given.items()}
        if self._text_inputs:
            given = {**given, **{n: _as_text(given[n]) for n in self._text_inputs if n in given}}
        return {**self._empty_optionals, **given} if self._empty_optionals else given

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Value], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Return at once. Another thread then calls `callback(outputs, user_data, error)`."""
        if not isinstance(input_feed, Mapping):
            raise wrong_type("input_feed", input_feed, "a dict by name")
        if not callable(callback):
            raise wrong_type("callback", callback, "a function")

        def run_and_call(feeds: Mapping[str, Any]) -> None:
            try:
                outputs, failure = self.run(output_names, feeds, run_options), ""
            except Exception as error:  # Someone waits for the callback, whatever went wrong.
                outputs, failure = [], cause_of(error)
            try:
                callback(outputs, user_data, failure)
            except Exception as error:  # Nobody would ask the future.
                sys.excepthook(type(error), error, error.__traceback__)

        _background_threads(os.getpid()).submit(run_and_call, dict(input_feed))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if not isinstance(iobinding, IOBinding):
            raise wrong_type("iobinding", iobinding, "what `io_binding()` returns")
        if not iobinding._buffers:
            raise binding_error("no output is bound. Call bind_output first.")
        try:
            values = self.run(tuple(iobinding._buffers), iobinding._inputs, run_options)
        except GraphrunError as error:
            raise errors.catchable(error, errors.BAD_BINDING) from error.__cause__
        iobinding._store(values)

    def get_inputs(self) -> list[NodeArg]:
        return [node_arg(name, kind) for name, kind in self._model.inputs.items()]

    def get_outputs(self) -> list[NodeArg]:
        return [node_arg(name, self._output_types[name]) for name in self._graph.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        graph = without_listed_constants(self._graph, loaded(self._model).program)
        inputs = graph.input_types.items()
        return [node_arg(name, kind) for name, kind in inputs if name in graph.constants]

    def get_modelmeta(self) -> ModelMetadata:
        return metadata_of(loaded(self._model).program)

    def get_session_options(self) -> Any:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def set_providers(self, providers: _Providers = None, provider_options: Any = None) -> None:
        """Like onnxruntime, warn of a provider that is not available, and go on without it."""
        for name in _provider_names(providers):
            # onnxruntime's CPU build lists Azure's as available, so programs pass it on.
            if name not in (CPU, "AzureExecutionProvider"):
                warnings.warn(f"{name!r} is not available: graphrun runs on the CPU.", stacklevel=2)

    def enable_fallback(self) -> None:
        """Do nothing, as there is only one provider."""

    def disable_fallback(self) -> None:
        """Do nothing, as there is only one provider."""

    def end_profiling(self) -> str:
        """Return an empty file name, as no profile is written."""
        if self._sess_options.enable_profiling:
            warnings.warn("a session writes no profile. Use `graphrun run --trace`.", stacklevel=2)
        return ""

    @cached_property
    def _output_types(self) -> dict[str, Type | None]:
        declared, found = self._graph.types, loaded(self._model).inferred_output_types()
        return {n: merged_type(declared.get(n), found.get(n)) for n in self._graph.outputs}

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the model, the options and a subclass's own attributes."""
        state = {name: value for name, value in vars(self).items() if name not in _DERIVED}
        state["_options"] = state.pop("_sess_options")
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        kept = {name: value for name, value in state.items() if name not in _DERIVED}
        self._adopt(kept.pop("_model"), kept.pop("_options"))
        vars(self).update(kept)


# What a pickle leaves out. The first was an attribute in 0.1.
_DERIVED = frozenset({
    "_loaded", "_graph", "_empty_optionals", "_output_types", "_model_bytes", "_text_inputs",
    "_run_numbers", "_seed_stream",
})  # fmt: skip


def _as_text(value: Any) -> Any:
    """Turn each object in an array or a list into its `str`, as onnxruntime does. Bytes stay."""
    if isinstance(value, list | tuple):
        return [_as_text(x) if isinstance(x, _ROWS) else _text_of(x) for x in value]
    is_objects = isinstance(value, np.ndarray) and value.dtype == object
    if not is_objects or {str}.issuperset(map(type, value.ravel())):
        return value
    return np.array([_text_of(item) for item in value.ravel()], object).reshape(value.shape)


def _text_of(item: object) -> str | bytes:
    return item if isinstance(item, str | bytes) else str(item)


def _provider_names(providers: _Providers) -> list[str]:
    """Return the names from a list of providers, in which each may come with its options."""
    given = [providers] if isinstance(providers, str) else () if providers is None else providers
    if isinstance(given, Iterable) and not isinstance(given, np.ndarray):
        names = [each[0] if isinstance(each, tuple | list) and each else each for each in given]
        if all(isinstance(name, str) for name in names):
            return names
    raise wrong_type("providers", providers, "a list of names, or of (name, options)")


@cache
def _background_threads(process: int) -> Any:
    """Return `run_async`'s pool. Each process has its own, as a fork loses threads."""
    with fork_guard():
        from concurrent.futures import ThreadPoolExecutor  # Slow to import.

    return ThreadPoolExecutor(max(2, os.cpu_count() or 1), "graphrun-async")
