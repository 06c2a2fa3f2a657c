import json
import re

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import graphrun
from graphrun import GraphrunError
from graphrun.cli import main
from graphrun.quantizer import judge, quantize, ranking
from graphrun.validation.compare.metrics import relative_error
from graphrun.validation.references import Failure
from tests.quantizer import models
from tests.quantizer.models import error_in_onnxruntime, model_of, noise

X = {"x": noise(20, 64)}


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    """Each trial would start a process for onnxruntime, and compile kernels."""

    def in_this_process(model, runs):
        return [models.in_onnxruntime(model.to_onnx(), feeds) for feeds in runs]

    monkeypatch.setenv("GRAPHRUN_ENGINE", "numpy")
    monkeypatch.setattr(judge, "run_in_onnxruntime", in_this_process)
    monkeypatch.setattr("graphrun.cli.quantize._SECONDS_TIMED", 0.01)


def touchy():
    """The second weight has an outlier in each column, which no activation ever meets."""
    first, second = noise(64, 64) / 8, noise(64, 64, seed=2) / 8
    first[:, 0], second[0] = 0, 20
    text = """g (float[n, 64] x) => (float[n, 64] y) {
        a = MatMul(x, first) [touchy] b = MatMul(a, second) y = MatMul(b, third) }"""
    return model_of(text, first=first, second=second, third=(64, 64))


def stored_dtypes(model):
    tensors = model.to_onnx().graph.initializer
    large = (x for x in tensors if np.prod(x.dims) > 1000)
    return {
        x.name.split("/")[0]: onnx.helper.tensor_dtype_to_np_dtype(x.data_type).name for x in large
    }


def error(source, changed, feeds):
    return relative_error(graphrun.load(source).run(feeds)["y"], changed.run(feeds)["y"])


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
        return {
            x.op_type
            for x in quantize(source, feeds, to="int8", max_error=bound).to_onnx().graph.node
        }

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


def test_it_warns_of_what_it_could_not_check(monkeypatch):
    source, feeds = models.branching()
    with pytest.warns(UserWarning, match="'x' had to be generated"):
        quantize(touchy(), to="float16")
    with pytest.warns(UserWarning, match="never reach 1 weight, such as 'own'"):
        quantize(source, feeds | {"flag": True}, to="int8")
    monkeypatch.setattr(judge, "run_in_onnxruntime", lambda *_: [Failure("crashes")])
    with pytest.warns(UserWarning, match="not checked in onnxruntime, .* crashes"):
        quantize(source, feeds, to="int8")


@pytest.mark.parametrize(
    ("body", "settings", "message"),
    [
        ("y = MatMul(x, w)", {"to": "int"}, "not to 'int'. Did you mean"),
        ("y = MatMul(x, w)", {"to": "int8", "max_error": float("nan")}, "such as 0.03"),
        ("y = Neg(x)", {"to": "int4"}, "no float32 weights"),
        ("r = RandomNormalLike(x) y = MatMul(r, w)", {"to": "int8"}, "draws random numbers"),
    ],
)
def test_it_refuses_with_the_cause(body, settings, message):
    source = model_of(f"g (float[n, 64] x) => (float[n, 64] y) {{ {body} }}", w=(64, 64))
    with pytest.raises(GraphrunError, match=message):
        quantize(source, X, **settings)


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(touchy(), "m.onnx")
    np.savez("x.npz", **X)
    return lambda line: CliRunner().invoke(
        main, ["quantize", *line.split()], catch_exceptions=False
    )


def test_the_command_tells_what_it_kept_and_why(command, monkeypatch):
    monkeypatch.setenv("GRAPHRUN_ENGINE", "compiled")
    monkeypatch.setattr("graphrun.cli.quantize._SECONDS_BETWEEN_LINES", -1)
    result = command("m.onnx out.onnx --to int8 -i x.npz --max-error 2%")
    assert "Ranking the weights" in result.stderr
    text = result.stdout
    assert re.search(
        r"touchy +MatMul +weight +float16 +in int8, it alone gives [\d.]+% error", text
    )
    for row in (
        "size",
        "error in onnxruntime",
        "error in the compiled engine",
        "time in onnxruntime",
    ):
        assert re.search(rf"^{row} +\d", text, re.MULTILINE)
    assert error(touchy(), graphrun.load("out.onnx"), X) <= 0.02


def test_the_bound_holds_on_inputs_that_were_held_out(command, tmp_path):
    """The last input is the only one that meets the part of the weight that rounds badly."""
    weight = noise(64, 64)
    weight[32:] /= 100
    text = "g (float[n, 64] x) => (float[n, 64] y) { a = MatMul(x, w) y = MatMul(a, v) }"
    onnx.save(source := model_of(text, w=weight, v=(64, 64)), "m.onnx")
    samples = noise(4, 20, 64)
    samples[3, :, :32] = 0
    (tmp_path / "many").mkdir()
    for at, sample in enumerate(samples):
        np.savez(f"many/{at}.npz", x=sample)
    facts = json.loads(command("m.onnx out.onnx --to int8 -i many --json").stdout)
    assert facts["held_out"]["inputs"] == 1 and facts["held_out"]["error"] > 0.05
    errors = [error(source, graphrun.load("out.onnx"), {"x": sample}) for sample in samples]
    assert facts["errors"]["numpy"] == pytest.approx(max(errors)) and facts["error"] <= 0.05
    assert facts["size"]["after"] == (tmp_path / "out.onnx").stat().st_size


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m.onnx out.onnx --max-error 1e-7", "Raise --max-error"),
        ("m.onnx out.onnx --max-error -1", "not a share"),
        ("m.onnx m.onnx", "holds the model"),
        ("m.onnx nowhere/out.onnx", "folder does not exist"),
    ],
)
def test_a_command_that_fails_writes_nothing(command, tmp_path, line, message):
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = command(f"{line} --to int8 -i x.npz")
    assert result.exit_code == 2 and message in result.stderr
    assert files == {path: path.read_bytes() for path in tmp_path.iterdir()}
