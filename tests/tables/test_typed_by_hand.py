"""What people and spreadsheets add to a CSV file does not change its scores."""

import pytest

import graphrun
from graphrun.formats.inputs.sources import read_sources
from graphrun.formats.tables.named import Columns
from graphrun.model import loaded
from tests.tables.test_named_columns import copier, from_csv

DECOMPOSED = "Zu\u0308rich"


def scores(tmp_path, rows, cities=("Rome", "Zürich")):
    """The number of each row's city, from 1, times its price."""
    numbers = {"keys_strings": list(cities), "values_floats": [1, 2], "default_float": 0}
    encoder = {"op": "ai.onnx.ml.LabelEncoder", "attributes": numbers}
    graph = {
        "opsets": {"ai.onnx.ml": 3},
        "inputs": {
            "city": {"dtype": "string", "shape": ["n"]},
            "price": {"dtype": "float32", "shape": ["n"]},
        },
        "nodes": [
            {"op": "Identity", "inputs": ["city"], "outputs": ["same"]},
            {**encoder, "inputs": ["same"], "outputs": ["number"]},
            {"op": "Mul", "inputs": ["number", "price"], "outputs": ["y"]},
        ],
        "outputs": ["y"],
    }
    model, path = graphrun.load(graph, engine="numpy"), tmp_path / "rows.csv"
    path.write_text(f"city,price\n{rows}", "utf-8")
    return model.run(read_sources([str(path)], loaded(model).graph))["y"].tolist()


def test_a_category_is_found_whatever_its_spaces_and_the_encoding_of_its_accents(tmp_path, caplog):
    assert scores(tmp_path, f" Rome ,3\n{DECOMPOSED},5\nZurich,7") == [3, 10, 0]
    assert "' Rome '" in caplog.text


def test_categories_that_the_model_tells_apart_stay_apart(tmp_path, caplog):
    assert scores(tmp_path, "Rome,1\nRome ,1\n Rome,1", ["Rome", "Rome "]) == [1, 2, 0]
    assert not caplog.text


def test_a_tree_models_category_is_found_in_the_same_way(tmp_path):
    model = copier(Columns(["city"], {"city": ["Rome", "Zürich"]}), 1)
    assert from_csv(model, tmp_path, f"city\n{DECOMPOSED}\nRome ").tolist() == [[1], [0]]


@pytest.mark.parametrize(
    ("last", "is_skipped"),
    [("Total,8.3", True), ("Grand total:,8.25", True), ("Total,9", False), ("Oslo,8.25", False)],
)
def test_a_last_row_of_totals_is_skipped_with_a_note(tmp_path, caplog, last, is_skipped):
    assert scores(tmp_path, f"Rome,3\nZürich,5.25\n{last}\n") == [3, 10.5, *[0] * (not is_skipped)]
    assert ("skipped line 4" in caplog.text) == is_skipped


def test_totals_are_no_category_of_a_tree_model(tmp_path):
    model = copier(Columns(["city", "price"], {"city": ["Rome", "Oslo"]}), 2)
    text = "city,price\nRome,1\nOslo,2\nTotal,3"
    assert from_csv(model, tmp_path, text).tolist() == [[0, 1], [1, 2]]
