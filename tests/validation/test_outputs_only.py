"""`outputs_only`: the outputs of all samples, with the worst samples listed."""

import numpy as np
import pytest

import graphrun
from graphrun.validation.case import Case
from tests.validation.graphs import backward_slice, model, normal


def scores(bias):
    text = "g (float[1, 3] x) => (float[1, 3] y) { y = Add(x, bias) }"
    return model(text, bias=np.float32(bias))


def test_the_worst_samples_and_all_changed_labels_are_listed(monkeypatch):
    monkeypatch.delattr(Case, "run")  # The numpy engine has no part in it.
    samples = [{"x": [[size, 0, 0]]} for size in range(1, 9)] + [{"x": [[100, 99.95, 0]]}]
    report = graphrun.validate(
        scores([0, 0, 0]), samples, against=scores([0, 0.1, 0]), outputs_only=True
    )
    assert (report.verdict, report.table) == ("differ", [])
    assert "on 9 of 9 samples, by up to 10%" in report.findings[0].message
    listed = [
        (each["sample"], each["changed_labels"]) for each in report.to_dict()["worst_samples"]
    ]
    assert listed == [(0, 0), (1, 0), (2, 0), (3, 0), (4, 0), (8, 1)]
    assert report.outputs[0].top1 == pytest.approx(8 / 9)
    assert "sample 9" in str(report)


@pytest.mark.parametrize(
    ("error", "rtol", "verdict"),
    [(0, None, "agree"), (1e-3, None, "differ"), (1e-3, 0.01, "agree")],
)
def test_each_kind_of_reference_is_judged(error, rtol, verdict):
    inputs = {"x": normal(1, 3)}
    references = {"against": scores([error] * 3), "expect": {"y": inputs["x"] + error}}
    for keyword, reference in references.items():
        options = {keyword: reference, "rtol": rtol}
        report = graphrun.validate(scores([0, 0, 0]), inputs, outputs_only=True, **options)
        assert report.verdict == verdict


def test_with_no_other_reference_the_runtime_is_compared():
    assert graphrun.validate(scores([1, 2, 3]), outputs_only=True).verdict == "agree"
    [finding] = graphrun.validate(backward_slice(), outputs_only=True).findings
    assert "float32[5] in onnxruntime" in finding.details[0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"outputs_only": "no"}, "True or False"),
        ({"outputs_only": True, "repro": "bug"}, "Leave out --outputs-only"),
        ({"seed": -1}, "seed must be at least 0"),
        ({"dims": 5}, "dims must be a dict"),
        ({"rtol": "x"}, "rtol must be a number"),
    ],
)
def test_a_bad_option_is_one_clear_error(options, cause):
    with pytest.raises(graphrun.GraphrunError, match=cause):
        graphrun.validate(scores([0, 0, 0]), **options)
