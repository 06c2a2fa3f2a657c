"""A model's engines: one for each choice of inputs and outputs, all on the same weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from graphrun.concurrency import cached_property, fork_guard
from graphrun.ir import Graph, Tensor, Value
from graphrun.ir.ownership import owned, owners
from graphrun.ir.timing import Timing
from graphrun.limits import collector_paused
from graphrun.model.contents import ModelContents
from graphrun.passes.interface import specialized

if TYPE_CHECKING:
    from graphrun.compiler import CompiledModel
    from graphrun.interpreter import Interpreter

_MOST_ENGINES = 16


class Engine(Protocol):
    """Runs one graph. Both the compiled and the numpy engine provide this."""

    def run(self, feeds: Mapping[str, Value]) -> list[Value]: ...

    def profile(self, feeds: Mapping[str, Value]) -> list[Timing]: ...

    def listing(self) -> list[str]: ...


def no_attempt(_: object) -> None:
    """Stand in for `CompiledEngine.attempt`, and decline."""


class Engines:
    """Makes and caches a model's engines. Call it with the outputs and the inputs of a run.

    `attempts` has, by outputs, the newest engine's way to check and run in machine code.
    """

    def __init__(
        self, loaded: ModelContents, compiles: bool, threads: int | None, exact: bool
    ) -> None:
        self._loaded, self._compiles, self._settings = loaded, compiles, (threads, exact)
        self._engines: dict[tuple[tuple[str, ...], frozenset[str]], Engine] = {}
        self.attempts: dict[tuple[str, ...], Callable[[Any], Any]] = {}
        self._constants: dict[str, Tensor] = {}

    def __call__(self, outputs: tuple[str, ...], feeds: Mapping[str, Value]) -> Engine:
        key = outputs, frozenset(feeds)
        if (engine := self._engines.get(key)) is None:
            with fork_guard(), collector_paused():
                self._loaded.check_weights()
                part = specialized(self._loaded.graph, *key)
                engine = (self._compiles and self._compiled.engine(part)) or self._interpreted(part)
            self._engines = dict([*self._engines.items(), (key, engine)][-_MOST_ENGINES:])
            if self._loaded.limits.timeout is None:  # An attempt starts no clock.
                pairs = self._engines.items()
                self.attempts = {key[0]: getattr(x, "attempt", no_attempt) for key, x in pairs}
        return engine

    @cached_property
    def _compiled(self) -> CompiledModel:
        from graphrun.compiler import CompiledModel

        return CompiledModel(self._loaded.graph, self._loaded.cache_key(), *self._settings)

    def _interpreted(self, part: Graph) -> Engine:
        """Return a numpy engine for `part`, on constants that all such engines share."""
        from graphrun.interpreter import Interpreter, loaded_constant

        for name in part.constants.keys() - self._constants.keys():
            self._constants[name] = loaded_constant(part.constants[name])
        constants = {name: self._constants[name] for name in part.constants}
        return _NumpyEngine(Interpreter(replace(part, constants=constants)))


class _NumpyEngine:
    """The interpreter as an `Engine`, whose results belong to the caller."""

    def __init__(self, interpreter: Interpreter) -> None:
        self._interpreter = interpreter

    def run(self, feeds: Mapping[str, Value]) -> list[Value]:
        taken = owners(feeds.values())
        return [owned(value, taken) for value in self._interpreter.run(_dense(feeds))]

    def profile(self, feeds: Mapping[str, Value]) -> list[Timing]:
        return self._interpreter.profile(_dense(feeds))

    def listing(self) -> list[str]:
        return ["The numpy engine runs the graph as written, and has no program."]


def _dense(feeds: Mapping[str, Value]) -> dict[str, Value]:
    """Bring inputs into C order, since NumPy's order of summing follows the layout."""
    return {n: np.asarray(x, order="C") if type(x) is np.ndarray else x for n, x in feeds.items()}
