"""Compare a model with the values that it should compute, and find where it diverges from them.

The graph runs on from each expected value, so that only a value's own error counts.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from graphrun.errors import counted, listing, require, tolerating_failure
from graphrun.ir import Node, Value, pruned
from graphrun.ir.dtypes import INTEGERS
from graphrun.validation.case import Case, downstream, upstream
from graphrun.validation.checks import Check, Context
from graphrun.validation.compare.distance import distance, flat, form, gaps
from graphrun.validation.compare.metrics import relative_error
from graphrun.validation.compare.rounding import is_sum
from graphrun.validation.compare.sensitivity import Judge
from graphrun.validation.compare.verdict import (
    Ruling,
    is_minor,
    is_plain_rounding,
    like,
    verdict_on,
)
from graphrun.validation.diagnose.evidence import describe_difference
from graphrun.validation.references.expected import Expected, no_value_in
from graphrun.validation.report.results import Finding, Note, Results
from graphrun.validation.report.words import SIDES_OF_EXPECTED, amount, named

_FEW_NODES = 24
# An input among the expected values is another one if it is off by more than this.
_ANOTHER_INPUT = 0.01


class ExpectedCheck(Check):
    """Compares with expected outputs and inner values, and blames the nodes between them."""

    def __init__(self, expected: Expected, context: Context) -> None:
        super().__init__(expected, context)
        self._expected = expected
        # By the op that gives the wrong value: the finding, and the nodes of each place.
        self._found: dict[str, tuple[Finding, list[list[Node]]]] = {}

    def add(self, case: Case) -> None:
        given = self._expected.values(case)
        for name in case.graph.outputs:
            if name not in given:
                self.figures.add_unchecked(name, no_value_in(self._expected.name))
        if not given:
            return
        self.context.progress.announce(f"Comparing with {self._expected.name}")
        graph = case.graph
        self._require_same_inputs(case, given)
        names = dict.fromkeys(name for name in (*graph.producers, *graph.outputs) if name in given)
        outputs = dict(zip(graph.outputs, case.outputs, strict=True))
        free = {name: outputs[name] for name in names if name in outputs}
        free = free if len(free) == len(names) else case.values(names)
        own, statuses = self._each_by_itself(case, free, given)
        sound = {name for name in names if statuses[name][0] == "agree"}
        for node in upstream(graph, sound, stop=names):
            self.context.table.mark(node, "agree")
        for name, (status, reason) in statuses.items():
            if maker := graph.producers.get(name):
                errors = (distance(given[name], x[name]).largest for x in (own, free))
                self.context.table.measure(maker, *errors)
                if status == "unchecked" and name not in outputs:
                    self.context.table.mark(maker, status, reason)
            if status == "differ":
                self._record(case, name, given, own[name], sound, reason)
        self._add_figures(case, free, given, statuses)

    def finish(self) -> None:
        super().finish()
        report = self.context.report
        for finding, places in self._found.values():
            if others := [nodes[-1] for nodes in places[1:] if nodes]:
                finding.details.append(f"It also goes wrong by itself in {named(others, 3)}.")
            self.context.table.attach(finding, (node for nodes in places for node in nodes))
            report.findings.append(finding)
        report_unmatched(self._expected, report)

    def _require_same_inputs(self, case: Case, given: Mapping[str, Value]) -> None:
        for name in given.keys() & case.feeds.keys() - set(case.graph.outputs):
            require(
                relative_error(case.feeds[name], like(case.feeds[name], given[name]))
                <= _ANOTHER_INPUT,
                f"{self._expected.name} holds another {name!r} than the input that is given, so "
                "its values cannot be this run's. Give the inputs that they were computed from.",
            )

    def _each_by_itself(
        self, case: Case, free: Mapping[str, Value], given: Mapping[str, Value]
    ) -> tuple[Mapping[str, Value], dict[str, Ruling]]:
        """Each value as the model computes it from the expected ones before it, and its status."""
        graph, tolerance = case.graph, self.context.tolerance
        cut = _corrected(case, free, given)
        is_cut = len(cut.feeds) > len(case.feeds)
        own = dict(zip(free, cut.outputs, strict=True)) if is_cut else free
        suspects = [name for name in own if tolerance or not self._is_close(own[name], given[name])]
        is_whole = not is_cut and own.keys() <= set(graph.outputs)
        whole = self.context.agreement(case)
        if is_whole:
            judge, places = whole.judge, graph.outputs
        else:
            outputs = dict(zip(own, cut.graph.outputs, strict=True))
            part = replace(cut, graph=pruned(cut.graph, [outputs[name] for name in suspects]))
            judge, places = Judge(part, [own[name] for name in suspects], tolerance), (*suspects,)
        usual, lenient = (
            replace(whole, judge=each, is_whole=is_whole, rounds_alike=not self._expected.steps)
            for each in (judge, Judge(judge.case, judge.ours, tolerance, worst=True))
        )
        statuses: dict[str, Ruling] = dict.fromkeys(own, ("agree", ""))
        stuck: set[str] = set()  # Wrong values that the run could not replace with right ones.
        for name in suspects:
            before = upstream(graph, [name], stop=cut.feeds)
            if any(not stuck.isdisjoint(node.reads) for node in before):
                statuses[name] = "not run", ""
            elif not self._is_reproduced(case, name, given[name], own[name]):
                # One sum is granted its whole bound, as when it is checked alone.
                agreement = lenient if sum(map(is_sum, before)) == 1 else usual
                statuses[name] = agreement.verdict(places.index(name), given[name])
            if statuses[name][0] == "differ" and name not in cut.feeds:
                stuck.add(name)
        return own, statuses

    def _is_reproduced(self, case: Case, name: str, expected: Value, own: Value) -> bool:
        """A part of the model may round otherwise than the whole, so the whole is asked first."""
        outputs = case.graph.outputs
        if self.context.tolerance or name not in outputs or is_minor(own, expected):
            return False
        return self.context.agreement(case).is_reproduced(outputs.index(name), expected)

    def _is_close(self, ours: Value, theirs: Value) -> bool:
        steps = self._expected.steps
        if steps and form(ours) == form(theirs) and flat(ours).dtype in INTEGERS:
            is_quantized = flat(ours).itemsize <= 2
            return bool(gaps(flat(ours), flat(theirs)).max(initial=0) <= steps * is_quantized)
        return is_plain_rounding(ours, theirs)

    def _record(
        self,
        case: Case,
        name: str,
        given: Mapping[str, Value],
        own: Value,
        sound: Collection[str],
        evidence: str,
    ) -> None:
        graph, table = case.graph, self.context.table
        cleared = set(upstream(graph, sound, stop=given))
        nodes = [
            node
            for node in upstream(graph, [name], stop=given)
            if name in node.outputs or not (node in cleared or table[node].constant)
        ]
        is_vague = len(nodes) > _FEW_NODES and given.keys() <= {*graph.outputs, *graph.inputs}
        blamed = nodes[-1:] if is_vague else nodes
        for node in blamed:
            table.mark(node, "differ", f"{name!r} is not as expected")
        key = nodes[-1].full_op if nodes else name
        if key in self._found:
            places = self._found[key][1]
            places += [blamed] * all(each[-1:] != blamed[-1:] for each in places)
            return
        finding = self._finding(case, name, nodes, is_vague)
        describe_difference(finding, name, like(own, given[name]), own)
        finding.details += filter(None, [evidence])
        self._found[key] = finding, [blamed]

    def _finding(self, case: Case, name: str, nodes: list[Node], is_vague: bool) -> Finding:
        finding = Finding("expected", "", [], sides=SIDES_OF_EXPECTED, sample=case.sample)
        reference, first = self._expected.name, "first " * (not self._found)
        if len(nodes) == 1:
            finding.message = f"The model {first}diverges from {reference} in {nodes[0]}."
            finding.details.append("The values that it reads agree, so it goes wrong by itself.")
            finding.remedy = (
                "Compare this node's weights and attributes with those of the op that made the "
                "expected value. If a lower precision explains it, say how much with `--rtol`."
            )
            return finding
        if is_vague or not nodes:
            finding.message = f"The output {name!r} is not as in {reference}."
        else:
            finding.message = (
                f"The model {first}diverges from {reference} at or before {nodes[-1]}."
            )
            finding.details.append(f"The fault is in one of {named(nodes[::-1])}.")
        finding.remedy = (
            "To narrow it down to one node, give inner values too: `--expect FOLDER`, with a file "
            "for each. If another model made the values, `--against` that model says what changed."
        )
        if self.context.program.producer_name == "pytorch":
            finding.remedy += " In Python, `expect=` also takes the PyTorch module itself."
        return finding

    def _add_figures(
        self,
        case: Case,
        free: Mapping[str, Value],
        given: Mapping[str, Value],
        statuses: Mapping[str, Ruling],
    ) -> None:
        """An output differs if a value on its way does and shows in it, or by the user's bound."""
        graph = case.graph
        wrong = {name for name, (status, _) in statuses.items() if status == "differ"}
        reached = downstream(graph, lambda node: not wrong.isdisjoint(node.outputs))
        for at, name in enumerate(graph.outputs):
            if name not in given:
                continue
            verdict = statuses[name]
            if self.context.tolerance and verdict[0] != "differ":
                verdict = verdict_on(self.context.judge(case), at, given[name])
                if verdict[0] == "differ" and name not in reached:
                    self._record_accumulated(case, name, given[name], free[name])
            elif name in reached and not is_plain_rounding(free[name], given[name]):
                verdict = "differ", ""
            self.figures.add(name, case.sample, given[name], free[name], verdict)

    def _record_accumulated(self, case: Case, name: str, right: Value, own: Value) -> None:
        message = (
            f"The output {name!r} is {amount(relative_error(right, own))} off, though each node "
            "keeps to the tolerance by itself."
        )
        remedy = "Validate with a smaller `--rtol`, to see which nodes add the most."
        finding = Finding(
            "expected", message, [], remedy=remedy, sides=SIDES_OF_EXPECTED, sample=case.sample
        )
        describe_difference(finding, name, like(own, right), own)
        self._found.setdefault(name, (finding, [[case.graph.producers[name]]]))


def report_unmatched(expected: Expected, report: Results) -> None:
    """A name that fits no value is unchecked, unless it is a spare file in a dump."""
    if unmatched := expected.unmatched:
        message = (
            f"{counted(len(unmatched), 'name')} in {expected.name} matched no value that the "
            f"model computes: {listing(unmatched)}.{expected.hint}"
        )
        if unmatched.keys() <= expected.spare:
            report.notes.append(Note("unmatched", message))
        else:
            report.unchecked.append(f"{message} Use the names that `graphrun inspect` lists.")
    if count := len(expected.rearranged):
        message = f"The channels of {counted(count, 'value')} were moved to fit."
        report.notes.append(Note("layout", message))


def _corrected(case: Case, free: Mapping[str, Value], given: Mapping[str, Value]) -> Case:
    """The case that gives the values of `free`, and goes on from each of `given` that fits."""
    inner = free.keys() & case.graph.producers.keys() & case.graph.consumers.keys()
    fitted = {name: like(free[name], given[name]) for name in inner}
    if fed := {name: x for name, x in fitted.items() if form(x) == form(free[name])}:
        with tolerating_failure():  # Wrong sizes among the expected values can stop the run.
            if (cut := _cut(case, fed, free)).outputs:
                return cut
    return _cut(case, {}, free)


def _cut(case: Case, fed: Mapping[str, Value], outputs: Collection[str]) -> Case:
    """The `fed` values become inputs. As outputs they keep their nodes, under other names."""
    names = {name: f"{name}, computed" for name in fed}
    nodes = tuple(
        replace(node, outputs=tuple(names.get(name, name) for name in node.outputs))
        if names.keys() & node.outputs
        else node
        for node in case.graph.nodes
    )
    graph = replace(case.graph, nodes=nodes, inputs=(*case.graph.inputs, *fed))
    return Case(pruned(graph, [names.get(name, name) for name in outputs]), {**case.feeds, **fed})
