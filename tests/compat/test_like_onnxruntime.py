"""Seeds, objects as text, and DLPack. Most of these run on onnxruntime too."""

import numpy as np
import onnxruntime
import pytest

import graphrun
from graphrun.compat import runtime as functions
from tests.compat.support import model_bytes

X = {"x": np.ones(64, np.float32)}
RANDOM = {
    "normal": "RandomNormalLike{}(x)",
    "uniform": "RandomUniformLike{}(x)",
    "dropout": "Dropout{}(x, ratio, training)",
}


@pytest.fixture
def set_seed(runtime, monkeypatch):
    monkeypatch.setattr(functions, "_stream", None)
    return functions.set_seed if runtime is graphrun else onnxruntime.set_seed


def random_session(runtime, op, attributes=""):
    call = RANDOM[op].format(attributes)
    return runtime.InferenceSession(
        model_bytes(f"""g (float[64] x) => (float[64] y)
            <float ratio = {{0.5}}, bool training = {{1}}> {{ y = {call} }}""")
    )


def draws(session):
    return [session.run(None, X)[0].tolist() for _ in range(2)]


@pytest.mark.parametrize("op", RANDOM)
def test_a_seeded_node_draws_anew_in_each_run_and_alike_in_each_session(runtime, op):
    seed = "<seed = 3>" if op == "dropout" else "<seed = 3.0>"
    first, second = (draws(random_session(runtime, op, seed)) for _ in range(2))
    assert first == second and first[0] != first[1]


@pytest.mark.parametrize("op", RANDOM)
def test_set_seed_makes_sessions_repeatable(runtime, set_seed, op):
    first, again, other = (set_seed(n) or draws(random_session(runtime, op)) for n in (1, 1, -7))
    assert first == again != other and first[0] != first[1]


@pytest.mark.parametrize("op", RANDOM)
def test_set_seed_reaches_only_dropout_in_a_session_that_exists(runtime, set_seed, op):
    session = random_session(runtime, op)
    first, again = (set_seed(1) or draws(session) for _ in range(2))
    assert (first == again) == (op == "dropout")


def test_two_nodes_draw_different_numbers_from_one_seed(runtime, set_seed):
    set_seed(1)
    text = "g (float[64] x) => (float[64] y, float[64] z) { y = RandomNormalLike(x) z = RandomNormalLike(x) }"  # noqa: E501
    y, z = runtime.InferenceSession(model_bytes(text)).run(None, X)
    assert (y != z).all()


def test_a_session_s_seeds_do_not_reach_a_model():
    model = graphrun.load(random_session(graphrun, "normal", "<seed = 3.0>")._model_bytes)
    first = model.run(X)["y"].tolist()
    assert draws(random_session(graphrun, "normal", "<seed = 3.0>"))[0] == first
    assert model.run(X)["y"].tolist() == first


@pytest.mark.parametrize("form", [list, lambda rows: np.array(rows, object)])
def test_objects_become_text(runtime, form):
    text = "g (string[N, 2] x) => (string[N, 2] y) { y = Identity(x) }"
    rows = form([["é", np.nan], [None, 1], [True, np.float32(0.5)]])
    (y,) = runtime.InferenceSession(model_bytes(text)).run(None, {"x": rows})
    assert y.tolist() == [["é", "nan"], ["None", "1"], ["True", "0.5"]]


@pytest.mark.parametrize("form", [np.asarray, np.ndarray.__dlpack__], ids=["tensor", "capsule"])
def test_from_dlpack_shares_memory(runtime, form):
    array = np.ones((2, 3), np.float32)
    value = runtime.OrtValue.from_dlpack(form(array))
    assert (value.shape(), value.data_ptr()) == ([2, 3], array.ctypes.data)
    value.update_inplace(np.zeros_like(array))
    assert not array.any()


@pytest.mark.parametrize("way", ["update_inplace", "dlpack", "bind_ortvalue_output"])
def test_writing_to_a_growing_cache_s_ortvalue_changes_no_earlier_result(runtime, way):
    text = "g (float[N] past, float[M] new) => (float[K] all) { all = Concat<axis = 0>(past, new) }"
    session, wrap = (
        runtime.InferenceSession(model_bytes(text)),
        runtime.OrtValue.ortvalue_from_numpy,
    )
    values, one, zeros = [wrap(np.ones(2, "f4"))], wrap(np.ones(1, "f4")), np.zeros(5, "f4")
    for _ in range(3):
        values += session.run_with_ort_values(None, {"past": values[-1], "new": one})
    if way == "update_inplace":
        values[3].update_inplace(zeros)
    elif way == "dlpack":
        assert (
            runtime.OrtValue.from_dlpack(values[3].__dlpack__()).data_ptr() == values[3].data_ptr()
        )
        values[3].numpy()[:] = 0
    else:
        binding = session.io_binding()
        binding.bind_cpu_input("past", zeros[:4])
        binding.bind_cpu_input("new", zeros[:1])
        binding.bind_ortvalue_output("all", values[3])
        session.run_with_iobinding(binding)
    assert values[2].numpy().all() and not values[3].numpy().any()
