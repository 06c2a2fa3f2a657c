from dataclasses import replace

import ml_dtypes
import numpy as np

from tests.ops.cases.quantization import BYTES, codes, convolution, matrices, scales
from tests.ops.table import cases

MS = "com.microsoft."


def real(d, *shape):
    return d.tensor(shape, low=-1, high=1)


def int32(values):
    return np.array(values, np.int32)


@cases(MS + "FusedConv")
def fused_conv(d):
    image, weights, attributes = convolution(d)
    activation, parameters = d.choice(
        ("Relu", None),
        ("Tanh", None),
        ("Sigmoid", None),
        ("LeakyRelu", [0.25]),
        ("Clip", [-0.5, 1.0]),
        ("HardSigmoid", [0.25, 0.5]),
    )
    inputs = real(d, *image), real(d, *weights), d.maybe(real(d, weights[0]))
    return d.case(*inputs, activation=activation, activation_params=parameters, **attributes)


@cases(MS + "FusedGemm")
def fused_gemm(d):
    (rows, depth, columns), trans_a, trans_b = d.integers(3, 1, 5), d.flag(), d.flag()
    a, b = real(d, rows, depth), real(d, depth, columns)
    activation, *names = d.choice(
        *(["Relu"], ["Sigmoid"], ["Softplus"], ["Softsign"], ["Tanh"], ["Elu", "alpha"]),
        *(["LeakyRelu", "alpha"], ["HardSigmoid", "alpha", "beta"], ["Selu", "alpha", "gamma"]),
    )
    return d.case(
        *(a.T if trans_a else a, b.T if trans_b else b),
        d.maybe(real(d, *d.broadcastable((rows, columns)))),
        transA=trans_a,
        transB=trans_b,
        alpha=d.maybe(0.5),
        beta=d.maybe(-2.0),
        activation=activation,
        **{f"activation_{name}": d.choice(0.3, 1.5) for name in names},
    )


@cases(MS + "FusedMatMul")
def fused_matmul(d):
    batch, (rows, depth, columns) = d.shape(max_rank=2, empty=False), d.integers(3, 1, 5)
    inputs, attributes = [], {"alpha": d.maybe(0.5)}
    for side, x in (("A", real(d, *batch, rows, depth)), ("B", real(d, *batch, depth, columns))):
        matrix, outer = d.flag(), d.flag() if batch else 0
        x = x.mT if matrix else x
        inputs.append(np.moveaxis(x, -2, 0) if outer else x)
        attributes |= {f"trans{side}": matrix, f"transBatch{side}": outer}
    return d.case(*inputs, **attributes)


@cases(MS + "Gelu", MS + "QuickGelu")
def gelu(d):
    return d.case(d.tensor(d.shape()), alpha=d.maybe(1.0) if "Quick" in d.op else None)


@cases(MS + "BiasGelu", MS + "FastGelu")
def bias_gelu(d):
    x = d.tensor(d.shape(min_rank=1, empty=False))
    bias = real(d, x.shape[-1])
    return d.case(x, d.maybe(bias) if "Fast" in d.op else bias)


@cases("SimplifiedLayerNormalization")
def simplified_layer_normalization(d):
    x = d.tensor(d.shape(min_rank=1, empty=False), d.dtype(among=[np.float32, np.float16]))
    axis = d.axis(x.ndim, negative_since=1)
    return d.case(x, real(d, *x.shape[axis:]), axis=axis, epsilon=d.choice(1e-5, 0.1))


@cases(MS + "SkipLayerNormalization", MS + "SkipSimplifiedLayerNormalization")
def skip_layer_normalization(d):
    d.dtype(among=[np.float32, np.float16])
    shape = (*d.shape(1, 2, empty=False), d.integer(3, 9))
    skip = real(d, *d.choice(shape, shape[-2:]))
    vectors = [d.maybe(real(d, shape[-1])) for _ in range(1 if "Simplified" in d.op else 2)]
    return d.case(real(d, *shape), skip, real(d, shape[-1]), *vectors, epsilon=0.01)


def token_ids(d):
    """Words, segments, positions and a mask."""
    shape = d.integer(1, 3), d.integer(1, 5)
    mask = np.arange(shape[1]) < d.rng.integers(1, shape[1] + 1, (shape[0], 1))
    return *(d.tensor(shape, np.int32, 0, 4) for _ in range(3)), int32(mask)


@cases(MS + "EmbedLayerNormalization")
def embed_layer_normalization(d):
    (words, segments, positions, mask), has_segments = token_ids(d), d.flag()
    tables = real(d, 5, 6), real(d, 5, 6), real(d, 5, 6) if has_segments else None
    inputs = words, segments if has_segments else None, *tables, real(d, 6), real(d, 6)
    return d.case(*inputs, d.maybe(mask), d.maybe(positions), outputs=d.integer(2, 3), epsilon=0.01)


@cases(MS + "QEmbedLayerNormalization")
def quantized_embed_layer_normalization(d):
    words, segments, _, mask = token_ids(d)
    tensors = [codes(d, shape, np.uint8) for shape in ((5, 6), (5, 6), (5, 6), (6,), (6,))]
    parameters = [scales(d) for _ in tensors] + [codes(d, (), np.uint8) for _ in tensors]
    return d.case(words, segments, *tensors, mask, *parameters, outputs=2, epsilon=0.01)


def weights_and_scales(d, b):
    shape = d.choice((), b.shape[-1:]) if b.ndim == 2 else ()
    return scales(d, shape), d.maybe(codes(d, shape, b.dtype)), d.maybe(real(d, b.shape[-1]))


@cases(MS + "MatMulIntegerToFloat")
def matmul_integer_to_float(d):
    a, b = matrices(d, np.uint8, d.choice(*BYTES))
    b_scale, b_zero, bias = weights_and_scales(d, b)
    return d.case(a, b, scales(d), b_scale, d.maybe(codes(d, (), a.dtype)), b_zero, bias)


@cases(MS + "DynamicQuantizeMatMul")
def dynamic_quantize_matmul(d):
    a, b = matrices(d, np.uint8, d.choice(*BYTES))
    return d.case(real(d, *a.shape), b, *weights_and_scales(d, b))


@cases(MS + "QGemm")
def quantized_gemm(d):
    (rows, depth, columns), trans_a, trans_b = d.integers(3, 1, 5), d.flag(), d.flag()
    a, b = codes(d, (rows, depth), np.uint8), codes(d, (depth, columns), d.choice(*BYTES))
    shape, output = d.choice((), (columns,)), d.choice((), (scales(d), codes(d, (), a.dtype)))
    left = a.T if trans_a else a, scales(d), codes(d, (), a.dtype)
    right = b.T if trans_b else b, scales(d, shape), codes(d, shape, b.dtype)
    c = d.maybe(d.tensor(d.broadcastable((rows, columns)), np.int32, -999, 999))
    attributes = {"transA": trans_a, "transB": trans_b, "alpha": d.maybe(0.5)}
    return d.case(*left, *right, c, *output, atol=1 if output else None, **attributes)


@cases(MS + "MatMulNBits")
def matmul_n_bits(d):
    bits, size = d.choice(4, 2, 8), d.choice(16, 32)
    depth, columns = d.integer(1, 80), d.integer(1, 5)
    blocks = -(-depth // size)
    packed_zeros = d.tensor((columns, -(-blocks * bits // 8)), np.uint8, 0, 255)
    zeros = d.choice(None, packed_zeros, real(d, columns, blocks) if bits == 4 else None)
    return d.case(
        real(d, *d.shape(1, 2, empty=False), depth),
        d.tensor((columns, blocks, size * bits // 8), np.uint8, 0, 255),
        scales(d, (columns, blocks)) / 8,
        zeros,
        None,
        d.maybe(real(d, columns)),
        K=depth,
        N=columns,
        bits=bits,
        block_size=size,
    )


@cases(MS + "GatherBlockQuantized")
def gather_block_quantized(d):
    dtype, blocks = d.choice(ml_dtypes.int4, ml_dtypes.uint4, np.uint8), d.choice(2, 4)
    per_item = 2 if dtype == np.uint8 else 1
    data, zeros = (d.tensor((5, n // per_item), dtype, -8, 255) for n in (16 * blocks, blocks))
    indices = d.tensor(d.shape(1, 2, empty=False), d.choice(np.int32, np.int64), -6, 5)
    case = d.case(data, indices, scales(d, (5, blocks)), d.maybe(zeros), block_size=16)
    # In a model, the table is a weight and the indices are fed.
    is_stored = not d.smooth and d.flag()
    return replace(case, constants=frozenset(range(len(case.inputs))) - {1}) if is_stored else case


@cases(MS + "QuantizeLinear")
def quantize_linear(d):
    x, shape = real(d, 2, 3), d.choice((), (3,))
    return d.case(x, scales(d, shape), codes(d, shape, d.choice(*BYTES, np.int16)), axis=1)


@cases(MS + "DequantizeLinear")
def dequantize_linear(d):
    x, shape = codes(d, (2, 3), d.choice(*BYTES, np.uint16)), d.choice((), (3,))
    return d.case(x, scales(d, shape), d.maybe(codes(d, shape, x.dtype)), axis=1)


def scale_and_zero(d):
    return scales(d), codes(d, (), d.dtype(among=BYTES))


def quantized(d, shape):
    return d.tensor(shape, d.dtype(among=BYTES), -128, 255), *scale_and_zero(d)


@cases(MS + "QLinearAdd", MS + "QLinearMul")
def qlinear_binary(d):
    shape = d.shape(empty=False)
    a, b = (quantized(d, d.broadcastable(shape)) for _ in range(2))
    return d.case(*a, *b, *scale_and_zero(d), atol=1)


@cases(MS + "QLinearSigmoid", MS + "QLinearLeakyRelu")
def qlinear_activation(d):
    alpha = d.maybe(0.25) if "Leaky" in d.op else None
    return d.case(*quantized(d, d.shape()), *scale_and_zero(d), alpha=alpha, atol=1)


@cases(MS + "QLinearSoftmax")
def qlinear_softmax(d):
    x, *parameters = quantized(d, (*d.shape(0, 2, empty=False), d.integer(3, 6)))
    output = np.float32(1 / 256), np.array(np.iinfo(x.dtype).min, x.dtype)
    return d.case(x, *parameters, *output, axis=d.axis(x.ndim, 1), opset=d.choice(11, 13), atol=1)


@cases(MS + "QLinearGlobalAveragePool", MS + "QLinearAveragePool")
def qlinear_pool(d):
    rank, window = d.integer(1, 2), {}
    if "Global" not in d.op:
        window = {"kernel_shape": d.integers(rank, 2, 3), "strides": d.integers(rank, 1, 2)}
        window |= {"pads": d.integers(2 * rank, 0, 1), "count_include_pad": d.flag()}
    x = quantized(d, d.integers(rank + 2, 3, 5))
    return d.case(*x, *scale_and_zero(d), channels_last=d.flag(), atol=1, **window)


@cases(MS + "QLinearConcat")
def qlinear_concat(d):
    shape = d.shape(min_rank=1, empty=False)
    parts = [item for _ in range(d.integer(1, 3)) for item in quantized(d, shape)]
    return d.case(*scale_and_zero(d), *parts, axis=d.axis(len(shape), 1), atol=1)


@cases(MS + "QLinearWhere")
def qlinear_where(d):
    shape = d.shape(empty=False)
    x, y = quantized(d, shape), quantized(d, d.broadcastable(shape))
    return d.case(d.tensor(shape, bool), *x, *y, *scale_and_zero(d), atol=1)


@cases(MS + "DynamicQuantizeLSTM")
def dynamic_quantize_lstm(d):
    direction = d.choice("forward", "reverse", "bidirectional")
    (length, batch, features, size), passes = d.integers(4, 1, 4), 1 + (direction[0] == "b")
    shape = d.choice((passes,), (passes, 4 * size))
    weights = [codes(d, (passes, rows, 4 * size), np.int8) for rows in (features, size)]
    states = [d.maybe(real(d, passes, batch, size)) for _ in range(2)]
    inputs = real(d, length, batch, features), *weights, d.maybe(real(d, passes, 8 * size))
    inputs += (d.maybe(d.tensor((batch,), np.int32, 0, length)),)
    parameters = [x for _ in weights for x in (scales(d, shape) / 4, np.zeros(shape, np.int8))]
    attributes = {"hidden_size": size, "direction": direction}
    # A state on the edge between two codes may fall either way.
    return d.case(*inputs, *states, None, *parameters, outputs=3, atol=2e-3, **attributes)


@cases(MS + "QLinearConv")
def qlinear_conv(d):
    (image, kernel, attributes), is_last = convolution(d), d.flag()
    x, *parameters = quantized(d, image)
    shape = d.choice((), kernel[:1])
    weights = codes(d, kernel, np.int8), scales(d, shape), np.zeros(shape, np.int8)
    return d.case(
        np.moveaxis(x, 1, -1) if is_last else x,
        *(*parameters, *weights, *scale_and_zero(d)),
        d.maybe(d.tensor(kernel[:1], np.int32, -999, 999)),
        channels_last=is_last,
        atol=1,
        **attributes,
    )


@cases(MS + "NhwcMaxPool")
def nhwc_max_pool(d):
    window = {"kernel_shape": d.integers(2, 2, 3), "strides": d.integers(2, 1, 2)}
    return d.case(quantized(d, d.integers(4, 3, 5))[0], pads=d.integers(4, 0, 1), **window)


@cases(MS + "MatMulBnb4")
def matmul_bnb4(d):
    depth, columns = d.integer(1, 40), d.integer(1, 5)
    return d.case(
        real(d, d.integer(1, 3), depth),
        d.tensor(((depth * columns + 1) // 2,), np.uint8, 0, 255),
        real(d, -(-depth * columns // 16)),
        K=depth,
        N=columns,
        block_size=16,
        quant_type=d.flag(),
    )
