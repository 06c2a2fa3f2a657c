"""`graphrun view`: open a model in Netron."""

import logging
import re
import sys
import tempfile
import threading
from pathlib import Path

import click

from graphrun.cli.options import Loader, cut_option, examples, limit_options, output_option
from graphrun.cli.terminal import note, say
from graphrun.errors import GraphrunError, located

_LOOPBACK = "127.0.0.1"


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
    try:
        import netron
    except ImportError:
        raise GraphrunError("view needs Netron. Run `pip install netron`.") from None

    logging.getLogger("netron").setLevel(logging.WARNING)
    # Netron serves every file of the model's folder, and puts the name in its page unescaped.
    with tempfile.TemporaryDirectory(prefix="graphrun-") as folder:
        copy = Path(
            folder, re.sub(r"[^\w.-]", "_", Path(path).stem[:100], flags=re.ASCII) + ".onnx"
        )
        _write_typed(path, copy, loader)
        try:
            host, port = netron.start(str(copy), (_LOOPBACK, port), browse=not no_browser)
        except OSError as error:
            raise GraphrunError(
                f"cannot serve on port {port}: {error.strerror}. Choose another --port."
            ) from None
        try:
            say(f"http://{host}:{port}")
            note("Press Ctrl-C to stop.")
            sys.stdout.flush()
            threading.Event().wait()
        except KeyboardInterrupt:
            netron.stop((host, port))


def _write_typed(path: str, copy: Path, loader: Loader) -> None:
    """Save a model as ONNX with inferred types, keeping its custom and unknown ops."""
    from dataclasses import replace

    from graphrun.cli.overview import typed_graph
    from graphrun.formats import write_program

    program = loader.read(path)
    with located(path), loader.limits.enforced():
        write_program(replace(program, graph=typed_graph(program, {}), functions=()), copy)
