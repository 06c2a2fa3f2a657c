"""Leads a new value into the branches and loops of TensorFlow 1 around a node, and out again."""

from collections.abc import Callable, Iterable, Mapping
from operator import eq

from graphrun.importers.slicing import checked_count
from graphrun.importers.source import SourceNode
from graphrun.importers.tensorflow.dataflow import AFTER, Dataflow, node_name, waited_for
from graphrun.importers.tensorflow.switches import SwitchBranch, guards, merges_by_predicate
from graphrun.ir.names import Names

# Loops that lie in each other, from the outside in, each by the name of its frame.
Frames = tuple[object, ...]
# A value as a branch or a loop sees it, and the function that takes its new value out again.
_Passage = tuple[str, Callable[[str], str]]


class Router:
    """Adds Switch, Merge and their like. It must `visit` each node after those it waits for."""

    def __init__(self, flow: Dataflow) -> None:
        self._flow, self._guards = flow, guards(flow)
        self._merges = merges_by_predicate(flow, self._guards)
        self.names = Names(flow.nodes)
        self.added: list[SourceNode] = []
        # For each index of a lowered `tf.switch_case`, how many branches it has.
        self._indices = {
            flow.origin(node.inputs[1]): checked_count(node.attributes.get("num_outs", 0))
            for node in flow.nodes.values()
            if node.op == "_SwitchN" and node.inputs
        }
        # The loops that each node lies in. Of each loop, its predicate and the branches around it.
        self.frames: dict[str, Frames] = {}
        self._loop_tests: dict[Frames, str] = {}
        self._loop_guards: dict[Frames, frozenset[SwitchBranch]] = {}

    def visit(self, node: SourceNode) -> None:
        """Record which loops `node` lies in."""
        frames = max((self.frames.get(name, ()) for name in waited_for(node)), key=len, default=())
        if node.op == "Enter":
            frames += (node.attributes["frame_name"],)
            self._loop_guards.setdefault(frames, self._guards[node.name])
        self.frames[node.name] = frames[:-1] if node.op == "Exit" else frames
        if node.op == "LoopCond" and frames:
            self._loop_tests[frames] = f"{node.name}:0"

    def condition_around(self, node: SourceNode) -> Frames:
        """The innermost loop in whose condition `node` lies, if there is one."""
        frames = self.frames[node.name]
        while frames in self._loop_tests:
            frames = frames[:-1]
        return frames

    def surroundings(self, node: SourceNode) -> list[SwitchBranch]:
        """The branches and loops around `node`, each by its predicate, from the outside in.

        For a node in a loop's condition, only those within that condition count.
        """
        frames, start = self.frames[node.name], self.condition_around(node)
        branches = self._guards[node.name] - self._loop_guards.get(start, frozenset())
        loops = (self._loop_tests[frames[: at + 1]] for at in range(len(start), len(frames)))
        return sorted([*branches, *((test, 1) for test in loops)], key=self._depth)

    def scope_of_results(self, node: SourceNode, predicate: str) -> str:
        """The scope of the Merge nodes that end the branch of `predicate` in which `node` lies."""
        scopes = [merge.name.split("/")[:-1] for merge in self._merges[predicate]]
        parts = node.name.split("/")
        return "/".join(max(scopes, key=lambda x: sum(map(eq, x, parts)), default=parts[:-1]))

    def routed(
        self, old: str, new: str, surroundings: Iterable[SwitchBranch], scope: Callable[[str], str]
    ) -> tuple[str, str]:
        """Lead `old` in and `new` out. `scope` gives the scope of the new nodes, by predicate."""
        ways_out = []
        for guard in surroundings:
            is_loop = self._flow.op(guard[0]) == "LoopCond"
            enter = self._enter_loop if is_loop else self._enter_branch
            old, leave = enter(scope(guard[0]), old, *guard)
            ways_out.append(leave)
        for leave in reversed(ways_out):
            new = leave(new)
        return old, new

    def _depth(self, guard: SwitchBranch) -> tuple[int, int, bool]:
        """Sorts the branches and loops around a node from the outside in."""
        name = node_name(guard[0])
        is_branch = self._flow.op(guard[0]) != "LoopCond"
        return len(self.frames.get(name, ())), len(self._guards.get(name, ())), is_branch

    def _enter_branch(self, scope: str, old: str, predicate: str, side: int) -> _Passage:
        op = "_SwitchN" if predicate in self._indices else "Switch"
        switch = self.add(op, f"{scope}/Switch", [old, predicate])

        def leave(new: str) -> str:
            sides = range(self._indices.get(predicate, 2))
            inputs = [new if at == side else f"{switch}:{at}" for at in sides]
            return self.add("Merge", f"{scope}/Merge", inputs) + ":0"

        return f"{switch}:{side}", leave

    def _enter_loop(self, scope: str, old: str, predicate: str, side: int) -> _Passage:
        frame = {"frame_name": self.frames[node_name(predicate)][-1]}
        enter = self.add("Enter", f"{scope}/Enter", [old], frame)
        # Its second input is known only once the body has been passed through.
        merged = [f"{enter}:0"]
        merge = self.add("Merge", f"{scope}/Merge", merged)
        switch = self.add("Switch", f"{scope}/Switch", [f"{merge}:0", predicate])

        def leave(new: str) -> str:
            merged.append(self.add("NextIteration", f"{scope}/NextIteration", [new]) + ":0")
            return self.add("Exit", f"{scope}/Exit", [f"{switch}:0"]) + ":0"

        return f"{switch}:{side}", leave

    def add(
        self, op: str, name: str, inputs: list[str], attributes: Mapping[str, object] | None = None
    ) -> str:
        """Add a node, and give its name."""
        name = self.names.fresh(name.removeprefix("/"))
        self.added.append(SourceNode(op, name, inputs, (), {**(attributes or {}), AFTER: []}))
        return name
