"""One runtime on one model, in a process of its own, so that start-up and memory are its alone."""

import multiprocessing
import os
import platform
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

Feeds = dict[str, np.ndarray]
Runner = Callable[[Feeds], Any]  # The runtime's own method, with no wrapper to add to its time.

SHORTEST_SAMPLE = 1e-3  # Seconds.


@dataclass(frozen=True)
class Trial:
    start: float  # Seconds from before the runtime's import to its first result.
    run: float  # The median seconds of a later run.
    memory: int  # The process's peak, in bytes.
    outputs: list[np.ndarray]


T = TypeVar("T", bound=Trial)


def best(trials: Sequence[T]) -> T:
    """The least of each figure."""
    figures = vars(trials[0]).keys() - {"outputs"}
    return replace(trials[0], **{key: min(vars(each)[key] for each in trials) for key in figures})


def graphrun_runner(path: Path, threads: int, engine: str) -> Runner:
    import graphrun

    return graphrun.load(path, engine=engine, threads=threads).run


def library_module(folder: Path) -> Any:
    """Import what `graphrun compile` has written."""
    spec = spec_from_file_location(folder.name, folder / "__init__.py")
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


def library_runner(folder: Path, threads: int) -> Runner:
    return library_module(folder).load(threads=threads).run


def session_of(package: str, path: Path, threads: int) -> Any:
    """graphrun has onnxruntime's interface too."""
    runtime = import_module(package)
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    return runtime.InferenceSession(path, settings, ["CPUExecutionProvider"])


def onnxruntime_runner(path: Path, threads: int) -> Runner:
    return partial(session_of("onnxruntime", path, threads).run, None)


def reference_runner(path: Path, threads: int) -> Runner:
    import onnx.reference

    return partial(onnx.reference.ReferenceEvaluator(str(path)).run, None)


RUNNERS: dict[str, Callable[[Path, int], Runner]] = {
    "graphrun": partial(graphrun_runner, engine="compiled"),
    "library": library_runner,
    "onnxruntime": onnxruntime_runner,
    "numpy": partial(graphrun_runner, engine="numpy"),
    "onnx.reference": reference_runner,
}


def trial(runtime: str, path: Path, feeds: Feeds, threads: int, seconds: float) -> Trial:
    """Times runs for about `seconds`, and at least one."""
    return in_new_process(partial(_measured, runtime, path, feeds, threads, seconds), threads)


def in_new_process(measure: Callable[[], T], threads: int) -> T:
    os.environ["OPENBLAS_NUM_THREADS"] = str(threads)  # The child's NumPy reads it on import.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        return child.submit(_from_scratch, measure).result()


def _from_scratch(measure: Callable[[], T]) -> T:
    # The child imports the calling script too, so no script may import a runtime at its top.
    assert sys.modules.keys().isdisjoint({"graphrun", "onnx", "onnxruntime"})
    return measure()


def _measured(runtime: str, path: Path, feeds: Feeds, threads: int, seconds: float) -> Trial:
    launch = time.perf_counter()
    runner = RUNNERS[runtime](path, threads)
    runner(feeds)
    start = time.perf_counter() - launch
    run = statistics.median(samples(runner, feeds, seconds))
    memory, outputs = peak_memory(), runner(feeds)
    unnamed = [*outputs.values()] if isinstance(outputs, Mapping) else outputs
    return Trial(start, run, memory, arrays_in(unnamed))


def samples(runner: Runner, feeds: Feeds, seconds: float) -> list[float]:
    """Times of one run. Short runs are timed many at once, so that the clock and the list of
    samples add nothing to their time or to the process's memory."""
    times, count, end = [], 1, time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        began = time.perf_counter()
        for _ in range(count):
            runner(feeds)
        if (took := time.perf_counter() - began) < SHORTEST_SAMPLE:
            count *= 2
        else:
            times.append(took / count)
    return times


def arrays_in(value: Any) -> list[np.ndarray]:
    """The tensors in a sequence, or a map's keys and values, as ZipMap gives. Text is objects."""
    if isinstance(value, Mapping):
        return arrays_in([np.array(part) for part in zip(*sorted(value.items()), strict=True)])
    if isinstance(value, list | tuple):
        return [array for item in value for array in arrays_in(item)]
    array = np.asarray(value)
    return [array.astype(object) if array.dtype.kind in "UT" else array]


def peak_memory() -> int:
    if sys.platform == "linux":  # There, getrusage counts the parent's memory too.
        return 1024 * int(_field("/proc/self/status", "VmHWM").split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def usable_cpus() -> int:
    from graphrun import limits

    return limits.usable_cpus()


def machine(*peers: str) -> str:
    """The CPU, and the versions of what is compared."""
    from importlib.metadata import version

    from graphrun.kernels.cpu import target_cpu

    if sys.platform == "darwin":
        name = subprocess.getoutput("sysctl -n machdep.cpu.brand_string")
    else:
        name = _field("/proc/cpuinfo", "model name") or platform.machine()
    cpu = target_cpu()
    packages = ("graphrun", "onnxruntime", *peers)
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    return f"{name} ({cpu.name}, {32 * cpu.lanes}-bit vectors); {versions}"


def _field(file: str, key: str) -> str:
    pairs = (line.partition(":") for line in Path(file).read_text().splitlines())
    return next((value.strip() for name, _, value in pairs if name.strip() == key), "")


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print(f"|---|{'--:|' * (len(cells) - 1)}")
