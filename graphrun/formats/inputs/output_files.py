"""Files of outputs, in the format that their suffix names. Each can serve as an input again."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from graphrun.errors import GraphrunError, require
from graphrun.formats.onnx.values import value_proto
from graphrun.formats.storage.atomic import AnyPath, make_folder, replacing, write_bytes, write_text
from graphrun.formats.storage.protection import check_writable
from graphrun.formats.tables.frames import require_pyarrow
from graphrun.formats.tables.writing import write_csv, write_parquet
from graphrun.formats.tensors.json_values import value_to_json
from graphrun.formats.tensors.numpy_files import write_npy, write_npz
from graphrun.formats.tensors.safetensors_file import write_safetensors
from graphrun.ir import Type, Value, describe

OUTPUT_SUFFIXES = (".npz", ".safetensors", ".json", ".npy", ".pb", ".csv", ".parquet")
# Ends each file in a folder of outputs. It is a TensorProto's field 12, `doc_string`, and a field
# that ONNX's other values do not have and so skip.
_SIGNATURE = b"\x62\x13Written by graphrun"


def output_kind(path: AnyPath, count: int) -> str:
    """The suffix of a file that can take `count` values, or "" for a folder that can."""
    is_folder = os.fspath(path).endswith(("/", os.sep)) or os.path.isdir(path)  # noqa: PTH112
    suffix = "" if is_folder else Path(path).suffix.lower()
    if not is_folder and suffix not in OUTPUT_SUFFIXES:
        raise GraphrunError(
            f"cannot tell which format to write {os.fspath(path)!r} in. "
            f"End its name with one of {', '.join(OUTPUT_SUFFIXES)}, or with / for a folder."
        )
    if suffix in (".npy", ".pb") and count != 1:
        raise GraphrunError(
            f"a {suffix} file holds one value, but there are {count}. "
            "Use .npz, .safetensors or .json, or pick one with --output."
        )
    if suffix == ".parquet":
        require_pyarrow()
    if is_folder:
        _earlier_results(Path(path))
    return suffix


def write_values(
    path: AnyPath, values: Mapping[str, Value], types: Mapping[str, Type | None] | None = None
) -> None:
    """Write values by name, whole or not at all. A folder gets output_0.pb and so on."""
    kind = output_kind(path, len(values))
    if kind in ("", ".pb"):
        protos = (value_proto(x, name, (types or {}).get(name)) for name, x in values.items())
        messages = [proto.SerializeToString() for proto in protos]
        if kind:
            write_bytes(path, messages[0])
        else:
            _write_folder(Path(path), messages)
    elif kind == ".json":
        entries = (f"  {json.dumps(n)}: {json.dumps(value_to_json(v))}" for n, v in values.items())
        write_text(path, "{\n" + ",\n".join(entries) + "\n}\n")
    elif kind in (".csv", ".parquet"):
        with replacing(path) as file:
            (write_csv if kind == ".csv" else write_parquet)(file, values)
    else:
        _write_tensors(path, kind, values)


def _write_folder(folder: Path, messages: list[bytes]) -> None:
    """Write output_0.pb and so on, in place of all of an earlier run's results."""
    make_folder(folder)
    paths = [folder / f"output_{at}.pb" for at in range(len(messages))]
    for stale in set(_earlier_results(folder)) - set(paths):
        stale.unlink()
    for at, (path, message) in enumerate(zip(paths, messages, strict=True)):
        try:
            write_bytes(path, message + _SIGNATURE)
        except BaseException:
            for stale in paths[at:] if at else ():  # Old results must not lie among new ones.
                stale.unlink(missing_ok=True)
            raise


def _earlier_results(folder: Path) -> list[Path]:
    """A folder's output_N.pb files. One that graphrun did not write may be an expected value."""
    paths = [path for path in sorted(folder.glob("output_*.pb")) if path.stem[7:].isdecimal()]
    for path in paths:
        check_writable(path)
        is_ours = path.is_file() and path.stat().st_size >= len(_SIGNATURE)
        if is_ours:
            with path.open("rb") as file:
                file.seek(-len(_SIGNATURE), os.SEEK_END)
                is_ours = file.read() == _SIGNATURE
        require(
            is_ours,
            f"cannot write to {str(folder)!r}: it holds {path.name!r}, which `graphrun run` did "
            "not write. Choose another folder, or delete that file.",
        )
    return paths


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
        else:
            write_npy(file, *tensors.values())
