"""What changing input shapes cost: a new sequence length on each call, and a larger batch.

python benchmarks/shapes.py zoo/minilm/model.onnx
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from sources import Feeds, sentences
from trial import RUNNERS, Runner, machine, print_header, print_row, trial, usable_cpus

RIVALS = ("graphrun", "onnxruntime")
WARM_LENGTH, LENGTHS = 128, range(8, 257)
BATCHES = (1, 10)
LENGTHS_IN_A_TURN, REPEATS = 10, 3
SECONDS_TO_SETTLE = 0.3  # For the other runtime's workers to stop spinning.


def seconds_of(runner: Runner, feeds: Feeds) -> float:
    began = time.perf_counter()
    runner(feeds)
    return time.perf_counter() - began


def changing_lengths(path: Path, threads: int, calls: int, cache: Path) -> None:
    """Each length is run several times in a row. The first call is the one with a length never
    seen before, and the last stands for a fixed length, so both rows time the same work.

    Each new kernel leaves a file in the empty `cache`, as does the program.
    """
    runners = {name: RUNNERS[name](path, threads) for name in RIVALS}
    for runner in runners.values():
        runner(sentences(WARM_LENGTH))
    at_first = len(list(cache.iterdir()))
    unseen = [length for length in LENGTHS if length != WARM_LENGTH]
    lengths = np.random.default_rng(0).permutation(unseen)[:calls]
    seconds: dict[str, list[list[float]]] = {name: [] for name in RIVALS}
    for first in range(0, len(lengths), LENGTHS_IN_A_TURN):
        for name, runner in runners.items():
            time.sleep(SECONDS_TO_SETTLE)
            runner(sentences(WARM_LENGTH))  # So that no timed call has to wake the workers.
            for feeds in map(sentences, lengths[first : first + LENGTHS_IN_A_TURN]):
                seconds[name].append([seconds_of(runner, feeds) for _ in range(REPEATS)])
    print_header("Length", *(f"{name} (ms)" for name in RIVALS), "Ratio", "Median ratio")
    for label, call in {"Never seen before": 0, "The same as in the call before": -1}.items():
        ours, theirs = (1e3 * np.array(seconds[name])[:, call] for name in RIVALS)
        ratios = ours.sum() / theirs.sum(), np.median(ours / theirs)
        means = f"{ours.mean():.1f}", f"{theirs.mean():.1f}"
        print_row(label, *means, *(f"{ratio:.2f}" for ratio in ratios))
    later = len(list(cache.iterdir())) - at_first
    print(f"\n{len(lengths)} lengths from {LENGTHS[0]} to {LENGTHS[-1]} compiled {later} kernels,")
    print(f"after a first call of {WARM_LENGTH} tokens had left {at_first} files in the cache.")


def growing_batch(path: Path, threads: int, seconds: float) -> None:
    print_header("Batch", *(f"{name} ({unit})" for unit in ("ms", "MB") for name in RIVALS))
    rows = []
    for batch in BATCHES:
        feeds = sentences(WARM_LENGTH, batch)
        trial("graphrun", path, feeds, threads, 0)  # So that the compiler's memory is not counted.
        trials = [trial(name, path, feeds, threads, seconds) for name in RIVALS]
        rows.append([each.run * 1e3 for each in trials] + [each.memory / 1e6 for each in trials])
        print_row(batch, *(f"{figure:.1f}" for figure in rows[-1]))
    print_row("Growth", *(f"{growth:.1f}x" for growth in np.divide(rows[-1], rows[0])))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, help="one with BERT's three inputs")
    parser.add_argument("--threads", type=int, default=usable_cpus())
    parser.add_argument("--calls", type=int, default=len(LENGTHS), help="at most so many lengths")
    parser.add_argument("--seconds", type=float, default=3, help="of timing for each batch size")
    args = parser.parse_args()
    print(f"{machine()}; threads: {args.threads}.\n")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["GRAPHRUN_CACHE"] = cache
        changing_lengths(args.model, args.threads, args.calls, Path(cache))
        print()
        growing_batch(args.model, args.threads, args.seconds)


if __name__ == "__main__":
    main()
