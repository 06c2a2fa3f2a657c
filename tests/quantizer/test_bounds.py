"""Each kind of output gets a bound that means something, and that holds on new samples."""

import numpy as np
import onnx
import pytest

import graphrun
from graphrun import GraphrunError, quantize
from graphrun.model import loaded
from graphrun.quantizer.bounds import Bounds
from graphrun.quantizer.comparison import difference, expected_change
from graphrun.quantizer.outputs import ComparedOutput, describe_outputs
from graphrun.quantizer.report import least_agreement
from tests.quantizer.models import model_of, noise, ops, stored_dtypes

HIDDEN = "a = MatMul(x, w) h = Tanh(a) s = MatMul(h, v)"
NEW = {"x": noise(20_000, 64, seed=9)}


def classifier(tail="logits = Identity(s)", outputs="float[n, 2] logits"):
    text = f"g (float[n, 64] x) => ({outputs}) {{ {HIDDEN} {tail} }}"
    return graphrun.load(model_of(text, w=(64, 128), v=(128, 2)))


def agreement(source, small, feeds):
    old, new = (next(iter(model.run(feeds).values())) for model in (source, small))
    return np.mean(old == new if old.ndim == 1 else old.argmax(1) == new.argmax(1))


def one_by_one(count):
    return [{"x": row[None]} for row in noise(count, 64)]


@pytest.mark.parametrize("bound", [0.9, 0.98, 0.995])
@pytest.mark.parametrize(
    "ending", [(), ("label = ArgMax<axis=1, keepdims=0>(s)", "int64[n] label")]
)
def test_the_agreement_holds_on_new_samples_though_few_were_given(ending, bound):
    source = classifier(*ending)
    small = quantize(source, {"x": noise(100, 64)}, to="int4", min_agreement=bound)
    assert bound <= agreement(source, small, NEW) < 1


def test_a_looser_agreement_gives_a_smaller_model():
    def size(bound):
        small = quantize(classifier(), {"x": noise(200, 64)}, to="int4", min_agreement=bound)
        return small.to_onnx().ByteSize()

    assert size(0.85) < 0.7 * size(0.99)


def test_by_default_a_near_tie_does_not_keep_a_classifier_large():
    """Scores near zero have a huge relative error, which a bound on each input would forbid."""
    source = classifier()
    quiet = NEW["x"][np.abs(source.run(NEW)["logits"]).max(1).argmin()]
    inputs = [*one_by_one(80), {"x": quiet[None]}]
    small = quantize(source, inputs, to="int8")
    assert stored_dtypes(small)["w"].endswith("int8") and agreement(source, small, NEW) >= 0.99
    with pytest.raises(GraphrunError, match="within an error of 5%"):
        quantize(source, inputs, to="int8", max_error=0.05)


def test_labels_beside_a_float_output_are_bounded():
    text = """g (float[n, 64] x) => (int64[n] label, float[n, 64] y) {
        s = MatMul(x, w) label = ArgMax<axis=1, keepdims=0>(s) y = MatMul(x, v) }"""
    source, feeds = graphrun.load(model_of(text, w=(64, 64), v=(64, 64))), {"x": noise(500, 64)}
    small = quantize(source, feeds, to="int4", max_error=0.1)
    assert agreement(source, small, feeds) >= 0.9


@pytest.mark.parametrize("axis", [1, 2])
def test_scores_beside_pixel_coordinates_survive(axis):
    turn = "Identity" if axis == 1 else "Transpose<perm=[0, 2, 1]>"
    text = f"""g (float[1, 16, 40] x) => (float[1, a, b] y) {{
        c = Conv(x, w, bias) r = Reshape(c, sizes) d = Neg(r) y = {turn}(d) }}"""
    units = np.float32([100, 0.05]).repeat(4)
    weights = {"w": noise(8, 16, 1) * units[:, None, None] / 4, "bias": units * 4}
    source = graphrun.load(model_of(text, **weights, sizes=np.array([1, 8, 40])))
    feeds = {"x": noise(1, 16, 40, seed=2)}
    small = quantize(source, feeds, to="int8")
    old, new = (model.run(feeds)["y"].take(range(4, 8), axis) for model in (source, small))
    assert np.linalg.norm(new - old) <= 0.05 * np.linalg.norm(old)


@pytest.mark.parametrize(("max_drop", "has_int4"), [(0.001, False), (0.2, True)])
def test_a_metric_loses_no_more_than_max_drop(max_drop, has_int4):
    source = classifier()
    truth = source.run(NEW)["logits"].argmax(1)[:2000]

    def accuracy(run):
        return np.mean(run({"x": NEW["x"][:2000]})["logits"].argmax(1) == truth)

    small = quantize(source, one_by_one(8), to="int4", metric=accuracy, max_drop=max_drop)
    assert 1 - accuracy(small.run) <= max_drop + 1e-9
    assert (small.to_onnx().ByteSize() < 7000) == has_int4


def test_a_few_samples_are_not_trusted_with_int8_arithmetic():
    def lowered(count):
        return ops(quantize(classifier(), one_by_one(count), to="int8", min_agreement=0.9))

    assert "MatMulInteger" in lowered(60) - lowered(8)


def test_agreement_needs_predictions():
    text = "g (float[n, 64] x) => (float[n, 1] y) { y = MatMul(x, w) }"
    with pytest.raises(GraphrunError, match="no output holds either"):
        quantize(model_of(text, w=(64, 1)), one_by_one(2), to="int8", min_agreement=0.9)


@pytest.mark.parametrize(
    ("body", "weights", "axis"),
    [
        ("y = MatMul(x, w)", {"w": (64, 8)}, None),
        (f"{HIDDEN} y = Identity(s)", {"w": (64, 32), "v": (32, 32)}, None),
        (f"{HIDDEN} y = Add(s, b)", {"w": (64, 32), "v": (32, 5), "b": (5,)}, 1),
        (f"{HIDDEN} y = Identity(s)", {"w": (64, 32), "v": (32, 1)}, None),
        (f"{HIDDEN} y = Sigmoid(s)", {"w": (64, 32), "v": (32, 1)}, 1),
        ("r = Reshape(x, z) y = Softmax<axis=1>(r)", {"z": np.array([-1, 4, 4, 4])}, 1),
        ("r = Reshape(x, z) y = Softmax(r)", {"z": np.array([-1, 4, 4, 4])}, 3),
    ],
)
def test_classifiers_are_told_from_other_models(body, weights, axis):
    model = graphrun.load(model_of(f"g (float[n, 64] x) => (y) {{ {body} }}", **weights))
    values = {"y": [model.run({"x": noise(3, 64)})["y"]]}
    [output] = describe_outputs(loaded(model).graph, values, Bounds("int8"))
    assert output.class_axis == axis and output.max_error == 0.05
    assert (output.max_changed is None) == (axis is None)


@pytest.mark.parametrize("classes", [2, 50])
def test_a_hundred_samples_foretell_a_rare_change(classes):
    output, scores = ComparedOutput("y", False, class_axis=1), noise(40_000, classes)
    found = difference(output, scores, scores + noise(40_000, classes, seed=2) * 0.01, 40_000)
    share, parts = (
        found.changed.mean(),
        zip(np.split(found.headroom, 400), np.split(found.changed, 400), strict=True),
    )
    estimates = np.array([expected_change(headroom, changed.sum()) for headroom, changed in parts])
    assert np.mean(estimates >= share) > 0.9 and np.median(estimates) < 1.9 * share


def test_the_claim_follows_the_count():
    assert least_agreement(1, 25) == pytest.approx(0.05 ** (1 / 25))
    assert least_agreement(1, 298) < 0.99 < least_agreement(1, 299)
    assert least_agreement(0.95, 100) == pytest.approx(0.8977, abs=1e-4)


def test_a_dead_channel_is_not_taken_for_one_in_a_small_unit():
    text = """g (float[n, 128] x) => (float[n, 128] y) {
        a = MatMul(x, w) b = Tanh(a) y = Mul(b, gain) }"""
    gain = np.ones(128, np.float32)
    gain[5] = 1e-30
    half = quantize(model_of(text, w=(128, 128), gain=gain), {"x": noise(8, 128)}, to="float16")
    assert not any(x.data_type == onnx.TensorProto.FLOAT for x in half.to_onnx().graph.initializer)
