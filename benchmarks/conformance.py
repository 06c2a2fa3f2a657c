"""Scores graphrun and its peers on ONNX's conformance cases, by the checks of the test suite.

python -m benchmarks.conformance [RUNTIME...]
"""

import sys
import warnings
from functools import partial

import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

from graphrun import backend
from tests.test_conformance import CASES, check, plain


def by_name(model, session):
    weights = {tensor.name for tensor in model.graph.initializer}
    names = [info.name for info in model.graph.input if info.name not in weights]
    return lambda inputs: plain(session.run(None, dict(zip(names, inputs, strict=False))))


def in_graphrun(model, engine):
    return backend.prepare(model, engine=engine, threads=1).run


def in_reference(model):
    return by_name(model, ReferenceEvaluator(model))


def in_onnxruntime(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    source = model.SerializeToString()
    return by_name(model, onnxruntime.InferenceSession(source, options, enable_fallback=False))


RUNTIMES = {
    "compiled": partial(in_graphrun, engine="compiled"),
    "numpy": partial(in_graphrun, engine="numpy"),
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


def main(names):
    if unknown := set(names) - RUNTIMES.keys():
        sys.exit(f"there is no runtime {unknown.pop()!r}. Choose from {', '.join(RUNTIMES)}.")
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(4)
    print(f"{len(CASES):,} cases of onnx {onnx.__version__}; onnxruntime {onnxruntime.__version__}")
    for name in names or RUNTIMES:
        outcomes = [outcome(case, RUNTIMES[name]) for case in CASES]
        counts = (f"{outcomes.count(kind):,} {kind}" for kind in ("passed", "wrong", "refused"))
        print(f"{name}: {', '.join(counts)}")


if __name__ == "__main__":
    main(sys.argv[1:])
