import os
import shutil
import signal
import socket
import subprocess
import sys
from http.client import HTTPConnection
from urllib.parse import urlsplit

import onnx
import pytest
from click.testing import CliRunner
from playwright.sync_api import expect, sync_playwright

from graphrun.cli import main
from tests.cli.test_inspect import GRAPH
from tests.formats.support import saved

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@pytest.fixture
def viewer(tmp_path):
    """The running command, and the address that it printed."""
    path = saved(tmp_path / "my <model>.json", GRAPH)
    (tmp_path / "notes.txt").write_text("private")
    with subprocess.Popen(
        [sys.executable, "-m", "graphrun", "view", path, "--no-browser"],
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, "TMPDIR": str(tmp_path)},
        # A job in the background inherits a SIGINT that is ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process, urlsplit(process.stdout.readline().strip())
        finally:
            process.kill()


def test_it_serves_a_typed_copy_on_loopback_to_those_who_have_the_address(viewer):
    _, address = viewer
    assert (address.hostname, address.query) == ("127.0.0.1", "url=my__model_.onnx")

    def get(path):
        connection = HTTPConnection(address.netloc, timeout=30)
        connection.request("GET", path)
        return connection.getresponse()

    graph = onnx.load_from_string(get(f"{address.path}my__model_.onnx").read()).graph
    assert graph.node[-1].op_type == "Mystery"
    assert "maps" in [value.name for value in graph.value_info]
    assert get(f"{address.path}notes.txt").status == 404
    for path in ("/", "/my__model_.onnx"):
        response = get(path)
        assert response.status == 404 and address.path not in str(response.headers)


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 0), (signal.SIGTERM, -signal.SIGTERM)]
)
def test_it_deletes_its_copy_when_it_is_stopped(viewer, tmp_path, number, status):
    process, _ = viewer
    assert list(tmp_path.glob("*/*.onnx"))
    process.send_signal(number)
    assert process.wait(30) == status
    assert not list(tmp_path.glob("*/*.onnx"))


@pytest.mark.skipif(not CHROMIUM, reason="chromium is not installed")
def test_netron_draws_the_model_and_reports_to_nobody(viewer):
    _, address = viewer
    outside = []

    def refuse(route):
        outside.append(route.request.url)
        route.abort()

    with sync_playwright() as playwright:
        offline = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=offline).new_page()
        page.clock.set_fixed_time("2020-01-01")  # Netron stops working half a year after release.
        # Netron's reports are sent to a stand-in: this same server, under another origin.
        page.add_init_script(f"""
            const send = navigator.sendBeacon.bind(navigator);
            navigator.sendBeacon = () => send("//localhost:{address.port}");
        """)
        page.route(lambda url: urlsplit(url).netloc != address.netloc, refuse)
        page.goto(address.geturl())
        expect(page.locator(".graph-node", has_text="Mystery")).to_be_visible(timeout=30_000)
    assert not outside


def test_a_port_in_use_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        arguments = [saved(tmp_path / "g.json", GRAPH), "--port", taken.getsockname()[1]]
        result = CliRunner().invoke(main, ["view", *map(str, arguments), "--no-browser"])
    assert result.exit_code == 2 and "Choose another --port" in result.stderr


def test_without_netron_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "netron", None)
    result = CliRunner().invoke(main, ["view", "model.onnx"])
    assert result.exit_code == 2 and "pip install netron" in result.stderr
