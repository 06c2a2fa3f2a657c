"""The user's inputs as samples, split into those to tune on and those held out for the report."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from graphrun.errors import listing, require, tolerating_failure
from graphrun.ir import Graph, Tensor, TensorType, Value
from graphrun.validation.compare.metrics import relative_error
from graphrun.validation.given import Inputs
from graphrun.validation.samples import Sampler

_GENERATED_INPUTS = 4
_HELD_OUT_SHARE = 0.25
# With so many files, whole files are held out, as the rows of one file may be much alike.
_ENOUGH_FILES = 4
# Rows that differ by more than this when they run alone depend on the rest of their batch.
_ROUNDING_ERROR = 2e-3


@dataclass(frozen=True, eq=False)
class SampleBatch:
    """The inputs for one run. If `size` is above 1, each row is a sample of its own.

    Then `batched` names the inputs that have a row for each sample.
    """

    feeds: Mapping[str, Value]
    name: str
    size: int = 1
    batched: frozenset[str] = frozenset()

    def take(self, rows: Sequence[int]) -> SampleBatch:
        """A batch of only these samples."""
        if len(rows) == self.size:
            return self
        parts = {name: self.feeds[name][list(rows)] for name in self.batched}
        return replace(self, feeds={**self.feeds, **parts}, size=len(rows))


class Samples:
    """All the samples, numbered in the order of their batches."""

    def __init__(self, batches: Sequence[SampleBatch]) -> None:
        self.batches = batches
        self._places = [(batch, row) for batch in batches for row in range(batch.size)]

    def __len__(self) -> int:
        return len(self._places)

    def name(self, number: int) -> str:
        batch, row = self._places[number]
        return f"{batch.name}[{row}]" if batch.size > 1 else batch.name

    def select(self, numbers: Iterable[int]) -> list[SampleBatch]:
        """Batches that hold just these samples, in ascending order."""
        rows: dict[SampleBatch, list[int]] = {}
        for batch, row in map(self._places.__getitem__, sorted(numbers)):
            rows.setdefault(batch, []).append(row)
        return [batch.take(each) for batch, each in rows.items()]

    def tunable(self) -> list[int]:
        """The samples that the search may use. They are shuffled, as folders are often sorted."""
        groups: Sequence[Tensor] = np.arange(len(self))[:, None]  # type: ignore[assignment]
        if len(self.batches) >= _ENOUGH_FILES:
            ends = np.cumsum([batch.size for batch in self.batches])
            groups = np.split(np.arange(len(self)), ends[:-1])
        random = np.random.default_rng(0)
        count = max(1, int(len(groups) * (1 - _HELD_OUT_SHARE)))
        chosen = np.concatenate([groups[at] for at in random.permutation(len(groups))[:count]])
        return [int(number) for number in random.permutation(chosen)]


def read_batches(
    graph: Graph, inputs: Inputs, random: bool, seed: int, dims: Mapping[str, int]
) -> tuple[list[SampleBatch], list[str]]:
    """One batch for each set of inputs, and the names of the inputs that were generated."""
    sampler = Sampler(graph, inputs, None, seed, dims)
    require(
        random or not sampler.generated,
        f"quantizing needs real samples for each input, and has none for "
        f"{listing(sampler.generated)}. Give them with -i. --random (random=True in Python) "
        "generates them, but the result may then be far off on real data.",
    )
    if sampler.generated and not sampler.given and len(sampler.samples) == 1:
        sampler = replace(sampler, inputs=[{}] * _GENERATED_INPUTS)
    cases = list(islice(sampler.cases(), len(sampler.samples)))
    names = [case.name or f"inputs[{case.sample}]" for case in cases]
    if len(cases) == 1:
        names = [cases[0].name or "inputs"]
    return [
        SampleBatch(x.feeds, name) for x, name in zip(cases, names, strict=True)
    ], sampler.generated


def split_into_rows(
    batches: Sequence[SampleBatch], graph: Graph, run: Callable[[SampleBatch], Sequence[Value]]
) -> Sequence[SampleBatch]:
    """Count each row as a sample, if a row gives the same outputs without the rest of its batch."""
    split = [_with_rows(batch, graph) for batch in batches]
    several = [(old, new) for old, new in zip(batches, split, strict=True) if new.size > 1]
    if not several:
        return batches
    for old, new in several:
        if not all(isinstance(x, np.ndarray | list) and _rows(x) == new.size for x in run(old)):
            return batches
    old, new = several[0]
    rows = range(new.size - 1, 0, -2)[:8]
    with tolerating_failure():
        pairs = zip(run(old), run(new.take(rows)), strict=True)
        picked = (([x[row] for row in rows], list(y)) for x, y in pairs)
        if all(relative_error(*map(_stacked, pair)) <= _ROUNDING_ERROR for pair in picked):
            return split
    return batches


def _with_rows(batch: SampleBatch, graph: Graph) -> SampleBatch:
    """The batch with a sample for each row of the inputs whose first dimension is free."""

    def is_free(name: str) -> bool:
        declared = graph.types.get(name)
        shape = declared.shape if isinstance(declared, TensorType) else ()
        return shape is None or (bool(shape) and not isinstance(shape[0], int))

    sizes = {name: _rows(x) for name, x in batch.feeds.items() if is_free(name)}
    size = next(iter(sizes.values()), 0)
    batched = frozenset(name for name in sizes if sizes[name] == size)
    return replace(batch, size=size, batched=batched) if size > 1 else batch


def _rows(value: Value) -> int:
    return len(value) if isinstance(value, list) or np.ndim(value) else 0


def _stacked(rows: list[Value]) -> Value:
    return [np.asarray(row) if isinstance(row, np.generic | str) else row for row in rows]
