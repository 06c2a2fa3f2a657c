"""LightGBM's linear trees, whose terms may be far larger than their sum."""

import numpy as np
import onnxruntime
import pytest

import graphrun

HEADER = """tree
version=v4
num_class=1
num_tree_per_iteration=1
label_index=0
max_feature_idx=1
objective=regression
feature_names=Column_0 Column_1
feature_infos=[-9:9] [-9:9]
"""
TREE = """
Tree={number}
num_leaves=2
num_cat=0
split_feature=0
threshold={threshold}
decision_type=2
left_child=-1
right_child=-2
leaf_value=0 0
is_linear=1
leaf_const={constants}
num_features=2 2
leaf_features=0 1  0 1
leaf_coeff={coefficients}
shrinkage=1
"""


def listed(values):
    return " ".join(map(repr, values.ravel().tolist()))


@pytest.mark.parametrize("runtime", ["numpy", "compiled", "onnxruntime"])
def test_coefficients_that_cancel_keep_their_digits(runtime, tmp_path):
    """Two features are nearly equal, so each leaf has huge coefficients of opposite signs."""
    rng = np.random.default_rng(0)
    first = rng.normal(size=200)
    x = np.stack([first, first + rng.normal(size=200) / 1e5], 1).astype(np.float32)
    text, expected = HEADER, np.zeros(len(x))
    for number in range(30):
        threshold, constants = float(np.float32(rng.normal())), rng.normal(size=2)
        coefficients = rng.normal(size=(2, 1)) * [1e5, -1e5] + rng.normal(size=(2, 2))
        lists = {"constants": listed(constants), "coefficients": listed(coefficients)}
        text += TREE.format(number=number, threshold=threshold, **lists)
        leaves = (x[:, 0] > threshold).astype(int)
        expected += constants[leaves] + (coefficients[leaves] * x).sum(1)
    (path := tmp_path / "model.txt").write_text(text + "\nend of trees\n")

    if runtime == "onnxruntime":
        graphrun.load(path).save(converted := tmp_path / "model.onnx")
        (actual,) = onnxruntime.InferenceSession(converted).run(None, {"input": x})
    else:
        (actual,) = graphrun.load(path, engine=runtime).run({"input": x}).values()
    np.testing.assert_allclose(actual.ravel(), expected, rtol=1e-5, atol=1e-5)
