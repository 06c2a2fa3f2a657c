"""`expect` as a fitted estimator. These stand-ins have the interfaces of the real ones."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import graphrun
from tests.importers.stored import read_cases

TREES = Path(__file__).parents[1] / "importers" / "trees"
FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 2)), columns=["a", "b"])


def stored(archive, name):
    (case,) = (case for case in read_cases(TREES / archive) if case.name == name)
    return case.model, *case.samples[0]


def classifier(labels, zipmap=False):
    """A model that picks the larger of its two features."""
    kind = "strings" if isinstance(labels[0], str) else "ints"
    linear = {"coefficients": [1.0, 0.0, 0.0, 1.0], f"classlabels_{kind}": labels}
    nodes = [("LinearClassifier", ["x"], ["label", "scores"], linear)]
    nodes += [("ZipMap", ["scores"], ["maps"], {"classlabels_strings": labels})] * zipmap
    return {
        "opsets": {"": 21, "ai.onnx.ml": 1},
        "inputs": {"x": {"dtype": "float32", "shape": ["n", 2]}},
        "nodes": [
            {"op": f"ai.onnx.ml.{op}", "inputs": x, "outputs": y, "attributes": attributes}
            for op, x, y, attributes in nodes
        ],
        "outputs": ["label", "maps" if zipmap else "scores"],
    }


class Larger:
    """Like a scikit-learn pipeline, it picks its columns by name."""

    feature_names_in_ = np.array(["a", "b"], object)

    def __init__(self, classes, error=0.0):
        self.classes_, self._error = np.array(classes), error

    def predict_proba(self, frame):
        return frame[["a", "b"]].to_numpy() + self._error

    def predict(self, frame):
        return self.classes_[self.predict_proba(frame).argmax(1)]


@pytest.mark.parametrize(("labels", "zipmap"), [([7, 3], False), (["no", "yes"], True)])
@pytest.mark.parametrize("inputs", [FRAME, {"x": FRAME.to_numpy()}, None])
def test_labels_and_probabilities_are_both_compared(labels, zipmap, inputs):
    model = classifier(labels, zipmap)
    assert graphrun.validate(model, inputs, expect=Larger(labels)).verdict == "agree"
    for wrong in (Larger(labels, error=0.01), Larger(labels[::-1])):
        assert graphrun.validate(model, inputs, expect=wrong).verdict == "differ"


def test_columns_that_the_model_took_out_of_order_show():
    report = graphrun.validate(classifier([7, 3]), FRAME[["b", "a"]], expect=Larger([7, 3]))
    assert report.verdict == "differ"


def test_an_imported_label_is_an_index_into_the_classes():
    model, inputs, outputs = stored("cases.tar.xz", "lightgbm multiclass")

    class Classifier:
        classes_ = np.array(["x", "y", "z"])

        def predict(self, _):
            return self.classes_[outputs["label"]]

        def predict_proba(self, _):
            return outputs["probabilities"].astype(float)

    assert graphrun.validate(model, inputs, expect=Classifier()).verdict == "agree"


def test_a_booster_gives_the_second_class_its_probability():
    model, inputs, outputs = stored("cases.tar.xz", "lightgbm binary")

    class Booster:
        def predict(self, _):
            return outputs["probabilities"][:, 1].astype(float)

    assert graphrun.validate(model, inputs, expect=Booster()).verdict == "agree"


def test_the_estimator_gets_its_own_columns_and_categories():
    model, features, outputs = stored("tables.tar.xz", "lightgbm")
    seen = []

    class Regressor:
        feature_names_in_ = ("size", "zone", "city", "income", "age_in_years")

        def predict(self, frame):
            seen.append(frame)
            return outputs["prediction"].ravel()

    assert graphrun.validate(model, features, expect=Regressor()).verdict == "agree"
    assert tuple(seen[0].columns) == Regressor.feature_names_in_
    assert seen[0]["city"].dtype == "category"
    assert seen[0]["city"].tolist() == features["city"].tolist()


def test_an_estimator_that_fails_is_named():
    with pytest.raises(graphrun.GraphrunError, match="the Larger fails on these inputs"):
        graphrun.validate(classifier([7, 3]), FRAME, expect=Larger([7]))
