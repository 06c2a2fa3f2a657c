import json
import re
from pathlib import Path

import onnx
import pytest
from click.testing import CliRunner

from graphrun.cli import main
from tests.validation.graphs import model

MAXOUT = Path(__file__).parents[2] / "models" / "maxout.json"


def bench(path, *arguments):
    arguments = ["bench", str(path), "--seconds", "0", *map(str, arguments)]
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


@pytest.fixture
def saved(tmp_path):
    def saved(text):
        onnx.save(model(text), tmp_path / "m.onnx")
        return tmp_path / "m.onnx"

    return saved


def test_a_graph_with_custom_ops_is_exported_and_compared(engine):
    result = bench(MAXOUT, "--threads", "2", "--engine", engine)
    header, ours, theirs, _, ratio, agreement = result.stdout.splitlines()
    assert result.exit_code == 0 and "Generated random inputs" in result.stderr
    assert header.startswith("On 2 threads")
    assert ours.startswith(f"graphrun, {engine}") and theirs.startswith("onnxruntime 1.")
    assert re.fullmatch(r"graphrun takes [\d.]+ times .* \([\d.]+ to [\d.]+ by round\)\.", ratio)
    assert agreement.startswith("The outputs agree")


def test_output_cuts_the_model_for_both_runtimes(saved):
    text = "g (float[9] x) => (float[9] z) { y = Neg(x) z = RandomNormalLike(y) }"
    assert "The outputs agree exactly." in bench(saved(text), "--output", "y").stdout


def test_only_the_outputs_that_differ_are_named(saved):
    text = "g (float[9] x) => (float[9] y, float[9] z) { y = Neg(x) z = RandomNormalLike(x) }"
    result = bench(saved(text))
    assert result.exit_code == 0
    assert re.search(r"differ by up to \d+%: 'z'\.\nThe model draws random numbers", result.stdout)


def test_what_onnxruntime_cannot_run_is_timed_alone(saved):
    result = bench(saved("g (bfloat16[2] x) => (bfloat16[2] y) { y = Erf(x) }"))
    _, ours, _, reason = result.stdout.splitlines()
    assert result.exit_code == 0 and ours.startswith("graphrun")
    assert "nothing to compare with, as onnxruntime fails to load" in reason


@pytest.mark.parametrize("seconds", ["nan", "inf", "-1"])
def test_a_time_that_never_passes_is_refused(seconds):
    result = bench(MAXOUT, "--seconds", seconds)
    assert result.exit_code == 2 and "--seconds" in result.stderr


def test_a_second_model_is_timed_on_the_same_inputs(saved, tmp_path):
    half = "g (float16[4] a) => (float16[4] b) { b = Abs(a) }"
    onnx.save(model(half), second := tmp_path / "half.onnx")
    first = saved("g (float[4] x) => (float[4] y) { y = Relu(x) }")
    result = bench(first, "--against", second, "-i", "x=[1,2,3,4]")
    _, ours, theirs, _, ratio, agreement = result.stdout.splitlines()
    assert ours.startswith(str(first)) and theirs.startswith(str(second))
    assert ratio.startswith(f"{first} takes") and "onnxruntime" not in result.stdout
    assert agreement == "The outputs agree exactly."
    assert "validate --against" in bench(first, "--against", second, "-i", "x=[1,2,3,-4]").stdout


def test_json_holds_the_figures(saved, tmp_path):
    onnx.save(
        model("g (float[4] x) => (float[8] y) { y = Concat<axis = 0>(x, x) }"), tmp_path / "b.onnx"
    )
    first = saved("g (float[4] x) => (float[4] y) { y = Relu(x) }")
    runtime, second = (
        json.loads(bench(first, "--json", *more).stdout)
        for more in ([], ["--against", tmp_path / "b.onnx"])
    )
    for figures in (runtime, second):
        ours, theirs = figures["model"], figures["against"]
        assert figures["ratio"] == pytest.approx(ours["median_seconds"] / theirs["median_seconds"])
        assert 0 < ours["p10_seconds"] <= ours["median_seconds"] <= ours["p90_seconds"]
    assert runtime["against"]["runtime"].startswith("onnxruntime 1.")
    assert (runtime["error"], runtime["differing"]) == (0, [])
    assert second["against"]["path"].endswith("b.onnx")
    assert (second["error"], second["differing"]) == (None, ["y"])

    alone = saved("g (bfloat16[2] x) => (bfloat16[2] y) { y = Erf(x) }")
    figures = json.loads(bench(alone, "--json").stdout)
    assert figures.keys() == runtime.keys() and figures["ratio"] is None
    assert figures["failure"].startswith("onnxruntime fails to load")


def test_a_second_model_that_cannot_take_the_inputs_is_named(saved, tmp_path):
    onnx.save(model("g (float[5] x) => (float[5] y) { y = Abs(x) }"), tmp_path / "wide.onnx")
    result = bench(
        saved("g (float[4] x) => (float[4] y) { y = Abs(x) }"), "--against", tmp_path / "wide.onnx"
    )
    assert result.exit_code == 2 and "wide.onnx" in result.stderr and "'x'" in result.stderr
