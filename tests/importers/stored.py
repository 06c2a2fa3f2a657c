"""Cases for an importer, and the archive that stores them. This needs only NumPy and Python 3.7,
so that a script can use it beside an old framework. See docs/contributing/importers.md.
"""

from __future__ import annotations

import io
import json
import tarfile
from dataclasses import dataclass, field

import numpy as np


@dataclass(eq=False, repr=False)
class Case:
    """A model, and what its own framework computes with it."""

    name: str
    # The file's bytes or, for a folder, the bytes of each file by its path in that folder.
    model: bytes | dict[str, bytes]
    # Pairs of inputs and expected outputs, each a dict of arrays by name.
    samples: list[tuple[dict, dict]]
    # Keywords for `graphrun.load`, as JSON can hold them.
    load: dict = field(default_factory=dict)
    # Of a folder, the file to load. By default it is the folder itself.
    entry: str = ""
    # Whether the samples are calls in a row, with each output `v.next` fed back as `v`.
    stateful: bool = False
    rtol: float = 1e-5
    atol: float = 1e-5
    # How far apart two integers may be. Only quantized results have a reason to differ.
    steps: int = 0

    def __repr__(self):
        return self.name


def write_cases(path, cases):
    """Write a .tar.xz archive with a numbered folder for each case."""
    folders = list(map(_files, cases))
    with tarfile.open(path, "w:xz") as archive:
        for number, files in enumerate(folders):
            for name, data in files.items():
                member = tarfile.TarInfo(f"{number}/{name}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))


def read_cases(path):
    folders = {}
    with tarfile.open(path) as archive:
        for member in archive:
            number, _, name = member.name.partition("/")
            folders.setdefault(number, {})[name] = archive.extractfile(member).read()
    return [_case(files) for files in folders.values()]


def _files(case):
    settings = {**vars(case), "model": None}
    settings["samples"] = [[list(side) for side in sample] for sample in case.samples]
    arrays = io.BytesIO()
    for sample in case.samples:
        for value in (*sample[0].values(), *sample[1].values()):
            np.save(arrays, _without_objects(np.asarray(value)), allow_pickle=False)
    files = {"case.json": json.dumps(settings).encode(), "arrays.npy": arrays.getvalue()}
    if isinstance(case.model, bytes):
        return {**files, "model": case.model}
    return {**files, **{f"model/{name}": data for name, data in case.model.items()}}


def _without_objects(array):
    if array.dtype.kind not in "OS":
        return array
    texts = [x.decode() if isinstance(x, bytes) else x for x in array.flat]
    return np.array(texts, str).reshape(array.shape)


def _case(files):
    settings, arrays = json.loads(files.pop("case.json")), io.BytesIO(files.pop("arrays.npy"))

    def next_array():
        array = np.load(arrays)
        return array.astype(object) if array.dtype.kind == "U" else array

    settings["samples"] = [
        tuple({name: next_array() for name in names} for names in sample)
        for sample in settings["samples"]
    ]
    folder = {name.partition("/")[2]: data for name, data in files.items()}
    settings["model"] = files.get("model", folder)
    return Case(**settings)
