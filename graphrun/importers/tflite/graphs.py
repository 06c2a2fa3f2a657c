"""A TFLite model as a graph of pure functions, with its state among the inputs and outputs."""

from dataclasses import replace

import numpy as np

from graphrun.errors import require
from graphrun.importers.assertions import FIRST_TOKEN, converted_with_assertions
from graphrun.importers.converter import Converter, fixed
from graphrun.importers.request import Request
from graphrun.importers.source import SourceGraph
from graphrun.importers.table import OpTable
from graphrun.importers.tflite.dataflow import ASSERT, OperatorReader, variable_name
from graphrun.importers.tflite.metadata import read_notes
from graphrun.importers.tflite.ops import TABLE
from graphrun.importers.tflite.ops.lookups import with_filled_tables
from graphrun.importers.tflite.reader import Subgraph, read_signatures, read_subgraphs
from graphrun.importers.tflite.signatures import chosen_signature
from graphrun.importers.tflite.tensors import TfliteTensor
from graphrun.ir import Program, Tensor, TensorType, Type
from graphrun.limits import reserve

# From 21 on, onnxruntime's optimizer can give a QuantizeLinear that it adds two different dtypes,
# and then refuses the model. An export falls back on 21 for the dtypes that need it.
_OPSET_FOR_INT8 = 20


def imported(data: memoryview, request: Request) -> Program:
    subgraphs = with_filled_tables(read_subgraphs(data))
    index, request = chosen_signature(subgraphs, read_signatures(data), request)
    main = subgraphs[index]
    initial = _initial_values(subgraphs, main)
    variables = _variable_types(subgraphs, initial)
    asserts = any(x.op == ASSERT for subgraph in subgraphs for x in subgraph.operators)
    flow = OperatorReader(subgraphs, index, [*variables, *[FIRST_TOKEN] * asserts])
    graph = flow.graph()
    states = {flow.names[x]: x for x in main.tensors if x.is_state}
    inputs = _input_types(main) | variables | {name: x.type for name, x in states.items()}
    defaults = initial | {name: _zeros(x) for name, x in states.items()}
    defaults = {name: value for name, value in defaults.items() if name in inputs}
    declared = {flow.names[x]: x.type for x in main.tensors if x.dtype is not None}
    constants = {**graph.constants, **defaults}
    graph = replace(graph, inputs=inputs, constants=constants, declared=declared.get)
    program = converted_with_assertions(graph, flow.tokens, _table_for(subgraphs), request)
    program = replace(program, notes=read_notes(data))
    _check_outputs(main, program)
    if any(x.quantization and x.dtype == np.int8 for x in main.tensors):
        return replace(program, opsets={**program.opsets, "": _OPSET_FOR_INT8})
    return program


def _table_for(subgraphs: list[Subgraph]) -> OpTable:
    if not any(x.op.startswith("Flex") for subgraph in subgraphs for x in subgraph.operators):
        return TABLE
    from graphrun.importers.tflite.flex import with_flex_ops

    return with_flex_ops(TABLE)


def _input_types(main: Subgraph) -> dict[str, Type | None]:
    """Give the inputs' types. Each free size has its own name, as none are known to be equal."""
    batched = [x for x in main.inputs if len(x.shape) > 1 and x.signature[0] is None]

    def size_name(x: TfliteTensor, axis: int) -> str:
        if axis or x not in batched:
            return f"{x.name}:{axis}"
        return "batch" if len(batched) == 1 else f"batch_{batched.index(x)}"

    types: dict[str, Type | None] = {}
    for x in main.inputs:
        require(x.dtype is not None, f"its input {x.name!r} is a handle or a list, not a tensor.")
        shape = (size_name(x, axis) if n is None else n for axis, n in enumerate(x.signature))
        types[x.name] = TensorType(x.dtype, tuple(shape))
    return types


def _initial_values(subgraphs: list[Subgraph], main: Subgraph) -> dict[str, Tensor]:
    """What the subgraphs that run once, before the first call, assign to the variables."""
    values = {}
    for operator in main.operators:
        if operator.op == "CALL_ONCE":
            flow = OperatorReader(subgraphs, operator.option("init_subgraph_index"), [])
            graph = flow.graph()
            graph = SourceGraph(graph.nodes, {}, list(flow.state.values()), graph.constants)
            TABLE.check(graph.needed(graph.outputs))
            for name, value in zip(flow.state, Converter(TABLE, {}).inline(graph), strict=True):
                values[name] = fixed(value, f"first value for the variable {name!r}")
    return values


def _variable_types(
    subgraphs: list[Subgraph], initial: dict[str, Tensor]
) -> dict[str, Type | None]:
    """Give the types of the variables that are initialized, or read where their handle is made."""
    types: dict[str, Type | None] = {n: TensorType(x.dtype, x.shape) for n, x in initial.items()}
    for subgraph in subgraphs:
        handles: dict[TfliteTensor | None, str] = {}
        for operator in subgraph.operators:
            if operator.op == "VAR_HANDLE":
                handles[operator.outputs[0]] = variable_name(operator)
            elif operator.op == "READ_VARIABLE" and operator.inputs[0] in handles:
                types.setdefault(handles[operator.inputs[0]], operator.outputs[0].type)
    return types


def _zeros(state: TfliteTensor) -> Tensor:
    reserve(state.shape, 8)
    return np.zeros(state.shape, state.dtype)


def _check_outputs(main: Subgraph, program: Program) -> None:
    """Refuse a model whose ops give another dtype than an output declares."""
    for x in main.outputs:
        found = getattr(program.graph.types.get(x.name), "dtype", None)
        require(
            found is None or found == x.dtype,
            f"its output {x.name!r} is declared as {x.dtype}, but its ops give {found}.",
        )
