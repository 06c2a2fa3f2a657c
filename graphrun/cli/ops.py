"""`graphrun ops`: list the ops, or explain one."""

import click

from graphrun.cli.options import examples, plugin_option
from graphrun.cli.terminal import say, table


@click.command(epilog=examples("graphrun ops", "graphrun ops libnd4j.matrix_band_part"))
@click.argument("name", required=False)
@plugin_option
def command(name: str | None, plugins: tuple[str, ...]) -> None:
    """List every op, or explain the op NAME.

    The list gives the opsets at which each op changed, whether it has a lowering to standard ONNX
    ops, and whether it has a kernel of its own. An op with none is split into others, or runs in
    NumPy.
    """
    from graphrun.cli import catalog

    if name is None:
        table(catalog.COLUMNS, [entry.row for entry in catalog.entries()])
    else:
        say("\n".join(catalog.explanation(catalog.entry_named(name))))
