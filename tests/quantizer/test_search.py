import itertools
import math

from hypothesis import given
from hypothesis import strategies as st

from graphrun.quantizer.search import MOST_TRIALS, Level, cheapest, search

SITES = st.lists(st.tuples(st.integers(1, 100), st.floats(0.001, 1)), min_size=1, max_size=5).map(
    lambda pairs: [[Level(c, e), Level(2 * c, e / 30), Level(4 * c, 0)] for c, e in pairs]
)


def cost(sites, choice):
    return sum(levels[at].cost for levels, at in zip(sites, choice, strict=True))


def effect(sites, choice):
    return math.hypot(*(levels[at].effect for levels, at in zip(sites, choice, strict=True)))


@given(SITES, st.floats(0.001, 1))
def test_no_choice_within_the_budget_is_cheaper(sites, bound):
    choice = cheapest(sites, bound**2)
    every = itertools.product(range(3), repeat=len(sites))
    assert effect(sites, choice) <= bound * 1.001
    assert cost(sites, choice) <= min(
        cost(sites, x) for x in every if effect(sites, x) < bound * 0.999
    )


@given(SITES, st.floats(0.001, 1), st.sampled_from([0.3, 1, 4, math.inf]))
def test_the_bound_holds_however_wrong_the_ranking_is(sites, bound, factor):
    trials = []

    def error_of(choice):
        return effect(sites, choice) and effect(sites, choice) * factor

    choice = search(sites, lambda choice: trials.append(choice) or error_of(choice), bound, 0)
    assert error_of(choice) <= bound and len(trials) <= MOST_TRIALS
    if factor < math.inf:
        assert cost(sites, choice) <= 1.01 * cost(sites, cheapest(sites, (bound / factor / 2) ** 2))
