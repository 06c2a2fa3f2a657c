"""Calls between our machine code and the system's, in the target's calling convention."""

from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir

from graphrun.kernels.language import INT, Number, Pointer, Value
from graphrun.kernels.language.emitter import WORD, emit, system_convention
from graphrun.kernels.language.values import as_value


class Routine(NamedTuple):
    """A function that a host calls. It takes words and returns one."""

    function: Callable[..., Value]


def words_at(address: Value) -> Pointer:
    """Return a pointer to the 64-bit words at an address."""
    return Pointer.at(address, INT)


def call_system(address: Value, *arguments: Number) -> Value:
    """Call a C function that takes words. Cut the result to the width that it really has."""
    kind = ir.FunctionType(WORD, [WORD] * len(arguments))
    function = emit().inttoptr(address.ir, kind.as_pointer())
    words = [as_value(argument, INT).ir for argument in arguments]
    return Value(emit().call(function, words, cconv=system_convention()), INT)
