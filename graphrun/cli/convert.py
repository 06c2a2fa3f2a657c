"""`graphrun convert`: save a model in another format or at another opset, with edits."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from graphrun.cli.explain import explain_option
from graphrun.cli.guard import protecting_model
from graphrun.cli.options import Loader, cut_option, examples, limit_options, output_option
from graphrun.errors import GraphrunError, located, tolerating_failure

if TYPE_CHECKING:
    from graphrun.ir import Program


def _pairs(pattern: str, example: str) -> Callable[..., dict[str, str]]:
    """The callback of an option that takes KEY=VALUE, where VALUE fits `pattern`."""

    def parse(_context: click.Context, _option: object, texts: tuple[str, ...]) -> dict[str, str]:
        pairs: dict[str, str] = {}
        for text in texts:
            if not (match := re.fullmatch(f"(.+?) *= *({pattern})", text.strip())):
                raise click.BadParameter(f"{text!r} is not like {example}.")
            if pairs.setdefault(match[1], match[2]) != match[2]:
                raise click.BadParameter(f"{match[1]!r} is given twice. Leave one out.")
        return pairs

    return parse


@click.command(
    epilog=examples(
        "graphrun convert models/windowed_attention.json attention.onnx",
        "graphrun convert model.onnx small.onnx --opset 17 --dim batch=1 --optimize",
        "graphrun convert model.onnx head.onnx --input pooled --rename pooled=features",
    )
)
@click.argument("source")
@click.argument("target")
@click.option(
    "--opset",
    type=click.IntRange(min=1),
    metavar="N",
    help="Convert to this version of ONNX's ops, down to 11. Default: the source's own. But an "
    "ONNX target that is below 7 becomes 13, and one above 28 becomes 28 if it can.",
)
@click.option(
    "--optimize",
    is_flag=True,
    help="Fold constants, merge nodes, and drop those that change nothing.",
)
@click.option(
    "--keep-onnxruntime-ops",
    "keeps_ops",
    is_flag=True,
    help="Keep onnxruntime's own com.microsoft ops. By default they become standard ops.",
)
@cut_option
@output_option
@click.option(
    "--dim",
    "dims",
    metavar="NAME=N",
    multiple=True,
    callback=_pairs(r"\d{1,18}|[^\W\d]\w*", "batch=4, or image:0=batch"),
    help="Fix a dimension of the inputs, as in batch=4. Or free an axis by giving it a name, as "
    "in image:0=batch. Can be repeated.",
)
@click.option(
    "--rename",
    "renames",
    metavar="OLD=NEW",
    multiple=True,
    callback=_pairs("[^=]+", "input.1=image"),
    help="Rename an input, an output or any other value. The other options use the old names. "
    "Can be repeated.",
)
@click.option(
    "--columns",
    metavar="INPUT=A,B,C",
    multiple=True,
    callback=_pairs(".+", "input=age,income,city"),
    help="Name an input's columns, so that tables are matched to it by name. Can be repeated.",
)
@explain_option
@limit_options
def command(
    source: str,
    target: str,
    opset: int | None,
    optimize: bool,
    keeps_ops: bool,
    loader: Loader,
    **edits: Any,
) -> None:
    """Convert a model to ONNX or JSON, and edit it.

    It can change the opset, and cut, resize, rename or optimize the model.

    The suffix of TARGET picks the format: .onnx, .onnxtxt or .json. ONNX gets standard ops in
    place of custom ones, and JSON keeps them unless it is optimized. If anything fails, TARGET is
    left as it was.
    """
    from graphrun.cli.changes import Summary, show_changes
    from graphrun.formats import model_suffix
    from graphrun.formats.storage.protection import is_same_file, unprotect
    from graphrun.model import Model, loaded, save_model

    model_suffix(target)  # Loading may take long.
    is_in_place = is_same_file(source, target)
    with protecting_model(None if is_in_place else target) as files:
        program = original = loader.read(source)
    if is_in_place:
        _refuse_loss(Path(source), program, loader, edits["dims"])
    if loader.shapes or loader.dtypes or loader.outputs or loader.cuts:
        with tolerating_failure():  # It may need them to be imported at all.
            whole = replace(loader, shapes=(), dtypes=(), outputs=(), cuts=())
            original = whole.read(source, weights=False)
    before = Summary.of(original, files)
    with located(source), loader.limits.enforced():
        program = _edited(program, **edits)
    model = Model(program, engine="numpy", limits=loader.limits, origin=source)
    loaded(model).portable = not keeps_ops
    for file in files if is_in_place else ():
        unprotect(file)
    show_changes(target, before, Summary.of(*save_model(model, target, opset, optimize)))


def _refuse_loss(source: Path, program: Program, loader: Loader, dims: Mapping[str, str]) -> None:
    """Refuse to replace a source with a model that holds less than it."""
    from graphrun.formats.storage.files import decoded, file_data
    from graphrun.formats.storage.json_text import has_comments
    from graphrun.importers import format_of
    from graphrun.importers.request import ModelFile

    data, is_text = file_data(source), source.suffix.lower() != ".onnx"
    if loader.outputs or loader.cuts:
        loss = f"{'--output' if loader.outputs else '--input'} cuts off part of the model"
    elif loader.shapes or any(size.isdecimal() for size in dims.values()):
        loss = f"{'--shape' if loader.shapes else '--dim'} replaces the sizes that the model takes"
    elif format_of(ModelFile(data, source)) or (is_text and program.producer_name == "Athena"):
        loss = "the model could not be converted back to its own format"
    elif is_text and has_comments(decoded(data)):
        loss = "its comments would be lost"
    else:
        return
    raise GraphrunError(
        f"cannot write over the source {str(source)!r}: {loss}. Choose another path."
    )


def _edited(
    program: Program,
    dims: Mapping[str, str],
    renames: Mapping[str, str],
    columns: Mapping[str, str],
) -> Program:
    from graphrun.formats.inputs.features import with_column_names
    from graphrun.formats.inputs.feeds import check_input_name
    from graphrun.importers.request import Request
    from graphrun.passes import editing

    if dims:
        sizes = {name: int(size) if size.isdecimal() else size for name, size in dims.items()}
        program = Request(editing.shapes_with(program.graph, sizes)).applied(program)
        program = replace(program, graph=editing.with_dims(program.graph, sizes))
    for name, text in columns.items():
        check_input_name(program.graph, name)
        names = [each.strip() for each in next(csv.reader([text], skipinitialspace=True))]
        program = replace(program, graph=with_column_names(program.graph, name, names))
    return (
        replace(program, graph=editing.with_names(program.graph, renames)) if renames else program
    )
