"""Time graphrun beside onnxruntime on the models in a folder, and print a Markdown table.

    python benchmarks/compare.py zoo --chart chart.svg
    python benchmarks/compare.py zoo minilm vad --threads 4 --also numpy onnx.reference

benchmarks/README.md explains the columns.
"""

import argparse
import math
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from chart import bar_chart
from trial import Trial, best, machine, print_header, print_row, trial, usable_cpus


@dataclass(frozen=True)
class Row:
    """`ratios` are to onnxruntime, by column. A text says why there is none."""

    name: str
    ours: float
    theirs: float
    ratios: dict[str, float | str]
    first_start: float
    error: float


def on_threads(count: int) -> str:
    return "1 thread" if count == 1 else f"{count} threads"


def error_of(result: Trial, expected: Trial) -> float:
    """The largest difference in any output, as a share of that output's largest magnitude."""
    errors = [0.0]
    for got, wanted in zip(result.outputs, expected.outputs, strict=True):
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            return math.inf
        gap = np.abs(np.float64(got) - np.float64(wanted)).max(initial=0)
        errors.append(gap and gap / np.abs(wanted).max())
    return float(np.max(errors))


def is_right(name: str, error: float) -> bool:
    """In a quantized model, one value that rounds the other way grows to a tenth of the output."""
    bounds = {"int8": 0.2, "int4": 0.2, "fp16": 0.02}
    return error <= bounds.get(name.rpartition("_")[2], 1e-3)


def verdict(name: str, error: float) -> str:
    return f"{error:.0e}" + ("" if is_right(name, error) else " **wrong**")


def measure(folder: Path, args: argparse.Namespace) -> Row:
    feeds, most = dict(np.load(folder / "inputs.npz")), args.threads[0]

    def once(runtime: str, threads: int) -> Trial:
        return trial(runtime, folder / "model.onnx", feeds, threads, args.seconds)

    def duel(threads: int) -> list[Trial]:
        rounds = [
            (once("graphrun", threads), once("onnxruntime", threads)) for _ in range(args.rounds)
        ]
        return [best(side) for side in zip(*rounds, strict=True)]

    with tempfile.TemporaryDirectory() as cache:
        os.environ["GRAPHRUN_CACHE"] = cache
        first_start = once("graphrun", most).start
        duels = {threads: duel(threads) for threads in args.threads}
    ours, theirs = duels[most]
    ratios: dict[str, float | str] = {on_threads(n): a.run / b.run for n, (a, b) in duels.items()}
    ratios |= {"Start": ours.start / theirs.start, "Memory": ours.memory / theirs.memory}
    for runtime in args.also:
        try:
            other = once(runtime, most)
            right = is_right(folder.name, error_of(other, theirs))
            ratios[runtime] = other.run / theirs.run if right else "wrong"
        except Exception:  # Each runtime has exceptions of its own.
            ratios[runtime] = "fails"
    error = float(np.max([error_of(*pair) for pair in duels.values()]))
    return Row(folder.name, ours.run, theirs.run, ratios, first_start, error)


def show(row: Row) -> None:
    times = (
        f"{seconds * 1e3:.{1 if seconds > 0.01 else 3}f}" for seconds in (row.ours, row.theirs)
    )
    ratios = (x if isinstance(x, str) else f"{x:.2f}" for x in row.ratios.values())
    print_row(row.name, *times, *ratios, f"{row.first_start:.1f}", verdict(row.name, row.error))


def mean_of(rows: list[Row], column: str) -> str:
    ratios = [row.ratios[column] for row in rows if not isinstance(row.ratios[column], str)]
    if not ratios:
        return ""
    share = "" if len(ratios) == len(rows) else f" ({len(ratios)} of {len(rows)})"
    return f"**{geometric_mean(ratios):.2f}**{share}"


def chosen_models(parser: argparse.ArgumentParser, folder: Path, names: list[str]) -> list[str]:
    present = sorted(file.parent.name for file in folder.glob("*/inputs.npz"))
    if not present or not set(names) <= set(present):
        parser.error(f"the models in {folder} are: {', '.join(present) or 'none'}")
    return names or present


def parsed_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="made by zoo.py")
    parser.add_argument("names", nargs="*", metavar="name", help="default: all in the folder")
    parser.add_argument("--threads", type=int, nargs="+", help="default: all CPUs, and 1")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1, help="of timing in each round")
    parser.add_argument("--also", nargs="+", choices=["numpy", "onnx.reference"], default=[])
    parser.add_argument("--chart", type=Path, help="draw the ratios of time in this SVG file")
    args = parser.parse_args()
    args.names = chosen_models(parser, args.folder, args.names)
    args.threads = list(dict.fromkeys(args.threads or [usable_cpus(), 1]))
    return args


def main() -> None:
    args = parsed_arguments()
    series = [on_threads(count) for count in args.threads]
    columns = [*series, "Start", "Memory", *args.also]
    print(f"{machine()}.\n")
    print_header("Model", "graphrun (ms)", "onnxruntime (ms)", *columns, "First start (s)", "Error")
    rows = []
    for name in args.names:
        rows.append(measure(args.folder / name, args))
        show(rows[-1])
    print_row("Geometric mean", "", "", *(mean_of(rows, column) for column in columns), "", "")
    if args.chart:
        bars = {row.name: [float(row.ratios[label]) for label in series] for row in rows}
        args.chart.write_text(bar_chart(bars, series, machine()), encoding="utf-8")
    if not all(is_right(row.name, row.error) for row in rows):
        raise SystemExit("graphrun's outputs differ from onnxruntime's")


if __name__ == "__main__":
    main()
