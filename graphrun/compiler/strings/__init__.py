"""Keeps strings and maps out of a program, so that all of it is machine code.

Python turns the string inputs into integer codes before the program runs, and afterwards makes
labels of codes, and maps of scores.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from graphrun.compiler.engine import CompiledEngine
from graphrun.compiler.program.blocks import Block
from graphrun.compiler.strings.codes import on_codes
from graphrun.compiler.strings.steps import PythonStep, python_steps, split
from graphrun.concurrency import fork_guard
from graphrun.errors import GraphrunError, LimitError
from graphrun.formats.inputs.feeds import checked_feeds
from graphrun.formats.storage.mapping import resident
from graphrun.formats.tensors.arrays import plain_strings
from graphrun.ir import Graph, Value
from graphrun.ir.dtypes import STRING
from graphrun.ir.timing import Timing

REASON = "kernels hold no strings or maps"
# An attempt that fails has encoded its strings in vain, so it takes no more as objects.
_FEW = 32


class StringEngine:
    """Runs `graph` as the steps `before`, then a compiled `core`, and then the steps `after`."""

    def __init__(
        self,
        graph: Graph,
        core: Graph,
        engine: CompiledEngine,
        before: list[PythonStep],
        after: list[PythonStep],
    ) -> None:
        self._graph, self._core, self._engine = graph, core, engine
        self._before, self._after = before, after
        read = {name for step in self._before for name in step.node.reads}
        self._constants = {
            name: resident(value)
            for name in read
            if isinstance(value := graph.constants.get(name), np.ndarray)
        }
        # Whether anything but an input's encoder reads strings.
        self._needs_strings = not read.isdisjoint(core.inputs) or any(
            step.node.op != "LabelEncoder" for step in before
        )

    @property
    def blocks(self) -> list[Block]:
        return self._engine.blocks

    def attempt(self, feeds: Any) -> list[Value] | Callable[[], list[Value]] | None:
        """Do what `CompiledEngine.attempt` does, if strings need only be looked up."""
        if type(feeds) is not dict or len(feeds) != len(self._graph.inputs) or self._needs_strings:
            return None
        values = feeds.copy()
        for node, encode in self._before:
            if type(x := values.pop(node.inputs[0], None)) is not np.ndarray:
                return None
            if x.dtype.kind != "U" and (x.size > _FEW or plain_strings(x) is None):
                return None
            values[node.outputs[0]] = encode(x)
        if (outcome := self._engine.attempt(values)) is None:
            return None
        if not isinstance(outcome, list):
            return partial(self._explained, feeds.copy(), lambda: self._finished(outcome()))
        try:
            return self._finished(outcome)
        except GraphrunError:  # A whole run says where.
            return None

    def run(self, feeds: Mapping[str, Value], timings: list[Timing] | None = None) -> list[Value]:
        """Return the outputs for checked feeds. Given `timings`, add each step's time to it."""

        def run() -> list[Value]:
            values = {**self._constants, **feeds}
            _run_steps(self._before, values, timings)
            inputs = {name: values[name] for name in self._core.inputs}
            return self._finished(self._engine.run(inputs, timings), timings)

        return self._explained(feeds, run)

    def _finished(self, results: list[Value], timings: list[Timing] | None = None) -> list[Value]:
        """The graph's outputs, from the core's."""
        if not self._after:
            return results
        values = dict(zip(self._core.outputs, results))  # noqa: B905  The keyword is slow.
        _run_steps(self._after, values, timings)
        return [values[name] for name in self._graph.outputs]

    def _explained(self, feeds: Mapping[str, Value], run: Callable[[], list[Value]]) -> list[Value]:
        """Call `run`. Its errors would speak of codes, so the numpy engine gets to word them."""
        try:
            return run()
        except LimitError:
            raise
        except Exception:
            with fork_guard():
                from graphrun.interpreter import Interpreter

                interpreter = Interpreter(self._graph)
            interpreter.run(checked_feeds(self._graph, feeds))
            raise

    def profile(self, feeds: Mapping[str, Value]) -> list[Timing]:
        timings: list[Timing] = []
        self.run(feeds, timings)
        return timings

    def listing(self) -> list[str]:
        def lines(when: str, steps: list[PythonStep]) -> list[str]:
            nodes = (step.node for step in steps)
            return [f"{when}: {n.outputs[0]} = {n.full_op}({', '.join(n.inputs)})" for n in nodes]

        return [
            *lines("before", self._before),
            *lines("after", self._after),
            *self._engine.listing(),
        ]


def _run_steps(
    steps: list[PythonStep], values: dict[str, Any], timings: list[Timing] | None
) -> None:
    for node, function in steps:
        began = timings is not None and time.perf_counter()
        value = function(*map(values.get, node.inputs))
        values[node.outputs[0]] = np.array(value, STRING) if type(value) is str else value
        if timings is not None:
            timings.append(Timing((node,), "numpy", began, time.perf_counter() - began, REASON))


def engine_for(
    graph: Graph, key: str, compiled: Callable[[Graph], CompiledEngine]
) -> CompiledEngine | StringEngine:
    """Return `compiled(graph)`, or that of the graph's numeric core. `key` identifies the graph."""
    try:
        before, core, after = split(coded := on_codes(graph))
        steps = None if core is graph else python_steps(graph, coded, [*before, *after], key)
    except LimitError:
        raise
    except (GraphrunError, TypeError, LookupError):  # A node is faulty, and the compiler says how.
        steps = None
    if steps is None:
        return compiled(graph)
    return StringEngine(graph, core, compiled(core), steps[: len(before)], steps[len(before) :])
