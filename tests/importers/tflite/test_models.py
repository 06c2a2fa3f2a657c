"""What a whole TFLite model is like once it is loaded."""

import io
import pickle
import zipfile

import numpy as np
import pytest
from flatbuffers import flexbuffers
from onnx import numpy_helper

import graphrun
from graphrun import GraphrunError
from graphrun.importers.tensorflow.schema import MESSAGES
from tests.importers.mutation import check_mutants
from tests.importers.tflite import files
from tests.importers.tflite.cases import MODELS
from tests.importers.tflite.files import Subgraph, Tensor, constant, fed, model_of, scaled, written
from tests.importers.tflite.support import RELU, SAME, VALID, codes, numbers, op, x


def network(free=(0,), flat=(-1, 18)):
    window = {"padding": SAME, "stride_h": 1, "stride_w": 1, "fused_activation_function": RELU}
    image = x(1, 3, 3, 2, free=free, name="image")
    halves = constant(np.ones((2, 1, 1, 2)), "float16")
    ops = [op("DEQUANTIZE", halves)]
    ops += [op("CONV_2D", image, *ops[0].outputs, [0.0, 1.0], kind="Conv2D", **window)]
    ops[-1].outputs[0].name = "conv"
    ops += [op("ADD", *ops[-1].outputs, image, to=Tensor(shape=image.shape), kind="Add")]
    ops += [op("RESHAPE", *ops[-1].outputs, flat)]
    weights = np.arange(18, dtype=np.float32)[None]
    ops += [op("FULLY_CONNECTED", *ops[-1].outputs, weights, None, to=Tensor(name="score"))]
    return written(model_of(*ops))


def by_hand(image):
    conv = np.maximum(image.sum(-1, keepdims=True) + np.float32([0, 1]), 0)
    return conv, (conv + image).reshape(-1, 18) @ np.arange(18)[:, None]


def ops_of(model):
    return [node.op_type for node in model.to_onnx().graph.node]


def test_a_network_comes_out_clean_with_a_free_batch(engine, tmp_path):
    (path := tmp_path / "misnamed.onnx").write_bytes(network())
    model = graphrun.load(path, engine=engine, threads=1)
    assert ops_of(model) == ["Transpose", "Conv", "Relu", "Add", "Flatten", "Gemm"]
    assert str(model.inputs["image"]) == "float32[batch, 3, 3, 2]"
    assert str(model.outputs["score"]) == "float32[batch, 1]"
    image = numbers(5, 3, 3, 2)
    np.testing.assert_allclose(model.run({"image": image})["score"], by_hand(image)[1], rtol=1e-4)


def test_an_inner_value_keeps_its_name_and_layout_as_an_output():
    model, image = graphrun.load(network(), outputs=["conv"], engine="numpy"), numbers(1, 3, 3, 2)
    np.testing.assert_allclose(model.run({"image": image})["conv"], by_hand(image)[0], atol=1e-6)


def test_shapes_free_a_batch_that_the_file_fixes():
    shapes, image = {"image": ("n", 3, 3, 2)}, numbers(4, 3, 3, 2)
    model = graphrun.load(network((), (1, 18)), shapes=shapes, engine="numpy")
    np.testing.assert_allclose(model.run({"image": image})["score"], by_hand(image)[1], rtol=1e-4)


@pytest.mark.parametrize("suffix", [".onnx", ".json", ".pickle"])
@pytest.mark.parametrize("name", ["variable-1", "FULLY_CONNECTED-5", "FULLY_CONNECTED-7"])
def test_a_saved_model_gives_the_same(name, suffix, tmp_path):
    model = graphrun.load(written(*MODELS[name]), engine="numpy")
    if suffix == ".pickle":
        again = pickle.loads(pickle.dumps(model))
    else:
        model.save(tmp_path / f"m{suffix}")
        again = graphrun.load(tmp_path / f"m{suffix}", engine="numpy")
    feeds = {given.name: given.value for given in MODELS[name][0].inputs}
    np.testing.assert_equal(again.run(feeds), model.run(feeds))


def test_a_variable_is_an_optional_input_and_an_output():
    model = graphrun.load(written(*MODELS["variable-1"]), engine="numpy")
    assert (list(model.inputs), list(model.outputs)) == (["x0"], ["y0", "total.next"])
    after = model.run({"x0": 0})["total.next"]
    assert after.tolist() == [2.5, 5.0]
    assert model.run({"x0": 2, "total": after})["y0"].tolist() == [3.0, 6.0]


@pytest.mark.parametrize("name", ["dilated-0", "dilated-1"])
def test_a_dilated_convolution_is_one_again(name):
    assert "Reshape" not in ops_of(graphrun.load(written(*MODELS[name])))


def test_the_values_within_a_dilated_convolution_are_still_the_files():
    image = x(1, 4, 4, 1, name="image")
    ops = [op("SPACE_TO_BATCH_ND", image, [2, 2], [[0, 0], [0, 0]], to=Tensor(name="tiles"))]
    plain = {"padding": VALID, "stride_h": 1, "stride_w": 1}
    ops += [op("CONV_2D", *ops[0].outputs, numbers(1, 2, 2, 1), [0.0], kind="Conv2D", **plain)]
    ops += [op("BATCH_TO_SPACE_ND", *ops[1].outputs, [2, 2], [[0, 0], [0, 0]])]
    model = graphrun.load(written(model_of(*ops)), outputs=["tiles", "y0"], engine="numpy")
    tiles = [image.value[0, row::2, column::2] for row in (0, 1) for column in (0, 1)]
    np.testing.assert_array_equal(model.run({"image": image.value})["tiles"], tiles)


def test_a_stack_of_conv1d_layers_keeps_its_channels_first():
    ops, y = [], x(2, 6, 3, free=[0])
    window = {"kind": "Conv2D", "padding": SAME, "stride_h": 1, "stride_w": 1}
    for _ in range(3):
        ops.append(op("RESHAPE", y, [-1, 1, 6, 3]))
        ops.append(op("CONV_2D", *ops[-1].outputs, numbers(3, 1, 2, 3), numbers(3), **window))
        ops.append(op("RESHAPE", *ops[-1].outputs, [-1, 6, 3]))
        ops.append(op("TANH", *ops[-1].outputs))
        (y,) = ops[-1].outputs
    assert ops_of(graphrun.load(written(model_of(*ops)))).count("Transpose") == 2


def test_a_state_that_is_stored_for_one_sample_serves_any_batch():
    weights, rows = (numbers(4, 5), numbers(4, 4), numbers(4)), numbers(3, 2, 5)
    state = Tensor(shape=(1, 4), name="hidden", is_variable=True)
    layer = op(
        "UNIDIRECTIONAL_SEQUENCE_RNN", x(1, 2, 5, free=[0]), *weights, state, kind="SequenceRNN"
    )
    model = graphrun.load(written(model_of(layer)), engine="numpy")
    alone = [model.run({"x0": row[None]})["y0"][0] for row in rows]
    np.testing.assert_allclose(model.run({"x0": rows})["y0"], alone, 1e-5, 1e-5)


def test_a_quantized_op_lies_right_between_its_quantizers():
    name = next(
        name
        for name in MODELS
        if name.startswith("CONV_2D") and MODELS[name][0].outputs[0].dtype == "int8"
    )
    ops = ops_of(graphrun.load(written(*MODELS[name])))
    assert ops[-4:] == ["Conv", "Relu", "QuantizeLinear", "Transpose"]
    assert ops[ops.index("Transpose") + 1] == "DequantizeLinear"


@pytest.mark.parametrize(("dtype", "zero_point"), [("int8", -21), ("uint8", 107)])
@pytest.mark.parametrize(("side", "activation"), [(2, 0), (2, RELU), (3, 0), (12, 0)])
def test_a_mean_of_codes_rounds_ties_away_from_zero(dtype, zero_point, side, activation, engine):
    quantization = scaled(0.0371, zero_point)
    image = codes(1, 12, 12, 500, dtype=dtype, quantization=quantization)
    window = dict.fromkeys(["filter_height", "filter_width", "stride_h", "stride_w"], side)
    options = {"kind": "Pool2D", "fused_activation_function": activation, "padding": VALID}
    result = Tensor(dtype, quantization=quantization)
    data = written(model_of(op("AVERAGE_POOL_2D", image, to=result, **window, **options)))
    mean = image.value.reshape(1, 12 // side, side, 12 // side, side, -1).mean((2, 4))
    wanted = np.maximum(np.trunc(mean + np.copysign(0.5, mean)), zero_point if activation else -128)
    got = graphrun.load(data, engine=engine).run({"x0": image.value})["y0"]
    np.testing.assert_array_equal(got, wanted)


def test_an_average_keeps_the_zero_points_that_onnxruntime_needs_to_fuse_its_neighbours():
    quantization = scaled(0.0371, -21)
    image = codes(1, 2, 2, 3, quantization=quantization)
    window = dict.fromkeys(["filter_height", "filter_width", "stride_h", "stride_w"], 2)
    result = Tensor("int8", quantization=quantization)
    pool = op("AVERAGE_POOL_2D", image, to=result, kind="Pool2D", padding=VALID, **window)
    graph = graphrun.load(written(model_of(pool))).to_onnx().graph
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    zero_points = [stored[node.input[2]] for node in graph.node if node.op_type.endswith("Linear")]
    assert zero_points == [-21, -21]


def test_resized_codes_round_ties_away_from_zero(engine):
    quantization = scaled(0.0371, -21)
    image = fed(np.reshape([-3, -2, 2, 3], (1, 1, 4, 1)), "int8", quantization=quantization)
    result = Tensor("int8", quantization=quantization)
    data = written(model_of(op("RESIZE_BILINEAR", image, [1, 8], to=result)))
    got = graphrun.load(data, engine=engine).run({"x0": image.value})["y0"]
    assert got.ravel().tolist() == [-3, -3, -2, 0, 2, 3, 3, 3]


def test_a_quantized_root_is_rounded_down(engine):
    squares = fed([0, 1, 3, 8, 9, 120], "int8", quantization=scaled(0.25))
    data = written(model_of(op("SQRT", squares, to=Tensor("int8", quantization=scaled(0.5, -9)))))
    got = graphrun.load(data, engine=engine).run({"x0": squares.value})["y0"]
    assert (got + 9).tolist() == [0, 1, 1, 2, 3, 10]


def test_weights_may_follow_the_flatbuffer():
    weights = constant([1.0, 2.0], offset=1001)
    data = written(model_of(op("ADD", x(2), weights))).ljust(1001) + weights.value.tobytes()
    assert graphrun.load(data, engine="numpy").run({"x0": [5, 5]})["y0"].tolist() == [6, 7]
    with pytest.raises(GraphrunError, match="cut short"):
        graphrun.load(data[:-1])


def test_strings_are_read():
    stored = np.frombuffer(np.int32([2, 16, 17, 20]).tobytes() + "abé".encode(), np.uint8)
    words = Tensor("string", (2,), value=stored)
    data = written(model_of(op("GATHER", words, fed([1, 0]), to="string")))
    assert graphrun.load(data, engine="numpy").run({"x0": [1, 0]})["y0"].tolist() == ["bé", "a"]


def test_a_hash_table_gives_its_values_or_the_default(engine):
    (words,) = MODELS["HASHTABLE-0"][0].inputs
    model = graphrun.load(written(*MODELS["HASHTABLE-0"]), engine=engine)
    assert model.run({"x0": words.value})["y0"].tolist() == [[9, -1], [0, -1]]


def with_signatures(*keys, output="decoded"):
    first, second = op("NEG", x(2)), op("ABS", x(3, name="code"), to=Tensor(name=output))
    return written(model_of(first), model_of(second), signatures=keys)


@pytest.mark.parametrize("outputs", [["decoded"], ["decode"], ["decode", "decoded"]])
def test_a_signature_is_chosen_by_its_key_or_its_values(outputs, caplog):
    model = graphrun.load(with_signatures("encode", "decode"), outputs=outputs, engine="numpy")
    assert model.run({"code": np.float32([1, -2, 3])})["decoded"].tolist() == [1, 2, 3]
    assert not caplog.text


def test_the_default_signature_need_not_be_the_first(caplog):
    assert list(graphrun.load(with_signatures("encode", "serving_default")).outputs) == ["decoded"]
    assert "'encode' gives 'y0'" in caplog.text


@pytest.mark.parametrize(
    ("output", "outputs", "message"),
    [
        ("decoded", None, "none is the default.*--output.*'decode' gives 'decoded'"),
        ("y0", ["y0"], "none is the default"),
        ("decoded", ["y0", "decoded"], "different signatures"),
        ("decoded", ["encode", "decode"], "different signatures"),
    ],
)
def test_a_signature_is_never_guessed(output, outputs, message):
    with pytest.raises(GraphrunError, match=message):
        graphrun.load(with_signatures("encode", "decode", output=output), outputs=outputs)


def with_labels():
    metadata = {"TFLITE_METADATA": b"\x1c\0\0\0M001", "min_runtime_version": b"1.5.0\0\0"}
    stream = io.BytesIO(written(model_of(op("NEG", x(2))), metadata=metadata))
    with zipfile.ZipFile(stream, "a") as archive:
        archive.writestr("labels.txt", "cat\nbär\n")
    return stream.getvalue()


@pytest.mark.parametrize("suffix", [".onnx", ".json", ".onnxtxt"])
def test_labels_and_metadata_survive_a_conversion(suffix, tmp_path):
    graphrun.load(with_labels()).save(path := tmp_path / f"model{suffix}")
    assert {entry.key: entry.value for entry in graphrun.load(path).to_onnx().metadata_props} == {
        "labels.txt": "cat\nbär\n",
        "min_runtime_version": "1.5.0",
        "TFLITE_METADATA.base64": "HAAAAE0wMDE=",
    }


def test_damaged_labels_are_not_dropped_in_silence():
    with pytest.raises(GraphrunError, match=r"damaged.*labels"):
        graphrun.load(with_labels().replace(b"cat", b"dog"))


def test_a_file_that_is_cut_off_within_its_labels_is_refused():
    data = with_labels()
    for end in range(data.index(b"PK\3\4") + 4, len(data), 7):
        with pytest.raises(GraphrunError, match="middle of its labels"):
            graphrun.load(data[:end])


def test_weights_may_look_like_the_start_of_an_archive():
    weight = np.frombuffer(b"PK\3\4" * 2, np.float32)
    model = graphrun.load(written(model_of(op("ADD", fed([0.0, 0.0], name="x"), constant(weight)))))
    (y,) = model.run({"x": [0, 0]}).values()
    assert y.tobytes() == weight.tobytes()


def test_an_option_that_graphrun_does_not_know_is_refused(monkeypatch):
    spec = np.frombuffer(flexbuffers.Dumps({"spec": "cint2_fp32_int4_e8m0_drq"}), np.uint8)
    layer = op("FULLY_CONNECTED", x(1, 2), numbers(3, 2), kind="FullyConnected", quant_spec=spec)
    with pytest.raises(GraphrunError, match="'FULLY_CONNECTED with quant_spec'"):
        graphrun.load(written(model_of(layer)))
    # The options of SOFTMAX have one field, and these have a second.
    monkeypatch.setattr(files.tflite.BuiltinOptions, "CumsumOptions", 9)
    with pytest.raises(GraphrunError, match="'SOFTMAX with an unknown option'"):
        graphrun.load(written(model_of(op("SOFTMAX", x(2), kind="Cumsum", reverse=True))))


def test_tensors_may_share_a_name():
    first = op("NEG", fed([1.0], name="same"), to=Tensor(name="y"))
    second = op("ADD", *first.outputs, constant([5.0], name="same"), to=Tensor(name="y"))
    assert graphrun.load(written(model_of(first, second))).run({"same": [1]})["y"] == [4]


def test_unsupported_ops_are_listed_together_and_can_be_cut_off():
    ops = [op("NEG", x(2), to=Tensor(name="before"))]
    for at, name in enumerate(("Odd", "SKIP_GRAM", "Odd")):
        ops.append(op(name, *ops[-1].outputs, to=Tensor(name=f"t{at}")))
    data = written(model_of(*ops))
    with pytest.raises(GraphrunError, match=r"'Odd' \(2 nodes, first 't0'\), 'SKIP_GRAM' \(1 node"):
        graphrun.load(data)
    assert ops_of(graphrun.load(data, outputs=["before"])) == ["Neg"]


def test_a_value_behind_an_unknown_op_keeps_its_declared_type():
    front = op("Odd", x(2), to=Tensor("int32", (None, 3), name="ids"))
    data = written(model_of(front, op("NEG", *front.outputs, to="int32")))
    with pytest.raises(GraphrunError, match="--input on 'ids'"):
        graphrun.load(data)
    kind = graphrun.load(data, inputs=["ids"]).inputs["ids"]
    assert (kind.dtype, kind.shape[1:]) == (np.int32, (3,))


@pytest.mark.parametrize("field", ["builtin_code", "deprecated_builtin_code"])
def test_either_field_may_hold_the_code(field, monkeypatch):
    monkeypatch.setattr(files, "_operator_code", lambda _: ("OperatorCode", {field: 18}))
    assert ops_of(graphrun.load(written(model_of(op("MUL", x(2), x(2)))))) == ["Mul"]


def test_a_flex_op_is_the_tensorflow_op():
    node_def = MESSAGES["NodeDef"](op="LeakyRelu", attr={"alpha": {"f": 0.5}}).SerializeToString()
    options = bytes(flexbuffers.Dumps(["LeakyRelu", node_def.decode()]))
    data = written(model_of(op("FlexLeakyRelu", x(2), custom_options=options)))
    assert graphrun.load(data, engine="numpy").run({"x0": [-2, 3]})["y0"].tolist() == [-1, 3]


def calling_itself():
    call = op("IF", fed([True]), kind="If", then_subgraph_index=0, else_subgraph_index=0)
    return Subgraph(call.inputs, [call], call.outputs)


@pytest.mark.parametrize(
    ("subgraph", "message"),
    [
        (calling_itself(), "--max-depth"),
        (
            model_of(op("NEG", Tensor(shape=(3,), name="w", value=numbers(2)))),
            "'w'.*takes 12 bytes",
        ),
        (model_of(op("NEG", Tensor(shape=(3,), name="w"))), "'w', which nothing defines"),
        (model_of(op("NEG", x(2), to="int32")), "declared as int32, but its ops give float32"),
        (model_of(op("ABS", fed([1], "int8", quantization=scaled([1, 2])))), "scales do not fit"),
    ],
)
def test_a_faulty_model_is_explained(subgraph, message):
    with pytest.raises(GraphrunError, match=message):
        graphrun.load(written(subgraph))


@pytest.mark.parametrize(
    "name", ["dilated-1", "DENSIFY-1", "variable-1", "FULLY_CONNECTED-5", "HASHTABLE-0"]
)
def test_damaged_files_run_or_are_refused(name):
    check_mutants(written(*MODELS[name]), strict=True)
