"""A boosted model in the form that both readers produce."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphrun.formats.failures import damaged
from graphrun.formats.tables.named import Columns
from graphrun.importers.source import SourceNode
from graphrun.importers.table import OpTable
from graphrun.ir import Tensor
from graphrun.ir.builder import Builder, Var


@dataclass(frozen=True, eq=False)
class LinearLeaves:
    """A linear model in each leaf of a tree. `sizes` counts each leaf's terms."""

    constants: Tensor
    sizes: Tensor
    features: Tensor
    coefficients: Tensor


@dataclass(frozen=True, eq=False)
class Tree:
    """One tree, with an item in each of the first six arrays for each branch.

    The root is the first branch, or else the only leaf. A child is a branch's index or, if it is
    negative, the complement (`~`) of a leaf's. A row goes left if its feature is at most the
    threshold or, at a branch that is in `categories`, if it is one of those.
    """

    feature: Tensor
    view: Tensor  # 0 reads the input as it is, and n reads `Booster.views[n - 1]` of it.
    threshold: Tensor
    left: Tensor
    right: Tensor
    missing_goes_left: Tensor
    categories: Mapping[int, Tensor]
    values: Tensor  # [leaves, targets], for the targets from `target` on.
    target: int
    linear: LinearLeaves | None = None


@dataclass(frozen=True, eq=False)
class Booster:
    """A model whose margin is `base`, plus its trees' leaves, plus the input times `weights`.

    `objective` is an op of `objectives`, which turns the margin into the outputs.
    """

    objectives: OpTable
    objective: SourceNode
    features: int
    base: Tensor  # [targets]
    trees: Sequence[Tree] = ()
    views: Sequence[Callable[[Builder, Var], Var]] = ()
    weights: Tensor | None = None  # [features, targets]
    columns: Columns | None = None
    missing: float | None = None  # A value that counts as NaN.
    # For a library that compares in float64: each feature's numbers at which a decision changes.
    thresholds: Mapping[int, list[float]] | None = None

    def __post_init__(self) -> None:
        for number, tree in enumerate(self.trees):
            if flaw := self._flaw(tree):
                raise damaged(self.objectives.system, f"tree {number} {flaw}")

    def _flaw(self, tree: Tree) -> str | None:
        children = np.sort(np.concatenate([tree.left, tree.right]))
        nodes = np.arange(-len(tree.values), len(tree.left))
        if not np.array_equal(children, nodes[nodes != (0 if len(tree.left) else -1)]):
            return "has nodes that do not form a tree"
        features = np.concatenate([tree.feature, tree.linear.features if tree.linear else []])
        if ((features < 0) | (features >= self.features)).any():
            return f"reads a feature that is not one of the {self.features}"
        if not 0 <= tree.target <= len(self.base) - tree.values.shape[1]:
            return f"feeds an output that is not one of the {len(self.base)}"
        return None
