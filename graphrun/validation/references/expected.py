"""Values that the user expects: in a dict, a file or a folder, or from a function."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, Protocol, TypeAlias
from urllib.parse import unquote

import numpy as np

from graphrun.errors import GraphrunError, cause_of, listing, located, require, suggestion
from graphrun.formats.inputs.feeds import as_value
from graphrun.formats.inputs.tensor_files import read_named, read_value
from graphrun.formats.onnx.values import stored_name
from graphrun.formats.storage.files import file_data
from graphrun.ir import Graph, TensorType, Type, Value
from graphrun.validation.case import Case
from graphrun.validation.references.layouts import in_our_layout


class Estimator(Protocol):
    """A fitted model of scikit-learn, XGBoost or the like."""

    def predict(self, rows: Any, /) -> Any: ...


_StoredOutputs: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]
Expectation: TypeAlias = _StoredOutputs | Sequence[_StoredOutputs] | Callable[..., Any] | Estimator

_ARCHIVES, _RAW = (".npz", ".safetensors"), (".raw", ".bin")
_TENSORS = (".npy", ".pb", *_RAW)
_POSITIONAL = re.compile(r"(input|output)_(\d+)\.pb", re.IGNORECASE)


class Expected:
    """`source` gives a sample's expectation, or None if it has none.

    `unmatched` gathers the names that fit no value, and `rearranged` those read as channels-last.
    `spare` holds the unmatched names of a dump, which may be tensors of the device's own.
    """

    # By how many steps quantized integers may be off.
    steps = 0

    def __init__(self, name: str, source: Callable[[Case], Any]) -> None:
        self.name, self._source = name, source
        self.unmatched: dict[str, str] = {}
        self.rearranged: set[str] = set()
        self.spare: set[str] = set()

    @property
    def hint(self) -> str:
        """A sentence on why one name matched nothing, where that can be told."""
        return next(filter(None, self.unmatched.values()), "")

    def values(self, case: Case) -> Mapping[str, Value]:
        """Read the sample's expected values, by the graph's names."""
        source, graph = self._source(case), case.graph
        if source is None:
            return {}
        if not isinstance(source, str | os.PathLike):
            given = _by_name(source, graph)
        elif Path(source).is_dir():
            given = _read_folder(Path(source), graph)
        else:
            given = _read_file(Path(source), graph)
        require(given, f"there is no value in {self.name}.")
        found = self._matched(given, graph)
        if isinstance(source, str | os.PathLike) and _is_dump(Path(source)):
            self.spare |= self.unmatched.keys() - found.keys()
            found = self._fitted(case, found)
        if not (found.keys() & graph.producers or found.keys() & graph.outputs):
            raise GraphrunError(
                f"none of {listing(given, 6)} in {self.name} fits a value that the model computes."
                f"{self.hint} The outputs are {listing(graph.outputs)}, and `graphrun inspect` "
                "lists the other names."
            )
        return found

    def _matched(self, given: Mapping[str, Any], graph: Graph) -> dict[str, Any]:
        """By the graph's names. An exact name comes first, then the same but for lost signs."""
        known = {*graph.producers, *graph.inputs, *graph.outputs}
        loosely = _by_loose_name(graph)
        found = {name: given[name] for name in given if name in known}
        for name in (name for name in given if name not in known):
            stem = _loose(name)
            fits = next(filter(None, map(loosely.get, (stem, stem.removesuffix("_0")))), set())
            if len(free := fits - found.keys()) == 1:
                found[free.pop()] = given[name]
            else:
                hint = suggestion(name, known) if len(self.unmatched) < 3 else ""
                self.unmatched[name] = (
                    f" {name!r} could be {listing(sorted(fits))}." if fits else hint
                )
        return found

    def _fitted(self, case: Case, dumped: Mapping[str, Any]) -> dict[str, Value]:
        fitted, rearranged = in_our_layout(case, dumped)
        self.rearranged |= rearranged
        for name in dumped.keys() - fitted.keys():
            self.unmatched[name] = f" The file for {name!r} has another size than that value."
        return fitted


def no_value_in(reference: str) -> str:
    """Why an output is unchecked, and how to check it."""
    return (
        f"there is no value for it in {reference}. Add one, or choose the outputs with `--output`"
    )


def expected_from(expect: Expectation, names: Sequence[str]) -> Expected:
    """Wrap the user's `expect`. `names` are those of the samples' files."""
    if callable(expect):
        name = getattr(expect, "__name__", type(expect).__name__)
        return Expected(f"the function {name}", lambda case: _called(expect, case))
    is_path = isinstance(expect, str | os.PathLike)
    name = os.fspath(expect) if isinstance(expect, str | os.PathLike) else "the expected values"
    require(not is_path or Path(name).exists(), f"{name}: there is no such file or folder.")
    if isinstance(expect, list | tuple) and not any(isinstance(x, np.ndarray) for x in expect):
        sources = list(expect)
    elif is_path and len(names) > 1 and Path(name).is_dir():
        sources = [_counterpart(Path(name), Path(each)) for each in names]
    else:
        sources = [expect]
    require(
        len(sources) == len(names),
        f"there are {len(names)} samples, but expected values for {len(sources)}. Give a list with "
        "those of each, or a folder that names them as the input files are named.",
    )
    return Expected(name, lambda case: sources[case.sample])


def _counterpart(folder: Path, sample: Path) -> Path:
    found = [each for each in folder.iterdir() if sample.stem in (each.name, each.stem)]
    require(len(found) == 1, f"{folder} needs one file or folder for the inputs {sample.name!r}.")
    return found[0]


def _called(function: Callable[..., Any], case: Case) -> Any:
    try:
        result = function(**deepcopy(dict(case.feeds)))
    except Exception as error:
        raise GraphrunError(
            f"the function for `expect` fails on the keywords {listing(case.feeds)}: "
            f"{cause_of(error)}"
        ) from error
    require(result is not None, "the function for `expect` must return a dict of arrays.")
    return result


def _by_name(source: Any, graph: Graph) -> dict[str, Value]:
    """Check and name the values. Those with no names are the outputs, in their order."""
    if not isinstance(source, Mapping):
        outputs = source if isinstance(source, list | tuple) else [source]
        require(
            len(outputs) == len(graph.outputs),
            f"the expected values need names, as the outputs are {listing(graph.outputs)}.",
        )
        source = dict(zip(graph.outputs, outputs, strict=True))
    values = {}
    for name, value in source.items():
        with located(f"the expected {name!r}"):
            plain = value.detach().cpu() if hasattr(value, "detach") else value
            values[str(name)] = as_value(plain, _kind(graph, name))
    return values


def _read_file(path: Path, graph: Graph) -> dict[str, Any]:
    if path.suffix.lower() not in _TENSORS:
        values = read_named(path)
        is_unnamed = list(values) == [f"arr_{at}" for at in range(len(graph.outputs))]
        return _by_name([*values.values()], graph) if is_unnamed else values
    name, value = _read_tensor(path, path.stem, graph)
    is_named = _loose(name) in _by_loose_name(graph)
    return {name if is_named or len(graph.outputs) > 1 else graph.outputs[0]: value}


def _read_folder(folder: Path, graph: Graph) -> dict[str, Any]:
    """Read a dump. A slash in a value's name may have become a folder."""
    values: dict[str, Any] = {}
    for path in _files(folder):
        if path.suffix.lower() in _ARCHIVES:
            values |= read_named(path)
        elif path.suffix.lower() in _TENSORS:
            name = path.relative_to(folder).with_suffix("").as_posix()
            values.update([_read_tensor(path, name, graph)])
    require(values, f"{folder}: this folder has no {', '.join(_TENSORS)} file.")
    return values


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("[!.]*") if path.is_file())


def _read_tensor(path: Path, name: str, graph: Graph) -> tuple[str, Any]:
    """Read a file with its name. output_N.pb is the value that it names, or the Nth output."""
    if path.suffix.lower() in _RAW:
        with located(str(path)):
            return name, bytes(file_data(path))
    if path.suffix.lower() == ".pb":
        with located(str(path)):
            stored = stored_name(file_data(path))
        if stored in graph.defined:
            name = stored
        elif place := _POSITIONAL.fullmatch(path.name):
            names = graph.required_inputs if place[1].lower() == "input" else graph.outputs
            name = next(iter(names[int(place[2]) :]), name)
    return name, read_value(path, _kind(graph, name))


def _kind(graph: Graph, name: str) -> Type | None:
    """The declared type, but for a tensor's dtype and shape: a difference there is a finding."""
    declared = graph.types.get(name)
    return TensorType(None) if isinstance(declared, TensorType) else declared


def _is_dump(path: Path) -> bool:
    """Whether a device may have chosen the layout. ONNX's test data is in the model's own."""
    if not path.is_dir():
        return path.suffix.lower() in _RAW
    return not all(_POSITIONAL.fullmatch(file.name) for file in _files(path) if _holds_one(file))


def _holds_one(path: Path) -> bool:
    return path.suffix.lower() in _TENSORS


def _loose(name: str) -> str:
    """A name without what a file's name may lose: signs such as / and :, and letter case."""
    return "_".join(re.findall(r"[^\W_]+", unquote(name).lower()))


def _by_loose_name(graph: Graph) -> dict[str, set[str]]:
    """The values that each loose name may mean. A node's name means its first output."""
    values = [(name, name) for name in (*graph.inputs, *graph.producers)]
    nodes = [(node.name, node.outputs[0]) for node in graph.nodes if node.name and node.outputs[0]]
    return _grouped(nodes) | _grouped(values)


def _grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, set[str]]:
    groups: dict[str, set[str]] = {}
    for key, name in pairs:
        groups.setdefault(_loose(key), set()).add(name)
    return groups
