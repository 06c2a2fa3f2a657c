import os
import re
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

import graphrun
from graphrun.cli import main, terminal
from graphrun.export.opsets import OLDEST_TARGET
from graphrun.quantizer.bounds import DEFAULT_AGREEMENTS, DEFAULT_ERRORS
from graphrun.validation.references.deploy import _PATIENCE_PER_NODE
from graphrun.validation.references.process import PATIENCE
from graphrun.validation.samples import _SAMPLES_FOR_FREE_SIZES
from tests.formats.support import node, saved

COMMAND = [sys.executable, "-m", "graphrun"]


@pytest.mark.parametrize("name", main.list_commands(None))
def test_each_command_has_an_example(name):
    text = CliRunner().invoke(main, [name, "--help"]).stdout
    assert f"  graphrun {name}" in text.partition("Example")[2]


def option_help(command, flag):
    return next(x.help for x in main.get_command(None, command).params if flag in x.opts)


def test_help_gives_the_defaults_that_it_is_too_light_to_import():
    for flag, shares in (("--max-error", DEFAULT_ERRORS), ("--min-agreement", DEFAULT_AGREEMENTS)):
        listed = ", ".join(f"{share:.0%} for {to}" for to, share in shares.items())
        assert listed in option_help("quantize", flag)
    assert f"{PATIENCE}, plus {_PATIENCE_PER_NODE} for" in option_help("validate", "--patience")
    assert f"Default: {_SAMPLES_FOR_FREE_SIZES} if" in option_help("validate", "--samples")


@pytest.mark.parametrize("own", [6, 7, 28, 29])
def test_help_gives_the_default_opset(own):
    model = graphrun.load({"opset": own, "inputs": {"x": {"dtype": "float32", "shape": [1]}},
                           "nodes": [node("Neg", "x", "y")], "outputs": ["y"]})  # fmt: skip
    words = r"down to (\d+).*below (\d+) becomes (\d+).*above (\d+) becomes (\d+)"
    oldest, low, up, high, down = map(int, re.findall(words, option_help("convert", "--opset"))[0])
    assert model.to_onnx().opset_import[0].version == (
        up if own < low else down if own > high else own
    )
    assert oldest == OLDEST_TARGET


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "inspect" in result.stdout and "click" in imported
    assert imported.isdisjoint({"numpy", "onnx", "rich", "llvmlite", "msgspec"})


def test_a_mistyped_command_gets_a_suggestion():
    result = CliRunner().invoke(main, ["rnu"])
    assert result.exit_code == 2 and "Did you mean 'run'" in result.stderr


def test_a_closed_pipe_ends_quietly(tmp_path):
    path = saved(tmp_path / "g.json", {"inputs": ["x"], "nodes": [], "outputs": ["x"]})
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*COMMAND, "inspect", path], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_ctrl_c_ends_quietly(tmp_path):
    body = {"inputs": ["i", "go"], "nodes": [node("Identity", "go", "on")], "outputs": ["on", "i"]}
    loop = {"op": "Loop", "inputs": ["count", ""], "outputs": ["y"], "attributes": {"body": body}}
    graph = {
        "inputs": {"x": {"dtype": "float32", "shape": []}},
        "constants": {"count": {"dtype": "int64", "data": 2**62}},
        "nodes": [loop],
        "outputs": ["y"],
    }
    command = [*COMMAND, "run", saved(tmp_path / "g.json", graph), "--random", "--timeout", "30"]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        # A job in the background inherits a SIGINT that is ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert "Generated" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == ("interrupted\n", 130)


@pytest.mark.parametrize(("no_color", "styled"), [("", True), ("1", False)])
def test_a_terminal_gets_style_unless_no_color_is_set(monkeypatch, capsys, no_color, styled):
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    terminal.heading("title")
    assert ("\x1b" in capsys.readouterr().out) == styled
