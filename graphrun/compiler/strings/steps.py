"""Splits a graph on codes into a numeric core, and the steps that Python takes around it."""

import math
import pickle
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from graphrun.compiler.program import store
from graphrun.compiler.strings.codes import ML, MOVERS, UNKNOWN, CodedGraph
from graphrun.errors import require
from graphrun.ir import Graph, Node, Tensor, TensorType, Type, Value, pruned
from graphrun.ir.dtypes import STRING
from graphrun.ir.pickling import dumped
from graphrun.kernels import cache

_INT64, _FLOAT = np.dtype(np.int64), np.dtype(np.float32)
_TOKENIZER = "com.microsoft.Tokenizer"
# The ops whose output is strings, if that is what they are given.
_TEXT_OPS = {*MOVERS, "StringConcat", "StringNormalizer", _TOKENIZER}


class PythonStep(NamedTuple):
    """A node with one output, and a function that computes it but does not word its errors."""

    node: Node
    function: Callable[..., Value]


class _OpCall(NamedTuple):
    """Where an op is defined, and its keywords for one node."""

    module: str
    name: str
    keywords: dict[str, Any]


def split(coded: CodedGraph) -> tuple[Sequence[Node], Graph, Sequence[Node]]:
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
    return _with_fused_tokenizers(before, coded), replace(core, inputs=core.captures), after


def _with_fused_tokenizers(nodes: Sequence[Node], coded: CodedGraph) -> list[Node]:
    """Have a Tokenizer give codes, if only its encoder reads its tokens."""
    graph, absorbed, fused = coded.graph, set[Node](), []
    for node in nodes:
        if node.full_op == _TOKENIZER and node.outputs[0] not in graph.outputs:
            reader, *others = graph.consumers[node.outputs[0]]
            if reader in coded.encoders and not others:
                absorbed.add(reader)
                node = replace(node, outputs=reader.outputs, name=node.label)
        fused.append(node)
    return [node for node in fused if node not in absorbed]


def _holds_strings(declared: Type | None) -> bool:
    return isinstance(declared, TensorType) and declared.dtype == STRING


def python_steps(
    graph: Graph, coded: CodedGraph, nodes: Sequence[Node], key: str
) -> list[PythonStep]:
    """The steps for some of the coded graph's nodes. It raises if any node of `graph` is faulty."""
    ops = [node for node in nodes if node not in coded.encoders and node not in coded.decoders]
    # Binding needs onnx, which takes longer to import than all the rest of a start.
    if (data := cache.read(key := store.program_key(key, "strings"))) is None:
        cache.write(key, data := dumped(_calls(graph, ops)))
    pairs = zip(ops, pickle.loads(data), strict=True)
    functions = {node: _op_function(node, call, coded) for node, call in pairs}
    functions |= dict.fromkeys(coded.encoders, _Encoder(coded.vocabulary))
    functions |= dict.fromkeys(coded.decoders, np.array([*coded.vocabulary], STRING).take)
    return [PythonStep(node, functions[node]) for node in nodes]


def _calls(graph: Graph, ops: Sequence[Node]) -> list[_OpCall]:
    """Check all of the graph's nodes, and tell how to call `ops`."""
    from graphrun.ops import BoundOp

    for node in graph.nodes:
        BoundOp(node)
    bound = [BoundOp(node) for node in ops]
    for each, node in zip(bound, ops, strict=True):
        given = _FLOAT if node.op == "ZipMap" else STRING
        each.check_dtypes(
            tuple(getattr(graph.constants.get(x), "dtype", given) for x in node.inputs)
        )
    functions = [each.op.function for each in bound]
    return [
        _OpCall(function.__module__, function.__name__, each.keywords(function, cache={}))
        for each, function in zip(bound, functions, strict=True)
    ]


def _op_function(node: Node, call: _OpCall, coded: CodedGraph) -> Callable[..., Value]:
    if node.full_op == _TOKENIZER and any(node.outputs == x.outputs for x in coded.encoders):
        from graphrun.ops.microsoft.tokenizer import TokenTable

        code_of, keywords = coded.vocabulary.get, call.keywords
        del keywords["cache"]
        return TokenTable(lambda tokens: list(map(code_of, tokens, repeat(UNKNOWN))), **keywords)
    target = coded.graph.constants.get(node.inputs[-1])
    if node.op == "Reshape" and isinstance(target, np.ndarray) and target.tolist() == [-1]:
        return lambda x, _: x.ravel()  # How every converted text model begins.
    return partial(getattr(import_module(call.module), call.name).function, **call.keywords)


class _Encoder:
    """Gives the code of each string in an array of objects, or of NumPy's fixed-width strings."""

    def __init__(self, vocabulary: dict[str, int]) -> None:
        self._vocabulary, self._code_of = vocabulary, vocabulary.get
        # A search must repay sorting the vocabulary, and is no quicker in a large one.
        self._least_searched = 200 + 10 * len(vocabulary) if len(vocabulary) <= 1000 else math.inf

    def __call__(self, x: Tensor) -> Tensor:
        is_fixed_width = x.dtype.kind == "U"
        require(is_fixed_width or x.dtype.hasobject, "its input must be strings")
        if x.size == 1:
            return np.array(self._code_of(x.item(), UNKNOWN), _INT64, ndmin=x.ndim)
        if is_fixed_width and self._least_searched <= x.size:
            return self._searched(x)
        codes = map(self._code_of, x.ravel().tolist(), repeat(UNKNOWN))
        return np.fromiter(codes, _INT64, x.size).reshape(x.shape)

    def _searched(self, x: Tensor) -> Tensor:
        """A binary search, which takes half as long as making a Python string of each element."""
        # A key may be cut short here, and then gets the code of what is left of it.
        table = np.sort(np.array([*self._vocabulary, ""], x.dtype))
        codes = np.array([self._code_of(key, UNKNOWN) for key in table.tolist()], _INT64)
        at = np.minimum(table.searchsorted(x), len(table) - 1)
        return np.where(table[at] == x, codes[at], UNKNOWN)
