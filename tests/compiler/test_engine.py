import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphrun import GraphrunError, compiler
from graphrun.compiler.lowering.strides import reshaped_strides
from graphrun.model import profile
from tests.compiler.support import assert_close, blocks, check, models, node, noise, split_weights

rng = np.random.default_rng(0)


def network(threads=2):
    nodes = [
        node("MatMul", "x w", "a"),
        node("Tanh", "a", "b"),
        node("MatMul", "b w", "c"),
        node("Softmax", "c"),
    ]
    return models(nodes, ["x"], {"w": noise(rng, 96, 96) / 10}, threads=threads)


def test_a_new_shape_compiles_nothing():
    compiled, reference = network()
    for rows in (8, 9, 31, 256):
        feeds = {"x": noise(rng, rows, 96)}
        assert_close(compiled.run(feeds)["y"], reference.run(feeds)["y"])
    assert len(blocks(compiled, feeds)) == 1


def test_outputs_belong_to_the_caller():
    compiled, _ = models(
        [node("Neg", "x"), node("Shape", "x", "s"), node("Identity", "x", "i")],
        ["x"],
        outputs="y s i",
    )
    x = np.ones(3, "f4")
    first = compiled.run({"x": x})
    first["s"][0] = first["i"][0] = 7
    second = compiled.run({"x": x * 2})
    assert (first["y"].tolist(), second["s"].tolist(), x.tolist()) == ([-1] * 3, [3], [1] * 3)


def test_shapes_that_depend_on_the_data():
    nodes = [
        node("Greater", "x zero", "m"),
        node("NonZero", "m", "i"),
        node("Gather", "x i", "g"),
        node("Size", "g", "n"),
        node("Cast", "n", "f", to=1),
        node("Mul", "g f"),
    ]
    compiled, reference = models(nodes, ["x"], {"zero": np.float32(0)})
    for x in ([1, -1, 2], [1, 2, 3], [-1, -1, -1], [3, 2, -1]):
        feeds = {"x": np.float32(x)}
        assert_close(compiled.run(feeds)["y"], reference.run(feeds)["y"])


def test_an_index_out_of_range_names_the_node(guard_pages):
    compiled, _ = models([node("Gather", "table i")], ["i"], {"table": noise(rng, 50, 40)})
    for index in (50, -51, 2**62):
        with pytest.raises(GraphrunError, match=r"node 'y' \(Gather\)"):
            compiled.run({"i": np.array([0, index])})
    assert compiled.run({"i": np.array([0, -50])})["y"].shape == (2, 40)


def test_random_nodes_are_drawn_on_each_run():
    nodes = [
        node("RandomNormal", "", "a", shape=[9]),
        node("RandomNormal", "", "b", shape=[9]),
        node("Sub", "a b"),
    ]
    compiled, _ = models(nodes, [])
    first, second = compiled.run()["y"], compiled.run()["y"]
    assert first.all()
    assert (first != second).all()


def test_eight_threads_share_one_model():
    compiled, reference = network()
    feeds = [{"x": noise(rng, 40 + count % 5, 96)} for count in range(160)]
    with ThreadPoolExecutor(8) as pool:
        for feed, result in zip(feeds, pool.map(compiled.run, feeds), strict=True):
            assert_close(result["y"], reference.run(feed)["y"])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_has_workers_of_its_own():
    compiled, _ = network()
    feeds = {"x": noise(rng, 300, 96)}
    expected = compiled.run(feeds)["y"]
    if (child := os.fork()) == 0:
        is_right = np.array_equal(compiled.run(feeds)["y"], expected)
        os._exit(0 if is_right and len(list(Path("/proc/self/task").iterdir())) == 2 else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_workers_sleep_and_let_the_interpreter_exit():
    script = """
import sys, time
from tests.compiler.test_engine import *
model, feeds = network(threads=3)[0], {"x": noise(rng, 300, 96)}
before = set(os.listdir("/proc/self/task"))
model.run(feeds)
workers = set(os.listdir("/proc/self/task")) - before
def state(thread):
    return open(f"/proc/self/task/{thread}/stat").read().rpartition(")")[2].split()[0]
while any(state(thread) != "S" for thread in workers):
    time.sleep(0.01)
print(len(workers))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stdout) == (0, "2\n"), done.stderr


def test_without_machine_code_it_says_so_once(monkeypatch):
    def forbidden(*_):
        raise PermissionError("no executable memory")

    monkeypatch.setattr(compiler.engine, "host_for", forbidden)
    with pytest.warns(RuntimeWarning, match="no executable memory") as warnings:
        ran = [check([node("Neg", "x")], {"x": noise(rng, 3)}) for _ in range(2)]
    assert (ran, len(warnings)) == ([["numpy"]] * 2, 1)


@given(
    st.permutations(range(4)),
    st.sampled_from([(24,), (2, 12), (6, 1, 4), (4, 3, 2), (2, 3, 2, 2)]),
    st.sampled_from([1, -1, 2]),
)
def test_reshapes_are_views_exactly_where_numpy_makes_them(order, shape, step):
    array = (
        np.arange(24 * abs(step), dtype=np.int8).reshape(2, 3, 1, -1)[..., ::step].transpose(order)
    )
    strides, expected = reshaped_strides(array.shape, array.strides, shape), array.reshape(shape)
    assert (strides is not None) == np.shares_memory(array, expected)
    if strides:
        np.testing.assert_array_equal(
            np.lib.stride_tricks.as_strided(array, shape, strides), expected
        )


def test_a_weight_that_is_sliced_by_the_input_is_not_kept_in_every_size():
    nodes = [
        node("Shape", "x", "n", start=1),
        node("Slice", "w zero n", "part"),
        node("MatMul", "x part"),
    ]
    compiled, reference = models(nodes, ["x"], {"w": noise(rng, 90, 48), "zero": [0]})
    for depth in range(30, 90):
        feeds = {"x": noise(rng, 2, depth)}
        assert_close(compiled.run(feeds)["y"], reference.run(feeds)["y"])
    assert len(blocks(compiled, feeds)) == 1
    assert profile(compiled, feeds)[0].runner == "pack_panels"


def test_an_input_with_room_to_grow_may_be_an_output_too():
    nodes, row = [node("Concat", "x row", axis=1)], np.float32([[1], [2]])
    compiled, _ = models(nodes, ["x"], {"row": row}, "y x")
    past = row
    for count in range(2, 6):
        present, same = compiled.run({"x": past}).values()
        np.testing.assert_array_equal(same, past)
        np.testing.assert_array_equal(present, row.repeat(count, 1))
        past = present


@pytest.mark.parametrize("op", ["Tile", "Expand", "Reshape"])
@pytest.mark.parametrize("is_constant", [True, False])
def test_an_empty_result_with_vast_sizes_is_refused(op, is_constant):
    x, sizes = np.zeros((1, 1, 1, int(op == "Tile")), "f4"), np.array([1 << 30] * 3 + [0])
    feeds, constants = split_weights(is_constant, {"x": x}, sizes=sizes)
    for model in models([node(op, "x sizes")], feeds, constants):
        if not is_constant:
            assert model.run(feeds | {"sizes": np.minimum(sizes, 2)})["y"].shape == (2, 2, 2, 0)
        with pytest.raises(GraphrunError):
            model.run(feeds)


@pytest.mark.parametrize(
    ("nodes", "constants"),
    [
        ([node("Unsqueeze", "x axes")], {"axes": range(25)}),
        ([node("Reshape", "x sizes")], {"sizes": [1] * 65}),
        ([node("Gather", "x at", "a"), node("Squeeze", "a")], {"at": np.zeros([1] * 26, "i8")}),
        ([node("Gather", "x at")], {"at": np.zeros([1] * 40, "i8")}),
    ],
)
def test_a_result_with_more_axes_than_numpy_allows_is_refused(nodes, constants):
    for model in models(nodes, ["x"], constants):
        with pytest.raises(GraphrunError, match=nodes[0].op):
            model.run({"x": np.ones([1] * 40, "f4")})
