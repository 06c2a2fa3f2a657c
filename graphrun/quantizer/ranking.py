"""The effect that each weight or node has on the outputs, from a bounded number of runs."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import TypeVar

import numpy as np

from graphrun.ir import Graph
from graphrun.validation.case import Case
from graphrun.validation.compare.effects import effects

Site = TypeVar("Site")

# A probe reruns the model from its first change on. All of them together may take about this many
# FLOPs, and a node counts for what Python spends on it.
_FLOPS_TO_SPEND, _FLOPS_OF_A_NODE = 2e12, 2e7
_FEWEST_PROBES, _MOST_PROBES = 16, 256
# An overflow or a changed shape is infinite, yet a finer format may well mend it.
_LARGEST_EFFECT = 10.0


def probe_count(flops: int, nodes: int) -> int:
    affordable = _FLOPS_TO_SPEND / (flops + (nodes + 1) * _FLOPS_OF_A_NODE)
    return int(np.clip(affordable, _FEWEST_PROBES, _MOST_PROBES))


def ranked(
    case: Case,
    costs: Mapping[Site, float],
    losses: Mapping[Site, float],
    variant: Callable[[Sequence[Site]], Graph],
    probes: int,
    advance: Callable[[float], object],
) -> dict[Site, float]:
    """For each site of `costs`, the outputs' error when it alone is lowered, as `variant` does.

    Where sites outnumber `probes`, neighbours share a probe, and divide its effect by their own
    `losses`. A costly site gets one to itself.
    """
    groups = _groups(costs, probes)
    found: dict[Site, float] = {}
    for done, effect in enumerate(effects(case, map(variant, groups))):
        own = [losses.get(site, 1.0) for site in groups[done]]
        gain = min(effect, _LARGEST_EFFECT) / (math.hypot(*own) or 1)
        found |= {site: gain * loss for site, loss in zip(groups[done], own, strict=True)}
        advance((done + 1) / len(groups))
    return found


def _groups(costs: Mapping[Site, float], count: int) -> list[list[Site]]:
    if len(costs) <= count:
        return [[site] for site in costs]
    shares = np.array(list(costs.values()), float) + 1
    shares = (shares / shares.sum() + 1 / len(costs)) / 2
    places = dict(zip(costs, (np.cumsum(shares) - shares / 2) * count, strict=True))
    return [list(group) for _, group in groupby(costs, key=lambda site: int(places[site]))]
