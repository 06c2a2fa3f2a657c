"""The `graphrun` command. Each subcommand is the `command` of the module of its name."""

import os
import sys
from importlib import import_module
from typing import Any

import click

from graphrun.cli.terminal import note
from graphrun.errors import GraphrunError, suggestion
from graphrun.version import __version__

_COMMANDS = (
    "run",
    "convert",
    "compile",
    "quantize",
    "validate",
    "inspect",
    "view",
    "grad",
    "bench",
    "batch",
    "ops",
)
# The last two are what a shell reports for a program that SIGINT or SIGPIPE has ended.
_BAD_INPUT, _INTERRUPTED, _PIPE_CLOSED = 2, 130, 141


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _COMMANDS:
            return import_module(f"{__name__}.{cmd_name}").command
        if not ctx.resilient_parsing:
            ctx.fail(f"No such command {cmd_name!r}.{suggestion(cmd_name, _COMMANDS)}")
        return None

    def invoke(self, ctx: click.Context) -> Any:
        from graphrun.formats.storage.protection import protecting_reads

        try:
            try:
                with protecting_reads():
                    return super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except GraphrunError as error:
            note(f"error: {error}")
        except MemoryError:
            note("error: the machine ran out of memory.")
        except KeyboardInterrupt:
            note("interrupted")
            ctx.exit(_INTERRUPTED)
        except BrokenPipeError:
            _discard_output()
            ctx.exit(_PIPE_CLOSED)
        except OSError as error:  # Such as a full disk behind standard output.
            _discard_output()
            note(f"error: {error}")
        ctx.exit(_BAD_INPUT)


def _discard_output() -> None:
    """Redirect standard output to the null device.

    Python flushes standard output as it exits, which would fail once more.
    """
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115, PTH123


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="`graphrun COMMAND --help` gives each command's options, and examples.",
)
@click.version_option(__version__, prog_name="graphrun", message="%(prog)s %(version)s")
def main() -> None:
    """Run, convert and validate saved models: ONNX, PyTorch, TensorFlow, Keras and others."""
