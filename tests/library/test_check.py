"""A new library's check: it catches faults that are planted, and says what it has left out."""

from contextlib import nullcontext

import numpy as np
import pytest

import graphrun
from graphrun import GraphrunError
from graphrun.compiler.ahead import all_blocks
from graphrun.compiler.lowering.emitter import Emitter
from graphrun.library import build, build_library
from graphrun.library.weights_file import WeightsWriter
from graphrun.ops.registry import registered_ops
from tests.library.support import LEVEL, scaling_model
from tests.validation.graphs import model, normal

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def check_of(proto, tmp_path, dims=None):
    loaded = graphrun.load(proto, engine="numpy")
    return build_library(loaded, tmp_path / "net", dims, LEVEL, None, None).check


def change_weights(monkeypatch, change):
    add = WeightsWriter.add
    monkeypatch.setattr(WeightsWriter, "add", lambda writer, x: add(writer, change(x)))


def test_a_library_that_crashes_is_caught(tmp_path, monkeypatch):
    illegal = b"\x0f\x0b\0\0" if LEVEL == "avx2" else bytes(4)
    monkeypatch.setattr(
        "graphrun.library.embedding.loader", type("", (), {"code": lambda _: illegal})
    )
    with pytest.raises(GraphrunError, match="the new library failed, so nothing was written"):
        graphrun.compile(scaling_model(), tmp_path / "net", cpu=LEVEL)
    assert not list(tmp_path.iterdir())


def test_a_model_that_refuses_generated_inputs_needs_a_sample(tmp_path):
    text = "g (int64[4] ids) => (float[4] y) { at = Sub(ids, first) \n y = Gather(table, at) }"
    proto = model(text, first=np.int64(5000), table=normal(3))
    with pytest.raises(GraphrunError, match=r"could not be checked.*-i"):
        graphrun.compile(proto, tmp_path / "net", cpu=LEVEL)
    graphrun.compile(proto, tmp_path / "net", cpu=LEVEL, inputs={"ids": [5000, 5002, 5001, 5000]})
    assert (tmp_path / "net/net.h").exists()


@pytest.mark.parametrize("factor", [1, 1.2])
def test_int8_activations_pass_the_check_but_a_larger_error_does_not(tmp_path, monkeypatch, factor):
    """Each block has an outlier that no weight uses, as a decoder's first token does."""
    nibbles = np.random.default_rng(0).integers(256, size=(48, 2, 16), dtype=np.uint8)
    nibbles[..., 0] = 0x88
    proto = model(
        """g (float[3, 64] x) => (float[3, 48] y) {
            a = Mul(x, gains)
            y = com.microsoft.MatMulNBits
                <K = 64, N = 48, block_size = 32, accuracy_level = 4> (a, nibbles, scales)
        }""",
        domains=', "com.microsoft": 1',
        gains=np.float32([20, *[1] * 31] * 2),
        nibbles=nibbles,
        scales=np.ones(96, np.float32),
    )
    change_weights(monkeypatch, lambda x: x * factor if x.shape == (64,) else x)
    with nullcontext() if factor == 1 else pytest.raises(GraphrunError, match="differs"):
        graphrun.compile(proto, tmp_path / "net", cpu=LEVEL)


def test_an_output_that_rounding_scrambles_is_not_said_to_agree(tmp_path):
    text = """g (float[8, 300] x) => (float[8, 40] y) {
        sums = MatMul(x, w)
        angles = Mul(sums, gain)
        y = Sin(angles)
    }"""
    (gap,) = check_of(model(text, w=normal(300, 40), gain=np.float32(1e6)), tmp_path).gaps
    assert "'y' could not be checked: it differs by over 10%" in gap


@pytest.mark.parametrize("seed", ["", "<seed = 7.0>"])
def test_an_output_that_depends_on_random_numbers_is_checked(tmp_path, monkeypatch, seed):
    text = f"""g (float[3, 40] x) => (float[3, 40] y) {{
        noise = RandomNormalLike {seed} (x)
        y = MatMul(noise, w)
    }}"""
    proto = model(text, w=normal(40, 40))
    assert not check_of(proto, tmp_path).gaps
    change_weights(monkeypatch, lambda x: x * np.float32(1.01) if x.size > 1000 else x)
    with pytest.raises(GraphrunError, match="differs from the numpy engine: the output 'y'"):
        check_of(proto, tmp_path)


def test_random_numbers_in_a_loop_are_checked(tmp_path):
    text = """g (float[6] x) => (float[6] y) {
        y = Loop(trips, "", x) <body = body (int64 i, bool go, float[6] a)
                => (bool again, float[6] b) {
            b, kept = Dropout(a, ratio, training)
            again = Identity(go)
        }>
    }"""
    proto = model(text, trips=np.int64(3), ratio=np.float32(0.2), training=np.array(True))
    assert not check_of(proto, tmp_path).gaps


def test_a_small_table_does_not_keep_the_ids_of_a_large_one_small(tmp_path, monkeypatch):
    text = """g (int64[40] ids, int64[40] kinds) => (float[40] y, float[40] z) {
        rows = Mul(ids, step)
        y = Gather(large, rows)
        places = Mul(kinds, step)
        z = Gather(small, places)
    }"""
    proto = model(text, step=np.int64(70), large=normal(700), small=normal(71))
    assert not check_of(proto, tmp_path).gaps
    change_weights(monkeypatch, lambda x: x + (np.arange(700) > 99) if x.size == 700 else x)
    with pytest.raises(GraphrunError, match="differs from the numpy engine: the output 'y'"):
        check_of(proto, tmp_path)


def test_each_free_size_is_checked_at_several_values(tmp_path):
    text = "g (float[n, height, width] x) => (float[n, height, width] y) { y = Relu(x) }"
    check = check_of(model(text), tmp_path, {"n": (2, 9), "height": (100, 200)})
    assert list(check.sizes) == ["n", "height", "width"] and not check.gaps
    for values in check.sizes.values():
        assert len(set(values) - {0}) > 1 and any(size > 1 and size % 2 for size in values)


def test_the_sizes_meet_the_guards_of_the_model_s_export(tmp_path):
    proto = model("g (float[1, n] x) => (float[1, n] y) { y = Neg(x) }")
    guards = '{"names": [null, "n"], "conditions": ["n % 8 == 0"]}'
    proto.graph.input[0].metadata_props.add(key="graphrun.sizes", value=guards)
    check = check_of(proto, tmp_path)
    assert {96, 128} <= set(check.sizes["n"]) and not check.gaps


def test_a_size_with_no_code_is_a_gap_and_does_not_count_as_checked(tmp_path, monkeypatch):
    def for_long_inputs(graph, target, weights, _, *others):
        return all_blocks(graph, target, weights, {"n": (100, 1000)}, *others)

    monkeypatch.setattr(build, "all_blocks", for_long_inputs)
    check = check_of(model("g (float[1, n] x) => (float[1, n] y) { y = Neg(x) }"), tmp_path)
    assert check.sizes == {"n": [128]}
    assert "no code for 'x' float32[1, 67]" in check.gaps[0] and "only one size" in check.gaps[1]


def test_an_index_into_a_table_of_unknown_size_is_not_left_at_zero(tmp_path):
    text = "g (float[9] x, int64[9] ids) => (float[9] y) { t = Relu(x) \n y = Gather(t, ids) }"
    assert not check_of(model(text), tmp_path).gaps


@pytest.mark.parametrize(
    ("text", "gap"),
    [
        ("(float[n] x) => (float[] y) { y = MatMul(x, w) }", "at only one size of 'n'"),
        ("(int64[9] x) => (float[] y) { at = Mul(x, far) \n y = Gather(w, at) }", "zeros in 'x'"),
        ("(float[9] x) => (float[] y) { y = Div(x, zero) }", "values of 'y' were not checked"),
        (
            "(float[n] x) => (float[] y) { y = Concat <axis = 0> (x, none) }",
            "Appending to 'x' in place was not checked",
        ),
    ],
)
def test_what_the_samples_leave_out_gets_a_warning(tmp_path, text, gap):
    constants = {"far": np.int64(99), "zero": np.float32(0), "none": normal(0)}
    proto = model(f"g {text}", w=normal(20, 4), **constants)
    with pytest.warns(RuntimeWarning, match=gap):
        graphrun.compile(proto, tmp_path / "net", cpu=LEVEL)


def test_a_decoder_is_checked_as_it_appends_in_place(tmp_path, monkeypatch):
    text = """g (float[2, count, 4] x, float[2, past, 4] cache, float[total] mask)
            => (float[2, ?, 4] present, float[2, 4] y) {
        present = Concat <axis = 1> (cache, x)
        y = MatMul(mask, present)
    }"""
    check = check_of(proto := model(text), tmp_path, {"count": (1, 500)})
    assert {37, 38, 39} <= set(check.sizes["total"]) and not check.gaps

    # Only a cache that already has spare room is read with the wrong stride.
    extend = Emitter._extend

    def extend_as_if_full(emitter, buffer):
        past, axis, _ = buffer.continues
        past.capacity = past.whole.shape[axis]
        extend(emitter, buffer)

    monkeypatch.setattr(Emitter, "_extend", extend_as_if_full)
    with pytest.raises(GraphrunError, match=r"'cache' float32\[2, 38, 4\].* differs"):
        check_of(proto, tmp_path, {"count": (1, 500)})


@pytest.mark.parametrize(
    ("factor", "refusal"),
    [(0.5, None), (0.51, "differs.*lowering of 'mine.Halve'"), (None, r"need Python:\n.*Halve")],
)
def test_a_plugin_s_lowering_is_checked_against_its_function(tmp_path, factor, refusal):
    halve = graphrun.op("mine.Halve")(lambda x: x / 2)
    try:
        if factor:
            halve.lowering(lambda b, x: x * factor)
        proto = model("g (float[5] x) => (float[5] y) { y = mine.Halve(x) }", domains=', "mine": 1')
        with pytest.raises(GraphrunError, match=refusal) if refusal else nullcontext():
            graphrun.compile(proto, tmp_path / "net", cpu=LEVEL)
    finally:
        del registered_ops()["mine.Halve"]
