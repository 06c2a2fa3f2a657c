"""Decision trees as flat arrays, and the walk from their roots to their leaves."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from graphrun.concurrency import cached_property
from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.limits import check_deadline, reserve

# Rows are walked in batches of about this many (row, tree) pairs, which stay in the CPU's cache.
_WALKS_PER_BATCH = 1 << 15


class Mode(IntEnum):
    """How a branch compares its feature with its threshold. The numbers are ONNX's."""

    LEQ = 0
    LT = 1
    GTE = 2
    GT = 3
    EQ = 4
    NEQ = 5


class Aggregate(IntEnum):
    """How the trees' votes for a target are combined. The numbers are ONNX's."""

    AVERAGE = 0
    SUM = 1
    MIN = 2
    MAX = 3

    @property
    def adds(self) -> bool:
        return self in (Aggregate.AVERAGE, Aggregate.SUM)

    @property
    def ufunc(self) -> np.ufunc:
        return np.add if self.adds else np.fmin if self is Aggregate.MIN else np.fmax


_COMPARISONS = (np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal)


@dataclass(frozen=True, eq=False)
class Forest:
    """Trees that are sure to end: every link is in range, and none leads back.

    A link, in `roots` or a child array, is a branch's index or, if negative, the complement (`~`)
    of a row of `leaf_values`. Branches may share children. A feature that is NaN goes where
    `missing_goes_true` says, whatever the mode. A leaf with no vote for a target holds 0 if the
    votes are added, and NaN under MIN and MAX.
    """

    roots: Tensor  # int64 [trees]
    feature: Tensor  # int64 [branches]
    threshold: Tensor  # float64 [branches]
    mode: Tensor  # uint8 [branches], each a Mode
    true_child: Tensor  # int64 [branches]
    false_child: Tensor  # int64 [branches]
    missing_goes_true: Tensor  # bool [branches]
    leaf_values: Tensor  # float64 [leaves, targets]
    aggregate: Aggregate

    def __post_init__(self) -> None:
        links = np.concatenate([self.roots, self.true_child, self.false_child])
        in_range = (-len(self.leaf_values) <= links) & (links < len(self.feature))
        require(in_range.all(), "one of its trees refers to a node that does not exist")
        require((self.feature >= 0).all(), "one of its feature ids is negative")
        require((self.mode < len(Mode)).all(), "one of its nodes has an unknown mode")
        require(not self._has_cycle(), "the nodes of one of its trees form a cycle")
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False

    @property
    def targets(self) -> int:
        return self.leaf_values.shape[1]

    @cached_property
    def features_needed(self) -> int:
        return int(self.feature.max(initial=-1)) + 1

    def scores(self, x: Tensor) -> Tensor:
        """The aggregated votes for each row of the matrix `x`, as float64 [rows, targets]."""
        require(
            x.shape[1] >= self.features_needed,
            f"its trees read {self.features_needed} features, but its input has {x.shape[1]}",
        )
        reserve((len(x), self.targets), 8)
        reserve((len(self.roots), self.targets), 8)
        scores = np.zeros((len(x), self.targets))
        if not len(self.roots):
            return scores
        batch = max(1, _WALKS_PER_BATCH // (len(self.roots) * (1 + self.targets // 16)))
        for start in range(0, len(x), batch):
            leaves = self._leaves(x[start : start + batch].astype(np.float64))
            votes = self.leaf_values.take(leaves, axis=0)
            self.aggregate.ufunc.reduce(votes, axis=0, out=scores[start : start + batch])
        if self.aggregate is Aggregate.AVERAGE:
            return scores / len(self.roots)
        return scores if self.aggregate.adds else np.where(np.isnan(scores), 0.0, scores)

    def _leaves(self, x: Tensor) -> Tensor:
        """The leaf that each row reaches in each tree. All walks go down one level at a time."""
        has_missing = np.isnan(x).any()
        ends = np.repeat(self.roots, len(x))
        walks, links = np.arange(len(ends)), ends
        row_starts = np.tile(np.arange(len(x)) * x.shape[1], len(self.roots))
        while len(links):
            check_deadline()
            if links.min() < 0:
                ends[walks] = links
                going = np.flatnonzero(links >= 0)
                walks, links, row_starts = walks[going], links[going], row_starts[going]
            values = x.take(row_starts + self.feature[links])
            goes_true = self._compare(values, links)
            if has_missing:
                goes_true = np.where(np.isnan(values), self.missing_goes_true[links], goes_true)
            links = self._children[2 * links + goes_true]
        return ~ends.reshape(len(self.roots), len(x))

    def _compare(self, values: Tensor, branches: Tensor) -> Tensor:
        thresholds = self.threshold[branches]
        if len(self._modes) == 1:
            return _COMPARISONS[self._modes[0]](values, thresholds)
        modes, holds = self.mode[branches], np.zeros(len(values), bool)
        for mode in self._modes:
            holds |= (modes == mode) & _COMPARISONS[mode](values, thresholds)
        return holds

    @cached_property
    def _modes(self) -> list[int]:
        return np.flatnonzero(np.bincount(self.mode)).tolist()

    @cached_property
    def _children(self) -> Tensor:
        """Each branch's false child, then its true one."""
        return np.stack([self.false_child, self.true_child], axis=1).reshape(-1)

    def _has_cycle(self) -> bool:
        """Peel off the branches that no other leads to, level by level. A cycle never goes."""
        children = self._children.reshape(-1, 2)
        parents = np.bincount(children[children >= 0], minlength=len(children))
        level = np.flatnonzero(parents == 0)
        while len(level):
            check_deadline()
            below = children[level]
            below, links = np.unique(below[below >= 0], return_counts=True)
            parents[below] -= links
            level = below[parents[below] == 0]
        return bool(parents.any())
