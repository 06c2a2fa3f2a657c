"""`graphrun inspect`"""

import click

from graphrun.cli.inputs import dim_option
from graphrun.cli.options import Loader, cut_option, examples, limit_options, output_option
from graphrun.cli.terminal import say, say_json
from graphrun.errors import located


@click.command(
    epilog=examples(
        "graphrun inspect model.onnx --dim batch=1 --dim sequence=128",
        "graphrun inspect model.onnx --filter Resize",
        "graphrun inspect model.onnx --node /decoder/Resize_2",
        "graphrun inspect model.onnx --dot | dot -Tsvg > model.svg",
    )
)
@click.argument("path", metavar="MODEL")
@click.option(
    "--node",
    metavar="NAME",
    help="Show this node in full, with its neighbours. A value's name works too.",
)
@click.option(
    "--filter",
    "patterns",
    metavar="TEXT",
    multiple=True,
    help="List only the nodes of this op or, if there are none, those with this in their name. "
    "Case is ignored, and * stands for any text. Can be repeated.",
)
@click.option("--all", "in_full", is_flag=True, help="List every node, however many there are.")
@click.option(
    "--json", "as_json", is_flag=True, help="Print the same facts as JSON, with every node."
)
@click.option("--dot", "as_dot", is_flag=True, help="Print a drawing of the graph, for Graphviz.")
@click.option("--brief", is_flag=True, help="Leave out the table of nodes.")
@dim_option
@cut_option
@output_option
@limit_options
def command(
    path: str,
    node: str | None,
    patterns: tuple[str, ...],
    in_full: bool,
    as_json: bool,
    as_dot: bool,
    brief: bool,
    sizes: tuple[tuple[str, int], ...],
    loader: Loader,
) -> None:
    """Show a model's inputs, outputs, nodes, weights, types and FLOPs.

    It works on a model with ops that graphrun cannot run, and names them.
    """
    from graphrun.cli.dot import dot_text
    from graphrun.cli.overview import matching, overview, typed_graph, with_neighbours
    from graphrun.cli.overview_text import show_node, show_nodes, show_overview

    views = {"--node": node, "--filter": patterns, "--all": in_full, "--brief": brief}
    for rivals in (views | {"--dot": as_dot}, {"--json": as_json, "--dot": as_dot}):
        if len(chosen := [flag for flag, value in rivals.items() if value]) > 1:
            raise click.UsageError(f"Choose one of {' and '.join(chosen)}.")
    program = loader.read(path, weights=False)
    with located(path), loader.limits.enforced():
        if as_dot:
            say(dot_text(typed_graph(program, dict(sizes))))
            return
        facts = overview(program, dict(sizes))
        if node is not None:
            facts["nodes"] = with_neighbours(facts["nodes"], node)
        elif patterns:
            facts["nodes"] = matching(facts["nodes"], patterns)
        elif brief:
            del facts["nodes"]
    if as_json:
        say_json(facts)
    elif node is not None:
        for each in facts["nodes"]:
            show_node(each, facts)
    elif patterns:
        show_nodes(facts["nodes"])
    else:
        show_overview(facts, in_full)
