import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphrun.quantizer.activations import Activations, estimated
from graphrun.quantizer.codes import Format, as_half, by_block, by_row
from graphrun.quantizer.search import MOST_TRIALS, Level, cheapest, search
from tests.quantizer.models import noise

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
        assert cost(sites, choice) <= cost(sites, cheapest(sites, (bound / factor / 2) ** 2))


@pytest.mark.parametrize("shared", [np.ones((400, 1)), noise(400, 3, seed=3)])
def test_errors_cancel_along_what_other_activations_share(shared):
    """They have a mean, or vary together in three directions."""
    common = shared @ noise(shared.shape[1], 256, seed=4) * 2
    weight, (seen, unseen) = noise(32, 256), np.split(noise(400, 256, seed=2) + common, 2)

    def error(activations):
        coded = by_row(weight, activations)
        return np.linalg.norm(unseen @ (coded.codes * coded.scales - weight).T)

    sums = np.stack([np.full(256, 200), seen.sum(0), np.square(seen).sum(0)])
    assert error(estimated(sums, seen)) < 0.6 * error(Activations.unknown(256))


@pytest.mark.parametrize("columns", [64, 70])
def test_blocks_spare_the_columns_that_matter(columns):
    weight, loud = noise(200, columns), np.arange(columns) % 16 == 0

    def error(variances):
        coded = by_block(
            weight, Activations(variances, np.zeros((columns, 0))), Format("int4", 4, 32)
        )
        restored = (coded.codes.astype(float) - coded.zero_points) * coded.scales
        return (restored.reshape(200, -1)[:, :columns] - weight)[:, loud].std()

    assert error(1 + 100.0 * loud) < 0.7 * error(np.ones(columns)) < 0.07


def test_nothing_overflows_or_vanishes_in_float16():
    values = np.array([0, 1e-12, -1e9, -np.inf, 0.5], np.float32)
    assert as_half(values).tolist() == [0, 2.0**-24, -65504, -np.inf, 0.5]
