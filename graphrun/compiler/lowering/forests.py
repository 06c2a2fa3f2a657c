"""A Forest as the tables that its kernels read. `kernels/forest.py` explains keys and nodes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphrun.concurrency import cached_property
from graphrun.ir import Tensor
from graphrun.ir.dtypes import DType
from graphrun.kernels import forest as kernels
from graphrun.limits import check_deadline, reserve
from graphrun.ops.ml.forest import Aggregate, Forest, Mode

_COMBINE = {Aggregate.MIN: kernels.least, Aggregate.MAX: kernels.greatest}
_VOTES_AT_ONCE = 8


class _Tests(NamedTuple):
    """Each branch's words. `stay` and `jump` are links, as in a Forest."""

    threshold: Tensor
    key: Tensor
    stay: Tensor
    jump: Tensor
    mask: Tensor


@dataclass(frozen=True, eq=False)
class ForestTables:
    """The tables for features of `dtype`."""

    forest: Forest
    dtype: DType

    @cached_property
    def word(self) -> DType:
        return np.dtype(f"i{self.dtype.itemsize}")

    @cached_property
    def features(self) -> Tensor:
        """The features that are used. Keys 2n and 2n + 1 belong to the nth."""
        return np.unique(np.append(self.forest.feature, 0))

    @cached_property
    def form(self) -> kernels.Form:
        combine = _COMBINE.get(self.forest.aggregate, kernels.add)
        has_sets = bool(len(self.members))
        is_float = self.dtype.kind == "f"
        return kernels.Form(is_float, has_sets, self._width, combine)

    @property
    def members(self) -> Tensor:
        return self._all_tests[1]

    @property
    def keys(self) -> int:
        return int(self.members[:, kernels.SET_KEY].max(initial=2 * len(self.features) - 1)) + 1

    @property
    def totals(self) -> int:
        """The width of a row of totals: the targets, filled up to whole vectors."""
        return self.forest.targets + -self.forest.targets % self._width

    @cached_property
    def votes(self) -> Tensor:
        """A row for each leaf, after one with no votes for the trees that fill up a group."""
        values, nothing = self.forest.leaf_values, 0 if self.forest.aggregate.adds else np.nan
        if self._width == 1:
            return np.append(nothing, values.sum(1))[:, None]
        is_narrow = np.array_equal(values.astype(np.float32), values, equal_nan=True)
        reserve((len(values) + 1, self.totals), 8)
        votes = np.full((len(values) + 1, self.totals), nothing, "f4" if is_narrow else "f8")
        votes[1:, : values.shape[1]] = values
        return votes

    @cached_property
    def groups(self) -> tuple[Tensor, Tensor]:
        """The trees in groups that feed one target, with -1 as a filler; and each one's target."""
        trees = len(self.forest.roots)
        own = np.zeros(trees, np.int64) if self._own_targets is None else self._own_targets
        counts = np.bincount(own)
        padded = counts + -counts % kernels.TREES_AT_ONCE
        order, ranked = np.full(padded.sum(), -1), np.argsort(own, kind="stable")
        skips = np.cumsum(padded - counts) - (padded - counts)
        order[np.arange(trees) + skips[own[ranked]]] = ranked
        return order, np.repeat(np.arange(len(counts)), padded)

    @cached_property
    def walk(self) -> tuple[Tensor, int, Tensor]:
        """The nodes, the place of the first branch in them, and each tree's root."""
        tests, words = self._tests, kernels.node_words(self.form.has_sets)
        leaves = np.zeros((len(self.votes), words), self.word)
        # Leaf n is at ~n, and the filler before them all.
        leaves[:, kernels.THRESHOLD] = self._vote_places[::-1]
        leaves[:, [kernels.STAY, kernels.JUMP]] = np.arange(-len(leaves), 0)[:, None] * words
        branches = self._rows(tests._replace(stay=tests.stay * words, jump=tests.jump * words))
        roots = np.append(self.forest.roots, -len(leaves))[self.groups[0]] * words
        return np.concatenate([leaves, branches]).ravel(), leaves.size, roots

    @cached_property
    def scan(self) -> tuple[Tensor, Tensor]:
        """The nodes, and where each tree's run of them starts. It needs `can_scan`."""
        tests, (tree, depth), order = self._tests, self._positions, self.groups[0]
        ends = np.concatenate([tests.stay, np.arange(-len(self.forest.leaf_values), 0)])
        while (ends >= 0).any():
            ends = ends[ends]
        names = np.append(self._vote_places[~ends], 0)
        live = np.flatnonzero(tree[: len(tests.stay)] >= 0)
        rows = self._rows(
            tests._replace(stay=names[: len(tests.stay)], jump=names[:-1][tests.jump])
        )
        # A tree with no branch gets one that leads nowhere else.
        roots = np.append(self.forest.roots, -1)[order]
        bare = np.flatnonzero(roots < 0)
        stubs = np.zeros((len(bare), rows.shape[1]), self.word)
        ending = np.where(order[bare] < 0, 0, self._vote_places[~roots[bare]])
        stubs[:, [kernels.STAY, kernels.JUMP]] = ending[:, None]
        runs = np.concatenate([np.argsort(order)[(order < 0).sum() :][tree[live]], bare])
        ranked = np.lexsort((np.concatenate([depth[live], bare]), runs))
        starts = np.append(0, np.cumsum(np.bincount(runs))) * rows.shape[1]
        return np.concatenate([rows[live], stubs])[ranked].ravel(), starts

    @cached_property
    def can_scan(self) -> bool:
        """Whether each node is in one tree, and one that is reached by staying has one parent."""
        tests, tree = self._tests, self._positions[0]
        live = np.flatnonzero(tree[: len(tests.stay)] >= 0)
        links = np.concatenate([self.forest.roots, tests.stay[live], tests.jump[live]])
        parents = np.bincount(links % len(tree), minlength=len(tree))
        return self._are_separate and bool((parents[tests.stay[live]] == 1).all())

    @cached_property
    def steps(self) -> tuple[int, int]:
        """About how many nodes a row visits: in a scan, and in a walk."""
        tree, depth = self._positions
        branches = len(self._tests.stay)
        leaf_depths = depth[branches:][tree[branches:] >= 0]
        # The walks of a group all take as long as its longest.
        longest = np.quantile(leaf_depths, 0.8) if len(leaf_depths) else 0
        return int((tree[:branches] >= 0).sum()), int(longest * len(self.groups[0]))

    @property
    def _vote_places(self) -> Tensor:
        """The place of each leaf's votes, and then of the filler's."""
        return np.roll(np.arange(len(self.votes)), -1) * self.votes.shape[1]

    @property
    def _tests(self) -> _Tests:
        return self._all_tests[0]

    def _rows(self, tests: _Tests) -> Tensor:
        return np.stack(tests[: kernels.node_words(self.form.has_sets)], 1).astype(self.word)

    @cached_property
    def _width(self) -> int:
        if self._own_targets is not None:
            return 1
        return min(_VOTES_AT_ONCE, 1 << (self.forest.targets - 1).bit_length())

    @cached_property
    def _own_targets(self) -> Tensor | None:
        """The one target that each tree votes for, if none votes for more."""
        forest = self.forest
        own = np.zeros(len(forest.roots), np.int64)
        if forest.targets == 1:
            return own
        if not (forest.aggregate.adds and self._are_separate):
            return None
        leaves, targets = np.nonzero(forest.leaf_values)
        trees = self._positions[0][~leaves]
        trees, targets = trees[trees >= 0], targets[trees >= 0]
        own[trees] = targets
        return own if (own[trees] == targets).all() else None

    @cached_property
    def _are_separate(self) -> bool:
        """Whether no two trees share a node."""
        tests, tree, roots = self._tests, self._positions[0], self.forest.roots
        live = np.flatnonzero(tree[: len(tests.stay)] >= 0)
        agree = (tree[tests.stay[live]] == tree[live]) & (tree[tests.jump[live]] == tree[live])
        return bool(agree.all() and (tree[roots] == np.arange(len(roots))).all())

    @cached_property
    def _positions(self) -> tuple[Tensor, Tensor]:
        """By link: a tree that the node is in or else -1, and the longest way to it from a root."""
        tests, level = self._tests, self.forest.roots
        tree = np.full(len(tests.stay) + len(self.forest.leaf_values), -1)
        depth, tree[level] = np.zeros(len(tree), np.int64), np.arange(len(level))
        while len(level := np.unique(level[level >= 0])):
            check_deadline()
            parents, level = np.tile(level, 2), np.append(tests.stay[level], tests.jump[level])
            tree[level], depth[level] = tree[parents], depth[parents] + 1
        return tree, depth

    @cached_property
    def _all_tests(self) -> tuple[_Tests, Tensor]:
        """The branches' tests, and the table of the values that sets test for."""
        forest = self.forest
        rising = 2 * self.features.searchsorted(forest.feature)
        # Those that are negated lead to the other children, and so only three modes are left.
        is_negated = np.isin(forest.mode, (Mode.GT, Mode.GTE, Mode.NEQ))
        is_equality = forest.mode >= Mode.EQ
        yes = np.where(is_negated, forest.false_child, forest.true_child)
        no = np.where(is_negated, forest.true_child, forest.false_child)
        missing_is_yes = forest.missing_goes_true ^ is_negated
        is_strict = np.isin(forest.mode, (Mode.LT, Mode.GTE))
        last, is_exact, has_none = _last_keys(forest.threshold, is_strict, self.dtype)
        # No comparison with NaN holds, even one that is negated here.
        is_void = np.isnan(forest.threshold) & ~is_equality
        top = np.iinfo(self.word).max
        last = np.where(is_void & is_negated, top, last)
        has_none = np.where(is_void, ~is_negated, has_none)
        if self.dtype.kind != "f":  # Nothing is missing, and no key is kept for that.
            missing_is_yes = ~has_none & ~is_equality
        # On the falling key, x <= last is ~x > ~last - 1.
        falling = np.where(has_none, top, np.maximum(~last, ~top + 1) - 1)
        tests = _Tests(
            threshold=np.where(missing_is_yes, np.where(has_none, ~top, last), falling),
            key=rising + ~missing_is_yes,
            stay=np.where(missing_is_yes, yes, no),
            jump=np.where(missing_is_yes, no, yes),
            mask=np.full(len(yes), -1),
        )
        at = np.flatnonzero(is_equality)
        tests.threshold[at], tests.stay[at], tests.jump[at], tests.mask[at] = 0, no[at], yes[at], 0
        equal, missing = at[is_exact[at]], at[missing_is_yes[at]]
        owners = np.concatenate([equal, missing])
        values = np.concatenate([last[equal], np.full(len(missing), ~top)])
        return _with_sets(tests, at, owners, rising, values, self)


def _last_keys(limits: Tensor, is_strict: Tensor, dtype: DType) -> tuple[Tensor, Tensor, Tensor]:
    """The key of the largest value that is at most each limit or, if strictly, below it.

    Also whether that value equals the limit, and whether there is no such value.
    """
    with np.errstate(all="ignore"):
        if dtype.kind == "f":
            nearest = limits.astype(dtype)
            bits = abs(nearest).view(f"i{dtype.itemsize}").astype(np.int64)
            keys = np.where(nearest < 0, -bits, bits)
            is_over = np.where(is_strict, nearest >= limits, nearest > limits)
            return keys - is_over, nearest == limits, np.zeros(len(limits), bool)
        bounds = np.iinfo(dtype)
        whole = np.where(is_strict, np.ceil(limits) - 1, np.floor(limits))
        is_under, is_over = whole < bounds.min, whole >= -float(bounds.min)
        keys = np.where(is_over, bounds.max, np.where(is_under, 0, whole).astype(np.int64))
        return keys, (whole == limits) & ~is_under & ~is_over, is_under


def _with_sets(
    tests: _Tests,
    branches: Tensor,
    owners: Tensor,
    rising: Tensor,
    values: Tensor,
    tables: ForestTables,
) -> tuple[_Tests, Tensor]:
    """Turn tests for equality into tests of bits. Each of `owners` jumps on one of `values`.

    Converters write a set as a chain of such tests that all jump to one node. A chain becomes one
    branch for each key that its bits lie in.
    """
    if not len(branches):
        return tests, np.zeros((0, kernels.MEMBER_WORDS), tables.word)
    # Without a member the masks would not be compiled in, so there is one that nothing tests.
    pairs = np.stack([np.append(rising[owners], 0), np.append(values, 0)], 1)
    pairs, which = np.unique(pairs, axis=0, return_inverse=True)
    rank = np.arange(len(pairs)) - pairs[:, 0].searchsorted(pairs[:, 0])
    place = rank % (8 * tables.word.itemsize - 1)
    keys = 2 * len(tables.features) + np.cumsum(place == 0) - 1
    members = np.stack([pairs[:, 1], pairs[:, 0], keys, 1 << place], 1)

    heads = _chain_heads(tests, branches, tables.forest.roots)
    # A chain ends where its one member that is followed by no other stays.
    is_last = heads[np.maximum(tests.stay[branches], 0)] != heads[branches]
    lasts = branches[is_last | (tests.stay[branches] < 0)]
    tests.stay[heads[lasts]] = tests.stay[lasts]
    which = which.ravel()[:-1]
    parts, part_of = np.unique(heads[owners] * (keys[-1] + 1) + keys[which], return_inverse=True)
    head, key = np.divmod(parts, keys[-1] + 1)
    masks = np.zeros(len(parts), np.int64)
    np.bitwise_or.at(masks, part_of, 1 << place[which])
    # A chain's first part takes its head's place, and the others are new branches.
    is_new = np.append(False, head[1:] == head[:-1])[: len(head)]
    at = np.where(is_new, len(tests.stay) + np.cumsum(is_new) - 1, head)
    tests = _Tests(*(np.concatenate([words, words[head[is_new]]]) for words in tests))
    tests.key[at], tests.mask[at] = key, masks
    tests.stay[at[np.flatnonzero(is_new) - 1]] = at[is_new]
    return tests, members.astype(tables.word)


def _chain_heads(tests: _Tests, branches: Tensor, roots: Tensor) -> Tensor:
    """The first branch of the chain that each is in. Only the one before it leads to a link."""
    count = len(tests.stay)
    links = np.concatenate([roots, tests.stay, tests.jump])
    is_link = np.zeros(count, bool)
    is_link[branches] = np.bincount(links[links >= 0], minlength=count)[branches] == 1
    before = branches[tests.stay[branches] >= 0]
    after = tests.stay[before]
    follows = is_link[after] & (tests.jump[after] == tests.jump[before])
    heads = np.arange(count)
    heads[after[follows]] = before[follows]
    while (heads != (further := heads[heads])).any():
        heads = further
    return heads
