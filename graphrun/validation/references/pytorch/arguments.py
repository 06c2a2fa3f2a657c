"""Match a graph's inputs to the arguments of a module's `forward`."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from inspect import Parameter
from itertools import combinations, islice, takewhile
from typing import Any

import torch

_MOST_BINDINGS = 16


@dataclass(frozen=True)
class Binding:
    """One way to call a module. The last inputs go by these `keywords`, the others by position."""

    inputs: tuple[str, ...]
    keywords: tuple[str, ...] = ()

    def split(self, values: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """One value for each input, as `args` and `kwargs`."""
        count = len(self.inputs) - len(self.keywords)
        return values[:count], dict(zip(self.keywords, values[count:], strict=True))

    def __str__(self) -> str:
        args, kwargs = self.split(self.inputs)
        named = (f"{keyword}={name}" for keyword, name in kwargs.items())
        return f"`forward({', '.join((*args, *named))})`"


class ForwardSignature:
    """The parameters of a module's `forward`."""

    def __init__(self, module: Any) -> None:
        self._parameters = _parameters(module.forward)
        self._positional = self._names(Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
        self._keywords = self._names(Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)

    def bindings(self, inputs: tuple[str, ...]) -> list[Binding]:
        """The calls that an export with these inputs may stand for, the likeliest first.

        There is only one if each input is named after an argument.
        """
        if set(inputs) <= set(self._keywords):
            return [self._binding(inputs, inputs)]
        return list(islice(dict.fromkeys(self._guesses(inputs)), _MOST_BINDINGS))

    def _guesses(self, inputs: tuple[str, ...]) -> Iterator[Binding]:
        named = list(takewhile(self._keywords.__contains__, inputs[::-1]))[::-1]
        count = len(inputs) - len(named)
        if set(named).isdisjoint(self._positional[:count]) and count <= len(self._positional):
            yield self._binding(inputs, (*self._positional[:count], *named))
        yield Binding(inputs)
        if self._names(Parameter.VAR_KEYWORD):
            yield Binding(inputs, inputs)
            yield Binding(inputs, inputs[len(self._positional) :])
        # The export may have skipped optional arguments. Exporters keep the others in order.
        required = {each.name for each in self._parameters if each.default is each.empty}
        for chosen in islice(combinations(self._keywords, len(inputs)), 1000):
            pairs = zip(inputs, chosen, strict=True)
            keeps_names = all(name == to or name not in self._keywords for name, to in pairs)
            if keeps_names and required.intersection(self._keywords) <= set(chosen):
                yield self._binding(inputs, chosen)

    def _binding(self, inputs: tuple[str, ...], targets: Sequence[str]) -> Binding:
        """Arguments that are in their place go by position, as hooks look for them in `args`."""
        pairs = zip(targets, self._positional, strict=False)
        count = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        return Binding(inputs, tuple(targets[count:]))

    def _names(self, *kinds: object) -> list[str]:
        return [each.name for each in self._parameters if each.kind in kinds]


def _parameters(forward: Any) -> list[Parameter]:
    if not isinstance(forward, torch.ScriptMethod):
        return list(inspect.signature(forward).parameters.values())
    return [
        Parameter(
            each.name,
            Parameter.KEYWORD_ONLY if each.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
            default=each.default_value if each.has_default_value() else Parameter.empty,
        )
        for each in forward.schema.arguments[1:]
    ]
