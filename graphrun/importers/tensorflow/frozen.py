"""A frozen graph: a GraphDef, which marks no outputs."""

import re
from collections.abc import Sequence

from google.protobuf import text_format

from graphrun.errors import GraphrunError
from graphrun.formats.storage.external import ExternalFiles
from graphrun.formats.storage.files import decoded
from graphrun.importers.request import ModelFile, Request
from graphrun.importers.slicing import checked_count
from graphrun.importers.source import SourceNode
from graphrun.importers.tensorflow.dataflow import Dataflow, node_name, waited_for
from graphrun.importers.tensorflow.functions import flattened
from graphrun.importers.tensorflow.interface import program
from graphrun.importers.tensorflow.ports import OUTPUT_ARGUMENTS
from graphrun.importers.tensorflow.schema import MESSAGES, parsed
from graphrun.importers.tensorflow.switches import guards
from graphrun.ir import Program

# What a graph leaves lying about without meaning it as a result.
_NO_RESULT = re.compile(
    "Assert|Assign|InitializeTable|LookupTableImport|MakeIterator|NoOp|Placeholder|Print|Save"
    "|Queue(Close|Enqueue)|Resource(Scatter|Strided)|TensorArrayClose|VarIsInitialized"
)
_ONLY_FIRST_IS_RESULT = ("FusedBatchNorm", "Merge", "SoftmaxCross", "SparseSoftmaxCross")


def read(file: ModelFile, request: Request) -> Program:
    """Import a GraphDef in binary form."""
    return graph_program(file, flattened(parsed("GraphDef", file.data)), request)


def read_text(file: ModelFile, request: Request) -> Program:
    """Import a GraphDef in text form."""
    graph = MESSAGES["GraphDef"]()
    try:
        text_format.Parse(decoded(file.data), graph, allow_unknown_field=True)
    except text_format.ParseError as error:
        raise GraphrunError(f"it is no GraphDef in text form: {str(error)[:200]!r}.") from None
    return graph_program(file, flattened(graph), request)


def graph_program(
    file: ModelFile, nodes: Sequence[SourceNode], request: Request, outputs: Sequence[str] = ()
) -> Program:
    """Import a graph with no signature. Its inputs and outputs are named `node:index`."""
    flow = Dataflow(nodes)
    outputs = outputs or _unread_values(flow, request.inputs)
    ends = map(node_name, [*outputs, *(request.outputs or ())])
    needed = {node.name for node in flow.upstream(ends)}
    inputs = [f"{n.name}:0" for n in nodes if n.name in needed and _is_input(flow, n, request)]
    files = ExternalFiles(file.path)
    return program(nodes, {x: x for x in inputs}, {x: x for x in outputs}, request, files)


def _is_input(flow: Dataflow, node: SourceNode, request: Request) -> bool:
    """Whether `node` is an input. One with a default, such as a learning phase, usually is not."""
    if node.op != "PlaceholderWithDefault":
        return node.op == "Placeholder"
    shape = node.attributes.get("shape") or ()
    is_batch = None in shape and flow.op(node.inputs[0]) == "Const"
    return is_batch or f"{node.name}:0" in request.shapes


def _unread_values(flow: Dataflow, cuts: Sequence[str]) -> list[str]:
    """The values that nothing reads. If some depend on an input, only those."""
    read = {name for node in flow.nodes.values() for name in waited_for(node)}
    inputs = [node.name for node in flow.nodes.values() if node.op.startswith("Placeholder")]
    live = flow.downstream([*inputs, *map(node_name, cuts)])
    branches = guards(flow)
    ends = [
        node
        for name, node in flow.nodes.items()
        if not (name in read or branches[name] or _NO_RESULT.match(node.op))
    ]
    ends = [node for node in ends if node.name in live] or ends
    ends = [node for node in ends if node.op != "Exit"] or ends
    return [f"{node.name}:{at}" for node in ends for at in range(_result_count(node))]


def _result_count(node: SourceNode) -> int:
    """How many of a node's outputs become the model's, if nothing reads any."""
    if node.op.startswith(_ONLY_FIRST_IS_RESULT):
        return 1
    if node.op in OUTPUT_ARGUMENTS:
        return 2 if node.op == "Unique" else len(OUTPUT_ARGUMENTS[node.op])
    if node.op in ("IdentityN", "ShapeN", "While", "StatelessWhile"):
        return len(node.inputs)
    if isinstance(dtypes := node.attributes.get("Tout"), list):
        return len(dtypes)
    counts = (node.attributes.get(key) for key in ("num", "num_split", "num_partitions"))
    return checked_count(next(filter(None, counts), 1))
