import warnings

import numpy as np
import onnx
import onnxruntime
import pytest

import graphrun
from tests.compat.support import MODEL, feeds, model_bytes
from tests.formats.support import adding

ZEROS = {"x": np.zeros(500, np.float32)}


@pytest.fixture(params=["both ours", "their options", "both theirs"])
def runtimes(request):
    """Who makes the options, and who the session."""
    maker = graphrun if request.param == "both ours" else onnxruntime
    return maker, onnxruntime if request.param == "both theirs" else graphrun


@pytest.fixture
def without_data(tmp_path):
    """A model, as bytes, that adds the threes in `tmp_path/data`."""
    model = adding(np.full(500, 3, np.float32))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="data")
    return (tmp_path / "m.onnx").read_bytes()


def test_an_added_initializer_replaces_the_models(runtimes):
    maker, runner = runtimes
    options, value = maker.SessionOptions(), maker.OrtValue.ortvalue_from_numpy(np.float32([5, 7]))
    for name in ("w", "of_another_model"):
        options.add_initializer(name, value)
    assert runner.InferenceSession(MODEL, options).run(None, feeds(1))[0].tolist() == [[5, 8]]


def test_an_initializer_of_another_shape_is_refused():
    options = graphrun.SessionOptions()
    options.add_initializer("w", graphrun.OrtValue.ortvalue_from_numpy(np.float32([5])))
    with pytest.raises(graphrun.GraphrunError, match=r"float32\[1\] for 'w', whose shape is \[2\]"):
        graphrun.InferenceSession(MODEL, options)


@pytest.mark.parametrize(("way", "key"), [("name", "N"), ("denotation", "data_batch")])
def test_an_overridden_dimension_is_fixed(runtimes, way, key):
    maker, runner = runtimes
    model, options = onnx.load_from_string(MODEL), maker.SessionOptions()
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    getattr(options, f"add_free_dimension_override_by_{way}")(key, 3)
    session = runner.InferenceSession(model.SerializeToString(), options)
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [3, 2]
    assert session.run(None, feeds(3))[0].shape == (3, 2)
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument):
        session.run(None, feeds(4))


def test_external_data_may_lie_in_a_named_folder(runtimes, without_data, tmp_path):
    maker, runner = runtimes
    options = maker.SessionOptions()
    key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(key, str(tmp_path))
    assert (runner.InferenceSession(without_data, options).run(None, ZEROS)[0] == 3).all()


def test_external_data_may_be_given_in_memory(runtime, without_data):
    fives = np.full(500, 5, np.float32)
    as_tensor, as_file = runtime.SessionOptions(), runtime.SessionOptions()
    as_tensor.add_external_initializers(
        ["w"], [value := runtime.OrtValue.ortvalue_from_numpy(fives)]
    )
    as_file.add_external_initializers_from_files_in_memory(["data"], [fives.view(np.uint8)], [2000])
    for options in (as_tensor, as_file):
        (total,) = runtime.InferenceSession(without_data, options).run(None, ZEROS)
        np.testing.assert_array_equal(total, value.numpy())


def test_options_that_cannot_be_read_back_are_not_ignored(without_data, tmp_path):
    options = onnxruntime.SessionOptions()
    value = onnxruntime.OrtValue.ortvalue_from_numpy(ZEROS["x"])
    options.add_external_initializers(["w"], [value])
    with pytest.raises(graphrun.GraphrunError, match="patch_onnxruntime"):
        graphrun.InferenceSession(tmp_path / "m.onnx", options)


def test_an_entry_that_would_change_a_result_warns_or_takes_effect(runtime):
    options = runtime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    with warnings.catch_warnings(action="error"):
        assert graphrun.InferenceSession(MODEL, options)._model.exact
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    with pytest.warns(UserWarning, match="set_denormal_as_zero' has no effect") as caught:
        graphrun.InferenceSession(MODEL, options)
    assert caught[0].filename == __file__


def test_a_missing_entry_is_a_runtime_error(runtime):
    with pytest.raises(RuntimeError, match="nothing"):
        runtime.SessionOptions().get_session_config_entry("nothing")


def test_the_optimized_model_may_have_any_name_but_ort(tmp_path):
    options = graphrun.SessionOptions(optimized_model_filepath=str(tmp_path / "m.ort"))
    with pytest.warns(UserWarning, match="is not written"):
        graphrun.InferenceSession(MODEL, options)
    options.optimized_model_filepath = str(tmp_path / "m.cached")
    graphrun.InferenceSession(model_bytes("g (float[1] x) => (float[1] y) { y = Neg(x) }"), options)
    (path,) = tmp_path.iterdir()
    assert onnxruntime.InferenceSession(path).run(None, {"x": np.float32([2])}) == [-2]


def test_an_adapter_in_onnxruntimes_run_options_is_refused_and_not_ignored(tmp_path):
    model = model_bytes(
        "g (float[1] x, float[1] lora) => (float[1] y) <float[1] lora = {0}> { y = Add(x, lora) }"
    )
    given, options = {"x": np.float32([1])}, onnxruntime.RunOptions()
    session = graphrun.InferenceSession(model)
    assert session.run(None, given, options) == [1]
    written, adapter = onnxruntime.AdapterFormat(), onnxruntime.LoraAdapter()
    written.set_parameters({"lora": onnxruntime.OrtValue.ortvalue_from_numpy(np.float32([5]))})
    written.export_adapter(str(tmp_path / "a.onnx_adapter"))
    adapter.Load(str(tmp_path / "a.onnx_adapter"))
    options.add_active_adapter(adapter)
    assert onnxruntime.InferenceSession(model).run(None, given, options) == [6]
    with pytest.raises(graphrun.GraphrunError, match="LoRA adapters"):
        session.run(None, given, options)
