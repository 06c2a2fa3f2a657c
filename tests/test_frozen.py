"""The package works as bytecode alone, and from a zip, as freezing tools ship it."""

import os
import py_compile
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import graphrun
from graphrun.ops import registered_ops
from graphrun.ops.plugins import is_built_in

PACKAGE = Path(graphrun.__file__).parent
SCRIPT = """
import sys
import numpy as np
import graphrun
from graphrun.ops import registered_ops

assert graphrun.__file__.startswith(sys.argv[1])
model = graphrun.load({
    "inputs": {"x": {"dtype": "float32", "shape": [2]}},
    "nodes": [
        {"op": "Relu", "inputs": ["x"], "outputs": ["h"]},
        {"op": "com.microsoft.Gelu", "inputs": ["h"], "outputs": ["y"]},
    ],
    "outputs": ["y"],
})
feeds = {"x": np.float32([-1, 9])}
assert model.run(feeds)["y"].tolist() == [0, 9]
assert graphrun.grad(model).run(feeds)["x_grad"].tolist() == [0, 1]
assert not any(node.domain for node in model.to_onnx().graph.node)
assert not graphrun.validate(model, feeds).findings
print(len(registered_ops()))
"""


@pytest.fixture(scope="module")
def bytecode(tmp_path_factory):
    root = tmp_path_factory.mktemp("frozen") / "site"
    shutil.copytree(PACKAGE, root / "graphrun", ignore=shutil.ignore_patterns("__pycache__"))
    for source in root.rglob("*.py"):
        py_compile.compile(source, source.with_suffix(".pyc"), doraise=True)
        source.unlink()
    return root


@pytest.mark.parametrize("is_zipped", [False, True])
def test_it_needs_no_source_files(bytecode, is_zipped, tmp_path):
    site = shutil.make_archive(tmp_path / "site", "zip", bytecode) if is_zipped else str(bytecode)
    done = subprocess.run(
        [sys.executable, "-W", "error::RuntimeWarning", "-c", SCRIPT, site],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": site, "GRAPHRUN_CACHE": str(tmp_path / "cache")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    own = [each for each in registered_ops().values() if any(map(is_built_in, each.values()))]
    assert int(done.stdout) == len(own)
