"""Every rule, on the ops' table of cases: against central differences, and in onnxruntime."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, seed, settings
from hypothesis import strategies as st

import graphrun
from graphrun.gradients.registry import ops_with_rules
from graphrun.ir import Node
from graphrun.ir.dtypes import FLOATS
from graphrun.model import loaded
from graphrun.ops import Trait, has_trait
from graphrun.ops.lowering import find_decomposition, has_lowering
from graphrun.ops.signature import find_schema
from tests.gradients.helpers import in_onnxruntime
from tests.ops.case import assert_same
from tests.ops.onnxruntime_differences import is_known_difference
from tests.ops.oracle import run_onnxruntime
from tests.ops.table import case_strategy, drawers, versions

pytestmark = pytest.mark.filterwarnings("ignore:the gradient for")

BY_FUNCTION_BODY = [
    "Attention",
    "CausalConvWithState",
    "GeGLU",
    "Gelu",
    "GroupedMatMul",
    "HardSwish",
    "Mish",
    "RotaryEmbedding",
    "SwiGLU",
    "Swish",
    "ai.onnx.preview.FlexAttention",
]
# These compute in float32 on codes, are built from an op with no gradient, or are slow to check.
WITHOUT_DIFFERENCES = """CausalConvWithState DequantizeLinear GatherBlockQuantized GridSample
    GroupQueryAttention LinearAttention MatMulBnb4 MatMulIntegerToFloat MatMulNBits MoE NhwcMaxPool
    QAttention QEmbedLayerNormalization QMoE Range Unique"""
NEWEST = {
    op: Node(op.rpartition(".")[2], (), (), opset=29, domain=op.rpartition(".")[0])
    for op in drawers()
}
BY_DECOMPOSITION = [
    op
    for op, node in NEWEST.items()
    if find_decomposition(node)
    and not has_trait(node, Trait.QUANTIZES)
    and node.op not in WITHOUT_DIFFERENCES.split()
]
BY_LOWERING = [op for op in BY_DECOMPOSITION if has_lowering(NEWEST[op])]
BY_UPGRADING = ["Scatter", "Upsample"]
OPS = sorted({*ops_with_rules(), *BY_FUNCTION_BODY, *BY_DECOMPOSITION, *BY_UPGRADING})
# Of these ops' float inputs, only the first has a gradient. The rest are settings.
WITH_SETTINGS = {"Dropout", "Reshape", "Resize", "Split", "Tile", "Upsample"}
# ONNX's shape inference or function body for these needs the sizes from that axis on.
FIXED_FROM_AXIS = {"Attention": -1, "CausalConvWithState": 0}


def is_float(value):
    return isinstance(value, np.ndarray) and value.dtype in FLOATS


def variables(case):
    inputs = case.inputs[:1] if case.op in WITH_SETTINGS else case.inputs
    return [f"x{at}" for at, value in enumerate(inputs) if is_float(value)]


def narrowed(value, dtype):
    return value.astype(dtype) if is_float(value) and value.dtype == np.float64 else value


def valid_versions(op):
    return [at for at in versions(op) if not getattr(find_schema(op, at), "deprecated", False)]


@st.composite
def problems(draw, op, dtype, name_size):
    """A case and its model. Sizes may be symbolic, and what is not differentiated constant."""
    case = draw(case_strategy(op, draw(st.sampled_from(valid_versions(op)[::-1])), smooth=True))
    assume(variables(case) and case.attributes.get("reduction") != "mul" and not case.unspecified)
    case = replace(case, inputs=tuple(narrowed(x, dtype) for x in case.inputs))
    if draw(st.booleans()):
        fixed = [name for name in case.feeds if name not in variables(case)]
        case = replace(case, constants=frozenset(int(name[1:]) for name in fixed))
    proto = case.model()
    if draw(st.booleans()):
        for info in (info for info in proto.graph.input if info.name in variables(case)):
            for dim in info.type.tensor_type.shape.dim[: FIXED_FROM_AXIS.get(op)]:
                dim.dim_param = name_size(dim.dim_value)
    outputs = dict(zip(case.output_names, case.run(), strict=True))
    targets = [name for name, y in outputs.items() if is_float(y) and np.isfinite(y).all()]
    assume(targets)
    return case, graphrun.load(proto, engine="numpy"), draw(st.sampled_from(targets))


def on_problems(op, check, share, **manner):
    check = given(problems(op, **manner))(check)
    check = settings(max_examples=int(settings().max_examples * share))(check)
    (seed(op)(check) if settings().derandomize else check)()


@pytest.mark.parametrize("op", OPS)
def test_agrees_with_differences_to_second_order(op):
    def check(problem):
        case, model, of = problem
        error = graphrun.check_gradients(model, case.feeds, of=of, wrt=variables(case), order=2)
        assert error < 1e-5

    # Files reuse names, so one name must not be taken for one size.
    on_problems(op, check, share=0.16, dtype=np.float64, name_size=lambda size: "n")


@pytest.mark.parametrize("op", OPS)
def test_runs_alike_on_both_engines_and_in_onnxruntime(op):
    def check(problem):
        case, model, of = problem
        gradients = graphrun.grad(model, of, variables(case), upstream=True)
        y = model.run(case.feeds)[of]
        weights = np.random.default_rng(0).standard_normal(y.shape).astype(y.dtype)
        feeds = {**case.feeds, f"{of}_upstream": weights}
        ours = list(gradients.run(feeds).values())
        for name, gradient in zip(variables(case), ours[1:], strict=True):
            assert (gradient.dtype, gradient.shape) == (feeds[name].dtype, feeds[name].shape)
        compiled = graphrun.Model(loaded(gradients).program, engine="compiled")
        assert_same(list(compiled.run(feeds).values()), ours, 1e-3, 1e-4)
        # Where onnxruntime can run the op itself, it must run its gradient too.
        if not is_known_difference(case) and run_onnxruntime(case, like=case.run()) is not None:
            assert_same(in_onnxruntime(gradients.to_onnx(), feeds), ours, 1e-3, 1e-4)

    on_problems(op, check, share=0.16, dtype=np.float32, name_size=lambda size: f"n{size}")


def test_the_manual_lists_each_op():
    manual = (Path(__file__).parents[2] / "docs" / "gradients.md").read_text()
    listed = set(re.findall(r"\w+", manual.partition("## Ops that")[2].partition("\n## ")[0]))
    assert {op.rpartition(".")[2] for op in OPS if op not in BY_LOWERING} <= listed
