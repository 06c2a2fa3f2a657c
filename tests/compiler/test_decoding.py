"""Attention over a cache, and a cache that grows in place."""

import itertools
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphrun import GraphrunError, Model
from graphrun.compiler.memory import address_of, view_at
from graphrun.ir import Graph, Program, TensorType
from graphrun.model import profile
from tests.compiler.support import assert_close, blocks, check, models, node, noise, rngs

rng = np.random.default_rng(0)
flags = st.booleans()
MICROSOFT = {"opset": 1}


def appending():
    nodes = [node("Concat", "past new", "present", axis=2), node("ReduceSum", "present")]
    cache = TensorType(np.dtype("f4"), (2, 3, "rows", 8))
    graph = Graph(tuple(nodes), ("past", "new"), ("present", "y"), {}, {"past": cache})
    return Model(Program(graph, {"": 21}), engine="compiled")


def step(model, past, count=1):
    new = noise(rng, 2, 3, count, 8)
    expected = np.concatenate([past, new], axis=2)
    results = model.run({"past": past, "new": new})
    np.testing.assert_array_equal(results["present"], expected)
    assert_close(results["y"], expected.sum(keepdims=True), 1e-4)
    return results["present"]


def test_a_cache_grows_in_place_and_what_the_caller_holds_never_changes():
    model, past, held, moves = appending(), np.zeros((2, 3, 0, 8), "f4"), [], 0
    for _ in range(300):
        present = step(model, past)
        moves += not np.shares_memory(present, past)
        held.append((present, present.copy()))
        past = present
    assert moves < 6
    assert all(np.array_equal(array, copy) for array, copy in held)


@given(
    st.lists(
        st.tuples(st.integers(0, 99), st.sampled_from(["go", "cut", "edit", "copy"])), max_size=30
    )
)
def test_any_cache_can_be_continued_again_as_in_beam_search(moves):
    model = appending()
    held = [step(model, step(model, noise(rng, 2, 3, 4, 8)))]
    copies = [held[0].copy()]
    for number, how in moves:
        past = held[number % len(held)]
        if how == "edit":
            past = step(model, past.copy())  # A first result shares nothing, so it is writable.
            past[:, :, 0] = number
        past = {"cut": past[:, :, : past.shape[2] - 1], "copy": past[[1, 0]]}.get(how, past)
        held.append(step(model, past, count=1 + number % 3))
        copies.append(held[-1].copy())
    assert all(map(np.array_equal, held, copies))


@pytest.mark.parametrize("counts", [(1, 1, 1), (1, 0, 0), (124, 0, 0)])
def test_a_result_is_either_read_only_or_shares_no_memory(counts):
    model, results = appending(), [noise(rng, 2, 3, 4, 8)]
    for count in counts:
        results.append(step(model, results[-1], count))
    assert np.shares_memory(*results[-2:])
    for first, second in itertools.permutations(results, 2):
        assert not (first.flags.writeable and np.shares_memory(first, second))


@pytest.mark.parametrize("axis", [0, 1])
def test_spare_room_follows_the_size_of_the_cache(axis):
    types = {"past": TensorType(np.dtype("f4"), (None, None))}
    graph = Graph((node("Concat", "past new", axis=axis),), ("past", "new"), ("y",), {}, types)
    compiled = Model(Program(graph, {"": 21}), engine="compiled")
    past = row = np.expand_dims(np.ones(70_000, "f4"), axis)
    moves = 0
    for _ in range(60):
        present = compiled.run({"past": past, "new": row})["y"]
        assert getattr(present.base, "nbytes", present.nbytes) <= 1.5 * present.nbytes
        moves, past = moves + (not np.shares_memory(past, present)), present
    assert moves < 15 and past.all()
    start = compiled.run({"past": np.split(past, [2], axis)[0], "new": row})["y"]
    assert start.base.nbytes <= 1.5 * start.nbytes


def test_a_cache_that_grows_in_place_takes_no_turn_of_python_s():
    model, past, calls = appending(), noise(rng, 2, 3, 4, 8), []
    for _ in range(4):
        past = step(model, past)
    feeds = {"past": past, "new": np.ones((2, 3, 1, 8), "f4")}
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    present = model.run(feeds)["present"]
    sys.setprofile(None)
    assert calls == ["run", "attempt"] and np.shares_memory(present, past)
    whole = weakref.ref(present.base)
    del past, feeds, present
    assert whole() is None


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :, ::2],
        lambda x: x[:, :, 1:],
        lambda x: x[:, :, :0],
        lambda x: x.base,
        lambda x: x.view("i4").view("f4"),
        lambda x: x[:, ::-1],
        lambda x: x.base.reshape(2, 3, 8, -1)[:, :, :5, :8],
        lambda x: np.broadcast_to(x[:1], x.shape),
    ],
)
def test_another_view_of_a_cache_s_buffer_is_not_taken_for_the_cache(view):
    model, past = appending(), noise(rng, 2, 3, 4, 8)
    for _ in range(4):
        past = step(model, past)
    unused = view_at(address_of(past), past.dtype, past.base.shape)[:, :, past.shape[2] :]
    unused[...], copy = 7, past.copy()
    step(model, view(past))
    np.testing.assert_array_equal(step(model, past)[:, :, :-1], copy)


def test_a_cache_that_is_wrapped_anew_still_grows_in_place():
    model, past, moves = appending(), noise(rng, 2, 3, 4, 8), 0
    for _ in range(20):
        present = step(model, np.asarray(memoryview(past)))
        moves, past = moves + (not np.shares_memory(present, past)), present
    assert moves == 2


def test_threads_that_extend_one_cache_at_once_each_get_their_own_rows():
    model, past = appending(), noise(rng, 2, 3, 4, 8)

    def extended(number):
        return model.run({"past": past, "new": np.full((2, 3, 1, 8), number, "f4")})["present"]

    with ThreadPoolExecutor(4) as pool:
        for _ in range(50):
            results = list(pool.map(extended, range(4)))
            assert [set(each[:, :, -1].flat) for each in results] == [{0}, {1}, {2}, {3}]
            past = next((x for x in results if np.shares_memory(x, past)), results[0])


def test_a_cache_outlives_its_model_and_serves_another():
    present = step(first := appending(), step(first, noise(rng, 2, 3, 4, 8)))
    copy = present.copy()
    del first
    step(appending(), present)
    np.testing.assert_array_equal(present, copy)


def spelled_out():
    """As PyTorch exports it: shared heads are repeated, and the keys are scaled."""
    nodes = [node("Concat", "past new", "present", axis=2), node("Shape", "present", "n", start=2)]
    nodes += [
        node("Unsqueeze", "present two", "spread"),
        node("Concat", "copies n", "five", axis=0),
        node("Expand", "spread five", "repeated"),
        node("Concat", "heads n", "four", axis=0),
        node("Reshape", "repeated four", "values"),
        node("Transpose", "values", "across", perm=[0, 1, 3, 2]),
        node("Mul", "across scale", "keys"),
        node("MatMul", "q keys", "scores"),
        node("Softmax", "scores", "weights"),
        node("MatMul", "weights values"),
    ]
    constants = {"two": [2], "copies": [1, 2, 3], "heads": [1, 6], "scale": np.float32(0.3)}
    return models(nodes, ["q", "past", "new"], constants, "y present")


def test_a_token_reads_the_cache_where_it_lies(each_cpu):
    compiled, reference = spelled_out()
    past = noise(rng, 1, 2, 9, 20)
    for _ in range(20):
        feeds = {"q": noise(rng, 1, 6, 1, 20), "past": past, "new": noise(rng, 1, 2, 1, 20)}
        results = compiled.run(feeds)
        assert_close(results["y"], reference.run(feeds)["y"])
        past = results["present"]
    ran = [timing.runner for timing in profile(compiled, feeds)]
    assert ran == ["elementwise"] * 2 + ["attention_in_place"]
    assert len(blocks(compiled, feeds)) <= 2


@given(
    rngs, st.sampled_from([1, 5]), st.sampled_from([0, 7]), flags, flags, flags, st.integers(-1, 3)
)
def test_group_query_attention(rng, count, before, is_ragged, is_packed, rotates, window):
    total = before + count
    lengths = np.maximum(total - rng.integers(0, 3, 2) * is_ragged, count if before else 1)
    feeds = {
        "q": noise(rng, 2, count, (8 if is_packed else 4) * 16),
        "k": noise(rng, 2, count, 2 * 16),
        "past": noise(rng, 2, 2, before, 16),
        "last": np.int32(lengths - 1),
        "total": np.int32(total),
    }
    inputs = f"q {'_ _' if is_packed else 'k k'} past past last total cos sin"
    settings = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": int(rotates), "softcap": 9.0}
    settings |= {"local_window_size": window or -1, "rotary_interleaved": count % 2}
    op = node("com.microsoft.GroupQueryAttention", inputs, "y keys values", **MICROSOFT, **settings)
    constants = {"cos": noise(rng, 20, 4), "sin": noise(rng, 20, 4)}
    assert "numpy" not in check([op], feeds, constants, "y keys values", tolerance=1e-5)


@pytest.mark.parametrize("mask", [[9, 4], [9, 8, 1, 3], [[1] * 9, [1] * 5 + [0] * 4]])
@pytest.mark.parametrize("op", ["Attention", "MultiHeadAttention"])
def test_onnxruntime_s_attention(op, mask):
    feeds = {"x": noise(rng, 2, 3, 24), "mask": np.int32(mask), "past": noise(rng, 2, 2, 2, 6, 12)}
    inputs, outputs = "x w b mask past", "y keys"
    if op == "MultiHeadAttention":
        inputs, outputs, feeds["past"] = "x x x b mask _ past past", "y keys v", feeds["past"][0]
    attention = node(
        f"com.microsoft.{op}", inputs, outputs, **MICROSOFT, num_heads=2, unidirectional=1
    )
    constants = {"w": noise(rng, 24, 72) / 4, "b": noise(rng, 72)}
    assert "numpy" not in check([attention], feeds, constants, outputs, tolerance=1e-5)


@given(rngs, st.sampled_from(["linear", "circular"]), st.integers(1, 3), flags, flags)
def test_a_cache_of_fixed_size(rng, mode, count, interleaved, is_causal):
    nodes = [
        node("RotaryEmbedding", "q cos sin places", "r", opset=23, interleaved=int(interleaved)),
        node("TensorScatter", "cache r starts", "keys", opset=24, mode=mode),
        node("Attention", "r keys keys _ _ _ counts", opset=24, is_causal=int(is_causal)),
    ]
    starts = rng.integers(0, 9 if mode == "circular" else 7, 2)
    feeds = {"q": noise(rng, 2, 2, count, 8), "cache": noise(rng, 2, 2, 9, 8), "starts": starts}
    feeds |= {"places": starts[:, None] + np.arange(count), "counts": rng.integers(0, 10, 2)}
    constants = {"cos": noise(rng, 12, 4), "sin": noise(rng, 12, 4)}
    assert "numpy" not in check(nodes, feeds, constants, "y keys", tolerance=1e-5)


def test_rows_that_do_not_fit_are_refused(guard_pages):
    compiled, _ = models([node("TensorScatter", "cache new at", opset=24)], ["cache", "new", "at"])
    for start in (-1, 8, 2**63 - 1):
        feeds = {"cache": noise(rng, 1, 9, 8), "new": noise(rng, 1, 2, 8), "at": [start]}
        with pytest.raises(GraphrunError, match="between 0 and 7"):
            compiled.run(feeds)
