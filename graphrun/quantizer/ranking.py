"""The error that each weight or node gives the outputs, measured with a bounded number of runs."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import TypeAlias, TypeVar

import numpy as np

from graphrun.ir import Graph
from graphrun.quantizer.comparison import OutputComparison
from graphrun.quantizer.outputs import ComparedOutput
from graphrun.quantizer.samples import SampleBatch
from graphrun.validation.case import Case
from graphrun.validation.compare.effects import variant_outputs

Site = TypeVar("Site")
# Each output's relative error when one site alone is lowered.
Errors: TypeAlias = Mapping[ComparedOutput, float]

# A probe reruns the model from its first change on. All of them together may take about this many
# FLOPs, and a node counts for what Python spends on it.
_FLOPS_TO_SPEND, _FLOPS_OF_A_NODE = 1e12, 5e6
_FEWEST_PROBES, _MOST_PROBES, _MOST_SAMPLES = 16, 256, 8
# So much of the load is spread over all sites, as a few samples may miss what a site does.
_UNSEEN_SHARE = 0.03
# An overflow or a changed shape is infinite, yet a finer format may well mend it.
_LARGEST_LOAD = 1000.0


def probe_plan(sites: int, flops: float, nodes: int, most_runs: float) -> tuple[int, int]:
    """How many probes to make, and on how many samples. One sample takes `flops`."""
    affordable = max(_FLOPS_TO_SPEND / (flops + (nodes + 1) * _FLOPS_OF_A_NODE), _FEWEST_PROBES)
    runs = int(max(min(affordable, most_runs), 0))
    probes = min(sites, runs, _MOST_PROBES)
    return probes, min(runs // max(probes, 1), _MOST_SAMPLES)


def probe(
    graph: Graph,
    batches: Sequence[SampleBatch],
    outputs: Sequence[ComparedOutput],
    groups: Sequence[Mapping[Site, float]],
    variant: Callable[[Sequence[Site]], Graph],
    may_go_on: Callable[[float], bool],
) -> dict[Site, Errors]:
    """For each site, the outputs' errors when it alone is lowered, as `variant` does to `graph`.

    The sites of a group share a probe, and divide its error by the rounding losses that the group
    gives them. `may_go_on` gets the fraction done. Only the batches that were finished count.
    """
    names = tuple(output.name for output in outputs)
    variants = [_with_outputs(variant(list(group)), names) for group in groups]
    finished: list[list[OutputComparison]] = []
    for batch in batches:
        case, row = Case(_with_outputs(graph, names), batch.feeds), list[OutputComparison]()
        expected = dict(zip(names, case.outputs, strict=True))
        for values in variant_outputs(case, variants):
            actual = dict(zip(names, values or (), strict=False))
            row.append(OutputComparison.of(outputs, [expected], [actual], [batch.size]))
            if not may_go_on((len(finished) + len(row) / len(groups)) / len(batches)):
                break
        if len(row) < len(groups):
            break
        finished.append(row)
    found: dict[Site, Errors] = {}
    for group, column in zip(groups, zip(*finished, strict=True), strict=False):
        whole = OutputComparison({x: [each.differences[x][0] for each in column] for x in outputs})
        errors = {x: whole.error(x, is_pooled=True) for x in outputs}
        for site, loss in group.items():
            share = loss / math.hypot(*group.values()) if loss else 0
            found[site] = {x: error * share if share else 0 for x, error in errors.items()}
    return found


def grouped(
    costs: Mapping[Site, float], losses: Mapping[Site, float], count: int
) -> list[dict[Site, float]]:
    """At most `count` groups of neighbours, with their losses. A costly site gets its own."""
    if len(costs) <= count:
        return [{site: losses[site]} for site in costs]
    shares = np.array(list(costs.values()), float) + 1
    shares = (shares / shares.sum() + 1 / len(costs)) / 2
    places = dict(zip(costs, (np.cumsum(shares) - shares / 2) * count, strict=True))
    groups = groupby(costs, key=lambda site: int(places[site]))
    return [{site: losses[site] for site in group} for _, group in groups]


def site_loads(
    losses: Mapping[Site, float],
    errors: Mapping[Site, Errors],
    added: Mapping[ComparedOutput, float],
) -> dict[Site, float]:
    """Divide the load that all sites together have `added` to each output among them.

    Squared loads add up. Each site's share follows its probe or, without one, its rounding loss.
    """
    added = {output: min(load, _LARGEST_LOAD) for output, load in added.items()}
    measured = dict.fromkeys(losses, 0.0)
    for output, load in added.items():
        own = {site: errors[site].get(output, 0) for site in losses if site in errors}
        total = math.hypot(*filter(math.isfinite, own.values()))
        if math.inf in own.values():  # Those sites explain the load, so the others keep their own.
            load = min(load, total / (output.max_error or 1))
        for site, error in own.items():
            share = _LARGEST_LOAD if error == math.inf else load * error / (total or 1)
            measured[site] = max(measured[site], share)
    finite = math.hypot(*(load for load in measured.values() if load < _LARGEST_LOAD))
    unseen = math.sqrt(_UNSEEN_SHARE) * finite if any(measured.values()) else max(added.values())
    unit = unseen / (math.hypot(*losses.values()) or 1)
    return {site: math.hypot(load, unit * losses[site]) for site, load in measured.items()}


def _with_outputs(graph: Graph, names: tuple[str, ...]) -> Graph:
    return Graph(graph.nodes, graph.inputs, names, graph.constants)
