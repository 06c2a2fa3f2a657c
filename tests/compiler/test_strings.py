"""Strings become integer codes before a program runs, and labels after it."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphrun.compiler.strings import REASON
from graphrun.errors import GraphrunError
from graphrun.ir import Graph, Program, TensorType
from graphrun.ir.dtypes import STRING
from graphrun.model import Model, profile
from tests.compiler.support import node, rngs
from tests.compiler.test_ml import ml

WORDS = ["", "a", "b", "naïve", "two words", "_Unused"]


def strings(*rows):
    return np.array(rows, object)


def engines(nodes, feeds, constants=None, outputs="y"):
    types = {name: TensorType(x.dtype, (None,) * x.ndim) for name, x in feeds.items()}
    constants = {name: np.asarray(x) for name, x in (constants or {}).items()}
    graph = Graph(tuple(nodes), tuple(feeds), tuple(outputs.split()), constants, types)
    return [Model(Program(graph, {"": 21}), engine=each) for each in ("compiled", "numpy")]


def python_steps(nodes, feeds, *rest, **more):
    """Hold the engines to each other. Gives the ops run around the program, and inside it."""
    compiled, reference = engines(nodes, feeds, *rest, **more)
    expected = reference.run(feeds)
    # The second run takes the quick way in.
    for name, actual in [*compiled.run(feeds).items(), *compiled.run(feeds).items()]:
        assert type(actual) is type(expected[name])
        np.testing.assert_array_equal(actual, expected[name], strict=True)
    steps = [each for each in profile(compiled, feeds) if each.runner == "numpy"]
    return tuple(
        [each.nodes[0].op for each in steps if (each.reason == REASON) == is_around]
        for is_around in (True, False)
    )


def renaming(source, result, **more):
    lists = {"keys_strings": WORDS[:3], "values_strings": WORDS[3:0:-1]}
    return ml("LabelEncoder", source, result, opset=2, **lists, **more)


def test_a_pipeline_of_columns_needs_python_only_at_its_ends():
    nodes = [
        node("Concat", "first second", "both", axis=1),
        node("Equal", "both empty", "is_missing"),
        node("Where", "is_missing filler both", "filled"),
        ml("ArrayFeatureExtractor", "filled column", "one"),
        ml("OneHotEncoder", "one", "hot", cats_strings=["b", "missing", "a"]),
        node("Flatten", "hot", "features"),
        ml(
            "LinearClassifier",
            "features",
            "label scores",
            classlabels_strings=["b", "no", "yes"],
            coefficients=np.eye(3).ravel().tolist(),
        ),
        node("Cast", "label", "y", to=8),
        ml("ZipMap", "scores", "maps", classlabels_strings=["b", "no", "yes"]),
    ]
    feeds = {"first": strings(*[["a"]] * 4), "second": strings(["a"], [""], ["new"], ["b"])}
    constants = {"empty": strings(""), "filler": strings("missing"), "column": [1]}
    around = ["LabelEncoder"] * 3 + ["ZipMap"]
    assert python_steps(nodes, feeds, constants, "y maps scores") == (around, [])


@pytest.mark.parametrize(("outputs", "more"), [("y", []), ("y tokens", ["LabelEncoder"])])
def test_text_is_cut_in_python_and_counted_in_a_kernel(outputs, more):
    nodes = [
        node("Reshape", "x flat", "texts"),
        node("StringNormalizer", "texts", "lower", case_change_action="LOWER"),
        node(
            "com.microsoft.Tokenizer",
            "lower",
            "tokens",
            opset=1,
            tokenexp=r"\w+",
            mark=1,
            mincharnum=2,
            pad_value="#",
        ),
        node(
            "TfIdfVectorizer",
            "tokens",
            pool_strings=["\x03", "#", "the", "cat"],
            ngram_counts=[0, 2],
            ngram_indexes=[0, 1, 2],
            min_gram_length=1,
            max_gram_length=2,
            max_skip_count=0,
            mode="TF",
        ),
    ]
    around = ["Reshape", "StringNormalizer", "Tokenizer", *more]
    for x in (strings(["The cat, the CAT"], ["A dog"]), strings(["?"]), strings(["cat"])):
        assert python_steps(nodes, {"x": x}, {"flat": [-1]}, outputs) == (around, [])


STEPS = [
    lambda a, b, y: [node("Identity", a, y)],
    lambda a, b, y: [node("Gather", f"{a} order", y)],
    lambda a, b, y: [
        node("Concat", f"{a} {b}", f"{y}+", axis=0),
        node("Split", f"{y}+", f"{y}- {y}", num_outputs=2),
    ],
    lambda a, b, y: [node("Equal", f"{a} {b}", f"{y}?"), node("Where", f"{y}? words {b}", y)],
    lambda a, b, y: [
        node("Gather", f"{a} one", f"{y}."),
        node("Shape", b, f"{y}#"),
        node("Expand", f"{y}. {y}#", y),
    ],
    lambda a, b, y: [node("StringConcat", f"{a} {b}", y)],
    lambda a, b, y: [node("Cast", a, y, to=8)],
    lambda a, b, y: [node("Constant", "", y, value=strings("b", "other", ""))],
    lambda a, b, y: [renaming(a, y)],
    lambda a, b, y: [renaming(a, y, default_string="new")],
    lambda a, b, y: [
        ml(
            "LabelEncoder",
            a,
            y,
            4,
            keys_tensor=strings("a", "ab"),
            values_tensor=strings("ab", "a"),
            default_tensor=strings("b"),
        )
    ],
    lambda a, b, y: [
        ml("CategoryMapper", a, f"{y}#", cats_strings=WORDS, cats_int64s=[5, 4, 3, 2, 1, 0]),
        ml("LabelEncoder", f"{y}#", y, classes_strings=WORDS[:4]),
    ],
]


@given(rngs, st.lists(st.sampled_from(STEPS), min_size=1, max_size=6))
def test_codes_change_no_result(rng, steps):
    names, nodes = ["x", "other", "words"], []
    for at, step in enumerate(steps):
        nodes += step(names[-1] if at else "x", rng.choice(names), f"v{at}")
        names.append(f"v{at}")
    nodes.append(ml("OneHotEncoder", names[-1], cats_strings=WORDS[1:]))
    feeds = {name: rng.choice(strings(*WORDS, "new", "ab", "odd"), 3) for name in names[:2]}
    constants = {"words": strings("a", "", "odd"), "order": [2, 0, 0], "one": 1}
    python_steps(
        nodes, feeds, constants, " ".join(["y", *rng.choice(names, rng.integers(3), False)])
    )


def test_strings_that_no_lookup_knows_still_differ():
    nodes = [node("Equal", "x other", "same"), renaming("x", "y"), renaming("other", "z")]
    python_steps(nodes, {"x": strings("p", "q"), "other": strings("r", "q")}, outputs="same y z")


@pytest.mark.parametrize(
    ("faulty", "x"),
    [
        (ml("OneHotEncoder", cats_strings=["a"], zeros=0), strings("a", "zebra")),
        (ml("OneHotEncoder", cats_strings=["a"]), np.array([0, 1])),
        (ml("OneHotEncoder", cats_strings=["a"], colour=1), strings("a")),
        (ml("ZipMap", classlabels_int64s=[1, 2]), np.zeros((1, 3), np.float32)),
        (ml("ZipMap", classlabels_int64s=[1, 2]), np.zeros((1, 2))),
        (ml("CategoryMapper", cats_strings=["a"]), strings("a")),
        (replace(renaming("x", "y", default_tensor=np.array([1])), opset=4), strings("a")),
    ],
)
def test_errors_speak_of_the_graph_as_written(faulty, x):
    messages = []
    for model in engines([faulty], {"x": x}):
        with pytest.raises(GraphrunError) as caught:
            model.run({"x": x})
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize(
    "given", [np.array([["a", "b"]]).T, np.array([[b"a"], [b"b"]]), strings([np.str_("a")], [b"b"])]
)
def test_any_kind_of_string_array_is_taken(given):
    model, _ = engines([renaming("x", "y")], {"x": np.empty((1, 1), STRING)})
    assert model.run({"x": given})["y"].tolist() == [["b"], ["a"]]
    with pytest.raises(GraphrunError, match="null, which is not a string"):
        model.run({"x": strings(["a"], [None])})


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"x": np.array(["zebra"])}, "'zebra' is not one of its categories"),
        ({"x": strings(None)}, "null, which is not a string"),
        ({"x": strings(["a"])}, "It has rank 2, not 1"),
        ({"x": strings("a"), "x/codes": np.array([0])}, "there is no input 'x/codes'"),
        ({"x/codes": np.array([0])}, "there is no input 'x/codes'"),
    ],
)
def test_a_run_after_a_good_one_is_checked_too(wrong, cause):
    good = {"x": strings("a")}
    model, _ = engines([ml("OneHotEncoder", cats_strings=["a"], zeros=0)], good)
    model.run(good)
    with pytest.raises(GraphrunError, match=cause):
        model.run(wrong)
    assert model.run(good)["y"].tolist() == [[1]]


@pytest.mark.parametrize("dtype", ["U1", "U2", ">U3"])
def test_a_long_array_of_fixed_width_strings_is_looked_up_as_it_is(dtype):
    x = np.array(["", "a", "ab", "b", "\xe9", "zz", "a\0b"] * 60, dtype)
    encoder = ml("OneHotEncoder", cats_strings=["abc", "b\0", "\xe9", "a\0b", "ab", ""])
    compiled, reference = engines([encoder], {"x": x.astype(object)})
    for _ in range(2):
        np.testing.assert_array_equal(compiled.run({"x": x})["y"], reference.run({"x": x})["y"])


def test_a_second_start_imports_no_onnx(tmp_path):
    model, _ = engines([renaming("x", "y")], {"x": strings("a")})
    model.save(path := tmp_path / "model.onnx")
    run = f"graphrun.load({str(path)!r}).run({{'x': ['a']}})"
    script = f"import graphrun, sys; {run}; print('onnx' in sys.modules)"
    printed = [subprocess.check_output([sys.executable, "-c", script], text=True) for _ in "12"]
    assert printed[1] == "False\n"
