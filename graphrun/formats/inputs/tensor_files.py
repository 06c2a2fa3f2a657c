"""Files of inputs and outputs, in the format that their suffix names."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from graphrun.errors import GraphrunError, listing, located, require
from graphrun.formats.inputs.feeds import as_value, check_input_name
from graphrun.formats.onnx.values import read_value_proto, stored_name, value_proto
from graphrun.formats.storage.atomic import AnyPath, make_folder, replacing, write_bytes, write_text
from graphrun.formats.storage.files import decoded, file_data, opening_text, refuse_placeholder
from graphrun.formats.storage.json_text import parse_json
from graphrun.formats.tables.csv_file import csv_text, read_csv
from graphrun.formats.tensors.json_values import is_tensor_object, value_from_json, value_to_json
from graphrun.formats.tensors.numpy_files import read_npy, read_npz, write_npy, write_npz
from graphrun.formats.tensors.safetensors_file import read_safetensors, write_safetensors
from graphrun.ir import Graph, MapType, TensorType, Type, Value, describe

SUFFIXES = (".npz", ".safetensors", ".json", ".npy", ".pb", ".csv")
_ONE_VALUE = (".npy", ".pb", ".csv")


def read_values(path: AnyPath, graph: Graph) -> dict[str, Value]:
    """The graph's inputs from a file or a test_data_set folder, checked and converted."""
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises for some bad names.
        return _read_folder(Path(path), graph)
    with located(os.fspath(path)):
        data, kind = _opened(Path(path))
        if kind == ".json":
            return values_from_json(parse_json(decoded(data)), graph)
        if kind in _ONE_VALUE:
            stored = stored_name(data) if kind == ".pb" else ""
            name = stored if stored in graph.inputs else only_input(graph)
            values = {name: _read_one(data, kind, graph.types.get(name), Path(path))}
        else:
            values = _read_archive(data, kind)
            if list(values) == ["arr_0"] and "arr_0" not in graph.inputs:  # Saved with no name.
                values = {only_input(graph): values["arr_0"]}
        return {name: _checked(graph, name, value) for name, value in values.items()}


def read_value(path: AnyPath, declared: Type | None, name: str = "") -> Value:
    """One value of the declared type. `name` picks it from a file that holds several."""
    with located(os.fspath(path)):
        data, kind = _opened(Path(path))
        if kind == ".json":
            document = parse_json(decoded(data))
            if _is_by_name(document, declared, name):
                document = _picked(document, name)
            value = value_from_json(document, declared)
        elif kind in _ONE_VALUE:
            value = _read_one(data, kind, declared, Path(path))
        else:
            value = _picked(_read_archive(data, kind), name)
        return as_value(value, declared)


def read_named(path: AnyPath) -> dict[str, Value]:
    """All the values of a file that holds them by name, with no graph to check them against."""
    with located(os.fspath(path)):
        data, kind = _opened(Path(path))
        require(kind not in _ONE_VALUE, "it holds one value, with no name.")
        if kind != ".json":
            return _read_archive(data, kind)
        document = parse_json(decoded(data))
        require(_is_by_name(document, None, ""), "it must be an object of values by name.")
        return {name: _from_json(name, value) for name, value in document.items()}


def _from_json(name: str, value: object) -> Value:
    with located(repr(name)):
        return as_value(value_from_json(value, None), None)


def values_from_json(document: object, graph: Graph) -> dict[str, Value]:
    """From an object of inputs by name, or from the value of the graph's only input."""
    first = next(iter(graph.required_inputs), "")
    by_name = document if isinstance(document, dict) else {}
    if not (by_name.keys() & graph.inputs or _is_by_name(document, graph.types.get(first), first)):
        by_name = {only_input(graph): document}
    return {name: _checked(graph, name, value, is_json=True) for name, value in by_name.items()}


def only_input(graph: Graph) -> str:
    names = graph.required_inputs or graph.inputs
    require(names, "the model has no inputs.")
    if len(names) > 1:
        raise GraphrunError(
            f"it holds one value, but the model has the inputs {listing(names)}. "
            "Say which it is for, as in -i NAME=FILE."
        )
    return names[0]


def _checked(graph: Graph, name: str, value: object, is_json: bool = False) -> Value:
    check_input_name(graph, name)
    declared = graph.types.get(name)
    with located(f"input {name!r}"):
        return as_value(value_from_json(value, declared) if is_json else value, declared)


def _is_by_name(document: object, declared: Type | None, name: str) -> bool:
    if not isinstance(document, dict) or is_tensor_object(document):
        return False
    return isinstance(document.get(name), dict) or not isinstance(declared, MapType)


def _picked(values: Mapping[str, Value], name: str) -> Value:
    require(name in values or len(values) == 1, f"it holds {listing(values)}, but no {name!r}.")
    return values[name] if name in values else next(iter(values.values()))


def _opened(path: Path) -> tuple[memoryview, str]:
    """A file's data, and the suffix of its format. What the content says comes first."""
    data, suffix = file_data(path), path.suffix.lower()
    if data or suffix != ".pb":  # An empty optional takes no bytes.
        refuse_placeholder(data)
    if bytes(data[:6]) == b"\x93NUMPY":
        return data, ".npy"
    if bytes(data[:4]) == b"PK\x03\x04":
        require(suffix != ".xlsx", "it is a spreadsheet. Save the sheet as CSV.")
        return data, ".npz"
    if suffix in SUFFIXES:
        return data, suffix
    if opening_text(data).startswith(("[", "{")):
        return data, ".json"
    require(suffix in (".tsv", ".txt", ""), f"inputs come from {', '.join(SUFFIXES)} files.")
    return data, ".csv"


def _read_archive(data: memoryview, kind: str) -> dict[str, Value]:
    if kind == ".npz":
        return read_npz(data)
    return {name: np.array(view) for name, view in read_safetensors(data).items()}


def _read_one(data: memoryview, kind: str, declared: Type | None, path: Path) -> Value:
    if kind == ".csv":
        table = declared if isinstance(declared, TensorType) else TensorType(None)
        return read_csv(decoded(data), table)
    return read_npy(data) if kind == ".npy" else read_value_proto(data, declared, path)


def _read_folder(folder: Path, graph: Graph) -> dict[str, Value]:
    """input_N.pb is for the input that it names, or else for the Nth one."""
    names = (*graph.required_inputs, *(name for name in graph.inputs if name in graph.constants))
    values = {}
    for path in sorted(folder.glob("input_*")):
        if number := re.fullmatch(r"input_(\d+)\.pb", path.name, re.IGNORECASE):
            with located(str(path)):
                name = stored_name(file_data(path))
                if name not in graph.input_types:
                    require(int(number[1]) < len(names), f"the inputs are only {listing(names)}.")
                    name = names[int(number[1])]
                require(name not in values, f"another file is also for the input {name!r}.")
            values[name] = read_value(path, graph.types.get(name))
    require(values or not names, f"{folder}: this folder has no input_0.pb. Name a file in it.")
    return values


def output_kind(path: AnyPath, count: int) -> str:
    """The suffix of a file that can take `count` values, or "" for a folder."""
    is_folder = os.fspath(path).endswith(("/", os.sep)) or os.path.isdir(path)  # noqa: PTH112
    suffix = "" if is_folder else Path(path).suffix.lower()
    if not is_folder and suffix not in SUFFIXES:
        raise GraphrunError(
            f"cannot tell which format to write {os.fspath(path)!r} in. "
            f"End its name with one of {', '.join(SUFFIXES)}, or with / for a folder."
        )
    if suffix in _ONE_VALUE and count != 1:
        raise GraphrunError(
            f"a {suffix} file holds one value, but there are {count}. "
            "Use .npz, .safetensors or .json, or pick one with --output."
        )
    return suffix


def write_values(
    path: AnyPath, values: Mapping[str, Value], types: Mapping[str, Type | None] | None = None
) -> None:
    """Write values by name, whole or not at all. A folder gets output_0.pb and so on."""
    kind = output_kind(path, len(values))
    if kind in ("", ".pb"):
        if not kind:
            make_folder(path)
        for at, (name, value) in enumerate(values.items()):
            proto = value_proto(value, name, (types or {}).get(name))
            write_bytes(path if kind else Path(path, f"output_{at}.pb"), proto.SerializeToString())
    elif kind == ".json":
        entries = (f"  {json.dumps(n)}: {json.dumps(value_to_json(v))}" for n, v in values.items())
        write_text(path, "{\n" + ",\n".join(entries) + "\n}\n")
    else:
        _write_tensors(path, kind, values)


def _write_tensors(path: AnyPath, kind: str, tensors: Mapping[str, Value]) -> None:
    for name, value in tensors.items():
        if not isinstance(value, np.ndarray):
            raise GraphrunError(
                f"a {kind} file holds only tensors, but {name!r} is a {describe(value)}. "
                "Use .json, or pick the other values with --output."
            )
    with replacing(path) as file:
        if kind == ".npz":
            write_npz(file, tensors)
        elif kind == ".safetensors":
            write_safetensors(file, tensors)
        elif kind == ".npy":
            write_npy(file, *tensors.values())
        else:
            file.write(csv_text(*tensors.values()).encode())
