"""Each layer against BigDL's own outputs. save_cases.py says how to make them."""

import os
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import graphrun

FOLDER = os.environ.get("BIGDL_CASES")
CASES = sorted(path.parent for path in Path(FOLDER).glob("*/expected.npz")) if FOLDER else []


@pytest.mark.parametrize("case", CASES, ids=lambda case: (case / "case.txt").read_text())
def test_gives_what_bigdl_gives(case):
    feeds, expected = (dict(np.load(case / name)) for name in ("inputs.npz", "expected.npz"))
    fixed = {name: x.shape for name, x in feeds.items()}
    free = {name: ("batch", *s[1:]) if s[0] == 2 and s[1:] else s for name, s in fixed.items()}
    for shapes in (fixed, free):
        model = graphrun.load(case / "model.bigdl", shapes=shapes, engine="numpy")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(model.to_onnx().SerializeToString(), options)
        exported = dict(zip(model.outputs, session.run(None, feeds), strict=True))
        for outputs in (model.run(feeds), exported):
            assert outputs.keys() == expected.keys()
            for name, wanted in expected.items():
                np.testing.assert_allclose(outputs[name], wanted, 1e-4, 1e-5, strict=True)
