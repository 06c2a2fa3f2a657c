import json
import re

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from PIL import Image

import graphrun
from graphrun.cli import main
from graphrun.quantizer import runtimes, speed
from graphrun.quantizer.samples import SampleBatch, Samples
from graphrun.validation.references.deploy import run_in_onnxruntime
from tests.quantizer.models import error, model_of, noise, touchy

X = {"x": noise(20, 64)}


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(touchy(), "m.onnx")
    np.savez("x.npz", **X)
    (tmp_path / "many").mkdir()
    return lambda line: CliRunner().invoke(
        main, ["quantize", *line.split()], catch_exceptions=False
    )


@pytest.fixture
def report(command, monkeypatch):
    monkeypatch.setattr(speed.Timer, "seconds", lambda *_: {})
    return lambda line: json.loads(command(f"m.onnx out.onnx {line} --json").stdout)


def test_the_command_tells_what_it_kept_and_why(command, monkeypatch):
    monkeypatch.setenv("GRAPHRUN_ENGINE", "compiled")
    monkeypatch.setattr(runtimes, "run_in_onnxruntime", run_in_onnxruntime)
    monkeypatch.setattr("graphrun.cli.quantize._SECONDS_BETWEEN_LINES", -1)
    result = command("m.onnx out.onnx --to int8 -i x.npz --max-error 2%")
    assert re.search(r"Ranking the weights, about \d+ s left", result.stderr)
    text = result.stdout
    assert re.search(
        r"touchy +MatMul +weight +float16 +in int8, it alone gives [\d.]+% error", text
    )
    for row in ("size", "time in onnxruntime", "time in the compiled engine", "median error"):
        assert re.search(rf"^{row} +\d", text, re.MULTILINE)
    assert "From 5 held-out samples, expect 1 new sample in 6" in text
    assert error(touchy(), graphrun.load("out.onnx"), X) <= 0.02


def test_the_report_is_that_of_the_written_model_on_samples_it_did_not_tune_on(report, monkeypatch):
    text = "g (float[n, 64] x) => (float[n, 8] logits) { logits = MatMul(x, w) }"
    onnx.save(model_of(text, w=(64, 8)), "m.onnx")
    np.save("rows.npy", rows := noise(200, 64))
    selected, select = set(), Samples.select
    monkeypatch.setattr(
        Samples, "select", lambda self, x: select(self, selected.update(x := list(x)) or x)
    )
    facts = report("--to int4 -i rows.npy --min-agreement 70%")

    old, new = (graphrun.load(x).run({"x": rows})["logits"] for x in ("m.onnx", "out.onnx"))
    flips, errors = (
        old.argmax(1) != new.argmax(1),
        np.linalg.norm(new - old, axis=1) / np.linalg.norm(old, axis=1),
    )
    unseen = sorted({*range(200)} - selected)
    assert len(unseen) == 50 and flips[unseen].any()
    for figures, numbers in ((facts["held_out"], unseen), (facts["all_samples"], range(200))):
        assert figures["samples"] == len(numbers)
        assert figures["agreement"] == pytest.approx(1 - flips[numbers].mean(), abs=0.021)
        assert {f"rows.npy[{at}]" for at in numbers if flips[at]} <= set(figures["changed"])
        assert len(figures["changed"]) <= flips[numbers].sum() + 2  # onnxruntime's count too.
        assert figures["median_error"] == pytest.approx(np.median(errors[numbers]), rel=0.03)
        assert figures["worst_error"] == pytest.approx(errors[numbers].max(), rel=0.03)


def test_the_bound_holds_on_inputs_that_were_held_out(report, command, tmp_path):
    """The held-out input is the only one that meets the part of the weight that rounds badly."""
    weight = noise(64, 64)
    weight[32:] /= 100
    text = "g (float[n, 64] x) => (float[n, 64] y) { a = MatMul(x, w) y = MatMul(a, v) }"
    onnx.save(source := model_of(text, w=weight, v=(64, 64)), "m.onnx")
    samples = noise(4, 20, 64)
    [held_out] = {0, 1, 2, 3} - {*Samples([SampleBatch({}, "")] * 4).tunable()}
    samples[held_out, :, :32] = 0
    for at, sample in enumerate(samples):
        np.savez(f"many/{at}.npz", x=sample)
    facts = report("--to int8 -i many")
    assert facts["held_out"]["worst_error"] > 0.05 and not facts["held_out"]["met_the_bounds"]
    errors = [error(source, graphrun.load("out.onnx"), {"x": sample}) for sample in samples]
    assert facts["errors"]["numpy"] == pytest.approx(max(errors)) and facts["error"] <= 0.05
    assert facts["size"]["after"] == (tmp_path / "out.onnx").stat().st_size
    assert "No sample is new" in command("m.onnx out.onnx --to int8 -i many").stdout


def test_rows_that_depend_on_each_other_are_one_sample(report):
    text = "g (float[n, 64] x) => (float[n, 64] y) { a = MatMul(x, w) y = CumSum(a, axis) }"
    onnx.save(model_of(text, w=(64, 64), axis=np.array(0)), "m.onnx")
    facts = report("--to int8 -i x.npz")
    assert facts["all_samples"]["samples"] == 1 and facts["held_out"] is None


def test_each_image_of_a_folder_is_a_sample(report):
    text = "g (float[1, 3, 8, 8] x) => (float[1, 16, 6, 6] y) { y = Conv(x, w) }"
    onnx.save(model_of(text, w=(16, 3, 3, 3)), "m.onnx")
    for at, pixels in enumerate(np.random.default_rng(0).integers(256, size=(8, 8, 8, 3))):
        Image.fromarray(pixels.astype(np.uint8)).save(f"many/{at}.png")
    facts = report("--to int8 -i many --normalize imagenet")
    assert facts["all_samples"]["samples"] == 8 and facts["held_out"]["worst_sample"].endswith(
        "png"
    )
    small = graphrun.quantize("m.onnx", "many", to="int8", normalize="imagenet")
    assert (
        small.run({"x": (x := noise(1, 3, 8, 8))})["y"].tolist()
        == graphrun.load("out.onnx").run({"x": x})["y"].tolist()
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m.onnx out.onnx -i x.npz --max-error 1e-7", "Raise --max-error"),
        ("m.onnx out.onnx -i x.npz --max-error -1", "not a share"),
        ("m.onnx out.onnx -i x.npz --max-error 3", "could mean 3% or 300%"),
        ("m.onnx out.onnx -i x.npz --min-agreement 99", "more than 100%"),
        ("m.onnx out.onnx", "needs real samples"),
        ("m.onnx m.onnx -i x.npz", "holds the model"),
        ("m.onnx nowhere/out.onnx -i x.npz", "folder does not exist"),
    ],
)
def test_a_command_that_fails_writes_nothing(command, tmp_path, line, message):
    files = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    result = command(f"{line} --to int8")
    assert result.exit_code == 2 and message in result.stderr
    assert files == {path: path.read_bytes() for path in tmp_path.glob("*.*")}
