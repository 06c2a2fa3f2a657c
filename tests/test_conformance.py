"""The node and simple-model cases that ship in the onnx package, on both engines."""

import copy
import re
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

from graphrun import backend
from graphrun.ir.dtypes import FLOATS
from tests.ops.case import assert_same

# No correct runtime is bound to give these values. The standard names no random generator, and
# the expanded LogSoftmax computes log(1 + tiny), which is 0, where -tiny is expected.
ONLY_TYPES = re.compile(
    r"test_(bernoulli.*|training_dropout(_default)?(_mask)?"
    r"|logsoftmax_small_log_probability_.*_expanded.*)"
)
# graphrun does not pass these. Their expected values were rounded to 16 bits after each step
# inside an op, where graphrun rounds once at its end. See docs/op-semantics.md.
ROUNDED_AT_EVERY_STEP = {
    "test_attention_4d_attn_mask_causal_bf16_expanded",
    "test_attention_4d_causal_bf16",
    "test_attention_4d_causal_bf16_expanded",
    "test_attention_4d_causal_fp16_expanded",
    "test_attention_4d_causal_padded_kv_bf16",
    "test_attention_4d_causal_padded_kv_bf16_expanded",
    "test_attention_4d_padded_kv_bf16_expanded",
}

with warnings.catch_warnings(action="ignore"):
    CASES = load_model_tests(kind="node") + load_model_tests(kind="simple")


def cases(*, missed):
    chosen = [case for case in CASES if (case.name in ROUNDED_AT_EVERY_STEP) == missed]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case.name.removeprefix("test_"))


@cases(missed=False)
def test_case(case, engine):
    check(case, lambda model: backend.prepare(model, engine=engine).run)


def check(case, prepare):
    """`prepare` makes a function from a list of inputs to one of outputs. The peers use it too."""
    model, data_sets = (case.model, case.data_sets) if case.model else read_folder(case.model_dir)
    assert data_sets
    run = prepare(model)
    for inputs, outputs in data_sets:
        results = run(plain(list(inputs)))
        for result, expected in zip(results, plain(list(outputs)), strict=True):
            only_types = bool(ONLY_TYPES.fullmatch(case.name))
            assert_same(result, expected, *tolerance(case, expected), unspecified=only_types)


@cases(missed=True)
def test_a_missed_case_is_nearer_to_float64_than_its_expected_value(case, engine):
    ((inputs, (expected,)),) = case.data_sets
    inputs, expected = plain(list(inputs)), plain(expected)
    (result,) = backend.prepare(case.model, engine=engine).run(inputs)
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    with pytest.raises(AssertionError):
        assert_same(result, expected, *tolerance(case, expected))
    exact = in_float64(case.model, inputs)
    ours, theirs = (np.abs(value.astype(np.float64) - exact) for value in (result, expected))
    assert ours.max() < theirs.max()
    assert np.linalg.norm(ours) < np.linalg.norm(theirs)


def in_float64(model, inputs):
    """The first output as ONNX's own evaluator computes it, with every float made a float64."""
    model = copy.deepcopy(model)
    floats = {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16}

    def widened(array):
        return array.astype(np.float64) if array.dtype in FLOATS else array

    for attribute in (each for node in model.graph.node for each in node.attribute):
        if attribute.name == "to" and attribute.i in floats:
            attribute.i = TensorProto.DOUBLE
        elif attribute.HasField("t"):
            attribute.t.CopyFrom(numpy_helper.from_array(widened(plain(attribute.t))))
    feeds = {info.name: widened(x) for info, x in zip(model.graph.input, inputs, strict=True)}
    with np.errstate(invalid="ignore"):  # In rows that are masked out whole.
        exact = ReferenceEvaluator(model).run(None, feeds)[0]
    assert exact.dtype == np.float64
    return exact


def tolerance(case, expected):
    """The case's own, but at least one unit in the last place of a 16-bit float."""
    dtype = getattr(expected, "dtype", None)
    if dtype in FLOATS and dtype.itemsize == 2:
        return max(case.rtol, float(ml_dtypes.finfo(dtype).eps)), case.atol
    return (case.rtol, case.atol) if dtype is None or dtype in FLOATS else (None, None)


def plain(value):
    """As graphrun holds values."""
    if isinstance(value, list):
        return [plain(item) for item in value]
    if value is None or isinstance(value, dict):
        return value
    is_proto = isinstance(value, TensorProto)
    array = numpy_helper.to_array(value) if is_proto else np.asarray(value)
    return array.astype(str).astype(object) if array.dtype.kind in "OSU" else array


def read_folder(folder):
    def values(data_set, stem, infos):
        files = sorted(data_set.glob(f"{stem}_*.pb"))
        return [read_value(file, info.type) for file, info in zip(files, infos, strict=False)]

    model = onnx.load(Path(folder, "model.onnx"))
    return model, [
        (values(data, "input", model.graph.input), values(data, "output", model.graph.output))
        for data in Path(folder).glob("test_data_set_*")
    ]


def read_value(file, declared):
    if declared.HasField("sequence_type"):
        return numpy_helper.to_list(onnx.SequenceProto.FromString(file.read_bytes()))
    return TensorProto.FromString(file.read_bytes())
