"""Tables whose columns go to inputs by name, and outputs that go side by side."""

import csv
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from click.testing import CliRunner

import graphrun
from graphrun.cli import main
from graphrun.formats.inputs.output_files import write_values
from graphrun.formats.inputs.sources import read_sources
from tests.formats.support import graph_of, passing_through, saved, tensor_type

MODEL = passing_through(
    width__cm_=tensor_type("float32", "n", 1),
    city=tensor_type("string", "n", 1),
    rooms=tensor_type("int64", "n"),
)
EXPECTED = {"width__cm_": [[1.5], [np.nan]], "city": [["#1, Rome"], [""]], "rooms": [3, 2**60 + 1]}
FRAME = pd.DataFrame(
    {
        "Rooms": [3, 2**60 + 1],
        "spare": ["a", "b"],
        "CITY": ["#1, Rome", None],
        "width (cm)": [1.5, None],
    }
)


def from_csv(tmp_path, text, *others, model=MODEL):
    (path := tmp_path / "rows.csv").write_text(text, "utf-8")
    return read_sources([str(path), *others], graph_of(model))


def assert_expected(feeds):
    np.testing.assert_equal({name: feeds[name].tolist() for name in feeds}, EXPECTED)


@pytest.mark.parametrize(
    "text",
    [
        FRAME.to_csv(),
        FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL),
        FRAME.to_csv(index=False, sep=";", decimal=","),
        FRAME.to_csv(index=False, sep="\t"),
        "Rooms of the city\n\n" + FRAME.to_csv() + "# the end\n,,,,\n",
        f'city, rooms, width (cm)\n"#1, Rome", 3, 1.5\n, {2**60 + 1}, \n',
        f"city;rooms;width (cm)\n#1, Rome;3;1.5\n;{2**60 + 1};\n",
    ],
)
def test_columns_are_found_by_name(tmp_path, text):
    assert_expected(from_csv(tmp_path, text))


@pytest.mark.parametrize(
    ("last", "width", "city"),
    [("5,,6,", 6, ""), ('5,,,"a,,b"', np.nan, "a,,b"), ("5,,,", np.nan, "")],
)
def test_a_plain_file_keeps_its_text_and_its_order(tmp_path, last, width, city):
    feeds = from_csv(tmp_path, f'rooms,note,width (cm),city\n1,"a, b",2.5, Rome\n3,,4,007\n{last}')
    np.testing.assert_equal(
        [feeds[name].ravel().tolist() for name in ("rooms", "width__cm_", "city")],
        [[1, 3, 5], [2.5, 4, width], [" Rome", "007", city]],
    )


@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        FRAME.convert_dtypes(),
        FRAME.astype({"CITY": "category"}),
        pa.Table.from_pandas(FRAME),
    ],
)
def test_a_frame_runs(frame):
    outputs = graphrun.load(MODEL, engine="numpy").run(frame)
    assert_expected({name.removesuffix("_out"): value for name, value in outputs.items()})


def test_parquet_is_told_by_its_content(tmp_path):
    FRAME.set_index("CITY").to_parquet(tmp_path / "rows")
    assert_expected(read_sources([str(tmp_path / "rows")], graph_of(MODEL)))
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "rows").read_bytes()[:-9])
    with pytest.raises(graphrun.GraphrunError, match="cut short"):
        read_sources([str(tmp_path / "cut.parquet")], graph_of(MODEL))


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame([[1, 2], [3, 4]], index=[7, 3]),
        pd.DataFrame({"x": [1, 3], "y": [2.0, 4]}),
        pd.DataFrame({"id": ["a", "b"], "x": [[1, 2], [3, 4]], "label": [0, 1]}),
        pd.DataFrame({"id": ["a", "b"], "x": [[1, 2], [3, 4]]}),
        pd.DataFrame({"x_1": [2, 4], "label": [0, 1], "x_0": [1, 3]}),
    ],
)
def test_a_wide_input_takes_all_columns_or_those_of_its_name(tmp_path, frame):
    model = passing_through(x=tensor_type("float32", "n", 2))
    assert graphrun.load(model, engine="numpy").run(frame)["x_out"].tolist() == [[1, 2], [3, 4]]
    frame.to_parquet(path := tmp_path / "rows.parquet")
    assert read_sources([str(path)], graph_of(model))["x"].tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rooms,cty,width (cm)\n1,a,2", "no column for 'city'. Did you mean 'cty'"),
        ("1,a,2\n3,b,4", "no column for 'width__cm_', 'city', 'rooms'"),
        ("rooms,City,CITY,width (cm)\n1,a,b,2", "'City', 'CITY' could each be 'city'"),
        ("rooms,city,width (cm)\n1,a,2\n\n,b,3", "line 4, column 'rooms': the cell is empty"),
        ("rooms,city,width (cm)\n1,a,2\n2,b,c,3", "line 3 has 4 values, but the header has 3"),
        ('rooms,width (cm),city\n1,2,"a\n3,4,b\n', "line 2 is not valid CSV"),
        ('rooms, width (cm), city\n1, 2, "a\n3, 4, b\n', "line 2 is not valid CSV"),
        ("rooms,city,width (cm)\n", "no values"),
    ],
)
def test_a_fault_in_a_file_is_named(tmp_path, text, message):
    with pytest.raises(graphrun.GraphrunError, match=message):
        from_csv(tmp_path, text)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (FRAME.drop(columns="CITY"), "no column for 'city'"),
        (FRAME.assign(Rooms=pd.array([1, None], "Int64")), "column 'Rooms': row 2 has no value"),
        (FRAME.assign(Rooms=pd.to_datetime(["2020", "2021"])), "dates"),
        (FRAME.assign(Rooms=["3", "many"]), "not a number"),
    ],
)
def test_a_fault_in_a_frame_is_named(frame, message):
    with pytest.raises(graphrun.GraphrunError, match=message):
        graphrun.load(MODEL, engine="numpy").run(frame)


def test_inputs_that_differ_only_in_case_share_no_column(tmp_path):
    model = passing_through(a=tensor_type("int64", "n"), A=tensor_type("int64", "n"))
    assert from_csv(tmp_path, "A,a\n1,2", model=model) == {"a": 2, "A": 1}
    with pytest.raises(graphrun.GraphrunError, match="no column for 'A'"):
        from_csv(tmp_path, "a,b\n1,2", model=model)


def test_an_input_may_come_from_elsewhere(tmp_path):
    assert from_csv(tmp_path, "city,width (cm)\na,2", "rooms=[5]")["rooms"] == [5]


def test_outputs_go_side_by_side(tmp_path):
    values = {
        "label": np.array(["=1+1", "b"], object),
        "p": [{"=a": float(np.float32(0.1)), "b": 0.5}, {"=a": np.nan, "b": 1.0}],
        "@raw": np.array([[1, -2], [3, 4]]),
    }
    write_values(tmp_path / "out.csv", values)
    assert (tmp_path / "out.csv").read_text().splitlines() == [
        "label,p_=a,p_b,'@raw_0,'@raw_1",
        "'=1+1,0.1,0.5,1,-2",
        "b,NaN,1.0,3,4",
    ]
    write_values(tmp_path / "out.parquet", values)
    assert pd.read_parquet(tmp_path / "out.parquet").iloc[1].tolist()[2:] == [1, 3, 4]


@pytest.mark.parametrize("text", ["a\r=1", "a;=1", "a\n=1", 'a",=1'])
def test_text_starts_no_cell_of_its_own(tmp_path, text):
    write_values(path := tmp_path / "out.csv", {"t": np.array([text], object), "n": np.ones(1)})
    assert b'\n"' + text.replace('"', '""').encode() + b'",1.0\n' in path.read_bytes()


def test_outputs_of_other_lengths_are_refused(tmp_path):
    with pytest.raises(graphrun.GraphrunError, match="'a' has 2 rows, 'b' has 1 row"):
        write_values(tmp_path / "out.csv", {"a": np.ones(2), "b": np.ones(())})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "command", ["run m.json -i in/a.csv -o out/a.csv", "batch m.json in out --format csv"]
)
def test_commands_take_an_encoding_and_a_header(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "m.json", passing_through(x=tensor_type("string", "n")))
    for folder in ("in", "out"):
        (tmp_path / folder).mkdir()
    (tmp_path / "in/a.csv").write_text("Имя\nЮлия\n", "cp1251")
    for flag, expected in (("--header", '"Юлия"\n'), ("--no-header", '"Имя"\n"Юлия"\n')):
        arguments = [*command.split(), "--engine=numpy", "--encoding=cp1251", flag]
        assert CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code == 0
        assert (tmp_path / "out/a.csv").read_text("utf-8") == expected


def test_a_header_that_is_needed_must_decode(tmp_path):
    (path := tmp_path / "rows.csv").write_text("größe,b\n1,2", "cp1252")
    model = passing_through(größe=tensor_type("int64", "n"), b=tensor_type("int64", "n"))
    with pytest.raises(graphrun.GraphrunError, match=r"line 1 holds bytes .* --encoding"):
        read_sources([str(path)], graph_of(model))


def through(column, dtype):
    model = graphrun.load(passing_through(x=tensor_type(dtype, "n")), engine="numpy")
    frame = (
        pd.DataFrame({"x": column}) if isinstance(column, pd.Series) else pa.table({"x": column})
    )
    return model.run(frame)["x_out"].tolist()


def test_a_missing_category_stays_missing():
    assert through(pa.array(["a", None, "b"]).dictionary_encode(), "string") == ["a", "", "b"]
    numbers = through(pa.array([1, None, 2]).dictionary_encode(), "float32")
    np.testing.assert_equal(numbers, [1, np.nan, 2])


def test_a_large_id_is_never_rounded():
    big = 2**53 + 1
    for column in (pa.array([big, None]), pd.Series([big, None], dtype="Int64")):
        assert through(column, "string") == [str(big), ""]
    assert through(pa.array([Decimal(big)]), "int64") == [big]
    for dtype in ("string", "int64"):
        with pytest.raises(graphrun.GraphrunError, match="may have been rounded"):
            through(pd.Series([float(big), 1]), dtype)


def test_labels_with_a_sign_are_written_as_they_are(tmp_path):
    labels = ["-1", "+1", "-", "-0.5", "-1+cmd|x"]
    write_values(tmp_path / "out.csv", {"label": np.array(labels, object)})
    rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert [label for (label,) in rows] == [*labels[:-1], "'-1+cmd|x"]
