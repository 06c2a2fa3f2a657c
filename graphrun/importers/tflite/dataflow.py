"""One subgraph's operators as nodes that neither change state nor know of quantization.

A variable's every value gets a name. A quantized op becomes a float op between DEQUANTIZE and
QUANTIZE, which is the form that ONNX runtimes fuse.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError, require
from graphrun.formats.onnx.reader import check_depth
from graphrun.importers.assertions import FIRST_TOKEN, assertion_node, with_checked_outputs
from graphrun.importers.source import SourceGraph, SourceNode
from graphrun.importers.tflite.reader import Operator, Subgraph
from graphrun.importers.tflite.scales import applied_scales
from graphrun.importers.tflite.tensors import Quantization, TfliteTensor
from graphrun.ir.names import Names
from graphrun.limits import check_deadline

# The bodies of each op, by the options that hold their indices.
_BODIES = {
    "IF": ("then", "else"),
    "WHILE": ("cond", "body"),
    "STABLEHLO_COMPOSITE": ("decomposition",),
}

ASSERT = "FlexAssert"

BodiesByKey = dict[tuple[int, tuple[str | None, ...]], SourceGraph]


def variable_name(handle: Operator) -> str:
    parts = (handle.options.get(part) for part in ("container", "shared_name"))
    return "/".join(filter(None, parts)) or "variable"


class OperatorReader:
    """Turns one subgraph's operators into SourceNodes.

    The `variables` follow the subgraph's own inputs, and their last values follow its outputs.
    If `FIRST_TOKEN` is the last of them, it carries assertions out of bodies. In the main subgraph
    each operator takes it anew, so that it can be cut off alone, and adds its result to `tokens`.
    """

    def __init__(
        self,
        subgraphs: Sequence[Subgraph],
        index: int,
        variables: Sequence[str],
        bodies: BodiesByKey | None = None,
        depth: int = 0,
    ) -> None:
        check_depth(depth)
        require(0 <= index < len(subgraphs), f"it calls subgraph {index}, which it does not have.")
        self._subgraphs, self._own, self._variables = subgraphs, subgraphs[index], variables
        self._bodies, self._depth = {} if bodies is None else bodies, depth
        edges = [x for x in (*self._own.inputs, *self._own.outputs) if not depth]
        reserved = [*variables, *(f"{name}.next" for name in variables)]
        for x in edges:
            require(x.name not in reserved, f"a variable and a tensor are both called {x.name!r}.")
        self._names = Names([*reserved, *(x.name for x in edges)])
        self.names = {
            x: x.name if x in edges else self._names.fresh(x.name) for x in self._own.tensors
        }
        # The name of each variable's value at this point.
        self.state = {name: name for name in variables}
        self._handles: dict[TfliteTensor | None, str] = {}
        self._dequantized: dict[tuple[str, Quantization], str] = {}
        self._nodes: list[SourceNode] = []
        self.tokens: list[str] = []

    def graph(self, handles: Sequence[str | None] = ()) -> SourceGraph:
        """Build the graph. `handles` names, for each input, the variable that it refers to."""
        own = self._own
        self._handles |= {x: name for x, name in zip(own.inputs, handles, strict=False) if name}
        variables = [name for name in self._variables if self._depth or name != FIRST_TOKEN]
        inputs = [*self._named(own.inputs), *variables]
        states = [x for x in own.tensors if x.is_state]
        require(not (states and self._depth), "a body holds a recurrent op with its own state.")
        self.state |= {self.names[x]: self.names[x] for x in states}
        for operator in own.operators:
            check_deadline()
            self._add(operator)
            if not self._depth and self.state.get(FIRST_TOKEN, FIRST_TOKEN) != FIRST_TOKEN:
                self.tokens.append(self.state[FIRST_TOKEN])
                self.state[FIRST_TOKEN] = FIRST_TOKEN
        outputs = self._named(own.outputs)
        for name in (*variables, *self._named(states)):
            outputs.append(f"{name}.next")
            self._add_node("READ_VARIABLE", outputs[-1], [self.state[name]], outputs[-1:])
        constants = {self.names[x]: x.value for x in own.tensors if x.value is not None}
        # A constant with no elements has no data to tell it by.
        made = {*inputs, *(name for node in self._nodes for name in node.outputs)}
        for x in own.tensors:
            if 0 in x.shape and x.dtype is not None and self.names[x] not in made:
                constants[self.names[x]] = np.zeros(x.shape, x.dtype)
        return SourceGraph(self._nodes, dict.fromkeys(inputs), outputs, constants)

    def _named(self, tensors: Sequence[TfliteTensor | None]) -> list[str]:
        """Give the tensors' names, without variables' handles, which are not values."""
        return [self.names[x] if x else "" for x in tensors if x not in self._handles]

    def _add_node(
        self, op: str, name: str, inputs: Sequence[str], outputs: Sequence[str], /, **options: Any
    ) -> None:
        self._nodes.append(SourceNode(op, name, inputs, outputs, options))

    def _add(self, operator: Operator) -> None:
        inputs, outputs = operator.inputs, operator.outputs
        name = self.names[outputs[0]] if outputs else operator.op
        if operator.op == "VAR_HANDLE":
            self._handles[outputs[0]] = variable_name(operator)
        elif operator.op == "READ_VARIABLE":
            variable = self._variable(inputs[0])
            self._add_node(operator.op, name, [self.state.get(variable, variable)], [name])
        elif operator.op == "ASSIGN_VARIABLE":
            value = self._named(inputs[1:])
            require(len(value) == 1, "it assigns something other than one tensor to a variable.")
            self.state[self._variable(inputs[0])] = value[0]
        elif operator.op == ASSERT and FIRST_TOKEN in self.state:
            (condition,), token = self._named(inputs[:1]), self.state[FIRST_TOKEN]
            after = self.state[FIRST_TOKEN] = self._names.fresh(FIRST_TOKEN)
            self._nodes.append(assertion_node(f"{condition}/Assert", condition, token, after))
        elif operator.op in _BODIES:
            self._add_call(operator, name)
        elif operator.op in ("QUANTIZE", "DEQUANTIZE"):
            source, target = inputs[0] and inputs[0].quantization, outputs[0].quantization
            self._add_node(
                operator.op, name, self._named(inputs), [name], source=source, target=target
            )
        elif operator.op != "CALL_ONCE":
            self._add_plain(operator, name)

    def _variable(self, handle: TfliteTensor | None) -> str:
        if handle not in self._handles:
            raise GraphrunError("it uses a variable that is chosen only at run time.")
        return self._handles[handle]

    def _add_call(self, operator: Operator, name: str) -> None:
        handles = tuple(self._handles.get(x) for x in operator.inputs[operator.op == "IF" :])
        bodies = {
            role: self._body(operator.option(f"{role}_subgraph_index"), handles)
            for role in _BODIES[operator.op]
        }
        if operator.op == "WHILE":
            require(len(operator.outputs) == len(handles), f"its loop {name!r} loses a value.")
            pairs = zip(operator.outputs, handles, strict=True)
            self._handles |= {x: variable for x, variable in pairs if variable}
            if FIRST_TOKEN in self.state:
                bodies["cond"], bodies["body"] = _with_checked_test(*bodies.values())
        inputs = [*self._named(operator.inputs), *(self.state[x] for x in self._variables)]
        after = {variable: self._names.fresh(variable) for variable in self._variables}
        self.state |= after
        outputs = [*self._named(operator.outputs), *after.values()]
        self._add_node(operator.op, name, inputs, outputs, bodies=tuple(bodies.values()))

    def _body(self, index: int, handles: tuple[str | None, ...]) -> SourceGraph:
        if (index, handles) not in self._bodies:
            flow = OperatorReader(
                self._subgraphs, index, self._variables, self._bodies, self._depth + 1
            )
            self._bodies[index, handles] = flow.graph(handles)
        return self._bodies[index, handles]

    def _add_plain(self, operator: Operator, name: str) -> None:
        """Add an ordinary op, with a DEQUANTIZE or QUANTIZE for each scale that it applies.

        An op that updates state tensors gives their new values after its own outputs.
        """
        scales = applied_scales(operator)
        inputs = [self._input(x, scales.get(x)) for x in operator.inputs]
        outputs = [self._output(x, scales.get(x)) for x in operator.outputs]
        for state in self._named([x for x in operator.inputs if x and x.is_state]):
            self.state[state] = self._names.fresh(state)
            outputs.append(self.state[state])
        declared = {"sources": operator.inputs, "results": operator.outputs}
        self._add_node(operator.op, name, inputs, outputs, **operator.options, **declared)

    def _input(self, x: TfliteTensor | None, source: Quantization | None) -> str:
        if x is None:
            return ""
        name = self.state[self.names[x]] if x.is_state else self.names[x]
        if source is None:
            return name
        if (name, source) not in self._dequantized:
            real = self._dequantized[name, source] = self._names.fresh(f"{name}/dequantized")
            self._add_node("DEQUANTIZE", real, [name], [real], source=source)
        return self._dequantized[name, source]

    def _output(self, x: TfliteTensor, target: Quantization | None) -> str:
        name = self.names[x]
        if target is None:
            return name
        real = self._names.fresh(f"{name}/real")
        self._add_node("QUANTIZE", f"{name}/quantize", [real], [name], target=target)
        return real


def _with_checked_test(test: SourceGraph, body: SourceGraph) -> tuple[SourceGraph, SourceGraph]:
    """Make a loop's condition depend on the assertions in it, as it cannot pass on a token."""
    *results, token = test.outputs
    if all(node.op == "READ_VARIABLE" for node in test.needed([token])):
        return test, body
    nodes = with_checked_outputs(test.nodes, token, results[:1])
    # The body's token changes too, so that the loop runs even if nothing reads its results.
    return (
        replace(test, nodes=nodes, outputs=[*results, FIRST_TOKEN]),
        replace(body, nodes=with_checked_outputs(body.nodes, FIRST_TOKEN, body.outputs[-1:])),
    )
