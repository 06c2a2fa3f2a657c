"""Replace groups of nodes that one kernel can take with one node each.

Only the graph's form is known here. A fused node keeps its `parts`, which run one by one if its
rule declines the shapes or dtypes that turn up.
"""

from collections.abc import Sequence

from graphrun.compiler.fusion import decoders, dequantized, idioms
from graphrun.compiler.fusion.chains import with_chains
from graphrun.compiler.fusion.patterns import Context, rewritten
from graphrun.ir import Node


def fused(nodes: Sequence[Node], outputs: Sequence[str], context: Context) -> Sequence[Node]:
    nodes = decoders.with_extreme_lengths(nodes, context)
    nodes = dequantized.with_own_dequantizers(nodes, outputs, context)
    for fusion in (idioms.normalization, idioms.padded_conv, dequantized.integer_product):
        nodes = rewritten(nodes, outputs, fusion, context)
    return rewritten(with_chains(nodes, outputs, context), outputs, idioms.attention, context)
