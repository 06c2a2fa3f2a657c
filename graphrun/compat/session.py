"""onnxruntime's Python interface, so that a program can change one import and go on."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any

from graphrun.formats import Source
from graphrun.ir import Dim, MapType, OptionalType, SequenceType, TensorType, Type, Value
from graphrun.ir.dtypes import schema_name
from graphrun.model import load, loaded
from graphrun.passes.interface import without_listed_constants

_CPU = "CPUExecutionProvider"


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass(kw_only=True)
class SessionOptions:
    """Only the first two have an effect. The rest are here for programs that set or read them."""

    intra_op_num_threads: int = 0
    optimized_model_filepath: str = ""
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[Dim]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """Stands in for `onnxruntime.InferenceSession`. See docs/python.md.

    `sess_options` may be graphrun's or onnxruntime's own. Other keywords have no effect.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, Any]] | None = None,
        provider_options: Any = None,
        **kwargs: Any,
    ) -> None:
        self.set_providers(providers)
        self._options = SessionOptions() if sess_options is None else sess_options
        threads = self._options.intra_op_num_threads
        self._model = load(path_or_bytes, threads=threads if threads > 0 else None)
        self._loaded = loaded(self._model)
        self._graph = self._loaded.graph
        self._empty_optionals = dict.fromkeys(
            name for name, kind in self._model.inputs.items() if isinstance(kind, OptionalType)
        )
        if self._options.optimized_model_filepath:
            self._model.save(self._options.optimized_model_filepath, optimize=True)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Value]:
        """The values that `output_names` lists or, if it lists none, all the outputs."""
        if self._empty_optionals:
            input_feed = {**self._empty_optionals, **input_feed}
        names = output_names or self._graph.outputs
        values = self._model.run(input_feed, names)
        return [values[name] for name in ([names] if isinstance(names, str) else names)]

    def get_inputs(self) -> list[NodeArg]:
        return [_node_arg(name, kind) for name, kind in self._model.inputs.items()]

    def get_outputs(self) -> list[NodeArg]:
        return [_node_arg(name, self._output_types[name]) for name in self._graph.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        graph = without_listed_constants(self._graph, self._loaded.program)
        inputs = graph.input_types.items()
        return [_node_arg(name, kind) for name, kind in inputs if name in graph.constants]

    def get_modelmeta(self) -> ModelMetadata:
        program = self._loaded.program
        return ModelMetadata(
            producer_name=program.producer_name,
            graph_name=program.graph.name,
            graph_description=program.graph.notes.doc,
            domain=program.domain,
            description=program.notes.doc,
            version=program.model_version,
            custom_metadata_map=dict(program.notes.metadata),
        )

    def get_session_options(self) -> Any:
        return self._options

    def get_providers(self) -> list[str]:
        return [_CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {_CPU: {}}

    def set_providers(
        self, providers: Sequence[str | tuple[str, Any]] | None = None, provider_options: Any = None
    ) -> None:
        """Like onnxruntime, warn of a provider that is not available, and go on without it."""
        for provider in [providers] if isinstance(providers, str) else providers or ():
            name = provider if isinstance(provider, str) else provider[0]
            # onnxruntime's CPU build lists Azure's as available, so programs pass it on.
            if name not in (_CPU, "AzureExecutionProvider"):
                warnings.warn(f"{name!r} is not available: graphrun runs on the CPU.", stacklevel=2)

    @cached_property
    def _output_types(self) -> dict[str, Type | None]:
        from graphrun.passes.infer import inferred

        with self._loaded.in_use():
            found = inferred(self._graph).types
        declared = self._graph.types
        return {name: _merged(declared.get(name), found.get(name)) for name in self._graph.outputs}


def get_available_providers() -> list[str]:
    return [_CPU]


def get_device() -> str:
    return "CPU"


def disable_telemetry_events() -> None:
    """graphrun sends none."""


def set_default_logger_severity(severity: int) -> None:
    """graphrun keeps no log."""


def _merged(declared: Type | None, found: Type | None) -> Type | None:
    """What inference has found, but with the file's own names for the sizes that vary."""
    match declared, found:
        case TensorType(shape=tuple(named)), TensorType(shape=tuple(sizes)):
            if len(named) != len(sizes):
                return declared
            pairs = zip(named, sizes, strict=True)
            shape = tuple(size if isinstance(size, int) else name or size for name, size in pairs)
            return replace(declared, shape=shape)
    return found or declared


def _node_arg(name: str, kind: Type | None) -> NodeArg:
    inner = kind.element if isinstance(kind, OptionalType) else kind
    shape = inner.shape if isinstance(inner, TensorType) else None
    return NodeArg(name, _type_string(kind), list(shape or ()))


def _type_string(kind: Type | None) -> str:
    match kind:
        case SequenceType(element):
            return f"seq({_type_string(element)})"
        case OptionalType(element):
            return f"optional({_type_string(element)})"
        case MapType(key, value):
            return f"map({schema_name(key)},{_type_string(value)})"
        case TensorType(dtype, sparse=sparse) if dtype is not None:
            return f"{'sparse_tensor' if sparse else 'tensor'}({schema_name(dtype)})"
    return "tensor(undefined)"
