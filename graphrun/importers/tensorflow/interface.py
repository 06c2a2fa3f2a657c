"""From flat nodes to a program: which values are its inputs, outputs and state, and their names."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes

from graphrun.errors import GraphrunError, located, require, suggestion
from graphrun.formats.storage.external import ExternalFiles
from graphrun.importers.assertions import (
    converted_with_checks,
    refuse_unknown_ops_of_assertions,
    with_checked_outputs,
    without_assertions,
)
from graphrun.importers.request import Request
from graphrun.importers.source import SourceGraph, SourceNode
from graphrun.importers.tensorflow.assertions import assertions_among, behind_removed_inputs
from graphrun.importers.tensorflow.dataflow import Dataflow, node_name
from graphrun.importers.tensorflow.declared_types import declared_type
from graphrun.importers.tensorflow.functions import value_name
from graphrun.importers.tensorflow.ops import TABLE
from graphrun.importers.tensorflow.schema import dtype_of
from graphrun.importers.tensorflow.switches import structured
from graphrun.importers.tensorflow.tables import with_filled_tables
from graphrun.importers.tensorflow.variables import Effects, without_effects
from graphrun.ir import Program, SequenceType, Tensor, TensorType, Type
from graphrun.ir.names import Names

_NEXT = ".next"


def program(
    nodes: Sequence[SourceNode],
    inputs: Mapping[str, str],
    outputs: Mapping[str, str],
    request: Request,
    files: ExternalFiles,
) -> Program:
    """Import the nodes. `inputs` and `outputs` map the model's own names to `node:index`."""
    flow = Dataflow(nodes)
    known = {**{name: f"{name}:0" for name in flow.nodes}, **inputs, **outputs}
    asked = list(request.outputs or outputs)
    next_names = [name for name in asked if name.endswith(_NEXT) and name not in known]
    wanted = {name: _value(flow, known, name) for name in asked if name not in next_names}
    roots = [*wanted.values(), *(outputs.values() if next_names else ())]
    # An assertion has no value to feed, so a cut there only removes it.
    removed = assertions_among(set(request.inputs) - {*inputs, *outputs}, nodes)
    request = replace(request, inputs=tuple(x for x in request.inputs if x not in removed))
    cuts = {name: _value(flow, known, name) for name in request.inputs}
    unchecked = behind_removed_inputs(nodes, roots, cuts.values(), TABLE.functions)
    effects = without_effects(
        nodes, map(node_name, roots), map(node_name, cuts.values()), unchecked
    )
    effects = effects._replace(nodes=with_filled_tables(effects.nodes, files))
    importer, last = _Importer(effects, inputs, cuts, removed), effects.last
    names = Names([*inputs, *outputs, *cuts])
    state = {names.fresh(node_name(x)): x for x in last if x not in cuts.values()}
    if state:
        result = importer.program(wanted, state, replace(request, outputs=None))
        # One that is assigned only in a branch that is never taken, as for training, is a constant.
        changing = {name: x for name, x in state.items() if not _is_unchanged(result, name)}
        if changing == state and not request.outputs:
            return request.cut(result)
        state = changing
    return request.cut(importer.program(wanted, state, request))


def _value(flow: Dataflow, known: Mapping[str, str], name: str) -> str:
    """The `node:index` that a name from the user stands for."""
    if flow.producer(value := known.get(name, name)) is None:
        keys = (key for key in known if key not in flow.nodes)
        hint = suggestion(name, [*keys, *map(value_name, flow.nodes)])
        raise GraphrunError(f"there is no value {name!r}.{hint}")
    return value


def _is_unchanged(result: Program, name: str) -> bool:
    """Whether the next value of the state `name` is a plain copy of the present one."""
    copies = (node for node in result.graph.nodes if node.op == "Identity")
    return any((*node.inputs, *node.outputs) == (name, name + _NEXT) for node in copies)


class _Importer:
    """Converts the nodes, without the assertions that are named in `removed`."""

    def __init__(
        self,
        effects: Effects,
        inputs: Mapping[str, str],
        cuts: Mapping[str, str],
        removed: set[str],
    ) -> None:
        self._nodes, self._last, self._token = effects
        self._flow = Dataflow(self._nodes)
        self._inputs, self._cuts, self._removed = inputs, cuts, removed

    def program(
        self, wanted: Mapping[str, str], state: Mapping[str, str], request: Request
    ) -> Program:
        """Convert for the outputs `wanted`. Each of `state` adds an input and an output."""
        outputs = {**wanted, **{name + _NEXT: self._last[x] for name, x in state.items()}}
        types = _input_types(self._flow, self._inputs, request)
        if self._token:
            token = self._token[1]
            nodes = with_checked_outputs(
                self._wired({**outputs, token: token}, state), token, wanted
            )
        else:
            nodes = self._wired(outputs, state)
        graph = without_assertions(SourceGraph(nodes, types, list(outputs)), self._removed)
        whole = replace(graph, inputs=types | dict.fromkeys([*state, *self._cuts]))
        refuse_unknown_ops_of_assertions(whole, TABLE)
        initial = {name: _initial_value(self._flow, x) for name, x in state.items()}
        if state:  # First, as an op that cannot be imported may write to something with no type.
            TABLE.check(whole.needed(outputs))
        for name, value in state.items():
            types[name] = _state_type(self._flow.nodes[node_name(value)], initial[name])
        defaults = {name: value for name, value in initial.items() if value is not None}
        graph = replace(graph, constants=defaults, declared=self._type)
        result = converted_with_checks(graph, whole, TABLE, request)
        for name in result.graph.outputs:
            _check_output(name, result.graph.types.get(name))
        return result

    def _wired(self, outputs: Mapping[str, str], state: Mapping[str, str]) -> list[SourceNode]:
        """The nodes that `outputs` need, with the model's own names on the values at its edges."""
        fed = {node_name(value): name for name, value in {**self._inputs, **state}.items()}
        nodes = [
            _as_input(node, fed[node.name]) if node.name in fed else node for node in self._nodes
        ]
        nodes = structured(nodes, [*outputs.values(), *self._cuts.values()])
        aliases = {value: name for name, value in self._cuts.items() if name not in self._inputs}
        copies = [(name, aliases.get(value, value)) for name, value in outputs.items()]
        copies += [(name, value) for value, name in aliases.items()]
        return [
            *(replace(node, inputs=[aliases.get(x, x) for x in node.inputs]) for node in nodes),
            *(
                SourceNode("Identity", name, [value], [name])
                for name, value in copies
                if name != value and name not in self._inputs
            ),
        ]

    def _type(self, name: str) -> Type | None:
        return declared_type(self._flow, self._cuts.get(name, name))


def _as_input(node: SourceNode, name: str) -> SourceNode:
    """A node that only passes on the model's input `name`."""
    if name == f"{node.name}:0":
        return replace(node, op="Placeholder", inputs=[])
    return replace(node, op="Identity", inputs=[name])


def _input_types(
    flow: Dataflow, inputs: Mapping[str, str], request: Request
) -> dict[str, Type | None]:
    """The placeholders' types. Each free size gets its own name, as none is known to be equal."""
    types: dict[str, Type | None] = {}
    names = Names()
    for name, value in inputs.items():
        node = flow.producer(value)
        if node is None:
            raise GraphrunError(f"its input {name!r} is {value!r}, which nothing defines.")
        attributes: Mapping[str, Any] = node.attributes
        shape = attributes.get("shape")
        if shape == () and name in request.shapes:  # Old graphs write an unknown shape so.
            shape = None
        dims = shape and tuple(
            names.fresh("size" if axis else "batch") if size is None else size
            for axis, size in enumerate(shape)
        )
        with located(f"the input {name!r}"):
            types[name] = TensorType(dtype_of(attributes.get("dtype", 0)), dims)
    return types


def _initial_value(flow: Dataflow, variable: str) -> Tensor | None:
    """A variable's stored value or, if it has none, the constant that its initializer assigns."""
    if (stored := flow.constant(variable)) is not None:
        return stored
    initializer = flow.nodes.get(f"{node_name(variable)}/Assign")
    return flow.constant(initializer.inputs[-1]) if initializer and initializer.inputs else None


def _state_type(variable: SourceNode, initial: Tensor | None) -> TensorType:
    """A variable's type. A size that it leaves free may change from one run to the next."""
    shape = variable.attributes.get("shape", getattr(initial, "shape", None))
    if initial is None:
        with located(str(variable)):
            return TensorType(dtype_of(variable.attributes.get("dtype", 0)), shape)
    fits = shape is not None and len(shape) == initial.ndim
    return TensorType(initial.dtype, shape if fits else (None,) * initial.ndim)


def _check_output(name: str, kind: Type | None) -> None:
    require(not isinstance(kind, SequenceType), f"its output {name!r} is a list. Stack it first.")
    require(
        getattr(kind, "dtype", None) != ml_dtypes.bfloat16,
        f"its output {name!r} is bfloat16, which onnxruntime cannot hand to NumPy. "
        "End the model with a cast to float32.",
    )
