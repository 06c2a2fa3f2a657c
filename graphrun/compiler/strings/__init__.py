"""Keeps strings and maps out of a program, so that all of it is machine code.

Python turns the string inputs into integer codes before the program runs, and afterwards makes
labels of codes, and maps of scores.
"""

from __future__ import annotations

import pickle
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from graphrun.compiler.engine import CompiledEngine
from graphrun.compiler.program import store
from graphrun.compiler.program.blocks import Block
from graphrun.compiler.strings.codes import ML, MOVERS, UNKNOWN, CodedGraph, on_codes
from graphrun.concurrency import fork_guard
from graphrun.errors import GraphrunError, LimitError, require
from graphrun.formats.tensors.arrays import plain_strings
from graphrun.ir import Graph, Node, Tensor, TensorType, Type, Value, pruned
from graphrun.ir.dtypes import STRING
from graphrun.ir.pickling import dumped
from graphrun.ir.timing import Timing
from graphrun.kernels import cache

REASON = "kernels hold no strings or maps"
# An attempt that fails has encoded its strings in vain, so it takes no more of them.
_FEW = 32
_INT64, _FLOAT = np.dtype(np.int64), np.dtype(np.float32)
# The ops whose output is strings, if that is what they are given.
_TEXT_OPS = {*MOVERS, "StringConcat", "StringNormalizer", "com.microsoft.Tokenizer"}


class _PythonStep(NamedTuple):
    """A node with one output, and the function that computes it, with no checks of its own."""

    node: Node
    function: Callable[..., Value]


class StringEngine:
    """Runs `graph` as the steps `before`, then a compiled `core`, and then the steps `after`."""

    def __init__(
        self, graph: Graph, core: Graph, engine: CompiledEngine, steps: Sequence[list[_PythonStep]]
    ) -> None:
        self._graph, self._core, self._engine = graph, core, engine
        self._before, self._after = steps
        read = {name for step in self._before for name in step.node.reads}
        self._constants = {name: graph.constants[name] for name in read & graph.constants.keys()}
        # Whether anything but an input's encoder reads strings.
        self._needs_strings = not read.isdisjoint(core.inputs) or not read.issubset(graph.inputs)

    @property
    def blocks(self) -> list[Block]:
        return self._engine.blocks

    def attempt(self, feeds: Any) -> list[Value] | Callable[[], list[Value]] | None:
        """Do what `CompiledEngine.attempt` does, if the inputs hold only a few strings."""
        if type(feeds) is not dict or len(feeds) != len(self._graph.inputs) or self._needs_strings:
            return None
        strings, values = {}, feeds.copy()
        for node, encode in self._before:
            x = values.pop(name := node.inputs[0], None)
            if type(x) is not np.ndarray or x.size > _FEW or (x := plain_strings(x)) is None:
                return None
            strings[name], values[node.outputs[0]] = x, encode(x)
        if (outcome := self._engine.attempt(values)) is None:
            return None
        if not isinstance(outcome, list):
            return partial(self._explained, feeds | strings, lambda: self._finished(outcome()))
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
            interpreter.run(dict(feeds))
            raise

    def profile(self, feeds: Mapping[str, Value]) -> list[Timing]:
        timings: list[Timing] = []
        self.run(feeds, timings)
        return timings

    def listing(self) -> list[str]:
        def lines(when: str, steps: list[_PythonStep]) -> list[str]:
            nodes = (step.node for step in steps)
            return [f"{when}: {n.outputs[0]} = {n.full_op}({', '.join(n.inputs)})" for n in nodes]

        return [
            *lines("before", self._before),
            *lines("after", self._after),
            *self._engine.listing(),
        ]


def _run_steps(
    steps: list[_PythonStep], values: dict[str, Any], timings: list[Timing] | None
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
        coded = on_codes(graph)
        before, core, after = _split(coded)
        is_plain = coded.graph is graph and not after
        functions = {} if is_plain else _functions(graph, coded, [*before, *after], key)
    except LimitError:
        raise
    except (GraphrunError, TypeError, LookupError):  # A node is faulty, and the compiler says how.
        is_plain = True
    if is_plain:
        return compiled(graph)
    steps = [[_PythonStep(node, functions[node]) for node in nodes] for nodes in (before, after)]
    return StringEngine(graph, core, compiled(core), steps)


def _split(coded: CodedGraph) -> tuple[Sequence[Node], Graph, Sequence[Node]]:
    """The nodes that lead from inputs to their codes, the core, and the nodes that end a run."""
    graph, types = coded.graph, dict(coded.graph.types)
    strings = {name for name in graph.inputs if _holds_strings(types.get(name))}
    early, codes = list[Node](), list[str]()
    for node in graph.nodes if coded.encoders else ():
        varying = [
            name for name in node.reads if not isinstance(graph.constants.get(name), np.ndarray)
        ]
        if node in coded.encoders and (node.inputs[0] in strings or node.inputs[0] in graph.inputs):
            early.append(node)
            codes += node.outputs
            types[codes[-1]] = TensorType(_INT64, getattr(types.get(node.inputs[0]), "shape", None))
        elif node.full_op in _TEXT_OPS and len(node.outputs) == 1 and strings >= {*varying} > set():
            early.append(node)
            strings.update(node.outputs)
    before = pruned(replace(graph, nodes=tuple(early)), codes).nodes
    after = [
        node
        for node in graph.nodes
        if (node in coded.decoders or node.full_op == f"{ML}.ZipMap")
        and graph.consumers.keys().isdisjoint(node.outputs)
    ]
    if not (before or after):
        return (), graph, ()
    made = {name for node in after for name in node.outputs}
    outputs = [name for name in graph.outputs if name not in made]
    outputs += [name for node in after for name in node.inputs if name not in outputs]
    outside = {*before, *after}
    nodes = tuple(node for node in graph.nodes if node not in outside)
    core = pruned(replace(graph, nodes=nodes, inputs=(), types=types), outputs)
    return before, replace(core, inputs=core.captures), after


def _holds_strings(declared: Type | None) -> bool:
    return isinstance(declared, TensorType) and declared.dtype == STRING


def _functions(
    graph: Graph, coded: CodedGraph, nodes: Sequence[Node], key: str
) -> dict[Node, Callable[..., Value]]:
    """The function that computes each node. It raises if any node of `graph` is faulty."""
    ops = [node for node in nodes if node not in coded.encoders and node not in coded.decoders]
    # Binding needs onnx, which takes longer to import than all the rest of a start.
    if (data := cache.read(key := store.program_key(key, "strings"))) is None:
        cache.write(key, data := dumped(_keywords(graph, ops)))
    strings = np.array([*coded.vocabulary], STRING)
    encode, decode = partial(_encoded, coded.vocabulary.get), strings.take
    functions = {node: encode if node in coded.encoders else decode for node in nodes}
    if ops:
        from graphrun.ops import find_op

        for node, keywords in zip(ops, pickle.loads(data), strict=True):
            definition = find_op(node)
            assert definition is not None
            functions[node] = partial(definition.function, **keywords)
    return functions


def _keywords(graph: Graph, ops: Sequence[Node]) -> list[dict[str, Any]]:
    """Check all of the graph's nodes, and give the keywords that some are called with."""
    from graphrun.ops import BoundOp

    bound = {node: BoundOp(node) for node in graph.nodes}
    for node in ops:
        given = _FLOAT if node.op == "ZipMap" else STRING
        dtypes = (getattr(graph.constants.get(name), "dtype", given) for name in node.inputs)
        bound[node].check_dtypes(tuple(dtypes))
    return [bound[node].keywords(bound[node].op.function, cache={}) for node in ops]


def _encoded(code_of: Callable[[str, int], int], x: Tensor) -> Tensor:
    """Each string's code."""
    require(x.dtype.hasobject, "its input must be strings")
    if x.size == 1:
        return np.array(code_of(x.item(), UNKNOWN), _INT64, ndmin=x.ndim)
    return np.fromiter(map(code_of, x.flat, repeat(UNKNOWN)), _INT64, x.size).reshape(x.shape)
