import copy
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import graphrun
from graphrun.cli import main
from graphrun.ops import plugins, registry
from tests.export.support import assert_all_close, in_onnxruntime, loaded

PLUGIN = """
import graphrun

@graphrun.op("mylab.Scaled")
def scaled(x, *, by: float = 2.0):
    "Multiplies by a number."
    return x * by

@scaled.lowering
def lower(b, x, *, by):
    return x * by
"""
TEXT = "g (float[n] x) => (y) { y = mylab.Scaled<by=3>(x) }"
FEEDS, EXPECTED = {"x": np.float32([1, 2])}, [np.float32([3, 6])]


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_OPS", copy.copy(registry.registered_ops()))
    monkeypatch.setattr(sys, "path", list(sys.path))
    plugins.load_installed.cache_clear()


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "mylab_ops.py").write_text(PLUGIN)
    return tmp_path / "mylab_ops.py"


def test_an_op_from_a_file_runs_and_exports(plugin, engine):
    graphrun.load_plugin(plugin)
    model = loaded(TEXT, engine=engine)
    assert_all_close(model.run(FEEDS).values(), EXPECTED)
    assert_all_close(in_onnxruntime(model.to_onnx(), FEEDS), EXPECTED)


def test_an_installed_package_is_imported_only_when_an_op_is_unknown(plugin, monkeypatch):
    info = plugin.parent / "mylab-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: mylab\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[graphrun.ops]\nmylab = mylab_ops\n")
    monkeypatch.syspath_prepend(plugin.parent)
    loaded("g (float[n] x) => (y) { y = Neg(x) }")
    assert "mylab_ops" not in sys.modules
    assert_all_close(loaded(TEXT).run(FEEDS).values(), EXPECTED)
    del sys.modules["mylab_ops"]


@pytest.mark.parametrize("name", ["Relu", "libnd4j.mergemax"])
def test_a_built_in_op_cannot_be_replaced(name):
    with pytest.raises(graphrun.GraphrunError, match="cannot be replaced"):
        graphrun.op(name, since=25)


def test_a_broken_plugin_gives_its_line(plugin):
    plugin.write_text("x = 1\nx.missing\n")
    with pytest.raises(graphrun.GraphrunError, match=r"mylab_ops.py' failed at line 2: Attr"):
        graphrun.load_plugin(plugin)


@pytest.mark.parametrize(
    ("lowering", "message"),
    [
        (None, "has no lowering"),
        (lambda b, x, by: b.Sine(x), r"'Sin'\? Its inputs"),
        (lambda b, x, by: np.sin(x), r"write b.Sin\(x\)"),
        (lambda b, x: x, "does not support its attribute 'by'"),
        (lambda b, x, *, by: 3, "returns int"),
        (lambda b, x, *, by: b.emit("mylab.Scaled", x), "built from itself"),
    ],
)
def test_a_missing_or_faulty_lowering_names_the_node(lowering, message):
    graphrun.op("mylab.Scaled")(lambda x, *, by=2.0: x * by).lowering(lowering)
    with pytest.raises(graphrun.GraphrunError, match=rf"node 'y' .*{message}"):
        loaded(TEXT).to_onnx()


def test_the_ops_command_lists_and_explains(plugin):
    listed = CliRunner().invoke(main, ["ops", "--plugin", str(plugin)]).stdout
    assert ["mylab.Scaled", "1", "yes", "no"] in map(str.split, listed.splitlines())
    explained = CliRunner().invoke(main, ["ops", "scaled"]).stdout
    assert "Multiplies by a number." in explained
    assert "by: float, default 2" in explained
    unknown = CliRunner().invoke(main, ["ops", "Sofmax"])
    assert (unknown.exit_code, "Did you mean 'Softmax'" in unknown.stderr) == (2, True)
