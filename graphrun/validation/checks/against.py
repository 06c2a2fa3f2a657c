"""Compare a model with a second one, and rank where that loses accuracy.

The outputs are compared on every sample, and the inner values on the worst. There the second model
runs twice in step with the first. One run is left alone, and shows the error that accumulates. In
the other, each paired value is set right once it is compared, so that the next comparison shows
only what was lost since.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from graphrun.errors import counted, located, tolerating_failure
from graphrun.interpreter import Visit
from graphrun.ir import Node, Value
from graphrun.ops import is_random
from graphrun.validation.case import Case
from graphrun.validation.checks import Check, Context
from graphrun.validation.compare.distance import (
    INCOMPARABLE,
    Distance,
    converted,
    distance,
    epsilon,
    flat,
    form,
    is_continuous,
)
from graphrun.validation.compare.metrics import output_error
from graphrun.validation.compare.pairing import Pair, overflows, pairs
from graphrun.validation.compare.rounding import is_exact
from graphrun.validation.compare.verdict import PLAIN_ROUNDING, verdict_on
from graphrun.validation.diagnose.health import Health
from graphrun.validation.diagnose.losses import Losses
from graphrun.validation.references.second_model import SecondModel
from graphrun.validation.report.results import Note, RunResult
from graphrun.validation.report.table import merge_run
from graphrun.validation.report.words import amount


class SecondModelCheck(Check):
    def __init__(self, second: SecondModel, context: Context) -> None:
        super().__init__(second, context)
        self._second = second
        self._health = Health("In the second model, the first")
        self._runs: dict[str, RunResult] = {}
        self._worst: tuple[tuple[bool, float], Case, dict[str, Value]] | None = None

    def add(self, case: Case) -> None:
        """An output differs if it is further off than the first model's own rounding explains."""
        self.context.progress.announce("Comparing the outputs")
        theirs, judge = self._second.values(case), self.context.judge(case)
        ours = dict(zip(case.graph.outputs, case.outputs, strict=True))
        wrong = {}
        for own_name, name in self._second.outputs.items():
            apart = distance(ours[name], theirs[name])
            if self.figures.status(name) == "differ" and apart.largest and not judge.tolerance:
                status, reason = self.figures.status(name), ""  # One sample settles it.
            else:
                value = converted(theirs[name], getattr(ours[name], "dtype", None))
                status, reason = verdict_on(judge, case.graph.outputs.index(name), value)
            self.figures.add(name, case.sample, ours[name], theirs[name], (status, reason))
            if status == "differ":
                wrong[name] = theirs[name]
                reason = "in shape" if apart == INCOMPARABLE else f"{amount(apart.rms)} RMS"
            merge_run(self._runs, RunResult(own_name, status, reason, apart.largest))
        badness = bool(wrong), output_error([ours[name] for name in theirs], [*theirs.values()])
        if self._worst is None or badness > self._worst[0]:
            self._worst = badness, case, wrong

    def finish(self) -> None:
        super().finish()
        if self._worst is None:
            return
        report, table = self.context.report, self.context.table
        (_, error), case, wrong = self._worst
        losses = Losses(case, table)
        with located(self._second.name):
            self._compare_inside(case, losses)
        if wrong:
            self.context.progress.announce("Measuring each loss's effect on the outputs")
            report.findings += losses.findings(wrong, error, self._second.graph)
        report.runs += self._runs.values()
        report.notes += self._health.first_notes()
        ran = (table[node] for node in case.graph.nodes)
        if unpaired := [row.name for row in ran if row.status == "not run" and not row.constant]:
            message = (
                f"The second model has no counterpart for {counted(len(unpaired), 'node')}. "
                "What is lost there counts for the next node that has one."
            )
            report.notes.append(Note("unpaired", message, unpaired))

    def _compare_inside(self, first: Case, losses: Losses) -> None:
        second = self._second.case(first)
        paired = pairs(first.graph, second.graph, self._second.inputs)
        for name, partner in self._second.outputs.items():
            if name in second.graph.producers and partner in first.graph.producers:
                paired[name] = Pair(partner)
        reference = _LazyRun(first, (pair.partner for pair in paired.values()))
        self._follow(second, reference, paired, losses)

    def _follow(
        self, case: Case, reference: _LazyRun, paired: Mapping[str, Pair], losses: Losses
    ) -> None:
        free, corrected = dict(case.feeds), dict(case.feeds)
        corrected_steps = case.steps(corrected)
        is_corrected = True
        # A value that overflows cannot be set right. By its name, the node that is to blame.
        overflowed: dict[str, Node] = {}
        for node in case.steps(free, self._visit):
            self.context.progress.advance()
            is_corrected = is_corrected and _advanced(corrected_steps)
            values = corrected if is_corrected else free
            source = next(filter(None, map(overflowed.get, node.reads)), None)
            for name in filter(None, node.outputs):
                if (pair := paired.get(name)) is None:
                    overflowed |= {name: source} if source else {}
                    continue
                right, own = reference.take(pair.partner), pair.decoded(values[name])
                if not _is_comparable(right, own):
                    continue
                maker = reference.graph.producers[pair.partner]
                self.context.table.mark(maker, "agree")
                if overflows(right, own):
                    overflowed[name] = source or maker
                if source:
                    losses.add_inherited(maker, source)
                elif not is_random(node):
                    loss = _loss(right, own, node)
                    accumulated = distance(right, pair.decoded(free[name]))
                    self.context.table.measure(maker, loss.rms, accumulated.rms)
                    if loss.largest > PLAIN_ROUNDING * epsilon(flat(right).dtype):
                        losses.add(pair.partner, right, own, loss.rms)
                if is_corrected:
                    corrected[name] = pair.encoded(right, corrected[name])

    def _visit(self, visit: Visit) -> Sequence[Value]:
        outputs = visit.outputs()
        self._health.watch(visit.node, visit.inputs, outputs)
        return outputs


class _LazyRun:
    """The first model, which runs only as far as the second needs, and keeps only what it will."""

    def __init__(self, case: Case, wanted: Iterable[str]) -> None:
        self.graph = case.graph
        self._values = dict(case.feeds)
        self._steps = case.steps(self._values)
        self._uses = Counter(wanted)
        self._kept: dict[str, Value] = {}

    def take(self, name: str) -> Value:
        while name not in self._kept:
            made = next(self._steps).outputs
            self._kept |= {each: self._values[each] for each in made if self._uses[each]}
        self._uses[name] -= 1
        return self._kept[name] if self._uses[name] else self._kept.pop(name)


def _loss(right: Value, own: Value, maker: Node) -> Distance:
    only_moves = is_exact(maker) and not overflows(right, own)
    if only_moves and not distance(converted(right, flat(own).dtype), own).largest:
        return Distance()  # Its numbers were rounded before.
    return distance(right, own)


def _is_comparable(right: Value, own: Value) -> bool:
    """Whether the two values are alike enough in form to be the same thing."""
    if form(right, dtypes=False) != form(own, dtypes=False):
        return False
    kinds = ((is_continuous(x), x.dtype.kind in "OU") for x in (flat(right), flat(own)))
    return len(set(kinds)) == 1


def _advanced(steps: Iterator[Node]) -> bool:
    """A value that is set right may no longer fit the shapes of others."""
    with tolerating_failure():
        next(steps)
        return True
    return False
