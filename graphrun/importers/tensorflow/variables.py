"""Variables that a graph assigns, rewritten so that no node changes anything.

A variable's handle stands for its value. An op that writes gives the new value as an output, and
each later reader gets that output in place of the handle. An assertion counts as a write to a
variable of its own, its token.
"""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from graphrun.errors import require
from graphrun.importers.assertions import bodies_of
from graphrun.importers.source import SourceGraph, SourceNode
from graphrun.importers.tensorflow.assertions import CHECKS, GUARDS_ASSERT, TOKEN, Tokens
from graphrun.importers.tensorflow.dataflow import Dataflow, waited_for
from graphrun.importers.tensorflow.routing import Router
from graphrun.importers.tensorflow.switches import LOOPS

VARIABLES = ("VarHandleOp", "VariableV2", "Variable")
_SEEDABLE = ("RandomUniform", "RandomUniformInt", "RandomStandardNormal")

# These write to their first input.
_WRITES = re.compile(
    r"Assign|Resource(Scatter|Apply|Sparse|Strided|CountUpTo)|LookupTable(Insert|Remove)"
    r"|Scatter(Nd)?(Update|Add|Sub|Mul|Div|Min|Max)$|CountUpTo|Apply|SparseApply|StridedSliceAssign"
)


@dataclass(frozen=True, eq=False)
class StatefulBody(SourceGraph):
    """A branch or a part of a loop. `nodes` compute its `writes` as well as its outputs."""

    # The last value of each variable that it assigns, by the input or node that is the variable.
    writes: Mapping[str, str] = field(default_factory=dict)
    # The variables that it holds itself. They must outlast it, so its caller takes them over.
    own: Mapping[str, SourceNode] = field(default_factory=dict)
    # The one of those that is the token of its assertions.
    token: str | None = None

    @property
    def assigns(self) -> bool:
        """Whether it writes to a variable of the model."""
        return bool(self.writes.keys() - {self.token})


class Effects(NamedTuple):
    """Rewritten nodes, and the values in which their effects end up."""

    nodes: list[SourceNode]
    # The last value of each variable that is assigned.
    last: dict[str, str]
    # The first value of a token, and one that needs all the assertions.
    token: tuple[str, str] | None = None


def without_effects(
    nodes: Sequence[SourceNode],
    roots: Iterable[str],
    stops: Iterable[str] = (),
    unchecked: Container[str] = (),
) -> Effects:
    """Rewrite the nodes, so that writes and assertions are values.

    Only what runs for the nodes named in `roots` counts, as far back as the nodes in `stops`.
    The assertions of the nodes in `unchecked` do not count either.
    """
    stopped = set(stops)
    flow = Dataflow([SourceNode(x.op, x.name) if x.name in stopped else x for x in nodes])
    order = flow.upstream(roots)
    if not any(map(_has_effect, order)):
        return Effects(list(nodes), {})
    rewriter = _Rewriter(flow, unchecked)
    changed = {node.name: rewriter.rewritten(node) for node in order if node.name not in stopped}
    token = rewriter.tokens.joined()
    last = {variable: values[-1] for variable, values in rewriter.history.items()}
    return Effects([*(changed.get(x.name, x) for x in nodes), *rewriter.router.added], last, token)


def _is_seeded(node: SourceNode) -> bool:
    return node.op in _SEEDABLE and any(map(node.attributes.get, ("seed", "seed2")))


def _bodies(node: SourceNode) -> list[StatefulBody]:
    return [body for body in bodies_of(node) if isinstance(body, StatefulBody)]


def _is_assertion(node: SourceNode) -> bool:
    """Whether all that `node` does is to check its first input."""
    if GUARDS_ASSERT not in node.attributes:
        return node.op in CHECKS and bool(node.inputs)
    failing = node.attributes["else_branch"]
    return not any(body.assigns if body is failing else body.writes for body in _bodies(node))


def _has_effect(node: SourceNode) -> bool:
    has_writing_body = any(body.writes for body in _bodies(node))
    is_generator = _is_seeded(node) or node.op == "RngReadAndSkip"
    return has_writing_body or is_generator or node.op in CHECKS or bool(_WRITES.match(node.op))


class _Rewriter:
    """Rewrites nodes one by one. They must come in an order in which they can run."""

    def __init__(self, flow: Dataflow, unchecked: Container[str]) -> None:
        self._flow, self._unchecked = flow, unchecked
        self.router = Router(flow)
        self.tokens = Tokens(flow, self.router)
        self._lifted_tokens: set[str] = set()
        # For each variable, the values that it is given in turn.
        self.history: dict[str, list[str]] = {}
        # For each node, how many of each variable's writes it waits for.
        self._seen: dict[str, Mapping[str, int]] = {}
        # The variable that an op's output refers to, as that of TensorFlow 1's Assign does.
        self._references: dict[str, str] = {}

    def rewritten(self, node: SourceNode) -> SourceNode:
        """Replace each variable among the node's inputs with the value that it has by then."""
        seen: dict[str, int] = {}
        for name in waited_for(node):
            for variable, count in self._seen.get(name, {}).items():
                seen[variable] = max(count, seen.get(variable, 0))
        self._seen[node.name] = seen
        self.router.visit(node)
        ports: dict[int, int] = {}
        is_checked = node.name not in self._unchecked
        if _is_assertion(node):
            if is_checked:
                self.tokens.add_check(node)
        elif is_checked or not _bodies(node) or any(body.assigns for body in _bodies(node)):
            node, ports = self._with_state(node)
        inputs = list(node.inputs)
        for at, variable in enumerate(map(self._variable, node.inputs)):
            if at in ports and variable in self._lifted_tokens:
                inputs[at] = self.tokens.passed_on(node, variable, f"{node.name}:{ports[at]}")
            elif at in ports:
                inputs[at] = self._write(node, variable, f"{node.name}:{ports[at]}")
                seen[variable] = len(self.history[variable])
            elif variable in seen and node.inputs[at] not in self._references:
                inputs[at] = self.history[variable][seen[variable] - 1]
        if node.op == "LoopCond":
            inputs[0] = self.tokens.checked_test(node, inputs[0])
        return replace(node, inputs=inputs)

    def _variable(self, value: str) -> str:
        """The variable that `value` is the handle of, if it is one."""
        origin = self._flow.origin(value, through_switches=True)
        return self._references.get(origin, origin)

    def _with_state(self, node: SourceNode) -> tuple[SourceNode, dict[int, int]]:
        """The node with all its state among its inputs, and the output that each write goes to."""
        if _is_seeded(node):
            zero = {"value": lambda: np.zeros((), np.int64)}
            offset = self.router.add("Const", f"{node.name}/offset", [], zero)
            return replace(node, inputs=[*node.inputs, f"{offset}:0"]), {len(node.inputs): 1}
        if _WRITES.match(node.op) and node.inputs:
            self._references[f"{node.name}:0"] = self._variable(node.inputs[0])
            return node, {0: 0}
        if node.op == "RngReadAndSkip" and node.inputs:
            return node, {0: 1}
        if any(body.writes for body in _bodies(node)):
            return self._with_writing_bodies(node)
        return node, {}

    def _with_writing_bodies(self, node: SourceNode) -> tuple[SourceNode, dict[int, int]]:
        """Make a branch or a loop give, as outputs, the variables that its bodies assign."""
        bodies, is_loop = list(dict.fromkeys(_bodies(node))), node.op in LOOPS
        test: Any = node.attributes.get("cond") if is_loop else None
        test_token = getattr(test, "token", None)
        require(
            not getattr(test, "assigns", False),
            f"the condition of {node} assigns to a variable. Move that into the loop's body.",
        )
        own = [(body, name, x) for body in bodies for name, x in body.own.items()]
        lifted = [self._lifted(x) for _, _, x in own]
        # All bodies take all of these, under a name that no value has where it is another's.
        formals = {
            body: [
                *body.inputs,
                *(name if holder is body else f"^{at}" for at, (holder, name, _) in enumerate(own)),
            ]
            for body in bodies
        }
        written = sorted(
            {at for body in bodies for at, name in enumerate(formals[body]) if name in body.writes}
        )

        def pure(value: object) -> object:
            if not isinstance(value, StatefulBody):
                return [pure(item) for item in value] if isinstance(value, list) else value
            names, outputs, nodes = formals[value], list(value.outputs), list(value.nodes)
            if not is_loop:
                outputs += [value.writes.get(x, x) for at, x in enumerate(names) if at in written]
            elif value is not test:
                outputs += names[len(outputs) :]
                outputs = [value.writes.get(x, y) for x, y in zip(names, outputs, strict=False)]
                if test_token:
                    # The loop carries the condition's token, to run even if nothing reads it.
                    at = formals[test].index(test_token)
                    nodes.append(SourceNode("Assert", "kept", [names[at]] * 2, ["^kept"]))
                    outputs[at : at + 1] = ["^kept"]
            elif test_token and outputs:
                inputs, outputs = [value.writes[test_token], outputs[0]], ["^checked"]
                nodes.append(SourceNode("Assert", "checked", inputs, outputs))
            return SourceGraph(nodes, dict.fromkeys(names), outputs)

        # A branch's first input is its condition, and the variables follow its own outputs.
        count = len(bodies[0].outputs)
        ports = {at + 1: count + place for place, at in enumerate(written)}
        attributes = {key: pure(value) for key, value in node.attributes.items()}
        node = replace(node, inputs=[*node.inputs, *lifted], attributes=attributes)
        return node, {at: at for at in written} if is_loop else ports

    def _write(self, node: SourceNode, variable: str, new: str) -> str:
        """Record that `node` gives the variable the value `new`, and return the value before.

        Both are routed through the branches and loops of TensorFlow 1 that the node lies in.
        """
        maker, router = self._flow.producer(variable), self.router
        require(
            not (maker and maker.inputs),
            f"{node} assigns to a variable that is chosen at run time, or inside a loop of "
            "TensorFlow 1. Export the graph after tf.compat.v1.enable_control_flow_v2().",
        )
        require(not router.condition_around(node), f"{node} changes state in a loop's condition.")
        values = self.history.setdefault(variable, [])
        old, new = router.routed(
            values[-1] if values else variable,
            new,
            router.surroundings(node),
            # A scope of its own keeps its Merge apart from those of the branch's results.
            lambda _: router.names.fresh(f"{node.name}/state"),
        )
        values.append(new)
        return old

    def _lifted(self, node: SourceNode) -> str:
        """Add a copy of a variable that a body holds, and give its value."""
        value = self.router.add(node.op, node.name, [], node.attributes) + ":0"
        if TOKEN.keys() <= node.attributes.keys():
            self._lifted_tokens.add(value)
        return value
