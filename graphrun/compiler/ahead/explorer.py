"""Follows a program from its inputs' types, and makes blocks until every run finds one."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from graphrun.compiler.ahead.attempts import AheadWalk, MadeUpExample, Refusal
from graphrun.compiler.ahead.free_sizes import FreeSizes
from graphrun.compiler.ahead.samples import Sample, SampleTable, neighbours
from graphrun.compiler.ahead.states import RunState
from graphrun.compiler.ahead.summary import BlockSummary, Conditions, summary_of
from graphrun.compiler.ahead.terms import FAR, Interval, Term
from graphrun.compiler.lowering import Compiler
from graphrun.compiler.program.blocks import Block
from graphrun.errors import LimitError
from graphrun.ir import Tensor
from graphrun.ir.sizes import Generality
from graphrun.limits import check_deadline

# Rarities. Rare sizes are left to the fallback, if there has to be one. A single empty axis, as in
# a decoder's first step, is not that rare.
_ORDINARY, _RARE = 1.0, 7.0
# Sizes up to this rarity get blocks that are tuned for them. A position has so many for each kind
# of sizes, such as a decoder's single token, or more if they are short.
_WORTH_TUNING, _MOST_TUNED, _FEW_INSTRUCTIONS = 2.2, 8, 512
# At one position. Rare sizes come last, so it is they that go without.
_MOST_BLOCKS, _MOST_STATES = 128, 256
# With a fallback, so many are enough.
_MANY_BLOCKS = 32
_FEW_STEPS = 256


@dataclass(eq=False)
class AheadBlock:
    """A block, and the sample that it was made for. It fails if it has a `refusal`.

    If the sample `is_ordinary`, each step must have a kernel for it, unless an input is empty.
    """

    block: Block
    summary: BlockSummary
    sample: Sample
    is_ordinary: bool
    generality: Generality
    refusal: Refusal | None


class Explorer:
    """Makes the blocks of one program.

    `blocks` has them by position, in the order in which a run tries them. `lowered` are the steps
    that some block computes, and `missed` are samples for which there was no room for a block,
    at the `crowded` positions. `over_limit` is the error of the last sample that was too large.
    """

    def __init__(self, compiler: Compiler, inputs: FreeSizes, is_stepwise: bool = False) -> None:
        self.blocks: dict[int, list[AheadBlock]] = defaultdict(list)
        self.lowered: set[int] = set()
        self.missed: list[Sample] = []
        self.crowded: set[int] = set()
        self.over_limit = ""
        self.compiler, self.inputs, self.is_stepwise = compiler, inputs, is_stepwise
        steps = compiler.schedule.steps
        self._deaths = {name: at for at, step in enumerate(steps) for name in step.finished}
        self._rng = np.random.default_rng(0)
        # The range and the first value of each symbol that is loaded from memory.
        self._loaded: dict[Term, Interval] = {}
        self._defaults: Sample = {}
        self.states: dict[int, dict[object, RunState]] = defaultdict(dict)
        self._queue: list[tuple[int, float, int, RunState]] = []
        self._queued: set[RunState] = set()
        self._order = count()
        # The states behind steps that have no kernel.
        self.blocked: list[tuple[Refusal, RunState]] = []
        self.reach(RunState(0, inputs.placements, dict(inputs.ranges), [inputs.usual()]))

    def run(self) -> None:
        """Make blocks for all the states that have been reached, and all that those lead to."""
        while self._queue:
            self._queued.remove(state := heapq.heappop(self._queue)[-1])
            for block, sample in self._cover(state).items():
                if block.summary.target is None:
                    continue
                following = self._after(state, block.summary, sample)
                if block.refusal:
                    self.blocked.append((block.refusal, following))
                else:
                    self.reach(following)

    @property
    def needs_fallback(self) -> bool:
        """Whether some sizes have no block. Among many cases the search may also overlook one, so
        a graph that is short enough for a cheap fallback then gets one too."""
        is_short = len(self.compiler.schedule.steps) <= _FEW_STEPS
        count = sum(map(len, self.blocks.values())) if is_short else 0
        return bool(self.missed) or count > _MANY_BLOCKS

    def in_order(self) -> list[AheadBlock]:
        """Return all blocks. At each position, those that fail come last."""
        made = [each for blocks in self.blocks.values() for each in blocks]
        return sorted(made, key=lambda each: (each.block.position, each.refusal is not None))

    def reach(self, state: RunState) -> None:
        """Queue a state, unless one that covers it has been seen."""
        states = self.states[state.position]
        if (seen := states.get(state.key)) is None:
            if len(states) >= _MOST_STATES:
                self.missed.append(state.samples[0])
                self.crowded.add(state.position)
                return
            states[state.key] = seen = state
        elif not seen.absorb(state, widen=seen not in self._queued) or seen in self._queued:
            return
        rarity = self.inputs.rarity_of(state.samples[0])
        heapq.heappush(self._queue, (state.position, rarity, next(self._order), seen))
        self._queued.add(seen)

    def _after(self, state: RunState, block: BlockSummary, sample: Sample) -> RunState:
        births, position = self.compiler.schedule.births, block.target or 0
        symbols = {str(symbol) for symbol in self.inputs.ranges}

        def is_live(name: str) -> bool:
            return births[name] < position <= self._deaths.get(name, position)

        return state.after(block, sample, is_live, symbols, relate=not self.is_stepwise)

    def _cover(self, state: RunState) -> dict[AheadBlock, Sample]:
        """Make the blocks that a state lacks, and return a sample for each that it can enter."""
        blocks = [each for each in self.blocks[state.position] if state.suits(each.summary)]
        entered: dict[AheadBlock, Sample] = {}
        parts = [SampleTable.repeating(sample) for sample in state.samples]
        while True:
            check_deadline()
            samples, known = self._possible(parts, state, blocks)
            values, rarities = samples.values(), self._rarity(samples)
            parts, is_left = [], np.ones(samples.count, bool)
            for block in blocks:
                enters = is_left & block.summary.conditions.hold(values)
                is_left &= ~enters
                if block not in entered and enters.any():
                    entered[block] = samples.row(int(np.where(enters, rarities, np.inf).argmin()))
                    solve = not self.is_stepwise or all(each.refusal for each in blocks)
                    guards = block.summary.conditions
                    parts += neighbours(entered[block], guards, known, self._rng, solve=solve)
                    parts += self._with_open_ends(entered[block], guards)
            left, rarities = samples.where(is_left), rarities[is_left]
            if not parts and left.count:
                sample, rarity = left.row(int(rarities.argmin())), float(rarities.min())
                if not self._has_room(state.position, rarity):
                    self.missed.append(sample)
                    self.crowded.add(state.position)
                    return entered
                if made := self._new_block(state, sample, rarity):
                    blocks.append(made)
                    parts.append(SampleTable.repeating(made.sample))
                else:
                    left = left.where(_bulk(left) < _bulk(SampleTable.repeating(sample)))
                    halved = {name: x // 2 if x > 2 else x for name, x in sample.items()}
                    if halved != sample and all(each.refusal for each in entered):
                        parts.append(SampleTable.repeating(halved))
            if not parts and not left.count:
                return entered
            parts.append(left)

    def _with_open_ends(self, sample: Sample, guards: Conditions) -> Iterator[SampleTable]:
        """Try the largest int64 in the inputs, as it means "to the end" to slices and loops."""
        for symbol in guards.symbols:
            if symbol.rpartition("[")[0] in self.inputs.placements:
                yield SampleTable.repeating(sample | {symbol: FAR})

    def _rarity(self, samples: SampleTable) -> Tensor:
        """A step alone cannot tell what is usual, so it keeps to the samples that came first."""
        return np.arange(samples.count) if self.is_stepwise else self.inputs.rarity(samples)

    def _has_room(self, position: int, rarity: float) -> bool:
        refusals = sum(each.refusal is not None for each in self.blocks[position])
        others, most = len(self.blocks[position]) - refusals, _MOST_BLOCKS
        if not self.is_stepwise and self.needs_fallback:
            most = _MANY_BLOCKS if rarity < _RARE else 0
        return others < most and refusals < 2 * most

    def _possible(
        self, parts: list[SampleTable], state: RunState, blocks: list[AheadBlock]
    ) -> tuple[SampleTable, dict[Term, Interval]]:
        """Join samples, with a value for all that the blocks load, and drop the impossible ones."""
        defaults = {name: x for sample in state.samples for name, x in sample.items()}
        loads = [x for each in blocks for x in each.summary.conditions.symbols if x in self._loaded]
        defaults = {name: self._defaults[name] for name in loads} | defaults
        known = {name: x for name, x in self._loaded.items() if name in defaults} | state.known
        samples = SampleTable.joined(parts, defaults)
        return samples.where(Conditions(known, []).hold(samples.values())), known

    def _new_block(self, state: RunState, sample: Sample, rarity: float) -> AheadBlock | None:
        """Make a block for a sample and add it to the program. Return None if that is too large."""
        blocks = self.blocks[state.position]
        try:
            made = self._attempt(state, sample, rarity, self._generality(blocks, sample, rarity))
            if made.refusal and made.generality == Generality.TUNED:
                # One block can fail for many sizes.
                made = self._attempt(state, sample, rarity, Generality.GENERAL)
        except LimitError as error:
            check_deadline()
            self.over_limit = str(error)
            return None
        if not made.summary.conditions.hold(SampleTable.repeating(made.sample).values()):
            return None  # Its sizes overflow.
        blocks.append(made)
        return made

    def _generality(self, blocks: list[AheadBlock], sample: Sample, rarity: float) -> Generality:
        if self.is_stepwise:
            return Generality.STEPWISE
        kind = self.inputs.kind_of(sample)
        alike = (each for each in blocks if self.inputs.kind_of(each.sample) == kind)
        tuned = [len(each.block.body) for each in alike if each.generality == Generality.TUNED]
        has_room = len(tuned) < _MOST_TUNED or sum(tuned) < _FEW_INSTRUCTIONS
        return Generality.TUNED if has_room and rarity <= _WORTH_TUNING else Generality.GENERAL

    def _attempt(
        self, state: RunState, sample: Sample, rarity: float, generality: Generality
    ) -> AheadBlock:
        example = MadeUpExample(self.inputs, state, dict(sample), generality)
        walk = AheadWalk(self.compiler, example)
        block = walk.block()
        self.lowered |= walk.lowered
        self._loaded.update(example.loaded.items())
        self._defaults = {name: example.sample[name] for name in example.loaded} | self._defaults
        summary = summary_of(block, self.inputs.aliases)
        # Made-up elements need not be ones that the steps before could give.
        is_made_up = self.is_stepwise or any(name.endswith("]") for name in example.loaded)
        is_ordinary = rarity <= _ORDINARY and not is_made_up
        return AheadBlock(block, summary, example.sample, is_ordinary, generality, walk.refusal)


def _bulk(samples: SampleTable) -> Any:
    """Return the logarithm of each sample's product."""
    return sum(np.log2(np.maximum(abs(column), 1)) for column in samples.columns.values())
