"""Writes the files in `0.1/`. They stand for what users have saved, so they are never made again.

For a new format, run this with that release's graphrun, and give it a new folder.
"""

import pickle
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
from onnx import helper, numpy_helper, parser

TEXT = """<ir_version: 10, opset_import: ["": 21, "local": 1], doc_string: "A sample.">
sample (float[n, 3] x, bool flag) => (float[n, 2] y, string[2] words)
<string[2] names = {"a", "é"}> {
    [project] h = MatMul(x, first)
    wide = Cast<to=1>(second)
    z = MatMul(h, wide)
    s = Add(z, bias)
    y = If(flag) <
        then_branch = yes () => (float[n, 2] a) { a = local.Leak<slope=0.25>(s) },
        else_branch = no () => (float[n, 2] b) { b = Neg(s) }>
    words = Identity(names)
}
<domain: "local", opset_import: ["": 21]>
Leak <slope> (v) => (r) { r = LeakyRelu<alpha: float = @slope>(v) }
"""
FEEDS = {"x": np.array([[1, -2, 3], [0, 1, 0]], np.float32), "flag": np.array(True)}
FIRST = (np.arange(1200, dtype=np.float32).reshape(3, 400) % 7 - 3) / 8
SECOND = (np.arange(800).reshape(400, 2) % 5 - 2).astype(ml_dtypes.bfloat16)
# A batch knows a result by its size and time, and git keeps no times.
RESULT_TIME_NS = 1_700_000_000 * 10**9
BATCHES = {"out": [], "cut": ["--output", "z"]}


def proto():
    model = parser.parse_model(TEXT)
    weights = {"first": FIRST, "second": SECOND}
    model.graph.initializer.extend(map(numpy_helper.from_array, weights.values(), weights))
    parts = numpy_helper.from_array(np.float32([5]), "bias"), numpy_helper.from_array(np.array([1]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2]))
    helper.set_model_props(model, {"licence": "MIT"})
    return model


def write(folder):
    import graphrun

    (folder / "in").mkdir(parents=True)
    limits = graphrun.Limits(max_memory=10**9, timeout=60)
    model = graphrun.load(proto(), engine="numpy", threads=1, limits=limits)
    model.save(folder / "model.json")
    (folder / "model.pickle").write_bytes(pickle.dumps(model))
    np.savez(folder / "in" / "first.npz", **FEEDS)
    for target in BATCHES:
        run_batch(folder, target)


def batch_command(target):
    options = ["--engine", "numpy", "--workers", "1", *BATCHES[target]]
    return ["batch", "model.json", "in", target, *options]


def run_batch(folder, target):
    # Each result is stamped as it is recorded, so the time is set from within.
    batch = f"""if True:
        import os
        from graphrun.batch import folder
        from graphrun.cli import main
        state = folder._state
        def dated(result):
            if result.exists():
                os.utime(result, ns=({RESULT_TIME_NS},) * 2)
            return state(result)
        folder._state = dated
        main({batch_command(target)})"""
    subprocess.run([sys.executable, "-c", batch], cwd=folder, check=True)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
