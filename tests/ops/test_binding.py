import ml_dtypes
import numpy as np
import pytest

from graphrun.errors import GraphrunError
from graphrun.ir import Graph, Node, Tensor
from graphrun.ops import BoundOp, check_ops, find_op, op, registry
from tests.ops.case import assert_same, f32, i64


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    copy = {name: dict(meanings) for name, meanings in registry.registered_ops().items()}
    monkeypatch.setattr(registry, "_OPS", copy)


def node(name, inputs="x", outputs="y", opset=21, **attributes):
    domain, _, name = name.rpartition(".")
    return Node(name, tuple(inputs), tuple(outputs), attributes, opset, domain)


def test_a_node_gets_the_meaning_of_its_opset():
    assert [find_op(node("Clip", opset=opset)).since for opset in (1, 10, 11, 21)] == [1, 1, 11, 11]
    assert find_op(node("Gelu", opset=19)) is None


def test_defaults_come_from_the_schema_of_that_opset():
    old, new = (BoundOp(node("Selu", opset=opset)).attributes["alpha"] for opset in (1, 6))
    assert (old, new) == pytest.approx((1.6732, 1.6732632), abs=1e-7)


def test_an_int_serves_for_a_float():
    assert_same(BoundOp(node("LeakyRelu", alpha=2))([f32([-1])])[0], f32([-2]))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (node("Add"), "1 inputs, but needs at least 2"),
        (node("Relu", outputs="yz"), "2 outputs, but takes at most 1"),
        (node("Add", ["a", ""]), "input B cannot be left out"),
        (node("Elu", alfa=1.0), "no attribute 'alfa'. Did you mean 'alpha'"),
        (node("Elu", alpha="one"), "attribute 'alpha': it must be of type float"),
        (node("Transpose", perm=1), "must be of type ints"),
        (node("Cast"), "'to' is required"),
        (node("Relu", opset=999), "opset 999 of ONNX, but the installed onnx"),
    ],
)
def test_a_malformed_node_is_refused_before_it_runs(bad, message):
    with pytest.raises(GraphrunError, match=message):
        BoundOp(bad)


def test_allowed_dtypes_depend_on_the_opset():
    assert BoundOp(node("Relu", opset=14))([i64(-1)]) == (0,)
    with pytest.raises(GraphrunError, match="at opset 13, its input X cannot be int64"):
        BoundOp(node("Relu", opset=13))([i64(-1)])


def test_a_failure_names_the_node_and_describes_its_inputs():
    with pytest.raises(
        GraphrunError, match=r"'y' \(Add\) failed.*'a' float32\[2\], 'b' float32\[3"
    ):
        BoundOp(node("Add", "ab"))([f32([1, 2]), f32([1, 2, 3])])


def test_unknown_ops_are_listed_together_with_hints():
    graph = Graph((node("relu"), node("Gelu", opset=13), node("Add")), ("x",), ("y",))
    with pytest.raises(GraphrunError, match=r"(?s)2 ops.*from opset 20.*Did you mean 'Relu'"):
        check_ops(graph)


def test_a_widened_op_rounds_back_only_its_floats():
    x = np.array([1, 3, 2], ml_dtypes.bfloat16)
    values, indices = BoundOp(node("TopK", "xk", "vi", opset=24))([x, i64([1])])
    assert_same([values, indices], [x[1:2], i64([1])])


def test_an_attribute_that_the_function_lacks_is_refused_and_not_ignored():
    op("LeakyRelu", since=16)(lambda x: x)
    BoundOp(node("LeakyRelu"))
    with pytest.raises(GraphrunError, match="does not support its attribute 'alpha'"):
        BoundOp(node("LeakyRelu", alpha=0.5))


def test_an_op_with_no_schema_takes_its_signature_from_its_function():
    @op("test.Affine")
    def affine(x: Tensor, bias: Tensor | None = None, *, scale: float = 2.0) -> Tensor:
        return x * scale + (0 if bias is None else bias)

    assert_same(BoundOp(node("test.Affine"))([f32(1)])[0], f32(2))
    assert_same(BoundOp(node("test.Affine", "xb", scale=3))([f32(1), f32(1)])[0], f32(4))
    with pytest.raises(GraphrunError, match="takes at most 2"):
        BoundOp(node("test.Affine", "xyz"))
    with pytest.raises(GraphrunError, match="must be of type float"):
        BoundOp(node("test.Affine", scale="big"))


@pytest.mark.parametrize(
    "annotation", ["Tensor | None", "typing.Optional[Tensor]", "Unknown | None"]
)
def test_an_input_that_takes_none_may_be_left_out(annotation):
    @op("test.Either")
    def either(first: annotation, second):
        return second if first is None else first

    assert BoundOp(node("test.Either", ["", "x"]))([None, f32(2)]) == (2,)


def test_each_node_has_a_cache_of_its_own():
    @op("test.Count")
    def count(x, *, cache):
        cache["calls"] = cache.get("calls", 0) + 1
        return i64(cache["calls"])

    first, second = BoundOp(node("test.Count")), BoundOp(node("test.Count"))
    assert [bound([f32(0)])[0] for bound in (first, first, second)] == [1, 2, 1]
