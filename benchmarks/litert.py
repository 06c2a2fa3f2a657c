"""Times .tflite models beside LiteRT with XNNPACK.

    python benchmarks/litert.py FOLDER_OR_FILE... [--threads 1 2]

An inputs.npz beside a model gives its inputs. Otherwise they are random.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import graphrun
from graphrun.formats.inputs.random_feeds import random_feeds
from graphrun.model import loaded

Values = dict[str, np.ndarray]
ROUNDS = 3


def litert_runner(path: Path, feeds: Values, threads: int) -> Callable[[], Values]:
    interpreter = Interpreter(str(path), num_threads=threads)
    inputs = {port["index"]: feeds[port["name"]] for port in interpreter.get_input_details()}
    outputs = {port["name"]: port["index"] for port in interpreter.get_output_details()}
    for index, value in inputs.items():
        interpreter.resize_tensor_input(index, value.shape)
    interpreter.allocate_tensors()

    def run() -> Values:
        for index, value in inputs.items():
            interpreter.set_tensor(index, value)
        interpreter.invoke()
        return {name: interpreter.get_tensor(index) for name, index in outputs.items()}

    return run


def median_time(run: Callable[[], Values], seconds: float) -> float:
    time.sleep(0.05)  # Until the other runtime's workers have stopped spinning.
    times, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not times:
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def compare(path: Path, threads: int, seconds: float) -> float:
    """Prints a row, and gives the ratio. The runtimes take turns, and the best round counts."""
    model = graphrun.load(path, threads=threads)
    stored = path.with_name("inputs.npz")
    given = dict(np.load(stored)) if stored.exists() else {}
    feeds = random_feeds(loaded(model).graph, given, seed=0, dims={})
    runs = partial(model.run, feeds), litert_runner(path, feeds, threads)
    got, wanted = (run() for run in runs)
    error = max(
        np.abs(got[name] - value.astype(float)).max() / (np.abs(value.astype(float)).max() or 1)
        for name, value in wanted.items()
    )
    rounds = [[median_time(run, seconds / ROUNDS) for run in runs] for _ in range(ROUNDS)]
    ours, theirs = np.min(rounds, axis=0) * 1e3
    name = path.parent.name if path.stem == "model" else path.stem
    print(f"{name:34} {ours:9.3f} {theirs:9.3f} {ours / theirs:6.2f} {error:8.0e}", flush=True)
    return ours / theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("places", nargs="+", type=Path, metavar="FOLDER_OR_FILE")
    parser.add_argument("--threads", nargs="+", type=int, default=[1])
    parser.add_argument("--seconds", type=float, default=1, help="for each runtime and model")
    args = parser.parse_args()
    paths = [path for place in args.places for path in sorted(place.rglob("*.tflite")) or [place]]
    for threads in args.threads:
        title = f"Threads: {threads}; times in ms"
        print(f"{title:34} {'graphrun':>9} {'LiteRT':>9} {'ratio':>6} {'error':>8}")
        ratios = [compare(path, threads, args.seconds) for path in paths]
        print(f"{'Geometric mean':54} {statistics.geometric_mean(ratios):6.2f}\n")


if __name__ == "__main__":
    main()
