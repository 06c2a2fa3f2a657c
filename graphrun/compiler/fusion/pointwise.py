"""The elementwise ops that can join a chain, and the formula that each stands for."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from graphrun.compiler.program.recipes import normalizing_factor
from graphrun.kernels import formulas, maths, powers, trigonometry
from graphrun.kernels.language import Value, where
from graphrun.ops import BoundOp
from graphrun.passes.upgrade import is_upgraded


class Derived(NamedTuple):
    """An operand that is worked out once: `function(*constants, *arguments)`."""

    function: Callable[..., Any]
    constants: tuple[str, ...]
    arguments: tuple[Any, ...]


class IntegerCheck(NamedTuple):
    """The inputs that an op refuses if the first is of integers, and the error's cause."""

    is_bad: Callable[..., Value]
    cause: str


@dataclass(frozen=True)
class Pointwise:
    """How one node is computed.

    `kinds` are the kinds of dtype that its first input may have. `operands` are the formula's
    inputs, by default the node's: each is a value's name, or derived. With an `axis`, a vector
    among the later operands runs along that axis of the first. One that `is_costly` is worth a
    pass of its own rather than being repeated where its result broadcasts.
    """

    formula: Callable[..., Value]
    kinds: str = "f"
    options: Mapping[str, Any] = field(default_factory=dict)
    operands: tuple[str | Derived, ...] | None = None
    axis: int | None = None
    is_costly: bool = False
    takes_dtype: bool = False
    check: IntegerCheck | None = None


def _costly(formula: Callable[..., Value]) -> Pointwise:
    return Pointwise(formula, is_costly=True)


# LLVM takes long over a loop with very many.
_MOST_OPERANDS = 16
_NUMBERS, _ANY = "fiu", "fiub"

# Attributes become options.
_BY_OP: dict[str, Pointwise] = {
    "Add": Pointwise(operator.add, _NUMBERS),
    "Sub": Pointwise(operator.sub, _NUMBERS),
    "Mul": Pointwise(operator.mul, _NUMBERS),
    "Sum": Pointwise(formulas.total),
    "Mean": Pointwise(formulas.mean),
    "Max": Pointwise(formulas.largest, _NUMBERS),
    "Min": Pointwise(formulas.smallest, _NUMBERS),
    "Neg": Pointwise(operator.neg, _NUMBERS),
    "Abs": Pointwise(operator.abs, _NUMBERS),
    "Sign": Pointwise(formulas.sign, _NUMBERS),
    "Equal": Pointwise(formulas.equal, _ANY),
    "Less": Pointwise(operator.lt, _NUMBERS),
    "LessOrEqual": Pointwise(operator.le, _NUMBERS),
    "Greater": Pointwise(operator.gt, _NUMBERS),
    "GreaterOrEqual": Pointwise(operator.ge, _NUMBERS),
    "IsNaN": Pointwise(formulas.is_nan),
    "IsInf": Pointwise(formulas.is_inf),
    "BitwiseAnd": Pointwise(operator.and_, "iu"),
    "BitwiseOr": Pointwise(operator.or_, "iu"),
    "BitwiseXor": Pointwise(operator.xor, "iu"),
    "BitwiseNot": Pointwise(operator.invert, "iu"),
    "BitCast": Pointwise(formulas.bit_cast, _ANY, takes_dtype=True),
    "BitShift": Pointwise(formulas.bit_shift, "iu"),
    "And": Pointwise(operator.and_, "b"),
    "Or": Pointwise(operator.or_, "b"),
    "Xor": Pointwise(operator.xor, "b"),
    "Not": Pointwise(operator.invert, "b"),
    "Where": Pointwise(where, "b"),
    "Floor": Pointwise(formulas.unary, options={"name": "floor"}),
    "Ceil": Pointwise(formulas.unary, options={"name": "ceil"}),
    "Round": Pointwise(formulas.unary, options={"name": "rint"}),
    "Sqrt": _costly(formulas.sqrt),
    "Reciprocal": _costly(formulas.reciprocal),
    "Exp": _costly(maths.exp),
    "Log": _costly(maths.log),
    "Sin": _costly(maths.sin),
    "Cos": _costly(maths.cos),
    "Tan": _costly(maths.tan),
    "Asin": _costly(trigonometry.asin),
    "Acos": _costly(trigonometry.acos),
    "Atan": _costly(trigonometry.atan),
    "Sinh": _costly(trigonometry.sinh),
    "Cosh": _costly(trigonometry.cosh),
    "Asinh": _costly(trigonometry.asinh),
    "Acosh": _costly(trigonometry.acosh),
    "Atanh": _costly(trigonometry.atanh),
    "Expm1": _costly(formulas.expm1),
    "Log1p": _costly(maths.log1p),
    "Erf": Pointwise(formulas.erf, _NUMBERS, is_costly=True),
    "Tanh": _costly(maths.tanh),
    "Sigmoid": _costly(maths.sigmoid),
    "Softplus": _costly(maths.softplus),
    "Mish": _costly(formulas.mish),
    "Swish": _costly(formulas.swish),
    "Elu": _costly(formulas.elu),
    "Selu": _costly(formulas.selu),
    "Celu": _costly(formulas.celu),
    "Softsign": _costly(formulas.softsign),
    "Shrink": Pointwise(formulas.shrink, _NUMBERS),
    "ThresholdedRelu": Pointwise(formulas.thresholded_relu),
    "Clip": Pointwise(formulas.clip, _NUMBERS),
    "Relu": Pointwise(formulas.relu, "fi"),
    "LeakyRelu": Pointwise(formulas.leaky_relu),
    "PRelu": Pointwise(formulas.prelu, _NUMBERS),
    "HardSigmoid": Pointwise(formulas.hard_sigmoid),
    "HardSwish": Pointwise(formulas.hard_swish),
}

Constants = Mapping[str, Any]
Special = Callable[[BoundOp, Constants], Pointwise | None]
_SPECIAL: dict[str, Special] = {}


def pointwise(bound: BoundOp, constants: Constants) -> Pointwise | None:
    node = bound.node
    if not is_upgraded(node) or len(node.outputs) != 1 or len(node.inputs) > _MOST_OPERANDS:
        return None
    if special := _SPECIAL.get(node.full_op):
        return special(bound, constants)
    if (found := _BY_OP.get(node.full_op)) is None:
        return None
    return replace(found, options=bound.attributes) if bound.attributes else found


def elementwise_ops() -> frozenset[str]:
    return frozenset({*_BY_OP, *_SPECIAL})


def _special(name: str) -> Callable[[Special], Special]:
    def register(function: Special) -> Special:
        _SPECIAL[name] = function
        return function

    return register


@_special("Cast")
def _cast(bound: BoundOp, _: Constants) -> Pointwise:
    return Pointwise(formulas.cast, _ANY, takes_dtype=True)


@_special("Gelu")
def _gelu(bound: BoundOp, _: Constants) -> Pointwise:
    return _costly(
        formulas.gelu_tanh if bound.attributes["approximate"] == "tanh" else formulas.gelu
    )


@_special("Div")
@_special("Mod")
def _division(bound: BoundOp, constants: Constants) -> Pointwise:
    divisor = constants.get(bound.node.inputs[1])
    is_safe = isinstance(divisor, np.ndarray) and divisor.dtype.kind in "iu" and divisor.all()
    check = IntegerCheck(powers.is_zero_divisor, "it divides an integer by zero")
    formula = powers.divide if bound.node.op == "Div" else powers.remainder
    options = {} if bound.node.op == "Div" else {"fmod": bound.attributes["fmod"]}
    return Pointwise(formula, _NUMBERS, options, is_costly=True, check=None if is_safe else check)


@_special("Pow")
def _power(bound: BoundOp, constants: Constants) -> Pointwise:
    given = constants.get(bound.node.inputs[1])
    exponent = given.item() if isinstance(given, np.ndarray) and given.size == 1 else None
    cause = "it raises the integer 0 to a negative power"
    check = IntegerCheck(powers.is_zero_to_negative_power, cause)
    if exponent not in (-2, -1, -0.5, 0.5, 1, 2, 3, 4):
        return Pointwise(powers.power, _NUMBERS, is_costly=True, check=check)
    options = {"exponent": float(exponent)}
    return Pointwise(formulas.power, _NUMBERS, options, check=check if exponent < 0 else None)


@_special("BatchNormalization")
def _batch_normalization(bound: BoundOp, constants: Constants) -> Pointwise | None:
    x, *names = bound.node.inputs
    parameters = [constants.get(name) for name in names]
    if bound.attributes.get("training_mode"):
        return None
    vectors = [p for p in parameters if isinstance(p, np.ndarray) and p.ndim == 1]
    if (
        len(vectors) < 4
        or len({p.shape for p in vectors}) > 1
        or any(p.dtype != "f4" for p in vectors)
    ):
        return None
    scale, bias, mean, variance = names
    factor = Derived(normalizing_factor, (scale, variance), (bound.attributes["epsilon"],))
    return Pointwise(formulas.standardize, operands=(x, mean, factor, bias), axis=1)


@_special("QuantizeLinear")
def _quantize(bound: BoundOp, constants: Constants) -> Pointwise | None:
    if bound.attributes.get("block_size") or bound.attributes.get("precision"):
        return None
    scale, axis = constants.get(bound.node.inputs[1]), bound.attributes.get("axis", 1)
    is_tame = (
        isinstance(scale, np.ndarray)
        and scale.dtype == "f4"
        and bool(np.all((scale > 1e-15) & (scale < 1e15)))
    )
    return Pointwise(formulas.quantize, "fi", {"tame": is_tame}, axis=axis, takes_dtype=True)


@_special("DequantizeLinear")
def _dequantize(bound: BoundOp, _: Constants) -> Pointwise | None:
    if bound.attributes.get("block_size"):
        return None
    return Pointwise(formulas.dequantize, "iu", axis=bound.attributes.get("axis", 1))


@_special("com.microsoft.QLinearAdd")
@_special("com.microsoft.QLinearMul")
def _qlinear(bound: BoundOp, _: Constants) -> Pointwise:
    return Pointwise(formulas.quantized_binary, "iu", {"adds": bound.node.op == "QLinearAdd"})
