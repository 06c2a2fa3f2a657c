"""Trees with a linear model in each leaf, as ordinary trees whose leaves hold its coefficients.

The sum of the leaves that a row reaches is then one linear model, which is applied to that row.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from graphrun.importers.trees.booster import Tree
from graphrun.ir import Tensor
from graphrun.limits import reserve


def centres(trees: Sequence[Tree]) -> tuple[Tensor, Tensor]:
    """The features that leaves read, and a typical value of each: the median of its thresholds.

    Measured from there, a feature such as a date keeps more of its digits.
    """
    features = np.unique(np.concatenate([x.linear.features for x in trees if x.linear] + [[0]]))
    split_on = np.concatenate([tree.feature for tree in trees])
    thresholds = np.concatenate([tree.threshold for tree in trees])
    usable = (thresholds[(split_on == at) & (abs(thresholds) < 1e30)] for at in features)
    return features, np.array([np.median(each) if len(each) else 0 for each in usable], float)


def with_coefficients(tree: Tree, features: Tensor, centre: Tensor) -> Tree:
    """The tree with leaves of a constant and then a coefficient for each of `features`.

    A leaf that would read a NaN gives its plain value, so a test of each of its features leads
    to it. Those tests share their left child.
    """
    count, linear = len(tree.values), tree.linear
    reserve((2 * count, 1 + len(features)), 8)
    values = np.zeros((2 * count, 1 + len(features)))
    values[:, :1] = np.tile(tree.values, (2, 1))
    if linear is None:
        return replace(tree, values=values[:count], target=0)
    owner = np.repeat(np.arange(count), linear.sizes)
    np.add.at(values, (owner, 1 + features.searchsorted(linear.features)), linear.coefficients)
    values[:count, 0] = linear.constants + values[:count, 1:] @ centre

    ends = len(tree.left) + np.cumsum(linear.sizes)
    entries = np.where(linear.sizes > 0, ends - linear.sizes, ~np.arange(count))
    following = len(tree.left) + 1 + np.arange(len(owner))

    def to_entries(children: Tensor) -> Tensor:
        return np.where(children < 0, entries[np.maximum(~children, 0)], children)

    # A plain value that no test leads to is left out.
    is_kept = np.append(np.ones(count, bool), linear.sizes > 0)
    return Tree(
        feature=np.append(tree.feature, linear.features),
        view=np.append(tree.view, np.zeros_like(owner)),
        threshold=np.append(tree.threshold, np.full(len(owner), np.nan, np.float32)),
        left=np.append(to_entries(tree.left), ~(np.cumsum(is_kept) - 1)[count + owner]),
        right=np.append(
            to_entries(tree.right), np.where(following == ends[owner], ~owner, following)
        ),
        missing_goes_left=np.append(tree.missing_goes_left, np.ones(len(owner), bool)),
        categories=tree.categories,
        values=values[is_kept],
        target=0,
        linear=linear,
    )


def in_two_parts(trees: Sequence[Tree]) -> list[Tree]:
    """The trees with twice the targets: each value's coarse part, and then the rest of it.

    ONNX's tree op rounds its sums to float32. The coarse parts lie on a grid on which any sum is
    exact in float32, so together the two sums are about twice as precise.
    """
    bound = sum(abs(tree.values).max(0) for tree in trees)
    grid = np.ldexp(1.0, np.frexp(bound)[1] - np.finfo(np.float32).nmant)
    parts = ((tree, np.rint(tree.values / grid) * grid) for tree in trees)
    return [replace(x, values=np.hstack([coarse, x.values - coarse])) for x, coarse in parts]
