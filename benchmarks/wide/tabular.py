"""Classical models, fitted to seeded data. Each comes with the rows of its largest batch."""

from typing import Any

import numpy as np
import onnx
import onnxmltools
import pandas as pd
import skl2onnx
from lightgbm import LGBMClassifier
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn import compose, impute, preprocessing
from sklearn.base import is_classifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC
from sources import Feeds, Workload, normal
from xgboost import XGBClassifier

BATCH, TRAINING = 10_000, 5000


def labelled(rows: int, columns: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Normal features, with the classes that a small random network and some noise give them."""
    x, rng = normal(rows, columns), np.random.default_rng(1)
    hidden = np.sin(x @ rng.normal(0, columns**-0.5, (columns, 16)))
    return x, np.argmax(rng.normal(hidden @ rng.normal(size=(16, classes))), 1)


def converted(fitted: Any, example: Any, feeds: Feeds) -> Workload:
    """A model of scikit-learn, with its probabilities as a tensor."""
    options = {"zipmap": False} if is_classifier(fitted) else None
    opsets = {"": 18, "ai.onnx.ml": 3}
    proto = skl2onnx.to_onnx(fitted, example[:1], target_opset=opsets, options=options)
    for node in proto.graph.node:
        if node.op_type == "StringNormalizer":  # Or onnxruntime needs en_US.UTF-8 installed.
            node.attribute.append(onnx.helper.make_attribute("locale", "C"))
    return Workload(proto.SerializeToString(), feeds)


def boosted(convert: Any, fitted: Any, x: np.ndarray, **options: bool) -> Workload:
    proto = convert(fitted, initial_types=[("X", FloatTensorType([None, x.shape[1]]))], **options)
    return Workload(proto.SerializeToString(), {"X": x[:BATCH]})


def xgboost() -> Workload:
    x, y = labelled(BATCH + TRAINING, 50, classes=2)
    x[np.random.default_rng(2).random(x.shape) < 0.05] = np.nan
    fitted = XGBClassifier(n_estimators=300, n_jobs=1).fit(x[BATCH:], y[BATCH:])
    return boosted(onnxmltools.convert_xgboost, fitted, x)


def lightgbm() -> Workload:
    x, y = labelled(BATCH + TRAINING, 30, classes=5)
    x[:, :2] = np.digitize(x[:, :2], np.arange(-5, 6) / 3)  # Twelve categories.
    trees = LGBMClassifier(n_estimators=60, n_jobs=1, verbose=-1)
    fitted = trees.fit(x[BATCH:], y[BATCH:], categorical_feature=[0, 1])
    return boosted(onnxmltools.convert_lightgbm, fitted, x, zipmap=False)


def one_hot() -> Workload:
    """Each column is an input: six of numbers with gaps, and four of strings."""
    x, y = labelled(BATCH, 10, classes=2)
    gappy, codes = np.where(x > 2, np.nan, x), np.char.mod("k%d", np.int64(x * np.arange(10)))
    numbers, kinds = [f"number{n}" for n in range(6)], [f"kind{n}" for n in range(6, 10)]
    columns = dict(zip(numbers + kinds, [*gappy.T[:6], *codes.T[6:]], strict=True))
    frame = pd.DataFrame(columns).astype(dict.fromkeys(kinds, object))
    scaling = make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    encoding = preprocessing.OneHotEncoder(handle_unknown="ignore")
    by_column = compose.make_column_transformer((scaling, numbers), (encoding, kinds))
    fitted = make_pipeline(by_column, LogisticRegression()).fit(frame[-3000:], y[-3000:])
    return converted(fitted, frame, {name: np.c_[column] for name, column in columns.items()})


def tfidf() -> Workload:
    """The texts have 15 to 39 made-up words, whose frequencies follow Zipf's law."""
    rng = np.random.default_rng(0)
    lexicon = ["".join(rng.choice([*"adehilnorstu"], n)) for n in np.resize(range(3, 9), 5000)]
    ranks = [rng.zipf(1.2, count) % len(lexicon) for count in np.resize(range(15, 40), 2000)]
    texts = np.array([" ".join(lexicon[rank] for rank in text) for text in ranks])
    counts = TfidfVectorizer(max_features=5000, ngram_range=(1, 2))
    fitted = make_pipeline(counts, LogisticRegression()).fit(texts, [x[0] % 4 for x in ranks])
    return converted(fitted, texts.astype(object), {"X": texts[:1000]})


def svm() -> Workload:
    x, y = labelled(2000, 30, classes=3)
    machine = make_pipeline(preprocessing.StandardScaler(), SVC(probability=True, random_state=0))
    return converted(machine.fit(x[1000:], y[1000:]), x, {"X": x[:1000]})


def gaussian_process() -> Workload:
    x, known = np.split(np.float64(normal(1500, 8)), [1000])
    process = GaussianProcessRegressor(2 * kernels.RBF(2.0), optimizer=None, alpha=0.01)
    return converted(process.fit(known, np.sin(known).sum(1)), x, {"X": x})
