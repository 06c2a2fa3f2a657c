"""onnxruntime."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import onnxruntime as ort

VERSION = ort.__version__

_LEVELS = {
    "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}
_NUMPY_TYPES = {
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "float", "double", "bool", "string"),
}
_VERBOSE, _FATAL = 0, 4


def load(model: bytes | str, options: tuple[Any, ...], providers: Any) -> Callable[..., list[Any]]:
    """Make a session, and give the function that runs it."""
    level, disabled, switch, threads, verbose = options
    chosen = ort.SessionOptions()
    chosen.graph_optimization_level = _LEVELS[level]
    chosen.intra_op_num_threads = threads
    chosen.log_severity_level = _VERBOSE if verbose else _FATAL
    chosen.enable_cpu_mem_arena = False  # An arena would keep each session's peak memory.
    if switch:
        chosen.add_session_config_entry(switch, "1")
    names = [each if isinstance(each, str) else each[0] for each in providers]
    _require_among(names, ort.get_available_providers(), "this build has only")
    session = ort.InferenceSession(
        model,
        chosen,
        providers=list(providers) or ["CPUExecutionProvider"],
        disabled_optimizers=list(disabled),
        enable_fallback=False,
    )
    _require_among(
        names, session.get_providers(), "its libraries or its device are missing, leaving"
    )
    return partial(run, session)


def _require_among(wanted: list[str], found: list[str], why: str) -> None:
    """Refuse a provider that is missing. onnxruntime would only warn, and run on the CPU."""
    if missing := [name for name in wanted if name not in found]:
        raise ValueError(f"there is no {missing[0]!r}, as {why} {', '.join(map(repr, found))}")


def run(session: Any, feeds: dict[str, Any]) -> list[Any]:
    """Run a session. A type that NumPy lacks travels as ONNX's type code, shape and bytes."""
    feeds = {name: from_raw(*x) if isinstance(x, tuple) else x for name, x in feeds.items()}
    if not any(lacks_numpy_type(output.type) for output in session.get_outputs()):
        return session.run(None, feeds)
    wrapped = {
        name: x if isinstance(x, ort.OrtValue) else ort.OrtValue.ortvalue_from_numpy(x.copy())
        for name, x in feeds.items()
    }
    return [to_raw(value) for value in session.run_with_ort_values(None, wrapped)]


def lacks_numpy_type(kind: str) -> bool:
    return kind.startswith("tensor(") and kind[len("tensor(") : -1] not in _NUMPY_TYPES


def from_raw(code: int, shape: list[int], data: bytes) -> Any:
    value = ort.OrtValue.ortvalue_from_shape_and_type(shape, code)
    if data:
        ctypes.memmove(value.data_ptr(), data, min(len(data), value.tensor_size_in_bytes()))
    return value


def to_raw(value: Any) -> Any:
    if not lacks_numpy_type(value.data_type()):
        return value.numpy()
    size = value.tensor_size_in_bytes()
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    return value.element_type(), value.shape(), data
