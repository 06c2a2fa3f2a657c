"""Files that are damaged, of another kind, or saved in another way."""

import json
import pickle
import zlib
from pathlib import Path

import numpy as np
import pytest

import graphrun
from graphrun.formats.tables.named import Columns, columns_of
from graphrun.model import loaded
from tests.importers.checks import compare
from tests.importers.mutation import check_mutants
from tests.importers.stored import read_cases

CASES = {case.name: case for case in read_cases(Path(__file__).with_name("cases.tar.xz"))}
TABLES = {case.name: case for case in read_cases(Path(__file__).with_name("tables.tar.xz"))}


def columns(data):
    return columns_of(loaded(graphrun.load(data)).graph).get("input")


@pytest.mark.parametrize("name", TABLES)
def test_features_by_name_give_what_the_library_gives(name, tmp_path):
    model = graphrun.load(TABLES[name].model)
    compare(TABLES[name], model.run)
    model.save(tmp_path / "model.onnx", optimize=True)
    compare(TABLES[name], graphrun.load(tmp_path / "model.onnx").run)


def test_names_that_lightgbm_made_up_are_no_names():
    assert columns(CASES["lightgbm binary"].model) is None


def test_a_list_of_categories_that_two_columns_could_own_goes_to_neither():
    text = TABLES["lightgbm"].model.decode()
    assert columns(text.encode()).categories["size"] == ["S", "M", "L"]
    start = text.index("feature_infos=")
    line = text[start : text.index("\n", start)]
    ranges = line.split(" ")
    text = text.replace(line, " ".join([*ranges[:2], "[0:2]", *ranges[3:]]))
    text = text.replace(', ["S", "M", "L"]]', "]").replace("feature: 1,3]", "feature: 1,3,4]")
    doubtful = ["city", "income", "zone", "size"]
    assert columns(text.encode()).categories == {name: [] for name in doubtful}


def test_category_names_that_xgboost_cut_short_are_unknown():
    document = json.loads(CASES["xgboost categories"].model)
    learner = document["learner"]
    learner["feature_names"] = list("abcde")
    names = {"offsets": [0, 2, 3, 6], "values": np.frombuffer("züban".encode(), "i1").tolist()}
    learner["gradient_booster"]["model"]["cats"]["enc"] = [names] * 4
    found = columns(json.dumps(document).encode())
    assert found == Columns(list("abcde"), {"d": ["zü", "b", None], "e": []})


@pytest.mark.parametrize("name", ["lightgbm categories", "xgboost categories"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_reads_the_same(name, encoding):
    text = CASES[name].model.decode()
    text = json.dumps(json.loads(text), indent=2) if "xgboost" in name else text
    compare(CASES[name], graphrun.load(text.replace("\n", "\r\n").encode(encoding)).run)


def test_a_booster_with_a_best_iteration_says_that_all_trees_are_used(caplog):
    graphrun.load(CASES["xgboost a Booster past its best iteration"].model)
    assert "save booster[:1]" in caplog.text


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("lightgbm binary", "end of trees", "", "LightGBM model that is cut short"),
        ("lightgbm binary", "objective=binary", "objective=new", "objective 'new'.*'poisson'"),
        ("lightgbm binary", "max_feature_idx=4", "max_feature_idx=1", "lacks a feature"),
        ("lightgbm binary", "num_leaves=7", "num_leaves=8", "tree 0 has 6 values"),
        ("lightgbm binary", "left_child=", "left_child=1", "do not form a tree"),
        ("xgboost dart", '"num_feature":"5","num_t', '"num_feature":"1","num_t', "reads a feature"),
        ("xgboost dart", '"tree_info":[0', '"tree_info":[3', "feeds an output"),
        ("xgboost dart", '"left_children":[1', '"left_children":[99', "child does not exist"),
        ("xgboost dart", '"split_indices"', '"other"', "an XGBoost model.*`split_indices`"),
        ("xgboost dart", '"name":"dart"', '"name":"new"', "booster 'new'"),
    ],
)
def test_a_flaw_is_named(name, old, new, message):
    with pytest.raises(graphrun.GraphrunError, match=message):
        graphrun.load(CASES[name].model.replace(old.encode(), new.encode(), 1))


@pytest.mark.parametrize(
    "name", ["lightgbm linear", "xgboost categories", "xgboost vector leaves", "xgboost one-hot"]
)
def test_a_damaged_file_runs_or_is_refused(name):
    check_mutants(CASES[name].model, 60, strict=True)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\x80\x04\x8c\x0fxgboost.sklearn", r"pickled XGBoost.*save_model\('model.json'\)"),
        (b"\x80\x04\x8c\x10lightgbm.sklearn", r"pickled LightGBM.*booster_.save_model"),
        (pickle.dumps({"model": None}), r"never opened.*For XGBoost.*For LightGBM"),
        (zlib.compress(pickle.dumps({}), 3), r"joblib.*never opened.*save_model"),
        (b"binf" + bytes(200), "old binary format"),
        (b'[\n  { "nodeid": 0, "leaf": 1}]', r"dump_model.*save_model\('model.json'\)"),
        (b'{"name": "tree", "version": "v4"}', r"dump_model.*save_model\('model.txt'\)"),
    ],
)
def test_other_files_get_the_line_that_saves_the_model(data, message):
    with pytest.raises(graphrun.GraphrunError, match=message):
        graphrun.load(data)


@pytest.mark.parametrize("marker", [np.inf, -np.inf, -999, 1e-7])
def test_any_marker_that_xgboost_1_saved_counts_as_missing(marker):
    document = json.loads(CASES["xgboost categories"].model)
    document["learner"]["attributes"]["scikit_learn"] = json.dumps({"missing": marker})
    model = graphrun.load(json.dumps(document).encode(), outputs=["margin"], engine="numpy")
    marked, absent = (model.run({"input": np.full((1, 5), x)}) for x in (marker, np.nan))
    np.testing.assert_equal(marked, absent)
