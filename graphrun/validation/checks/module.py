"""Compare an export with the PyTorch module that it was made from.

The outputs decide whether something is wrong, so a right export raises no alarm however it was
optimized. Only then is the inside searched, one site after another.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from graphrun.errors import GraphrunError, counted, listing, tolerating_failure
from graphrun.ir import Graph, Node
from graphrun.ops import is_random
from graphrun.validation.case import Case, upstream
from graphrun.validation.checks import Check, Context
from graphrun.validation.compare.distance import distance
from graphrun.validation.compare.sensitivity import Judge
from graphrun.validation.compare.verdict import like, verdict_on
from graphrun.validation.diagnose.evidence import describe_difference
from graphrun.validation.diagnose.exports import causes
from graphrun.validation.diagnose.exports.alignment import Alignment
from graphrun.validation.diagnose.exports.causes import Cause
from graphrun.validation.diagnose.exports.scopes import Scopes
from graphrun.validation.diagnose.exports.search import (
    Site,
    first_site,
    nodes_before,
    site_of_node,
)
from graphrun.validation.references.pytorch.recording import Snapshot
from graphrun.validation.report.results import Finding, Note
from graphrun.validation.report.words import joined, named

if TYPE_CHECKING:
    from graphrun.validation.references.pytorch.module import TorchModule

SIDES = ("the module", "the export")
_MOST_SITES, _MOST_BRANCHES = 24, 4
# The relative error up to which tensors pair. If no site shows, the next bound is tried.
_BOUNDS = (1e-5, 1e-6)


@dataclass
class _Group:
    """The sites of one cause in one kind of module."""

    finding: Finding
    nodes: list[Node] = field(default_factory=list)
    modules: list[str] = field(default_factory=list)


class ModuleCheck(Check):
    def __init__(self, module: TorchModule, context: Context) -> None:
        super().__init__(module, context)
        self._module = module
        self._groups: dict[tuple[str, str], _Group] = {}
        self._notes: dict[str, Note] = {}

    def add(self, case: Case) -> None:
        self.context.progress.announce("Running the module")
        theirs, judge = self._module.values(case), self.context.judge(case)
        verdicts = {}
        for at, name in enumerate(case.graph.outputs):
            if name in theirs:
                verdict = verdict_on(judge, at, theirs[name])
                if verdict[0] == "unchecked" and _only_export_is_random(case, self._module):
                    verdict = "differ", ""
                verdicts[name] = verdict[0]
                self.figures.add(name, case.sample, theirs[name], case.outputs[at], verdict)
        if missing := [name for name in case.graph.outputs if name not in theirs]:
            self._note("unmatched", f"The module gives nothing for the output {listing(missing)}.")
        for node in upstream(case.graph, [name for name in verdicts if verdicts[name] == "agree"]):
            self.context.table.mark(node, "agree")
        wrong = [name for name in verdicts if verdicts[name] == "differ"]
        if wrong and not self._groups:
            self._search(case, wrong)

    def explain(self, case: Case, error: GraphrunError) -> bool:
        if not self._groups:
            self._search(case, [])
        self._note("failure", f"The export fails where the module runs: {error}")
        return True

    def finish(self) -> None:
        super().finish()
        for group in self._groups.values():
            if others := [repr(name) for name in dict.fromkeys(group.modules)][1:]:
                more = counted(len(others), "more module")
                group.finding.details.append(f"The same goes for {more}: {joined(others, 3)}.")
            self.context.table.attach(group.finding, group.nodes)
            self.context.report.findings.append(group.finding)
        self.context.report.notes += self._notes.values()

    def _search(self, case: Case, wrong: Sequence[str]) -> None:
        """`wrong` names the outputs that differ, or none if the graph fails."""
        self.context.progress.announce("Pairing the module's tensors with the graph's values")
        recording = self._module.recording(case)
        keys = [self._module.places[name] for name in wrong] or list(recording.outputs)
        tensors = [recording.outputs[key] for key in keys]
        scopes = Scopes(recording)
        for bound in _BOUNDS:
            alignment = self._mended(case, Alignment(case, recording, bound), scopes, tensors)
            if self._groups:
                break
        else:
            name = wrong[0] if wrong else case.graph.outputs[0]
            self._record_output(case, name, tensors[0], alignment, scopes)
        self._fill_table(case, alignment)

    def _mended(
        self, case: Case, alignment: Alignment, scopes: Scopes, wrong: Sequence[Snapshot]
    ) -> Alignment:
        """Record each site and set it right, until none is left or one cannot be."""
        for _ in range(_MOST_SITES):
            self.context.progress.announce("Looking for where they part")
            if not (site := first_site(alignment, scopes, wrong)):
                return alignment
            if not self._is_rounding(site, alignment):
                site = self._record(case, site, alignment)
            if site.name is None:
                return alignment
            alignment = alignment.set_right(site.name, site.tensor)
            if any(words == causes.TRAINING for words, _ in self._groups):
                return alignment  # That holds for the whole module.
        self._note("search", f"The search ended after {_MOST_SITES} places. There may be more.")
        return alignment

    def _is_rounding(self, site: Site, alignment: Alignment) -> bool:
        """Nodes that amplify rounding may miss the module's tensor, and still be right."""
        if site.name is None or site.name in alignment.pairs:
            return False
        nodes = tuple(upstream(alignment.graph, [site.name], alignment.pairs))
        graph = Graph(nodes, (), (site.name,))
        feeds = {name: alignment.values[name] for name in graph.captures}
        ours = alignment.values[site.name]
        judge = Judge(Case(graph, feeds), [ours], self.context.tolerance)
        return verdict_on(judge, 0, site.tensor.value.reshape(ours.shape))[0] == "agree"

    def _branch(self, case: Case, site: Site, alignment: Alignment) -> tuple[Site, Cause] | None:
        """Force a branch before the site the other way, and look for its result in the graph."""
        recording = alignment.recording
        end = max(
            map(recording.operations.index, site.operations), default=len(recording.operations)
        )
        branches = [
            (at, decision)
            for at, decision in enumerate(recording.decisions)
            if decision.is_branch and decision.after <= end
        ]
        for at, decision in branches[::-1][:_MOST_BRANCHES]:
            for real, forced in self._results_if_flipped(case, alignment, at):
                name = alignment.find(forced.value)
                is_found = real.maker in alignment.sound_operations or real.maker is None
                if name and not (is_found and name in alignment.pairs):
                    fits = real.value.size == forced.value.size
                    nodes = nodes_before(alignment, name)
                    if site.nodes and set(site.nodes) <= set(nodes):
                        nodes = site.nodes  # The rest only follow from these.
                    found = Site([], nodes, decision.call, real, name if fits else None)
                    return found, causes.branch(decision)
        return None

    def _results_if_flipped(
        self, case: Case, alignment: Alignment, at: int
    ) -> Iterator[tuple[Snapshot, Snapshot]]:
        """The results of the call that holds a decision: as they are, and had it gone otherwise."""
        call = alignment.recording.decisions[at].call
        with tolerating_failure():
            forced = self._module.recording(case, at)
            if len(forced.decisions) > at:
                yield from zip(call.outputs, forced.decisions[at].call.outputs, strict=False)

    def _record(
        self, case: Case, site: Site, alignment: Alignment, cause: Cause | None = None
    ) -> Site:
        """Gives the site, which a branch may widen."""
        site, cause = self._branch(case, site, alignment) or (site, cause)
        if self._groups and site.name is None:
            return site  # Past the first site, only what an experiment has shown is told.
        cause = cause or causes.cause_at(site, alignment)
        call = cause.operation.call if cause.operation else site.call
        if (key := (cause.words, call.kind)) not in self._groups:
            message = f"The export parts from {call}{': ' * bool(cause.words)}{cause.words}."
            finding = Finding("expected", message, [], remedy=cause.remedy, sides=SIDES)
            finding.module, finding.sample = call.name, case.sample
            finding.details += filter(None, (cause.sentence, _contrast(site)))
            _describe(finding, site, alignment)
            self._groups[key] = _Group(finding)
        self._groups[key].nodes += site.nodes
        self._groups[key].modules.append(call.name)
        for node in site.nodes:
            self.context.table.mark(node, "differ", f"it parts from {call}")
        return site

    def _record_output(
        self, case: Case, name: str, tensor: Snapshot, alignment: Alignment, scopes: Scopes
    ) -> None:
        """The graph computes all that the module does, yet this output is something else."""
        site = Site([], nodes_before(alignment, name), alignment.recording.calls[0], tensor)
        cause = None
        if getattr(alignment.values.get(name), "shape", None) != tensor.value.shape:
            if name in case.graph.producers:
                site = site_of_node(alignment, scopes, case.graph.producers[name], [], [tensor])
        elif name not in alignment.pairs:
            site.name = name
            site.call = next(filter(None, map(scopes.call_of, site.nodes)), site.call)
        elif tensor in alignment.pairs[name]:
            cause = causes.SPREAD
        else:
            site.name, cause = name, causes.ANOTHER_TENSOR
        self._record(case, site, alignment, cause)

    def _fill_table(self, case: Case, alignment: Alignment) -> None:
        table, graph = self.context.table, case.graph
        for node in alignment.sound_nodes:
            table.mark(node, "agree")
        names = [name for name in alignment.pairs if name in graph.producers]
        with tolerating_failure():
            for name, free in case.values(names).items():
                accumulated = distance(alignment.values[name], free).rms
                table.measure(graph.producers[name], alignment.errors.get(name, 0), accumulated)

    def _note(self, kind: str, message: str) -> None:
        self._notes.setdefault(kind, Note(kind, message))


def _only_export_is_random(case: Case, module: TorchModule) -> bool:
    graph = case.graph
    return not module.is_random and any(is_random(n, graph.constants) for n in graph.all_nodes())


def _contrast(site: Site) -> str:
    ran = list(dict.fromkeys(each.name for each in site.operations if not each.is_view))
    ours = f"the export has {named(site.nodes, 4)}"
    return f"Where the module runs {joined(ran)}, {ours}." if ran else f"There {ours}."


def _describe(finding: Finding, site: Site, alignment: Alignment) -> None:
    name = site.name or (site.nodes[-1].outputs[0] if site.nodes else "")
    right, ours = site.tensor.value, alignment.values.get(name)
    if isinstance(ours, np.ndarray) and (site.name or ours.shape != right.shape):
        ours = ours.reshape(right.shape) if site.name else ours
        describe_difference(finding, name, right, like(right, ours))
