"""The process in which onnxruntime runs: it answers pickled requests until its input closes.

This file is run by its path and imports nothing from graphrun, so it starts quickly and works
whatever the caller's main program is. Only built-in types and NumPy arrays cross the pipe.
"""

import ctypes
import os
import pickle
import sys
from functools import lru_cache
from typing import Any

import onnxruntime as ort

_NUMPY_TYPES = {
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "float", "double", "bool", "string"),
}
_SHARED_UP_TO = 1 << 16
_VERBOSE, _FATAL = 0, 4


def new_session(
    model: bytes | str,
    level: str,
    disabled: tuple[str, ...],
    switch: str,
    threads: int,
    verbose: bool,
) -> Any:
    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    options.intra_op_num_threads = threads
    options.log_severity_level = _VERBOSE if verbose else _FATAL
    options.enable_cpu_mem_arena = False  # An arena would keep each session's peak memory.
    if switch:
        options.add_session_config_entry(switch, "1")
    return ort.InferenceSession(
        model,
        options,
        providers=["CPUExecutionProvider"],
        disabled_optimizers=list(disabled),
        enable_fallback=False,
    )


shared_session = lru_cache(maxsize=256)(new_session)


def run(session: Any, feeds: dict[str, Any]) -> list[Any]:
    """A tensor of a type that NumPy lacks travels as a tuple: ONNX's type, shape and bytes."""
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


def answer(settings: tuple[Any, ...], runs: list[dict[str, Any]]) -> Any:
    """For each of `runs`, its outputs or its error's text. If loading fails, that error's text."""
    model = settings[0]
    is_small = isinstance(model, bytes) and len(model) <= _SHARED_UP_TO and bool(runs)
    try:
        session = (shared_session if is_small else new_session)(*settings)
    except Exception as error:
        return str(error)
    results: list[Any] = []
    for feeds in runs:
        try:
            results.append(run(session, feeds))
        except Exception as error:
            results.append(str(error))
    return results


def serve() -> None:
    # Whatever onnxruntime prints must not end up among the answers.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    request, reply = None, ort.__version__
    while True:
        pickle.dump(reply, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()
        # Not before: in onnxruntime 1.24, an input given back as an output is an unowned view.
        del request, reply
        try:
            request = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        reply = answer(*request)


if __name__ == "__main__":
    serve()
