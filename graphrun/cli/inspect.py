"""`graphrun inspect`"""

import click

from graphrun.cli.inputs import dim_option
from graphrun.cli.options import Loader, examples, limit_options
from graphrun.cli.terminal import say, say_json
from graphrun.errors import located


@click.command(
    epilog=examples(
        "graphrun inspect model.onnx --dim batch=1 --dim sequence=128",
        "graphrun inspect model.onnx --dot | dot -Tsvg > model.svg",
    )
)
@click.argument("path", metavar="MODEL")
@click.option("--json", "as_json", is_flag=True, help="Print the same facts as JSON.")
@click.option("--dot", "as_dot", is_flag=True, help="Print a drawing of the graph, for Graphviz.")
@click.option("--brief", is_flag=True, help="Leave out the table of nodes.")
@dim_option
@limit_options
def command(
    path: str,
    as_json: bool,
    as_dot: bool,
    brief: bool,
    sizes: tuple[tuple[str, int], ...],
    loader: Loader,
) -> None:
    """Show a model's inputs, outputs, ops, weights, types and FLOPs.

    It works on a model with ops that graphrun cannot run, and names them.
    """
    from graphrun.cli.dot import dot_text
    from graphrun.cli.overview import overview, show_overview, typed_graph

    if as_json and as_dot:
        raise click.UsageError("Choose one of --json and --dot.")
    program = loader.read(path, weights=False)
    with located(path), loader.limits.enforced():
        if as_dot:
            say(dot_text(typed_graph(program, dict(sizes))))
            return
        facts = overview(program, dict(sizes))
    if brief:
        del facts["nodes"]
    if as_json:
        say_json(facts)
    else:
        show_overview(facts)
