"""Serves a program's requests: allocating outputs, running nodes in NumPy, and returning."""

from __future__ import annotations

import ctypes
import math
import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from graphrun.compiler import memory
from graphrun.compiler.program.blocks import (
    AllocateOutputs,
    Argument,
    ComputeTables,
    Failure,
    Fallback,
    NewArray,
    ObjectRef,
    Return,
    Trap,
    View,
)
from graphrun.compiler.program.weights import Recipe, WeightStore
from graphrun.compiler.runtime import growing_cache
from graphrun.compiler.runtime.registers import Registers, ValueSlot
from graphrun.concurrency import fork_guard
from graphrun.errors import GraphrunError
from graphrun.ir import Node, Tensor, Value
from graphrun.ir.dtypes import DType
from graphrun.ir.ownership import owned, owners
from graphrun.kernels.opcodes import CAUSE_MARK, FLOAT_MARK, INTEGER_MARK, Register
from graphrun.kernels.workers import single_threaded_blas
from graphrun.limits import COUNTED_BYTES, check_deadline, hold, reserve

# Serves a request. Only `Return` gives anything: the outputs.
Handler = Callable[[], list[Value] | None]

_BLAS_THREADS_FROM = 4096


class RequestHandlers:
    """Makes the functions that serve requests, on one workspace's registers.

    `feeds` are the current run's inputs, and `has_workers` tells whether it has woken the pool.
    """

    def __init__(self, registers: Registers, weights: WeightStore) -> None:
        self._registers, self._weights = registers, weights
        self._words, self._objects = registers.words, registers.objects
        self._created: set[int] = set()
        self.feeds: Iterable[Value] = ()
        self.has_workers = False

    def handler(self, request: Any) -> Handler:
        """Return the function that serves `request`, each time that it is made."""
        match request:
            case AllocateOutputs(arrays):
                return partial(_call_each, [self._allocator(array) for array in arrays])
            case ComputeTables():
                return self._table_maker(request)
            case Fallback():
                return self._fallback(request)
            case Failure():
                return partial(self._fail, request)
            case Trap():
                return partial(self._trap, request)
            case Return(outputs):
                return partial(self._return, [self._output(output) for output in outputs])
        raise AssertionError(request)

    def _getter(self, argument: Argument, keep: bool = True) -> Callable[[], Value]:
        """Return a function that gives an argument's current value."""
        words, objects = self._words, self._objects
        match argument:
            case View(dtype, shape, strides, address):
                sizes, steps, start = map(self._registers.reader, (shape, strides, [address]))
                return lambda: memory.view_at(start(words)[0], dtype, sizes(words), steps(words))
            case ObjectRef(owner):
                number = self._registers.number(owner)
                return lambda: objects[words[number]]
            case Recipe():
                return partial(self._weights.kept if keep else self._weights.value, argument)
        return lambda: None

    def _allocator(self, new: NewArray) -> Callable[[], None]:
        """Return a function that allocates an output, or extends a growing cache."""
        registers, words, objects = self._registers, self._words, self._objects
        sizes, past = registers.reader(new.shape), self._getter(new.past)
        address, owner, capacity = map(registers.number, (new.address, new.owner, new.capacity))
        key, dtype, axis = registers.new_owner(), new.dtype, new.continues
        self._created.add(key)

        def make() -> None:
            tensor = new_array(sizes(words), dtype)
            if axis is not None and tensor.size:
                view = growing_cache.prefix_view(dtype, tensor.shape, axis, tensor.shape[axis])
                growing_cache.register(tensor, view)
            objects[key], words[owner], words[address] = tensor, key, memory.address_of(tensor)

        def extend() -> None:
            view = growing_cache.prefix_view(dtype, tuple(sizes(words)), axis, words[capacity])
            objects[key], words[address] = growing_cache.extended(past(), view)
            words[owner] = key

        return extend if axis is not None and new.past else make

    def _table_maker(self, request: ComputeTables) -> Handler:
        registers = self._registers

        @lru_cache(4)
        def cached_tables(*sizes: int) -> tuple[Tensor, ...]:
            with fork_guard():  # The function imports its op.
                return request.function(*request.arguments, *sizes)

        sizes, key = registers.reader(request.sizes), registers.new_owner()
        addresses = [registers.number(name) for name in request.addresses]

        def set_tables() -> None:
            self._objects[key] = tables = cached_tables(*sizes(self._words))
            for number, table in zip(addresses, tables, strict=True):
                self._words[number] = memory.address_of(table)

        return set_tables

    def _fallback(self, request: Fallback) -> Handler:
        """Return a handler that runs a node in NumPy, and puts its results in slots."""
        getters = [self._getter(argument) for argument in request.arguments.values()]
        slots = [ValueSlot(self._registers, name) for name in request.results]
        compute = self._numpy_function(request)

        def run() -> None:
            check_deadline()
            inputs = [get() for get in getters]
            # BLAS's threads spin long after their work, so it gets none where we use our own.
            if self.has_workers and any(getattr(x, "size", 0) > _BLAS_THREADS_FROM for x in inputs):
                with single_threaded_blas():
                    results = compute(inputs)
            else:
                results = compute(inputs)
            for slot, value in zip(slots, results, strict=True):
                slot.put(memory.detached(value), owner := self._words[slot.owner])
                # A small one can stay until its owner's address is used again.
                if getattr(value, "nbytes", COUNTED_BYTES) >= COUNTED_BYTES:
                    memory.mark_as_object(owner)

        return run

    def _numpy_function(self, request: Fallback) -> Callable[[Sequence[Value]], Sequence[Value]]:
        if function := request.function:
            places = [request.node.outputs.index(name) for name in request.results]

            def finish(inputs: Sequence[Value]) -> Sequence[Value]:
                with np.errstate(all="ignore"):
                    outputs = function(*inputs)
                return [outputs[at] for at in places]

            return finish
        step, passes = _numpy_step((request.node,), request), self._registers.reader(request.passes)
        return (
            (lambda inputs: step.in_iterations(passes(self._words), inputs))
            if request.passes
            else step
        )

    def _fail(self, failure: Failure) -> None:
        """Raise a failure's error, with the numbers that the registers hold."""
        words = self._words
        message = _filled(failure.message, [self._registers[each] for each in failure.numbers])
        if CAUSE_MARK in message:
            cause = ctypes.string_at(words[Register.CAUSE]).decode()
            message = message.replace(CAUSE_MARK, _filled(cause, words[Register.CAUSE_0 :]))
        raise GraphrunError(message)

    def _trap(self, request: Trap) -> None:
        """Run a step again in NumPy, over the results of the kernel that trapped."""
        self._words[Register.TRAPPED] = 0
        step = _numpy_step(request.nodes, request)
        results = step([self._getter(each, keep=False)() for each in request.arguments.values()])
        for view, result in zip(request.results.values(), results, strict=True):
            self._getter(view)()[...] = result

    def _output(self, argument: Argument) -> Callable[[], tuple[Value, bool]]:
        """Return a function that gives an output, and whether it is the caller's alone."""
        get, words, objects = self._getter(argument), self._words, self._objects
        if not isinstance(argument, View | ObjectRef):
            return lambda: (get(), False)
        owner, created = self._registers.number(argument.owner), self._created
        if isinstance(argument, ObjectRef):
            return lambda: (objects[words[owner]], words[owner] in created)

        def whole_or_copy() -> tuple[Value, bool]:
            view, whole = get(), objects.get(words[owner])
            if type(whole) is np.ndarray and _layout_of(whole) == _layout_of(view):
                return objects.pop(words[owner]), words[owner] in created
            copy = new_array(view.shape, view.dtype)
            copy[...] = view
            return copy, True

        return whole_or_copy

    def _return(self, outputs: Sequence[Callable[[], tuple[Value, bool]]]) -> list[Value]:
        """Return the outputs, copying any that share memory with an input or a weight."""
        results, taken = [], None
        for output in outputs:
            value, is_new = output()
            if not is_new:
                taken = owners(self.feeds) if taken is None else taken
                value = owned(value, taken)
            results.append(value)
        return results


def _filled(message: str, numbers: Iterable[int]) -> str:
    """Put numbers in place of a message's marks."""
    remaining = iter(numbers)

    def text(mark: re.Match[str]) -> str:
        word = next(remaining)
        return str(word) if mark[0] == INTEGER_MARK else f"{np.int64(word).view(np.float64):g}"

    return re.sub(f"[{INTEGER_MARK}{FLOAT_MARK}]", text, message)


def _numpy_step(nodes: tuple[Node, ...], request: Fallback | Trap) -> Any:
    with fork_guard():
        from graphrun.compiler.runtime.fallback import NumpyStep  # Most programs need no op.

        return NumpyStep(nodes, request.arguments, request.results, request.within)


def _call_each(functions: Sequence[Callable[[], None]]) -> None:
    for function in functions:
        function()


def _layout_of(tensor: Tensor) -> object:
    return (
        memory.address_of(tensor),
        tensor.dtype,
        tensor.shape,
        tensor.flags.c_contiguous or tensor.strides,
    )


def new_array(shape: Sequence[int], dtype: DType) -> Tensor:
    """Allocate an output, which counts against the memory limit if it is large."""
    size = math.prod(shape) * dtype.itemsize
    if size < COUNTED_BYTES:
        return np.empty(shape, dtype)
    reserve(shape, dtype.itemsize)
    if size < memory.HUGE_PAGE or dtype.hasobject:
        hold(tensor := np.empty(shape, dtype), size)
        return tensor
    # On new memory, the faults of small pages cost five times as much as the writing.
    room = memory.aligned_bytes(size, memory.HUGE_PAGE)
    hold(room.base, size)
    return room.view(dtype).reshape(shape)
