"""Converts and runs .pt2 files, beside torch.onnx.export and eager PyTorch.

    python benchmarks/pytorch.py FOLDER_OR_FILE... [--threads 2]

An inputs.npz beside a model gives its inputs. Otherwise they are the examples saved in the file.
PyTorch unpickles those, so use only files that you trust.
"""

import argparse
import logging
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch.utils import _pytree as trees
from trial import machine, print_header, print_row

import graphrun

ROUNDS = 3
# Each is graphrun's figure over the other's.
RATIOS = ("Conversion", "Nodes", "Run: eager", "Run: torch's export", "Both in onnxruntime")


def timed(make: Callable[[], Any], clock: Any = time.perf_counter) -> tuple[Any, float]:
    start = clock()
    return make(), clock() - start


def median_time(run: Callable[[], Any], seconds: float) -> float:
    time.sleep(0.05)  # Until the other runtime's workers have stopped spinning.
    times, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end or not times:
        times.append(timed(run)[1])
    return statistics.median(times)


def node_count(graph: onnx.GraphProto) -> int:
    bodies = (x.g for node in graph.node for x in node.attribute if x.HasField("g"))
    return sum(node.op_type != "Constant" for node in graph.node) + sum(map(node_count, bodies))


def in_onnxruntime(proto: onnx.ModelProto, feeds: dict[str, Any], threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    return partial(
        onnxruntime.InferenceSession(proto.SerializeToString(), options).run, None, feeds
    )


def compare(path: Path, threads: int, seconds: float) -> list[float]:
    """Prints a row, and gives its ratios. The runtimes take turns, and the best round counts."""
    program = torch.export.load(path)
    examples, structure = trees.tree_flatten(program.example_inputs)
    names = program.graph_signature.user_inputs
    feeds = {name: x.numpy() for name, x in zip(names, examples, strict=True)}
    if (stored := path.with_name("inputs.npz")).exists():
        feeds = dict(np.load(stored))
    args, kwargs = structure.unflatten(map(torch.from_numpy, feeds.values()))
    eager = torch.no_grad()(partial(program.module(), *args, **kwargs))

    ours, our_time = timed(lambda: graphrun.load(path).to_onnx(), time.process_time)
    export = partial(torch.onnx.export, program, verbose=False)
    theirs, their_time = timed(lambda: export().model_proto, time.process_time)
    models = (graphrun.load(source, threads=threads) for source in (path, theirs))
    runs = [eager, *(partial(model.run, feeds) for model in models)]
    runs += [in_onnxruntime(proto, feeds, threads) for proto in (ours, theirs)]
    wanted, got, *_ = [run() for run in runs]
    pairs = zip(got.values(), (y.numpy() for y in trees.tree_leaves(wanted)), strict=False)
    error = max(np.abs(x - y.astype(float)).max() / (np.abs(y).max() or 1) for x, y in pairs)
    rounds = [[median_time(run, seconds / ROUNDS) for run in runs] for _ in range(ROUNDS)]
    in_torch, direct, exported, ours_there, theirs_there = np.min(rounds, axis=0)
    ratios = [our_time / their_time, node_count(ours.graph) / node_count(theirs.graph)]
    ratios += [direct / in_torch, direct / exported, ours_there / theirs_there]
    name = path.parent.name if path.stem == "model" else path.stem
    print_row(name, *(f"{ratio:.2f}" for ratio in ratios), f"{error:.0e}")
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("places", nargs="+", type=Path, metavar="FOLDER_OR_FILE")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=1, help="for each runtime and model")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(args.threads)
    # Both converters import much on first use.
    small = torch.export.export(torch.nn.Linear(2, 2).eval(), (torch.ones(1, 2),))
    graphrun.load(small).to_onnx()
    torch.onnx.export(small, verbose=False)
    print(machine("torch"))
    print_header("Model", *RATIOS, "Error")
    paths = [path for place in args.places for path in sorted(place.rglob("*.pt2")) or [place]]
    rows = [compare(path, args.threads, args.seconds) for path in paths]
    means = map(statistics.geometric_mean, zip(*rows, strict=True))
    print_row("Geometric mean", *(f"{mean:.2f}" for mean in means), "")


if __name__ == "__main__":
    main()
