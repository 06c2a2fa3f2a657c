"""Run libraries that use onnxruntime, as they are and after `graphrun.patch_onnxruntime()`.

    pip install . optimum-onnx sentence-transformers fastembed kokoro-onnx onnx-asr rapidocr \
        faster-whisper
    python benchmarks/clients.py clients

Each trial is a new process. It prints the table of benchmarks/README.md, and fails if a
result differs.
"""

import argparse
import gc
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from client_workloads import WORKLOADS

# Of the largest magnitude. Kokoro's sound follows the rounding in its STFT.
_TOLERANCE, _WIDER = 1e-4, {"kokoro-onnx": 0.1}


class Trial(NamedTuple):
    result: Any
    first_seconds: float
    best_seconds: float


def trial(name: str, folder: Path, is_patched: bool, repeats: int) -> Trial:
    import onnxruntime

    real_session = onnxruntime.InferenceSession
    if is_patched:
        import graphrun

        graphrun.patch_onnxruntime()
    call, seconds = WORKLOADS[name](folder), []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        result = call()
        seconds.append(time.perf_counter() - start)
    uses_real = any(issubclass(type(thing), real_session) for thing in gc.get_objects())
    assert uses_real != is_patched, "the wrong runtime was measured"
    return Trial(result, seconds[0], min(seconds))


def trial_apart(name: str, runtime: str, options: argparse.Namespace) -> Trial:
    command = [sys.executable, __file__, options.folder, "--only", name, "--trial", runtime]
    command.append(f"--repeats={options.repeats}")
    with tempfile.TemporaryDirectory() as cache:  # So that the first call compiles.
        environment = os.environ | {"GRAPHRUN_CACHE": cache}
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        raise RuntimeError(f"{name} failed on {runtime}:\n{done.stderr[-3000:]}")
    return Trial(*pickle.loads((options.folder / f"{runtime}.pickle").read_bytes()))


def agreement(ours: Any, theirs: Any, tolerance: float) -> tuple[str, bool]:
    if not isinstance(theirs, np.ndarray):
        return ("The same", True) if ours == theirs else (f"{ours!r} for {theirs!r}", False)
    if ours.shape != theirs.shape:
        return f"Shape {ours.shape} for {theirs.shape}", False
    error = np.abs(ours - theirs).max() / np.abs(theirs).max()
    return f"Within {error:.0e}", error <= tolerance


def print_row(name: str, options: argparse.Namespace) -> bool:
    """Whether the results agree."""
    try:
        theirs, ours = (trial_apart(name, each, options) for each in ("onnxruntime", "graphrun"))
    except RuntimeError as error:
        print(error, file=sys.stderr)
        return False
    words, agrees = agreement(ours.result, theirs.result, _WIDER.get(name, _TOLERANCE))
    print(
        f"| {name} | {words if agrees else f'**Wrong:** {words}'} "
        f"| {theirs.best_seconds * 1000:,.0f} ms | {ours.best_seconds * 1000:,.0f} ms "
        f"| {ours.best_seconds / theirs.best_seconds:.2f} | {ours.first_seconds:.1f} s |",
        flush=True,
    )
    return agrees


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the models that are exported: 2.5 GB")
    parser.add_argument("--only", default="", help="the clients whose names hold this")
    parser.add_argument("--repeats", type=int, default=3, help="calls after the first")
    parser.add_argument("--trial", choices=["onnxruntime", "graphrun"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    if options.trial:
        outcome = trial(options.only, options.folder, options.trial == "graphrun", options.repeats)
        (options.folder / f"{options.trial}.pickle").write_bytes(pickle.dumps(tuple(outcome)))
        return
    print("| Client | Result | onnxruntime | graphrun | Ratio | graphrun's first call |")
    print("|---|---|---:|---:|---:|---:|")
    agreed = [print_row(name, options) for name in WORKLOADS if options.only in name]
    sys.exit(not all(agreed))


if __name__ == "__main__":
    main()
