"""graphrun grad: write a model that computes gradients."""

import warnings

import click

from graphrun.cli.guard import protecting_model
from graphrun.cli.options import Loader, cut_option, examples, limit_options
from graphrun.cli.terminal import note, table


class _GradCommand(click.Command):
    """Takes `--wrt a b` as `--wrt a --wrt b`. Click's options have a fixed number of values."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        spelt_out: list[str] = []
        for word in args:
            if spelt_out[-2:-1] == ["--wrt"] and not word.startswith("-"):
                spelt_out.append("--wrt")
            spelt_out.append(word)
        # The words after the names may be MODEL and TARGET.
        found, _, _ = self.make_parser(ctx).parse_args(list(spelt_out))
        has_paths = isinstance(found.get("target"), str)
        return super().parse_args(ctx, spelt_out if has_paths else args)


@click.command(
    cls=_GradCommand,
    epilog=examples(
        "graphrun grad model.onnx gradients.onnx --of loss --wrt weight bias",
        "graphrun grad model.onnx saliency.onnx --of logits --wrt image --upstream",
    ),
)
@click.argument("path", metavar="MODEL")
@click.argument("target")
@click.option("--of", metavar="NAME", help="The value to differentiate. Default: the only output.")
@click.option(
    "--wrt",
    metavar="NAME...",
    multiple=True,
    help="Take the gradient with respect to these inputs, weights or inner values. "
    "Default: the float inputs.",
)
@click.option(
    "--upstream",
    is_flag=True,
    help="Weight the elements of --of by a new input, OF_upstream, in place of summing them.",
)
@cut_option
@limit_options
def command(
    path: str, target: str, of: str | None, wrt: tuple[str, ...], upstream: bool, loader: Loader
) -> None:
    """Write a model that computes gradients.

    TARGET (.onnx or .json) has standard ops only. Its outputs are the value of --of, and then
    NAME_grad for each name after --wrt.
    """
    from graphrun.formats import model_suffix
    from graphrun.model.differentiate import grad

    model_suffix(target)
    with protecting_model(target), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        gradients = grad(loader.load(path), of, wrt or None, upstream=upstream)
    for warning in caught:
        note(f"warning: {warning.message}")
    gradients.save(target)
    table(["output", "type"], [(name, kind or "?") for name, kind in gradients.outputs.items()])
