"""Find each site where an export diverges from its module, and make findings of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from graphrun.errors import counted, listing, tolerating_failure
from graphrun.ir import Graph, Node
from graphrun.validation.case import Case, upstream
from graphrun.validation.compare.distance import Tolerance, distance
from graphrun.validation.compare.sensitivity import Judge
from graphrun.validation.compare.verdict import Status, like, verdict_on
from graphrun.validation.diagnose.evidence import describe_difference
from graphrun.validation.diagnose.exports import causes
from graphrun.validation.diagnose.exports.alignment import (
    BOUND,
    STRICT_BOUND,
    Alignment,
    are_paired,
)
from graphrun.validation.diagnose.exports.causes import Cause
from graphrun.validation.diagnose.exports.scopes import Scopes
from graphrun.validation.diagnose.exports.search import Site, first_site, nodes_before, site_of_node
from graphrun.validation.progress import Progress
from graphrun.validation.references.pytorch.recording import Recording, RecordingError, Snapshot
from graphrun.validation.report.results import Finding, Note
from graphrun.validation.report.table import Table
from graphrun.validation.report.words import joined, named

if TYPE_CHECKING:
    from graphrun.validation.references.pytorch.module import TorchModule

_SIDES = ("the module", "the export")
_MOST_SITES, _MOST_BRANCHES = 24, 4


@dataclass
class _Group:
    """The sites of one cause in one kind of module, which share a finding."""

    finding: Finding
    nodes: list[Node] = field(default_factory=list)
    modules: list[str] = field(default_factory=list)


class ExportDiagnosis:
    """Gathers the findings on one export, and marks their nodes in the report's table."""

    def __init__(
        self, module: TorchModule, table: Table, tolerance: Tolerance, progress: Progress
    ) -> None:
        self.notes: list[Note] = []
        self._module, self._table, self._tolerance = module, table, tolerance
        self._announce = progress.announce
        self._groups: dict[tuple[str, str], _Group] = {}
        self._site_count = 0

    @property
    def has_findings(self) -> bool:
        return bool(self._groups)

    def findings(self) -> Iterator[Finding]:
        """One finding for each cause and kind of module."""
        for group in self._groups.values():
            if others := [repr(name) for name in dict.fromkeys(group.modules)][1:]:
                more = counted(len(others), "more module")
                group.finding.details.append(f"The same goes for {more}: {joined(others, 3)}.")
            self._table.attach(group.finding, group.nodes)
            yield group.finding

    def explain(self, case: Case, wrong: Sequence[str]) -> None:
        """Make at least one finding on the `wrong` outputs. With none, the graph fails."""
        self._announce("Pairing the module's tensors with the graph's values")
        try:
            recording = self._module.recording(case)
        except RecordingError as error:
            return self._add_unlocated(case, wrong, error)
        scopes, tensors = Scopes(recording), self._results(recording, wrong)
        for bound in (BOUND, STRICT_BOUND):
            alignment = self._add_sites(case, Alignment(case, recording, bound), scopes, tensors)
            if self._groups:
                break
        else:
            name = wrong[0] if wrong else case.graph.outputs[0]
            self._add_output_site(case, name, tensors[0], alignment, scopes)
        return self._fill_table(case, alignment)

    def step_by_step(self, case: Case, names: Sequence[str]) -> Status | None:
        """Judge these outputs with each step run from the module's inputs to that step.

        A step that is proven to differ makes a finding. None means that neither was shown.
        """
        self._announce("Comparing with the module step by step")
        try:
            recording = self._module.recording(case)
        except RecordingError:
            return None
        tensors, count = self._results(recording, names), self._site_count
        alignment = Alignment(case, recording, BOUND)
        alignment = self._add_sites(case, alignment, Scopes(recording), tensors, proven_only=True)
        if self._site_count > count:
            self._fill_table(case, alignment)
            return "differ"
        pairs = zip(tensors, map(alignment.values.get, names), strict=True)
        return "agree" if all(are_paired(right.value, ours) for right, ours in pairs) else None

    def add_misnamed_inputs(self, case: Case) -> None:
        """The finding for an export that is right if its inputs are taken by position."""
        finding = Finding("expected", "The export's inputs have the wrong names.", [], sides=_SIDES)
        finding.details.append(
            f"It differs from {self._module.binding}, but agrees if the module is given "
            f"{listing(case.graph.inputs)} by position."
        )
        finding.remedy = "Export again, with `input_names` in the order of `forward`'s arguments."
        finding.module, finding.sample = "", case.sample
        readers = (case.graph.consumers.get(name, ()) for name in case.graph.inputs)
        self._groups["names", ""] = _Group(finding, [nodes[0] for nodes in readers if nodes])

    def _add_unlocated(self, case: Case, wrong: Sequence[str], error: RecordingError) -> None:
        what = f"The export's output {listing(wrong)} differs" if wrong else "The export fails"
        finding = Finding("expected", f"{what}, and graphrun cannot say where.", [], sides=_SIDES)
        finding.details.append("The module runs, but graphrun's recorder cannot follow it.")
        finding.details.append(f"Cause: {str(error).rstrip('.')}.")
        finding.remedy = "Export its submodules one by one, and validate each."
        finding.sample = case.sample
        for name in wrong[:1]:
            right, ours = self._module.values(case)[name], case.values([name])[name]
            describe_difference(finding, name, right, like(right, ours))
        nodes = [case.graph.producers[name] for name in wrong if name in case.graph.producers]
        self._groups["unlocated", ""] = _Group(finding, nodes)

    def _results(self, recording: Recording, names: Sequence[str]) -> list[Snapshot]:
        """The module's tensors for these outputs of the graph, or all its results for none."""
        keys = [self._module.result_keys[name] for name in names] or list(recording.outputs)
        return [recording.outputs[key] for key in keys]

    def _add_sites(
        self,
        case: Case,
        alignment: Alignment,
        scopes: Scopes,
        wrong: Sequence[Snapshot],
        proven_only: bool = False,
    ) -> Alignment:
        """Add each site and go on from the module's tensor there, for as long as that works."""
        for _ in range(_MOST_SITES):
            self._announce("Looking for where they diverge")
            site = first_site(alignment, scopes, wrong)
            if site is None or (proven_only and site.name is None):
                return alignment
            if not self._is_rounding(site, alignment):
                site = self._add_site(case, site, alignment)
            if site.name is None:
                return alignment
            alignment = alignment.with_value(site.name, site.tensor)
            if any(summary == causes.TRAINING for summary, _ in self._groups):
                return alignment  # That holds for the whole module.
        message = f"The search ended after {_MOST_SITES} places. There may be more."
        self.notes = [Note("search", message)]
        return alignment

    def _is_rounding(self, site: Site, alignment: Alignment) -> bool:
        """Whether the site's nodes amplify rounding enough to miss the module's tensor."""
        if site.name is None or site.name in alignment.pairs:
            return False
        nodes = tuple(upstream(alignment.graph, [site.name], alignment.pairs))
        graph = Graph(nodes, (), (site.name,))
        feeds = {name: alignment.values[name] for name in graph.captures}
        ours = alignment.values[site.name]
        judge = Judge(Case(graph, feeds), [ours], self._tolerance)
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
                is_found = real.maker in alignment.verified_operations or real.maker is None
                if name and not (is_found and name in alignment.pairs):
                    fits = real.value.size == forced.value.size
                    nodes = nodes_before(alignment, name)
                    if site.nodes and set(site.nodes) <= set(nodes):
                        nodes = site.nodes  # The rest only follow from these.
                    found = Site([], nodes, decision.call, real, name if fits else None)
                    return found, causes.branch(decision, alignment)
        return None

    def _results_if_flipped(
        self, case: Case, alignment: Alignment, at: int
    ) -> Iterator[tuple[Snapshot, Snapshot]]:
        """The results of the call that holds a decision: as they are, and had it gone otherwise."""
        call = alignment.recording.decisions[at].call
        with tolerating_failure():
            forced = self._module.recording_with_flipped(case, at)
            if len(forced.decisions) > at:
                yield from zip(call.outputs, forced.decisions[at].call.outputs, strict=False)

    def _add_site(
        self, case: Case, site: Site, alignment: Alignment, cause: Cause | None = None
    ) -> Site:
        """Add a site to the finding for its cause, and return it. A branch may widen it."""
        site, cause = self._branch(case, site, alignment) or (site, cause)
        if self._groups and site.name is None:
            return site  # Past the first site, only what an experiment has shown is told.
        cause = cause or causes.cause_at(site, alignment)
        call = cause.operation.call if cause.operation else site.call
        if (key := (cause.summary, call.kind)) not in self._groups:
            message = f"The export diverges from {call}{': ' * bool(cause.summary)}{cause.summary}."
            finding = Finding("expected", message, [], remedy=cause.remedy, sides=_SIDES)
            finding.module, finding.sample = call.name, case.sample
            finding.details += filter(None, (cause.evidence, _contrast(site)))
            _describe(finding, site, alignment)
            self._groups[key] = _Group(finding)
        self._site_count += 1
        self._groups[key].nodes += site.nodes
        self._groups[key].modules.append(call.name)
        for node in site.nodes:
            self._table.mark(node, "differ", f"it diverges from {call}")
        return site

    def _add_output_site(
        self, case: Case, name: str, tensor: Snapshot, alignment: Alignment, scopes: Scopes
    ) -> None:
        """For a graph that computes all that the module does, yet has another value as output."""
        site = Site([], nodes_before(alignment, name), alignment.recording.calls[0], tensor)
        cause = None
        if getattr(alignment.values.get(name), "shape", None) != tensor.value.shape:
            if name in case.graph.producers:
                site = site_of_node(alignment, scopes, case.graph.producers[name], [], [tensor])
        elif name not in alignment.pairs:
            site.name = name
            site.call = next(filter(None, map(scopes.call_of, site.nodes)), site.call)
        elif tensor in alignment.pairs[name]:
            cause = causes.ACCUMULATED
        else:
            site.name, cause = name, causes.ANOTHER_TENSOR
        self._add_site(case, site, alignment, cause)

    def _fill_table(self, case: Case, alignment: Alignment) -> None:
        table, graph = self._table, case.graph
        for node in alignment.verified_nodes:
            table.mark(node, "agree")
        names = [name for name in alignment.pairs if name in graph.producers]
        with tolerating_failure():
            for name, free in case.values(names).items():
                accumulated = distance(alignment.values[name], free).rms
                table.measure(graph.producers[name], alignment.errors.get(name, 0), accumulated)


def _contrast(site: Site) -> str:
    """A sentence that sets the module's functions beside the export's nodes."""
    ran = list(dict.fromkeys(each.name for each in site.operations if not each.is_view))
    ours = f"the export has {named(site.nodes, 4)}"
    return f"Where the module runs {joined(ran)}, {ours}." if ran else f"There {ours}."


def _describe(finding: Finding, site: Site, alignment: Alignment) -> None:
    name = site.name or (site.nodes[-1].outputs[0] if site.nodes else "")
    right, ours = site.tensor.value, alignment.values.get(name)
    if isinstance(ours, np.ndarray) and (site.name or ours.shape != right.shape):
        ours = ours.reshape(right.shape) if site.name else ours
        describe_difference(finding, name, right, like(right, ours))
