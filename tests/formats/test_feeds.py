import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphrun import GraphrunError
from graphrun.formats.inputs.feeds import checked_feeds, size_conflicts
from graphrun.formats.tensors.arrays import as_array
from graphrun.ir.dtypes import INTEGERS, STRING, dtype_named
from tests.formats.support import assert_same, graph_of, passing_through, tensor_type

RIGHT = np.arange(6, dtype=np.float32).reshape(2, 3)
GRAPH = graph_of(passing_through(image=tensor_type("float32", "n", 3)))


def fed(value, declared):
    return checked_feeds(graph_of(passing_through(x=declared)), {"x": value})["x"]


def test_a_right_array_is_not_copied():
    assert checked_feeds(GRAPH, {"image": RIGHT})["image"] is RIGHT


@pytest.mark.parametrize(
    "value",
    [
        RIGHT.tolist(),
        tuple(RIGHT),
        RIGHT.astype(np.float64),
        RIGHT.astype(np.int32),
        RIGHT.astype(">f4"),
        RIGHT.astype(">f8"),
        RIGHT.astype(object),
        RIGHT.astype(ml_dtypes.bfloat16),
        np.asfortranarray(RIGHT),
        RIGHT.repeat(2, axis=1)[:, ::2],
        np.frombuffer(b"\0" + RIGHT.tobytes(), np.float32, offset=1).reshape(2, 3),
        np.ma.array(RIGHT),
    ],
    ids=range(12),
)
def test_other_forms_of_the_same_numbers_are_converted(value):
    array = checked_feeds(GRAPH, {"image": value})["image"]
    assert_same(array, RIGHT)
    assert type(array) is np.ndarray and array.flags.c_contiguous and array.flags.aligned


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"imag": RIGHT}, "no input 'imag'.*Did you mean 'image'"),
        ({"image": RIGHT[0]}, "rank 1, not 2. Add an axis"),
        ({"image": RIGHT.T}, "Axis 1 has size 2, not 3"),
        ({"image": [[1, 2, 3], [4]]}, "same length"),
        ({"image": [["1", "2", "3"]]}, "'1', which is not a number"),
        ({"image": None}, "None"),
        ({"image": RIGHT * 1j}, "complex64, but must be float32"),
        ({"image": np.ma.masked_equal(RIGHT, 1)}, "masked"),
        ({"image": np.zeros((1, 3), "M8[s]")}, "no element type"),
        ([RIGHT], "a dict by name"),
    ],
)
def test_a_wrong_input_is_explained(feeds, message):
    with pytest.raises(GraphrunError, match=message):
        checked_feeds(GRAPH, feeds)


@pytest.mark.parametrize(
    ("number", "dtype"),
    [
        (1.5, "int64"),
        (np.nan, "int32"),
        (2.0**63, "int64"),
        (2**31, "int32"),
        (-1, "uint64"),
        (8, "int4"),
        (2, "bool"),
        (1e39, "float32"),
        (70000, "float16"),
        (500.0, "float8_e4m3fn"),
        (8.0, "float4_e2m1fn"),
        (np.nan, "float4_e2m1fn"),
        (1, "string"),
    ],
)
@pytest.mark.parametrize("form", [list, np.array])
def test_what_would_be_cut_short_or_overflow_is_refused(number, dtype, form):
    with pytest.raises(GraphrunError):
        as_array(form([number]), dtype_named(dtype))


@given(
    st.integers(-(2**64), 2**64) | st.integers(-9, 9), st.sampled_from(sorted(INTEGERS, key=str))
)
def test_integers_are_exact_or_refused(number, dtype):
    info = ml_dtypes.iinfo(dtype)
    for value in ([number, 1.0], np.array([number])):
        if int(info.min) <= number <= int(info.max):
            assert int(as_array(value, dtype)[0]) == number
        else:
            with pytest.raises(GraphrunError, match="range"):
                as_array(value, dtype)


def test_strings_become_objects_that_hold_str():
    for value in (["é", "b"], np.array(["é", "b"]), np.array(["é".encode(), b"b"], object)):
        assert_same(fed(value, tensor_type("string", 2)), np.array(["é", "b"], STRING))


def test_sequences_maps_and_optionals():
    floats = {"dtype": "float32"}
    assert [item.dtype for item in fed([[1], [2, 3]], {"sequence": floats})] == ["float32"] * 2
    assert fed({np.int32(1): 2}, {"map": {"key": "int64", "value": floats}}) == {1: 2.0}
    assert fed(None, {"optional": floats}) is None
    assert fed([1], {"optional": floats}).dtype == np.float32
    with pytest.raises(GraphrunError, match="item 1"):
        fed([[1], ["a"]], {"sequence": floats})
    with pytest.raises(GraphrunError, match="must be a list"):
        fed(RIGHT, {"sequence": floats})


def test_a_symbolic_size_may_differ_but_is_noticed():
    graph = graph_of(passing_through(a=tensor_type("int64", "n"), b=tensor_type("int64", "n")))
    feeds = checked_feeds(graph, {"a": [1], "b": [1, 2]})
    assert size_conflicts(graph, feeds) == ["'n' is 1 in 'a' but 2 in 'b'."]
