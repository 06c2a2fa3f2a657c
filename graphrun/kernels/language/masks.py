"""Loops over the lanes in which a comparison holds."""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from graphrun.kernels.language.control import loop_while
from graphrun.kernels.language.emitter import WORD, emit, intrinsic
from graphrun.kernels.language.values import INT, Value, Variable


def count_true(mask: Value) -> Value:
    """Return how many lanes of a bool vector are true."""
    return _as_bits(mask).apply("ctpop")


@contextmanager
def true_lanes(mask: Value) -> Iterator[Value]:
    """Emit a loop over the numbers of a bool vector's true lanes, in rising order."""
    bits = Variable(_as_bits(mask))
    with loop_while(lambda: bits.differs(0)):
        yield Value(intrinsic("cttz.{0}", WORD, bits.ir, ir.IntType(1)(1)), INT)
        bits.set(bits & (bits - 1))


def _as_bits(mask: Value) -> Value:
    return Value(emit().zext(emit().bitcast(mask.ir, ir.IntType(mask.lanes)), WORD), INT)
