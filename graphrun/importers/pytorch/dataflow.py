"""The file's graph as nodes that only compute new values.

PyTorch's ops may write to a tensor, and so to all the views that share its memory. Here a write
makes a new value of the tensor, and of each that it is a view of. Any other view is taken again
when it is next read.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from graphrun.errors import require
from graphrun.formats.failures import damaged
from graphrun.formats.onnx.reader import check_depth
from graphrun.importers.pytorch import aliasing, schema
from graphrun.importers.pytorch.assertions import (
    ASSERTION_PREFIX,
    ASSERTIONS,
    CHECK_ERRORS,
    AssertionReader,
)
from graphrun.importers.pytorch.calls import AtenCall, Input, leaves, module_path, op_name, value_of
from graphrun.importers.pytorch.ops import TABLE
from graphrun.importers.pytorch.schema import SYSTEM
from graphrun.importers.source import SourceGraph, SourceNode
from graphrun.ir import Tensor, Type
from graphrun.ir.names import Names
from graphrun.limits import check_deadline

# Nodes that need no counterpart. The export also states each range as an assertion.
_DROPPED = ("aten._assert_tensor_metadata", "aten.sym_constrain_range", "aten._print")
# A block under `torch.no_grad()` or a disabled `autocast`, and how many settings precede its graph.
_BLOCKS = {"higher_order.wrap_with_set_grad_enabled": 1, "higher_order.wrap_with_autocast": 4}


@dataclass(eq=False)
class MutableValue:
    """A tensor of the file's graph, whose `value` changes when its memory is written to."""

    value: str
    view: TensorView | None = None
    # How many writes its memory had seen when `value` was made.
    version: int = 0

    def __post_init__(self) -> None:
        self.root: MutableValue = self.view.base.root if self.view else self


@dataclass(frozen=True)
class TensorView:
    """Output `output` of `node` shares memory with `base`, which is its input `input`."""

    base: MutableValue
    node: SourceNode
    input: int
    output: int
    is_certain: bool = True

    def taken_of(self, value: str) -> list[str]:
        """The node's inputs, with `value` as the base."""
        return [value if at == self.input else x for at, x in enumerate(self.node.inputs)]

    def or_refused(self, op: str) -> str:
        """`op`, or a name that is refused if the node's result is needed."""
        return op if self.is_certain else f"{self.node.op}, with a write to its input or result"


class AtenDataflow:
    """Collects the nodes of one graph."""

    def __init__(
        self,
        names: Names,
        taken: set[str],
        ranges: Mapping[str, schema.RangeConstraint],
        depth: int = 0,
    ) -> None:
        """`taken` has the names that the file's values cannot keep, and grows with those."""
        check_depth(depth)
        self.nodes: list[SourceNode] = []
        self.constants: dict[str, Tensor] = {}
        self.types: dict[str, Type | None] = {}
        self._names, self._taken, self._ranges, self._depth = names, taken, ranges, depth
        # The result of the last assertion, which depends on all those before it.
        self._passed: list[str] = []
        self._writes: Counter[MutableValue] = Counter()

    def is_written(self, variable: MutableValue) -> bool:
        return self._writes[variable.root] > 0

    def add_graph(
        self, graph: schema.ExportedGraph, inputs: Sequence[MutableValue | None]
    ) -> list[Any]:
        """Add the nodes of `graph`, and give its outputs: each a tensor, a number or None."""
        if len(inputs) != len(graph.inputs):
            raise damaged(SYSTEM, "a graph is given the wrong number of inputs")
        scope = {name: x for name, x in zip(input_names(graph), inputs, strict=True) if x}
        # First, so that no value of a nested graph takes the name of one of these.
        made = [[name and self._name_for(name) for name in _made_by(x)] for x in graph.nodes]
        assertions = cache(partial(AssertionReader, graph, self._ranges))
        for node, outputs in zip(graph.nodes, made, strict=True):
            check_deadline()
            if op_name(node.target) not in ASSERTIONS:
                self._add_node(graph, node, outputs, scope)
            elif node.inputs and assertions().can_fail(node):
                condition = value_of(node.inputs[0].arg, lambda name: _look_up(scope, name))
                self._add_assertion(node, self.read(condition), assertions().described(node))
        return [value_of(x, lambda name: _look_up(scope, name)) for x in graph.outputs]

    def output(self, variable: MutableValue | float) -> str:
        """Read a graph's result. It depends on the assertions, so that no runtime drops them."""
        value = self.read(variable)
        if not self._passed:
            return value
        name = self._renewed(value)
        self.nodes.append(SourceNode("graphrun.checked", "checked", [value, *self._passed], [name]))
        return name

    def _add_assertion(self, node: schema.ExportedNode, condition: str, text: str) -> None:
        inputs, self._passed = [condition, *self._passed], [self._names.fresh("passed")]
        settings = {"is_error_code": op_name(node.target) == CHECK_ERRORS}
        self.nodes.append(
            SourceNode("graphrun.assert", ASSERTION_PREFIX + text, inputs, self._passed, settings)
        )

    def read(self, variable: MutableValue | float) -> str:
        """The name of a variable's present value, or of a new constant for a number."""
        if not isinstance(variable, MutableValue):
            require(isinstance(variable, int | float), "it returns what is no tensor or number.")
            name = self._names.fresh("constant")
            self.constants[name] = np.array(variable)
            return name
        stale, version = [], self._writes[variable.root]
        behind = variable
        while behind.view and behind.version != version:
            stale.append((behind, behind.view))
            behind = behind.view.base
        for each, view in reversed(stale):
            each.value, each.version = self._renewed(each.value), version
            outputs = [each.value * (at == view.output) for at in range(len(view.node.outputs))]
            op, inputs = view.or_refused(view.node.op), view.taken_of(view.base.value)
            self.nodes.append(replace(view.node, op=op, inputs=inputs, outputs=outputs))
        return variable.value

    def _write(self, variable: MutableValue, value: str, writer: str) -> None:
        self.read(variable)
        self._writes[variable.root] += 1
        while True:
            variable.value, variable.version = value, self._writes[variable.root]
            if not (view := variable.view):
                return
            inputs = [value, *view.taken_of(view.base.value)]
            value, variable = self._renewed(view.base.value), view.base
            op = view.or_refused("graphrun.write_back")
            settings = {"view": view.node, "input": view.input, "output": view.output}
            self.nodes.append(SourceNode(op, writer, inputs, [value], settings))

    def _name_for(self, name: str) -> str:
        stem = f"{name}/inner" if name in self._taken else name
        self._taken.add(name)
        return self._names.fresh(stem)

    def _renewed(self, value: str) -> str:
        name = self._names.fresh(f"{value.partition('/updated')[0]}/updated")
        self.types[name] = self.types.get(value)
        return name

    def _add_node(
        self,
        graph: schema.ExportedGraph,
        node: schema.ExportedNode,
        outputs: list[str],
        scope: dict[str, MutableValue],
    ) -> None:
        op, read = op_name(node.target), list[str]()
        if op.startswith(_DROPPED):
            return

        def refer(name: str) -> Input:
            read.append(name)
            return Input(len(read) - 1)

        arguments = {x.name or str(at): value_of(x.arg, refer) for at, x in enumerate(node.inputs)}
        operands = [_look_up(scope, name) for name in read]
        made = _made_by(node)
        if op in _BLOCKS and (block := _plain_block(op, arguments)):
            results = leaves(self.add_graph(block, operands))
            scope |= {
                name: x if isinstance(x, MutableValue) else MutableValue(self.read(x))
                for name, x in zip(made, results, strict=False)
                if name and x is not None
            }
            return
        bodies = {
            k: self._body(x.graph) for k, x in arguments.items() if type(x) is schema.GraphArgument
        }
        op, writes = aliasing.functional_op(op)
        target = arguments.pop("out", Input(0) if writes else None)
        # Such as view_copy, which differs from its view only in sharing no memory.
        is_copy = op.endswith("_copy") and op.removesuffix("_copy") in aliasing.VIEWS
        call = AtenCall(
            arguments | bodies,
            tuple(map(graph.tensor_values.get, read)),
            tuple(map(graph.tensor_values.get, made)),
            tuple(map(graph.type_of, made)),
        )
        self.types |= zip(outputs, call.output_types, strict=True)
        if any(name and not kind for name, kind in zip(made, call.output_types, strict=True)):
            raise damaged(SYSTEM, f"a result of {op[:80]!r} has no type")
        source = SourceNode(
            op.removesuffix("_copy") if is_copy else op,
            module_path(node) or node.name or next(filter(None, made), op),
            [self.read(x) for x in operands],
            outputs,
            {"call": call, "bodies": list(bodies.values())},
        )
        if not any(made):
            return self._add_side_effect(source, operands)
        self.nodes.append(source)
        if isinstance(target, Input) and operands:
            scope[made[0]] = operands[target.at]
            return self._write(operands[target.at], outputs[0], source.name)
        is_known = source.op in TABLE.functions
        shares = bool(operands) and (aliasing.is_view(op, call) if is_known else None)
        for at, name in enumerate(made):
            view, place = None, at % max(len(operands), 1) if op in aliasing.PARALLEL_VIEWS else 0
            if shares is not False:
                view = TensorView(operands[place], source, place, at, is_certain=bool(shares))
            scope[name] = MutableValue(
                outputs[at], view, self._writes[view.base.root] if view else 0
            )
        return self._update_statistics(source, arguments, operands)

    def _add_side_effect(self, node: SourceNode, operands: Sequence[MutableValue]) -> None:
        """An op with no result may write to any input. It is refused if one of those is needed."""
        outputs = [self._renewed(x.value) for x in operands]
        self.nodes.append(replace(node, outputs=outputs))
        for variable, value in zip(operands, outputs, strict=True):
            self._write(variable, value, node.name)

    def _update_statistics(
        self, node: SourceNode, arguments: Mapping[str, Any], operands: Sequence[MutableValue]
    ) -> None:
        given = [arguments.get("running_mean"), arguments.get("running_var")]
        running = [operands[x.at] for x in given if isinstance(x, Input)]
        if len(running) == 2 and arguments.get(aliasing.TRAINING_FLAGS.get(node.op, "")):
            self._add_side_effect(replace(node, op="graphrun.running_statistics"), running)

    def _body(self, graph: schema.ExportedGraph) -> SourceGraph:
        """A branch or a loop's body, which gets all that it reads as inputs."""
        flow = AtenDataflow(self._names, self._taken, self._ranges, self._depth + 1)
        inputs = [MutableValue(self._name_for(name or "input")) for name in input_names(graph)]
        types: dict[str, Type | None] = dict.fromkeys(x.value for x in inputs)
        outputs = [flow.output(x) for x in leaves(flow.add_graph(graph, inputs))]
        require(
            not any(map(flow.is_written, inputs)),
            "a branch or a loop's body writes to one of its inputs. Clone the input first.",
        )
        return SourceGraph(flow.nodes, types, outputs, flow.constants)


def input_names(graph: schema.ExportedGraph) -> list[str]:
    """With an empty name for an input that the export fixed, such as a flag."""
    return [name for x in graph.inputs for name in _named(x)[:1]]


def _made_by(node: schema.ExportedNode) -> list[str]:
    return [name for x in node.outputs for name in _named(x)]


def _named(argument: schema.Argument) -> list[str]:
    """The names of the values in an argument, with an empty one for anything else."""
    items = leaves(value_of(argument, schema.Named))
    return [item.name if isinstance(item, schema.Named) else "" for item in items]


def _look_up(scope: Mapping[str, MutableValue], name: str) -> MutableValue:
    if name not in scope:
        raise damaged(SYSTEM, f"nothing defines the value {name[:80]!r}")
    return scope[name]


def _plain_block(op: str, arguments: Mapping[str, Any]) -> schema.ExportedGraph | None:
    """The graph of a block that changes no result. An enabled `autocast` changes dtypes."""
    body = arguments.get(str(_BLOCKS[op]))
    is_casting = op.endswith("autocast") and arguments.get("2")
    return body.graph if isinstance(body, schema.GraphArgument) and not is_casting else None
