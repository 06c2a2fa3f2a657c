"""The fused graph as one list of steps, in which `If`, `Loop` and `Scan` are jumps.

What a step contains comes right after it: a fused node's parts, an If's branches, a loop's body.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from graphrun.compiler.fusion import fused
from graphrun.compiler.fusion.nodes import DOMAIN, FusionContext, parts
from graphrun.compiler.lowering.in_place import scattered_again, scattered_each_pass
from graphrun.compiler.lowering.rules.registry import PASSED_TO_FILL, without_unused_outputs
from graphrun.ir import Graph, Node, pruned
from graphrun.ir.names import Names
from graphrun.ops.control_flow import counter_shapes

_BRANCHES = ("then_branch", "else_branch")


@dataclass(slots=True)
class Step:
    """One node in the schedule.

    `following` comes next, unless its rule jumps inside or to `otherwise`. `within` names the nodes
    around it, and `counters` the iterations of those that are loops. `finished` are the values that
    nothing needs after it. `passed` names what its rule hands to the step inside, if that is not
    the node's outputs.
    """

    node: Node
    within: tuple[str, ...]
    counters: tuple[str, ...]
    depth: int
    following: int
    otherwise: int = 0
    starts_block: bool = False
    passed: tuple[str, ...] = ()
    finished: list[str] = field(default_factory=list)


class Schedule:
    """The steps of a graph `with_unique_names`.

    `births` has the first step that gives each value, or -1 for an input.
    """

    def __init__(self, graph: Graph, context: FusionContext) -> None:
        self.steps: list[Step] = []
        self._context, self._within, self._depth = context, tuple[str, ...](), 0
        self._counters: tuple[str, ...] = ()
        self._loops: list[tuple[int, int]] = []
        self._add_graph(graph)
        self.births = dict.fromkeys(graph.inputs, -1)
        self._find_lifetimes(graph.outputs)

    def listing(self) -> Iterator[str]:
        for at, (node, depth) in enumerate((step.node, step.depth) for step in self.steps):
            names = ", ".join(node.outputs) + " = " * bool(node.outputs)
            yield f"{at:5}  {'  ' * depth}{names}{node.full_op}({', '.join(node.inputs)})"

    def sources_of(self, outputs: Sequence[str]) -> set[str]:
        """The values that may become `outputs` as they are. None lies in a loop."""
        names = set(outputs)
        for node in (step.node for step in reversed(self.steps)):
            if node.full_op in ("Identity", f"{DOMAIN}.Move"):
                names.update(
                    x for x, y in zip(node.inputs, node.outputs, strict=False) if y in names
                )
        return names

    def _add_graph(self, graph: Graph) -> None:
        # Binding refuses a faulty node, whether or not a run reaches it.
        used, bound = (
            {*graph.outputs, *(x for node in graph.nodes for x in node.reads)},
            self._context.bound,
        )
        nodes = [
            node if node.domain == DOMAIN else without_unused_outputs(bound[node], used)
            for node in graph.nodes
        ]
        self._context.overwritable |= scattered_again(graph)
        for node in fused(nodes, graph.outputs, self._context):
            self._add_node(node)

    def _add_node(self, node: Node) -> None:
        step, outer = self._add(node), self._within
        # Otherwise each insert would double the versions of its block, by whether it has room.
        step.starts_block = node.full_op == f"{DOMAIN}.SequenceInsert"
        self._depth += 1
        if node.subgraphs:
            self._within = (*outer, str(node.source))
            {"If": self._add_if, "Loop": self._add_loop, "Scan": self._add_scan}.get(
                node.full_op, id
            )(step)
        if node.full_op in PASSED_TO_FILL:
            self._add_fill(step)
        for part in parts(node):
            self._add_node(part)
        self._depth, self._within, step.following = self._depth - 1, outer, len(self.steps)

    def _add(self, node: Node) -> Step:
        self.steps.append(
            Step(node, self._within, self._counters, self._depth, len(self.steps) + 1)
        )
        return self.steps[-1]

    def _own(
        self, op: str, inputs: Sequence[str], outputs: Sequence[str], **attributes: Any
    ) -> Step:
        """Add a step for an internal op. Those have their rules in `rules/control_flow.py`."""
        return self._add(Node(op, tuple(inputs), tuple(outputs), attributes, domain=DOMAIN))

    def _names(self, stem: str, count: int) -> list[str]:
        return [self._context.names.fresh(stem) for _ in range(count)]

    def _opened(self, body: Graph) -> Graph:
        """Prepare a body for inlining: drop what it does not need, and register its constants."""
        body = pruned(body)
        self._context.constants |= {n: x for n, x in body.constants.items() if n not in body.inputs}
        return body

    def _body(self, node: Node, count: int) -> Graph | None:
        """The node's body, if it takes `count` inputs. Old files list its constants among them."""
        body = node.subgraphs["body"]
        if len(body.inputs) != count:
            body = replace(body, inputs=body.required_inputs)
        return self._opened(body) if len(body.inputs) == count else None

    def _add_fill(self, step: Step) -> None:
        """Add the second step of an op whose output sizes come from data."""
        node, attributes = step.node, self._context.bound[step.node].attributes
        step.passed = tuple(self._names(f"{node.label}/count", PASSED_TO_FILL[node.full_op]))
        op = f"Fill{node.full_op}"
        self._add(Node(op, step.passed, node.outputs, attributes, domain=DOMAIN, origin=node))

    def _add_if(self, step: Step) -> None:
        node, jumps = step.node, []
        branches = [node.subgraphs[key] for key in _BRANCHES]
        if all(not g.inputs and len(g.outputs) == len(node.outputs) for g in branches):
            for branch in map(self._opened, branches):
                step.otherwise = len(self.steps)
                self._add_graph(branch)
                jumps.append(self._own("Move", branch.outputs, node.outputs))
            jumps[0].following = len(self.steps)

    def _add_loop(self, step: Step) -> None:
        trips, condition, *initial = (*step.node.inputs, "", "")[: max(2, len(step.node.inputs))]
        body = self._body(step.node, 2 + len(initial))
        if body and max(len(initial), len(step.node.outputs)) < len(body.outputs):
            rows = body.outputs[1 + len(initial) :]
            carried = zip(initial, body.inputs[2:], body.outputs[1:], strict=False)
            self._add_passes(step, body, list(carried), rows, (trips, condition, body.outputs[0]))

    def _add_scan(self, step: Step) -> None:
        node, attributes = step.node, self._context.bound[step.node].attributes
        count = len(node.inputs) - attributes["num_scan_inputs"]
        body = self._body(node, len(node.inputs)) if node.opset >= 9 else None
        if (
            not body
            or not 0 <= count < len(node.inputs)
            or max(count, len(node.outputs)) > len(body.outputs)
        ):
            return
        rows = body.outputs[count:]
        layouts = [
            _layouts(attributes, "input", len(node.inputs) - count),
            _layouts(attributes, "output", len(rows)),
        ]
        if layouts[0] is not None and layouts[1] is not None:
            scanned = self._names("scanned", len(node.inputs) - count)
            (trips,) = self._names("trips", 1)
            self._own("Scanned", node.inputs[count:], [trips, *scanned], layouts=layouts[0])
            carried = zip(node.inputs[:count], body.inputs, body.outputs, strict=False)
            self._add_passes(step, body, list(carried), rows, (trips, "", ""), scanned, layouts[1])

    def _add_passes(
        self,
        step: Step,
        body: Graph,
        carried: list[tuple[str, str, str]],
        rows: Sequence[str],
        control: tuple[str, str, str],
        scanned: Sequence[str] = (),
        layouts: Sequence[tuple[int, int]] | None = None,
    ) -> None:
        """Add a loop's steps. `carried` has each value's name before the loop, in an iteration and
        after one. `control` names the trip count, and the condition before and after."""
        trips, first_condition, condition = control
        counter, following, going = self._names("pass", 3)
        stacks, grown = self._names("stack", len(rows)), self._names("stack", len(rows))
        finals = [inside for _, inside, _ in carried]
        # What is carried round unchanged may be a weight, and should stay one.
        copies = {
            node.outputs[0]: node.inputs[0] for node in body.nodes if node.full_op == "Identity"
        }
        fixed = [each for each in carried if copies.get(each[2], each[2]) == each[1]]
        self._own("Move", [each[0] for each in fixed], [each[1] for each in fixed])
        varying = [each for each in carried if each not in fixed]
        before, inside, after = ([each[side] for each in varying] for side in range(3))
        shapes, state = self._names("shape", len(varying)), [counter, going, *inside, *stacks]
        own = scattered_each_pass(body, dict(zip(inside, after, strict=True)))
        self._context.overwritable |= own
        self._own(
            "Enter",
            [first_condition, *before],
            [*state, *shapes],
            stacks=len(stacks),
            copied=[name in own for name in inside],
        )
        head, start = len(self.steps), [counter, trips, going]
        if scanned:
            test = self._own("While", start, [following, "", ""], shapes=((), ()))
            self._own("Rows", [counter, *scanned], body.inputs[len(carried) :])
        else:
            test = self._own(
                "While", start, [following, *body.inputs[:2]], shapes=counter_shapes(body)
            )
        test.starts_block, step.otherwise = True, head
        self._counters += (counter,)
        self._add_graph(body)
        self._counters = self._counters[:-1]
        for stack, row, result in zip(stacks, rows, grown, strict=True):
            # The body's block should not depend on whether a stack is full.
            self._own(
                "Append", [stack, row, counter, trips], [result], name=row
            ).starts_block = True
        inputs = [following, condition, *after, *grown, *shapes]
        self._own("Continue", inputs, state, stacks=len(stacks)).following = head
        test.otherwise = len(self.steps)
        self._loops.append((head, test.otherwise))
        outputs = step.node.outputs
        self._own("Move", finals[: len(outputs)], outputs[: len(finals)])
        layouts = layouts or [(0, 1)] * len(rows)
        for stack, output, layout in zip(stacks, outputs[len(finals) :], layouts, strict=False):
            self._own("Stacked", [stack, counter], [output], layout=layout)

    def _find_lifetimes(self, outputs: Sequence[str]) -> None:
        deaths: dict[str, int] = {}
        for at, step in enumerate(self.steps):
            for name in (*step.node.outputs, *step.passed):
                self.births.setdefault(name, at)
            deaths |= dict.fromkeys((*step.node.reads, *step.node.outputs), at)
        # What comes from before a loop is needed until that has ended. Inner loops are first.
        for head, end in self._loops:
            for step in self.steps[head:end]:
                for name in (*step.node.reads, *step.node.outputs):
                    if self.births.get(name, head) < head:
                        deaths[name] = max(deaths[name], end)
        for name in deaths.keys() - {"", *outputs}:
            if name in self.births:
                self.steps[deaths[name]].finished.append(name)
        for step in self.steps:
            step.finished.sort()


def _layouts(attributes: Any, side: str, count: int) -> list[tuple[int, int]] | None:
    """Each scanned tensor's axis and step, if the attributes are valid."""
    axes, directions = (
        attributes[f"scan_{side}_{key}"] or [0] * count for key in ("axes", "directions")
    )
    if not len(axes) == len(directions) == count or not set(directions) <= {0, 1}:
        return None
    return [(axis, 1 - 2 * backward) for axis, backward in zip(axes, directions, strict=True)]


def with_unique_names(graph: Graph) -> Graph:
    """Rename the values of subgraphs, so that no two in the whole graph share a name."""
    bodies = list(graph.walk())[1:]
    counts = Counter(name for part in (*bodies, graph) if bodies for name in part.defined)
    if not (repeated := {name for name, count in counts.items() if count > 1}):
        return graph
    names = Names(graph.all_names())

    def renamed(body: Graph) -> Graph:
        clashes = {name: names.fresh(name) for name in sorted(body.defined & repeated)}
        return _labelled(body).renamed(clashes) if clashes else body

    nodes = (node.map_subgraphs(lambda body: body.map_graphs(renamed)) for node in graph.nodes)
    return replace(graph, nodes=tuple(nodes))


def _labelled(graph: Graph) -> Graph:
    """Name each node by its label, so that messages keep that once its output is renamed."""
    nodes = (replace(node.map_subgraphs(_labelled), name=node.label) for node in graph.nodes)
    return replace(graph, nodes=tuple(nodes))
