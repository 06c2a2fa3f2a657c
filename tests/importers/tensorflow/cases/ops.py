"""Graphs without control flow or state. Together they use every such op, with its attributes."""

from functools import partial

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.function import Defun

from tests.importers.tensorflow.cases import (
    CUBE,
    IMAGES,
    M,
    each,
    image,
    linalg,
    nn,
    op,
    raw,
    raws,
    v1,
    w,
)

EXACT = "Abs Ceil Floor Inv IsFinite IsInf IsNan Neg Reciprocal Rint Round Sign Square"
ANGLES = "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Sin Sinh Tan Tanh"
CURVES = "Erf Erfc Exp Expm1 Log Log1p Rsqrt Sigmoid Softplus Softsign Sqrt"
ARITHMETIC = "Add AddV2 Div FloorDiv FloorMod Mod Mul Pow RealDiv SquaredDifference Sub TruncateDiv"
COMPARISONS = "Equal Greater GreaterEqual Less LessEqual Maximum Minimum NotEqual"
GUARDED = "Atan2 DivNoNan MulNoNan Xdivy Xlog1py Xlogy"
COPIES = "DeepCopy GuaranteeConst PreventGradient Snapshot StopGradient"
NCHW = [0, 3, 1, 2]
SMALL = "f:1,h,w,2"
ONES = [1, 1, 1, 1]


def halves(x):
    """With ties, both zeros, both infinities and NaN."""
    return tf.concat([tf.round(4 * x) / 2, [0.0, -0.0, np.inf, -np.inf, np.nan]], 0)


def on_grid(function):
    """`function` of all pairs of some small integers, so that some are equal and some 0."""
    return lambda x: function(tf.round(2 * x)[:, None], tf.constant([-2.0, -1, 0, 1, 3]))


@Defun(tf.float32, tf.float32, func_name="Prelu")
def prelu(x, slope):
    """TensorFlow.js has this op, and stores its definition as a function."""
    return nn.relu(x) - slope * nn.relu(-x)


def fused(x):
    window = {"strides": [1, 2, 1, 1], "padding": "SAME"}
    bias = {"fused_ops": ["BiasAdd", "Relu6"], "num_args": 1}
    norm = {"fused_ops": ["FusedBatchNorm", "Elu"], "num_args": 4, "epsilon": 0.1}
    leaky = {"fused_ops": ["BiasAdd", "LeakyRelu"], "leakyrelu_alpha": 0.3}
    depthwise = x, w(2, 3, 4, 2), [w(8)]
    statistics = [w(3), w(3, seed=1), w(3, seed=2), abs(w(3, seed=3))]
    return [
        op("_FusedConv2D", x, w(2, 3, 4, 3), [w(3)], [], **window, **bias),
        op("_FusedConv2D", x, w(2, 3, 4, 3), statistics, [], **window, **norm),
        op("_FusedMatMul", x[0, 0], w(3, 4), [w(3)], transpose_b=True, **leaky),
        *(
            op(
                "_FusedDepthwiseConv2dNative",
                *depthwise,
                strides=ONES,
                padding="SAME",
                name=name,
                fused_ops=["BiasAdd", "Relu"],
            )
            for name in ("plain", "as_FusedDepthwiseConv2dNative")
        ),
        prelu(x, w(4)),
    ]


def channels_first(x):
    x, strides = tf.transpose(x, NCHW), [1, 1, 2, 1]
    layout = {"data_format": "NCHW"}
    y = nn.conv2d(x, w(3, 2, 4, 3), strides, "SAME", **layout)
    return [
        nn.bias_add(y, w(3), **layout),
        nn.conv2d_transpose(y, w(3, 2, 4, 3), tf.shape(x), strides, "SAME", **layout),
        nn.max_pool2d(x, [1, 1, 3, 2], strides, "VALID", **layout),
        v1.nn.fused_batch_norm(x, w(4), -w(4), w(4), abs(w(4)), is_training=False, **layout)[0],
    ]


def batch_norms(x):
    weights = w(4), w(4, seed=1), w(4, seed=2), abs(w(4, seed=3))
    return [
        *(y[0] for y in raws("FusedBatchNorm FusedBatchNormV2", is_training=False)(x, *weights)),
        op("FusedBatchNormV3", x, *weights, epsilon=0.3, is_training=False)[0],
        op("FusedBatchNormV3", x, *weights, exponential_avg_factor=0.2)[:3],
        op("FusedBatchNormV3", x, *weights[:2], [], [])[:3],
    ]


def short_lstm(x):
    """With a large cell, which must not be clipped. Past the end, only cs and h are defined."""
    state = tf.fill([tf.shape(x)[1], 2], 9.0)
    weights = w(5, 8) / 9, w(2), w(2), w(2), w(8) + 3
    results = op("BlockLSTMV2", np.int64(3), x, state, state, *weights)
    return results[1], results[6]


def lstm_cell(x, **settings):
    state = x[:, :2], tf.tanh(x[:, 1:])
    return op("LSTMBlockCell", x, *state, 2 * w(5, 8), w(2), 2 * w(2), -w(2), w(8), **settings)


def scatters(x, at, updates, **settings):
    kinds = "TensorScatterAdd TensorScatterSub TensorScatterMax TensorScatterMin"
    return [
        op("ScatterNd", at, updates, tf.shape(x), **settings),
        raws(f"{kinds} ScatterNdNonAliasingAdd", **settings)(x, at, updates),
    ]


def bad_indices(x, at):
    ignore = {"bad_indices_policy": "IGNORE"}
    pairs = tf.stack([4 * at - 1, 7 - 3 * at], 1)
    return [
        op("GatherNd", x, pairs, **ignore),
        op("GatherNd", x, [[[-1], [1]], [[99], [0]]], **ignore),
        scatters(x, pairs, tf.cast(at, tf.float32) - 0.5, **ignore),
        op("TensorScatterUpdate", x, [[-1], [2], [99], [0]], -x[:4], **ignore),
    ]


def quantized_corners(x):
    """Tiny ranges, an axis in the middle, values just below a tie, and ties behind a product."""
    fake = tf.quantization.fake_quant_with_min_max_args
    exact = tf.round(2 * x[0]) @ np.eye(4, dtype=np.float32)
    lows, highs = [-0.11, -0.23, -0.3], [0.5, 0.21, 0.7]
    return [
        qdq(x / 500, -0.001, 0.004, range_given=True),
        qdq(x / 500, -0.004, 0.001, range_given=True),
        op("QuantizeAndDequantizeV3", x, lows, highs, 4, axis=1),
        qdq(x[0, :, 0], lows, highs, axis=0),
        qdq(exact + 0.47, -8.0, 7.0, range_given=True, num_bits=4, round_mode="HALF_UP"),
        fake(x, -2.47, 4.53, num_bits=3),
        fake(exact, -8, 6, num_bits=3),
        tf.quantization.fake_quant_with_min_max_vars_per_channel(
            x[0] @ w(4, 3), lows, highs, num_bits=3, narrow_range=True
        ),
    ]


def quantized_dense(x):
    """A runtime that rounded the biases to fuse these layers would be a step off."""
    fake = tf.quantization.fake_quant_with_min_max_args
    for seed in range(2):
        kernel = fake(w(4, 4, seed=seed), -9, 9, narrow_range=True)
        x = fake(nn.relu(nn.bias_add(fake(x, -9, 9.1) @ kernel, w(4, seed=seed))), 0, 2.9)
    return x


def segments(kind, x, ids):
    """With segments that are empty and, where they are unsorted, rows that are left out."""
    unsorted = [] if kind == "Mean" else [op(f"UnsortedSegment{kind}", x, ids - 1, 4)]
    return [op(f"Segment{kind}", x, 2 * tf.sort(ids)), *unsorted]


def tables(words, numbers):
    old = op("HashTable", key_dtype=tf.string, value_dtype=tf.int64)
    fill = op("InitializeTable", old, ["blue", "red"], np.int64([5, 3]))
    v1.add_to_collection(v1.GraphKeys.TABLE_INITIALIZERS, fill)
    contents = tf.lookup.KeyValueTensorInitializer(np.int64([3, 1, 2]), ["c", "a", "b"])
    new = tf.lookup.StaticHashTable(contents, "?")
    found = op("LookupTableFind", old, words, np.int64(-1))
    return [found, op("LookupTableSize", old), new.lookup(numbers), new.size()]


def qdq(x, low=-1.3, high=0.8, version="V4", **settings):
    return op(f"QuantizeAndDequantize{version}", x, low, high, **settings)


def ties(x):
    """Quarters, many of which lie between two steps."""
    return tf.round(8 * x) / 4


def quantized_layer(x):
    fake = tf.quantization.fake_quant_with_min_max_vars
    per_channel = tf.quantization.fake_quant_with_min_max_vars_per_channel
    kernel = per_channel(w(2, 2, 4, 3), [-2.0, -1, -3], [2.5, 1, 0.5], narrow_range=True)
    y = nn.bias_add(nn.conv2d(fake(x, -2.0, 3.0), kernel, 2, "VALID"), w(3))
    return [
        fake(nn.relu6(y), 0.0, 5.9),
        fake(y, -3.1, 4.2, num_bits=5, narrow_range=True),
        per_channel(y, [-2.1, -1.3, -3.3], [2.5, 1.1, 0.7], num_bits=6),
        qdq(y, -4.1, 3.3, range_given=True, narrow_range=True),
    ]


def resizes(kind):
    settings = ({}, {"align_corners": True}, {"half_pixel_centers": True})
    targets = ([5, 16], [1, 3], [14, 5])
    return lambda x: [kind(images=x, size=size, **s) for s in settings for size in targets]


def pools(pool, windows=((2, 2), (3, 1), (3, 2), (2, 3), (1, 2))):
    return lambda x: [pool(x, *window, pad) for window in windows for pad in ("SAME", "VALID")]


def block_lstm(kind, x):
    state = tf.ones([tf.shape(x)[1], 2])
    weights = {"w": w(5, 8), "wci": w(2), "wcf": 2 * w(2), "wco": -w(2), "b": w(8)}
    steps = tf.shape(x, tf.int64)[0]
    return kind(seq_len_max=steps, x=x, cs_prev=state, h_prev=state, use_peephole=True, **weights)


OPS = {
    "exact functions": ("f:w", lambda x: raws(EXACT)(halves(x))),
    "angles": (M, raws(ANGLES)),
    "curves": (M, raws(CURVES)),
    "arithmetic": ("f:w", on_grid(raws(ARITHMETIC))),
    "comparisons": ("f:w", on_grid(raws(COMPARISONS))),
    "zeros that win": ("f:w", on_grid(raws(GUARDED))),
    "infinite angles": ("f:w", lambda x: tf.atan2(halves(x)[:, None], halves(x))),
    "nearly equal": ("f:w", lambda x: [op("ApproximateEqual", x, x[::-1], tolerance=0.8)]),
    "sums": (
        M,
        lambda x: [tf.add_n([x, x * x, -3 * x]), op("AccumulateNV2", [x, x * x], shape=None)],
    ),
    "activations": (M, lambda x: raws("Elu LeakyRelu LogSoftmax Relu Relu6 Selu Softmax")(4 * x)),
    "leaky": ("f:w", lambda x: [nn.leaky_relu(x, 0.3), op("BiasAddV1", tf.stack([x, -x]), x)]),
    "copies": (
        "f:w",
        lambda x: [
            raws(COPIES)(x),
            tf.identity_n([x, -x]),
            op("CheckNumerics", x, message=""),
            op("Print", x, [-x], first_n=0),
            tf.ensure_shape(x, [None]),
            x * v1.placeholder_with_default(3.0, []),
            op("HostConst", value=tf.make_tensor_proto(w(2)), dtype=tf.float32),
        ],
    ),
    "casts": (
        "f:w",
        lambda x: [
            *(tf.cast(9 * x, dtype) for dtype in (tf.int32, tf.bool, tf.float16, tf.float64)),
            tf.bitcast(w(2, 2), tf.float64),
            tf.bitcast(w(2), tf.uint8),
        ],
    ),
    "numbers in strings": (
        "i:w",
        lambda at: [
            tf.strings.to_number(tf.gather(["1.5", "-2e3", " 7 ", "inf"], at)),
            tf.strings.to_number(tf.gather(["9007199254740993", "-2", "+7", "0"], at), tf.int64),
        ],
    ),
    "integer division": (
        "i:h,w i:w",
        lambda x, y: (
            raws("Div Mod TruncateDiv TruncateMod")(x - 2, 2 * y - 3)
            + each(tf.math, "floordiv floormod")(3 * x - 5, 2 * y - 3)
            + [tf.cast(x - 127, tf.int8) // 50]
        ),
    ),
    "bits": (
        "i:h,w i:w",
        lambda x, y: each(tf.bitwise, "bitwise_and bitwise_or bitwise_xor left_shift right_shift")(
            99 * x - 150, 12 * y
        ),
    ),
    "shifts of 0": ("i:w", lambda x: raws("LeftShift RightShift")(x - 1, 1)),
    "axes that are easily mixed up": (
        "f:n,h,w",
        lambda x: [
            op("NthElement", x, 1),
            op("Squeeze", x[:1, :, :1], squeeze_dims=[2]),
            op("Transpose", x, [-1, 0, -2]),
            tf.tile(x[0, :2, :2], [2, 3]),
            linalg.diag(x[0, 0], k=-1),
            op("SoftmaxCrossEntropyWithLogits", x[0, :1], nn.softmax(x[1])),
            op("InTopKV2", x[0], tf.zeros_like(x[0, :, 0], tf.int32), 5),
        ],
    ),
    "empty strings": (
        "s:t",
        lambda x: [
            op("ZerosLike", x),
            op("GatherNd", x, [[1], [5], [6]], bad_indices_policy="IGNORE"),
        ],
    ),
    "other dtypes": (
        "d:w i:w",
        lambda x, ids: [
            tf.unique(x / 9),
            op("Bucketize", ids, boundaries=[0.5, 2.0]),
            op("Bucketize", x * 1e-12 + 1, boundaries=[1.0]),
        ],
    ),
    "rarer convolutions": (
        "f:2,n,5,6,4",
        lambda x: [
            op("Conv", x, w(2, 3, 4, 2), strides=ONES, padding="VALID", batch_dims=2),
            op(
                "Conv2DBackpropInput",
                [9, 12],
                w(2, 3, 3, 4),
                x[0],
                strides=[1, 2, 2, 1],
                padding="SAME",
            ),
            nn.bias_add(x[0, 0], w(6), "NCHW"),
            *(
                op("_FusedMatMul", x[0, 0, 0], w(4, 3), [w(3)], fused_ops=["BiasAdd", last])
                for last in ("Tanh", "Sigmoid")
            ),
        ],
    ),
    "invert": ("i:w", lambda x: tf.bitwise.invert(9 * x - 5)),
    "bitcast": (M, lambda x: tf.bitcast(x, tf.int32)),
    "logic": ("b:h,w b:w", each(tf.math, "logical_and logical_or logical_xor")),
    "select": (
        "b:h f:h,w",
        lambda c, x: [tf.compat.v1.where(c, x, -x), tf.where(x > 0, c[:, None], x > 1)],
    ),
    "where": (CUBE, lambda x: [tf.where(x > 0), tf.boolean_mask(x, x[0, :, 0] > 0, axis=1)]),
    "clip": (M, lambda x: raw.ClipByValue(t=x, clip_value_min=-0.5, clip_value_max=0.25)),
    "fake quant": (
        M,
        lambda x: [
            tf.quantization.fake_quant_with_min_max_args(4 * x),
            tf.quantization.fake_quant_with_min_max_args(x, -0.7, 1.2, 4, narrow_range=True),
            tf.quantization.fake_quant_with_min_max_args(x, -0.7, 1.2, 12),
            tf.quantization.fake_quant_with_min_max_args(ties(x), -2, 1.5, 3),
            tf.quantization.fake_quant_with_min_max_args(tf.round(3 * x), 0, 6),
            tf.quantization.fake_quant_with_min_max_vars(x, 0.2, 1.1),
            tf.quantization.fake_quant_with_min_max_vars(x, -1.2, -0.1),
            tf.quantization.fake_quant_with_min_max_vars(x, 0.0, 0.0),
            tf.quantization.fake_quant_with_min_max_vars(x, -abs(x[0, 0]), abs(x[0, 1])),
            tf.quantization.fake_quant_with_min_max_vars_per_channel(
                x[:, :3], [-1.0, 0, -0.3], [0.5, 0, 2]
            ),
        ],
    ),
    "quantize and dequantize": (
        M,
        lambda x: [
            qdq(x, range_given=True),
            qdq(x, -0.4, 1.1, "V2", range_given=True, num_bits=4, narrow_range=True),
            qdq(x, 0.0, 1.1, range_given=True, signed_input=False),
            *(
                qdq(ties(x), -2.0, 1.5, range_given=True, num_bits=3, round_mode=mode)
                for mode in ("HALF_UP", "HALF_TO_EVEN")
            ),
            op("QuantizeAndDequantizeV3", x[:3], [-1.0, -0.5, -2], [0.4, 0.9, 1], 8, axis=0),
            qdq(x, range_given=True, num_bits=20),
            qdq(x),
            qdq(x, signed_input=False, num_bits=5),
            qdq(x[:, :3], [0.0] * 3, [0.0] * 3, axis=1, num_bits=4),
            x[:, :4] @ qdq(w(4, 3), [0.0] * 3, [0.0] * 3, axis=1, num_bits=6),
            op("QuantizeAndDequantizeV3", x, -0.9, 0.7, 5),
            op(
                "QuantizeAndDequantizeV3",
                x[:3],
                [0.0] * 3,
                [0.0] * 3,
                4,
                range_given=False,
                axis=0,
                narrow_range=True,
            ),
            op("QuantizeAndDequantizeV3", x, 0.0, 0.7, 5, signed_input=False),
        ],
    ),
    "quantized products": (
        "f:h,4",
        lambda x: [
            tf.matmul(left, right, transpose_b=flip)
            for left in (x, qdq(x, range_given=True), qdq(x, range_given=True, num_bits=12))
            for right in (qdq(w(4, 4)), tf.quantization.fake_quant_with_min_max_args(w(4, 4)))
            for flip in (False, True)
        ],
    ),
    "quantized corners": ("f:4,3,4", quantized_corners),
    "quantized dense": ("f:40,4", quantized_dense),
    "quantized layer": (IMAGES, quantized_layer),
    "sizes": (CUBE, lambda x: [tf.shape(x), tf.size(x), tf.rank(x), *tf.shape_n([x, x[0]])]),
    "fill": (M, lambda x: [tf.fill(tf.shape(x), x[0, 0]), tf.ones_like(x), tf.zeros_like(x > 0)]),
    "range": (
        M,
        lambda x: [tf.range(tf.shape(x)[0], 0, -2), tf.linspace(x[0, 0], 2, tf.shape(x)[1])],
    ),
    "older linspace": ("f:2", lambda x: [op("LinSpace", x[0], x[1], count) for count in (1, 4)]),
    "slices": (
        CUBE,
        lambda x: [
            *(
                x[1],
                x[:, -1],
                x[..., ::-2],
                x[None, ..., 1, None],
                x[0, None, -3:, 2],
                x[:, 5:1:-1],
            ),
            *(
                x[..., 1, 2],
                x[:, : tf.shape(x)[0]],
                x[:, tf.shape(x)[0] - 3],
                x[:, 99:],
                x[::-1, 0],
            ),
            tf.slice(x, [0, tf.shape(x)[0], 1], [-1, 2, -1]),
        ],
    ),
    "slices that go back": (
        M,
        lambda x: [
            *(x[:, start::-1] for start in (-11, -10, -8, -7, 0, 99)),
            *(x[-8:stop:-2] for stop in (-99, -9, 0)),
            x[:, -9 + tf.shape(x)[0] // 8 :: -1],
            x[:, tf.shape(x)[0] - 7 : -99 : -1],
        ],
    ),
    "slice update": (
        CUBE,
        lambda x: op(
            "TensorStridedSliceUpdate",
            x,
            [1, 5, 0],
            [2, 0, 0],
            [1, -2, 1],
            x[0, :3] * 2,
            shrink_axis_mask=1,
            begin_mask=4,
            end_mask=4,
        ),
    ),
    "reshape": (
        CUBE,
        lambda x: [
            tf.reshape(x, [tf.shape(x)[1], -1]),
            tf.reshape(x[:0], [3, 0]),
            tf.squeeze(tf.expand_dims(x, -2), -2),
            tf.transpose(x, [2, 0, 1]),
            tf.transpose(x),
        ],
    ),
    "join": (M, lambda x: [tf.stack([x, -x], -1), tf.concat([x, x[:1]], 0), tf.tile(x, [2, 1])]),
    "older joins": (
        "f:2,3",
        lambda x: [
            op("Concat", 1, [x, -x]),
            tf.parallel_stack([x, -x]),
            op("Gather", x, [1, 1, 0]),
        ],
    ),
    "broadcast shapes": (
        M,
        lambda x: [
            tf.broadcast_dynamic_shape(tf.shape(x[:, :1]), [3, 1, 2]),
            tf.broadcast_dynamic_shape(tf.shape(x), [1]),
        ],
    ),
    "split": (
        "f:h,6",
        lambda x: [tf.split(x, 3, 1), tf.split(x, [2, -1, 1]), tf.unstack(x, axis=-1)],
    ),
    "broadcast": (M, lambda x: tf.broadcast_to(x[0], tf.concat([[2], tf.shape(x)], 0))),
    "pad": (
        M,
        lambda x: [
            tf.pad(x, [[1, tf.shape(x)[0] // 2], [0, 3]], mode, 1.5 * (mode == "CONSTANT"))
            for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")
        ],
    ),
    "reverse, roll": (CUBE, lambda x: [tf.reverse(x, [0, -1]), tf.roll(x, [3, -11], [1, 2])]),
    "reverse sequence": ("f:h,n,w i:w", lambda x, n: tf.reverse_sequence(x, n, 0, 2)),
    "depth": (IMAGES, lambda x: nn.space_to_depth(nn.depth_to_space(x, 2)[:, ::-1], 2)),
    "space to batch": (
        IMAGES,
        lambda x: [
            y := tf.space_to_batch(
                x, [2, 3], tf.required_space_to_batch_paddings(tf.shape(x)[1:3], [2, 3])[0]
            ),
            tf.batch_to_space(y, [3, 2], [[1, 0], [0, 1]]),
        ],
    ),
    "gather": (
        "f:n,h,w,4 i:n,t",
        lambda x, at: [
            tf.gather(x, at, axis=-2),
            *(tf.gather(x, at, axis=axis, batch_dims=1) for axis in (1, 2, 3)),
            tf.gather_nd(x[0], at[:, :2]),
            tf.gather_nd(x, at[:, :2], batch_dims=1),
        ],
    ),
    "one hot": ("i:n,t", lambda at: [tf.one_hot(at - 1, 2, axis=axis) for axis in (-1, 0, 1, 2)]),
    "scatter": (
        "f:h,w i:t,1 f:t,w",
        lambda x, at, y: [scatters(x, at, y), tf.tensor_scatter_nd_update(x, [[2], [0]], y[:2])],
    ),
    "bad indices": ("f:h,w i:t", bad_indices),
    "sparse add": (
        M,
        lambda x: [
            tf.sparse.add(tf.sparse.from_dense(nn.relu(x)), x * x),
            op("SparseToDense", [1, 4], [6], x[0, 0], 2.0),
        ],
    ),
    "sparse to dense": (
        M,
        lambda x: tf.sparse.to_dense(tf.sparse.from_dense(nn.relu(x)), default_value=2.0),
    ),
    **{
        f"segment {kind}": ("f:t,3 i:t", partial(segments, kind))
        for kind in ("Sum", "Prod", "Max", "Min", "Mean")
    },
    "counts": (
        "i:w f:w",
        lambda ids, x: [
            op("Bincount", ids, 3, x),
            op("Bincount", ids, 5, tf.zeros([0], tf.int32)),
            op("DenseBincount", tf.stack([ids, ids // 2]), 3, tf.stack([x, -x])),
            tf.math.bincount(ids),
            tf.math.bincount(ids, x, maxlength=2),
            tf.math.bincount(tf.stack([ids, ids // 2]), axis=-1, binary_output=True),
        ],
    ),
    "sets": (
        "i:n,h,3 i:n,h,2",
        lambda x, y: [
            op("DenseToDenseSetOperation", x, y, set_operation=kind)
            for kind in ("a-b", "b-a", "intersection", "union")
        ],
    ),
    "weighted loss": (CUBE, lambda x: v1.losses.mean_squared_error(x, x * x, x[:, :1])),
    "unique": (
        "i:w f:w",
        lambda ids, x: [tf.unique_with_counts(ids), tf.unique(tf.round(x), tf.int64)],
    ),
    "histogram": ("f:w", lambda x: tf.histogram_fixed_width(x, [-1.0, 0.7], 5)),
    "permutation": ("f:w", lambda x: tf.math.invert_permutation(tf.argsort(x))),
    "searches": (
        "f:h,w i:t",
        lambda x, ids: [
            raw.Bucketize(input=tf.round(x), boundaries=[-1.0, 0.0, 0.5]),
            *(tf.searchsorted(tf.sort(x), x[:, :3], side) for side in ("left", "right")),
            raw.ListDiff(x=tf.range(6), y=ids),
        ],
    ),
    "dequantize": (
        "f:",
        lambda x: [
            raw.Dequantize(
                input=tf.constant(np.uint8([0, 7, 255]), tf.quint8),
                min_range=-abs(x),
                max_range=2.5,
                mode=mode,
            )
            for mode in ("MIN_FIRST", "MIN_COMBINED")
        ],
    ),
    "dequantize near a tie": (
        "f:",
        lambda x: [
            x
            + op("Dequantize", tf.constant(np.uint8([3, 200]), tf.quint8), *ends, mode="MIN_FIRST")
            for ends in ((-2.47, 252.53), (1.5, 1.5))
        ],
    ),
    "morphology": (
        IMAGES,
        lambda x: nn.erosion2d(x, w(2, 3, 4), [1, 2, 1, 1], "SAME", "NHWC", [1, 1, 2, 1]),
    ),
    "partition": (
        "f:t,w i:t",
        lambda x, ids: [
            parts := tf.dynamic_partition(x, ids, 4),
            tf.dynamic_stitch(tf.dynamic_partition(tf.range(tf.size(ids)), ids, 4), parts),
            op("ParallelDynamicStitch", [[2, 0], [1]], [x[:2], x[3:4]]),
            tf.dynamic_stitch([[1, 0, 1], [0]], [x[:3], x[3:4]]),
        ],
    ),
    "reductions": (
        CUBE,
        lambda x: [
            getattr(tf.math, f"reduce_{kind}")(x, axes, keepdims=axes == 1)
            for kind in ("sum", "mean", "max", "min", "prod", "logsumexp", "euclidean_norm", "std")
            for axes in (None, 1, [0, -1], [])
        ],
    ),
    "integer reductions": (
        "i:h,w",
        lambda x: [tf.reduce_mean(x - 2, 1), tf.reduce_all(x > 0, 0), tf.reduce_any(x[:0] > 0, 0)],
    ),
    "running": (
        M,
        lambda x: [tf.cumsum(x, 1, True, True), tf.math.cumprod(x, 0, True), tf.argmin(x, -1)],
    ),
    "top": (
        "f:h,w i:h",
        lambda x, at: [nn.top_k(x, 3), nn.in_top_k(at, x, 4), tf.sort(x, 0), tf.argmax(x > 0, 0)],
    ),
    "ranks": (
        "f:h,w i:h",
        lambda x, at: [
            *(op("NthElement", x, 2, reverse=reverse) for reverse in (False, True)),
            op("InTopKV2", tf.round(x), 4 * at - 1, 3),
            op("InTopKV2", x / tf.cast(x > -1.5, x.dtype), at, 5),
            op("ArgMax", x, 1, output_type=tf.int32),
        ],
    ),
    "losses": (
        "f:h,w i:h",
        lambda x, at: [
            nn.l2_loss(x),
            op("SoftmaxCrossEntropyWithLogits", x, nn.softmax(-x)),
            op("SparseSoftmaxCrossEntropyWithLogits", x, at),
        ],
    ),
    "products": (
        CUBE,
        lambda x: [
            tf.matmul(x[0], x[1], transpose_a=True),
            tf.matmul(x, x[:1], adjoint_b=True),
            tf.matmul(x[0], x[1], transpose_b=True),
            raws("BatchMatMul BatchMatMulV2", adj_x=True)(x, x * x),
            op("BatchMatMulV3", *[tf.cast(9 * x, tf.int8)] * 2, Tout=tf.int32, adj_y=True),
            tf.einsum("BTN,BSN->BST", x, x),
            tf.einsum("...ij,...kj->...ik", x, x),
            tf.tensordot(x, x, [[0, 2], [0, 2]]),
            linalg.det(x[:, :3, :3]),
            linalg.cross(x[..., :3], x[..., 3:6]),
        ],
    ),
    "bands": (
        CUBE,
        lambda x: [
            linalg.band_part(x, *limits)
            for n in [tf.shape(x)[0]]
            for limits in ((2, -1), (1, 3), (-1, n), (n, -1), (n - 2, 0), (0, n))
        ],
    ),
    "older diagonals": (
        "f:2,3,4",
        lambda x: [
            raws("MatrixDiag MatrixDiagPart")(x),
            op("MatrixSetDiag", x, -x[..., 0]),
            op("MatrixDiagV2", x, 1, -1, -1, 0.0),
            op("MatrixDiagPartV2", x, 1, 0.0),
            op("MatrixSetDiagV2", x, -x[..., 0], 1),
        ],
    ),
    "diagonals": (
        CUBE,
        lambda x: [
            *(linalg.diag_part(x, k=k) for k in (0, 2, -3)),
            *(linalg.set_diag(x, -linalg.diag_part(x, k=k), k=k) for k in (0, 2, -3)),
            *(linalg.diag(x, k=k) for k in (0, 2, -3)),
            linalg.diag(
                three := tf.ensure_shape(x[..., :3], [None, None, 3]),
                k=1,
                num_rows=3,
                num_cols=6,
                padding_value=7,
            ),
            linalg.diag(three, k=-1, num_cols=5),
            linalg.diag(three, k=-1, num_rows=6),
            linalg.trace(x),
        ],
    ),
    "conv": (
        IMAGES,
        lambda x: [
            *(nn.conv2d(x, w(k, 2, 4, 3), s, "SAME") for k in (1, 3, 4) for s in (1, 2, 3)),
            nn.conv2d(x, w(3, 3, 2, 4), 2, [[0, 0], [1, 2], [0, 1], [0, 0]]),
            nn.conv2d(x, w(3, 2, 4, 3), 1, "SAME", dilations=2),
            nn.conv2d(tf.stack([x, -x]), w(2, 2, 4, 3), 1, "VALID"),
            nn.conv1d(x[0], w(3, 4, 2), 2, "SAME"),
            nn.conv3d(x[None], w(2, 2, 2, 4, 3), [1, 1, 2, 2, 1], "SAME"),
            nn.depthwise_conv2d(x, w(3, 3, 4, 2), [1, 2, 2, 1], "SAME"),
            nn.atrous_conv2d(x, w(3, 3, 4, 2), 2, "SAME"),
            nn.atrous_conv2d(x, w(2, 2, 4, 2), 3, "VALID"),
            nn.convolution(x[0], w(3, 4, 2), padding="SAME", dilations=2),
        ],
    ),
    "any conv": (
        IMAGES,
        lambda x: op("Conv", x, w(2, 3, 4, 2), strides=[1, 2, 1, 1], padding="SAME"),
    ),
    "fused": (IMAGES, fused),
    "channels first": (IMAGES, channels_first),
    "volumes": (
        "f:1,t,h,4,2",
        lambda x: [
            *(pool(x, [2, 3, 2], [1, 2, 2], "SAME") for pool in (nn.max_pool3d, nn.avg_pool3d)),
            nn.conv3d_transpose(x[:, ::2], w(3, 2, 2, 2, 2), tf.shape(x), [1, 2, 1, 1, 1], "SAME"),
        ],
    ),
    "conv transpose": (
        IMAGES,
        lambda x: [
            nn.conv2d_transpose(
                nn.conv2d(x, w(k, k, 4, 3), s, pad), w(k, k, 4, 3), tf.shape(x), s, pad
            )
            for k, s in ((3, 1), (3, 2), (2, 3), (4, 2))
            for pad in ("SAME", "VALID")
        ],
    ),
    "depthwise transpose": (
        IMAGES,
        lambda x: nn.depthwise_conv2d_backprop_input(
            tf.shape(x), w(3, 3, 4, 2), tf.tile(x, [1, 1, 1, 2]), [1, 1, 1, 1], "SAME"
        ),
    ),
    "max pool": (IMAGES, pools(nn.max_pool2d)),
    "average pool": (IMAGES, pools(nn.avg_pool2d)),
    "pool with argmax": ("f:n,h,w,2", pools(nn.max_pool_with_argmax, [(3, 2), (2, 3)])),
    "other pools": (
        IMAGES,
        lambda x: [
            op("MaxPoolV2", x, [1, 2, 3, 1], [1, 3, 2, 1], padding="SAME"),
            nn.max_pool_with_argmax(tf.round(x), 3, 2, "SAME", include_batch_in_index=True),
            nn.avg_pool2d(tf.ensure_shape(x[:, :4, :5], [None, 4, 5, 4]), [4, 5], 1, "VALID"),
        ],
    ),
    "patches": (
        IMAGES,
        lambda x: image.extract_patches(x, [1, 2, 3, 1], [1, 2, 1, 1], [1, 2, 1, 1], "SAME"),
    ),
    "batch norm": (IMAGES, batch_norms),
    "lrn": (IMAGES, lambda x: [nn.lrn(x, 1, 2.0, 0.5, 0.75), nn.lrn(x)]),
    "nearest": (SMALL, resizes(raw.ResizeNearestNeighbor)),
    "bilinear": (SMALL, resizes(raw.ResizeBilinear)),
    "bicubic": (SMALL, resizes(raw.ResizeBicubic)),
    "area": (SMALL, lambda x: [image.resize(x, size, "area") for size in ([3, 4], [11, 13])]),
    "antialiased": (
        SMALL,
        lambda x: [
            image.resize(x, size, method, antialias=antialias)
            for method in (
                "bilinear",
                "bicubic",
                "lanczos3",
                "lanczos5",
                "gaussian",
                "mitchellcubic",
            )
            for size, antialias in (([3, 13], True), ([11, 4], False))
        ],
    ),
    "scale and translate": (
        SMALL,
        lambda x: [
            raw.ScaleAndTranslate(
                images=x, size=[9, 8], scale=[1.3, 0.6], translation=[2.1, -0.7], kernel_type=kernel
            )
            for kernel in ("box", "lanczos1", "lanczos3")
        ],
    ),
    "resize by a factor": (SMALL, lambda x: image.resize(x, 2 * tf.shape(x)[1:3])),
    "contrast": (IMAGES, lambda x: image.adjust_contrast(x, 1.5)),
    "crop and resize": (
        "f:n,h,w,4 f:t,4 i:t",
        lambda x, corners, at: [
            image.crop_and_resize(x, abs(corners) * 0.7, at % 2, size, method, 3.0)
            for size in ([3, 4], [1, 2])
            for method in ("bilinear", "nearest")
        ],
    ),
    "crop to the edges": (
        SMALL,
        lambda x: [
            image.crop_and_resize(x, [[0, 0, 1, 1], [-3, 0.5, 9, 1]], [0, 0], [3, 5]),
            image.adjust_contrast(x[0], 0.5),
        ],
    ),
    "block lstm that stops early": ("f:t,n,3", short_lstm),
    "block lstm": (
        "f:t,n,3",
        lambda x: [block_lstm(kind, x) for kind in (raw.BlockLSTM, raw.BlockLSTMV2)],
    ),
    "tables": ("s:n,t l:t", tables),
    "cells": (
        "f:h,3",
        lambda x: [
            lstm_cell(4 * x),
            lstm_cell(x, forget_bias=0.3, cell_clip=0.5, use_peephole=True),
            op("GRUBlockCell", x, x[:, :2], w(5, 4), w(5, 2), w(4), w(2)),
        ],
    ),
    "stateless random": (
        "i:2 f:h,3",
        lambda seed, x: [
            raws("StatelessRandomUniform StatelessRandomNormal")(tf.shape(x), seed - 1),
            op("StatelessRandomUniformInt", [5], seed, -3, 1000),
            nn.experimental.stateless_dropout(x, 0.4, seed),
        ],
    ),
    "stateless random with a counter": (
        "l:2",
        lambda seed: [
            tf.random.stateless_normal([7], seed, dtype=tf.float64),
            tf.random.stateless_uniform([3], seed, dtype=tf.float16),
            op("StatelessRandomGetAlg"),
            tf.random.stateless_uniform([3], seed, -5, 1 << 40, tf.int64),
            op("StatelessRandomUniformV2", [9], np.uint64([3 << 40]), np.uint64([2**64 - 1, 5]), 1),
        ],
    ),
}
# These become other nodes where their sizes are fixed, so they are also stored that way.
DEPEND_ON_SIZES = (
    *("sizes", "slices", "slices that go back", "reshape", "space to batch", "conv"),
    *("conv transpose", "max pool", "average pool", "nearest", "bilinear", "resize by a factor"),
)
