"""Files of outputs, in the format that their suffix names. Each can serve as an input again."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from graphrun.errors import GraphrunError
from graphrun.formats.onnx.values import value_proto
from graphrun.formats.storage.atomic import AnyPath, make_folder, replacing, write_bytes, write_text
from graphrun.formats.tables.frames import require_pyarrow
from graphrun.formats.tables.writing import write_csv, write_parquet
from graphrun.formats.tensors.json_values import value_to_json
from graphrun.formats.tensors.numpy_files import write_npy, write_npz
from graphrun.formats.tensors.safetensors_file import write_safetensors
from graphrun.ir import Type, Value, describe

OUTPUT_SUFFIXES = (".npz", ".safetensors", ".json", ".npy", ".pb", ".csv", ".parquet")


def output_kind(path: AnyPath, count: int) -> str:
    """The suffix of a file that can take `count` values, or "" for a folder."""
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
    elif kind in (".csv", ".parquet"):
        with replacing(path) as file:
            (write_csv if kind == ".csv" else write_parquet)(file, values)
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
        else:
            write_npy(file, *tensors.values())
