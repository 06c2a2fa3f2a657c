"""Fold constants, merge nodes that compute the same thing, and drop what nothing needs."""

from collections.abc import Sequence

import numpy as np

from graphrun.inference.folding import MOST_GROWTH, SLACK_BYTES, FoldPolicy, keeps_size
from graphrun.ir import Graph
from graphrun.limits import memory_narrowed
from graphrun.rewrite import Rule, rewrite
from graphrun.rewrite.basic import fold_rules


def simplified(graph: Graph, should_fold: FoldPolicy = keeps_size) -> Graph:
    """Simplify a graph whose functions are inlined. Its inputs and outputs stay."""
    return rewrite_within_memory(graph, fold_rules(should_fold))


def rewrite_within_memory(graph: Graph, rules: Sequence[Rule]) -> Graph:
    """Rewrite under one memory bound, since folds that are each bounded can add up."""
    tensors = [value for part in graph.walk() for value in part.constants.values()]
    tensors += [value for node in graph.all_nodes() for value in node.attributes.values()]
    weight_bytes = sum(value.nbytes for value in tensors if isinstance(value, np.ndarray))
    with memory_narrowed(MOST_GROWTH * weight_bytes + 64 * SLACK_BYTES):
        return rewrite(graph, rules)
