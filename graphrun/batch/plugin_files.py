"""Finding the files that decide what a user's own ops compute."""

import os
import sys
from contextlib import suppress
from importlib.util import source_from_cache
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any

from graphrun.ir import Program
from graphrun.ops import registry
from graphrun.ops.plugins import is_built_in, load_plugin

_files_by_plugin: dict[Path, set[Path]] = {}


def load_watched(plugin: str) -> set[Path]:
    """Load a plugin, and give its files: itself, what it imports, and what it reads as it loads."""
    path = Path(plugin).resolve()
    if path not in _files_by_plugin:
        opened = _opened_by_loading(plugin)
        # This also finds the modules beside it that an op imports only when it runs.
        finder = ModuleFinder([str(path.parent)])
        with suppress(SyntaxError, ImportError, OSError):
            finder.run_script(str(path))
        imported = (vars(module)["__file__"] for module in finder.modules.values())
        files = {Path(name).resolve() for name in (*opened, *imported) if name}
        # The files of /proc, which change all the time, have no size.
        _files_by_plugin[path] = {x for x in files if x.is_file() and x.stat().st_size}
    return _files_by_plugin[path]


def _opened_by_loading(plugin: str) -> list[str]:
    opened: list[str] = []
    is_loading = True

    def watch(event: str, arguments: tuple[Any, ...]) -> None:
        if is_loading and event == "open":
            name, _, flags = arguments
            if not isinstance(name, int) and not flags & (os.O_WRONLY | os.O_RDWR):
                opened.append(_source_file(os.fsdecode(name)))

    sys.addaudithook(watch)  # Python has no way to remove it.
    try:
        load_plugin(plugin)
    finally:
        is_loading = False
    return opened


def _source_file(name: str) -> str:
    """A module's source in place of its cached bytecode, which a first import does not find."""
    try:
        return source_from_cache(name)
    except ValueError:
        return name


def installed_op_files(program: Program) -> set[Path]:
    """The loaded modules of each package that defines one of the program's ops."""
    graphs = (program.graph, *(function.body for function in program.functions))
    packages = {
        getattr(definition.function, "__module__", "").partition(".")[0]
        for op in {node.full_op for graph in graphs for node in graph.all_nodes()}
        for definition in registry.definitions_of(op).values()
        if not is_built_in(definition)
    }
    modules = [x for name, x in list(sys.modules.items()) if name.partition(".")[0] in packages]
    files = (Path(file) for module in modules if (file := getattr(module, "__file__", None)))
    return {file for file in files if file.is_file()}
