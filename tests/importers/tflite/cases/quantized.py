from functools import partial

import numpy as np
from ml_dtypes import int2, int4

from tests.importers.tflite.files import Tensor, constant, fed, scaled
from tests.importers.tflite.support import RELU, RNG, SAME, case, chain, codes, numbers, op, x


def result(dtype, scale, zero_point=0):
    return Tensor(dtype, quantization=scaled(scale, zero_point))


for dtype, zero in (("int8", -9), ("uint8", 119), ("int16", 0)):
    step = 2.0 ** (5 - 8 * np.dtype(dtype).itemsize)
    weight_scales = np.float32([0.01] if dtype == "uint8" else [0.01, 0.02, 0.005])

    def value(*shape, scale=step, dtype=dtype, zero=zero):
        return codes(*shape, dtype=dtype, quantization=scaled(scale, zero))

    def weights(*shape, axis=0, is_old=dtype == "uint8", scales=weight_scales):
        quantization = scaled(scales, 131 * is_old, axis)
        return codes(
            *shape, dtype="uint8" if is_old else "int8", make=constant, quantization=quantization
        )

    bias = constant(
        [900, -700, 50],
        "int64" if dtype == "int16" else "int32",
        quantization=scaled(weight_scales * step),
    )
    same, wider = (partial(result, dtype, step * factor, zero) for factor in (1, 4.1))
    window = {"padding": SAME, "stride_h": 1, "stride_w": 2, "fused_activation_function": RELU}
    # LiteRT's own kernels round twice where they change the scale.
    operands = value(1, 4, 5, 2), weights(3, 2, 2, 2), bias
    case("CONV_2D", *operands, to=wider(), kind="Conv2D", steps=1, **window)
    case(
        "DEPTHWISE_CONV_2D",
        value(1, 4, 5, 3),
        weights(1, 2, 2, 3, axis=3),
        bias,
        to=wider(),
        kind="DepthwiseConv2D",
        depth_multiplier=1,
        steps=1,
        **window,
    )
    operands = value(2, 6), weights(3, 6), bias
    case("FULLY_CONNECTED", *operands, to=wider(), kind="FullyConnected", steps=1)
    for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D"):
        case(
            name,
            value(1, 4, 5, 2),
            to=same(),
            kind="Pool2D",
            filter_height=2,
            filter_width=2,
            **window,
        )
    case(
        "ADD",
        value(3, 4),
        value(4, scale=step * 1.3),
        to=wider(),
        kind="Add",
        pot_scale_int16=False,
        steps=1,
    )
    case("MEAN", value(1, 3, 4, 2), [1, 2], to=same(), kind="Reducer", steps=1)
    grid = {"kind": "ResizeBilinear", "steps": int(dtype == "int16")}
    case("RESIZE_BILINEAR", value(1, 3, 4, 2), [6, 8], to=same(), **grid)
    case("PAD", value(2, 3), [[1, 0], [0, 1]], to=same())
    case("RESHAPE", value(2, 3), [3, 2], to=same())
    case("CONCATENATION", value(2), value(3), to=same(), kind="Concatenation")
    case("QUANTIZE", x(9), to=same())
    case("QUANTIZE", value(9), to=wider(), steps=1)
    case("DEQUANTIZE", value(9))
case(
    "CONCATENATION",
    *(codes(3, dtype="uint8", quantization=scaled(s, 7)) for s in (0.1, 0.3)),
    to=result("uint8", 0.2, 9),
    kind="Concatenation",
    steps=1,
)
case(
    "SOFTMAX",
    codes(2, 5, quantization=scaled(0.02, 3)),
    to=result("int8", 1 / 256, -128),
    kind="Softmax",
    beta=1.0,
    steps=1,
)
chain(
    "float16",
    op("DEQUANTIZE", constant(numbers(3, 4), "float16")),
    lambda w: op("FULLY_CONNECTED", x(2, 4), w, None, kind="FullyConnected"),
)

# LiteRT quantizes the input of these as it runs, which changes nothing where it is codes already.
for stored in (np.int8, np.uint8, int4, int2):
    row = np.float32([[127, -127, 5, -30]]) / 8
    table = RNG.integers(*((-2, 2) if stored is int2 else (-7, 8)), (3, 4)).astype(stored)
    case(
        "FULLY_CONNECTED",
        fed(row),
        constant(table, quantization=scaled(0.1)),
        numbers(3),
        kind="FullyConnected",
    )
case(
    "EMBEDDING_LOOKUP",
    fed([2, 0]),
    codes(3, 4, make=constant, quantization=scaled([0.1, 0.2, 0.3])),
)
case("GATHER", x(3), constant([2, 0], quantization=scaled(0.5, 1)), kind="Gather")
for factor in (8.0, 4.1, 0.3, 60.0):
    source = codes(300, dtype="int16", quantization=scaled(0.01))
    case("QUANTIZE", source, to=result("int32", 0.01 * factor, 3))
case("SQRT", fed(range(0, 128, 5), "int8", quantization=scaled(0.3)), to=result("int8", 0.11, -9))
case("DEQUANTIZE", codes(2, 3, make=constant, quantization=scaled([0.1, 0.2, 0.3], 0, axis=1)))
case(
    "QUANTIZE",
    x(2, 3, 4),
    to=Tensor("int8", (2, 3, 4), quantization=scaled([0.1] * 3 + [0.3], 0, 2)),
)
