import struct
from itertools import product

import numpy as np

from tests.importers.tflite.files import Tensor, fed, model_of
from tests.importers.tflite.support import (
    RELU,
    RELU6,
    SAME,
    TANH,
    VALID,
    add,
    case,
    chain,
    numbers,
    op,
    x,
)


def window(padding, height=1, width=1, **options):
    return {"padding": padding, "stride_h": height, "stride_w": width, **options}


DILATED = {"dilation_h_factor": 2, "dilation_w_factor": 3}

for padding, free in product((SAME, VALID), ((), (0, 1, 2))):
    for options in (window(padding, 2, 1), window(padding, 2, 3), window(padding, 2, **DILATED)):
        image = x(2, 8, 7, 4, free=free)
        case("CONV_2D", image, numbers(3, 3, 2, 4), numbers(3), kind="Conv2D", **options)
    case(
        "DEPTHWISE_CONV_2D",
        x(2, 8, 7, 2, free=free),
        numbers(1, 3, 2, 4),
        numbers(4),
        kind="DepthwiseConv2D",
        **window(padding, 2, 2, depth_multiplier=2, fused_activation_function=RELU6),
    )
    for name, stride in product(("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D"), (2, 4)):
        options = window(padding, 2, stride, filter_height=2, filter_width=3)
        case(name, x(2, 7, 9, 2, free=free), kind="Pool2D", **options)
    for shape in ([1, 8, 9, 3], [1, 7, 7, 3]) if padding == SAME else ([1, 10, 9, 3],):
        case(
            "TRANSPOSE_CONV",
            fed(shape) if free else shape,
            numbers(3, 3, 2, 2),
            x(1, 4, 3, 2, free=free),
            numbers(3),
            kind="TransposeConv",
            **window(padding, 2, 3, fused_activation_function=RELU),
        )
case(
    "AVERAGE_POOL_2D",
    x(2, 3, 4, 2),
    kind="Pool2D",
    **window(VALID, filter_height=3, filter_width=4),
)
case("CONV_2D", x(1, 4, 4, 6), numbers(4, 2, 2, 3), numbers(4), kind="Conv2D", **window(SAME))
case(
    "CONV_3D",
    x(1, 4, 5, 6, 2),
    numbers(2, 3, 2, 2, 3),
    numbers(3),
    kind="Conv3D",
    **window(SAME, 2, stride_d=3, **DILATED),
)
case(
    "CONV_3D_TRANSPOSE",
    [1, 6, 4, 3, 3],
    numbers(2, 3, 2, 3, 2),
    x(1, 2, 2, 3, 2),
    numbers(3),
    kind="Conv3D",
    **window(SAME, 2, stride_d=3),
)
for padding, size in ((1, (6, 8)), (2, (6, 9))):
    case(
        "Convolution2DTransposeBias",
        x(1, 3, 4, 2),
        numbers(3, 2, padding + 1, 2),
        numbers(3),
        to=Tensor(shape=(1, *size, 3)),
        custom_options=struct.pack("<3i", padding, 2, 2),
        xnnpack=True,
    )

# XNNPACK has indices of its own kind, so they are checked by where unpooling puts the values.
for padding, height, (rows, columns) in ((2, 4, (2, 3)), (1, 6, (3, 2))):
    options, valid = (struct.pack("<10i", p, *[columns, rows] * 2, *[0] * 5) for p in (padding, 2))
    pooled = [Tensor(shape=(2, 2, 6 // columns, 3)) for _ in range(2)]
    image, result = x(2, height, 6, 3), Tensor(shape=(2, height, 6, 3))
    pool = op("MaxPoolingWithArgmax2D", image, to=pooled, custom_options=options)
    unpool = op("MaxUnpooling2D", *pooled, to=result, custom_options=valid)
    add("MaxUnpooling2D", model_of(pool, unpool), xnnpack=True)

chain(
    "dilated",
    op("SPACE_TO_BATCH_ND", x(2, 7, 6, 2, free=[0]), [2, 3], [[2, 3], [3, 3]]),
    lambda y: op("CONV_2D", y, numbers(3, 3, 3, 2), numbers(3), kind="Conv2D", **window(VALID)),
    lambda y: op("BATCH_TO_SPACE_ND", y, [2, 3], [[0, 1], [0, 0]]),
)
chain(
    "dilated",
    op("SPACE_TO_BATCH_ND", x(2, 7, 2, free=[0]), [2], [[4, 1]]),
    lambda y: op("EXPAND_DIMS", y, -3),
    lambda y: op(
        "CONV_2D",
        y,
        numbers(3, 1, 3, 2),
        numbers(3),
        to=Tensor(shape=(None, 1, 4, 3)),
        kind="Conv2D",
        **window(VALID),
    ),
    lambda y: op("RESHAPE", y, [-1, 4, 3], to=Tensor(shape=(None, 4, 3))),
    lambda y: op("BATCH_TO_SPACE_ND", y, [2], [[0, 1]]),
)

for shape, keep in (((2, 4), False), ((2, 3, 4), False), ((2, 3, 4), True), ((2, 2, 2), False)):
    options = {"keep_num_dims": keep, "fused_activation_function": RELU}
    case(
        "FULLY_CONNECTED",
        x(*shape, free=[0]),
        numbers(5, 4),
        numbers(5),
        kind="FullyConnected",
        **options,
    )
case("FULLY_CONNECTED", x(2, 4), x(5, 4), None, kind="FullyConnected")
case("FULLY_CONNECTED", x(2, 8), numbers(5, 4), None, kind="FullyConnected")
case("FULLY_CONNECTED", x(2, 3, 4), numbers(5, 4), None, kind="FullyConnected", keep_num_dims=True)
# The number of channels is known only from the file, or only from inference.
chain(
    "CONV_2D",
    op("RESHAPE", x(96), fed([1, 4, 4, 6]), to=Tensor(shape=(1, 4, 4, 6))),
    lambda y: op("CONV_2D", y, numbers(4, 2, 2, 3), numbers(4), kind="Conv2D", **window(SAME)),
)
for image, multiplier in ((x(1, 4, 5, 3, free=[3]), 1), (x(1, 4, 5, 1), 0)):
    options = window(SAME, depth_multiplier=multiplier)
    weights = numbers(1, 2, 2, 3), numbers(3)
    case("DEPTHWISE_CONV_2D", image, *weights, kind="DepthwiseConv2D", **options)
case("BATCH_MATMUL", x(2, 1, 4, 3), x(3, 5, 4), kind="BatchMatMul", adj_x=True, adj_y=True)
for (corners, half), size in product(((0, 0), (1, 0), (0, 1)), ([7, 10], [2, 1])):
    grid = {"align_corners": corners, "half_pixel_centers": half}
    case("RESIZE_BILINEAR", x(1, 4, 5, 2), size, kind="ResizeBilinear", **grid)
    case("RESIZE_NEAREST_NEIGHBOR", x(1, 4, 5, 2), fed(size), kind="ResizeNearestNeighbor", **grid)
case("DEPTH_TO_SPACE", x(1, 2, 3, 8), kind="DepthToSpace", block_size=2)
case("SPACE_TO_DEPTH", x(1, 4, 6, 3), kind="SpaceToDepth", block_size=2)
case("L2_NORMALIZATION", x(2, 3, 4), kind="L2Norm")
case("L2_NORMALIZATION", fed([[3.0, 4.0], [0.0, 0.0], [1e-7, 0.0]]), kind="L2Norm")
case(
    "LOCAL_RESPONSE_NORMALIZATION",
    x(1, 2, 2, 7),
    kind="LocalResponseNormalization",
    radius=2,
    bias=1.5,
    alpha=0.3,
    beta=0.6,
)


def state(name, *shape):
    return Tensor(shape=shape, name=name, is_variable=True)


for is_plain, has_input_gate in ((True, True), (False, True), (False, False)):
    width = 4 if is_plain else 3

    def by_gate(*shape, count=4, wanted=True, first=has_input_gate):
        return [numbers(*shape) if wanted and (gate or first) else None for gate in range(count)]

    case(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        x(2, 6, 5) if is_plain else x(6, 2, 5),
        *by_gate(4, 5),
        *by_gate(4, width),
        *by_gate(4, count=3, wanted=not is_plain),
        *by_gate(4),
        *([None, None] if is_plain else [numbers(3, 4), numbers(3)]),
        state("hidden", 2, width),
        state("cell", 2, 4),
        *by_gate(4, wanted=not is_plain and has_input_gate),
        kind="UnidirectionalSequenceLSTM",
        fused_activation_function=TANH,
        cell_clip=1.2,
        proj_clip=0.9,
        time_major=not is_plain,
    )
case(
    "UNIDIRECTIONAL_SEQUENCE_RNN",
    x(2, 3, 5),
    numbers(4, 5),
    numbers(4, 4),
    numbers(4),
    state("hidden", 2, 4),
    kind="SequenceRNN",
    fused_activation_function=TANH,
)
case(
    "RNN",
    x(2, 5),
    numbers(4, 5),
    numbers(4, 4),
    numbers(4),
    state("hidden", 2, 4),
    kind="RNN",
    fused_activation_function=RELU,
)
case(
    "LSTM",
    x(2, 5),
    *numbers(4, 3, 5),
    *numbers(4, 3, 3),
    *[None] * 3,
    *numbers(4, 3),
    None,
    None,
    state("hidden", 2, 3),
    state("cell", 2, 3),
    kind="LSTM",
    fused_activation_function=TANH,
)
for bias in (numbers(3), None):
    weights = numbers(6, 5), numbers(6, 4), bias
    options = {"kind": "SVDF", "rank": 2, "fused_activation_function": RELU}
    case("SVDF", x(2, 5), *weights, state("memory", 2, 24), **options)


def dense_level(size):
    return "DimensionMetadata", {"dense_size": size}


def sparse_level(segments, indices):
    fields = {"format": 1, "array_segments_type": 1, "array_indices_type": 3}
    fields["array_segments"] = "Int32Vector", {"values": np.int32(segments)}
    fields["array_indices"] = "Uint8Vector", {"values": np.uint8(indices)}
    return "DimensionMetadata", fields


for count, blocked, levels in (
    (3, [], [dense_level(4), sparse_level([0, 2, 2, 2, 3], [0, 5, 3])]),
    (18, [0, 1], [dense_level(2), sparse_level([0, 2, 3], [0, 1, 1]), *map(dense_level, (2, 3))]),
):
    sparsity = {"traversal_order": np.int32(range(len(levels))), "block_map": np.int32(blocked)}
    weights = Tensor(
        shape=(4, 6), value=numbers(count), sparsity=sparsity | {"dim_metadata": levels}
    )
    chain(
        "DENSIFY",
        op("DENSIFY", weights, to=Tensor(shape=(4, 6))),
        lambda w: op("ADD", w, x(4, 6), kind="Add"),
    )
