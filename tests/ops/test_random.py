import numpy as np
import pytest
from onnx import TensorProto, parser
from scipy import stats

import graphrun
from graphrun.ir import Graph, Node
from graphrun.model import profile
from graphrun.ops import is_random
from tests.ops.case import Case, f32, i64, run_op

COUNT = 20_000


def test_normal_draws_have_their_mean_and_scale():
    draws = run_op("RandomNormal", shape=[COUNT], mean=3.0, scale=2.0, seed=1.0)
    assert (draws.mean(), draws.std()) == pytest.approx((3, 2), abs=0.05)


def test_uniform_draws_stay_below_high_when_rounded():
    like = np.empty(COUNT, np.int8)
    draws = run_op("RandomUniformLike", like, low=1.0, high=2.0, dtype=TensorProto.FLOAT16, seed=1)
    assert 1 <= draws.min() < draws.max() < 2
    assert draws.mean(dtype=float) == pytest.approx(1.5, abs=0.01)


def test_bernoulli_follows_its_probabilities():
    draws = run_op("Bernoulli", np.tile(f32([0, 0.2, 1]), (COUNT, 1)), seed=1.0)
    assert draws.mean(0).tolist() == [0, pytest.approx(0.2, abs=0.01), 1]


def test_multinomial_follows_each_row():
    logits = f32([[0, np.log(3), -np.inf], [-np.inf, 500, 500]])
    draws = run_op("Multinomial", logits, sample_size=COUNT, seed=1.0)
    shares = [np.bincount(row, minlength=3) / COUNT for row in draws]
    np.testing.assert_allclose(shares, [[0.25, 0.75, 0], [0, 0.5, 0.5]], atol=0.01)


def test_dropout_in_training_scales_what_it_keeps(engine):
    inputs = np.full(COUNT, 3, np.float32), f32(0.25), np.array(True)
    y, mask = run_op("Dropout", *inputs, outputs=2, seed=1, engine=engine)
    assert mask.mean() == pytest.approx(0.75, abs=0.01)
    np.testing.assert_array_equal(y, 4 * mask)


@pytest.mark.parametrize(("seed", "repeats"), [({"seed": 7.0}, True), ({}, False)])
def test_only_a_seed_makes_runs_repeat(seed, repeats, engine):
    case = Case("RandomNormal", 21, (), {"shape": [8], **seed})
    model = graphrun.load(case.model(), engine=engine)
    assert np.array_equal(model.run()["y0"], model.run()["y0"]) == repeats


def test_a_seeded_node_draws_anew_in_each_pass_of_a_loop(engine):
    body = parser.parse_graph(
        """body (int64 i, bool going) => (bool going, float[2] y) {
            y = RandomUniform<shape = [2], seed = 1.0>()
        }"""
    )
    draws = run_op("Loop", i64(3), None, body=body, engine=engine)
    assert len(np.unique(draws)) == 6


@pytest.mark.parametrize(("op", "law"), [("RandomNormal", "norm"), ("RandomUniform", "uniform")])
def test_draws_follow_their_law_and_are_independent(op, law, engine):
    a, b = (run_op(op, shape=[10 * COUNT], seed=seed, engine=engine) for seed in (1.0, 2.0))
    assert stats.kstest(a, law).pvalue > 0.01
    assert np.abs(np.corrcoef([a[1:], a[:-1], b[1:], b[:-1]]) - np.eye(4)).max() < 0.01


NESTED = """<ir_version: 10, opset_import: ["": 21]>
    g (float[3, 700] x, int64 n) => (double[n, n, 3, ?] y) <float half = {0.5}, bool on = {1}> {
        y = Loop(n, on) <body = outer (int64 i, bool a) => (bool a, double[n, 3, ?] rows) {
            rows = Loop(n, on) <body = inner (int64 j, bool b) => (bool b, double[3, ?] row) {
                drawn = CALL
                row = Cast<to = 11>(drawn)
            }>
        }>
    }"""
CALLS = [
    "RandomNormalLike<SEED, mean = 2.0>(x)",
    "RandomUniform<SEED, shape = [3, 5000], low = -3.0>()",
    "Bernoulli<SEED>(x)",
    "Multinomial<SEED, sample_size = 50>(x)",
    "Dropout<SEED>(x, half, on)",
]
FEEDS = {"x": np.random.default_rng(0).random((3, 700), np.float32), "n": np.array(3)}


def nested(call, engine):
    return graphrun.load(parser.parse_model(NESTED.replace("CALL", call)), engine=engine)


@pytest.mark.parametrize("call", CALLS)
def test_with_a_seed_both_engines_draw_the_same_numbers_in_nested_loops(call):
    call = call.replace("SEED", "seed = 5" if "Dropout" in call else "seed = -5.5")
    compiled, reference = nested(call, "compiled"), nested(call, "numpy")
    np.testing.assert_allclose(compiled.run(FEEDS)["y"], reference.run(FEEDS)["y"], 2e-7)
    assert "numpy" not in [timing.runner for timing in profile(compiled, FEEDS)]


@pytest.mark.parametrize("call", CALLS)
def test_without_a_seed_each_run_and_iteration_draws_anew(call, engine):
    model = nested(call.replace("<SEED>", "").replace("SEED, ", ""), engine)
    rows = np.concatenate([model.run(FEEDS)["y"].reshape(9, -1) for _ in range(2)])
    assert len(np.unique(rows, axis=0)) == 18


@pytest.mark.parametrize(
    ("op", "inputs", "cause"),
    [
        ("Bernoulli", [f32([0.5, np.nan])], "its probabilities must lie between 0 and 1"),
        ("Multinomial", [f32([[0, 1], [-np.inf] * 2])], "log-probability must be finite"),
        ("Dropout", [f32([1]), f32(1.5), np.array(True)], "at least 0 and below 1, not 1.5"),
    ],
)
def test_impossible_chances_are_refused(op, inputs, cause, engine):
    with pytest.raises(graphrun.GraphrunError, match=cause):
        run_op(op, *inputs, engine=engine)


def branching(node):
    branch = Graph((node,), (), node.outputs)
    return Node("If", ("c",), ("z",), {"then_branch": branch, "else_branch": branch})


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        (Node("Relu", ("x",), ("y",)), False),
        (Node("RandomNormalLike", ("x",), ("y",)), True),
        (Node("Dropout", ("x", "ratio"), ("y",)), False),
        (Node("Dropout", ("x", "", "fed"), ("y",)), True),
        (Node("Dropout", ("x", "", "on"), ("y",)), True),
        (Node("Dropout", ("x", "", "off"), ("y",)), False),
        (Node("Dropout", ("x",), ("y",), opset=10), False),
        (Node("Dropout", ("x",), ("y",), opset=6), True),
        (Node("Dropout", ("x",), ("y",), {"is_test": 1}, opset=6), False),
    ],
)
def test_is_random_at_any_depth(node, expected):
    constants = {"on": np.array(True), "off": np.array(False)}
    assert is_random(node, constants) == expected
    assert is_random(branching(branching(node)), constants) == expected
