"""Many values of a program's symbols at once, and the search for those near a given one.

Guards are few and simple, so trying values finds the sizes that no block serves yet. Each symbol is
varied alone, and all together. Sizes that must agree are then brought back into agreement.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from graphrun.compiler.ahead.summary import Conditions
from graphrun.compiler.ahead.terms import ANY, Interval, Term, TermValues, overlap, symbols_of
from graphrun.ir import Tensor

Sample: TypeAlias = dict[str, int]

_LARGEST = 1 << 24
_LADDER = np.geomspace(2048, _LARGEST, 40).astype(np.int64)
_SMALL = np.arange(-9, 130)
_TRIED = np.concatenate([_SMALL, np.arange(130, 520), np.arange(520, 2048, 8), _LADDER, -_LADDER])
_DRAWS, _MOST_ON_LINES = 512, 8192


class SampleTable:
    """A table with a column of values for each symbol."""

    def __init__(self, columns: dict[str, Tensor], count: int) -> None:
        self.columns, self.count = columns, count

    @classmethod
    def repeating(cls, sample: Sample, count: int = 1) -> SampleTable:
        return cls({name: np.full(count, value) for name, value in sample.items()}, count)

    @classmethod
    def joined(cls, parts: Sequence[SampleTable], defaults: Sample) -> SampleTable:
        """Stack tables. They get a column for each symbol of `defaults`, and no other."""
        columns = {
            name: np.concatenate(
                [x.columns[name] if name in x.columns else np.full(x.count, value) for x in parts]
            )
            for name, value in defaults.items()
        }
        return cls(columns, sum(part.count for part in parts))

    def where(self, chosen: Any) -> SampleTable:
        chosen = np.broadcast_to(chosen, self.count)
        return SampleTable({name: x[chosen] for name, x in self.columns.items()}, int(chosen.sum()))

    def row(self, place: int) -> Sample:
        return {name: int(column[place]) for name, column in self.columns.items()}

    def values(self) -> TermValues:
        return TermValues(self.columns)


def neighbours(
    sample: Sample,
    guards: Conditions,
    known: Mapping[Term, Interval],
    rng: np.random.Generator,
    *,
    solve: bool,
) -> list[SampleTable]:
    """Return samples around one that passes `guards`, of which some will fail each guard.

    It is slow to `solve` the guards' equations. For those of a single step it is enough to try
    small values, and to vary equal symbols together.
    """
    guards = guards.beyond(known)
    ranges = {name: overlap(known.get(name, ANY), (-_LARGEST, _LARGEST)) for name in sample}
    free = [name for name in guards.symbols if ranges[name][0] < ranges[name][1]]
    if not free:
        return []
    tried = {name: _values_to_try(name, guards, ranges[name]) for name in free}
    drawn = SampleTable.repeating(sample, _DRAWS)
    for name, values in tried.items():
        small = values[np.argsort(abs(values), kind="stable")[:4]]
        choices = [drawn.columns[name], rng.choice(values, _DRAWS), rng.choice(small, _DRAWS)]
        drawn.columns[name] = np.choose(rng.integers(3, size=_DRAWS), choices)
    lines = SampleTable.joined(list(_lines(tried, rng)), sample)
    if not solve:
        return [lines, drawn, _in_groups(sample, tried, rng)]
    equations = [(x, low) for x, (low, high) in {**known, **guards.ranges}.items() if low == high]
    equations = [(term, value) for term, value in equations if len(symbols_of(term)) > 1]
    found = [lines, drawn]
    if equations:
        found += [_solved(each, sample, equations, ranges) for each in (lines, drawn)]
    for missed in guards.excluded:
        some = drawn.where(np.arange(_DRAWS) < _DRAWS // 8)
        found.append(_solved(some, None, [*equations, missed], ranges))
    return found


def _values_to_try(name: str, guards: Conditions, interval: Interval) -> Tensor:
    """Return a symbol's small values, ever larger ones, and those at the ends of its ranges."""
    ends = [*interval, *guards.ranges.get(name, ())]
    ends += [value for term, value in guards.excluded if term == name]
    near = [end + step for end in ends if abs(end) < _LARGEST for step in (-1, 0, 1)]
    values = np.union1d(_TRIED, np.array(near, np.int64))
    return values[(interval[0] <= values) & (values <= interval[1])]


def _lines(tried: Mapping[str, Tensor], rng: np.random.Generator) -> Iterator[SampleTable]:
    """Vary each symbol alone. With many symbols, each gets only some of its larger values."""
    share = _MOST_ON_LINES / len(tried) / len(_TRIED)
    for name, values in tried.items():
        values = values[(abs(values) < 4) | (rng.random(len(values)) < share)]
        yield SampleTable({name: values}, len(values))


def _in_groups(
    sample: Sample, tried: Mapping[str, Tensor], rng: np.random.Generator
) -> SampleTable:
    """Give symbols that are equal in `sample` one new value, but a few of them a small one."""
    table, shared = SampleTable.repeating(sample, count := 4 * _DRAWS), dict[int, Tensor]()
    for name, values in tried.items():
        small, old = values[np.argsort(abs(values), kind="stable")[:5]], table.columns[name]
        if sample[name] not in shared:
            choices = [old, rng.choice(values, count), rng.choice(small, count)]
            shared[sample[name]] = np.choose(rng.integers(3, size=count), choices)
        is_apart = rng.random(count) < 0.25
        table.columns[name] = np.where(is_apart, rng.choice(small, count), shared[sample[name]])
    return table


def _solved(
    samples: SampleTable,
    origin: Sample | None,
    equations: Sequence[tuple[Term, int]],
    ranges: Mapping[str, Interval],
) -> SampleTable:
    """Change samples so that equations hold, preferring the symbols that are still as in `origin`.

    Each symbol is changed at most once. Samples with no solution stay as they were.
    """
    columns = {name: column.copy() for name, column in samples.columns.items()}
    is_open = {name: np.ones(samples.count, bool) for name in columns}
    is_new = {name: column != (origin or {}).get(name, column) for name, column in columns.items()}
    # Solving one equation can break an earlier one, which the next turn then mends.
    for may_undo in (False, False, True):
        for term, value in equations:
            names = sorted(symbols_of(term), reverse=True)
            for name in names:
                is_wrong = TermValues(columns)[term] != value
                rows = np.flatnonzero(is_wrong & is_open[name] & (may_undo | ~is_new[name]))
                if len(rows):
                    others = {each: columns[each][rows] for each in names}
                    roots, is_root = _bisect(term, value, name, others, ranges[name])
                    columns[name][rows[is_root]] = roots[is_root]
                    is_open[name][rows[is_root]] = False
    return SampleTable(columns, samples.count)


def _bisect(
    term: Term, value: int, name: str, columns: dict[str, Tensor], interval: Interval
) -> tuple[Tensor, Tensor]:
    """Look for the values of one symbol that give a term its value, as if it rose or fell."""

    def excess(at: Tensor) -> Tensor:
        return TermValues(columns | {name: at})[term] - value

    low, high = (np.full(len(columns[name]), end) for end in interval)
    sign = np.where(excess(high) >= excess(low), 1, -1)
    for _ in range((interval[1] - interval[0]).bit_length()):
        middle = (low + high) >> 1
        is_short = sign * excess(middle) < 0
        low, high = np.where(is_short, middle + 1, low), np.where(is_short, high, middle)
    return high, excess(high) == 0
