"""A program that stays up for weeks. `python -m tests.robustness.test_steady` is the long form."""

import gc
import sys
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from graphrun import GraphrunError
from graphrun.compiler.program import store
from graphrun.model import loaded
from tests.compiler.support import models, node, noise

rng = np.random.default_rng(0)


def network(engine):
    """With packed weights, windows, a shape that depends on the data, and a node in NumPy."""
    nodes = [
        node("Conv", "x kernel", "a", pads=[1, 1, 1, 1]),
        node("AveragePool", "a", "b", kernel_shape=[2, 2], pads=[1, 1, 0, 0]),
        node("Resize", "b _ scales", "c", mode="linear"),
        node("Transpose", "c", "d", perm=[0, 2, 3, 1]),
        node("MatMul", "d w", "e"),
        node("Relu", "e", "f"),
        node("NonZero", "f", "g"),
        node("Neg", "g"),
    ]
    same = np.random.default_rng(0)
    constants = {"kernel": noise(same, 16, 3, 3, 3), "w": noise(same, 16, 80)}
    constants["scales"] = np.float32([1, 1, 0.5, 0.5])
    return models(nodes, ["x"], constants)[engine == "numpy"]


def image(largest=30):
    return {"x": noise(rng, 1, 3, *rng.integers(4, largest, 2))}


def blocks_after(work, inputs):
    """How many objects Python then holds. Unlike the process's size, this is exact."""
    for feeds in inputs:
        work(feeds)
    gc.collect()
    # Python keeps up to 4,096 names of attributes that it has looked up.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    return sys.getallocatedblocks()


def test_memory_is_flat_over_changing_shapes(engine):
    run, inputs = network(engine).run, [image(10) for _ in range(10)]
    early = blocks_after(run, inputs * 3)
    assert blocks_after(run, inputs * 10) < early + 100


def test_memory_is_flat_over_many_models(engine):
    def load_and_run(feeds):
        network(engine).run(feeds)

    inputs = [image(10)]
    early = blocks_after(load_and_run, inputs * 20)
    assert blocks_after(load_and_run, inputs * 100) < early + 100


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def arrays_of(model, feeds):
    """Weak references to its weights, as stored and as packed."""
    arrays = list(loaded(model).graph.constants.values())
    if model.engine == "compiled":
        engine = model._engine(model._output_names(None), feeds)
        arrays += [x for x in engine._weights._kept.values() if getattr(x, "size", 0) > 1024]
    return [weakref.ref(array if array.base is None else array.base) for array in arrays]


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("start", ["cold", "warm"])
def test_a_dropped_model_is_freed_at_once(engine, start, fails, no_collector, monkeypatch):
    if start == "cold":
        monkeypatch.setattr(store, "load", lambda _: [])
    model, feeds = network(engine), image()
    model.run(feeds)
    repr(model)
    if fails:
        with suppress(GraphrunError):
            model.run({"x": feeds["x"][:, :2]})
    arrays = arrays_of(model, feeds)
    del model
    assert [array().shape for array in arrays if array() is not None and array().size > 1024] == []


def test_a_small_model_keeps_none_of_a_dropped_one_s_memory(no_collector):
    def started(size):
        model, _ = models([node("MatMul", "x w")], ["x"], {"w": noise(rng, size, size)})
        model.run(feeds := {"x": noise(rng, 2, size)})
        return model, arrays_of(model, feeds)

    (large, arrays), (small, own) = started(600), started(48)
    del large
    assert not any(array() is not None for array in arrays)
    assert small and sum(array().nbytes for array in own) < 2 << 20


def test_asking_for_each_value_in_turn_does_not_keep_an_engine_for_each():
    nodes = [node("Neg", f"v{at}", f"v{at + 1}") for at in range(40)]
    _, model = models(nodes, ["v0"], outputs="v40")
    for at in (*range(40), 0):
        assert model.run({"v0": np.float32(1)}, [f"v{at}"])[f"v{at}"] == (-1) ** at
    assert len(model._engine._engines) == 16


def show_resident_memory(title, work, count):
    sizes = []
    for at in range(1, count + 1):
        work()
        if at % (count // 10) == 0:
            sizes.append(int(Path("/proc/self/statm").read_text().split()[1]) * 4096 // 10**6)
    print(f"{title}, MB after each {count // 10:,}: {sizes}", flush=True)


if __name__ == "__main__":
    for name in ("numpy", "compiled"):
        model = network(name)
        show_resident_memory(f"{name}: runs", lambda m=model: m.run(image(50)), 10_000)
        del model
        show_resident_memory(f"{name}: models", lambda n=name: network(n).run(image()), 1000)
