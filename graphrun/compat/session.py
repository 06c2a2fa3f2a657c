"""onnxruntime's `InferenceSession`, so that a program can change one import and go on."""

import os
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from graphrun.compat import errors
from graphrun.compat.binding import IOBinding
from graphrun.compat.loading import configured_model
from graphrun.compat.metadata import ModelMetadata, NodeArg, merged_type, metadata_of, node_arg
from graphrun.compat.options import RunOptions, SessionOptions
from graphrun.compat.runtime import CPU
from graphrun.compat.values import OrtValue, binding_error, plain_value
from graphrun.concurrency import cached_property
from graphrun.errors import GraphrunError, cause_of, require
from graphrun.formats import Source
from graphrun.ir import OptionalType, Type, Value
from graphrun.limits import stopped_when
from graphrun.model import Model, loaded
from graphrun.passes.interface import without_listed_constants

_Providers: TypeAlias = Sequence[str | tuple[str, Any]] | None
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
        self._adopt(configured_model(path_or_bytes, options), options)
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None

    def _adopt(self, model: Model, options: Any) -> None:
        self._model, self._graph = model, loaded(model).graph
        self._empty_optionals = dict.fromkeys(
            name for name, kind in model.inputs.items() if isinstance(kind, OptionalType)
        )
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
        """The values that `output_names` lists or, if it lists none, all the outputs."""
        names = output_names or self._graph.outputs
        feeds = self._feeds(input_feed) if isinstance(input_feed, Mapping) else input_feed
        try:
            if run_options is None:
                values = self._model.run(feeds, names)
            else:
                require(not run_options.terminate, "no run starts while `terminate` is set.")
                with stopped_when(lambda: run_options.terminate):
                    values = self._model.run(feeds, names)
        except GraphrunError as error:
            is_short = isinstance(feeds, Mapping) and not feeds.keys() >= self._model.inputs.keys()
            kinds = errors.MISSING_INPUT if is_short else errors.FAILED_RUN
            raise errors.catchable(error, kinds) from error.__cause__
        return [values[name] for name in ([names] if isinstance(names, str) else names)]

    def _feeds(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        if not _ONLY_ARRAYS.issuperset(map(type, given.values())):
            given = {name: plain_value(value) for name, value in given.items()}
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
        """Returns at once. Another thread then calls `callback(outputs, user_data, error)`."""

        def run_and_call(feeds: Mapping[str, Any]) -> None:
            try:
                outputs, failure = self.run(output_names, feeds, run_options), ""
            except Exception as error:  # Someone waits for the callback, whatever went wrong.
                outputs, failure = [], cause_of(error)
            try:
                callback(outputs, user_data, failure)
            except Exception:  # Nobody would ask the future.
                traceback.print_exc()

        _background_threads(os.getpid()).submit(run_and_call, dict(input_feed))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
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
        for provider in [providers] if isinstance(providers, str) else providers or ():
            name = provider if isinstance(provider, str) else provider[0]
            # onnxruntime's CPU build lists Azure's as available, so programs pass it on.
            if name not in (CPU, "AzureExecutionProvider"):
                warnings.warn(f"{name!r} is not available: graphrun runs on the CPU.", stacklevel=2)

    def enable_fallback(self) -> None:
        """There is no other provider to fall back from."""

    def disable_fallback(self) -> None:
        """There is no other provider to fall back from."""

    def end_profiling(self) -> str:
        """The name of the profile's file, which is empty, as none is written."""
        if self._sess_options.enable_profiling:
            warnings.warn("a session writes no profile. Use `graphrun run --trace`.", stacklevel=2)
        return ""

    @cached_property
    def _output_types(self) -> dict[str, Type | None]:
        from graphrun.inference import inferred

        with loaded(self._model).in_use():
            found = inferred(self._graph).types
        declared = self._graph.types
        return {n: merged_type(declared.get(n), found.get(n)) for n in self._graph.outputs}

    def __getstate__(self) -> dict[str, Any]:
        """What follows from the model is left out. A subclass's own attributes go along."""
        state = {name: value for name, value in vars(self).items() if name not in _DERIVED}
        state["_options"] = state.pop("_sess_options")
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        kept = {name: value for name, value in state.items() if name not in _DERIVED}
        self._adopt(kept.pop("_model"), kept.pop("_options"))
        vars(self).update(kept)


_DERIVED = frozenset(["_loaded", "_graph", "_empty_optionals", "_output_types", "_model_bytes"])


@cache
def _background_threads(process: int) -> ThreadPoolExecutor:
    """One pool for each process, as threads do not survive a fork."""
    return ThreadPoolExecutor(max(2, os.cpu_count() or 1), "graphrun-async")
