"""TensorFlow functions for against_tensorflow.py, each with its inputs' dtypes and shapes."""

import numpy as np
import tensorflow as tf

raw, nn, image, linalg = tf.raw_ops, tf.nn, tf.image, tf.linalg
M, CUBE, IMAGES = "f:h,w", "f:n,h,w", "f:n,h,w,4"
UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp expm1 floor is_finite
    is_inf is_nan log log1p negative reciprocal rint round rsqrt sigmoid sign sin sinh softplus
    sqrt square tan tanh"""
BINARY = """add atan2 divide divide_no_nan equal floordiv floormod greater greater_equal less
    less_equal maximum minimum multiply multiply_no_nan not_equal pow squared_difference subtract
    xdivy xlog1py xlogy"""


def w(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def each(module, names):
    return lambda *xs: [getattr(module, name)(*xs) for name in names.split()]


def resizes(op):
    settings = ({}, {"align_corners": True}, {"half_pixel_centers": True})
    targets = ([5, 16], [1, 3], [24, 20])
    return lambda x: [op(images=x, size=size, **s) for s in settings for size in targets]


def pools(op):
    windows = ((2, 2), (3, 1), (3, 2), (2, 3), (1, 2))
    return lambda x: [op(x, *window, pad) for window in windows for pad in ("SAME", "VALID")]


def boxes(x):
    return tf.concat([x[:, :2], x[:, :2] + 2 * abs(x[:, 2:])], 1)


def block_lstm(op, x):
    state = tf.ones([tf.shape(x)[1], 2])
    weights = {"w": w(5, 8), "wci": w(2), "wcf": 2 * w(2), "wco": -w(2), "b": w(8)}
    steps = tf.shape(x, tf.int64)[0]
    return op(seq_len_max=steps, x=x, cs_prev=state, h_prev=state, use_peephole=True, **weights)


OPS = {
    "unary": (M, each(tf.math, UNARY)),
    "binary": ("f:h,w f:w", lambda x, y: each(tf.math, BINARY)(tf.round(2 * x), tf.round(2 * y))),
    "activations": (CUBE, each(nn, "elu gelu leaky_relu log_softmax relu relu6 selu softmax silu")),
    "integer division": (
        "i:h,w i:w",
        lambda x, y: (
            each(tf, "truncatediv truncatemod")(x - 2, 2 * y - 3)
            + each(tf.math, "floordiv floormod")(3 * x - 5, 2 * y - 3)
        ),
    ),
    "bits": (
        "i:h,w i:w",
        lambda x, y: each(tf.bitwise, "bitwise_and bitwise_or bitwise_xor left_shift right_shift")(
            99 * x - 150, 12 * y
        ),
    ),
    "bitcast": (M, lambda x: tf.bitcast(x, tf.int32)),
    "logic": ("b:h,w b:w", each(tf.math, "logical_and logical_or logical_xor")),
    "select": (
        "b:h f:h,w",
        lambda c, x: [tf.compat.v1.where(c, x, -x), tf.where(x > 0, c[:, None], x > 1)],
    ),
    "where": (CUBE, lambda x: [tf.where(x > 0), tf.boolean_mask(x, x[0, :, 0] > 0, axis=1)]),
    "clip": (M, lambda x: raw.ClipByValue(t=x, clip_value_min=-0.5, clip_value_max=0.25)),
    "fake quant": (M, lambda x: tf.quantization.fake_quant_with_min_max_args(x, -0.7, 1.2, 4)),
    "sizes": (CUBE, lambda x: [tf.shape(x), tf.size(x), tf.rank(x), *tf.shape_n([x, x[0]])]),
    "fill": (M, lambda x: [tf.fill(tf.shape(x), x[0, 0]), tf.ones_like(x), tf.zeros_like(x > 0)]),
    "range": (
        M,
        lambda x: [tf.range(tf.shape(x)[0], 0, -2), tf.linspace(x[0, 0], 2, tf.shape(x)[1])],
    ),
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
        lambda x, at, y: [
            tf.scatter_nd(at, y, tf.shape(x)),
            tf.tensor_scatter_nd_update(x, [[2], [0]], y[:2]),
            *(
                getattr(tf, f"tensor_scatter_nd_{k}")(x, at, y)
                for k in ("add", "sub", "max", "min")
            ),
        ],
    ),
    "sparse to dense": (
        M,
        lambda x: tf.sparse.to_dense(tf.sparse.from_dense(nn.relu(x)), default_value=2.0),
    ),
    "segments": (
        "f:t,w i:t",
        lambda x, ids: [
            *(getattr(tf.math, f"segment_{k}")(x, tf.sort(ids)) for k in ("sum", "max", "mean")),
            *(
                getattr(tf.math, f"unsorted_segment_{k}")(x, ids - 1, 4)
                for k in ("sum", "prod", "max", "min")
            ),
        ],
    ),
    "counts": (
        "i:w f:w",
        lambda ids, x: [
            tf.unique_with_counts(ids),
            tf.math.bincount(ids),
            tf.math.bincount(ids, x, maxlength=2),
            tf.math.bincount(tf.stack([ids, ids // 2]), axis=-1, binary_output=True),
            tf.histogram_fixed_width(x, [-1.0, 1.0], 5),
            tf.math.invert_permutation(tf.argsort(x)),
        ],
    ),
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
    "morphology": (
        IMAGES,
        lambda x: nn.erosion2d(x, w(2, 3, 4), [1, 2, 1, 1], "SAME", "NHWC", [1, 1, 2, 1]),
    ),
    "partition": (
        "f:t,w i:t",
        lambda x, ids: [
            parts := tf.dynamic_partition(x, ids, 4),
            tf.dynamic_stitch(tf.dynamic_partition(tf.range(tf.size(ids)), ids, 4), parts),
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
    "losses": (
        "f:h,w i:h",
        lambda x, at: [
            nn.l2_loss(x),
            nn.softmax_cross_entropy_with_logits(nn.softmax(-x), x),
            nn.sparse_softmax_cross_entropy_with_logits(at, x),
        ],
    ),
    "products": (
        CUBE,
        lambda x: [
            tf.matmul(x[0], x[1], transpose_a=True),
            tf.matmul(x, x[:1], adjoint_b=True),
            tf.einsum("BTN,BSN->BST", x, x),
            tf.einsum("...ij,...kj->...ik", x, x),
            tf.tensordot(x, x, [[0, 2], [0, 2]]),
            linalg.det(x[:, :3, :3]),
            linalg.cross(x[..., :3], x[..., 3:6]),
        ],
    ),
    "bands": (
        CUBE,
        lambda x: [linalg.band_part(x, 2, -1), linalg.band_part(x, -1, tf.shape(x)[0])],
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
    "pool with argmax": (IMAGES, pools(nn.max_pool_with_argmax)),
    "patches": (
        IMAGES,
        lambda x: image.extract_patches(x, [1, 2, 3, 1], [1, 2, 1, 1], [1, 2, 1, 1], "SAME"),
    ),
    "batch norm": (
        IMAGES,
        lambda x: [
            tf.compat.v1.nn.fused_batch_norm(x, w(4), -w(4), w(4), abs(w(4)), is_training=False)[0],
            tf.compat.v1.nn.fused_batch_norm(x, w(4), w(4), w(4), w(4), exponential_avg_factor=0.2),
            nn.lrn(x, 1, 2.0, 0.5, 0.75),
        ],
    ),
    "nearest": (IMAGES, resizes(raw.ResizeNearestNeighbor)),
    "bilinear": (IMAGES, resizes(raw.ResizeBilinear)),
    "bicubic": (IMAGES, resizes(raw.ResizeBicubic)),
    "area": (IMAGES, lambda x: [image.resize(x, size, "area") for size in ([3, 4], [20, 13])]),
    "antialiased": (
        IMAGES,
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
            for size in ([3, 4], [20, 13])
            for antialias in (False, True)
        ],
    ),
    "scale and translate": (
        IMAGES,
        lambda x: [
            raw.ScaleAndTranslate(
                images=x, size=[9, 8], scale=[1.3, 0.6], translation=[2.1, -0.7], kernel_type=kernel
            )
            for kernel in ("box", "lanczos1", "lanczos3")
        ],
    ),
    "resize by a factor": (IMAGES, lambda x: image.resize(x, 2 * tf.shape(x)[1:3])),
    "contrast": (IMAGES, lambda x: image.adjust_contrast(x, 1.5)),
    "crop and resize": (
        "f:n,h,w,4 f:t,4 i:t",
        lambda x, corners, at: [
            image.crop_and_resize(x, abs(corners) * 0.7, at % 2, size, method, 3.0)
            for size in ([3, 4], [1, 2])
            for method in ("bilinear", "nearest")
        ],
    ),
    "suppression": (
        "f:h,4 f:h",
        lambda x, scores: [
            image.non_max_suppression(boxes(x), scores, 4, 0.1, -1.0),
            image.non_max_suppression_with_scores(boxes(x), scores, 9, 0.1),
        ],
    ),
    "stft": (
        "f:n,100",
        lambda x: [abs(z := tf.signal.stft(x, 20, 8)), tf.math.real(z), tf.math.imag(z)],
    ),
    "rfft 2d": (CUBE, lambda x: abs(tf.signal.rfft2d(x, [8, 8]))),
    "block lstm": (
        "f:t,n,3",
        lambda x: [block_lstm(op, x) for op in (raw.BlockLSTM, raw.BlockLSTMV2)],
    ),
}


def nested(x):
    def outer(i, total):
        inner = tf.while_loop(lambda j, _: j < i, lambda j, y: (j + 1, y * 0.5 + x), (0, total))[1]
        return i + 1, tf.cond(i % 2 > 0, lambda: inner + 1, lambda: -inner)

    return tf.while_loop(lambda i, _: i < tf.shape(x)[0], outer, (0, x))


def growing(x):
    return tf.while_loop(
        lambda y: tf.shape(y)[0] < 5,
        lambda y: [tf.concat([y, y[-1:] + tf.cast(tf.shape(y)[0], y.dtype)], 0)],
        [x[:1]],
        [tf.TensorShape([None, None])],
    )


def filtered(x):
    def step(i, kept):
        return i + 1, tf.cond(x[i, 0] > 0, lambda: kept.write(kept.size(), x[i]), lambda: kept)

    kept = tf.TensorArray(tf.float32, 0, dynamic_size=True)
    return tf.while_loop(lambda i, _: i < tf.shape(x)[0], step, (0, kept))[1].stack()


def recurrence(x):
    def step(i, items):
        return i + 1, items.write(i, items.read(i - 1) * 0.5 + x[i])

    items = tf.TensorArray(tf.float32, tf.shape(x)[0], clear_after_read=False).write(0, x[0])
    return tf.while_loop(lambda i, _: i < tf.shape(x)[0], step, (1, items))[1].gather([2, 0])


def stopped_early(x, rounds):
    items = tf.TensorArray(tf.float32, 6, element_shape=[3])
    step = lambda i, items: (i + 1, items.write(i, x[i, :3]))  # noqa: E731
    return tf.while_loop(lambda i, _: i < rounds, step, (0, items))[1].stack()


def two_conditions(x):
    is_two = tf.shape(x)[0] < 3
    y, z = tf.cond(is_two, lambda: (t := tf.tanh(x), t + 1), lambda: (x[:1], tf.zeros([2, 2, 2])))
    return tf.cond(is_two, lambda: y * 2, lambda: tf.cond(x[0, 0, 0] > 0, lambda: y, lambda: z))


CONTROL_FLOW = {
    "conditions": (CUBE, two_conditions),
    "constant branches": (CUBE, lambda x: tf.cond(tf.shape(x)[0] < 3, lambda: 1, lambda: 2)),
    "case": (
        CUBE,
        lambda x: tf.switch_case(tf.shape(x)[0] * 3 - 5, [lambda: x, lambda: -x, lambda: x * x]),
    ),
    "nested loops": (M, nested),
    "loop in a branch": (
        CUBE,
        lambda x: tf.cond(tf.shape(x)[0] < 3, lambda: nested(x)[1], lambda: x),
    ),
    "growing": (M, growing),
    "map": (CUBE, lambda x: tf.map_fn(lambda row: tf.reduce_sum(row, 0), x)),
    "scan": (M, lambda x: [tf.scan(tf.add, x), tf.scan(tf.add, x, x[0], reverse=True)]),
    "fold": (M, lambda x: tf.foldr(tf.subtract, x)),
    "filtered": (M, filtered),
    "recurrence": (M, recurrence),
    "stopped early": (M, lambda x: stopped_early(x, 4)),
    "no rounds": (M, lambda x: stopped_early(x, tf.shape(x)[0] - 50)),
    "split": (
        M,
        lambda x: tf.TensorArray(x.dtype, 2, infer_shape=False).split(x[:5], [2, 3]).concat(),
    ),
}
