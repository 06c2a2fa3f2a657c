"""Where onnxruntime's values depart from the standard. docs/onnxruntime-differences.md shows this.

`python -m tests.ops.differences_page` writes that page.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, parser

from graphrun.ir.dtypes import FLOATS, dtype_of_code
from tests.ops.case import Case, f32, i64


@dataclass(frozen=True)
class Difference:
    """Cases of `ops` for which `applies` holds are not put to onnxruntime.

    `expected` is the first output of `example`, worked out from the standard's text.
    """

    ops: str
    reason: str
    applies: Callable[[Case], bool]
    example: Case
    expected: object
    crashes: bool = False


def is_known_difference(case):
    return any(case.op in entry.ops.split() and entry.applies(case) for entry in DIFFERENCES)


def target(cast):
    if cast.op == "CastLike":
        return cast.inputs[1].dtype
    to = cast.attributes["to"]
    return dtype_of_code(TensorProto.DataType.Value(to) if cast.opset < 6 else to)


def is_same_padded(case):
    return case.attributes.get("auto_pad", "").startswith("SAME")


def is_dilated(case):
    return max(case.attributes.get("dilations", [1])) > 1


def strides_past_kernel(case):
    kernel = case.attributes.get("kernel_shape") or case.inputs[1].shape[2:]
    return np.greater(case.attributes.get("strides", 1), kernel).any()


def transform(resize):
    return resize.attributes.get("coordinate_transformation_mode")


def has_scales(resize):
    return resize.inputs[2] is not None and resize.inputs[2].size > 0


def crops_an_unscaled_axis(resize):
    x, roi = resize.inputs[:2]
    if transform(resize) != "tf_crop_and_resize":
        return False
    lengths = np.take(x.shape, resize.attributes.get("axes", range(x.ndim)))
    cropped = (roi.reshape(2, -1).T != [0, 1]).any(axis=1)
    fitted = "keep_aspect_ratio_policy" in resize.attributes
    return (cropped & (fitted | (resize.inputs[3] == lengths))).any()


def compares_nan_for_inequality(trees):
    is_unequal = [mode in ("BRANCH_NEQ", 5) for mode in trees.attributes["nodes_modes"]]
    return any(is_unequal) and np.isnan(trees.inputs[0]).any()


def inverts_a_spectrum_of_another_length(dft):
    x, length, axis = (*dft.inputs, None, None)[:3]
    if length is None or not (dft.attributes["inverse"] and dft.attributes["onesided"]):
        return False
    usual = dft.attributes.get("axis", 1 if dft.opset < 20 else -2)
    return x.shape[usual if axis is None else axis] != length // 2 + 1


def has_leaves_without_some_vote(regressor):
    leaves = regressor.attributes["nodes_modes"].count("LEAF")
    return len(regressor.attributes["target_ids"]) < leaves * regressor.attributes["n_targets"]


def has_groups_and_packed_zero_points(product):
    zero_points, groups = (*product.inputs, None, None)[3:5]
    return groups is not None and zero_points is not None and zero_points.dtype == np.uint8


def is_causal_with_more_keys(attention):
    query, key = (*attention.inputs, None)[:2]
    if key is None or not attention.attributes.get("unidirectional"):
        return False
    return 1 < query.shape[1] < key.shape[2 if key.ndim == 4 else 1]


def has_wider_caches(rotary):
    return 0 < rotary.attributes.get("rotary_embedding_dim", 0) < 2 * rotary.inputs[2].shape[1]


LEAF = {
    "tree_roots": [0],
    "nodes_modes": np.zeros(1, np.uint8),
    "nodes_featureids": [0],
    "nodes_splits": f32([0]),
    "nodes_trueleafs": [1],
    "nodes_truenodeids": [0],
    "nodes_falseleafs": [1],
    "nodes_falsenodeids": [0],
    "leaf_targetids": [0],
    "leaf_weights": f32([np.log(3)]),
    "n_targets": 2,
}
STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_modes": ["BRANCH_NEQ", "LEAF", "LEAF"],
    "nodes_featureids": [0, 0, 0],
    "nodes_values": [0.0, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
    "target_treeids": [0, 0],
    "target_nodeids": [1, 2],
    "target_ids": [0, 0],
    "target_weights": [1.0, 2.0],
    "n_targets": 1,
}
ZERO = f32([[[[0]]]])
ROW = f32([[[1, 2, 3, 4, 5]]])
CROP = {"coordinate_transformation_mode": "tf_crop_and_resize", "mode": "linear"}

VOTING_STUMP = {
    key.replace("target_", "class_"): x for key, x in STUMP.items() if key != "n_targets"
}
HALF = np.array(300, np.float16)
SQUARE_AND_BACK = parser.parse_graph("b () => (float16 y) { s = Mul(x1, x1) y = Div(s, x1) }")
SHADOWING = parser.parse_graph("b () => (float y) <float x1 = {7}> { y = Neg(x1) }")
NEGATING = parser.parse_graph("b () => (float y) { y = Neg(x1) }")
DOUBLING = parser.parse_graph(
    """b (int64 i, bool c, float x, float z) => (bool d, float y, float w)
    { d = Identity(c) y = Add(x, x) w = Neg(z) }"""
)


class Capturing(Case):
    """Only the first input is the node's. Its subgraphs can read the others."""

    @property
    def input_names(self):
        return super().input_names[:1]


class WithUnnamedOutput(Case):
    def model(self):
        model = super().model()
        model.graph.node[0].output.append("")
        return model


def branching(taken, other, captured, **more):
    branches = {"then_branch": taken, "else_branch": other}
    return Capturing("If", 21, (np.array(True), captured), branches, **more)


def is_one_class_or_logistic(classifier):
    given = classifier.attributes
    labels = given.get("classlabels_int64s") or given["classlabels_strings"]
    is_lopsided = len(set(given["class_ids"])) == 1 and min(given.get("class_weights", [-1])) >= 0
    return len(labels) == 1 or (is_lopsided and given.get("post_transform") == "LOGISTIC")


DIFFERENCES = [
    # Elementwise, shape, indexing and control flow
    Difference(
        "Slice",
        "Going backward, an end of INT_MAX is clamped to the last element. onnxruntime takes it "
        "to mean the front.",
        lambda case: (
            len(case.inputs) == 5 and any((case.inputs[4] < 0) & (case.inputs[2] >= 2**31 - 1))
        ),
        Case("Slice", 13, (f32([1, 2, 3]), i64([1]), i64([2**63 - 1]), i64([0]), i64([-1]))),
        [],
    ),
    Difference(
        "Cast CastLike",
        "A float is truncated on its way to any integer type. For those of 2 and 4 bits, "
        "onnxruntime rounds it.",
        lambda case: case.inputs[0].dtype in FLOATS and target(case).name.endswith(("t2", "t4")),
        Case("Cast", 21, (f32([0.75, 1.5]),), {"to": TensorProto.INT4}),
        [0, 1],
    ),
    Difference(
        "Cast CastLike",
        "Before opset 24, infinity becomes NaN in the FNUZ types. onnxruntime saturates it.",
        lambda case: (
            case.opset < 24
            and target(case).name.endswith("fnuz")
            and np.isinf(case.inputs[0].astype(float)).any()
        ),
        Case("Cast", 21, (f32([np.inf]),), {"to": TensorProto.FLOAT8E4M3FNUZ}),
        [np.nan],
    ),
    Difference(
        "Clip",
        "A bound that is left out is the type's last finite value. For float16, onnxruntime "
        "may take that of float32, and so lets infinity through.",
        lambda case: case.inputs[0].dtype == np.float16 and np.isinf(case.inputs[0]).any(),
        Case("Clip", 11, (np.array([np.inf], np.float16),)),
        [65504],
    ),
    Difference(
        "Gather",
        "Where each index selects several strings, onnxruntime copies only the first.",
        lambda case: (
            case.inputs[0].dtype == object
            and case.attributes["axis"] not in (-1, case.inputs[0].ndim - 1)
        ),
        Case("Gather", 13, (np.array([["a", "b"]], object), i64([0])), {"axis": 0}),
        [["a", "b"]],
    ),
    Difference(
        "NonZero",
        "For a scalar the result has no rows. onnxruntime gives it one.",
        lambda case: case.inputs[0].ndim == 0,
        Case("NonZero", 13, (f32(1),)),
        np.empty((0, 1)),
    ),
    Difference(
        "OneHot",
        "Before opset 11, a negative index is out of range. onnxruntime counts it from the end.",
        lambda case: case.opset < 11 and (case.inputs[0] < 0).any(),
        Case("OneHot", 9, (i64([-1]), i64(2), i64([0, 1]))),
        [[0, 0]],
    ),
    Difference(
        "ReduceLogSumExp",
        "For integers, onnxruntime truncates each exponential before it adds them.",
        lambda case: case.inputs[0].dtype not in FLOATS,
        Case("ReduceLogSumExp", 13, (i64([1, 0, 0, 0, 0, 0]),)),
        [2],
    ),
    Difference(
        "ReduceMax ReduceMin",
        "These follow NumPy, where a NaN wins. onnxruntime skips it in some positions.",
        lambda case: np.isnan(case.inputs[0]).any(),
        Case("ReduceMin", 13, (f32([1, np.nan]),)),
        [np.nan],
    ),
    Difference(
        "ReduceLogSumExp",
        "A NaN among the terms makes the result NaN. onnxruntime may let an infinity hide it.",
        lambda case: np.isnan(case.inputs[0]).any() and np.isinf(case.inputs[0]).any(),
        Case("ReduceLogSumExp", 13, (f32([np.inf, np.nan]),)),
        [np.nan],
    ),
    Difference(
        "SplitToSequence",
        "`keepdims` is ignored if `split` is given. With a split of 1, onnxruntime obeys it. "
        "PyTorch's exports rely on that, so graphrun reads their nodes as having no `split`.",
        lambda case: (
            case.attributes.get("keepdims") == 0
            and len(case.inputs) == 2
            and case.inputs[1].ndim == 0
        ),
        Case("SplitToSequence", 11, (f32([5]), i64(1)), {"keepdims": 0}),
        [f32([5])],
    ),
    Difference(
        "Sign",
        "NaN has no sign, and stays NaN. For 16-bit floats, onnxruntime gives 0.",
        lambda case: case.inputs[0].itemsize == 2 and np.isnan(case.inputs[0]).any(),
        Case("Sign", 13, (f32([np.nan]).astype("bfloat16"),)),
        [np.nan],
    ),
    Difference(
        "Mul Div",
        "Each float16 node gives float16, so 300 * 300 / 300 overflows. Between these and most "
        "other nodes onnxruntime keeps float32, as the compiled engine does without `exact`.",
        lambda case: isinstance(case, Capturing),
        branching(SQUARE_AND_BACK, SQUARE_AND_BACK, HALF),
        np.inf,
    ),
    Difference(
        "If",
        "A branch's initializer hides an outer one of the same name. If the other branch "
        "reads the outer one, onnxruntime gives that to both.",
        lambda case: isinstance(case, Capturing),
        branching(SHADOWING, NEGATING, f32(1), constants=frozenset({1})),
        -7,
    ),
    Difference(
        "Loop",
        "Any output may be left without a name. If a carried one is, onnxruntime crashes.",
        lambda case: isinstance(case, WithUnnamedOutput),
        WithUnnamedOutput("Loop", 21, (i64(2), np.array(True), f32(1), f32(1)), {"body": DOUBLING}),
        4,
        crashes=True,
    ),
    Difference(
        "ReduceMean",
        "The standard leaves the mean of nothing undefined. graphrun gives NaN, as NumPy does, and "
        "onnxruntime 0.",
        lambda case: case.inputs[0].size == 0 and case.inputs[0].dtype in FLOATS,
        Case("ReduceMean", 13, (f32([]),)),
        [np.nan],
    ),
    Difference(
        "ArgMax ArgMin",
        "The standard is silent on NaN. graphrun gives its index, as NumPy does. onnxruntime "
        "skips it unless it comes first.",
        lambda case: np.isnan(case.inputs[0]).any(),
        Case("ArgMax", 13, (f32([1, np.nan, 2]),)),
        [1],
    ),
    # Neural networks
    Difference(
        "GlobalMaxPool MaxPool",
        "The standard is silent on NaN. In graphrun it wins, as in PyTorch. onnxruntime skips it "
        "in most positions of a window.",
        lambda case: np.isnan(case.inputs[0]).any(),
        Case("MaxPool", 22, (f32([[[1, np.nan, 2]]]),), {"kernel_shape": [3]}),
        [[[np.nan]]],
    ),
    Difference(
        "AveragePool LpPool MaxPool",
        "With `auto_pad` set to `VALID`, the standard's sizes are the same in either `ceil_mode`. "
        "onnxruntime adds a partial last window.",
        lambda case: (
            case.attributes.get("auto_pad") == "VALID" and case.attributes.get("ceil_mode")
        ),
        Case(
            "MaxPool",
            22,
            (ROW,),
            {"kernel_shape": [2], "strides": [2], "auto_pad": "VALID", "ceil_mode": 1},
        ),
        [[[2, 4]]],
    ),
    Difference(
        "Resize",
        "The standard does not say how interpolated integers are rounded. graphrun takes the "
        "nearest. onnxruntime truncates, and so is often one lower.",
        lambda case: case.inputs[0].dtype.kind in "iu" and case.attributes.get("mode") == "linear",
        Case("Resize", 13, (np.array([[0, 3]], np.uint8), None, f32([1, 2])), {"mode": "linear"}),
        [[0, 1, 2, 3]],
    ),
    Difference(
        "Attention",
        "In `qk_matmul_output`, a masked score is minus infinity. onnxruntime writes the lowest "
        "finite number.",
        lambda case: case.outputs == 4 and case.attributes["qk_matmul_output_mode"] == 2,
        Case(
            "Attention",
            23,
            (*[f32([[[[1], [1]]]])] * 3,),
            {"is_causal": 1, "qk_matmul_output_mode": 2},
            outputs=4,
        ),
        [[[[1], [1]]]],
    ),
    Difference(
        "Attention",
        "With `is_causal` and a past, the first query sees the past and one new key. If it is the "
        "only query, onnxruntime lets it see all.",
        lambda case: (
            case.attributes["is_causal"]
            and len(case.inputs) == 6
            and case.inputs[0].shape[-2] == 1 < case.inputs[1].shape[-2]
        ),
        Case(
            "Attention",
            23,
            (ZERO, f32([[[[0], [0]]]]), f32([[[[2], [10]]]]), None, ZERO, ZERO),
            {"is_causal": 1},
            outputs=3,
        ),
        [[[[1]]]],
    ),
    Difference(
        "Col2Im",
        "With dilation on other than two axes, onnxruntime adds blocks in the wrong places.",
        lambda case: is_dilated(case) and len(case.inputs[1]) != 2,
        Case(
            "Col2Im",
            18,
            (f32([[[1], [2], [3], [4]]]), i64([2, 1, 3]), i64([2, 1, 2])),
            {"dilations": [1, 1, 2]},
        ),
        [[[[[1, 0, 2]], [[3, 0, 4]]]]],
    ),
    Difference(
        "AveragePool LpPool MaxPool",
        "`SAME_UPPER` and `SAME_LOWER` keep the size whatever the dilation. onnxruntime pads for "
        "the undilated kernel, and gives a smaller output.",
        lambda case: is_same_padded(case) and is_dilated(case),
        Case(
            "MaxPool", 22, (ROW,), {"kernel_shape": [2], "dilations": [2], "auto_pad": "SAME_UPPER"}
        ),
        [[[2, 3, 4, 5, 4]]],
    ),
    Difference(
        "AveragePool LpPool MaxPool",
        "`SAME_UPPER` and `SAME_LOWER` only ever add padding. With a stride longer than the "
        "kernel, onnxruntime may cut the input's start off instead.",
        lambda case: is_same_padded(case) and strides_past_kernel(case),
        Case(
            "AveragePool",
            22,
            (ROW,),
            {"kernel_shape": [1], "strides": [5], "auto_pad": "SAME_UPPER"},
        ),
        [[[1]]],
    ),
    Difference(
        "AveragePool",
        "In ONNX's own test of a dilated pool, `count_include_pad` counts what `ceil_mode` lets a "
        "window overhang. onnxruntime leaves it out, as graphrun does without dilation.",
        lambda case: (
            is_dilated(case)
            and case.attributes.get("ceil_mode")
            and case.attributes.get("count_include_pad")
        ),
        Case(
            "AveragePool",
            22,
            (ROW,),
            {
                "kernel_shape": [2],
                "dilations": [2],
                "strides": [3],
                "ceil_mode": 1,
                "count_include_pad": 1,
            },
        ),
        [[[2, 2]]],
    ),
    Difference(
        "ConvTranspose",
        "With `SAME_UPPER` or `SAME_LOWER`, the output's size is the input's times the stride. "
        "onnxruntime's is shorter when the stride is longer than the kernel.",
        lambda case: is_same_padded(case) and strides_past_kernel(case),
        Case(
            "ConvTranspose",
            22,
            (f32([[[1, 2]]]), f32([[[3]]])),
            {"strides": [2], "auto_pad": "SAME_UPPER"},
        ),
        [[[3, 0, 6, 0]]],
    ),
    Difference(
        "LSTM",
        "`clip` bounds the input of every activation. onnxruntime leaves out the last, whose input "
        "is the cell state.",
        lambda case: "clip" in case.attributes,
        Case(
            "LSTM",
            14,
            (f32([[[0]]]), f32([[[0]] * 4]), f32([[[0]] * 4]), None, None, None, f32([[[8]]])),
            {"hidden_size": 1, "clip": 1.0},
        ),
        [[[[np.tanh(1) / 2]]]],
    ),
    Difference(
        "Resize",
        "With `tf_crop_and_resize`, `scales` apply to the cropped size. onnxruntime applies them "
        "to the whole size.",
        lambda case: transform(case) == "tf_crop_and_resize" and has_scales(case),
        Case("Resize", 13, (f32([[0, 2, 4]]), f32([0, 0, 1, 0.5]), f32([1, 2])), CROP),
        [[0, 1, 2]],
    ),
    Difference(
        "Resize",
        "`tf_crop_and_resize` and `tf_half_pixel_for_nn` also move an axis whose size stays. "
        "onnxruntime copies such an axis.",
        lambda case: transform(case) == "tf_half_pixel_for_nn" or crops_an_unscaled_axis(case),
        Case("Resize", 13, (f32([[0, 2, 4]]), f32([0, 0, 1, 0.5]), None, i64([1, 3])), CROP),
        [[0, 1, 2]],
    ),
    Difference(
        "Resize",
        "Negative `axes` count from the end. With `keep_aspect_ratio_policy`, onnxruntime leaves "
        "those axes as they are.",
        lambda case: (
            "keep_aspect_ratio_policy" in case.attributes and min(case.attributes["axes"]) < 0
        ),
        Case(
            "Resize",
            18,
            (f32([[1, 2]]), None, None, i64([4])),
            {"axes": [-1], "keep_aspect_ratio_policy": "not_larger"},
        ),
        [[1, 1, 2, 2]],
    ),
    # Quantization, text, signals and classical machine learning
    Difference(
        "ai.onnx.ml.TreeEnsemble ai.onnx.ml.TreeEnsembleClassifier "
        "ai.onnx.ml.TreeEnsembleRegressor",
        "NaN takes the false branch unless `nodes_missing_value_tracks_true` is set. At a "
        "`BRANCH_NEQ` node, onnxruntime always takes the true one.",
        compares_nan_for_inequality,
        Case("ai.onnx.ml.TreeEnsembleRegressor", 3, (f32([[np.nan]]),), STUMP),
        [[2]],
    ),
    Difference(
        "ai.onnx.ml.TreeEnsembleRegressor",
        "Base values are added to the final prediction. onnxruntime can drop that of a target for "
        "which no leaf voted.",
        lambda case: "base_values" in case.attributes and has_leaves_without_some_vote(case),
        Case(
            "ai.onnx.ml.TreeEnsembleRegressor",
            3,
            (f32([[1]]),),
            STUMP | {"n_targets": 2, "base_values": [10.0, 20.0], "aggregate_function": "MAX"},
        ),
        [[11, 20]],
    ),
    Difference(
        "ai.onnx.ml.TreeEnsemble",
        "`post_transform` 1 is softmax and 2 is logistic. onnxruntime swaps the two.",
        lambda case: case.attributes["post_transform"] in (1, 2),
        Case("ai.onnx.ml.TreeEnsemble", 5, (f32([[0]]),), LEAF | {"post_transform": 2}),
        [[0.75, 0.5]],
    ),
    Difference(
        "ai.onnx.ml.TreeEnsembleRegressor",
        "`post_transform` applies to any number of targets. With one, onnxruntime skips "
        "`LOGISTIC`.",
        lambda case: (
            case.attributes["n_targets"] == 1
            and case.attributes.get("post_transform") == "LOGISTIC"
        ),
        Case(
            "ai.onnx.ml.TreeEnsembleRegressor",
            3,
            (f32([[1]]),),
            STUMP | {"post_transform": "LOGISTIC"},
        ),
        [[1 / (1 + np.exp(-1))]],
    ),
    Difference(
        "ai.onnx.ml.TreeEnsembleClassifier",
        "The label is that of the top score. With two classes, `LOGISTIC` and no negative leaf, "
        "onnxruntime gives the first label up to a vote of 0.5, where the second scores 0.62.",
        is_one_class_or_logistic,
        Case(
            "ai.onnx.ml.TreeEnsembleClassifier",
            3,
            (f32([[1]]),),
            VOTING_STUMP
            | {
                "class_weights": [0.3, 0.4],
                "classlabels_int64s": [0, 1],
                "post_transform": "LOGISTIC",
            },
            outputs=2,
        ),
        [1],
    ),
    Difference(
        "ai.onnx.ml.TreeEnsembleClassifier",
        "The label is one of the classes. With a single class, onnxruntime can give another.",
        is_one_class_or_logistic,
        Case(
            "ai.onnx.ml.TreeEnsembleClassifier",
            3,
            (f32([[1]]),),
            VOTING_STUMP | {"classlabels_int64s": [7]},
            outputs=2,
        ),
        [7],
    ),
    Difference(
        "ai.onnx.ml.LabelEncoder",
        "A key that is NaN matches NaN. At opset 2, onnxruntime gives the default.",
        lambda case: case.opset == 2 and np.isnan(case.attributes.get("keys_floats", 0)).any(),
        Case(
            "ai.onnx.ml.LabelEncoder",
            2,
            (f32([np.nan]),),
            {"keys_floats": [np.nan], "values_int64s": [7]},
        ),
        [7],
    ),
    Difference(
        "DFT",
        "A one-sided spectrum is cut, or padded with zeros, to the `dft_length // 2 + 1` bins that "
        "its inverse needs. onnxruntime is right only if it has that many already.",
        inverts_a_spectrum_of_another_length,
        Case("DFT", 20, (f32([[[4, 0], [2, 0]]]), i64(4)), {"inverse": 1, "onesided": 1}),
        [[[2], [1], [0], [1]]],
    ),
    # onnxruntime's own ops
    Difference(
        "com.microsoft.MatMulNBits",
        "Zero points may be packed as uint8. With `g_idx`, onnxruntime drops those, and takes the "
        "default zero point in their place.",
        has_groups_and_packed_zero_points,
        Case(
            "com.microsoft.MatMulNBits",
            1,
            (
                f32([[1] * 16]),
                np.full((1, 1, 8), 0x55, np.uint8),
                f32([[1]]),
                np.array([[3]], np.uint8),
                np.zeros(16, np.int32),
            ),
            {"K": 16, "N": 1, "block_size": 16},
        ),
        [[16 * (5 - 3)]],
    ),
    Difference(
        "com.microsoft.MultiHeadAttention",
        "With `unidirectional`, each of several queries sees the keys up to its own position. If "
        "there are more new keys than queries, onnxruntime lets the last query see all.",
        is_causal_with_more_keys,
        Case(
            "com.microsoft.MultiHeadAttention",
            1,
            (f32([[[0], [0]]]), f32([[[0], [0], [0]]]), f32([[[2], [4], [30]]])),
            {"num_heads": 1, "unidirectional": 1},
        ),
        [[[2], [3]]],
    ),
    Difference(
        "com.microsoft.RotaryEmbedding",
        "A cache may be as wide as half a head, though only `rotary_embedding_dim / 2` columns are "
        "used. onnxruntime takes its rows to be that short, and so reads other positions' angles.",
        has_wider_caches,
        Case(
            "com.microsoft.RotaryEmbedding",
            1,
            (f32([[[1, 2, 3, 4]]]), i64([[1]]), f32([[1, 1], [0, 1]]), f32([[0, 0], [1, 0]])),
            {"num_heads": 1, "rotary_embedding_dim": 2},
        ),
        [[[-2, 1, 3, 4]]],
    ),
]
