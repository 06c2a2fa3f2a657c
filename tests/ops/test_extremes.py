"""Ops whose work far exceeds their input can be stopped, and tensors may have all 64 axes."""

import numpy as np
import pytest

from graphrun.ops import detection, pooling
from tests.ops.case import Case, assert_same, f32, i64, run_op

IMAGE = np.random.default_rng(0).normal(size=(1, 2, 9, 70)).astype(np.float32)
REGION = (IMAGE, f32([[1, 0.5, 60, 8]]), i64([0]))
BINS = {"output_height": 2, "output_width": 3}
LONG = [
    (detection, "_VALUES_AT_ONCE", Case("RoiAlign", 16, REGION, BINS)),
    (detection, "_VALUES_AT_ONCE", Case("RoiAlign", 16, REGION, BINS | {"mode": "max"})),
    (pooling, "_TAPS_AT_ONCE", Case("MaxPool", 22, (IMAGE,), {"kernel_shape": [1, 50]})),
    (pooling, "_TAPS_AT_ONCE", Case("AveragePool", 22, (IMAGE,), {"kernel_shape": [1, 50]})),
]


@pytest.mark.parametrize(("module", "bound", "case"), LONG)
@pytest.mark.parametrize("at_once", [90, 1200])
def test_long_work_looks_at_the_deadline_between_parts(module, bound, case, at_once, monkeypatch):
    whole, looks = case.run(), []
    monkeypatch.setattr(module, bound, at_once)
    monkeypatch.setattr(module, "check_deadline", lambda: looks.append(None))
    assert_same(case.run(), whole, atol=1e-6)
    assert len(looks) > 2


@pytest.mark.parametrize("engine", ["numpy", "compiled"])
def test_a_tensor_may_have_more_axes_than_numpy_s_iterators(engine):
    ones = np.ones((1,) * 62 + (2, 2), np.int64)
    assert_same(run_op("Add", ones, ones, engine=engine), ones * 2)
    assert_same(run_op("Cast", ones, to=8, engine=engine), np.full(ones.shape, "1", object))
