"""A CSV file that goes to one input as a whole."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphrun import GraphrunError
from graphrun.formats.inputs.tensor_files import read_value
from graphrun.formats.storage.options import ReadOptions
from graphrun.formats.tables.columns import TableInputs
from graphrun.formats.tables.csv_file import read_csv
from graphrun.ir import TensorType
from graphrun.ir.dtypes import dtype_named

NAN = float("nan")
TABLE = [[0.5, -1], [1234.5, 2]]


def from_csv(tmp_path, text, shape=("n", "m"), dtype="float32", encoding="utf-8"):
    (tmp_path / "t.CSV").write_bytes(text.encode(encoding))
    return read_value(tmp_path / "t.CSV", TensorType(dtype_named(dtype), shape), "x")


@pytest.mark.parametrize(
    "text",
    [
        "0.5,-1\n1234.5,2",
        "\ufeffleft,right\r\n0.5, -1\r\n\r\n1.2345E+03,2\r\n,\r\n",
        'Measurements\nExported,2024-05-01,noon\n\nx1,x2\n"0.5","\u22121"\n"1,234.5","2"\n',
        "höhe;breite\n0,5;-1\n1.234,5;2\n",
        "sep=;\n0,5;-1;\n1 234,5;2;\n",
        '"0,5",-1\n"1234,5",2\n',
        "```csv\na,b\ncm,-\n---,---\n0.5,-1\n1234.5,2\n```\n",
        "0.5\t-1\r1234.5\t2\r",
        "# from savetxt\n  5e-1   -1\n1234.5 +2\n",
        ",0,1\n0,0.5,-1.0\n1,1234.5,2.0\n",
        ",,,\n,0.5,-1,\n,1234.5,2,\n",
        "| a | b |\n|---|--:|\n| 0.5 | -1 |\n| 1234.5 | 2 |\n",
        "Prices, 2024\n\nleft\tright\n0,5\t-1\n1234,5\t2\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_tables_as_people_save_them(tmp_path, text, encoding):
    assert from_csv(tmp_path, text, encoding=encoding).tolist() == TABLE


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,x\n3,4", "line 1, column 2: 'x' is not a number"),
        ("1,2\n3\n4,5", "line 2 has 1 values"),
        ("1,2\na,b\n3,4", "line 2"),
        ("-\n1", "line 1"),
        ("#DIV/0!,2\n3,4", "line 1, column 1"),
        ('"1,234",2', "could be 1234 or 1.234"),
        ("0,5;1.5", "'1.5' is not a number like 1,5"),
        ("a,b", "no values"),
        ("1\n2,x\nwords\n3", "line 2"),
        ("1,2\n3,1e999", "line 2, column 2"),
        ("1,2\n3,1_0", "line 2, column 2"),
        ("id,2019\n1,2", "add --header"),
        ("0,1\n7,8", r"line 1 \('0', '1'\) could be a header .* --no-header"),
        ("0,1,2\n1e-05,6,0.7", "could be a header"),
        ("0\n0.5", "could be a header"),
        ("2015,2020\n0.5,1.5", "could be a header"),
        ("a\nunknown\n1.5", "line 2, column 'a': 'unknown' is not a number"),
        ("a\n1.5\n\n2.5", "line 3 is blank.* --blank-lines"),
        ("a\n \n2.5", "line 2 is blank"),
        ("a;b\n250.000;3", "line 2: '250.000' could be 250000 or 250.000.* --decimal"),
        ("a\tb\n1\t3\n250,000\t3", "line 3: '250,000' could be"),
        ("a\n250.000", "could be 250000"),
        ('a,b\n"1\n2",3', "line 2, column 'a'"),
        ("1,2\n3,[4]", "line 2, column 2"),
    ],
)
def test_a_doubtful_table_is_refused(tmp_path, text, message):
    with pytest.raises(GraphrunError, match=message):
        from_csv(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "declared", "shape"),
    [
        ("7", (), ()),
        ("1,2,3", ("n",), (3,)),
        ("1\n2\n3", ("n", 3), (1, 3)),
        ("1,2,3,4\n5,6,7,8", ("n", 2, 2), (2, 2, 2)),
        ("1,2\n3,4", (1, 1, 2, 2), (1, 1, 2, 2)),
        ("1,2\n3,4", ("n", "h", "w"), (1, 2, 2)),
    ],
)
def test_a_table_takes_the_declared_shape(tmp_path, text, declared, shape):
    assert from_csv(tmp_path, text, declared).shape == shape


def test_big_integers_and_strings_in_tables(tmp_path):
    assert from_csv(tmp_path, f"{2**62 + 1},1.0", dtype="int64").tolist() == [[2**62 + 1, 1]]
    big = 2**53 + 1
    text = f"{big}.0,{big}\n{big}e0,1"
    assert from_csv(tmp_path, text, dtype="int64").tolist() == [[big, big], [big, 1]]
    assert from_csv(tmp_path, 'a b.\n"1,5"', ("n",), "string").tolist() == ["a b.", "1,5"]


@pytest.mark.parametrize(
    ("text", "shape", "expected", "note"),
    [
        ("1,2\n,4", ("n", 2), [[1, 2], [NAN, 4]], ""),
        ("1,\n3,4", ("n", "m"), [[1, NAN], [3, 4]], ""),
        ("1,\n3,", ("n", 2), [[1, NAN], [3, NAN]], ""),
        ("a,b\n1,\n2,", ("n", "m"), [[1, NAN], [2, NAN]], ""),
        ("a\tb\n1\t2\n3\t\n", ("n", 2), [[1, 2], [3, NAN]], ""),
        ("\n,\na,b\n,\n\n  \n3,4\n,\n", ("n", 2), [[NAN, NAN], [3, 4]], "skipped 1 row of empty"),
        (",\n1,2\n,\n3,4", ("n", 2), [[NAN, NAN], [1, 2], [NAN, NAN], [3, 4]], ""),
        ('a\n""\n1.5\n""\n\n', ("n",), [NAN, 1.5, NAN], ""),
        ("NA,1\n2,N/A", ("n", 2), [[NAN, 1], [2, NAN]], ""),
        ("0,1\n2,3", (2, 2), [[0, 1], [2, 3]], ""),
        ("0,1", ("n", 2), [[0, 1]], ""),
        ("1.250,2.125", ("n", 2), [[1.25, 2.125]], ""),
        ("250.000;2.5", ("n", 2), [[250, 2.5]], ""),
        ("x\n1,5\n2,5", ("n", 1), [[1.5], [2.5]], ""),
        ("Title,\n,\n1,2", ("n", 2), [[1, 2]], "skipped 1 line of text"),
        ("Exported,2024-05-01\na,b\n1,2", ("n", 2), [[1, 2]], "skipped 1 line of text"),
        ("a,b\n# as, of, May\n1,2", ("n", "m"), [[1, 2]], ""),
        ("A title\n\nsize\n3", ("n",), [3], "skipped 1 line of text"),
        ("größe1,幅2\n1,2", ("n", 2), [[1, 2]], ""),
        ("y,X,z\n1,2,3\n4,5,6", ("n", 1), [[2], [5]], ""),
        ("y,x,z\n1,2,3\n4,5,6", ("n", 3), [[1, 2, 3], [4, 5, 6]], ""),
        ("x,y\n1,2", (2,), [1, 2], ""),
        ("id,x\n1,2", ("n",), [2], ""),
    ],
)
def test_no_row_is_dropped_or_invented_in_silence(tmp_path, caplog, text, shape, expected, note):
    np.testing.assert_array_equal(
        from_csv(tmp_path, text, shape), np.float32(expected), strict=True
    )
    assert note in caplog.text and bool(note) == bool(caplog.text)


@pytest.mark.parametrize(
    ("text", "expected", "note"),
    [
        ('so good.\n""\nbad', ["so good.", "", "bad"], ""),
        ("bad; very bad\n", ["bad; very bad"], ""),
        ("well, yes\n#1, no\n---", ["well, yes", "#1, no", "---"], ""),
        ("A title.\n1,good", ["A title.", "1,good"], ""),
        ("a,b,c", ["a", "b", "c"], ""),
        ('"two\n\nlines"\n last', ["two\n\nlines", " last"], ""),
        ("Title\n\nx\ngood", ["good"], "skipped 1 line of text"),
        ("red\nblue\nred", ["red", "blue", "red"], ""),
        (",text\n0,good\n1,bad", ["good", "bad"], ""),
        ("x\nIt is good.", ["It is good."], ""),
        ('id;x\n1;"a;b"\n2;', ["a;b", ""], ""),
        ("So it is.\nx\nlast", ["So it is.", "x", "last"], ""),
    ],
)
def test_lines_of_text(tmp_path, caplog, text, expected, note):
    assert from_csv(tmp_path, text, ("n",), "string").tolist() == expected
    assert note in caplog.text and bool(note) == bool(caplog.text)


def test_a_stray_quote_swallows_no_rows(tmp_path):
    with pytest.raises(GraphrunError, match="line 2 is not valid CSV"):
        from_csv(tmp_path, 'one.\n"two\nthree\n', ("n",), "string")


@pytest.mark.parametrize(
    ("text", "dtype", "header", "expected"),
    [
        ("0,1\n7,8", "int64", True, [[7, 8]]),
        ("id,2019\n7,8", "int64", True, [[7, 8]]),
        ("a,b\n7,8", "int64", True, [[7, 8]]),
        ("0,1\n0.5,1.5", "float32", False, [[0, 1], [0.5, 1.5]]),
        ("a,b\nc,d", "string", True, [["c", "d"]]),
        ("x_0,x_1\nc,d", "string", False, [["x_0", "x_1"], ["c", "d"]]),
    ],
)
def test_the_user_can_say_whether_there_is_a_header(
    tmp_path, caplog, text, dtype, header, expected
):
    with ReadOptions(header=header).applied():
        assert from_csv(tmp_path, text, ("n", 2), dtype).tolist() == expected
    assert not caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2\n3,", "line 2, column 2: the cell is empty"),
        ("1,2\n,\n3,4", "line 2"),
        ("1,2\n\n3,4.5", "line 3.*whole"),
    ],
)
def test_an_integer_cannot_be_missing(tmp_path, text, message):
    with pytest.raises(GraphrunError, match=message):
        from_csv(tmp_path, text, dtype="int64")


@given(
    st.lists(st.tuples(st.floats(allow_nan=False), st.floats(), st.floats()), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from(["nan", ""]),
    st.sampled_from(["\n", "\n\n"]),
)
def test_any_floats_are_read_exactly(rows, delimiter, missing, newline):
    lines = (delimiter.join(repr(x) if x == x else missing for x in row) for row in rows)
    wanted = TableInputs.of_type("x", TensorType(np.dtype(float), ("n", 3)))
    with ReadOptions(decimal=".").applied():
        np.testing.assert_array_equal(read_csv(newline.join(lines), wanted)["x"], rows)


def test_a_long_table_keeps_its_rows_and_line_numbers(tmp_path):
    lines = ["a;b", *(f"{at};1.250" for at in range(20_000)), "", "# end", ";", "7;0,5"]
    table = from_csv(tmp_path, "\n".join(lines))
    np.testing.assert_array_equal(table[:-2], [[at, 1250] for at in range(20_000)])
    np.testing.assert_array_equal(table[-2:], [[NAN, NAN], [7, 0.5]])
    with pytest.raises(GraphrunError, match="line 20006, column 'b'"):
        from_csv(tmp_path, "\n".join([*lines, "1;x"]))


@pytest.mark.parametrize(
    ("text", "dtype", "flag", "options", "expected"),
    [
        (
            "Tell us about your stay\nFine.",
            "string",
            "--header",
            {"header": True},
            [["Fine."]],
        ),
        ("review\ngreat film", "string", "--header", {"header": True}, [["great film"]]),
        (
            "a,x;y\nb,p;q",
            "string",
            "--delimiter",
            {"delimiter": ",", "header": True},
            [["b", "p;q"]],
        ),
        ("250.000,3", "int64", "--decimal", {"decimal": ","}, [[250000, 3]]),
        ("250.000;3", "float32", "--decimal", {"decimal": "."}, [[250, 3]]),
        ("1\n\n2", "float32", "--blank-lines", {"blank_lines": "skip"}, [[1], [2]]),
        ("1\n\n2", "float32", "--blank-lines", {"blank_lines": "missing"}, [[1], [NAN], [2]]),
    ],
)
def test_what_is_ambiguous_is_an_error_that_names_its_flag(
    tmp_path, text, dtype, flag, options, expected
):
    with pytest.raises(GraphrunError, match=flag):
        from_csv(tmp_path, text, dtype=dtype)
    with ReadOptions(**options).applied():
        np.testing.assert_equal(from_csv(tmp_path, text, dtype=dtype).tolist(), expected)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_unicode_needs_no_flag(tmp_path, encoding):
    assert from_csv(tmp_path, "BMI は。", ("n",), "string", encoding).tolist() == ["BMI は。"]


@pytest.mark.parametrize("encoding", ["gbk", "cp1251", "cp932"])
def test_another_encoding_must_be_named_only_for_text_that_is_needed(tmp_path, encoding):
    text = "Дым,x\nДым,1.5"
    assert from_csv(tmp_path, text, ("n",), encoding=encoding).tolist() == [1.5]
    with pytest.raises(GraphrunError, match=r"line 2, column 'x'.* --encoding"):
        from_csv(tmp_path, "x\nДым", ("n",), "string", encoding)
    with ReadOptions(encoding).applied():
        assert from_csv(tmp_path, "x\nДым", ("n",), "string", encoding).tolist() == ["Дым"]
