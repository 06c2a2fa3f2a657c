"""Assertions, which reach a TensorFlow graph's outputs only through control edges.

Each gets a token, as `importers/assertions.py` describes. `variables.py` carries the token out of
branches and loops as it does a variable.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from functools import cache, partial

import numpy as np

from graphrun.importers.assertions import ASSERTION, MUST_HOLD, bodies_of
from graphrun.importers.source import SourceGraph, SourceNode
from graphrun.importers.tensorflow.dataflow import Dataflow, node_name
from graphrun.importers.tensorflow.routing import Frames, Router
from graphrun.importers.tensorflow.switches import SwitchBranch, guards

# The attribute of an If that only runs an Assert when its condition is false, as in `tf.Assert`.
GUARDS_ASSERT = "^assert"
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
        check = self._router.add(op, f"{node.name}/{MUST_HOLD}", inputs, {ASSERTION: node.name})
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
