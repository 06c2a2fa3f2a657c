"""Check the importer on PyTorch's own samples of its ops. This needs torch and expecttest.

    python -m tests.importers.pytorch.opinfo [--dtype int32] [--free] [--core] [--samples N] [OP...]

It prints each sample that is refused or wrong, and fails if any is wrong.
"""

import argparse
import logging
import random
import sys
import warnings
from collections import Counter
from dataclasses import replace

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as trees

import graphrun
from graphrun.formats.failures import InternalError
from tests.importers import checks
from tests.importers.pytorch.exporting import case_of

# Their results are random, or are memory that was never written.
UNREPEATABLE = (
    *("rand", "empty", "drop", "bernoulli", "normal_", "multinomial", "uniform", "cauchy"),
    *("geometric", "exponential", "log_normal", "lowrank", "rrelu", "fractional", "resize"),
    "jiterator",
)
OPS = {f"{op.name}.{op.variant_test_name}".rstrip("."): op for op in op_db if op.name != "normal"}
OPS = {name: op for name, op in OPS.items() if not any(word in name for word in UNREPEATABLE)}


def samples_of(op, dtype=None):
    """By default, in the first of float32, int64 and bool that the op takes."""
    choices = [dtype] if dtype else [torch.float32, torch.int64, torch.bool]
    dtype = next((x for x in choices if x in op.supported_dtypes("cpu")), None)
    return list(op.sample_inputs("cpu", dtype)) if dtype else []


def packed_case(name, function, samples, **settings):
    """One program that calls `function` on each sample, as an export is slow to start."""
    parts, spec = trees.tree_flatten([(x.input, x.args, x.kwargs) for x in samples])

    def call(*tensors):
        given = iter(tensors)
        calls = spec.unflatten([next(given) if torch.is_tensor(x) else x for x in parts])
        results = trees.tree_leaves([function(x, *args, **kwargs) for x, args, kwargs in calls])
        return [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in results]

    tensors = [x.detach().clone() for x in parts if torch.is_tensor(x)]
    case = case_of(name, call, tensors, **settings)
    values = [abs(y[np.isfinite(y)].astype(float)) for y in case.samples[0][1].values()]
    typical = max(np.median(y) if y.size else 0 for y in values)
    share = 1e-2 if any(x.dtype == torch.float16 for x in tensors) else 1e-4
    return replace(case, rtol=share, atol=share / 10 * (1 + float(typical)))


def verdicts(name, samples, **settings):
    """Pairs of an outcome and its cause. A pack that fails is tried again in halves."""
    try:
        case = packed_case(name, OPS[name], samples, **settings)
    except Exception:
        outcome = "not exported", ""
    else:
        outcome = _verdict(case)
    if outcome[0] == "passed" or len(samples) == 1 or "cannot import:" in outcome[1]:
        return [(outcome[0], outcome[1] and f"{outcome[1]} <- {samples[0].summary()}")] * len(
            samples
        )
    halves = samples[: len(samples) // 2], samples[len(samples) // 2 :]
    return [found for half in halves for found in verdicts(name, half, **settings)]


def _verdict(case):
    try:
        checks.load(case)
    except graphrun.GraphrunError as error:
        return "WRONG" if isinstance(error, InternalError) else "refused", str(error)[:250]
    try:
        checks.check_case(case)
    except Exception as error:
        return "WRONG", " ".join(str(error).split())[:250]
    return "passed", ""


def quieten():
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ops", nargs="*", default=list(OPS))
    parser.add_argument("--dtype", type=lambda name: getattr(torch, name))
    parser.add_argument("--free", action="store_true", help="leave the sizes free")
    parser.add_argument("--core", action="store_true", help="decompose to Core ATen")
    parser.add_argument("--samples", type=int, default=20, help="the most for one op")
    args, tally = parser.parse_args(), Counter()
    quieten()
    for name in args.ops:
        samples = samples_of(OPS[name], args.dtype)
        samples = random.Random(name).sample(samples, min(args.samples, len(samples)))
        found = verdicts(name, samples, free=args.free, core=args.core) if samples else []
        tally.update(outcome for outcome, _ in found)
        for outcome, cause in dict.fromkeys(pair for pair in found if pair[1]):
            print(f"{name}: {outcome}: {cause}", flush=True)
    print(dict(tally))
    return int("WRONG" in tally)


if __name__ == "__main__":
    sys.exit(main())
