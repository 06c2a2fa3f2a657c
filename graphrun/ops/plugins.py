"""Users' own ops: by decorator, from a file, or from an installed package.

Nothing here is ever driven by a name in a graph, so loading a graph runs no code that it names.
"""

import itertools
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

from graphrun.arguments import as_flag, as_integer, as_path
from graphrun.errors import GraphrunError, cause_of, require
from graphrun.ops import registry
from graphrun.ops.lookup import KnownOps
from graphrun.ops.registry import OpDefinition, Trait

P = ParamSpec("P")
R = TypeVar("R")

ENTRY_POINT_GROUP = "graphrun.ops"

_loaded_files: set[Path] = set()
_module_numbers = itertools.count(1)


def op(
    name: str, *, since: int = 1, widen: bool = False, random: bool = False
) -> Callable[[Callable[P, R]], OpDefinition[P, R]]:
    """Register a NumPy function as the op `domain.Name`. See docs/adding-an-op.md.

    Inputs are positional and attributes are keyword-only. The function returns an array, or a
    tuple of them, and never changes its inputs. `@function.lowering` adds its form in standard ops.

    It holds from version `since` of its domain. With `widen`, floats of 16 bits or fewer
    come in as float32, and results are rounded back once. With `random`, the op is never folded
    into a constant.
    """
    is_named = isinstance(name, str) and all(name.split("."))
    require(is_named, 'an op needs a name, as in @graphrun.op("mylab.Name").')
    definitions = registry.definitions_of(name).values()
    if any(map(is_built_in, definitions)):
        raise GraphrunError(
            f"{name!r} is one of graphrun's own ops, and cannot be replaced. "
            f"Put yours in a domain of its own, such as 'mylab.{name.rpartition('.')[2]}'."
        )
    traits = [Trait.RANDOM] * as_flag("random", random)
    return registry.op(
        name, *traits, since=as_integer("since", since), widen=as_flag("widen", widen)
    )


def is_built_in(definition: OpDefinition[..., Any]) -> bool:
    return getattr(definition.function, "__module__", "").startswith("graphrun.ops.")


def load_plugin(path: str | os.PathLike[str]) -> None:
    """Run a Python file, once, for the ops that it registers."""
    file = Path(as_path("a plugin", path)).resolve()
    if file in _loaded_files:
        return
    try:
        source = file.read_bytes()
    except OSError as error:
        raise GraphrunError(
            f"cannot read the plugin {os.fspath(path)!r}: {error.strerror}."
        ) from None
    module = ModuleType(f"graphrun_plugin_{next(_module_numbers)}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module  # Dataclasses look their module up.
    sys.path.append(str(file.parent))  # As for a script, files beside it can be imported.
    try:
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(file)]
        line = f" at line {frames[-1].lineno}" if frames else ""
        raise GraphrunError(
            f"the plugin {os.fspath(path)!r} failed{line}: {cause_of(error)}"
        ) from error
    _loaded_files.add(file)


@cache
def load_installed() -> None:
    """Import the modules that installed packages list under the entry point `graphrun.ops`."""
    from importlib.metadata import entry_points  # It reads every package's metadata.

    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry.load()
        except Exception as error:
            raise GraphrunError(
                f"the installed plugin {entry.name!r} failed: {cause_of(error)}\n"
                "Mend or uninstall its package."
            ) from error


class InstalledOps(KnownOps):
    """The known ops, which installed packages join as soon as one is missing."""

    def attribute_kinds(self, op: str, opset: int) -> Mapping[str, str | None] | None:
        if not registry.definitions_of(op):
            load_installed()
        return super().attribute_kinds(op, opset)
