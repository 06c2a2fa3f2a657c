"""Train small models with XGBoost and LightGBM, and store what those libraries predict.

python -m tests.importers.trees.make_cases

It needs xgboost, lightgbm, scikit-learn and pandas. The rows hold NaN, infinities, zeros, unseen
and fractional categories, and values on thresholds and one float32 step beside them.

With XGBoost 1 or 2 (and scikit-learn 1.5), it stores a few cases of that version's files instead.
"""

import json
import re
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import xgboost as xgb

from tests.importers.stored import Case, write_cases

RNG = np.random.default_rng(0)
ROWS = 400
MAJOR = int(xgb.__version__.split(".")[0])
# The cases whose files an older XGBoost writes in another way.
DIFFERENT = "poisson|binary:logistic|softprob|vector|categories|dart|linear|best|no trees|missing"
X = RNG.standard_normal((ROWS, 5)).astype(np.float32)
X[:, 1] = X[:, 1].round()
X[:, 3], X[:, 4] = RNG.integers(0, 5, ROWS), RNG.integers(0, 14, ROWS) * 5
Y = X[:, 0] + np.sin(2 * X[:, 1]) + X[:, 2] * (X[:, 3] % 2) + np.cos(X[:, 4]) + (X[:, 1] == 0)
GAPPY = np.where(RNG.random(X.shape) < [0.1, 0.1, 0, 0.1, 0.1], np.nan, X).astype(np.float32)
POSITIVE, SHARE, YES = np.exp(Y / 2), 1 / (1 + np.exp(-Y)), (Y > 0.8).astype(int)
CLASS, SEVERAL = np.digitize(Y, [-0.3, 1]), np.stack([Y, X[:, 0], 3 - Y * X[:, 2]], 1)
TINY = np.float32(1e-35)
SPECIAL = [np.nan, 0, -0.0, -0.5, -1, 0.5, 1.5, 5.9, 31, 32, 64, 1000, 3e9, 1e-36, TINY, -TINY]


def rows(splits, infinities):
    """Rows that meet each (feature, threshold), and each special value in each column."""
    cells = [(at, x) for at in range(5) for x in SPECIAL + [np.inf, -np.inf] * infinities]
    for feature, threshold in splits[:30]:
        on = np.float32(np.clip(threshold, -1e38, 1e38))
        cells += [(feature, x) for x in (on, *np.nextafter(on, np.float32([-np.inf, np.inf])))]
    table = GAPPY[: len(cells) + 20].copy()
    for row, (feature, value) in zip(table, cells, strict=False):
        row[feature] = value
    return table


def matrix(values):
    return np.asarray(values, np.float32).reshape(len(values), -1)


def cases_of(name, model, x, prediction, margin, classes=None):
    """One case for the usual outputs, and one for those that are given on request."""
    raw = {"prediction": matrix(prediction), "margin": matrix(margin)}
    usual = {"prediction": raw["prediction"]}
    if classes:
        usual = {"label": classes[0].astype(np.int64), "probabilities": matrix(classes[1])}
    yield Case(name, model, [({"input": x}, usual)], atol=2e-6)
    yield Case(f"{name}, raw", model, [({"input": x}, raw)], {"outputs": list(raw)}, atol=2e-6)


def saved(model, suffix):
    with tempfile.TemporaryDirectory() as folder:
        model.save_model(path := Path(folder, f"model.{suffix}"))
        return path.read_bytes()


def xgboost_splits(booster):
    booster = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]
    return [
        split[:2]
        for tree in booster.get("gbtree", booster)["model"].get("trees", [])
        for split in zip(
            tree["split_indices"], tree["split_conditions"], tree["left_children"], strict=True
        )
        if split[2] != -1 and not np.isnan(split[1])
    ]


def from_xgboost(name, kind, y, suffix="json", fit=None, **options):
    model = kind(**{"n_estimators": 3, "max_depth": 3, "n_jobs": 1, **options})
    model.fit(X if "missing" in options else GAPPY, y, **(fit or {}))
    x = rows(xgboost_splits(model.get_booster()), infinities=False)
    x = np.nan_to_num(x) if "missing" in options else x
    rounds = getattr(model, "best_iteration", -1) + 1
    data = xgb.DMatrix(x, missing=model.missing, feature_types=options.get("feature_types"))
    prediction = model.get_booster().predict(data, iteration_range=(0, rounds))
    classes = (model.predict(x), model.predict_proba(x)) if kind is xgb.XGBClassifier else None
    margin = model.predict(x, output_margin=True)
    return cases_of(f"xgboost {name}", saved(model, suffix), x, prediction, margin, classes)


def from_booster(name, booster, data=None):
    x = rows(xgboost_splits(booster), infinities=False)
    results = (booster.predict(xgb.DMatrix(x), output_margin=raw) for raw in (False, True))
    return cases_of(f"xgboost {name}", data or saved(booster, "json"), x, *results)


def xgboost_cases():
    regressor, classifier = xgb.XGBRegressor, xgb.XGBClassifier
    for objective, y in {
        **dict.fromkeys(["reg:squarederror", "reg:pseudohubererror", "reg:absoluteerror"], Y),
        **dict.fromkeys(["reg:squaredlogerror", "count:poisson", "reg:gamma"], POSITIVE),
        **dict.fromkeys(["reg:tweedie", "survival:cox"], POSITIVE),
        **dict.fromkeys(["reg:logistic", "binary:logitraw"], YES),
    }.items():
        yield from from_xgboost(objective, regressor, y, objective=objective)
    quantiles = {"objective": "reg:quantileerror", "quantile_alpha": [0.1, 0.6]}
    if MAJOR == 1:
        yield from from_xgboost("missing value", regressor, Y, missing=0.0)
    else:
        yield from from_xgboost("quantiles", regressor, Y, **quantiles)
    for objective in "rank:pairwise", "rank:ndcg", "rank:map":
        groups = {"qid": np.arange(ROWS) // 20}
        yield from from_xgboost(objective, xgb.XGBRanker, YES, fit=groups, objective=objective)
    for objective in "binary:logistic", "binary:hinge", "multi:softprob", "multi:softmax":
        y = YES if "binary" in objective else CLASS
        yield from from_xgboost(objective, classifier, y, "ubj", objective=objective)
    yield from from_xgboost("several labels", classifier, (SEVERAL > 0.5).astype(int))
    yield from from_xgboost("several targets", regressor, SEVERAL)
    vectors = {"multi_strategy": "multi_output_tree"}
    yield from from_xgboost("vector leaves", regressor, SEVERAL, "ubj", **vectors)
    yield from from_xgboost("vector leaves of classes", classifier, CLASS, **vectors)
    categorical = {"enable_categorical": True, "feature_types": list("qqqcc"), "max_depth": 5}
    categorical["tree_method"] = "hist"
    yield from from_xgboost("categories", regressor, Y, **categorical)
    yield from from_xgboost("one-hot", classifier, YES, "ubj", max_cat_to_onehot=99, **categorical)
    dart = {"booster": "dart", "rate_drop": 0.5, "n_estimators": 5}
    yield from from_xgboost("dart", classifier, CLASS, **dart)
    yield from from_xgboost("forest", classifier, CLASS, num_parallel_tree=2, subsample=0.6)
    yield from from_xgboost("pruned", regressor, Y, tree_method="exact", gamma=20, max_depth=6)
    yield from from_xgboost("one leaf", regressor, Y, gamma=1e9, base_score=-2)
    yield from from_xgboost("linear", classifier, CLASS, booster="gblinear", max_depth=None)
    noisy = np.where(np.arange(ROWS) % 2, CLASS, 0)
    stopping = {"early_stopping_rounds": 2, "n_estimators": 30, "num_parallel_tree": 2}
    fit = {"eval_set": [(GAPPY, noisy)], "verbose": False}
    yield from from_xgboost("best iteration", classifier, CLASS, fit=fit, **stopping)

    data, small = xgb.DMatrix(GAPPY, Y), {"max_depth": 3, "nthread": 1}
    watched = {"evals": [(xgb.DMatrix(GAPPY, -Y), "test")], "verbose_eval": False}
    stopped = xgb.train(small, data, 30, early_stopping_rounds=2, **watched)
    yield from from_booster("a Booster past its best iteration", stopped)
    yield from from_booster("checkpoint", stopped, bytes(stopped.__getstate__()["handle"]))
    yield from from_booster("no trees", xgb.train({**small, "base_score": 2}, data, 0))
    yield from from_booster("reg:linear", xgb.train({**small, "objective": "reg:linear"}, data, 2))
    data = xgb.DMatrix(GAPPY, label_lower_bound=POSITIVE, label_upper_bound=2 * POSITIVE)
    yield from from_booster("aft", xgb.train({**small, "objective": "survival:aft"}, data, 3))


def from_lightgbm(name, y, x=GAPPY, group=None, categories="auto", **options):
    import lightgbm as lgb

    options = {"num_leaves": 7, "verbose": -1, "num_threads": 1, "learning_rate": 0.4, **options}
    data = lgb.Dataset(x, y, group=group, categorical_feature=categories)
    text = lgb.train(options, data, 3).model_to_string()
    features, thresholds = (
        " ".join(re.findall(f"(?m)^{key}=(.*)", text)).split()
        for key in ("split_feature", "threshold")
    )
    splits = list(zip(map(int, features), map(float, thresholds), strict=True))
    is_linear = "linear_tree" in options
    x = x[:100] if "date" in name else rows(splits, infinities=not is_linear)
    booster = lgb.Booster(model_str=text)
    prediction, margin = booster.predict(x), booster.predict(x, raw_score=True)
    if options.get("boosting") == "rf":  # LightGBM's raw score is the sum, and not the mean.
        margin /= 3
    classes = None
    if options.get("objective") in ("binary", "multiclass", "multiclassova"):
        both = prediction if prediction.ndim == 2 else np.stack([1 - prediction, prediction], 1)
        classes = both.argmax(1), both
    return cases_of(f"lightgbm {name}", text.encode(), x, prediction, margin, classes)


def lightgbm_cases():
    for objective in "regression", "regression_l1", "huber", "fair", "quantile", "mape":
        yield from from_lightgbm(objective, Y, objective=objective)
        yield from from_lightgbm(f"{objective} sqrt", Y, objective=objective, reg_sqrt=True)
    for objective in "poisson", "gamma", "tweedie":
        yield from from_lightgbm(objective, POSITIVE, objective=objective, reg_sqrt=True)
    for objective in "cross_entropy", "cross_entropy_lambda":
        yield from from_lightgbm(objective, SHARE, objective=objective)
    for objective in "lambdarank", "rank_xendcg":
        yield from from_lightgbm(objective, CLASS, group=[20] * 20, objective=objective)
    yield from from_lightgbm("binary", YES, objective="binary", sigmoid=1.7)
    three = {"objective": "multiclass", "num_class": 3}
    yield from from_lightgbm("multiclass", CLASS, **three)
    yield from from_lightgbm("ova", CLASS, objective="multiclassova", num_class=3, sigmoid=0.6)
    yield from from_lightgbm("custom", Y, objective=lambda p, _: (p - Y, np.ones(ROWS)))
    sets = {"categories": [3, 4], "min_data_per_group": 5, "cat_smooth": 1, "num_leaves": 12}
    yield from from_lightgbm("categories", Y, **sets)
    yield from from_lightgbm("categories, none missing", CLASS, X, **sets, **three)
    yield from from_lightgbm("zero is missing", Y, zero_as_missing=True, **sets)
    yield from from_lightgbm("nothing is missing", Y, use_missing=False)
    yield from from_lightgbm("missing against the rest", np.isnan(GAPPY[:, 0]) + Y / 9)
    yield from from_lightgbm("dart", Y, boosting="dart", drop_rate=0.9, skip_drop=0)
    forest = {"boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.6}
    yield from from_lightgbm("forest", CLASS, **forest, **three)
    yield from from_lightgbm("one leaf", Y, min_gain_to_split=1e9)
    yield from from_lightgbm("linear", Y, linear_tree=True, **sets)
    dates = GAPPY * np.float32([1, 0, 1, 0, 0]) + np.float32([2000, 0, 0, 0, 0])
    yield from from_lightgbm("linear in a date", Y, dates, linear_tree=True)
    yield from from_lightgbm("linear classes", CLASS, linear_tree=True, **three)


def frame():
    """Text, whole numbers and ordered text as categories, none of them in sorted order."""
    codes = X[:, 3:].astype(int) // [1, 5]
    return pd.DataFrame(
        {
            "age in years": GAPPY[:, 0],
            "city": pd.Categorical.from_codes(codes[:, 0], ["Rome", "Oslo", "NA", "Lima", "Bern"]),
            "income": X[:, 2] * 100,
            "zone": pd.Categorical.from_codes(codes[:, 1] % 4 - 1, [30, 10, 2]),
            "size": pd.Categorical.from_codes(codes[:, 1] % 3, ["S", "M", "L"], ordered=True),
        }
    )


def table_cases():
    """Each sample's inputs are a dict of features, with text for the categories."""
    import lightgbm as lgb

    table = frame()
    y = Y + table["zone"].cat.codes + table["size"].cat.codes
    first = xgb.XGBRegressor(n_estimators=4, enable_categorical=True, n_jobs=1).fit(table, y)
    second = lgb.LGBMRegressor(n_estimators=4, min_data_per_group=5, verbose=-1).fit(table, y)
    table = table[:40]
    features = {name: np.asarray(table[name]) for name in table.columns[::-1]}
    for name, model, data in (
        ("xgboost", first, saved(first, "ubj")),
        ("lightgbm", second, saved(second.booster_, "txt")),
    ):
        yield Case(name, data, [(features, {"prediction": matrix(model.predict(table))})])


if __name__ == "__main__":
    here = Path(__file__).parent
    if MAJOR < 3:
        cases = [x for x in xgboost_cases() if re.search(DIFFERENT, x.name) and not x.load]
        for case in cases:
            case.name = case.name.replace("xgboost", f"xgboost {MAJOR}")
        write_cases(here / f"cases_xgboost{MAJOR}.tar.xz", cases)
    else:
        write_cases(here / "cases.tar.xz", [*xgboost_cases(), *lightgbm_cases()])
        write_cases(here / "tables.tar.xz", list(table_cases()))
