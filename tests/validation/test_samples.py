import pytest

import graphrun
from graphrun.model import loaded
from graphrun.validation.samples import Sampler
from tests.validation.graphs import model


def shapes(proto, count=None, **dims):
    graph = loaded(graphrun.load(proto)).graph
    return [case.feeds["x"].shape for case in Sampler(graph, {}, count, 0, dims).cases()]


FREE = model("g (float[batch, length] x) => (float[batch, length] y) { y = Neg(x) }")


def test_each_symbolic_dimension_takes_several_sizes():
    batches, lengths = zip(*shapes(FREE, 4), strict=True)
    assert len(set(batches)) > 2
    assert len(set(lengths)) == 4


def test_a_chosen_size_holds_in_every_sample():
    assert {length for _, length in shapes(FREE, length=5)} == {5}


def test_sizes_that_the_model_refuses_are_skipped():
    text = (
        "g (float[1, 1, h, w] x) => (float[1, 64, a, b] y) { y = SpaceToDepth<blocksize = 8>(x) }"
    )
    assert len(set(shapes(model(text), 3))) == 3


def test_fixed_sizes_need_one_sample():
    assert shapes(model("g (float[2] x) => (float[2] y) { y = Neg(x) }")) == [(2,)]


def test_a_fault_at_one_size_is_found_and_the_seed_is_told(plant):
    plant("Neg", lambda y, x: x if x.shape[1] % 2 else y)
    report = graphrun.validate(FREE, seed=7)
    assert report.findings[0].sample == 1
    assert "3 samples generated from seed 7" in str(report)


def test_a_model_that_cannot_run_is_refused_before_any_node_is_checked():
    text = "g (float[4] x) => (float[3] y) { a = Neg(x) y = Reshape(a, three) }"
    stages = []
    with pytest.raises(graphrun.GraphrunError, match=r"node 'y' \(Reshape\) failed"):
        graphrun.validate(model(text, three=[3]), progress=lambda *stage: stages.append(stage))
    assert not stages


@pytest.mark.parametrize("option", [{"samples": 0}, {"rtol": -1}, {"atol": float("nan")}])
def test_senseless_options_are_refused(option):
    with pytest.raises(graphrun.GraphrunError, match="must be"):
        graphrun.validate(FREE, **option)
