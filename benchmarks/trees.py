"""Time XGBoost and LightGBM files beside those libraries, onnxruntime and tl2cgen.

    python benchmarks/trees.py [NAME ...] [--threads N] [--no-tl2cgen]

It trains each model on seeded data. It needs xgboost, lightgbm, scikit-learn and pandas; tl2cgen
also needs gcc, and takes a while to compile each model.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import onnxruntime
import xgboost

import graphrun

Predict = Callable[[np.ndarray], np.ndarray]
BATCH, TRAINING_ROWS, FEATURES = 10_000, 5000, 40
# The library, the number of classes, and the settings.
MODELS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "xgboost": ("xgboost", 2, {"n_estimators": 300}),
    "xgboost_deep": ("xgboost", 0, {"n_estimators": 60, "max_depth": 12}),
    "xgboost_small": ("xgboost", 3, {"n_estimators": 10, "max_depth": 3}),
    "lightgbm": ("lightgbm", 5, {"n_estimators": 60}),
    "lightgbm_deep": ("lightgbm", 0, {"n_estimators": 60, "num_leaves": 255}),
    "lightgbm_linear": ("lightgbm", 0, {"n_estimators": 60, "linear_tree": True}),
}


def table(classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Two columns are categories, and a twentieth of the values are missing."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((BATCH, FEATURES), np.float32)
    x[:, :2] = rng.integers(0, 12, (BATCH, 2))
    y = np.sin(x @ rng.standard_normal((FEATURES, 6)) / 4).sum(1) + np.cos(x[:, :2] * 5).sum(1)
    x[rng.random(x.shape) < 0.05] = np.nan
    return x, np.digitize(y, np.quantile(y, np.arange(1, classes) / classes)) if classes else y


def trained(name: str, folder: Path, threads: int) -> tuple[Path, Predict, np.ndarray]:
    """The model's file, the library's fastest way to predict, and rows for it."""
    library, classes, settings = MODELS[name]
    x, y = table(classes)
    rows = x[:TRAINING_ROWS], y[:TRAINING_ROWS]
    if library == "xgboost":
        model = (xgboost.XGBClassifier if classes else xgboost.XGBRegressor)(n_jobs=1, **settings)
        model.fit(*rows).save_model(path := folder / f"{name}.json")
        model.get_booster().set_param("nthread", threads)
        return path, model.get_booster().inplace_predict, x
    kind = lightgbm.LGBMClassifier if classes else lightgbm.LGBMRegressor
    booster = kind(n_jobs=1, verbose=-1, **settings).fit(*rows, categorical_feature=[0, 1]).booster_
    booster.save_model(path := folder / f"{name}.txt")
    return path, partial(booster.predict, num_threads=threads), x


def in_onnxruntime(model: graphrun.Model, threads: int) -> Predict:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.to_onnx().SerializeToString(), options)
    return lambda x: session.run(None, {"input": x})[-1]


def in_tl2cgen(path: Path, threads: int) -> Predict:
    import tl2cgen
    import treelite.frontend as frontend

    load = frontend.load_xgboost_model if path.suffix == ".json" else frontend.load_lightgbm_model
    library = path.with_suffix(".so")
    tl2cgen.export_lib(load(path), "gcc", library, {"parallel_comp": 8}, nthread=threads)
    predictor = tl2cgen.Predictor(library, nthread=threads)
    return lambda x: predictor.predict(tl2cgen.DMatrix(x))[:, 0]


def seconds(predict: Predict, x: np.ndarray, rows: int) -> float:
    """The median time of a call. Single rows differ from call to call, as a server's do."""
    times: list[float] = []
    time.sleep(0.1)  # The threads of the runtime before may still be spinning.
    while len(times) < 5 or sum(times) < 0.2:
        part = x[len(times) % (len(x) - rows + 1) :][:rows]
        began = time.perf_counter()
        predict(part)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def compare(name: str, folder: Path, threads: int, with_tl2cgen: bool) -> None:
    path, own, x = trained(name, folder, threads)
    model = graphrun.load(path, threads=threads)
    output = list(model.outputs)[-1]
    runtimes = [lambda x: model.run({"input": x})[output], own, in_onnxruntime(model, threads)]
    if with_tl2cgen and "linear" not in name:  # It has no linear trees.
        runtimes.append(in_tl2cgen(path, threads))
    expected = own(x).reshape(len(x), -1)
    for predict in runtimes:
        actual = predict(x).reshape(len(x), -1)[:, -expected.shape[1] :]
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    for rows in (1, BATCH):
        rounds = [[seconds(predict, x, rows) for predict in runtimes] for _ in range(2)]
        ours, *theirs = np.min(rounds, axis=0)
        ratios = " | ".join(f"{ours / each:.2f}" for each in theirs)
        print(f"| {name} | {rows:,} | {ours * 1e3:.3g} | {ratios} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"Of {', '.join(MODELS)}")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--no-tl2cgen", action="store_true")
    args = parser.parse_args()
    print("| Model | Rows | ms | Over the library | Over onnxruntime | Over tl2cgen |")
    with tempfile.TemporaryDirectory() as folder:
        for name in args.names or MODELS:
            compare(name, Path(folder), args.threads, not args.no_tl2cgen)


if __name__ == "__main__":
    main()
