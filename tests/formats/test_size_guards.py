"""Conditions on the inputs' sizes, as any model may carry them in its metadata."""

import json

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphrun
from graphrun import GraphrunError
from graphrun.formats.inputs.conditions import Condition

TERMS = st.recursive(
    st.sampled_from(["a", "b", "0", "1", "2", "7", "(-3)", "1.5"]),
    lambda terms: st.builds(
        str.format,
        st.sampled_from(
            [
                *(f"({{}} {op} {{}})" for op in ("+", "-", "*", "/", "//", "%", "and", "or")),
                *(f"({{}} {op} {{}})" for op in ("==", "!=", "<", "<=", ">", ">=")),
                *("min({}, {})", "max({}, {})", "(not {})", "(-{})", "abs({})", "round({})"),
                *("({} ** 2)", "({} if a > b else {})"),
            ]
        ),
        terms,
        terms,
    ),
    max_leaves=8,
)


@given(TERMS, TERMS, st.integers(0, 9), st.integers(0, 9))
def test_a_condition_means_what_it_does_in_python(left, right, a, b):
    text, sizes = f"{left} < {right}", {"a": a, "b": b}
    try:
        wanted = eval(text, dict(sizes))
    except ZeroDivisionError:
        wanted = False
    assert Condition(text).holds(sizes) == wanted


@pytest.mark.parametrize(
    "text", ["open(a)", "a.real", "'a' * 9", "[a]", "a <", "1 < a < 3", "max(a, key=a)", "(" * 999]
)
def test_only_arithmetic_is_a_condition(text):
    with pytest.raises(GraphrunError):
        Condition(text)


@pytest.mark.parametrize("text", ["9 ** 9 ** 9 ** a > 0", "sqrt(-a)", "min() > a"])
def test_a_condition_that_cannot_be_worked_out_does_not_hold(text):
    assert not Condition(text).holds({"a": 3})


def guarded(**metadata):
    header = '<ir_version: 10, opset_import: ["": 21]>'
    proto = onnx.parser.parse_model(f"{header} g (float[n] x) => (float[n] y) {{y = Neg(x)}}")
    proto.graph.input[0].metadata_props.add(key="graphrun.sizes", value=json.dumps(metadata))
    return graphrun.load(proto, engine="numpy")


@pytest.mark.parametrize(
    "metadata", [{}, {"names": ["n", "m"]}, {"names": ["n"], "conditions": ["open(n)"]}]
)
def test_bad_metadata_is_named(metadata):
    with pytest.raises(GraphrunError, match=r"metadata 'graphrun\.sizes' is not valid"):
        guarded(**metadata).run({"x": np.ones(2, np.float32)})
