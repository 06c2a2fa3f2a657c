"""TensorFlow 1's control flow, rewritten as the Case and While nodes of TensorFlow 2.

A conditional is a Merge of values that Switch nodes let through on different sides of one
predicate. A loop is a frame: Enter, Merge, Switch on a LoopCond, then NextIteration or Exit.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from graphrun.errors import located
from graphrun.formats.onnx.reader import check_depth
from graphrun.importers.slicing import checked_count
from graphrun.importers.source import SourceGraph, SourceNode
from graphrun.importers.tensorflow.dataflow import AFTER, Dataflow, node_name, port
from graphrun.limits import check_deadline

# A predicate, and the side of it on which a value exists, as a Switch's outputs count: 0 is false.
SwitchBranch = tuple[str, int]

_SWITCHES = ("Switch", "_SwitchN")
LOOPS = ("While", "StatelessWhile")
# These need all items of a list to have one shape, or look at none.
_STACKING = {"TensorListStack", "TensorListGather", "TensorListLength"}
_STACKING |= {"TensorArrayGatherV3", "TensorArraySizeV3"}


def structured(nodes: Sequence[SourceNode], outputs: Sequence[str]) -> list[SourceNode]:
    """List the nodes that `outputs` need, with Case and While in place of Switch and Merge."""
    return _Structure(nodes, outputs).region(outputs, lambda value: False)[0]


def guards(flow: Dataflow) -> dict[str, frozenset[SwitchBranch]]:
    """For each node, the branches in which it lies."""
    found: dict[str, frozenset[SwitchBranch]] = {}
    for node in flow.upstream(flow.nodes):
        each = [_value_guards(flow, found, value) for value in node.inputs]
        if node.op == "Merge" and each and _frame(flow, node) is None:
            # A Merge runs if any input has a value, even if it waits for a branch not taken.
            each = [frozenset.intersection(*each)]
        else:
            each += [found[name] for name in node.attributes.get(AFTER, ()) if name in found]
        found[node.name] = frozenset().union(*each)
    return found


def merges_by_predicate(
    flow: Dataflow, found: dict[str, frozenset[SwitchBranch]]
) -> defaultdict[str | None, list[SourceNode]]:
    """The Merge nodes that end each predicate's conditionals. `found` has the nodes' guards."""
    merges = defaultdict(list)
    for node in flow.nodes.values():
        if node.op == "Merge":
            merges[_predicate(flow, found, node)].append(node)
    return merges


def _predicate(
    flow: Dataflow, found: dict[str, frozenset[SwitchBranch]], merge: SourceNode
) -> str | None:
    """The predicate of the conditional that `merge` ends, with an input on each side."""
    if len(merge.inputs) < 2:
        return None
    each = [dict(_value_guards(flow, found, value)) for value in merge.inputs]
    sides = set(range(len(each)))
    return min((name for name in each[0] if {g.get(name) for g in each} == sides), default=None)


def _value_guards(
    flow: Dataflow, found: dict[str, frozenset[SwitchBranch]], value: str
) -> frozenset[SwitchBranch]:
    node = flow.producer(value)
    if node is None or node.name not in found:
        return frozenset()
    if node.op in _SWITCHES and flow.op(node.inputs[1]) != "LoopCond":
        return found[node.name] | {(flow.origin(node.inputs[1]), port(value))}
    return found[node.name]


def _frame(flow: Dataflow, merge: SourceNode) -> object:
    """The loop whose variable `merge` is, if it is one."""
    feeders = {node.op: node for node in map(flow.producer, merge.inputs) if node}
    is_loop = merge.op == "Merge" and feeders.keys() == {"Enter", "NextIteration"}
    return feeders["Enter"].attributes["frame_name"] if is_loop else None


class _Structure:
    """Finds the conditionals and loops among flat nodes, and gathers each into one node."""

    def __init__(self, nodes: Sequence[SourceNode], outputs: Sequence[str]) -> None:
        self._flow = flow = Dataflow(nodes)
        self._readers: defaultdict[str, list[SourceNode]] = defaultdict(list)
        self._ports: defaultdict[str, set[int]] = defaultdict(set)
        for node in nodes:
            for value in node.inputs:
                self._readers[value].append(node)
        for value in (*self._readers, *outputs):
            if flow.producer(value) and value.rpartition(":")[2].isdecimal():
                self._ports[node_name(value)].add(port(value))
        self._outputs = set(outputs)
        merges = [node for node in nodes if node.op == "Merge"]
        self._guards = guards(flow) if merges else {}
        self._frames: defaultdict[object, list[SourceNode]] = defaultdict(list)
        self._choices: defaultdict[str | None, list[SourceNode]] = defaultdict(list)
        for merge in merges:
            self._frames[_frame(flow, merge)].append(merge)
            self._choices[self._predicate(merge)].append(merge)
        self._made: dict[str, SourceNode] = {}
        self._depth = 0

    def region(
        self, outputs: Iterable[str], is_input: Callable[[str], bool], predicate: str = ""
    ) -> tuple[list[SourceNode], list[str]]:
        """The nodes that `outputs` need, and the inputs at which they stop.

        Within it, the Switch nodes of `predicate` simply pass their value on.
        """
        self._depth += 1
        check_depth(self._depth)
        nodes: dict[str, SourceNode] = {}
        inputs: dict[str, None] = {}
        stack = list(outputs)
        while stack:
            check_deadline()
            if is_input(value := stack.pop()):
                inputs[value] = None
            elif (node := self._producer(value)) and node.name not in nodes:
                if node.op in _SWITCHES and self._flow.origin(node.inputs[1]) == predicate:
                    copies = [node.inputs[0]] * len(node.outputs)
                    node = replace(node, op="IdentityN", inputs=copies)
                nodes[node.name] = node
                stack += node.inputs
        self._depth -= 1
        return list(nodes.values()), list(inputs)

    def _producer(self, value: str) -> SourceNode | None:
        node = self._flow.producer(value)
        if node is None:
            return None
        if node.name not in self._made:
            if node.op == "Exit":
                self._add_loop(node)
            elif node.op == "Merge" and (predicate := self._predicate(node)):
                self._add_conditional(node, predicate)
        if node.name not in self._made:
            ports = self._ports[node.name]
            with located(str(node)):
                count = checked_count(max(ports, default=0) + 1)
            outputs = [f"{node.name}:{at}" if at in ports else "" for at in range(count)]
            self._made[node.name] = self._with_ragged_outputs(replace(node, outputs=outputs))
        return self._made[node.name]

    def _with_ragged_outputs(self, node: SourceNode) -> SourceNode:
        """Tell a loop which of its outputs may be lists whose items differ in shape."""
        if node.op not in LOOPS:
            return node
        ragged = {at for at, x in enumerate(node.outputs) if x and not self._is_only_stacked(x)}
        return replace(node, attributes={**node.attributes, "may_be_ragged": ragged})

    def _is_only_stacked(self, value: str) -> bool:
        copies, seen = [value], set()
        while copies:
            seen.add(value := copies.pop())
            if value in self._outputs:
                return False
            for node in self._readers[value]:
                if node.op in ("Identity", "IdentityN"):
                    ports = (at for at, x in enumerate(node.inputs) if x == value)
                    copies += {f"{node.name}:{at}" for at in ports} - seen
                elif node.op not in _STACKING:
                    return False
        return True

    def _guards_of(self, value: str) -> frozenset[SwitchBranch]:
        return _value_guards(self._flow, self._guards, value)

    def _predicate(self, merge: SourceNode) -> str | None:
        """As `_predicate`, but None if the Merge's second output, the side taken, is read."""
        return None if 1 in self._ports[merge.name] else _predicate(self._flow, self._guards, merge)

    def _branch(self, merges: Sequence[SourceNode], guard: SwitchBranch) -> SourceGraph:
        outputs = [x for merge in merges for x in merge.inputs if guard in self._guards_of(x)]
        nodes, inputs = self.region(outputs, lambda x: guard not in self._guards_of(x), guard[0])
        return SourceGraph(nodes, dict.fromkeys(inputs), outputs)

    def _add_conditional(self, merge: SourceNode, predicate: str) -> None:
        """Make one Case node for all the Merge nodes of one `tf.cond`, so that they share work."""
        scope = merge.name.rpartition("/")[0]
        merges = [m for m in self._choices[predicate] if m.name.rpartition("/")[0] == scope]
        feeders = (node_name(value) for m in merges for value in m.inputs)
        if len(merges) > 1 and {*merges} & {*self._flow.upstream(feeders, back_edges=False)}:
            merges = [merge]
        branches = [self._branch(merges, (predicate, side)) for side in range(len(merge.inputs))]
        shared = dict.fromkeys(name for branch in branches for name in branch.inputs)
        outputs = [f"{m.name}:0" for m in merges]
        attributes = {"branches": [replace(branch, inputs=shared) for branch in branches]}
        node = SourceNode("Case", merge.name, [predicate, *shared], outputs, attributes)
        self._made |= {m.name: node for m in merges}

    def _add_loop(self, exit_node: SourceNode) -> None:
        """Make one While node for the loop that `exit_node` leaves."""
        flow = self._flow
        switch = flow.producer(exit_node.inputs[0])
        merge = flow.producer(switch.inputs[0]) if switch and switch.op == "Switch" else None
        if not switch or not merge or (frame := _frame(flow, merge)) is None:
            return
        merges, predicate = self._frames[frame], switch.inputs[1]
        variables = [f"{m.name}:0" for m in merges]
        feeders = [flow.nodes[node_name(value)] for m in merges for value in m.inputs]
        entries = [node.inputs[0] for node in feeders if node.op == "Enter"]
        updates = [node.inputs[0] for node in feeders if node.op == "NextIteration"]
        test = flow.nodes[node_name(predicate)].inputs[0]
        nodes, read = self.region(
            [test, *updates], lambda x: x in variables or flow.op(x) == "Enter", predicate
        )
        invariants = [value for value in read if value not in variables]
        entries += [flow.nodes[node_name(value)].inputs[0] for value in invariants]
        inputs = dict.fromkeys(variables + invariants)
        bodies = {
            "cond": SourceGraph(nodes, inputs, [test]),
            "body": SourceGraph(nodes, inputs, updates + invariants),
        }
        outputs = [self._exit(variable) for variable in variables]
        loop = SourceNode("While", exit_node.name, entries, outputs, bodies)
        loop = self._with_ragged_outputs(loop)
        self._made |= {node_name(value): loop for value in outputs if value}

    def _exit(self, variable: str) -> str:
        """The value in which a loop's variable leaves it, if it does."""
        switches = (node for node in self._readers[variable] if node.op == "Switch")
        readers = (node for switch in switches for node in self._readers[f"{switch.name}:0"])
        return next((f"{node.name}:0" for node in readers if node.op == "Exit"), "")
