"""Decision trees, without branches.

A row's features are first turned into integer *keys*, so that every node has the same test: it
*jumps* if `key & mask > threshold`, and else *stays*. A feature has two keys that keep its order,
one rising and one falling. NaN is the lowest integer in both, so it always stays, and a node picks
the key that sends NaN the right way. For sets, a further key has a bit for each of some values,
which is 1 if the feature has that value.

`forest_walk` follows one row down several trees at once. `forest_scan` takes many rows through
every node of a tree, in vectors, which is faster unless the tree is large.
"""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from graphrun.kernels.language import (
    DOUBLE,
    INT,
    INT32,
    Pointer,
    Span,
    Value,
    Variable,
    cpu,
    larger,
    local_array,
    loop,
    loop_while,
    smaller,
    where,
)
from graphrun.kernels.task import Task

# A node's words. A scan knows a node by the leaf where staying ends, which is then its STAY word.
THRESHOLD, KEY, STAY, JUMP, MASK = range(5)
# The words of a set's member: its value, the rising key to compare with, and where its bit goes.
VALUE, SOURCE, SET_KEY, BIT, MEMBER_WORDS = range(5)
TREES_AT_ONCE = 8
# Each node waits for the one before it, so a scan needs this many vectors to keep the CPU busy.
VECTORS_AT_ONCE = 8


def node_words(has_sets: bool) -> int:
    return MASK + has_sets


class Form(NamedTuple):
    """What is compiled into both kernels.

    A leaf's votes are `width` wide or a multiple of that, and `combine` joins two votes.
    """

    is_float: bool
    has_sets: bool
    width: int
    combine: Callable[[Value, Value], Value]


def add(a: Value, b: Value) -> Value:
    return a + b


def least(a: Value, b: Value) -> Value:
    """The smaller vote, where NaN is no vote."""
    return where(a.is_nan(), b, smaller(b, a))


def greatest(a: Value, b: Value) -> Value:
    """The larger vote, where NaN is no vote."""
    return where(a.is_nan(), b, larger(b, a))


def forest_walk(
    task: Task,
    features: Pointer,
    members: Pointer,
    nodes: Pointer,
    roots: Pointer,
    targets: Pointer,
    votes: Pointer,
    counts: tuple[Value, ...],
    *,
    form: Form,
) -> None:
    """Add each row's votes to its totals. Matrices: the totals, and the features' bits.

    A node is known by the place of its first word. Leaves have negative places and lead to
    themselves, and their threshold is the place of their votes.
    """
    x, (used, member_count, keys, trees, columns) = task.matrices[1], counts

    def keys_of(row: Value) -> Pointer:
        return task.scratch.to(nodes.dtype) + (row - task.rows.start) * keys

    with loop(*task.rows) as row:
        table = _Keys(keys_of(row), 1, 1)
        table.fill(lambda at: x.row(row)[at], features, used, members, member_count, form)
    with loop(0, trees, TREES_AT_ONCE) as first, loop(*task.rows) as row:
        walks = [Variable(roots[first + tree].to(INT)) for tree in range(TREES_AT_ONCE)]
        with loop_while(lambda: reduce(operator.and_, walks) >= 0):
            for walk in walks:
                node = nodes + walk
                jumps = _jumps(node, keys_of(row)[node[KEY].to(INT)], form)
                walk.set(node[STAY + jumps.to(INT)].to(INT))
        leaves = [nodes[walk + THRESHOLD] for walk in walks]
        _add_votes(task, row, targets[first], votes, leaves, columns, form)


def forest_scan(
    task: Task,
    features: Pointer,
    members: Pointer,
    nodes: Pointer,
    starts: Pointer,
    targets: Pointer,
    votes: Pointer,
    counts: tuple[Value, ...],
    *,
    form: Form,
) -> None:
    """Do what `forest_walk` does. Each tree's nodes are a run, with parents before children."""
    x, (used, member_count, _, trees, columns) = task.matrices[1], counts
    lanes, words = cpu().lanes, node_words(form.has_sets)
    height = lanes * VECTORS_AT_ONCE
    keys, found = task.scratch.to(nodes.dtype), local_array(INT32, TREES_AT_ONCE * height)
    with loop(*task.rows, height) as top:
        count = smaller(height, task.rows.stop - top)
        with loop(0, count, lanes) as skip:
            rows = Span(top + skip, count - skip)
            _Keys(keys + skip, height, lanes).fill(
                lambda at: (x.pointer + at).gather(rows, x.row_stride),
                *(features, used, members, member_count, form),
            )
        with loop(0, trees, TREES_AT_ONCE) as first:
            with loop(TREES_AT_ONCE) as tree:
                start, stop = (starts[first + tree + end].to(INT) for end in (0, 1))
                root = nodes[start + STAY].to(INT32).spread(lanes)
                places = [Variable(root) for _ in range(VECTORS_AT_ONCE)]
                with loop(start, stop, words) as at:
                    node = nodes + at
                    column = keys + node[KEY].to(INT) * height
                    for part, place in enumerate(places):
                        jumps = _jumps(node, column[Span(part * lanes)], form)
                        is_here = place.equals(node[STAY].to(INT32))
                        place.set(where(is_here & jumps, node[JUMP].to(INT32), place))
                for part, place in enumerate(places):
                    found[Span(tree * height + part * lanes)] = place
            target = targets[first]
            with loop(count) as row:
                leaves = [(found + row)[tree * height] for tree in range(TREES_AT_ONCE)]
                _add_votes(task, top + row, target, votes, leaves, columns, form)


def _jumps(node: Pointer, key: Value, form: Form) -> Value:
    return (key & node[MASK] if form.has_sets else key) > node[THRESHOLD]


class _Keys(NamedTuple):
    """The keys of so many rows, `lanes` of them, which lie `stride` apart."""

    pointer: Pointer
    stride: int
    lanes: int

    def fill(
        self,
        read: Callable[[Value], Value],
        features: Pointer,
        used: Value,
        members: Pointer,
        member_count: Value,
        form: Form,
    ) -> None:
        """Write the two keys of each feature that is used, and then the keys for sets."""
        dtype = self.pointer.dtype
        with loop(used) as at:
            bits = read(features[at].to(INT))
            rising = falling = bits.to(dtype)
            if form.is_float:
                size = bits & np.iinfo(dtype).max
                infinity = np.array(np.inf, f"f{dtype.itemsize}").view(dtype).item()
                rising = where(bits < 0, -size, size)
                falling = where(size > infinity, np.iinfo(dtype).max, rising)
                rising = where(size > infinity, np.iinfo(dtype).min, rising)
            self._at(2 * at).write(rising)
            self._at(2 * at + 1).write(~falling)
        if form.has_sets:
            with loop(member_count) as at:
                member = members + at * MEMBER_WORDS
                key, bit = self._at(member[SET_KEY]), member[BIT]
                is_equal = self._at(member[SOURCE]).read(self.lanes).equals(member[VALUE])
                before = where(bit.equals(1), 0, key.read(self.lanes))
                key.write(where(is_equal, bit, before))

    def _at(self, key: Value) -> Pointer:
        return self.pointer + key.to(INT) * self.stride


def _add_votes(
    task: Task,
    row: Value,
    target: Value,
    votes: Pointer,
    leaves: Sequence[Value],
    columns: Value,
    form: Form,
) -> None:
    """Join the votes of some leaves to a row's totals, from `target` on, in float64."""
    totals = task.matrices[0].row(row) + target.to(INT)

    def join(column: Value | int) -> None:
        terms = [(votes + leaf.to(INT) + column).read(form.width).to(DOUBLE) for leaf in leaves]
        while len(terms) > 1:
            terms = list(map(form.combine, terms[::2], terms[1::2]))
        (totals + column).write(form.combine((totals + column).read(form.width), terms[0]))

    if form.width == 1:
        join(0)
    else:
        with loop(0, columns, form.width) as column:
            join(column)
