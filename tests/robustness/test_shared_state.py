"""Ctrl-C, a thread switch or a fork, at each moment of a run."""

import gc
import itertools
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import numpy as np
import pytest

from graphrun import Limits, Model
from graphrun.compiler.lowering import Compiler
from graphrun.compiler.memory import Slabs, view_at
from graphrun.compiler.program import store
from graphrun.ir import Graph, Program
from graphrun.kernels.host import pool_for
from graphrun.kernels.scheduler import ISSUED
from graphrun.limits import may_be_stopped
from tests.compiler.support import node, noise

# Python only reports an interrupt that strikes a finalizer.
pytestmark = pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning", "ignore:.*fork:DeprecationWarning"
)

rng = np.random.default_rng(0)
NODES = (
    node("MatMul", "x w", "a"),
    node("Softmax", "a", "b"),
    node("MatMul", "b v", "c"),
    node("Relu", "c", "d"),
    node("NonZero", "d", "i"),
    node("Transpose", "i", "j"),
    node("GatherND", "c j"),
)
WEIGHTS = {"w": noise(rng, 40, 40), "v": noise(rng, 40, 40)}
SMALL, ONE, LARGE = ({"x": noise(rng, rows, 40)} for rows in (3, 1, 4000))


def network(threads=1):
    program = Program(Graph(NODES, ("x",), ("y",), WEIGHTS), {"": 21})
    return Model(program, engine="compiled", threads=threads, limits=Limits(timeout=600))


def at_moment(moment, action, work, *arguments):
    """Do `action` at a moment when Python could switch threads. Tell whether it came."""
    events = itertools.count(1)

    def profile(frame, event, _):
        if event in ("call", "c_return") and next(events) == moment:
            action()

    try:
        sys.setprofile(profile)
        work(*arguments)
    finally:
        sys.setprofile(None)
    return next(events) > moment


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(("threads", "step"), [(1, 11), (2, 29)])
def test_after_ctrl_c_a_model_is_right_and_no_setting_is_left_behind(threads, step):
    reference = network(threads)
    expected = [reference.run(feeds)["y"] for feeds in (SMALL, ONE, LARGE)]
    for moment in itertools.count(1, step):
        (model := network(threads)).run(SMALL)
        try:
            if not at_moment(moment, interrupt, lambda m=model: (m.run(ONE), m.run(LARGE))):
                break
        except KeyboardInterrupt:  # Its traceback is still alive, as at a prompt.
            assert not may_be_stopped() and np.geterr()["divide"] == "warn"
        assert gc.isenabled()
        for feeds, y in zip((SMALL, ONE, LARGE), expected, strict=True):
            np.testing.assert_array_equal(model.run(feeds)["y"], y)
    assert moment > 500


def test_after_ctrl_c_the_workers_still_help():
    (model := network(threads=2)).run(LARGE)
    board = view_at(pool_for(2), np.dtype(np.int64), ISSUED + 1)
    for moment in range(1, 150):
        with suppress(KeyboardInterrupt):
            at_moment(moment, interrupt, model.run, LARGE)
    shared_launches = board[ISSUED]
    model.run(LARGE)
    assert board[ISSUED] > shared_launches


def test_two_first_runs_pack_each_weight_once_whenever_they_switch(monkeypatch):
    expected, packed, empty = network().run(SMALL)["y"], [], Slabs.empty

    def switching(slabs, *given):
        packed.append(given)
        if other.ident is None:
            other.start()
            other.join(0.2)
        return empty(slabs, *given)

    model, results = network(), []
    other = threading.Thread(target=lambda: results.append(model.run(SMALL)["y"]))
    monkeypatch.setattr(Slabs, "empty", switching)
    results.append(model.run(SMALL)["y"])
    other.join()
    np.testing.assert_array_equal(results, [expected] * 2)
    assert len(packed) == len(WEIGHTS)


def child_runs(model, expected):
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        with suppress(BaseException):
            os._exit(not (np.array_equal(model.run(SMALL)["y"], expected) and gc.isenabled()))
        os._exit(1)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("owner", "name"), [(store, "graph_digest"), (Compiler, "block"), (Slabs, "empty")]
)
def test_a_child_runs_a_model_whose_first_run_another_thread_was_in(owner, name, monkeypatch):
    expected, model = network().run(SMALL)["y"], network()
    work, reached, forked = getattr(owner, name), threading.Event(), threading.Event()

    def pausing(*given):
        if not reached.is_set():
            reached.set()
            forked.wait(0.2)  # A fork may wait for this thread to go on.
        return work(*given)

    monkeypatch.setattr(owner, name, pausing)
    monkeypatch.setattr(store, "load", lambda _: [])
    (other := threading.Thread(target=model.run, args=(SMALL,))).start()
    assert reached.wait(60)
    assert child_runs(model, expected)
    forked.set()
    other.join()


def test_a_child_can_import_what_another_thread_s_first_run_was_importing():
    script = """if True:
        import os, signal, sys, threading, time
        import graphrun
        model, reached = graphrun.load("docs/examples/dense.json"), threading.Event()
        class Slow:
            def find_spec(self, name, *_):
                if name == "graphrun.compiler" and not reached.is_set():
                    reached.set()
                    time.sleep(0.2)
        sys.meta_path.insert(0, Slow())
        threading.Thread(target=model.run, args=({"x": [[1, 2, 3]]},)).start()
        assert reached.wait(60)
        if not (child := os.fork()):
            signal.alarm(60)
            model.run({"x": [[1, 2, 3]]})
            os._exit(0)
        sys.exit(os.waitpid(child, 0)[1] != 0)"""
    environment = os.environ | {"GRAPHRUN_ENGINE": "compiled"}
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], env=environment, check=True)
