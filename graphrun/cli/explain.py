"""`--explain`: why rewrite rules did not apply where their patterns matched."""

import click

from graphrun.cli.terminal import note


def _explain(context: click.Context, _option: object, is_wanted: bool) -> None:
    if is_wanted:
        from graphrun.rewrite import declined_rules

        reasons = context.with_resource(declined_rules())
        context.call_on_close(lambda: list(map(note, reasons or ["No rewrite was declined."])))


explain_option = click.option(
    "--explain",
    is_flag=True,
    expose_value=False,
    callback=_explain,
    help="List the nodes that a rewrite nearly applied to, each with the reason why it did not.",
)
