"""Files of inputs, in the format that their content or their suffix shows."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from graphrun.errors import GraphrunError, listing, located, require
from graphrun.formats.inputs.features import (
    is_records,
    matrix_by_name,
    table_feeds,
    with_features_joined,
)
from graphrun.formats.inputs.feeds import as_input, as_value, check_input_name
from graphrun.formats.inputs.images import IMAGE_SUFFIXES, read_images, takes_images
from graphrun.formats.onnx.values import read_value_proto, stored_name
from graphrun.formats.storage.atomic import AnyPath
from graphrun.formats.storage.files import decoded, file_data, opening_text, refuse_placeholder
from graphrun.formats.storage.json_text import parse_json
from graphrun.formats.storage.notes import note, reading
from graphrun.formats.storage.options import read_options
from graphrun.formats.tables.columns import NameMatcher, TableInputs
from graphrun.formats.tables.csv_file import read_csv
from graphrun.formats.tables.frames import read_parquet
from graphrun.formats.tables.named import columns_of
from graphrun.formats.tables.thresholds import unrounded_type
from graphrun.formats.tensors.json_values import is_tensor_object, value_from_json
from graphrun.formats.tensors.numpy_files import read_npy, read_npz
from graphrun.formats.tensors.raw import from_raw, raw_size
from graphrun.formats.tensors.safetensors_file import read_safetensors
from graphrun.ir import Graph, MapType, TensorType, Type, Value

SUFFIXES = (".npz", ".safetensors", ".json", ".npy", ".pb", ".raw", ".csv", ".parquet")
INPUT_FILES = f"{', '.join(SUFFIXES)} files, or images such as .jpg and .png"
_ONE_VALUE = (".npy", ".pb", ".raw")
_ARCHIVES = (".npz", ".safetensors")
_TABLES = (".csv", ".parquet")
_TEST_INPUT = re.compile(r"input_(\d+)\.pb", re.IGNORECASE)
_TEST_REST = re.compile(r"output_\d+\.pb|.*\.onnx", re.IGNORECASE)
_FIX_SHAPE = "Give its shape, as in --shape NAME=1,3,224,224."


def read_values(path: AnyPath, graph: Graph, given: Iterable[str] = ()) -> dict[str, Value]:
    """The graph's inputs from a file or a folder, checked and converted.

    A table must have a column for each input but those that are `given` elsewhere.
    """
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises for some bad names.
        return _read_folder(Path(path), graph, given)
    if is_image(path):
        with reading(os.fspath(path)):
            name = _image_input(graph, given)
            return {name: read_value(path, graph.types.get(name))}
    with reading(os.fspath(path)):
        refuse_unused_scaling(graph)
        data, kind = _data_and_format(Path(path))
        if kind == ".json":
            return values_from_json(parse_json(_text(data)), graph)
        if kind in _TABLES:
            values = _read_table(data, kind, TableInputs.by(graph, given))
        elif kind in _ONE_VALUE:
            stored = stored_name(data) if kind == ".pb" else ""
            name = stored if stored in graph.inputs else only_input(graph)
            values = {name: _read_one(data, kind, graph.types.get(name), Path(path))}
        else:
            values = _read_archive(data, kind)
            if list(values) == ["arr_0"] and "arr_0" not in graph.inputs:  # Saved with no name.
                values = {only_input(graph): values["arr_0"]}
            values = dict(with_features_joined(graph, values, given))
        return {name: _checked(graph, name, value) for name, value in values.items()}


def read_input(path: AnyPath, graph: Graph, name: str) -> Value:
    """One input of a graph. If it has names for its columns, those of the file are matched."""
    with reading(os.fspath(path)):
        value = _read_value(path, graph.types.get(name), name, TableInputs.one(graph, name))
        return as_input(graph, name, value)


def read_value(path: AnyPath, declared: Type | None, name: str = "") -> Value:
    """One value of the declared type. `name` picks it from a file that holds several."""
    with reading(os.fspath(path)):
        value = _read_value(path, declared, name, TableInputs.of_type(name, declared))
        return as_value(value, declared)


def _read_value(path: AnyPath, declared: Type | None, name: str, wanted: TableInputs) -> Value:
    if images := [Path(path)] if is_image(path) else images_in(Path(path)):
        return read_images(images, declared)
    data, kind = _data_and_format(Path(path))
    if kind == ".json":
        document = parse_json(_text(data))
        if _is_by_name(document, declared, name) and (name in document or not wanted.columns):
            document = _pick(document, name)
        return input_from_json(document, declared, wanted)
    if kind in _TABLES:
        return _read_table(data, kind, wanted)[name]
    if kind in _ONE_VALUE:
        return _read_one(data, kind, declared, Path(path))
    return _pick(_read_archive(data, kind), name)


def input_from_json(document: object, declared: Type | None, wanted: TableInputs) -> Value:
    """One input's value from parsed JSON, which may be its features or records."""
    matched = document if is_tensor_object(document) else matrix_by_name(document, wanted)
    graph = wanted.graph()
    return value_from_json(matched, unrounded_type(graph, wanted.needed[0]) if graph else declared)


def is_image(path: AnyPath) -> bool:
    """Whether a file's suffix is that of an image."""
    return Path(path).suffix.lower() in IMAGE_SUFFIXES and not os.path.isdir(path)  # noqa: PTH112


def input_suffixes(folder: Path) -> tuple[str, ...]:
    """The suffixes of a folder's input files: those of images, or those of tensors and tables.

    Photos often lie beside their labels, and tensors beside a plot. So the images count if they
    are the most, or if the user has said how to scale them.
    """
    with os.scandir(folder) as entries:
        counts = Counter(Path(x.name).suffix.lower() for x in entries if x.name[0] != ".")
    images, others = (sum(counts[x] for x in kinds) for kinds in (IMAGE_SUFFIXES, SUFFIXES))
    return IMAGE_SUFFIXES if images > (0 if read_options().scaling else others) else SUFFIXES


def images_in(folder: Path) -> list[Path]:
    """The images of a folder of images, or of its subfolders if it has one for each class."""
    if not os.path.isdir(folder):  # noqa: PTH112
        return []
    entries = sorted(folder.glob("[!.]*"), key=by_number)
    if input_suffixes(folder) == IMAGE_SUFFIXES:
        return [path for path in entries if is_image(path)]
    if any(path.suffix.lower() in _ONE_VALUE + _ARCHIVES for path in entries):
        return []
    classes = [x for x in entries if x.is_dir() and input_suffixes(x) == IMAGE_SUFFIXES]
    return [path for each in classes for path in images_in(each)]


def by_number(path: Path) -> list[str | int]:
    """A sort key by which 2.npz comes before 10.npz."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", path.name))]


def refuse_unused_scaling(graph: Graph) -> None:
    """Refuse --normalize for an input that is no image, since it would have no effect."""
    require(
        read_options().scaling is None or len(graph.required_inputs) > 1,
        "--normalize, --mean and --std apply only to image files. Leave them out.",
    )


def _image_input(graph: Graph, given: Iterable[str]) -> str:
    """The input that an image is for, when the user has not named one."""
    names = [name for name in graph.required_inputs if name not in set(given)]
    fitting = [name for name in names if takes_images(graph.types.get(name))]
    return fitting[0] if len(fitting) == 1 else only_input(graph)


def read_named(path: AnyPath) -> dict[str, Value]:
    """All the values of a file that holds them by name, with no graph to check them against."""
    with reading(os.fspath(path)):
        data, kind = _data_and_format(Path(path))
        require(kind not in _ONE_VALUE + _TABLES, "it holds one value, with no name.")
        if kind != ".json":
            return _read_archive(data, kind)
        document = parse_json(_text(data))
        require(_is_by_name(document, None, ""), "it must be an object of values by name.")
        return {name: _from_json(name, value) for name, value in document.items()}


def _from_json(name: str, value: object) -> Value:
    with located(repr(name)):
        return as_value(value_from_json(value, None), None)


def values_from_json(document: object, graph: Graph) -> dict[str, Value]:
    """From an object of inputs or features by name, records, or the only input's value."""
    first = next(iter(graph.required_inputs), "")
    takes_tensors = all(isinstance(graph.types.get(x), TensorType) for x in graph.required_inputs)
    if is_records(document) and takes_tensors:
        document = table_feeds(graph, document)
    elif columns_of(graph) and isinstance(document, dict) and not is_tensor_object(document):
        plain = {
            k: value_from_json(x, None) if is_tensor_object(x) else x for k, x in document.items()
        }
        document = with_features_joined(graph, plain)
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
    with located(f"input {name!r}"):
        value = value_from_json(value, unrounded_type(graph, name)) if is_json else value
        return as_input(graph, name, value)


def _is_by_name(document: object, declared: Type | None, name: str) -> bool:
    if not isinstance(document, dict) or is_tensor_object(document):
        return False
    return isinstance(document.get(name), dict) or not isinstance(declared, MapType)


def _pick(values: Mapping[str, Value], name: str) -> Value:
    require(name in values or len(values) == 1, f"it holds {listing(values)}, but no {name!r}.")
    return values[name] if name in values else next(iter(values.values()))


def _data_and_format(path: Path) -> tuple[memoryview, str]:
    """Read a file, and tell its format by its content or else by its suffix."""
    data, suffix = file_data(path), path.suffix.lower()
    if suffix == ".raw":  # It may start with any bytes.
        return data, suffix
    if data or suffix != ".pb":  # An empty optional takes no bytes.
        refuse_placeholder(data)
    if bytes(data[:6]) == b"\x93NUMPY":
        return data, ".npy"
    if bytes(data[:4]) == b"PK\x03\x04":
        require(suffix != ".xlsx", "it is a spreadsheet. Save the sheet as CSV.")
        return data, ".npz"
    if bytes(data[:4]) == bytes(data[-4:]) == b"PAR1":
        return data, ".parquet"
    if suffix in SUFFIXES:
        return data, suffix
    if opening_text(data).startswith(("[", "{")):
        return data, ".json"
    require(suffix in (".tsv", ".txt", ""), f"inputs come from {INPUT_FILES}.")
    return data, ".csv"


def _read_archive(data: memoryview, kind: str) -> dict[str, Value]:
    if kind == ".npz":
        return read_npz(data)
    return {name: np.array(view) for name, view in read_safetensors(data).items()}


def _read_one(data: memoryview, kind: str, declared: Type | None, path: Path) -> Value:
    if kind == ".raw":
        return _read_raw(data, declared)
    return read_npy(data) if kind == ".npy" else read_value_proto(data, declared, path)


def _read_raw(data: memoryview, declared: Type | None) -> Value:
    """Read a .raw file.

    Little-endian elements in C order. The file's size tells one dimension that is free.
    """
    if not isinstance(declared, TensorType) or declared.dtype is None or declared.shape is None:
        raise GraphrunError(
            f"a .raw file holds no dtype or shape, and the input is {declared}. {_FIX_SHAPE}"
        )
    fixed = [dim for dim in declared.shape if isinstance(dim, int)]
    require(
        len(fixed) >= len(declared.shape) - 1,
        f"a .raw file holds no shape, and {declared} leaves several sizes free. {_FIX_SHAPE}",
    )
    step = max(1, raw_size(declared.dtype, fixed))
    require(
        len(fixed) == len(declared.shape) or (data and not len(data) % step),
        f"{declared} takes a multiple of {step:,} bytes, but it has {len(data):,}.",
    )
    shape = tuple(dim if isinstance(dim, int) else len(data) // step for dim in declared.shape)
    return np.array(from_raw(data, declared.dtype, shape))


def _read_table(data: memoryview, kind: str, wanted: TableInputs) -> dict[str, Value]:
    if kind == ".parquet":
        return read_parquet(data, wanted)
    return read_csv(decoded(data, read_options().encoding, "surrogateescape"), wanted)


def _text(data: memoryview) -> str:
    return decoded(data, read_options().encoding)


def _read_folder(folder: Path, graph: Graph, given: Iterable[str]) -> dict[str, Value]:
    """ONNX's test data, a file for each input that is named after it, or a batch of images."""
    if (values := _read_test_data(folder, graph)) or not graph.inputs:
        read = [path for path in folder.glob("input_*") if _TEST_INPUT.fullmatch(path.name)]
        note_unread(folder, read, "as the inputs are in input_N.pb files")
        return values
    images = images_in(folder)
    files = sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() in _ONE_VALUE)
    with reading(str(folder)):
        if images and not {path.stem for path in images} <= set(graph.inputs):
            name = _image_input(graph, given)
            note_unread(folder, images, "as the inputs are its images")
            return {name: read_value(folder, graph.types.get(name))}
        files += images
        stems = NameMatcher([path.stem for path in files], graph.inputs)
        found = {name: files[at] for name in graph.inputs if (at := stems.find(name)) is not None}
        if not found and len(files) == len(graph.required_inputs) == 1:
            found = {only_input(graph): files[0]}
        require(
            found,
            "this folder has no input_0.pb, no image, and no .npy file that is named after an "
            f"input ({listing(graph.required_inputs)}). To run on each file, use `graphrun batch`.",
        )
    why = "as an input is read from the .npy, .pb, .raw or image file of its name"
    note_unread(folder, found.values(), why)
    return {name: read_input(path, graph, name) for name, path in found.items()}


def note_unread(folder: Path, read: Iterable[Path], why: str) -> None:
    """Name what else a folder of inputs holds, but for hidden files and the rest of a test."""
    others = set(folder.glob("[!.]*")) - {x for path in read for x in (path, path.parent)}
    if spare := sorted(path.name for path in others if not _TEST_REST.fullmatch(path.name)):
        note(f"{folder}: skipped {listing(spare, 5)}, {why}.")


def _read_test_data(folder: Path, graph: Graph) -> dict[str, Value]:
    """Read an ONNX test_data_set folder.

    input_N.pb is for the input that it names, or else for the Nth one.
    """
    names = (*graph.required_inputs, *(name for name in graph.inputs if name in graph.constants))
    values = {}
    for path in sorted(folder.glob("input_*")):
        if number := _TEST_INPUT.fullmatch(path.name):
            with located(str(path)):
                name = stored_name(file_data(path))
                if name not in graph.input_types:
                    require(int(number[1]) < len(names), f"the inputs are only {listing(names)}.")
                    name = names[int(number[1])]
                require(name not in values, f"another file is also for the input {name!r}.")
            values[name] = read_value(path, graph.types.get(name))
    return values
