"""A format's ops: one short function each, which makes builder calls."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

from graphrun.errors import GraphrunError, counted, listing, require
from graphrun.importers.source import SourceNode, with_nested
from graphrun.ir.builder import Builder, Var

_Function = TypeVar("_Function", bound=Callable[..., Any])


class OpTable:
    """`@table("NAME", ...)` adds a function `(b, *inputs, **attributes)` for those ops.

    It gets the attributes that it names as keyword-only parameters, and the SourceNode if it names
    `node`. It returns the output or, for several, a tuple of them. A value is usually a Var, but
    may be any object, such as a list that stands for a table.
    """

    def __init__(self, system: str) -> None:
        self.system = system
        self.functions: dict[str, Callable[..., Any]] = {}

    def __call__(self, *ops: str) -> Callable[[_Function], _Function]:
        def add(function: _Function) -> _Function:
            assert self.functions.keys().isdisjoint(ops), f"one of {ops} is defined twice"
            self.functions |= dict.fromkeys(ops, function)
            return function

        return add

    def check(self, nodes: Sequence[SourceNode]) -> None:
        """Refuse all the ops that have no function, in bodies too, in one message."""
        unknown: dict[str, list[SourceNode]] = {}
        for node in with_nested(nodes):
            if node.op not in self.functions:
                unknown.setdefault(node.op, []).append(node)
        if unknown:
            kinds = ", ".join(
                f"{op!r} ({counted(len(found), 'node')}, first {found[0].name!r})"
                for op, found in unknown.items()
            )
            read = {name for node in nodes if node.op not in unknown for name in node.inputs}
            results = [x for node in nodes if node.op in unknown for x in node.outputs if x in read]
            raise GraphrunError(
                f"it uses {counted(len(unknown), f'{self.system} op')} that graphrun cannot "
                f"import: {kinds}. To take the part that comes before, name a value with --output. "
                "For the part that comes after, use --input"
                + (f" on {listing(results)} or on later values." if results else ".")
            )

    def call(self, b: Builder, node: SourceNode, inputs: Sequence[Any]) -> Any:
        function = self.functions[node.op]
        _check_inputs(function, inputs)
        given = {**node.attributes, "node": node}
        keywords = {}
        for formal in _parameters(function, inspect.Parameter.KEYWORD_ONLY):
            if formal.name in given:
                keywords[formal.name] = given[formal.name]
            else:
                require(formal.default is not formal.empty, f"it lacks {formal.name!r}.")
        return function(b, *inputs, **keywords)


def _check_inputs(function: Callable[..., Any], inputs: Sequence[Any]) -> None:
    """Refuse a node with too many or too few inputs, which Python would call a TypeError."""
    formals = _parameters(function, inspect.Parameter.POSITIONAL_OR_KEYWORD)[1:]
    least = sum(formal.default is formal.empty for formal in formals)
    given = f"it has {counted(len(inputs), 'input')}"
    require(len(inputs) >= least, f"{given}, but needs at least {least}.")
    is_variadic = _parameters(function, inspect.Parameter.VAR_POSITIONAL)
    require(is_variadic or len(inputs) <= len(formals), f"{given}, but takes {len(formals)}.")
    for formal, value in zip(formals, inputs, strict=False):
        is_required = formal.annotation in (Var, "Var")
        require(value is not None or not is_required, f"its input {formal.name!r} is left out.")


@cache
def _parameters(function: Callable[..., Any], kind: int) -> list[inspect.Parameter]:
    formals = inspect.signature(function).parameters.values()
    return [formal for formal in formals if formal.kind == kind]
