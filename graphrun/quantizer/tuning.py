"""The search: first the smallest formats for the weights, then the cheapest arithmetic on them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from graphrun.errors import located
from graphrun.ir import Graph, Node
from graphrun.quantizer.arithmetic import Arithmetic, BlockArithmetic
from graphrun.quantizer.calibration import Calibration
from graphrun.quantizer.codes import Format
from graphrun.quantizer.float16 import Float16Arithmetic
from graphrun.quantizer.int8 import Int8Arithmetic
from graphrun.quantizer.judge import Errors, Judge, merged, worst
from graphrun.quantizer.ranking import probe_count, ranked
from graphrun.quantizer.search import MOST_TRIALS, Choice, Level, search
from graphrun.quantizer.storage import Stored, stored
from graphrun.quantizer.weights import Weight, find_weights
from graphrun.validation.case import Case

ARITHMETICS: Mapping[str, Callable[[Stored, Calibration], Arithmetic]] = {
    "float16": Float16Arithmetic,
    "int8": Int8Arithmetic,
    "int4": BlockArithmetic,
}
# Another CPU sums in another order, and so rounds a little differently.
_SHARE_USED = 0.98
# What the weights may take of the bound, if they cannot all have their smallest format.
_SHARE_OF_WEIGHTS = 0.96

Progress = Callable[[str, float], object]


@dataclass(frozen=True)
class Tuned:
    """`effects` holds the error of each weight or node that had to be ranked, at its lowest."""

    graph: Graph
    errors: Errors
    formats: Mapping[Weight, Format]
    arithmetic: Arithmetic
    lowered: frozenset[Node]
    effects: Mapping[Weight | Node, float]


class Tuner:
    """`graph` is in float32, and `Rewriter` tells what else must hold of it."""

    def __init__(
        self, graph: Graph, opset: int, target: str, judge: Judge, progress: Progress
    ) -> None:
        self._graph, self._opset, self._target = graph, opset, target
        self._judge, self._progress = judge, progress
        self._calibration = Calibration()
        self._cases: list[Case] = []
        self._effects: dict[Weight | Node, float] = {}
        self.weights = find_weights(graph, self._calibration, target)

    def add(self, cases: Sequence[Case]) -> None:
        """Tune on these as well."""
        for case in cases:
            with located(case.name):
                Case(self._graph, case.feeds).run(self._calibration)
        self._cases += cases

    @property
    def idle_weights(self) -> list[Weight]:
        """Those that no node has read so far."""
        return [weight for weight in self.weights if weight.name not in self._calibration.ranges]

    def stored(self, formats: Mapping[Weight, Format]) -> Stored:
        return stored(self._graph, self._opset, formats)

    def smallest_formats(self) -> dict[Weight, Format]:
        return {weight: weight.formats(self._target)[0] for weight in self.weights}

    def tuned(self, bound: float, unchanged: Errors) -> Tuned:
        """`unchanged` is the error of the graph as it is, which meets `bound`."""
        bound *= _SHARE_USED
        storage, errors = self._tune_weights(bound, unchanged)
        arithmetic = ARITHMETICS[self._target](storage, self._calibration)
        lowered, errors = self._tune_arithmetic(arithmetic, bound, errors)
        graph = arithmetic.applied(lowered)
        return Tuned(graph, errors, storage.formats, arithmetic, lowered, self._effects)

    def _tune_weights(self, bound: float, unchanged: Errors) -> tuple[Stored, Errors]:
        ladders = {weight: weight.formats(self._target) for weight in self.weights}

        def storage(choice: Choice) -> Stored:
            return self.stored({w: ladders[w][at] for w, at in zip(ladders, choice, strict=True)})

        def sites(case: Case) -> list[list[Level]]:
            losses = {w: [w.loss(form) for form in ladder] for w, ladder in ladders.items()}
            new = [w for w in ladders if w not in self._effects and len(ladders[w]) > 1]
            self._effects |= ranked(
                Case(self._graph, case.feeds),
                {weight: weight.array.size for weight in new},
                {weight: losses[weight][0] for weight in new},
                lambda group: self.stored({weight: ladders[weight][0] for weight in group}).graph,
                self._probes,
                partial(self._advance, "Ranking the weights", 0.1, 0.4),
            ).items()
            gains = {w: self._effects.get(w, 0) / (losses[w][0] or 1) for w in ladders}
            return [
                [
                    Level(w.byte_count(form), gains[w] * loss)
                    for form, loss in zip(ladder, losses[w], strict=True)
                ]
                for w, ladder in ladders.items()
            ]

        self._progress("Rounding the weights", 0.05)
        advance = partial(self._advance, "Choosing the weights' formats", 0.4, 0.55)
        bounds = bound, bound * _SHARE_OF_WEIGHTS
        choice, errors = self._choose(
            len(ladders), sites, lambda choice: storage(choice).graph, bounds, unchanged, advance
        )
        return storage(choice), errors

    def _tune_arithmetic(
        self, arithmetic: Arithmetic, bound: float, spent: Errors
    ) -> tuple[frozenset[Node], Errors]:
        costs = arithmetic.costs

        def lowered(choice: Choice) -> frozenset[Node]:
            return frozenset(
                node for node, is_kept in zip(costs, choice, strict=True) if not is_kept
            )

        def sites(case: Case) -> list[list[Level]]:
            if not arithmetic.is_simulated:  # The trials will find the true scale of these.
                return [[Level(0, bound / len(costs) ** 0.5), Level(c, 0)] for c in costs.values()]
            self._effects |= ranked(
                Case(arithmetic.stored.graph, case.feeds),
                {node: cost for node, cost in costs.items() if node not in self._effects},
                {},
                lambda group: arithmetic.applied(set(group)),
                self._probes,
                partial(self._advance, "Ranking the nodes", 0.55, 0.85),
            ).items()
            return [[Level(0, self._effects[n]), Level(cost, 0)] for n, cost in costs.items()]

        if not costs:
            return frozenset(), spent
        self._progress(f"Trying arithmetic in {arithmetic.precision}", 0.55)
        advance = partial(self._advance, "Choosing the nodes' precision", 0.85, 1)
        choice, errors = self._choose(
            len(costs),
            sites,
            lambda c: arithmetic.applied(lowered(c)),
            (bound, bound),
            spent,
            advance,
        )
        return lowered(choice), errors

    def _choose(
        self,
        count: int,
        sites: Callable[[Case], list[list[Level]]],
        graph_of: Callable[[Choice], Graph],
        bounds: tuple[float, float],
        spent: Errors,
        advance: Callable[[float], None],
    ) -> tuple[Choice, Errors]:
        """All the lowest levels if they meet the first bound, which needs no ranking.

        Otherwise the best choice within the second, by a ranking on the case that failed.
        """
        seen: dict[Choice, list[Errors]] = {}

        def error_of(choice: Choice) -> float:
            if choice not in seen:
                if seen:
                    advance(len(seen) / (MOST_TRIALS + 1))
                seen[choice] = self._judge.errors(graph_of(choice), self._cases, bounds[0])
            return worst(merged(seen[choice]))

        choice = (0,) * count
        if error_of(choice) > bounds[0]:
            errors = [max(each.values(), default=0) for each in seen[choice]]
            failed = self._cases[errors.index(max(errors))]
            choice = search(sites(failed), error_of, bounds[1], worst(spent))
        return choice, merged(seen.get(choice, [spent]))

    @property
    def _probes(self) -> int:
        flops = sum(self._calibration.flops.values()) // len(self._cases)
        return probe_count(flops, len(self._calibration.flops))

    def _advance(self, stage: str, start: float, end: float, done: float) -> None:
        self._progress(stage, start + (end - start) * done)
