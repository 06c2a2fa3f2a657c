"""Elementwise ops of two or more tensors, which broadcast."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from graphrun.errors import GraphrunError, require
from graphrun.ir import Tensor
from graphrun.ops.common import broadcast_shape, choose, normal_axis
from graphrun.ops.registry import Trait, op

Binary = Callable[[Tensor, Tensor], Tensor]


def _binary(name: str, function: Binary, since: int) -> None:
    @op(name, Trait.ELEMENTWISE, since=since, widen=True)
    def apply(a: Tensor, b: Tensor) -> Tensor:
        broadcast_shape(a, b)
        return function(a, b)


def _binary_from_opset_1(name: str, function: Binary) -> None:
    _binary(name, function, since=7)

    @op(name, widen=True)
    def apply_to_aligned(a: Tensor, b: Tensor, *, broadcast: int, axis: int | None) -> Tensor:
        """Before opset 7, only B broadcasts, and only when asked to."""
        if broadcast:
            return function(a, aligned(b, a, axis))
        require(a.shape == b.shape, "before opset 7, unequal shapes need the attribute broadcast=1")
        return function(a, b)


def aligned(small: Tensor, large: Tensor, axis: int | None = None) -> Tensor:
    """`small`, ready to broadcast to `large`. Its axes match those from `axis` on, or the last."""
    if axis is not None and small.size != 1:
        trailing = large.ndim - normal_axis(axis, large.ndim) - small.ndim
        require(trailing >= 0, f"its second input has too many axes to start at axis {axis}")
        small = small.reshape(small.shape + (1,) * trailing)
    if broadcast_shape(large, small) != large.shape:
        raise GraphrunError("its second input must broadcast to the shape of the first")
    return small


def divide(a: Tensor, b: Tensor) -> Tensor:
    """Integer quotients are rounded toward zero."""
    if a.dtype.kind == "f":
        return a / b
    _check_divisor(a, b)
    return (a - np.fmod(a, b)) // b


def _check_divisor(a: Tensor, b: Tensor) -> None:
    require(a.dtype.kind == "f" or a.size == 0 or b.all(), "it divides an integer by zero")


def power(base: Tensor, exponent: Tensor) -> Tensor:
    if exponent.size == 1 and exponent.ndim <= base.ndim and exponent.item() in (2, 3):
        return base * base if exponent.item() == 2 else base * base * base
    if base.dtype.kind == "f":
        if exponent.size == 1 and exponent.item() == 0.5:
            # NumPy would take a root, which keeps the sign of -0 and makes NaN of -inf.
            base = np.where(base == -np.inf, np.inf, base + 0)
        return np.power(base, exponent).astype(base.dtype, copy=False)
    if exponent.dtype.kind != "f":
        return _integer_power(base, exponent)
    whole = exponent.astype(np.int64)
    rounded = np.power(base, exponent, dtype=np.float64).astype(base.dtype)
    return np.where(whole == exponent, _integer_power(base, whole * (whole == exponent)), rounded)


def _integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    """Exact, but for overflow, which wraps. Negative powers are rounded toward zero."""
    negative = exponent < 0
    require(not np.any(negative & (base == 0)), "it raises the integer 0 to a negative power")
    # Only 1 and -1 survive a negative exponent, and for them its parity is all that matters.
    natural = np.where(negative, exponent & 1, exponent).astype(np.uint64)
    result = np.power(base.astype(np.uint64), natural).astype(base.dtype)
    return result * (~negative | (np.abs(base) == 1))


_binary_from_opset_1("Add", np.add)
_binary_from_opset_1("Sub", np.subtract)
_binary_from_opset_1("Mul", np.multiply)
_binary_from_opset_1("Div", divide)
_binary_from_opset_1("Pow", power)
_binary_from_opset_1("Equal", np.equal)
_binary_from_opset_1("Greater", np.greater)
_binary_from_opset_1("Less", np.less)
_binary_from_opset_1("And", np.logical_and)
_binary_from_opset_1("Or", np.logical_or)
_binary_from_opset_1("Xor", np.logical_xor)
_binary("GreaterOrEqual", np.greater_equal, since=12)
_binary("LessOrEqual", np.less_equal, since=12)
_binary("BitwiseAnd", np.bitwise_and, since=18)
_binary("BitwiseOr", np.bitwise_or, since=18)
_binary("BitwiseXor", np.bitwise_xor, since=18)


@op("Mod", Trait.ELEMENTWISE, since=28, widen=True)
def mod(a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    require(fmod in (0, 1), "its fmod must be 0 or 1")
    broadcast_shape(a, b)
    _check_divisor(a, b)
    return np.fmod(a, b) if fmod else np.mod(a, b)


@op("Mod", since=10, widen=True)
def mod_without_floored_floats(a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    require(fmod or a.dtype.kind != "f", "before opset 28, floats need the attribute fmod=1")
    return mod(a, b, fmod=fmod)


@op("BitShift", Trait.ELEMENTWISE, since=11)
def bit_shift(x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    """As in the standard, NumPy shifts every bit out if the amount is negative or too large."""
    broadcast_shape(x, amount)
    shifts: dict[str, Binary] = {"LEFT": np.left_shift, "RIGHT": np.right_shift}
    return choose("direction", direction, shifts)(x, amount)


@op("Where", Trait.ELEMENTWISE, Trait.MOVES, since=9)
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    broadcast_shape(condition, x, y)
    return np.where(condition, x, y)


def _variadic(name: str, function: Callable[[tuple[Tensor, ...]], Tensor], trait: Trait) -> None:
    @op(name, Trait.ELEMENTWISE, trait, since=8, widen=True)
    def apply(*inputs: Tensor) -> Tensor:
        broadcast_shape(*inputs)
        return function(inputs)

    @op(name, widen=True)
    def apply_to_equal_shapes(*inputs: Tensor) -> Tensor:
        require(len({x.shape for x in inputs}) == 1, "before opset 8, its inputs do not broadcast")
        return function(inputs)


_variadic("Max", lambda inputs: reduce(np.maximum, inputs), Trait.EXACT)
_variadic("Min", lambda inputs: reduce(np.minimum, inputs), Trait.EXACT)
_variadic("Sum", lambda inputs: reduce(np.add, inputs), Trait.SUMS)
_variadic("Mean", lambda inputs: reduce(np.add, inputs) / len(inputs), Trait.SUMS)
