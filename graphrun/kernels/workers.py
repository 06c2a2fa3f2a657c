"""The thread pool that runs kernels. Workers spin in native code between launches, then sleep."""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from graphrun.concurrency import fork_guard
from graphrun.kernels import cache as disk
from graphrun.kernels import loader
from graphrun.kernels.cpu import Cpu
from graphrun.kernels.opcodes import CURSORS, LINE, YIELD

# Calling through this type lets go of the GIL.
_NativeFunction = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)


class Workers:
    """A pool of threads. Call `workers_for` in each run, since a forked process needs a new pool.

    A run claims the pool in native code, where no interrupt can come between claim and release.
    """

    def __init__(self, cpu: Cpu, threads: int) -> None:
        self._threads = threads
        self._run = _routine("machine", "run_program", cpu)
        self._help = _routine("scheduler", "help_until_idle", cpu)
        self._board = np.zeros(CURSORS + (threads + 1) * LINE, np.int64)
        self._address = self._board.ctypes.data + -self._board.ctypes.data % (8 * LINE)
        ctypes.c_int64.from_address(self._address + 8 * YIELD).value = loader.address_of_yield()
        # By a worker's number, the lock that it sleeps on.
        self._gates: dict[int, threading.Lock] = {}
        self._is_started = False

    def run_alone(self, registers: int, code: int) -> None:
        """Run a program until its next request, which may be to wake the workers."""
        self._run(registers, code, 1 if self._threads == 1 else 0, 0)

    def run(self, registers: int, code: int) -> None:
        """Wake the workers, and run until the next request. If another run has them, run alone."""
        if not self._is_started:
            self._start()
        for gate in list(self._gates.values()):
            try:
                if gate.locked():
                    gate.release()
            except RuntimeError:
                pass  # Another run has just woken this worker.
        self._run(registers, code, self._threads, self._address)

    def _start(self) -> None:
        # If the system allows no more threads, the others take over their tasks.
        with suppress(RuntimeError):
            for number in range(1, self._threads):
                name = f"graphrun-{number}"
                threading.Thread(None, self._serve, name, (number,), daemon=True).start()
        self._is_started = True

    def _serve(self, number: int) -> None:
        """Run a worker. If a race or an interrupt has started two with one number, one ends."""
        if self._gates.setdefault(number, gate := threading.Lock()) is gate:
            while gate.acquire():
                self._help(0, 0, number, self._address)


def is_cache_new(cpu: Cpu) -> bool:
    """Whether nothing has been compiled for this CPU yet."""
    return loader.address(disk.kernel_key("graphrun.kernels.machine.run_program", cpu)) is None


def _routine(module: str, name: str, cpu: Cpu) -> Any:
    """Load a routine that Python calls. LLVM is imported only if its code is not on disk."""
    key = disk.kernel_key(f"graphrun.kernels.{module}.{name}", cpu)
    if loader.address(key) is None:
        from graphrun.kernels.jit import compiled

        key = compiled(getattr(import_module(f"graphrun.kernels.{module}"), name), cpu)
    return _NativeFunction(loader.address(key) or 0)


@cache
def workers_for(cpu: Cpu, threads: int) -> Workers:
    """Return this process's pool of that size."""
    return Workers(cpu, threads)


# The token of the one call that has limited BLAS. Unlike a lock, it can be taken inside `try`.
_blas_claim: dict[str, object] = {}


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Limit BLAS to one thread. That is process-wide, so only one caller at a time does it."""
    token = object()
    try:
        if _blas_claim.setdefault("token", token) is token:
            with _thread_pools().limit(limits=1, user_api="blas"):
                yield
        else:
            yield
    finally:
        if _blas_claim.get("token") is token:
            _blas_claim.clear()


@cache
def _thread_pools() -> Any:
    with fork_guard():
        from threadpoolctl import ThreadpoolController  # Most models never need it.

        return ThreadpoolController()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=workers_for.cache_clear)
    os.register_at_fork(after_in_child=_blas_claim.clear)
