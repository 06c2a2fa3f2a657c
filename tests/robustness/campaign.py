"""Mutated models through both engines, which must agree on the result or both refuse.

    python -m tests.robustness.campaign FIRST_SEED COUNT

A child process does the work, so that a crash or a hang is reported like any other fault.
"""

import faulthandler
import multiprocessing
import sys
import traceback
from collections import Counter
from functools import lru_cache

import numpy as np
import pytest

from graphrun import GraphrunError, Limits, Model
from graphrun.errors import LimitError
from graphrun.ir import Program
from tests.compiler.conftest import guard_pages
from tests.robustness.layers import random_model
from tests.robustness.mutations import mutated, other_tensor, pick

LIMITS = Limits(max_memory=20_000_000, timeout=10)
# Enough unless there are kernels to compile. A mutant may well loop for ever.
HASTY = Limits(max_memory=20_000_000, timeout=0.5)
HANG_SECONDS = 60
# Neighbouring seeds spoil the same model, and so need few new kernels.
MUTANTS_OF_A_MODEL = 200
TOLERANCE = 2e-4
SOUND = ("same result", "both refuse", "over a limit", "ill-conditioned")


@lru_cache(maxsize=1)
def valid_model(number):
    return random_model(np.random.default_rng(number))


def mutant(seed):
    """A graph, and inputs for two runs. The second meets the program that the first has left."""
    rng = np.random.default_rng([seed, 1])
    graph, feeds = valid_model(seed // MUTANTS_OF_A_MODEL)
    for _ in range(pick(rng, (1, 1, 2))):
        graph, feeds = mutated(rng, graph, feeds)
    changed = {name: other_tensor(rng, feeds[name]) for name in feeds if rng.random() < 0.6}
    return graph, [feeds, feeds | changed]


def loaded(graph, engine, threads=1, limits=HASTY):
    return Model(Program(graph, {"": 21}), engine=engine, threads=threads, limits=limits)


def outcome(model, feeds):
    try:
        return list(model.run(feeds).values())
    except GraphrunError as error:
        return error


def difference(actual, expected, tolerance):
    """A description of the first difference between two lists of values, or nothing."""
    for ours, right in zip(actual, expected, strict=True):
        if right is None or ours is None:
            return "" if ours is right else "an output is missing"
        if (ours.dtype, ours.shape) != (right.dtype, right.shape):
            return f"{ours.dtype}{ours.shape} in place of {right.dtype}{right.shape}"
        allowed = tolerance if right.dtype.itemsize > 2 else 100 * tolerance
        is_exact = right.dtype.kind in "iub"
        ours, right = ours.astype(float), right.astype(float)
        scale = 0 if is_exact else np.abs(right[np.isfinite(right)]).max(initial=1)
        wrong = ~np.isclose(ours, right, 0, allowed * scale, equal_nan=True)
        if wrong.any():
            return f"{wrong.sum()} of {wrong.size} differ: {ours[wrong][0]} for {right[wrong][0]}"
    return ""


def is_ill_conditioned(graph, feeds, expected):
    """Whether changes as small as rounding errors move the numpy engine's own result."""
    rng = np.random.default_rng(0)

    def shaken(values):
        return {
            name: np.asarray(x * rng.normal(1, 1e-6, x.shape), x.dtype) if x.dtype == "f4" else x
            for name, x in values.items()
        }

    for _ in range(8):
        again = outcome(loaded(graph, "numpy"), shaken(feeds))
        if isinstance(again, list) and difference(again, expected, TOLERANCE / 4):
            return True
    return False


def verdict(graph, feeds, actual, expected):
    errors = [each for each in (actual, expected) if isinstance(each, GraphrunError)]
    if len(errors) == 2:
        return "both refuse"
    if errors and isinstance(errors[0], LimitError):  # The engines need different amounts.
        return "over a limit"
    if errors:
        return f"only the {'compiled' if actual is errors[0] else 'numpy'} engine says: {errors[0]}"
    if found := difference(actual, expected, TOLERANCE):
        return "ill-conditioned" if is_ill_conditioned(graph, feeds, expected) else found
    return "same result"


def verdicts(seed):
    graph, runs = mutant(seed)
    try:
        reference = loaded(graph, "numpy")
    except GraphrunError:
        return ["both refuse"]
    expected = [outcome(reference, feeds) for feeds in runs]
    is_costly = any(isinstance(each, LimitError) for each in expected)
    compiled = loaded(graph, "compiled", 1 + seed % 3, HASTY if is_costly else LIMITS)
    with pytest.MonkeyPatch.context() as patch:
        if seed % 2 and not is_costly:
            guard_pages.__wrapped__(patch)
        pairs = zip(runs, expected, strict=True)
        return [verdict(graph, x, outcome(compiled, x), right) for x, right in pairs]


def work(seeds, pipe):
    faulthandler.enable()
    for seed in seeds:
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        try:
            pipe.send(verdicts(seed))
        except Exception:
            pipe.send([traceback.format_exc(limit=-3)])


def campaign(seeds):
    """Each seed with each of its verdicts. After a crash, a new child takes the rest."""
    context, done = multiprocessing.get_context("spawn"), 0
    while done < len(seeds):
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(target=work, args=(seeds[done:], theirs), daemon=True)
        child.start()
        theirs.close()
        for seed in seeds[done:]:
            done += 1
            try:
                yield from ((seed, found) for found in ours.recv())
            except EOFError:
                yield seed, "a crash or a hang"
                break
        child.join()


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    tally = Counter()
    for seed, found in campaign(range(first, first + count)):
        tally[found if found in SOUND else "faults"] += 1
        if found not in SOUND:
            print(f"seed {seed}: {found}", flush=True)
    print(dict(tally))
    sys.exit(bool(tally["faults"]))
