import numpy as np

from tests.importers.tflite.files import fed
from tests.importers.tflite.support import (
    RELU,
    RELU6,
    RELU_N1_TO_1,
    case,
    chain,
    flags,
    integers,
    numbers,
    op,
    positive,
    x,
)

for name in ("ABS", "CEIL", "COS", "ELU", "EXP", "FLOOR", "HARD_SWISH", "LOGISTIC", "LOG_SOFTMAX"):
    case(name, x(3, 8))
for name in (
    "NEG",
    "RELU",
    "RELU6",
    "RELU_0_TO_1",
    "RELU_N1_TO_1",
    "SIGN",
    "SIN",
    "SQUARE",
    "TANH",
):
    case(name, fed(numbers(3, 8) * 4))
for name in ("LOG", "RSQRT", "SQRT"):
    case(name, positive(3, 4))
for name, activation in zip(
    ("ADD", "SUB", "MUL", "DIV"), (RELU6, RELU, RELU_N1_TO_1, RELU), strict=True
):
    case(name, x(2, 3, 4), x(3, 1), kind=name.title(), fused_activation_function=activation)
    case(name, integers(3, 4), integers(4), to="int32", kind=name.title())
for name in ("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "FLOOR_DIV", "FLOOR_MOD"):
    case(name, x(2, 3, 4), x(3, 1))
    case(name, integers(3, 4), integers(4), to="int32")
for name in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
    case(name, integers(5, 4), integers(4), to="bool")
for name in ("LOGICAL_AND", "LOGICAL_OR"):
    case(name, flags(3, 4), flags(4), to="bool")
case("LOGICAL_NOT", flags(5), to="bool")
case("ROUND", fed([-2.5, -1.5, 0.5, 1.5, 2.4]))
case("POW", positive(3, 4), x(4))
case("ADD_N", x(3), x(3), x(3))
case("ATAN2", *map(fed, np.meshgrid(*[[-2.0, -0.0, 0.0, 3.0]] * 2)))
case("BITWISE_XOR", integers(6), integers(6), to="int32")
case(
    "BUCKETIZE",
    fed([[-3.0, 0.0, 0.5], [1.0, 7.0, 0.9]]),
    to="int32",
    kind="Bucketize",
    boundaries=np.float32([0, 1]),
)
EXTREMES = [-np.inf, -1e20, -7e4, -300.7, -1.5, 0, 127.9, 128, 255.5, 2**31, 2**63, np.inf, np.nan]
for dtype in ("uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "bool", "float16"):
    case("CAST", fed(EXTREMES), to=dtype)
case("CAST", fed([2**31 - 2, 2**31, -(2**31) - 1], "float64"), to="int32")
case("CAST", fed([-1.5, 300, 6e4, np.inf], "float16"), to="int32")
case("CAST", fed([2049, 4e4], "float16"), to="int16")
case("CAST", fed([-1, 300, 7]), to="uint8")
for low, high in ((-1.1, 2.3), (0.5, 3.0), (-1.47, 61.53)):
    case("FAKE_QUANT", x(60), kind="FakeQuant", min=low, max=high, num_bits=6)
for approximate in (False, True):
    case("GELU", x(8), kind="Gelu", approximate=approximate)
case("LEAKY_RELU", x(8), kind="LeakyRelu", alpha=0.3)
case("PRELU", x(1, 2, 3, 4), numbers(1, 1, 4))
case("SOFTMAX", x(2, 3, 4), kind="Softmax", beta=0.5)
case("SELECT", flags(3), x(3, 3), x(3, 3))
case("SELECT_V2", flags(3), x(3, 3), x(3, 1))
case("SELECT_V2", flags(6), flags(6), flags(6), to="bool")
case("ZEROS_LIKE", x(2, 3, free=[0]))
case("ZEROS_LIKE", integers(3), to="int32")
case("SOFTMAX", x(2, 4), kind="Softmax", beta=1.0)
# Random numbers cannot be matched, but the mean of many can.
for name, power in (("RANDOM_UNIFORM", 1.0), ("RANDOM_STANDARD_NORMAL", 2.0)):
    chain(
        name,
        op(name, fed([400, 250]), kind="Random"),
        lambda y, power=power: op("POW", y, power),
        lambda y: op("MEAN", y, [0, 1], kind="Reducer"),
        atol=0.05,
    )
    chain(
        name,
        op(name, fed([2, 3]), kind="Random"),
        lambda y: op("SHAPE", y, to="int32", kind="Shape", out_type=2),
    )
