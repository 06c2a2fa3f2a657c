"""The native runtime, as a host in C would use it, and as a loaded model's call does."""

import ctypes
import gc
import itertools
import sys
import time
import tracemalloc
from array import array
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphrun import GraphrunError, Limits, Model
from graphrun.compiler.memory import address_of, view_at
from graphrun.compiler.program.blocks import Block, Kernel
from graphrun.compiler.program.linking import link
from graphrun.compiler.runtime.workspace import host_for
from graphrun.ir import Graph, Program, TensorType
from graphrun.kernels import loader
from graphrun.kernels.cpu import target_cpu
from graphrun.kernels.opcodes import (
    OUTPUT_WORDS,
    Command,
    Header,
    Opcode,
    Output,
    Register,
    Status,
    SystemFunction,
    pool_bytes,
)
from tests.compiler.support import assert_close, blocks, models, node, noise

rng = np.random.default_rng(0)
FLOAT, WORD = np.dtype("f4"), ctypes.c_int64
libc = ctypes.CDLL(None)
libc.malloc.restype, libc.malloc.argtypes, libc.free.argtypes = WORD, [WORD], [WORD]
libc.pthread_create.argtypes, libc.pthread_join.argtypes = [ctypes.c_void_p] * 4, [WORD, WORD]


class CountingHost:
    """A host of an image, which knows what is allocated. It grants only so many `allocations`."""

    def __init__(self, image, threads=1, allocations=10**9, kernels=None):
        self.image, self.allocations, self.live = image, allocations, {}
        self.words, self.records = image.registers[:], array("q", bytes(8 * 4 * OUTPUT_WORDS))
        host = host_for(target_cpu())
        self._run = ctypes.CFUNCTYPE(WORD, WORD, WORD)(
            ctypes.cast(host.command, ctypes.c_void_p).value
        )
        self._system = view_at(host.system, np.dtype("i8"), len(SystemFunction)).copy()
        self._pool = np.zeros(pool_bytes(threads), np.uint8)
        self._functions = {
            SystemFunction.ALLOCATE: ctypes.CFUNCTYPE(WORD, WORD)(self._allocate),
            SystemFunction.FREE: ctypes.CFUNCTYPE(None, WORD)(self.free),
            SystemFunction.START_THREAD: ctypes.CFUNCTYPE(WORD, WORD, WORD)(self._start),
            SystemFunction.JOIN_THREAD: ctypes.CFUNCTYPE(WORD, WORD)(
                lambda x: libc.pthread_join(x, 0)
            ),
            SystemFunction.FREE_LOCK: ctypes.pythonapi.PyThread_free_lock,
        }
        for entry, function in self._functions.items():
            self._system[entry] = ctypes.cast(function, ctypes.c_void_p).value
        settings = {
            Register.CODE: image.code.buffer_info()[0],
            Register.SYSTEM: address_of(self._system),
            Register.POOL: address_of(self._pool),
            Register.THREADS: threads,
            Register.OUTPUTS: self.records.buffer_info()[0],
            **{at: (kernels or loader.address)(key) for key, at in image.kernels.items()},
        }
        for register, value in settings.items():
            self.words[register] = value

    def _allocate(self, size):
        self.allocations -= 1
        if self.allocations < 0:
            return 0
        self.live[address := libc.malloc(size)] = size
        return address

    def free(self, address):
        del self.live[address]
        libc.free(address)

    def _start(self, function, argument):
        handle = WORD()
        return (
            -1 if libc.pthread_create(ctypes.byref(handle), 0, function, argument) else handle.value
        )

    def command(self, command):
        return self._run(self.words.buffer_info()[0], command)

    def run(self, *inputs):
        """Return the status, and copies of the outputs, which are float32."""
        for x, (address, _, sizes) in zip(inputs, self.image.inputs, strict=True):
            for register, value in zip((address, *sizes), (address_of(x), *x.shape), strict=True):
                self.words[register] = value
        status, results = self.command(Command.START), []
        for number in range(len(self.image.outputs) if status == Status.DONE else 0):
            record = self.records[number * OUTPUT_WORDS :]
            shape = tuple(record[Output.SIZES :][: record[Output.RANK]])
            results.append(view_at(record[Output.ADDRESS], FLOAT, shape).copy())
            self.free(record[Output.ALLOCATION])
        return status, results


def image_of_a_product():
    """It has a buffer in the arena, an output of its own, and one that is a copy of its input."""
    nodes = [node("MatMul", "x x", "a"), node("MatMul", "a x"), node("Identity", "x", "same")]
    compiled, _ = models(nodes, ["x"], outputs="y same")
    compiled.run(feeds := {"x": noise(rng, 20, 20)})
    return link(blocks(compiled, feeds), {"x": (FLOAT, 2)})


def thread_count():
    return len(list(Path("/proc/self/task").iterdir()))


@pytest.mark.parametrize("pause", [0, 0.05])
def test_an_image_runs_on_another_host_which_gets_all_back(pause):
    host, before = CountingHost(image_of_a_product(), threads=3), thread_count()
    for size in (9, 700, 150):
        x = noise(rng, size, size).copy()
        status, (y, same) = host.run(x)
        assert status == Status.DONE and np.array_equal(same, x)
        assert_close(y, x @ x @ x, 1e-5)
        time.sleep(pause)  # The workers fall asleep.
    assert thread_count() == before + 2 and len(host.live) == 1
    assert host.run(np.ones((3, 4), "f4"))[0] == Status.NO_BLOCK
    host.command(Command.STOP_THREADS)
    host.command(Command.FREE_ARENA)
    time.sleep(0.02)  # Linux lists a thread for a moment after it is joined.
    assert (thread_count(), host.live) == (before, {})


@pytest.mark.parametrize("allocations", range(3))
def test_a_failed_allocation_is_an_error_that_leaks_nothing(allocations):
    host, x = CountingHost(image_of_a_product(), allocations=allocations), np.eye(9, dtype="f4")
    assert host.run(x)[0] == Status.OUT_OF_MEMORY
    host.allocations = 9
    np.testing.assert_array_equal(host.run(x)[1], [x, x])
    host.command(Command.FREE_ARENA)
    assert host.live == {}


def test_a_block_that_needs_python_is_no_image():
    compiled, _ = models([node("Identity", "x")], ["x"])
    compiled.run(feeds := {"x": np.eye(2, dtype="c16")})
    with pytest.raises(ValueError, match="needs Python"):
        link(blocks(compiled, feeds), {})


@pytest.mark.parametrize("tasks", [0, -1, 5])
def test_a_launch_calls_its_kernel_once_for_each_task(tasks):
    called = []
    kernel = ctypes.CFUNCTYPE(None, *[WORD] * 4)(lambda *given: called.append(given[2]))
    body = (Opcode.LAUNCH, Kernel("", "", ()), tasks, 10**6), (Opcode.RETURN, 0)
    address = ctypes.cast(kernel, ctypes.c_void_p).value
    host = CountingHost(link([Block(0, (), body)], {}), threads=2, kernels=lambda _: address)
    assert host.run() == (Status.DONE, [])
    host.command(Command.STOP_THREADS)
    assert sorted(called) == list(range(tasks))


@given(st.lists(st.tuples(st.sampled_from([0, 1, 64, 999, 400_000, 3 << 20]), st.integers(0, 9))))
def test_live_buffers_never_overlap_and_freed_ones_merge(steps):
    body, live, together = [], {}, []
    for number, (size, victim) in enumerate(steps):
        body.append((Opcode.ALLOCATE, f"%{number}", size))
        live[f"%{number}"] = size
        together.append(dict(live))
        for name in list(live)[victim : victim + 1]:
            body.append((Opcode.RELEASE, name))
            del live[name]
    body += [*((Opcode.RELEASE, name) for name in live), (Opcode.RETURN, 0)]
    host = CountingHost(link([Block(0, (), tuple(body))], {}))
    assert host.run() == (Status.DONE, [])
    for sizes in together:
        ranges = sorted((host.words[host.image.names[name]], size) for name, size in sizes.items())
        assert all(a + size + 64 <= b for (a, size), (b, _) in itertools.pairwise(ranges))
        for start, size in ranges:
            assert any(0 < start - at <= length - size for at, length in host.live.items())
    gaps, gap = 0, host.words[Register.GAPS]
    while gap:
        gaps, gap = gaps + 1, WORD.from_address(gap + 8 * Header.NEXT).value
    assert gaps == len(host.live)
    host.command(Command.FREE_ARENA)
    assert host.live == {}


def test_the_sticky_block_that_ran_last_is_tried_first():
    def up_to(most, is_sticky):
        body = (Opcode.ADD, "taken", most, 0), (Opcode.RETURN, 0)
        return Block(0, ((Opcode.WITHIN, "size", most - 15, most),), body, is_sticky)

    host = CountingHost(link([up_to(10, False), up_to(20, True), up_to(30, False)], {}))
    size, taken = map(host.image.names.get, ("size", "taken"))
    for host.words[size], most in [(7, 10), (17, 20), (7, 20), (2, 10), (25, 30), (17, 20)]:
        assert host.run() == (Status.DONE, []) and host.words[taken] == most
    host.words[size] = 99
    assert host.run() == (Status.NO_BLOCK, [])


def test_a_run_s_first_large_buffers_share_one_chunk():
    """The pages of an outgrown chunk would stay resident beside those of the next."""
    body = [(Opcode.ALLOCATE, f"%{size}", size << 20) for size in (1, 3, 9, 20)]
    host = CountingHost(link([Block(0, (), (*body, (Opcode.RETURN, 0)))], {}))
    assert host.run() == (Status.DONE, []) and len(host.live) == 1
    host.command(Command.FREE_ARENA)


def declared(*nodes, outputs=("y",), dtype=FLOAT, **settings):
    """A model of `x` [n, 4], with an input of shape [2] that nothing reads."""
    types = {"x": TensorType(dtype, ("n", 4)), "unused": TensorType(FLOAT, (2,))}
    graph = Graph(nodes, ("x", "unused"), outputs, {}, types)
    return Model(Program(graph, {"": 21}), engine="compiled", threads=1, **settings)


def feeds_of(x):
    return {"x": x, "unused": np.zeros(2, "f4")}


def test_a_call_like_the_last_runs_next_to_no_python():
    model, calls = declared(node("Neg", "x"), node("Shape", "x", "s"), outputs=("y", "s")), []
    model.run(feeds_of(np.ones((3, 4), "f4")))
    feeds = feeds_of(np.ones((5, 4), np.dtype("f4", metadata={"another": "object"})))
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    y, shape = model.run(feeds).values()
    sys.setprofile(None)
    assert calls == ["run", "attempt"] and shape.tolist() == [5, 4] and (y == -1).all()
    assert y.flags.writeable and y.flags.c_contiguous and y.flags.aligned


ROWS = np.arange(24, dtype="f4").reshape(6, 4)


@pytest.mark.parametrize(
    "change",
    [
        {"x": ROWS[::2]},
        {"x": np.asfortranarray(ROWS)},
        {"x": ROWS.astype(">f4")},
        {"x": ROWS.astype("i4")},
        {"x": np.frombuffer(b"." + ROWS.tobytes(), "f4", offset=1).reshape(6, 4)},
        {"x": ROWS.view(np.recarray)},
        {"x": ROWS.tolist()},
        {"x": ROWS[:0]},
        {"x": ROWS.reshape(4, 6)},
        {"x": ROWS[None]},
        {"x": None},
        {"unused": np.zeros(3, "f4")},
        {"other": ROWS},
    ],
)
def test_the_native_call_checks_as_the_first_run_does(change):
    def outcome(model):
        try:
            return model.run(feeds_of(ROWS) | change)["y"].tolist()
        except GraphrunError as error:
            return str(error)

    model = declared(node("Neg", "x"))
    model.run(feeds_of(ROWS))
    assert outcome(model) == outcome(declared(node("Neg", "x")))
    np.testing.assert_array_equal(model.run(feeds_of(ROWS))["y"], -ROWS)
    with pytest.raises(GraphrunError, match="no input 'z'"):
        model.run({"z": ROWS, "unused": np.zeros(2, "f4")})


@pytest.mark.parametrize("dtype", [FLOAT, np.dtype(ml_dtypes.float8_e5m2)])
def test_outputs_share_memory_with_nothing_and_outlive_the_model(dtype):
    nodes = node("Identity", "x", "a"), node("Transpose", "x"), node("Identity", "y", "b")
    model, x = declared(*nodes, outputs=("a", "y", "b", "x"), dtype=dtype), ROWS.astype(dtype)
    results = [y for _ in range(3) for y in model.run(feeds_of(x)).values()]
    del model
    for y, expected in zip(results, [x, x.T, x.T, x] * 3, strict=True):
        assert y.dtype == dtype and y.tobytes() == expected.tobytes()
        y[...] = 0
    assert x.any()


def test_memory_is_given_back_with_the_outputs_and_the_model():
    nodes = node("Softmax", "x", "a"), node("Softmax", "a", axis=0)
    feeds = feeds_of(np.ones((200_000, 4), "f4"))
    declared(*nodes).run(feeds)
    gc.collect()
    tracemalloc.start()
    model = declared(*nodes)
    results = [model.run(feeds) for _ in range(3)]
    sizes = [tracemalloc.get_traced_memory()[0]]
    del results
    sizes.append(tracemalloc.get_traced_memory()[0])
    del model
    sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[0] - sizes[1] > 3 * 3_200_000 and sizes[1] > 3_200_000 > 10 * sizes[2]


def test_the_native_call_is_held_to_the_memory_limit():
    model = declared(node("Neg", "x"), limits=Limits(max_memory=100_000))
    model.run(feeds_of(ROWS))
    with pytest.raises(GraphrunError, match=r"need 160 kB, over the memory limit of 100 kB"):
        model.run(feeds_of(np.ones((10_000, 4), "f4")))
    assert model.run(feeds_of(ROWS))["y"].shape == (6, 4)
