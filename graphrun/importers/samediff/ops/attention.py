"""Attention. Its operands are [batch, features, time], with heads after the batch if any."""

from graphrun.importers import arrays
from graphrun.importers.converter import rank_of, sizes
from graphrun.importers.samediff.ops.arguments import samediff_op
from graphrun.ir.builder import Builder, Var


@samediff_op("dot_product_attention")
def attention(
    b: Builder, queries: Var, keys: Var, values: Var, mask: Var | None = None, *, ints: list[int]
) -> tuple[Var, Var]:
    scores = arrays.flipped(b, keys) @ queries
    if ints[0]:
        scores /= b.Sqrt(b.CastLike(b.Identity(sizes(b, keys, [-2])), scores))
    if mask is not None:
        shown = b.Unsqueeze(b.CastLike(mask, scores), [1, 3] if rank_of(keys) == 4 else [2])
        scores += (shown - 1) * 1e9
    weights = b.Softmax(scores, axis=-2)
    return values @ weights, weights


@samediff_op("multi_head_dot_product_attention")
def multi_head_attention(b: Builder, *inputs: Var, ints: list[int]) -> tuple[Var, Var]:
    """Attend with several heads.

    The inputs are queries, keys and values, a projection for each and for the output, and a mask.
    """
    heads = (weight @ b.Unsqueeze(x, [1]) for x, weight in zip(inputs, inputs[3:6], strict=False))
    mixed, weights = attention(b, *heads, *inputs[7:], ints=ints)
    joined = b.Reshape(mixed, [0, *sizes(b, inputs[6], [0]), *sizes(b, mixed, [3])])
    return arrays.flipped(b, inputs[6]) @ joined, weights
