"""The table of ops, and the ways in which an op's settings come."""

from collections.abc import Sequence
from typing import Any

from graphrun.importers.converter import fixed
from graphrun.importers.table import OpTable
from graphrun.ir.builder import Var

TABLE = samediff_op = OpTable("SameDiff")


def with_defaults(given: Sequence[Any], *defaults: Any) -> list[Any]:
    """Fill up the `given` arguments with the `defaults` of those that are left off."""
    return [*given[: len(defaults)], *defaults[len(given) :]]


def int_list(operand: Var | None, ints: Sequence[int]) -> list[int]:
    """Read integers from a constant input if there is one, and else from the arguments."""
    return list(ints) if operand is None else [int(n) for n in fixed(operand, "setting").ravel()]
