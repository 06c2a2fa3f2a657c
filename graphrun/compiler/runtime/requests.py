"""Serves a program's requests: running nodes in NumPy, and wording errors."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from graphrun.compiler import memory
from graphrun.compiler.program.blocks import (
    Argument,
    Fallback,
    HoldConstant,
    ObjectRef,
    RunFailure,
    View,
)
from graphrun.compiler.program.weights import Recipe, WeightStore
from graphrun.compiler.runtime.blas import single_threaded_blas
from graphrun.compiler.runtime.registers import Registers, ValueSlot
from graphrun.concurrency import fork_guard
from graphrun.errors import GraphrunError
from graphrun.ir import Value
from graphrun.kernels.opcodes import CAUSE_MARK, FLOAT_MARK, INTEGER_MARK, Register
from graphrun.limits import COUNTED_BYTES, check_deadline

Handler = Callable[[], None]

_BLAS_THREADS_FROM = 4096


class RequestHandlers:
    """Makes the functions that serve requests, on one workspace's registers."""

    def __init__(self, registers: Registers, weights: WeightStore) -> None:
        self._registers, self._weights = registers, weights
        self._words, self._objects = registers.words, registers.objects

    def handler(self, request: Any) -> Handler:
        """Return the function that serves `request`, each time that it is made."""
        match request:
            case HoldConstant():
                return partial(self._hold, request, self._registers.new_owner())
            case Fallback():
                return self._fallback(request)
            case RunFailure():
                return partial(self._fail, request)
        raise AssertionError(request)

    def _getter(self, argument: Argument) -> Callable[[], Value]:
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
                return partial(self._weights.kept, argument)
        return lambda: None

    def _hold(self, request: HoldConstant, key: int) -> None:
        self._objects[key] = self._weights.kept(request.recipe)
        self._words[self._registers.number(request.owner)] = key

    def _fallback(self, request: Fallback) -> Handler:
        """Return a handler that runs a node in NumPy, and puts its results in slots."""
        getters = [self._getter(argument) for argument in request.arguments.values()]
        slots = [ValueSlot(self._registers, name) for name in request.results]
        compute = self._numpy_function(request)

        def run() -> None:
            check_deadline()
            inputs = [get() for get in getters]
            # BLAS's threads spin long after their work, so it gets none where we use our own.
            is_large = any(getattr(x, "size", 0) > _BLAS_THREADS_FROM for x in inputs)
            if is_large and self._words[Register.HAS_SHARED]:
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
        step, passes = _numpy_step(request), self._registers.reader(request.passes)
        return (
            (lambda inputs: step.in_iterations(passes(self._words), inputs))
            if request.passes
            else step
        )

    def _fail(self, failure: RunFailure) -> None:
        """Raise a failure's error, with the numbers that the registers hold."""
        words = self._words
        message = _filled(failure.message, [self._registers[each] for each in failure.numbers])
        if CAUSE_MARK in message:
            cause = ctypes.string_at(words[Register.CAUSE]).decode()
            message = message.replace(CAUSE_MARK, _filled(cause, words[Register.CAUSE_0 :]))
        raise GraphrunError(message)


def _filled(message: str, numbers: Iterable[int]) -> str:
    """Put numbers in place of a message's marks."""
    remaining = iter(numbers)

    def text(mark: re.Match[str]) -> str:
        word = next(remaining)
        return str(word) if mark[0] == INTEGER_MARK else f"{np.int64(word).view(np.float64):g}"

    return re.sub(f"[{INTEGER_MARK}{FLOAT_MARK}]", text, message)


def _numpy_step(request: Fallback) -> Any:
    with fork_guard():
        from graphrun.compiler.runtime.fallback import NumpyStep  # Most programs need no op.

        return NumpyStep(request.node, request.arguments, request.results, request.within)
