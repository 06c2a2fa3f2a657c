"""onnxruntime's `IOBinding`: a run's inputs and outputs, in memory that the program owns."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np

from graphrun.arguments import as_integer
from graphrun.compat.errors import (
    BAD_ARGUMENT,
    BAD_BINDING,
    checking_arguments,
    raised_as,
    wrong_type,
)
from graphrun.compat.values import OrtValue, binding_error, check_device, element_dtype, plain_value
from graphrun.errors import GraphrunError
from graphrun.formats.inputs.feeds import check_input_name
from graphrun.ir import Graph, Tensor, Value, describe
from graphrun.ir.dtypes import STRING


class _Session(Protocol):
    @property
    def _graph(self) -> Graph: ...


class IOBinding:
    """Binds a session's inputs and outputs. Bound memory is used at `run_with_iobinding`."""

    def __init__(self, session: _Session) -> None:
        if not hasattr(session, "_graph"):
            raise wrong_type("session", session, "an InferenceSession of graphrun's")
        self._graph = session._graph
        self._inputs: dict[str, Any] = {}
        # For each output, the memory that it goes to, or None if each run gives it new memory.
        self._buffers: dict[str, Tensor | None] = {}
        self._results: dict[str, Value] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if _checked_name(name) not in self._graph.input_types:
            with raised_as(BAD_BINDING):
                check_input_name(self._graph, name)
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        check_device(device_type)
        self.bind_cpu_input(name, _array_at(buffer_ptr, element_type, shape))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        check_device(device_type)
        if buffer_ptr is None:
            self._bind_buffer(name, None)
        elif element_type is None or shape is None:
            with raised_as(BAD_ARGUMENT):
                raise GraphrunError("a `buffer_ptr` needs its `element_type` and `shape`.")
        else:
            self._bind_buffer(name, _array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        if type(ortvalue).__name__ != "OrtValue":
            raise wrong_type("ortvalue", ortvalue, "an OrtValue")
        ortvalue.data_ptr()  # This fixes where its memory is.
        self._bind_buffer(name, plain_value(ortvalue))

    def get_outputs(self) -> list[OrtValue]:
        """Return the outputs, in the order in which they were first bound."""
        return [OrtValue(value) for value in self._results.values()]

    def copy_outputs_to_cpu(self) -> list[Value]:
        return [copy.deepcopy(value) for value in self._results.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs = {}

    def clear_binding_outputs(self) -> None:
        self._buffers, self._results = {}, {}

    def synchronize_inputs(self) -> None:
        """Do nothing, as there is no device to wait for."""

    def synchronize_outputs(self) -> None:
        """Do nothing, as there is no device to wait for."""

    def _bind_buffer(self, name: str, buffer: Tensor | None) -> None:
        if buffer is not None and not buffer.flags.writeable:
            raise binding_error(f"the output {name!r} cannot be bound to a read-only array.")
        self._buffers[_checked_name(name)] = self._results[name] = buffer

    def _store(self, values: Sequence[Value]) -> None:
        """Copy a run's results to their buffers, or to none if any does not fit."""
        bound = list(zip(self._buffers.items(), values, strict=True))
        for (name, buffer), value in bound:
            if buffer is not None and not _fits(value, buffer):
                raise binding_error(
                    f"the output {name!r} is {describe(value)}, but is bound to {describe(buffer)}."
                )
        for (name, buffer), value in bound:
            if buffer is None:
                self._results[name] = value
            else:
                buffer[...] = value


def _checked_name(name: str) -> str:
    if not isinstance(name, str):
        raise wrong_type("name", name, "a string")
    return name


def _fits(value: Value, buffer: Tensor) -> bool:
    return isinstance(value, np.ndarray) and (value.shape, value.dtype) == (
        buffer.shape,
        buffer.dtype,
    )


def _array_at(address: int, element_type: Any, shape: Sequence[int]) -> Tensor:
    """Return an array that views the caller's memory."""
    with checking_arguments("a binding"):
        dtype, shape = element_dtype(element_type), tuple(map(operator.index, shape))
        address = as_integer("buffer_ptr", address, 0, (1 << 64) - 1)
    size = math.prod(shape) * dtype.itemsize
    if dtype == STRING or min(shape, default=0) < 0 or (size and not address):
        raise binding_error(f"{dtype}{list(shape)} cannot be bound to the address {address:#x}.")
    if not size:
        return np.empty(shape, dtype)
    interface = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, False)}
    return np.ndarray(shape, dtype, np.asarray(SimpleNamespace(__array_interface__=interface)))
