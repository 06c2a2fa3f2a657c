"""Files laid out as athena's `write_onnx` does, against NumPy that follows athena's source."""

import json

import numpy as np
import pytest
from google.protobuf.json_format import MessageToDict
from onnx import TensorProto, helper, numpy_helper

import graphrun
from graphrun import GraphrunError
from graphrun.formats import athena
from tests.importers.mutation import check_mutants

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def node(op, inputs, output, **attributes):
    return helper.make_node(
        op, inputs.split(), [output], attributes.pop("name", output), **attributes
    )


def exported(nodes, inputs, output_shape, **weights):
    declared = [helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in inputs.items()]
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, output_shape)
    stored = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "athena_network", declared, [output], stored)
    opsets = [helper.make_opsetid("", 17)]
    model = helper.make_model(graph, producer_name="Athena", ir_version=8, opset_imports=opsets)
    return MessageToDict(model)


def run(document, **feeds):
    """Through a converted copy, which must not be repaired a second time."""
    converted = MessageToDict(graphrun.load(document).to_onnx())
    return graphrun.load(converted, engine="numpy").run(feeds)["y"]


def close(got, wanted):
    assert got.shape == wanted.shape
    np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)


X, KERNEL = normal(2, 5, 4, 2), normal(3, 2, 2, 3)
# Its sizes are listed as Fortran has them, and so are its numbers.
STORED_KERNEL = KERNEL.ravel("F").reshape(KERNEL.shape)
CONV = node("Conv", "x k", "c", kernel_shape=[3, 2], strides=[2, 1], dilations=[1, 1])
CONVOLVED = np.einsum(
    "nijcab,abcf->nijf", np.lib.stride_tricks.sliding_window_view(X, (3, 2), (1, 2))[:, ::2], KERNEL
)
IMAGES = {"x": ["batch_size", 5, 4, 2]}


def test_images_are_flattened_in_fortrans_order():
    weight = normal(2, 18)
    nodes = [CONV, node("Flatten", "c", "f"), node("Gemm", "f w", "y", transB=1)]
    document = exported(nodes, IMAGES, ["batch_size", 2], k=STORED_KERNEL, w=weight)
    close(run(document, x=X), np.stack([weight @ sample.ravel("F") for sample in CONVOLVED]))


def test_an_image_comes_out_in_its_declared_shape():
    pool = node("AvgPool", "c", "p", kernel_shape=[1, 3], strides=[1, 3])
    nodes = [CONV, pool, node("Swish", "p", "s"), node("Softmax", "s", "y")]
    pooled = CONVOLVED.mean(2, keepdims=True)
    powers = np.exp(pooled / (1 + np.exp(-pooled)))
    document = exported(nodes, IMAGES, ["batch_size", 2, 1, 3], k=STORED_KERNEL)
    close(run(document, x=X), powers / powers.sum((1, 2, 3), keepdims=True))


def test_lost_padding_is_blamed_on_the_export():
    nodes = [CONV, node("Tanh", "c", "y")]
    with pytest.raises(GraphrunError, match=r"athena's export leaves out the padding.*'valid'"):
        graphrun.load(exported(nodes, IMAGES, ["batch_size", 3, 4, 3], k=STORED_KERNEL))


OPERATORS = ["DynamicLno", "FixedLno", "NeuralOperator"]


@pytest.mark.parametrize("op", OPERATORS)
def test_a_neural_operator(op):
    x, local, bias, mixing, of_mean = normal(2, 4), normal(3, 4), normal(3), normal(2, 2), normal(3)
    poles, residues = np.float32([[0.5], [2]]), normal(2, 1)

    def through_modes(poles, mixed):
        modes = np.array([sum(np.exp(-s * j / 3) * x[:, j] for j in range(4)) for s in poles])
        return np.stack([np.exp(-poles * i / 2) @ mixed(modes) for i in range(3)], 1)

    weights, rest = {
        "DynamicLno": ([poles, residues, local], through_modes(poles[:, 0], residues.__mul__)),
        "FixedLno": ([mixing, local], through_modes(np.pi * np.array([1, 2]), mixing.dot)),
        "NeuralOperator": ([local, of_mean], np.outer(x.mean(1), of_mean)),
    }[op]
    named = {f"p{at}": weight for at, weight in enumerate([*weights, bias])}
    nodes = [node(op, " ".join(["x", *named]), "y", num_inputs=4)]
    close(run(exported(nodes, {"x": ["n", 4]}, ["n", 3], **named), x=x), x @ local.T + rest + bias)


def test_message_passing_is_linked_up():
    axis = node("Constant", "", "axis", value_ints=[1])
    nodes = [
        node("Identity", "input_3_edge", "node_1_edge_in", name="node_1_rename_edge"),
        axis,
        axis,
        node("Unsqueeze", "node_2_degree_in axis", "column"),
        node("Div", "input_3_vertex column", "y"),
    ]
    inputs = {"input_3_vertex": ["num_nodes", 2], "input_3_degree": ["num_nodes"]}
    x, degree = normal(3, 2), np.float32([1, 2, 4])
    document = exported(nodes, inputs, ["batch_size", 2, 0])
    close(run(document, input_3_vertex=x, input_3_degree=degree), x / degree[:, None])


def test_what_is_no_op_is_listed_in_one_message():
    nodes = [node("Unknown", "x", "a"), node("Gaussian", "a", "b"), node("Unknown", "b", "y")]
    with pytest.raises(GraphrunError, match=r"athena's export.*'Unknown' \(2, first at 'a'\), 'Ga"):
        graphrun.load(exported(nodes, {"x": [1]}, [1]))


def test_batch_normalization_is_blamed_on_the_export():
    text = json.dumps(
        exported([node("BatchNormalization", "x", "y", epsilon=0.5)], {"x": [1]}, [1])
    )
    with pytest.raises(GraphrunError, match="athena's export writes batch normalization"):
        graphrun.load(text.replace("0.5", "(.5)").encode())


def test_dropout_scales_by_a_rate_that_must_be_stated():
    with pytest.raises(GraphrunError, match=r"dropout layer 'y'.*\"ratio\""):
        graphrun.load(exported([node("Dropout", "x", "y")], {"x": [1]}, [1]))
    document = exported([node("Dropout", "x", "y", ratio=0.25)], {"x": [2]}, [2])
    close(run(document, x=np.float32([4, -8])), np.float32([3, -6]))


def test_padding_that_a_later_stride_could_hide_must_be_stated():
    def network(**pads):
        conv = node("Conv", "x k", "c", kernel_shape=[3, 1], **pads)
        pool = node("AvgPool", "c", "p", kernel_shape=[2, 1], strides=[4, 1])
        nodes = [conv, pool, node("Flatten", "p", "f"), node("Gemm", "f w", "y", transB=1)]
        weights = {"k": np.ones((3, 1, 1, 1), "f"), "w": np.ones((1, 1), "f")}
        return exported(nodes, {"x": ["n", 5, 1, 1]}, ["n", 1], **weights)

    with pytest.raises(GraphrunError, match=r"with and without padding at 'c'.*\"pads\""):
        graphrun.load(network())
    x = np.float32([1, 2, 4, 8, 16]).reshape(1, 5, 1, 1)
    assert run(network(pads=[0, 0, 0, 0]), x=x) == (7 + 14) / 2
    assert run(network(pads=[1, 0, 1, 0]), x=x) == (3 + 7) / 2
    assert run(network(pads=[2, 0, 0, 0]), x=x) == (1 + 3) / 2


def test_a_max_pool():
    pool = node("MaxPool", "x", "y", kernel_shape=[2, 3], strides=[3, 1])
    wanted = np.lib.stride_tricks.sliding_window_view(X, (2, 3), (1, 2))[:, ::3].max((4, 5))
    close(run(exported([pool], IMAGES, ["batch_size", 2, 2, 2]), x=X), wanted)


ACTIVATIONS = {
    "None": lambda x: x,
    "Linear": lambda x: x,
    "Relu": lambda x: np.maximum(x, 0),
    "LeakyRelu": lambda x: np.maximum(x, x / 100),
    "Selu": lambda x: 1.0507 * np.where(x > 0, x, 1.67326 * np.expm1(x)),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Swish": lambda x: x / (1 + np.exp(-x)),
    "Tanh": np.tanh,
    "Softmax": lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True),
}


@pytest.mark.parametrize("op", ACTIVATIONS)
def test_an_activation(op):
    x = normal(2, 6)
    close(run(exported([node(op, "x", "y")], {"x": ["n", 6]}, ["n", 6]), x=x), ACTIVATIONS[op](x))


def test_every_op_that_is_repaired_has_a_case():
    assert {*athena._RENAMED, *athena._OPERATORS} <= {*ACTIVATIONS, *OPERATORS, "AvgPool"}


def test_a_damaged_file_gets_a_clear_error():
    document = exported([CONV, node("Softmax", "c", "y")], IMAGES, ["n", 2, 3, 3], k=STORED_KERNEL)
    check_mutants(json.dumps(document).encode(), strict=True)
