"""Check each node alone, on the inputs that it had in our run.

A node also runs on what the runtime made of the nodes before it. The first comparison gives the
node's own error, and the second the error that has accumulated up to it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

import ml_dtypes
import numpy as np

from graphrun.errors import counted
from graphrun.interpreter import Visit
from graphrun.ir import Node, Tensor, Value
from graphrun.ops import is_random
from graphrun.validation.case import Case
from graphrun.validation.checks import Context
from graphrun.validation.compare.distance import (
    INCOMPARABLE,
    distance,
    flat,
    form,
    gaps,
    is_continuous,
)
from graphrun.validation.compare.open_order import is_also_right
from graphrun.validation.compare.rounding import can_flip_at_ties, is_cast, is_exact, rounding
from graphrun.validation.compare.sensitivity import Judge, node_spreads
from graphrun.validation.diagnose.evidence import ANOTHER_RESULT, Fault, runtime_remedy
from graphrun.validation.diagnose.lowerings import lowering_finding, lowering_outputs
from graphrun.validation.diagnose.optimizers import SATURATION, may_saturate
from graphrun.validation.references import Failure
from graphrun.validation.references.deploy import is_custom
from graphrun.validation.references.process import Outcome
from graphrun.validation.references.runtimes import UNOPTIMIZED
from graphrun.validation.references.single_node import Attempt, NodeRunner
from graphrun.validation.report.results import Finding

# In a loop, a node is checked on this many first runs, and then on each power of two.
_FIRST_RUNS = 8


@dataclass
class Trace:
    """What one run of the graph leaves for the checks of the whole model."""

    ours: list[Value] = field(default_factory=list)
    chained: list[Value] = field(default_factory=list)
    random_nodes: set[Node] = field(default_factory=set)
    draws: dict[str, Value] = field(default_factory=dict)
    has_narrow_floats: bool = False
    computed_bytes: int = 0


class NodeChecker:
    """Runs each node alone in the runtime, and gathers those that differ."""

    def __init__(self, context: Context, runner: NodeRunner) -> None:
        self.older_opsets: dict[Node, int] = {}
        self._table, self._tolerance = context.table, context.tolerance
        self._runner, self._runtime, self._progress = runner, runner.runtime.name, context.progress
        self._faults: dict[tuple[str, str], Fault] = {}
        self._runs: Counter[Node] = Counter()
        self._checks_every_run = False
        # By name: our value and the runtime's, for the live values on which the two are apart.
        self._chain: dict[str, tuple[Value, Value]] = {}
        self._pending: Callable[[], None] | None = None
        self._trace = Trace()
        self._sample = 0

    def check(self, case: Case) -> Trace:
        """Check every node that runs on this sample."""
        trace = self._trace = Trace()
        self._sample = case.sample
        self._runs.clear()
        trace.ours = case.run(self._visit)
        self._compare_pending()
        trace.chained = list(map(self._chained, case.graph.outputs, trace.ours))
        self._chain.clear()
        return trace

    def faults(self) -> list[Fault]:
        """The faults found: one for each op and way of failing, with all its nodes."""
        for fault in self._faults.values():
            if more := len(fault.nodes) - 1:
                fault.finding.details.append(f"The same goes for {counted(more, 'more node')}.")
        return list(self._faults.values())

    def _visit(self, visit: Visit) -> Sequence[Value]:
        node = visit.node
        count = self._runs[node] = self._runs[node] + 1
        if count == 1:
            self._progress.advance()
        is_checked = self._checks_every_run or count <= _FIRST_RUNS or count.bit_count() == 1
        outputs = self._check(visit, count) if is_checked else visit.outputs()
        self._trace.has_narrow_floats |= any(is_continuous(y) and y.itemsize == 2 for y in outputs)
        self._trace.computed_bytes += sum(getattr(y, "nbytes", 0) for y in outputs)
        for name in visit.finished:
            self._chain.pop(name, None)
        return outputs

    def _check(self, visit: Visit, run: int) -> Sequence[Value]:
        """Run the node on both sides, and give our outputs.

        While the runtime works, we compute ours and compare the results of the node before.
        """
        node = visit.node

        @cache
        def compute() -> Sequence[Value]:
            outputs = visit.outputs()
            self._compare_pending()
            return outputs

        if node.subgraphs:
            compute()  # The nodes inside it need the runtime too.
        if self._is_random(visit):
            self._trace.random_nodes.add(node)
            self._trace.draws |= zip(
                filter(None, node.outputs), _named(node, compute()), strict=True
            )
            self._table.mark(node, "unchecked", "it draws random numbers")
            return compute()
        case = self._runner.case(node, visit.scope)
        chained = {name: self._chained(name, value) for name, value in case.feeds.items()}
        inherits = any(chained[name] is not value for name, value in case.feeds.items())
        attempt = self._runner.run(case, [chained] * inherits, compute)
        ours = _named(node, compute())
        self._extend_chain(case, ours, attempt.outcomes[-1])
        self._pending = partial(self._compare, visit, run, attempt, ours)
        if node.subgraphs:
            self._compare_pending()
        return compute()

    def _compare_pending(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending()

    def _compare(self, visit: Visit, run: int, attempt: Attempt, ours: list[Value]) -> None:
        """Judge the runtime's result for one run of a node, and enter it in the table."""
        node, table = visit.node, self._table
        theirs, *chained = attempt.outcomes
        if isinstance(theirs, Failure):
            if theirs.fatal and not self._excused_by_inner_node(node):
                self._record(attempt, run, ours)
            else:
                table.mark(node, "unchecked", f"{self._runtime} {theirs}")
            return
        if attempt.opset is not None:
            self.older_opsets[node] = attempt.opset
        own = _largest_error(ours, theirs)
        if own and is_also_right(visit, *(_by_position(node, side) for side in (ours, theirs))):
            table.mark(node, "agree", "in another order, which the standard allows")
            return
        table.measure(node, own, _largest_error(ours, chained[0]) if chained else own)
        if not own and form(ours) == form(theirs):
            table.mark(node, "agree")
        elif node.subgraphs:
            self._compare_control_flow(attempt, run, ours, theirs)
        else:
            self._compare_elements(visit, run, attempt, ours, theirs)

    def _is_random(self, visit: Visit) -> bool:
        node = visit.node
        if node.subgraphs:
            return not self._trace.random_nodes.isdisjoint(_inner_nodes(node))
        return is_random(node, visit.scope)

    def _chained(self, name: str, ours: Value) -> Value:
        then, theirs = self._chain.get(name, (None, None))
        return theirs if then is ours else ours  # One from an earlier iteration does not count.

    def _extend_chain(self, case: Case, ours: list[Value], theirs: Outcome) -> None:
        """Keep the runtime's results for later nodes, where they differ from ours but fit."""
        if isinstance(theirs, Failure):
            return
        for name, mine, other in zip(case.graph.outputs, ours, theirs, strict=True):
            if form(mine) == form(other) and not np.array_equal(flat(mine), flat(other)):
                self._chain[name] = mine, other

    def _compare_elements(
        self, visit: Visit, run: int, attempt: Attempt, ours: list[Value], theirs: list[Value]
    ) -> None:
        for at, name in enumerate(attempt.case.graph.outputs):
            if form(ours[at]) != form(theirs[at]):
                return self._record(attempt, run, ours, at)
            position = visit.node.outputs.index(name)
            outside = self._outside(visit, position, flat(ours[at]), flat(theirs[at]))
            if outside.any():
                return self._record(attempt, run, ours, at, outside)
        return self._table.mark(visit.node, "agree")

    def _outside(self, visit: Visit, at: int, ours: Tensor, theirs: Tensor) -> Tensor:
        """A mask of the elements whose difference rounding does not explain."""
        node, apart = visit.node, gaps(ours, theirs)
        if self._tolerance:
            return np.asarray(apart > self._tolerance.allowance(ours))
        continuous = is_continuous(ours)
        may_round = continuous or can_flip_at_ties(node)
        if is_exact(node) or is_cast(node) or not may_round or not apart.any():
            may_be_flushed = continuous and ours.dtype != np.float16
            return np.asarray(apart > (ml_dtypes.finfo(ours.dtype).tiny if may_be_flushed else 0))
        allowance = rounding(visit.op, visit.inputs, ours).allowance(ours) if continuous else 0
        outside = apart > allowance
        spreads = node_spreads(visit, at, ours)
        while outside.any() and (spread := next(spreads, None)) is not None:
            outside = apart > allowance + spread
        return np.asarray(outside)

    def _compare_control_flow(
        self, attempt: Attempt, run: int, ours: list[Value], theirs: list[Value]
    ) -> None:
        """Judge an If or a Loop as a whole model, since errors build up inside it."""
        case = attempt.case
        node = case.graph.nodes[0]
        wrong = Judge(case, ours, self._tolerance).wrong(theirs)
        if not wrong:
            return self._table.mark(node, "agree")
        if not self._checks_every_run and not self._differing_inner_node(node):
            # The fault may lie in an iteration that was skipped.
            self._checks_every_run = True
            case.run(lambda visit: visit.outputs() if visit.node is node else self._visit(visit))
            self._compare_pending()
            self._checks_every_run = False
        if not self._excused_by_inner_node(node):
            self._record(attempt, run, ours, wrong[0])
        return None

    def _differing_inner_node(self, node: Node) -> Node | None:
        return next((n for n in _inner_nodes(node) if self._table[n].status == "differ"), None)

    def _excused_by_inner_node(self, node: Node) -> bool:
        if inner := self._differing_inner_node(node):
            self._table.mark(node, "unchecked", f"it holds {inner}, which differs")
        return inner is not None

    def _record(
        self,
        attempt: Attempt,
        run: int,
        ours: list[Value],
        at: int = 0,
        outside: Tensor | None = None,
    ) -> None:
        case, theirs = attempt.case, attempt.outcomes[0]
        node = case.graph.nodes[0]
        what = theirs.what if isinstance(theirs, Failure) else ANOTHER_RESULT
        in_lowering = self._lowering_differs(case, ours, theirs)
        who = "its lowering" if in_lowering else self._runtime
        is_new = self._table[node].status != "differ"
        self._table.mark(node, "differ", f"{who} {what}")
        if known := self._faults.get((node.full_op, what)):
            known.nodes += [node] * is_new
            return
        if in_lowering:
            finding = lowering_finding(node, self._sample)
        else:
            finding = Finding("node", f"{who} {what} in {node}.", [], sample=self._sample)
            finding.sides, finding.remedy = ("graphrun", who), runtime_remedy(who, "this node")
        fault = Fault(finding, [node], case, ours, theirs, [at], UNOPTIMIZED, opset=attempt.opset)
        fault.explain(outside)
        if run > 1 and not self._checks_every_run:
            finding.details.append(f"It shows on the node's run {run}.")
        if outside is not None and may_saturate(case):
            finding.details.append(f"A likely cause: {SATURATION}")
        if is_custom(node) and not in_lowering:
            finding.details.append(f"{who} ran the op's lowering, which is right on graphrun.")
        self._faults[node.full_op, what] = fault

    def _lowering_differs(self, case: Case, ours: list[Value], theirs: Outcome) -> bool:
        """Whether a custom op's lowering gives on our own engine what it gives in the runtime."""
        if isinstance(theirs, Failure) or not is_custom(case.graph.nodes[0]):
            return False
        if (lowered := lowering_outputs(case)) is None or form(lowered) != form(ours):
            return lowered is not None
        return distance(lowered, theirs).largest < distance(lowered, ours).largest


def _largest_error(ours: Sequence[Value], theirs: Outcome) -> float:
    if isinstance(theirs, Failure):
        return INCOMPARABLE.largest
    return max((distance(*pair).largest for pair in zip(ours, theirs, strict=True)), default=0.0)


def _named(node: Node, outputs: Sequence[Value]) -> list[Value]:
    """The outputs that the node does not leave out."""
    return [value for name, value in zip(node.outputs, outputs, strict=True) if name]


def _by_position(node: Node, outputs: Sequence[Value]) -> list[Value]:
    """The reverse of `_named`, with None for each output that the node leaves out."""
    given = iter(outputs)
    return [next(given) if name else None for name in node.outputs]


def _inner_nodes(node: Node) -> list[Node]:
    return [inner for body in node.subgraphs.values() for inner in body.all_nodes()]
