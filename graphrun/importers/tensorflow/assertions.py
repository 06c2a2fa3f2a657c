"""Assertions, which reach a TensorFlow graph's outputs only through control edges.

ONNX has no such edges, and runtimes drop a node that no output needs. So each assertion gets a
token: a constant True that it passes on, or else fails. `variables.py` carries the token out of
branches and loops as it does a variable, and the outputs are passed through the last one.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from graphrun.importers.source import SourceGraph, SourceNode, with_nested
from graphrun.importers.tensorflow.dataflow import Dataflow, node_name
from graphrun.importers.tensorflow.routing import Frames, Router
from graphrun.importers.tensorflow.switches import SwitchBranch, guards
from graphrun.ir import Graph, Notes
from graphrun.ir.names import Names
from graphrun.ops.binding import ASSERTS_KEY

# The attribute of an If that only runs an Assert when its condition is false, as in `tf.Assert`.
GUARDS_ASSERT = "^assert"
# The attribute of a node that passes on a token. It has the assertion's name in the file.
ASSERTION = "^assertion"
# In the name of the node that fails, which any runtime's error gives.
_MUST_HOLD = "condition must hold"
CHECKS = ("Assert", "CheckNumerics")
# The attributes of the Const that a token starts as.
TOKEN = {"value": lambda: np.array(True), "^token": True}


class Tokens:
    """Adds the nodes that check a graph's assertions, and gathers their tokens."""

    def __init__(self, flow: Dataflow, router: Router) -> None:
        self._flow, self._router = flow, router
        # Each token's last value by its first, and by the loop in whose condition it lies, if any.
        self._last: defaultdict[Frames, dict[str, str]] = defaultdict(dict)

    def add_check(self, node: SourceNode) -> None:
        """Add a node that checks the first input of `node`, and passes on a new token."""
        inputs, surroundings = [node.inputs[0]], self._router.surroundings(node)
        origin = partial(self._flow.origin, through_switches=True)
        # TensorFlow 1 puts an Assert in the branch that is taken when its own condition is false.
        if [(origin(x), side) for x, side in surroundings[-1:]] == [(origin(inputs[0]), 0)]:
            inputs = [surroundings.pop()[0]]
        op = node.op if node.op in CHECKS else "Assert"
        check = self._router.add(op, f"{node.name}/{_MUST_HOLD}", inputs, {ASSERTION: node.name})
        inputs.append(self._routed(node, self._new(node), f"{check}:0", surroundings))

    def passed_on(self, node: SourceNode, token: str, result: str) -> str:
        """Record that `node` passes `token` on as `result`. Give the token as `node` sees it."""
        return self._routed(node, token, result, self._router.surroundings(node))

    def checked_test(self, node: SourceNode, test: str) -> str:
        """Make the input of a LoopCond depend on the assertions in the loop's condition."""
        frames = self._router.frames[node.name]
        if not frames or not (token := self.joined(frames)):
            return test
        # The loop carries a token too, so that it runs even if nothing reads its results.
        inputs: list[str] = []
        kept = self._router.add("Assert", f"{node.name}/kept", inputs)
        inputs += [self.passed_on(node, self._new(node), f"{kept}:0")] * 2
        return self._router.add("Assert", f"{node.name}/checked", [token[1], test]) + ":0"

    def joined(self, loop: Frames = ()) -> tuple[str, str] | None:
        """A token, and a value that needs all of them: in the condition of `loop`, or in none."""
        if not (tokens := self._last.pop(loop, None)):
            return None
        last, *others = tokens.values()
        for other in others:
            last = self._router.add("LogicalAnd", "passed", [last, other]) + ":0"
        return next(iter(tokens)), last

    def _new(self, node: SourceNode) -> str:
        return self._router.add("Const", f"{node.name}/token", [], TOKEN) + ":0"

    def _routed(
        self, node: SourceNode, token: str, result: str, surroundings: list[SwitchBranch]
    ) -> str:
        # In the scope of a branch's results, it does not make the branch run a second time.
        scope = partial(self._router.scope_of_results, node)
        inside, last = self._router.routed(token, result, surroundings, scope)
        self._last[self._router.condition_around(node)][token] = last
        return inside


def with_checked_outputs(
    nodes: Sequence[SourceNode], token: str, outputs: Iterable[str]
) -> list[SourceNode]:
    """Make each of `outputs` that a node computes depend on the `token`."""
    names = Names(made := {name for node in nodes for name in node.outputs})
    early = {name: names.fresh(f"{name}/unchecked") for name in outputs if name in made}

    def renamed(node: SourceNode) -> SourceNode:
        inputs, results = ([early.get(x, x) for x in side] for side in (node.inputs, node.outputs))
        return replace(node, inputs=inputs, outputs=results)

    return [
        *map(renamed, nodes),
        *(SourceNode("Assert", f"{x}/checked", [token, value], [x]) for x, value in early.items()),
    ]


def behind_removed_inputs(
    nodes: Sequence[SourceNode], outputs: Iterable[str], cuts: Iterable[str], ops: Container[str]
) -> set[str]:
    """The nodes that need something which the `cuts` remove: an input, or an op not in `ops`."""
    if not (stops := set(map(node_name, cuts))):
        return set()
    whole = Dataflow(nodes)
    branches = guards(whole)

    def with_data_edges(node: SourceNode) -> SourceNode:
        inputs = [*node.inputs, *(predicate for predicate, _ in branches[node.name])]
        return SourceNode(node.op, node.name, () if node.name in stops else inputs)

    flow = Dataflow([*map(with_data_edges, nodes)])
    kept = stops | {node.name for node in flow.upstream(map(node_name, outputs))}
    front = (node for node in whole.upstream(stops) if node.name not in kept)
    return flow.downstream(x.name for x in front if x.op == "Placeholder" or x.op not in ops)


def assertions_among(names: set[str], nodes: Sequence[SourceNode]) -> set[str]:
    """Those of `names` that belong to an assertion among `nodes`, or in their bodies."""

    @cache
    def in_body(body: SourceGraph) -> set[str]:
        found = names & {node.attributes.get(ASSERTION) for node in body.nodes}
        return found.union(*(in_body(x) for node in body.nodes for x in bodies_of(node)))

    # A CheckNumerics whose result is read names that value.
    read = {node_name(value) for node in nodes for value in node.inputs}
    checks = [node for node in nodes if node.op in CHECKS and node.name not in read]
    checks += (node for node in nodes if GUARDS_ASSERT in node.attributes)
    nested = (in_body(body) for node in nodes for body in bodies_of(node))
    return names and (names & {node.name for node in checks}).union(*nested)


def without_assertions(graph: SourceGraph, names: Collection[str]) -> SourceGraph:
    """Let the assertions of these names, in bodies too, pass on their token unchecked."""

    def in_attribute(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(in_attribute, value)]
        return in_graph(value) if isinstance(value, SourceGraph) else value

    def in_node(node: SourceNode) -> SourceNode:
        if node.attributes.get(ASSERTION) in names:
            return SourceNode("Identity", node.name, node.inputs[1:], node.outputs)
        return replace(node, attributes={k: in_attribute(x) for k, x in node.attributes.items()})

    @cache
    def in_graph(part: SourceGraph) -> SourceGraph:
        return replace(part, nodes=[*map(in_node, part.nodes)])

    return in_graph(graph) if names else graph


def assertions_to_blame(graph: SourceGraph, is_faulty: Callable[[SourceNode], bool]) -> list[str]:
    """The assertions that need a faulty node. There are none if the outputs need one as well."""

    def has_fault(part: SourceGraph, outputs: Sequence[str]) -> bool:
        return any(map(is_faulty, with_nested(part.needed(outputs))))

    @cache
    def blamed(part: SourceGraph) -> list[str]:
        names = []
        for node in part.needed(part.outputs):
            if ASSERTION in node.attributes and has_fault(part, node.inputs[:1]):
                names.append(node.attributes[ASSERTION])
            names += (name for body in bodies_of(node) for name in blamed(body))
        return list(dict.fromkeys(names))

    names = blamed(graph)
    return [] if has_fault(without_assertions(graph, names), graph.outputs) else names


def bodies_of(node: SourceNode) -> Iterator[SourceGraph]:
    """A node's branches, or its loop's condition and body."""
    values = [*node.attributes.values(), *node.attributes.get("branches", ())]
    return (value for value in values if isinstance(value, SourceGraph))


def with_worded_failures(graph: Graph) -> Graph:
    """Mark each node that fails for an assertion, so that its error can say so."""
    nodes = (
        replace(node, notes=Notes(metadata={ASSERTS_KEY: name}))
        if node.op == "Gather" and (name := node.label.rpartition(f"/{_MUST_HOLD}")[0])
        else node
        for node in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))
