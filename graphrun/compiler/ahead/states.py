"""What is known at the start of a block, over all the ways in which a run can get there."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from graphrun.compiler.ahead.samples import Sample
from graphrun.compiler.ahead.summary import BlockSummary
from graphrun.compiler.ahead.terms import (
    ANY,
    FAR,
    Interval,
    Intervals,
    Term,
    TermValues,
    difference,
    overlap,
    symbols_of,
)
from graphrun.compiler.program.blocks import InMemory, InRegisters, Placement
from graphrun.ir.sizes import Expression

_MOST_SAMPLES = 8


@dataclass(eq=False)
class RunState:
    """The placements of the values that are live at a position, and `known` ranges of terms.

    `samples` are some values of the symbols within those ranges.
    """

    position: int
    placements: dict[str, Placement]
    known: dict[Term, Interval]
    samples: list[Sample]

    @property
    def key(self) -> object:
        # Placements are tuples, so those of two kinds could be equal.
        return self.position, frozenset((n, type(x), x) for n, x in self.placements.items())

    def suits(self, block: BlockSummary) -> bool:
        """Whether the values lie as the block expects them."""
        mine = self.placements.get
        return all(type(mine(n)) is type(x) and mine(n) == x for n, x in block.reads.items())

    def after(
        self,
        block: BlockSummary,
        sample: Sample,
        is_live: Callable[[str], bool],
        inputs: set[str],
        *,
        relate: bool,
    ) -> RunState:
        """Return the state in which the block leaves a run. `inputs` are the inputs' symbols.

        Unless it is to `relate` them, only the range of each symbol is known afterwards.
        """
        assert block.target is not None
        placements = {n: x for n, x in (self.placements | block.writes).items() if is_live(n)}
        known = dict(self.known)
        for term, interval in block.conditions.ranges.items():
            known[term] = overlap(known.get(term, ANY), interval)
        needed = inputs.union(*map(_symbols_in, placements.values()))
        # An element that was loaded stays what it is, until its value is made anew.
        unchanged = placements.keys() - block.writes.keys()
        needed |= {x for x in sample if x.endswith("]") and x.rpartition("[")[0] in unchanged}
        assigns = {name: x for name, x in block.assigns.items() if x != name and name in needed}
        kept, intervals = (needed & sample.keys()) - assigns.keys(), Intervals(known)
        known = {x: interval for x, interval in known.items() if kept >= symbols_of(x)}
        for name, term in assigns.items():
            known[name] = intervals[term]
            if symbols_of(term) and kept >= symbols_of(term):
                known[difference(name, term)] = 0, 0
        for size in (x for each in placements.values() for x in getattr(each, "shape", ())):
            if size in kept or size in assigns:
                known[size] = overlap(known.get(size, ANY), (0, FAR))
        known = {x: interval for x, interval in known.items() if relate or isinstance(x, str)}
        values = TermValues(sample)
        sample = {name: x for name, x in sample.items() if name in kept}
        sample |= {name: int(values[term]) for name, term in assigns.items()}
        return RunState(block.target, placements, known, [sample])

    def absorb(self, other: RunState, *, widen: bool) -> bool:
        """Take in another way to get here, and return whether that leaves less known.

        With `widen`, a bound that moves goes all the way, so that a loop's state soon settles.
        """
        known = {
            term: _hull(interval, other.known[term], widen)
            for term, interval in self.known.items()
            if term in other.known
        }
        is_changed, self.known = known != self.known, known
        if is_changed or other.samples[0] not in self.samples:
            self.samples = [*self.samples[: _MOST_SAMPLES - 1], other.samples[0]]
        return is_changed


def _hull(old: Interval, new: Interval, widen: bool) -> Interval:
    low, high = min(old[0], new[0]), max(old[1], new[1])
    if widen and low < old[0]:
        low = min(low, 1) if low >= 0 else -FAR
    return low, FAR if widen and high > old[1] else high


def _symbols_in(placement: Placement) -> Iterator[str]:
    formulas: list[Expression] = []
    if type(placement) is InMemory:
        formulas += [*placement.shape, *placement.strides]
    elif type(placement) is InRegisters:
        formulas += placement.elements
    while formulas:
        if isinstance(formula := formulas.pop(), tuple):
            formulas += formula[1:]
        elif isinstance(formula, str):
            yield formula
