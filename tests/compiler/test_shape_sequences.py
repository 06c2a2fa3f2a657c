"""Random graphs, each run over a sequence of shapes, against the numpy engine. The long form:

python -m tests.compiler.test_shape_sequences FIRST_SEED COUNT
"""

import faulthandler
import sys
import traceback
from collections import Counter

import numpy as np
import pytest

from graphrun import GraphrunError, Limits, Model
from graphrun.errors import LimitError
from graphrun.ir import Program
from tests.compiler.shapeless import random_graph
from tests.compiler.support import assert_close, blocks

# Each run draws the size of each axis from one of these.
SIZES = (2, 3, 5), (1,), (3, 7, 9), (0, 2, 5), (1, 2, 4), (9, 17, 33), (2, 5, 8, 11)
LIMITS = Limits(max_memory=50_000_000)


def feeds_for(rng, graph, choices):
    """Axes that are declared with one name have one size."""
    feeds, named = {"n": np.array(rng.integers(4))}, {}
    for name in ("x", "other"):
        declared = graph.types[name].shape if graph.types else (None,) * 3
        shape = []
        for dim in declared:
            size = dim if isinstance(dim, int) else rng.choice(choices)
            shape.append(named.setdefault(dim, size) if dim else size)
        feeds[name] = rng.integers(-5, 6, shape).astype(np.float32, order=rng.choice(["C", "F"]))
    return feeds


def outcome(model, feeds):
    try:
        return model.run(feeds)
    except GraphrunError as error:
        return error


def verdict(actual, expected):
    if isinstance(actual, LimitError) or isinstance(expected, LimitError):
        return "over a limit"  # The engines need different amounts.
    if isinstance(actual, GraphrunError) or isinstance(expected, GraphrunError):
        assert not isinstance(actual, dict), f"only the numpy engine says: {expected}"
        assert not isinstance(expected, dict), f"only the compiled engine says: {actual}"
        return "both refuse"
    for name, value in expected.items():
        assert_close(actual[name], value)
    return "same result"


def verdicts(seed):
    """One model meets all the shapes. A second then gets its program from the disk."""
    rng = np.random.default_rng(seed)
    graph = random_graph(rng)
    program = Program(graph, {"": 21})
    runs = [feeds_for(rng, graph, SIZES[at]) for at in rng.permutation(len(SIZES))]
    reference = Model(program, engine="numpy", limits=LIMITS)
    pairs = [(feeds, outcome(reference, feeds)) for feeds in runs]
    found, count = [], 0
    for order in ([*pairs, pairs[0]], pairs[::-1]):
        model = Model(program, engine="compiled", threads=1 + seed % 2, limits=LIMITS)
        assert len(blocks(model, runs[0])) >= count
        # Results are compared last, in case a later run writes over an earlier one's.
        results = [outcome(model, feeds) for feeds, _ in order]
        found += map(verdict, results, (expected for _, expected in order))
        count = len(blocks(model, runs[0]))
    return found + continued(model, reference, runs[0], graph.outputs[0])


def continued(model, reference, feeds, name):
    """The output `name` comes back as `x`, as a decoder's cache does: twice, at the end."""
    pasts, pairs = [feeds["x"]], []
    for at in (0, 1, 2, 2):
        given = feeds | {"x": pasts[at]}
        pairs.append((actual := outcome(model, given), outcome(reference, given)))
        pasts.append(actual[name] if isinstance(actual, dict) else pasts[at])
    return [verdict(*pair) for pair in pairs]


@pytest.mark.parametrize("first", range(0, 12, 4))
def test_both_engines_agree_over_sequences_of_shapes(first):
    tally = Counter(each for seed in range(first, first + 4) for each in verdicts(seed))
    assert tally["same result"] > tally.total() / 2


if __name__ == "__main__":
    faulthandler.enable()
    first, count = map(int, sys.argv[1:])
    tally = Counter()
    for seed in range(first, first + count):
        try:
            tally.update(verdicts(seed))
        except Exception:
            tally["faults"] += 1
            print(f"seed {seed}: {traceback.format_exc(limit=-1)}", flush=True)
    print(dict(tally))
    sys.exit(bool(tally["faults"]))
