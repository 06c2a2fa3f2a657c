"""Branches and loops, whose bodies are functions of Vars."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from graphrun.errors import require
from graphrun.inference.facts import either
from graphrun.ir import TensorType, Type
from graphrun.ir.builder import Builder, Var

COUNTER, FLAG = TensorType(np.dtype(np.int64), ()), TensorType(np.dtype(bool), ())


def branch(
    b: Builder,
    condition: Var,
    then: Callable[[], Sequence[Var]],
    otherwise: Callable[[], Sequence[Var]],
) -> tuple[Var, ...]:
    """Make an If of two functions. A constant condition calls only the one that it picks."""
    if condition.constant is not None:
        return tuple((then if condition.constant.item() else otherwise)())
    first, second = b.subgraph(then), b.subgraph(otherwise)
    count = len(first.outputs)
    require(count == len(second.outputs), "its branches give different numbers of values.")
    return b.If(_scalar(b, condition), then_branch=first, else_branch=second, outputs=count)


def while_loop(
    b: Builder,
    condition: Callable[..., Var],
    body: Callable[..., Sequence[Var]],
    initial: Sequence[Var],
) -> tuple[Var, ...]:
    """Make a Loop. Its body is built again until the types of its values hold in every turn.

    A value that it hands on untouched is not carried, and so stays a constant if it is one.
    Any further results of the body are stacked over the turns, and follow the final values.
    """
    carried: dict[int, Type | None] = {}
    following: dict[int, Type | None] = {}

    def turn(_count: Var, _going: Var, *current: Var) -> list[Var]:
        values = _merged(initial, carried, current)
        given = body(*values)
        require(len(given) >= len(values), "its body gives too few values.")
        results, scanned = given[: len(values)], given[len(values) :]
        for at, (old, new) in enumerate(zip(values, results, strict=True)):
            if at in carried or new.name != old.name:
                following[at] = either(old.type, new.type)
        return [_scalar(b, condition(*results)), *(results[at] for at in carried), *scanned]

    def trial(*values: Var) -> list[Var]:
        """Find what changes. No value is constant here, so none can rule out a branch."""
        for at, (old, new) in enumerate(zip(values, body(*values), strict=False)):
            if new.name != old.name:
                carried[at] = either(old.type, new.type)
        return []

    b.subgraph(trial, *(value.type for value in initial))
    graph = b.subgraph(turn, COUNTER, FLAG, *carried.values())
    while following != carried:
        carried |= following
        graph = b.subgraph(turn, COUNTER, FLAG, *carried.values())
    if not (count := len(graph.outputs) - 1):
        return tuple(initial)
    going = _scalar(b, condition(*initial))
    ends = b.Loop(None, going, *(initial[at] for at in carried), body=graph, outputs=count)
    return (*_merged(initial, carried, ends[: len(carried)]), *ends[len(carried) :])


def _merged(initial: Sequence[Var], places: Iterable[int], values: Sequence[Var]) -> list[Var]:
    changed = dict(zip(places, values, strict=True))
    return [changed.get(at, value) for at, value in enumerate(initial)]


def _scalar(b: Builder, condition: Var) -> Var:
    return condition if condition.rank == 0 else b.Reshape(condition, np.zeros(0, np.int64))
