"""The forms in which Keras saves a model, what is refused, and what the import looks like."""

import io
import json
import zipfile

import numpy as np
import pytest

import graphrun
from tests.importers.keras.files import (
    KERNEL,
    dense,
    dot_h5,
    dot_keras,
    hdf5,
    layer,
    members,
    sequential,
    zipped,
)
from tests.importers.keras.test_cases import CASES
from tests.importers.mutation import check_mutants, outcome
from tests.robustness.mutations import pick

X = np.array([[1, -2, 3]], np.float32)
MODEL = sequential(dense())
LAMBDA = layer("Lambda", "doubled", function={"class_name": "__lambda__", "config": {"code": "?"}})


def case_named(name):
    return next(case for case in CASES if case.name.startswith(name))


def result(source, name="x", **keywords):
    return graphrun.load(source, engine="numpy", **keywords).run({name: X})


@pytest.mark.parametrize(
    "data",
    [
        dot_keras(MODEL, {"layers\\dense/vars/0": KERNEL}),
        dot_keras(MODEL, {"_layer_checkpoint_dependencies/dense/vars/0": KERNEL}),
        zipped(dict(reversed(members(MODEL).items()))),
        dot_h5(MODEL, "2.2.4-tf"),
        dot_h5(MODEL, names="weight_names0"),
    ],
    ids=["windows", "keras 2.13", "packed again", "h5", "split attribute"],
)
def test_each_way_of_saving_reads_the_same(data):
    np.testing.assert_array_equal(result(data)["dense"], X @ KERNEL)


def test_an_unzipped_model_is_read_from_its_folder(tmp_path):
    for name, data in members(MODEL).items():
        (tmp_path / name).write_bytes(data)
    np.testing.assert_array_equal(result(tmp_path)["dense"], X @ KERNEL)


def test_an_old_sequential_model_has_no_input_layer():
    config = {"class_name": "Sequential", "config": [dense(batch_input_shape=[None, 3])]}
    np.testing.assert_array_equal(result(dot_h5(config), "input_0")["dense"], X @ KERNEL)


def test_a_model_without_a_shape_asks_for_one():
    data = dot_keras(sequential(dense(), shape=None))
    with pytest.raises(graphrun.GraphrunError, match="--shape"):
        graphrun.load(data)
    assert result(data, "input_0", shapes={"input_0": (1, 3)})["dense"].shape == (1, 2)


def test_the_batch_that_built_a_sequential_model_does_not_bind_it():
    assert result(dot_keras(sequential(dense(), shape=(32, 3))))["dense"].shape == (1, 2)


def test_lambdas_and_custom_layers_are_named_together_and_can_be_cut_off():
    data = dot_keras(sequential(dense(), LAMBDA, layer("Dense", "mine", "my_package")))
    expected = r"'Lambda' \('doubled'\); 'my_package.Dense' \('mine'\).*model\.export"
    with pytest.raises(graphrun.GraphrunError, match=expected):
        graphrun.load(data)
    np.testing.assert_array_equal(result(data, outputs=["dense"])["dense"], X @ KERNEL)


CUSTOM_RELU = {"module": "builtins", "class_name": "function", "config": "relu"}
QUANTIZED = {"class_name": "QuantizedDTypePolicy", "config": {"name": "int8_from_float32"}}
REFUSED = {
    "'twist' is 2": dot_keras(sequential(dense(twist=2))),
    "'units' is 'two'": dot_keras(sequential(dense(units="two"))),
    "not for 5 units": dot_keras(sequential(dense(units=5))),
    "'training' is True": dot_keras(sequential(layer("Dropout", "drop", training=True))),
    "activation 'mine'": dot_keras(sequential(dense(activation="mine"))),
    "activation 'custom.relu'": dot_keras(sequential(dense(activation=CUSTOM_RELU))),
    "is quantized": dot_keras(sequential(dense(dtype=QUANTIZED))),
    "has 1 weights where Keras's own layer has 2": dot_keras(sequential(dense(use_bias=True))),
    "in 'dense', the file has 1 weights": dot_h5(sequential(dense(use_bias=True))),
    "subclassed model": dot_keras(layer("Net", "net", "__main__")),
    "lacks model.weights.h5": zipped(
        {"metadata.json": '{"keras_version": "3.9"}', "config.json": json.dumps(MODEL)}
    ),
    "only weights": hdf5({"layers/dense/vars/0": KERNEL}),
    "Keras 1": dot_h5(MODEL, "1.2.2"),
    "Theano": dot_h5(MODEL, backend="theano"),
    "cut short or damaged: its archive": dot_keras(MODEL)[:-40],
    "cut short or damaged: its HDF5": dot_h5(MODEL)[:900],
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_imported_is_named(message):
    with pytest.raises(graphrun.GraphrunError, match=message):
        graphrun.load(REFUSED[message])


def ops_of(name):
    return [node.op_type for node in graphrun.load(case_named(name).model).to_onnx().graph.node]


@pytest.mark.parametrize("name", ["keras 3.16 recurrent 0", "keras 3.16 masked recurrent 0"])
def test_only_a_cell_that_onnx_cannot_express_becomes_a_scan(name):
    ops = ops_of(name)
    assert (ops.count("LSTM"), ops.count("Scan")) == (3, 1)


def test_a_convolutional_network_changes_its_layout_once():
    assert ops_of("keras 3.16 convolutional network").count("Transpose") == 1


def test_damaged_files():
    check_mutants(dot_h5(MODEL), 100, strict=True)
    check_mutants(dot_keras(MODEL), 100, strict=True)


def places(tree):
    """Give each container in a JSON tree with each of its keys."""
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if not str(key).endswith(("initializer", "regularizer", "constraint", "build_config")):
            yield tree, key
            yield from places(item) if isinstance(item, dict | list) else ()


def with_damaged_config(data, seed):
    """Replace or drop one value of the configuration, which no checksum then gives away."""
    rng = np.random.default_rng(seed)
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    config = json.loads(files["config.json"])
    owner, key = pick(rng, list(places(config)))
    owner[key] = pick(rng, (None, True, 0, 1, -1, 7, 2**40, 0.5, "x", [], [2], [[1]], {}, ...))
    if owner[key] is ...:
        del owner[key]
    return zipped(files | {"config.json": json.dumps(config)})


def test_damaged_configurations():
    archives = [case.model for case in CASES if case.name.endswith(".keras")]
    outcomes = {outcome(with_damaged_config(x, n), strict=True) for n, x in enumerate(archives)}
    assert outcomes == {"ran", "refused"}
