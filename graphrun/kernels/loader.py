"""Loads machine code from the cache into executable memory."""

import ctypes
import mmap
import os
import sys
from typing import Any

from graphrun.kernels import cache

# Never unloaded: a worker may still be in this code while the interpreter exits.
_addresses: dict[str, int] = {}
# What the compiler has made or read, which then lasts whatever happens to the cache.
_codes: dict[str, bytes] = {}


def code(key: str) -> bytes | None:
    """Return the machine code with that key, for any CPU, or None."""
    if key not in _codes and (stored := cache.read(key)) is not None:
        keep(key, stored)
    return _codes.get(key)


def keep(key: str, machine_code: bytes) -> None:
    """Hold on to machine code under `key`."""
    _codes[key] = machine_code


def address(key: str) -> int | None:
    """Return the address of the code with that key, or None. Load it if need be, and raise OSError
    where the system forbids generated code."""
    if key not in _addresses and (found := _codes.get(key) or cache.read(key)) is not None:
        _addresses.setdefault(key, _executable(found))
    return _addresses.get(key)


def _function(library: Any, name: str, result: Any, count: int) -> Any:
    function = getattr(library, name)
    function.restype, function.argtypes = result, [ctypes.c_size_t] * count
    return function


if sys.platform == "win32":
    _COMMIT_AND_RESERVE, _READ_WRITE, _EXECUTE_READ = 0x3000, 0x04, 0x20
    _kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
    _allocate = _function(_kernel32, "VirtualAlloc", ctypes.c_size_t, 4)
    _protect = _function(_kernel32, "VirtualProtect", ctypes.c_int, 4)
    _flush = _function(_kernel32, "FlushInstructionCache", ctypes.c_int, 3)

    def _executable(code: bytes) -> int:
        start, before = _allocate(0, len(code), _COMMIT_AND_RESERVE, _READ_WRITE), ctypes.c_ulong()
        if start:
            ctypes.memmove(start, code, len(code))
        if not (start and _protect(start, len(code), _EXECUTE_READ, ctypes.addressof(before))):
            raise ctypes.WinError(ctypes.get_last_error())
        _flush(-1, start, len(code))
        return start

else:
    _libc = ctypes.CDLL(None, use_errno=True)
    _protect = _function(_libc, "mprotect", ctypes.c_int, 3)

    def _executable(code: bytes) -> int:
        pages = mmap.mmap(-1, len(code), mmap.MAP_PRIVATE)
        pages.write(code)
        start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pages))
        if _protect(start, len(code), mmap.PROT_READ | mmap.PROT_EXEC):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        if sys.platform == "darwin":  # Linux does this itself when a page becomes executable.
            _function(_libc, "sys_icache_invalidate", None, 2)(start, len(code))
        return start
