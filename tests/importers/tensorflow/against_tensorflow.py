"""The importer against TensorFlow itself, on real inputs and free sizes. CI does not run it.

    pip install tensorflow-cpu
    pytest tests/importers/tensorflow/against_tensorflow.py

Each result is checked on the engine that GRAPHRUN_ENGINE names (numpy by default), and in
onnxruntime on the exported model.
"""

import os

import numpy as np
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

import graphrun

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")
from tensorflow.python.framework.convert_to_constants import (  # noqa: E402
    convert_variables_to_constants_v2,
)

from tests.importers.tensorflow.keras_cases import APPLICATIONS, LAYERS  # noqa: E402
from tests.importers.tensorflow.op_cases import CONTROL_FLOW, OPS  # noqa: E402

ENGINE = os.environ.get("GRAPHRUN_ENGINE", "numpy")
# A letter in a shape is a free size, and takes each of these in turn.
SIZES = ({"n": 2, "h": 7, "w": 10, "t": 5}, {"n": 3, "h": 12, "w": 9, "t": 8})
DTYPES = {"f": np.float32, "d": np.float64, "i": np.int32, "l": np.int64, "b": np.bool_}


def spec(text, sizes=None, name=None):
    """`f:n,3` is float32[n, 3]. Without `sizes`, the letters stay free."""
    kind, _, dims = text.partition(":")
    shape = [int(d) if d.isdigit() else (sizes or {}).get(d) for d in dims.split(",") if d]
    return tf.TensorSpec(shape, DTYPES[kind], name)


def draw(texts, sizes):
    """Floats are normal, and integers are from 0 to 3."""
    rng = np.random.default_rng(sizes["n"])
    for text in texts:
        shape = spec(text, sizes).shape.as_list()
        values = rng.normal(size=shape) if text[0] in "fd" else rng.integers(0, 4, shape)
        yield np.asarray(values > 1 if text[0] == "b" else values, DTYPES[text[0]])


def check(model, feeds, expected):
    results = [model.run(feeds)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(model.to_onnx().SerializeToString(), options)
        results.append(dict(zip(model.outputs, session.run(None, feeds), strict=True)))
    except NoKernel:
        assert any(x.dtype == np.float64 for x in feeds.values())
    for result in results:
        for name, wanted in expected.items():
            wanted = np.asarray(wanted)
            peak = np.abs(wanted[np.isfinite(wanted)].astype(float)).max(initial=0)
            assert (result[name].dtype, result[name].shape) == (wanted.dtype, wanted.shape), name
            np.testing.assert_allclose(result[name], wanted, 0, 1e-4 * peak, err_msg=name)


def check_function(function, texts, fixed, lowered=False):
    specs = [spec(text, fixed and SIZES[0], f"x{at}") for at, text in enumerate(texts)]
    concrete = tf.function(function, autograph=False).get_concrete_function(*specs)
    frozen = convert_variables_to_constants_v2(concrete) if lowered else concrete
    names = [tensor.name for tensor in frozen.outputs]
    data = frozen.graph.as_graph_def().SerializeToString()
    model = graphrun.load(data, outputs=names, engine=ENGINE, threads=1)
    for sizes in SIZES[:1] if fixed else SIZES:
        values = list(draw(texts, sizes))
        feeds = {f"x{at}:0": x for at, x in enumerate(values) if f"x{at}:0" in model.inputs}
        expected = tf.nest.flatten(concrete(*map(tf.constant, values)))
        check(model, feeds, dict(zip(names, expected, strict=True)))


@pytest.mark.parametrize("fixed", [False, True], ids=["free", "fixed"])
@pytest.mark.parametrize("name", OPS)
def test_op(name, fixed):
    texts, function = OPS[name]
    check_function(function, texts.split(), fixed)


@pytest.mark.parametrize("form", ["functional", "lowered", "v1"])
@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_control_flow(name, form):
    texts, function = CONTROL_FLOW[name]
    if form != "v1":
        return check_function(function, texts.split(), False, form == "lowered")
    tf.compat.v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            specs = map(spec, texts.split())
            inputs = [tf.compat.v1.placeholder(s.dtype, s.shape) for s in specs]
            outputs = [tf.identity(y) for y in tf.nest.flatten(function(*inputs))]
    finally:
        tf.compat.v1.enable_control_flow_v2()
    names = [y.name for y in outputs]
    model = graphrun.load(graph.as_graph_def().SerializeToString(), outputs=names, engine=ENGINE)
    with tf.compat.v1.Session(graph=graph) as session:
        for sizes in SIZES:
            feeds = {x.name: v for x, v in zip(inputs, draw(texts.split(), sizes), strict=True)}
            check(model, feeds, dict(zip(names, session.run(names, feeds), strict=True)))


def exported(network, folder):
    """The network as graphrun loads it, and as TensorFlow does."""
    rng = np.random.default_rng(0)
    for weight in network.weights:  # So that no bias is 0, and no scale 1.
        if len(weight.shape) == 1 and "float" in str(weight.dtype):
            weight.assign(weight + rng.uniform(0.02, 0.2, weight.shape))
    network.export(str(folder), verbose=False)
    return graphrun.load(folder, engine=ENGINE, threads=1), tf.saved_model.load(str(folder))


def check_saved(model, saved, texts):
    for sizes in SIZES:
        feeds = dict(zip(sorted(model.inputs), draw(texts, sizes), strict=True))
        tensors = {name: tf.constant(x) for name, x in feeds.items()}
        check(model, feeds, saved.signatures["serving_default"](**tensors))


@pytest.mark.parametrize("name", LAYERS)
def test_keras_layers(name, tmp_path):
    keras.utils.set_random_seed(0)
    text, layers = LAYERS[name]
    x = y = keras.Input(spec(text).shape[1:], dtype=spec(text).dtype.name)
    for layer in layers():
        y = layer(y)
    check_saved(*exported(keras.Model(x, y), tmp_path), [text])


@pytest.mark.parametrize("name", APPLICATIONS)
def test_keras_application(name, tmp_path):
    keras.utils.set_random_seed(0)
    build = getattr(keras.applications, name)
    network = build(weights=None, input_shape=(96, 96, 3), classifier_activation=None)
    model, saved = exported(network, tmp_path)
    check_saved(model, saved, ["f:n,96,96,3"])
    transposes = sum(node.op_type == "Transpose" for node in model.to_onnx().graph.node)
    assert transposes <= APPLICATIONS[name]


def test_tensorflow_1_saved_model(tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 3])
        w = v1.get_variable("w", [3, 4], use_resource=False)
        y = x @ w + v1.get_variable("bias", [4], use_resource=True)
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "model"), {"x": x}, {"y": y})
        (value,) = draw(["f:n,3"], SIZES[0])
        check(graphrun.load(tmp_path / "model"), {"x": value}, {"y": session.run(y, {x: value})})


def test_a_checkpoint_of_several_blocks(tmp_path):
    module = tf.Module()
    module.table = {f"{at}{'x' * 3000}": tf.Variable(float(at)) for at in range(200)}
    total = tf.function(lambda x: x + tf.stack(list(module.table.values())))
    signature = total.get_concrete_function(spec("f:200", name="x"))
    tf.saved_model.save(module, str(tmp_path), signature)
    check_saved(graphrun.load(tmp_path), tf.saved_model.load(str(tmp_path)), ["f:200"])


def test_a_table_may_be_read_in_a_loop(tmp_path):
    module = tf.Module()
    contents = tf.lookup.KeyValueTensorInitializer([1, 3], [0.5, 2.0])
    module.table = tf.lookup.StaticHashTable(contents, -1.0)

    @tf.function(input_signature=[spec("i:n,t")])
    def looked_up(x):
        return tf.map_fn(module.table.lookup, x, fn_output_signature=tf.float32)

    tf.saved_model.save(module, str(tmp_path), looked_up)
    check_saved(graphrun.load(tmp_path), tf.saved_model.load(str(tmp_path)), ["i:n,t"])


def test_a_model_that_changes_a_variable_is_refused(tmp_path):
    module = tf.Module()
    module.calls = tf.Variable(0.0)

    @tf.function(input_signature=[spec("f:n")])
    def counted(x):
        if x[0] > 0:
            module.calls.assign_add(1.0)
        return -x

    tf.saved_model.save(module, str(tmp_path), counted)
    with pytest.raises(graphrun.GraphrunError, match="AssignAddVariableOp"):
        graphrun.load(tmp_path)
