"""The table of ops, and the ways in which an op's settings come."""

from collections.abc import Sequence
from typing import Any

from graphrun.importers.converter import fixed
from graphrun.importers.table import OpTable
from graphrun.ir.builder import Var

TABLE = samediff_op = OpTable("SameDiff")


def padded(given: Sequence[Any], *defaults: Any) -> list[Any]:
    """One argument for each of `defaults`, which stand for those that are left off."""
    return [*given[: len(defaults)], *defaults[len(given) :]]


def listed(operand: Var | None, ints: Sequence[int]) -> list[int]:
    """Integers that come as a constant input if there is one, and else as arguments."""
    return list(ints) if operand is None else [int(n) for n in fixed(operand, "setting").ravel()]
