"""A bad argument raises GraphrunError, in every public function of models and sessions."""

import numpy as np
import onnx
import pytest

import graphrun
from graphrun import GraphrunError, Limits, OrtValue, SessionOptions, backend
from graphrun.compat.runtime import set_seed
from tests.compat.support import MODEL, feeds

PROTO = onnx.load_from_string(MODEL)
TENSOR = np.ones(2, np.float32)
JUNK = [-1, 0, 1.5, float("nan"), 10**30, "2", "", "\0", b"x", None, True, [1], [[]], {1: 2}]
JUNK += [object(), np.zeros((2, 2)), np.zeros(())]


def model():
    return graphrun.load(MODEL, engine="numpy")


def session(options=None):
    return graphrun.InferenceSession(MODEL, options)


def binding():
    return session().io_binding()


def value():
    return OrtValue.ortvalue_from_numpy(TENSOR.copy())


def run_with(**limits):
    return graphrun.load(MODEL, limits=Limits(**limits)).run(feeds())


def optioned(method):
    def call(**arguments):
        getattr(options := SessionOptions(), method)(**arguments)
        return session(options)

    return call


MEMORY = {"device_type": "cpu", "device_id": 0, "element_type": np.float32, "shape": [2]}
MEMORY["buffer_ptr"] = TENSOR.ctypes.data
# For each function, what gives it, and good values of its arguments.
CALLS = {
    "load": (
        lambda: graphrun.load,
        {"source": MODEL}
        | dict.fromkeys(["shapes", "inputs", "outputs", "weights", "engine", "threads", "exact"])
        | {"limits": None},
    ),
    "Limits": (
        lambda: run_with,
        {"max_memory": 2e9, "timeout": 99, "max_depth": 9, "max_nodes": 9},
    ),
    "run": (lambda: model().run, {"inputs": feeds(), "outputs": None}),
    "steps": (lambda: model().steps, {"inputs": feeds(), "outputs": None}),
    "run_to": (lambda: model().steps(feeds()).run_to, {"name": "sum"}),
    "to_onnx": (lambda: model().to_onnx, {"opset": 21, "optimize": False}),
    "save": (lambda: model().save, {"path": "m.json", "opset": 21, "optimize": False}),
    "grad": (lambda: graphrun.grad, {"model": MODEL, "of": "sum", "wrt": "x", "upstream": False}),
    "check_gradients": (
        lambda: graphrun.check_gradients,
        {"model": MODEL, "inputs": feeds(), "of": "sum", "wrt": "x", "tolerance": 1e-5, "seed": 0},
    ),
    "op": (lambda: graphrun.op, {"name": "test.Unused", "since": 1, "widen": False, "random": 0}),
    "prepare": (lambda: backend.prepare, {"model": PROTO, "device": "CPU", "threads": 1}),
    "run_model": (lambda: backend.run_model, {"model": PROTO, "inputs": feeds()}),
    "run_node": (
        lambda: backend.run_node,
        {"node": PROTO.graph.node[0], "inputs": [TENSOR] * 2, "opset_version": 21},
    ),
    "InferenceSession": (
        lambda: graphrun.InferenceSession,
        {"path_or_bytes": MODEL, "sess_options": None, "providers": None},
    ),
    "SessionOptions": (
        lambda: lambda **fields: session(SessionOptions(**fields)),
        {"intra_op_num_threads": 1, "optimized_model_filepath": ""},
    ),
    "add_initializer": (lambda: optioned("add_initializer"), {"name": "w", "value": TENSOR}),
    "add_external_initializers": (
        lambda: optioned("add_external_initializers"),
        {"names": ["w"], "values": [TENSOR]},
    ),
    "add_session_config_entry": (
        lambda: optioned("add_session_config_entry"),
        {"key": "session.model_external_initializers_file_folder_path", "value": "."},
    ),
    "by_name": (lambda: optioned("add_free_dimension_override_by_name"), {"name": "N", "size": 2}),
    "by_denotation": (
        lambda: optioned("add_free_dimension_override_by_denotation"),
        {"denotation": "BATCH", "size": 2},
    ),
    "session.run": (
        lambda: session().run,
        {"output_names": None, "input_feed": feeds(), "run_options": None},
    ),
    "run_async": (
        lambda: session().run_async,
        {"output_names": None, "input_feed": feeds(), "callback": slice, "user_data": None},
    ),
    "bind_input": (lambda: binding().bind_input, {"name": "x"} | MEMORY),
    "bind_output": (lambda: binding().bind_output, {"name": "sum"} | MEMORY),
    "bind_ortvalue_output": (
        lambda: binding().bind_ortvalue_output,
        {"name": "sum", "ortvalue": value()},
    ),
    "from_numpy": (
        lambda: OrtValue.ortvalue_from_numpy,
        {"numpy_obj": TENSOR, "device_type": "cpu"},
    ),
    "with_onnx_type": (
        lambda: OrtValue.ortvalue_from_numpy_with_onnx_type,
        {"data": TENSOR, "onnx_element_type": 1},
    ),
    "from_shape": (
        lambda: OrtValue.ortvalue_from_shape_and_type,
        {"shape": [2], "element_type": 1},
    ),
    "from_dlpack": (lambda: OrtValue.from_dlpack, {"data": TENSOR}),
    "update_inplace": (lambda: value().update_inplace, {"data": TENSOR}),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CALLS)
def test_any_argument_is_taken_or_refused_with_our_error(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (function, good), escaped = CALLS[name], []
    function()(**good)
    for keyword in good:
        for junk in JUNK:
            try:
                function()(**good | {keyword: junk})
            except GraphrunError:
                pass
            except Exception as error:
                escaped.append(f"{keyword}={junk!r}: {error!r}")
    assert not escaped, "\n".join(escaped)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: graphrun.load(MODEL, threads="2"), "threads must be an integer, not '2'"),
        (lambda: graphrun.load(MODEL, threads=1.5), "threads must be an integer"),
        (lambda: graphrun.load(MODEL, threads=0), "threads must be at least 1, not 0"),
        (lambda: graphrun.load(MODEL, exact="false"), "exact must be True or False"),
        (lambda: graphrun.load(MODEL, limits={}), "limits must be a Limits"),
        (lambda: graphrun.check_gradients(MODEL, seed=-1), "seed must be at least 0, not -1"),
        (lambda: graphrun.check_gradients(MODEL, order="2"), "order must be an integer"),
        (lambda: graphrun.check_gradients(MODEL, tolerance=np.nan), "tolerance must be a number"),
        (lambda: graphrun.load_plugin(3), "a plugin must be a path"),
        (lambda: Limits(max_memory="2GB"), "max_memory must be a number"),
        (lambda: Limits(timeout=-1), "timeout must be at least 0"),
        (lambda: set_seed("1"), "seed must be an integer"),
        (lambda: session().run_with_iobinding(None), "iobinding must be"),
        (lambda: session(["CPUExecutionProvider"]), "sess_options must be a SessionOptions"),
    ],
)
def test_the_error_names_the_argument(call, message):
    with pytest.raises(GraphrunError, match=message):
        call()


def test_numpy_s_numbers_are_taken():
    loaded = graphrun.load(MODEL, threads=np.int64(2), exact=np.True_)
    assert (loaded.threads, loaded.exact) == (2, True) and type(loaded.threads) is int


def test_a_gradient_keeps_its_model_s_settings():
    settings = {"engine": "numpy", "threads": 3, "exact": True, "limits": Limits(timeout=99)}
    gradient = graphrun.grad(graphrun.load(MODEL, **settings), "sum")
    assert {name: getattr(gradient, name) for name in settings} == settings
