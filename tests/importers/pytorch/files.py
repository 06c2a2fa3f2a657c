"""The stored cases, and copies of their files with a member changed."""

import io
import json
import zipfile
from pathlib import Path

from tests.importers.stored import read_cases

CASES = read_cases(Path(__file__).with_name("cases.tar.xz"))
BY_NAME = {case.name: case for case in CASES}
GRAPH, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"


def members(data):
    """By their paths below the top folder."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def zipped(files, top="model/", compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(top + name, data)
    return stream.getvalue()


def edited(name, change, member=GRAPH):
    """The file of a case, after `change` has been called on one of its JSON documents."""
    files = members(BY_NAME[name].model)
    change(document := json.loads(files[member]))
    return zipped(files | {member: json.dumps(document)})


def node_of(document, op, at=0):
    nodes = document["graph_module"]["graph"]["nodes"]
    return [node for node in nodes if node["target"].startswith(f"torch.ops.aten.{op}.")][at]
