"""A runtime in a child process, where its crash or hang is an answer like any other."""

from __future__ import annotations

import marshal
import math
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple
from importlib.util import find_spec
from typing import IO, Any, TypeAlias

import numpy as np
from onnx import TensorProto, numpy_helper

from graphrun.errors import GraphrunError, require
from graphrun.formats.onnx.writer import raw_data
from graphrun.ir import Value
from graphrun.ir.dtypes import code_of_dtype
from graphrun.limits import check_deadline, current_limits
from graphrun.validation.references import Failure, workers
from graphrun.validation.references.runtimes import OPTIMIZED, UNOPTIMIZED, Runtime, Setting

# The child's whole program. It reads the rest as bytecode, so no source file need exist.
_BOOTSTRAP = "import marshal, pickle, sys; exec(marshal.loads(pickle.load(sys.stdin.buffer)))"
# By default, glibc returns each large tensor's pages to the system, and faults them in again.
_MALLOC_SETTINGS = {"mmap_max": 0, "trim_threshold": 512 << 20, "hugetlb": 1}
_CHILD_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "GLIBC_TUNABLES": ":".join(f"glibc.malloc.{k}={v}" for k, v in _MALLOC_SETTINGS.items()),
}
_PIPE_BYTES = 1 << 20
_SECONDS_TO_START = 120
# A runtime is taken to hang after this many seconds.
PATIENCE = 120

Outcome: TypeAlias = list[Value] | Failure
Meanwhile: TypeAlias = Callable[[], object] | None


class MissingRuntimeError(GraphrunError):
    """The runtime is not installed, or cannot be imported."""


class RuntimeProcess:
    """A context manager for the child process. One that has died is replaced when needed."""

    def __init__(self, runtime: Runtime, patience: float) -> None:
        self.runtime, self.patience = runtime, patience
        self.version = ""
        self._child: subprocess.Popen[bytes] | None = None
        self._greeted = False
        self._deadline = math.inf
        self._expired = False
        self._closed = threading.Event()

    def __enter__(self) -> RuntimeProcess:
        self._log = tempfile.TemporaryFile("a+b")
        self._spawn()  # It imports the runtime while the caller prepares.
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._stop()
        self._log.close()

    def run(
        self, model: bytes | str, feeds: Mapping[str, Value], setting: Setting, threads: int = 0
    ) -> Outcome:
        """The outputs of a serialized model, or of the one at a path."""
        return self.run_each(model, [feeds], setting, threads)[0]

    def run_each(
        self,
        model: bytes | str,
        runs: Sequence[Mapping[str, Value]],
        setting: Setting,
        threads: int = 0,
        keep: bool = False,
        meanwhile: Meanwhile = None,
    ) -> list[Outcome]:
        """Several runs in one session. An array that they share is sent once.

        With `keep`, the session is kept for later samples, so a model's file must not change.
        `meanwhile` is called while the runtime works, and must not use this process.
        """
        requests = [{name: packed(value) for name, value in feeds.items()} for feeds in runs]
        reply = self._ask(
            model, (*astuple(setting), threads, False), requests, keep, meanwhile=meanwhile
        )
        if isinstance(reply, str):
            reply = Failure("fails to load", _cause(reply))
        if isinstance(reply, Failure):
            return [reply] * len(runs)
        return [
            Failure("fails to run", _cause(result))
            if isinstance(result, str)
            else [_unpacked(value) for value in result]
            for result in reply
        ]

    def loads(self, model: bytes | str) -> bool:
        """Whether the runtime loads the model."""
        return self.refusal(model) is None

    def refusal(self, model: bytes | str) -> Failure | None:
        """Why the model does not load, if it does not."""
        reply = self._ask(model, (*astuple(UNOPTIMIZED), 1, False), [])
        return Failure("fails to load", _cause(reply)) if isinstance(reply, str) else reply or None

    def loading_log(self, model: bytes) -> str:
        """All that the runtime logs while it optimizes `model`."""
        self._log.truncate(0)
        self._ask(model, (*astuple(OPTIMIZED), 1, True), [])
        return self._logged()

    def _ask(self, *request: object, meanwhile: Meanwhile = None) -> Any:
        child = self._ready_child()
        assert child.stdin and child.stdout
        patience = min(self.patience, current_limits().timeout or math.inf)
        self._deadline = time.monotonic() + patience
        try:
            pickle.dump(request, child.stdin, pickle.HIGHEST_PROTOCOL)
            child.stdin.flush()
            if meanwhile:
                self._deadline = math.inf  # The child cannot finish a long answer until it is read.
                meanwhile()
                self._deadline = time.monotonic() + patience
            return pickle.load(child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            hung, status = self._expired, self._stop(grace=5)
            check_deadline()
            if hung:
                return Failure("hangs", f"no answer after {patience:.3g} s", fatal=True)
            return Failure("crashes", _ending(status), fatal=True)
        finally:
            self._deadline = math.inf

    def _spawn(self) -> subprocess.Popen[bytes]:
        # The child must find the runtime that the caller would, wherever that came from.
        paths = os.pathsep.join(os.fspath(path) for path in sys.path if path)
        self._greeted = self._expired = False
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, **_CHILD_ENVIRONMENT, "PYTHONPATH": paths},
        )
        assert self._child.stdin and self._child.stdout
        _enlarge(self._child.stdin)
        _enlarge(self._child.stdout)
        with suppress(OSError):  # If it has died, its greeting will be missed.
            pickle.dump(_bytecode("serve"), self._child.stdin)
            pickle.dump((_bytecode(self.runtime.worker), self.runtime.providers), self._child.stdin)
            self._child.stdin.flush()
        return self._child

    def _ready_child(self) -> subprocess.Popen[bytes]:
        require(not self._closed.is_set(), f"{self.runtime.name}'s process was closed.")
        child = self._child or self._spawn()
        assert child.stdout
        if not self._greeted:
            self._deadline = time.monotonic() + _SECONDS_TO_START
            try:
                self.version = pickle.load(child.stdout)
            except (EOFError, pickle.UnpicklingError):
                ending = _ending(self._stop(grace=5))
                last_words = self._logged().strip().rpartition("\n")[2] or ending
                raise MissingRuntimeError(
                    f"{self.runtime.name} does not start: {last_words}. "
                    f"Try `pip install {self.runtime.package}`."
                ) from None
            self._greeted = True
        return child

    def _stop(self, grace: float = 0) -> int:
        child, self._child = self._child, None
        if child is None:
            return 0
        with suppress(subprocess.TimeoutExpired):
            child.wait(grace)
        child.kill()
        for pipe in filter(None, (child.stdin, child.stdout)):
            with suppress(OSError):
                pipe.close()
        return child.wait()

    def _watch(self) -> None:
        while not self._closed.wait(0.1):
            if time.monotonic() > self._deadline and (child := self._child):
                self._expired = True
                child.kill()

    def _logged(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")


def _enlarge(pipe: IO[bytes]) -> None:
    """Let a tensor cross in fewer pieces. Popen's `pipesize` fails if the user's quota is spent."""
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


def _bytecode(worker: str) -> bytes:
    spec: Any = find_spec(f"{workers.__name__}.{worker}")
    return marshal.dumps(spec.loader.get_code(spec.name))


def _ending(status: int) -> str:
    with suppress(ValueError):
        return f"its process was ended by {signal.Signals(-status).name}"
    return f"its process ended with status {status}"


def _cause(error: str) -> str:
    """A runtime's message without its status codes, paths and C++ signatures."""
    text = " ".join(error.split())
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", text)
    text = re.sub(r"^Load model from .*? failed: ?", "", text)
    text = re.sub(
        r"^(Exception during initialization|Non-zero status .*? Status Message): ", "", text
    )
    text = re.sub(
        r"\S+\.(cc|h|cpp):\d+ [^()]*\((?:[^()]|\([^()]*\))*\)( const)?( \[with .*?\])? ", "", text
    )
    text = re.sub(r"(Exception from|Check '.*?' failed at) \S+:\d+: ", "", text)
    return text[:400].rstrip(". ")


def is_foreign(value: Value) -> bool:
    """Whether it is a tensor of one of ml_dtypes' types, which onnxruntime takes only as bytes."""
    return isinstance(value, np.ndarray) and value.dtype.isbuiltin == 2


def packed(value: Value) -> Any:
    """Convert a value to built-in types and plain arrays, which can cross the pipe."""
    if isinstance(value, dict):
        return {key: np.asarray(item).item() for key, item in value.items()}
    if is_foreign(value):
        return code_of_dtype(value.dtype), list(value.shape), bytes(raw_data(value))
    return value


def _unpacked(value: Any) -> Value:
    if not isinstance(value, tuple):
        return value
    code, shape, data = value
    return numpy_helper.to_array(TensorProto(data_type=code, dims=shape, raw_data=data))
