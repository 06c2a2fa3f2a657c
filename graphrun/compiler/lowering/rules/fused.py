"""Rules for the nodes that `fusion` makes. If one declines, its parts are lowered one by one."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from graphrun.compiler.fusion.nodes import without_epilogue
from graphrun.compiler.lowering.arrays import Array
from graphrun.compiler.lowering.attending import attend
from graphrun.compiler.lowering.epilogues import Finish, no_finish
from graphrun.compiler.lowering.launches import FLOAT, builder, needs
from graphrun.compiler.lowering.narrow import packed_rows
from graphrun.compiler.lowering.rules.copies import margins_of
from graphrun.compiler.lowering.rules.normalization import normalize_rows
from graphrun.compiler.lowering.rules.registry import Values, chain, lowered, own_rule
from graphrun.ir import Node
from graphrun.kernels.attention import Zeroed
from graphrun.ops.common import normal_axes
from graphrun.ops.windows import pads_with_margins


@own_rule("Elementwise")
def elementwise(values: Values, *, parts: Sequence[Node]) -> Array:
    return chain(*parts)(values)


@own_rule("WithEpilogue")
def with_epilogue(values: Values, *, parts: Sequence[Node]) -> Any:
    return lowered(parts[0], values, finish=_finish(parts[0], parts[1], values))


def _finish(anchor: Node, after: Node | None, values: Values) -> Finish:
    return partial(chain(after, anchor=anchor.outputs[0]).epilogue, values) if after else no_finish


@own_rule("Normalization")
def normalization(
    values: Values,
    *,
    parts: Sequence[Node],
    x: str,
    axes: Sequence[list[int]],
    epsilon: float,
    least_rank: int,
    finish: Finish = no_finish,
) -> Array:
    array = values[x]
    (chosen, *others) = {tuple(sorted(normal_axes(each, array.ndim))) for each in axes}
    needs(not others and array.ndim >= least_rank)
    epilogue = finish(array.shape, array.dtype)
    return normalize_rows(array, chosen, epsilon, epilogue, centered=len(axes) > 1)


@own_rule("PaddedConv")
def padded_conv(values: Values, *, parts: Sequence[Node], finish: Finish = no_finish) -> Any:
    pad, conv = (builder().context.bound[node] for node in parts)
    inputs = [values[name] for name in pad.node.inputs]
    pad.check_dtypes(tuple([each and each.dtype for each in inputs]))
    x, pads, filler, axes = inputs + [values[""]] * (4 - len(inputs))
    needs(filler is None or (filler.is_constant and filler.size == 1 and not filler.value))
    merged = pads_with_margins(margins_of(x, pads, axes), **conv.attributes)
    needs(merged and pad.node.outputs[0] not in conv.node.inputs[1:])
    unpadded = Values({**values, pad.node.outputs[0]: x})
    return lowered(conv.node, unpadded, pads=merged, auto_pad="NOTSET", finish=finish)


@own_rule("PackedGather")
def packed_gather(values: Values, *, parts: Sequence[Node], is_tied: bool) -> Array:
    table, indices = (values[name] for name in parts[0].inputs)
    builder().context.bound[parts[0]].check_dtypes((table.dtype, indices.dtype))
    return packed_rows(table, indices, is_tied=is_tied).reshape(*indices.shape, table.shape[1])


@own_rule("Attention")
def attention(values: Values, *, parts: Sequence[Node], axis: int, zeroed: Zeroed) -> Array:
    (score, on_scores), (mix, after) = without_epilogue(parts[0]), without_epilogue(parts[2])
    queries, keys = (values[name] for name in score.inputs)
    needs(axis in (-1, max(queries.ndim, keys.ndim) - 1))
    result = attend(queries, keys, values[mix.inputs[1]], _finish(score, on_scores, values), zeroed)
    return _finish(mix, after, values)(result.shape, FLOAT)(result)
