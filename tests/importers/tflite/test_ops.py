"""Each op gives what LiteRT gives, in graphrun and in onnxruntime."""

from functools import cache

import numpy as np
import onnxruntime
import pytest

import graphrun
from graphrun.importers.tflite.ops import TABLE
from tests.importers.tflite.cases import CASES
from tests.importers.tflite.files import written

# Twice, so that state is carried over.
CALLS = 2


@cache
def loaded(name):
    data = written(*CASES[name])
    return data, graphrun.load(data, engine="numpy")


def results(name, run):
    main, state, calls = CASES[name][0], {}, []
    for _ in range(CALLS):
        values = run({x.name: x.value for x in main.inputs} | state)
        state = {key.removesuffix(".next"): y for key, y in values.items() if key.endswith(".next")}
        calls += [values[y.name] for y in main.outputs]
    return calls


def assert_alike(name, run):
    """Codes may be a step apart, as runtimes round in their own ways."""
    declared = CASES[name][0].outputs * CALLS
    pairs = zip(results(name, loaded(name)[1].run), results(name, run), declared, strict=True)
    for ours, theirs, y in pairs:
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        atol = 1 if y.quantization else 1e-5
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), rtol=1e-5, atol=atol)


@pytest.mark.parametrize("name", CASES)
def test_litert_agrees(name):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    # Only XNNPACK, which is the default, has MediaPipe's op.
    kernels = "AUTO" if name.startswith("Convolution2D") else "BUILTIN_WITHOUT_DEFAULT_DELEGATES"
    interpreter = litert.Interpreter(
        model_content=loaded(name)[0],
        num_threads=1,
        experimental_op_resolver_type=litert.OpResolverType[kernels],
    )
    ports = [port["index"] for port in interpreter.get_input_details()]
    inputs = dict(zip(ports, CASES[name][0].inputs, strict=True))
    for port, x in inputs.items():
        interpreter.resize_tensor_input(port, x.value.shape)
    interpreter.allocate_tensors()

    def run(_):
        for port, x in inputs.items():
            interpreter.set_tensor(port, x.value)
        interpreter.invoke()
        return {
            y["name"]: interpreter.get_tensor(y["index"]) for y in interpreter.get_output_details()
        }

    assert_alike(name, run)


@pytest.mark.parametrize("name", CASES)
def test_the_export_runs_in_onnxruntime(name):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(loaded(name)[1].to_onnx().SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    assert_alike(name, lambda feeds: dict(zip(names, session.run(None, feeds), strict=True)))


def test_every_op_has_a_case():
    used = {op.op for subgraphs in CASES.values() for graph in subgraphs for op in graph.ops}
    assert TABLE.functions.keys() <= used
