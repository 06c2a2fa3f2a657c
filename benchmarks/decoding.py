"""Time token-by-token decoding in each runtime, and print a Markdown table.

    python benchmarks/decoding.py decoders
    python benchmarks/decoding.py decoders smol_int4 --prompt 512 --batch 4 --peers llama.cpp

benchmarks/README.md explains the columns.
"""

import argparse
import os
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from importlib.metadata import distributions
from pathlib import Path

import numpy as np
from compare import chosen_models, error_of, is_right, verdict
from generators import RUNTIMES, Job
from trial import (
    Trial,
    best,
    in_new_process,
    machine,
    peak_memory,
    print_header,
    print_row,
    usable_cpus,
)

PEERS = [name for name in RUNTIMES if name not in ("onnxruntime", "graphrun")]
WARM_PROMPT, WARM_TOKENS = 20, 2
STEPS_PER_CHECK = 32
COLUMNS = {"Token": "run", "Prompt": "prompt", "Start": "start", "Memory": "memory"}


@dataclass(frozen=True)
class Decoding(Trial):
    """`run` is the mean of the steps after the prompt, and `start` covers the warm-up."""

    prompt: float


def pieces(ids: np.ndarray, prompt: int, tokens: int) -> list[np.ndarray]:
    """The tokens are fixed, so that all runtimes do the same work."""
    cuts = range(prompt, prompt + tokens + 1)
    return [piece.copy() for piece in np.split(ids, cuts, axis=1)[:-1]]


def decoded(runtime: str, job: Job, ids: np.ndarray, prompt: int, tokens: int) -> Decoding:
    launch = time.perf_counter()
    generator = RUNTIMES[runtime].generator(job)
    generator.restart()
    for piece in pieces(ids, WARM_PROMPT, WARM_TOKENS):
        generator.extend(piece)
    start = time.perf_counter() - launch
    generator.restart()
    seconds, checked = [], []
    for step, piece in enumerate(pieces(ids, prompt, tokens)):
        began = time.perf_counter()
        logits = generator.extend(piece)
        seconds.append(time.perf_counter() - began)
        if step % STEPS_PER_CHECK == 0 or step == tokens:
            checked.append(logits)
    return Decoding(start, np.mean(seconds[1:]), peak_memory(), checked, prompt=seconds[0])


def measure(folder: Path, args: argparse.Namespace) -> dict[str, Decoding]:
    """The best of each runtime that has a file in `folder`."""
    stored = dict(np.load(folder / "inputs.npz"))
    tokens = stored.pop("input_ids")[0]
    length = max(args.prompt + args.tokens, WARM_PROMPT + WARM_TOKENS)
    if length > tokens.size:
        print_row(folder.name, f"takes at most {tokens.size} tokens", *[""] * (len(COLUMNS) + 2))
        return {}
    ids = np.stack([np.roll(tokens, 7 * row)[:length] for row in range(args.batch)])
    encoded = {name: value.repeat(args.batch, axis=0) for name, value in stored.items()}
    job = Job(folder, args.threads, args.batch, length, encoded)

    def once(runtime: str) -> Decoding:
        work = partial(decoded, runtime, job, ids, args.prompt, args.tokens)
        return in_new_process(work, args.threads)

    entered = ["onnxruntime", "graphrun", *args.peers]
    entered = [name for name in entered if (folder / RUNTIMES[name].file).exists()]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["GRAPHRUN_CACHE"] = cache
        once("graphrun")  # So that its machine code is on disk.
        rounds = [{name: once(name) for name in entered} for _ in range(args.rounds)]
    return {name: best([each[name] for each in rounds]) for name in entered}


def show(model: str, results: dict[str, Decoding]) -> None:
    for runtime, result in results.items():
        base = results["onnxruntime"]
        ratios = (f"{vars(result)[key] / vars(base)[key]:.2f}" for key in COLUMNS.values())
        error = error_of(result, base)
        remarks = {"onnxruntime": "", "graphrun": verdict(model, error)}
        remark = remarks.get(runtime, f"{error:.0e}")
        print_row(model, runtime, f"{result.run * 1e3:.2f}", *ratios, remark)


def parsed_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="made by zoo.py --decoders")
    parser.add_argument("names", nargs="*", metavar="name", help="default: all in the folder")
    parser.add_argument("--prompt", type=int, default=64, help="tokens in the first step")
    parser.add_argument("--tokens", type=int, default=128, help="steps after it")
    parser.add_argument("--batch", type=int, default=1, help="sequences at once")
    parser.add_argument("--threads", type=int, default=usable_cpus())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="default: those installed")
    args = parser.parse_args()
    if min(args.prompt, args.tokens, args.batch, args.threads, args.rounds) < 1:
        parser.error("each number must be at least 1")
    args.names = chosen_models(parser, args.folder, args.names)
    installed = [name for name in PEERS if any(distributions(name=RUNTIMES[name].package))]
    args.peers = installed if args.peers is None else args.peers
    for name in set(args.peers) - set(installed):
        parser.error(f"{name} needs the package {RUNTIMES[name].package}")
    return args


def main() -> None:
    args = parsed_arguments()
    print(f"{machine(*(RUNTIMES[name].package for name in args.peers))}.")
    settings = ("threads", "batch", "prompt", "tokens")
    print("Settings:", ", ".join(f"{key} {vars(args)[key]}" for key in settings), end=".\n\n")
    print_header("Model", "Runtime", "Token (ms)", *COLUMNS, "Error")
    all_right = True
    for name in args.names:
        if results := measure(args.folder / name, args):
            show(name, results)
            all_right &= is_right(name, error_of(results["graphrun"], results["onnxruntime"]))
    if not all_right:
        raise SystemExit("graphrun's logits differ from onnxruntime's")


if __name__ == "__main__":
    main()
