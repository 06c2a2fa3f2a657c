"""Runs the compiled model in this folder. It needs only NumPy, and Python 3.10 or newer.

model = load(threads=None)
outputs = model.run({"name": array})
"""

import ctypes
import operator
import os
from collections.abc import Callable, Container, Mapping
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from graphrun.kernels.python_api import OTHER_INPUTS, ExpectedInput, binding, native_function

__all__ = ["Error", "LibraryModel", "ValueInfo", "load"]

# `graphrun compile` fills this in.
_MODEL: dict[str, Any] = {}

_FOLDER = os.path.dirname(os.path.abspath(__file__))  # noqa: PTH100, PTH120
_BAD_ARGUMENT, _BAD_WEIGHTS, _BAD_INPUT = 1, 3, 4
_MOST_RELOADS = 100


class Error(Exception):
    """A model could not be loaded or run. `status` is the number that the C header gives it."""

    def __init__(self, message: str, status: int = _BAD_INPUT) -> None:
        super().__init__(message)
        self.status = status


class ValueInfo(NamedTuple):
    """The type of an input or an output. A size that varies is its name, or None."""

    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...] | None


def load(threads: int | None = None) -> "LibraryModel":
    """Open the model. By default, it uses a thread for each CPU."""
    return LibraryModel(threads)


class LibraryModel:
    """An open model. Several threads may run it at once."""

    def __init__(self, threads: int | None = None) -> None:
        if threads is not None and not 1 <= operator.index(threads) < 1 << 31:
            raise Error(f"threads must be positive or None, not {threads}.", _BAD_ARGUMENT)
        self._library = library = _shared_library()
        self._enter, self._output_names = library.enter, [name for name, *_ in _MODEL["outputs"]]
        self.inputs, self.outputs = (
            {name: ValueInfo(library.dtypes[code], shape) for name, code, shape in _MODEL[side]}
            for side in ("inputs", "outputs")
        )
        self._handle: _Handle | None = _Handle(library, int(threads or 0))
        self.cpu_level = library.text("cpu_level", self._handle.model)
        self._state: dict[str, Any] = {}
        self._idle = [self._new_workspace()]

    def run(self, inputs: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Run the model, and return its outputs by name. Inputs that are state may be left out."""
        idle, results = self._idle, []  # type: ignore[var-annotated]
        try:
            workspace = idle.pop()
        except IndexError:
            workspace = self._new_workspace()
        try:
            # The copy keeps the arrays alive, whatever other threads do to the dict.
            is_dict = type(inputs) is dict
            status = self._enter(workspace[0], inputs.copy(), results) if is_dict else OTHER_INPUTS  # type: ignore[union-attr]
            if status == OTHER_INPUTS:
                status = self._enter(
                    workspace[0], self._converted(inputs, _MODEL["caches"]), results
                )
            if status == OTHER_INPUTS:  # A cache needs converting too.
                status = self._enter(workspace[0], self._converted(inputs, ()), results)
        finally:
            idle.append(workspace)
            del idle, workspace  # Or a traceback would keep a closed model's memory.
        if status > 0:
            raise self._library.error(status)
        return dict(zip(self._output_names, results))  # noqa: B905  The keyword costs time.

    def close(self) -> None:
        """Give back the model's memory and threads, as soon as no run is under way."""
        self._handle, self._idle = None, []

    def __enter__(self) -> "LibraryModel":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _new_workspace(self) -> tuple[Any, ...]:
        """Return the table for one run at a time, and what must live as long as that does."""
        if (handle := self._handle) is None:
            raise Error("the model is closed.", _BAD_ARGUMENT)
        self._library.call("python_workspace", handle.model, addresses := (ctypes.c_size_t * 3)())
        registers, table, weights = addresses
        count = sum(2 + len(shape) for *_, shape in _MODEL["inputs"])
        numbers, expected = iter((ctypes.c_uint32 * count).from_address(table)), []
        for name, code, shape in _MODEL["inputs"]:
            dtype, address, room = self._library.dtypes[code], next(numbers), next(numbers)
            sizes, grows = [next(numbers) for _ in shape], _MODEL["caches"].get(name, -1)
            free = [None] * len(shape)
            expected.append(ExpectedInput(name, dtype, free, address, sizes, grows, room, True))
            if name in _MODEL["state"] and name not in self._state:
                offset, size, first_shape = _MODEL["state"][name]
                data = ctypes.string_at(weights + offset, size)
                self._state[name] = np.frombuffer(data, dtype).reshape(first_shape)
        return binding(registers, expected), expected, handle

    def _converted(self, inputs: Mapping[str, Any] | None, kept: Container[str]) -> dict[str, Any]:
        """Return each input as a dense array of its dtype and rank, except for those `kept`."""
        names = ", ".join(map(repr, self.inputs)) or "none"
        if not isinstance(inputs, Mapping | None):
            raise Error(f"the inputs must be a dict of arrays, with the keys {names}.")
        given = {**self._state, **(inputs or {})}
        if unknown := [name for name in given if name not in self.inputs]:
            raise Error(f"there is no input {unknown[0]!r}; the inputs are {names}.")
        if missing := [name for name in self.inputs if name not in given]:
            raise Error(f"these inputs are missing: {', '.join(map(repr, missing))}.")
        return {
            name: given[name] if name in kept else _as_array(name, given[name], info)
            for name, info in self.inputs.items()
        }


def _as_array(name: str, value: Any, info: ValueInfo) -> Any:
    """Convert an input. Floats may be rounded, but nothing else may change."""
    dtype, rank = info.dtype, len(info.shape or ())
    try:
        if np.any(getattr(value, "mask", False) if isinstance(value, np.ndarray) else False):
            raise ValueError("some of its values are masked")
        if (array := np.asarray(value)).dtype.kind in "OSUTcmM" and array.dtype != dtype:
            raise ValueError(f"it holds {array.dtype}")
        with np.errstate(all="ignore"):
            result = np.require(array, dtype, ["C", "A", "E"])
            if array.dtype != dtype:
                is_float = "float" in dtype.name
                kept = np.isfinite(result) == np.isfinite(array) if is_float else result == array
                if not kept.all():
                    raise ValueError(f"that cannot hold {array[~kept].flat[0]}")
                is_exact = name in _MODEL["unrounded"] and array.dtype.name == "float64"
                if is_exact and not np.array_equal(result, array, equal_nan=True):
                    raise ValueError(
                        "rounding this float64 could send a tree down another branch. Round it "
                        f"yourself, or compile with --dtype {name}=float64"
                    )
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"input {name!r}: it must be an array of {dtype}, but {error}.") from None
    if not rank and result.shape == (1,):
        return result.reshape(())
    if result.ndim != rank:
        raise Error(f"input {name!r}: it must have rank {rank}, but its shape is {result.shape}.")
    return result


class _SharedLibrary:
    """The library's functions. It stays loaded, since arrays need its code to be freed."""

    def __init__(self) -> None:
        routines, file = (ctypes.c_size_t * 3)(), _MODEL["library"]
        # Under a path that it knows, the system gives the library that was there before a compile.
        for count in range(_MOST_RELOADS):
            try:
                self._file = ctypes.CDLL(os.path.join(_FOLDER, *["."] * count, file))  # noqa: PTH118
            except OSError as error:
                message = f"cannot load {file}, which is for {_MODEL['platform']}: {error}"
                raise Error(message, _BAD_WEIGHTS) from None
            if self.function("python_library", ctypes.c_int64)(routines) == _MODEL["fingerprint"]:
                break
        else:
            raise Error(f"{file} is from another compile than this module.", _BAD_WEIGHTS)
        if not all(hasattr(np, name) for name in _MODEL["dtypes"].values()):
            import_module("ml_dtypes")  # It adds bfloat16 and the like to NumPy.
        self.dtypes = {code: np.dtype(name) for code, name in _MODEL["dtypes"].items()}
        self.enter = native_function(routines[0], routines[1], routines[2], self.dtypes)

    def function(self, name: str, result: Any) -> Callable[..., Any]:
        """Return the C function of that name, without the library's prefix."""
        function = self._file[f"{_MODEL['name']}_{name}"]
        function.restype = result
        return function

    def call(self, name: str, *arguments: Any) -> None:
        """Call a function that returns a status, and raise if that is an error."""
        if status := self.function(name, ctypes.c_int)(*arguments):
            raise self.error(status)

    def text(self, name: str, *arguments: Any) -> str:
        """Call a function that returns a string."""
        return self.function(name, ctypes.c_char_p)(*arguments).decode(errors="replace")

    def error(self, status: int) -> Error:
        """Return this thread's last error."""
        return Error(self.text("last_error"), status)


_shared_library = cache(_SharedLibrary)


class _Handle:
    """Closes the model once neither its `LibraryModel` nor any run refers to it."""

    def __init__(self, library: _SharedLibrary, threads: int) -> None:
        self.model, self._close = ctypes.c_void_p(), library.function("close", None)
        path = os.fsencode(os.path.join(_FOLDER, _MODEL["weights"]))  # noqa: PTH118
        library.call("open", path, threads, ctypes.byref(self.model))

    def __del__(self) -> None:
        self._close(self.model)
