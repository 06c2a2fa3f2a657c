"""An input with names for its columns takes tables, features and records by name."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from click.testing import CliRunner

import graphrun
from graphrun import GraphrunError
from graphrun.cli import main
from graphrun.formats.inputs.random_feeds import random_feeds
from graphrun.formats.inputs.sources import read_sources
from graphrun.formats.tables.named import METADATA_KEY, Columns, with_columns
from graphrun.model import Model, loaded

COLUMNS = Columns(
    ["age", "home_town", "zone", "pay"], {"home_town": ["Rome", "NA"], "zone": [9, 0]}
)
FEATURES = {
    "note": ["# a", "b", "c"],
    "pay": [1.5, None, 3.0],
    "zone": [0, 9, None],
    "Home town": ["NA", None, "Rome"],
    "age": [30, 40, 50],
}
MATRIX = np.float32([[30, 1, 1, 1.5], [40, np.nan, 0, np.nan], [50, 0, np.nan, 3]])
RECORDS = [dict(zip(FEATURES, row, strict=True)) for row in zip(*FEATURES.values(), strict=True)]
FRAME = pd.DataFrame(FEATURES)


def copier(columns=COLUMNS, width=4, **others):
    """A model whose output `y` is its input `x`."""
    plain = graphrun.load(
        {
            "inputs": {"x": {"dtype": "float32", "shape": ["n", width]}, **others},
            "nodes": [{"op": "Identity", "inputs": ["x"], "outputs": ["y"]}],
            "outputs": ["y", *others],
        }
    )
    program = loaded(plain).program
    graph = with_columns(program.graph, "x", columns) if columns else program.graph
    return Model(replace(program, graph=graph), engine="numpy")


def from_file(model, path, prefix=""):
    return read_sources([f"{prefix}{path}"], loaded(model).graph)["x"]


def from_csv(model, tmp_path, text):
    (tmp_path / "rows.csv").write_text(text)
    return from_file(model, tmp_path / "rows.csv")


@pytest.mark.parametrize("is_under_input", [False, True])
@pytest.mark.parametrize(
    "given",
    [
        FEATURES,
        RECORDS,
        FRAME,
        FRAME.astype({"zone": "category", "Home town": "category"}),
        FRAME.convert_dtypes(),
        dict(FRAME.items()),
        pa.table(FEATURES),
    ],
    ids=["features", "records", "frame", "categories", "nullable", "series", "arrow"],
)
def test_each_form_is_matched_by_name(given, is_under_input):
    result = copier().run({"x": given} if is_under_input else given)["y"]
    np.testing.assert_array_equal(result, MATRIX, strict=True)


@pytest.mark.parametrize("row", [RECORDS[0], FRAME.iloc[0], {"x": FRAME.iloc[0]}])
def test_single_values_are_one_row(row):
    np.testing.assert_array_equal(copier().run(row)["y"], MATRIX[:1], strict=True)


def test_a_frame_of_numbers_is_reordered():
    frame = pd.DataFrame([[3, 1, 2]], columns=list("cab"))
    assert copier(Columns(list("abc")), 3).run(frame)["y"].tolist() == [[1, 2, 3]]


@pytest.mark.parametrize("prefix", ["", "x="])
@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("rows.csv", FRAME.to_csv),
        ("rows.csv", lambda path: FRAME.to_csv(path, sep=";", decimal=",", index=False)),
        ("rows.parquet", FRAME.set_index("pay").to_parquet),
        ("rows.json", lambda path: path.write_text(json.dumps(RECORDS))),
        ("rows.json", lambda path: path.write_text(json.dumps(FEATURES))),
        ("rows.json", lambda path: path.write_text(json.dumps({"x": RECORDS}))),
    ],
)
def test_files_are_matched_by_name(name, write, prefix, tmp_path):
    write(tmp_path / name)
    np.testing.assert_array_equal(from_file(copier(), tmp_path / name, prefix), MATRIX, strict=True)


def test_a_missing_column_is_named(tmp_path):
    frame = FRAME.rename(columns={"pay": "pays"})
    message = "no column 'pay'.*Did you mean 'pays'"
    for given in (frame, frame.to_dict("list"), frame.to_dict("records"), {"x": frame}):
        with pytest.raises(GraphrunError, match=message):
            copier().run(given)
    with pytest.raises(GraphrunError, match=message):
        from_csv(copier(), tmp_path, frame.to_csv())
    with pytest.raises(GraphrunError, match="no column 'age', 'home_town'"):
        from_csv(copier(), tmp_path, "a,b,c,d\n1,0,0,2\n")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([RECORDS[0], {"age": 1}], "column 'Home town': record 2 lacks it"),
        ({**FEATURES, "pay": 1}, "column 'pay': it has 1 value, but 'age' has 3"),
        ({**RECORDS[0], "age": "old"}, "column 'age': it holds 'old'"),
        ({**RECORDS[0], "Home town": "Roma"}, "not one of its categories.*Did you mean 'Rome'"),
        ({**RECORDS[0], "zone": 1}, "'1' is not one of its categories"),
        ({**FEATURES, "Home town": ["Rome", "1", "NA"]}, "'1' is not one of its categories"),
    ],
)
def test_a_bad_feature_is_named(given, message):
    with pytest.raises(GraphrunError, match=message):
        copier().run(given)


def test_an_unknown_category_is_missing_where_the_model_says_so(caplog):
    model = copier(replace(COLUMNS, unknown_is_missing=True))
    assert np.isnan(model.run({**RECORDS[0], "Home town": "Oslo"})["y"][0, 1])
    assert "no category 'Oslo'" in caplog.text


def test_without_stored_categories_only_codes_are_taken(tmp_path):
    model = copier(Columns(["a"], {"a": []}), 1)
    assert from_csv(model, tmp_path, "a\n2\n").tolist() == [[2]]
    with pytest.raises(GraphrunError, match=r"'Rome'.*only the codes"):
        from_csv(model, tmp_path, "a\nRome\n")
    with pytest.raises(GraphrunError, match="only their codes"):
        model.run(pd.DataFrame({"a": pd.Categorical([10, 20])}))


def test_numbers_in_a_column_of_text_are_its_codes():
    assert copier().run({**RECORDS[0], "Home town": 1})["y"][0, 1] == 1


def test_a_file_with_no_header_is_taken_in_order(tmp_path, caplog):
    assert from_csv(copier(), tmp_path, "7,Rome,0,2\n8,NA,9,3\n").tolist() == [
        [7, 0, 1, 2],
        [8, 1, 0, 3],
    ]
    assert "no header" in caplog.text


def test_a_named_matrix_stands_beside_other_inputs(tmp_path):
    model = copier(weight={"dtype": "int64", "shape": ["n"]})
    given = {**FEATURES, "weight": [1, 2, 3]}
    pd.DataFrame(given).to_csv(tmp_path / "rows.csv")
    read = read_sources([str(tmp_path / "rows.csv")], loaded(model).graph)
    for each in (given, pd.DataFrame(given), read):
        results = model.run(each)
        np.testing.assert_array_equal(results["y"], MATRIX)
        assert results["weight"].tolist() == [1, 2, 3]


def test_a_column_may_have_the_name_of_its_input():
    assert copier(Columns(["x", "z"]), 2).run({"z": 1, "x": 2})["y"].tolist() == [[2, 1]]


def test_records_have_no_order_for_an_input_without_names():
    with pytest.raises(GraphrunError, match="convert --columns x="):
        copier(None).run(RECORDS)


@pytest.mark.parametrize("suffix", ["onnx", "json"])
def test_convert_gives_names_that_outlast_other_edits(suffix, tmp_path):
    first, second, third = tmp_path / "a.onnx", tmp_path / f"b.{suffix}", tmp_path / "c.onnx"
    copier(None, 2).save(first)
    for arguments in (
        [first, second, "--columns", 'x=b, "a,c"'],
        [second, third, "--rename", "x=rows", "--optimize", "--opset", "15", "--dim", "n=1"],
    ):
        result = CliRunner().invoke(main, ["convert", *map(str, arguments)])
        assert result.exit_code == 0, result.output
    assert graphrun.load(third).run({"a,c": 1, "b": 2})["y"].tolist() == [[2, 1]]


@pytest.mark.parametrize(
    ("columns", "message"),
    [("x=a", "does not fit 1 column name"), ("x=a,a", "called 'a'"), ("z=a,b", "no input 'z'")],
)
def test_convert_refuses_names_that_do_not_fit(columns, message, tmp_path):
    copier(None, 2).save(path := tmp_path / "a.onnx")
    result = CliRunner().invoke(main, ["convert", str(path), str(path), "--columns", columns])
    assert result.exit_code
    assert message in result.output


def test_made_up_inputs_hold_codes_in_categorical_columns():
    x = random_feeds(loaded(copier()).graph, dims={"n": 50})["x"]
    assert set(x[:, 1:3].flat) == {0, 1}
    assert len(set(x[:, 0])) == 50


def test_damaged_metadata_is_named():
    proto = copier().to_onnx()
    (entry,) = proto.graph.input[0].metadata_props
    entry.value = '{"names": 3}'
    with pytest.raises(GraphrunError, match=METADATA_KEY):
        graphrun.load(proto).run(FRAME)


@pytest.mark.parametrize("name", ["records", "column_names"])
def test_a_column_may_be_called_as_another_tables_attribute_is(name):
    frame = FRAME.assign(**{name: 0})
    np.testing.assert_array_equal(copier().run(frame)["y"], MATRIX)


def test_each_frame_is_matched_by_its_own_header():
    model, frame = copier(Columns(["a", "b"]), 2), pd.DataFrame({"a": [1.0], "b": [2.0]})
    for each in (frame, frame, frame[["b", "a"]], frame[["b", "a"]], frame):
        assert model.run(each)["y"].tolist() == [[1, 2]]
