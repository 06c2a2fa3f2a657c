"""Choose one level for each site, at the least cost that keeps the error within a bound.

The squares of independent errors add up, so a few measured runs suffice: each tries the best choice
for a budget of squared error, and its true error corrects the budget for the next.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

MOST_TRIALS = 8
# Nearer to the bound than this, or for a smaller share of the cost, another trial is not worth it.
_NEAR_ENOUGH, _LEAST_GAIN = 0.92, 0.005
_BUDGET_STEPS = 8192

Choice = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Level:
    """`effect` is the error that this level alone gives the outputs. A site's last has none."""

    cost: float
    effect: float


def cheapest(sites: Sequence[Sequence[Level]], budget: float) -> Choice:
    """The multiple-choice knapsack: the squared effects may add up to `budget`."""

    def steps(level: Level) -> int:
        return round(min(level.effect**2 / budget, 2) * _BUDGET_STEPS)

    costs, picks = np.zeros(_BUDGET_STEPS + 1), []  # The least cost within each number of steps.
    for levels in sites:
        totals = np.full((len(levels), len(costs)), np.inf)
        for total, level in zip(totals, levels, strict=True):
            if (taken := steps(level)) < len(costs):
                total[taken:] = costs[: len(costs) - taken] + level.cost
        costs = totals.min(axis=0)
        picks.append(totals.argmin(axis=0).astype(np.uint8))
    choice, left = [], _BUDGET_STEPS
    for levels, pick in zip(reversed(sites), reversed(picks), strict=True):
        choice.append(int(pick[left]))
        left -= steps(levels[choice[-1]])
    return tuple(reversed(choice))


def search(
    sites: Sequence[Sequence[Level]],
    error_of: Callable[[Choice], float | None],
    bound: float,
    spent: float,
) -> Choice:
    """The cheapest choice that was seen to meet `bound`, or else each site's last level.

    That one has the error `spent`. `error_of` gives None when there is no time for a trial.
    """
    best = tuple(len(levels) - 1 for levels in sites)
    errors = {best: spent}
    room = bound**2 - spent**2
    budget = room * _NEAR_ENOUGH
    low, high = 0.0, math.inf  # Budgets that were seen to pass, and to fail.
    if room <= 0:
        return best
    for trial in range(MOST_TRIALS):
        choice = cheapest(sites, budget)
        if choice not in errors:
            gain = _total(sites, best).cost - _total(sites, choice).cost
            if low and gain < _LEAST_GAIN * _total(sites, best).cost:
                break
            if (error := error_of(choice)) is None:
                break
            errors[choice] = error
        error = errors[choice]
        if error <= bound:
            best, low = min(best, choice, key=lambda each: _total(sites, each).cost), budget
        else:
            high = budget
        if _NEAR_ENOUGH * bound <= error <= bound or high < low * 1.02:
            break
        predicted, added = _total(sites, choice).effect ** 2, error**2 - spent**2
        budget = predicted * room / added * _NEAR_ENOUGH if added > 0 else math.inf
        if not low:  # Be ever bolder until something passes.
            budget = (min(budget, high) or high / 8) * 0.8**trial
        elif not low * 1.02 < budget < high / 1.02:
            budget = math.sqrt(low * min(high, low * 4))
    return best


def _total(sites: Sequence[Sequence[Level]], choice: Choice) -> Level:
    """The summed cost of a choice, and its expected error."""
    levels = [levels[at] for levels, at in zip(sites, choice, strict=True)]
    return Level(sum(x.cost for x in levels), math.hypot(*(x.effect for x in levels)))
