"""An invalid node is refused with its cause, and one that asks for too much memory at once."""

import re

import numpy as np
import pytest

import graphrun
from graphrun.errors import GraphrunError, LimitError
from tests.ops.case import Case, f32, i64

X = np.ones((2, 3), np.float32)
ROW, COLUMN = np.ones((1, 2000), np.float32), np.ones((2000, 1), np.float32)
HUGE = 2**40


def node(op, *inputs, opset=29, outputs=1, **attributes):
    return Case(op, opset, inputs, attributes, outputs)


INVALID = [
    (node("Add", X, f32([1, 2])), "[2, 3] and [2] do not broadcast"),
    (node("Add", X, i64(1)), "mixes float32 with int64"),
    (node("Add", X, f32([1, 2, 3]), opset=6), "broadcast=1"),
    (node("Add", f32(1), X, opset=6, broadcast=1), "to the shape of the first"),
    (node("Max", X, f32(1), opset=6), "do not broadcast"),
    (node("Div", i64([1]), i64([0])), "by zero"),
    (node("Mod", i64([1]), i64([0])), "by zero"),
    (node("Mod", X, X, opset=13), "fmod=1"),
    (node("Pow", i64(0), i64(-1)), "0 to a negative power"),
    (node("BitShift", i64(1), i64(1), direction="UP"), "'LEFT', 'RIGHT'"),
    (node("Gelu", X, approximate="fast"), "'none', 'tanh'"),
    (node("SwiGLU", X, f32(1)), "same shape"),
    (node("PRelu", f32([1]), X), "to the shape of the first"),
    (node("Clip", X, f32([0, 1])), "min must be one value"),
    (node("ReduceSum", X, i64([2])), "axis 2 is out of range for rank 2"),
    (node("Unsqueeze", X, i64([3, -1])), "repeat"),
    (node("ArgMax", f32([])), "axis is empty"),
    (node("CumSum", X, i64(-3)), "axis -3 is out of range"),
    (node("TopK", X, i64([4]), outputs=2), "K is 4"),
    (node("Reshape", X, i64([4, -1])), "6 elements cannot take the shape [4, -1]"),
    (node("Reshape", X, i64([-2, 3])), "only -1"),
    (node("Reshape", X, i64([2, 3, 0])), "no dimension to copy"),
    (node("Flatten", X, axis=3), "axis 3 is out of range"),
    (node("Squeeze", X, i64([0])), "length 2, not 1"),
    (node("Unsqueeze", X, i64([3])), "axis 3 is out of range"),
    (node("Transpose", X, perm=[0, 0]), "each of the 2 axes once"),
    (node("Expand", X, i64([-1, 3])), "negative"),
    (node("Tile", X, i64([2])), "one count for each axis"),
    (node("Concat", X, X.T.copy(), axis=0), "may differ only on axis 0"),
    (node("Concat", X, None, axis=0), "cannot be left out"),
    (node("Split", X, i64([1, 1]), axis=1, outputs=2), "adds up to 2"),
    (node("Split", X, axis=1, outputs=2, opset=13), "no 2 equal parts"),
    (node("Split", X, i64([1, 1]), num_outputs=2, outputs=2), "num_outputs"),
    (node("DepthToSpace", X[None, None], blocksize=2), "no multiple"),
    (node("Slice", X, i64([0]), i64([1]), i64([0]), i64([0])), "step cannot be 0"),
    (node("Slice", X, i64([0, 0]), i64([1])), "same length"),
    (node("Pad", X, i64([1, 1])), "4 numbers"),
    (node("Pad", X, i64([-3, 0, 0, 0])), "remove more"),
    (node("Pad", f32([]), i64([1, 1]), mode="edge"), "no elements to pad with"),
    (node("Pad", X, i64([0] * 4), mode="mirror"), "'reflect'"),
    (node("Trilu", f32([1])), "rank 2"),
    (node("ReverseSequence", X, i64([1, 3, 1])), "between 0 and 2"),
    (node("Gather", X, i64([2])), "index 2 is out of range"),
    (node("Gather", X[:, :0], i64([-3] * 20)), "index -3 is out of range"),
    (node("GatherElements", X, i64([[0, 0, -3]])), "index -3 is out of range"),
    (node("GatherElements", X, i64([[0] * 4])), "outnumber"),
    (node("GatherND", X, i64([[0, 3]])), "index 3 is out of range"),
    (node("GatherND", X, i64([[0, 0, 0]])), "1 to 2 coordinates"),
    (node("ScatterND", X, i64([[2]]), X[:1], reduction="add"), "index 2 is out of range"),
    (node("ScatterND", X, i64([[0]]), f32([1])), "shape [1, 3]"),
    (node("ScatterElements", X, i64([[0]]), f32([[1]]), reduction="sum"), "'add'"),
    (node("TensorScatter", X, X[:, :2], i64([0, 2]), axis=1), "between 0 and 1"),
    (node("OneHot", i64([0]), i64(-1), f32([0, 1])), "depth must be positive"),
    (node("Compress", X, np.ones(3, bool), axis=0), "index 2 is out of range"),
    (node("Cast", np.array(["ten"], object), to=1), "'ten' is no float32"),
    (node("Cast", X, to=99), "99 is not the number"),
    (node("BitCast", X, to=7), "int64 is not as wide as float32"),
    (node("Constant", value_int=1, value_float=1.0), "exactly one"),
    (node("ConstantOfShape", i64([-1])), "negative"),
    (node("Range", f32(0), f32(1), f32(0)), "delta cannot be 0"),
    (node("Range", f32(0), f32(np.nan), f32(1)), "no finite range"),
    (node("RandomNormalLike", i64([1])), "cannot be int64"),
    (node("Bernoulli", f32([1.5])), "between 0 and 1"),
    (node("Dropout", X, f32(1), np.array(True)), "below 1"),
    (node("SequenceAt", [X], i64(1)), "position 1 is out of range"),
    (node("SequenceErase", []), "out of range for a sequence of 0"),
    (node("SequenceInsert", [X], i64(1)), "float32 cannot hold int64"),
    (node("SequenceLength", X), "cannot be a tensor"),
    (node("Relu", [X]), "must be a tensor"),
]
TOO_LARGE = [
    node("Add", ROW, COLUMN),
    node("Less", ROW, COLUMN),
    node("Sum", ROW, COLUMN),
    node("Where", ROW > 0, COLUMN, f32(0)),
    node("Expand", f32(1), i64([HUGE])),
    node("Tile", X, i64([HUGE, 1])),
    node("Concat", *[ROW] * 200, axis=0),
    node("Pad", X, i64([HUGE, 0, 0, 0])),
    node("Pad", X, i64([HUGE, 0, 0, 0]), mode="wrap"),
    node("CenterCropPad", X, i64([HUGE, 1])),
    node("Gather", ROW, np.zeros(2000, np.int64)),
    node("GatherND", ROW, np.zeros((2000, 1), np.int64)),
    node("OneHot", i64([0]), i64(HUGE), f32([0, 1])),
    node("ReduceSum", np.empty((HUGE, 0), np.float32), i64([1])),
    node("ConstantOfShape", i64([HUGE, HUGE])),
    node("Range", i64(0), i64(HUGE), i64(1)),
    node("Range", f32(0), f32(1), f32(1e-30)),
    node("RandomUniform", shape=[HUGE]),
    node("Multinomial", X, sample_size=HUGE),
    node("SplitToSequence", np.empty((HUGE, 0), np.float32)),
]


@pytest.mark.parametrize(("case", "cause"), INVALID, ids=[case.op for case, _ in INVALID])
def test_an_invalid_node_is_named_with_the_cause(case, cause, engine):
    with pytest.raises(GraphrunError, match=rf"node 'y0' \({case.op}\).*{re.escape(cause)}"):
        case.run(engine)


@pytest.mark.parametrize("case", TOO_LARGE, ids=lambda case: case.op)
def test_a_result_over_the_memory_limit_is_refused(case, engine):
    with pytest.raises(LimitError, match="--max-memory"):
        case.run(engine, limits=graphrun.Limits(max_memory=1_000_000))


@pytest.mark.parametrize(
    "case",
    [
        node("Tile", X, i64([HUGE, 0])),
        node("Pad", X, i64([HUGE, -3, 0, 0]), mode="edge"),
        node("Trilu", np.empty((HUGE, 0), np.float32)),
        node("GatherElements", *(np.empty((HUGE, 0), t) for t in (np.float32, np.int64)), axis=1),
    ],
    ids=lambda case: case.op,
)
def test_an_empty_result_takes_no_memory_however_long(case, engine):
    assert case.run(engine)[0].size == 0
