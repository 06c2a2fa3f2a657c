"""Ops that run other subgraphs. `dataflow` has made the variables their last values."""

from graphrun.errors import require
from graphrun.importers.control import branch, while_loop
from graphrun.importers.converter import Converter
from graphrun.importers.source import SourceGraph
from graphrun.importers.tflite.ops.table import tflite_op
from graphrun.ir.builder import Var

Bodies = tuple[SourceGraph, ...]


@tflite_op("IF")
def if_(b: Converter, condition: Var, *values: Var, bodies: Bodies) -> tuple[Var, ...]:
    then, otherwise = bodies
    return branch(
        b, condition, lambda: b.inline(then, *values), lambda: b.inline(otherwise, *values)
    )


@tflite_op("WHILE")
def while_(b: Converter, *initial: Var, bodies: Bodies) -> tuple[Var, ...]:
    test, body = bodies

    def condition(*values: Var) -> Var:
        going, *variables = b.inline(test, *values)
        pairs = zip(variables[::-1], values[::-1], strict=False)
        require(all(new is old for new, old in pairs), "its condition assigns to a variable.")
        return going

    return while_loop(b, condition, lambda *values: b.inline(body, *values), initial)


@tflite_op("STABLEHLO_COMPOSITE")
def composite(b: Converter, *values: Var, bodies: Bodies) -> tuple[Var, ...]:
    return tuple(b.inline(bodies[0], *values))


@tflite_op("READ_VARIABLE", "DENSIFY")
def pass_through(b: Converter, x: Var) -> Var:
    """Pass a value on. The reader has already resolved variables and made weights dense."""
    return x
