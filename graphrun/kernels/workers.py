"""The threads that run kernels. They spin in native code between launches, and then sleep."""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from graphrun.kernels import cache as disk
from graphrun.kernels import loader
from graphrun.kernels.cpu import Cpu
from graphrun.kernels.opcodes import CURSORS, LINE, YIELD

# Calling through this type lets go of the GIL.
_NativeFunction = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)


class Workers:
    """Get one from `workers_for`, afresh for each run, since a forked process needs new threads."""

    def __init__(self, cpu: Cpu, threads: int) -> None:
        self._threads = threads
        self._run = _routine("machine", "run_program", cpu)
        self._help = _routine("scheduler", "help_until_idle", cpu)
        self._board = np.zeros(CURSORS + (threads + 1) * LINE, np.int64)
        self._address = self._board.ctypes.data + -self._board.ctypes.data % (8 * LINE)
        ctypes.c_int64.from_address(self._address + 8 * YIELD).value = loader.address_of_yield()
        self._in_use = threading.Lock()
        self._gates: list[threading.Lock] | None = None

    def run_alone(self, registers: int, code: int) -> None:
        """Run a program until its next request, which may be to wake the workers."""
        self._run(registers, code, 1 if self._threads == 1 else 0, 0)

    def run(self, registers: int, code: int) -> None:
        """Likewise with the workers or, if another run has them, without."""
        if not self._in_use.acquire(blocking=False):
            self._run(registers, code, 1, 0)
            return
        try:
            if self._gates is None:
                self._start()
            for gate in self._gates or ():
                if gate.locked():
                    gate.release()
            self._run(registers, code, self._threads, self._address)
        finally:
            self._in_use.release()

    def _start(self) -> None:
        self._gates = []
        # If the system allows no more threads, the others take over their tasks.
        with suppress(RuntimeError):
            for thread in range(1, self._threads):
                gate = threading.Lock()
                name = f"graphrun-{thread}"
                threading.Thread(None, self._serve, name, (thread, gate), daemon=True).start()
                self._gates.append(gate)

    def _serve(self, thread: int, gate: threading.Lock) -> None:
        while gate.acquire():
            self._help(0, 0, thread, self._address)


def is_cache_new(cpu: Cpu) -> bool:
    return loader.address(disk.kernel_key("graphrun.kernels.machine.run_program", cpu)) is None


def _routine(module: str, name: str, cpu: Cpu) -> Any:
    """Its module, and LLVM with it, is imported only if its code is not on disk."""
    key = disk.kernel_key(f"graphrun.kernels.{module}.{name}", cpu)
    if loader.address(key) is None:
        from graphrun.kernels.jit import compiled

        key = compiled(getattr(import_module(f"graphrun.kernels.{module}"), name), cpu)
    return _NativeFunction(loader.address(key) or 0)


@cache
def workers_for(cpu: Cpu, threads: int) -> Workers:
    return Workers(cpu, threads)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=workers_for.cache_clear)


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """The setting is the whole process's, so only one thread at a time changes and restores it."""
    if not _blas_limited.acquire(blocking=False):
        yield
        return
    try:
        with _thread_pools().limit(limits=1, user_api="blas"):
            yield
    finally:
        _blas_limited.release()


_blas_limited = threading.Lock()


@cache
def _thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController  # Most models never need it.

    return ThreadpoolController()
