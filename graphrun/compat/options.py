"""onnxruntime's options for a session and for a run."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

from graphrun.arguments import as_instance, as_integer
from graphrun.compat.errors import checking_arguments
from graphrun.compat.values import plain_value
from graphrun.errors import GraphrunError
from graphrun.ir import Tensor

NO_ADAPTERS = "graphrun cannot read onnxruntime's LoRA adapters. Give their weights as inputs."


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class _NoEntryError(GraphrunError, KeyError, RuntimeError):
    """A config entry was never added. onnxruntime raises a RuntimeError."""


class _Entries(dict[str, str]):
    def __missing__(self, key: str) -> str:
        raise _NoEntryError(f"there is no config entry {key!r}.")

    def add(self, key: str, value: str) -> None:
        with checking_arguments("a config entry"):
            self[_text("key", key)] = _text("value", value)


def _text(name: str, value: Any) -> str:
    return as_instance(name, value, str, "a string")


def _array(value: Any) -> Tensor:
    return as_instance("an initializer", plain_value(value), np.ndarray, "an OrtValue or an array")


@dataclass
class Overrides:
    """What a program has added to its options, to change the model that is loaded."""

    sizes_by_name: dict[str, int] = field(default_factory=dict)
    sizes_by_denotation: dict[str, int] = field(default_factory=dict)
    initializers: dict[str, Tensor] = field(default_factory=dict)
    # In place of external data: tensors by name, and the contents of files by location.
    external_tensors: dict[str, Tensor] = field(default_factory=dict)
    external_files: dict[str, memoryview] = field(default_factory=dict)


@dataclass(kw_only=True)
class SessionOptions:
    """onnxruntime's `SessionOptions`. Of the fields, only the first two have an effect."""

    intra_op_num_threads: int = 0
    optimized_model_filepath: str = ""
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: int = 0
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: _Entries = field(default_factory=_Entries, init=False, repr=False)
    _overrides: Overrides = field(default_factory=Overrides, init=False, repr=False, compare=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries.add(key, value)

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[_text("key", key)]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        with checking_arguments("a dimension override"):
            self._overrides.sizes_by_name[_text("name", name)] = as_integer("size", size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        with checking_arguments("a dimension override"):
            key = _text("denotation", denotation).lower()
            self._overrides.sizes_by_denotation[key] = as_integer("size", size)

    def add_initializer(self, name: str, value: Any) -> None:
        with checking_arguments("add_initializer"):
            self._overrides.initializers[_text("name", name)] = _array(value)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        with checking_arguments("add_external_initializers"):
            self._overrides.external_tensors.update(zip(names, map(_array, values), strict=True))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        with checking_arguments("add_external_initializers_from_files_in_memory"):
            for name, buffer, length in zip(names, buffers, lengths, strict=True):
                self._overrides.external_files[name] = memoryview(buffer).cast("B")[:length]

    def register_custom_ops_library(self, path: str) -> None:
        """Warn that it cannot be loaded. A model that needs its ops is refused later."""
        warnings.warn(
            f"graphrun cannot load onnxruntime's op library {path!r}. "
            "Add the ops that the model needs with graphrun.op.",
            stacklevel=2,
        )

    def has_providers(self) -> bool:
        return False

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Fill in the defaults of the fields that are newer than the pickle."""
        vars(self).update(vars(SessionOptions()) | state)
        self._entries = _Entries(self._entries)


class RunOptions:
    """onnxruntime's `RunOptions`. Only `terminate` has an effect: while it is set, runs fail."""

    def __init__(self) -> None:
        self.terminate = False
        self.only_execute_path_to_fetches = False
        self.logid = ""
        self.log_severity_level = -1
        self.log_verbosity_level = 0
        self._entries = _Entries()

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries.add(key, value)

    def get_run_config_entry(self, key: str) -> str:
        return self._entries[_text("key", key)]

    def add_active_adapter(self, adapter: Any) -> None:
        raise GraphrunError(NO_ADAPTERS)
