import re

import numpy as np
import onnx
import pytest

from graphrun import GraphrunError
from graphrun.quantizer import clock, quantize, ranking, run, runtimes, speed, trials
from graphrun.validation.benchmark import Times
from graphrun.validation.references import Failure
from tests.quantizer import models
from tests.quantizer.models import (
    error,
    error_in_onnxruntime,
    model_of,
    noise,
    stored_dtypes,
    touchy,
)

X = {"x": noise(20, 64)}


@pytest.mark.parametrize("probes", [256, 2])
def test_only_the_weight_that_matters_is_kept(monkeypatch, probes):
    monkeypatch.setattr(ranking, "_MOST_PROBES", probes)
    small = quantize(touchy(), X, to="int8", max_error=0.02)
    assert stored_dtypes(small) == {"first": "int8", "second": "float16", "third": "int8"}
    assert 0.001 < error(touchy(), small, X) <= 0.02
    assert error_in_onnxruntime(touchy(), small.to_onnx(), X) <= 0.02


def test_activations_are_quantized_where_the_bound_leaves_room():
    source, feeds = models.residual()

    def ops(bound):
        return models.ops(quantize(source, feeds, to="int8", max_error=bound))

    with pytest.warns(UserWarning, match=r"without VNNI, ([2-9]|\d\d+) int8 products can saturate"):
        assert {"QuantizeLinear", "MatMulInteger"} <= ops(0.1)
    assert "MatMulInteger" not in ops(0.002)


def test_a_shared_table_is_stored_once_in_int4():
    source, feeds = models.language()
    proto = quantize(source, feeds, to="int4", max_error=0.3).to_onnx()
    assert {"MatMulNBits", "GatherBlockQuantized"} <= {node.op_type for node in proto.graph.node}
    assert sum(len(x.raw_data) for x in proto.graph.initializer) < 0.18 * source.ByteSize()
    assert error_in_onnxruntime(source, proto, feeds) <= 0.3


def test_what_would_overflow_float16_stays_in_float32():
    text = """g (float[n, 64] x) => (float[n, 64] y) {
        a = MatMul(x, w) p = Mul(a, a) m = ReduceMean<axes=[1]>(p) r = Sqrt(m) y = Div(a, r) }"""
    source = model_of(text, w=noise(64, 64) * 50)
    half = quantize(source, X, to="float16")
    assert error(source, half, X) < 0.002
    assert stored_dtypes(half) == {"w": "float16"} and half.run(X)["y"].dtype == np.float32
    assert half.run(X, ["p"])["p"].dtype == np.float32


def test_what_would_cancel_in_float16_is_found_by_its_effect():
    text = """g (float[n, 64] x) => (float[n, 64] y) {
        positive = Greater(x, zero) mask = Cast<to=1>(positive) a = MatMul(x, w) r = Mul(a, mask)
        b = Add(r, big) c = Sub(b, big) d = Tanh(c) y = Add(d, mask) }"""
    source = model_of(text, w=(64, 64), big=np.float32(3000), zero=np.float32(0))
    half = quantize(source, X, to="float16", max_error=0.01)
    dtypes = [value.dtype.name for value in half.run(X, ["b", "d"]).values()]
    assert error(source, half, X) < 0.01 and dtypes == ["float32", "float16"]


def test_float16_holds_for_masks_and_sizes_that_it_has_not_seen():
    source, feeds = models.language()
    half = quantize(source, feeds, to="float16")
    assert error(source, half, feeds | {"seen": np.zeros(24, bool)}) < 0.01
    text = """g (float[n, 1] x) => (float[n, 1] y, int64[1] last) {
        y = Tanh(x) s = Shape<end=1>(x) f = Cast<to=1>(s) g = Sub(f, one) last = Cast<to=7>(g) }"""
    half = quantize(model_of(text, one=np.float32(1)), {"x": noise(4, 1)}, to="float16")
    assert half.run({"x": noise(5002, 1)})["last"] == 5001


def test_a_bound_that_cannot_be_met_gets_one_that_can():
    with pytest.raises(
        GraphrunError, match=r"no model in int8 .* within an error of 1e-05%"
    ) as caught:
        quantize(touchy(), X, to="int8", max_error=1e-7)
    for offer in re.findall(r"the error is ([\d.]+)%", str(caught.value)):
        bound = float(offer) / 100 * 1.1
        assert error(touchy(), quantize(touchy(), X, to="int8", max_error=bound), X) <= bound
    assert "in float16, at 0.50" in str(caught.value)


@pytest.mark.parametrize("target", ["int8", "int4"])
def test_a_branch_that_no_sample_takes_is_not_rounded_unchecked(target):
    text = """g (float[20, 64] x, bool flag) => (float[20, 64] y) {
        y = If(flag) <
            then_branch = t () => (float[20, 64] r) { r = MatMul(x, used) },
            else_branch = e () => (float[20, 64] r) { r = MatMul(x, idle) }>
    }"""
    source, feeds = model_of(text, used=(64, 64), idle=(64, 64)), {"x": noise(20, 64)}
    with pytest.warns(UserWarning, match="never reach 1 weight, such as 'idle'"):
        small = quantize(source, feeds | {"flag": True}, to=target)
    assert error(source, small, feeds | {"flag": np.array(False)}) < 1e-3
    assert error(source, small, feeds | {"flag": np.array(True)}) > 1e-3


def test_it_warns_of_what_it_could_not_check(monkeypatch):
    source, feeds = models.branching()
    with pytest.warns(UserWarning, match="'x' had to be generated"):
        quantize(touchy(), to="float16", random=True)
    monkeypatch.setattr(runtimes, "run_in_onnxruntime", lambda *_: [Failure("crashes")])
    with pytest.warns(UserWarning, match="not checked in onnxruntime, .* crashes"):
        quantize(source, feeds, to="int8")


@pytest.mark.parametrize(
    ("body", "settings", "message"),
    [
        ("y = MatMul(x, w)", {"to": "int"}, "not to 'int'. Did you mean"),
        ("y = MatMul(x, w)", {"to": "int8", "max_error": float("nan")}, "such as 0.03"),
        ("y = Neg(x)", {"to": "int4"}, "no float weights"),
        ("y = MatMul(x, w)", {"to": "int8", "max_error": 3}, "For 3%, give 0.03"),
        ("y = MatMul(x, w)", {"to": "int8", "min_agreement": 99}, "such as 0.99"),
        ("y = MatMul(x, w)", {"to": "int8", "max_drop": 0.1}, "go together"),
        (
            "y = MatMul(x, w)",
            {"to": "int8", "metric": lambda run: [1], "max_drop": 0},
            "one number",
        ),
        ("y = MatMul(x, w)", {"to": "int8", "time_budget": -1}, "time_budget must be at least 0"),
        ("y = MatMul(x, w)", {"to": "int8", "inputs": None}, "has none for 'x'.*--random"),
    ],
)
def test_it_refuses_with_the_cause(body, settings, message):
    source = model_of(f"g (float[n, 64] x) => (float[n, 64] y) {{ {body} }}", w=(64, 64))
    with pytest.raises(GraphrunError, match=message):
        quantize(source, **{"inputs": X, **settings})


@pytest.mark.parametrize("target", ["int8", "int4"])
def test_a_float16_source_keeps_its_edges_and_never_grows(target):
    text = """g (float16[n, 64] x) => (float16[n, 64] y) {
        a = MatMul(x, first) b = MatMul(a, second) y = MatMul(b, third) }"""
    weights = {x.name: onnx.numpy_helper.to_array(x) for x in touchy().graph.initializer}
    source = model_of(text, **{name: x.astype(np.float16) for name, x in weights.items()})
    feeds = {"x": X["x"].astype(np.float16)}
    small = quantize(source, feeds, to=target, max_error=0.02)
    assert small.run(feeds)["y"].dtype == np.float16 and 0 < error(source, small, feeds) <= 0.02
    dtypes = stored_dtypes(small)
    assert dtypes["second"] == "float16" and dtypes["first"].endswith("int8")


@pytest.mark.parametrize("target", ["float16", "int8"])
def test_a_model_with_noise_is_checked_on_fixed_noise_and_stays_random(target):
    text = """g (float[n, 64] x) => (float[n, 64] y) {
        a = MatMul(x, w) r = RandomNormalLike<scale=0.3>(a) b = Add(a, r) y = MatMul(b, v) }"""
    small = quantize(model_of(text, w=(64, 64), v=(64, 64)), X, to=target)
    assert stored_dtypes(small) == {"w": target, "v": target}
    assert (small.run(X)["y"] - small.run(X)["y"]).std() == pytest.approx(0.3 * 2**0.5, rel=0.2)


def test_a_runtime_that_misses_the_bound_joins_the_search(monkeypatch):
    def saturating(model, runs):
        proto = model.to_onnx()
        factor = 1 + any(node.op_type == "MatMulInteger" for node in proto.graph.node)
        return [[y * factor for y in models.in_onnxruntime(proto, feeds)] for feeds in runs]

    monkeypatch.setattr(runtimes, "run_in_onnxruntime", saturating)
    small = quantize(
        model_of("g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=(64, 64)),
        X,
        to="int8",
    )
    assert stored_dtypes(small) == {"w": "int8"} and "MatMulInteger" not in models.ops(small)


@pytest.mark.parametrize(("seconds", "is_kept"), [(0.5, True), (2, False)])
def test_int8_arithmetic_stays_only_if_it_is_faster(monkeypatch, seconds, is_kept):
    monkeypatch.setattr(run, "_TIMED_FLOPS", 0)
    monkeypatch.setattr(speed, "session_run", lambda *_: None)
    monkeypatch.setattr(speed, "take_turns", lambda *_: [Times([[1]]), Times([[seconds]])])
    small = quantize(*models.residual(), to="int8", max_error=0.1)
    assert ("QuantizeLinear" in models.ops(small)) == is_kept


@pytest.mark.parametrize("budget", [0, 25, 40, 1000])
def test_a_time_budget_gives_the_best_model_so_far(monkeypatch, recwarn, budget):
    """Here each trial and each check takes 5 seconds, and nothing else takes any."""
    now, stages, measure = [0.0], [], trials.Trials._measure

    def slowly(*arguments):
        now[0] += 5
        return measure(*arguments)

    monkeypatch.setattr(trials.Trials, "_measure", slowly)
    monkeypatch.setattr(clock.Clock, "elapsed", property(lambda _: now[0]))
    settings = {"time_budget": budget, "progress": lambda stage, done: stages.append(stage)}
    small = quantize(touchy(), X, to="int8", max_error=0.02, **settings)
    assert error(touchy(), small, X) <= 0.02 and now[0] <= max(budget + 5, 10)
    assert stored_dtypes(small)["first"] == ("int8" if budget else "float16")
    if budget in (0, 1000):
        assert any("cut the search short" in str(x.message) for x in recwarn) == (budget == 0)
    assert not budget or any(re.search(r"about \d+ s left", stage) for stage in stages)


def test_a_float16_table_is_quantized_once_for_all_its_readers():
    text = """g (int64[n] ids) => (float16[n, 96] y) {
        e = Gather(table, ids) t = Transpose(table) y = MatMul(e, t) }"""
    source = model_of(text, table=noise(96, 64).astype(np.float16))
    proto = quantize(source, {"ids": np.arange(20)}, to="int8").to_onnx()
    assert proto.ByteSize() < 0.7 * source.ByteSize()
