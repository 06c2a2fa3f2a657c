"""A model that was exported for one batch size takes any, or is refused with the node's name."""

import numpy as np
import pytest

import graphrun
from graphrun import GraphrunError
from tests.export.support import assert_all_close, floats, in_onnxruntime, parsed


def ints(name, *values):
    return f"int64[{len(values)}] {name} = {{{', '.join(map(str, values))}}}"


def weights(name, *shape, rows=1):
    """With `rows`, so many equal ones along a new first axis."""
    values = np.tile(floats(*shape, seed=len(name)).ravel(), rows)
    return (
        f"float[{', '.join(map(str, shape))}] {name} = {{{', '.join(map(str, values))}}}".replace(
            "float[1,", f"float[{rows},"
        )
    )


def models(n):
    """Each takes x [n, 4, 6], with n built in wherever an exporter would put it."""
    return {
        "attention with heads in the batch": (
            [ints("heads", 4, 2 * n, 3), ints("rows", 4 * n, 6), ints("back", 4, n, 6)],
            """t = Transpose<perm=[1, 0, 2]>(x) h = Reshape(t, heads)
            q = Transpose<perm=[1, 0, 2]>(h)
            k = Transpose<perm=[1, 2, 0]>(h) s = MatMul(q, k) p = Softmax(s) o = MatMul(p, q)
            u = Transpose<perm=[1, 0, 2]>(o) r = Reshape(u, rows) d = Gemm(r, w)
            v = Reshape(d, back) y = Transpose<perm=[1, 0, 2]>(v)""",
        ),
        "rows of a dense layer": (
            [ints("rows", 4 * n, 6), ints("back", n, 4, -1)],
            "r = Reshape(x, rows) d = Gemm(r, w) y = Reshape(d, back)",
        ),
        "windows": (
            [ints("windows", 2 * n, 2, 6), ints("split", -1, 2, 2, 6), ints("to", n, 4, 6)],
            "a = Reshape(x, windows) s = Softmax<axis=1>(a) c = Reshape(s, split) "
            "y = Reshape(c, to)",
        ),
        "a target that is partly computed": (
            [ints("first", n), ints("rest", 2, 3)],
            "l = Shape<start=1, end=2>(x) t = Concat<axis=0>(first, l, rest) y = Reshape(x, t)",
        ),
        "resize": ([ints("sizes", n, 4, 12)], "y = Resize(x, , , sizes)"),
        "class token": ([weights("token", 1, 1, 6, rows=n)], "y = Concat<axis=1>(token, x)"),
        "positions": ([weights("places", 1, 4, 6, rows=n)], "y = Add(x, places)"),
        "expand": (
            [ints("one", 1), ints("all", n, 4, 6)],
            "m = ReduceMax(x, one) e = Expand(m, all) y = Sub(x, e)",
        ),
        "slice": ([ints("starts", 0, 1), ints("ends", n, 3)], "y = Slice(x, starts, ends)"),
        "initial state": (
            [
                weights("wi", 1, 2, 6),
                weights("wr", 1, 2, 2),
                f"float[1, {n}, 2] h0 = {{{', '.join(['0.5'] * 2 * n)}}}",
            ],
            "t = Transpose<perm=[1, 0, 2]>(x) all, y = RNN<hidden_size=2>(t, wi, wr, , , h0)",
        ),
    }


def model(constants, nodes, n=1):
    listed = ", ".join([weights("w", 6, 6), *constants])
    return parsed(f"g (float[{n}, 4, 6] x) => (y) <{listed}> {{ {nodes} }}")


@pytest.mark.parametrize("old", [1, 2])
@pytest.mark.parametrize("new", ["batch", 6])
@pytest.mark.parametrize("name", models(1))
def test_a_batch_gives_what_single_runs_give(name, old, new):
    fixed = model(*models(old)[name], old)
    x, axis = floats(6, 4, 6, seed=1), int(name == "initial state")
    run = graphrun.load(fixed, engine="numpy").run
    wanted = np.concatenate([run({"x": part})["y"] for part in np.split(x, 6 // old)], axis)
    freed = graphrun.load(fixed, shapes={"x": (new, 4, 6)}).to_onnx()
    assert_all_close(in_onnxruntime(freed, {"x": x}), [wanted], 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("constants", "nodes", "culprit"),
    [
        ([], "m = ReduceMean(x) y = Sub(x, m)", r"'m' \(ReduceMean\)"),
        (["int64 first = {0}"], "r = Relu(x) g = Gather(r, first) y = Neg(g)", r"'g' \(Gather\)"),
        ([ints("first", 0)], "s = Squeeze(x, first) y = Relu(s)", r"'s' \(Squeeze\)"),
    ],
)
def test_a_model_that_mixes_or_drops_samples_is_refused(constants, nodes, culprit):
    with pytest.raises(GraphrunError, match=rf"x:0 from 1 to batch.*{culprit}"):
        graphrun.load(model(constants, nodes), shapes={"x": ("batch", 4, 6)})


def test_an_axis_that_is_no_batch_may_mix():
    fixed = model([ints("heads", 1, 4, 2, 3)], "s = Softmax<axis=1>(x) y = Reshape(s, heads)")
    freed = graphrun.load(fixed, shapes={"x": (1, "length", 6)})
    assert freed.run({"x": floats(1, 9, 6)})["y"].shape == (1, 9, 2, 3)


def test_an_axis_that_weights_depend_on_is_refused():
    with pytest.raises(GraphrunError, match=r"x:2 from 6 to 7.*MatMul"):
        graphrun.load(model([], "y = MatMul(x, w)"), shapes={"x": (1, 4, 7)})


def test_a_mask_that_only_the_first_sample_uses_is_found_out():
    text = """g (float[1, 8] x, int64[1, 8] attention_mask) => (y) <int64[1] first = {0}> {
        row = Gather(attention_mask, first) kept = Cast<to=1>(row) y = Mul(x, kept) }"""
    with pytest.raises(GraphrunError, match="other results than single runs"):
        graphrun.load(parsed(text), shapes=dict.fromkeys(["x", "attention_mask"], ("batch", 8)))
