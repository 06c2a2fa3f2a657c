import pickle
import queue
import threading

import numpy as np
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as theirs

import graphrun
from tests.compat.support import MODEL, feeds, model_bytes

UNKNOWN_OP = model_bytes("g (float[1] x) => (float[1] y) { y = Nonsense(x) }")
COUNTING = model_bytes("""
g (int64 count) => (int64 total) <int64 zero = {0}, int64 one = {1}, bool yes = {1}> {
    total = Loop(count, yes, zero) <body = b (int64 i, bool go, int64 n) => (bool on, int64 m) {
        on = Identity(go)
        m = Add(n, one)
    }>
}""")


@pytest.mark.parametrize(
    ("source", "given", "kind"),
    [
        ("no such file.onnx", None, theirs.NoSuchFile),
        (b"junk", None, theirs.InvalidProtobuf),
        (UNKNOWN_OP, None, theirs.InvalidGraph),
        (MODEL, {}, ValueError),
        (MODEL, feeds() | {"spare": feeds()["x"]}, theirs.InvalidArgument),
        (MODEL, feeds(row=9), theirs.InvalidArgument),
    ],
)
def test_errors_have_onnxruntimes_types(runtime, source, given, kind):
    with pytest.raises(kind) as caught:
        runtime.InferenceSession(source).run(None, given)
    assert isinstance(caught.value, graphrun.GraphrunError) == (runtime is graphrun)


def test_an_error_can_go_to_another_process():
    with pytest.raises(theirs.NoSuchFile) as caught:
        graphrun.InferenceSession("no such file.onnx")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (type(caught.value), str(caught.value))
    assert not isinstance(copy, theirs.InvalidProtobuf)


def test_no_run_succeeds_while_terminate_is_set(runtime):
    session, options = runtime.InferenceSession(MODEL), runtime.RunOptions()
    options.terminate = True
    with pytest.raises(theirs.Fail, match="terminate"):
        session.run(None, feeds(), options)
    options.terminate = False
    assert len(session.run(None, feeds(), options)) == 2


def test_another_thread_stops_an_endless_loop(runtime, engine, monkeypatch):
    monkeypatch.setenv("GRAPHRUN_ENGINE", engine)
    session, options = runtime.InferenceSession(COUNTING), runtime.RunOptions()
    assert session.run(None, {"count": np.array(3)}, options) == [3]
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(theirs.Fail):
        session.run(None, {"count": np.array(2**62)}, options)


def test_run_async_calls_back_with_outputs_or_an_error(runtime):
    options, calls = runtime.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = runtime.InferenceSession(MODEL, options)
    for row, rows in ((1, [[[2, 3]]]), (9, [])):
        given = feeds(row=row)
        session.run_async(["picked"], given, lambda *arguments: calls.put(arguments), row)
        outputs, user_data, error = calls.get(timeout=60)
        assert ([x.tolist() for x in outputs], user_data, bool(error)) == (rows, row, not rows)
