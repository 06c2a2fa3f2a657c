"""What these lowerings share."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar

from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import NARROW_FLOATS
from graphrun.ops.portable import widened
from graphrun.ops.registry import OpDefinition
from graphrun.ops.signature import signature

Lowering = TypeVar("Lowering", bound=Callable[..., Any])


def lowering(op: OpDefinition[..., Any]) -> Callable[[Lowering], Lowering]:
    """Register a lowering that, like the op, computes 16-bit floats in float32 and rounds once."""

    def register(lower: Lowering) -> Lowering:
        @wraps(lower)
        def in_float32(b: Builder, *inputs: Var | None, **attributes: Any) -> list[Var]:
            formals = signature(op, op.since)
            narrow = {
                formals.input(at).group: x.dtype
                for at, x in enumerate(inputs)
                if x is not None and x.dtype in NARROW_FLOATS and formals.input(at).group
            }
            result = lower(b, *(None if x is None else widened(x) for x in inputs), **attributes)
            return [
                y.astype(narrow[group]) if (group := formals.output(at).group) in narrow else y
                for at, y in enumerate([result] if isinstance(result, Var) else result)
            ]

        op.lowering(in_float32)
        return lower

    return register


def with_absent(inputs: Sequence[Var | None], count: int) -> tuple[Any, ...]:
    """The first `count` of a node's inputs, with None for those that it does not list."""
    return (*inputs, *[None] * count)[:count]
