"""A GraphDef as one flat list of nodes: calls are inlined, and each value is named `node:index`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from graphrun.errors import LimitError, require
from graphrun.formats.failures import damaged
from graphrun.formats.onnx.reader import check_depth
from graphrun.importers.source import SourceGraph, SourceNode
from graphrun.importers.tensorflow.assertions import GUARDS_ASSERT
from graphrun.importers.tensorflow.dataflow import AFTER, Dataflow
from graphrun.importers.tensorflow.declared_types import OUTPUT_SHAPES
from graphrun.importers.tensorflow.ops import TABLE
from graphrun.importers.tensorflow.ports import OUTPUT_ARGUMENTS, first_ports
from graphrun.importers.tensorflow.schema import shape_of, tensor_of
from graphrun.importers.tensorflow.switches import structured
from graphrun.importers.tensorflow.variables import StatefulBody, without_effects
from graphrun.ir import Tensor
from graphrun.ir.names import Names
from graphrun.limits import check_deadline, current_limits

# A constant is decoded only if it is needed.
LazyTensor = Callable[[], Tensor]

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_BODIES = ("cond", "body", "then_branch", "else_branch", "branches")
# The ops that the readers look into before any is converted, with the inputs that each must have.
_LEAST_INPUTS = {
    op: count
    for count, ops in {
        1: "Enter Exit Identity LoopCond Merge NextIteration PlaceholderWithDefault ReadVariableOp",
        2: "Add AddV2 Assign AssignVariableOp RestoreV2 Switch _SwitchN",
        3: "BatchToSpaceND SpaceToBatchND TensorListSetItem",
        4: "TensorArrayWriteV3",
    }.items()
    for op in ops.split()
}


def flattened(graph_def: Any, weights: Mapping[str, LazyTensor] | None = None) -> list[SourceNode]:
    """List a graph's nodes, with its calls inlined. `weights` are constants stored elsewhere."""
    return _NodeDefInliner(graph_def, weights or {}).flat(graph_def.node)


def value_name(reference: str) -> str:
    """Spell out a graph's `node` as `node:0`."""
    return reference if ":" in reference else f"{reference}:0"


class _NodeDefInliner:
    """Turns NodeDefs into SourceNodes, and replaces each call with its function's nodes."""

    def __init__(self, graph_def: Any, weights: Mapping[str, LazyTensor]) -> None:
        # TF.js adds a dummy function for each op of its own.
        self._functions = {
            function.signature.name: function
            for function in graph_def.library.function
            if function.signature.name not in TABLE.functions
        }
        self._weights = weights
        self._bodies: dict[str, SourceGraph] = {}
        self._count = 0

    def flat(self, node_defs: Sequence[Any]) -> list[SourceNode]:
        names = [node.name for node in node_defs]
        require(len(set(names)) == len(names), "two of its nodes have the same name.")
        return self._nodes(node_defs, value_name, {name: name for name in names}, Names(names), 0)

    def _nodes(
        self,
        node_defs: Sequence[Any],
        value: Callable[[str], str],
        renamed: Mapping[str, str],
        names: Names,
        depth: int,
    ) -> list[SourceNode]:
        self._count += len(node_defs)
        if self._count > (most := current_limits().max_nodes):
            raise LimitError(f"it has over {most:,} nodes. If that is intended, raise --max-nodes.")
        nodes = []
        for proto in node_defs:
            check_deadline()
            inputs = [value(name) for name in proto.input if not name.startswith("^")]
            attributes = self._attributes(proto, depth)
            attributes[AFTER] = [renamed.get(name[1:]) for name in proto.input if name[:1] == "^"]
            # RefSwitch and its like pass on a variable of TensorFlow 1, and are otherwise the same.
            op = proto.op.removeprefix("Ref") if proto.op[3:] in _LEAST_INPUTS else proto.op
            if op == "Enter":  # Each call has its own loops.
                attributes["frame_name"] = str(attributes.get("frame_name")), id(renamed)
            if op == "If" and self._guards_assert(proto):
                attributes[GUARDS_ASSERT] = True
            node = SourceNode(op, renamed[proto.name], inputs, (), attributes)
            if len(inputs) < _LEAST_INPUTS.get(op, 0):
                raise damaged("TensorFlow", f"{node} lacks an input")
            if proto.op in _CALLS or proto.op in self._functions:
                called = proto.attr["f"].func.name if proto.op in _CALLS else proto.op
                nodes += self._call(node, called, names, depth + 1)
            else:
                nodes.append(node)
        return nodes

    def _guards_assert(self, branch: Any) -> bool:
        """Whether an If's other branch asserts the If's own condition, and so always fails."""
        otherwise = self._functions.get(branch.attr["else_branch"].func.name)
        if otherwise is None:
            return False
        pairs = zip(otherwise.signature.input_arg, branch.input[1:], strict=False)
        copies = {formal.name for formal, value in pairs if value == branch.input[0]}
        return any(x.op == "Assert" and copies & {*x.input[:1]} for x in otherwise.node_def)

    def _call(self, call: SourceNode, called: str, names: Names, depth: int) -> list[SourceNode]:
        """Inline a function. The last node takes the call's place, and passes on the results."""
        check_depth(depth)
        require(called in self._functions, f"{call} calls {called!r}, which the file lacks.")
        function = self._functions[called]
        formals = [argument.name for argument in function.signature.input_arg]
        require(
            len(formals) == len(call.inputs),
            f"{call} gives {len(call.inputs)} values to a function that takes {len(formals)}.",
        )
        ports = first_ports(function, self._functions)
        renamed = {name: names.fresh(name) for name in ports}
        arguments = dict(zip(formals, call.inputs, strict=True))

        def value(reference: str) -> str:
            name, *port = reference.split(":")
            if name in arguments and len(port) < 2:
                return arguments[name]
            # Either part may be left out.
            argument = port[0] if port and not port[0].isdecimal() else ""
            index = port[-1] if len(port) > bool(argument) else "0"
            is_valid = name in ports and index.isdecimal() and len(port) < 3
            require(is_valid, f"{called!r} reads {reference!r}, which nothing defines.")
            return f"{renamed[name]}:{ports[name].get(argument, 0) + int(index)}"

        nodes = self._nodes(function.node_def, value, renamed, names, depth)
        # The call's own control inputs hold for all that it does.
        after = call.attributes[AFTER]
        for node in nodes:
            node.attributes[AFTER].extend(after)
        results = [value(function.ret.get(x.name, "")) for x in function.signature.output_arg]
        effects = [renamed.get(name) for name in function.control_ret.values()]
        attributes = {AFTER: [*after, *effects], "T": results}
        return [*nodes, replace(call, op="IdentityN", inputs=results, attributes=attributes)]

    def _body(self, name: str, depth: int) -> SourceGraph:
        """Convert a function that is a branch, or a loop's body or condition."""
        if name not in self._bodies:
            require(name in self._functions, f"it calls {name!r}, which the file lacks.")
            inputs = [formal.name for formal in self._functions[name].signature.input_arg]
            names = Names(inputs)
            call = SourceNode(name, names.fresh(name), inputs, (), {AFTER: []})
            nodes = self._call(call, name, names, depth + 1)
            results = list(nodes[-1].inputs)
            nodes, writes, token = without_effects(nodes, [call.name])
            writes |= dict([token] if token else [])
            makers = map(Dataflow(nodes).producer, writes)
            own = {value: node for value, node in zip(writes, makers, strict=True) if node}
            needed = structured(nodes, [*results, *writes.values()])
            self._bodies[name] = StatefulBody(
                needed,
                dict.fromkeys(inputs),
                results,
                writes=writes,
                own=own,
                token=token and token[0],
            )
        return self._bodies[name]

    def _attributes(self, node: Any, depth: int) -> dict[str, Any]:
        """Decode a node's attributes.

        A dtype stays a number, a tensor is a LazyTensor, and a body is a SourceGraph.
        """

        def decoded(key: str, kind: str, value: Any) -> Any:
            match kind:
                case "list":
                    fields = value.ListFields()
                    return [decoded(key, field.name, x) for field, items in fields for x in items]
                case "s":
                    return value.decode(errors="replace")
                case "shape":
                    return shape_of(value)
                case "tensor":
                    return self._weights.get(node.name) or partial(tensor_of, value)
                case "func":
                    return self._body(value.name, depth) if key in _BODIES else value.name
            return value

        attributes = {
            key: decoded(key, field.name, value)
            for key, attribute in node.attr.items()
            if not key.startswith("_")
            for field, value in attribute.ListFields()
        }
        # Most nodes have shapes and few need them, so they stay messages.
        shapes = node.attr[OUTPUT_SHAPES].list.shape if OUTPUT_SHAPES in node.attr else ()
        if len(shapes) == 1 or not depth or node.op in OUTPUT_ARGUMENTS:  # Else ports are guessed.
            attributes[OUTPUT_SHAPES] = shapes
        return attributes
