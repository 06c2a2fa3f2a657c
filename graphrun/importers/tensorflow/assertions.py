"""Assertions, which reach a TensorFlow graph's outputs only through control edges.

ONNX has no such edges, and runtimes drop a node that no output needs. So the outputs are passed
through the assertions, as data.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from graphrun.importers.source import SourceNode
from graphrun.importers.tensorflow.dataflow import Dataflow, node_name
from graphrun.importers.tensorflow.switches import guards
from graphrun.ir.names import Names

# The attribute of an If that only runs an Assert when its condition is false, as in `tf.Assert`.
GUARDS_ASSERT = "^assert"


def asserted_conditions(
    nodes: Sequence[SourceNode], outputs: Iterable[str], cuts: Collection[str]
) -> dict[str, str]:
    """The condition of each assertion that `outputs` wait for, outside loops and branches."""
    stops = {*map(node_name, cuts), *(node.name for node in nodes if node.op == "Exit")}
    flow = Dataflow([SourceNode("Stop", x.name) if x.name in stops else x for x in nodes])
    assertions = [
        node
        for node in flow.upstream(map(node_name, outputs))
        if node.inputs and (node.op == "Assert" or GUARDS_ASSERT in node.attributes)
    ]
    if not assertions:
        return {}
    branches, conditions = guards(Dataflow(nodes)), {}
    for node in assertions:
        condition = flow.origin(node.inputs[0], through_switches=True)
        # TensorFlow 1 puts an Assert in the branch that is taken when its own condition is false.
        if branches[node.name] <= {(condition, 0)} and not (cuts and _needs_input(flow, condition)):
            conditions[node.name] = condition
    return conditions


def _needs_input(flow: Dataflow, value: str) -> bool:
    """Whether `value` needs one of the graph's own inputs, which a cut is meant to remove."""
    return any(node.op == "Placeholder" for node in flow.upstream([node_name(value)]))


def with_assertions(
    nodes: Sequence[SourceNode], conditions: Mapping[str, str], outputs: Iterable[str]
) -> list[SourceNode]:
    """Make each of `outputs` that a node computes depend on all the `conditions`."""
    if not conditions:
        return list(nodes)
    names = Names(made := {name for node in nodes for name in node.outputs})
    checks, passed = [], next(iter(conditions.values()))
    for name, condition in conditions.items():
        inputs, passed = [condition, passed], names.fresh(f"{name}/passed")
        checks.append(SourceNode("Assert", name, inputs, [passed]))
    early = {name: names.fresh(f"{name}/unchecked") for name in outputs if name in made}

    def renamed(node: SourceNode) -> SourceNode:
        inputs, results = ([early.get(x, x) for x in side] for side in (node.inputs, node.outputs))
        return replace(node, inputs=inputs, outputs=results)

    return [
        *map(renamed, [*nodes, *checks]),
        *(SourceNode("Assert", f"{x}/checked", [passed, value], [x]) for x, value in early.items()),
    ]
