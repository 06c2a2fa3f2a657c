"""Each rewrite, and the graphs that nearly match it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphrun import GraphrunError
from graphrun.model import profile
from tests.compiler.support import check, models, node, noise, rngs, sizes, threads, with_specials

rng = np.random.default_rng(0)


def layer_norm(x="x", axes=(-1,), second_axes=None, keepdims=1, centre="d"):
    return [
        node("ReduceMean", x, "m", axes=axes, keepdims=keepdims, opset=13),
        node("Sub", f"{x} m", "d"),
        node("Pow", "d power", "p"),
        node("ReduceMean", "p", "v", axes=second_axes or axes, keepdims=keepdims, opset=13),
        node("Add", "epsilon v", "e"),
        node("Sqrt", "e", "s"),
        node("Div", f"{centre} s", "n"),
        node("Mul", "n scale"),
    ]


def norm_constants(**changes):
    return {"power": np.float32(2), "epsilon": np.float32(1e-3), "scale": noise(rng, 6)} | changes


@pytest.mark.parametrize(
    ("graph", "constants", "outputs", "kernels"),
    [
        ({}, {}, "y", 1),
        ({"axes": (1,)}, {}, "y", None),
        ({"axes": (0, 2)}, {}, "y", None),
        ({}, {"scale": noise(rng, 6, 1)}, "y", 1),
        ({}, {"scale": noise(rng, 2, 1, 1, 1)}, "y", 2),
        ({}, {}, "y n", 2),
        ({}, {}, "y d", None),
        ({}, {}, "y s", None),
        ({"second_axes": (1,)}, {}, "y", None),
        ({"keepdims": 0}, {}, "y", None),
        ({"centre": "x"}, {}, "y", None),
        ({}, {"power": np.float32(4)}, "y", None),
        ({}, {"power": np.full((1, 1, 1, 1), 2, "f4")}, "y", None),
        ({}, {"epsilon": np.full((1, 1, 1, 1), 0.5, "f4")}, "y", None),
        ({}, {"epsilon": np.arange(1, 7, dtype="f4")}, "y", None),
    ],
)
def test_spelled_out_layer_norm(graph, constants, outputs, kernels):
    ran = check(
        layer_norm(**graph), {"x": noise(rng, 6, 6, 6)}, norm_constants(**constants), outputs
    )
    if kernels:
        assert (ran[0], len(ran)) == ("layer_norm", kernels)


@pytest.mark.parametrize("one", [1, 2])
def test_spelled_out_rms_norm(one):
    nodes = [
        node("Mul", "x x", "p"),
        node("ReduceMean", "p axes", "v"),
        node("Add", "v epsilon", "e"),
        node("Sqrt", "e", "s"),
        node("Div", "one s", "r"),
        node("Mul", "r x"),
    ]
    constants = norm_constants(axes=[-1], one=np.float32(one))
    assert (check(nodes, {"x": noise(rng, 3, 9)}, constants) == ["layer_norm"]) == (one == 1)


def attention(axis=-1, fill=None, last="p v"):
    guard = [node("IsNaN", "w", "nan"), node("Where", "nan fill w", "p")]
    return [
        node("MatMul", "q k", "s"),
        node("Mul", "s scale", "t"),
        node("Add", "t mask", "u"),
        node("Softmax", "u", "p" if fill is None else "w", axis=axis),
        *(() if fill is None else guard),
        node("MatMul", last),
    ]


@pytest.mark.usefixtures("each_cpu")
@given(rngs, sizes, sizes, sizes, sizes, st.sampled_from([None, 0]), threads)
def test_attention(rng, queries, keys, depth, value_size, fill, threads):
    feeds = {
        "q": with_specials(rng, noise(rng, 2, 3, queries, depth)),
        "k": noise(rng, 2, 1, depth, keys),
        "v": noise(rng, 2, 3, keys, value_size),
        "mask": np.where(rng.random((2, 1, queries, keys)) < 0.4, -np.inf, 0).astype("f4"),
    }
    constants = {"scale": np.float32(0.2), "fill": np.float32(0)}
    ran = check(attention(fill=fill), feeds, constants, threads=threads)
    assert {"attention", "attention_in_place"} & set(ran)


@pytest.mark.parametrize(
    ("graph", "changes", "outputs"),
    [
        ({"axis": 1}, {}, "y"),
        ({}, {}, "y p"),
        ({}, {}, "y u"),
        ({"last": "v p"}, {}, "y"),
        ({"last": "p p"}, {}, "y"),
        ({"last": "p u"}, {}, "y"),
        ({"fill": 1}, {"fill": np.float32(1), "mask": np.full((5, 5), -np.inf, "f4")}, "y"),
        ({}, {"mask": noise(rng, 2, 1, 5, 5)}, "y"),
        ({}, {"v": noise(rng, 2, 1, 5, 5)}, "y"),
        ({}, {"v": noise(rng, 5)}, "y"),
    ],
)
def test_near_misses_of_attention(graph, changes, outputs):
    constants = {"scale": np.float32(0.2)} | {
        name: noise(rng, 3, 5, 5) for name in ("k", "v", "mask")
    }
    ran = check(attention(**graph), {"q": noise(rng, 3, 5, 5)}, constants | changes, outputs)
    assert not {"attention", "attention_in_place"} & set(ran)


@pytest.mark.parametrize(
    ("pad", "conv", "changes", "outputs", "is_fused"),
    [
        ({}, {"pads": [1, 2]}, {}, "y", True),
        ({}, {}, {}, "y p", False),
        ({"mode": "edge"}, {}, {}, "y", False),
        ({}, {"auto_pad": "SAME_UPPER"}, {}, "y", False),
        ({}, {}, {"fill": np.float32(1)}, "y", False),
        ({}, {}, {"pads": [1, 0, 1, 0, 0, 2]}, "y", False),
        ({}, {}, {"pads": [0, 0, -1, 0, 0, 2]}, "y", False),
    ],
)
def test_pad_before_conv(pad, conv, changes, outputs, is_fused):
    nodes = [node("Pad", "x pads fill", "p", **pad), node("Conv", "p w", strides=[2], **conv)]
    constants = {"pads": [0, 0, 1, 0, 0, 2], "fill": np.float32(0), "w": noise(rng, 4, 9, 3)}
    compiled, _ = models(nodes, ["x"], constants | changes, outputs)
    feeds = {"x": noise(rng, 1, 9, 8)}
    check(nodes, feeds, constants | changes, outputs)
    assert any(len(timing.nodes) == 2 for timing in profile(compiled, feeds)) == is_fused


def test_a_costly_node_is_not_repeated_where_it_broadcasts():
    nodes = [node("Sigmoid", "gate", "s"), node("Mul", "x s", "m"), node("Add", "m x")]
    assert len(check(nodes, {"x": noise(rng, 4, 30), "gate": noise(rng, 4, 1)})) == 2
    assert len(check(nodes, {"x": noise(rng, 4, 30), "gate": noise(rng, 4, 30)})) == 1


def test_casts_in_a_chain_each_take_effect():
    nodes = [node("Cast", "x", "i", to=6), node("Cast", "i", "b", to=9), node("Cast", "b", to=1)]
    assert check(nodes, {"x": np.float32([0.5, -0.5, 1.5, 0, -3])}) == ["elementwise"]


@pytest.mark.parametrize(
    ("invalid", "constant"),
    [
        (node("Add", "z c"), np.int32(1)),
        (node("Add", "z c"), np.ones(4, "f4")),
        (node("Clip", "z c"), np.ones(3, "f4")),
        (node("PRelu", "z c"), np.ones((5, 1, 1), "f4")),
        (node("BatchNormalization", "z c c c c"), np.ones(1, "f4")),
        (node("QuantizeLinear", "z c"), np.ones(2, "f4")),
    ],
)
def test_an_invalid_node_in_a_group_is_refused_by_name(invalid, constant):
    compiled, _ = models([node("MatMul", "x x", "z"), invalid], ["x"], {"c": constant})
    with pytest.raises(GraphrunError, match=rf"node 'y' \({invalid.op}\)"):
        compiled.run({"x": noise(rng, 3, 3)})


UNARY = [
    "Relu",
    "Tanh",
    "Sigmoid",
    "Neg",
    "Abs",
    "Erf",
    "Softsign",
    "Softmax",
    "Transpose",
    "Identity",
]
BINARY = ["Add", "Sub", "Mul", "Max", "MatMul"]


@st.composite
def random_graphs(draw):
    """Values are shared, exposed and broadcast at random. All axes have size 9 or 1."""
    names, nodes = ["x", "w"], []
    for count in range(draw(st.integers(2, 9))):
        op = draw(st.sampled_from(UNARY + BINARY * 2))
        inputs = [draw(st.sampled_from(names[:1] + names[-2:]))]
        if op in BINARY:
            inputs.append(
                draw(st.sampled_from(names + ["row", "column", "one"] * (op != "MatMul")))
            )
        attributes = {"axis": draw(st.integers(-2, 1))} if op == "Softmax" else {}
        names.append(f"v{count}")
        nodes.append(node(op, " ".join(draw(st.permutations(inputs))), names[-1], **attributes))
    return nodes, " ".join({names[-1], *draw(st.lists(st.sampled_from(names), max_size=2))})


@pytest.mark.usefixtures("each_cpu")
@settings(max_examples=max(30, settings().max_examples))
@given(random_graphs(), rngs, threads)
def test_random_graphs(graph, rng, threads):
    nodes, outputs = graph
    feeds = {"x": noise(rng, 9, 9) / 2, "column": noise(rng, 9, 1)}
    constants = {"w": noise(rng, 9, 9) / 3, "row": noise(rng, 9), "one": np.float32(0.7)}
    check(nodes, feeds, constants, outputs, threads=threads, tolerance=2e-5)
