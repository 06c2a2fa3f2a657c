"""Turn a source's nodes into a clean program that keeps the source's names."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError, LimitError, require, tolerating_failure
from graphrun.formats.failures import InternalError, explained
from graphrun.formats.onnx.reader import check_depth
from graphrun.formats.storage.mapping import mapped_file
from graphrun.importers.complex_values import Complex
from graphrun.importers.request import Request
from graphrun.importers.source import SourceGraph, SourceNode, with_nested
from graphrun.importers.table import OpTable
from graphrun.inference import Scope, inferred
from graphrun.ir import Graph, Node, Program, Tensor, TensorType, Type, pruned
from graphrun.ir.builder import OPSET, Builder, Var
from graphrun.ir.names import Names
from graphrun.limits import check_deadline, current_limits
from graphrun.passes.simplify import simplified
from graphrun.passes.transposes import without_transposes
from graphrun.rewrite import rewrite
from graphrun.rewrite.basic import use_known_constants


def converted(graph: SourceGraph, table: OpTable, request: Request) -> Program:
    """Convert the part of `graph` that the requested outputs need, by default its own."""
    outputs = request.outputs or tuple(dict.fromkeys(graph.outputs))
    require(outputs, "it has no outputs. Name a value with --output.")
    if request.inputs:
        graph = graph.cut_at(
            {name: _cut_type(graph, table, request, name) for name in request.inputs}
        )
    nodes = graph.needed(outputs)
    table.check(nodes)
    types = request.input_types(graph.inputs)
    if request.inputs or (request.outputs and not request.keeps_inputs):
        read = {*outputs, *request.inputs, *(name for node in nodes for name in node.inputs)}
        types = {name: kind for name, kind in types.items() if name in read}
    for name, kind in types.items():
        require(
            getattr(kind, "dtype", None) not in (np.complex64, np.complex128),
            f"its input {name!r} is complex, which ONNX's ops cannot take. "
            "Export the model with the real and imaginary parts as two inputs.",
        )
    b = Converter(table, types)
    results = b.inline(replace(graph, inputs=types, outputs=outputs), *map(b.var, types))
    for name, value in zip(outputs, results, strict=True):
        require(
            not isinstance(value, Complex),
            f"its output {name!r} is complex, which ONNX's ops cannot give. "
            "End the model with its magnitude, or with its real and imaginary parts.",
        )
    defaults = {name: graph.constants[name] for name in types if name in graph.constants}
    return b.program(dict(zip(outputs, results, strict=True)), defaults)


def _cut_type(graph: SourceGraph, table: OpTable, request: Request, name: str) -> Type | None:
    """The type of a value that becomes an input, as far as the nodes before it tell.

    Inference starts again behind each op that cannot be imported, from what the file declares.
    """
    if name in graph.inputs:
        return graph.inputs[name]
    unknown = (
        node
        for node in graph.needed([name])
        if any(part.op not in table.functions for part in with_nested([node]))
    )
    front = graph.cut_at({x: graph.declared(x) for node in unknown for x in node.outputs if x})
    shapes = {key: shape for key, shape in request.shapes.items() if key in graph.inputs}
    read = {name, *(x for node in front.needed([name]) for x in node.inputs)}
    types = {x: kind for x, kind in Request(shapes).input_types(front.inputs).items() if x in read}
    found = None
    with tolerating_failure():
        b = Converter(table, types)
        (value,) = b.inline(replace(front, inputs=types, outputs=[name]), *map(b.var, types))
        found = value.type if isinstance(value, Var) else None
    declared = graph.declared(name) or TensorType(None)
    if isinstance(found, TensorType) and isinstance(declared, TensorType):
        shape = declared.shape if found.shape is None else found.shape
        found = TensorType(declared.dtype if found.dtype is None else found.dtype, shape)
    return request.cut_type(name, found or declared)


class Converter(Builder):
    """The builder that an op's function gets. A Var's `constant` is known whatever its size."""

    def __init__(self, table: OpTable, inputs: Mapping[str, Type | None]) -> None:
        types = {name: kind for name, kind in inputs.items() if kind}
        self._values = Scope(fold_policy=_should_fold).enter(
            Graph((), tuple(inputs), (), types=types)
        )
        super().__init__(self._values, Names(inputs))
        self._table, self._inputs = table, inputs
        self._depth = self._applied = 0
        # By the name that the builder gave a value: the source's name for it, and for its node.
        self._value_names: dict[str, str] = {}
        self._node_names: dict[str, str] = {}
        # For each result of a SpaceToBatch: its input, block shape and paddings.
        self.tilings: dict[str, tuple[str, Any, str]] = {}

    def inline(self, graph: SourceGraph, *arguments: Any) -> list[Any]:
        """Convert `graph` here, with `arguments` as its inputs, and give its outputs.

        For a branch or a loop's body, call it inside `subgraph`.
        """
        count = len(graph.inputs)
        require(len(arguments) == count, f"its body takes {count} values, not {len(arguments)}.")
        values: dict[str, Any] = {"": None, **dict(zip(graph.inputs, arguments, strict=True))}

        def value(name: str) -> Any:
            if name not in values:
                values[name] = self.named(self.Constant(value=graph.constants[name]), name)
            return values[name]

        for node in graph.needed(graph.outputs):
            result = self.apply(node, *map(value, node.inputs))
            results = result if isinstance(result, tuple) else (result,)
            for name, x in zip(node.outputs, results, strict=False):
                values[name] = self.named(x, name) if name else None
            missing = [name for name in node.outputs[len(results) :] if name]
            require(not missing, f"{node} has {len(node.outputs)} outputs, not {len(results)}.")
        return [value(name) for name in graph.outputs]

    def apply(self, node: SourceNode, *inputs: Any) -> Any:
        """Convert one node, such as a container's child, and give what its function returns."""
        check_deadline()
        check_depth(self._depth)
        self._applied += 1
        if self._applied > (most := current_limits().max_nodes):
            raise LimitError(f"it has over {most:,} nodes. If that is intended, raise --max-nodes.")
        outer, start = self.prefix, len(self.nodes)
        self.prefix, self._depth = f"{node.name}/", self._depth + 1
        try:
            result = self._table.call(self, node, inputs)
        except (LimitError, InternalError, MemoryError, RecursionError, NodeError):
            raise
        except Exception as error:
            kinds = ", ".join(str(x.type or "?") for x in inputs[:12] if isinstance(x, Var))
            given = f" Its inputs: {kinds}." if kinds else ""
            cause = explained(error, self._table.system)
            message = f"{node} cannot be imported: {str(cause).rstrip('.')}.{given}"
            if isinstance(cause, InternalError):
                raise InternalError(message) from error
            raise NodeError(message, node.name) from error
        finally:
            self.prefix, self._depth = outer, self._depth - 1
        self._name_node(self.nodes[start:], node.name)
        return result

    def named(self, value: Any, name: str) -> Any:
        """Give `value` the source's `name` in the program, unless it already has one."""
        if isinstance(value, Var) and value.name not in self._inputs:
            self._value_names.setdefault(value.name, name)
        return value

    def program(
        self, outputs: Mapping[str, Any], defaults: Mapping[str, Tensor] | None = None
    ) -> Program:
        """Clean up all that was built, and make a program. An input with a default is optional."""
        for name, value in outputs.items():
            require(isinstance(value, Var), f"{name!r} is not a tensor, so it cannot be an output.")
        graph = self._with_source_names(outputs)
        graph = without_transposes(simplified(replace(graph, constants=defaults or {})))
        found = inferred(graph).types
        edges = {name: found[name] for name in (*graph.inputs, *graph.outputs) if name in found}
        graph = replace(graph, types=edges).map_graphs(_read_only_weights)
        opsets = {node.domain: node.opset for node in graph.all_nodes()} | {"": OPSET}
        return Program(graph, opsets, producer_name=self._table.system)

    def _name_node(self, nodes: Iterable[Node], name: str) -> None:
        """If a source node became one node, give it that name. Several are each `name/Op`."""
        made = [node.outputs[0] for node in nodes if node.op != "Transpose"]
        made = [output for output in made if self.var(output).constant is None]
        if len(made) == 1:
            self._node_names.setdefault(made[0], name)

    def _with_source_names(self, outputs: Mapping[str, Var]) -> Graph:
        renames = {name: name for name in self._inputs}
        for name, value in outputs.items():
            if name not in self._inputs:
                renames[(self.Identity(value) if value.name in renames else value).name] = name
        types = {name: kind for name, kind in self._inputs.items() if kind}
        graph = Graph(tuple(self.nodes), tuple(self._inputs), (), types=types)
        folded = rewrite(graph, [use_known_constants], keep_values=True, scope=self._values)
        graph = _with_node_names(folded, self._node_names, Names())
        names = Names(renames.values())
        # The source's names go first, so that one of the builder's never displaces them.
        present = graph.all_names()
        for old in (*self._value_names, *sorted(present)):
            if old in present and old not in renames:
                renames[old] = names.fresh(self._value_names.get(old, old))
        return pruned(graph.renamed(renames), tuple(outputs))


class NodeError(GraphrunError):
    """An error whose message already names the innermost node."""

    def __init__(self, message: str, node_name: str = "") -> None:
        super().__init__(message)
        self.node_name = node_name


def _should_fold(node: Node, _: Sequence[Tensor]) -> bool:
    """Fold every op but DequantizeLinear, so that runtimes can fuse quantized weights."""
    return node.op != "DequantizeLinear"


def _with_node_names(graph: Graph, wanted: Mapping[str, str], names: Names) -> Graph:
    nodes = (
        replace(
            node.map_subgraphs(lambda body: _with_node_names(body, wanted, names)),
            name=names.fresh(wanted.get(node.outputs[0], node.outputs[0])),
        )
        for node in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))


def _read_only_weights(graph: Graph) -> Graph:
    """With each weight laid out as its shape says, and read-only. Its nodes are the model's own."""
    constants = dict(graph.constants)
    for name, value in constants.items():
        if isinstance(value, np.ndarray):
            # A mapped weight stays a view of its file, even a transposed one.
            needs: Any = ["A"] if mapped_file(value) else ["C", "A"]
            constants[name] = ready = np.require(value, requirements=needs).view()
            ready.flags.writeable = False
    nodes = tuple(replace(node, origin=None) for node in graph.nodes)
    return replace(graph, nodes=nodes, constants=constants)


def fixed(value: Var, what: str) -> Tensor:
    """Give the value of an operand that must be constant, since ONNX takes it as an attribute."""
    if value.constant is None:
        raise GraphrunError(f"its {what} must be constant, but is computed at run time.")
    return value.constant


def rank_of(value: Var) -> int:
    if value.rank is None:
        raise GraphrunError("the rank of its input is unknown. Give the inputs' with --shape.")
    return value.rank


def sizes(b: Builder, x: Var, axes: Sequence[int] | None = None) -> list[Any]:
    """Give the sizes of `x`: an int where one is fixed, and else an int64 Var of one element."""
    rank = rank_of(x)
    require(rank or not axes, "its input is a scalar, but must have axes.")
    dims = x.shape or ()
    chosen = range(rank) if axes is None else [axis % rank for axis in axes]
    return [dims[a] if isinstance(dims[a], int) else b.Shape(x, start=a, end=a + 1) for a in chosen]
