"""Scores graphrun and its peers on ONNX's conformance cases, by the checks of the test suite.

    python -m benchmarks.conformance [RUNTIME...]

`compiled-exact` is what `graphrun.backend` runs, and `compiled` has the defaults of `load`. For
both, a passed case counts as machine code if its profile shows no step in NumPy.
"""

import sys
import warnings
from collections import Counter
from functools import partial

import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

from graphrun import backend, load
from graphrun.model import profile
from tests.test_conformance import CASES, check, plain


def by_name(model, session):
    weights = {tensor.name for tensor in model.graph.initializer}
    names = [info.name for info in model.graph.input if info.name not in weights]
    return lambda inputs: plain(session.run(None, dict(zip(names, inputs, strict=False))))


def in_compiled(model, exact, runners):
    """`runners` gathers what ran the steps: kernels by their names, or "numpy"."""
    loaded = load(model, engine="compiled", threads=1, exact=exact)
    prepared = backend.PreparedModel(loaded, [info.name for info in model.graph.output])

    def run(inputs):
        results = prepared.run(inputs)
        feeds = dict(zip(loaded.inputs, inputs, strict=True))
        runners.update(timing.runner for timing in profile(loaded, feeds))
        return results

    return run


def in_reference(model):
    return by_name(model, ReferenceEvaluator(model))


def in_onnxruntime(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    source = model.SerializeToString()
    return by_name(model, onnxruntime.InferenceSession(source, options, enable_fallback=False))


def in_numpy(model):
    return backend.prepare(model, engine="numpy", threads=1).run


COMPILED = {
    "compiled-exact": partial(in_compiled, exact=True),
    "compiled": partial(in_compiled, exact=False),
}
RUNTIMES = {
    **COMPILED,
    "numpy": in_numpy,
    "onnx.reference": in_reference,
    "onnxruntime": in_onnxruntime,
}


def outcome(case, prepare):
    try:
        check(case, prepare)
    except AssertionError:
        return "wrong"
    except Exception:
        return "refused"
    return "passed"


def score(name):
    counts = Counter()
    for case in CASES:
        runners = set()
        prepare = partial(COMPILED[name], runners=runners) if name in COMPILED else RUNTIMES[name]
        counts[result := outcome(case, prepare)] += 1
        counts["native"] += result == "passed" and "numpy" not in runners
    text = ", ".join(f"{counts[kind]:,} {kind}" for kind in ("passed", "wrong", "refused"))
    if name in COMPILED:
        native = counts["native"]
        text += f"; {native:,} passed wholly as machine code, {native / len(CASES):.0%} of all"
    return text


def main(names):
    if unknown := set(names) - RUNTIMES.keys():
        sys.exit(f"there is no runtime {unknown.pop()!r}. Choose from {', '.join(RUNTIMES)}.")
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(4)
    print(f"{len(CASES):,} cases of onnx {onnx.__version__}; onnxruntime {onnxruntime.__version__}")
    for name in names or RUNTIMES:
        print(f"{name}: {score(name)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
