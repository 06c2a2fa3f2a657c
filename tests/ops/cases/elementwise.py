import numpy as np

from graphrun.ir.dtypes import FLOATS, INTEGERS
from tests.ops.table import cases

# Where each function is real and not too steep to differentiate.
DOMAINS = {
    "Acos": (-0.9, 0.9),
    "Acosh": (1.1, 4),
    "Asin": (-0.9, 0.9),
    "Atanh": (-0.9, 0.9),
    "Log": (0.1, 4),
    "Log1p": (-0.9, 4),
    "Reciprocal": (0.1, 4),
    "Sqrt": (0.1, 4),
    "Tan": (-1.4, 1.4),
}
NUMBERS = (-2.0, -0.5, 0.25, 1.0, 1.5)


@cases(*DOMAINS, "Abs", "Asinh", "Atan", "BitwiseNot", "Ceil", "Cos", "Cosh", "Erf", "Exp", "Expm1")
@cases("Floor", "IsNaN", "Neg", "Not", "Round", "Sign", "Sin", "Sinh", "Tanh")
@cases("HardSwish", "Mish", "Relu", "Sigmoid", "Softplus", "Softsign")
def unary(d):
    low, high = DOMAINS[d.op] if d.op in DOMAINS and (d.smooth or d.flag()) else (-4, 4)
    return d.case(d.tensor(d.shape(), low=low, high=high, special=True))


@cases("IsInf")
def is_inf(d):
    x = d.tensor(d.shape(), special=True)
    return d.case(x, detect_negative=d.maybe(d.flag()), detect_positive=d.maybe(d.flag()))


@cases("Celu", "Elu", "HardSigmoid", "LeakyRelu", "Selu", "Shrink", "Swish", "ThresholdedRelu")
def activation_with_coefficients(d):
    names = sorted(set(d.schema.attributes) - {"consumed_inputs"})
    numbers = NUMBERS[2:] if d.op in ("Celu", "Selu", "Shrink") else NUMBERS
    x = d.tensor(d.shape(), special=d.dtype() in FLOATS)
    return d.case(x, **{name: d.maybe(d.choice(*numbers)) for name in names})


@cases("Gelu")
def gelu(d):
    return d.case(d.tensor(d.shape(), special=True), approximate=d.choice(None, "none", "tanh"))


@cases("SwiGLU", "GeGLU")
def gated(d):
    shape = d.shape()
    options = {"alpha": d.choice(*NUMBERS)} if d.has("alpha") else {"approximate": "tanh"}
    return d.case(d.tensor(shape), d.tensor(shape), **(d.maybe(options) or {}))


@cases("PRelu")
def prelu(d):
    shape = d.shape()
    slope = d.broadcastable(shape) if d.version >= 7 else d.choice((), shape)
    return d.case(d.tensor(shape, special=True), d.tensor(slope))


@cases("Clip")
def clip(d):
    bounds = [d.tensor(()) if d.version >= 11 else d.choice(*NUMBERS) for _ in range(2)]
    return d.case(d.tensor(d.shape(), special=True), min=d.maybe(bounds[0]), max=d.maybe(bounds[1]))


def operand_shapes(d):
    """Two shapes, and the attributes that let them broadcast."""
    shape = d.shape()
    if not d.has("broadcast"):
        return d.broadcastable(shape), d.broadcastable(shape), {}
    if not shape or d.flag():
        return shape, shape, {}
    start = d.integer(0, len(shape) - 1)
    if d.flag():
        return shape, shape[start:], {"broadcast": 1}
    return shape, shape[start : d.integer(start, len(shape))], {"broadcast": 1, "axis": start}


@cases("Add", "Sub", "Mul", "And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor")
@cases("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
def binary(d):
    a, b, attributes = operand_shapes(d)
    return d.case(d.tensor(a, special=True), d.tensor(b, special=True), **attributes)


@cases("Div", "Mod")
def division(d):
    a, b, attributes = operand_shapes(d)
    divisor = d.tensor(b, special=True)
    if divisor.dtype in INTEGERS:  # The least integer over -1 overflows, which traps in C.
        divisor = np.where((divisor == 0) | (divisor == -1), 3, divisor)
    elif d.smooth:
        divisor = divisor + np.sign(divisor)
    if d.op == "Mod":
        attributes["fmod"] = 1 if d.dtype() in FLOATS and d.version < 28 else d.flag()
    return d.case(d.tensor(a, special=True), divisor, **attributes)


@cases("Pow")
def power(d):
    a, b, attributes = operand_shapes(d)
    is_float = d.dtype() in FLOATS
    base = d.tensor(a, low=-4 if is_float and not d.smooth else 0.5, special=is_float)
    exponent = d.tensor(b, d.schema.inputs[1].type_str, -3, 3)
    if exponent.dtype in FLOATS and not d.smooth and d.flag():  # As models write it.
        exponent = np.array(d.choice(2, 0.5, -1, -0.5, 3), exponent.dtype)
        attributes = {"broadcast": 1} if d.has("broadcast") else {}
    return d.case(base, exponent, **attributes)


@cases("BitShift")
def bit_shift(d):
    a, b, _ = operand_shapes(d)
    bits = 8 * d.dtype().itemsize
    amount = d.tensor(b, None, -2, bits + 2) if d.version >= 28 else d.tensor(b, None, 0, bits - 1)
    return d.case(d.tensor(a, special=True), amount, direction=d.choice("LEFT", "RIGHT"))


@cases("Max", "Min", "Sum", "Mean")
def variadic(d):
    shape = d.shape()
    shapes = [d.broadcastable(shape) if d.version >= 8 else shape for _ in range(d.integer(1, 4))]
    return d.case(*(d.tensor(shape, special=True) for shape in shapes))


@cases("Where")
def where(d):
    shape = d.shape()
    x, y = (d.tensor(d.broadcastable(shape), "T", special=True) for _ in range(2))
    return d.case(d.tensor(d.broadcastable(shape), bool), x, y)
