"""Sessions that users pickled with a release. The files are never made again.

`sessions/2.pickle` holds what `configured_session` gave in the release of that format.
"""

import pickle
from pathlib import Path

import numpy as np

import graphrun
from tests.compat.support import MODEL, feeds

SAVED = Path(__file__).with_name("sessions")


def configured_session():
    options = graphrun.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = graphrun.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.add_free_dimension_override_by_name("N", 3)
    options.add_initializer("w", graphrun.OrtValue.ortvalue_from_numpy(np.float32([10, 20])))
    return graphrun.InferenceSession(MODEL, options)


def opened(number):
    """The stored session, and a copy of it that has been pickled again."""
    session = pickle.loads((SAVED / f"{number}.pickle").read_bytes())
    return session, pickle.loads(pickle.dumps(session))


def test_a_pickled_session_1():
    fresh = graphrun.InferenceSession("docs/examples/dense.json")
    for copy in opened(1):
        options = copy.get_session_options()
        assert (options.intra_op_num_threads, options.get_session_config_entry("a")) == (1, "b")
        options.add_free_dimension_override_by_name("batch", 1)
        assert copy.get_outputs() == fresh.get_outputs()
        np.testing.assert_allclose(*(s.run(None, {"x": [[1, 2, 3]]}) for s in (copy, fresh)), 1e-6)


def test_a_pickled_session_2():
    for session in opened(2):
        np.testing.assert_array_equal(session.run(["sum"], feeds())[0], feeds()["x"] + [10, 20])
        assert session.get_inputs()[0].shape == [3, 2] and session._model.exact
        assert session.get_session_options() == configured_session().get_session_options()
        assert graphrun.InferenceSession(MODEL, session.get_session_options()).get_inputs()
