"""Each op gives what LiteRT gives, or MediaPipe gave, in graphrun and exported."""

from pathlib import Path

import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from graphrun.importers.tflite.ops import TABLE
from tests.importers.checks import check_case, unchecked_ops
from tests.importers.stored import Case, read_cases
from tests.importers.tflite.cases import MODELS
from tests.importers.tflite.files import written
from tests.importers.tflite.support import SETTINGS


def run_in_litert(name, subgraphs, xnnpack=False, **tolerances):
    """By default with LiteRT's own kernels. XNNPACK rounds otherwise, and has MediaPipe's ops."""
    data, main = written(*subgraphs), subgraphs[0]
    kernels = OpResolverType["AUTO" if xnnpack else "BUILTIN_WITHOUT_DEFAULT_DELEGATES"]
    litert = Interpreter(model_content=data, num_threads=1, experimental_op_resolver_type=kernels)
    ports = [port["index"] for port in litert.get_input_details()]
    for port, x in zip(ports, main.inputs, strict=True):
        litert.resize_tensor_input(port, x.value.shape)
    litert.allocate_tensors()
    samples = []
    for _ in range(2):  # The second call starts from the state that the first has left.
        for port, x in zip(ports, main.inputs, strict=True):
            litert.set_tensor(port, x.value)
        litert.invoke()
        outputs = {y["name"]: litert.get_tensor(y["index"]) for y in litert.get_output_details()}
        samples.append(({x.name: x.value for x in main.inputs}, outputs))
    return Case(name, data, samples, stateful=True, **tolerances)


CASES = [run_in_litert(name, subgraphs, **SETTINGS[name]) for name, subgraphs in MODELS.items()]
CASES += read_cases(Path(__file__).with_name("mediapipe.tar.xz"))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_import_gives_what_litert_gives(case):
    check_case(case)


def test_every_op_is_checked():
    assert unchecked_ops(TABLE, CASES) == []
