"""From flat nodes to a program: which values are its inputs, outputs and state, and their names."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes

from graphrun.errors import GraphrunError, listing, located, require, suggestion, tolerating_failure
from graphrun.formats.storage.external import ExternalFiles
from graphrun.formats.storage.notes import note
from graphrun.importers.converter import converted
from graphrun.importers.request import Request
from graphrun.importers.source import SourceGraph, SourceNode
from graphrun.importers.tensorflow.assertions import asserted_conditions, with_assertions
from graphrun.importers.tensorflow.dataflow import Dataflow, node_name
from graphrun.importers.tensorflow.declared_types import declared_type
from graphrun.importers.tensorflow.functions import value_name
from graphrun.importers.tensorflow.ops import TABLE
from graphrun.importers.tensorflow.schema import dtype_of
from graphrun.importers.tensorflow.switches import structured
from graphrun.importers.tensorflow.tables import with_filled_tables
from graphrun.importers.tensorflow.variables import without_writes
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
    cuts = {name: _value(flow, known, name) for name in request.inputs}
    roots = [*wanted.values(), *(outputs.values() if next_names else ())]
    nodes, last = without_writes(nodes, map(node_name, roots), map(node_name, cuts.values()))
    importer = _Importer(with_filled_tables(nodes, files), inputs, cuts, last)
    names = Names([*inputs, *outputs, *cuts])
    state = {names.fresh(node_name(x)): x for x in last if x not in cuts.values()}
    if state:
        result = importer.program(wanted, state, replace(request, outputs=None))
        # One that is assigned only in a branch that is never taken, as for training, is a constant.
        changing = {name: x for name, x in state.items() if not _is_unchanged(result, name)}
        if changing == state and not request.outputs:
            return result
        state = changing
    return importer.program(wanted, state, request)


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
    """Converts the nodes. `last` has the final value of each variable that they assign."""

    def __init__(
        self,
        nodes: Sequence[SourceNode],
        inputs: Mapping[str, str],
        cuts: Mapping[str, str],
        last: Mapping[str, str],
    ) -> None:
        self._nodes, self._flow, self._last = nodes, Dataflow(nodes), last
        self._inputs, self._cuts = inputs, cuts

    def program(
        self, wanted: Mapping[str, str], state: Mapping[str, str], request: Request
    ) -> Program:
        """Convert for the outputs `wanted`. Each of `state` adds an input and an output."""
        conditions = asserted_conditions(self._nodes, wanted.values(), self._cuts.values())
        if conditions:
            with tolerating_failure():
                return self._program(wanted, state, request, conditions)
        result = self._program(wanted, state, request, {})
        if conditions:  # A condition may need an op that the outputs do not.
            note(f"its assertions cannot be imported, and are left out: {listing(conditions, 3)}.")
        return result

    def _program(
        self,
        wanted: Mapping[str, str],
        state: Mapping[str, str],
        request: Request,
        conditions: Mapping[str, str],
    ) -> Program:
        outputs = {**wanted, **{name + _NEXT: self._last[x] for name, x in state.items()}}
        types = _input_types(self._flow, self._inputs, request)
        nodes = self._wired({**outputs, **{x: x for x in conditions.values()}}, state)
        graph = SourceGraph(with_assertions(nodes, conditions, wanted), types, list(outputs))
        initial = {name: _initial_value(self._flow, x) for name, x in state.items()}
        if state:  # First, as an op that cannot be imported may write to something with no type.
            given = types | dict.fromkeys([*state, *self._cuts])
            TABLE.check(replace(graph, inputs=given).needed(outputs))
        for name, value in state.items():
            types[name] = _state_type(self._flow.nodes[node_name(value)], initial[name])
        defaults = {name: value for name, value in initial.items() if value is not None}
        result = converted(replace(graph, constants=defaults, declared=self._type), TABLE, request)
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
