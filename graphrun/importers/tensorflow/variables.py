"""Variables that a graph assigns, rewritten so that no node changes anything.

A variable's handle stands for its value. An op that writes gives the new value as an output, and
each later reader gets that output in place of the handle.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from graphrun.errors import require
from graphrun.importers.source import SourceGraph, SourceNode
from graphrun.importers.tensorflow.dataflow import AFTER, Dataflow, node_name, waited_for
from graphrun.importers.tensorflow.switches import LOOPS, SwitchBranch, guards
from graphrun.ir.names import Names

VARIABLES = ("VarHandleOp", "VariableV2", "Variable")
_SEEDABLE = ("RandomUniform", "RandomUniformInt", "RandomStandardNormal")

# These write to their first input.
_WRITES = re.compile(
    r"Assign|Resource(Scatter|Apply|Sparse|Strided|CountUpTo)|LookupTable(Insert|Remove)"
    r"|Scatter(Nd)?(Update|Add|Sub|Mul|Div|Min|Max)$|CountUpTo|Apply|SparseApply|StridedSliceAssign"
)
# A value as a branch or a loop sees it, and the function that takes its new value out again.
_Passage = tuple[str, Callable[[str], str]]


@dataclass(frozen=True, eq=False)
class StatefulBody(SourceGraph):
    """A branch or a part of a loop. `nodes` compute its `writes` as well as its outputs."""

    # The last value of each variable that it assigns, by the input or node that is the variable.
    writes: Mapping[str, str] = field(default_factory=dict)
    # The variables that it holds itself. They must outlast it, so its caller takes them over.
    own: Mapping[str, SourceNode] = field(default_factory=dict)


def without_writes(
    nodes: Sequence[SourceNode], roots: Iterable[str], stops: Iterable[str] = ()
) -> tuple[list[SourceNode], dict[str, str]]:
    """Rewrite the nodes. Also gives the last value of each variable that is assigned.

    Only what runs for the nodes named in `roots` counts, as far back as the nodes in `stops`.
    """
    stopped = set(stops)
    flow = Dataflow([SourceNode(x.op, x.name) if x.name in stopped else x for x in nodes])
    order = flow.upstream(roots)
    if not any(map(_writes_anything, order)):
        return list(nodes), {}
    rewriter = _Rewriter(flow)
    changed = {node.name: rewriter.rewritten(node) for node in order if node.name not in stopped}
    last = {variable: values[-1] for variable, values in rewriter.history.items()}
    return [*(changed.get(node.name, node) for node in nodes), *rewriter.added], last


def _is_seeded(node: SourceNode) -> bool:
    return node.op in _SEEDABLE and any(map(node.attributes.get, ("seed", "seed2")))


def _bodies(node: SourceNode) -> list[StatefulBody]:
    values = [*node.attributes.values(), *node.attributes.get("branches", ())]
    return [value for value in values if isinstance(value, StatefulBody)]


def _writes_anything(node: SourceNode) -> bool:
    has_writing_body = any(body.writes for body in _bodies(node))
    is_generator = _is_seeded(node) or node.op == "RngReadAndSkip"
    return has_writing_body or is_generator or bool(_WRITES.match(node.op))


class _Rewriter:
    """Rewrites nodes one by one. They must come in an order in which they can run."""

    def __init__(self, flow: Dataflow) -> None:
        self._flow, self._names, self._guards = flow, Names(flow.nodes), guards(flow)
        switches = (node for node in flow.nodes.values() if node.op == "_SwitchN")
        self._indices = {flow.origin(node.inputs[1]) for node in switches}
        self.added: list[SourceNode] = []
        # For each variable, the values that it is given in turn.
        self.history: dict[str, list[str]] = {}
        # For each node, how many of each variable's writes it waits for.
        self._seen: dict[str, Mapping[str, int]] = {}
        # The variable that an op's output refers to, as that of TensorFlow 1's Assign does.
        self._references: dict[str, str] = {}
        # The loops of TensorFlow 1 that each node lies in, and the predicate of each loop.
        self._frames: dict[str, tuple[object, ...]] = {}
        self._loop_tests: dict[tuple[object, ...], str] = {}

    def rewritten(self, node: SourceNode) -> SourceNode:
        """Replace each variable among the node's inputs with the value that it has by then."""
        seen: dict[str, int] = {}
        for name in waited_for(node):
            for variable, count in self._seen.get(name, {}).items():
                seen[variable] = max(count, seen.get(variable, 0))
        self._seen[node.name] = seen
        self._note_frames(node)
        node, ports = self._with_state(node)
        inputs = list(node.inputs)
        for at, variable in enumerate(map(self._variable, node.inputs)):
            if at in ports:
                inputs[at] = self._write(node, variable, f"{node.name}:{ports[at]}")
                seen[variable] = len(self.history[variable])
            elif variable in seen and node.inputs[at] not in self._references:
                inputs[at] = self.history[variable][seen[variable] - 1]
        return replace(node, inputs=inputs)

    def _note_frames(self, node: SourceNode) -> None:
        frames = max((self._frames.get(name, ()) for name in waited_for(node)), key=len, default=())
        if node.op == "Enter":
            frames += (node.attributes["frame_name"],)
        self._frames[node.name] = frames[:-1] if node.op == "Exit" else frames
        if node.op == "LoopCond":
            self._loop_tests[frames] = f"{node.name}:0"

    def _variable(self, value: str) -> str:
        """The variable that `value` is the handle of, if it is one."""
        origin = self._flow.origin(value, through_switches=True)
        return self._references.get(origin, origin)

    def _with_state(self, node: SourceNode) -> tuple[SourceNode, dict[int, int]]:
        """The node with all its state among its inputs, and the output that each write goes to."""
        if _is_seeded(node):
            zero = {"value": lambda: np.zeros((), np.int64)}
            offset = self._add("Const", f"{node.name}/offset", [], zero)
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
        require(
            not (is_loop and getattr(node.attributes.get("cond"), "writes", None)),
            f"the condition of {node} assigns to a variable. Move that into the loop's body.",
        )
        own = [(body, name, x) for body in bodies for name, x in body.own.items()]
        lifted = [f"{self._add(x.op, x.name, [], x.attributes)}:0" for _, _, x in own]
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
            names, outputs = formals[value], list(value.outputs)
            if not is_loop:
                outputs += [value.writes.get(x, x) for at, x in enumerate(names) if at in written]
            elif value != node.attributes.get("cond"):
                outputs += names[len(outputs) :]
                outputs = [value.writes.get(x, y) for x, y in zip(names, outputs, strict=False)]
            return SourceGraph(value.nodes, dict.fromkeys(names), outputs)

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
        maker = self._flow.producer(variable)
        require(
            not (maker and maker.inputs),
            f"{node} assigns to a variable that is chosen at run time, or inside a loop of "
            "TensorFlow 1. Export the graph after tf.compat.v1.enable_control_flow_v2().",
        )
        values = self.history.setdefault(variable, [])
        old, ways_out = values[-1] if values else variable, []
        for guard in sorted(self._surroundings(node), key=self._depth):
            is_loop = self._flow.op(guard[0]) == "LoopCond"
            enter = self._enter_loop if is_loop else self._enter_branch
            # A scope of its own keeps its Merge apart from those of the branch's results.
            old, leave = enter(self._names.fresh(f"{node.name}/state"), old, *guard)
            ways_out.append(leave)
        for leave in reversed(ways_out):
            new = leave(new)
        values.append(new)
        return old

    def _surroundings(self, node: SourceNode) -> list[SwitchBranch]:
        """The branches and loops of TensorFlow 1 that `node` lies in, each by its predicate."""
        frames, branches = self._frames[node.name], self._guards[node.name]
        loops = [frames[: at + 1] for at in range(len(frames))]
        require(
            all(loop in self._loop_tests for loop in loops)
            and self._indices.isdisjoint(predicate for predicate, _ in branches),
            f"{node} changes state in a loop's condition, or in a lowered tf.switch_case.",
        )
        return [*branches, *((self._loop_tests[loop], 1) for loop in loops)]

    def _depth(self, guard: SwitchBranch) -> tuple[int, int, bool]:
        """Sorts the branches and loops around a node from the outside in."""
        name = node_name(guard[0])
        is_branch = self._flow.op(guard[0]) != "LoopCond"
        return len(self._frames.get(name, ())), len(self._guards.get(name, ())), is_branch

    def _enter_branch(self, scope: str, old: str, predicate: str, side: int) -> _Passage:
        switch = self._add("Switch", f"{scope}/Switch", [old, predicate])

        def leave(new: str) -> str:
            return self._add("Merge", f"{scope}/Merge", [new, f"{switch}:{1 - side}"]) + ":0"

        return f"{switch}:{side}", leave

    def _enter_loop(self, scope: str, old: str, predicate: str, side: int) -> _Passage:
        frame = {"frame_name": self._frames[node_name(predicate)][-1]}
        enter = self._add("Enter", f"{scope}/Enter", [old], frame)
        # Its second input is known only once the body has been passed through.
        merged = [f"{enter}:0"]
        merge = self._add("Merge", f"{scope}/Merge", merged)
        switch = self._add("Switch", f"{scope}/Switch", [f"{merge}:0", predicate])

        def leave(new: str) -> str:
            merged.append(self._add("NextIteration", f"{scope}/NextIteration", [new]) + ":0")
            return self._add("Exit", f"{scope}/Exit", [f"{switch}:0"]) + ":0"

        return f"{switch}:{side}", leave

    def _add(
        self, op: str, name: str, inputs: list[str], attributes: Mapping[str, object] | None = None
    ) -> str:
        name = self._names.fresh(name)
        self.added.append(SourceNode(op, name, inputs, (), {**(attributes or {}), AFTER: []}))
        return name
