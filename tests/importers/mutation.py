"""Damaged files through an importer, which must run each or refuse it with a GraphrunError.

python -m tests.importers.mutation FILE COUNT
"""

import sys
from collections import Counter
from pathlib import Path

import numpy as np

import graphrun
from graphrun.formats.failures import InternalError
from graphrun.formats.inputs.random_feeds import random_feeds
from graphrun.model import loaded
from tests.robustness.mutations import NUMBERS, pick

LIMITS = graphrun.Limits(max_memory=50_000_000, timeout=10)


def damaged(data, seed):
    """`data` cut short, or with a few bytes changed, dropped or copied from elsewhere."""
    rng = np.random.default_rng(seed)
    spoilt = bytearray(data)
    for _ in range(pick(rng, (1, 1, 2, 4))):
        at, other = rng.integers(max(len(spoilt), 1), size=2)
        match pick(rng, ("bit", "byte", "number") * 3 + ("copy", "drop", "cut")):
            case "bit":
                spoilt[at : at + 1] = bytes(x ^ 1 << rng.integers(8) for x in spoilt[at : at + 1])
            case "byte":
                spoilt[at : at + 1] = [pick(rng, (0, 1, 2, 3, 4, 127, 128, 255))]
            case "number":
                at -= at % 4
                spoilt[at : at + 4] = (pick(rng, NUMBERS) % 2**32).to_bytes(4, "little")
            case "copy":
                spoilt[at : at + 8] = spoilt[other : other + 8]
            case "drop":
                del spoilt[at : at + 4]
            case "cut":
                del spoilt[at:]
    return bytes(spoilt)


def outcome(data, strict=False, **keywords):
    """With `strict`, an internal error is raised: a check should have named the damage."""
    try:
        model = graphrun.load(data, engine="numpy", limits=LIMITS, **keywords)
        with LIMITS.enforced():
            model.run(random_feeds(loaded(model).graph, {}, seed=0, dims={}))
        model.to_onnx()
    except InternalError:
        if strict:
            raise
        return "refused"
    except graphrun.GraphrunError:
        return "refused"
    return "ran"


def check_mutants(data, count=150, **keywords):
    """`data` is a sound model, and `keywords` are for `outcome`."""
    assert outcome(data, **keywords) == "ran"
    tally = Counter()
    for seed in range(count):
        try:
            tally[outcome(damaged(data, seed), **keywords)] += 1
        except Exception as error:
            error.add_note(f"The mutant's seed is {seed}.")
            raise
    # Otherwise the damage is too slight, or too gross, to reach the ops.
    assert tally["ran"]
    assert tally["refused"]
    return tally


if __name__ == "__main__":
    print(dict(check_mutants(Path(sys.argv[1]).read_bytes(), int(sys.argv[2]), strict=True)))
