"""Fixtures for other CPUs, and for guard pages, with which an overrun kills the process."""

import ctypes
import mmap
import platform
from functools import partial
from itertools import cycle
from typing import NamedTuple

import numpy as np
import pytest

from graphrun import compiler
from graphrun.compiler.engine import CompiledEngine
from graphrun.compiler.lowering.emitter import Emitter
from graphrun.compiler.memory import address_of
from graphrun.compiler.program import store, weights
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


def read_only(value):
    if isinstance(value, np.ndarray):
        value.flags.writeable = False
    return value


class GuardedBuffer(NamedTuple):
    """A request in place of the arena. A loop's pass may still need what the one before it made."""

    address: str
    size: object

    def serve(self, registers):
        _buffers.append(guarded_bytes(registers[self.size]))
        registers.words[registers.number(self.address)] = address_of(_buffers[-1])


def allocate_in_python(emitter, address, size):
    emitter.request(GuardedBuffer(address, size))
    return 0


@pytest.fixture
def guard_pages(monkeypatch):
    put, kept = registers.ValueSlot.put, weights._owned
    handler, allocate_output = requests.RequestHandlers.handler, Emitter._allocate_output

    def guarded_handler(self, request):
        is_ours = isinstance(request, GuardedBuffer)
        return partial(request.serve, self._registers) if is_ours else handler(self, request)

    def guarded_output(self, address, size, grows):
        if grows < 0:
            return allocate_in_python(self, address, size)
        return allocate_output(self, address, size, grows)

    _buffers.clear()
    monkeypatch.setattr(store, "load", lambda _: [])
    monkeypatch.setattr(store, "save", lambda *_: None)
    monkeypatch.setattr(weights, "_owned", lambda value: read_only(guarded_copy(kept(value))))
    monkeypatch.setattr(requests.RequestHandlers, "handler", guarded_handler)
    monkeypatch.setattr(CompiledEngine, "attempt", lambda *_: None)
    monkeypatch.setattr(Emitter, "_allocate_output", guarded_output)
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
