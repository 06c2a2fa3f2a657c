"""LightGBM compares in float64, so float64 data must take the branches that it takes there."""

import json
import math

import numpy as np
import onnxruntime
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import graphrun
from graphrun import GraphrunError
from graphrun.formats.inputs.sources import read_sources
from graphrun.formats.tables.thresholds import Thresholds
from graphrun.model import loaded
from tests.importers.checks import compare
from tests.importers.trees.test_files import CASES

ZERO = float(np.float32(1e-35))
NOON = 1_700_000_000  # A float32. The next is 128 more.
CATEGORICAL, ZERO_IS_MISSING = 1, 4


def stumps(*splits, names="amount time"):
    """A model of two features. Bit n of its prediction says that split n went left."""
    text = "tree\nversion=v4\nnum_tree_per_iteration=1\nmax_feature_idx=1\nobjective=regression\n"
    text += f"feature_names={names}\nfeature_infos=[0:1] [0:1]\n"
    for at, (feature, threshold, kind) in enumerate(splits):
        text += f"\nTree={at}\nnum_leaves=2\nsplit_feature={feature}\nthreshold={threshold!r}\n"
        text += f"decision_type={kind}\nleft_child=-1\nright_child=-2\nleaf_value={1 << at} 0\n"
        text += "cat_boundaries=0 1\ncat_threshold=9\n"  # The categories 0 and 3.
    return f"{text}\nend of trees\n".encode()


MODEL = stumps((0, 0.1, 0), (1, NOON + 10.5, 0), (1, NOON + 1000.5, 0))
ROWS = [[0.1, NOON + 11], [0.1000000001, NOON + 10], [0.0999999999, NOON + 1000]]
WANTED = [5, 6, 5]
FRAME = pandas.DataFrame(ROWS, columns=["amount", "time"])


def bits(model, inputs):
    return model.run(inputs)["prediction"][:, 0].tolist()


@pytest.mark.parametrize(
    "inputs",
    [
        {"input": np.array(ROWS)},
        {"input": np.asfortranarray(ROWS)},
        {"input": ROWS},
        {"input": FRAME},
        FRAME,
        FRAME[["time", "amount"]].assign(other="x").astype({"time": object}),
        FRAME.to_dict("records"),
        FRAME.to_dict("list"),
    ],
)
def test_float64_in_any_form_takes_lightgbms_branches(inputs, engine):
    model = graphrun.load(MODEL, engine=engine)
    assert model.inputs["input"].dtype == np.float32
    assert bits(model, {"input": np.float32(ROWS)}) != WANTED
    assert bits(model, inputs) == bits(model, inputs) == WANTED


def test_integers_count_as_float64_in_a_table_but_not_in_an_array():
    model, frame = graphrun.load(MODEL, engine="numpy"), FRAME.astype(int)
    assert bits(model, frame) == bits(model, frame.to_dict("series")) == [5, 7, 5]
    assert bits(model, {"input": frame.to_numpy()}) == [7, 7, 1]


@pytest.mark.parametrize("name", ["", "input="])
def test_files_are_read_in_float64_also_after_converting(name, tmp_path):
    graphrun.load(MODEL).save(tmp_path / "model.onnx", optimize=True)
    model = graphrun.load(tmp_path / "model.onnx", engine="numpy")
    (folder := tmp_path / "rows").mkdir()
    FRAME.to_csv(folder / "a.csv", index=False)
    FRAME.to_parquet(folder / "a.parquet")
    np.save(folder / "input.npy", ROWS)
    np.savez(folder / "a.npz", input=ROWS)
    texts = [json.dumps(x) for x in (ROWS, FRAME.to_dict("records"), FRAME.to_dict("list"))]
    for at, text in enumerate(texts):
        (folder / f"{at}.json").write_text(text)
    for source in [*folder.iterdir(), *texts, *([] if name else [folder])]:
        assert bits(model, read_sources([f"{name}{source}"], loaded(model).graph)) == WANTED, source


@pytest.mark.parametrize("dtypes", [None, {"input": np.float64}])
@pytest.mark.parametrize(
    ("split", "left", "right"),
    [
        ((0, 0, CATEGORICAL), [-1 + 1e-9, 1 - 1e-9, 3, 4 - 1e-9], [-1, 1, 3 - 1e-9, 4, math.nan]),
        ((0, 0.0, 0), [ZERO, math.nan], [ZERO * (1 + 1e-9)]),
        ((0, -ZERO, 0), [-ZERO * (1 + 1e-9)], [-ZERO]),
        ((0, 5.0, ZERO_IS_MISSING), [ZERO * (1 + 1e-9), -ZERO * (1 + 1e-9)], [ZERO, -ZERO]),
        ((0, 1e300, 0), [3.4028235e38], [math.inf]),
    ],
)
def test_categories_and_zeros_are_told_in_float64(split, left, right, dtypes):
    model = graphrun.load(stumps(split, names="Column_0 Column_1"), dtypes=dtypes, engine="numpy")
    rows = np.array([[x, 0] for x in left + right])
    assert bits(model, {"input": rows}) == [1] * len(left) + [0] * len(right)


def test_only_a_row_that_float32_cannot_place_needs_a_float64_input(engine):
    data = stumps((1, NOON + 10.5, 0), (1, NOON + 20.5, 0))
    rows = np.array([[0.0, NOON + 10], [0, NOON + 21], [0, NOON + 11]])
    assert bits(graphrun.load(data, engine=engine), {"input": rows[:2]}) == [3, 0]
    with pytest.raises(GraphrunError, match=r"1700000011.0, in row 3 .* --dtype input=float64"):
        graphrun.load(data, engine=engine).run({"input": rows})
    model = graphrun.load(data, engine=engine, dtypes={"input": "float64"})
    assert bits(model, {"input": rows}) == [3, 0, 2]
    session = onnxruntime.InferenceSession(model.to_onnx().SerializeToString())
    assert session.run(None, {"input": rows})[0][:, 0].tolist() == [3, 0, 2]


@pytest.mark.parametrize("name", ["categories", "zero is missing", "ova", "linear"])
def test_a_float64_input_gives_what_the_library_gives(name, engine):
    case = CASES[f"lightgbm {name}"]
    compare(
        case, graphrun.load(case.model, engine=engine, dtypes={"input": "float64"}, **case.load).run
    )


def test_xgboost_has_no_float64_input():
    with pytest.raises(GraphrunError, match="cannot be made float64"):
        graphrun.load(CASES["xgboost categories"].model, dtypes={"input": "float64"})


@settings(max_examples=200)
@given(
    st.floats(-1e30, 1e30),
    st.lists(st.integers(-12, 12), max_size=3),
    st.integers(-12, 12),
)
def test_rounding_crosses_no_threshold_and_fails_only_if_it_must(centre, places, place):
    step = float(np.spacing(np.float32(centre))) / 4
    limits, value = [centre + step * at for at in places], centre + step * place

    def sides(x):
        return [float(x) <= limit for limit in limits]

    nearest = np.float32(value)
    around = [nearest, *np.nextafter(nearest, np.float32([-np.inf, np.inf]))]
    thresholds, rows = Thresholds("x", {1: limits}), np.array([[value, value]])
    if any(sides(x) == sides(value) for x in around):
        ((other, result),) = thresholds.rounded(rows)
        assert other == nearest and result in around and sides(result) == sides(value)
    else:
        with pytest.raises(GraphrunError, match="column 2"):
            thresholds.rounded(rows)


def test_every_row_of_a_long_table_is_rounded_so():
    model = graphrun.load(MODEL, engine="numpy")
    assert bits(model, {"input": np.tile(ROWS, (7000, 1))}) == WANTED * 7000
