"""Time compiled libraries beside onnxruntime and loaded models, and print a Markdown table.

    python benchmarks/libraries.py zoo
    python benchmarks/libraries.py zoo resnet50 minilm --threads 1

benchmarks/README.md explains the columns. It needs `cc`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from compare import chosen_models, error_of, is_right, verdict
from trial import Feeds, best, library_module, machine, print_header, print_row, trial, usable_cpus

RATIOS = ("Loaded", "From Python", "From C", "Start", "Memory", "Size")


def compile_seconds(model: Path, library: Path) -> float:
    """Compile with an empty cache."""
    command = [sys.executable, "-m", "graphrun", "compile", model, library]
    environment = os.environ | {"GRAPHRUN_CACHE": str(library.with_name("cache"))}
    began = time.perf_counter()
    subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def c_command(library: Path, feeds: Feeds, args: argparse.Namespace) -> list[object]:
    """Build call.c and write its inputs. Return the command that prints a call's seconds."""
    program, files = library.with_name("call"), []
    linking = [f"-I{library}", f"-L{library}", "-ltimed", f"-Wl,-rpath,{library}"]
    source = Path(__file__).with_name("call.c")
    subprocess.run(["cc", "-O2", source, *linking, "-o", program], check=True)
    with library_module(library).load(threads=1) as model:
        for at, (name, info) in enumerate(model.inputs.items()):
            value = feeds[name].astype(info.dtype)
            files.append(library.with_name(f"input{at}"))
            files[-1].write_bytes(np.int64([value.ndim, *value.shape]).tobytes() + value.tobytes())
    return [program, str(args.threads), str(args.seconds), *files]


def measure(folder: Path, library: Path, args: argparse.Namespace) -> tuple[list[float], bool]:
    """Print a model's row. Return its ratios, and whether the library is right."""
    model, feeds = folder / "model.onnx", dict(np.load(folder / "inputs.npz"))
    seconds = compile_seconds(model, library)
    size = sum(path.stat().st_size for path in library.iterdir()) / model.stat().st_size
    command, rounds, from_c = c_command(library, feeds, args), [], []
    for _ in range(args.rounds):
        runners = ("library", library), ("graphrun", model), ("onnxruntime", model)
        rounds.append([trial(*each, feeds, args.threads, args.seconds) for each in runners])
        from_c.append(float(subprocess.check_output(command)))
    ours, loaded, theirs = (best(side) for side in zip(*rounds, strict=True))
    ratios = [each / theirs.run for each in (loaded.run, ours.run, min(from_c))]
    ratios += ours.start / theirs.start, ours.memory / theirs.memory, size
    cells, error = (f"{ratio:.2f}" for ratio in ratios), error_of(ours, theirs)
    name = folder.name
    print_row(name, f"{theirs.run * 1e3:.3g}", *cells, f"{seconds:.0f}", verdict(name, error))
    return ratios, is_right(name, error)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="made by zoo.py")
    parser.add_argument("names", nargs="*", metavar="name", help="default: all in the folder")
    parser.add_argument("--threads", type=int, default=usable_cpus())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1, help="of timing in each round")
    args = parser.parse_args()
    print(f"{machine()}.\n")
    print_header("Model", "onnxruntime (ms)", *RATIOS, "Compile (s)", "Error")
    rows = []
    for name in chosen_models(parser, args.folder, args.names):
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(measure(args.folder / name, Path(scratch, "timed"), args))
    means = map(geometric_mean, zip(*(ratios for ratios, _ in rows), strict=True))
    print_row("Geometric mean", "", *(f"**{mean:.2f}**" for mean in means), "", "")
    if not all(is_right for _, is_right in rows):
        raise SystemExit("a library's outputs differ from onnxruntime's")


if __name__ == "__main__":
    main()
