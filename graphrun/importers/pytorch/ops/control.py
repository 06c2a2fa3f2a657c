"""Assertions, `cond`, `while_loop`, `scan` and `map`. A body gets all that it reads as inputs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from graphrun.errors import require
from graphrun.importers import control
from graphrun.importers.complex_values import Complex
from graphrun.importers.converter import Converter, rank_of
from graphrun.importers.pytorch.calls import AtenCall
from graphrun.importers.pytorch.ops import common as c
from graphrun.importers.pytorch.ops.table import TABLE
from graphrun.importers.source import SourceGraph
from graphrun.ir.builder import Var


def _arguments(call: AtenCall, inputs: Sequence[Any], *kinds: Any) -> list[Any]:
    """Each is of its kind. Numbers in a list of operands stay numbers until a body takes them."""
    given = list(call.given(inputs).values())
    fits = len(given) == len(kinds) and all(map(isinstance, given, kinds))
    require(fits, "its arguments are not those of torch 2.9 to 2.13.")
    return given


def _run(b: Converter, body: SourceGraph, *operands: Any) -> list[Var]:
    return b.inline(body, *(x if isinstance(x, Complex) else c.tensor(b, x) for x in operands))


@TABLE("graphrun.assert")
def assertion(
    b: Converter, condition: Var, passed: Var | None = None, *, is_error_code: bool = False
) -> Var:
    """Give 0. ONNX has no assertion, so a false condition makes an index that is out of range.

    Error codes, such as LAPACK's `info`, pass if all are 0.
    """
    axes = range(rank_of(condition))
    if is_error_code:
        flag = b.Equal(c.total(b, abs(condition), axes), 0)
    else:
        flag = c.squeeze(b, c.truth(condition), axes)
    return b.Gather([0], b.Where(flag, b.constant(0) if passed is None else passed, 1))


@TABLE("graphrun.checked")
def checked(b: Converter, x: Any, passed: Var) -> Any:
    """Give `x`, in a way that needs the assertions' result."""
    if isinstance(x, Complex):
        return Complex(checked(b, x.real, passed), x.imag)
    return b.Gather(b.Unsqueeze(x, [0]), passed)


@TABLE("higher_order.cond")
def cond(b: Converter, *inputs: Any, call: AtenCall) -> tuple[Var, ...]:
    flag, *bodies, operands = _arguments(call, inputs, Var | bool, SourceGraph, SourceGraph, list)
    then, otherwise = (partial(_run, b, body, *operands) for body in bodies)
    return control.branch(b, c.truth(c.tensor(b, flag)), then, otherwise)


@TABLE("higher_order.while_loop")
def while_loop(b: Converter, *inputs: Any, call: AtenCall) -> tuple[Var, ...]:
    test, body, carried, others = _arguments(call, inputs, SourceGraph, SourceGraph, list, list)
    return control.while_loop(
        b,
        lambda *values: _run(b, test, *values, *others)[0],
        lambda *values: _run(b, body, *values, *others),
        [c.tensor(b, x) for x in carried],
    )


def _over_rows(b: Converter, body: SourceGraph, states: Any, rows: Any, others: Any) -> Any:
    """The body gets the states and a row of each of `rows`. Its further results are stacked."""
    require(rows and isinstance(rows[0], Var), "it has no tensor to step through.")
    length = c.size(b, rows[0], 0)

    def step(at: Var, *values: Var) -> list[Var]:
        return [at + 1, *_run(b, body, *values, *(b.Gather(x, at) for x in rows), *others)]

    return control.while_loop(b, lambda at, *_: at < length, step, [b.constant(0), *states])[1:]


@TABLE("higher_order.scan")
def scan(b: Converter, *inputs: Any, call: AtenCall) -> tuple[Var, ...]:
    return _over_rows(b, *_arguments(call, inputs, SourceGraph, list, list, list))


@TABLE("higher_order.map_impl")
def map_(b: Converter, *inputs: Any, call: AtenCall) -> tuple[Var, ...]:
    body, rows, others = _arguments(call, inputs, SourceGraph, list, list)
    return _over_rows(b, body, [], rows, others)
