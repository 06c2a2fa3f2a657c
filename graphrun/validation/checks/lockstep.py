"""Run two models in step, and measure what each node of the second loses by itself.

The second model runs twice. One run is left alone, and shows the error that accumulates. In the
other, each paired value is replaced with the first model's once it is compared, so every node gets
the first model's inputs and errors do not carry over.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from graphrun.errors import tolerating_failure
from graphrun.ir import Node, Value
from graphrun.ops import is_random
from graphrun.validation.case import Case
from graphrun.validation.checks import Context
from graphrun.validation.compare.changes import GraphDiff
from graphrun.validation.compare.distance import (
    INCOMPARABLE,
    SINGLE_EPSILON,
    Distance,
    converted,
    distance,
    epsilon,
    flat,
    form,
    is_continuous,
)
from graphrun.validation.compare.pairing import overflows
from graphrun.validation.compare.rounding import is_exact
from graphrun.validation.compare.verdict import PLAIN_ROUNDING
from graphrun.validation.diagnose.losses import Losses


def measure_losses(first: Case, second: Case, diff: GraphDiff, context: Context) -> Losses:
    """Compare each paired value, and enter the errors in the table."""
    table, losses = context.table, Losses(first, diff, context.table)
    reference = _LazyRun(first, (pair.partner for pair in diff.pairs.values()))
    free, corrected = dict(second.feeds), dict(second.feeds)
    corrected_steps = second.steps(corrected)
    is_corrected = True
    # A value that overflows cannot be corrected. By its name, the node that is to blame.
    overflowed: dict[str, Node] = {}
    reshaped: set[str] = set()
    for node in second.steps(free):
        context.progress.advance()
        is_corrected = is_corrected and _advanced(corrected_steps)
        values = corrected if is_corrected else free
        source = next(filter(None, map(overflowed.get, node.reads)), None)
        for name in filter(None, node.outputs):
            if (pair := diff.pairs.get(name)) is None:
                overflowed |= {name: source} if source else {}
                continue
            right, own = reference.take(pair.partner), pair.decoded(values[name])
            maker = first.graph.producers[pair.partner]
            if not _is_comparable(right, own):
                # Other such values only happen to share a name, or inherit their shape.
                is_changed = maker in diff.aligned and diff.differences_in([maker])
                if is_changed and reshaped.isdisjoint(node.reads):
                    losses.add(name, right, own, INCOMPARABLE.rms)
                reshaped.add(name)
                continue
            table.mark(maker, "agree")
            if overflows(right, own):
                overflowed[name] = source or maker
            if source:
                losses.inherited[maker] = source
            elif not is_random(node):
                loss = _loss(right, own, node)
                table.measure(maker, loss.rms, distance(right, pair.decoded(free[name])).rms)
                if loss.largest > PLAIN_ROUNDING * min(epsilon(flat(right).dtype), SINGLE_EPSILON):
                    losses.add(name, right, own, loss.rms)
            if is_corrected:
                corrected[name] = pair.encoded(right, corrected[name])
    losses.is_complete = is_corrected and reshaped.isdisjoint(second.graph.outputs)
    for node in first.graph.nodes:  # A Constant is compared as a weight of its readers.
        readers = first.graph.consumers.get(node.outputs[0], ()) if node.op == "Constant" else ()
        if readers and diff.unchanged.issuperset(readers):
            table.mark(node, "agree")
    return losses


class _LazyRun:
    """The first model, which runs only as far as the second needs, and keeps only what it will."""

    def __init__(self, case: Case, wanted: Iterable[str]) -> None:
        self._values = dict(case.feeds)
        self._steps = case.steps(self._values)
        self._uses = Counter(wanted)
        self._kept: dict[str, Value] = {}

    def take(self, name: str) -> Value:
        """Run until the value exists, and give it."""
        while name not in self._kept:
            made = next(self._steps).outputs
            self._kept |= {each: self._values[each] for each in made if self._uses[each]}
        self._uses[name] -= 1
        return self._kept[name] if self._uses[name] else self._kept.pop(name)


def _loss(right: Value, own: Value, maker: Node) -> Distance:
    """The node's own error. A node that only moves numbers, which were rounded before, has none."""
    dtype = flat(own).dtype
    only_moves = dtype != flat(right).dtype and is_exact(maker) and not overflows(right, own)
    if only_moves and not distance(converted(right, dtype), own).largest:
        return Distance()
    return distance(right, own)


def _is_comparable(right: Value, own: Value) -> bool:
    """Whether the two values are alike enough in form to be the same thing."""
    if form(right, dtypes=False) != form(own, dtypes=False):
        return False
    kinds = ((is_continuous(x), x.dtype.kind in "OU") for x in (flat(right), flat(own)))
    return len(set(kinds)) == 1


def _advanced(steps: Iterator[Node]) -> bool:
    """Run one more node. It may fail, as a corrected value may not fit the shapes of others."""
    with tolerating_failure():
        next(steps)
        return True
    return False
