"""This process as the machine's host: its system functions, its pools, and the way in.

Memory, threads and locks come from Python's C interface, which has them for every system. None of
those functions needs the GIL.
"""

import ctypes
import sys
from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from graphrun.kernels import cache as disk
from graphrun.kernels import loader
from graphrun.kernels.cpu import Cpu
from graphrun.kernels.opcodes import POOL_BYTES, SystemFunction, pool_bytes
from graphrun.kernels.python_api import address_in, native_function

_FROM_PYTHON = {
    SystemFunction.ALLOCATE: "PyMem_RawMalloc",
    SystemFunction.FREE: "PyMem_RawFree",
    SystemFunction.START_THREAD: "PyThread_start_new_thread",
    SystemFunction.NEW_LOCK: "PyThread_allocate_lock",
    SystemFunction.ACQUIRE: "PyThread_acquire_lock",
    SystemFunction.RELEASE: "PyThread_release_lock",
}


class Host:
    """The runtime's routines for one CPU. It raises OSError where generated code is forbidden.

    Nothing here is ever freed, since a worker may still be running as the interpreter exits.
    """

    def __init__(self, cpu: Cpu, dtypes: Mapping[int, np.dtype[Any]]) -> None:
        run = _routine("machine.run_program", cpu)
        routines = (_routine(f"python_call.{name}", cpu) for name in ("enter", "free_capsule"))
        self.enter = native_function(next(routines), next(routines), run, dtypes)
        self.command: Callable[[int, int], int] = ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 3)(run)
        functions = _system_functions() | {SystemFunction.WORKER: _routine("scheduler.serve", cpu)}
        self.system = _lasting([functions.get(each, 0) for each in SystemFunction])


@cache
def pool_for(threads: int) -> int:
    """Return the address of this process's pool of that size, which all models share."""
    return _lasting([0] * (pool_bytes(threads) // 8))


def is_cache_new(cpu: Cpu) -> bool:
    """Whether nothing has been compiled for this CPU yet."""
    return loader.address(_key("machine.run_program", cpu)) is None


def _system_functions() -> dict[SystemFunction, int]:
    if sys.platform == "win32":
        library, names = ctypes.WinDLL("kernel32"), ["SwitchToThread", "GetCurrentProcessId"]
    else:
        library, names = ctypes.CDLL(None), ["sched_yield", "getpid"]
        names += ["madvise"] * (sys.platform == "linux")
    entries = SystemFunction.YIELD, SystemFunction.PROCESS_ID, SystemFunction.ADVISE
    return {
        SystemFunction.COPY: ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0,
        **{entry: address_in(library, name) for entry, name in zip(entries, names, strict=False)},
        **{entry: address_in(ctypes.pythonapi, name) for entry, name in _FROM_PYTHON.items()},
    }


def _lasting(words: list[int]) -> int:
    """Copy words into aligned memory that is never freed, and return its address."""
    room = np.zeros(len(words) + POOL_BYTES // 8, np.int64)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(room))
    start = room.__array_interface__["data"][0]
    room[-start % POOL_BYTES // 8 :][: len(words)] = words
    return int(start + -start % POOL_BYTES)


def _key(name: str, cpu: Cpu) -> str:
    return disk.kernel_key(f"(graphrun.kernels.{name})", cpu)


def _routine(name: str, cpu: Cpu) -> int:
    """Load a routine, and return its address. LLVM is imported only if its code is not on disk."""
    if loader.address(key := _key(name, cpu)) is None:
        from graphrun.kernels.jit import compiled
        from graphrun.kernels.system import Routine

        module, _, function = f"graphrun.kernels.{name}".rpartition(".")
        key = compiled(Routine(getattr(import_module(module), function)), cpu)
    return loader.address(key) or 0
