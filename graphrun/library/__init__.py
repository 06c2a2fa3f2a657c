"""`graphrun.compile`: writes a model as a shared library that needs no Python."""

import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from graphrun.arguments import as_instance, as_names, as_path
from graphrun.concurrency import fork_guard
from graphrun.errors import require
from graphrun.formats import Source
from graphrun.kernels.cpu import host_levels
from graphrun.library.build import LibraryBuilder
from graphrun.library.check import CheckResult, check_library
from graphrun.library.folder import library_name, replacing_folder
from graphrun.library.interface import Dims, LibraryInterface
from graphrun.library.samples import SampleFinder
from graphrun.library.toolchain import Platform, Toolchain
from graphrun.model import Model, loaded
from graphrun.validation.given import Inputs, listed, model_for


class BuiltLibrary(NamedTuple):
    """What was written and how it was checked. `gaps` has a sentence on each thing left open."""

    files: list[Path]
    platform: Platform
    levels: list[str]
    checked_levels: list[str]
    check: CheckResult
    gaps: list[str]


def compile(
    model: Model | Source,
    folder: str | os.PathLike[str],
    *,
    dims: Dims | None = None,
    cpu: str | Sequence[str] | None = None,
    target: str | None = None,
    inputs: Inputs = None,
) -> None:
    """Write a model into `folder` as a shared library, a C header and a NumPy module.

    `dims` fixes free sizes, or bounds them by (low, high). `cpu` names the CPU levels, and `target`
    another system, such as "aarch64-linux". The library is checked against the numpy engine, also
    on any `inputs`, before the folder is put in place. See docs/compile.md.
    """
    built = build_library(model_for(model, inputs), folder, dims, cpu, target, inputs)
    for gap in built.gaps:
        warnings.warn(gap, RuntimeWarning, stacklevel=2)


def build_library(
    model: Model,
    folder: str | os.PathLike[str],
    dims: Dims | None,
    cpu: str | Sequence[str] | None,
    target: str | None,
    inputs: Inputs,
    progress: Callable[[str, float], None] = lambda words, done: None,
) -> BuiltLibrary:
    """Do what `compile` does, and return a summary."""
    require(as_path("folder", folder), "the folder's name is empty.")
    name, folder = library_name(Path(os.path.abspath(folder))), Path(folder).resolve()  # noqa: PTH100
    platform = Platform.host()
    if target is not None:
        platform = Platform.parse(as_instance("target", target, str, "a triple"))
    toolchain, contents = Toolchain(platform), loaded(model)
    with replacing_folder(folder, name) as new, fork_guard(), contents.in_use():
        interface = LibraryInterface.of(contents.graph, {} if dims is None else dims)
        sources = [] if inputs is None else listed(inputs, contents.graph)
        given = [source.read(interface.graph) for source in sources]
        levels = platform.levels(() if cpu is None else as_names("cpu", cpu), interface.has_bytes)
        builder = LibraryBuilder(name, interface, model.exact, progress)
        programs = builder.programs(platform, levels)
        samples = SampleFinder(interface, builder.caches)
        samples.find(programs[levels[0]].examples + programs[levels[0]].left_out, given)
        builder.write(new, toolchain, programs, samples.cases[0].feeds)

        progress("Checking against the numpy engine", 0.8)
        gaps = list(dict.fromkeys(gap for each in programs.values() for gap in each.gaps))
        checked = [level for level in levels if platform.is_host and level in host_levels()]
        if others := [level for level in levels if level not in checked]:
            gaps.append(f"Its {' and '.join(others)} code for {platform} cannot be run here.")
        if checked:
            check = check_library(new, checked, samples, model.exact)
        else:
            gaps[-1] += " The same model was compiled for this machine, and that was checked."
            host, checked = Platform.host(), host_levels()[-1:]
            with TemporaryDirectory() as twin:
                programs = builder.programs(host, checked)
                builder.write(Path(twin), Toolchain(host), programs, samples.cases[0].feeds)
                check = check_library(Path(twin), checked, samples, model.exact)
        files = [folder / path.name for path in new.iterdir() if path.is_file()]
    return BuiltLibrary(files, platform, levels, checked, check, gaps + check.gaps)
