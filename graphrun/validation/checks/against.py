"""Compare two models value by value, and rank where the second loses accuracy.

The second model runs twice in step with the first. One run is left alone, and shows the error
that accumulates. In the other, each paired value is set right once it is compared, so that the
next comparison shows only what was lost since.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from graphrun.errors import counted, located, tolerating_failure
from graphrun.formats.inputs.feeds import checked_feeds
from graphrun.interpreter import Visit
from graphrun.ir import Graph, Node, Value, describe
from graphrun.model.contents import Loaded
from graphrun.ops import is_random
from graphrun.passes.interface import specialized
from graphrun.validation.case import Case, downstream
from graphrun.validation.compare.distance import (
    INCOMPARABLE,
    Distance,
    Tolerance,
    distance,
    epsilon,
    flat,
    is_continuous,
)
from graphrun.validation.compare.pairing import Pair, converted, matched, overflows, pairs
from graphrun.validation.compare.rounding import is_exact
from graphrun.validation.compare.sensitivity import Judge
from graphrun.validation.diagnose.health import Health
from graphrun.validation.diagnose.ranking import SIDES, Ranking
from graphrun.validation.progress import Progress
from graphrun.validation.report import Note, Report, RunResult
from graphrun.validation.report.table import Table, merge_run
from graphrun.validation.report.words import amount

# A loss is ranked if it is this many epsilons of the first model.
_ABOVE_ROUNDING = 64


class _Leader:
    """The first model, which runs only as far as the second needs, and keeps only what it will."""

    def __init__(self, case: Case, wanted: Iterable[str]) -> None:
        self._values = dict(case.feeds)
        self._steps = case.steps(self._values)
        self._outputs = case.graph.outputs
        self._uses = Counter(wanted)
        self._kept: dict[str, Value] = {}

    def take(self, name: str) -> Value:
        while name not in self._kept:
            made = next(self._steps).outputs
            self._kept |= {each: self._values[each] for each in made if self._uses[each]}
        self._uses[name] -= 1
        return self._kept[name] if self._uses[name] else self._kept.pop(name)

    def finish(self) -> list[Value]:
        for _ in self._steps:
            pass
        return [self._values[name] for name in self._outputs]


class Rivalry:
    """The table and the findings name the nodes of `rival`, the second model."""

    def __init__(self, rival: Loaded, tolerance: Tolerance, meter: Progress) -> None:
        self._rival, self._tolerance, self._meter = rival, tolerance, meter
        self._table = Table(rival.graph)
        self._health = Health()
        self._ranking = Ranking(self._table)
        self._outputs: dict[str, RunResult] = {}

    def fill(self, report: Report, cases: Iterable[Case]) -> None:
        for self._ranking.sample, case in enumerate(cases):
            self._compare(case)
        report.against = self._rival.origin or SIDES[1]
        report.table, report.runs = self._table.rows, list(self._outputs.values())
        report.findings = self._ranking.findings()
        report.notes = self._health.notes()
        if unpaired := [row.name for row in report.table if row.status == "not run"]:
            message = (
                f"No counterpart was found for {counted(len(unpaired), 'node')} of the second "
                "model. What is lost there counts for the next node that has one."
            )
            report.notes.append(Note("unpaired", message, unpaired))

    def _compare(self, first: Case) -> None:
        graph = self._rival.graph
        inputs = matched("inputs", first.graph.inputs, graph.required_inputs)
        inputs |= {name: name for name in graph.inputs if name in first.feeds}
        outputs = matched("outputs", first.graph.outputs, graph.outputs)
        with located(self._rival.origin or SIDES[1]):
            second = _second_case(graph, {name: first.feeds[inputs[name]] for name in inputs})
        paired = pairs(first.graph, second.graph, inputs)
        for name, partner in outputs.items():
            if name in second.graph.producers and partner in first.graph.producers:
                known = paired.get(name)
                paired[name] = Pair(partner, known.node if known else second.graph.producers[name])
        leader = _Leader(first, (pair.partner for pair in paired.values()))
        theirs = self._follow(second, leader, paired)
        self._judge(first, leader.finish(), second.graph, theirs, outputs)

    def _follow(self, case: Case, leader: _Leader, paired: Mapping[str, Pair]) -> dict[str, Value]:
        free, corrected = dict(case.feeds), dict(case.feeds)
        corrected_steps = case.steps(corrected)
        is_corrected = True
        self._health.next_sample()
        # A value that overflows cannot be set right. By its name, the node that is to blame.
        spoilt: dict[str, Node] = {}
        for node in case.steps(free, self._visit):
            self._meter.advance()
            is_corrected = is_corrected and _advanced(corrected_steps)
            values = corrected if is_corrected else free
            source = next(filter(None, map(spoilt.get, node.reads)), None)
            for name in filter(None, node.outputs):
                if (pair := paired.get(name)) is None:
                    spoilt |= {name: source} if source else {}
                    continue
                right = leader.take(pair.partner)
                own = pair.decoded(values[name])
                if not _is_comparable(right, own):
                    continue
                self._table.mark(pair.node, "agree")
                if overflows(right, own):
                    spoilt[name] = source or node
                if source:
                    self._ranking.add_heir(pair.node, source)
                elif not is_random(node):
                    self._measure(pair, right, own, pair.decoded(free[name]), node)
                if is_corrected:
                    corrected[name] = pair.encoded(right, corrected[name])
        return free

    def _visit(self, visit: Visit) -> Sequence[Value]:
        outputs = visit.outputs()
        self._health.watch(visit.node, visit.inputs, outputs)
        return outputs

    def _measure(self, pair: Pair, right: Value, own: Value, free: Value, maker: Node) -> None:
        node, loss = pair.node, distance(right, own)
        only_moves = is_exact(maker) and not overflows(right, own)
        if only_moves and not distance(converted(right, flat(own).dtype), own).largest:
            loss = Distance()  # Its numbers were rounded before.
        self._table[node].output = describe(own)
        self._table.measure(node, loss.rms, distance(right, free).rms)
        if loss.largest > _ABOVE_ROUNDING * epsilon(flat(right).dtype):
            self._ranking.add_loss(node, pair.partner, right, own, loss.rms)

    def _judge(
        self,
        first: Case,
        ours: list[Value],
        second: Graph,
        theirs: Mapping[str, Value],
        outputs: Mapping[str, str],
    ) -> None:
        """An output differs if it is further off than the first model's own rounding explains."""
        self._meter.announce("Judging the outputs")
        judge = Judge(first, ours, self._tolerance)
        random = downstream(first.graph, lambda node: is_random(node, first.graph.constants))
        for name, partner in outputs.items():
            at = first.graph.outputs.index(partner)
            value = converted(theirs[name], getattr(ours[at], "dtype", None))
            apart = distance(ours[at], value)
            result = RunResult(name, "agree", error=apart.largest)
            if partner in random and apart.largest > 1e-3 and _is_unsteady(first, at, ours[at]):
                result.status, result.reason = "unchecked", f"it depends on {random[partner]}"
            elif not judge.accepts(at, value, [ours[at]]):
                size = "in shape" if apart == INCOMPARABLE else f"{amount(apart.rms)} RMS"
                result.status, result.reason = "differ", size
                self._ranking.add_wrong_output(second.producers.get(name), name, ours[at], value)
            merge_run(self._outputs, result)


def _is_comparable(right: Value, own: Value) -> bool:
    """Whether the two values are alike enough in form to be the same thing."""
    is_same_kind = is_continuous(flat(right)) == is_continuous(flat(own))
    return is_same_kind and distance(right, own) != INCOMPARABLE


def _second_case(graph: Graph, given: Mapping[str, Value]) -> Case:
    dtypes = {name: getattr(graph.types.get(name), "dtype", None) for name in given}
    feeds = checked_feeds(graph, {name: converted(given[name], dtypes[name]) for name in given})
    return Case(specialized(graph, graph.outputs, feeds), feeds)


def _advanced(steps: Iterator[Node]) -> bool:
    """A value that is set right may no longer fit the shapes of others."""
    with tolerating_failure():
        next(steps)
        return True
    return False


def _is_unsteady(case: Case, at: int, ours: Value) -> bool:
    return bool(distance(ours, case.run()[at]).largest)
