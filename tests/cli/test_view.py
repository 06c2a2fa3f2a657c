import signal
import socket
import subprocess
import sys
from http.client import HTTPConnection

import onnx
import pytest
from click.testing import CliRunner

from graphrun.cli import main
from tests.cli.test_inspect import GRAPH
from tests.formats.support import saved


def test_it_serves_a_typed_copy_on_loopback_and_no_other_file(tmp_path):
    pytest.importorskip("netron")
    path = saved(tmp_path / "my <model>.json", GRAPH)
    (tmp_path / "notes.txt").write_text("private")
    with subprocess.Popen(
        [sys.executable, "-m", "graphrun", "view", path, "--no-browser"],
        stdout=subprocess.PIPE,
        text=True,
        # A job in the background inherits a SIGINT that is ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            address = process.stdout.readline().strip().removeprefix("http://")
            assert address.startswith("127.0.0.1:")

            def get(url):
                connection = HTTPConnection(address, timeout=30)
                connection.request("GET", url)
                return connection.getresponse()

            assert b'content="/data/my__model_.onnx"' in get("/").read()
            graph = onnx.load_from_string(get("/data/my__model_.onnx").read()).graph
            assert get("/data/notes.txt").status == 404
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
    assert graph.node[-1].op_type == "Mystery"
    assert "maps" in [value.name for value in graph.value_info]


def test_a_port_in_use_is_named(tmp_path):
    pytest.importorskip("netron")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        arguments = [saved(tmp_path / "g.json", GRAPH), "--port", taken.getsockname()[1]]
        result = CliRunner().invoke(main, ["view", *map(str, arguments), "--no-browser"])
    assert result.exit_code == 2 and "Choose another --port" in result.stderr


def test_without_netron_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "netron", None)
    result = CliRunner().invoke(main, ["view", "model.onnx"])
    assert result.exit_code == 2 and "pip install netron" in result.stderr
