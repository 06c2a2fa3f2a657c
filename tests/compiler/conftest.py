"""Fixtures for other CPUs, and for guard pages, with which an overrun kills the process."""

import ctypes
import math
import mmap
import platform
from itertools import cycle

import numpy as np
import pytest

from graphrun import compiler
from graphrun.compiler.lowering.emitter import Emitter
from graphrun.compiler.program import store, weights
from graphrun.compiler.program.blocks import ComputeTables
from graphrun.compiler.runtime import registers, requests
from graphrun.kernels.cpu import target_cpu

_libc = ctypes.CDLL(None)
_buffers = []
_at_the_end = cycle([True, True, False])


def guarded_bytes(size):
    """Bytes that touch an unreadable page, mostly at their end and sometimes at their start."""
    page = mmap.PAGESIZE
    inside = size + -size % page
    room = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
    room[:] = 0xFF  # NaN, for whatever is read before it is written.
    for start in (0, page + inside):
        assert _libc.mprotect(ctypes.c_void_p(room.ctypes.data + start), page, 0) == 0
    return room[page + (inside - size) * next(_at_the_end) :][:size]


def guarded_copy(value):
    if not isinstance(value, np.ndarray) or value.dtype == object:
        return value
    copy = guarded_bytes(value.nbytes).view(value.dtype).reshape(value.shape)
    copy[...] = value
    return copy


def guarded_array(shape, dtype):
    return guarded_bytes(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


def read_only(value):
    if isinstance(value, np.ndarray):
        value.flags.writeable = False
    return value


def allocate_in_python(emitter, address, size):
    """In place of the arena. A loop's pass may still need what the one before it made."""
    request = ComputeTables(guarded_buffer, (), (size,), (address,))
    emitter.request(request)
    return 0


def guarded_buffer(size):
    _buffers.append(guarded_bytes(size))
    return _buffers[-1:]


@pytest.fixture
def guard_pages(monkeypatch):
    put, kept = registers.ValueSlot.put, weights._owned
    _buffers.clear()
    monkeypatch.setattr(requests, "lru_cache", lambda _: lambda function: function)
    monkeypatch.setattr(store, "load", lambda _: [])
    monkeypatch.setattr(store, "save", lambda *_: None)
    monkeypatch.setattr(weights, "_owned", lambda value: read_only(guarded_copy(kept(value))))
    monkeypatch.setattr(requests, "new_array", guarded_array)
    monkeypatch.setattr(
        registers.ValueSlot,
        "put",
        lambda self, x, *rest, **more: put(self, guarded_copy(x), *rest, **more),
    )
    monkeypatch.setattr(Emitter, "_allocate_bytes", allocate_in_python)


@pytest.fixture(params=["host", "avx2", "sse", "wide"])
def each_cpu(request, monkeypatch, guard_pages):
    """`wide` has the tiles and byte products of AVX-512, in whatever instructions the host has."""
    host = target_cpu()
    if request.param == "wide":
        wide = host._replace(lanes=16, registers=32, byte_products=True)
        if wide == host:
            pytest.skip("the same as the host")
        monkeypatch.setattr(compiler, "target_cpu", lambda: wide)
    elif request.param != "host":
        if platform.machine() != "x86_64" or not host.has("avx2"):
            pytest.skip("the host cannot run this code")
        if request.param == "avx2" and host.lanes == 8 and not host.byte_products:
            pytest.skip("the same as the host")
        monkeypatch.setenv("GRAPHRUN_CPU", request.param)
