"""From an archive to a program: its inputs, weights, state and outputs, and the final cleanup."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError, require
from graphrun.formats.failures import damaged
from graphrun.formats.inputs.size_guards import InputSizes, size_guards, with_size_guards
from graphrun.formats.storage.notes import note
from graphrun.importers.converter import converted
from graphrun.importers.pytorch import schema
from graphrun.importers.pytorch.archive import Archive
from graphrun.importers.pytorch.calls import AtenCall, Input
from graphrun.importers.pytorch.cleanup import cleaned
from graphrun.importers.pytorch.containers import output_names
from graphrun.importers.pytorch.dataflow import AtenDataflow, MutableValue, input_names
from graphrun.importers.pytorch.guards import required_sizes, with_pinned_sizes
from graphrun.importers.pytorch.ops import TABLE
from graphrun.importers.pytorch.schema import SYSTEM
from graphrun.importers.request import Request
from graphrun.importers.source import SourceGraph, SourceNode
from graphrun.ir import Dim, Graph, Program, Tensor, Type
from graphrun.ir.names import Names

_STORED = ("parameter", "buffer", "tensor_constant")
_UPDATES = ("buffer_mutation", "parameter_mutation", "user_input_mutation")


def imported(archive: Archive, request: Request) -> Program:
    graph, required = source_graph(archive), required_sizes(archive)
    inputs: dict[str, Any] = dict(graph.inputs)
    inputs |= {name: with_pinned_sizes(inputs[name], x) for name, x in required.items()}
    # The graph has the export's fixed sizes built in, so another size is a change to the program.
    resized = {
        name: shape
        for name, shape in request.shapes.items()
        if name in inputs and not _fits(shape, inputs[name])
    }
    graph = replace(graph, inputs=inputs)
    shapes = {name: shape for name, shape in request.shapes.items() if name not in resized}
    program = cleaned(converted(graph, TABLE, replace(request, shapes=shapes)))
    program = Request(resized).applied(replace(program, producer_version=archive.torch_version))
    return replace(program, graph=_guarded(program.graph, required))


def source_graph(archive: Archive) -> SourceGraph:
    """The archive's graph. A tensor `v` that it updates is an input, with an output `v.next`."""
    module, graph = archive.module, archive.module.graph
    given, returned = (
        _roles(x) for x in (module.signature.input_specs, module.signature.output_specs)
    )
    own_names = input_names(graph)
    if len(given) != len(own_names) or len(returned) != len(graph.outputs):
        raise damaged(SYSTEM, "its signature does not fit its graph")
    pairs = list(zip(own_names, given, strict=True))
    users = [name for name, (kind, _) in pairs if name and kind == "user_input"]
    names = Names(users)
    count = sum(kind == "user_output" for kind, _ in returned)
    results = [_output_name(names, name) for name in output_names(module, count)]
    stored = {own: names.fresh(full) for own, (kind, full) in pairs if kind in _STORED}
    edges = {**dict(zip(users, users, strict=True)), **stored}
    variables = {own: MutableValue(name) for own, name in edges.items()}
    for own, (kind, _) in pairs:
        require(
            own in edges or kind in ("user_input", "constant_input"),
            f"it takes a {kind.replace('_', ' ')}, which is no tensor. Export it without that.",
        )
    flow = AtenDataflow(names, {*edges.values(), *results}, archive.ranges)
    flow.types |= {name: graph.type_of(own) for own, name in edges.items()}
    values = flow.add_graph(graph, [variables.get(name) for name in own_names])

    outputs, updated = {}, {own: x for own, x in variables.items() if flow.is_written(x)}
    owners = {full or own: own for own, (_, full) in pairs if own in edges}
    for (kind, full), value in zip(returned, values, strict=True):
        if kind == "user_output":
            outputs[results.pop(0)] = value
        elif kind in _UPDATES and full in owners:
            updated[owners[full]] = value
        else:
            raise GraphrunError(f"it gives a {kind.replace('_', ' ')}. Export it for inference.")
    outputs |= {names.fresh(f"{edges[own]}.next"): value for own, value in updated.items()}
    outputs = {name: x for name, x in outputs.items() if not isinstance(x, str | None)}
    outputs = {name: flow.output(x) for name, x in outputs.items()}
    nodes = [*flow.nodes, *(_copy(value, name) for name, value in outputs.items())]

    full_names = {own: full for own, (_, full) in pairs if own in stored}
    _refuse_shared_state(archive, full_names, updated)
    read = {name for node in nodes for name in node.inputs} | {edges[own] for own in updated}
    weights = {
        name: _weight(archive, full_names[own], flow.types[name])
        for own, name in stored.items()
        if name in read
    }
    inputs = {edges[own]: flow.types[edges[own]] for own in (*users, *updated)}
    return SourceGraph(nodes, inputs, list(outputs), flow.constants | weights, flow.types.get)


def _guarded(graph: Graph, required: Mapping[str, InputSizes]) -> Graph:
    """Add the guards. Sizes that were fixed with `shapes` must meet them already."""
    graph = with_size_guards(graph, required)
    if guards := size_guards(graph):
        shapes = {name: getattr(graph.types[name], "shape", ()) for name in guards.inputs}
        guards.check_shapes(
            {name: tuple(x if type(x) is int else None for x in shapes[name]) for name in shapes}
        )
    return graph


def _roles(specs: Iterable[Mapping[str, schema.SignatureEntry]]) -> list[tuple[str, str]]:
    """The kind of each input or output, and the full name of the tensor that it stands for."""
    return [(kind, role.name) for spec in specs for kind, role in spec.items()]


def _output_name(names: Names, wanted: str) -> str:
    if (name := names.fresh(wanted or "output")) != wanted:
        note(f"the output {wanted!r} is named {name!r}, since ONNX needs a name of its own for it.")
    return name


def _copy(value: str, name: str) -> SourceNode:
    call = AtenCall({"self": Input(0)}, (None,), (None,), (None,))
    return SourceNode("aten.alias", name, [value], [name], {"call": call})


def _weight(archive: Archive, name: str, declared: Any) -> Tensor:
    value = archive.tensor(name)
    if declared is None or (value.dtype, value.shape) != (declared.dtype, declared.shape):
        raise damaged(SYSTEM, f"the tensor {name!r} is not the {declared} that its graph declares")
    return value if value.flags.aligned else np.array(value)


def _refuse_shared_state(
    archive: Archive, names: Mapping[str, str], updated: Iterable[str]
) -> None:
    for name in (names[own] for own in updated if own in names):
        for other in names.values():
            require(
                other == name or archive.storage_of(other) != archive.storage_of(name),
                f"it updates {name!r}, which shares its memory with {other!r}. Clone one of them.",
            )


def _fits(shape: Sequence[Dim], declared: Type | None) -> bool:
    """Whether a shape keeps each size that the export fixed."""
    pairs = zip(shape, getattr(declared, "shape", ()), strict=False)
    return all(new == old or not isinstance(old, int) for new, old in pairs)
