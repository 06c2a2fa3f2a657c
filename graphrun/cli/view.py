"""`graphrun view`: open a model in Netron."""

import re
import secrets
import sys
import tempfile
import webbrowser
from contextlib import suppress
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path
from threading import Thread

import click

from graphrun.cli.options import Loader, cut_option, examples, limit_options, output_option
from graphrun.cli.terminal import note, say
from graphrun.errors import GraphrunError, located

_LOOPBACK = "127.0.0.1"
# Netron's page reports each model's producer and errors to Google Analytics. This stops that.
_ONLY_THIS_SERVER = "default-src 'self' 'unsafe-inline' data: blob:"


@click.command(
    epilog=examples(
        "graphrun view model.json", "graphrun view model.tflite --port 8080 --no-browser"
    )
)
@click.argument("path", metavar="MODEL")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=0,
    metavar="N",
    help="The port to serve on. Default: any free one.",
)
@click.option("--no-browser", is_flag=True, help="Print the address, but open no browser.")
@cut_option
@output_option
@limit_options
def command(path: str, port: int, no_browser: bool, loader: Loader) -> None:
    """Open a model in Netron, with its inferred types.

    It is served to this machine only, until Ctrl-C. Needs `pip install netron`.
    """
    from graphrun.formats.storage.termination import unwinding_on_termination

    netron = find_spec("netron")
    if not (netron and netron.origin):
        raise GraphrunError("view needs Netron. Run `pip install netron`.")
    name = re.sub(r"[^\w.-]", "_", Path(path).stem[:100], flags=re.ASCII) + ".onnx"
    # Other users of this machine can reach the port too, but cannot guess this.
    prefix = f"/{secrets.token_urlsafe(16)}/"
    with unwinding_on_termination(), tempfile.TemporaryDirectory(prefix="graphrun-") as folder:
        _write_typed(path, Path(folder, name), loader)
        with _server(port, prefix, Path(netron.origin).parent, Path(folder)) as server:
            address = f"http://{_LOOPBACK}:{server.server_port}{prefix}?url={name}"
            with suppress(KeyboardInterrupt):
                say(address)
                note("Press Ctrl-C to stop.")
                sys.stdout.flush()
                if not no_browser:  # A browser in the terminal returns only when it is closed.
                    Thread(target=webbrowser.open, args=[address], daemon=True).start()
                server.serve_forever()


def _server(port: int, prefix: str, pages: Path, models: Path) -> ThreadingHTTPServer:
    """A server for the files of two folders, under `prefix`. Netron's own can add no headers."""
    files = {prefix + file.name: file for file in (*pages.iterdir(), *models.iterdir())}
    files[prefix] = pages / "index.html"

    class Handler(SimpleHTTPRequestHandler):
        extensions_map = {".js": "text/javascript"}  # noqa: RUF012 - Windows may call it plain text.

        def translate_path(self, path: str) -> str:
            return str(files.get(path.partition("?")[0], ""))

        def end_headers(self) -> None:
            self.send_header("Content-Security-Policy", _ONLY_THIS_SERVER)
            if self.path.startswith(prefix):  # No report can be sent, so Netron need not ask.
                self.send_header("Set-Cookie", f"consent=1; Path={prefix}")
            super().end_headers()

        def log_message(self, format: str, *args: object) -> None:
            """Print nothing for each request."""

    try:
        return ThreadingHTTPServer((_LOOPBACK, port), Handler)
    except OSError as error:
        raise GraphrunError(
            f"cannot serve on port {port}: {error.strerror}. Choose another --port."
        ) from None


def _write_typed(path: str, copy: Path, loader: Loader) -> None:
    """Save a model as ONNX with inferred types, keeping its custom and unknown ops."""
    from dataclasses import replace

    from graphrun.cli.overview import typed_graph
    from graphrun.formats import write_program

    program = loader.read(path)
    with located(path), loader.limits.enforced():
        write_program(replace(program, graph=typed_graph(program, {}), functions=()), copy)
