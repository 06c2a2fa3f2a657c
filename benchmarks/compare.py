"""Time graphrun beside onnxruntime on the models in a folder, and print a Markdown table.

    python benchmarks/compare.py zoo --chart chart.svg
    python benchmarks/compare.py zoo/wide --brief
    python benchmarks/compare.py zoo minilm vad --threads 4 --also numpy onnx.reference

benchmarks/README.md explains the columns.
"""

import argparse
import math
import os
import tempfile
from collections.abc import Callable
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

    @property
    def is_right(self) -> bool:
        return is_right(self.name, self.error)


def on_threads(count: int) -> str:
    return "1 thread" if count == 1 else f"{count} threads"


def difference(got: np.ndarray, wanted: np.ndarray) -> float:
    """The largest one, as a share of the largest magnitude. Text must be equal."""
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return math.inf
    if np.array_equal(got, wanted):
        return 0
    if wanted.dtype == object or not wanted.any():
        return math.inf
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    return np.abs(got - wanted).max() / np.abs(wanted).max()


def error_of(result: Trial, expected: Trial) -> float:
    """The largest `difference` in any output."""
    if len(result.outputs) != len(expected.outputs):
        return math.inf
    return float(np.max([*map(difference, result.outputs, expected.outputs)], initial=0))


def is_right(name: str, error: float) -> bool:
    """In a quantized model, one value that rounds the other way grows to a tenth of the output."""
    bounds = {"int8": 0.2, "int4": 0.2, "fp16": 0.02}
    return error <= bounds.get(name.rpartition("_")[2], 1e-3)


def verdict(name: str, error: float) -> str:
    return f"{error:.0e}" + ("" if is_right(name, error) else " **wrong**")


def measure(folder: Path, args: argparse.Namespace) -> Row:
    feeds, most = dict(np.load(folder / "inputs.npz")), args.threads[0]

    def once(runtime: str, threads: int, seconds: float = args.seconds) -> Trial:
        return trial(runtime, folder / "model.onnx", feeds, threads, seconds)

    def duel(threads: int) -> list[Trial]:
        rounds = [
            (once("graphrun", threads), once("onnxruntime", threads)) for _ in range(args.rounds)
        ]
        return [best(side) for side in zip(*rounds, strict=True)]

    with tempfile.TemporaryDirectory() as cache:
        if not args.brief:
            os.environ["GRAPHRUN_CACHE"] = cache
        first_start = once("graphrun", most, seconds=0).start  # It fills the cache.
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


def figure(value: float | str) -> str:
    """With two decimals, or with more where they are needed for two digits."""
    if isinstance(value, str):
        return value
    return f"{value:.2f}" if value >= 0.1 else f"{value:#.2g}"


def cells(row: Row, brief: bool) -> dict[str, str]:
    """A model's row of the table, by column."""
    ours = {"Model": row.name, "graphrun (ms)": figure(row.ours * 1e3)}
    ratios = {column: figure(ratio) for column, ratio in row.ratios.items()}
    if brief:
        return ours | ratios | ({} if row.is_right else {"Model": f"{row.name} **wrong**"})
    rest = {"First start (s)": f"{row.first_start:.1f}", "Error": verdict(row.name, row.error)}
    return ours | {"onnxruntime (ms)": figure(row.theirs * 1e3)} | ratios | rest


def summary(rows: list[Row], column: str, of: Callable[[list[float]], float]) -> str:
    ratios = [x for row in rows if isinstance(x := row.ratios.get(column), float)]
    if not ratios:
        return ""
    share = "" if len(ratios) == len(rows) else f" ({len(ratios)} of {len(rows)})"
    return f"**{figure(of(ratios))}**{share}"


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
    parser.add_argument("--seconds", type=float, help="of timing in each round; default: 1")
    parser.add_argument(
        "--brief",
        action="store_true",
        help="a narrow table, sooner: no empty cache, no pass on 1 thread, and rounds of 0.25 s",
    )
    parser.add_argument("--also", nargs="+", choices=["numpy", "onnx.reference"], default=[])
    parser.add_argument("--chart", type=Path, help="draw the ratios of time in this SVG file")
    args = parser.parse_args()
    args.names = chosen_models(parser, args.folder, args.names)
    threads, seconds = ([usable_cpus()], 0.25) if args.brief else ([usable_cpus(), 1], 1)
    args.threads = list(dict.fromkeys(args.threads or threads))
    args.seconds = seconds if args.seconds is None else args.seconds
    return args


def main() -> None:
    args = parsed_arguments()
    series = [on_threads(count) for count in args.threads]
    print(f"{machine()}.\n")
    rows = []
    for name in args.names:
        rows.append(measure(args.folder / name, args))
        line = cells(rows[-1], args.brief)
        if len(rows) == 1:
            print_header(*line)
        print_row(*line.values())
    for title, of in {"Geometric mean": geometric_mean, "Worst": max}.items():
        print_row(title, *(summary(rows, column, of) for column in [*line][1:]))
    if args.chart:
        bars = {row.name: [float(row.ratios[label]) for label in series] for row in rows}
        args.chart.write_text(bar_chart(bars, series, machine()), encoding="utf-8")
    if not all(row.is_right for row in rows):
        raise SystemExit("graphrun's outputs differ from onnxruntime's")


if __name__ == "__main__":
    main()
