"""What a benchmark reports and in which order it runs, but never how long anything takes."""

import itertools

import numpy as np
import pytest

import graphrun
from graphrun.validation.benchmark import ROUNDS, Baseline, Times, benchmark, take_turns
from tests.validation.graphs import model


def test_the_runtimes_take_turns_after_a_run_that_is_not_timed():
    calls = []
    first, second = take_turns([lambda: calls.append("a"), lambda: calls.append("b")], 0.005)
    assert "".join(name for name, _ in itertools.groupby(calls)) == "ab" * (1 + ROUNDS)
    assert (first.count, second.count) == (calls.count("a") - 1, calls.count("b") - 1)


def test_the_ratio_is_of_medians_and_its_spread_is_by_round():
    ours, theirs = Times([[1, 1, 90], [3, 3]]), Times([[4, 4], [4, 4, 0.1]])
    assert ours.ratio_to(theirs) == pytest.approx((0.75, 0.25, 0.75))


@pytest.mark.parametrize(
    ("text", "x"),
    [
        ("g (float[2] x) => (bfloat16[2] y) { y = Cast<to = 16>(x) }", np.ones(2, np.float32)),
        ("g (bfloat16[2] x) => (float[2] y) { y = Cast<to = 1>(x) }", np.ones(2, "bfloat16")),
        ("g (string[1] x) => (string[1] y) { y = Identity(x) }", np.array(["é"], object)),
        ("g (float[2] x) => (seq(float) y) { y = SplitToSequence(x) }", np.ones(2, np.float32)),
    ],
)
def test_every_kind_of_value_reaches_onnxruntime_and_comes_back(text, x):
    result = benchmark(graphrun.load(model(text), threads=1), {"x": x}, seconds=0)
    assert isinstance(result.baseline, Baseline)
    assert (result.threads, result.baseline.error, result.baseline.times.count) == (1, 0, ROUNDS)
