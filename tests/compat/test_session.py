import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import graphrun

EVERY_KIND = """
<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3], producer_name: "maker",
 domain: "org.example", model_version: 7, doc_string: "About the model",
 metadata_props: ["labels": "cat,dog"]>
kinds (float[N, ?, 2] x, float[2] w = {1, 2}, double[] unranked, seq(float[2]) items,
       optional(float[3]) maybe, map(int64, float) counts, string[2] words, float16 scalar,
       float[M, 2] scores)
   => (float[] sum, float[?, ?, ?] unnamed, float[A, B, C] renamed, double[] negated,
       seq(map(int64, float)) by_number, seq(map(string, float)) by_word, seq(float[]) same_items,
       optional(float[]) same_maybe, float[] vector, string[2] same_words, bool is_nan) {
    sum = Add(x, w)
    unnamed = Neg(x)
    renamed = Abs(x)
    negated = Neg(unranked)
    by_number = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 4]>(scores)
    by_word = ai.onnx.ml.ZipMap<classlabels_strings = ["a", "b"]>(scores)
    same_items = Identity(items)
    same_maybe = Identity(maybe)
    vector = ai.onnx.ml.DictVectorizer<int64_vocabulary = [1, 2]>(counts)
    same_words = Identity(words)
    is_nan = IsNaN(scalar)
}
"""
MODEL = onnx.parser.parse_model(EVERY_KIND).SerializeToString()
FEEDS = {
    "x": [[[1, -2]]],
    "unranked": np.ones((2, 1)),
    "items": [np.ones(2, np.float32)],
    "counts": {1: 2.0},
    "words": np.array(["a", "ü"]),
    "scalar": np.array(1, np.float16),
    "scores": np.array([[0.1, 0.9]], np.float32),
}


@pytest.fixture(scope="module")
def theirs():
    return onnxruntime.InferenceSession(MODEL)


def spelt_out(value):
    """Equal only for values of the same types throughout."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, spelt_out(value.tolist())
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return type(value), [(spelt_out(key), spelt_out(item)) for key, item in items]
    return type(value), value


@pytest.mark.parametrize("method", ["get_inputs", "get_outputs", "get_overridable_initializers"])
def test_names_types_and_shapes_are_onnxruntimes(theirs, method):
    ours = getattr(graphrun.InferenceSession(MODEL), method)()
    assert ours and list(map(str, ours)) == list(map(str, getattr(theirs, method)()))


@pytest.mark.parametrize("names", [None, [], ["by_word", "sum", "sum"]])
@pytest.mark.parametrize(
    "more", [{}, {"w": np.zeros(2, np.float32), "maybe": np.ones(3, np.float32)}]
)
def test_results_have_onnxruntimes_types(theirs, engine, monkeypatch, names, more):
    monkeypatch.setenv("GRAPHRUN_ENGINE", engine)
    ours = graphrun.InferenceSession(MODEL).run(names, FEEDS | more)
    assert spelt_out(ours) == spelt_out(theirs.run(names, FEEDS | more))


def test_metadata_is_onnxruntimes(theirs):
    expected = theirs.get_modelmeta()
    names = [name for name in dir(expected) if not name.startswith("_")]
    ours = graphrun.InferenceSession(MODEL).get_modelmeta()
    assert vars(ours) == {name: getattr(expected, name) for name in names}


def test_options_and_enums_have_onnxruntimes_values():
    expected = onnxruntime.SessionOptions()
    for name, value in vars(graphrun.SessionOptions()).items():
        if not name.startswith("_"):
            assert value == type(value)(getattr(expected, name)), name
    for kind in (graphrun.GraphOptimizationLevel, graphrun.ExecutionMode):
        members = getattr(onnxruntime, kind.__name__).__members__
        assert kind.__members__ == {name: int(member) for name, member in members.items()}


@pytest.mark.parametrize("runtime", [graphrun, onnxruntime])
def test_either_runtimes_options_are_taken(runtime, tmp_path):
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 3
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers = runtime.get_available_providers()
    session = graphrun.InferenceSession("docs/examples/dense.json", options, providers)
    assert session._model.threads == 3 and session.get_session_options() is options
    assert list(graphrun.load(tmp_path / "optimized.onnx").outputs) == ["y"]


def test_another_provider_gets_a_warning_and_the_cpu():
    with pytest.warns(UserWarning, match="'CUDAExecutionProvider' is not available"):
        session = graphrun.InferenceSession(MODEL, providers=[("CUDAExecutionProvider", {})])
    assert session.get_providers() == ["CPUExecutionProvider"]


def test_a_missing_input_is_named():
    with pytest.raises(graphrun.GraphrunError, match="missing: 'x'"):
        graphrun.InferenceSession(MODEL).run(["sum"], {})


def test_onnxruntime_is_not_imported():
    program = (
        "import sys, graphrun as ort\n"
        "ort.disable_telemetry_events()\n"
        "ort.InferenceSession('docs/examples/dense.json').run(None, {'x': [[1, 2, 3]]})\n"
        "assert 'onnxruntime' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_private_attributes_that_clients_read_are_onnxruntimes(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(MODEL)
    for source in (path, MODEL):
        ours, real = graphrun.InferenceSession(source), onnxruntime.InferenceSession(source)
        for name in ("_model_path", "_model_bytes", "_providers", "_provider_options"):
            assert getattr(ours, name) == getattr(real, name), name
